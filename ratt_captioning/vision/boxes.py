"""`--encoder boxes`: features from COCO's annotated boxes, with no photo."""

import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from base import UserError, digest, expecting, read_json
from data import coco_file
from ratt_captioning.files import cache_folder, cached, stamp
from ratt_captioning.settings import Config
from ratt_captioning.storage.code import edits_in
from ratt_captioning.vision.feature_files import RECIPE, Features, read_npz, save_npz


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
                    fault = f"has the box {box['bbox']}; a box is [x, y, width, height], and no size may be negative"
                    raise UserError(f"{path}: image {box['image_id']}, of {width}×{height} pixels, {fault}")
                x, y, w, h = box["bbox"]
                size = 2 * math.sqrt(w * h / (width * height))
                centre = (x + w / 2) / width, (y + h / 2) / height
                found[box["image_id"], place[box["category_id"]]].append((size, *centre))
    rows = {str(image): np.zeros((len(place), 4), np.float16) for image in sizes}
    for (image, category), boxes in found.items():
        rows[str(image)][category] = math.log2(1 + len(boxes)), *max(boxes)
    return rows


def box_features(config: Config) -> Features:
    if config.dataset != "coco":
        raise UserError("--encoder boxes reads COCO's instance files, so it needs --dataset coco")
    sources = [coco_file(Path(config.data), f"instances_{part}2014") for part in ("train", "val")]
    edits = edits_in(__name__, folder="vision/")
    path = cache_folder() / "features" / f"boxes-{digest(RECIPE, *map(stamp, sources), *edits)}.npz"

    def make() -> Features:
        rows = {image: row.flatten() for source in sources for image, row in _box_rows(source).items()}
        return Features({str(image): row for row, image in enumerate(rows)}, np.stack(list(rows.values())), "boxes")

    found = cached(path, make, lambda to, new: save_npz(to, list(new.places), new.matrix, new.encoder), read_npz)
    return replace(found, module=__name__)
