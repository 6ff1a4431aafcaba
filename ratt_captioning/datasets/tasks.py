"""What every reader of a dataset returns, and the cleaning that all of them do first."""

import csv
import re
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from config import Config
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import digest, read_text
from ratt_captioning.rules import TODAY, Rules
from ratt_captioning.storage.older import rules_of
from ratt_captioning.text import Tokens, check_length, is_blank, overlong, without_markers

PARTS = ("train", "val", "test")
PART_NAMES = {  # as datasets call them
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
MAX_NAME = 60  # characters in a task's name, which becomes a file name


class Image(NamedTuple):
    id: int | str
    path: str
    captions: Sequence[str] = ()
    categories: frozenset[str] = frozenset()


Parts = dict[str, list[Image]]


@dataclass
class Task:
    name: str
    parts: Parts  # "train", "val" and "test"
    rules: Rules = TODAY

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens.of([image.captions for image in self.parts["train"]], self.rules)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tasks with the same captions in the same parts, wherever their files lie."""
        return digest([[image.captions for image in self.parts[part]] for part in PARTS])

    def only(self, ids: Container[str]) -> "Task":
        parts = {part: [image for image in self.parts[part] if str(image.id) in ids] for part in PARTS}
        return self if parts == self.parts else Task(self.name, parts, self.rules)


@dataclass
class Dataset:
    tasks: list[Task]
    together: dict[str, dict[str, int]] = field(default_factory=dict)  # images per category pair
    notes: list[str] = field(default_factory=list)  # how it departs from the published data
    # For a table, what later runs must know: the part of each path, "group NAME" and "photo CHECKSUM" so far,
    assigned: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)  # and the content of each path in the earlier runs

    def images(self) -> list[Image]:
        return [image for task in self.tasks for part in PARTS for image in task.parts[part]]


def listed_ids(config: Config) -> set[str]:
    """The ids in --images: one a line, or numbers with spaces or commas between them."""
    lines = [line.strip() for line in read_text(Path(config.images)).splitlines() if line.strip()]
    ids: list[str] = []
    for line in _without_index(lines, config.images):
        ids += re.findall(r"\d+", line) if re.fullmatch(r"[\d\s,]+", line) else [line]
    return {re.sub(r"^(\d+)\.0$", r"\1", name) for name in ids}  # pandas writes 42.0 in a column that had a gap


def _without_index(lines: list[str], source: str) -> list[str]:
    """pandas writes its index before each id, under an empty heading or, with no header, counting from 0."""
    rows = [_cells(line) for line in lines]
    has_header = any(row[0] == "" and any(row) for row in rows)
    numbered = [row for row in rows if row[0].isdecimal()]
    are_pairs = bool(numbered) and all(len(row) == 2 for row in numbered)
    counts_up = len(numbered) > 1 and [int(row[0]) for row in numbered] == list(range(len(numbered)))
    below_header = rows[rows.index(numbered[0]) :] if numbered else []
    if are_pairs and (has_header or counts_up) and numbered == list(filter(any, below_header)):
        return [name for _, name in numbered]
    are_two_columns = are_pairs and len(numbered) > 2 and all(name.isdecimal() for _, name in numbered)
    if has_header or are_two_columns:
        raise UserError(f"{source} has several columns, and one may be an index; write one id a line")
    return lines


def _cells(line: str) -> list[str]:
    if separator := re.search("[,;]", line):
        return [cell.strip() for cell in next(csv.reader([line.rstrip(",;") or '""'], delimiter=separator[0]))]
    return line.split(maxsplit=1)


def cleaned(groups: Parts, config: Config, source: str) -> Parts:
    """What every reader does before it splits its images. `source` has {} for a group's name."""
    if config.images:
        listed = listed_ids(config)
        every = [str(image.id) for images in groups.values() for image in images]
        if listed.isdisjoint(every):
            raise UserError(f"{config.images} names none of the images; write one id a line, such as {every[:1]}")
        if unknown := listed.difference(every):
            say(f"warning: {config.images}: {len(unknown)} id(s) name no image (the first: {min(unknown)[:60]!r})")
        groups = {name: [image for image in images if str(image.id) in listed] for name, images in groups.items()}
    rules = rules_of(config)
    kept = {}
    for name, images in groups.items():
        where = source.replace("{}", name)
        if rules.drops_markers:
            bare = [image._replace(captions=list(map(without_markers, image.captions))) for image in images]
            if bare != images:
                say(f"{where}: dropped markers such as <start> and <end>; the model adds its own")
            images = bare
        if config.skip_missing:
            images = _without_overlong(images, where)
        kept[name] = with_captions(images, where, rules)
    return kept


def _without_overlong(images: list[Image], source: str) -> list[Image]:
    if not (long := [image.id for image in images for caption in image.captions if overlong(caption)]):
        return images
    say(f"{source}: left out {len(long)} caption(s) that are too long (the first: of image {long[0]})")
    return [image._replace(captions=[c for c in image.captions if not overlong(c)]) for image in images]


def with_captions(images: list[Image], source: object, rules: Rules = TODAY) -> list[Image]:
    """Check the captions' lengths; count and leave out blank ones, and images that have none."""
    kept = []
    bare = []  # the ids of images with no caption
    blank = 0
    for image in images:
        captions = [caption for caption in image.captions if not is_blank(caption, rules)]
        blank += len(image.captions) - len(captions)
        for caption in captions:
            check_length(caption, f"{source}, image {image.id}")
        if captions:
            kept.append(Image(image.id, image.path, captions, image.categories))
        else:
            bare.append(image.id)
    if blank:
        say(f"{source}: left out {blank} blank caption(s)")
    if bare:
        say(f"{source}: left out {len(bare)} image(s) with no caption (the first: {bare[0]})")
    return kept


def check_task_name(name: str, earlier: Collection[str], where: str) -> None:
    if not 0 < len(name) <= MAX_NAME:
        raise UserError(f"{where}: a task's name must have 1 to {MAX_NAME} characters")
    for other in earlier:
        if other.casefold() == name.casefold():
            raise UserError(
                f"{where}: the tasks {other!r} and {name!r} differ only in case or spacing; "
                "spell them alike, or rename one"
            )
