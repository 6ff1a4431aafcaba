"""Our additions, which are in neither paper: ratt+, replay, and guessing a photo's task."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from batches import Batch, Examples
from models import Weights, cast, word_loss
from strategies import RATT, Head, Lesson, Source, Strategy
from tagger import detect
from text import Tokens


POWER = 1.0


class RATTPlus(RATT):
    """RATT with allotted masks, where each later task has its own biases and low-rank changes to the matrices."""

    IMAGE_RANK = 3  # times the others' rank: all that a task sees of a photo passes through this one matrix
    _SHARED = frozenset({"image", "input", "input_a", "recurrent", "recurrent_a", "classifier"})

    def new_own(self, earlier: list[Head], weights: Weights, picks: dict[str, Tensor]) -> Weights:
        own = {"attention": self.allotted(len(earlier))}
        if self.config.weight_share < 1:
            own["bounds"] = self._bounds(earlier, len(picks["word"]))
        if not earlier:  # nothing is frozen yet
            return own
        adapted = {
            name: w.flatten(0, -2)
            for name, w in self.decoder.cut(weights, picks).items()
            if self.part(name) in self.config.own.split(",") and name != "input_bias"  # the gates' other bias will do
        }
        new = {name: torch.zeros_like(w) for name, w in adapted.items() if self.part(name) == "bias"}
        ranks = {name: self.IMAGE_RANK if name == "image" else 1 for name in adapted if name not in new}
        room = self.config.budget * sum(w.numel() for w in weights.values())
        room -= sum(w.numel() for w in (own | new).values())
        times = max(0, int(room // max(1, sum(rank * sum(adapted[name].shape) for name, rank in ranks.items()))))
        for name, rank in ranks.items():
            rows, columns = adapted[name].shape
            new[f"{name}.up"] = torch.zeros(rows, rank * times)
            new[f"{name}.down"] = torch.randn(rank * times, columns) / math.sqrt(columns)
        return own | {name: w.to(self.hardware.device).requires_grad_() for name, w in new.items()}

    @staticmethod
    def part(name: str) -> str:
        """A weight's name in --own."""
        return "bias" if name.endswith("_bias") else "image" if name.endswith("_tags") else name.split("_")[0]

    def allotted(self, position: int) -> Tensor:
        """In place of a learned A: a task has all the earlier tasks' units, and a share of the free ones."""
        taken = 1 - (1 - self.config.first_share) * (1 - self.config.later_share) ** position
        places = [((torch.arange(s[-1]) + 0.5) / s[-1]).expand(s).flatten() for s in self.shapes.values()]
        return (taken - torch.cat(places)).sign().to(self.hardware.device)

    def _bounds(self, earlier: list[Head], words: int) -> Tensor:
        """Every entry of a matrix has a fixed lot in [0, 1), and task t trains those between bounds t and t + 1.

        A task's captions grow about as the square of its words, and so does its share of the free entries.
        """
        bounds = earlier[-1].own["bounds"] if earlier else torch.zeros(1, device=self.hardware.device)
        size = (words * len(earlier) / sum(len(head.vocabulary) for head in earlier)) ** 2 if earlier else 1
        return torch.cat([bounds, 1 - (1 - bounds[-1:]) * (1 - self.config.weight_share) ** min(size, 3)])

    def _owners(self, weights: Weights, head: Head) -> Weights:
        """For each entry of the shared matrices, the task that has it; one more than this task, if none has yet."""
        owners = {}
        for name in weights.keys() & self._SHARED if "bounds" in head.own else ():
            w = weights[name]
            rows, columns = (torch.arange(size, device=w.device) for size in w.flatten(0, -2).shape)
            rows = head.picks["word"] if name == "classifier" else rows
            lots = (rows[:, None] * 49_471 + columns * 37_345) % 65_536 / 65_536  # evenly spread, and needs no storing
            owners[name] = torch.bucketize(lots, head.own["bounds"][1:], right=True).view_as(w)
        return owners

    def _gains(self, weights: Weights, head: Head) -> Weights:
        """0 for a free entry. The others count the more, the fewer their task has, so that all tasks learn as fast."""
        shares = head.own.get("bounds", torch.zeros(1)).diff()
        gains = F.pad(shares.clamp(min=0.02) ** -POWER, (0, 1))
        return {name: gains[owners] for name, owners in self._owners(weights, head).items()}

    @torch.no_grad()
    def begin(self, lesson: Lesson) -> None:
        super().begin(lesson)
        self.gains = self._gains(lesson.weights, lesson.head)
        for name, owners in self._owners(lesson.weights, lesson.head).items():
            if name in self.protection:  # what the task may train starts at 0, so it begins as the last one ended
                self.protection[name][owners == len(lesson.earlier)] = 1
                lesson.weights[name] *= 1 - self.protection[name]
            elif not lesson.earlier:
                lesson.weights[name] *= self.config.weight_share ** (POWER - 0.5)

    def loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        w = cast(self._changed(lesson.weights, lesson.head, self.gains), self.hardware.dtype)
        return word_loss(self.decoder.logits(w, batch, training=True), batch)

    def personalise(self, weights: Weights, head: Head) -> Weights:
        return self._changed(weights, head, self._gains(weights, head))

    def _changed(self, weights: Weights, head: Head, gains: Weights) -> Weights:
        """The changes go in before the masks, or they would read units that later tasks go on to train."""
        weights = weights | {name: weights[name] * gain for name, gain in gains.items()}
        changed = dict(weights)
        for name, w in weights.items():
            if name in head.own:
                changed[name] = w + head.own[name].view_as(w)
            elif f"{name}.up" in head.own:
                up, down = head.own[f"{name}.up"], head.own[f"{name}.down"]
                changed[name] = w.flatten(0, -2).addmm(up, down, alpha=self.config.own_scale).view_as(w)
        return changed if self.config.first_share == 1 else super().personalise(changed, head)


class Replay(Strategy):
    """Stores a few images of each task, and interleaves their batches with later tasks'."""

    def rehearsal(self, earlier: list[Head]) -> list[Source]:
        sources = []
        for head in earlier:
            features, captions = self.memory[head.name]
            tags = detect(head.tagger, features)
            examples = Examples(Tokens.of(captions, self.config.tokens), head.vocabulary, features, tags, self.hardware)
            sources.append(Source(head, examples, captions, self.config.rehearsals))
        return sources

    def end(self, lesson: Lesson, weights: Weights) -> None:
        source = lesson.sources[0]
        kept = torch.randperm(len(source.captions))[: self.config.memory].tolist()
        self.memory[source.head.name] = (source.examples.features[kept], [list(source.captions[i]) for i in kept])


class TaskGuesser:
    """Streaming linear discriminant analysis: a mean per task and one pooled covariance; it keeps no image."""

    SHRINKAGE = 0.5

    def __init__(self, sums: Weights) -> None:
        self.sums = sums  # counts (tasks,), means (tasks, width), scatter (width, width)
        self.directions: Tensor | None = None

    @classmethod
    def empty(cls, width: int, device: torch.device) -> "TaskGuesser":
        shapes = {"counts": (0,), "means": (0, width), "scatter": (width, width)}
        return cls({name: torch.zeros(shape, device=device) for name, shape in shapes.items()})

    def add(self, features: Tensor) -> None:
        """Learn one more task from its training images."""
        chunks = features.split(4096)
        mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0).div(len(features)).float()
        for chunk in chunks:
            centred = chunk.float() - mean
            self.sums["scatter"].addmm_(centred.T, centred)
        self.sums["means"] = torch.cat([self.sums["means"], mean[None]])
        self.sums["counts"] = torch.cat([self.sums["counts"], mean.new_tensor([len(features)])])
        self.directions = None

    def probabilities(self, features: Tensor) -> Tensor:
        """(images, tasks)."""
        counts, means = self.sums["counts"], self.sums["means"]
        if len(counts) == 1:
            return means.new_ones(len(features), 1)
        if self.directions is None:
            covariance = self.sums["scatter"].double() / counts.sum()
            variance = covariance.diagonal().mean().clamp(min=1e-12)
            covariance.mul_(1 - self.SHRINKAGE).diagonal().add_(self.SHRINKAGE * variance)
            self.directions = torch.linalg.solve(covariance, means.double().T)  # (width, tasks)
        offsets = counts.log() - (means.T * self.directions).sum(0) / 2
        return (features.double() @ self.directions + offsets).softmax(1)
