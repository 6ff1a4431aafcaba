"""Features of several rows, such as a photo's patches or regions. They stay on disk, and only their means in memory."""

import os
import tempfile
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ratt_captioning.errors import writing
from ratt_captioning.files import cache_folder


class RowFile:
    """Features of one shape, in a file with no name, which ends with the process.

    It lies in the cache if it can, since the system's folder for such files is often in memory.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape  # (rows, width)
        self.places: list[tuple[int, np.dtype]] = []  # where each feature begins, and its precision
        self.checksums: list[int] = []
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
        self.folder = cache_folder() if os.access(cache_folder(), os.W_OK) else tempfile.gettempdir()
        self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def add(self, feature: np.ndarray) -> None:
        content = feature.tobytes()
        with writing(f"the features' rows into {self.folder}"):
            self.places.append((self.file.seek(0, os.SEEK_END), feature.dtype))
            self.file.write(content)
            self.file.flush()
        self.checksums.append(zlib.crc32(content))

    def read(self, number: int) -> np.ndarray:
        start, dtype = self.places[number]
        feature = np.empty(self.shape, dtype)
        self.file.seek(start)
        self.file.readinto(feature.data)
        return feature


class Rows:
    """Stands in for a tensor of (images, rows, width) that lies in a `RowFile`. Only `contiguous` reads it."""

    def __init__(self, file: RowFile, numbers: Tensor, means: Tensor, likeness: Tensor | None = None) -> None:
        self.file = file
        self.numbers = numbers  # (images,) in the file
        self.means = means  # (images, width)
        self.likeness = likeness  # (images, another width), by which neighbours are found
        self.device, self.mean = means.device, means.mean

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, places: slice | Sequence[int] | Tensor) -> "Rows":
        likeness = None if self.likeness is None else self.likeness[places]
        return Rows(self.file, self.numbers[places], self.means[places], likeness)

    def contiguous(self) -> Tensor:
        return torch.from_numpy(np.stack([self.file.read(number) for number in self.numbers.tolist()])).to(self.device)


def means_of(features: Tensor) -> Tensor:
    """(images, width), for all that reads one vector of an image."""
    return features.means if isinstance(features, Rows) else features
