"""`split`: each task's images and words, counted without features or torch."""

import os
from typing import Any

from config import Config
from data import read_dataset
from ratt_captioning.datasets.tasks import PARTS, Image


def count_tasks(config: Config) -> list[dict[str, Any]]:
    def usable(images: list[Image]) -> set[str]:
        from ratt_captioning.hardware import choose
        from ratt_captioning.vision import features

        if config.features or config.encoder == "boxes":
            return set(features.load(config, images, choose("cpu").device).places)
        absent = [f"{image.path}: no such file" for image in images if not os.path.exists(image.path)]
        features.report_problems(absent, len(images), skip=True)
        return {str(image.id) for image in images if os.path.exists(image.path)}

    return [
        {"name": task.name}
        | {part: len(task.parts[part]) for part in PARTS}
        | {"vocabulary": len(task.tokens.vocabulary(config.min_count))}
        for task in read_dataset(config, usable if config.skip_missing else None).tasks
    ]
