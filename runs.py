"""The run folder: the types of its files, its lock, and the refusal to mix two runs in it."""

import io
import itertools
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict, cast, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np
from filelock import FileLock, Timeout

from config import (
    PATHS,
    TOKEN_RULES,
    VERSION,
    Config,
    defaulted_in,
    differences,
    flag,
    settings_of,
    under_former_defaults,
)
from evaluate import METRICS, References, words
from files import UserError, check_format, file_name, read_json, say, write_json, write_whole

if TYPE_CHECKING:
    import torch

FORMAT = 1
SCORE_KEYS = (*METRICS, "Bleu_4_paper")
_Scores = dict[str, float]  # by metric
_Matrix = list[list[float | None]]  # [after task i][on task j]; None where task j's data was not at hand
# What pickle calls to rebuild numpy's numbers and arrays, which earlier releases stored in a strategy's memory.
_NUMPY_TYPES: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0], np.ndarray, np.dtype]
_NUMPY_TYPES += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]


class Point(TypedDict):
    """One epoch of the curves."""

    task: str
    epoch: int
    phase: NotRequired[int]  # of a strategy that has several, after the first
    loss: float
    Bleu_4: dict[str, float]  # greedy, on each task's validation images
    parts: NotRequired[dict[str, float]]  # of the loss, by name
    Bleu_4_paper: NotRequired[float]  # of the task in training, where that picks the epoch
    val_loss: NotRequired[float]
    seconds: dict[str, float]  # "train", "validate" and, in a task's last epoch, "other": its tagger or Fisher pass


class Pooled(TypedDict):
    test: _Scores
    test_auto: _Scores
    guessed_right: float


class Row(TypedDict):
    """Every task's scores, after one has been learned."""

    after: str
    best_epoch: int | None
    val: dict[str, _Scores]
    test: dict[str, _Scores]
    test_auto: dict[str, _Scores]
    guessed_right: dict[str, float]
    pooled: NotRequired[Pooled]  # the last row only
    decoding: NotRequired[list[int]]  # --beam and --max-words, in a row that an earlier run scored


class TestImage(TypedDict):
    id: int | str
    photo: str | None
    captions: list[str]


class TaskSummary(TypedDict):
    fingerprint: str
    images: dict[str, int]
    vocabulary: list[str]
    test: list[TestImage]


class History(TypedDict):
    """The record so far. It holds only numbers and text, and travels in the checkpoint."""

    data: dict[str, TaskSummary]
    rows: list[Row]
    curves: list[Point]
    scorer: NotRequired[int]  # the `evaluate.SCORER` that made the rows
    lineage: NotRequired[str]  # equal for runs whose earlier runs, under --from, differ in their seeds alone
    differing: NotRequired[dict[str, list[str]]]  # the settings that an ensemble's members do not share


class Checkpoint(TypedDict):
    model: dict[str, Any]  # `Captioner.saved`
    others: list[dict[str, Any]]
    record: History


class EpochState(TypedDict, total=False):
    """epoch.pt: all that an interrupted task goes on from."""

    position: int
    phase: int
    curve: list[Point]
    taggers: list[dict[str, "torch.Tensor"]]
    parameters: list["torch.Tensor"]
    adam: tuple[list[list["torch.Tensor"]], list["torch.Tensor"]]  # moments and steps
    memory: dict[str, Any]  # the strategy's
    best: list["torch.Tensor"]
    best_memory: dict[str, Any]
    best_captions: dict[str, list[str]]
    best_merit: float
    best_epoch: int


class _Run(TypedDict):
    config: dict[str, Any]
    data: dict[str, Any]  # `Corpus.identity`
    version: NotRequired[str]  # of the program that began it
    code: NotRequired[str]  # a checksum of a user's strategy and decoder


class DataFile(TypedDict):
    tasks: dict[str, TaskSummary]
    encoder: str
    width: int
    together: dict[str, dict[str, int]]
    notes: list[str]
    drawn: dict[str, str]


class Results(TypedDict):
    config: dict[str, Any]
    tasks: list[str]
    after: list[str]
    val: dict[str, _Matrix]
    test: dict[str, _Matrix]
    test_auto: dict[str, _Matrix]
    guessed_right: _Matrix
    pooled: Pooled
    best_epochs: list[int | None]
    curves: list[Point]
    units: dict[str, list[list[int]]]
    parameters: dict[str, Any]
    tagger: dict[str, dict[str, _Scores]]
    tag_examples: dict[str, list[dict[str, Any]]]
    members: int
    environment: dict[str, str]
    method: NotRequired[dict[str, Any]]  # the strategy's label, whether it is ours, and the settings that it ignores
    decoded_alike: NotRequired[list[bool]]  # whether each row was decoded as the last was
    scorer: NotRequired[int]
    lineage: NotRequired[str]
    differing: NotRequired[dict[str, list[str]]]


def check_layout(value: Any, kind: Any, source: Path, place: str = "") -> None:
    """Refuse JSON that does not fit one of the types above."""
    outer = get_origin(kind) or (dict if is_typeddict(kind) else kind)
    allowed = get_args(kind) if outer is UnionType else (outer,)
    if float in allowed:
        allowed += (int,)
    if kind is not Any and not isinstance(value, allowed):
        raise UserError(f"{source} is damaged: {place or 'its content'} is missing or of another kind; restore it")
    if is_typeddict(kind):
        for key, inner in get_type_hints(kind).items():
            if key in value or key in kind.__required_keys__:
                check_layout(value.get(key, ...), inner, source, f"{place}/{key}")
    elif outer in (dict, list):
        for name, item in value.items() if outer is dict else enumerate(value):
            check_layout(item, get_args(kind)[-1], source, f"{place}/{name}")


def other_data(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Where two `Corpus.identity` differ. A folder that has no checksum of its photos is taken at its word."""
    return [key for key in {**now, **stored} if stored.get(key) != now.get(key) and (key != "photos" or key in stored)]


class Held(UserError):
    """Another process has the run's lock."""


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
        check_format(content.get("format") if isinstance(content, dict) else None, FORMAT, self.path / name)
        layouts = {"run.json": _Run, "data.json": DataFile, "results.json": Results}
        check_layout(content, layouts.get(name, Any), self.path / name)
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

    def intact(self, name: str) -> io.BytesIO:
        """torch's files are zips, but torch does not look at their checksums."""
        content = io.BytesIO((self.path / name).read_bytes())
        try:
            with zipfile.ZipFile(content) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(member)
        except Exception as error:  # a damaged header raises whatever its decoder does
            raise UserError(f"{self.path / name} is damaged; restore it, or train the run again") from error
        content.seek(0)
        return content

    def load(self, name: str, device: "torch.device") -> Any:
        """A `Checkpoint` or an `EpochState`."""
        import torch  # counting images and reading results do without it

        try:
            with torch.serialization.safe_globals(_NUMPY_TYPES):
                content = torch.load(self.intact(name), device, weights_only=True)
        except (RuntimeError, ValueError, pickle.UnpicklingError) as error:
            if "memory" in str(error):
                raise
            raise UserError(f"{self.path / name} is damaged; restore it, or train the run again") from error
        check_format(content.get("format") if isinstance(content, dict) else None, FORMAT, self.path / name)
        return content

    def save(self, name: str, content: Checkpoint | EpochState) -> None:
        import torch

        buffer = io.BytesIO()
        torch.save({"format": FORMAT, **content}, buffer)
        write_whole(self.path / name, buffer.getbuffer())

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

    def scored_again(self, task: str, images: Sequence[TestImage], afters: Sequence[str]) -> dict[str, _Scores]:
        """A task's stored test captions under today's scorer, by the task after which they were written."""
        references = References.of([image["captions"] for image in images])
        written = {after: self.test_captions(after, task, len(images)) for after in afters}
        return {after: references.scores(list(map(words, own))) for after, own in written.items() if own}

    def stored_config(self) -> Config:
        return Config.from_saved(self.read("run.json")["config"])

    def other_settings(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Where the stored settings differ from `config`. Paths and the device may change between attempts."""
        changed = differences(self.stored_config(), config)
        return {name: pair for name, pair in changed.items() if name not in (*PATHS, "columns", "encoding", "device")}

    def former_defaults(self, config: Config) -> dict[str, Any]:
        """The stored settings that differ from `config`, if all of them were once the defaults of the same flags."""
        if not self.has("run.json"):
            return {}
        changed = self.other_settings(config)
        former = [settings_of(then) for then in under_former_defaults(config)]
        kept = {name: was for name, (was, _) in changed.items() if any(was == then.get(name) for then in former)}
        return kept if kept.keys() == changed.keys() else {}

    def settings_for(self, config: Config) -> Config:
        """`config`, but where no flag gave a value and the folder began with an earlier default, that default."""
        if not (kept := self.former_defaults(config)):
            return config
        say(f"{self.path} keeps the settings that it began with: {', '.join(f'{flag(n)} {kept[n]}' for n in kept)}")
        return replace(config, **kept)

    def check(self, config: Config, data: dict[str, Any] | None = None, code: str | None = None) -> None:
        """Refuse a folder that holds anything but this very run. Data counts by content, not by path."""
        self._check_place(config)
        names = {file.name for file in self.path.glob("*")}
        if "run.json" not in names:
            if names - {"lock", "run.json.partial"}:
                raise UserError(f"{self.path} is not empty and is not a run folder; give another --out")
            return
        changed = [f"{flag(name)} {was} there, {now} here" for name, (was, now) in self.other_settings(config).items()]
        if data is not None:
            changed += [f"other {name}" for name in other_data(self.read("run.json")["data"], data)]
        if changed:
            raise UserError(f"{self.path} holds a different run ({'; '.join(changed)}); give another --out")
        if code is not None and self.read("run.json").get("code", code) != code:
            raise UserError(
                f"{self.path} was made with other code for its strategy or decoder; "
                "give --fresh to set it aside and start again"
            )

    @contextmanager
    def claimed(self, config: Config, data: dict[str, Any], code: str | None = None) -> Iterator[None]:
        """Hold the folder for this run."""
        self.check(config, data, code)
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self.check(config, data, code)
            if not self.has("run.json"):
                self.write("run.json", {"config": config.saved(), "data": data, "version": VERSION, "code": code or ""})
            yield

    def set_aside(self, config: Config) -> None:
        """For --fresh: rename the folder, if it holds a run, so that `config` can start again in its place."""
        self._check_place(config)
        if not self.has("run.json"):
            return
        names = (self.path.resolve().with_name(f"{self.path.resolve().name}.old{n}") for n in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        with self._locked():  # refuses a run in progress
            pass
        self.path.resolve().rename(aside)
        say(f"set {self.path} aside, as {aside}")

    def _check_place(self, config: Config) -> None:
        for name in ("data", "from_"):
            if getattr(config, name) and self.path.resolve().is_relative_to(getattr(config, name)):
                raise UserError(
                    f"{self.path} is, or lies inside, {flag(name)}, which is never written to; give another --out"
                )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The system drops the lock when the process dies."""
        try:
            with FileLock(self.path / "lock", timeout=0):
                yield
        except Timeout as error:
            raise Held(
                f"another process is writing {self.path}; if none is, this file system kept a killed job's lock: "
                f"delete {self.path / 'lock'}"
            ) from error


def default_folder(config: Config, root: Path, beside: Sequence[Config] = ()) -> Path:
    """A run's folder under `root`, where the runs `beside` it need theirs too.

    `Config.name` leaves out --tokens, so that a folder begun under older rules is found. Where two runs differ in that
    alone, the one that came first keeps the plain name. A folder begun before centring was the default is found too.
    """
    uncentred = RunFolder(root / replace(config, centre="none").name())
    if not RunFolder(root / config.name()).has("run.json") and "centre" in uncentred.former_defaults(config):
        return uncentred.path
    plain = RunFolder(root / config.name())
    apart = root / f"{config.name()}-tokens{config.tokens}"
    has_rival = any(differences(config, other).keys() == {"tokens"} for other in beside)
    if plain.has("run.json"):
        adopts = not has_rival and "tokens" in defaulted_in(config)
        fits = adopts or plain.stored_config().tokens == config.tokens
    else:
        fits = not has_rival or config.tokens == TOKEN_RULES
    return plain.path if fits and not apart.exists() else apart
