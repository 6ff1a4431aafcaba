"""The RATT paper's two splits into tasks, and the public datasets: each one's facts, and then its reader.

To add a dataset, put its reader into READERS, at the foot, and its name into `config.SPLITS`.
"""

import os
import random
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

from config import Config
from ratt_captioning.cells import captions_in
from ratt_captioning.datasets import toy
from ratt_captioning.datasets.choosing import in_order, read_task_file
from ratt_captioning.datasets.coco_files import read_coco_categories, read_coco_images
from ratt_captioning.datasets.download import Remote, download
from ratt_captioning.datasets.json_rows import json_records
from ratt_captioning.datasets.parse_cache import Reader, parsed_once
from ratt_captioning.datasets.table import read_table
from ratt_captioning.datasets.tasks import PART_NAMES, PARTS, Dataset, Image, Parts, Task, cleaned, listed_ids
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import decode, expecting, read_text, seed_for
from ratt_captioning.resolving import download_folder
from ratt_captioning.storage.older import rules_of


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
    published_size: Mapping[str, int] = {}  # by split; fewer training images cannot be the published data
    s_max_ablation: tuple[int, ...] = ()  # the values in the supplement's Figures 3 to 5
    downloads: Callable[[Config], list[Remote]] | None = None  # the files that a run needs
    photos_on_request: tuple[str, str] | None = None  # their folder, and how to get them
    corrupt_photos: tuple[str, ...] = ()  # in the official download
    is_video: bool = False


# MS-COCO. The toy data has its layout.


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


_SITE = "https://s3.amazonaws.com/images.cocodataset.org"
_LISTING = "annotations/image_info_test2014"
COCO_TEST_SERVER = [  # only `submit` needs these
    Remote(f"{_SITE}/zips/test2014.zip", "04127eef689ceac55e3a572c2c92f264", ("test2014",)),
    Remote(f"{_SITE}/{_LISTING}.zip", "25304cbbafb2117fb801c0f7218fdbba", (f"{_LISTING}.json",)),
]


def coco_downloads(config: Config) -> list[Remote]:
    kinds = [f"annotations/{kind}_{part}2014.json" for kind in ("captions", "instances") for part in ("train", "val")]
    wanted = [
        Remote(f"{_SITE}/annotations/annotations_trainval2014.zip", "0a379cfc70b0e71301e0f377548639bd", (*kinds,))
    ]
    is_one_task = config.split == "karpathy"
    needs_photos = not config.features and config.encoder != "boxes"
    if is_one_task:
        karpathy = "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip"
        wanted.append(Remote(karpathy, unpacks=("dataset_coco.json",)))
    if needs_photos:
        wanted.append(Remote(f"{_SITE}/zips/train2014.zip", "0da8c0bd3d6becc4dcb32757491aca88", ("train2014",)))
        wanted.append(Remote(f"{_SITE}/zips/val2014.zip", "a3d79f5ed8d289b7a7554ce06a5782b3", ("val2014",)))
    return wanted


COCO = Facts(
    "MS-COCO",
    page="https://cocodataset.org/#explore?id={}",
    credit="the COCO Consortium, CC BY 4.0",
    tasks=COCO_TASKS,
    published_size={"disjoint": 55_000, "karpathy": 113_287},
    s_max_ablation=(50, 250, 400, 1000),
    downloads=coco_downloads,
    corrupt_photos=("COCO_train2014_000000167126.jpg",),
)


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
        dataset = Dataset(split_by_category(parts, set(known), config))
        if config.split == "incremental" and config.dataset == "toy":
            dataset.together = count_together(parts)
    for task in dataset.tasks:
        held_out = task.parts["val"]
        half = len(held_out) // 2
        task.parts |= {"test": held_out[:half], "val": held_out[half:]}
    return dataset


def read_karpathy(path: Path, root: Path, config: Config) -> Dataset:
    """His file is a table's records, with COCO's id in each."""
    keys = frozenset({"images", "filepath", "filename", "cocoid", "split", "sentences", "raw"})
    parts: Parts = {part: [] for part in PARTS}
    with expecting(path, "Karpathy's split of COCO (give any other dataset to --dataset table)"):
        for where, record in json_records(path, read_text(path), keys).items():
            captions = [caption.strip() for caption in captions_in(record["sentences"], where, rules_of(config))]
            photo = os.path.join(root, record["filepath"], record["filename"])
            parts[PART_NAMES[record["split"]]].append(Image(record["cocoid"], photo, captions))
    return Dataset([Task("all", cleaned(parts, config, path.name))])


# Flickr30k, with the phrase types of Flickr30k Entities as its categories.


def flickr30k_downloads(config: Config) -> list[Remote]:
    site = "https://raw.githubusercontent.com/BryanPlummer/flickr30k_entities/master"
    return [Remote(f"{site}/{name}") for name in ("annotations.zip", "train.txt", "val.txt", "test.txt")]


FLICKR30K = Facts(
    "Flickr30k",
    page="http://hockenmaier.cs.illinois.edu/DenotationGraph/",
    credit="Young et al., for non-commercial research",
    tasks={name: [name] for name in ("scene", "animals", "vehicles", "instruments")},  # RATT supplement, §1.4
    cap={"train": 7000, "val": 250, "test": 250},
    published_size={"incremental": 15_600},
    s_max_ablation=(50, 400, 2000, 6000),
    downloads=flickr30k_downloads,
    photos_on_request=(
        "flickr30k-images",
        "fill in the form at http://hockenmaier.cs.illinois.edu/DenotationGraph/, unpack flickr30k-images.tar",
    ),
)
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
    return Dataset(split_by_category(parts, together, config), together)


# Youtube2Text, which is also called MSVD.

MSVD = Facts(
    "Youtube2Text",
    page="https://www.cs.utexas.edu/users/ml/clamp/videoDescription/",
    credit="Chen and Dolan",
    published_size={"": 1200},
    is_video=True,
)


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
            Image(int(v[3:]), str(videos.get(clips[v], root / "YouTubeClips" / f"{clips[v]}.avi")), texts)
            for v, texts in captions.items()
        ]
    for one, other in combinations(PARTS, 2):
        if both := {clip.path for clip in parts[one]} & {clip.path for clip in parts[other]}:
            first = Path(min(both)).stem
            say(f"warning: {len(both)} clip(s) are in both {one} and {other}, which inflates scores; one is {first}")
    return Dataset([Task("all", cleaned(parts, config, "sents_{}_lc_nopunc.txt"))])


# Every dataset.

READERS: dict[str, Reader] = {
    "toy": read_coco,
    "coco": parsed_once(read_coco),
    "flickr30k": read_flickr30k,
    "msvd": read_msvd,
    "table": read_table,
}
FACTS = {
    "toy": Facts("toy data", tasks=toy.TASKS),
    "coco": COCO,
    "flickr30k": FLICKR30K,
    "msvd": MSVD,
    "table": Facts("own data"),
}


def facts_of(dataset: str) -> Facts:
    return FACTS.get(dataset, Facts(dataset))


def read_dataset(config: Config, usable: Callable[[list[Image]], set[str]] | None = None) -> Dataset:
    """The tasks that the settings describe. `usable` gives the ids that --skip-missing keeps."""
    facts = facts_of(config.dataset)
    root = Path(config.data) if config.data else toy.folder()
    if not root.exists():
        how = f", or fetch it with `ratt.py download --dataset {config.dataset}`"
        raise UserError(f"{root} does not exist; name the data with --data{how if facts.downloads else ''}")
    dataset = READERS[config.dataset](root, config)
    for task in dataset.tasks:
        task.rules = rules_of(config)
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


def fetch(config: Config) -> None:
    """Download what a run lacks, unless the user has named a folder of their own."""
    facts = facts_of(config.dataset)
    root = download_folder(config.dataset)
    if config.data != str(root) or not facts.downloads:
        return
    download(facts.downloads(config), root)
    if facts.photos_on_request and not config.features:
        folder, how = facts.photos_on_request
        if not (root / folder).is_dir():
            raise UserError(
                f"{facts.label}'s photos are given on request: {how} so that {root / folder} has them, and rerun"
            )
