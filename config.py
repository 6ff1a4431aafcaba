"""Every setting of the papers' runs, their presets and λ, and how some flags become a whole `Config`.

Each field of `Config` is a flag, and a new setting is one more such line. Flags go over the tables below it, and those
over its defaults.
"""

import math
import zipfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields, replace
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from base import UserError

VERSION = "0.5.0"
EDITION = 6  # of the rules for reading data; a stored run keeps the one that it began with
PAPER_ENCODER = "timm/resnet152.tv_in1k"
PAPER_METHODS = ("ft", "ewc", "lwf", "ratt")
MASK_LAYERS = ("lstm", "lstm+classifier", "lstm+embedding", "all")

Values = dict[str, Any]  # by the name of a setting


class Trait(Flag):
    """What the program must know of a setting besides its value."""

    PATH = auto()  # It names a file or a folder.
    MODEL = auto()  # It names a pretrained model, or that model's file or folder.
    PLACE = auto()  # Like a path, it may change between attempts, since the data is compared by content.
    DATA = auto()  # It decides the tasks' images and captions. Parsed annotations are cached by these settings.
    WITH_DATA = auto()  # It describes one --data, so --from drops it when given another.
    CORPUS = auto()  # It decides tokens or features. Runs share their loaded data only if they agree in it.
    FIXED = auto()  # The stored weights depend on it, so --from cannot change it.
    ANEW = auto()  # --from does not take it over.
    NEUTRAL = auto()  # It says which experiment a run is, or where it ran, so it is no departure from a paper.
    EDITION = auto()  # Only stored runs need it, so --help leaves it out.


_NO_TRAITS = Trait(0)
DESIGN = Trait.FIXED | Trait.NEUTRAL  # which method or network a run is
SOURCE = Trait.DATA | Trait.PATH | Trait.WITH_DATA  # a file that goes with --data
PREPARING = Trait.CORPUS | Trait.NEUTRAL


def setting(
    default: Any,
    help: str,
    *choices: str,
    least: float = 0,
    most: float = math.inf,
    limit: float = math.inf,
    group: str = "",
    traits: Trait = _NO_TRAITS,
    of: str = "",
    needs: Mapping[str, Any] = {},
    unless: Mapping[str, Any] = {},
    follows: str = "",
) -> Any:
    """Declare a setting. Its default gives its flag's type.

    limit    bounds a flag alone, so that a stored run opens whatever its sizes
    group    starts a section of --help
    of       the only strategies of ours that read it, with commas
    needs    the values that other settings must have for it to have an effect
    unless   the values of other settings under which it has none
    follows  another setting, whose flag sets this one too
    """
    if type(default) not in (bool, int, float, str):
        raise UserError(f"a setting's default gives its flag's type, so {default!r} must be a number, text or a bool")
    about = {
        "help": f"{of}: {help}" if of else help,
        "choices": choices or None,
        "range": (least, most),
        "limit": limit,
        "group": group,
        "traits": traits,
        "of": of.replace(",", " ").split(),
        "needs": needs,
        "unless": unless,
        "follows": follows,
    }
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes and the schedule are those of the RATT paper on COCO."""

    strategy: str = setting("ratt", "how to learn task after task", group="method", traits=DESIGN)
    recipe: str = setting("ours", "authors: what the RATT authors' code computes", "ours", "authors", traits=DESIGN)
    lambda_: float = setting(1.0, "weight of the added loss", of="ewc, lwf, ratt")  # theirs are in LAMBDAS
    masks: str = setting("hard", "soft is the published method", "hard", "soft", of="ratt", traits=DESIGN)
    s_max: float = setting(400.0, "final steepness of the masks", least=1, of="ratt", traits=Trait.FIXED)
    mask_layers: str = setting("all", "the layers that masks protect", *MASK_LAYERS, of="ratt", traits=DESIGN)
    temperature: float = setting(1.0, "softens both distributions", least=0.01, of="lwf")
    fisher_captions: int = setting(
        2000, "captions behind the Fisher estimate", least=1, limit=10**9, of="ewc", needs={"recipe": "ours"}
    )

    # A setting that a dataset's reader uses must have Trait.DATA.
    dataset: str = setting("coco", "the kind of data", group="data", traits=Trait.DATA | Trait.NEUTRAL)
    data: str = setting("", "the dataset's folder or file", traits=Trait.DATA | Trait.PATH)
    encoder: str = setting("", "a vision model on the hub, its folder, boxes or pixels", traits=Trait.MODEL | PREPARING)
    features: str = setting("", "ready features: an .npz file, or a folder of .npy files", traits=SOURCE)
    images: str = setting("", "a text file of image ids; all other images are left out", traits=SOURCE)
    skip_missing: bool = setting(False, "leave out bad photos and overlong captions", traits=Trait.DATA | Trait.NEUTRAL)
    tasks: str = setting("", "JSON file: task name -> category names", traits=Trait.DATA | Trait.PATH | Trait.ANEW)
    split: str = setting("", "disjoint, incremental, or karpathy for one task", traits=Trait.DATA | Trait.NEUTRAL)
    order: str = setting("", "all the tasks' names, with commas, in their order", traits=Trait.DATA | Trait.ANEW)
    min_count: int = setting(5, "times a word must occur to be in a task's vocabulary", least=1, traits=Trait.CORPUS)
    tokens: int = setting(EDITION, "the edition", least=1, most=EDITION, traits=Trait.EDITION | Trait.ANEW | PREPARING)

    preset: str = setting("paper", "sizes and schedule", group="model", traits=Trait.NEUTRAL)
    decoder: str = setting("lstm", "the network", traits=DESIGN)
    centre: str = setting("none", "whose mean feature is subtracted", "none", "task", "first", traits=Trait.FIXED)
    embedding: int = setting(256, "width of a word's embedding", least=1, limit=8192, traits=Trait.FIXED)
    hidden: int = setting(512, "hidden units", least=1, limit=8192, traits=Trait.FIXED)
    factors: int = setting(512, "SCN's per gate, or a change's rank", least=1, limit=8192, traits=Trait.FIXED)
    tags: int = setting(1000, "tags per task, for decoders that read tags", least=1, limit=10**9)
    tag_folds: int = setting(1, "above 1, train on tags from taggers that never saw the image", least=1, limit=100)
    init_range: float = setting(0.0, "draw all weights from U(-x, x); 0 scales them by layer")
    dropout: float = setting(0.0, "on the word embeddings and before the classifier", most=0.99)

    epochs: int = setting(20, "epochs for every task", least=1, group="training and decoding", limit=10**9)
    first_epochs: int = setting(
        30, "for the first task", least=1, limit=10**9, follows="epochs", unless={"strategy": "joint"}
    )
    batch: int = setting(128, "captions per step; 0 for a 25th of a task's, and at most 64", limit=10**9)
    lr: float = setting(4e-4, "Adam's learning rate")
    schedule: str = setting("constant", "decay: in each task, the rate warms up and falls to 0", "constant", "decay")
    clip: float = setting(0.0, "largest gradient norm; 0 for no limit")
    select: str = setting("bleu", "the validation measure that picks the epoch", "bleu", "loss")
    patience: int = setting(0, "end a task after this many epochs with no gain; 0 for never")
    beam: int = setting(1, "beam width of the reported captions; 1 is greedy", least=1, limit=1000)
    max_words: int = setting(26, "longest caption decoded; 0 for each task's longest in training", limit=1000)
    unk: bool = setting(True, "scored captions may hold <unk>, as the papers' do; `caption` never writes it")

    seed: int = setting(0, "of the weights and batches, never of the split", group="machine", traits=Trait.NEUTRAL)
    device: str = setting("auto", "where to compute", "auto", "cpu", "cuda", traits=Trait.ANEW | PREPARING)
    precision: str = setting("auto", "auto: bf16 where the hardware has it", "auto", "fp32", "bf16", traits=PREPARING)

    def __post_init__(self) -> None:
        for name, spec in settings_in(type(self)).items():
            check_value(name, getattr(self, name), spec)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the settings that a subclass or a method adds


def settings_in(kind: type[Config]) -> dict[str, Field[Any]]:
    return {spec.name: spec for spec in fields(kind) if spec.metadata}


SETTINGS = settings_in(Config)


class Method(NamedTuple):
    """What flags and reports know of a strategy or a decoder, without importing torch."""

    name: str
    label: str
    reads: tuple[str, ...] = ()  # of the settings that only some strategies read; for a decoder, "tags"
    settings: Mapping[str, Field[Any]] = {}  # further ones, each made by `setting`
    defaults: Mapping[str, Any] = {}  # which go over the preset
    ours: bool = False  # in neither paper
    cost: float = 1  # of a run, against fine-tuning's; a grid starts the longest first
    exact: bool = False  # whether its hard masks promise that no old logit moves
    lambdas: tuple[str, ...] = ()  # the methods whose λ it takes; `extending` fills this in
    tuned: Mapping[str, float] = {}  # of a decoder: its own λ, by strategy
    ignores: tuple[str, ...] = ()  # of a decoder: the settings that have no effect on it

    @property
    def all_read(self) -> set[str]:
        return {*self.reads, *self.settings}


def built_in(name: str, label: str, **facts: Any) -> Method:
    """A strategy whose settings are fields of a `Config`."""
    reads = tuple(key for key, spec in SETTINGS.items() if name in spec.metadata["of"])
    return Method(name, label, reads, **facts)


# Each method is declared here and not beside its class, so that --help, --dry-run and reading results need no torch.
METHODS = {
    "ft": built_in("ft", "FT"),
    "joint": built_in("joint", "Joint"),
    "ewc": built_in("ewc", "EWC", cost=1.1),
    "lwf": built_in("lwf", "LwF", cost=2),
    "ratt": built_in("ratt", "RATT", cost=0.6, exact=True),
}
DECODERS = {  # `models.WIRING` says how each is built
    "lstm": Method("lstm", "LSTM-R"),
    "lstm-t": Method("lstm-t", "LSTM-T", ("tags",)),
    "lstm-rt": Method("lstm-rt", "LSTM-RT", ("tags",)),
    "lstm-rt2": Method("lstm-rt2", "LSTM-RT2", ("tags",)),
    "scn-rnn": Method("scn-rnn", "SCN-RNN", ("tags", "factors")),
    "scn-lstm-t": Method("scn-lstm-t", "SCN-LSTM-T", ("tags", "factors")),
    "scn-lstm": Method("scn-lstm", "SCN-LSTM", ("tags", "factors")),
}
PAPER_DECODERS = tuple(DECODERS)
RESERVED = [*METHODS.values(), *DECODERS.values()]  # whose names no other method may take
SPLITS = {  # the splits that each dataset allows, its default first
    "coco": ("disjoint", "incremental", "karpathy"),
    "flickr30k": ("incremental", "disjoint", "karpathy"),
    "msvd": ("",),
}

PRESETS: dict[str, Values] = {  # where each departs from `Config`
    # The papers' own.
    "paper": {},
    "scn": dict(
        embedding=300, hidden=512, factors=512, lr=2e-4, batch=64, epochs=20, first_epochs=20,
        init_range=0.05, clip=5.0, dropout=0.5, select="loss", patience=3, beam=5, max_words=20,
    ),
    # Ours. lite's batch gives a quarter of COCO the paper's number of steps.
    "lite": dict(batch=29),
    "small": dict(
        embedding=128, hidden=256, factors=256, tags=300, lr=4e-3, batch=128, epochs=5, first_epochs=5,
        centre="task", unk=False,
    ),
    "few": dict(
        embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, batch=32, epochs=15, first_epochs=15,
        centre="task", decoder="lstm-rt2", min_count=1, select="loss", unk=False,
    ),
    "toy": dict(
        embedding=48, hidden=96, factors=32, tags=24, lr=1e-2, batch=48, epochs=6, first_epochs=6,
        max_words=14, fisher_captions=200, unk=False,
    ),
}  # fmt: skip
FLICKR30K_DECODING: Values = dict(max_words=40, s_max=2000.0)  # the RATT paper's, under any preset that has none
FLICKR30K_SCHEDULE: Values = dict(lr=1e-4, batch=32, epochs=50, first_epochs=70)  # under the preset `paper`
VIDEO: Values = dict(tags=300)  # the poster's
WITHOUT_PHOTOS: Values = dict(centre="none")  # for the encoders `boxes` and `pixels`

# λ by preset and dataset; a row goes over those above it. The paper's λ for EWC belongs to its authors' estimate of
# the Fisher information, so only --recipe authors takes it. Ours were chosen on validation data.
ANY = "any"
LAMBDAS: dict[tuple[str, str], dict[str, float]] = {
    (ANY, ANY):             {"ewc": 30, "lwf": 1, "ratt": 2},
    # The paper's.
    (ANY, "coco"):          {"authors' ewc": 10},
    (ANY, "flickr30k"):     {"authors' ewc": 20},
    ("paper", "coco"):      {"lwf": 1, "ratt": 5000},
    ("lite", "coco"):       {"lwf": 1, "ratt": 5000},
    ("paper", "flickr30k"): {"lwf": 2, "ratt": 5},
    ("lite", "flickr30k"):  {"lwf": 2, "ratt": 5},
    # Ours.
    ("small", "coco"):      {"ewc": 30, "lwf": 0.3, "ratt": 3},
    ("small", "flickr30k"): {"ratt": 10},
    ("toy", ANY):           {"ewc": 100, "lwf": 0.3, "ratt": 0.5},
}  # fmt: skip

CHOICES: dict[str, Collection[str]] = {"strategy": METHODS, "decoder": DECODERS, "dataset": SPLITS, "preset": PRESETS}


def configure(**flags: Any) -> Config:
    """The settings of a run with these flags, as in `configure(strategy="lwf", preset="small", data="coco")`."""
    asked = Config(**flags)
    values = defaults_for(asked) | with_followers(flags)
    return checked(Config(**{name: value for name, value in values.items() if hasattr(Config, name)}))


def with_followers(flags: Values) -> Values:
    """A flag for --epochs sets --first-epochs too."""
    leaders = {name: spec.metadata["follows"] for name, spec in SETTINGS.items()}
    return {name: flags[leader] for name, leader in leaders.items() if leader in flags} | flags


def defaults_for(config: Config, on_this_data: Mapping[str, Any] = {}) -> Values:
    """What the tables give a run with this preset, data, recipe, decoder and strategy. Later ones win."""
    values = PRESETS.get(config.preset, {}) | {"lambda_": lambda_for(config)}
    if config.dataset == "flickr30k":
        values = FLICKR30K_DECODING | values
        if config.preset == "paper":
            values |= FLICKR30K_SCHEDULE
    if config.dataset == "msvd":
        values |= VIDEO
    values.update(on_this_data)
    if (config.encoder or named_encoder(config.features)) in ("boxes", "pixels"):
        values |= WITHOUT_PHOTOS
    if config.recipe == "authors":  # their decoding cuts the first and the last word
        max_words = max(0, values.get("max_words", Config.max_words) - 2)
        values |= dict(masks="soft", centre="none", max_words=max_words, unk=True)
    return values | dict(decoder_of(config.decoder).defaults) | dict(method_of(config.strategy).defaults)


def lambda_for(config: Config) -> float:
    by_method: dict[str, float] = {}
    for (preset, dataset), row in LAMBDAS.items():
        if preset in (ANY, config.preset) and dataset in (ANY, config.dataset):
            by_method |= row
    if config.recipe == "authors":
        by_method["ewc"] = by_method.get("authors' ewc", LAMBDAS[ANY, "coco"]["authors' ewc"])
    by_method |= decoder_of(config.decoder).tuned
    [name, *_] = method_of(config.strategy).lambdas or [config.strategy]
    return float(by_method.get(name, Config.lambda_))


def named_encoder(features: str, key: str = "encoder") -> str:
    """The encoder that a feature file names, or under "weights" its checksum. An unreadable file is refused later."""
    with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(features) as archive:
        return str(np.load(archive.open(f"{key}.npy")))
    return ""


class NotInRecipe(UserError):
    """The authors' code has no such run."""


_Config = TypeVar("_Config", bound=Config)


def checked(config: _Config) -> _Config:
    """Refuse settings that do not go together, and give the dataset its default split."""
    for name, known in CHOICES.items():
        if (value := getattr(config, name)) not in known:
            raise UserError(f"{flag(name)} {value}: choose from {', '.join(known)}, or use the script that defines it")
    splits = SPLITS[config.dataset]
    config = replace(config, split=config.split or splits[0])
    if config.split not in splits:
        how = f"choose from {', '.join(splits)}" if any(splits) else f"--dataset {config.dataset} brings its own split"
        raise UserError(f"--split {config.split}: {how}")
    if config.tasks and config.split not in ("disjoint", "incremental"):
        raise UserError("--tasks needs COCO or Flickr30k, and --split disjoint or incremental")
    if config.recipe == "authors":
        for name, known in (("strategy", PAPER_METHODS), ("decoder", ["lstm"]), ("masks", ["soft"])):
            if (value := getattr(config, name)) not in known and (name != "masks" or config.strategy == "ratt"):
                raise NotInRecipe(f"--recipe authors has no {flag(name)} {value}; it has {', '.join(known)}")
    return config


def check_value(name: str, value: Any, spec: Field[Any]) -> None:
    choices = spec.metadata["choices"]
    if choices and value not in (*choices, spec.default):
        raise UserError(f"{flag(name)} {value}: choose from {', '.join(choices)}")
    if type(spec.default) not in (int, float):
        return
    least, most = spec.metadata["range"]
    if not (least <= value <= most and value != math.inf):
        span = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise UserError(f"{flag(name)} {value}: give a number {span}")


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def method_of(strategy: str) -> Method:
    return METHODS.get(strategy, Method(strategy, strategy))


def decoder_of(name: str) -> Method:
    return DECODERS.get(name, Method(name, name))


def declare(method: Method, among: dict[str, Method]) -> None:
    """Add a user's strategy to METHODS, or their decoder to DECODERS."""
    if among.get(method.name) in RESERVED:
        raise UserError(f"the name {method.name!r} is taken by our {among[method.name].label}; choose another")
    if taken := method.settings.keys() & {*SETTINGS, "added", "given_by_flags", "out"}:
        raise UserError(f"{flag(min(taken))} is a setting already; name it in `reads`, or choose another name")
    among[method.name] = method


def extending(method: Method, bases: Sequence[Method]) -> Method:
    """A subclass reads what its bases read, with their settings and defaults, until it says otherwise."""
    every = [*reversed(bases), method]  # the later ones win
    lambdas = [name for base in bases if "lambda_" in base.reads for name in base.lambdas or [base.name]]
    return method._replace(
        reads=tuple(dict.fromkeys(name for one in every for name in one.reads)),
        settings={name: spec for one in every for name, spec in one.settings.items()},
        defaults={name: value for one in every for name, value in one.defaults.items()},
        cost=max(one.cost for one in every),
        lambdas=() if "lambda_" in method.defaults else tuple(dict.fromkeys(lambdas)),
    )
