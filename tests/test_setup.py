"""`reproduce.sh setup` changes no folder that it did not make, and goes on after a kill."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, change, contents

PYPROJECT = """
[project]
dependencies = []
optional-dependencies.test = ["wanted>=1"]
"""
# It stands in for pip, and installs the one package that PYPROJECT wants.
PIP = """
import os, pathlib, site, sys
if sys.argv[1] == "--python":
    os.execv(sys.argv[2], [sys.argv[2], "-m", "pip", *sys.argv[3:]])
print("pip", *sys.argv[1:], file=sys.stderr)
(folder := pathlib.Path(site.getsitepackages()[0], "wanted-1.dist-info")).mkdir()
(folder / "METADATA").write_text("Name: wanted\\nVersion: 1")
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    folder, tools = tmp_path / "checkout", tmp_path / "tools"
    folder.mkdir()
    tools.mkdir()
    shutil.copy(ROOT / "reproduce.sh", folder)
    change(folder / "reproduce.sh", "lease=20", "lease=2")
    change(folder / "reproduce.sh", '-m venv "$venv" >', '-m venv --without-pip "$venv" >')  # which saves seconds
    (folder / "pyproject.toml").write_text(PYPROJECT)
    (tools / "pip.py").write_text(PIP)
    (tools / "torchvision.py").touch()
    (tools / "python3").symlink_to(os.path.realpath(sys.executable))
    monkeypatch.setenv("PYTHONPATH", str(tools))
    monkeypatch.setenv("PATH", str(tools), prepend=os.pathsep)
    monkeypatch.delenv("PYTHON", raising=False)
    return folder


def start_setup(checkout):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(["bash", checkout / "reproduce.sh", "setup"], **pipes)


def setup(checkout):
    """The Python that it names, or else its error."""
    python, said = start_setup(checkout).communicate(timeout=120)
    return python.strip() or said


def test_a_users_own_venv_stays_as_it_is_and_ours_borrows_from_it(checkout):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", checkout / ".venv"], check=True)
    [packages] = checkout.glob(".venv/lib/*/site-packages")
    (packages / "theirs.py").touch()
    before = contents(checkout / ".venv")
    assert setup(checkout) == str(checkout / ".venv-ratt/bin/python")
    subprocess.run([checkout / ".venv-ratt/bin/python", "-B", "-c", "import theirs"], check=True)
    assert contents(checkout / ".venv") == before


def test_a_python_without_ensurepip_installs_with_its_own_pip(checkout):
    change(checkout / "reproduce.sh", '-m venv --without-pip "$venv" >', "-m lacks_ensurepip >")
    python, said = start_setup(checkout).communicate(timeout=120)
    assert python.strip() == str(checkout / ".venv/bin/python") and "pip install wanted>=1 pip" in said


def test_other_folders_of_those_names_are_refused(checkout):
    for name in (".venv", ".venv-ratt"):
        (checkout / name).mkdir()
        (checkout / name / "notes.txt").write_text("mine")
    before = contents(checkout)
    assert "was not made by this script" in setup(checkout) and contents(checkout) == before


def test_an_install_that_was_killed_is_taken_over_and_finished(checkout):
    for leftover in (".venv.held/beat", ".venv/made-by-reproduce.sh", ".venv/unfinished", ".venv/bin/python"):
        (checkout / leftover).parent.mkdir(parents=True, exist_ok=True)
        (checkout / leftover).touch()
    assert setup(checkout) == str(checkout / ".venv/bin/python")
    assert not (checkout / ".venv.held").exists() and not (checkout / ".venv/unfinished").exists()


def test_of_two_live_installs_one_waits_for_longer_than_a_lease(checkout, tmp_path):
    (tmp_path / "tools/pip.py").write_text(f"import time; time.sleep(4){PIP}")
    outputs = [process.communicate(timeout=120) for process in [start_setup(checkout), start_setup(checkout)]]
    assert [python.strip() for python, _ in outputs] == 2 * [str(checkout / ".venv/bin/python")]
    assert sorted("installing" in said for _, said in outputs) == [False, True]
