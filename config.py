"""Every setting of a run, with the papers' presets and λ.

Each field of `Config` is a flag, and a new setting is one more such line. Flags go over the tables below it, and those
over its defaults; ratt_captioning/resolving.py does that. `Trait` and `setting` explain the words after each help text.
"""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ratt_captioning.declaring import Method, Trait, check_value, setting
from ratt_captioning.errors import UserError

VERSION = "0.5.0"
INPUTS = Path(__file__).resolve().with_name("inputs")  # what reproduce.sh reads
PAPER_ENCODER = "timm/resnet152.tv_in1k"
TABLE_ENCODER = "google/siglip-base-patch16-224"
PAPER_METHODS = ("ft", "ewc", "lwf", "ratt")
MASK_LAYERS = ("lstm", "lstm+classifier", "lstm+embedding", "all")
OWN_PARTS = ("image", "embed", "input", "recurrent", "classifier", "bias")

Values = dict[str, Any]  # by the name of a setting

_DESIGN = Trait.FIXED | Trait.NEUTRAL  # which method or network a run is
_SOURCE = Trait.DATA | Trait.PATH | Trait.WITH_DATA  # a file that goes with --data
_READING = Trait.DATA | Trait.PLACE | Trait.WITH_DATA  # how --data is read
_PREPARING = Trait.CORPUS | Trait.NEUTRAL
_TABLE = {"dataset": "table"}
_LOW_RANK = {"own_form": "low-rank"}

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
    """The sizes and the schedule are those of the RATT paper on COCO."""

    strategy: str = setting("ratt", "ft, ewc, lwf, ratt, joint, ratt+ or replay", group="method", traits=_DESIGN)
    recipe: str = setting("ours", "authors: what the RATT authors' code computes", "ours", "authors", traits=_DESIGN)
    lambda_: float = setting(1.0, "weight of the added loss", of="ewc, lwf, ratt")  # theirs are in LAMBDAS
    masks: str = setting("hard", "soft is the published method", "hard", "soft", of="ratt", traits=_DESIGN)
    s_max: float = setting(400.0, "final steepness of the masks", least=1, of="ratt", traits=Trait.FIXED)
    mask_layers: str = setting("all", "the layers that masks protect", *MASK_LAYERS, of="ratt", traits=_DESIGN)
    temperature: float = setting(1.0, "softens both distributions", least=0.01, of="lwf")
    fisher_captions: int = setting(
        2000, "captions behind the Fisher estimate", least=1, limit=10**9, of="ewc", needs={"recipe": "ours"}
    )
    memory: int = setting(200, "images stored per task", least=1, limit=10**9, of="replay")
    rehearsals: int = setting(1, "passes over the stored images per epoch", limit=1000, of="replay")
    own_form: str = setting(
        "rounded",
        "rounded changes all weights, at two bits each",
        "low-rank",
        "rounded",
        of="ratt+",
        traits=Trait.FIXED,
    )
    budget: float = setting(
        0.05, "a task's parameters, as a share of the shared", limit=10, of="ratt+", needs=_LOW_RANK
    )
    own: str = setting(
        "image,recurrent,classifier,bias", f"what a task adapts, of {','.join(OWN_PARTS)}", of="ratt+", needs=_LOW_RANK
    )
    first_share: float = setting(1.0, "share of the units for the first task", least=0.1, most=1, of="ratt+")
    later_share: float = setting(
        0.25, "share of the free units for each later task", most=1, of="ratt+", unless={"first_share": 1}
    )
    own_scale: float = setting(20.0, "factor on the low-rank changes", of="ratt+", needs=_LOW_RANK, traits=Trait.FIXED)

    # A setting that a dataset's reader uses must have Trait.DATA.
    dataset: str = setting(
        "toy", "toy, coco, flickr30k, msvd or table", group="data", traits=Trait.DATA | Trait.NEUTRAL
    )
    data: str = setting("", "the dataset's folder, or a table's CSV or JSON file", traits=Trait.DATA | Trait.PATH)
    photos: str = setting("", "table: the folder of its photos, if it is another", needs=_TABLE, traits=_SOURCE)
    columns: str = setting("", "table: its columns, as in image=file,caption=title", needs=_TABLE, traits=_READING)
    encoding: str = setting("", "table: its text encoding, such as cp1252, if not UTF-8", needs=_TABLE, traits=_READING)
    paragraphs: bool = setting(
        False, "table: each .txt beside a photo is one caption", needs=_TABLE, traits=Trait.DATA | Trait.WITH_DATA
    )
    encoder: str = setting(
        "", "a vision model on the hub, its folder or file, 'boxes' or 'pixels'", traits=Trait.MODEL | _PREPARING
    )
    video_encoder: str = setting(
        "r3d_18",
        "msvd: a torchvision video network, or its weights file",
        needs={"dataset": "msvd", "features": ""},
        traits=Trait.MODEL | Trait.CORPUS,
    )
    features: str = setting("", "ready features: an .npz file, or a folder of .npy files", traits=_SOURCE)
    images: str = setting("", "a text file of image ids; all other images are left out", traits=_SOURCE)
    skip_missing: bool = setting(
        False, "leave out unreadable photos and overlong captions", traits=Trait.DATA | Trait.NEUTRAL
    )
    tasks: str = setting("", "JSON file: task name -> category names", traits=Trait.DATA | Trait.PATH | Trait.ANEW)
    split: str = setting(
        "", "how images go to tasks; karpathy makes one", *SPLITS["coco"], traits=Trait.DATA | Trait.NEUTRAL
    )
    order: str = setting("", "all the tasks' names, with commas, in their order", traits=Trait.DATA | Trait.ANEW)
    min_count: int = setting(5, "times a word must occur to be in a task's vocabulary", least=1, traits=Trait.CORPUS)
    tokens: int = setting(
        5, "the edition of our rules", least=1, most=5, traits=Trait.EDITION | Trait.ANEW | _PREPARING
    )
    photo_rules: int = setting(
        5, "the encoder's edition", least=1, most=5, follows="tokens", traits=Trait.EDITION | Trait.FIXED | _PREPARING
    )
    from_: str = setting("", "a finished run to go on from, with new tasks", traits=Trait.PATH | Trait.CORPUS)

    preset: str = setting(
        "paper",
        "sizes and schedule; the toy data has toy",
        "paper",
        "scn",
        "lite",
        "small",
        "few",
        "own",
        "toy",
        group="model",
        traits=Trait.NEUTRAL,
    )
    decoder: str = setting("lstm", f"{', '.join(DECODERS)}, or the pretrained vlm", traits=_DESIGN)
    centre: str = setting(
        "none", "subtract each task's mean feature, or the first task's", "none", "task", "first", traits=Trait.FIXED
    )
    embedding: int = setting(256, "width of a word's embedding", least=1, limit=8192, traits=Trait.FIXED)
    hidden: int = setting(512, "hidden units", least=1, limit=8192, traits=Trait.FIXED)
    factors: int = setting(512, "scn: per gate; vlm: the rank of a change", least=1, limit=8192, traits=Trait.FIXED)
    tags: int = setting(1000, "tags per task, for decoders that read tags", least=1, limit=10**9)
    tag_folds: int = setting(1, "above 1, train on tags from taggers that never saw the image", least=1, limit=100)
    init_range: float = setting(0.0, "draw all weights from U(-x, x); 0 scales them by layer")
    dropout: float = setting(0.0, "on the word embeddings and before the classifier", most=0.99)

    epochs: int = setting(20, "epochs for every task", least=1, group="training and decoding", limit=10**9)
    first_epochs: int = setting(
        30,
        "epochs for the first task",
        least=1,
        limit=10**9,
        follows="epochs",
        needs={"from_": ""},
        unless={"strategy": "joint"},
    )
    batch: int = setting(128, "captions per step; 0 for a 25th of a task's, and at most 64", limit=10**9)
    lr: float = setting(4e-4, "Adam's learning rate")
    schedule: str = setting("constant", "decay: in each task, the rate warms up and falls to 0", "constant", "decay")
    clip: float = setting(0.0, "largest gradient norm; 0 for no limit")
    select: str = setting("bleu", "the validation measure that picks the epoch", "bleu", "loss")
    patience: int = setting(0, "end a task after this many epochs with no gain; 0 for never")
    beam: int = setting(1, "beam width of the reported captions; 1 is greedy", least=1, limit=1000)
    max_words: int = setting(26, "longest caption decoded; 0 for each task's longest in training", limit=1000)
    neighbours: int = setting(
        0, "choose among the model's captions and those of this many training photos", limit=1000, traits=Trait.FIXED
    )
    unk: bool = setting(True, "scored captions may hold <unk>, as the papers' do; `caption` never writes it")
    curves: str = setting("all", "own: an epoch scores its own task alone, and no task is scored early", "all", "own")

    seed: int = setting(
        0, "of the weights and the batches; the data's split never changes", group="machine", traits=Trait.NEUTRAL
    )
    device: str = setting("auto", "where to compute", "auto", "cpu", "cuda", traits=Trait.ANEW | _PREPARING)
    precision: str = setting("auto", "auto: bf16 where the hardware has it", "auto", "fp32", "bf16", traits=_PREPARING)

    added: tuple[tuple[str, Any], ...] = ()  # the settings that a user's method declares, with their values
    given_by_flags: frozenset[str] = field(default=frozenset(), compare=False)  # the names of those settings

    def __post_init__(self) -> None:
        vars(self).update({name: value for name, value in self.added if name not in SETTINGS})  # to read like ours
        for name, spec in SETTINGS.items():
            check_value(name, getattr(self, name), spec)
        if unknown := set(self.own.split(",")) - {*OWN_PARTS, ""}:
            raise UserError(f"--own {min(unknown)}: choose from {', '.join(OWN_PARTS)}")

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # the added settings


SETTINGS = {spec.name: spec for spec in fields(Config) if spec.metadata}


def _method(name: str, label: str, **facts: Any) -> Method:
    reads = tuple(key for key, spec in SETTINGS.items() if name in spec.metadata["of"])
    return Method(name, label, reads, **facts)


# Each method is declared here and not beside its class, so that --help, --dry-run and reading results need no torch.
METHODS = {
    "ft": _method("ft", "FT"),
    "joint": _method("joint", "Joint"),
    "ewc": _method("ewc", "EWC", cost=1.1),
    "lwf": _method("lwf", "LwF", cost=2),
    "ratt": _method("ratt", "RATT", cost=0.6, exact=True),
    "ratt+": _method("ratt+", "RATT+", ours=True, cost=1.2, exact=True),
    "replay": _method("replay", "Replay", ours=True, cost=1.2),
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
TABLE: Values = dict(preset="own", strategy="ratt+")  # for a user's own table, where no flag says otherwise
UNAIDED: Values = dict(decoder="lstm", neighbours=0)  # there, for every other strategy, and for all runs of a grid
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
