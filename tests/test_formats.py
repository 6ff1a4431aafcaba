"""What a release stored still opens. The files in `format1/` were written by that release: never write them again."""

import json
import shutil
from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, ROOT, as_flags, read, rows_of, toy_rows, write_table

import compare
import config
import corpus
import data
import encoders
import evaluate
import features
import photos
import ratt
import record
import report_ratt
import text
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


def test_a_folder_begun_before_centring_goes_on_without_it():
    flags = QUICK | dict(dataset="table", data="first.csv", features="features.npz", preset="small", strategy="ft")
    begun = train.run(configure(**flags, centre="none"), "run")
    assert configure(**flags).centre != "none" and train.run(configure(**flags), "run") == begun


def test_the_first_releases_scripts_can_walk_over_a_config():
    config = configure(dataset="coco", preset="small", strategy="ewc")
    as_json = json.dumps(asdict(config))
    assert configure(**asdict(config)) == configure(**json.loads(as_json)) == Config(**json.loads(as_json)) == config
    assert all(spec.metadata["help"] for spec in fields(Config))


def test_edits_to_the_tables_of_presets_lambdas_and_names_count(monkeypatch):
    monkeypatch.setitem(config.PRESETS["small"], "hidden", 77)
    monkeypatch.setitem(config.LAMBDAS["small"], "lwf", 0.7)
    monkeypatch.setitem(config.AUTHORS_LAMBDAS["coco"], "ratt", 7.0)
    monkeypatch.setitem(compare.NAMES, "ft", "Naive")
    found = configure(dataset="coco", preset="small", strategy="lwf")
    assert (found.hidden, found.lambda_, configure(dataset="coco").lambda_) == (77, 0.7, 7)
    assert compare.method_name(configure(strategy="ft")) == "Naive"


def test_the_names_that_only_old_scripts_use_still_work():
    assert record.KEYS[-1] == "Bleu_4_paper" and data.COLUMNS == ("image", "caption", "task")
    assert data.PART_NAMES["dev"] == "val" and data.MAX_NAME == 60 and not data.with_captions([data.Image(1, "")], "x")
    assert next(data.table_rows(Path("first.csv")))[1].keys() >= set(data.COLUMNS)
    assert features.ResNet is encoders.ResNet and features.read_photo is photos.read_photo
    group = compare.Group([compare.Run("finished")])
    assert report_ratt.measured({"ft": group}, lambda run: 0.26, 1) == ({"ft": 0.3}, {"ft": "FT 0.3"})
    assert configure(strategy="replay", preset="small").untuned.rehearsals == 1


def test_the_targets_inputs_keep_their_old_paths_and_their_runs_keep_their_folders(monkeypatch):
    for name in ("lite_images.txt", "scores.json", "ten_tasks.json"):
        assert (ROOT / "docs" / name).read_bytes() == (ROOT / "inputs" / name).read_bytes()
    now = configure(dataset="coco", images=ROOT / "inputs/lite_images.txt")
    assert now.name() == replace(now, images=str(ROOT / "docs/lite_images.txt")).name()


def test_scores_by_an_older_scorer_are_made_again_and_never_show_as_forgetting(tmp_path, monkeypatch):
    rows = [(image, f"AT&T at 10:45am {caption}", task) for image, caption, task in toy_rows(["blocks", "curves"])]
    flags = QUICK | dict(dataset="table", encoder="pixels", preset="toy", batch=16, epochs=6)
    with monkeypatch.context() as older:
        for module in (evaluate, corpus):
            older.setattr(module, "words", lambda caption: tuple(text.tokenize(caption)))
        for module in (record, train):
            older.setattr(module, "SCORER", 1)
        [[stored]] = train.run(configure(**flags, data=write_table("a.csv", rows[:150])), "a")["test"]["Bleu_4"]
    assert ratt.main(["--from", "a", "--data", str(write_table("b.csv", rows)), "--out", "b", "--device", "cpu"]) == 0
    (before, _), (after, _) = read("b/results.json")["test"]["Bleu_4"]
    assert before == after == compare.Run("a").final("Bleu_4")[0] != pytest.approx(stored, abs=0.01)
    assert read("b/results.json")["val"]["Bleu_4"][0][0] is None  # its captions were not stored


def test_a_run_with_numpy_numbers_in_its_memory_is_reported_on():
    saved = torch.load("finished/checkpoint.pt")
    saved["model"]["memory"] = {"steps": np.int64(3), "scale": np.float32(0.5), "seen": np.arange(4000.0)}
    torch.save(saved, "finished/checkpoint.pt")
    assert ratt.main(["report", "finished", "--kind", "scores", "--out", "report"]) == 0
    assert rows_of("report/table_costs.csv")[1][4] == "16"  # kB for each of two tasks


def test_a_grid_begun_before_centring_is_found_again_and_its_new_runs_read_the_data_alike(no_report):
    flags = QUICK | dict(dataset="table", data="first.csv", features="features.npz", preset="small", epochs=1)
    older = configure(**flags, strategy="ft", centre="none", tokens=2)
    train.run(older, Path("runs", older.name()))
    for _ in range(2):
        assert ratt.main(["grid", "--run=--strategy ft", "--run=--strategy ewc", "--seeds=2", *as_flags(flags)]) == 0
        begun = [settings(path.parent) for path in Path("runs").glob("*/run.json")]
        assert [(config.centre, config.tokens) for config in begun] == [("none", 2)] * 4
    assert not Path("runs", configure(**flags, strategy="ewc").name()).exists()  # free for a run with --centre task
