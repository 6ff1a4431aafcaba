"""A dataset made ready for training, with the checksums by which a run folder knows it again."""

import os
import zlib
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from base import digest, noted, say
from config import Trait
from data import PARTS, UNKNOWN, Dataset, Image, Task, facts_of, read_dataset
from evaluate import words
from models import DECODER_CLASSES
from ratt_captioning.files import file_checksums
from ratt_captioning.settings import Config, having, reads_rows
from ratt_captioning.storage.layouts import TaskSummary, TestImage
from ratt_captioning.vision import features
from ratt_captioning.vision.feature_files import Features
from train import TaskData


def read_with_features(config: Config, device: torch.device) -> tuple[Dataset, Features]:
    """Images without a feature must leave before the cap; otherwise only those within it need one."""
    loaded: list[Features] = []

    def usable(images: list[Image]) -> set[str]:
        DECODER_CLASSES[config.decoder].check(config, images)
        loaded.append(features.load(config, images, device, reads_rows(config)))
        return set(loaded[0].places)

    dataset = read_dataset(config, usable if config.skip_missing else None)
    if not loaded:
        usable(dataset.images())
    [found] = loaded
    dataset.tasks = [task.only(found.places) for task in dataset.tasks]  # a photo that is known to be corrupt
    return dataset, found


class Corpus:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.key = self.key_of(config)
        self.tasks = []
        said: list[str] = []
        with ExitStack() as stack:
            stack.callback(noted.reset, noted.set(said))
            dataset, found = read_with_features(config, device)
            features.add_likeness(found, features.paths_of(dataset.images()), config, device)
            for task in dataset.tasks:
                self.tasks.append(TaskData(task, partial(found.seen, device=device), config.min_count))
                _warn_of(self.tasks[-1], config.min_count)
        self.warnings = list(dict.fromkeys(said))
        self.is_own_data = config.dataset != "toy" and not facts_of(config.dataset).page
        unremembered: dict[str, Any] = {"drawn": {}, "subjects": {}, "checksums": {}}
        self.about = {"together": dataset.together, "notes": dataset.notes} | unremembered | dataset.remembered
        self.shape = found.shape
        self.rows, self.width = (1, *found.shape)[-2:]
        self.encoder, self.encoder_checksum, self.module = found.encoder, found.checksum, found.module
        self.checksums = [_checksums(task, found) for task in dataset.tasks]

    def identity(self) -> dict[str, Any]:
        return {
            "tasks": [task.name for task in self.tasks],
            "captions": [task.fingerprint for task in self.tasks],
            "features": [of_features for of_features, _ in self.checksums],
            "photos": [of_photos for _, of_photos in self.checksums],
            "tokens": [digest(task.train.tokens.vocabulary(min_count=1)) for task in self.tasks],  # NLTK's may change
        }

    @staticmethod
    def key_of(config: Config) -> list[Any]:
        """Runs that agree in this can share one corpus."""
        rows_for = [config.decoder, bool(config.neighbours)] if reads_rows(config) else []
        return [rows_for, *(getattr(config, name) for name in having(Trait.DATA | Trait.CORPUS))]

    def summary(self, task: TaskData) -> TaskSummary:
        """What a report needs, so that it can be made from the run folder alone."""
        photos = {image.id: image.path for image in task.test.images if os.path.exists(image.path)}
        test = [TestImage(id=i.id, photo=photos.get(i.id), captions=list(i.captions)) for i in task.test.images]
        counts = {part: len(getattr(task, part).images) for part in PARTS}
        summary = TaskSummary(fingerprint=task.fingerprint, images=counts, vocabulary=task.vocabulary, test=test)
        if self.is_own_data:
            trained = {words(caption) for group in task.train.captions for caption in group}
            summary["seen"] = float(np.mean([words(c) in trained for group in task.test.captions for c in group]))
        return summary


def _checksums(task: Task, found: Features) -> tuple[object, str]:
    """Of a task's features, and of its photos if it has any."""
    images = [image for part in PARTS for image in task.parts[part]]
    if found.weights:  # encoded again on another device, the same photos would differ in their last bits
        paths = [image.path for image in images]
        checksums = file_checksums(paths)
        return digest(found.weights, list(map(os.path.getsize, paths))), digest([checksums[path] for path in paths])
    if found.file:
        return digest([found.file.checksums[found.places[str(image.id)]] for image in images]), ""
    return [zlib.crc32(found.of(task.parts[part]).data) for part in PARTS], ""


def _warn_of(task: TaskData, min_count: int) -> None:
    if (unknown := np.mean(task.train.tokens.encoded(task.vocabulary) == UNKNOWN)) > 0.1:
        why = f"being seen under {min_count} times; lower --min-count to keep them"
        say(f"warning: {unknown:.0%} of the tokens of task {task.name!r} are unknown, {why}")
    if min(len(task.val.images), len(task.test.images)) == 1:
        say(f"warning: task {task.name!r} has a single val or test image, too few for a CIDEr")
