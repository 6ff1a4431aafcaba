"""The settings of a run. One dataclass is the flags, their help and the saved configuration.

`configure` makes a `Config` from flags and from the tables of defaults: the presets, and each method's λ.
"""

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import Field, InitVar, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from files import UserError, cache_folder, digest, file_name, nearest

VERSION = "0.2.0"
DECODERS = ("lstm", "lstm-t", "lstm-rt", "lstm-rt2", "scn-rnn", "scn-lstm", "scn-lstm-t")
MASK_LAYERS = ("lstm", "lstm+classifier", "lstm+embedding", "all")
OWN_PARTS = ("image", "embed", "input", "recurrent", "classifier", "bias")
PAPER_ENCODER = "timm/resnet152.tv_in1k"
PAPER_METHODS = ("ft", "ewc", "lwf", "ratt")
INPUTS = Path(__file__).resolve().with_name("inputs")  # what reproduce.sh reads
TOKEN_RULES = 3  # the latest edition of the rules that read captions and photos; docs/runs.md lists them
SPLITS = {  # the splits that each dataset allows, its default first
    "toy": ("disjoint", "incremental", "karpathy"),
    "coco": ("disjoint", "incremental", "karpathy"),
    "flickr30k": ("incremental", "disjoint", "karpathy"),
    "msvd": ("",),
    "table": ("",),
}

Values = dict[str, Any]  # by the name of a setting


def setting(default: Any, text: str, *choices: str, least: float = 0, most: float = math.inf, group: str = "") -> Any:
    """`group` starts a section of --help."""
    about = {"help": text, "choices": choices or None, "range": (least, most), "group": group}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Make one with `configure`, which applies the preset.

    The defaults below are those of a stored run that lacks the setting, so they never change. A new run takes many of
    its values from the tables further down, such as its λ; `--dry-run` prints the values that a command would use.
    """

    strategy: str = setting("ratt", "ft, ewc, lwf, ratt, joint, ratt+ or replay", group="method")
    recipe: str = setting("ours", "authors: what the RATT authors' code computes, not their text", "ours", "authors")
    lambda_: float = setting(0.0, "ewc, lwf, ratt: weight of the added loss; --dry-run shows a command's")
    masks: str = setting("hard", "ratt: soft is the published method", "hard", "soft")
    s_max: float = setting(400.0, "ratt: final steepness of the masks", least=1)
    mask_layers: str = setting("all", "ratt: the layers that masks protect", *MASK_LAYERS)
    temperature: float = setting(1.0, "lwf: softens both distributions", least=0.01)
    fisher_captions: int = setting(2000, "ewc: captions behind the Fisher estimate", least=1)
    memory: int = setting(200, "replay: images stored per task", least=1)
    rehearsals: int = setting(1, "replay: passes over the stored images per epoch", least=1)
    own_form: str = setting("low-rank", "ratt+: rounded changes all weights, at two bits each", "low-rank", "rounded")
    budget: float = setting(0.05, "ratt+: a task's own parameters, as a share of the shared ones")
    own: str = setting(",".join(OWN_PARTS), f"ratt+: what a task adapts, of {','.join(OWN_PARTS)}")
    first_share: float = setting(0.9, "ratt+: share of the units for the first task", least=0.1, most=1)
    later_share: float = setting(0.25, "ratt+: share of the free units for each later task", most=1)
    own_scale: float = setting(2.0, "ratt+: factor on the low-rank changes, which sets how fast they learn")

    dataset: str = setting("toy", "toy, coco, flickr30k, msvd or table", group="data")
    data: str = setting("", "the dataset's folder; for a table, a CSV or JSON file, or photos with .txt files")
    photos: str = setting("", "table: the folder of its photos, if that is not the table's own")
    columns: str = setting("", "table: its columns, as in image=file,caption=title, if their names are unknown")
    encoding: str = setting("", "table: its text encoding, such as cp1252, if that is not UTF-8")
    encoder: str = setting("", "a vision model on the Hugging Face hub, its folder or file, 'boxes' or 'pixels'")
    video_encoder: str = setting("r3d_18", "msvd: a torchvision video network, or its weights file")
    features: str = setting("", "ready features: an .npz file, or a folder of .npy files")
    images: str = setting("", "a text file of image ids; all other images are left out")
    skip_missing: bool = setting(False, "leave out images with no readable photo or feature")
    tasks: str = setting("", "JSON file: task name -> category names, in order")
    split: str = setting("", "how images go to tasks; karpathy makes one task", *SPLITS["coco"])
    order: str = setting("", "all the tasks' names, with commas, in the order to learn them")
    min_count: int = setting(5, "times a word must occur to be in a task's vocabulary", least=1)
    tokens: int = setting(1, "the edition of the rules that read captions and photos", least=1, most=TOKEN_RULES)
    from_: str = setting("", "a finished run to go on from, with new tasks")

    preset: str = setting("paper", "sizes and schedule", "paper", "scn", "lite", "small", "few", "toy", group="model")
    decoder: str = setting("lstm", f"the network: {', '.join(DECODERS)}")
    centre: str = setting("none", "subtract each task's mean feature, or the first task's", "none", "task", "first")
    embedding: int = setting(256, "width of a word's embedding", least=1)
    hidden: int = setting(512, "hidden units", least=1)
    factors: int = setting(512, "scn: factors per gate", least=1)
    tags: int = setting(1000, "tags per task, for decoders that read tags", least=1)
    tag_folds: int = setting(1, "above 1, train on tags from taggers that never saw the image", least=1)
    init_range: float = setting(0.0, "draw all weights from U(-x, x); 0 scales them by layer")
    dropout: float = setting(0.0, "on the word embeddings and before the classifier", most=0.99)

    epochs: int = setting(20, "epochs for every task", least=1, group="training and decoding")
    first_epochs: int = setting(30, "epochs for the first task", least=1)
    batch: int = setting(128, "captions per step", least=1)
    lr: float = setting(4e-4, "Adam's learning rate")
    schedule: str = setting("constant", "decay: in each task, the rate warms up and falls to 0", "constant", "decay")
    clip: float = setting(0.0, "largest gradient norm; 0 for no limit")
    select: str = setting("bleu", "the validation measure that picks the epoch", "bleu", "loss")
    patience: int = setting(0, "end a task after this many epochs with no gain; 0 for never")
    beam: int = setting(1, "beam width of the reported captions; 1 is greedy", least=1)
    max_words: int = setting(26, "longest caption decoded", least=1)

    seed: int = setting(0, "of the weights and the batches; the data's split never changes", group="machine")
    device: str = setting("auto", "where to compute", "auto", "cpu", "cuda")
    precision: str = setting("auto", "auto: bf16 where the hardware has it", "auto", "fp32", "bf16")

    added: tuple[tuple[str, Any], ...] = setting((), "the settings that a user's method declares, with their values")
    defaulted: InitVar[frozenset[str]] = frozenset()  # the settings that no flag gave; no field, but `replace` keeps it

    def __post_init__(self, defaulted: frozenset[str] = frozenset()) -> None:
        added = dict(self.added)
        vars(self).update({name: added[name] for name in added.keys() - SETTINGS.keys()})  # to read like the others
        vars(self).update(added=tuple(added.items()), defaulted=defaulted)
        for name, spec in SETTINGS.items():
            _check(name, getattr(self, name), spec)
        if unknown := set(self.own.split(",")) - {*OWN_PARTS, ""}:
            raise UserError(f"--own {min(unknown)}: choose from {', '.join(OWN_PARTS)}")

    def saved(self) -> Values:
        saved = {name.rstrip("_"): getattr(self, name) for name in SETTINGS}
        if self.added:
            saved["added"] = dict(self.added)
        return saved

    @classmethod
    def from_saved(cls, saved: Values) -> "Config":
        """A setting that the file lacks takes its default, so older runs keep opening."""
        names = {name.rstrip("_"): name for name in SETTINGS}
        if unknown := saved.keys() - {*names, "added"}:
            raise UserError(f"the run has the setting {flag(min(unknown))}; upgrade to open it")
        values = {names[name]: value for name, value in saved.items() if name in names}
        for name, value in values.items():
            is_text = SETTINGS[name].type is str
            if value is None or isinstance(value, str) != is_text:
                raise UserError(f"the run's stored {flag(name)} is damaged; restore the file")
        return cls(**values, added=tuple(saved.get("added", {}).items()))

    def name(self) -> str:
        """The run's default folder: readable, and different whenever a setting is, but for --device and --tokens."""
        parts = [self.dataset, self.preset, self.decoder, self.strategy]
        if self.recipe != "ours":
            parts.append(self.recipe)
        if "lambda_" in STRATEGY_SETTINGS.get(self.strategy, ()):
            parts.append(f"lambda{self.lambda_:g}")
        if self.strategy == "ratt":
            parts.append(self.masks)
        parts += [f"{name}{value}" for name, value in self.added]
        changed = differences(self, Config())
        code = digest({name: _as_named(now) for name, (now, _) in changed.items() if name not in ("device", "tokens")})
        return file_name("-".join([*parts, f"seed{self.seed}", code[:6]]))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the added settings

    @property
    def untuned(self) -> "Config | None":
        """What the same flags meant under the first release's defaults."""
        return under_former_defaults(self)[0] if defaulted_in(self) else None


SETTINGS = {spec.name: spec for spec in fields(Config) if spec.name != "added"}
PATHS = ("data", "photos", "features", "tasks", "images", "from_")
DATA_SETTINGS = (
    "dataset",
    "data",
    "photos",
    "columns",
    "encoding",
    "features",
    "tasks",
    "images",
    "split",
    "order",
    "skip_missing",
)
# A run that goes on from another cannot change what the stored weights mean.
FIXED_BY_WEIGHTS = (
    *("strategy", "recipe", "masks", "s_max", "mask_layers", "own_form", "own_scale"),
    *("decoder", "centre", "embedding", "hidden", "factors", "tokens"),
)
_LIMITS = {  # of flags only: a stored run opens whatever its sizes
    10: ["budget"],
    100: ["tag_folds"],
    1000: ["beam", "max_words", "rehearsals"],
    8192: ["embedding", "hidden", "factors"],
    10**9: ["epochs", "first_epochs", "batch", "memory", "fisher_captions", "tags"],
}


# The methods. Their facts stand here and not beside their classes, so that reading results needs no torch.


class Method(NamedTuple):
    """What flags and reports know of a strategy. A user's strategy or decoder gives its own, as `method`."""

    name: str
    label: str
    reads: tuple[str, ...] = ()  # of the settings that only some strategies read; for a decoder, "tags"
    settings: Mapping[str, Field[Any]] = {}  # further ones, each made by `setting`
    defaults: Mapping[str, Any] = {}  # such as its λ; ours are in the tables below, as they vary with preset and data
    ours: bool = False  # in neither paper
    cost: float = 1  # of a run, against fine-tuning's; a grid starts the longest first


DECLARED: dict[str, Method] = {}
DECLARED_DECODERS: dict[str, Method] = {}  # users' own
NAMES: dict[str, str] = {}  # each strategy's label in reports
STRATEGY_SETTINGS: dict[str, tuple[str, ...]] = {}  # what only some strategies read


# A method that is older than one of these may have a setting of the same name. In its script, the flag is the method's.
_LATER_SETTINGS = {"recipe", "centre", "schedule", "columns", "own_form"}


def _our_settings() -> set[str]:
    methods = [*DECLARED.values(), *DECLARED_DECODERS.values()]
    return SETTINGS.keys() - {name for method in methods for name in method.settings}


def as_declared(config: Config) -> Config:
    """The settings as a user's strategy reads them, in which its own win over ours of the same name."""
    view = copy(config)
    vars(view).update(config.added)
    return view


def declare(method: Method) -> None:
    _check_setting_names(method)
    DECLARED[method.name] = method
    NAMES[method.name] = method.label
    STRATEGY_SETTINGS[method.name] = (*method.reads, *method.settings)


def declare_decoder(method: Method) -> None:
    _check_setting_names(method)
    DECLARED_DECODERS[method.name] = method


def _check_setting_names(method: Method) -> None:
    if taken := method.settings.keys() & ({*dir(Config), "out"} - _LATER_SETTINGS):
        raise UserError(f"{flag(min(taken))} is a setting already; name it in `reads`, or choose another name")


def decoder_of(name: str) -> Method:
    return DECLARED_DECODERS.get(name, Method(name, name))


def method_of(strategy: str) -> Method:
    return DECLARED.get(strategy, Method(strategy, strategy))


declare(Method("ft", "FT"))
declare(Method("joint", "Joint"))
declare(Method("ewc", "EWC", ("lambda_", "fisher_captions"), cost=1.1))
declare(Method("lwf", "LwF", ("lambda_", "temperature"), cost=2))
declare(Method("ratt", "RATT", ("lambda_", "masks", "s_max", "mask_layers"), cost=0.6))
_LOW_RANK_SETTINGS = ("budget", "own", "own_scale")
declare(Method("ratt+", "RATT+", ("own_form", *_LOW_RANK_SETTINGS, "first_share", "later_share"), ours=True, cost=1.2))
declare(Method("replay", "Replay", ("memory", "rehearsals"), ours=True, cost=1.2))


# The defaults. A script may edit these tables before it calls `configure`.

PRESETS: dict[str, Values] = {
    # The papers' own.
    "paper": dict(embedding=256, hidden=512, lr=4e-4, batch=128, epochs=20, first_epochs=30),
    "scn": dict(
        embedding=300, hidden=512, factors=512, lr=2e-4, batch=64, epochs=20, first_epochs=20,
        init_range=0.05, clip=5.0, dropout=0.5, select="loss", patience=3, beam=5, max_words=20,
    ),
    # Ours. lite's batch gives a quarter of COCO the paper's number of steps.
    "lite": dict(embedding=256, hidden=512, lr=4e-4, batch=29, epochs=20, first_epochs=30),
    "small": dict(embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, batch=128, epochs=5, first_epochs=5),
    "few": dict(
        embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, batch=32, epochs=15, first_epochs=15,
        decoder="lstm-rt2", min_count=1, select="loss",
    ),
    "toy": dict(
        embedding=48, hidden=96, factors=32, tags=24, lr=1e-2, batch=48, epochs=6, first_epochs=6,
        max_words=14, fisher_captions=200, memory=20,
    ),
}  # fmt: skip
PAPER_FLICKR30K: Values = dict(lr=1e-4, batch=32, epochs=50, first_epochs=70)  # the paper's schedule on Flickr30k
PAPER_DECODING: dict[str, Values] = {  # under any preset
    "coco": dict(max_words=26, s_max=400.0),
    "flickr30k": dict(max_words=40, s_max=2000.0),
}
VIDEO_TAGS = 300

# A run's λ comes from the first of these tables that has one for it: AUTHORS_EWC_LAMBDAS under --recipe authors,
# AUTHORS_LAMBDAS at the presets `paper` and `lite`, SMALL_LAMBDAS at `small`, and otherwise LAMBDAS.

# The paper's λ.
AUTHORS_LAMBDAS = {
    "coco": {"lwf": 1.0, "ratt": 5000.0},
    "flickr30k": {"lwf": 2.0, "ratt": 5.0},
}
# The paper's λ for EWC belongs to its authors' estimate of the Fisher information, so only --recipe authors takes it.
AUTHORS_EWC_LAMBDAS = {"coco": 10.0, "flickr30k": 20.0}
# Our λ where no other table has one. The row `small` serves every preset but `toy`.
LAMBDAS = {
    "small": {"ewc": 30.0, "lwf": 1.0, "ratt": 2.0},
    "toy": {"ewc": 100.0, "lwf": 0.3, "ratt": 0.5},
}
# Chosen on validation data, as docs/results.md shows.
SMALL_LAMBDAS: dict[str, MutableMapping[str, float]] = {
    "coco": ChainMap({"ewc": 10.0, "ratt": 10.0}, LAMBDAS["small"]),  # LwF's usual value was best
    "flickr30k": {"ewc": 10.0, "lwf": 0.1, "ratt": 10.0},
    "table": {"ratt": 100.0},
}
RATT_PLUS: Values = dict(own="image,recurrent,classifier,bias", first_share=1.0, own_scale=20.0)
CENTRE = "task"


def preset_values(preset: str, dataset: str, strategy: str) -> Values:
    values = PAPER_DECODING.get(dataset, {}) | PRESETS[preset]
    if preset == "paper" and dataset == "flickr30k":
        values |= PAPER_FLICKR30K
    if dataset == "msvd":
        values["tags"] = VIDEO_TAGS
    lambdas = LAMBDAS.get(preset, LAMBDAS["small"])
    if preset in ("paper", "lite"):
        lambdas = lambdas | AUTHORS_LAMBDAS.get(dataset, {})
    return values | {"lambda_": lambdas.get(strategy, 1.0)} | dict(method_of(strategy).defaults)


def tuned_values(config: Config) -> Values:
    """What we chose on validation data, which goes over the preset."""
    tuned: Values = {}
    if config.preset == "small" and config.strategy in SMALL_LAMBDAS.get(config.dataset, {}):
        tuned["lambda_"] = SMALL_LAMBDAS[config.dataset][config.strategy]
    if config.preset == "small" and config.strategy == "replay":
        tuned["rehearsals"] = 2
    if config.preset != "toy" and config.strategy == "ratt+":
        tuned |= RATT_PLUS
    sees_photos = config.encoder not in ("boxes", "pixels") and (config.dataset != "toy" or bool(config.encoder))
    if config.preset in ("small", "few") and sees_photos and "centre" in _our_settings():
        tuned["centre"] = CENTRE
    if config.preset != "toy" and config.strategy == "ratt+" and sees_photos:
        tuned["own_form"] = "rounded"
    return tuned


def _recipe_values(config: Config, max_words: int) -> Values:
    if config.recipe != "authors":
        return {}
    values: Values = dict(masks="soft", centre="none", max_words=max_words - 2)  # they cut the first and last word
    if config.strategy == "ewc":
        values["lambda_"] = AUTHORS_EWC_LAMBDAS.get(config.dataset, AUTHORS_EWC_LAMBDAS["coco"])
    return values


def defaults_for(config: Config) -> Values:
    """What the tables give a new run with this preset, data, strategy and recipe."""
    preset = preset_values(config.preset, config.dataset, config.strategy)
    tuned = tuned_values(config)
    recipe = _recipe_values(config, preset.get("max_words", Config.max_words))
    decoders_own = dict(decoder_of(config.decoder).defaults)
    methods_own = dict(method_of(config.strategy).defaults)
    return preset | tuned | recipe | {"tokens": TOKEN_RULES} | decoders_own | methods_own


# Former defaults. A folder that began under them keeps them, so that the command that began it still opens it.


def under_former_defaults(config: Config) -> list[Config]:
    """What the same flags meant before `tuned_values`, under each earlier edition of --tokens."""
    now = defaults_for(config)
    then = settings_of(Config()) | preset_values(config.preset, config.dataset, config.strategy)
    unchanged = [name for name in defaulted_in(config) if name in now and getattr(config, name) == now[name]]
    former: list[Values] = [then | {"tokens": rules} for rules in range(1, TOKEN_RULES)]
    return [replace(config, **{name: values[name] for name in unchanged if name in values}) for values in former]


def _as_named(value: Any) -> Any:
    """The files in inputs/ were once in docs/, and run folders are still named after that place."""
    if isinstance(value, str) and Path(value).parent == INPUTS:
        return str(INPUTS.with_name("docs") / Path(value).name)
    return value


# From flags to a Config.


class NotInRecipe(UserError):
    """The authors' code has no such run."""


def configure(earlier: Config | None = None, **flags: Any) -> Config:
    """Flags over the defaults or, for a run that goes on from `earlier`, over that run's settings."""
    flags = tidied(dict(flags.pop("added", ())) | flags)
    if "later_share" in flags and not earlier:  # leave it some units to share
        flags.setdefault("first_share", Config.first_share)
    if flags.keys() & set(_LOW_RANK_SETTINGS) and not earlier:  # only that form reads them
        flags.setdefault("own_form", "low-rank")
    taken_over = inherited(earlier, flags) if earlier else {}
    asked = _asked_for(taken_over, flags)
    defaults = _new_preset(earlier, asked) if earlier else defaults_for(asked)
    values: Values = taken_over | defaults | flags | {"preset": asked.preset, "dataset": asked.dataset}

    values, added = _sorted_by_owner(values, asked.strategy)
    defaulted = frozenset(() if earlier else defaults.keys() - flags.keys())
    values |= data_defaults(values)
    config = Config(**values, added=tuple(added), defaulted=defaulted)

    _check_recipe(config)
    if earlier:
        _check_same_weights(earlier, config)
    return config


def _sorted_by_owner(values: Values, strategy: str) -> tuple[Values, list[tuple[str, Any]]]:
    """Our settings that the run reads, and those that its user's strategy and decoder declare. Others' are dropped."""
    values = dict(values)
    decoder = values.get("decoder", Config.decoder)
    if decoder not in (*DECODERS, *DECLARED_DECODERS):
        known = ", ".join([*DECODERS, *DECLARED_DECODERS])
        raise UserError(f"--decoder {decoder}: choose from {known}, or use the script that defines it")
    declared = {**method_of(strategy).settings, **decoder_of(decoder).settings}
    added = [(name, values.pop(name, spec.default)) for name, spec in declared.items()]
    for name, value in added:
        _check(name, value, declared[name])
    unread = unread_settings(strategy) | _other_decoders_settings(decoder)
    values = {name: value for name, value in values.items() if name not in unread}
    if unknown := values.keys() - SETTINGS.keys():
        raise UserError(f"there is no setting {min(unknown)}; the nearest are {nearest(min(unknown), SETTINGS)}")
    return values, added


def tidied(flags: Values) -> Values:
    """Checked, and each value in one spelling, so that equal runs get equal names."""
    flags = {name: value.item() if isinstance(value, np.generic) else value for name, value in flags.items()}
    ours = _our_settings()
    Config(**{name: value for name, value in flags.items() if name in ours})  # refuses a value out of range
    for limit, names in _LIMITS.items():
        if over := [name for name in names if flags.get(name, 0) > limit]:
            raise UserError(f"{flag(over[0])} {flags[over[0]]}: the limit is {limit:,}")
    if flags.get("encoder") and flags.get("features"):
        raise UserError("give --encoder or --features, not both")
    tidy: Values = {"first_epochs": flags["epochs"]} if "epochs" in flags else {}
    for name, value in flags.items():
        if value and _is_path(name, value):
            value = str(Path(value).expanduser().resolve())
        if name in SETTINGS and SETTINGS[name].type is float:
            value = float(value)
        tidy[name] = value
    return tidy


def _is_path(name: str, value: Any) -> bool:
    if name in ("encoder", "video_encoder") and value not in ("boxes", "pixels"):
        return str(value).endswith(".safetensors") or Path(value).expanduser().is_dir()
    return name in PATHS


def inherited(earlier: Config, flags: Values) -> Values:
    """The earlier run's settings, but for those that belong to data which the flags replace."""
    if earlier.strategy == "joint":
        raise UserError("a joint run learns all its tasks at once, so --from cannot add one to it")
    dropped = ["tasks", "order", "device"]
    if flags.get("dataset", earlier.dataset) != earlier.dataset:
        dropped += DATA_SETTINGS
    if "data" in flags:
        dropped += ["features", "photos", "columns", "encoding", "images"]
    if flags.get("features"):
        dropped.append("encoder")
    if "encoder" in flags:
        dropped.append("features")
    return {name: value for name, value in settings_of(earlier).items() if name not in dropped}


def _asked_for(taken_over: Values, flags: Values) -> Config:
    """The settings before any default, with the preset settled."""
    ours = _our_settings()
    given: Values = {name: value for name, value in (taken_over | flags).items() if name in ours}
    on_toy = given.get("dataset", "toy") == "toy"
    if on_toy and (flags.get("data") or flags.get("features")) and "dataset" not in flags:
        raise UserError("say what kind of data that is: --dataset coco, flickr30k, msvd or table")
    given.setdefault("preset", "toy" if on_toy else "paper")
    return Config(**given)


def _new_preset(earlier: Config, asked: Config) -> Values:
    """What another --preset changes under --from: only where it departs from the paper's values on COCO."""
    if asked.preset == earlier.preset:
        return {}
    values = preset_values(asked.preset, asked.dataset, asked.strategy)
    return {name: value for name, value in values.items() if value != getattr(Config, name, None)}


def data_defaults(values: Values) -> Values:
    dataset = values["dataset"]
    if dataset not in SPLITS:
        raise UserError(f"--dataset {dataset}: choose from {', '.join(SPLITS)}")
    split = values.get("split") or SPLITS[dataset][0]
    if split not in SPLITS[dataset]:
        raise UserError(f"--dataset {dataset} brings its own split; leave out --split")
    if values.get("tasks") and split not in ("disjoint", "incremental"):
        raise UserError("--tasks needs COCO or Flickr30k, and --split disjoint or incremental")
    if dataset in ("table", "msvd") and not values.get("data"):
        raise UserError(f"--dataset {dataset} needs --data; docs/data.md shows what it holds")
    found = {"split": split}
    if dataset != "toy" and not values.get("data"):
        found["data"] = str(download_folder(dataset))
    if not values.get("features") and not values.get("encoder"):
        if dataset == "msvd" and Path(values["data"], "features").is_dir():
            found["features"] = str(Path(values["data"], "features"))
        else:
            found["encoder"] = "pixels" if dataset == "toy" else PAPER_ENCODER
    return found


def download_folder(dataset: str) -> Path:
    return (cache_folder() / "datasets" / dataset).resolve()


def _check(name: str, value: Any, spec: Field[Any]) -> None:
    choices = spec.metadata["choices"]
    least, most = spec.metadata["range"]
    if choices and value not in (*choices, spec.default):
        raise UserError(f"{flag(name)} {value}: choose from {', '.join(choices)}")
    if type(spec.default) in (int, float) and not (least <= value <= most and value != math.inf):
        span = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise UserError(f"{flag(name)} {value}: give a number {span}")


def _check_recipe(config: Config) -> None:
    if config.recipe != "authors":
        return
    if config.strategy not in PAPER_METHODS:
        raise NotInRecipe(f"--recipe authors has no --strategy {config.strategy}; it has {', '.join(PAPER_METHODS)}")
    if config.decoder != "lstm":
        raise NotInRecipe(f"--recipe authors has no --decoder {config.decoder}; give --decoder lstm")
    if config.strategy == "ratt" and config.masks != "soft":
        raise NotInRecipe("--recipe authors has no --masks hard; give --masks soft")


def _check_same_weights(earlier: Config, config: Config) -> None:
    for name, (was, now) in differences(earlier, config).items():
        if name in (*FIXED_BY_WEIGHTS, *decoder_of(config.decoder).settings):
            raise UserError(f"{config.from_} was trained with {flag(name)} {was}, not {now}")


# Questions about settings.


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def settings_of(config: Config) -> Values:
    """Every setting by name, with those that a user's method declares."""
    return {name: getattr(config, name) for name in SETTINGS} | dict(config.added)


def defaulted_in(config: Config) -> frozenset[str]:
    """The settings that `configure` took from the tables, since no flag gave them."""
    return vars(config)["defaulted"]


def differences(one: Config, other: Config) -> dict[str, tuple[Any, Any]]:
    ours, theirs = settings_of(one), settings_of(other)
    return {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)}


def experiment_of(config: Config) -> Values:
    """The settings that all seeds of one experiment share, wherever they ran and their files lie."""
    shared = differences(config, Config()).keys() - {*PATHS, "columns", "encoding", "seed", "device"}
    return {name: value for name, value in settings_of(config).items() if name in shared}


def varied_settings(configs: Sequence[Config]) -> list[str]:
    """The settings that tell some experiments apart."""
    every = [experiment_of(config) for config in configs]
    names = {name for one in every for name in one if any(other.get(name) != one[name] for other in every)}
    return sorted(names - {"first_epochs"} if "epochs" in names else names)


def unread_settings(strategy: str) -> set[str]:
    """The settings that have no effect under a strategy. One that declares no `Method` may read any."""
    special = {name for names in STRATEGY_SETTINGS.values() for name in names}
    return special - set(STRATEGY_SETTINGS.get(strategy, special & SETTINGS.keys()))


def _other_decoders_settings(decoder: str) -> set[str]:
    every = {name for method in DECLARED_DECODERS.values() for name in method.settings}
    return every - decoder_of(decoder).settings.keys()


def idle_settings(config: Config) -> dict[str, str]:
    """Each setting that has no effect on a run, and the flag that makes it so."""
    idle = dict.fromkeys(unread_settings(config.strategy), f"--strategy {config.strategy}")
    idle |= dict.fromkeys(_other_decoders_settings(config.decoder), f"--decoder {config.decoder}")
    if config.recipe == "authors":
        idle["fisher_captions"] = "--recipe authors"
    if config.strategy == "joint":
        idle["first_epochs"] = "--strategy joint"
    if config.from_:
        idle["first_epochs"] = "--from"
    if config.own_form == "rounded":
        idle |= dict.fromkeys(_LOW_RANK_SETTINGS, "--own-form rounded")
    if config.first_share == 1:
        idle["later_share"] = "--first-share 1"
    if not config.decoder.startswith("scn"):
        idle["factors"] = f"--decoder {config.decoder}"
    users_without_tags = config.decoder not in DECODERS and "tags" not in decoder_of(config.decoder).reads
    if config.decoder == "lstm" or users_without_tags:
        idle["tags"] = idle["tag_folds"] = f"--decoder {config.decoder}"
    if config.features:
        idle["video_encoder"] = "--features"
    if config.dataset != "msvd":
        idle["video_encoder"] = f"--dataset {config.dataset}"
    if config.dataset != "table":
        idle["photos"] = idle["columns"] = idle["encoding"] = f"--dataset {config.dataset}"
    return idle
