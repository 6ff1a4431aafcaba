"""EWC, LwF, RATT and joint training. Equation numbers are those of the RATT supplement.

Each overrides some hooks of `Strategy`, which is fine-tuning and lies in ratt_captioning/hooks.py. A task calls
`begin`, then `loss` and `adjust` at each step, and then `end`. A `Lesson` is its captions and the weights in training.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from config import METHODS, Config
from ratt_captioning.errors import UserError
from ratt_captioning.fast.batches import Batch, Examples, Shape
from ratt_captioning.fast.decoder import Decoder, Weights, cast
from ratt_captioning.hardware import Hardware, Replayed
from ratt_captioning.hooks import Head, Lesson, Strategy, gradients
from ratt_captioning.text import PAD


class EWC(Strategy):
    """Elastic weight consolidation (§2.1). New words and tags have F = 0, so they are not penalised."""

    method = METHODS["ewc"]

    def begin(self, lesson: Lesson) -> None:
        super().begin(lesson)
        self.anchor = [weight.detach().clone() for weight in lesson.weights.values()]  # θ*
        self.stiffness = [self.config.lambda_ * fisher for fisher in self.recall(lesson).values()]  # λ F

    def penalty(self, lesson: Lesson) -> Tensor:
        """What the loss gains: λ/2 · Σ_i F_i (θ_i − θ*_i)².

        This is for reading, and no run calls it. What trains is its gradient in `adjust`; a test holds the two equal.
        """
        terms = zip(self.stiffness, lesson.weights.values(), self.anchor, strict=True)
        return torch.stack([(stiffness * (w - anchor) ** 2).sum() for stiffness, w, anchor in terms]).sum() / 2

    @torch.no_grad()
    def adjust(self, lesson: Lesson, batch: Batch) -> None:
        """Add the penalty's gradient, λ F (θ − θ*)."""
        super().adjust(lesson, batch)
        if lesson.earlier:
            moved = torch._foreach_sub(list(lesson.weights.values()), self.anchor)
            torch._foreach_addcmul_(gradients(lesson.weights), self.stiffness, moved)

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
            raise UserError(f"--decoder {config.decoder} declares no `units` for RATT to mask; use --strategy ratt+")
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
        """Whether a batch trains its task's masks. A replayed task's are fixed, and so are those that ratt+ allots."""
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
