"""Locks, also on file systems where `flock` fails or binds one node alone."""

import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, copy_of_the_checkout

from ratt_captioning import files
from ratt_captioning.errors import exit_status
from ratt_captioning.files import Held, locked

HOLDER = """
import os, socket, sys, pathlib
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
from ratt_captioning.files import locked
with locked(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def die_holding(name, host=""):
    subprocess.run([sys.executable, "-c", HOLDER, name, host], cwd=ROOT, check=True)
    assert Path(f"{name}.held").exists()


def no_such_call(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("flock", [lambda *_: None, no_such_call], ids=["binds no other node", "ENOSYS"])
def test_a_lock_binds_without_flock(flock, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", flock)
    with locked(tmp_path / "x"), pytest.raises(Held), locked(tmp_path / "x", wait=False):
        pass
    with locked(tmp_path / "x", wait=False):
        assert [path.name for path in tmp_path.iterdir()] == ["x.held"]


def test_the_lock_of_a_holder_that_died_here_is_taken_over(tmp_path):
    die_holding(tmp_path / "x")
    with locked(tmp_path / "x", wait=False):
        assert str(os.getpid()) in (tmp_path / "x.held").read_text()


def test_the_lock_of_another_node_is_named_and_waited_for(tmp_path, monkeypatch):
    die_holding(tmp_path / "x", host="another-node")
    with pytest.raises(Held, match=re.escape(f"delete {tmp_path}/x.held")), locked(tmp_path / "x", wait=False):
        pass
    monkeypatch.setattr(files, "_PATIENCE", 0.1)
    monkeypatch.setattr(files, "say", lambda message, is_progress: os.unlink(message.split("delete ")[1]))
    with locked(tmp_path / "x"):
        assert str(os.getpid()) in (tmp_path / "x.held").read_text()


def test_a_job_that_its_scheduler_ends_gives_up_its_lock(tmp_path):
    def command():
        with locked(tmp_path / "x"):
            signal.raise_signal(signal.SIGTERM)

    assert exit_status(command) == 130 and not list(tmp_path.iterdir())


def test_an_install_waits_for_another_and_names_its_lock(tmp_path):
    checkout = copy_of_the_checkout(tmp_path)
    (checkout / ".venv.held").mkdir()
    words = ["bash", checkout / "reproduce.sh", "setup"]
    with subprocess.Popen(words, env=os.environ | {"PYTHON": "false"}, stderr=subprocess.PIPE, text=True) as process:
        assert f"remove {checkout}/.venv.held" in process.stderr.readline()
        (checkout / ".venv.held").rmdir()
        assert "need Python 3.11" in process.stderr.read()
    assert not (checkout / ".venv.held").exists()
