"""Annotation files to tasks: the paper's two splits, then a reader for each public dataset. Imports no torch.

A user's own table is read in table.py. The data then goes through text.py (captions to words), features.py (photos to
vectors) and corpus.py (both, on the device).
"""

import csv
import io
import os
import pickle
import random
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from itertools import combinations, product
from pathlib import Path

from filelock import FileLock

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
from table import read_table
from tasks import PARTS, Dataset, Image, Parts, Task, check_task_name, clean, cleaned, expecting, listed_ids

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
        listed = listed_ids(config)
        dataset.tasks = [task.only(listed) for task in dataset.tasks]
    if config.order:
        dataset.tasks = _ordered(dataset.tasks, config.order)
    if usable:
        kept = usable(dataset.images())
        dataset.tasks = [task.only(kept) for task in dataset.tasks]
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
        how = "COCO 2014 is needed (2017 divides the photos otherwise); give any other dataset to --dataset table"
        raise UserError(f"{root} holds no annotations/captions_train2014.json: {how}, as docs/data.md shows")
    parts = {}
    known = []
    for part in ("train", "val"):
        names, labels = ([], {}) if whole else read_coco_categories(root / f"annotations/instances_{part}2014.json")
        known += names
        parts[part] = read_coco_images(root, f"{part}2014", labels)
    parts = cleaned(parts, config, "captions_{}2014.json")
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
    code = [Path(__file__).with_name(name) for name in ("data.py", "tasks.py", "text.py")]
    files = [*root.glob("*.json"), *root.glob("annotations/*.json"), *code]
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
                _ = task.tokens, task.fingerprint  # so that they are cached too
            notices = said.getvalue().splitlines()
            write_whole(cached, pickle.dumps((dataset, notices)))
    for notice in notices:
        say(notice)
    return dataset


def read_karpathy(path: Path, root: Path, config: Config | None = None) -> Dataset:
    keys = frozenset({"images", "filepath", "filename", "cocoid", "split", "sentences", "raw"})
    parts: Parts = {part: [] for part in PARTS}
    with expecting(path, "Karpathy's split of COCO (give any other dataset to --dataset table)"):
        for entry in read_json(path, keys)["images"]:
            captions = [sentence["raw"].strip() for sentence in entry["sentences"]]
            photo = os.path.join(root, entry["filepath"], entry["filename"])
            part = "train" if entry["split"] == "restval" else entry["split"]
            parts[part].append(Image(entry["cocoid"], photo, captions))
    return Dataset([Task("all", cleaned(parts, config or Config(), path.name))])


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
    parts = cleaned(parts, config, "{}.txt")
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
    return Dataset([Task("all", cleaned(parts, config, "sents_{}_lc_nopunc.txt"))])


READERS: dict[str, Callable[[Path, Config], Dataset]] = {
    "toy": read_coco,
    "coco": read_coco_cached,
    "flickr30k": read_flickr30k,
    "msvd": read_msvd,
    "table": read_table,
}


# For scripts written against earlier releases.

from table import COLUMNS, PART_NAMES, table_rows  # noqa: E402, F401
from tasks import MAX_NAME, with_captions  # noqa: E402, F401
