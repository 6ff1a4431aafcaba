"""From a photo's name in a table to its file."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from itertools import product
from pathlib import Path
from urllib.parse import unquote

from ratt_captioning.files import PHOTO_SUFFIXES, visible_files
from ratt_captioning.storage.older import Rules

_FOREIGN = re.compile(r"/|~|\.\./|\w+:/")  # a path that does not count from the table's folder, or an address
_ANY_PHOTOS = re.compile(r"(image|img|photo|picture|pic|jpe?g|file|upload)s?|media|data", re.I)  # of a folder's name
_ANY_PART = re.compile(r"(train|val|test).*|\d+", re.I)
_MANY = 100  # namesakes in other folders than a path's, of which none can be told to be meant


class Spellings:
    """Finds the photos that a path may mean, where it lacks its suffix or spells a letter such as é the other way."""

    def __init__(self) -> None:
        self._listed: dict[str, dict[str, list[str]]] = {}  # folder -> a name's composed form -> entries

    def _entries(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listed:
            entries = defaultdict(list)
            for name in sorted(os.listdir(folder or os.curdir)) if os.path.isdir(folder or os.curdir) else ():
                for meant in _names_of(name):
                    entries[meant].append(os.path.join(folder, name))
            self._listed[folder] = entries
        return self._listed[folder]

    def _meant(self, path: str) -> list[str]:
        folder, name = os.path.split(path)
        folders = [folder] if folder == path or os.path.isdir(folder or os.curdir) else self._meant(folder)
        return [entry for one in folders for entry in self._entries(one).get(unicodedata.normalize("NFC", name), ())]

    def of(self, path: str) -> list[str]:
        return [entry for entry in self._meant(path) if os.path.isfile(entry)]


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
            files = [file for file in files if self._has_moved(path, file, shared)] if len(files) < _MANY else []
        exact = [file for file in files if unicodedata.normalize("NFC", names[-1]) in _names_of(file.name)]
        return list(map(str, exact or files * self.rules.loose_endings))

    def _has_moved(self, path: str, file: Path, shared: int) -> bool:
        """Whether a path may begin with folders of another machine. cats/1.jpg must not be taken for dogs/1.jpg."""
        differing, named = file.parents[shared], path.split("/")[-shared - 2]
        if self.folder.is_relative_to(differing):  # the path has all the folders that the file has below ours
            return self.rules.loose_endings and not (self.folder / named).is_dir()
        is_known = not all(_ANY_PHOTOS.fullmatch(f.name) or _ANY_PART.fullmatch(f.name) for f in file.parents[:shared])
        if self.rules.strict_reading and not (is_known or _ANY_PHOTOS.fullmatch(differing.name)):
            return False
        return (
            self.rules.loose_endings and bool(_FOREIGN.match(path)) and not (differing.parent / (named or "-")).is_dir()
        )
