"""From a photo's name in a table to its file."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from ratt_captioning.files import PHOTO_SUFFIXES, visible_files

_FOREIGN = re.compile(r"/|~|\.\./|\w+:/")  # a path that does not count from the table's folder, or an address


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

    def __init__(self, folder: Path, loosely: bool) -> None:
        """Unless `loosely`, the whole given path must be the ending, in its own spelling."""
        self.folder, self.loosely = folder, loosely

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for file in visible_files(self.folder):
            for name in _names_of(file.name):
                found[_loose(name)].append(file)
        return found

    def of(self, path: str) -> list[str]:
        """Those that share the most of its folders. One that is spelled as given comes before the others."""
        *folders, name = path.split("/")
        fits = {}
        for file in self._by_name.get(_loose(name), []):
            is_exact = unicodedata.normalize("NFC", name) in _names_of(file.name)
            backwards = [list(map(_loose, reversed(names))) for names in (folders, file.parent.parts)]
            shared = len(os.path.commonprefix(backwards))
            is_whole = shared == len(folders)
            if (is_whole or self._has_moved(path, file, shared)) if self.loosely else is_whole and is_exact:
                fits[str(file)] = (shared, is_exact)
        best = max(fits.values(), default=None)
        return [file for file, fit in fits.items() if fit == best]

    def _has_moved(self, path: str, file: Path, shared: int) -> bool:
        """Whether a path may begin with folders of another machine. cats/1.jpg must not be taken for dogs/1.jpg."""
        differing = file.parents[shared]
        if self.folder.is_relative_to(differing):  # the path has all the folders that the file has below ours
            return not (self.folder / path.split("/")[-shared - 2]).is_dir()
        return bool(_FOREIGN.match(path)) and not differing.with_name(path.split("/")[-shared - 2] or "-").is_dir()
