"""Files: the cache, whole writes, checksums, and reading text and JSON with errors that name the place."""

import csv
import hashlib
import io
import json
import os
import pickle
import re
import secrets
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from ratt_captioning.errors import Unwritable, UserError, say_once, writing
from ratt_captioning.locks import Held, check_still_held

_Content = TypeVar("_Content")

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif")
VIDEO_SUFFIXES = (".avi", ".mp4", ".mkv", ".mov", ".webm")
# Where Windows, macOS and network disks keep thumbnails and deleted files, besides folders that begin with a dot.
_SYSTEM_FOLDERS = {
    "$recycle.bin",
    "system volume information",
    "__macosx",
    "@eadir",
    "@recycle",
    "#recycle",
    "#snapshot",
}


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("RATT_CACHE") or user_cache / "ratt").expanduser()


def cached(
    path: Path, make: Callable[[], _Content], write: Callable[[Path, _Content], None], read: Callable[[Path], _Content]
) -> _Content:
    """What a file of the cache holds. If that is lacking or damaged it is made, and kept if the cache can take it."""
    with suppress(OSError, UserError, EOFError, pickle.UnpicklingError):
        return read(path)
    content = make()
    with if_cache_allows():
        write(path, content)
    return content


@contextmanager
def if_cache_allows() -> Iterator[None]:
    """The cache is only a saving, so one that is full or read-only stops nothing."""
    try:
        yield
    except (Unwritable, Held):
        say_once(f"note: cannot write to the cache in {cache_folder()}, so what is computed now is not kept")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def seed_for(*values: object) -> int:
    """A seed for one purpose, so that no draw depends on the draws made before it."""
    return int(digest(*values)[:15], 16)


def stamp(path: str | Path) -> str:
    """Changes whenever the file does. The inode's time catches an edit that restores the date."""
    stat = os.stat(path)
    return f"{os.path.abspath(path)}|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}"


def file_checksum(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_checksums(paths: Sequence[str]) -> list[str]:
    """The files are read again only when one of them has changed."""
    path = cache_folder() / "checksums" / f"each-{digest(list(map(stamp, paths)))}.json"
    return cached(path, lambda: list(map(file_checksum, paths)), write_json, read_json)


def check_replaceable(path: Path, members: set[str]) -> None:
    """--out may replace only a zip with these very members: what the same command wrote before."""
    if path.exists():
        with suppress(zipfile.BadZipFile, IsADirectoryError), zipfile.ZipFile(path) as archive:
            if set(archive.namelist()) - {"weights.npy"} == members:
                return
        raise UserError(f"{path} exists and was not written by this command; remove it, or give another --out")


def file_name(name: str) -> str:
    """A user's name as one harmless path component; different names stay different."""
    return re.sub(r'[\x00-\x1f%/\\:*?"<>|]|^\.|[. ]$', lambda m: f"%{ord(m[0]):02X}", name)


def visible_files(folder: Path) -> list[Path]:
    """All the files below a folder, but for hidden ones and those in hidden or system folders."""

    def is_hidden(name: str) -> bool:
        return name.startswith(".") or name.casefold() in _SYSTEM_FOLDERS

    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not is_hidden(name)]
        found += [Path(place, name) for name in names if not is_hidden(name)]
    return sorted(found)


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """Whenever the process dies, `path` holds all of its old content or all of the new. Several may write at once."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_still_held(path)
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_whole(path: Path, content: bytes | memoryview) -> None:
    with written_whole(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, allow_nan=False).encode())


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """A spreadsheet runs a cell that starts like a formula, so such text gets an apostrophe first."""

    def harmless(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.startswith(tuple("=+-@"))
        is_negative_number = re.fullmatch(r"-[\d.]+( ± [\d.]+)?", str(cell))
        return f"'{cell}" if is_formula and not is_negative_number else cell

    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(harmless, row) for row in rows)
    return buffer.getvalue()


def read_text(path: Path) -> str:
    return decode(path.read_bytes(), path)


def decode(content: bytes, source: object, encoding: str = "", way_out: str = "") -> str:
    try:
        return content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError as error:
        raise UserError(f"--encoding {encoding}: no such text encoding; try cp1252, utf-16 or gb18030") from error
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{source}, line {line}: not {encoding or 'UTF-8'} text; save it as UTF-8{way_out}") from error


def read_json(path: Path, keep: frozenset[str] | None = None, content: str | None = None, first_line: int = 1) -> Any:
    """Parse a JSON file, or the `content` that it has from `first_line` on.

    With `keep`, other keys are dropped as they are read, to save memory.
    """

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path}: the key {key!r} stands twice in one object; keep one")
        return value if keep is None else {key: value[key] for key in keep if key in value}

    try:
        return json.loads(path.read_bytes() if content is None else content, object_pairs_hook=as_dict)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error
    except json.JSONDecodeError as error:
        cause = f"{error.msg}; JSON allows no comments, trailing commas or text around it"
        cause = cause if error.doc.strip() else "the file is empty"
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({cause})") from error
    except (RecursionError, ValueError) as error:
        raise UserError(f"{path} is nested too deeply, or has a number of over 4,300 digits") from error


@contextmanager
def expecting(path: Path, layout: str) -> Iterator[None]:
    """Turn a missing key or a wrong type in a JSON file into an error that names the file."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not {layout}: {cause}") from error


def named_encoder(features: str, key: str = "encoder") -> str:
    """The encoder that a feature file names, or under "weights" its checksum. An unreadable file is refused later."""
    with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(features) as archive:
        return str(np.load(archive.open(f"{key}.npy")))
    return ""
