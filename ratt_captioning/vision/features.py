"""The features of a dataset's images: from the cache, from an encoder, from a file, or from COCO's boxes."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image as PIL
from tqdm import tqdm

from base import UserError, digest, say, say_once, usable_cores, ways_out
from data import COCO, NOT_NPZ, Image, facts_of
from ratt_captioning.datasets.table import Spellings
from ratt_captioning.files import cache_folder, if_cache_allows, locked, stamp
from ratt_captioning.settings import Config, reads_rows
from ratt_captioning.storage.code import edits_in
from ratt_captioning.storage.older import photo_rules_of
from ratt_captioning.vision.encoders import Encoder, ResNet, weight_files
from ratt_captioning.vision.feature_files import RECIPE, Features, Gathered, read_npy_folder, read_npz, save_npz
from ratt_captioning.vision.photos import UNREADABLE

_Photos = Mapping[str, Any]  # paths and PIL images, by id
SHARD = 256  # photos per cache file: the most that an interrupted extraction does again


def make_encoder(name: str, config: Config, device: torch.device, rows: bool | None = None) -> Encoder:
    """Unless `rows` says otherwise, it gives rows if it has any and the decoder reads them."""
    encoder = _kind_of(name, config)(name, device, photo_rules_of(config))
    encoder.set_up(config, rows=reads_rows(config) if rows is None else rows)
    return encoder


def _kind_of(name: str, config: Config) -> type[Encoder]:
    """Each is imported here, so that a run's code has only its own."""
    if name == "boxes":
        raise UserError("box features come from COCO's annotations, so a run on them cannot read photos")
    if facts_of(config.dataset).is_video:
        from ratt_captioning.vision.video import Video

        return Video
    if name == "pixels":
        return Encoder
    if name.startswith("timm/") or name.endswith(".safetensors"):
        return ResNet
    with weight_files(name)[0].open("rb") as file:
        if b'"layer1.0.conv1.weight"' in file.read(1 << 20):  # its header names the weights
            return ResNet
    from ratt_captioning.vision import pretrained

    return pretrained.SmolVLMEncoder if pretrained.is_smolvlm(name) else pretrained.TransformersEncoder


def report_problems(problems: Sequence[str], total: int, skip: bool) -> None:
    if known := [problem for problem in problems if any(name in problem for name in COCO.corrupt_photos)]:
        say(f"note: COCO's own copy of a photo is known to be corrupt ({known[0]}); going on without it")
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
    pool = ThreadPoolExecutor(usable_cores() if encoder.reads_in_threads else 1)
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
    batch = 8 if encoder.device.type == "cpu" else 64
    shard = SHARD
    if encoder.is_slow:
        shard = batch = 8
    futures = read_ahead(encoder, paths)
    is_quiet = len(paths) < 50 or not encoder.shows_progress
    with tqdm(total=len(paths), desc="features", unit=" files", disable=is_quiet) as bar:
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


def _cached(folder: Path, path_of: dict[str, str]) -> Iterator[dict[str, np.ndarray]]:
    """Path -> feature for the keys that the cache has, a shard at a time. What a damaged one held is made again."""
    lacking = dict(path_of)
    for shard in sorted(folder.glob("*.npz")):
        found = {}
        with suppress(*NOT_NPZ), np.load(shard) as stored:
            if wanted := {key: place for place, key in enumerate(stored["ids"].tolist()) if key in lacking}:
                features = stored["features"][list(wanted.values())]
                found = dict(zip(map(lacking.pop, wanted), features, strict=True))
        if found:
            yield found


def _passing(
    step: Callable[[str], Any], paths: Sequence[str], total: int, problems: dict[str, str], skip_missing: bool
) -> dict[str, Any]:
    """Path -> the result of a quick step. A file that fails it stops all work, unless it may be skipped."""
    spellings = Spellings()
    results = {}
    for path in paths:
        try:
            results[path] = step(path)
        except UNREADABLE as error:
            problems[path] = reason(path, error)
            if isinstance(error, FileNotFoundError) and (meant := spellings.of(path)):
                problems[path] += f", but there is {meant[0]}, which has a suffix or encodes an accent another way"
    if len(problems) == total:
        how = ways_out("mend that", "name a table's folder of photos with --photos", "give ready ones with --features")
        raise UserError(f"none of the {total} images can be read (the first: {next(iter(problems.values()))}); {how}")
    if not skip_missing and any(Path(path).name not in COCO.corrupt_photos for path in problems):
        report_problems(list(problems.values()), total, skip=False)
    return results


def paths_of(images: Sequence[Image]) -> dict[str, str]:
    return {str(image.id): image.path for image in images}


def check_present(images: Sequence[Image], skip_missing: bool) -> None:
    """Comes before an encoder is made, which may download it."""
    paths = list(dict.fromkeys(image.path for image in images))
    _passing(os.stat, paths, len(paths), {}, skip_missing)


def gather(encoder: Encoder, paths: Sequence[str], into: Gathered, skip_missing: bool, use_cache: bool) -> None:
    """Add photos' features under their paths: from the cache where it has them, and from the encoder otherwise."""
    problems: dict[str, str] = {}
    passing = partial(_passing, total=len(paths), problems=problems, skip_missing=skip_missing)
    keys = passing(lambda path: hashlib.sha256(os.fsencode(stamp(path))).hexdigest()[:32], paths)
    edits = edits_in(__name__, type(encoder).__module__, folder="vision/")
    folder = cache_folder() / "features" / digest(RECIPE, edits, encoder.checksum, str(encoder.dtype))
    with ExitStack() as locks:
        if use_cache:
            with if_cache_allows():
                locks.enter_context(locked(folder / "lock"))  # one worker extracts, and the rest find it done
        for done in _cached(folder, {key: path for path, key in keys.items()}) if use_cache else ():
            into.add(list(done), np.stack(list(done.values())), encoder.name)
        if todo := [path for path in keys if path not in into.places]:
            encoder.load()
        for done in encode_all(encoder, list(passing(encoder.check, todo)), problems):
            ids = [keys[path] for path in done]
            if use_cache:
                with if_cache_allows():
                    save_npz(folder / f"{digest(ids)}.npz", ids, done.values(), encoder.name)
            into.add(list(done), np.stack(list(done.values())), encoder.name)
    report_problems([problems[p] for p in paths if p in problems], len(paths), skip_missing and bool(into.places))


@torch.no_grad()
def of_photos(encoder: Encoder, photos: _Photos, into: Gathered, skip_missing: bool, cached_from: int = 32) -> Features:
    """A few photos are not worth a file in the cache, which every later call opens."""
    sources = {name: photo if isinstance(photo, str) else f"\0{name}" for name, photo in photos.items()}
    if files := list(dict.fromkeys(photo for photo in photos.values() if isinstance(photo, str))):
        gather(encoder, files, into, skip_missing, use_cache=len(files) >= cached_from)
    for name, photo in photos.items():
        if not isinstance(photo, str):
            into.add([sources[name]], encoder.encode([encoder.read(photo)]).half().cpu().numpy(), encoder.name)
    places = {name: into.places[source] for name, source in sources.items() if source in into.places}
    made_by = dict(encoder=encoder.name, weights=encoder.checksum, checksum=encoder.checksum)
    return replace(into.whole(), places=places, module=type(encoder).__module__, **made_by)  # type: ignore[arg-type]


def add_likeness(found: Features, photos: _Photos, config: Config, device: torch.device) -> None:
    """A mean of rows finds poor neighbours, so --neighbour-encoder finds them if all the photos are at hand."""
    photos = {name: photo for name, photo in photos.items() if name in found.places}
    files = list(dict.fromkeys(photo for photo in photos.values() if isinstance(photo, str)))
    is_wanted = config.neighbour_encoder and config.neighbours and found.file and photos
    if not (is_wanted and all(map(os.path.isfile, files))):
        return
    try:
        encoder = _neighbour_encoder(config, device)
    except UserError as error:
        say_once(f"warning: neighbours are found by the mean of their rows, which is worse, since {error}")
        return
    found.likeness = of_photos(encoder, photos, Gathered(keeps_rows=False), skip_missing=False)


@lru_cache(maxsize=1)
def _neighbour_encoder(config: Config, device: torch.device) -> Encoder:
    encoder = make_encoder(config.neighbour_encoder, config, device, rows=False)
    encoder.load()
    return encoder


def load(config: Config, images: Sequence[Image], device: torch.device, keeps_rows: bool = False) -> Features:
    if not config.features and config.encoder != "boxes":
        check_present(images, config.skip_missing)
        encoder = make_encoder(config.encoder, config, device)
        return of_photos(encoder, paths_of(images), Gathered(keeps_rows), config.skip_missing, cached_from=0)
    if config.features:
        path = Path(config.features)
        found = read_npy_folder(path, images, keeps_rows) if path.is_dir() else read_npz(path, keeps_rows)
        if "encoder" in config.given_by_flags:  # it says where a decoder's model is now
            found.encoder = config.encoder or found.encoder
    elif keeps_rows:
        raise UserError(f"--decoder {config.decoder} reads rows, and box features have none; give another --encoder")
    else:
        from ratt_captioning.vision.boxes import box_features

        path = Path(config.data, "annotations")
        found = box_features(config)
    ids = {str(image.id): os.path.basename(image.path) for image in images}
    lacking = [f"id {name}: no feature in {path} for {file}" for name, file in ids.items() if name not in found.places]
    report_problems(lacking, len(ids), config.skip_missing)
    if config.images:
        found.places = {name: place for name, place in found.places.items() if name in ids}
    return found
