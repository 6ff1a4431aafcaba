"""What every command needs of files and the terminal: one-line errors, whole writes, the cache."""

import hashlib
import io
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any


class UserError(Exception):
    """Something that the user can put right. Commands print it as one line."""


def say(message: str) -> None:
    """Progress and warnings go to standard error, so that standard output holds results only."""
    print(message, file=sys.stderr, flush=True)


def exit_status(command: Callable[[], None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is, for terminals that lack a letter
    try:
        command()
    except (UserError, OSError) as error:
        say("error: " + " ".join(str(error).splitlines()))
        return 1
    except KeyboardInterrupt:
        say("interrupted: the same command goes on from here")
        return 130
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


def file_name(name: str) -> str:
    """A user's name as one harmless path component; different names stay different."""
    return re.sub(r'[\x00-\x1f%/\\:*?"<>|]|^\.|[. ]$', lambda m: f"%{ord(m[0]):02X}", name)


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


def decode(content: bytes, source: object) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{source}, line {line}: not UTF-8 text; save it as UTF-8") from error


def read_json(path: Path, keep: frozenset[str] | None = None) -> Any:
    """Parse a JSON file. With `keep`, other keys are dropped as they are read, to save memory."""

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        value = dict(pairs)
        if len(value) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise UserError(f"{path}: the key {key!r} stands twice in one object; keep one")
        return value if keep is None else {key: value[key] for key in keep if key in value}

    try:
        return json.loads(path.read_bytes(), object_pairs_hook=as_dict)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from error
    except json.JSONDecodeError as error:
        cause = f"{error.msg}; JSON allows no comments, trailing commas or text around it"
        cause = cause if error.doc.strip() else "the file is empty"
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({cause})") from error


def check_format(found: object, supported: int, source: Path) -> None:
    if found != supported:
        raise UserError(
            f"{source} has format {found} and this version reads format {supported}; "
            "it comes from a newer version or from another program"
        )
