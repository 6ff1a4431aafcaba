"""What a command says on the terminal: progress, warnings, and errors of one line."""

import io
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from functools import cache

speaker = ContextVar("speaker", default="")  # where several runs talk at once, which one this is
_noted: ContextVar[list[str] | None] = ContextVar("noted", default=None)
offered_flags: ContextVar[Container[str] | None] = ContextVar("flags", default=None)  # by the command that is running


class UserError(Exception):
    """Something that the user can put right. Commands print it as one line."""


class Unwritable(UserError):
    """A disk is full, or a folder is read-only."""


@contextmanager
def writing(path: object) -> Iterator[None]:
    """The system's own error for a full disk names no path."""
    try:
        yield
    except OSError as error:
        raise Unwritable(f"cannot write {path}: {error.strerror or error}; mend that and rerun") from error


@contextmanager
def noting() -> Iterator[list[str]]:
    """Gives a list that gains all that is said meanwhile, but for progress."""
    messages: list[str] = []
    token = _noted.set(messages)
    try:
        yield messages
    finally:
        _noted.reset(token)


def say(message: str, is_progress: bool = False) -> None:
    """Progress and warnings go to standard error, so that standard output holds results only."""
    if (noted := _noted.get()) is not None and not is_progress:
        noted.append(message)
    print(speaker.get() + message + "\n", end="", file=sys.stderr, flush=True)  # one write: workers share it


@cache
def say_once(message: str) -> None:
    say(message, is_progress=True)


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
        how = ways_out(
            "free the device", "lower --batch", "narrow the model with --hidden", "lower --beam", "lower --jobs"
        )
        return f"out of memory ({line[:80]}); {how}"
    raise error


@contextmanager
def _ending_gently() -> Iterator[None]:
    """A scheduler's SIGTERM acts as Ctrl-C does, so that our locks are given up for the job's next node."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def exit_status(command: Callable[[], None], words: Collection[str] = ()) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is, for terminals that lack a letter
    token = offered_flags.set(None)  # the command's parser fills it in
    try:
        with _ending_gently():
            command()
    except Exception as error:
        say(f"error: {explained(error)}")
        return 1
    except KeyboardInterrupt:
        say(f"interrupted: the same command{', without --fresh,' if '--fresh' in words else ''} goes on from here")
        return 130
    finally:
        offered_flags.reset(token)
    return 0


def nearest(name: str, known: Iterable[str]) -> str:
    return ", ".join(get_close_matches(name, sorted(known), n=3, cutoff=0))
