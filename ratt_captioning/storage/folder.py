"""The run folder: reading and writing its files, its lock, and the refusal to mix two runs in it."""

import io
import itertools
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from base import UserError, read_json, say
from config import VERSION, Trait, flag
from evaluate import SCORE_KEYS
from ratt_captioning.files import file_name, write_json, write_whole
from ratt_captioning.locks import locked
from ratt_captioning.settings import PLACES, Config, differences, having, idle_settings, unread_settings
from ratt_captioning.storage import older, privacy
from ratt_captioning.storage.code import EARLIER, Code
from ratt_captioning.storage.layouts import (
    CHECKPOINT_FORMAT,
    FORMAT,
    PRIVATE,
    Checkpoint,
    DataFile,
    Results,
    RunFile,
    check_format,
    check_layout,
    config_from,
    saved_settings,
)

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
        check_format(content, self.path / name)
        content = older.upgraded(name, content)
        layouts = {"run.json": RunFile, "data.json": DataFile, "results.json": Results}
        check_layout(content, layouts[name], self.path / name)
        return content

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, {"format": FORMAT, **content})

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

    def _intact(self, name: str) -> io.BytesIO:
        """torch's files are zips, but torch does not look at their checksums."""
        content = io.BytesIO((self.path / name).read_bytes())
        try:
            with zipfile.ZipFile(content) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(member)
        except Exception as error:  # a damaged header raises whatever its decoder does
            raise UserError(f"{self.path / name} is damaged; restore it, or give --fresh") from error
        content.seek(0)
        return content

    def load(self, name: str, device: "torch.device") -> Any:
        """A `Checkpoint`, with what lies beside it of the user's data, or the fields of a `train.Progress`."""
        content = self._load(name, device)
        if content["format"] > 1:
            private = self._load(PRIVATE, device) if self.has(PRIVATE) else None
            if private and private["belongs_to"] != content["belongs_to"]:
                raise UserError(f"{self.path / PRIVATE} is not that of this {name}; restore it, or give --fresh")
            content = privacy.rejoined(content, private)
        return older.upgraded(name, content)

    def own_checkpoint(self, device: "torch.device") -> Checkpoint:
        """It must be there, and be that of the run which the folder's other files describe."""
        path, how = self.path / "checkpoint.pt", "restore it, or give --fresh to train the run again"
        if not path.exists():
            raise UserError(f"{path} is missing; {how}")
        saved = self.load(path.name, device)
        has_other_curves = self.finished and "record" in saved and saved["record"]["curves"] != self.results()["curves"]
        if has_other_curves or self.other_settings(config_from(saved["model"]["config"])).keys() - having(Trait.MODEL):
            raise UserError(f"{path} is another run's; {how}")
        return saved

    def load_to_go_on(self, device: "torch.device") -> Checkpoint:
        saved = self.own_checkpoint(device)
        if "record" not in saved:
            raise UserError(f"{self.path} lacks {PRIVATE}, so its checkpoint can caption but not go on; restore it")
        return saved

    def _load(self, name: str, device: "torch.device") -> Any:
        import torch  # counting images and reading results do without it

        try:
            with torch.serialization.safe_globals(older.NUMPY_TYPES):
                content = torch.load(self._intact(name), device, weights_only=True)
        except (RuntimeError, ValueError, pickle.UnpicklingError) as error:
            if "memory" in str(error):
                raise
            raise UserError(f"{self.path / name} is damaged; restore it, or give --fresh") from error
        check_format(content, self.path / name, newest=CHECKPOINT_FORMAT)
        return content

    def save(self, name: str, content: Mapping[str, Any]) -> None:
        if name != "checkpoint.pt":
            self._save(name, {"format": FORMAT, **content})
            return
        public, private = privacy.parted(cast(Checkpoint, content))
        self._save(f"{PRIVATE}.next", {"format": CHECKPOINT_FORMAT, **private})
        self._save("checkpoint.pt.next", {"format": CHECKPOINT_FORMAT, **public})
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
        check_layout(entries, list[dict[str, Any]], path)
        captions = [entry["caption"] for entry in entries if isinstance(entry.get("caption"), str)]
        if len(captions) != count:
            raise UserError(f"{path} is damaged: it lacks some captions; restore it")
        return captions

    def stored_config(self) -> Config:
        return config_from(self.read("run.json")["config"])

    def other_settings(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Where the stored settings differ from `config`. Paths and the device may change between attempts."""
        free = {*PLACES, "device", *unread_settings(config.strategy)}
        return {name: pair for name, pair in differences(self.stored_config(), config).items() if name not in free}

    @property
    def is_of_earlier_version(self) -> bool:
        return self.has("run.json") and older.is_earlier(self.read("run.json")["version"])

    def settings_for(self, asked: Config) -> Config:
        """The settings with which a command goes on in this folder."""
        if not self.is_of_earlier_version:
            return asked
        config = older.kept_settings(self.stored_config(), asked)
        idle = idle_settings(config)
        kept = {name: value for name, (value, _) in differences(config, asked).items() if name not in idle}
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
        then = dict(
            entry.rsplit(" ", 1) for entry in begun["edits"].split(", ") if entry and not entry.startswith(EARLIER)
        )
        names = code.files.keys() | (then if self.is_of_earlier_version else ())  # its files may have moved since
        if changed := sorted(name for name in names if then.get(name, "") != code.files.get(name)):
            raise UserError(f"{self.path} was made with other code in {', '.join(changed)}; {how}")

    @contextmanager
    def claimed(self, config: Config, data: dict[str, Any], code: Code | None = None) -> Iterator[None]:
        """Hold the folder for this run."""
        self.check(config, data, code)
        with locked(self.path / "lock", wait=False):
            self.check(config, data, code)
            for leftover in self.path.glob(".*.partial"):  # of a write that was killed
                leftover.unlink()
            self._finish_checkpoint()
            if not self.has("run.json"):
                code = code or Code()
                edits = ", ".join(code.edits)
                begun = RunFile(config=saved_settings(config), data=data, version=VERSION, code=code.users, edits=edits)
                self.write("run.json", begun)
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
                raise UserError(
                    f"{self.path} is, or lies inside, {flag(name)}, which is never written to; give another --out"
                )
