"""Guessing a photo's task from its feature, and whether it fits any."""

import math
from functools import cached_property

import torch
from torch import Tensor

from models import Weights


class TaskGuesser:
    """Streaming linear discriminant analysis: a mean per task and one pooled covariance.

    Each task changes the covariance, and with it every distance. So a few validation features of each task are kept,
    from which their usual distance is found anew.
    """

    SHRINKAGE = 0.5
    WIDEST = 8192  # a wider feature's covariance would take gigabytes, so only its diagonal is kept
    HELD_OUT = 200  # features a task
    ODDS = 20  # one of this many of a task's own photos may count as fitting no task

    def __init__(self, sums: Weights, held_out: list[Tensor | None], classifier: Tensor | None = None) -> None:
        """A checkpoint alone has only the `classifier`, since the sums would give a few photos' features away."""
        self.sums = sums  # counts (tasks,), means (tasks, width), scatter (width, width)
        self.held_out = held_out  # by task; None where an earlier version kept none
        if classifier is not None:
            self.classifier = classifier

    @classmethod
    def empty(cls, width: int, device: torch.device) -> "TaskGuesser":
        shapes = {"counts": (0,), "means": (0, width), "scatter": (width, width) if width <= cls.WIDEST else (width,)}
        return cls({name: torch.zeros(shape, device=device) for name, shape in shapes.items()}, held_out=[])

    def add(self, features: Tensor, val_features: Tensor) -> None:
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
        self.held_out.append(val_features[:: math.ceil(len(val_features) / self.HELD_OUT)].clone())
        for outdated in ("_root", "classifier", "_limits"):
            vars(self).pop(outdated, None)

    @cached_property
    def _root(self) -> Tensor:
        """L, where L Lᵀ is the shrunk covariance; or its diagonal."""
        covariance = self.sums["scatter"].double() / self.sums["counts"].sum()
        variances = covariance if covariance.dim() == 1 else covariance.diagonal()  # a view
        shrunk_to = self.SHRINKAGE * variances.mean().clamp(min=1e-12)
        covariance.mul_(1 - self.SHRINKAGE)
        variances.add_(shrunk_to)
        return covariance.sqrt() if covariance.dim() == 1 else torch.linalg.cholesky(covariance)

    @cached_property
    def classifier(self) -> Tensor:
        """(width + 1, tasks) Σ⁻¹ μ and then an offset, less what all tasks share."""
        counts, means = self.sums["counts"], self.sums["means"].double()
        if len(counts) < 2:
            return means.new_zeros(means.shape[1] + 1, len(counts))
        directions = (means / self._root**2).T if self._root.dim() == 1 else torch.cholesky_solve(means.T, self._root)
        whole = torch.vstack([directions, counts.log() - (means.T * directions).sum(0) / 2])
        return whole - whole.mean(1, keepdim=True)

    def probabilities(self, features: Tensor) -> Tensor:
        """(images, tasks)."""
        return (features.double() @ self.classifier[:-1] + self.classifier[-1]).softmax(1)

    def _distances(self, features: Tensor) -> Tensor:
        """(images, tasks) Mahalanobis distances from the tasks' means."""
        rows = torch.cat([self.sums["means"].double(), features.double()])
        root = self._root
        whitened = rows / root if root.dim() == 1 else torch.linalg.solve_triangular(root, rows.T, upper=False).T
        return torch.cdist(whitened[len(self.held_out) :], whitened[: len(self.held_out)])

    @cached_property
    def _limits(self) -> Tensor | None:
        """(tasks,) the distance that a task's photos usually stay within. It is at least that of all tasks' photos."""
        own = [self._distances(kept)[:, task] for task, kept in enumerate(self.held_out) if kept is not None]
        if len(own) < len(self.held_out) or (of_all := self._usual(torch.cat(own))) is None:
            return None
        return own[0].new_tensor([max(of_all, self._usual(distances) or 0) for distances in own])

    def _usual(self, distances: Tensor) -> float | None:
        """The limit that a further photo passes with a chance of at most 1 in `ODDS`; None if too few show it.

        That photo is as likely to fall into any of the n + 1 gaps that n distances leave.
        """
        gaps_beyond = (len(distances) + 1) // self.ODDS
        return float(distances.topk(gaps_beyond).values[-1]) if gaps_beyond else None

    def fits_none(self, features: Tensor) -> list[bool]:
        """Whether each image lies beyond the limit of every task. Empty if the run keeps too little to tell."""
        if self._limits is None:
            return []
        return (self._distances(features) > self._limits).all(1).tolist()
