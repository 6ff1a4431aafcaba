"""The features of a dataset's images: from the cache, from an encoder, from a file, or from COCO's boxes."""

import hashlib
import io
import math
import os
import re
import zipfile
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from PIL import Image as PIL
from tqdm import tqdm

from config import Config
from encoders import Encoder, Video, make_encoder
from files import (
    Spellings,
    UserError,
    cache_folder,
    check_format,
    digest,
    read_json,
    say,
    stamp,
    usable_cores,
    ways_out,
    write_whole,
)
from photos import UNREADABLE
from tasks import Image, expecting

FORMAT = 1
RECIPE = 2  # raise it whenever a photo would get another feature, so that the cache starts anew
SHARD = 256  # photos per cache file: the most that an interrupted extraction does again
# The task guesser keeps sums of width² products of two values.
_MAX_WIDTH = 32_768
_MAX_VALUE = 1e9
_NOT_NPZ = (KeyError, ValueError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)
KNOWN_CORRUPT = "COCO_train2014_000000167126.jpg"  # in the official zip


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


def report_problems(problems: Sequence[str], total: int, skip: bool) -> None:
    if known := [problem for problem in problems if KNOWN_CORRUPT in problem]:
        say(f"note: COCO's own copy of {KNOWN_CORRUPT} is known to be corrupt; going on without it")
    if problems := [problem for problem in problems if problem not in known]:
        summary = f"{len(problems)} of {total} images are missing or unreadable (the first: {problems[0]})"
        if not skip:
            raise UserError(f"{summary}; {ways_out('mend that', 'leave them out with --skip-missing')}")
        say(f"{summary}; going on without them")


def reason(path: str, error: Exception) -> str:
    if isinstance(error, PIL.UnidentifiedImageError):
        return f"{path}: {'not a picture that Pillow reads' if os.path.getsize(path) else 'empty file'}"
    if isinstance(error, MemoryError) or "out of memory" in str(error):  # no fault of the file's
        raise error
    return f"{path}: {getattr(error, 'strerror', None) or str(error) or type(error).__name__}"


def read_ahead(encoder: Encoder, paths: Sequence[str]) -> Iterator[Future[np.ndarray]]:
    """Decode in threads, up to a shard ahead of the network."""
    pool = ThreadPoolExecutor(1 if isinstance(encoder, Video) else usable_cores())
    try:
        waiting: deque[Future[np.ndarray]] = deque()
        for path in paths:
            waiting.append(pool.submit(encoder.read, path))
            if len(waiting) > SHARD:
                yield waiting.popleft()
        yield from waiting
    finally:
        pool.shutdown(cancel_futures=True)


@torch.no_grad()
def encode_all(encoder: Encoder, paths: Sequence[str], problems: dict[str, str]) -> Iterator[dict[str, np.ndarray]]:
    """Path -> feature, a shard at a time. Files that cannot be read go into `problems`."""
    batch = 64 if encoder.device.type == "cuda" else 8
    shard = SHARD
    if isinstance(encoder, Video):  # a clip is slow, so its cache is written more often
        shard = batch = 8
    futures = read_ahead(encoder, paths)
    with tqdm(
        total=len(paths), desc="features", unit=" files", disable=len(paths) < 50 or not encoder.shows_progress
    ) as bar:
        for first in range(0, len(paths), shard):
            some = paths[first : first + shard]
            done: dict[str, np.ndarray] = {}
            for start in range(0, len(some), batch):
                inputs = {}
                for path in some[start : start + batch]:
                    try:
                        inputs[path] = next(futures).result()
                    except UNREADABLE as error:
                        problems[path] = reason(path, error)
                    bar.update()
                if inputs:
                    done |= dict(zip(inputs, encoder.encode(list(inputs.values())).half().cpu().numpy(), strict=True))
            if done:
                yield done


def save_npz(path: Path, ids: Sequence[str], matrix: np.ndarray, encoder: str, weights: str = "") -> None:
    buffer = io.BytesIO()
    np.savez(buffer, format=FORMAT, ids=np.array(ids), features=matrix, encoder=encoder, weights=weights)
    write_whole(path, buffer.getbuffer())


def _cached(folder: Path, path_of: dict[str, str]) -> dict[str, np.ndarray]:
    """Path -> feature, for the keys that the cache has. What a damaged shard held is simply made again."""
    vectors: dict[str, np.ndarray] = {}
    for shard in sorted(folder.glob("*.npz")):
        with suppress(*_NOT_NPZ), np.load(shard) as stored:
            if wanted := {path_of[k]: i for i, k in enumerate(stored["ids"].tolist()) if k in path_of}:
                vectors |= zip(wanted, stored["features"][list(wanted.values())], strict=True)
    return vectors


def extract(encoder: Encoder, images: Sequence[Image], skip_missing: bool) -> Features:
    """Features from the cache where it has them, and from the encoder otherwise."""
    paths = list(dict.fromkeys(image.path for image in images))
    problems: dict[str, str] = {}
    spellings = Spellings()

    def passing(step: Callable[[str], Any], some: Sequence[str]) -> dict[str, Any]:
        """Path -> the result of a quick step. A file that fails it stops all work, unless it may be skipped."""
        results = {}
        for path in some:
            try:
                results[path] = step(path)
            except UNREADABLE as error:
                problems[path] = reason(path, error)
                if isinstance(error, FileNotFoundError) and (meant := spellings.of(path)):
                    problems[path] += f", but there is {meant[0]}, which has a suffix or encodes an accent another way"
        if len(problems) == len(paths):
            how = ways_out("mend that", "give ready features with --features")
            raise UserError(f"none of the {len(paths)} images can be read (the first: {problems[paths[0]]}); {how}")
        if not skip_missing:
            report_problems([p for p in problems.values() if KNOWN_CORRUPT not in p], len(paths), skip=False)
        return results

    keys = passing(lambda path: hashlib.sha256(os.fsencode(stamp(path))).hexdigest()[:32], paths)
    folder = cache_folder() / "features" / encoder.cache_name(FORMAT, RECIPE)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # of many workers, one extracts and the rest find it done
        vectors = _cached(folder, {key: path for path, key in keys.items()})
        if todo := [path for path in keys if path not in vectors]:
            encoder.load()
        for done in encode_all(encoder, list(passing(encoder.check, todo)), problems):
            ids = [keys[path] for path in done]
            save_npz(folder / f"{digest(ids)}.npz", ids, np.stack(list(done.values())), encoder.name)
            vectors |= done
    report_problems([problems[p] for p in paths if p in problems], len(paths), skip_missing and bool(vectors))
    row = {path: number for number, path in enumerate(vectors)}
    rows = {str(image.id): row[image.path] for image in images if image.path in row}
    matrix = checked(np.stack(list(vectors.values())), list(vectors), Path(encoder.name))
    return Features(rows, matrix, encoder.name, encoder.fingerprint, encoder.fingerprint)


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
            check_format(int(stored.get("format", FORMAT)), FORMAT, path)
            ids = stored["ids"].astype(str).ravel().tolist()
            matrix = stored["features"]
            encoder, checksum = (str(stored.get(name, "")) for name in ("encoder", "weights"))
    except _NOT_NPZ as error:
        raise UserError(f"{path} is not an .npz file with the arrays ids and features ({error})") from error
    if twice := [name for name, count in Counter(ids).items() if count > 1]:
        raise UserError(f"{path}: {len(twice)} id(s) stand twice or more (the first: {twice[0]}); keep one row each")
    return Features({name: row for row, name in enumerate(ids)}, checked(matrix, ids, path), encoder, checksum=checksum)


def read_npy_folder(folder: Path, images: Sequence[Image]) -> Features:
    """A file per image or clip, NAME.npy, NAME.avi.npy or ID.npy, in folders as a table has them or not.

    Several rows are frames, and are averaged.
    """
    files = {path.stem: path for path in folder.glob("*.npy")}
    files = {Path(stem).stem: path for stem, path in files.items()} | files
    vectors: dict[str, np.ndarray] = {}
    owners: dict[Path, str] = {}
    for image in images:
        stem = Path(image.path).stem
        names = [image.id, os.path.splitext(image.id)[0]] if isinstance(image.id, str) else []
        nested = [folder / f"{name}.npy" for name in names]
        in_cocos_name = re.fullmatch(r"(?:COCO_\w+_)?(\d{12})", stem)
        number = str(int(in_cocos_name[1]) if in_cocos_name else image.id)
        if path := next(filter(Path.is_file, nested), files.get(stem) or files.get(number)):
            if owners.setdefault(path, image.path) != image.path:
                raise UserError(
                    f"{path} fits both {owners[path]} and {image.path}; give each its own, as {image.id}.npy"
                )
            try:
                frames = np.atleast_2d(np.load(path)).astype(np.float32)
            except (ValueError, EOFError) as error:
                raise UserError(f"{path} is not a readable .npy file ({error})") from error
            vectors[str(image.id)] = checked(frames, [path.stem] * len(frames), path).mean(0)
            if frames.shape[1] != (width := len(next(iter(vectors.values())))):
                raise UserError(f"{path} has {frames.shape[1]} numbers a frame, and the files before it {width}")
    if not vectors:
        raise UserError(
            f"{folder} has no .npy file named after an image or clip, such as {Path(images[0].path).stem}.npy"
        )
    return Features({name: row for row, name in enumerate(vectors)}, np.stack(list(vectors.values())))


def _is_box(box: Any, width: Any, height: Any) -> bool:
    numbers = [*box, width, height] if isinstance(box, list) and len(box) == 4 else [None]
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
        return False
    return min(box[2:]) >= 0 and min(width, height) > 0


def _box_rows(path: Path) -> dict[str, np.ndarray]:
    """Per category: log2(1 + count), then its largest box's 2·sqrt(share of the area) and centre."""
    keys = "images annotations categories id width height image_id category_id bbox iscrowd"
    content = read_json(path, frozenset(keys.split()))
    with expecting(path, "a COCO instances file with boxes"):
        place = {number: i for i, number in enumerate(sorted(category["id"] for category in content["categories"]))}
        sizes = {image["id"]: (image["width"], image["height"]) for image in content["images"]}
        found = defaultdict(list)
        for box in content["annotations"]:
            if not box.get("iscrowd"):
                width, height = sizes[box["image_id"]]
                if not _is_box(box["bbox"], width, height):
                    raise UserError(
                        f"{path}: image {box['image_id']}, of {width}×{height} pixels, has the box {box['bbox']}; "
                        "a box is [x, y, width, height], and no size may be negative"
                    )
                x, y, w, h = box["bbox"]
                size = 2 * math.sqrt(w * h / (width * height))
                found[box["image_id"], place[box["category_id"]]].append(
                    (size, (x + w / 2) / width, (y + h / 2) / height)
                )
    rows = {str(image): np.zeros((len(place), 4), np.float16) for image in sizes}
    for (image, category), boxes in found.items():
        rows[str(image)][category] = math.log2(1 + len(boxes)), *max(boxes)
    return rows


def _from_boxes(config: Config) -> Path:
    """A cached feature file made from COCO's instance files, with no photo."""
    if config.dataset != "coco":
        raise UserError("--encoder boxes reads COCO's instance files, so it needs --dataset coco")
    sources = [Path(config.data, f"annotations/instances_{part}2014.json") for part in ("train", "val")]
    path = cache_folder() / "features" / f"boxes-{digest(RECIPE, *map(stamp, sources))}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not zipfile.is_zipfile(path):
            rows = {image: row.flatten() for source in sources for image, row in _box_rows(source).items()}
            save_npz(path, list(rows), np.stack(list(rows.values())), "boxes")
    return path


def load(config: Config, images: Sequence[Image], device: torch.device) -> Features:
    """The images' features, from wherever the settings say."""
    if not config.features and config.encoder != "boxes":
        return extract(make_encoder(config.encoder, config, device), images, config.skip_missing)
    path = Path(config.features) if config.features else _from_boxes(config)
    found = read_npy_folder(path, images) if path.is_dir() else read_npz(path)
    ids = {str(image.id): os.path.basename(image.path) for image in images}
    lacking = [f"id {name}: no feature in {path} for {file}" for name, file in ids.items() if name not in found.rows]
    report_problems(lacking, len(ids), config.skip_missing)
    if config.images:
        found.rows = {name: row for name, row in found.rows.items() if name in ids}
    return found


# For scripts written against earlier releases.

from encoders import (  # noqa: E402, F401
    CLIP_FRAMES,
    CLIP_STRIDE,
    FRAMES_PER_SECOND,
    IMAGENET,
    KINETICS,
    RESNETS,
    VIDEO_NETWORKS,
    ResNet,
    fitting_network,
    normalised,
)
from photos import MAX_PIXELS, centre, open_photo, read_photo  # noqa: E402, F401
