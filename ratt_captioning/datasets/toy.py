"""Draws the toy dataset: coloured shapes with captions, as real files in COCO's layout."""

import json
import os
import random
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageDraw

from base import digest
from ratt_captioning.errors import writing
from ratt_captioning.files import cache_folder, if_cache_allows

TASKS = {
    "blocks": ["square", "bar", "post"],
    "curves": ["ball", "ring", "dome"],
    "signs": ["cross", "arrow", "diamond"],
}
CATEGORIES = [name for names in TASKS.values() for name in names]
COLOURS = {"red": "#d62728", "green": "#2ca02c", "blue": "#1f4fd4", "yellow": "#f0d020"}
BACKGROUNDS = {"dark": "#202020", "light": "#e8e8e8"}
# The tasks share words but order them differently, which is what fine-tuning forgets.
SENTENCES = {
    "blocks": [
        "A {colour} {shape} stands on the {side} of a {ground} floor.",
        "There is a {colour} {shape} on the {side} of a {ground} floor.",
    ],
    "curves": [
        "On the {side} a {colour} {shape} floats in the {ground} sky.",
        "On the {side} one {colour} {shape} drifts in the {ground} sky.",
    ],
    "signs": [
        "The {ground} wall has a {shape} painted {colour} to the {side}.",
        "The {ground} wall shows a {shape} in {colour} to the {side}.",
    ],
}
IMAGES = {"train2014": 480, "val2014": 180, "test2014": 12}
SIZE = 64


def draw_shape(pen: ImageDraw.ImageDraw, shape: str, x: int, y: int, r: int, colour: str) -> None:
    box = (x - r, y - r, x + r, y + r)
    thin = r // 3
    if shape == "square":
        pen.rectangle(box, colour)
    if shape in ("bar", "cross"):
        pen.rectangle((x - r, y - thin, x + r, y + thin), colour)
    if shape in ("post", "cross"):
        pen.rectangle((x - thin, y - r, x + thin, y + r), colour)
    if shape == "ball":
        pen.ellipse(box, colour)
    if shape == "ring":
        pen.ellipse(box, outline=colour, width=thin)
    if shape == "dome":
        pen.pieslice(box, 180, 360, colour)
    if shape == "arrow":
        pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], colour)
    if shape == "diamond":
        pen.polygon([(x, y - r), (x + r, y), (x, y + r), (x - r, y)], colour)


def draw_image(number: int, path: Path) -> tuple[list[str], list[str]]:
    """Save one picture; return its captions and categories."""
    rng = random.Random(number)
    place = number % len(TASKS)
    task = list(TASKS)[place]
    shape = rng.choice(TASKS[task])
    side = rng.choice(["left", "right"])
    colour = rng.choice(list(COLOURS))
    ground = rng.choice(list(BACKGROUNDS))
    picture = Image.new("RGB", (SIZE, SIZE), BACKGROUNDS[ground])
    pen = ImageDraw.Draw(picture)
    x = 16 if side == "left" else 48
    y = (46, 18, 32)[place]
    draw_shape(pen, shape, x + rng.randint(-1, 1), y + rng.randint(-1, 1), 13, COLOURS[colour])
    categories = [shape]
    if place and rng.random() < 0.15:  # an earlier task's shape as well: here the splits differ
        categories.append(rng.choice(TASKS["blocks"]))
        draw_shape(pen, categories[1], SIZE - x, 56, 5, "#808080")
    picture.save(path, quality=90)
    facts = {"colour": colour, "shape": shape, "side": side, "ground": ground}
    return [rng.choice(SENTENCES[task]).format(**facts) for _ in range(5)], categories


def draw(root: Path) -> None:
    (root / "annotations").mkdir(parents=True)
    categories = [{"id": i, "name": name} for i, name in enumerate(CATEGORIES)]
    karpathy: list[dict[str, Any]] = []
    first = 0
    for part, size in IMAGES.items():
        (root / part).mkdir()
        images = []
        captions = []
        objects = []
        for number in range(first, first + size):
            name = f"COCO_{part}_{number:012d}.jpg"
            sentences, shapes = draw_image(number, root / part / name)
            images.append({"id": number, "file_name": name})
            captions += [{"image_id": number, "caption": sentence} for sentence in sentences]
            objects += [{"image_id": number, "category_id": CATEGORIES.index(s)} for s in shapes]
            if part != "test2014":
                split = "train" if part == "train2014" else ("val", "test", "restval")[number // 3 % 3]
                raw = [{"raw": sentence} for sentence in sentences]
                karpathy.append(dict(filepath=part, filename=name, cocoid=number, split=split, sentences=raw))
        first += size
        kinds = {"image_info": []} if part == "test2014" else {"captions": captions, "instances": objects}
        for kind, annotations in kinds.items():
            content = {"images": images, "annotations": annotations, "categories": categories}
            (root / "annotations" / f"{kind}_{part}.json").write_text(json.dumps(content))
    (root / "dataset_coco.json").write_text(json.dumps({"images": karpathy}))


def folder() -> Path:
    """The toy dataset in the cache, drawn the first time that this program needs it."""
    root = cache_folder() / "datasets" / f"toy-{digest(Path(__file__).read_text('utf-8'))[:8]}"
    if not os.path.isdir(root):
        with if_cache_allows(), writing(root):
            root.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".", dir=root.parent) as aside:
                draw(Path(aside, "toy"))
                with suppress(OSError):  # another process has drawn it meanwhile
                    Path(aside, "toy").rename(root)
    return root if os.path.isdir(root) else Path(_outside_the_cache().name)


@cache
def _outside_the_cache() -> TemporaryDirectory[str]:
    aside = TemporaryDirectory()
    draw(Path(aside.name))
    return aside
