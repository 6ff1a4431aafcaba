"""Features in memory and as files. Of one with several rows, such as patches, only their mean stays in memory."""

import math
import os
import re
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

import data
from base import UserError, say
from data import NOT_NPZ, Image, check_shape, checked_features, opened_features
from ratt_captioning.errors import writing
from ratt_captioning.files import cache_folder, written_whole
from ratt_captioning.storage.layouts import FORMAT, check_format

RECIPE = 4  # raise it whenever a photo would get another feature, so that the cache starts anew
_MAX_SIZE = 2**22  # numbers in a feature whose rows are read; 1,024 patches of 1,024 have a quarter of that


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


@dataclass
class Features(data.Features):
    """With what made them. The vector of a feature with several rows is their mean."""

    encoder: str = ""  # empty where a file does not say what made it
    weights: str = ""  # the encoder's checksum, where the features come straight from photos
    checksum: str = ""  # the same, also where a file gives it
    module: str = ""  # whose code computed them
    file: RowFile | None = None  # has the rows themselves, for a decoder that reads them
    likeness: "Features | None" = None  # those of --neighbour-encoder

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one feature, as the decoder reads it."""
        return self.file.shape if self.file else self.matrix.shape[1:]

    def seen(self, images: Sequence[Image], device: torch.device) -> Any:
        """Some images' features, as the decoder reads them."""
        numbers = [self.places[str(image.id)] for image in images]
        means = torch.from_numpy(self.matrix[numbers]).to(device)
        likeness = self.likeness.seen(images, device) if self.likeness else None
        return Rows(self.file, torch.tensor(numbers).to(device), means, likeness) if self.file else means


class Gathered:
    """Features as they arrive, a few at a time, so that their rows are never all in memory."""

    def __init__(self, keeps_rows: bool) -> None:
        self.keeps_rows = keeps_rows
        self.places: dict[str, int] = {}
        self.means: list[np.ndarray] = []
        self.file: RowFile | None = None
        self.most_rows = 1

    def add(self, ids: Sequence[str], features: np.ndarray, source: object) -> None:
        """`features` is (ids, width) or (ids, rows, width)."""
        features = checked_features(features, ids, source)
        rows = features.reshape(len(ids), -1, features.shape[-1])
        if self.means and rows.shape[2] != (width := self.means[0].shape[1]):
            raise UserError(f"{source} has {rows.shape[2]} numbers a row, and the features before it {width}")
        self.places |= {name: place for place, name in enumerate(ids, len(self.places))}
        self.means.append(features if features.ndim == 2 else features.astype(np.float32).mean(1))
        self.most_rows = max(self.most_rows, rows.shape[1])
        if not self.keeps_rows:
            return
        if rows[0].size > _MAX_SIZE:
            raise UserError(f"{source}: a feature has {rows[0].size:,} numbers; the limit is {_MAX_SIZE:,}, so pool it")
        self.file = self.file or RowFile(rows.shape[1:])
        if rows.shape[1:] != self.file.shape:
            how = f"{self.file.shape[0]}; this decoder reads rows, so pad them all to one number"
            raise UserError(f"{source} has {rows.shape[1]} row(s), and the features before it {how}")
        for feature in rows:
            self.file.add(feature)

    def whole(self, source: object = "") -> Features:
        """With a `source`, it says so if rows were averaged."""
        if source and self.most_rows > 1 and not self.keeps_rows:
            note = f"{source} has up to {self.most_rows} rows an image, and this decoder reads their mean"
            say(f"note: {note}", is_progress=True)
        matrix = self.means[0] if len(self.means) == 1 else np.concatenate(self.means)
        return Features(self.places, matrix, file=self.file)


def save_npz(path: Path, ids: Sequence[str], features: Iterable[np.ndarray], encoder: str, weights: str = "") -> None:
    """What `np.savez` would write, but one feature at a time."""
    with written_whole(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, value in dict(format=FORMAT, ids=ids, encoder=encoder, weights=weights).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(value))
        with archive.open("features.npy", "w", force_zip64=True) as member:
            for number, feature in enumerate(features):
                if number == 0:
                    header = {"descr": feature.dtype.str, "fortran_order": False, "shape": (len(ids), *feature.shape)}
                    np.lib.format.write_array_header_1_0(member, header)
                member.write(feature.tobytes())


def read_npz(path: Path, keeps_rows: bool = False) -> Features:
    gathered = Gathered(keeps_rows)
    with opened_features(path) as (ids, stored), stored.zip.open("features.npy") as member:
        check_format({"format": int(stored.get("format", FORMAT))}, path)
        for some, features in _in_pieces(member, ids, path):
            gathered.add(some, features, path)
        encoder, checksum = (str(stored.get(name, "")) for name in ("encoder", "weights"))
    return replace(gathered.whole(path), encoder=encoder, checksum=checksum)


def _in_pieces(file: IO[bytes], ids: list[str], source: Path) -> Iterator[tuple[list[str], np.ndarray]]:
    """The features in an .npy file. numpy would read them all, and cannot map a file within a zip."""
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, is_transposed, dtype = read_header(file)
    check_shape(shape, dtype, len(ids), source)
    if len(shape) == 2 or is_transposed:
        file.seek(0)
        yield ids, np.lib.format.read_array(file)
        return
    size = math.prod(shape[1:])
    count = max(1, _MAX_SIZE // size)
    for first in range(0, len(ids), count):
        some = ids[first : first + count]
        yield some, np.frombuffer(file.read(len(some) * size * dtype.itemsize), dtype).reshape(len(some), *shape[1:])


def _frames_in(path: Path) -> np.ndarray:
    """An .npz may also hold the regions' boxes and scores; its features are its largest array."""
    try:
        stored = np.load(path)
        if path.suffix == ".npz":
            with stored:
                stored = max(_plain_arrays(stored), key=np.size)
        return np.atleast_2d(stored).astype(np.float32)
    except NOT_NPZ as error:
        raise UserError(f"{path} is not a readable {path.suffix} file ({error})") from error


def _plain_arrays(stored: Mapping[str, np.ndarray]) -> Iterator[np.ndarray]:
    for name in stored:
        with suppress(ValueError):  # pickled objects, which we never load
            yield stored[name]


def read_npy_folder(folder: Path, images: Sequence[Image], keeps_rows: bool = False) -> Features:
    """A file per image or clip, NAME.npy, NAME.avi.npy or ID.npy, in folders as a table has them or not.

    It may be an .npz too. Several rows are frames or regions.
    """
    files = {path.stem: path for path in folder.glob("*.np[yz]")}
    files = {Path(stem).stem: path for stem, path in files.items()} | files
    gathered = Gathered(keeps_rows)
    owners: dict[Path, str] = {}
    for image in images:
        stem = Path(image.path).stem
        names = [image.id, os.path.splitext(image.id)[0]] if isinstance(image.id, str) else []
        nested = [folder / f"{name}.{kind}" for name in names for kind in ("npy", "npz")]
        in_cocos_name = re.fullmatch(r"(?:COCO_\w+_)?(\d{12})", stem)
        number = str(int(in_cocos_name[1]) if in_cocos_name else image.id)
        if path := next(filter(Path.is_file, nested), files.get(stem) or files.get(number)):
            if owners.setdefault(path, image.path) != image.path:
                raise UserError(f"{path} fits both {owners[path]} and {image.path}; give the latter {image.id}.npy")
            if str(image.id) not in gathered.places:  # several tasks may have it
                gathered.add([str(image.id)], _frames_in(path)[None], path)
    if not gathered.places:
        raise UserError(f"{folder} has no file named after an image or clip, such as {Path(images[0].path).stem}.npy")
    return gathered.whole(folder)
