"""Which files show one photo, by their thumbnails and their captions.

A photo's look is a line of text that a run can keep: its thumbnail, a checksum of its captions, and their number.
"""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image as PIL

from base import digest, usable_cores
from data import Image
from ratt_captioning.files import for_each_file
from ratt_captioning.vision.photos import UNREADABLE, read_photo

_SIDE = 16
_COPIES = 0.96  # the least correlation of a resized or recompressed copy's thumbnail; other scenes stay below 0.92
_TINT = 10  # levels of 256, by which a copy's colours may differ
_CROWD = 12  # more photos than this that look alike are of one kind, as X-rays or scanned forms are
_CROPS = 0.35  # the least mean correlation of a photo's crops. Photos that share a stock sentence have about 0
_MOST_CROPS = 50
_AT_ONCE = 1024  # thumbnails that are all compared with each other
_TRIES = 8


def looks_of(images: Sequence[Image]) -> dict[str, str]:
    """By path, for the files that can be read."""
    captions = {image.path: sorted({caption.casefold() for caption in image.captions}) for image in images}
    thumbnails = for_each_file("thumbnails", list(captions), _thumbnails)
    return {path: f"{small} {digest(captions[path])[:10]} {len(captions[path])}" for path, small in thumbnails.items()}


def _thumbnails(paths: Sequence[str]) -> list[str]:
    def thumbnail(path: str) -> str:
        try:
            small = read_photo(path, at_least=8 * _SIDE).resize((_SIDE, _SIDE), PIL.Resampling.BILINEAR)
        except UNREADABLE:
            return ""
        grey, blue, red = small.convert("YCbCr").split()
        return base64.b64encode(grey.tobytes() + blue.reduce(4).tobytes() + red.reduce(4).tobytes()).decode()

    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(thumbnail, paths))


def same_photos(looks: Sequence[str]) -> list[list[int]]:
    """Sets of places in `looks`, each of one photo's copies or crops. They may overlap."""
    if not looks:
        return []
    thumbnails, captions = zip(*(look.split(" ", 1) for look in looks), strict=True)
    pixels = np.array([np.frombuffer(base64.b64decode(text), np.uint8) for text in thumbnails], np.float32)
    grey, colours = np.split(pixels, [_SIDE**2], axis=1)
    vectors = _unit(grey - grey.mean(1, keepdims=True))
    alike = _copies(vectors, np.arange(len(looks)), crowd=min(_CROWD, max(3, len(looks) // 4)))
    found = [places[agree].tolist() for places in alike for agree in _colours_agree(grey[places], colours[places])]
    departures = _unit(vectors - vectors.mean(0))
    by_captions = defaultdict(list)
    for place, key in enumerate(captions):
        by_captions[key].append(place)
    for key, places in by_captions.items():
        if 1 < len(places) <= _MOST_CROPS:
            correlations = (departures[places] @ departures[places].T)[np.triu_indices(len(places), 1)]
            is_no_stock = int(key.split()[1]) > 2
            found += [places] if is_no_stock or correlations.mean() > _CROPS else []
    return found


def _colours_agree(grey: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """For each pair. A thing in another colour is another thing, but a grey copy of the same brightness is a copy."""
    is_grey = abs(colours - 128).max(1) < _TINT / 2
    as_bright = abs(grey.mean(1)[:, None] - grey.mean(1)) < _TINT / 2
    return (abs(colours[:, None] - colours).max(2) < _TINT) | (as_bright & (is_grey | is_grey[:, None]))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-3)


def _copies(vectors: np.ndarray, places: np.ndarray, crowd: int) -> Iterator[np.ndarray]:
    """A crowd is compared again, by how each of its photos departs from their mean."""
    labels = _labels(vectors)
    order = labels.argsort(kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if 1 < len(rows) <= crowd:
            yield places[rows]
        elif len(rows) > crowd and (len(rows) < len(vectors) or abs(vectors.mean(0)).max() > 0.01):
            yield from _copies(_unit(vectors[rows] - vectors[rows].mean(0)), places[rows], crowd)


def _labels(vectors: np.ndarray) -> np.ndarray:
    """Equal for rows that a chain of high correlations joins. Each row is linked to its first match and its best."""
    rng = np.random.default_rng(0)
    links = []
    for _ in range(_TRIES if len(vectors) > _AT_ONCE else 1):
        for rows in _near_rows(vectors, np.arange(len(vectors)), rng):
            correlations = vectors[rows] @ vectors[rows].T
            np.fill_diagonal(correlations, 0)
            matches = correlations > _COPIES
            for other in (matches.argmax(1), correlations.argmax(1)):
                links.append(np.stack([rows, rows[other]])[:, matches.any(1)])
    pairs = np.concatenate(links, axis=1)
    labels = np.arange(len(vectors))
    while (labels[pairs[0]] != labels[pairs[1]]).any():
        np.minimum.at(labels, pairs.ravel(), labels[pairs[::-1]].ravel())
        labels = labels[labels]
    return labels


def _near_rows(vectors: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve the rows along random directions, which seldom parts two copies. So the time grows about as they do."""
    if len(rows) <= _AT_ONCE:
        yield rows
        return
    along = vectors[rows] @ rng.standard_normal(vectors.shape[1], np.float32)
    for half in np.array_split(rows[along.argsort()], 2):
        yield from _near_rows(vectors, half, rng)
