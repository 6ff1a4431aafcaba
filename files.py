"""What every command needs of files and the terminal: one-line errors, whole writes, the cache."""

import hashlib
import io
import json
import os
import re
import sys
import unicodedata
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from contextvars import ContextVar
from difflib import get_close_matches
from pathlib import Path
from typing import Any

speaker = ContextVar("speaker", default="")  # where several runs talk at once, which one this is
offered_flags: ContextVar[Container[str] | None] = ContextVar("flags", default=None)  # by the command that is running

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


class UserError(Exception):
    """Something that the user can put right. Commands print it as one line."""


def say(message: str) -> None:
    """Progress and warnings go to standard error, so that standard output holds results only."""
    print(speaker.get() + message + "\n", end="", file=sys.stderr, flush=True)  # one write: workers share it


def ways_out(*ways: str) -> str:
    """Advice for a message, without the ways that need a flag which the running command lacks."""
    flags = offered_flags.get()
    usable = [way for way in ways if flags is None or all(name in flags for name in re.findall(r"--[a-z-]+", way))]
    return ", or ".join(usable)


def explained(error: Exception) -> str:
    """One line on a failure that the user can put right. Any other is a bug, and keeps its traceback."""
    line = " ".join(str(error).splitlines())
    if isinstance(error, UserError | OSError):
        return line
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", line):
        how = ways_out("free the device", "lower --batch", "lower --beam", "lower --jobs")
        return f"out of memory ({line[:80]}); {how}"
    raise error


def exit_status(command: Callable[[], None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is, for terminals that lack a letter
    token = offered_flags.set(None)  # the command's parser fills it in
    try:
        command()
    except Exception as error:
        say(f"error: {explained(error)}")
        return 1
    except KeyboardInterrupt:
        say("interrupted: the same command goes on from here")
        return 130
    finally:
        offered_flags.reset(token)
    return 0


def nearest(name: str, known: Iterable[str]) -> str:
    return ", ".join(get_close_matches(name, sorted(known), n=3, cutoff=0))


def cache_folder() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("RATT_CACHE") or user_cache / "ratt").expanduser()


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


class Spellings:
    """Finds the photos that a path may mean, where it lacks its suffix or spells a letter such as é the other way."""

    def __init__(self) -> None:
        self._listed: dict[str, dict[str, list[str]]] = {}  # folder -> a name's composed form -> entries

    def _entries(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listed:
            entries = defaultdict(list)
            for name in sorted(os.listdir(folder or os.curdir)) if os.path.isdir(folder or os.curdir) else ():
                stem, suffix = os.path.splitext(name)
                for meant in (name, stem) if suffix.lower() in PHOTO_SUFFIXES else (name,):
                    entries[unicodedata.normalize("NFC", meant)].append(os.path.join(folder, name))
            self._listed[folder] = entries
        return self._listed[folder]

    def _meant(self, path: str) -> list[str]:
        folder, name = os.path.split(path)
        folders = [folder] if folder == path or os.path.isdir(folder or os.curdir) else self._meant(folder)
        return [entry for one in folders for entry in self._entries(one).get(unicodedata.normalize("NFC", name), ())]

    def of(self, path: str) -> list[str]:
        return [entry for entry in self._meant(path) if os.path.isfile(entry)]


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Whenever the process dies, `path` holds all of its old content or all of the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}; mend that and rerun") from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, json.dumps(value, allow_nan=False).encode())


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
        raise UserError(f"{path} is over the limit of about 900 levels of nesting, or 4,300 digits") from error


def check_format(found: object, supported: int, source: Path) -> None:
    if found != supported:
        raise UserError(
            f"{source} has format {found} and this version reads format {supported}; "
            "it comes from a newer version or from another program"
        )


def usable_cores() -> int:
    """Those that this process may use: its affinity, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup v2, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


def usable_memory(system: Path = Path("/")) -> int:
    """The bytes that this process may use: the machine's, within the limits of its container and its Slurm job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _memory_limit_files(system):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(file.read_text()))
    for name, count in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", usable_cores())):
        if (megabytes := os.environ.get(name, "")).isdecimal() and int(megabytes):  # 0 means all
            limits.append(int(megabytes) * count * 2**20)
    return min(limits)


def _memory_limit_files(system: Path) -> list[Path]:
    """Those of this process's control group and of the groups above it, in both versions of the interface."""
    listing = system / "proc/self/cgroup"
    files = []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, group = line.split(":", 2)
        places = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
        if not controllers:
            files += [system / "sys/fs/cgroup" / place / "memory.max" for place in places]
        elif "memory" in controllers.split(","):
            files += [system / "sys/fs/cgroup/memory" / place / "memory.limit_in_bytes" for place in places]
    return files
