"""What the files that people share may hold: a checkpoint has no data, and a record only public examples."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from base import digest
from ratt_captioning.settings import INPUTS, shareable
from ratt_captioning.storage.layouts import Checkpoint, TestImage

PUBLIC = INPUTS / "public_images.txt"  # `image_checksum` of test images of the papers' datasets
_Content = dict[str, Any]


def parted(checkpoint: Checkpoint) -> tuple[_Content, _Content]:
    """The content of checkpoint.pt, and that of private_data.pt."""
    models = [checkpoint["model"], *checkpoint["others"]]
    first, *others = (model | _shareable(model) for model in models)
    kept_back = [{key: model[key] for key in _shareable(model)} for model in models]
    belongs_to = digest(checkpoint["record"])
    public = {"model": first, "others": others, "belongs_to": belongs_to}
    return public, {"models": kept_back, "record": checkpoint["record"], "belongs_to": belongs_to}


def _shareable(model: _Content) -> _Content:
    """The entries of `Captioner.saved` that hold data or paths, as checkpoint.pt has them.

    A strategy's memory stays only if its own hooks caption with it, and then without what replay keeps by task.
    """
    tasks = {head["name"] for head in model["heads"]}
    needed = {key: value for key, value in model["memory"].items() if key not in tasks}
    spellings = {task: tables | {"pairs": {}} for task, tables in model["spellings"].items()}
    return {
        "config": shareable(model["config"]),
        "encoder": shareable(model["encoder"]),
        "memory": {} if model["captions_as"] else needed,
        "neighbours": {},
        "spellings": json.loads(json.dumps(spellings, sort_keys=True)),  # their order would spell the first captions
        "held_out": [None for _ in tasks],
        "guesser": {},
    }


def rejoined(public: _Content, private: _Content | None) -> _Content:
    """The inverse of `parted`. Without its private part, a checkpoint has no `record`."""
    if not private:
        return public
    models = zip([public["model"], *public["others"]], private["models"], strict=True)
    first, *others = (model | kept_back for model, kept_back in models)
    return {"model": first, "others": others, "record": private["record"]}


def image_checksum(image: object, captions: Iterable[str]) -> str:
    """Of an id with its captions. Copies of a dataset differ in their case, punctuation and order."""
    return digest(str(image), sorted(re.sub(r"\W", "", caption.lower()) for caption in captions))[:10]


@cache
def _public_checksums() -> frozenset[str]:
    return frozenset(PUBLIC.read_text().split())


def is_public(image: TestImage) -> bool:
    """By its captions, since a user's own data may have a public dataset's layout, names and ids."""
    return image_checksum(image["id"], image["captions"]) in _public_checksums()


def drawn_as_examples(images: Sequence[TestImage]) -> list[int]:
    """The places of test images, in the order in which every run shows them: public ones first, and by checksum."""
    checksums = [image_checksum(image["id"], image["captions"]) for image in images]
    return sorted(range(len(images)), key=lambda place: (checksums[place] not in _public_checksums(), checksums[place]))
