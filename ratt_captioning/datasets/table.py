"""`--dataset table`: from a user's rows, which rows.py reads, to tasks with their three parts."""

import os
import posixpath
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from config import Config
from ratt_captioning.datasets.rows import Columns, Sheet, captions_in, plain_name, read_sheet, text_in
from ratt_captioning.datasets.tasks import (
    PART_NAMES,
    PARTS,
    Dataset,
    Image,
    Parts,
    Task,
    check_task_name,
    clean,
    cleaned,
)
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import Spellings, file_checksum, seed_for
from ratt_captioning.rules import Rules
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.older import rules_of
from ratt_captioning.text import check_length


def read_table(path: Path, config: Config) -> Dataset:
    found = _Rows(path, config)
    if not found.captions:
        raise UserError(f"{path} has no rows below its header")
    tasks = cleaned(found.tasks(), config, f"{path.name}, task '{{}}'")
    for name, images in tasks.items():
        if len(images) < len(PARTS):
            count = f"task {name!r} has {len(images)} image(s) with a caption"
            raise UserError(f"{found.first_row[name]}: {count}, and needs at least 3; is its name misspelt?")
    every = [image for images in tasks.values() for image in images]
    drawn = _earlier_parts(config, every)
    if crossing := [photo for photo, part in found.given.items() if drawn.get(photo, part) != part]:
        first = f"{crossing[0]}, {drawn[crossing[0]]} there and {found.given[crossing[0]]} here"
        count = f"{len(crossing)} photo(s) are in other parts than in {config.from_}"
        say(f"warning: {count}, which inflates scores (the first: {first})")
    originals = _originals(every, found.given) if found.rules.copies_together else {}
    split = [Task(name, _draw_parts(name, images, drawn, found.given, originals)) for name, images in tasks.items()]
    return Dataset(split, drawn=drawn)


# From cells to images.


@dataclass
class _Rows:
    """What a table's rows say."""

    path: Path
    config: Config
    captions: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # task -> image -> captions
    photos: dict[str, str] = field(default_factory=dict)  # image -> its file
    first_row: dict[str, str] = field(default_factory=dict)  # of each task
    given: dict[str, str] = field(default_factory=dict)  # file -> the part that the table gives it

    def __post_init__(self) -> None:
        self.rules = rules_of(self.config)
        sheet = read_sheet(self.path, self.config.encoding, self.config.columns)
        columns = _roles(self.path, sheet, self.rules)
        self.folder = Path(self.config.photos or (self.path if self.path.is_dir() else self.path.parent))
        self.spellings = Spellings()
        names = {}
        for where, cells in sheet.rows.items():
            names[where] = {role: text_in(cells[at[0]], where) for role, at in columns.items() if role != "caption"}
        folders = defaultdict(set)
        for row in names.values():
            folders[row["image"]].add(row.get("folder"))
        self.names_repeat = any(len(own) > 1 for own in folders.values())
        lists_of_words = []
        for where, cells in sheet.rows.items():
            texts = [text for at in columns["caption"] for text in captions_in(cells[at], where, self.rules)]
            if len(columns["caption"]) > 1:  # a row need not fill them all
                texts = [text for text in texts if text.strip()]
            self._add(where, {"task": "all"} | names[where], texts or [""])
            if len(texts) > 2 and all(len(text.split()) == 1 for text in texts):
                lists_of_words.append(where)
        if lists_of_words:
            say(
                f"warning: {lists_of_words[0]}: each of its captions is one word, as in {len(lists_of_words) - 1} more "
                "row(s); if a list holds the words of one caption, join them with spaces"
            )

    def _add(self, where: str, row: Mapping[str, str], captions: Sequence[str]) -> None:
        for role in ("image", "task"):
            if not row[role].strip():
                raise UserError(f"{where}: the {role} is empty; every row needs one")
        task = clean(row["task"])
        if task not in self.captions:
            check_task_name(task, self.captions, where)
            self.first_row[task] = where
        image = self._image(where, row)
        for caption in captions:
            check_length(caption, where)
            self.captions.setdefault(task, {}).setdefault(image, []).append(" ".join(caption.split()))
        if "split" in row:
            part = PART_NAMES.get(clean(row["split"]).casefold())
            if not part:
                raise UserError(f"{where}: the split {row['split']!r} is not train, val or test")
            if (above := self.given.setdefault(self.photos[image], part)) != part:
                raise UserError(f"{where}: {image} is in {part} here and in {above} above")

    def _image(self, where: str, row: Mapping[str, str]) -> str:
        """The image's id: its name as the table gives it, with its folder if that alone tells it from another."""
        name = _as_path(row["image"])
        folder = _as_path(row.get("folder", ""))
        whole = folder if posixpath.basename(folder) == name else posixpath.normpath(posixpath.join(folder, name))
        image = whole if self.names_repeat else name
        if image not in self.photos:
            places = [os.path.normpath(self.folder / one) for one in dict.fromkeys([whole, image])]
            fitting = [place for place in places if os.path.isfile(place)][:1]
            if not fitting and self.rules.other_spellings:
                fitting = self.spellings.of(places[0])
            if len(fitting) > 1:
                raise UserError(f"{where}: {image} fits both {fitting[0]} and {fitting[1]}; write its whole name")
            self.photos[image] = (fitting or places)[0]
        return image

    def tasks(self) -> dict[str, list[Image]]:
        return {
            task: [Image(image, self.photos[image], own[image]) for image in sorted(own)]
            for task, own in self.captions.items()
        }


def _as_path(cell: str) -> str:
    return posixpath.normpath(cell.strip().replace("\\", "/"))


def _roles(path: Path, sheet: Sheet, rules: Rules) -> Columns:
    """The sheet's columns, with a split column of any name, and Karpathy's `filepath` as the folder of `filename`."""
    header = sheet.header
    columns = dict(sheet.columns)
    if not rules.several_caption_columns and "caption" in header:
        columns["caption"] = [header.index("caption")]
    others = [place for place in range(len(header)) if not any(place in places for places in columns.values())]
    for place in list(others):
        parts = sum(clean(str(cells[place])[:20]).casefold() in PART_NAMES for cells in sheet.rows.values())
        names = plain_name(header[place]), plain_name(header[columns["image"][0]])
        if rules.split_of_any_name and "split" not in columns and 2 * parts > len(sheet.rows):
            columns["split"] = [others.pop(others.index(place))]
        elif rules.folder_column and names == ("filepath", "filename"):
            columns["folder"] = [others.pop(others.index(place))]
    columns = {role: places for role, places in columns.items() if places}  # --columns may leave a role out
    if unread := [header[place] for place in others if header[place]]:
        read = ", ".join(f"{'+'.join(header[i] for i in places)} as the {role}" for role, places in columns.items())
        say(f"{path.name}: reading {read}; passing over {', '.join(unread)}")
    return columns


# From images to parts.


def _originals(images: Sequence[Image], given: Mapping[str, str]) -> dict[str, str]:
    """For each byte-equal copy of a photo, the first such file. Copies that the table's own split parts are named."""
    by_size = defaultdict(list)
    for path in dict.fromkeys(image.path for image in images):
        if os.path.isfile(path) and (size := os.path.getsize(path)):
            by_size[size].append(path)
    by_content = defaultdict(list)
    for path in (path for paths in by_size.values() if len(paths) > 1 for path in paths):
        by_content[file_checksum(path)].append(path)

    originals = {}
    parted = []
    for paths in by_content.values():
        firsts: dict[str | None, str] = {}  # by the part that the table gives
        for path in paths:
            if (first := firsts.setdefault(given.get(path), path)) != path:
                originals[path] = first
        if len(firsts) > 1:
            parted.append(" and ".join(f"{path} in {part}" for part, path in firsts.items()))
    if originals:
        copy, original = next(iter(originals.items()))
        say(
            f"{len(originals)} photo(s) are copies, and stay in their original's part (the first: {copy} of {original})"
        )
    if parted:
        say(f"warning: the table's split parts copies of {len(parted)} photo(s), which inflates scores ({parted[0]})")
    return originals


def _earlier_parts(config: Config, images: Sequence[Image]) -> dict[str, str]:
    """Path -> part, for the photos of the run that --from names, and for their copies among `images`.

    A copy has the same content or, where one of the two files is not there, the same place below its folder.
    """
    if not config.from_:
        return {}
    drawn: dict[str, str] = RunFolder(config.from_).read("data.json")["drawn"]
    by_content = {file_checksum(path): part for path, part in drawn.items() if os.path.isfile(path)}
    by_name = defaultdict(list)
    for path in drawn:
        by_name[os.path.basename(path)].append(path)
    copies = {}
    for image in (image for image in images if drawn and image.path not in drawn):
        is_here = os.path.isfile(image.path)
        place = os.sep + os.path.normpath(str(image.id))
        namesakes = [old for old in by_name[os.path.basename(image.path)] if old.endswith(place)]
        unchecked = [old for old in namesakes if not (is_here and os.path.isfile(old))]
        if is_here and (part := by_content.get(file_checksum(image.path))):
            copies[image.path] = part
        elif unchecked:
            copies[image.path] = drawn[unchecked[0]]
    return drawn | copies


def _draw_parts(
    name: str, images: Sequence[Image], drawn: dict[str, str], given: Mapping[str, str], originals: Mapping[str, str]
) -> Parts:
    """Split a task's images, adding to `drawn`. A photo that an earlier task has keeps its part, and so does a copy."""
    photos = list(dict.fromkeys(originals.get(image.path, image.path) for image in images))
    new = [photo for photo in photos if photo not in drawn]
    drawn |= {photo: given.get(photo) or drawn.get(photo, "train") for photo in photos}
    present = {drawn[photo] for photo in photos} if given else set()
    lacking = [part for part in ("test", "val") if part not in present]
    pool = [photo for photo in new if drawn[photo] == "train"]
    random.Random(seed_for("split", name)).shuffle(pool)
    tenth = max(1, round(len(pool) / 10)) if len(pool) > len(lacking) else 0
    for place, part in enumerate(lacking):
        drawn |= dict.fromkeys(pool[place * tenth : (place + 1) * tenth], part)
        if given and tenth:
            say(f"task {name!r} has no {part} images in the table, so {tenth} of its training images become those")
    drawn |= {image.path: drawn[originals[image.path]] for image in images if image.path in originals}
    return {part: [image for image in images if drawn[image.path] == part] for part in PARTS}
