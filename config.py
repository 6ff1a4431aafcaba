"""The settings of a run. One dataclass is the flags, their help and the saved configuration.

A setting's value is the first of: its flag; the last row of `_DEFAULTS` that fits the run; its default in `Config`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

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
_LIMITS = dict(
    embedding=8192, hidden=8192, factors=8192, beam=1000, max_words=1000, budget=10, rehearsals=1000, tag_folds=100,
) | dict.fromkeys(["epochs", "first_epochs", "batch", "memory", "fisher_captions", "tags"], 10**9)  # fmt: skip


def setting(default: Any, text: str, *choices: str, least: float = 0, most: float = math.inf, group: str = "") -> Any:
    """`group` starts a section of --help."""
    about = {"help": text, "choices": choices or None, "range": (least, most), "group": group}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Make one with `configure`, which applies the preset.

    A stored run that lacks a setting has the default below, so these never change: better ones go into `_DEFAULTS`.
    """

    strategy: str = setting("ratt", "ft, ewc, lwf, ratt, joint, ratt+ or replay", group="method")
    recipe: str = setting("ours", "authors: as the RATT authors' code computes, not as their text", "ours", "authors")
    lambda_: float = setting(0.0, "ewc, lwf, ratt: weight of the added loss; --dry-run shows a command's")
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

    dataset: str = setting("toy", "toy, coco, flickr30k, msvd or table", group="data")
    data: str = setting("", "the dataset's folder, or a table with a row per caption")
    photos: str = setting("", "table: the folder of its photos, if that is not the table's own")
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
    tokens: int = setting(1, "the rules that cut captions into words", least=1, most=2)
    from_: str = setting("", "a finished run to go on from, with new tasks")

    preset: str = setting("paper", "sizes and schedule", "paper", "scn", "lite", "small", "few", "toy", group="model")
    decoder: str = setting("lstm", "the network", *DECODERS)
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
    clip: float = setting(0.0, "largest gradient norm; 0 for no limit")
    select: str = setting("bleu", "the validation measure that picks the epoch", "bleu", "loss")
    patience: int = setting(0, "end a task after this many epochs with no gain; 0 for never")
    beam: int = setting(1, "beam width of the reported captions; 1 is greedy", least=1)
    max_words: int = setting(26, "longest caption decoded", least=1)

    seed: int = setting(0, "of the weights and the batches; the data's split never changes", group="machine")
    device: str = setting("auto", "where to compute", "auto", "cpu", "cuda")
    precision: str = setting("auto", "auto: bf16 where the hardware has it", "auto", "fp32", "bf16")

    _added: tuple[tuple[str, Any], ...] = ()  # the settings that a user's strategy declares, with their values
    _preset: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # those that no flag gave

    def __post_init__(self) -> None:
        vars(self).update(self._added)  # so that they read like the others
        for name, spec in _SETTINGS.items():
            _check(name, getattr(self, name), spec)
        if unknown := set(self.own.split(",")) - {*OWN_PARTS, ""}:
            raise UserError(f"--own {min(unknown)}: choose from {', '.join(OWN_PARTS)}")

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS} | dict(self._added)

    def saved(self) -> dict[str, Any]:
        added = {"added": dict(self._added)} if self._added else {}
        return {name.rstrip("_"): getattr(self, name) for name in _SETTINGS} | added

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Config":
        """A setting that the file lacks takes its default, so older runs keep opening."""
        names = {name.rstrip("_"): name for name in _SETTINGS}
        if unknown := saved.keys() - {*names, "added"}:
            raise UserError(f"the run has the setting {flag(min(unknown))}; upgrade to open it")
        values = {names[name]: value for name, value in saved.items() if name in names}
        if odd := [
            name for name, v in values.items() if isinstance(v, str) != (_SETTINGS[name].type is str) or v is None
        ]:
            raise UserError(f"the run's stored {flag(odd[0])} is damaged; restore the file")
        return cls(**values, _added=tuple(saved.get("added", {}).items()))

    def name(self) -> str:
        """The run's default folder: readable, and different whenever a setting is."""
        parts = [self.dataset, self.preset, self.decoder, self.strategy]
        if "lambda_" in STRATEGY_SETTINGS.get(self.strategy, ()):
            parts.append(f"lambda{self.lambda_:g}")
        if self.strategy == "ratt":
            parts.append(self.masks)
        parts += [f"{name}{value}" for name, value in self._added]
        settings = {name: now for name, (now, _) in differences(self, Config()).items()}
        code = digest({name: value for name, value in settings.items() if name not in ("device", "tokens")})
        return file_name("-".join([*parts, f"seed{self.seed}", code[:6]]))

    def _experiment(self) -> dict[str, Any]:
        """The settings that all seeds of one experiment share, wherever they ran and their files lie."""
        same = differences(self, Config()).keys() - {*PATHS, "encoding", "seed", "device"}
        return {name: value for name, value in self._values().items() if name in same}

    def _in_edition(self, edition: int) -> "Config":
        """What the same flags meant under an earlier edition of the defaults."""
        now, then = (Config()._values() | _defaults(self._values(), number) for number in (_EDITION, edition))
        return replace(self, **{name: then[name] for name in self._preset if getattr(self, name) == now[name]})

    @property
    def untuned(self) -> "Config | None":
        return self._in_edition(1) if self._preset else None


_SETTINGS = {spec.name: spec for spec in fields(Config) if spec.metadata}
PATHS = ("data", "photos", "features", "tasks", "images", "from_")
DATA_SETTINGS = (*PATHS[:-1], "dataset", "encoding", "split", "order", "skip_missing")
# A run that goes on from another cannot change what the stored weights mean.
FIXED_BY_WEIGHTS = (
    *("strategy", "masks", "s_max", "mask_layers", "own_scale"),
    *("decoder", "embedding", "hidden", "factors", "tokens", "recipe", "centre"),
)


class Method(NamedTuple):
    """What flags and reports know of a strategy. A user's strategy gives its own, as its class's `method`."""

    name: str
    label: str
    reads: tuple[str, ...] = ()  # of the settings that only some strategies read
    settings: Mapping[str, Field[Any]] = {}  # further ones, each made by `setting`
    defaults: Mapping[str, Any] = {}  # such as its λ; ours are in `_DEFAULTS`, since they vary with preset and data
    ours: bool = False  # in neither paper
    cost: float = 1  # of a run, against fine-tuning's; a grid starts the longest first


_METHODS: dict[str, Method] = {}
STRATEGY_SETTINGS: dict[str, tuple[str, ...]] = {}


def _declare(*methods: Method) -> None:
    for method in methods:
        if taken := method.settings.keys() & {*dir(Config), "out"}:
            raise UserError(f"{flag(min(taken))} is a setting already; name it in `reads`, or choose another name")
        _METHODS[method.name], STRATEGY_SETTINGS[method.name] = method, (*method.reads, *method.settings)


_declare(  # here and not beside their classes, so that counting images and reading results need no torch
    Method("ft", "FT"),
    Method("joint", "Joint"),
    Method("ewc", "EWC", ("lambda_", "fisher_captions"), cost=1.1),
    Method("lwf", "LwF", ("lambda_", "temperature"), cost=2),
    Method("ratt", "RATT", ("lambda_", "masks", "s_max", "mask_layers"), cost=0.6),
    Method(
        "ratt+",
        "RATT+",
        ("budget", "own", "first_share", "later_share", "own_scale"),
        ours=True,
        cost=1.2,
    ),
    Method("replay", "Replay", ("memory", "rehearsals"), ours=True, cost=1.2),
)


def _method(name: str) -> Method:
    return _METHODS.get(name, Method(name, name))


# (edition, "presets datasets strategies" that it fits, values); later rows win. A change of defaults is a new row in a
# new edition, so that a folder begun under the old ones still opens. docs/results.md says how we chose our own values.
_DEFAULTS: list[tuple[int, str, dict[str, Any]]] = [
    (1, "* flickr30k *", dict(max_words=40, s_max=2000.0)),
    (1, "paper * *", {}),
    (1, "paper flickr30k *", dict(lr=1e-4, batch=32, epochs=50, first_epochs=70)),
    (1, "lite * *", dict(batch=29)),
    (1, "small * *", dict(embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, epochs=5, first_epochs=5)),
    (1, "few * *", dict(embedding=128, hidden=256, factors=256, tags=300, lr=2e-3, epochs=15, first_epochs=15,
                        decoder="lstm-rt2", batch=32, min_count=1, select="loss")),
    (1, "scn * *", dict(embedding=300, init_range=0.05, lr=2e-4, batch=64, clip=5.0, dropout=0.5, first_epochs=20,
                        select="loss", patience=3, beam=5, max_words=20)),
    (1, "toy * *", dict(embedding=48, hidden=96, factors=32, tags=24, lr=1e-2, batch=48, epochs=6, first_epochs=6,
                        max_words=14, fisher_captions=200, memory=20)),
    (1, "* msvd *", dict(tags=300)),
    (3, "* * *", dict(tokens=2)),

    (1, "* * *", dict(lambda_=1.0)),
    (1, "* * ewc", dict(lambda_=30.0)),  # the authors' 10 and 20 belong to another estimate of the Fisher information
    (1, "* * ratt", dict(lambda_=2.0)),
    (1, "paper,lite coco ratt", dict(lambda_=5000.0)),  # these three are the authors', as is LwF's 1 on COCO
    (1, "paper,lite flickr30k ratt", dict(lambda_=5.0)),
    (1, "paper,lite flickr30k lwf", dict(lambda_=2.0)),
    (2, "small coco,flickr30k ewc,ratt", dict(lambda_=10.0)),
    (2, "small flickr30k lwf", dict(lambda_=0.1)),
    (1, "toy * ewc", dict(lambda_=100.0)),
    (1, "toy * lwf", dict(lambda_=0.3)),
    (1, "toy * ratt", dict(lambda_=0.5)),

    (2, "small * replay", dict(rehearsals=2)),
    (2, "paper,lite,scn,small,few * ratt+",
        dict(own="image,recurrent,classifier,bias", first_share=1.0, own_scale=20.0)),
]  # fmt: skip
_EDITION = max(edition for edition, _, _ in _DEFAULTS)


def _defaults(run: Mapping[str, Any], edition: int = _EDITION) -> dict[str, Any]:
    """What `_DEFAULTS` gives a run's preset, dataset and strategy."""
    found: dict[str, Any] = {}
    for since, where, values in _DEFAULTS:
        pairs = zip(("preset", "dataset", "strategy"), where.split(), strict=True)
        if since <= edition and all(names == "*" or run[key] in names.split(",") for key, names in pairs):
            found |= values
    if run.get("recipe") == "authors":
        found |= dict(masks="soft", max_words=found.get("max_words", Config.max_words) - 2)
        if run["strategy"] == "ewc":
            found["lambda_"] = 20.0 if run["dataset"] == "flickr30k" else 10.0
    return found | dict(_method(run["strategy"]).defaults)


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def _check(name: str, value: Any, spec: Field[Any]) -> None:
    choices, (least, most) = spec.metadata["choices"], spec.metadata["range"]
    if choices and value not in (*choices, spec.default):
        raise UserError(f"{flag(name)} {value}: choose from {', '.join(choices)}")
    if type(spec.default) in (int, float) and not (least <= value <= most and value != math.inf):
        span = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise UserError(f"{flag(name)} {value}: give a number {span}")


def _check_limits(flags: Mapping[str, Any]) -> None:
    """Of flags only: a stored run opens whatever its sizes."""
    for name in flags.keys() & _LIMITS.keys():
        if flags[name] > _LIMITS[name]:
            raise UserError(f"{flag(name)} {flags[name]}: the limit is {_LIMITS[name]:,}")


def differences(one: Config, other: Config) -> dict[str, tuple[Any, Any]]:
    ours, theirs = one._values(), other._values()
    return {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)}


def _varied(configs: Sequence[Config]) -> list[str]:
    """The settings that tell some experiments apart."""
    every = [config._experiment() for config in configs]
    names = {name for one in every for name in one if any(other.get(name) != one[name] for other in every)}
    return sorted(names - {"first_epochs"} if "epochs" in names else names)


def unread_settings(strategy: str) -> set[str]:
    """The settings that have no effect under a strategy. One that declares no `Method` may read any."""
    special = {name for names in STRATEGY_SETTINGS.values() for name in names}
    return special - set(STRATEGY_SETTINGS.get(strategy, special & _SETTINGS.keys()))


def _idle(config: Config) -> dict[str, str]:
    """Each setting that has no effect on a run, and why."""
    cases = [
        (unread_settings(config.strategy), True, f"--strategy {config.strategy}"),
        (["first_epochs"], config.strategy == "joint", "--strategy joint"),
        (["first_epochs"], config.from_, "--from"),
        (["later_share"], config.first_share == 1, "--first-share 1"),
        (["factors"], not config.decoder.startswith("scn"), f"--decoder {config.decoder}"),
        (["tags", "tag_folds"], config.decoder == "lstm", "--decoder lstm"),
        (["video_encoder"], config.features, "--features"),
        (["video_encoder"], config.dataset != "msvd", f"--dataset {config.dataset}"),
        (["photos", "encoding"], config.dataset != "table", f"--dataset {config.dataset}"),
    ]
    return {name: why for names, holds, why in cases if holds for name in names}


def configure(earlier: Config | None = None, **flags: Any) -> Config:
    """Flags over the preset or, for a run that goes on from `earlier`, over that run's settings."""
    flags = _tidied(flags)
    values = inherited(earlier, flags) if earlier else {}
    run = Config()._values() | values | flags
    if run["dataset"] == "toy" and (flags.get("data") or flags.get("features")) and "dataset" not in flags:
        raise UserError("say what kind of data that is: --dataset coco, flickr30k, msvd or table")
    run["preset"] = flags.get("preset") or values.get("preset") or ("toy" if run["dataset"] == "toy" else "paper")
    if run["preset"] != values.get("preset"):
        values |= _defaults(run, 1 if earlier else _EDITION)
    if "later_share" in flags and not earlier:  # leave it some units to share
        flags.setdefault("first_share", Config.first_share)
    values |= flags | {name: run[name] for name in ("preset", "dataset")}
    values = {name: value for name, value in values.items() if name not in unread_settings(run["strategy"])}

    declared = _method(run["strategy"]).settings
    added = {name: values.pop(name, spec.default) for name, spec in declared.items()}
    for name, value in added.items():
        _check(name, value, declared[name])
    preset = frozenset(() if earlier else values.keys() & _defaults(run).keys() - flags.keys())
    config = Config(**values | data_defaults(values), _added=tuple(added.items()), _preset=preset)
    for name, (was, now) in differences(earlier or config, config).items():
        if name in FIXED_BY_WEIGHTS:
            raise UserError(f"{config.from_} was trained with {flag(name)} {was}, not {now}")
    return config


def _tidied(flags: dict[str, Any]) -> dict[str, Any]:
    """Checked, and each value in one spelling, so that equal runs get equal names."""
    Config(**{name: value for name, value in flags.items() if name in _SETTINGS})
    _check_limits(flags)
    if flags.get("encoder") and flags.get("features"):
        raise UserError("give --encoder or --features, not both")
    tidy = {"first_epochs": flags["epochs"]} if "epochs" in flags else {}
    for name, value in flags.items():
        is_model = name.endswith("encoder") and value not in ("", "boxes", "pixels")
        if name in PATHS or (is_model and (str(value).endswith(".safetensors") or Path(value).expanduser().is_dir())):
            value = value and str(Path(value).expanduser().resolve())
        tidy[name] = float(value) if name in _SETTINGS and _SETTINGS[name].type is float else value
    return tidy


def inherited(earlier: Config, flags: dict[str, Any]) -> dict[str, Any]:
    if earlier.strategy == "joint":
        raise UserError("a joint run learns all its tasks at once, so --from cannot add one to it")
    dropped = ["tasks", "order", "device", *["encoder"] * bool(flags.get("features"))]
    if flags.get("dataset", earlier.dataset) != earlier.dataset:
        dropped += DATA_SETTINGS
    if "data" in flags:
        dropped += ["features", "photos", "encoding", "images"]
    if "encoder" in flags:
        dropped.append("features")
    return {name: value for name, value in earlier._values().items() if name not in dropped}


def data_defaults(values: dict[str, Any]) -> dict[str, Any]:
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


# Views of `_DEFAULTS` for users' scripts. Nothing here reads them.


def preset_values(preset: str, dataset: str, strategy: str) -> dict[str, Any]:
    return _defaults(dict(preset=preset, dataset=dataset, strategy=strategy), 1)


def tuned_values(config: Config) -> dict[str, Any]:
    return dict(_defaults(config._values()).items() - _defaults(config._values(), 1).items() - {("tokens", 2)})


def _lambdas(preset: str, dataset: str, strategies: str, edition: int = 1) -> dict[str, float]:
    run = dict(preset=preset, dataset=dataset)
    return {name: _defaults(run | {"strategy": name}, edition)["lambda_"] for name in strategies.split()}


PRESETS = {where[:-4]: values for _, where, values in _DEFAULTS if where.endswith(" * *") and where[0] != "*"}
PAPER_FLICKR30K = next(values for _, where, values in _DEFAULTS if where == "paper flickr30k *")
LAMBDAS = {preset: _lambdas(preset, "", "ewc lwf ratt") for preset in ("small", "toy")}
AUTHORS_LAMBDAS = {dataset: _lambdas("paper", dataset, "lwf ratt") for dataset in ("coco", "flickr30k")}
SMALL_LAMBDAS = {dataset: _lambdas("small", dataset, "ewc lwf ratt", 2) for dataset in ("coco", "flickr30k")}
