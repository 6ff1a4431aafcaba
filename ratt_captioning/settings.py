"""What the package adds to config.py's settings and tables, and questions about the settings of runs."""

from collections.abc import Sequence
from dataclasses import Field, dataclass, field
from pathlib import Path
from typing import Any

import config as papers
from base import UserError
from config import (
    DECODERS,
    EDITION,
    LAMBDAS,
    METHODS,
    PREPARING,
    PRESETS,
    RESERVED,
    SETTINGS,
    SOURCE,
    SPLITS,
    WITHOUT_PHOTOS,
    Method,
    Trait,
    Values,
    built_in,
    decoder_of,
    flag,
    setting,
    settings_in,
)

INPUTS = Path(papers.__file__).resolve().with_name("inputs")  # what reproduce.sh reads
TABLE_ENCODER = "google/siglip-base-patch16-224"
OWN_PARTS = ("image", "embed", "input", "recurrent", "classifier", "bias")

_READING = Trait.DATA | Trait.PLACE | Trait.WITH_DATA  # how --data is read
_TABLE = {"dataset": "table"}
_LOW_RANK = {"own_form": "low-rank"}


@dataclass(frozen=True, kw_only=True)
class Config(papers.Config):
    """The papers' settings, and those of our additions."""

    dataset: str = field(default="toy", metadata=SETTINGS["dataset"].metadata)

    photos: str = setting("", "its folder of photos", group="your own table", needs=_TABLE, traits=SOURCE)
    columns: str = setting("", "its columns, as in image=file,caption=title", needs=_TABLE, traits=_READING)
    encoding: str = setting("", "its text encoding, such as cp1252, if not UTF-8", needs=_TABLE, traits=_READING)
    paragraphs: bool = setting(False, "each .txt is one caption", needs=_TABLE, traits=Trait.DATA | Trait.WITH_DATA)

    from_: str = setting("", "a finished run to go on from", group="our additions", traits=Trait.PATH | Trait.CORPUS)
    neighbours: int = setting(0, "training photos whose captions are candidates too", limit=1000, traits=Trait.FIXED)
    neighbour_encoder: str = setting(
        "",
        "finds those, for a decoder that reads rows",
        unless={"neighbours": 0},
        traits=Trait.MODEL | Trait.CORPUS | Trait.FIXED,
    )
    curves: str = setting("all", "own: an epoch scores its own task alone, and no task is scored early", "all", "own")
    memory: int = setting(200, "images stored per task", least=1, limit=10**9, of="replay")
    rehearsals: int = setting(1, "passes over the stored images per epoch", limit=1000, of="replay")
    own_form: str = setting("rounded", "of a task's changes", "low-rank", "rounded", of="ratt+", traits=Trait.FIXED)
    budget: float = setting(0.05, "a task's share of parameters", limit=10, of="ratt+", needs=_LOW_RANK)
    own: str = setting("image,recurrent,classifier,bias", f"some of {','.join(OWN_PARTS)}", of="ratt+", needs=_LOW_RANK)
    first_share: float = setting(1.0, "share of the units for the first task", least=0.1, most=1, of="ratt+")
    later_share: float = setting(0.25, "and of the free ones for others", most=1, of="ratt+", unless={"first_share": 1})
    own_scale: float = setting(20.0, "factor on the low-rank changes", of="ratt+", needs=_LOW_RANK, traits=Trait.FIXED)
    video_encoder: str = setting(
        "r3d_18",
        "msvd: a torchvision video network, or its weights file",
        needs={"dataset": "msvd", "features": ""},
        traits=Trait.MODEL | Trait.CORPUS,
    )
    photo_rules: int = setting(
        EDITION,
        "the encoder's edition",
        least=1,
        most=EDITION,
        follows="tokens",
        traits=Trait.EDITION | Trait.FIXED | PREPARING,
    )

    added: tuple[tuple[str, Any], ...] = ()  # the settings that a user's method declares, with their values
    given_by_flags: frozenset[str] = field(default=frozenset(), compare=False)  # the names of those settings

    def __post_init__(self) -> None:
        vars(self).update({name: value for name, value in self.added if name not in SETTINGS})  # to read like ours
        super().__post_init__()
        if unknown := set(self.own.split(",")) - {*OWN_PARTS, ""}:
            raise UserError(f"--own {min(unknown)}: choose from {', '.join(OWN_PARTS)}")


# The class of this decoder is in methods/vlm.py, and needs torch.
VLM = Method(
    "vlm",
    "SmolVLM",
    reads=("rows", "factors"),
    defaults=dict(
        encoder="HuggingFaceTB/SmolVLM-256M-Instruct", factors=8, centre="none", dropout=0.0,
        lr=1.5e-3, schedule="decay", clip=1.0, batch=10, epochs=2, first_epochs=2, select="loss",
        beam=1, max_words=0, unk=False, curves="own", fisher_captions=100, neighbour_encoder=TABLE_ENCODER,
    ),
    tuned={"ewc": 30, "lwf": 0.3, "ratt": 0.03},  # the best on the validation photos of `hundred`
    ignores=("embedding", "hidden", "init_range"),
)  # fmt: skip

SETTINGS.update(settings_in(Config))
METHODS["ratt+"] = built_in("ratt+", "RATT+", ours=True, cost=1.2, exact=True)
METHODS["replay"] = built_in("replay", "Replay", ours=True, cost=1.2)
DECODERS["vlm"] = VLM
RESERVED.extend([METHODS["ratt+"], METHODS["replay"], VLM])
SPLITS.update(toy=SPLITS["coco"], table=("",))
PRESETS["small"].update(rehearsals=2)
PRESETS["toy"].update(memory=20, own_form="low-rank", own=",".join(OWN_PARTS), first_share=0.9, own_scale=2.0)
PRESETS["own"] = PRESETS["few"] | dict(
    lr=3e-3, batch=0, epochs=40, first_epochs=40, dropout=0.5, patience=2, beam=10, neighbours=12, curves="own"
)
WITHOUT_PHOTOS.update(own_form="low-rank")
LAMBDAS["small", "table"] = {"ratt": 100}


def having(traits: Trait) -> list[str]:
    """The settings that have any of these traits."""
    return [name for name, spec in SETTINGS.items() if spec.metadata["traits"] & traits]


PLACES = having(Trait.PATH | Trait.PLACE)  # where the data lies; what it holds is compared by checksums
DATA_SETTINGS = having(Trait.DATA)


def settings_read(method: Method) -> set[str]:
    return {*method.reads, *method.settings}


def shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def reads_rows(config: Config) -> bool:
    return "rows" in decoder_of(config.decoder).reads


def all_settings() -> dict[str, Field[Any]]:
    """Ours, and those that users' methods declare."""
    methods = [*METHODS.values(), *DECODERS.values()]
    return SETTINGS | {name: spec for method in methods for name, spec in method.settings.items()}


def unread_settings(strategy: str) -> set[str]:
    """The settings that only other strategies read. One whose `Method` is not at hand may read any of ours."""
    special = {name for method in METHODS.values() for name in settings_read(method)}
    return special - (settings_read(METHODS[strategy]) if strategy in METHODS else SETTINGS.keys())


def settings_of(config: Config) -> Values:
    """Every setting by name, with those that a user's method declares."""
    return {name: getattr(config, name) for name in SETTINGS} | dict(config.added)


def without_folder(value: Any) -> Any:
    """An absolute path is cut to its last name, for what users pass on to others. Any other value stays."""
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def shareable_settings(values: Values) -> Values:
    """`without_folder` of each. Stored settings have those of a user's method in a dict of their own."""
    return {
        name: shareable_settings(value) if isinstance(value, dict) else without_folder(value)
        for name, value in values.items()
    }


def differences(one: Config, other: Config) -> dict[str, tuple[Any, Any]]:
    ours, theirs = settings_of(one), settings_of(other)
    return {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)}


def experiment_of(config: Config) -> Values:
    """The settings that all seeds of one experiment share, wherever they ran and their files lie."""
    left_out = {*PLACES, "seed", "device", *unread_settings(config.strategy)}
    return {name: value for name, value in settings_of(config).items() if name not in left_out}


def varied_settings(experiments: Sequence[Values]) -> list[str]:
    """The settings to which some experiments give different values."""
    names = {
        name for one in experiments for other in experiments for name in one if other.get(name, one[name]) != one[name]
    }
    return sorted(without_followers(names))


def without_followers(names: set[str]) -> set[str]:
    """A flag for --epochs sets --first-epochs too, so the first stands for both."""
    return names - {name for name, spec in SETTINGS.items() if spec.metadata["follows"] in names}


def idle_settings(config: Config) -> dict[str, str]:
    """Each setting that has no effect on a run, and the flag that makes it so."""
    idle = dict.fromkeys(unread_settings(config.strategy), f"--strategy {config.strategy}")
    for decoder in DECODERS.values():
        lacked = {*decoder.reads, *decoder.settings} - settings_read(decoder_of(config.decoder))
        idle |= dict.fromkeys(lacked, f"--decoder {config.decoder}")
    if "tags" in idle:
        idle["tag_folds"] = idle["tags"]
    idle |= dict.fromkeys(decoder_of(config.decoder).ignores, f"--decoder {config.decoder}")
    if config.from_:
        idle["first_epochs"] = "--from"
    for name, spec in SETTINGS.items():
        causes = [other for other, value in spec.metadata["needs"].items() if getattr(config, other) != value]
        causes += [other for other, value in spec.metadata["unless"].items() if getattr(config, other) == value]
        for other in causes:
            value = "" if other in PLACES else f" {shown(getattr(config, other))}"
            idle.setdefault(name, flag(other) + value)
    return idle
