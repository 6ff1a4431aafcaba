"""Annotation files to tasks: the readers and the splits. Imports no torch."""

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
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

import text
import toy
from config import Config
from files import (
    UserError,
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
from text import Tokens, check_length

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
    if usable:
        kept = usable(dataset.images())
        dataset.tasks = [
            Task(task.name, {p: [i for i in task.parts[p] if str(i.id) in kept] for p in PARTS}, task.rules)
            for task in dataset.tasks
        ]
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
    combinations = {image.categories for images in parts.values() for image in images}
    owner = {categories: rule(categories, wanted) for categories in combinations}
    for name, own in wanted.items():
        if name not in owner.values():
            why = "no image has any of its categories"
            if any(not categories.isdisjoint(own) for categories in combinations):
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
            return read_karpathy(path, root)
    parts, known = {}, []
    for part in ("train", "val"):
        names, labels = ([], {}) if whole else read_coco_categories(root / f"annotations/instances_{part}2014.json")
        known += names
        images = read_coco_images(root, f"{part}2014", labels)
        if config.images:
            listed = set(read_text(Path(config.images)).split())
            images = [image for image in images if str(image.id) in listed]
        parts[part] = with_captions(images, f"captions_{part}2014.json")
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
    key = digest(str(root), sorted(map(stamp, files)), config.split, config.tokens, lists)
    cached = cache_folder() / "annotations" / f"{key}.pickle"
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.with_suffix(".lock")):
        if cached.exists():
            dataset, notices = pickle.loads(cached.read_bytes())
        else:
            with redirect_stderr(io.StringIO()) as said:
                dataset = read_coco(root, config)
            for task in dataset.tasks:
                task.rules = config.tokens
                _ = task.tokens, task.fingerprint
            write_whole(cached, pickle.dumps((dataset, notices := said.getvalue().splitlines())))
    for notice in notices:
        say(notice)
    return dataset


def read_karpathy(path: Path, root: Path) -> Dataset:
    keys = frozenset({"images", "filepath", "filename", "cocoid", "split", "sentences", "raw"})
    parts: Parts = {part: [] for part in PARTS}
    with expecting(path, "Karpathy's split of COCO"):
        for entry in read_json(path, keys)["images"]:
            captions = [sentence["raw"].strip() for sentence in entry["sentences"]]
            photo = os.path.join(root, entry["filepath"], entry["filename"])
            part = "train" if entry["split"] == "restval" else entry["split"]
            parts[part].append(Image(entry["cocoid"], photo, captions))
    return Dataset([Task("all", {part: with_captions(parts[part], path.name) for part in PARTS})])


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
        parts[part] = with_captions(images, f"{part}.txt")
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
        images = [
            Image(int(v[3:]), str(videos.get(clips[v], root / "YouTubeClips" / f"{clips[v]}.avi")), own)
            for v, own in captions.items()
        ]
        parts[part] = with_captions(images, path.name)
    return Dataset([Task("all", parts)])


COLUMNS = ("image", "caption", "task")
PART_NAMES = {"training": "train", "valid": "val", "validation": "val", "dev": "val"}
PART_NAMES |= {part: part for part in PARTS}


def table_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row below the header, with its place. The header settles the separator."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    for start, separator in product(range(min(len(lines), 20)), ",;\t|"):
        cells = lines[start].split(separator)
        header = [clean(cell).strip("\"' ").casefold() for cell in cells]
        if set(COLUMNS) <= set(header):
            break
    else:
        raise UserError(
            f"{path}: found no header row with the columns image, caption and task; name them so "
            f"(the file begins {''.join(lines[:1]).strip()[:60]!r})"
        )
    for name in (*COLUMNS, "split"):
        if header.count(name) > 1:
            raise UserError(f"{path}, line {start + 1}: the column {name} stands twice")
    used = max(place for place, name in enumerate(header) if name) + 1
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {start + 2 + reader.line_num}"
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            how = 'put the whole cell in quotes and double each " inside it'
            raise UserError(f"{where}: a quotation mark is out of place ({error}); {how}") from error
        if any(cell.strip() for cell in row[used:]):
            raise UserError(f"{where}: more cells than columns; quote a cell that holds {separator!r}")
        if any(cell.strip() for cell in row) and [clean(c).casefold() for c in row] != header:
            yield where, dict(zip(header, row + [""] * len(header), strict=False))


def read_table(path: Path, config: Config) -> Dataset:
    if path.is_dir() or path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise UserError(f"{path} is not a CSV file; --dataset table reads one, saved as UTF-8")
    captions: dict[str, dict[str, list[str]]] = {}  # task -> image -> captions
    part_of: dict[str, str] = {}
    first_row = {}
    for where, row in table_rows(path):
        for name in ("image", "task"):
            if not row[name].strip():
                raise UserError(f"{where}: the {name} is empty; every row needs one")
        image, task = posixpath.normpath(row["image"].strip().replace("\\", "/")), clean(row["task"])
        if task not in captions:
            check_task_name(task, captions, where)
            first_row[task] = where
        check_length(row["caption"], where)
        captions.setdefault(task, {}).setdefault(image, []).append(" ".join(row["caption"].split()))
        if "split" in row:
            part = PART_NAMES.get(clean(row["split"]).casefold())
            if not part:
                raise UserError(f"{where}: the split {row['split']!r} is not train, val or test")
            if part_of.setdefault(image, part) != part:
                raise UserError(f"{where}: {image} is in {part} here and in {part_of[image]} above")
    if not captions:
        raise UserError(f"{path} has no rows below its header")
    # A photo that an earlier task has keeps its part, so no test image is ever trained on.
    drawn = read_json(Path(config.from_, "data.json"))["drawn"] if config.from_ else {}
    drawn |= {os.path.normpath(path.parent / image): part for image, part in part_of.items()}
    tasks = []
    for name, own in captions.items():
        listed = [Image(image, os.path.normpath(path.parent / image), own[image]) for image in sorted(own)]
        images = with_captions(listed, f"{path.name}, task {name!r}")
        if len(images) < len(PARTS):
            raise UserError(
                f"{first_row[name]}: task {name!r} has {len(images)} image(s) with a caption, and needs at "
                "least 3; is its name misspelt?"
            )
        undrawn = [image.path for image in images if image.path not in drawn]
        random.Random(seed_for("split", name)).shuffle(undrawn)
        tenth = max(1, round(len(undrawn) / 10)) if len(undrawn) >= 3 else 0
        for place, photo in enumerate(undrawn):
            drawn[photo] = "test" if place < tenth else "val" if place < 2 * tenth else "train"
        tasks.append(Task(name, {part: [i for i in images if drawn[i.path] == part] for part in PARTS}))
    return Dataset(tasks, drawn=drawn)


READERS: dict[str, Callable[[Path, Config], Dataset]] = {
    "toy": read_coco,
    "coco": read_coco_cached,
    "flickr30k": read_flickr30k,
    "msvd": read_msvd,
    "table": read_table,
}
