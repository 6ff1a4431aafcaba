"""Annotation files to tasks: the splits, then a reader for each dataset. Imports no torch.

The rest of the data's way is in text.py (words), features.py (photos to vectors) and corpus.py (both, on the device).
"""

import ast
import csv
import io
import os
import pickle
import posixpath
import random
import re
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

import text
import toy
from config import Config
from files import (
    UserError,
    _checksum,
    cache_folder,
    decode,
    digest,
    nearest,
    read_json,
    read_text,
    say,
    seed_for,
    stamp,
    write_whole,
)
from runs import RunFolder
from text import Tokens, check_length, warn_if_unspaced, without_markers

COCO_TASKS = {  # RATT supplement, §1.3
    "transport": ["bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"],
    "animals": ["bird", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"],
    "sports": ["snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard",
               "surfboard", "tennis racket"],
    "food": ["banana", "apple", "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza",
             "donut", "cake"],
    "interior": ["chair", "couch", "potted plant", "bed", "toilet", "tv", "laptop", "mouse", "remote",
                 "keyboard", "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator"],
}  # fmt: skip
FLICKR30K_TASKS = {name: [name] for name in ("scene", "animals", "vehicles", "instruments")}  # §1.4
FLICKR30K_CAP = {"train": 7000, "val": 250, "test": 250}
PARTS = ("train", "val", "test")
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
    rules: int = text.TOKENS

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens.of([image.captions for image in self.parts["train"]], self.rules)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tasks with the same captions in the same parts, wherever their files lie."""
        return digest([[image.captions for image in self.parts[part]] for part in PARTS])

    def _only(self, ids: Container[str]) -> "Task":
        parts = {part: [image for image in self.parts[part] if str(image.id) in ids] for part in PARTS}
        return self if parts == self.parts else Task(self.name, parts, self.rules)


@dataclass
class Dataset:
    tasks: list[Task]
    together: dict[str, dict[str, int]] = field(default_factory=dict)  # images per category pair
    notes: list[str] = field(default_factory=list)  # how it departs from the published data
    drawn: dict[str, str] = field(default_factory=dict)  # a table's photos -> their parts, for later tasks

    def images(self) -> list[Image]:
        return [image for task in self.tasks for part in PARTS for image in task.parts[part]]


def disjoint(categories: Collection[str], tasks: Mapping[str, Sequence[str]]) -> str | None:
    """The one task that has a category of the image; none if there are several (eq. 1)."""
    candidates = [name for name, own in tasks.items() if not set(categories).isdisjoint(own)]
    return candidates[0] if len(candidates) == 1 else None


def incremental(categories: Collection[str], tasks: Mapping[str, Sequence[str]]) -> str | None:
    """The last task that has a category of the image (eq. 2)."""
    candidates = [name for name, own in tasks.items() if not set(categories).isdisjoint(own)]
    return candidates[-1] if candidates else None


def read_dataset(config: Config, usable: Callable[[list[Image]], set[str]] | None = None) -> Dataset:
    """The tasks that the settings describe. `usable` gives the ids that --skip-missing keeps."""
    root = Path(config.data) if config.data else toy.folder()
    if not root.exists():
        how = f", or fetch it with `ratt.py download --dataset {config.dataset}`"
        known = config.dataset in ("coco", "flickr30k")
        raise UserError(f"{root} does not exist; name the data with --data{how if known else ''}")
    dataset = READERS[config.dataset](root, config)
    for task in dataset.tasks:
        task.rules = config.tokens
    if config.images:  # our readers have done so before any split; a user's may not have
        listed = _listed(config)
        dataset.tasks = [task._only(listed) for task in dataset.tasks]
    if config.order:
        dataset.tasks = _ordered(dataset.tasks, config.order)
    if usable:
        kept = usable(dataset.images())
        dataset.tasks = [task._only(kept) for task in dataset.tasks]
    for task, part in product(dataset.tasks, PARTS):
        images = task.parts[part]
        if not images:
            why = " that can be read" if usable else ""
            raise UserError(f"task {task.name!r} has no {part} images{why}; it needs train, val and test images")
        if config.dataset == "flickr30k" and config.split != "karpathy":
            rng = random.Random(seed_for("cap", task.name, part))
            drawn = rng.sample(range(len(images)), min(len(images), FLICKR30K_CAP[part]))
            task.parts[part] = [images[i] for i in sorted(drawn)]
    return dataset


def _ordered(tasks: Sequence[Task], order: str) -> list[Task]:
    """Only the order of learning changes: each task keeps its images, also under the incremental split."""
    by_name = {task.name.casefold(): task for task in tasks}
    names = [clean(name).casefold() for name in next(csv.reader([clean(order)], skipinitialspace=True))]
    if sorted(names) != sorted(by_name):
        raise UserError(f"--order {order}: name each task once; they are {', '.join(task.name for task in tasks)}")
    return [by_name[name] for name in names]


def _listed(config: Config) -> set[str]:
    """The ids in --images: one a line, or numbers with spaces or commas between them."""
    lines = filter(None, map(str.strip, read_text(Path(config.images)).splitlines()))
    return {
        name for line in lines for name in (re.findall(r"\d+", line) if re.fullmatch(r"[\d\s,]+", line) else [line])
    }


def _cleaned(groups: Parts, config: Config, source: str) -> Parts:
    """What every reader does before it splits its images. `source` has {} for a group's name."""
    if config.images:
        listed, every = _listed(config), [str(image.id) for images in groups.values() for image in images]
        if listed.isdisjoint(every):
            raise UserError(f"{config.images} names none of the images; write one id a line, such as {every[:1]}")
        if unknown := listed.difference(every):
            say(f"warning: {config.images}: {len(unknown)} id(s) name no image (the first: {min(unknown)[:60]!r})")
        groups = {name: [image for image in images if str(image.id) in listed] for name, images in groups.items()}
    cleaned = {}
    for name, images in groups.items():
        where = source.replace("{}", name)
        warn_if_unspaced((caption for image in images for caption in image.captions), where)
        if config.tokens > 1:
            bare = [image._replace(captions=list(map(without_markers, image.captions))) for image in images]
            if bare != images:
                say(f"{where}: dropped markers such as <start> and <end>; the model adds its own")
            images = bare
        cleaned[name] = with_captions(images, where)
    return cleaned


def with_captions(images: list[Image], source: object) -> list[Image]:
    """Check the captions' lengths; count and leave out blank ones, and images that have none."""
    kept, blank, bare = [], 0, []
    for image in images:
        captions = [caption for caption in image.captions if caption.strip()]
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


@contextmanager
def expecting(path: Path, layout: str) -> Iterator[None]:
    """Turn a missing key or a wrong type in a JSON file into an error that names the file."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not {layout}: {cause}") from error


def clean(name: str) -> str:
    """A typed name without the differences that nobody can see."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\u200b", "").split())


def check_task_name(name: str, earlier: Collection[str], where: str) -> None:
    if not 0 < len(name) <= MAX_NAME:
        raise UserError(f"{where}: a task's name must have 1 to {MAX_NAME} characters")
    for other in earlier:
        if other.casefold() == name.casefold():
            raise UserError(
                f"{where}: the tasks {other!r} and {name!r} differ only in case or spacing; "
                "spell them alike, or rename one"
            )


def read_task_file(path: Path, known: Collection[str]) -> dict[str, list[str]]:
    content = read_json(path)
    if not isinstance(content, dict) or not content:
        raise UserError(f'{path} must map task names to categories, as in {{"pets": ["cat", "dog"]}}')
    spelling = {category.casefold(): category for category in known}
    tasks: dict[str, list[str]] = {}
    for name, typed in content.items():
        check_task_name(clean(name), tasks, str(path))
        categories = [typed] if isinstance(typed, str) else typed
        if not (isinstance(categories, list) and categories and all(type(c) is str for c in categories)):
            raise UserError(f"{path}: task {name!r} needs a list of category names")
        for category in categories:
            if clean(category).casefold() not in spelling:
                raise UserError(
                    f"{path}: task {name!r} has the unknown category {category!r}; "
                    f"the nearest are {nearest(category.casefold(), known)}"
                )
        tasks[clean(name)] = [spelling[clean(category).casefold()] for category in categories]
    return tasks


def split_by_category(
    parts: Parts, known: Collection[str], default: dict[str, list[str]], config: Config
) -> list[Task]:
    wanted = read_task_file(Path(config.tasks), known) if config.tasks else default
    rule = disjoint if config.split == "disjoint" else incremental
    label_sets = {image.categories for images in parts.values() for image in images}
    owner = {categories: rule(categories, wanted) for categories in label_sets}
    for name, own in wanted.items():
        if name not in owner.values():
            why = "no image has any of its categories"
            if any(not categories.isdisjoint(own) for categories in label_sets):
                other = "another" if rule is disjoint else "a later"
                why = f"all that have its categories have one of {other} task too"
            raise UserError(f"the {config.split} split leaves task {name!r} no images: {why}")
    return [
        Task(name, {p: [i for i in images if owner[i.categories] == name] for p, images in parts.items()})
        for name in wanted
    ]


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
    content = read_json(path)
    with expecting(path, "a COCO captions file"):
        names = {image["id"]: image["file_name"] for image in content["images"]}
        captions: dict[int, list[str]] = {number: [] for number in names}
        for annotation in content.get("annotations", ()):
            if annotation["image_id"] not in names:
                raise UserError(f"{path}: image {annotation['image_id']!r} is captioned but not listed")
            captions[annotation["image_id"]].append(annotation["caption"].strip())
        folder = f"{root / part}{os.sep}"
        return [Image(n, folder + names[n], captions[n], frozenset(categories.get(str(n), ()))) for n in sorted(names)]


def read_coco(root: Path, config: Config) -> Dataset:
    whole = config.split == "karpathy"
    for path in (root / "dataset_coco.json", root / "annotations" / "dataset_coco.json"):
        if whole and path.exists():
            return read_karpathy(path, root, config)
    if not (root / "annotations" / "captions_train2014.json").exists():
        how = "COCO 2014 is needed (2017 divides the photos otherwise); write any other dataset as a table"
        raise UserError(f"{root} holds no annotations/captions_train2014.json: {how}, as docs/data.md shows")
    parts, known = {}, []
    for part in ("train", "val"):
        names, labels = ([], {}) if whole else read_coco_categories(root / f"annotations/instances_{part}2014.json")
        known += names
        parts[part] = read_coco_images(root, f"{part}2014", labels)
    parts = _cleaned(parts, config, "captions_{}2014.json")
    if whole:
        note = "No dataset_coco.json: the folder's own train and val files stand in for Karpathy's split."
        dataset = Dataset([Task("all", parts)], notes=[note])
    else:
        default = toy.TASKS if config.dataset == "toy" else COCO_TASKS
        dataset = Dataset(split_by_category(parts, set(known), default, config))
        if config.split == "incremental" and config.dataset == "toy":
            dataset.together = count_together(parts)
    for task in dataset.tasks:
        held_out = task.parts["val"]
        half = len(held_out) // 2
        task.parts |= {"test": held_out[:half], "val": held_out[half:]}
    return dataset


def read_coco_cached(root: Path, config: Config) -> Dataset:
    """Parsing and tokenising all of COCO takes half a minute, so it is done once for these files and this code."""
    files = [*root.glob("*.json"), *root.glob("annotations/*.json"), Path(__file__), Path(text.__file__)]
    lists = [path and stamp(path) for path in (config.tasks, config.images)]
    key = digest(str(root), sorted(map(stamp, files)), config.split, config.tokens, lists, __name__)
    cached = cache_folder() / "annotations" / f"{key}.pickle"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.with_suffix(".lock")):
        try:
            dataset, notices = pickle.loads(cached.read_bytes())
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):
            with redirect_stderr(io.StringIO()) as said:
                dataset = read_coco(root, config)
            for task in dataset.tasks:
                task.rules = config.tokens
                _ = task.tokens, task.fingerprint
            write_whole(cached, pickle.dumps((dataset, notices := said.getvalue().splitlines())))
    for notice in notices:
        say(notice)
    return dataset


def read_karpathy(path: Path, root: Path, config: Config | None = None) -> Dataset:
    keys = frozenset({"images", "filepath", "filename", "cocoid", "split", "sentences", "raw"})
    parts: Parts = {part: [] for part in PARTS}
    with expecting(path, "Karpathy's split of COCO (write any other dataset as a table)"):
        for entry in read_json(path, keys)["images"]:
            captions = [sentence["raw"].strip() for sentence in entry["sentences"]]
            photo = os.path.join(root, entry["filepath"], entry["filename"])
            part = "train" if entry["split"] == "restval" else entry["split"]
            parts[part].append(Image(entry["cocoid"], photo, captions))
    return Dataset([Task("all", _cleaned(parts, config or Config(), path.name))])


PHRASE = re.compile(r"\[/EN#\d+/(\S+) ([^\]]*)\]")


def read_sentence_files(root: Path) -> dict[str, str]:
    """Image id -> marked-up sentences, from the unpacked folder or from the zip."""
    for folder in (root / "Sentences", root / "annotations" / "Sentences"):
        if folder.is_dir():
            return {path.stem: read_text(path) for path in folder.glob("[!.]*.txt")}
    try:
        with zipfile.ZipFile(root / "annotations.zip") as archive:
            found = (re.search(r"(?:^|/)Sentences/(\w+)\.txt$", name) for name in archive.namelist())
            return {m[1]: decode(archive.read(m.string), m.string) for m in found if m}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{root / 'annotations.zip'} is damaged ({error}); fetch it again") from error


def read_flickr30k(root: Path, config: Config) -> Dataset:
    sentences = read_sentence_files(root)
    parts: Parts = {}
    seen: dict[str, str] = {}
    for part in PARTS:
        images = []
        for name in sorted(read_text(root / f"{part}.txt").split()):
            if name in seen:
                raise UserError(f"{root / part}.txt lists image {name}, which {seen[name]}.txt has too")
            seen[name] = part
            marked = sentences.get(name, "")
            types = frozenset(t for found, _ in PHRASE.findall(marked) for t in found.split("/"))
            captions = PHRASE.sub(r"\2", marked).strip().splitlines()
            photo = os.path.join(root, "flickr30k-images", f"{name}.jpg")
            images.append(Image(int(name) if name.isdecimal() else name, photo, captions, types))
        parts[part] = images
    parts = _cleaned(parts, config, "{}.txt")
    if config.split == "karpathy":
        return Dataset([Task("all", parts)])
    together = count_together(parts)
    return Dataset(split_by_category(parts, together, FLICKR30K_TASKS, config), together)


def count_together(parts: Parts) -> dict[str, dict[str, int]]:
    pairs: Counter[tuple[str, ...]] = Counter()
    for categories, n in Counter(i.categories for images in parts.values() for i in images).items():
        pairs.update(dict.fromkeys(product(categories, repeat=2), n))
    names = sorted({pair[0] for pair in pairs}, key=lambda name: (-pairs[name, name], name))
    return {one: {other: pairs[one, other] for other in names} for one in names}


def two_columns(path: Path) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if cells := line.split(maxsplit=1):
            yield number, cells[0], "".join(cells[1:]).strip()


def read_msvd(root: Path, config: Config) -> Dataset:
    mapping = root / "youtube_video_to_id_mapping.txt"
    clips = {video: clip for _, clip, video in two_columns(mapping)}
    videos = {path.stem: path for path in (root / "YouTubeClips").glob("*")}
    parts = {}
    for part in PARTS:
        path = root / f"sents_{part}_lc_nopunc.txt"
        captions = defaultdict(list)
        for number, video, caption in two_columns(path):
            if video not in clips or not re.fullmatch(r"vid\d+", video):
                raise UserError(f"{path}, line {number}: {video!r} is no vidN of {mapping.name}")
            captions[video].append(caption)
        parts[part] = [
            Image(int(v[3:]), str(videos.get(clips[v], root / "YouTubeClips" / f"{clips[v]}.avi")), own)
            for v, own in captions.items()
        ]
    for one, other in combinations(PARTS, 2):
        if both := {clip.path for clip in parts[one]} & {clip.path for clip in parts[other]}:
            first = Path(min(both)).stem
            say(f"warning: {len(both)} clip(s) are in both {one} and {other}, which inflates scores; one is {first}")
    return Dataset([Task("all", _cleaned(parts, config, "sents_{}_lc_nopunc.txt"))])


COLUMNS = ("image", "caption", "task")
_COLUMN_NAMES = {  # in lower case, without spaces and signs; the first that a table has is taken
    "image": "image imagepath imagefile imagefilename imagename filename filepath file path photo picture img imgpath "
    "imgname images imageid",
    "caption": "caption captions comment text sentence sentences description raw",
    "task": "task taskname tasks",
    "split": "split",
}
PART_NAMES = {"training": "train", "restval": "train", "valid": "val", "validation": "val", "dev": "val"}
PART_NAMES |= {"testing": "test"} | {part: part for part in PARTS}
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')


def _columns(header: Sequence[str]) -> dict[str, list[int]]:
    """The places of the columns that we know by name. Captions may have several: caption_1, caption_2, ..."""
    plain = [re.sub(r"[\W_]", "", name) for name in header]
    found = {}
    for role, names in _COLUMN_NAMES.items():
        numbered = r"\d*" if role == "caption" else ""
        each = ([i for i, cell in enumerate(plain) if re.fullmatch(name + numbered, cell)] for name in names.split())
        if places := next(filter(None, each), None):
            found[role] = places
    return found


def _header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line, the separator that it shows, and its names."""
    if "".join(lines[:1]).lstrip().startswith(("{", "[")):
        how = "with pandas: read_json(FILE, lines=True).to_csv(NEW)"
        raise UserError(f"{path} is JSON or JSON Lines, and --dataset table reads CSV; convert it, for example {how}")
    for start, separator in product(range(min(len(lines), 20)), ",;\t|"):
        header = [clean(cell).strip("\"' ").casefold() for cell in lines[start].split(separator)]
        if {"image", "caption"} <= (columns := _columns(header)).keys():
            for role, places in columns.items():
                if len(places) > 1 and role != "caption":
                    raise UserError(f"{path}, line {start + 1}: the column {role} stands twice")
            return start, separator, header
    raise UserError(
        f"{path}: found no header row with the columns image and caption; name them so "
        f"(the file begins {''.join(lines[:1]).strip()[:60]!r})"
    )


def _records(
    path: Path, lines: list[str], start: int, separator: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. Files with tabs or bars often have no quoting, so there a stray quote is text."""
    [image], at = _columns(header)["image"], start + 1

    while at < len(lines):
        rest = map(lines.__getitem__, range(at, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        where, how = f"{path}, line {at + 1}", 'put the whole cell in quotes and double each " inside it'
        try:
            cells, span = next(reader), reader.line_num
        except csv.Error as error:
            if separator in ",;":
                raise UserError(f"{where}: a quotation mark is out of place ({error}); {how}") from error
            cells, span = lines[at].rstrip("\r\n").split(separator), 1
        if span > 1 and _swallows(lines[at : at + span], separator, len(header), image):
            raise UserError(f"{where}: a quotation mark takes in the rows down to line {at + span}; {how}")
        yield at + 1, cells
        at += span


def _swallows(lines: Sequence[str], separator: str, width: int, image: int) -> bool:
    """Whether the lines of one quoted record are rather rows of their own: two have all cells, and a like image."""
    rows = [cells for line in lines if len(cells := line.split(separator)) >= width]
    kinds = [os.path.splitext(cells[image].strip(' \r\n"'))[1].lower() for cells in rows]
    return len(rows) > 1 and (all(kinds[:2]) or not any(kinds) and len(rows) == len(lines))


def _table(path: Path, encoding: str = "") -> tuple[list[str], dict[str, list[str]]]:
    """The header, and each row's cells by its place in the file."""
    content = decode(path.read_bytes(), path, encoding, ", or name its encoding, as in --encoding cp1252 or utf-16")
    lines = io.StringIO(content, newline="").readlines()
    start, separator, header = _header(path, lines)
    used = max(place for place, name in enumerate(header) if name) + 1
    rows, widths = {}, dict[int, int]()
    for line, cells in _records(path, lines, start, separator, header):
        if not any(map(str.strip, cells)) or [clean(cell).casefold() for cell in cells] == header:
            continue
        where, how = f"{path}, line {line}", f"quote a cell that holds {separator!r}"
        if any(map(str.strip, cells[used:])):
            raise UserError(f"{where}: more cells than columns; {how}")
        widths.setdefault(min(len(cells), used), line)
        if len(widths) > 1:
            counts = " and ".join(f"{width} in line {line}" for width, line in widths.items())
            raise UserError(
                f"{where}: rows differ in their number of cells ({counts}); add a missing {separator!r}, or {how}"
            )
        rows[where] = cells + [""] * len(header)
    return header, rows


def table_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row below the header, with its place."""
    header, rows = _table(path)
    return ((where, dict(zip(header, cells, strict=False))) for where, cells in rows.items())


def _roles(path: Path, header: list[str], rows: Collection[list[str]], rules: int) -> dict[str, list[int]]:
    """`_columns`, and a split column of any name. A run under token rules 1 goes on without either addition."""
    columns = _columns(header)
    if rules == 1 and "caption" in header:
        columns["caption"] = [header.index("caption")]
    others = [place for place in range(len(header)) if not any(place in places for places in columns.values())]
    splits = [i for i in others if 2 * sum(clean(row[i]).casefold() in PART_NAMES for row in rows) > len(rows)]
    if splits and rules > 1 and "split" not in columns:
        columns["split"] = [others.pop(others.index(splits[0]))]
    if unread := [header[place] for place in others if header[place]]:
        read = ", ".join(f"{'+'.join(header[i] for i in places)} as the {role}" for role, places in columns.items())
        say(f"{path.name}: reading {read}; passing over {', '.join(unread)}")
    return columns


def _cell_captions(cell: str, where: str) -> list[str]:
    """One caption, or a list of them as pandas or numpy prints one."""
    if not re.match(r"""\s*\[\s*['"].*\]\s*$""", cell, re.DOTALL):
        return [cell]
    with suppress(SyntaxError, ValueError):
        if re.fullmatch(r"\s*\[[\s,]*\]\s*", _QUOTED.sub("", cell)):
            return [ast.literal_eval(one.replace("\\/", "/")) for one in _QUOTED.findall(cell)]
    raise UserError(f"{where}: the caption looks like a list, but is not a whole one; give each caption its own row")


def _earlier_parts(config: Config, images: Sequence[Image]) -> dict[str, str]:
    """Path -> part, for the photos of the run that --from names, and for their copies among `images`.

    A copy has the same content or, where one of the two files is not there, the same place below its folder.
    """
    drawn: dict[str, str] = RunFolder(config.from_).read("data.json")["drawn"] if config.from_ else {}
    by_content = {_checksum(path): part for path, part in drawn.items() if os.path.isfile(path)}
    by_name = defaultdict(list)
    for path in drawn:
        by_name[os.path.basename(path)].append(path)
    copies = {}
    for image in (image for image in images if drawn and image.path not in drawn):
        here = os.path.isfile(image.path)
        twins = [
            old
            for old in by_name[os.path.basename(image.path)]
            if old.endswith(os.sep + os.path.normpath(str(image.id)))
        ]
        parts = [by_content.get(here and _checksum(image.path) or "")]
        parts += [drawn[old] for old in twins if not (here and os.path.isfile(old))]
        if part := next(filter(None, parts), None):
            copies[image.path] = part
    return drawn | copies


def _draw_parts(name: str, images: Sequence[Image], drawn: dict[str, str], given: Mapping[str, str]) -> Parts:
    """Split a task's images, adding to `drawn`: a photo that an earlier task has keeps its part."""
    new = [image.path for image in images if image.path not in drawn]
    drawn |= {image.path: given.get(image.path) or drawn.get(image.path, "train") for image in images}
    lacking = [part for part in ("test", "val") if not given or all(drawn[i.path] != part for i in images)]
    pool = [path for path in new if drawn[path] == "train"]
    random.Random(seed_for("split", name)).shuffle(pool)
    tenth = max(1, round(len(pool) / 10)) if len(pool) > len(lacking) else 0
    for place, part in enumerate(lacking):
        drawn |= dict.fromkeys(pool[place * tenth : (place + 1) * tenth], part)
        if given and tenth:
            say(f"task {name!r} has no {part} images in the table, so {tenth} of its training images become those")
    return {part: [image for image in images if drawn[image.path] == part] for part in PARTS}


def _read_rows(path: Path, config: Config) -> tuple[Parts, dict[str, str], dict[str, str]]:
    """Each task's images, each task's first row, and the part that the table gives each photo."""
    header, rows = _table(path, config.encoding)
    columns, folder = _roles(path, header, rows.values(), config.tokens), Path(config.photos or path.parent)
    captions: dict[str, dict[str, list[str]]] = {}  # task -> image -> captions
    first_row, given = dict[str, str](), dict[str, str]()
    for where, cells in rows.items():
        row = {"task": "all"} | {role: cells[places[0]] for role, places in columns.items()}
        for name in ("image", "task"):
            if not row[name].strip():
                raise UserError(f"{where}: the {name} is empty; every row needs one")
        image, task = posixpath.normpath(row["image"].strip().replace("\\", "/")), clean(row["task"])
        if first_row.setdefault(task, where) == where:
            check_task_name(task, captions, where)
        for cell in [cells[place] for place in columns["caption"] if cells[place].strip()] or [""]:
            for caption in _cell_captions(cell, where) if config.tokens > 1 else [cell]:
                check_length(caption, where)
                captions.setdefault(task, {}).setdefault(image, []).append(" ".join(caption.split()))
        if "split" in row:
            part, photo = PART_NAMES.get(clean(row["split"]).casefold()), os.path.normpath(folder / image)
            if not part:
                raise UserError(f"{where}: the split {row['split']!r} is not train, val or test")
            if given.setdefault(photo, part) != part:
                raise UserError(f"{where}: {image} is in {part} here and in {given[photo]} above")
    tasks = {
        task: [Image(image, os.path.normpath(folder / image), own[image]) for image in sorted(own)]
        for task, own in captions.items()
    }
    return tasks, first_row, given


def read_table(path: Path, config: Config) -> Dataset:
    if path.is_dir() or path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
        raise UserError(f"{path} is not a CSV file; --dataset table reads one, saved as UTF-8")
    tasks, first_row, given = _read_rows(path, config)
    if not tasks:
        raise UserError(f"{path} has no rows below its header")
    tasks = _cleaned(tasks, config, f"{path.name}, task '{{}}'")
    for name, images in tasks.items():
        if len(images) < len(PARTS):
            how = "needs at least 3; is its name misspelt?"
            raise UserError(f"{first_row[name]}: task {name!r} has {len(images)} image(s) with a caption, and {how}")
    drawn = _earlier_parts(config, [image for images in tasks.values() for image in images])
    if crossing := [photo for photo, part in given.items() if drawn.get(photo, part) != part]:
        first = f"{crossing[0]}, {drawn[crossing[0]]} there and {given[crossing[0]]} here"
        count = f"{len(crossing)} photo(s) are in other parts than in {config.from_}"
        say(f"warning: {count}, which inflates scores (the first: {first})")
    return Dataset([Task(name, _draw_parts(name, images, drawn, given)) for name, images in tasks.items()], drawn=drawn)


READERS: dict[str, Callable[[Path, Config], Dataset]] = {
    "toy": read_coco,
    "coco": read_coco_cached,
    "flickr30k": read_flickr30k,
    "msvd": read_msvd,
    "table": read_table,
}
