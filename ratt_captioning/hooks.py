"""`Strategy`, whose hooks every method overrides and which is itself fine-tuning, and what those hooks are given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from config import METHODS, Config
from models import word_loss
from ratt_captioning.declaring import Method, extending
from ratt_captioning.fast.batches import Batch, Examples
from ratt_captioning.fast.decoder import Decoder, Weights, cast
from ratt_captioning.hardware import Hardware
from ratt_captioning.resolving import declare

_MOST_PARTS = 256  # of a loss


@dataclass
class Head:
    """All that belongs to one task."""

    name: str
    vocabulary: list[str]
    tags: list[str]
    picks: dict[str, Tensor]  # "word" and "tag": their places in the shared weights, ascending
    tagger: Weights
    own: Weights  # the strategy's parameters for this task alone
    mean: Tensor | None = None  # (feature width,) under --centre, what is taken off a feature before the decoder
    parent: "Head | None" = None  # under ratt+, the earlier task whose changes this one builds on
    max_words: int = 0  # of a caption, unless --max-words gives another

    def centred(self, features: Tensor) -> Tensor:
        return features if self.mean is None else features - self.mean


@dataclass
class Source:
    """Captions to train on."""

    head: Head
    examples: Examples
    captions: Sequence[Sequence[str]]  # each image's, as written
    passes: int = 1  # per epoch; 0 keeps it out of the epoch's batches

    def __post_init__(self) -> None:
        self.examples.mean = self.head.mean


@dataclass
class Lesson:
    """The learning of one task (of all, under joint training).

    A word has three numbers. Say a task with "dog" is replayed beside a new one with "bus":

        shared weights    a  dog  cat  bus  red     rows 0 to 4
        Head.picks        0   1                     the old task's rows; the new task's are [0, 3, 4]
        Lesson.picks      0   1        3    4       the rows copied into `weights`: no task here has "cat"
        Lesson.places     0   1                     the old task's rows in that copy; the new task's are [0, 2, 3]

    A batch counts words within its own task, so "bus" is its word 1.
    """

    sources: list[Source]  # the new task's first
    earlier: list[Head]
    picks: dict[str, Tensor]  # the words and tags in training, as places in the shared weights
    old: dict[str, Tensor]  # for each of those, whether an earlier task has it
    weights: Weights  # what Adam trains: a copy of the shared weights, cut to `picks`
    places: list[dict[str, Tensor]] = field(init=False)  # each source's places in that copy, unless it has all

    def __post_init__(self) -> None:
        self.places = [self._places_of(source.head) for source in self.sources]
        for number, source in enumerate(self.sources):
            source.examples.source = number

    def _places_of(self, head: Head) -> dict[str, Tensor]:
        return {
            kind: torch.isin(picked, head.picks[kind]).nonzero()[:, 0]
            for kind, picked in self.picks.items()
            if len(picked) > len(head.picks[kind])
        }

    @property
    def head(self) -> Head:
        return self.sources[0].head


class Strategy:
    """Fine-tuning. Every other method overrides some of these hooks, listed in the order they are called.

    On a GPU `loss`, `adjust` and `stepped` are recorded once and replayed, so they may change only tensors,
    in place, and may not read a tensor's value in Python, unless `graphs` is off.
    """

    method: ClassVar[Method] = METHODS["ft"]  # a class that sets this is ready for --strategy
    all_at_once = False
    graphs = True
    forgets_nothing = False  # if True, each run checks that the old tasks' logits stay as they were
    rolls_back = True  # whether `memory` goes back to the best epoch, as the weights do

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            if cls.method is not METHODS.get(cls.method.name):  # ours are declared whole
                cls.method = extending(cls.method, _methods_above(cls))
                declare(cls.method, METHODS)
            STRATEGIES[cls.method.name] = cls

    def __init__(self, config: Config, decoder: Decoder, hardware: Hardware) -> None:
        self.config, self.decoder, self.hardware = config, decoder, hardware
        self.memory: dict[str, Any] = {}  # tensors, numbers and text; saved and restored with the weights
        self.logged_parts: list[str] = []  # the names that `log_part` was given
        self.logged_sums = torch.zeros(_MOST_PARTS, device=hardware.device)  # a recorded step must not make its own

    def new_own(self, earlier: list[Head], weights: Weights, picks: dict[str, Tensor]) -> Weights:
        """A new task's own parameters. Those that require a gradient are trained."""
        return {}

    def rehearsal(self, earlier: list[Head]) -> list[Source]:
        """Captions to train on besides the new task's."""
        return []

    def trained_words(self, needed: Tensor, known: int) -> Tensor:
        """The rows of the embedding and classifier to train. The first `known` are earlier tasks' words."""
        return needed

    def begin(self, lesson: Lesson) -> None:
        """Before a task's first step; also before going on with an interrupted one, from the same state."""

    def phase_epochs(self, lesson: Lesson, epochs: int) -> Sequence[int]:
        """The epochs of each phase of a task. A later phase starts from the best of the one before, with a new Adam."""
        return [epochs]

    def begin_epoch(self, lesson: Lesson, epoch: int, phase: int) -> None:
        """Before each epoch. Both count from 0, and `epoch` goes on counting through the phases."""

    def loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        """To add a penalty, add it to `super().loss`."""
        return self.network_loss(lesson, batch)

    def network_loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        """The part of the loss that runs the decoder. Two methods that each replace it cannot be combined."""
        return self.caption_loss(self.task_weights(lesson, batch), batch)

    def adjust(self, lesson: Lesson, batch: Batch) -> None:
        """Change the gradients before Adam sees them."""

    def stepped(self, lesson: Lesson) -> None:
        """After Adam's step, while the gradients are still there."""

    def end(self, lesson: Lesson, weights: Weights) -> None:
        """Once the best epoch is restored. `weights` are the shared weights, whole. Changes to either are kept."""

    def personalise(self, weights: Weights, head: Head) -> Weights:
        """The weights that caption a task, from the shared ones cut to its words and tags."""
        return weights

    def units(self, head: Head) -> dict[str, Tensor]:
        """The masks of a finished task, for methods that have them."""
        return {}

    def task_weights(self, lesson: Lesson, batch: Batch) -> Weights:
        """The weights in training, cut to the words of the batch's task."""
        return cast(self.decoder.cut(lesson.weights, lesson.places[batch.source]), self.hardware.dtype)

    def caption_loss(self, w: Weights, batch: Batch) -> Tensor:
        """Mean cross-entropy per token, with some weights cut to the batch's task."""
        return self.log_part("caption loss", word_loss(self.decoder.logits(w, batch, training=True), batch))

    def log_part(self, name: str, part: Tensor) -> Tensor:
        """Note one part of the loss, and return it. Its mean over the epoch's steps is printed and stored."""
        if name not in self.logged_parts:
            self.logged_parts.append(name)
        self.logged_sums[self.logged_parts.index(name)].add_(part.detach())
        return part

    def recall(self, lesson: Lesson, key: str = "") -> Weights:
        """What `keep` has under `key`, in the shapes of `lesson.weights`; 0 wherever nothing was kept."""
        return self.recall_for(lesson.weights, lesson.picks, key)

    def recall_for(self, weights: Weights, picks: dict[str, Tensor], key: str = "") -> Weights:
        """`recall` outside a lesson, in the shapes of some weights that are cut to `picks`."""
        return self.decoder.cut(self._whole(weights, picks, key), picks)

    def keep(self, lesson: Lesson, values: Weights, key: str = "") -> None:
        """Remember a tensor per weight. The rows of words that this lesson lacks stay as they were."""
        pasted = self.decoder.paste(self._whole(lesson.weights, lesson.picks, key), values, lesson.picks)
        self.memory |= {key + name: tensor for name, tensor in pasted.items()}

    def _whole(self, weights: Weights, picks: dict[str, Tensor], key: str) -> Weights:
        whole = {name: self.memory.get(key + name, torch.zeros_like(w)) for name, w in weights.items()}
        for name, dim, index in self.decoder.picked(picks):
            shape = list(whole[name].shape)
            shape[dim] = max(shape[dim], int(index.max()) + 1)
            whole[name] = grown(whole[name], torch.empty(shape, device="meta"))
        return whole


def _methods_above(kind: type) -> list[Method]:
    """The nearest declared method along each of a class's bases."""
    return [
        method
        for base in kind.__bases__
        for method in ([vars(base)["method"]] if "method" in vars(base) else _methods_above(base))
    ]


STRATEGIES: dict[str, type[Strategy]] = {"ft": Strategy}  # each class with a `method` adds itself


def gradients(weights: Weights) -> list[Tensor]:
    return [weight.grad for weight in weights.values() if weight.grad is not None]


def grown(old: Tensor, like: Tensor) -> Tensor:
    """`old` with zeros for the words and tags that have come since."""
    return F.pad(old, (0, like.shape[-1] - old.shape[-1], 0, like.shape[-2] - old.shape[-2]))
