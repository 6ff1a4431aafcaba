"""Our additions, which are in neither paper: ratt+, replay, and guessing a photo's task."""

import math

import torch
from torch import Tensor

from batches import Batch, Examples
from models import Weights
from strategies import RATT, Head, Lesson, Source, Strategy
from tagger import detect


class RATTPlus(RATT):
    """RATT with allotted masks, where each later task has its own biases and low-rank changes to the matrices."""

    needs_units = False
    IMAGE_RANK = 3  # times the others' rank: all that a task sees of a photo passes through this one matrix

    def new_own(self, earlier: list[Head], weights: Weights, picks: dict[str, Tensor]) -> Weights:
        own = {"attention": self.allotted(len(earlier))}
        if not earlier:  # nothing is frozen yet
            return own
        parts = {name: self.decoder.parts.get(name) or self.part(name) for name in weights}
        adapted = {
            name: w.flatten(0, -2)
            for name, w in self.decoder.cut(weights, picks).items()
            if parts[name] in self.config.own.split(",") and name != "input_bias"  # the gates' other bias will do
        }
        new = {name: torch.zeros_like(w) for name, w in adapted.items() if parts[name] == "bias"}
        reads_photo = {name for name in adapted if self.decoder.roles[name].inputs == "feature"}
        ranks = {name: self.IMAGE_RANK if name in reads_photo else 1 for name in adapted if name not in new}
        room = self.config.budget * sum(w.numel() for w in weights.values())
        room -= sum(w.numel() for w in (own | new).values())
        size_at_rank_1 = sum(rank * sum(adapted[name].shape) for name, rank in ranks.items())
        times = max(0, int(room // max(1, size_at_rank_1)))
        for name, rank in ranks.items():
            rows, columns = adapted[name].shape
            new[f"{name}.up"] = torch.zeros(rows, rank * times)
            new[f"{name}.down"] = torch.randn(rank * times, columns) / math.sqrt(columns)
        return own | {name: w.to(self.hardware.device).requires_grad_() for name, w in new.items()}

    @staticmethod
    def part(name: str) -> str:
        """A weight's name in --own."""
        if name.endswith("_bias"):
            return "bias"
        return "image" if name.endswith("_tags") else name.split("_")[0]

    def allotted(self, position: int) -> Tensor:
        """In place of a learned A: a task has all the earlier tasks' units, and a share of the free ones."""
        taken = 1 - (1 - self.config.first_share) * (1 - self.config.later_share) ** position
        places = [((torch.arange(s[-1]) + 0.5) / s[-1]).expand(s).flatten() for s in self.shapes.values()]
        return (taken - torch.cat([torch.zeros(0), *places])).sign().to(self.hardware.device)

    def loss(self, lesson: Lesson, batch: Batch) -> Tensor:
        return self.personal_loss(lesson, batch)

    def personalise(self, weights: Weights, head: Head) -> Weights:
        """The changes go in before the masks, or they would read units that later tasks go on to train."""
        changed = dict(weights)
        for name, w in weights.items():
            if name in head.own:
                changed[name] = w + head.own[name].view_as(w)
            elif f"{name}.up" in head.own:
                up, down = head.own[f"{name}.up"], head.own[f"{name}.down"]
                changed[name] = w.flatten(0, -2).addmm(up, down, alpha=self.config.own_scale).view_as(w)
        return super().personalise(changed, head)


class Replay(Strategy):
    """Stores a few images of each task, and interleaves their batches with later tasks'."""

    def rehearsal(self, earlier: list[Head]) -> list[Source]:
        sources = []
        for head in earlier:
            features, captions = self.memory[head.name]
            tags = detect(head.tagger, features)
            examples = Examples(self.decoder.tokens(captions), head.vocabulary, features, tags, self.hardware)
            sources.append(Source(head, examples, captions, self.config.rehearsals))
        return sources

    def end(self, lesson: Lesson, weights: Weights) -> None:
        super().end(lesson, weights)
        source = lesson.sources[0]
        kept = torch.randperm(len(source.captions))[: self.config.memory].tolist()
        self.memory[source.head.name] = (source.examples.features[kept], [list(source.captions[i]) for i in kept])


class TaskGuesser:
    """Streaming linear discriminant analysis: a mean per task and one pooled covariance; it keeps no image."""

    SHRINKAGE = 0.5
    WIDEST = 8192  # a wider feature's covariance would take gigabytes, so only its diagonal is kept

    def __init__(self, sums: Weights) -> None:
        self.sums = sums  # counts (tasks,), means (tasks, width), scatter (width, width)
        self.directions: Tensor | None = None

    @classmethod
    def empty(cls, width: int, device: torch.device) -> "TaskGuesser":
        shapes = {"counts": (0,), "means": (0, width), "scatter": (width, width) if width <= cls.WIDEST else (width,)}
        return cls({name: torch.zeros(shape, device=device) for name, shape in shapes.items()})

    def add(self, features: Tensor) -> None:
        """Learn one more task from its training images."""
        chunks = features.split(4096)
        mean = torch.stack([chunk.double().sum(0) for chunk in chunks]).sum(0).div(len(features)).float()
        for chunk in chunks:
            centred = chunk.float() - mean
            if self.sums["scatter"].dim() == 1:
                self.sums["scatter"] += centred.square().sum(0)
            else:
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
            variances = covariance if covariance.dim() == 1 else covariance.diagonal()  # a view
            shrunk_to = self.SHRINKAGE * variances.mean().clamp(min=1e-12)
            covariance.mul_(1 - self.SHRINKAGE)
            variances.add_(shrunk_to)
            if covariance.dim() == 1:
                self.directions = (means / variances).T  # (width, tasks)
            else:
                self.directions = torch.linalg.solve(covariance, means.double().T)
        offsets = counts.log() - (means.T * self.directions).sum(0) / 2
        return (features.double() @ self.directions + offsets).softmax(1)
