"""`--dataset table`: from a user's rows, which rows.py reads, to tasks with their three parts."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from urllib.parse import unquote

from base import UserError, say
from data import PART_NAMES, PARTS, Dataset, Image, check_length, check_task_name, clean, cleaned
from ratt_captioning.datasets.cells import KEY, Columns, Sheet, captions_in, is_prompt, photos_in, plain_name, text_in
from ratt_captioning.datasets.parts import group_key, in_parts
from ratt_captioning.datasets.rows import read_sheet
from ratt_captioning.files import PHOTO_SUFFIXES, visible_files
from ratt_captioning.settings import Config
from ratt_captioning.storage.older import Rules, rules_of


def read_table(path: Path, config: Config) -> Dataset:
    found = read_rows(path, config)
    tasks = found.tasks()
    for name, images in tasks.items():
        if len(images) < len(PARTS):
            count = f"task {name!r} has {len(images)} image(s) with a caption"
            raise UserError(f"{found.first_row[name]}: {count}, and needs at least 3; is its name misspelt?")
    return in_parts(tasks, found.given, found.groups, config)


def read_rows(path: Path, config: Config) -> "Rows":
    try:
        return Rows(path, config)
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply; give each caption its own row") from error


class Rows:
    """What a table's rows say."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path, self.config, self.rules = path, config, rules_of(config)
        self.captions: dict[str, dict[str, list[str]]] = {}  # task -> image -> captions
        self.photos: dict[str, str] = {}  # image -> its file
        self.first_row: dict[str, str] = {}  # of each task
        self.given: dict[str, str] = {}  # file -> the part that the table gives it
        self.groups: dict[str, list[str]] = {}  # file -> the keys of its groups
        self.folders: dict[str, list[str]] = {}  # file -> the folders and keys that it lies under
        sheet = read_sheet(path, config)
        columns = _roles(self.path, sheet, self.rules)
        self.folder = Path(self.config.photos or (self.path if self.path.is_dir() else self.path.parent))
        self.spellings = Spellings()
        self.names_tasks = "task" in columns
        self.endings = Endings(self.folder, self.rules)
        self.folders_may_be_classes = KEY in sheet.header or not self.rules.strict_reading
        views = {}  # by row, the names in it for each of its photos
        for where, cells in sheet.rows.items():
            row = {role: text_in(cells[columns[role][0]], where) for role in columns.keys() - {"image", "caption"}}
            views[where] = [row | {"image": name} for name in photos_in(cells[columns["image"][0]], where) or [""]]
        folders = defaultdict(set)
        for row in chain.from_iterable(views.values()):
            is_only_a_key = KEY in sheet.header and os.path.isfile(self.folder / _as_path(row["image"]))
            folders[row["image"]].add(None if is_only_a_key else row.get("folder"))
        self.names_repeat = any(len(own) > 1 for own in folders.values())
        lists_of_words = []
        for where, cells in sheet.rows.items():
            texts = [text for at in columns["caption"] for text in captions_in(cells[at], where, self.rules)]
            if self.rules.strict_reading and is_prompt(dict(zip(sheet.header, cells, strict=False))):
                continue
            if len(columns["caption"]) > 1:  # a row need not fill them all
                texts = [text for text in texts if text.strip()]
            photos = [self._add(where, {"task": "all"} | row, texts or [""]) for row in views[where]]
            for photo in photos if len(photos) > 1 else ():
                self.groups.setdefault(photo, []).append(f"group of {photos[0]}")
            if len(texts) > 2 and all(len(text.split()) == 1 for text in texts):
                lists_of_words.append(where)
        if not self.captions:
            raise UserError(f"{path} has no rows below its header")
        most = None if self.rules.follows_subjects else 1
        self.groups = {photo: list(dict.fromkeys(keys))[:most] for photo, keys in self.groups.items()}
        self._check_one_name_each()
        if self.rules.part_folders and "split" not in columns | sheet.columns:  # also not turned off
            self.given = _parts_by_folder(self.path, self.folders)
        if lists_of_words:
            how = f"as in {len(lists_of_words) - 1} more row(s); if a list holds one caption's words, join them"
            say(f"warning: {lists_of_words[0]}: each of its captions is one word, {how}")

    def _add(self, where: str, row: Mapping[str, str], captions: Sequence[str]) -> str:
        """Return the photo's file."""
        for role in ("image", "task"):
            if not row[role].strip():
                raise UserError(f"{where}: the {role} is empty; every row needs one")
        task = clean(row["task"])
        if task not in self.captions:
            check_task_name(task, self.captions, where)
            self.first_row[task] = where
        image = self._image(where, row)
        for caption in captions:
            if not self.config.skip_missing:
                check_length(caption, where)
            self.captions.setdefault(task, {}).setdefault(image, []).append(" ".join(caption.split()))
        if group := clean(row.get("group", "")):
            key = group_key(group) if self.rules.follows_subjects else f"group {group}"
            self.groups.setdefault(self.photos[image], []).append(key)
        if "split" in row:
            part = PART_NAMES.get(clean(row["split"]).casefold())
            if not part:
                raise UserError(f"{where}: the split {row['split']!r} is not train, val or test")
            if (above := self.given.setdefault(self.photos[image], part)) != part:
                raise UserError(f"{where}: {image} is in {part} here and in {above} above")
        return self.photos[image]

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
            if not fitting:
                fitting = self._by_ending(whole, name)
            if len(fitting) > 1:
                raise UserError(f"{where}: {image} fits both {fitting[0]} and {fitting[1]}; write its whole name")
            self.photos[image] = photo = (fitting or places)[0]
            place = Path(photo).relative_to(self.folder) if Path(photo).is_relative_to(self.folder) else Path(photo)
            self.folders[photo] = list(place.parts[:-1])
        self.folders[self.photos[image]] += folder.split("/")
        return image

    def _by_ending(self, whole: str, name: str) -> list[str]:
        """With --features alone, photos are not needed, and so not searched for."""
        if not self.rules.loose_endings:
            return self.endings.of(name) if self.config.photos and self.rules.searches_subfolders else []
        if self.config.features and not self.config.photos:
            return []
        return self.endings.of(whole) or (self.endings.of(name) if self.folders_may_be_classes else [])

    def _check_one_name_each(self) -> None:
        """A path's beginning may be another machine's. But of two paths with one ending, one names a missing photo."""
        names: dict[str, str] = {}
        for image, photo in self.photos.items():
            short, long = sorted((names.setdefault(photo, image), image), key=len)
            one, other = (f"/{posixpath.dirname(name).strip('/')}" for name in (short, long))
            if "/" in short and not other.casefold().endswith(one.casefold()) and self.rules.loose_endings:
                raise UserError(f"{self.path}: both {short} and {long} lead to {photo}; is one of them missing?")

    def tasks(self) -> dict[str, list[Image]]:
        tasks = {task: [Image(i, self.photos[i], own[i]) for i in sorted(own)] for task, own in self.captions.items()}
        return cleaned(tasks, self.config, f"{self.path.name}, task '{{}}'")


def _parts_by_folder(source: Path, folders: Mapping[str, list[str]]) -> dict[str, str]:
    """File -> part, if folders such as test/ hold some photos out. Folders that all photos share say nothing."""
    shared = len(os.path.commonprefix(list(folders.values())))
    names = {photo: {name.casefold() for name in own[shared:]} for photo, own in folders.items()}
    meaning = dict(PART_NAMES)
    present = {meaning.get(name) for own in names.values() for name in own}
    meaning["eval"] = "val" if "test" in present and "val" not in present else "test"
    given = {}
    for photo, own in names.items():
        parts = {meaning.get(name) for name in own}  # test/train/ holds test photos of trains
        given[photo] = next((part for part in ("test", "val") if part in parts), "train")
    counts = Counter(given.values())
    if not 0 < counts["train"] < len(given):
        return {}
    say(f"{source.name}: its folders are the split ({', '.join(f'{counts[part]} {part}' for part in PARTS)})")
    return given


def _as_path(cell: str) -> str:
    return posixpath.normpath(cell.strip().replace("\\", "/"))


def _roles(path: Path, sheet: Sheet, rules: Rules) -> Columns:
    """The sheet's columns, with a split column of any name, and Karpathy's `filepath` as the folder of `filename`."""
    header = sheet.header
    columns = dict(sheet.columns)
    if not rules.several_caption_columns and "caption" in header:
        columns["caption"] = [header.index("caption")]

    def holds_parts(place: int) -> bool:
        parts = sum(clean(str(cells[place])[:20]).casefold() in PART_NAMES for cells in sheet.rows.values())
        return 2 * parts > len(sheet.rows)

    if not rules.subjects_together or any(map(holds_parts, columns.get("group", []))):
        columns.pop("group", None)
    if KEY in header:
        columns["folder"] = [header.index(KEY)]
    others = [place for place in range(len(header)) if not any(place in places for places in columns.values())]
    for place in list(others):
        names = plain_name(header[place]), plain_name(header[columns["image"][0]])
        if rules.split_of_any_name and "split" not in columns and holds_parts(place):
            columns["split"] = [others.pop(others.index(place))]
        elif rules.folder_column and names == ("filepath", "filename"):
            columns["folder"] = [others.pop(others.index(place))]
    columns = {role: places for role, places in columns.items() if places}  # --columns may leave a role out
    if unread := [header[place] for place in others if header[place]]:
        read = ", ".join(f"{'+'.join(header[i] for i in places)} as the {role}" for role, places in columns.items())
        say(f"{path.name}: reading {read}; passing over {', '.join(unread)}")
    return columns


# From a photo's name in a table to its file.

_FOREIGN = re.compile(r"/|~|\.\./|\w+:/")  # a path that does not count from the table's folder, or an address
_ANY_PHOTOS = re.compile(r"(image|img|photo|picture|pic|jpe?g|file|upload)s?|media|data", re.I)  # of a folder's name
_ANY_PART = re.compile(r"(train|val|test).*|\d+", re.I)
_MANY = 100  # namesakes in other folders than a path's, of which none can be told to be meant


class Spellings(dict[str, dict[str, list[str]]]):
    """Finds the photos that a path may mean, where it lacks its suffix or spells a letter such as é the other way."""

    def __missing__(self, folder: str) -> dict[str, list[str]]:
        entries = self[folder] = defaultdict(list)  # by a name's composed form
        for name in sorted(os.listdir(folder or os.curdir)) if os.path.isdir(folder or os.curdir) else ():
            for meant in _names_of(name):
                entries[meant].append(os.path.join(folder, name))
        return entries

    def of(self, path: str, is_wanted: Callable[[str], bool] = os.path.isfile) -> list[str]:
        folder, name = os.path.split(path)
        folders = [folder] if folder == path or os.path.isdir(folder or os.curdir) else self.of(folder, os.path.isdir)
        return [e for one in folders for e in self[one].get(unicodedata.normalize("NFC", name), ()) if is_wanted(e)]


def _names_of(file: str) -> list[str]:
    stem, suffix = os.path.splitext(name := unicodedata.normalize("NFC", file))
    return [name, stem] if suffix.lower() in PHOTO_SUFFIXES else [name]


def _loose(name: str) -> str:
    """Without what Windows, an address or a spreadsheet changes: case, %20, leading zeros and a number's .0."""
    name = unicodedata.normalize("NFC", unquote(name)).casefold()
    return re.sub(r"^0*(\d+)(?:\.0$)?(?=$|\.)", r"\1", name)


class Endings:
    """Finds the photos below a folder whose paths end as a given one does."""

    def __init__(self, folder: Path, rules: Rules) -> None:
        self.folder, self.rules = folder, rules

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        """The files under each ending of their paths, from their name up to our folder's."""
        found = defaultdict(list)
        for file in visible_files(self.folder):
            folders = [_loose(name) for name in file.parts[max(0, len(self.folder.parts) - 1) : -1]]
            for name, first in product(_names_of(file.name), range(len(folders) + 1)):
                found["/".join([*folders[first:], _loose(name)])].append(file)
        return found

    def of(self, path: str) -> list[str]:
        """Those that share the most of its folders. One that is spelled as given comes before the others."""
        names = path.split("/")
        endings = ("/".join(map(_loose, names[first:])) for first in range(len(names)))
        ending = next(filter(self._by_ending.__contains__, endings), "")
        files = self._by_ending.get(ending, [])
        if (shared := ending.count("/")) < len(names) - 1:
            may_have_moved = self.rules.loose_endings and len(files) < _MANY
            files = [file for file in files if may_have_moved and self._has_moved(path, file, shared)]
        exact = [file for file in files if unicodedata.normalize("NFC", names[-1]) in _names_of(file.name)]
        return list(map(str, exact or (files if self.rules.loose_endings else ())))

    def _has_moved(self, path: str, file: Path, shared: int) -> bool:
        """Whether a path may begin with folders of another machine. cats/1.jpg must not be taken for dogs/1.jpg."""
        differing, named = file.parents[shared], path.split("/")[-shared - 2]
        if self.folder.is_relative_to(differing):  # the path has all the folders that the file has below ours
            return not (self.folder / named).is_dir()
        is_known = not all(_ANY_PHOTOS.fullmatch(f.name) or _ANY_PART.fullmatch(f.name) for f in file.parents[:shared])
        if self.rules.strict_reading and not (is_known or _ANY_PHOTOS.fullmatch(differing.name)):
            return False
        return bool(_FOREIGN.match(path)) and not (differing.parent / (named or "-")).is_dir()
