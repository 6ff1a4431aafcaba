"""A dataset made ready for training: features on the device, references counted once."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import Config
from data import facts_of, read_dataset
from evaluate import References, bleu
from ratt_captioning.datasets.earlier import remembered
from ratt_captioning.datasets.tasks import PARTS, Dataset, Image, Task
from ratt_captioning.declaring import Trait
from ratt_captioning.errors import noting, say
from ratt_captioning.files import digest, file_checksums
from ratt_captioning.methods import vlm  # noqa: F401 (its class adds itself to NETWORKS)
from ratt_captioning.methods.authors import RECIPES
from ratt_captioning.methods.networks import NETWORKS
from ratt_captioning.resolving import having, reads_rows
from ratt_captioning.rules import TODAY, Rules
from ratt_captioning.scoring.treebank import words
from ratt_captioning.storage.layouts import TaskSummary, TestImage
from ratt_captioning.text import UNKNOWN, Tokens, written_tokens
from ratt_captioning.vision import features
from ratt_captioning.vision.feature_files import Features
from ratt_captioning.vision.rows import Seen, means_of


@dataclass
class Part:
    """The training, validation or test images of one task."""

    images: list[Image]
    features: Seen
    rules: Rules = TODAY
    rewritten: dict[int | None, References] = field(default_factory=dict)  # for `Bleu_4_paper`, by how many are kept

    @property
    def captions(self) -> list[Sequence[str]]:
        return [image.captions for image in self.images]

    @property
    def means(self) -> Tensor:
        return means_of(self.features)

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens.of(self.captions, self.rules)

    @cached_property
    def references(self) -> References:
        return References.of(self.captions)

    def bleu_4(self, captions: Sequence[str]) -> float:
        return float(bleu(self.references.bleu_counts([words(caption) for caption in captions]))[3])


class TaskData:
    def __init__(self, task: Task, found: Features, config: Config, device: torch.device) -> None:
        self.name = task.name
        self.fingerprint = task.fingerprint
        self.feature_checksum: object
        self.photo_checksum = ""
        if found.weights:  # encoded again on another device, the same photos would differ in their last bits
            paths = [image.path for part in PARTS for image in task.parts[part]]
            self.feature_checksum = digest(found.weights, list(map(os.path.getsize, paths)))
            self.photo_checksum = digest(file_checksums(paths))
        elif found.file:
            places = [found.places[str(image.id)] for part in PARTS for image in task.parts[part]]
            self.feature_checksum = digest([found.file.checksums[place] for place in places])
        else:
            self.feature_checksum = [zlib.crc32(found.of(task.parts[part]).data) for part in PARTS]
        self.train, self.val, self.test = (
            Part(images, found.seen((image.id for image in images), device), rules=task.rules)
            for images in (task.parts[part] for part in PARTS)
        )
        self.train.tokens = task.tokens  # the annotation cache has them ready
        self.vocabulary = task.tokens.vocabulary(config.min_count)
        self.is_own_data = config.dataset != "toy" and not facts_of(config.dataset).published_size
        unknown = float(np.mean(task.tokens.encoded(self.vocabulary) == UNKNOWN))
        if unknown > 0.1:
            say(
                f"warning: {unknown:.0%} of the tokens of task {self.name!r} are unknown, being seen under "
                f"{config.min_count} times; lower --min-count to keep them"
            )
        if min(len(self.val.images), len(self.test.images)) == 1:
            say(f"warning: task {self.name!r} has a single val or test image, too few for a CIDEr")

    def paper_bleu_4(self, part: Part, captions: Sequence[str], recipe: str = "ours") -> float:
        """BLEU-4 as the RATT authors computed it."""
        count = RECIPES[recipe].references
        if count not in part.rewritten:
            kept = [group[:count] for group in part.captions]
            part.rewritten[count] = References.as_authors(kept, self.vocabulary, part.rules)
        return float(
            bleu(part.rewritten[count].bleu_counts([written_tokens(caption, part.rules) for caption in captions]))[3]
        )

    def scores(self, part: Part, captions: Sequence[str], recipe: str = "ours") -> dict[str, float]:
        usual = part.references.scores([words(caption) for caption in captions])
        return usual | {"Bleu_4_paper": self.paper_bleu_4(part, captions, recipe)}

    def summary(self) -> TaskSummary:
        """What a report needs, so that it can be made from the run folder alone."""
        test = [
            TestImage(id=i.id, photo=i.path if os.path.exists(i.path) else None, captions=list(i.captions))
            for i in self.test.images
        ]
        counts = {part: len(getattr(self, part).images) for part in PARTS}
        summary = TaskSummary(fingerprint=self.fingerprint, images=counts, vocabulary=self.vocabulary, test=test)
        if self.is_own_data:
            trained = {words(caption) for group in self.train.captions for caption in group}
            summary["seen"] = float(np.mean([words(c) in trained for group in self.test.captions for c in group]))
        return summary


def read_with_features(config: Config, device: torch.device) -> tuple[Dataset, Features]:
    """Images without a feature must leave before the cap; otherwise only those within it need one."""
    loaded: list[Features] = []

    def usable(images: list[Image]) -> set[str]:
        if config.decoder in NETWORKS:
            NETWORKS[config.decoder].check(config, images)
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
        with noting() as said:
            dataset, found = read_with_features(config, device)
            self.tasks = [TaskData(task, found, config, device) for task in dataset.tasks]
        self.warnings = list(dict.fromkeys(said))
        self.about = {"together": dataset.together, "notes": dataset.notes, **remembered(dataset)}
        self.shape = found.shape
        self.rows, self.width = (1, *found.shape)[-2:]
        self.encoder = found.encoder
        self.encoder_checksum = found.checksum

    def identity(self) -> dict[str, Any]:
        return {
            "tasks": [task.name for task in self.tasks],
            "captions": [task.fingerprint for task in self.tasks],
            "features": [task.feature_checksum for task in self.tasks],
            "photos": [task.photo_checksum for task in self.tasks],
            "tokens": [digest(task.train.tokens.vocabulary(min_count=1)) for task in self.tasks],  # NLTK's may change
        }

    @staticmethod
    def key_of(config: Config) -> list[Any]:
        """Runs that agree in this can share one corpus."""
        rows_for = config.decoder if reads_rows(config) else ""
        return [rows_for, *(getattr(config, name) for name in having(Trait.DATA | Trait.CORPUS))]
