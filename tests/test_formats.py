"""What a release stored still opens. The files in `format1/` were written by that release: never write them again."""

import shutil
from dataclasses import replace

import pytest
from helpers import QUICK, ROOT, read

import ratt
import train
from config import Config, configure
from files import UserError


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


def test_flags_whose_default_has_been_tuned_still_open_the_folder_that_they_began():
    flags = QUICK | dict(dataset="table", data="first.csv", features="features.npz", preset="small", strategy="replay")
    begun = train.run(configure(**flags, rehearsals=1), "run")
    assert configure(**flags).rehearsals == 2 and train.run(configure(**flags), "run") == begun
    with pytest.raises(UserError, match="--rehearsals 1 there, 2 here"):
        train.run(configure(**flags, rehearsals=2), "run")
    assert configure(settings("run"), from_="run").rehearsals == 1


def test_asking_for_a_later_share_leaves_units_to_share():
    assert configure(strategy="ratt+", preset="small").first_share == 1
    assert configure(strategy="ratt+", preset="small", later_share=0.5).first_share == 0.9
