"""The settings of a run. One dataclass is the flags, their help and the saved configuration."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar

from files import UserError, cache_folder, digest, file_name

DECODERS = ("lstm", "lstm-t", "lstm-rt", "lstm-rt2", "scn-rnn", "scn-lstm", "scn-lstm-t")
MASK_LAYERS = ("lstm", "lstm+classifier", "lstm+embedding", "all")
OWN_PARTS = ("image", "embed", "input", "recurrent", "classifier", "bias")
PAPER_ENCODER = "timm/resnet152.tv_in1k"
SPLITS = {  # the splits that each dataset allows, its default first
    "toy": ("disjoint", "incremental", "karpathy"),
    "coco": ("disjoint", "incremental", "karpathy"),
    "flickr30k": ("incremental", "disjoint", "karpathy"),
    "msvd": ("",),
    "table": ("",),
}


def setting(default: Any, text: str, *choices: str, least: float = 0, most: float = math.inf) -> Any:
    about = {"help": text, "choices": choices or None, "range": (least, most)}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Make one with `configure`, which applies the preset. The defaults are the paper's on COCO.

    They are part of the stored format, so better ones go into `tuned_values`.
    """

    strategy: str = setting("ratt", "ft, ewc, lwf, ratt, joint, ratt+ or replay")
    lambda_: float = setting(0.0, "weight of the strategy's added loss (ewc, lwf, ratt)")
    masks: str = setting("hard", "ratt: soft is the published method", "hard", "soft")
    s_max: float = setting(400.0, "ratt: final steepness of the masks", least=1)
    mask_layers: str = setting("all", "ratt: the layers that masks protect", *MASK_LAYERS)
    temperature: float = setting(1.0, "lwf: softens both distributions", least=0.01)
    fisher_captions: int = setting(2000, "ewc: captions behind the Fisher estimate", least=1)
    memory: int = setting(200, "replay: images stored per task", least=1)
    rehearsals: int = setting(1, "replay: passes over the stored images per epoch", least=1)
    budget: float = setting(0.05, "ratt+: a task's own parameters, as a share of the shared ones")
    own: str = setting(",".join(OWN_PARTS), f"ratt+: what a task adapts, of {','.join(OWN_PARTS)}")
    first_share: float = setting(0.9, "ratt+: share of the units for the first task", least=0.1, most=1)
    later_share: float = setting(0.25, "ratt+: share of the free units for each later task", most=1)
    own_scale: float = setting(2.0, "ratt+: factor on the low-rank changes, which sets how fast they learn")

    dataset: str = setting("toy", "the kind of data", *SPLITS)
    data: str = setting("", "the dataset's folder, or a CSV file with the columns image, caption, task")
    encoder: str = setting("", "a ResNet on the Hugging Face hub, a .safetensors file, or 'pixels'")
    video_encoder: str = setting("r3d_18", "msvd: a torchvision video network, or its weights file")
    features: str = setting("", "ready features: an .npz file, or a folder of .npy files")
    skip_missing: bool = setting(False, "leave out images with no readable photo or feature")
    tasks: str = setting("", "JSON file: task name -> category names, in order")
    split: str = setting("", "how images go to tasks; karpathy makes one task", *SPLITS["coco"])
    min_count: int = setting(5, "times a word must occur to be in a task's vocabulary", least=1)
    tokens: int = setting(1, "the rules that cut captions into words", least=1, most=2)
    images: str = setting("", "a text file of image ids; all other images are left out")
    from_: str = setting("", "a finished run to go on from, with new tasks")

    decoder: str = setting("lstm", "the network", *DECODERS)
    preset: str = setting("paper", "sizes and schedule", "paper", "scn", "lite", "small", "toy")
    embedding: int = setting(256, "width of a word's embedding", least=1)
    hidden: int = setting(512, "hidden units", least=1)
    factors: int = setting(512, "scn: factors per gate", least=1)
    tags: int = setting(1000, "tags per task, for decoders that read tags", least=1)
    tag_folds: int = setting(1, "above 1, train on tags from taggers that never saw the image", least=1)
    init_range: float = setting(0.0, "draw all weights from U(-x, x); 0 scales them by layer")
    dropout: float = setting(0.0, "on the word embeddings and before the classifier", most=0.99)

    epochs: int = setting(20, "epochs for every task", least=1)
    first_epochs: int = setting(30, "epochs for the first task", least=1)
    batch: int = setting(128, "captions per step", least=1)
    lr: float = setting(4e-4, "Adam's learning rate")
    clip: float = setting(0.0, "largest gradient norm; 0 for no limit")
    select: str = setting("bleu", "the validation measure that picks the epoch", "bleu", "loss")
    patience: int = setting(0, "end a task after this many epochs with no gain; 0 for never")
    beam: int = setting(1, "beam width of the reported captions; 1 is greedy", least=1)
    max_words: int = setting(26, "longest caption decoded", least=1)

    seed: int = setting(0, "of the weights and the batches; the data's split never changes")
    device: str = setting("auto", "where to compute", "auto", "cpu", "cuda")
    precision: str = setting("auto", "auto: bf16 where the hardware has it", "auto", "fp32", "bf16")

    untuned: ClassVar["Config | None"] = None  # set by `configure`: the same flags without `tuned_values`

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, choices = getattr(self, spec.name), spec.metadata["choices"]
            least, most = spec.metadata["range"]
            if choices and value not in (*choices, spec.default):
                raise UserError(f"{flag(spec.name)} {value}: choose from {', '.join(choices)}")
            if spec.type in (int, float) and not (least <= value <= most and math.isfinite(value)):
                span = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
                raise UserError(f"{flag(spec.name)} {value}: give a number {span}")

        if unknown := set(self.own.split(",")) - {*OWN_PARTS, ""}:
            raise UserError(f"--own {min(unknown)}: choose from {', '.join(OWN_PARTS)}")

    def saved(self) -> dict[str, Any]:
        return {name.rstrip("_"): value for name, value in asdict(self).items()}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Config":
        """A setting that the file lacks takes its default, so older runs keep opening."""
        names = {spec.name.rstrip("_"): spec.name for spec in fields(cls)}
        if unknown := saved.keys() - names.keys():
            raise UserError(f"the run has the setting {flag(min(unknown))}; upgrade to open it")
        return cls(**{names[name]: value for name, value in saved.items()})

    def name(self) -> str:
        """The run's default folder: readable, and different whenever a setting is."""
        parts = [self.dataset, self.preset, self.decoder, self.strategy]
        if "lambda_" in STRATEGY_SETTINGS.get(self.strategy, ()):
            parts.append(f"lambda{self.lambda_:g}")
        if self.strategy == "ratt":
            parts.append(self.masks)
        settings = differences(self, Config()).keys() - {"device", "tokens"}
        code = digest({name: getattr(self, name) for name in settings})
        return file_name("-".join([*parts, f"seed{self.seed}", code[:6]]))


PATHS = ("data", "features", "tasks", "images", "from_")
DATA_SETTINGS = ("dataset", "data", "features", "tasks", "split", "skip_missing", "images")
STRATEGY_SETTINGS = {  # what only some strategies read
    "ft": (),
    "joint": (),
    "ewc": ("lambda_", "fisher_captions"),
    "lwf": ("lambda_", "temperature"),
    "ratt": ("lambda_", "masks", "s_max", "mask_layers"),
    "ratt+": ("budget", "own", "first_share", "later_share", "own_scale"),
    "replay": ("memory", "rehearsals"),
}
# A run that goes on from another cannot change what the stored weights mean.
FIXED_BY_WEIGHTS = (
    *("strategy", "masks", "s_max", "mask_layers", "own_scale"),
    *("decoder", "embedding", "hidden", "factors"),
)

PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "lite": dict(batch=29),
    "small": dict(embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, epochs=5, first_epochs=5),
    "scn": dict(
        embedding=300, init_range=0.05, lr=2e-4, batch=64, clip=5.0, dropout=0.5, first_epochs=20,
        select="loss", patience=3, beam=5, max_words=20,
    ),
    "toy": dict(
        embedding=48, hidden=96, factors=32, tags=24, lr=1e-2, batch=48, epochs=6, first_epochs=6,
        max_words=14, fisher_captions=200, memory=20,
    ),
}  # fmt: skip
PAPER_FLICKR30K = dict(lr=1e-4, batch=32, epochs=50, first_epochs=70)

# For `paper` the authors' λ holds, except EWC's, which belongs to another estimate of the Fisher information.
# Ours were chosen on validation data (docs/results.md). LAMBDAS holds where a dataset has none of its own.
LAMBDAS = {
    "small": {"ewc": 30.0, "lwf": 1.0, "ratt": 2.0},
    "toy": {"ewc": 100.0, "lwf": 0.3, "ratt": 0.5},
}
AUTHORS_LAMBDAS = {"coco": {"lwf": 1.0, "ratt": 5000.0}, "flickr30k": {"lwf": 2.0, "ratt": 5.0}}
SMALL_LAMBDAS = {"coco": {"ewc": 10.0, "ratt": 10.0}, "flickr30k": {"ewc": 10.0, "lwf": 0.1, "ratt": 10.0}}


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def differences(one: Config, other: Config) -> dict[str, tuple[Any, Any]]:
    pairs = {s.name: (getattr(one, s.name), getattr(other, s.name)) for s in fields(Config)}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def unread_settings(strategy: str) -> set[str]:
    """The settings that have no effect under a strategy. One that a user adds may read any."""
    special = {name for names in STRATEGY_SETTINGS.values() for name in names}
    return special - set(STRATEGY_SETTINGS.get(strategy, special))


def preset_values(preset: str, dataset: str, strategy: str) -> dict[str, Any]:
    flickr = dataset == "flickr30k"
    values: dict[str, Any] = {"max_words": 40, "s_max": 2000.0} if flickr else {}
    values |= PAPER_FLICKR30K if flickr and preset == "paper" else PRESETS[preset]
    if dataset == "msvd":
        values["tags"] = 300
    lambdas = LAMBDAS.get(preset, LAMBDAS["small"])
    if preset in ("paper", "lite"):
        lambdas = lambdas | AUTHORS_LAMBDAS.get(dataset, {})
    values["lambda_"] = lambdas.get(strategy, 1.0)
    return values


def tuned_values(config: Config) -> dict[str, Any]:
    """Settings chosen on validation data, which go over the preset's."""
    if config.strategy == "ratt+" and config.preset != "toy":
        return dict(own="image,recurrent,classifier,bias", first_share=1.0, own_scale=20.0)
    if config.strategy == "replay" and config.preset == "small":
        return dict(rehearsals=2)
    lambdas = SMALL_LAMBDAS.get(config.dataset, {}) if config.preset == "small" else {}
    return dict(lambda_=lambdas[config.strategy]) if config.strategy in lambdas else {}


def configure(earlier: Config | None = None, **flags: Any) -> Config:
    """Flags over the preset or, for a run that goes on from `earlier`, over that run's settings."""
    Config(**flags)
    flags |= {spec.name: float(flags[spec.name]) for spec in fields(Config)
              if spec.type is float and spec.name in flags}  # fmt: skip
    for name in (*PATHS, "encoder", "video_encoder"):
        value = str(flags.get(name, ""))
        if value and (name in PATHS or value.endswith(".safetensors")):
            flags[name] = str(Path(value).expanduser().resolve())
    if flags.get("encoder") and flags.get("features"):
        raise UserError("give --encoder or --features, not both")
    if "epochs" in flags:
        flags.setdefault("first_epochs", flags["epochs"])

    values = inherited(earlier, flags) if earlier else {}
    chosen = asdict(Config()) | values | flags
    dataset, strategy = chosen["dataset"], chosen["strategy"]
    if dataset == "toy" and (flags.get("data") or flags.get("features")) and "dataset" not in flags:
        raise UserError("say what kind of data that is: --dataset coco, flickr30k, msvd or table")
    preset = flags.get("preset") or values.get("preset") or ("toy" if dataset == "toy" else "paper")
    if preset != values.get("preset"):
        values |= preset_values(preset, dataset, strategy)
    values |= flags | {"preset": preset, "dataset": dataset}
    values = {name: v for name, v in values.items() if name not in unread_settings(strategy)}
    config = Config(**values | data_defaults(values))

    for name, (was, now) in differences(earlier or config, config).items():
        if name in FIXED_BY_WEIGHTS:
            raise UserError(f"{config.from_} was trained with {flag(name)} {was}, not {now}")
    if earlier:
        return config
    kept = {*flags, "first_share"} if "later_share" in flags else set(flags)  # or there would be no units to share
    tuned = replace(
        config, **{name: value for name, value in (tuned_values(config) | {"tokens": 2}).items() if name not in kept}
    )
    object.__setattr__(tuned, "untuned", config)
    return tuned


def inherited(earlier: Config, flags: dict[str, Any]) -> dict[str, Any]:
    if earlier.strategy == "joint":
        raise UserError("a joint run learns all its tasks at once, so --from cannot add one to it")
    values = asdict(earlier)
    dropped = ["tasks", "device", "encoder"] if flags.get("features") else ["tasks", "device"]
    if flags.get("dataset", earlier.dataset) != earlier.dataset:
        dropped += DATA_SETTINGS
    if "data" in flags or "encoder" in flags:
        dropped.append("features")
    return {name: value for name, value in values.items() if name not in dropped}


def data_defaults(values: dict[str, Any]) -> dict[str, Any]:
    dataset = values["dataset"]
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
