"""What each file of a run folder holds, as types, and the check of a file against its type."""

from pathlib import Path
from types import UnionType
from typing import Any, NotRequired, TypedDict, get_args, get_origin, get_type_hints, is_typeddict

from base import UserError
from config import SETTINGS, Values, flag
from evaluate import Point
from ratt_captioning.settings import Config

FORMAT = 1  # of every file that we write, but for these
CHECKPOINT_FORMAT = 3  # format 1 had both in one file, and 2 had the task guesser's sums in checkpoint.pt
RECORD_FORMAT = 2  # format 1 had no examples, and no image's CIDEr as the authors computed it
PRIVATE = "private_data.pt"  # the file beside a checkpoint, which has all that it keeps of the user's data
LOOKUP, MODEL_ALONE, NEIGHBOURS_ALONE = "the lookup", "the model alone", "the neighbours alone"  # a run's rivals
_Scores = dict[str, float]  # by metric
_Matrix = list[list[float | None]]  # [after task i][on task j]; None where task j's data was not at hand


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
    decoding: NotRequired[list[int]]  # --beam, --max-words and --unk, in a row that an earlier run scored


class TestImage(TypedDict):
    id: int | str
    photo: str | None
    captions: list[str]


class TaskSummary(TypedDict):
    fingerprint: str
    images: dict[str, int]
    vocabulary: list[str]
    test: list[TestImage]
    seen: NotRequired[float]  # the share of its test captions that also occur in training


class History(TypedDict):
    """The record so far. It holds only numbers and text, and travels in the checkpoint."""

    data: dict[str, TaskSummary]
    rows: list[Row]
    curves: list[Point]
    scorer: NotRequired[int]  # the `treebank.SCORER` that made the rows
    lineage: NotRequired[str]  # equal for runs whose earlier runs, under --from, differ in their seeds alone
    differing: NotRequired[dict[str, list[str]]]  # the settings that an ensemble's members do not share
    untrained: NotRequired[dict[str, _Scores]]  # as in `Results`
    warnings: NotRequired[list[str]]  # about the data of the earlier runs, under --from


class Checkpoint(TypedDict):
    """As the program has it. privacy.py says which parts go into which of its two files."""

    model: dict[str, Any]  # `Captioner.saved`
    others: list[dict[str, Any]]
    record: History


class RunFile(TypedDict):
    config: dict[str, Any]
    data: dict[str, Any]  # `Corpus.identity`
    version: str  # of the program that began it
    code: str | None  # a checksum of a user's strategy and decoder, where it is known
    edits: str  # our files that were not as released, with their checksums


class DataFile(TypedDict):
    tasks: dict[str, TaskSummary]
    encoder: str
    width: int
    together: dict[str, dict[str, int]]
    notes: list[str]
    drawn: dict[str, str]  # the part of each of a table's photos, by path
    subjects: dict[str, str]  # the same of each group, file's content and thumbnail
    checksums: dict[str, str]  # of a table's photos, by path
    warnings: list[str]  # all that was said while the data was read


class Rival(TypedDict):
    """Other captions of a task's test images, for the run's own to be compared with."""

    Bleu_4: float
    CIDEr: list[float]  # of each image


class Consensus(TypedDict):
    trust: str  # in the model, as validation data chose it
    copied: float  # the share of the final test captions that a training photo has, word for word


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
    units: dict[str, list[list[int]]]  # by kind and then by task, 1 where its mask is above a half
    parameters: dict[str, Any]
    tag_examples: dict[str, list[dict[str, Any]]]
    members: int
    environment: dict[str, str]
    method: dict[str, Any]  # the strategy's label, whether it is ours, and the settings that it ignores
    decoded_alike: list[bool]  # whether each row was decoded as the last was
    scorer: int
    lineage: str
    differing: dict[str, list[str]]
    rivals: dict[str, dict[str, Rival]]  # by the name of the way to caption, and then by task
    consensus: dict[str, Consensus]  # by task, under --neighbours
    untrained: dict[str, _Scores]  # each later task's test scores before any training, under --curves all


class Origin(TypedDict):
    """What made a run, besides its settings."""

    version: str  # of the program that began it
    code: str | None  # this and `edits` are as in `RunFile`
    edits: str
    features: str  # a checksum
    earlier_run: str  # a checksum of what it went on from


class TestSet(TypedDict):
    """The images that a run was scored on."""

    checksum: str  # of each task's ids, in order
    sketch: list[int]  # of their references, by `scores.caption_sketch`
    ids: dict[str, list[str]]  # by task


class Example(TestImage):
    """A test image with what a run wrote for it. In a record it has no photo, and one of its references."""

    place: int  # among its task's test images
    written: dict[str, str]  # by the task after which it was written: its own and the last


class Meteor(TypedDict):
    scores: list[Any]  # by task
    obstacle: str  # why there are none


# What the bootstrap needs of a task's test images: "cider" of each, and "counts", a row for each of `bleu_counts`.
# With "authors_" before them, they are as the authors scored; a record of format 1 may lack those.
Scored = dict[str, list[Any]]


class RecordFile(TypedDict):
    """A finished run as gzipped JSON: the values of these properties of `scores.Run`, with null where undefined."""

    format: int
    checksum: str  # of all other keys
    results: Results  # with `tag_examples` for `examples` alone, and each path cut to its last name
    data: DataFile  # with no vocabularies, test images, `drawn`, `subjects` or `checksums`
    test_set: TestSet  # with no ids and no sketch of a user's table
    examples: dict[str, list[Example]]  # by task, those that are a public dataset's
    origin: Origin
    has_older_scores: bool
    per_image: list[Scored | None]
    fresh_per_image: list[Scored | None]
    authors_cider: list[float | None]
    meteor: Meteor
    authors_meteor: Meteor
    shared_words: list[list[int]]
    wrote_unk: bool
    variety: list[float | None]
    kept_bytes: list[float | None]


def check_layout(value: Any, kind: Any, source: Path, place: str = "") -> None:
    outer = get_origin(kind) or (dict if is_typeddict(kind) else kind)
    allowed = tuple(get_origin(one) or one for one in get_args(kind)) if outer is UnionType else (outer,)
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


def check_format(content: Any, source: Path, newest: int = FORMAT) -> None:
    found = content.get("format") if isinstance(content, dict) else None
    if found not in range(1, newest + 1):
        how = "it comes from a newer version or from another program"
        raise UserError(f"{source} has format {found} and this version reads format {newest}; {how}")


def saved_settings(config: Config) -> Values:
    saved = {name.rstrip("_"): getattr(config, name) for name in SETTINGS}
    if config.added:
        saved["added"] = dict(config.added)
    return saved


def config_from(saved: Values) -> Config:
    """The inverse of `saved_settings`."""
    names = {name.rstrip("_"): name for name in SETTINGS}
    if unknown := saved.keys() - {*names, "added"}:
        raise UserError(f"the run has the setting {flag(min(unknown))}; upgrade to open it")
    values = {name: saved.get(key) for key, name in names.items()}
    for name, value in values.items():
        is_text = SETTINGS[name].type is str
        if value is None or isinstance(value, str) != is_text:
            raise UserError(f"the run's stored {flag(name)} is damaged; restore the file")
    return Config(**values, added=tuple(saved.get("added", {}).items()))  # type: ignore[arg-type]
