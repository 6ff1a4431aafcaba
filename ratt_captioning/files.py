"""Files: the cache, checksums, whole writes, locks, and which files of a folder count."""

import csv
import hashlib
import io
import json
import os
import pickle
import re
import secrets
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import SoftFileLease, Timeout

from base import UserError, digest, read_json, say, say_once
from ratt_captioning.errors import Unwritable, writing

_T = TypeVar("_T")

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".heic", ".heif")
VIDEO_SUFFIXES = (".avi", ".mp4", ".mkv", ".mov", ".webm")
# Where Windows, macOS and network disks keep thumbnails and deleted files.
_HIDDEN = re.compile(r"\..*|\$recycle\.bin|system volume information|__macosx|@eadir|[@#]recycle|#snapshot", re.I)


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("RATT_CACHE") or user_cache / "ratt").expanduser()


def cached(path: Path, make: Callable[[], _T], write: Callable[[Path, _T], None], read: Callable[[Path], _T]) -> _T:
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


def stamp(path: str | Path) -> str:
    """Changes whenever the file does. The inode's time catches an edit that restores the date."""
    stat = os.stat(path)
    return f"{os.path.abspath(path)}|{stat.st_size}|{stat.st_mtime_ns}|{stat.st_ctime_ns}"


def file_checksum(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def for_each_file(kind: str, paths: Iterable[str], compute: Callable[[list[str]], list[str]]) -> dict[str, str]:
    """Path -> what `compute` gives for it, if it can be read. That is cached until one of the files changes."""
    present = [path for path in paths if os.path.isfile(path) and os.path.getsize(path) and os.access(path, os.R_OK)]
    path = cache_folder() / kind / f"each-{digest(list(map(stamp, present)))}.json"
    values = cached(path, lambda: compute(present), write_json, read_json) if present else []
    return {path: value for path, value in zip(present, values, strict=True) if value}


def file_checksums(paths: Iterable[str]) -> dict[str, str]:
    return for_each_file("checksums", paths, lambda present: list(map(file_checksum, present)))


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
    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _HIDDEN.fullmatch(name)]
        found += [Path(place, name) for name in names if not _HIDDEN.fullmatch(name)]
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


# Locks that bind all nodes on any file system, and that die with their holder. A lock is a lease: a file that its
# holder touches every second. One that stays untouched for long is taken over.

_LEASE = 20.0  # seconds
_HEARTBEAT = 1.0
_held: dict[Path, str] = {}  # this process's leases: the file, and the token that it wrote there


class Held(UserError):
    """Another process has the lock."""


@contextmanager
def locked(name: Path, wait: bool = True) -> Iterator[None]:
    """Hold the file `name`.lease, for writing in its folder. Without `wait`, a live holder is an error."""
    file = Path(f"{name}.lease").absolute()
    lease = SoftFileLease(file, lease_duration=_LEASE, heartbeat_interval=_HEARTBEAT)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        _acquire(lease, file, wait)
    _held[file] = str(lease.token)
    try:
        yield
    finally:
        del _held[file]
        lease.release()


def _acquire(lease: SoftFileLease, file: Path, wait: bool) -> None:
    """filelock takes over a dead holder's lease. A file that its writer died in the middle of is ours to remove."""
    began = changed = time.monotonic()
    last_beat = _beat(file)
    has_told = False
    while True:
        with suppress(Timeout):
            lease.acquire(timeout=_HEARTBEAT / 2)
            return
        now = time.monotonic()
        if (beat := _beat(file)) != last_beat:
            if not wait and beat is not None:
                raise Held(f"another process is writing {file.parent}")
            last_beat, changed = beat, now
        elif now - changed > _LEASE + 2 * _HEARTBEAT:
            file.unlink(missing_ok=True)
        if now - began > 3 * _HEARTBEAT and not has_told:
            say(f"waiting for the lock of {file.parent}; a killed job's ends within {_LEASE:g} s", is_progress=True)
            has_told = True


def _beat(file: Path) -> int | None:
    """When the file was last touched. It is opened, since NFS may answer a plain `stat` from its cache."""
    with suppress(FileNotFoundError), file.open("rb") as opened:
        return os.fstat(opened.fileno()).st_mtime_ns
    return None


def check_still_held(path: Path) -> None:
    """Before a write. A process that was suspended for longer than its lease may have been replaced."""
    for file, token in list(_held.items()):
        if path.absolute().is_relative_to(file.parent) and not (file.exists() and token.encode() in file.read_bytes()):
            raise Held(f"this process has lost the lock of {file.parent} to another, so it stops writing there")
