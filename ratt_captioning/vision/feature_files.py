"""Features as files: one .npz for all images, or a folder with a file for each."""

import io
import os
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from ratt_captioning.datasets.tasks import Image
from ratt_captioning.errors import UserError
from ratt_captioning.files import write_whole
from ratt_captioning.storage.layouts import FORMAT, check_format

RECIPE = 3  # raise it whenever a photo would get another feature, so that the cache starts anew
# The task guesser keeps sums of width² products of two values.
_MAX_WIDTH = 32_768
_MAX_VALUE = 1e9
NOT_NPZ = (KeyError, ValueError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)


@dataclass
class Features:
    """The vectors of some images, by id."""

    rows: dict[str, int]
    matrix: np.ndarray
    encoder: str = ""  # empty where a file does not say what made it
    weights: str = ""  # the encoder's fingerprint, where the features come straight from photos
    checksum: str = ""  # the same, also where a file gives it

    def of(self, images: Sequence[Image]) -> np.ndarray:
        return self.matrix[[self.rows[str(image.id)] for image in images]]


def save_npz(path: Path, ids: Sequence[str], matrix: np.ndarray, encoder: str, weights: str = "") -> None:
    buffer = io.BytesIO()
    np.savez(buffer, format=FORMAT, ids=np.array(ids), features=matrix, encoder=encoder, weights=weights)
    write_whole(path, buffer.getbuffer())


def checked(matrix: np.ndarray, ids: Sequence[str], source: Path) -> np.ndarray:
    if matrix.ndim != 2 or len(matrix) != len(ids) or not matrix.size or matrix.dtype.kind not in "fiub":
        raise UserError(f"{source}: needs a row of numbers for each of its {len(ids)} ids, not {matrix.shape}")
    if matrix.shape[1] > _MAX_WIDTH:
        raise UserError(
            f"{source}: a feature has {matrix.shape[1]:,} numbers; the limit is {_MAX_WIDTH:,}, so pool them"
        )
    matrix = matrix if matrix.dtype == np.float16 else matrix.astype(np.float32, copy=False)
    extremes = torch.stack([torch.from_numpy(matrix).amin(1), torch.from_numpy(matrix).amax(1)]).float()
    in_range = (extremes.abs() <= _MAX_VALUE).all(0)  # NaN is not
    if len(bad := (~in_range).nonzero()):
        raise UserError(
            f"{source}: {len(bad)} row(s) hold a number beyond ±{_MAX_VALUE:g}, NaN or infinity "
            f"(the first: id {ids[int(bad[0])]}); make them again"
        )
    return matrix


def read_npz(path: Path) -> Features:
    try:
        with zipfile.ZipFile(path), np.load(path) as stored:
            check_format({"format": int(stored.get("format", FORMAT))}, path)
            ids = stored["ids"].astype(str).ravel().tolist()
            matrix = stored["features"]
            encoder, checksum = (str(stored.get(name, "")) for name in ("encoder", "weights"))
    except NOT_NPZ as error:
        raise UserError(f"{path} is not an .npz file with the arrays ids and features ({error})") from error
    if twice := [name for name, count in Counter(ids).items() if count > 1]:
        raise UserError(f"{path}: {len(twice)} id(s) stand twice or more (the first: {twice[0]}); keep one row each")
    return Features({name: row for row, name in enumerate(ids)}, checked(matrix, ids, path), encoder, checksum=checksum)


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


def read_npy_folder(folder: Path, images: Sequence[Image]) -> Features:
    """A file per image or clip, NAME.npy, NAME.avi.npy or ID.npy, in folders as a table has them or not.

    It may be an .npz too. Several rows are frames or regions, and are averaged.
    """
    files = {path.stem: path for path in folder.glob("*.np[yz]")}
    files = {Path(stem).stem: path for stem, path in files.items()} | files
    vectors: dict[str, np.ndarray] = {}
    owners: dict[Path, str] = {}
    for image in images:
        stem = Path(image.path).stem
        names = [image.id, os.path.splitext(image.id)[0]] if isinstance(image.id, str) else []
        nested = [folder / f"{name}.{kind}" for name in names for kind in ("npy", "npz")]
        in_cocos_name = re.fullmatch(r"(?:COCO_\w+_)?(\d{12})", stem)
        number = str(int(in_cocos_name[1]) if in_cocos_name else image.id)
        if path := next(filter(Path.is_file, nested), files.get(stem) or files.get(number)):
            if owners.setdefault(path, image.path) != image.path:
                raise UserError(
                    f"{path} fits both {owners[path]} and {image.path}; give each its own, as {image.id}.npy"
                )
            frames = _frames_in(path)
            vectors[str(image.id)] = checked(frames, [path.stem] * len(frames), path).mean(0)
            if frames.shape[1] != (width := len(next(iter(vectors.values())))):
                raise UserError(f"{path} has {frames.shape[1]} numbers a frame, and the files before it {width}")
    if not vectors:
        raise UserError(
            f"{folder} has no .npy or .npz file named after an image or clip, such as {Path(images[0].path).stem}.npy"
        )
    return Features({name: row for row, name in enumerate(vectors)}, np.stack(list(vectors.values())))
