"""COCO's two kinds of annotation file."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ratt_captioning.datasets.tasks import Image
from ratt_captioning.errors import UserError
from ratt_captioning.files import expecting, read_json

_Record = dict[str, Any]


def coco_captions(path: Path, content: Any) -> tuple[dict[str, _Record], list[tuple[str, _Record]]]:
    """From a captions file: the images by id, and each annotation with its image's id."""
    with expecting(path, "a COCO captions file"):
        images = {str(image["id"]): image for image in content["images"]}
        annotations = [(str(annotation["image_id"]), annotation) for annotation in content.get("annotations", ())]
    if len(images) < len(content["images"]):
        raise UserError(f"{path}: two images have one id; give each its own")
    if unlisted := [name for name, _ in annotations if name not in images]:
        raise UserError(f"{path}: image {unlisted[0]} is captioned but not listed")
    return images, annotations


def read_coco_categories(path: Path) -> tuple[list[str], dict[str, set[str]]]:
    """The category names, and each image's. The polygons, nearly all of the file, are dropped while reading."""
    content = read_json(path, frozenset({"annotations", "categories", "image_id", "category_id", "id", "name"}))
    with expecting(path, "a COCO instances file"):
        names = {category["id"]: category["name"] for category in content["categories"]}
        found = defaultdict(set)
        for box in content["annotations"]:
            found[str(box["image_id"])].add(names[box["category_id"]])
    return list(names.values()), found


def read_coco_images(root: Path, part: str, categories: Mapping[str, set[str]]) -> list[Image]:
    """Every image that the annotations of `part`, such as val2014, list; in order of id."""
    path = root / "annotations" / f"{'image_info' if part == 'test2014' else 'captions'}_{part}.json"
    images, annotations = coco_captions(path, read_json(path))
    captions = defaultdict(list)
    folder = f"{root / part}{os.sep}"
    with expecting(path, "a COCO captions file"):
        for name, annotation in annotations:
            captions[name].append(annotation["caption"].strip())
        return sorted(
            Image(image["id"], folder + image["file_name"], captions[name], frozenset(categories.get(name, ())))
            for name, image in images.items()
        )
