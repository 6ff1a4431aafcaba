"""A lock dies with its holder on any node, and two live jobs never share one."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest
from helpers import QUICK, ROOT, as_flags

import ratt
from ratt_captioning import files
from ratt_captioning.errors import exit_status
from ratt_captioning.files import Held, locked, write_whole
from ratt_captioning.settings import configure
from ratt_captioning.storage.folder import run_name

LEASE, HEARTBEAT = 1.5, 0.1
HOLDER = f"""
import pathlib, signal, socket, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup ignores
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
from ratt_captioning import files, files
files._LEASE, files._HEARTBEAT = {LEASE}, {HEARTBEAT}
name = pathlib.Path(sys.argv[1])
with files.locked(name):
    print("held", flush=True)
    input()
    files.write_whole(name.with_name("result"), b"the first holder's")
"""


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(files, "_LEASE", LEASE)
    monkeypatch.setattr(files, "_HEARTBEAT", HEARTBEAT)


def holder(name, host=""):
    """A process that holds the lock, and writes a file beside it once it is given a line."""
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    process = subprocess.Popen([sys.executable, "-c", HOLDER, name, host], cwd=ROOT, **pipes)
    assert process.stdout.readline() == "held\n"
    return process


def no_such_call(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("flock", [lambda *_: None, no_such_call], ids=["binds no other node", "ENOSYS"])
def test_a_lock_binds_without_flock(flock, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", flock)
    with locked(tmp_path / "x"), pytest.raises(Held), locked(tmp_path / "x", wait=False):
        pass
    with locked(tmp_path / "x", wait=False):
        assert [path.name for path in tmp_path.iterdir()] == ["x.lease"]


@pytest.mark.parametrize("host", ["", "another-node"])
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGHUP], ids=lambda death: death.name)
def test_the_lock_of_a_dead_holder_is_taken_over(host, death, tmp_path):
    with holder(tmp_path / "x", host) as process:
        process.send_signal(death)
        process.wait()
    with locked(tmp_path / "x", wait=False):
        write_whole(tmp_path / "result", b"ours")
    assert [path.name for path in tmp_path.iterdir()] == ["result"]


@pytest.mark.parametrize("content", ["", "filelock/1\npid="], ids=["empty", "cut short"])
def test_the_lock_of_a_holder_that_died_while_it_wrote_the_file_is_taken_over(content, tmp_path):
    (tmp_path / "x.lease").write_text(content)
    with locked(tmp_path / "x", wait=False):
        assert str(os.getpid()) in (tmp_path / "x.lease").read_text()


def test_a_live_holder_on_another_node_keeps_its_lock_for_longer_than_a_lease(tmp_path):
    with holder(tmp_path / "x", "another-node") as process:
        time.sleep(LEASE + 3 * HEARTBEAT)
        with pytest.raises(Held, match="another process is writing"), locked(tmp_path / "x", wait=False):
            pass
        process.communicate("\n")
    assert (tmp_path / "result").read_bytes() == b"the first holder's"


def test_a_holder_that_was_suspended_and_replaced_writes_nothing_more(tmp_path):
    with holder(tmp_path / "x", "another-node") as process:
        process.send_signal(signal.SIGSTOP)
        with locked(tmp_path / "x"):
            write_whole(tmp_path / "result", b"ours")
            process.send_signal(signal.SIGCONT)
            assert "has lost the lock" in process.communicate("\n")[1]
            write_whole(tmp_path / "more", b"it has left our lock in place")
    assert (tmp_path / "result").read_bytes() == b"ours"


def test_a_job_that_its_scheduler_ends_gives_up_its_lock(tmp_path):
    def command():
        with locked(tmp_path / "x"):
            signal.raise_signal(signal.SIGTERM)

    assert exit_status(command) == 130 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("fresh", [[], ["--fresh"]])
def test_a_grid_trains_a_run_whose_job_was_killed_on_another_node(fresh, no_report, tmp_path):
    flags = QUICK | dict(epochs=1)
    folder = tmp_path / run_name(configure(**flags))
    with holder(folder / "lock", "another-node") as process:
        process.kill()
    (folder / "lock.held").touch()  # as 0.3 left it
    assert ratt.main(["grid", "--run=", *as_flags(flags), *fresh, "--out", str(tmp_path)]) == 0
    assert (folder / "results.json").exists()
