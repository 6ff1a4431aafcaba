"""`--recipe authors`: what the RATT authors' code computes where it departs from their text.

The published tables came from this recipe. docs/method.md lists the departures, and config.py has its λ and caption
length. All the others are here, and RECIPES at the foot hands them to a run.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from config import Config
from evaluate import AUTHORS_REFERENCES
from models import LSTM, WIRING, make_decoder
from ratt_captioning.fast.batches import Batch, Examples, Shape, batch_size
from ratt_captioning.fast.decoder import Decoder, State, Weights, cast
from ratt_captioning.files import seed_for
from ratt_captioning.hooks import Lesson, Strategy, gradients, grown
from ratt_captioning.text import START
from strategies import EWC, RATT, LwF, price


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

    make_decoder: Callable[[Config, int], Decoder] = make_decoder
    strategies: Mapping[str, type[Strategy]] = {}  # in place of ours
    references: int | None = None  # `Bleu_4_paper` is against this many of an image's references, or all
    picks_by_paper_bleu: bool = False  # whether that score picks a task's best epoch


RECIPES = {
    "ours": Recipe(),
    "authors": Recipe(
        make_decoder=lambda config, feature_width: AuthorsLSTM(config, feature_width, WIRING["lstm"]),
        strategies={"ewc": AuthorsEWC, "lwf": AuthorsLwF, "ratt": AuthorsRATT},
        references=AUTHORS_REFERENCES,
        picks_by_paper_bleu=True,
    ),
}
