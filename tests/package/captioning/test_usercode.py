"""The checksum of a user's code."""

import sys

import pytest
from helpers import QUICK, as_flags, outcome, read

import ratt
from config import VERSION
from ratt_captioning.captioning.usercode import code_checksum
from ratt_captioning.storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_meteor", "registries")

SCRIPT = """
import sys
import ratt
FACTOR = {factor}
def scaled(loss):
    return {sign} FACTOR * loss  # {comment}
class Mine(ratt.Strategy):
    method = ratt.Method("mine", "Mine")
    def loss(self, lesson, batch):
        return scaled(super().loss(lesson, batch))
"""


def test_a_run_of_edited_code_is_neither_reused_nor_resumed_until_fresh_sets_it_aside(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)

    def run(name, *more, factor=1, sign="+", comment=""):
        (tmp_path / f"{name}.py").write_text(SCRIPT.format(factor=factor, sign=sign, comment=comment))
        monkeypatch.delitem(sys.modules, name, raising=False)
        sys.path_importer_cache.pop(str(tmp_path), None)
        __import__(name)
        return ratt.main([*as_flags(QUICK | dict(strategy="mine", epochs=1, out=tmp_path / "run")), *more])

    assert run("first") == run("commented", comment="a comment changes nothing") == 0
    begun = read(tmp_path / "run/run.json")
    assert begun["version"] == VERSION == ratt.__version__
    assert run("other_constant", factor=2) == run("other_function", sign="-") == 1
    assert "--fresh" in capsys.readouterr().err.splitlines()[-1]
    before = outcome(tmp_path / "run")
    assert run("negated", "--fresh", sign="-") == 0
    assert outcome(tmp_path / "run.old1") == before != outcome(tmp_path / "run")

    del begun["code"]  # as an earlier release wrote it
    RunFolder(tmp_path / "run").write("run.json", begun)
    assert run("again", factor=3) == 0


READING = """
import functools, torch, ratt, helper
name = {name}
scale = torch.tensor({scale})
@functools.cache
def cached():
    return {cached}
class Mine(ratt.Strategy):
    @torch.no_grad()
    def adjust(self, lesson, batch):
        for name in lesson.weights:
            print(name, scale, cached(), helper.SIZE, {body})
"""


@pytest.mark.parametrize("in_a_file", [True, False])
def test_the_checksum_covers_all_that_a_class_reads_and_nothing_else(in_a_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    numbers = iter(range(99))

    def checksum(size=1, **changes):
        module = f"reading_{in_a_file}_{next(numbers)}"
        (tmp_path / f"helper_{module}.py").write_text(f"SIZE = {size}")
        code = READING.format(**dict(name=1, scale=1, cached=1, body=1) | changes)
        (tmp_path / f"{module}.py").write_text(code)
        sys.path_importer_cache.pop(str(tmp_path), None)
        monkeypatch.setitem(sys.modules, "helper", __import__(f"helper_{module}"))
        if in_a_file:
            return code_checksum(__import__(module).Mine)
        exec(code, namespace := {"__name__": "notebook"})
        return code_checksum(namespace["Mine"])

    first = checksum()
    assert checksum(name=2) == first
    assert first not in [checksum(**{part: 2}) for part in ("size", "scale", "cached", "body")]


def test_our_own_methods_have_no_checksum_and_a_grid_starts_afresh_too(no_report, tmp_path):
    words = ["grid", "--run=--strategy ewc", *as_flags(QUICK | dict(epochs=1, out=tmp_path))]
    assert ratt.main(words) == ratt.main([*words, "--fresh"]) == 0
    assert [read(path)["code"] for path in tmp_path.glob("*/run.json")] == ["", ""]


def test_a_method_in_a_folder_named_like_pythons_own_has_a_checksum(tmp_path, monkeypatch):
    (tmp_path / "my-packages").mkdir()
    (tmp_path / "my-packages/packaged.py").write_text(SCRIPT.format(factor=1, sign="+", comment=""))
    monkeypatch.syspath_prepend(tmp_path / "my-packages")
    assert code_checksum(__import__("packaged").Mine)
