"""`split` and `features`: a dataset's counts, and its features as a file. Counting needs no torch."""

import os
from pathlib import Path
from typing import Any

from base import UserError
from data import PARTS, Image, Task, read_dataset
from ratt_captioning.files import check_replaceable
from ratt_captioning.settings import Config


def counts_of(task: Task, min_count: int) -> dict[str, Any]:
    images = {part: len(task.parts[part]) for part in PARTS}
    return {"name": task.name, **images, "vocabulary": len(task.tokens.vocabulary(min_count))}


def tasks_of(config: Config) -> list[Task]:
    """As a run would have them, but without encoding any photo."""

    def usable(images: list[Image]) -> set[str]:
        from fast import choose
        from ratt_captioning.vision import features

        if config.features or config.encoder == "boxes":
            return set(features.load(config, images, choose("cpu").device).places)
        absent = [f"{image.path}: no such file" for image in images if not os.path.exists(image.path)]
        features.report_problems(absent, len(images), skip=True)
        return {str(image.id) for image in images if os.path.exists(image.path)}

    return read_dataset(config, usable if config.skip_missing else None).tasks


def export_features(config: Config, out: Path) -> str:
    """Return a line on what was written."""
    from fast import choose
    from ratt_captioning.training.corpus import read_with_features
    from ratt_captioning.vision.feature_files import save_npz

    if out.is_dir() or (config.data and out.resolve().is_relative_to(config.data)):
        raise UserError("--out must name a file outside --data, which is never written to")
    check_replaceable(out, {"format.npy", "ids.npy", "features.npy", "encoder.npy"})
    dataset, found = read_with_features(config, choose(config.device).device)
    each = (found.file.read(place) if found.file else found.matrix[place] for place in found.places.values())
    save_npz(out, list(found.places), each, found.encoder, found.checksum)
    numbers = " × ".join(map(str, found.shape))
    return f"{out}: {len(found.places)} images of {len(dataset.tasks)} task(s), {numbers} numbers each"
