"""The RATT paper's two splits into tasks, the papers' datasets, their captions' tokens, and a file of features.

To add a dataset, put its reader into READERS and its name into `config.SPLITS`.
"""

import csv
import html
import os
import random
import re
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from html.entities import html5
from itertools import combinations, count, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from base import UserError, decode, digest, expecting, nearest, read_json, read_text, say, seed_for, ways_out
from config import EDITION, Config

PARTS = ("train", "val", "test")
PART_NAMES = {  # as datasets call them
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_DEEPEST = 5  # levels of folders in which a dataset's files are looked for
MAX_NAME = 60  # characters in a task's name, which becomes a file name


class Rules:
    """The rules that have changed between versions, each with its first edition. A stored run keeps its own."""

    def __init__(self, edition: int = EDITION) -> None:
        self.splits_inner_stops = edition >= 2  # and other scripts' punctuation, which NLTK leaves on their words
        self.tags_with_marks = edition >= 2  # a tag may hold the marks that Devanagari writes inside a word
        self.drops_markers = edition >= 2  # such as <start> and <end>
        self.keeps_placeholders = edition >= 3  # <person>, @name and #topic are one word, as for the scorer
        self.invisible_is_blank = edition >= 3  # a caption of invisible characters alone is left out
        self.cuts_unspaced = edition >= 4  # a script without spaces is cut into characters
        self.decodes_entities = edition >= 4  # such as &amp;
        self.drops_chat_markers = edition >= 6  # such as <|im_end|> and <end_of_utterance>
        self.finds_karpathy = edition >= 6  # anywhere under --data, and for Flickr30k too
        self.parts_clips = edition >= 6  # a clip that a later part has too is left out of the earlier one


TODAY = Rules()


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
    def tokens(self) -> "Tokens":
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
    remembered: dict[str, Any] = field(default_factory=dict)  # what a reader must know again in a later run

    def images(self) -> list[Image]:
        return [image for task in self.tasks for part in PARTS for image in task.parts[part]]


# The two splits.


def disjoint(categories: Collection[str], tasks: Mapping[str, Sequence[str]]) -> str | None:
    """The one task that has a category of the image; none if there are several (eq. 1)."""
    candidates = [name for name, chosen in tasks.items() if not set(categories).isdisjoint(chosen)]
    return candidates[0] if len(candidates) == 1 else None


def incremental(categories: Collection[str], tasks: Mapping[str, Sequence[str]]) -> str | None:
    """The last task that has a category of the image (eq. 2)."""
    candidates = [name for name, chosen in tasks.items() if not set(categories).isdisjoint(chosen)]
    return candidates[-1] if candidates else None


def split_by_category(parts: Parts, known: Collection[str], config: Config) -> list[Task]:
    wanted = read_task_file(Path(config.tasks), known) if config.tasks else facts_of(config.dataset).tasks
    rule = disjoint if config.split == "disjoint" else incremental
    label_sets = {image.categories for images in parts.values() for image in images}
    owner = {categories: rule(categories, wanted) for categories in label_sets}
    for name, chosen in wanted.items():
        if name not in owner.values():
            why = "no image has any of its categories"
            if any(not categories.isdisjoint(chosen) for categories in label_sets):
                other = "another" if rule is disjoint else "a later"
                why = f"all that have its categories have one of {other} task too"
            raise UserError(f"the {config.split} split leaves task {name!r} no images: {why}")
    return [
        Task(name, {p: [i for i in images if owner[i.categories] == name] for p, images in parts.items()})
        for name in wanted
    ]


def count_together(parts: Parts) -> dict[str, dict[str, int]]:
    pairs: Counter[tuple[str, ...]] = Counter()
    for categories, n in Counter(i.categories for images in parts.values() for i in images).items():
        pairs.update(dict.fromkeys(product(categories, repeat=2), n))
    names = sorted({pair[0] for pair in pairs}, key=lambda name: (-pairs[name, name], name))
    return {one: {other: pairs[one, other] for other in names} for one in names}


class Facts(NamedTuple):
    """What we know of a dataset besides its files. config.py has its splits, and the papers' settings on it."""

    label: str
    page: str = ""  # the dataset's own, with {} for an image's id
    credit: str = ""  # for its captions
    tasks: Mapping[str, Sequence[str]] = {}  # each task's categories
    cap: Mapping[str, int] = {}  # on a task's images in each part, unless the data is one task
    sizes: Mapping[str, Mapping[str, tuple[int, int]]] = {}  # by split and task: all its training and held-out images
    s_max_ablation: tuple[int, ...] = ()  # the values in the supplement's Figures 3 to 5
    corrupt_photos: tuple[str, ...] = ()  # in the official download
    can_be_fetched: bool = False
    is_video: bool = False

    def full_size(self, config: Config) -> Mapping[str, tuple[int, int]]:
        """`sizes` for a run; empty unless it has the published tasks."""
        return {} if config.tasks else self.sizes.get(config.split, {})


def folders_under(root: Path) -> Iterator[list[tuple[Path, set[str]]]]:
    """Level by level, each folder with the names in it."""
    level = [root]
    for _ in range(_DEEPEST):
        listed = [(folder, list(os.scandir(folder))) for folder in level if os.access(folder, os.R_OK | os.X_OK)]
        yield [(folder, {entry.name for entry in entries}) for folder, entries in listed]
        level = sorted(Path(e) for _, entries in listed for e in entries if e.is_dir() and e.name[0] not in "._")


def holder(root: Path, names: Collection[str], usual: str = "") -> Path | None:
    """The folder under `root` that holds some of these files. Copies of a dataset nest and name their folders anew.

    It is the one with the `usual` name if there is such a one, and otherwise the nearest.
    """
    nearest: list[Path] = []
    for level in folders_under(root):
        found = [folder for folder, held in level if not held.isdisjoint(names)]
        if named := [folder for folder in found if folder == root / usual or folder.name == usual]:
            nearest = named
            break
        nearest = nearest or [folder for folder in found if not re.fullmatch(r"(train|val|test)2014", folder.name)]
    if len(nearest) > 1:
        raise UserError(f"both {nearest[0]} and {nearest[1]} hold files such as {min(names)}; give --data one of them")
    return nearest[0] if nearest else None


def located(root: Path, name: str, usual: str = "", advice: str = "docs/data.md shows what --data holds") -> Path:
    if folder := holder(root, [name], usual):
        return folder / name
    if archives := sorted(path.name for pattern in ("*.zip", "*.tar*") for path in root.glob(pattern)):
        advice = f"unpack {', '.join(archives[:3])} there; {advice}"
    raise UserError(f"{root} holds no {name}: {advice}")


def photo_folder(root: Path, names: Collection[str], usual: str) -> str:
    """It ends in a separator. With ready features, the photos need not be anywhere."""
    return f"{holder(root, names, usual) or root / usual}{os.sep}"


def karpathys(root: Path, name: str, config: Config) -> Dataset | None:
    """The one task of his split, if the folder has his file."""
    if config.split != "karpathy":
        return None
    folder = holder(root, [name])
    if not Rules(config.tokens).finds_karpathy:
        folder = folder if name == "dataset_coco.json" and folder in (root, root / "annotations") else None
    elif not folder and (packed := holder(root, ["caption_datasets.zip"])):
        raise UserError(f"{packed / 'caption_datasets.zip'} has Karpathy's split; unpack it there")
    if not folder:
        say(f"warning: {root} holds no {name}, so its own lists stand in for Karpathy's split")
        return None
    parts: Parts = {part: [] for part in PARTS}
    keys = frozenset({"images", "filepath", "filename", "cocoid", "split", "sentences", "raw"})
    with expecting(folder / name, "Karpathy's split (docs/data.md shows how to give other data)"):
        entries = read_json(folder / name, keys)["images"]
        files = defaultdict(set)  # by their usual folder
        for entry in entries:
            files[entry.setdefault("filepath", "flickr30k-images")].add(entry["filename"])
        folders = {usual: photo_folder(root, names, usual) for usual, names in files.items()}
        for entry in entries:
            captions = [sentence["raw"].strip() for sentence in entry["sentences"]]
            photo = folders[entry["filepath"]] + entry["filename"]
            image = Image(entry.get("cocoid", _as_id(Path(photo).stem)), photo, captions)
            parts[PART_NAMES[entry["split"]]].append(image)
    return Dataset([Task("all", cleaned(parts, config, name))])


def _as_id(name: str) -> int | str:
    return int(name) if name.isdecimal() else name


# MS-COCO.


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
COCO = Facts(
    "MS-COCO",
    page="https://cocodataset.org/#explore?id={}",
    credit="the COCO Consortium, CC BY 4.0",
    tasks=COCO_TASKS,
    sizes={
        "disjoint": {
            "transport": (14_266, 6_862), "animals": (9_314, 4_546), "sports": (10_077, 4_768),
            "food": (7_814, 3_780), "interior": (17_541, 8_680),
        },
        "karpathy": {"all": (113_287, 10_000)},
    },
    s_max_ablation=(50, 250, 400, 1000),
    can_be_fetched=True,
    corrupt_photos=("COCO_train2014_000000167126.jpg",),
)  # fmt: skip


def read_coco(root: Path, config: Config) -> Dataset:
    if dataset := karpathys(root, "dataset_coco.json", config):
        return dataset
    whole = config.split == "karpathy"
    parts = {}
    known = []
    for part in ("train", "val"):
        names, labels = ([], {}) if whole else read_coco_categories(coco_file(root, f"instances_{part}2014"))
        known += names
        parts[part] = read_coco_images(root, f"{part}2014", labels)
    parts = cleaned(parts, config, "captions_{}2014.json")
    if whole:
        note = "No dataset_coco.json: the folder's own train and val files stand in for Karpathy's split."
        dataset = Dataset([Task("all", parts)], notes=[note])
    else:
        dataset = Dataset(split_by_category(parts, set(known), config))
        if config.split == "incremental" and len(set(known)) < 20:  # few enough to draw
            dataset.together = count_together(parts)
    for task in dataset.tasks:
        held_out = task.parts["val"]
        half = len(held_out) // 2
        task.parts |= {"test": held_out[:half], "val": held_out[half:]}
    return dataset


def coco_captions(path: Path, content: Any) -> tuple[dict[str, Any], list[tuple[str, Any]]]:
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
    path = coco_file(root, f"{'image_info' if part == 'test2014' else 'captions'}_{part}")
    images, annotations = coco_captions(path, read_json(path))
    captions = defaultdict(list)
    with expecting(path, "a COCO captions file"):
        folder = photo_folder(root, {image["file_name"] for image in images.values()}, part)
        for name, annotation in annotations:
            captions[name].append(annotation["caption"].strip())
        return sorted(
            Image(image["id"], folder + image["file_name"], captions[name], frozenset(categories.get(name, ())))
            for name, image in images.items()
        )


def coco_file(root: Path, name: str) -> Path:
    advice = "COCO 2014 is needed (2017 divides the photos otherwise); docs/data.md shows how to give other data"
    return located(root, f"{name}.json", "annotations", advice)


# Flickr30k, with the phrase types of Flickr30k Entities as its categories.


FLICKR30K = Facts(
    "Flickr30k",
    page="http://hockenmaier.cs.illinois.edu/DenotationGraph/",
    credit="Young et al., for non-commercial research",
    tasks={name: [name] for name in ("scene", "animals", "vehicles", "instruments")},  # RATT supplement, §1.4
    cap={"train": 7000, "val": 250, "test": 250},
    sizes={
        "incremental": {
            "scene": (7000, 500),
            "animals": (3312, 220),
            "vehicles": (4084, 272),
            "instruments": (1290, 84),
        }
    },
    s_max_ablation=(50, 400, 2000, 6000),
    can_be_fetched=True,
)
PHRASE = re.compile(r"\[/EN#\d+/(\S+) ([^\]]*)\]")


def read_sentence_files(root: Path, ids: Collection[str]) -> dict[str, str]:
    """Image id -> marked-up sentences, from the unpacked folder or from the zip."""
    if folder := holder(root, {f"{name}.txt" for name in ids}, "Sentences"):
        return {path.stem: read_text(path) for path in folder.glob("[!.]*.txt")}
    path = located(root, "annotations.zip")
    try:
        with zipfile.ZipFile(path) as archive:
            found = (re.search(r"(?:^|/)Sentences/(\w+)\.txt$", name) for name in archive.namelist())
            return {m[1]: decode(archive.read(m.string), m.string) for m in found if m}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}); fetch it again") from error


def read_flickr30k(root: Path, config: Config) -> Dataset:
    if dataset := karpathys(root, "dataset_flickr30k.json", config):
        return dataset
    part_of: dict[str, str] = {}
    for part in PARTS:
        for name in sorted(read_text(path := located(root, f"{part}.txt")).split()):
            if name in part_of:
                raise UserError(f"{path} lists image {name}, which {part_of[name]}.txt has too")
            part_of[name] = part
    sentences = read_sentence_files(root, part_of)
    folder = photo_folder(root, {f"{name}.jpg" for name in part_of}, "flickr30k-images")
    parts: Parts = {part: [] for part in PARTS}
    for name, part in part_of.items():
        marked = sentences.get(name, "")
        types = frozenset(t for found, _ in PHRASE.findall(marked) for t in found.split("/"))
        captions = PHRASE.sub(r"\2", marked).strip().splitlines()
        parts[part].append(Image(_as_id(name), f"{folder}{name}.jpg", captions, types))
    parts = cleaned(parts, config, "{}.txt")
    if config.split == "karpathy":
        return Dataset([Task("all", parts)], notes=["No dataset_flickr30k.json: Entities' lists stand in for it."])
    together = count_together(parts)
    return Dataset(split_by_category(parts, together, config), together)


# Youtube2Text, which is also called MSVD.

MSVD = Facts(
    "Youtube2Text",
    page="https://www.cs.utexas.edu/users/ml/clamp/videoDescription/",
    credit="Chen and Dolan",
    sizes={"": {"all": (1200, 770)}},
    is_video=True,
)


def two_columns(path: Path) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if cells := line.split(maxsplit=1):
            yield number, cells[0], "".join(cells[1:]).strip()


def read_msvd(root: Path, config: Config) -> Dataset:
    advice = "it needs the usual split too, as sents_train_lc_nopunc.txt and its kin; docs/data.md lists them"
    mapping = located(root, "youtube_video_to_id_mapping.txt", advice=advice)
    clips = {video: clip for _, clip, video in two_columns(mapping)}
    folder = photo_folder(root, {clip + kind for clip in clips.values() for kind in (".avi", ".mp4")}, "YouTubeClips")
    videos = {path.stem: str(path) for path in Path(folder).glob("*")}
    parts = {}
    for part in PARTS:
        path = located(root, f"sents_{part}_lc_nopunc.txt")
        captions = defaultdict(list)
        for number, video, caption in two_columns(path):
            if video not in clips or not re.fullmatch(r"vid\d+", video):
                raise UserError(f"{path}, line {number}: {video!r} is no vidN of {mapping.name}")
            captions[video].append(caption)
        paths = {video: videos.get(clips[video], f"{folder}{clips[video]}.avi") for video in captions}
        parts[part] = [Image(int(video[3:]), paths[video], own) for video, own in captions.items()]
    for earlier, later in combinations(PARTS, 2) if Rules(config.tokens).parts_clips else ():
        if both := {clip.path for clip in parts[earlier]} & {clip.path for clip in parts[later]}:
            say(f"left {len(both)} clip(s) out of {earlier}, as {later} has them too (such as {Path(min(both)).stem})")
            parts[earlier] = [clip for clip in parts[earlier] if clip.path not in both]
    return Dataset([Task("all", cleaned(parts, config, "sents_{}_lc_nopunc.txt"))])


# Every dataset.

Reader = Callable[[Path, Any], Dataset]  # from --data and the `Config`
READERS: dict[str, Reader] = {"coco": read_coco, "flickr30k": read_flickr30k, "msvd": read_msvd}
FACTS = {"coco": COCO, "flickr30k": FLICKR30K, "msvd": MSVD}


def facts_of(dataset: str) -> Facts:
    return FACTS.get(dataset, Facts(dataset))


def read_dataset(config: Config, usable: Callable[[list[Image]], set[str]] | None = None) -> Dataset:
    """The tasks that the settings describe. `usable` gives the ids that --skip-missing keeps."""
    facts = facts_of(config.dataset)
    root = Path(config.data)
    if not root.exists():
        how = f", or fetch it with `ratt.py download --dataset {config.dataset}`" if facts.can_be_fetched else ""
        raise UserError(f"{root} does not exist; name the data with --data{how}")
    dataset = READERS[config.dataset](root, config)
    for task in dataset.tasks:
        task.rules = Rules(config.tokens)
    if config.images:  # our readers have done so before any split; a user's may not have
        listed = listed_ids(config)
        dataset.tasks = [task.only(listed) for task in dataset.tasks]
    if config.order:
        dataset.tasks = in_order(dataset.tasks, config.order)
    if usable:
        kept = usable(dataset.images())
        dataset.tasks = [task.only(kept) for task in dataset.tasks]
    for task, part in product(dataset.tasks, PARTS):
        images = task.parts[part]
        if not images:
            why = " that can be read" if usable else ""
            raise UserError(f"task {task.name!r} has no {part} images{why}; it needs train, val and test images")
        if facts.cap and config.split != "karpathy":
            rng = random.Random(seed_for("cap", task.name, part))
            kept_places = rng.sample(range(len(images)), min(len(images), facts.cap[part]))
            task.parts[part] = [images[i] for i in sorted(kept_places)]
    return dataset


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
    rules = Rules(config.tokens)
    kept = {}
    for name, images in groups.items():
        where = source.replace("{}", name)
        if rules.drops_markers:
            bare = [image._replace(captions=[without_markers(c, rules) for c in image.captions]) for image in images]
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


# A user's own choice of images, of tasks and of their order.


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


def in_order(tasks: Sequence[Task], order: str) -> list[Task]:
    """Only the order of learning changes: each task keeps its images, also under the incremental split."""
    by_name = {task.name.casefold(): task for task in tasks}
    names = [clean(name).casefold() for name in next(csv.reader([clean(order)], skipinitialspace=True))]
    if sorted(names) != sorted(by_name):
        raise UserError(f"--order {order}: name each task once; they are {', '.join(task.name for task in tasks)}")
    return [by_name[name] for name in names]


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
                how = f"the nearest are {nearest(category.casefold(), known)}"
                raise UserError(f"{path}: task {name!r} has the unknown category {category!r}; {how}")
        tasks[clean(name)] = [spelling[clean(category).casefold()] for category in categories]
    return tasks


def check_task_name(name: str, earlier: Collection[str], where: str) -> None:
    if not 0 < len(name) <= MAX_NAME:
        raise UserError(f"{where}: a task's name must have 1 to {MAX_NAME} characters")
    for other in earlier:
        if other.casefold() == name.casefold():
            how = "spell them alike, or rename one"
            raise UserError(f"{where}: the tasks {other!r} and {name!r} differ only in case or spacing; {how}")


def clean(name: str) -> str:
    """A typed name without the differences that nobody can see."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\u200b", "").split())


# Captions to tokens, vocabularies and tags.


SPECIALS = ("<pad>", "<start>", "<end>", "<unk>")
PAD, START, END, UNKNOWN = range(4)
MAX_TOKENS = 1000  # COCO's longest caption has about 60, and a radiology report may have 400
_MAX_CHARACTERS = 10_000

# Nearly every caption is plain words, commas and a final stop. NLTK's two dozen rules then come down
# to a split at spaces, which is many times faster.
PLAIN = re.compile(r"(?:[a-z0-9 ]|, |-(?=[a-z]))*+\.?")
SPLIT_BY_NLTK = re.compile("cannot|gimme|gonna|gotta|lemme|wanna")
INVISIBLE = str.maketrans("", "", "\u200b\ufeff\u00ad\0")
TYPESET = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"") | INVISIBLE
_MARKER = re.compile(r"<\|?/?(s|start|end|[bes]os|pad|(start|end)oftext)\|?>|\[(start|end|[bes]os|pad|cls|sep)\]"
                     r"|\b(start|end)seq\b", re.IGNORECASE)  # fmt: skip
_CHAT_MARKER = re.compile(r"<\|[\w.-]+\|>|</?(end|start|begin)_of_\w+>|</?(image|fake_token_around_image|global-img)>")
_ENTITY = re.compile(r"&(#\d+;|#[xX][\da-fA-F]+;|\w+;)")
_WHOLE = re.compile(r"</?[a-z][\w-]*>|(?<!\S)[@#][^\W\d_]+")
# Chinese, Japanese, Thai, Lao, Tibetan, Burmese and Khmer, with the punctuation of the first two.
_UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff01-\uff0f\uff1a-\uff1f\U00020000-\U0003ffff]"
_MARKS = "".join(c for c in map(chr, range(0xE00, 0x1800)) if unicodedata.category(c) in ("Mn", "Mc"))
CHARACTER = re.compile(f"{_UNSPACED}[{_MARKS}]*")  # with the marks that are written on it

STOP_WORDS = frozenset(
    """a about above across after against all along also am among an and another any are around as at
    be been before behind being below beneath beside between both but by can could did do does down
    during each for from had has have he her here hers him his how i if in inside into is it its just
    me my near no not of off on one onto or other our out outside over own she so some such than that
    the their them then there these they this those through to too toward towards under underneath up
    upon us very was we were what when where which while who whose will with within without would you
    your s t""".split()  # noqa: SIM905
)


def tokenize(caption: str, rules: Rules = TODAY) -> list[str]:
    """Lower case, then NLTK's `word_tokenize`; the line is kept whole, so no NLTK data is needed.

    Inner full stops and other scripts' punctuation are split off too. <unk>, <person>, @name and #topic stay whole.
    """
    line = unescaped(caption, rules).lower().strip()
    if PLAIN.fullmatch(line) and not SPLIT_BY_NLTK.search(line):
        return line.replace(",", " , ").replace(".", " .").split()
    from nltk import word_tokenize  # half a second to import

    line = unicodedata.normalize("NFC", line).translate(TYPESET)
    line = " ".join((in_characters(line) if rules.cuts_unspaced else line).split())
    if not rules.splits_inner_stops:
        return word_tokenize(line, preserve_line=True)
    line = "".join(f" {c} " if not c.isascii() and unicodedata.category(c)[0] == "P" else c for c in line)
    line = re.sub(r"(?<![\w.])((?:[^\s.]|\.(?=\d))+)\.(?=[\s\"')\]]|$)", r"\1 .", line)  # but not u.s. or ...
    spaced = " ".join(word_tokenize(line, preserve_line=True)).replace("< unk >", SPECIALS[UNKNOWN])
    for whole in _WHOLE.findall(line) if rules.keeps_placeholders else ():
        apart = " ".join(word_tokenize(whole, preserve_line=True))
        spaced = re.sub(rf"(?<!\S){re.escape(apart)}(?!\S)", whole, spaced)
    return spaced.split()


def unescaped(caption: str, rules: Rules = TODAY) -> str:
    """With HTML's entities decoded, but only whole ones: `html.unescape` alone would also change R&notes."""

    def decoded(found: re.Match[str]) -> str:
        return html.unescape(found[0]) if found[1].startswith("#") or found[1] in html5 else found[0]

    return _ENTITY.sub(decoded, caption) if "&" in caption and rules.decodes_entities else caption


def without_markers(caption: str, rules: Rules = TODAY) -> str:
    """Drop <start>, <end> and their kin, which other programs and models put around a caption."""
    bare = _MARKER.sub(" ", caption)
    bare = _CHAT_MARKER.sub(" ", bare) if rules.drops_chat_markers else bare
    return caption if bare == caption else " ".join(bare.split())


def in_characters(caption: str) -> str:
    """With spaces around each character of a script that has none."""
    return caption if caption.isascii() else CHARACTER.sub(r" \g<0> ", caption)


def joined(tokens: Sequence[str], rules: Rules = TODAY) -> str:
    """Tokens with spaces between them, but for those of a script that has none."""
    text = " ".join(tokens)
    return re.sub(f"(?<={_UNSPACED}) | (?={_UNSPACED})", "", text) if rules.cuts_unspaced else text


def written_tokens(caption: str, rules: Rules) -> list[str]:
    """The inverse of `joined`."""
    return (in_characters(caption) if rules.cuts_unspaced else caption).split()


def _is_word(token: str) -> bool:
    """Letters, with the marks and joiners that scripts such as Devanagari write inside a word."""
    return token[0].isalpha() and all(unicodedata.category(c) in ("Mn", "Mc", "Cf") or c.isalpha() for c in token)


def is_blank(caption: str, rules: Rules = TODAY) -> bool:
    return not (caption.translate(TYPESET) if rules.invisible_is_blank else caption).strip()


def overlong(caption: str) -> str:
    """Why a caption is too long; empty if it is not."""
    if len(caption) > _MAX_CHARACTERS:
        return f"a caption has {len(caption):,} characters; the limit is {_MAX_CHARACTERS:,}"
    if len(caption) > MAX_TOKENS and (length := len(tokenize(caption))) > MAX_TOKENS:
        return f"a caption has {length:,} words; the limit is {MAX_TOKENS:,}"
    return ""


def check_length(caption: str, where: str) -> None:
    if why := overlong(caption):
        raise UserError(f"{where}: {why}; {ways_out('shorten it', 'leave it out with --skip-missing')}")


@dataclass(frozen=True)
class Tokens:
    """All captions of some images, tokenised once."""

    words: list[str]  # the distinct words
    ids: np.ndarray  # (tokens,) places in `words`, caption after caption
    lengths: np.ndarray  # (captions,)
    images: np.ndarray  # (captions,) the image that each describes
    rules: Rules = TODAY

    @classmethod
    def of(
        cls, captions: Sequence[Sequence[str]], rules: Rules = TODAY, cut: Callable[[str], list[str]] | None = None
    ) -> "Tokens":
        """From each image's captions. `cut` stands in for `tokenize`."""

        def tokens_of(caption: str) -> list[str]:
            return cut(unescaped(caption, rules)) if cut else tokenize(caption, rules)

        index: dict[str, int] = defaultdict(count().__next__)
        ids: list[int] = []
        lengths = []
        for group in captions:
            for tokens in map(tokens_of, group):
                ids += map(index.__getitem__, tokens)
                lengths.append(len(tokens))
        images = np.repeat(np.arange(len(captions)), [len(group) for group in captions])
        return cls(list(index), np.array(ids, np.int32), np.array(lengths), images, rules)

    def frequent(self, min_count: int = 1) -> list[str]:
        """The words seen at least `min_count` times, the most frequent first."""
        ranked = sorted(zip((-np.bincount(self.ids)).tolist(), self.words, strict=True))
        return [word for minus_count, word in ranked if -minus_count >= min_count and word not in SPECIALS]

    def vocabulary(self, min_count: int) -> list[str]:
        return [*SPECIALS, *self.frequent(min_count)]

    def tags(self, most: int) -> list[str]:
        is_word = _is_word if self.rules.tags_with_marks else str.isalpha
        return [word for word in self.frequent() if is_word(word) and word not in STOP_WORDS][:most]

    def encoded(self, vocabulary: Sequence[str], unknown: int = UNKNOWN) -> np.ndarray:
        """(tokens,) places in `vocabulary`."""
        index = {word: place for place, word in enumerate(vocabulary)}
        return np.array([index.get(word, unknown) for word in self.words], np.int32)[self.ids]


# A file of features.

# The limits keep sums of width² products of two values finite.
_MAX_WIDTH = 32_768
_MAX_VALUE = 1e9
NOT_NPZ = (KeyError, ValueError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error)


@dataclass
class Features:
    """The vectors of some images, by id."""

    places: dict[str, int]  # in `matrix`
    matrix: np.ndarray  # (images, width)

    def of(self, images: Sequence[Image]) -> np.ndarray:
        if lacking := [image.id for image in images if str(image.id) not in self.places]:
            raise UserError(f"{len(lacking)} image(s) have no feature (the first: id {lacking[0]})")
        return self.matrix[[self.places[str(image.id)] for image in images]]


def read_features(path: Path) -> Features:
    """From an .npz file with the arrays `ids` and `features`, which has a row for each id."""
    with opened_features(path) as (ids, stored):
        matrix = checked_features(stored["features"], ids, path)
    if matrix.ndim > 2:
        raise UserError(f"{path} has several rows for each image; store their mean")
    return Features({name: place for place, name in enumerate(ids)}, matrix)


@contextmanager
def opened_features(path: Path) -> Iterator[tuple[list[str], Any]]:
    """An .npz file's ids, and the file."""
    try:
        with np.load(path) as stored:
            ids = stored["ids"].astype(str).ravel().tolist()
            if twice := [name for name, times in Counter(ids).items() if times > 1]:
                raise UserError(f"{path}: {len(twice)} id(s) stand twice or more (the first: {twice[0]}); keep one")
            yield ids, stored
    except NOT_NPZ as error:
        raise UserError(f"{path} is not an .npz file with the arrays ids and features ({error})") from error


def check_shape(shape: tuple[int, ...], dtype: np.dtype, ids: int, source: object) -> None:
    if len(shape) not in (2, 3) or shape[0] != ids or 0 in shape or dtype.kind not in "fiub":
        raise UserError(f"{source}: needs a row of numbers, or several, for each of its {ids} ids, not {shape}")
    if shape[-1] > _MAX_WIDTH:
        how = f"the limit is {_MAX_WIDTH:,}, so pool them, or keep a feature's rows apart"
        raise UserError(f"{source}: a row has {shape[-1]:,} numbers; {how}")


def checked_features(features: np.ndarray, ids: Sequence[str], source: object) -> np.ndarray:
    check_shape(features.shape, features.dtype, len(ids), source)
    features = np.require(features, np.float16 if features.dtype == np.float16 else np.float32, "W")
    in_range = np.isfinite(features) if features.dtype == np.float16 else abs(features) <= _MAX_VALUE  # NaN is not
    if len(bad := np.flatnonzero(~in_range.reshape(len(ids), -1).all(1))):
        where = f"(the first: id {ids[bad[0]]}); make them again"
        raise UserError(f"{source}: {len(bad)} row(s) hold a number beyond ±{_MAX_VALUE:g}, NaN or infinity {where}")
    return features
