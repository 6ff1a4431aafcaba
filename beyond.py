"""Our additions, which are in neither paper: ratt+, replay, and guessing a photo's task."""

import math

import torch
from torch import Tensor

from batches import Batch, Examples
from models import Weights, cast, word_loss
from strategies import RATT, Head, Lesson, Source, Strategy
from tagger import detect
from text import Tokens


class RATTPlus(RATT):
    """RATT in which each later task also has its own biases and a low-rank change to each matrix."""

    def new_own(self, earlier: list[Head], weights: Weights, picks: dict[str, Tensor]) -> Weights:
        own = super().new_own(earlier, weights, picks)
        if self.config.first_share:
            own = {"attention": self.allot(earlier)}
        if not earlier:
            return own
        parts = self.config.own.split(",")
        mine = {
            name: w.flatten(0, -2)
            for name, w in self.decoder.cut(weights, picks).items()
            if ("bias" if w.shape[-1] == 1 else name.split("_")[0]) in parts
        }
        biases = {name: torch.zeros_like(w) for name, w in mine.items() if w.shape[1] == 1 and name != "input_bias"}
        matrices = {name: w for name, w in mine.items() if w.shape[1] > 1}
        room = self.config.budget * sum(w.numel() for w in weights.values())
        room -= sum(w.numel() for w in (own | biases).values())
        times = {name: self.config.image_rank if name == "image" else 1 for name in matrices}
        least = max(0, int(room // max(1, sum(times[n] * sum(w.shape) for n, w in matrices.items()))))
        new = dict(biases)
        for name, w in matrices.items():
            rank = least * times[name]
            new[f"{name}.up"] = w.new_zeros(len(w), rank)
            new[f"{name}.down"] = (torch.randn(rank, w.shape[1]) / math.sqrt(w.shape[1])).to(w.device)
        return own | {name: w.requires_grad_() for name, w in new.items()}

    def allot(self, earlier: list[Head]) -> Tensor:
        taken = 1 - (1 - self.config.first_share) * (1 - self.config.later_share) ** len(earlier)
        places = [((torch.arange(s[-1]) + 0.5) / s[-1]).expand(s).flatten() for s in self.shapes.values()]
        return (taken - torch.cat(places)).sign().to(self.hardware.device)

    def loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        if not self.config.first_share:
            return super().loss(lesson, batch)
        w = cast(self.personalise(lesson.weights, lesson.head), self.hardware.dtype)
        return word_loss(self.decoder.logits(w, batch, training=True), batch)

    def adapted(self, weights: Weights, head: Head) -> Weights:
        own, changed = head.own, dict(weights)
        for name, w in weights.items():
            if name in own:
                changed[name] = w + own[name].view_as(w)
            elif f"{name}.up" in own:
                changed[name] = (
                    w.flatten(0, -2)
                    .addmm(own[f"{name}.up"], own[f"{name}.down"], alpha=self.config.own_scale)
                    .view_as(w)
                )
        return changed


class Replay(Strategy):
    """Stores a few images of each task, and interleaves their batches with later tasks'."""

    def rehearsal(self, earlier: list[Head]) -> list[Source]:
        sources = []
        for head in earlier:
            features, captions = self.memory[head.name]
            tags = detect(head.tagger, features)
            examples = Examples(Tokens.of(captions), head.vocabulary, features, tags, self.hardware)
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
