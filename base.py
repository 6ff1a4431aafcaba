"""What every other file stands on: errors of one line, messages, seeds, and reading text and JSON."""

import hashlib
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

speaker = ContextVar("speaker", default="")  # where several runs talk at once, which one this is
noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)  # gains all that is said, but for progress
offered_flags: ContextVar[Container[str] | None] = ContextVar("flags", default=None)  # by the command that is running


class UserError(Exception):
    """Something that the user can put right. Commands print it as one line."""


def say(message: str, is_progress: bool = False) -> None:
    """Progress and warnings go to standard error, so that standard output holds results only."""
    if (messages := noted.get()) is not None and not is_progress:
        messages.append(message)
    print(speaker.get() + message + "\n", end="", file=sys.stderr, flush=True)  # one write: workers share it


@cache
def say_once(message: str) -> None:
    say(message, is_progress=True)


def ways_out(*ways: str) -> str:
    """Advice for a message, without the ways that need a flag which the running command lacks."""
    flags = offered_flags.get()
    usable = [way for way in ways if flags is None or all(name in flags for name in re.findall(r"--[a-z-]+", way))]
    return ", or ".join(usable)


def nearest(name: str, known: Iterable[str]) -> str:
    return ", ".join(get_close_matches(name, sorted(known), n=3, cutoff=0))


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def seed_for(*values: object) -> int:
    """A seed for one purpose, so that no draw depends on the draws made before it."""
    return int(digest(*values)[:15], 16)


def usable_cores() -> int:
    """Those that this process may use: its affinity, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup v2, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, -(-quota // period))
    return cores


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
