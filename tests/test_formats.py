"""What a release stored still opens. The files in `format1/` were written by that release: never write them again."""

import shutil
from dataclasses import replace

import pytest
from helpers import ROOT, read

import ratt
import train
from config import Config


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format1", tmp_path / "format1"))


def settings(folder):
    return Config.from_saved(read(f"{folder}/run.json")["config"])


def test_a_stored_run_is_skipped_and_reported():
    assert train.run(settings("finished"), "finished") == read(ROOT / "tests/format1/finished/results.json")
    assert ratt.main(["report", "finished", "--kind", "scores", "--out", "report"]) == 0


def test_a_stored_run_goes_on_and_captions_its_tasks_as_it_did():
    train.run(replace(settings("finished"), from_="finished", data="later.csv"), "later")
    for task in ("pets", "fruit"):
        assert read(f"later/captions/tools/{task}.json") == read(f"finished/captions/fruit/{task}.json")


def test_a_stored_run_that_was_stopped_ends(capsys):
    results = train.run(settings("stopped"), "stopped")
    assert "going on after epoch 4 of fruit" in capsys.readouterr().err
    assert results["after"] == ["pets", "fruit"] and len(results["curves"]) == 16
