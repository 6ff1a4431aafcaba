"""The run folder: reading and writing its files, its name, its lock, and the refusal to mix two runs in it."""

import io
import itertools
import re
import zipfile
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from base import UserError, digest, read_json, say
from config import SETTINGS, VERSION, Trait, Values, flag, method_of
from evaluate import SCORE_KEYS
from ratt_captioning import settings
from ratt_captioning.files import file_name, locked, write_json, write_whole
from ratt_captioning.settings import INPUTS, PLACES, Config, having, settings_of
from ratt_captioning.storage import layouts, older, privacy
from ratt_captioning.storage.code import EARLIER, Code
from ratt_captioning.storage.layouts import PRIVATE, Results, config_from
from ratt_captioning.storage.older import FORMAT_1_SETTINGS, with_lacked_settings

if TYPE_CHECKING:
    import torch


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @property
    def finished(self) -> bool:
        return self.has("results.json")

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> dict[str, Any]:
        content = read_json(self.path / name)
        layouts.check_format(content, self.path / name)
        content = older.upgraded(name, content)
        kinds = {"run.json": layouts.RunFile, "data.json": layouts.DataFile, "results.json": Results}
        layouts.check_layout(content, kinds[name], self.path / name)
        return content

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format": layouts.FORMAT, **content})

    def results(self) -> Results:
        if not self.finished:
            cause = "is unfinished; rerun the command that began it" if self.has("run.json") else "is not a run folder"
            raise UserError(f"{self.path} {cause}")
        results = cast(Results, self.read("results.json"))
        parts = results["val"], results["test"], results["test_auto"]
        matrices = [results["guessed_right"], *(part.get(key, []) for part in parts for key in SCORE_KEYS)]
        widths = [len(results["tasks"]) for _ in results["after"]]
        if any(not rows or list(map(len, rows)) != widths for rows in matrices):
            raise UserError(f"{self.path / 'results.json'} is damaged: it lacks some scores; restore it")
        return results

    def load(self, name: str, device: "torch.device") -> Any:
        """A `Checkpoint`, with what lies beside it of the user's data, or the fields of a `train.Progress`."""
        content = self._load(name, device)
        if content["format"] > 1:
            private = self._load(PRIVATE, device) if self.has(PRIVATE) else None
            if private and private["belongs_to"] != content["belongs_to"]:
                raise UserError(f"{self.path / PRIVATE} is not that of this {name}; restore it, or give --fresh")
            content = privacy.rejoined(content, private)
        return older.upgraded(name, content)

    def own_checkpoint(self, device: "torch.device") -> layouts.Checkpoint:
        """It must be there, and be that of the run which the folder's other files describe."""
        path, how = self.path / "checkpoint.pt", "restore it, or give --fresh to train the run again"
        if not path.exists():
            raise UserError(f"{path} is missing; {how}")
        saved = self.load(path.name, device)
        has_other_curves = self.finished and "record" in saved and saved["record"]["curves"] != self.results()["curves"]
        if has_other_curves or self.other_settings(config_from(saved["model"]["config"])).keys() - having(Trait.MODEL):
            raise UserError(f"{path} is another run's; {how}")
        return saved

    def load_to_go_on(self, device: "torch.device") -> layouts.Checkpoint:
        saved = self.own_checkpoint(device)
        if "record" not in saved:
            raise UserError(f"{self.path} lacks {PRIVATE}, so its checkpoint can caption but not go on; restore it")
        return saved

    def _load(self, name: str, device: "torch.device") -> Any:
        import torch  # counting images and reading results do without it

        file = io.BytesIO((self.path / name).read_bytes())
        try:
            if member := zipfile.ZipFile(file).testzip():  # torch does not look at its zip's checksums
                raise zipfile.BadZipFile(member)
            file.seek(0)
            with torch.serialization.safe_globals(older.NUMPY_TYPES):
                content = torch.load(file, device, weights_only=True)
        except Exception as error:  # a damaged header raises whatever its decoder does
            if isinstance(error, MemoryError) or "memory" in str(error):
                raise
            raise UserError(f"{self.path / name} is damaged; restore it, or give --fresh") from error
        layouts.check_format(content, self.path / name, newest=layouts.CHECKPOINT_FORMAT)
        return content

    def save(self, name: str, content: Mapping[str, Any]) -> None:
        if name != "checkpoint.pt":
            self._save(name, {"format": layouts.FORMAT, **content})
            return
        public, private = privacy.parted(cast(layouts.Checkpoint, content))
        self._save(f"{PRIVATE}.next", {"format": layouts.CHECKPOINT_FORMAT, **private})
        self._save("checkpoint.pt.next", {"format": layouts.CHECKPOINT_FORMAT, **public})
        self._finish_checkpoint()

    def _save(self, name: str, content: dict[str, Any]) -> None:
        import torch

        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_whole(self.path / name, buffer.getbuffer())

    def _finish_checkpoint(self) -> None:
        """Its two files take their names once both are written, so that no kill leaves halves of two checkpoints."""
        if self.has("checkpoint.pt.next"):
            for name in (PRIVATE, "checkpoint.pt"):
                if self.has(f"{name}.next"):
                    (self.path / f"{name}.next").replace(self.path / name)

    def captions_file(self, after: str, task: str) -> Path:
        return self.path / "captions" / file_name(after) / f"{file_name(task)}.json"

    def test_captions(self, after: str, task: str, count: int) -> list[str]:
        """A task's `count` captions, in the order of its test images. Empty if the task was not at hand."""
        path = self.captions_file(after, task)
        if not path.exists():
            return []
        entries = read_json(path)
        layouts.check_layout(entries, list[dict[str, Any]], path)
        captions = [entry["caption"] for entry in entries if isinstance(entry.get("caption"), str)]
        if len(captions) != count:
            raise UserError(f"{path} is damaged: it lacks some captions; restore it")
        return captions

    def stored_config(self) -> Config:
        return config_from(self.read("run.json")["config"])

    def other_settings(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Where the stored settings differ from `config`. Paths and the device may change between attempts."""
        free = {*PLACES, "device", *settings.unread_settings(config.strategy)}
        changed = settings.differences(self.stored_config(), config)
        return {name: pair for name, pair in changed.items() if name not in free}

    @property
    def is_of_earlier_version(self) -> bool:
        return self.has("run.json") and older.is_earlier(self.read("run.json")["version"])

    def settings_for(self, asked: Config) -> Config:
        """The settings with which a command goes on in this folder."""
        if not self.is_of_earlier_version:
            return asked
        config = older.kept_settings(self.stored_config(), asked)
        idle = settings.idle_settings(config)
        kept = {name: value for name, (value, _) in settings.differences(config, asked).items() if name not in idle}
        if listed := [f"{flag(name)} {value}" for name, value in kept.items() if value not in ("", None)]:
            say(f"{self.path} keeps the settings that an earlier version began it with: {', '.join(listed)}")
        return config

    def check(self, config: Config, data: dict[str, Any] | None = None, code: Code | None = None) -> None:
        """Refuse a folder that holds anything but this very run. Data counts by content, not by path."""
        self._check_place(config)
        names = {file.name for file in self.path.glob("*")}
        if "run.json" not in names:
            if not all(re.fullmatch(r"lock|lock\.(held|lease.*)|.*\.partial", name) for name in names):
                raise UserError(f"{self.path} is not empty and is not a run folder; give another --out")
            return
        changed = [f"{flag(name)} {was} there, {now} here" for name, (was, now) in self.other_settings(config).items()]
        if code is not None and not changed:  # which comes first, since it may have made other features
            self._check_code(code)
        if data is not None:
            changed += [f"other {name}" for name in older.other_data(self.read("run.json")["data"], data)]
        if changed:
            raise UserError(f"{self.path} holds a different run ({'; '.join(changed)}); give another --out")

    def _check_code(self, code: Code) -> None:
        begun = self.read("run.json")
        how = "give --fresh to set it aside and start again, or give another --out"
        if begun["code"] not in (None, code.users):
            raise UserError(f"{self.path} was made with other code for its strategy or decoder; {how}")
        then = dict(edit.rsplit(" ", 1) for edit in begun["edits"].split(", ") if edit and not edit.startswith(EARLIER))
        names = code.files.keys() | (then if self.is_of_earlier_version else ())  # its files may have moved since
        if changed := sorted(name for name in names if then.get(name, "") != code.files.get(name)):
            raise UserError(f"{self.path} was made with other code in {', '.join(changed)}; {how}")

    @contextmanager
    def claimed(self, config: Config, data: dict[str, Any], code: Code | None = None) -> Iterator[None]:
        self.check(config, data, code)
        with locked(self.path / "lock", wait=False):
            self.check(config, data, code)
            for leftover in self.path.glob(".*.partial"):  # of a write that was killed
                leftover.unlink()
            self._finish_checkpoint()
            if not self.has("run.json"):
                code = code or Code()
                begun = dict(config=layouts.saved_settings(config), data=data, version=VERSION, code=code.users)
                self.write("run.json", begun | {"edits": ", ".join(code.edits)})
            yield

    def set_aside(self, config: Config) -> None:
        """For --fresh: rename the folder, if it holds a run, so that `config` can start again in its place."""
        self._check_place(config)
        if not self.has("run.json"):
            return
        names = (self.path.resolve().with_name(f"{self.path.resolve().name}.old{n}") for n in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        with locked(self.path / "lock", wait=False):  # refuses a run in progress
            pass
        self.path.resolve().rename(aside)
        say(f"set {self.path} aside, as {aside}")

    def _check_place(self, config: Config) -> None:
        for name in ("data", "from_"):
            if getattr(config, name) and self.path.resolve().is_relative_to(getattr(config, name)):
                raise UserError(f"{self.path} lies inside {flag(name)}, which is never written to; give another --out")


# A run's default folder, which is named after its settings.

_PLACED = having(Trait.PATH | Trait.MODEL)  # the settings that may be paths


def run_name(config: Config) -> str:
    """Readable, and different whenever a setting is. It depends neither on the device nor on where we are installed."""
    values = _deciding(config) | {name: _portable(config, name) for name in _PLACED}
    for name in SETTINGS.keys() - FORMAT_1_SETTINGS:  # so that adding a setting renames no run
        if getattr(config, name) == SETTINGS[name].default:
            values.pop(name, None)
    return f"{_readable(config)}-{digest(values)[:6]}"


def default_folder(config: Config, root: Path, taken: Container[Path] = ()) -> Path:
    """The folder of that name under `root`, or one that an earlier version named otherwise for the same run.

    `taken` are other runs' folders.
    """
    named = root / run_name(config)
    if RunFolder(named).has("run.json"):
        return named
    pattern = re.escape(_readable(config)) + r"-[0-9a-f]{6}(-tokens\d+)?"
    namesakes = [RunFolder(path) for path in sorted(root.glob("*")) if re.fullmatch(pattern, path.name)]
    found = [folder for folder in namesakes if folder.path not in taken and _holds(folder, config)]
    return max(found, key=lambda folder: folder.stored_config().tokens).path if found else named


def _readable(config: Config) -> str:
    parts = [config.dataset, config.preset, config.decoder, config.strategy]
    if config.recipe != "ours":
        parts.append(config.recipe)
    if "lambda_" in method_of(config.strategy).reads:
        parts.append(f"lambda{config.lambda_:g}")
    if config.strategy == "ratt":
        parts.append(config.masks)
    parts += [f"{name}{value}" for name, value in config.added]
    return file_name("-".join([*parts, f"seed{config.seed}"]))


def _deciding(config: Config) -> Values:
    left_out = {"device", *_PLACED, *settings.unread_settings(config.strategy)}
    return {name: value for name, value in settings_of(config).items() if name not in left_out}


def _portable(config: Config, name: str) -> str:
    """A download's path counts from the cache, and one within the checkout from there."""
    path = Path(getattr(config, name))
    if path == settings.download_folder(config.dataset):
        return f"{path.parent.name}/{path.name}"
    return path.relative_to(INPUTS.parent).as_posix() if path.is_relative_to(INPUTS.parent) else getattr(config, name)


def _holds(folder: RunFolder, config: Config) -> bool:
    try:
        stored = folder.stored_config()
    except (UserError, FileNotFoundError):  # no run that this version could go on with
        return False
    if folder.is_of_earlier_version:
        config = with_lacked_settings(config, stored)
    return _deciding(stored) == _deciding(config) and all(_is_same_place(stored, config, name) for name in _PLACED)


def _is_same_place(stored: Config, config: Config, name: str) -> bool:
    """The checkout or the cache may have moved since. `RunFolder.check` compares the data itself."""
    then, now = getattr(stored, name), getattr(config, name)
    portable = _portable(config, name)
    is_ours = Path(now).parent in (INPUTS, settings.download_folder(config.dataset).parent)
    has_moved = portable != now and (is_ours or not Path(then).exists())
    return then == now or (has_moved and Path(then).as_posix().endswith(f"/{portable}"))
