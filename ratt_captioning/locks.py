"""Locks that bind all nodes on any file system, and that die with their holder.

A lock is a lease: a file that its holder touches every second. One that stays untouched for long is taken over.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from base import UserError, say
from ratt_captioning.errors import writing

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
