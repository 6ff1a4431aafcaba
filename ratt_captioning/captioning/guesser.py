"""Guessing a photo's task from its feature."""

import torch
from torch import Tensor

from models import Weights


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
