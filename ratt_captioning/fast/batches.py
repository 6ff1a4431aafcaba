"""Tokenised captions to batches, laid out time step by time step with no padding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from config import Config
from ratt_captioning.hardware import Hardware
from ratt_captioning.text import END, PAD, START, Tokens
from ratt_captioning.vision.rows import Seen, in_memory

_NONE = torch.zeros(0, dtype=torch.long)


def batch_size(config: Config, captions: int) -> int:
    """Under --batch 0 a small task gets small batches: with a few steps an epoch, it stops before it has learned."""
    return config.batch or min(64, math.ceil(captions / 25))


class Batch(NamedTuple):
    """Captions are sorted longest first. A *slot* is one caption at one time step.

    Step t has the first `sizes[t]` captions, and the slots of all steps follow one another.
    """

    source: int  # which of a lesson's sets of examples it comes from
    sizes: tuple[int, ...]
    progress: Tensor  # () from 0 at an epoch's first step to 1 at its last, or only, step
    features: Tensor  # (captions, feature width), or (captions, rows, feature width) for a decoder that reads rows
    tags: Tensor  # (captions, tags)
    rows: Tensor  # (slots,) each slot's caption
    inputs: Tensor  # (slots,) the word read
    targets: Tensor  # (slots,) the word to predict; PAD in a slot that only fills a fixed shape
    times: Tensor = _NONE  # (slots,) each slot's time step
    captions: Tensor = _NONE  # (captions,) their numbers in their `Examples`, to look up what a strategy stored
    images: Tensor = _NONE  # (captions,) the numbers of their images there

    @property
    def real(self) -> Tensor:
        """(slots,) False where a slot only fills a fixed shape."""
        return self.targets != PAD

    def mean(self, losses: Tensor) -> Tensor:
        """The mean per token of a loss per slot."""
        real = self.real
        return (losses.float() * real).sum() / real.sum()


class Shape(NamedTuple):
    source: int
    sizes: tuple[int, ...]


class Examples:
    """One task's captions, with its images' features and tags. All but a feature's rows are on the device."""

    def __init__(
        self, tokens: Tokens, vocabulary: Sequence[str], features: Seen, tags: Tensor, hardware: Hardware
    ) -> None:
        self.features, self.tags, self.hardware = features, tags, hardware
        self.mean: Tensor | None = None  # taken off the features of each batch; `Source` sets it under --centre
        self.source = 0  # their place in a lesson's sources, which `Lesson` sets
        self.images = tokens.images
        self.steps = tokens.lengths + 1  # the words, then END
        ends = np.cumsum(tokens.lengths + 2)
        self.starts = ends - tokens.lengths - 2
        self.stream = np.full(ends[-1], -1, np.int32)  # START words END START words END ...
        self.stream[self.starts], self.stream[ends - 1] = START, END
        self.stream[self.stream < 0] = tokens.encoded(vocabulary)

    def __len__(self) -> int:
        return len(self.steps)

    def shuffled(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """An epoch's batches. They mix lengths, so that every token weighs about the same."""
        return np.split(rng.permutation(len(self)), range(size, len(self), size))

    def sizes(self, steps: np.ndarray) -> np.ndarray:
        """Slots per time step. Only where each new shape has a price are they rounded up."""
        if self.hardware.device.type != "cpu":  # a graph per shape
            even_length = steps[0] + steps[0] % 2
            return np.full(even_length, len(steps))
        exact = (steps > np.arange(steps[0])[:, None]).sum(1)
        if self.hardware.dtype == torch.bfloat16:  # oneDNN builds and keeps a kernel per shape
            multiple = max(4, len(steps) // 8)
            return np.minimum(exact + -exact % multiple, len(steps))
        return exact

    def pack(self, captions: np.ndarray, step: int = 0, last: int = 1) -> tuple[Shape, Tensor]:
        """A batch's shape, and all its indices as one tensor, so that it takes one copy to the device.

        `step` is the batch's place in its epoch, and `last` that of the epoch's last batch. The captions "a red bus"
        and "dogs" are laid out like this, time step after time step:

            time     0              1              2       3
            sizes    2              2              1       1
            rows     0      1       0      1       0       0
            inputs   START  START   a      dogs    red     bus
            targets  a      dogs    red    END     bus     END

        The tensor is [step, last | each caption's image | rows | inputs | targets | time | the captions' numbers].
        """
        captions = captions[np.argsort(-self.steps[captions], kind="stable")]  # longest first
        steps = self.steps[captions]
        sizes = self.sizes(steps)
        time, rows = np.nonzero(np.arange(len(captions)) < sizes[:, None])  # (slots,) each
        real = time < steps[rows]  # the other slots only fill a rounded shape
        place = np.where(real, self.starts[captions][rows] + time, 0)  # in the stream
        inputs = np.where(real, self.stream[place], PAD)
        targets = np.where(real, self.stream[place + 1], PAD)
        data = np.concatenate([[step, last], self.images[captions], rows, inputs, targets, time, captions])
        return Shape(self.source, tuple(sizes.tolist())), self.hardware.put(data)

    def unpack(self, shape: Shape, data: Tensor) -> Batch:
        count = shape.sizes[0]
        slots = sum(shape.sizes)
        pieces = data.split([1, 1, count, slots, slots, slots, slots, count])
        step, last, images, rows, inputs, targets, times, captions = pieces
        features = in_memory(self.features[images])
        if self.mean is not None:
            features = features - self.mean
        tags = self.tags.index_select(0, images)
        progress = torch.where(last > 0, step / last, 1)[0]
        features, tags = features.to(self.hardware.dtype), tags.to(self.hardware.dtype)
        return Batch(
            shape.source, shape.sizes, progress, features, tags, rows, inputs, targets, times, captions, images
        )

    def batch(self, captions: np.ndarray) -> Batch:
        return self.unpack(*self.pack(captions))
