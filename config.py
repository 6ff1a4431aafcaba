"""Every setting of a run, with the papers' presets and λ. Each field of `Config` is a flag.

`configure` lays the flags over the tables of this file, and those over the defaults in `Config`.
"""

import math
from collections.abc import Collection
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ratt_captioning.declaring import Method, check_value, flag, setting, settings_read
from ratt_captioning.errors import UserError, nearest
from ratt_captioning.files import cache_folder, named_encoder

VERSION = "0.4.0"
INPUTS = Path(__file__).resolve().with_name("inputs")  # what reproduce.sh reads
PAPER_ENCODER = "timm/resnet152.tv_in1k"
TABLE_ENCODER = "google/siglip-base-patch16-224"
PAPER_METHODS = ("ft", "ewc", "lwf", "ratt")
MASK_LAYERS = ("lstm", "lstm+classifier", "lstm+embedding", "all")
OWN_PARTS = ("image", "embed", "input", "recurrent", "classifier", "bias")
LOW_RANK_SETTINGS = ("budget", "own", "own_scale")
PATHS = ("data", "photos", "features", "tasks", "images", "from_")

Values = dict[str, Any]  # by the name of a setting

# Each method is declared here and not beside its class, so that --help, --dry-run and reading results need no torch.
METHODS = {
    "ft": Method("ft", "FT"),
    "joint": Method("joint", "Joint"),
    "ewc": Method("ewc", "EWC", ("lambda_", "fisher_captions"), cost=1.1),
    "lwf": Method("lwf", "LwF", ("lambda_", "temperature"), cost=2),
    "ratt": Method("ratt", "RATT", ("lambda_", "masks", "s_max", "mask_layers"), cost=0.6, exact=True),
    "ratt+": Method(
        "ratt+",
        "RATT+",
        ("own_form", *LOW_RANK_SETTINGS, "first_share", "later_share"),
        ours=True,
        cost=1.2,
        exact=True,
    ),
    "replay": Method("replay", "Replay", ("memory", "rehearsals"), ours=True, cost=1.2),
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
DECLARED_DECODERS = dict(DECODERS)  # a user's script adds to these, and to METHODS
SPLITS = {  # the splits that each dataset allows, its default first
    "toy": ("disjoint", "incremental", "karpathy"),
    "coco": ("disjoint", "incremental", "karpathy"),
    "flickr30k": ("incremental", "disjoint", "karpathy"),
    "msvd": ("",),
    "table": ("",),
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The sizes and the schedule are those of the RATT paper on COCO. Make one with `configure`."""

    strategy: str = setting("ratt", "ft, ewc, lwf, ratt, joint, ratt+ or replay", group="method")
    recipe: str = setting("ours", "authors: what the RATT authors' code computes, not their text", "ours", "authors")
    lambda_: float = setting(1.0, "ewc, lwf, ratt: weight of the added loss")  # theirs are in LAMBDAS
    masks: str = setting("hard", "ratt: soft is the published method", "hard", "soft")
    s_max: float = setting(400.0, "ratt: final steepness of the masks", least=1)
    mask_layers: str = setting("all", "ratt: the layers that masks protect", *MASK_LAYERS)
    temperature: float = setting(1.0, "lwf: softens both distributions", least=0.01)
    fisher_captions: int = setting(2000, "ewc: captions behind the Fisher estimate", least=1, limit=10**9)
    memory: int = setting(200, "replay: images stored per task", least=1, limit=10**9)
    rehearsals: int = setting(1, "replay: passes over the stored images per epoch", least=1, limit=1000)
    own_form: str = setting("rounded", "ratt+: rounded changes all weights, at two bits each", "low-rank", "rounded")
    budget: float = setting(0.05, "ratt+: a task's own parameters, as a share of the shared ones", limit=10)
    own: str = setting("image,recurrent,classifier,bias", f"ratt+: what a task adapts, of {','.join(OWN_PARTS)}")
    first_share: float = setting(1.0, "ratt+: share of the units for the first task", least=0.1, most=1)
    later_share: float = setting(0.25, "ratt+: share of the free units for each later task", most=1)
    own_scale: float = setting(20.0, "ratt+: factor on the low-rank changes, which sets how fast they learn")

    dataset: str = setting("toy", "toy, coco, flickr30k, msvd or table; a file as --data is a table", group="data")
    data: str = setting("", "the dataset's folder; for a table, a CSV or JSON file, or photos with .txt files")
    photos: str = setting("", "table: the folder of its photos, if that is not the table's own")
    columns: str = setting("", "table: its columns, as in image=file,caption=title, if their names are unknown")
    encoding: str = setting("", "table: its text encoding, such as cp1252, if that is not UTF-8")
    paragraphs: bool = setting(False, "table: each .txt beside a photo is one caption, not one a line")
    encoder: str = setting("", "a vision model on the Hugging Face hub, its folder or file, 'boxes' or 'pixels'")
    video_encoder: str = setting("r3d_18", "msvd: a torchvision video network, or its weights file")
    features: str = setting("", "ready features: an .npz file, or a folder of .npy files")
    images: str = setting("", "a text file of image ids; all other images are left out")
    skip_missing: bool = setting(False, "leave out images with no readable photo or feature, and overlong captions")
    tasks: str = setting("", "JSON file: task name -> category names, in order")
    split: str = setting("", "how images go to tasks; karpathy makes one task", *SPLITS["coco"])
    order: str = setting("", "all the tasks' names, with commas, in the order to learn them")
    min_count: int = setting(5, "times a word must occur to be in a task's vocabulary", least=1)
    tokens: int = setting(4, "the edition of our rules, such as those that read captions", least=1, most=4)
    photo_rules: int = setting(4, "the edition for the encoder, which --from keeps", least=1, most=4)
    from_: str = setting("", "a finished run to go on from, with new tasks")

    preset: str = setting(
        "paper", "sizes and schedule", "paper", "scn", "lite", "small", "few", "own", "toy", group="model"
    )
    decoder: str = setting("lstm", f"the network: {', '.join(DECODERS)}")
    centre: str = setting("none", "subtract each task's mean feature, or the first task's", "none", "task", "first")
    embedding: int = setting(256, "width of a word's embedding", least=1, limit=8192)
    hidden: int = setting(512, "hidden units", least=1, limit=8192)
    factors: int = setting(512, "scn: factors per gate", least=1, limit=8192)
    tags: int = setting(1000, "tags per task, for decoders that read tags", least=1, limit=10**9)
    tag_folds: int = setting(1, "above 1, train on tags from taggers that never saw the image", least=1, limit=100)
    init_range: float = setting(0.0, "draw all weights from U(-x, x); 0 scales them by layer")
    dropout: float = setting(0.0, "on the word embeddings and before the classifier", most=0.99)

    epochs: int = setting(20, "epochs for every task", least=1, group="training and decoding", limit=10**9)
    first_epochs: int = setting(30, "epochs for the first task", least=1, limit=10**9)
    batch: int = setting(128, "captions per step; 0 for a 25th of a task's, and at most 64", limit=10**9)
    lr: float = setting(4e-4, "Adam's learning rate")
    schedule: str = setting("constant", "decay: in each task, the rate warms up and falls to 0", "constant", "decay")
    clip: float = setting(0.0, "largest gradient norm; 0 for no limit")
    select: str = setting("bleu", "the validation measure that picks the epoch", "bleu", "loss")
    patience: int = setting(0, "end a task after this many epochs with no gain; 0 for never")
    beam: int = setting(1, "beam width of the reported captions; 1 is greedy", least=1, limit=1000)
    max_words: int = setting(26, "longest caption decoded; 0 for each task's longest in training", limit=1000)
    neighbours: int = setting(0, "choose among sampled captions by those of this many training photos", limit=1000)
    unk: bool = setting(True, "scored captions may hold <unk>, as the papers' do; `caption` never writes it")
    curves: str = setting("all", "own: an epoch scores its own task alone, and no task is scored early", "all", "own")

    seed: int = setting(0, "of the weights and the batches; the data's split never changes", group="machine")
    device: str = setting("auto", "where to compute", "auto", "cpu", "cuda")
    precision: str = setting("auto", "auto: bf16 where the hardware has it", "auto", "fp32", "bf16")

    added: tuple[tuple[str, Any], ...] = ()  # the settings that a user's method declares, with their values
    given_by_flags: frozenset[str] = field(default=frozenset(), compare=False)  # the names of those settings

    def __post_init__(self) -> None:
        vars(self).update({name: value for name, value in self.added if name not in SETTINGS})  # to read like ours
        for name, spec in SETTINGS.items():
            check_value(name, getattr(self, name), spec)
        if unknown := set(self.own.split(",")) - {*OWN_PARTS, ""}:
            raise UserError(f"--own {min(unknown)}: choose from {', '.join(OWN_PARTS)}")

    def batch_for(self, captions: int) -> int:
        """A small task needs small batches: with a few steps an epoch, it stops before it has learned."""
        return self.batch or min(64, math.ceil(captions / 25))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the added settings


SETTINGS = {spec.name: spec for spec in fields(Config) if spec.metadata}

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
        embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, batch=128, epochs=5, first_epochs=5,
        centre="task", rehearsals=2, unk=False,
    ),
    "few": dict(
        embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, batch=32, epochs=15, first_epochs=15,
        centre="task", decoder="lstm-rt2", min_count=1, select="loss", unk=False,
    ),
    "own": dict(
        embedding=128, hidden=256, factors=256, tags=300, lr=3e-3, batch=0, epochs=40, first_epochs=40,
        centre="task", decoder="lstm-rt2", min_count=1, select="loss", unk=False,
        dropout=0.5, patience=2, beam=10, neighbours=12, curves="own",
    ),
    "toy": dict(
        embedding=48, hidden=96, factors=32, tags=24, lr=1e-2, batch=48, epochs=6, first_epochs=6,
        max_words=14, fisher_captions=200, memory=20, unk=False,
        own_form="low-rank", own=",".join(OWN_PARTS), first_share=0.9, own_scale=2.0,
    ),
}  # fmt: skip
FLICKR30K_DECODING: Values = dict(max_words=40, s_max=2000.0)  # the RATT paper's, under any preset that has none
FLICKR30K_SCHEDULE: Values = dict(lr=1e-4, batch=32, epochs=50, first_epochs=70)  # under the preset `paper`
VIDEO: Values = dict(tags=300)  # the poster's
WITHOUT_PHOTOS: Values = dict(centre="none", own_form="low-rank")  # for the encoders `boxes` and `pixels`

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
    ("small", "coco"):      {"ewc": 10, "lwf": 1, "ratt": 10},
    ("small", "flickr30k"): {"ewc": 10, "lwf": 0.1, "ratt": 10},
    ("small", "table"):     {"ratt": 100},
    ("toy", ANY):           {"ewc": 100, "lwf": 0.3, "ratt": 0.5},
}  # fmt: skip


def lambda_for(config: Config) -> float:
    by_method: dict[str, float] = {}
    for (preset, dataset), row in LAMBDAS.items():
        if preset in (ANY, config.preset) and dataset in (ANY, config.dataset):
            by_method |= row
    if config.recipe == "authors":
        by_method["ewc"] = by_method.get("authors' ewc", LAMBDAS[ANY, "coco"]["authors' ewc"])
    [name, *_] = method_of(config.strategy).lambdas or [config.strategy]
    return float(by_method.get(name, Config.lambda_))


def defaults_for(config: Config) -> Values:
    """What the tables give a run with this preset, data, recipe, decoder and strategy."""
    values = PRESETS[config.preset] | {"lambda_": lambda_for(config)}
    if config.dataset == "flickr30k":
        values = FLICKR30K_DECODING | values
        if config.preset == "paper":
            values |= FLICKR30K_SCHEDULE
    if config.dataset == "msvd":
        values |= VIDEO
    if config.dataset == "table":
        values["max_words"] = 0
    encoder = config.encoder or named_encoder(config.features)
    if encoder in ("boxes", "pixels") or (config.dataset == "toy" and not encoder):
        values |= WITHOUT_PHOTOS
    if config.recipe == "authors":  # their decoding cuts the first and the last word
        max_words = max(0, values.get("max_words", Config.max_words) - 2)
        values |= dict(masks="soft", centre="none", max_words=max_words, unk=True)
    return values | dict(decoder_of(config.decoder).defaults) | dict(method_of(config.strategy).defaults)


# From flags to a Config.


class NotInRecipe(UserError):
    """The authors' code has no such run."""


def configure(**flags: Any) -> Config:
    flags = tidied(flags)
    if "later_share" in flags:  # leave it some units to share
        flags.setdefault("first_share", 0.9)
    if flags.keys() & set(LOW_RANK_SETTINGS):  # only that form reads them
        flags.setdefault("own_form", "low-rank")
    asked: Values = {name: value for name, value in flags.items() if name in SETTINGS}
    asked = _experiment_for(flags) | asked
    if len(lambdas := method_of(asked.get("strategy", "")).lambdas) > 1 and "lambda_" not in flags:
        raise UserError(
            f"--strategy {asked['strategy']} builds on {' and '.join(lambdas)}, which each have their own λ; "
            'give its Method one for both, as in defaults={"lambda_": 1}'
        )
    return completed(defaults_for(Config(**asked)) | asked | flags, given=flags)


def _experiment_for(flags: Values) -> Values:
    """The dataset, preset and strategy where no flag names them."""
    dataset = flags.get("dataset", "table" if Path(flags.get("data", "")).is_file() else "toy")
    if dataset == "toy" and "dataset" not in flags and (path := flags.get("data") or flags.get("features")):
        if not Path(path).exists():
            raise UserError(f"{path} does not exist")
        raise UserError("say what kind of data that is: --dataset coco, flickr30k, msvd or table")
    if dataset != "table":
        return dict(dataset=dataset, preset="toy" if dataset == "toy" else "paper")
    if flags.get("recipe") == "authors":
        return dict(dataset=dataset, preset="paper")
    means_ratt = not flags.keys().isdisjoint(METHODS["ratt"].reads)
    return dict(dataset=dataset, preset="own", strategy="ratt" if means_ratt else "ratt+")


def tidied(flags: Values) -> Values:
    """Checked, and each value in one spelling, so that equal runs get equal names."""
    if flags.get("encoder") and flags.get("features"):
        raise UserError("give --encoder or --features, not both")
    tidy: Values = {}
    for name, value in flags.items():
        value = value.item() if isinstance(value, np.generic) else value
        if spec := SETTINGS.get(name):
            check_value(name, value, spec, is_flag=True)
            value = float(value) if spec.type is float else value
        tidy[name] = str(Path(value).expanduser().resolve()) if value and _is_path(name, value) else value
    if "epochs" in tidy:
        tidy.setdefault("first_epochs", tidy["epochs"])
    if "tokens" in tidy:
        tidy.setdefault("photo_rules", tidy["tokens"])
    return tidy


def completed(values: Values, given: Collection[str]) -> Config:
    """The `Config` with these values. Those that only other strategies or decoders read are dropped."""
    strategy = values.get("strategy", Config.strategy)
    decoder = values.get("decoder", Config.decoder)
    for kind, name, known in (("strategy", strategy, METHODS), ("decoder", decoder, DECLARED_DECODERS)):
        if name not in known:
            raise UserError(f"--{kind} {name}: choose from {', '.join(known)}, or use the script that defines it")
    if unknown := values.keys() - all_settings().keys():
        raise UserError(f"there is no setting {min(unknown)}; the nearest are {nearest(min(unknown), SETTINGS)}")
    added = {}
    for name, spec in {**method_of(strategy).settings, **decoder_of(decoder).settings}.items():
        added[name] = values.get(name, spec.default)
        check_value(name, added[name], spec)
    read = SETTINGS.keys() - unread_settings(strategy)
    ours = {name: value for name, value in values.items() if name in read}
    config = Config(**ours | _data_defaults(ours), added=tuple(added.items()), given_by_flags=frozenset(given))
    _check_recipe(config)
    return config


def _data_defaults(values: Values) -> Values:
    dataset = values.get("dataset", Config.dataset)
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
            found["encoder"] = {"toy": "pixels", "table": TABLE_ENCODER}.get(dataset, PAPER_ENCODER)
    return found


def _is_path(name: str, value: Any) -> bool:
    if name in ("encoder", "video_encoder") and value not in ("boxes", "pixels"):
        return str(value).endswith(".safetensors") or Path(value).expanduser().is_dir()
    return name in PATHS


def download_folder(dataset: str) -> Path:
    return (cache_folder() / "datasets" / dataset).resolve()


def _check_recipe(config: Config) -> None:
    if config.recipe != "authors":
        return
    if config.strategy not in PAPER_METHODS:
        raise NotInRecipe(f"--recipe authors has no --strategy {config.strategy}; it has {', '.join(PAPER_METHODS)}")
    if config.decoder != "lstm":
        raise NotInRecipe(f"--recipe authors has no --decoder {config.decoder}; give --decoder lstm")
    if config.strategy == "ratt" and config.masks != "soft":
        raise NotInRecipe("--recipe authors has no --masks hard; give --masks soft")


# The declared methods.


def declare(method: Method, among: dict[str, Method]) -> None:
    """Add a user's method to METHODS, or their decoder to DECLARED_DECODERS."""
    if taken := method.settings.keys() & {*dir(Config), "out"}:
        raise UserError(f"{flag(min(taken))} is a setting already; name it in `reads`, or choose another name")
    among[method.name] = method


def method_of(strategy: str) -> Method:
    return METHODS.get(strategy, Method(strategy, strategy))


def decoder_of(name: str) -> Method:
    return DECLARED_DECODERS.get(name, Method(name, name))


def all_settings() -> dict[str, Field[Any]]:
    """Ours, and those that users' methods declare."""
    methods = [*METHODS.values(), *DECLARED_DECODERS.values()]
    return SETTINGS | {name: spec for method in methods for name, spec in method.settings.items()}


def unread_settings(strategy: str) -> set[str]:
    """The settings that only other strategies read. One whose `Method` is not at hand may read any of ours."""
    special = {name for method in METHODS.values() for name in settings_read(method)}
    return special - (settings_read(METHODS[strategy]) if strategy in METHODS else SETTINGS.keys())
