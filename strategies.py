"""Fine-tuning, EWC, LwF, RATT and joint training, and then the RATT authors' recipe for them.

Equation numbers are those of the RATT supplement. Each method overrides some hooks of `Strategy`, which is fine-tuning.
A task calls `begin`, then `loss` and `adjust` at each step, and then `end`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from base import UserError, seed_for
from config import METHODS, Config, Method, declare, extending
from data import PAD, START
from evaluate import AUTHORS_REFERENCES
from fast import Batch, Examples, Hardware, Replayed, Shape, batch_size
from models import LSTM, Decoder, State, Weights, cast, make_decoder, word_loss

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
    parent: "Head | None" = None  # an earlier task whose own parameters this one builds on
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
            if cls.method is not METHODS.get(cls.method.name) or cls.method.name in STRATEGIES:  # ours are declared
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


def strategy_class(name: str) -> type[Strategy]:
    if name not in STRATEGIES:
        raise UserError(f"--strategy {name}: choose from {', '.join(STRATEGIES)}")
    replacing = [base for base in STRATEGIES[name].__mro__ if "network_loss" in vars(base)]
    if clashing := [base for base in replacing if not issubclass(replacing[0], base)]:
        raise UserError(
            f"--strategy {name} cannot combine {replacing[0].__name__} and {clashing[0].__name__}, which each run the "
            "decoder in their own way; give the class a `network_loss` that does both"
        )
    return STRATEGIES[name]


class EWC(Strategy):
    """Elastic weight consolidation (§2.1). New words and tags have F = 0, so they are not penalised."""

    method = METHODS["ewc"]

    def begin(self, lesson: Lesson) -> None:
        super().begin(lesson)
        self.anchor = {name: weight.detach().clone() for name, weight in lesson.weights.items()}  # θ*
        self.stiffness = {name: self.config.lambda_ * fisher for name, fisher in self.recall(lesson).items()}  # λ F

    @torch.no_grad()
    def adjust(self, lesson: Lesson, batch: Batch) -> None:
        """The penalty is λ/2 · Σ_i F_i (θ_i − θ*_i)², so the gradient gains λ F (θ − θ*)."""
        super().adjust(lesson, batch)
        for name, weight in lesson.weights.items():
            if lesson.earlier and weight.grad is not None:
                weight.grad.addcmul_(self.stiffness[name], weight - self.anchor[name])

    def end(self, lesson: Lesson, weights: Weights) -> None:
        super().end(lesson, weights)
        examples = lesson.sources[0].examples
        drawn = torch.randperm(len(examples))[: self.config.fisher_captions].numpy()
        task_words = lesson.places[0]  # with replay, the lesson has other tasks' words too
        fisher = self.fisher(self.decoder.cut(lesson.weights, task_words), examples, drawn)
        before = self.recall(lesson)
        fisher = self.decoder.paste({name: torch.zeros_like(f) for name, f in before.items()}, fisher, task_words)
        self.keep(lesson, {name: before[name] + fisher[name] for name in before})

    def fisher(self, weights: Weights, examples: Examples, captions: np.ndarray) -> Weights:
        """The mean over captions of one caption's squared gradient, with its targets drawn from the model."""
        leaves = {name: w.detach().requires_grad_() for name, w in cast(weights, self.hardware.dtype).items()}
        sums = [torch.zeros_like(weight) for weight in weights.values()]

        def add_caption(shape: Shape, data: Tensor) -> Tensor:
            batch = examples.unpack(shape, data)
            log_p = self.decoder.logits(leaves, batch).log_softmax(1, dtype=sums[0].dtype)
            drawn = self.sample(log_p.detach())
            likelihood = log_p.gather(1, drawn)[:, 0].masked_fill(~batch.real, 0).sum()
            slopes = [g.to(sums[0].dtype) for g in torch.autograd.grad(likelihood, list(leaves.values()))]
            torch._foreach_addcmul_(sums, slopes, slopes)
            return likelihood.detach()

        add = Replayed(add_caption) if self.graphs and self.decoder.graphs else add_caption
        for caption in captions[:, None]:
            add(*examples.pack(caption))
        return {name: total / len(captions) for name, total in zip(weights, sums, strict=True)}

    @staticmethod
    def sample(log_p: Tensor) -> Tensor:
        """(slots, 1) a word drawn from each row's distribution."""
        below = log_p.exp().cumsum(1)
        return torch.searchsorted(below, torch.rand_like(below[:, :1]) * below[:, -1:])


class LwF(Strategy):
    """Learning without forgetting: stay close to the previous model on the old words (eq. 4)."""

    method = METHODS["lwf"]
    SLOTS_AT_ONCE = 384

    def trained_words(self, needed: Tensor, known: int) -> Tensor:
        # [old words that the task lacks | old words that it has | new words]: the old words and the
        # task's words are then two overlapping slices of one product.
        needed = super().trained_words(needed, known)
        old = torch.arange(known, device=needed.device)
        return torch.cat([old[~torch.isin(old, needed)], needed])

    def begin(self, lesson: Lesson) -> None:
        super().begin(lesson)
        self.known = int(lesson.old["word"].sum())  # the old words end at this row
        self.first = len(lesson.picks["word"]) - len(lesson.head.vocabulary)  # and the task's words begin at this
        self.task_rows: slice | Tensor = slice(self.first, None)
        if len(lesson.sources) > 1 and self.first:  # replayed tasks' words lie among them
            self.task_rows = lesson.places[0]["word"]
        self.task_tags = {kind: places for kind, places in lesson.places[0].items() if kind == "tag"}
        teacher = {name: w.detach().clone() for name, w in self.decoder.cut(lesson.weights, self.task_tags).items()}
        self.teacher = cast(teacher, self.hardware.dtype)
        for name in ("classifier", "classifier_bias"):
            self.teacher[name] = self.teacher[name][: self.known]

    def network_loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        if not self.known or batch.source > 0:  # the first task, or a replayed one
            return super().network_loss(lesson, batch)
        w = cast(self.decoder.cut(lesson.weights, self.task_tags), self.hardware.dtype)
        embed = w["embed"][self.task_rows]
        student = self.decoder.outputs(w | {"embed": embed}, batch, training=True)
        teacher = self.teacher_outputs(embed, batch)
        self.slot_weight = 1 / batch.real.sum()  # a slot's share of the mean, for the log
        # Logits over all words are tens of megabytes; a CPU is faster on pieces that stay in its cache.
        size = len(student) if student.is_cuda else self.SLOTS_AT_ONCE
        pieces = zip(student.split(size), teacher.split(size), batch.targets.split(size), strict=True)
        return batch.mean(torch.cat([self.slot_losses(w, *piece) for piece in pieces]))

    def teacher_outputs(self, embed: Tensor, batch: Batch) -> Tensor:
        """The teacher reads words through the current embedding, so that it can read new ones."""
        return self.decoder.outputs(self.teacher | {"embed": embed.detach()}, batch)

    def slot_losses(self, w: Weights, ours: Tensor, theirs: Tensor, targets: Tensor) -> Tensor:
        """The terms of eq. 4, −Σ_n [log p_n(S_n) − λ H(γ(p̂_n^t), γ(p_n^{t−1}))], from the student's and teacher's h."""
        logits = self.decoder.classify(w, ours)  # (slots, all words)
        caption = F.cross_entropy(logits[:, self.task_rows], targets, reduction="none")
        old_logits = logits[:, : self.known]
        added = self.config.lambda_ * self.distillation(old_logits, self.decoder.classify(self.teacher, theirs))
        self.log_part("caption loss", self.slot_weight * torch.where(targets != PAD, caption.float(), 0).sum())
        self.log_part("distillation", self.slot_weight * torch.where(targets != PAD, added.float(), 0).sum())
        return caption + added

    def distillation(self, student: Tensor, teacher: Tensor) -> Tensor:
        """H = −Σ_w γ(teacher)_w · log γ(student)_w, where γ(p) ∝ p^(1/T). From (slots, old words) logits."""
        if self.config.temperature != 1:
            student, teacher = student / self.config.temperature, teacher / self.config.temperature
        return -torch.linalg.vecdot(teacher.softmax(1), student.log_softmax(1))

    def adjust(self, lesson: Lesson, batch: Batch) -> None:
        """Old words' embeddings are frozen."""
        super().adjust(lesson, batch)
        [embed] = gradients({"embed": lesson.weights["embed"]})
        embed[: self.known] = 0


# RATT.

_FIRST_MASK = 0.6  # A starts at this value's logit, plus noise
_CLOSED = 0.01  # a hard mask below this is exactly 0
_COSH_LIMIT = 50  # on s A in eq. 14, as in the authors' code


def annealed(progress: Tensor, s_max: float) -> Tensor:
    """s rises linearly from 1/s_max to s_max within each epoch."""
    return 1 / s_max + (s_max - 1 / s_max) * progress


def compensation(attention: Tensor, s: Tensor, s_max: float) -> Tensor:
    """Eq. 14-15: the gradient of A_i is multiplied by s_max (cosh(s A_i) + 1) / (s (cosh A_i + 1)). (units,)"""
    scaled = (s * attention).clamp(-_COSH_LIMIT, _COSH_LIMIT)
    return s_max * (scaled.cosh() + 1) / (s * (attention.cosh() + 1))


def price(used: Tensor) -> Tensor:
    """Eq. 5 is the caption loss plus λ times a fraction for a_x and one for a_h. `RATT.loss` adds them up.

    The fraction is Σ_i a_i^t (1 − a_i^{<t}) / Σ_i (1 − a_i^{<t}), the share of the free units that task t takes.
    That is `a @ price(used)`, where `used` is a^{<t} and all are (units,). With no free unit it is 0.
    """
    free = 1 - used
    return free / free.sum() if free.any() else free


def gradient_mask(outputs: Tensor, inputs: Tensor) -> Tensor:
    """Eq. 6-13: a weight's gradient is multiplied by B_ij = 1 − min(a_i^{<t}, a_j^{<t}). (outputs, inputs)"""
    return 1 - torch.minimum(outputs.unsqueeze(-1), inputs.unsqueeze(-2))


class RATT(Strategy):
    """Recurrent attention to transient tasks: each task learns which units it uses, and those freeze."""

    method = METHODS["ratt"]
    needs_units = True

    def __init__(self, config: Config, decoder: Decoder, hardware: Hardware) -> None:
        super().__init__(config, decoder, hardware)
        layers = "lstm+classifier+embedding" if config.mask_layers == "all" else config.mask_layers
        self.layers = set(layers.split("+"))
        self.shapes = dict(decoder.units)  # of the masks, by kind of unit
        if "embedding" not in self.layers:
            self.shapes = {kind: shape for kind, shape in self.shapes.items() if kind not in ("x", "x_factor")}
        if not self.shapes and self.needs_units:
            raise UserError(f"--decoder {config.decoder} declares no `units` for RATT to mask; take another --strategy")
        if self.method.exact:  # a user's subclass may mean to change old tasks
            self.forgets_nothing = config.masks == "hard" and config.mask_layers == "all"

    def by_kind(self, units: Tensor) -> dict[str, Tensor]:
        """One vector holds all of a task's A, or all its masks: a_x, a_h and, for SCN, the factors'."""
        parts = units.split([math.prod(shape) for shape in self.shapes.values()])
        return {kind: part.view(shape) for (kind, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def new_own(self, earlier: list[Head], weights: Weights, picks: dict[str, Tensor]) -> Weights:
        return super().new_own(earlier, weights, picks) | {"attention": self.first_attention(len(earlier))}

    def first_attention(self, position: int) -> Tensor:
        """A, for the task at some position. (units,)"""
        count = sum(map(math.prod, self.shapes.values()))
        attention = torch.randn(count) + math.log(_FIRST_MASK / (1 - _FIRST_MASK))
        return attention.to(self.hardware.device).requires_grad_()

    def units(self, head: Head) -> dict[str, Tensor]:
        """a = σ(s_max A), for a finished task."""
        masks = (self.config.s_max * head.own["attention"].detach()).sigmoid()
        return self.by_kind(self.hardened(masks) if self.config.masks == "hard" else masks)

    @staticmethod
    def hardened(masks: Tensor) -> Tensor:
        """Hard masks close the smallest. To round the others would change what the task has learned."""
        return masks * (masks >= _CLOSED)

    def used(self, earlier: list[Head]) -> dict[str, Tensor]:
        """a^{<t}: the element-wise maximum of the earlier tasks' masks. Under hard masks, an open unit is 1."""
        used = {kind: torch.zeros(shape, device=self.hardware.device) for kind, shape in self.shapes.items()}
        for masks in map(self.units, earlier):
            used = {kind: torch.maximum(used[kind], masks[kind]) for kind in used}
        return {kind: units.ceil() for kind, units in used.items()} if self.config.masks == "hard" else used

    def prices(self, used: dict[str, Tensor]) -> Tensor:
        """Eq. 5: each kind of unit has its own fraction. (units,)"""
        return torch.cat([price(units).flatten() for units in used.values()])

    def begin(self, lesson: Lesson) -> None:
        super().begin(lesson)
        used = self.used(lesson.earlier)
        if used:
            self.price = self.config.lambda_ * self.prices(used)
        used |= {kind: old.float() for kind, old in lesson.old.items()}  # words and tags are fixed masks
        always = torch.ones(1, device=self.hardware.device)  # what has no mask, such as the feature, all tasks use
        self.protection = {}  # B of eq. 6-13, by weight
        for name, role in self.decoder.roles.items():
            if lesson.earlier and self.layer(name) in self.layers:
                mask = gradient_mask(used.get(role.outputs, always), used.get(role.inputs, always))
                self.protection[name] = mask.expand_as(lesson.weights[name]).contiguous()

    @staticmethod
    def layer(name: str) -> str:
        """A weight's group in the ablation of Fig. 2."""
        if name.startswith(("recurrent", "network.")):
            return "lstm"
        return "classifier" if name.startswith("classifier") else "embedding"

    def training_masks(self, lesson: Lesson, batch: Batch) -> Tensor:
        """a = σ(s A), with this step's s. (units,)"""
        self.s = annealed(batch.progress, self.config.s_max)
        return (self.s * lesson.head.own["attention"]).sigmoid()

    def learns_masks(self, lesson: Lesson, batch: Batch) -> bool:
        """Whether a batch trains its task's masks. A replayed task's are fixed, and a subclass may allot them."""
        return batch.source == 0 and lesson.head.own["attention"].requires_grad

    def loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        loss = super().loss(lesson, batch)
        if not self.learns_masks(lesson, batch):
            return loss
        penalty = self.training_masks(lesson, batch) @ self.price  # eq. 5; the price includes λ
        return loss + self.log_part("penalty", penalty)

    def network_loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        if not self.learns_masks(lesson, batch):
            return self.personal_loss(lesson, batch)
        masks = self.by_kind(self.training_masks(lesson, batch))
        return self.caption_loss(self.masked_weights(lesson, masks), batch)

    def masked_weights(self, lesson: Lesson, masks: dict[str, Tensor]) -> Weights:
        """The weights in training with the masks folded in. Closed units add nothing, so they are left out."""
        open_units = self.decoder.open_units(masks)
        masks = masks | {kind: masks[kind].index_select(-1, index) for kind, index in open_units.items()}
        weights = self.decoder.cut(lesson.weights, lesson.places[0] | open_units)
        return cast(self.decoder.fold(weights, masks), self.hardware.dtype)

    def personal_loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        """The caption loss with the weights that would caption the batch's task, whose masks are fixed."""
        weights = self.decoder.cut(lesson.weights, lesson.places[batch.source])
        personal = self.personalise(weights, lesson.sources[batch.source].head)
        return self.caption_loss(cast(personal, self.hardware.dtype), batch)

    @torch.no_grad()
    def adjust(self, lesson: Lesson, batch: Batch) -> None:
        super().adjust(lesson, batch)
        if self.protection:
            protected = gradients({name: lesson.weights[name] for name in self.protection})
            torch._foreach_mul_(protected, list(self.protection.values()))
        attention = lesson.head.own["attention"]
        if attention.grad is not None:
            attention.grad *= compensation(attention, self.s, self.config.s_max)

    def personalise(self, weights: Weights, head: Head) -> Weights:
        return self.decoder.fold(super().personalise(weights, head), self.units(head))


class Joint(Strategy):
    """The upper bound: all tasks at once, their batches interleaved."""

    method = METHODS["joint"]
    all_at_once = True


# --recipe authors: what the RATT authors' code computes where it departs from their text. The published tables came
# from it. config.py has its λ and caption length, and RECIPES at the foot hands all else to a run.


class AuthorsExamples(Examples):
    """The image's step is a slot too, whose target is the start token: a caption of n words has n + 2 slots."""

    def unpack(self, shape: Shape, data: Tensor) -> Batch:
        batch = super().unpack(shape, data)
        starts = batch.targets.new_full((len(batch.features),), START)
        step, last = data[:2]
        progress = step / (last + 1)  # so RATT's s stops one step short of s_max
        return batch._replace(targets=torch.cat([starts, batch.targets]), progress=progress)


class AuthorsLSTM(LSTM):
    """Classifies the image's step. In decoding, that step's best word is read in place of the start token."""

    examples = AuthorsExamples
    scores_image_step = True

    def start(self, w: Weights, features: Tensor, tags: Tensor) -> State:
        state = super().start(w, features, tags)
        return state | {"first_word": self.classify(w, state["h"]).argmax(1)}

    def step(self, w: Weights, state: State, words: Tensor) -> tuple[Tensor, State]:
        state = dict(state)
        words = state.pop("first_word", words)
        return super().step(w, state, words)


class AuthorsEWC(EWC):
    """F is taken when a task begins, on that new task, from a running gradient G that is never reset."""

    rolls_back = False  # G comes from a task's very last step, whichever epoch was best

    def begin(self, lesson: Lesson) -> None:
        if lesson.earlier:
            self._add_fisher(lesson)
        self.memory["last gradient"] = [torch.zeros_like(weight) for weight in lesson.weights.values()]
        super().begin(lesson)

    def stepped(self, lesson: Lesson) -> None:
        torch._foreach_copy_(self.memory["last gradient"], gradients(lesson.weights))

    def end(self, lesson: Lesson, weights: Weights) -> None:
        last = dict(zip(lesson.weights, self.memory.pop("last gradient"), strict=True))
        zeros = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        for name, gradient in self.decoder.paste(zeros, last, lesson.picks).items():
            self.memory[f"G {name}"] = gradient

    def _add_fisher(self, lesson: Lesson) -> None:
        """F gains Σ_k B_k N_k G_k² / Σ_k N_k, over the batches k of one pass, with B_k captions and N_k slots."""
        examples = lesson.sources[0].examples
        running = self.recall(lesson, "G ")
        sums = {name: torch.zeros_like(weight) for name, weight in lesson.weights.items()}
        new_words = ~lesson.old["word"]
        slots, weighted_slots = 0, 0
        rng = np.random.default_rng(seed_for(self.config.seed, "fisher", len(lesson.earlier)))
        for captions in examples.shuffled(batch_size(self.config, len(examples)), rng):
            batch = examples.batch(captions)
            count = int(batch.real.sum())
            for name, gradient in self._sampled_gradient(lesson, batch).items():
                running[name] = running[name] + gradient
                if self.decoder.roles[name].outputs == "word":
                    running[name][new_words] = 0
                sums[name].addcmul_(running[name], running[name], value=len(captions) * count)
            slots += count
            weighted_slots += len(captions) * count

        fisher = {name: before + sums[name] / slots for name, before in self.recall(lesson).items()}
        self._add_for_all_old_words(lesson, weighted_slots / slots)
        self.keep(lesson, fisher)  # which replaces that in all the weights that this task trains

    def _add_for_all_old_words(self, lesson: Lesson, mean_batch: float) -> None:
        """G stays as it began for old words that the task lacks, so their F gains G² times the mean B_k."""
        for name in lesson.weights:
            start = self.memory[f"G {name}"]
            before = grown(self.memory.get(name, torch.zeros_like(start)), start)
            self.memory[name] = before + start**2 * mean_batch

    def _sampled_gradient(self, lesson: Lesson, batch: Batch) -> Weights:
        """Of the mean cross-entropy, when the model reads its own words and its targets are drawn from it."""
        w = cast(lesson.weights, self.hardware.dtype)
        logits = self.decoder.logits(w, batch._replace(inputs=self._own_words(w, batch)))
        log_p = logits.log_softmax(1, dtype=lesson.weights["classifier"].dtype)
        loss = batch.mean(F.nll_loss(log_p, self.sample(log_p.detach())[:, 0], reduction="none"))
        return dict(zip(lesson.weights, torch.autograd.grad(loss, list(lesson.weights.values())), strict=True))

    @torch.no_grad()
    def _own_words(self, w: Weights, batch: Batch) -> Tensor:
        """(slots,) what greedy decoding reads, for as long as each true caption is: past the end token too."""
        state = self.decoder.start(w, batch.features, batch.tags)
        words = state.pop("first_word")
        read = []
        for size in batch.sizes:
            read.append(words[:size])
            logits, state = self.decoder.step(w, state, words)
            words = logits.argmax(1)
        return torch.cat(read)


class AuthorsLwF(LwF):
    """An old word counts once for each earlier task that has it, and the teacher's output is no constant."""

    SMOOTHING = 1e-5  # ε

    def begin(self, lesson: Lesson) -> None:
        super().begin(lesson)
        old_words = lesson.picks["word"][: self.known]
        self.counts = torch.zeros_like(old_words)  # m
        for head in lesson.earlier:
            self.counts += torch.isin(old_words, head.picks["word"])

    def teacher_outputs(self, embed: Tensor, batch: Batch) -> Tensor:
        """The gradient flows back through the teacher into the student's embedding."""
        return self.decoder.outputs(self.teacher | {"embed": embed}, batch)

    def distillation(self, student: Tensor, teacher: Tensor) -> Tensor:
        """−Σ_w q_w log(p̃_w / m_w), with p̃_w = (p_w + ε m_w / M) / (1 + ε) and M = Σ m."""
        m = self.counts.to(torch.promote_types(student.dtype, torch.float32))
        p = torch.add(m.log(), student, alpha=1 / self.config.temperature).softmax(1)
        q = torch.add(m.log(), teacher, alpha=1 / self.config.temperature).softmax(1)
        scale = 1 + self.SMOOTHING
        smoothed = torch.addcdiv(self.SMOOTHING / (scale * m.sum()), p, scale * m)  # p̃ / m
        return -torch.linalg.vecdot(q, smoothed.log())


class AuthorsRATT(RATT):
    """Eq. 5's two fractions are pooled into one, over input and hidden units together."""

    def prices(self, used: dict[str, Tensor]) -> Tensor:
        return price(torch.cat([units.flatten() for units in used.values()]))


class Recipe(NamedTuple):
    """Where a reading of the RATT paper departs from ours, which follows its text."""

    make_decoder: Callable[[Config, int, int], Decoder] = make_decoder
    strategies: Mapping[str, type[Strategy]] = {}  # in place of ours
    references: int | None = None  # `Bleu_4_paper` is against this many of an image's references, or all
    picks_by_paper_bleu: bool = False  # whether that score picks a task's best epoch


RECIPES = {
    "ours": Recipe(),
    "authors": Recipe(
        make_decoder=AuthorsLSTM,
        strategies={"ewc": AuthorsEWC, "lwf": AuthorsLwF, "ratt": AuthorsRATT},
        references=AUTHORS_REFERENCES,
        picks_by_paper_bleu=True,
    ),
}


def strategy_for(config: Config) -> type[Strategy]:
    return RECIPES[config.recipe].strategies.get(config.strategy) or strategy_class(config.strategy)
