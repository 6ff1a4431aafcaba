"""How a command ends: with an error of one line, or with an exit status that a scheduler understands."""

import io
import re
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from base import UserError, offered_flags, say, ways_out


class Unwritable(UserError):
    """A disk is full, or a folder is read-only."""


@contextmanager
def writing(path: object) -> Iterator[None]:
    """The system's own error for a full disk names no path."""
    try:
        yield
    except OSError as error:
        raise Unwritable(f"cannot write {path}: {error.strerror or error}; mend that and rerun") from error


def explained(error: Exception) -> str:
    """One line on a failure that the user can put right. Any other is a bug, and keeps its traceback."""
    line = " ".join(str(error).splitlines())
    if isinstance(error, UserError | OSError):
        return line
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", line):
        how = ways_out("lower --jobs", "free the device", "lower --batch", "narrow it with --hidden", "lower --beam")
        return f"out of memory ({line[:80]}); {how}"
    if isinstance(error, ModuleNotFoundError) and error.name in ("transformers", "cv2", "torch"):
        return f"{line}, which this needs; `bash reproduce.sh setup` installs it"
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
