"""What the package adds to config.py's settings, how flags become a run's `Config`, and questions about those."""

from collections.abc import Collection, Sequence
from dataclasses import Field, dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

import config as papers
from base import UserError, nearest
from config import DECODERS, EDITION, SETTINGS, Trait, Values, decoder_of, flag, method_of, setting
from ratt_captioning.files import cache_folder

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

    photos: str = setting("", "its folder of photos", group="your own table", needs=_TABLE, traits=papers.SOURCE)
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
        traits=Trait.EDITION | Trait.FIXED | papers.PREPARING,
    )

    added: tuple[tuple[str, Any], ...] = ()  # the settings that a user's method declares, with their values
    given_by_flags: frozenset[str] = field(default=frozenset(), compare=False)  # the names of those settings

    def __post_init__(self) -> None:
        vars(self).update({name: value for name, value in self.added if name not in SETTINGS})  # to read like ours
        super().__post_init__()
        if unknown := set(self.own.split(",")) - {*OWN_PARTS, ""}:
            raise UserError(f"--own {min(unknown)}: choose from {', '.join(OWN_PARTS)}")


# The class of this decoder is in methods/vlm.py, and needs torch.
VLM = papers.Method(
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

SETTINGS.update(papers.settings_in(Config))
papers.METHODS["ratt+"] = papers.built_in("ratt+", "RATT+", ours=True, cost=1.2, exact=True)
papers.METHODS["replay"] = papers.built_in("replay", "Replay", ours=True, cost=1.2)
DECODERS["vlm"] = VLM
papers.RESERVED.extend([papers.METHODS["ratt+"], papers.METHODS["replay"], VLM])
papers.SPLITS.update(toy=papers.SPLITS["coco"], table=("",))
papers.PRESETS["small"].update(rehearsals=2)
papers.PRESETS["toy"].update(memory=20, own_form="low-rank", own=",".join(OWN_PARTS), first_share=0.9, own_scale=2.0)
papers.PRESETS["own"] = papers.PRESETS["few"] | dict(
    lr=3e-3, batch=0, epochs=40, first_epochs=40, dropout=0.5, patience=2, beam=10, neighbours=12, curves="own"
)
papers.WITHOUT_PHOTOS.update(own_form="low-rank")
papers.LAMBDAS["small", "table"] = {"ratt": 100}


def having(traits: Trait) -> list[str]:
    return [name for name, spec in SETTINGS.items() if spec.metadata["traits"] & traits]


PLACES = having(Trait.PATH | Trait.PLACE)  # where the data lies; what it holds is compared by checksums
DATA_SETTINGS = having(Trait.DATA)


def shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def reads_rows(config: Config) -> bool:
    return "rows" in decoder_of(config.decoder).reads


def all_settings() -> dict[str, Field[Any]]:
    """Ours, and those that users' methods declare."""
    methods = [*papers.METHODS.values(), *DECODERS.values()]
    return SETTINGS | {name: spec for method in methods for name, spec in method.settings.items()}


def unread_settings(strategy: str) -> set[str]:
    """The settings that only other strategies read. One whose `Method` is not at hand may read any of ours."""
    special = {name for method in papers.METHODS.values() for name in method.all_read}
    return special - (papers.METHODS[strategy].all_read if strategy in papers.METHODS else SETTINGS.keys())


def settings_of(config: Config) -> Values:
    return {name: getattr(config, name) for name in SETTINGS} | dict(config.added)


def shareable(value: Any) -> Any:
    """With each absolute path in it cut to its last name, for what users pass on to others."""
    if isinstance(value, dict):
        return {name: shareable(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(shareable, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def differences(one: Config, other: Config) -> dict[str, tuple[Any, Any]]:
    ours, theirs = settings_of(one), settings_of(other)
    return {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)}


def experiment_of(config: Config) -> Values:
    """The settings that all seeds of one experiment share, wherever they ran and their files lie."""
    left_out = {*PLACES, "seed", "device", *unread_settings(config.strategy)}
    return {name: value for name, value in settings_of(config).items() if name not in left_out}


def varied_settings(experiments: Sequence[Values]) -> list[str]:
    pairs = combinations(experiments, 2)
    return sorted(without_followers({name for a, b in pairs for name in a.keys() & b if a[name] != b[name]}))


def without_followers(names: set[str]) -> set[str]:
    """A flag for --epochs sets --first-epochs too, so the first stands for both."""
    return names - {name for name, spec in SETTINGS.items() if spec.metadata["follows"] in names}


def idle_settings(config: Config) -> dict[str, str]:
    """Each setting that has no effect on a run, and the flag that makes it so."""
    idle = dict.fromkeys(unread_settings(config.strategy), f"--strategy {config.strategy}")
    for decoder in DECODERS.values():
        lacked = decoder.all_read - decoder_of(config.decoder).all_read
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


# From a command's flags to a `Config`: what config.py's `configure` does, for every dataset and under --from.

TABLE: Values = dict(preset="own", strategy="ratt+")  # for a user's own table, where no flag says otherwise
UNAIDED: Values = dict(decoder="lstm", neighbours=0)  # there, for every other strategy, and for all runs of a grid


def configure(**flags: Any) -> Config:
    flags = tidied(flags)
    asked = _experiment_for(flags) | {name: value for name, value in flags.items() if name in SETTINGS}
    if len(lambdas := method_of(asked.get("strategy", "")).lambdas) > 1 and "lambda_" not in flags:
        how = 'give its Method one for both, as in defaults={"lambda_": 1}'
        raise UserError(f"--strategy {asked['strategy']} builds on {' and '.join(lambdas)}, each with its own λ; {how}")
    return completed(defaults_for(Config(**asked)) | asked | flags, given=flags)


def defaults_for(config: Config) -> Values:
    on_this_data: Values = {}
    if config.dataset == "table":
        on_this_data = {"max_words": 0} | ({} if config.strategy == TABLE["strategy"] else UNAIDED)
    if config.dataset == "toy" and not (config.encoder or papers.named_encoder(config.features)):
        on_this_data = papers.WITHOUT_PHOTOS
    values = papers.defaults_for(config, on_this_data)
    if config.features:  # which stand in for a decoder's own encoder
        values.pop("encoder", None)
    return values


def dataset_of(flags: Values) -> str:
    return str(flags.get("dataset", "table" if Path(flags.get("data", "")).expanduser().is_file() else "toy"))


def _experiment_for(flags: Values) -> Values:
    """The dataset, preset and strategy where no flag names them."""
    dataset = dataset_of(flags)
    if dataset == "toy" and "dataset" not in flags and (path := flags.get("data") or flags.get("features")):
        if not Path(path).exists():
            raise UserError(f"{path} does not exist")
        raise UserError("say what kind of data that is: --dataset coco, flickr30k, msvd or table")
    if dataset == "table" and flags.get("recipe") != "authors":
        return TABLE | dict(dataset=dataset)
    return dict(dataset=dataset, preset="toy" if dataset == "toy" else "paper")


def tidied(flags: Values) -> Values:
    """Checked, and each value in one spelling, so that equal runs get equal names."""
    tidy: Values = {}
    for name, value in flags.items():
        value = value.item() if isinstance(value, np.generic) else value
        if spec := SETTINGS.get(name):
            papers.check_value(name, value, spec)
            if spec.type in (int, float) and value > spec.metadata["limit"]:
                raise UserError(f"{flag(name)} {value}: the limit is {spec.metadata['limit']:,}")
            value = float(value) if spec.type is float else value
        tidy[name] = str(Path(value).expanduser().resolve()) if value and _is_path(name, value) else value
    return papers.with_followers(tidy)


def _is_path(name: str, value: Any) -> bool:
    if name in having(Trait.MODEL) and value not in ("boxes", "pixels"):
        return str(value).endswith(".safetensors") or Path(value).expanduser().is_dir()
    return name in having(Trait.PATH)


def completed(values: Values, given: Collection[str]) -> Config:
    """The `Config` with these values. Those that only other strategies or decoders read are dropped."""
    strategy = method_of(values.get("strategy", Config.strategy))
    decoder = decoder_of(values.get("decoder", Config.decoder))
    if all(name in given and values[name] for name in ("encoder", "features")):
        check_encoder_beside_features(decoder.name)
    if unknown := values.keys() - all_settings().keys():
        raise UserError(f"there is no setting {min(unknown)}; the nearest are {nearest(min(unknown), SETTINGS)}")
    added = {}
    for name, spec in {**strategy.settings, **decoder.settings}.items():
        added[name] = values.get(name, spec.default)
        papers.check_value(name, added[name], spec)
    read = SETTINGS.keys() - unread_settings(strategy.name)
    ours = {name: value for name, value in values.items() if name in read}
    config = papers.checked(Config(**ours, added=tuple(added.items()), given_by_flags=frozenset(given)))
    return replace(config, **_data_defaults(config))


def check_encoder_beside_features(decoder: str) -> None:
    """Both are needed only where the encoder's model is the decoder's too."""
    if "encoder" not in decoder_of(decoder).defaults:
        raise UserError("give --encoder or --features, not both")


def _data_defaults(config: Config) -> Values:
    dataset = config.dataset
    if dataset in ("table", "msvd") and not config.data:
        raise UserError(f"--dataset {dataset} needs --data; docs/data.md shows what it holds")
    found: Values = {}
    # Later editions do not concern these splits, and equal runs get equal settings.
    if config.split in ("disjoint", "incremental"):
        found |= {name: min(4, getattr(config, name)) for name in having(Trait.EDITION)}
    if dataset != "toy" and not config.data:
        found["data"] = str(download_folder(dataset))
    if not config.features and not config.encoder:
        if dataset == "msvd" and Path(config.data, "features").is_dir():
            found["features"] = str(Path(config.data, "features"))
        else:
            found["encoder"] = {"toy": "pixels", "table": TABLE_ENCODER}.get(dataset, papers.PAPER_ENCODER)
    return found


def download_folder(dataset: str) -> Path:
    return (cache_folder() / "datasets" / dataset).resolve()


# Under --from.


def going_on(earlier: Config, flags: Values) -> Config:
    """The settings under --from: flags over those of the earlier run."""
    if earlier.strategy == "joint":
        raise UserError("a joint run learns all its tasks at once, so --from cannot add one to it")
    flags = tidied({"photo_rules": earlier.photo_rules} | flags)
    if Path(flags.get("data", "")).is_file() and earlier.dataset in ("toy", "coco", "flickr30k", "msvd"):
        flags.setdefault("dataset", "table")
    values = _inherited(earlier, flags)
    if flags.get("preset", earlier.preset) != earlier.preset:
        values |= _departures(values | flags)
    if flags.get("dataset", earlier.dataset) == "table":
        values["max_words"] = 0  # each old task keeps its own limit
    config = completed(values | flags, given=flags)
    for name, (was, now) in differences(earlier, config).items():
        if name in (*having(Trait.FIXED), *decoder_of(config.decoder).settings) and name not in idle_settings(config):
            raise UserError(f"{config.from_} was trained with {flag(name)} {was}, not {now}")
    return config


def _inherited(earlier: Config, flags: Values) -> Values:
    """The earlier run's settings, but for those that belong to data which the flags replace."""
    dropped = having(Trait.ANEW)
    if flags.get("dataset", earlier.dataset) != earlier.dataset:
        dropped += set(DATA_SETTINGS) - {"dataset"}
    if "data" in flags:
        dropped += having(Trait.WITH_DATA)
    if flags.get("features"):
        dropped.append("encoder")
    if "encoder" in flags:
        dropped.append("features")
    return {name: value for name, value in settings_of(earlier).items() if name not in dropped}


def _departures(values: Values) -> Values:
    """What another --preset changes under --from: where it departs from the paper's values, and weights allow it."""
    asked = Config(**{name: value for name, value in values.items() if name in SETTINGS})
    fixed = having(Trait.FIXED | Trait.MODEL)
    changeable = {name: value for name, value in defaults_for(asked).items() if name not in fixed}
    return {name: new for name, new in changeable.items() if name == "lambda_" or new != getattr(Config, name, None)}
