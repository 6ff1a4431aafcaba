"""What a release stored still opens. The files in `format1/` were written by that release: never write them again."""

import importlib
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, ROOT, contents, copy_of_the_checkout, read, reproduce, rows_of, toy_rows, write_table

import evaluate
import ratt
import train
from base import UserError
from data import tokenize
from fast import choose
from ratt_captioning.commands.caption import load_model
from ratt_captioning.commands.flags import make_config, parsed
from ratt_captioning.commands.run import train_run
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import Config, configure
from ratt_captioning.storage import folder as run_folder
from ratt_captioning.storage import older
from ratt_captioning.storage.folder import RunFolder, default_folder
from ratt_captioning.training import scorecard


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "format1", tmp_path / "format1"))


def settings(folder):
    return RunFolder(folder).stored_config()


def test_a_stored_run_is_skipped_and_reported():
    results, stored = train_run(settings("finished"), "finished"), read(ROOT / "tests/format1/finished/results.json")
    assert results["config"].items() >= stored.pop("config").items() and results.items() >= stored.items()
    assert ratt.main(["report", "finished", "--kind", "scores", "--out", "report"]) == 0


def test_a_stored_run_goes_on_and_captions_its_tasks_as_it_did():
    train_run(replace(settings("finished"), from_="finished", data="later.csv"), "later")
    for task in ("pets", "fruit"):
        assert read(f"later/captions/tools/{task}.json") == read(f"finished/captions/fruit/{task}.json")


def test_a_stored_run_that_was_stopped_ends(capsys):
    results = train_run(settings("stopped"), "stopped")
    assert "going on after epoch 4 of fruit" in capsys.readouterr().err
    assert results["after"] == ["pets", "fruit"] and len(results["curves"]) == 16


def test_scores_by_an_older_scorer_are_made_again_and_never_show_as_forgetting(tmp_path, monkeypatch):
    rows = [(image, f"AT&T at 10:45am {caption}", task) for image, caption, task in toy_rows(["blocks", "curves"])]
    flags = QUICK | dict(dataset="table", encoder="pixels", preset="toy", batch=16, epochs=6)
    with monkeypatch.context() as then:
        for module in (evaluate, train):
            then.setattr(module, "words", lambda caption: tuple(tokenize(caption)))
        for module in (scorecard, older):
            then.setattr(module, "SCORER", 1)
        [[stored]] = train_run(configure(**flags, data=write_table("a.csv", rows[:150])), "a")["test"]["Bleu_4"]
    assert ratt.main(["--from", "a", "--data", str(write_table("b.csv", rows)), "--out", "b", "--device", "cpu"]) == 0
    (before, _), (after, _) = read("b/results.json")["test"]["Bleu_4"]
    assert before == after == Run("a").final("Bleu_4")[0] != pytest.approx(stored, abs=0.01)
    assert read("b/results.json")["val"]["Bleu_4"][0][0] is None  # its captions were not stored


def test_a_run_with_numpy_numbers_in_its_memory_is_reported_on():
    saved = torch.load("finished/checkpoint.pt")
    saved["model"]["memory"] = {"steps": np.int64(3), "scale": np.float32(0.5), "seen": np.arange(4000.0)}
    torch.save(saved, "finished/checkpoint.pt")
    assert ratt.main(["report", "finished", "--kind", "scores", "--out", "report"]) == 0
    assert rows_of("report/table_costs.csv")[1][4] == "16"  # kB for each of two tasks


@pytest.fixture
def released(registries, monkeypatch):
    """The runs in cb12189.tar.xz, which lay in /tmp/checkout. Gives the flags that made each, and some captions."""
    shutil.unpack_archive("cb12189.tar.xz", ".", filter="data")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "keeping", raising=False)
    importlib.import_module("keeping")
    return read("written.json")


def losses(folder):
    return [point["loss"] for point in read(f"{folder}/results.json")["curves"]]


@pytest.mark.parametrize("name", ["ratt+", "ewc", "authors", "replay", "keeping", "later"])
def test_a_released_run_that_was_stopped_ends_as_its_unbroken_twin_did(name, released, capsys):
    assert ratt.main([*released["commands"][name].split(), "--out", f"runs/{name}-stopped"]) == 0
    assert "going on after epoch 2" in capsys.readouterr().err
    assert losses(f"runs/{name}-stopped") == pytest.approx(losses(f"runs/{name}"), rel=2e-3)


def test_released_runs_are_skipped_and_reported_and_stay_as_they_are(released, registries, no_meteor):
    before = contents(Path("runs"))
    for name, flags in released["commands"].items():
        assert ratt.main([*flags.split(), "--out", f"runs/{name}"]) == 0
    registries()
    runs = [f"runs/{name}" for name in released["commands"] if name != "later"]
    assert ratt.main(["report", *runs, "runs/ensemble", "--out", "report"]) == 0
    assert len(rows_of("report/table_overview.csv")) == 1 + 7 and contents(Path("runs")) == before


def test_a_released_run_captions_as_it_did_also_after_a_further_task(released):
    photos = [row["file"] for row in released["captions"]]
    assert ratt.main(["--from", "runs/ratt", "--data", "own/three.csv", "--out", "later", "--device", "cpu"]) == 0
    for run in ("runs/ratt", "later"):
        found = ratt.load(run, precision="fp32").caption(photos)
        assert "fits_no_task" not in found[0]  # that version kept nothing to tell it by
        assert [(row["task"], row["caption"]) for row in found] == [
            (row["task"], row["caption"].replace(" .", ".")) for row in released["captions"]
        ]
    assert Run("later").points_lost()[:2].tolist() == [0, 0]
    config = Run("later").config
    assert (config.tokens, config.photo_rules, config.max_words) == (6, 3, 0)


def test_a_folder_of_an_earlier_version_keeps_each_setting_that_no_flag_gives(released, capsys):
    data = ["--dataset", "table", "--data", "own/two.csv", "--features", "own/features.npz"]
    assert ratt.main([*data, "--out", "runs/ewc-stopped", "--device", "cpu"]) == 0
    assert re.search("began it with: --strategy ewc.*--hidden 16", capsys.readouterr().err)
    assert losses("runs/ewc-stopped") == pytest.approx(losses("runs/ewc"), rel=2e-3)
    assert ratt.main([*data, "--out", "runs/ewc", "--hidden", "9"]) == 1
    assert "(--hidden 16 there, 9 here)" in capsys.readouterr().err


def test_a_folder_of_this_version_keeps_no_setting(trained):
    with pytest.raises(UserError, match="--hidden 24 there, 96 here"):
        train_run(configure(**{name: QUICK[name] for name in QUICK if name != "hidden"}), trained())


@pytest.mark.whole
def test_the_folders_that_a_release_named_are_found_from_another_checkout_and_cache(released):
    def folders(*flags):
        return re.findall(r"runs/(\S+)", reproduce("lite", "--only", "ft,ratt-soft", "--dry-run", *flags).stdout)

    named = ["coco-lite-lstm-ft-seed0-e55f8d", "coco-lite-lstm-ratt-lambda5000-soft-seed0-5bd6f1"]
    assert folders() == named
    for flags in (["--lr", "0.1"], ["--tokens", "2"], ["--data", "own"]):
        assert len(folders(*flags)) == 2 and set(folders(*flags)).isdisjoint(named)


def test_a_runs_folder_depends_on_neither_the_checkouts_place_nor_the_caches(tmp_path, monkeypatch):
    here = reproduce("lite", "--dry-run", "--stage", "plan").stdout
    monkeypatch.setenv("RATT_CACHE", str(tmp_path / "cache"))
    assert "runs/coco-lite" in here
    assert (
        reproduce("lite", "--dry-run", "--stage", "plan", checkout=copy_of_the_checkout(tmp_path / "moved")).stdout
        == here
    )


def test_the_default_edition_is_the_latest_and_has_every_rule():
    assert all(vars(older.Rules(Config.tokens)).values()) and not all(vars(older.Rules(Config.tokens - 1)).values())


def test_masks_that_a_release_rounded_stay_rounded_under_from(released):
    saved = torch.load("runs/ratt/checkpoint.pt")
    saved["model"]["heads"][0]["own"]["attention"][:2] = torch.tensor([0.001, -0.001])  # 0.6 and 0.4 before rounding
    torch.save(saved, "runs/ratt/checkpoint.pt")
    assert ratt.main(["--from", "runs/ratt", "--data", "own/three.csv", "--out", "later", "--epochs", "1"]) == 0
    for run in ("runs/ratt", "later"):
        model = load_model(run, choose("cpu"))
        assert model.strategy.units(model.heads[0])["x"][:2].tolist() == [1, 0]


def test_a_folder_is_not_taken_for_that_of_another_table_or_another_longest_caption(released, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "INPUTS", Path.cwd() / "inputs")
    folder = RunFolder(next(Path("runs").glob("table-*")))
    asked = make_config(parsed(released["commands"]["ewc"] + " --seed 1"))
    begun = folder.read("run.json")
    begun["config"] |= {"data": "/gone/own/two.csv", "features": asked.features}
    other = shutil.copytree("own", tmp_path / "own")
    for change, is_found in (({}, True), ({"max_words": 4}, False), ({"data": str(other / "two.csv")}, False)):
        folder.write("run.json", begun | {"config": begun["config"] | change})
        assert (default_folder(asked, Path("runs")) == folder.path) == is_found


@pytest.fixture
def of_0_3():
    """The runs in 5281832.tar.xz, whose checkpoints are single files with neighbours and replay's memory in them."""
    shutil.unpack_archive("5281832.tar.xz", ".", filter="data")
    return read("written.json")


def test_a_checkpoint_of_one_file_opens_whole_and_a_further_task_parts_it(of_0_3):
    new = ["--data", "own/three.csv", "--features", "own/features.npz"]
    assert ratt.main(["--from", "runs/default", *new, "--out", "later", "--device", "cpu"]) == 0
    for task in ("wall", "sky"):
        assert read(f"later/captions/floor/{task}.json") == read(f"runs/default/captions/sky/{task}.json")
    kept = [RunFolder(run).load("checkpoint.pt", "cpu")["model"]["neighbours"] for run in ("runs/default", "later")]
    assert kept[0]["sky"][1] == kept[1]["sky"][1] != [] and not torch.load("later/checkpoint.pt")["model"]["neighbours"]
    tasks = read("later/data.json")["tasks"]
    subjects = [[re.search(r"\d+", image["id"])[0] for image in tasks[name]["test"]] for name in ("wall", "floor")]
    assert subjects[0] == subjects[1]


def test_a_stopped_run_of_0_3_goes_on_with_the_memory_in_its_checkpoint(of_0_3, capsys):
    assert ratt.main([*of_0_3["commands"]["replay"].split(), "--out", "runs/replay-stopped"]) == 0
    assert "going on after epoch 2" in capsys.readouterr().err
    assert losses("runs/replay-stopped") == pytest.approx(losses("runs/replay"), rel=2e-3)


@pytest.fixture
def of_0_4(registries, monkeypatch):
    """The runs in c230203.tar.xz. Their table has copies, smaller copies and crops, and a user's strategy made one."""
    shutil.unpack_archive("c230203.tar.xz", ".", filter="data")
    monkeypatch.syspath_prepend(".")
    for name in ("pulling", "helper"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    importlib.import_module("pulling")
    written = read("written.json")
    for name in ("vlm", "vlm-stopped"):  # the model has moved with the runs
        file = Path(f"runs/{name}/run.json")
        file.write_text(file.read_text().replace("/tmp/fx/", f"{Path.cwd()}/"))
    return written


@pytest.mark.parametrize("name", ["default", "pulling", "later", "vlm"])
def test_a_run_of_0_4_is_skipped_and_its_stopped_twin_ends_as_it_did(name, of_0_4, capsys):
    for folder, said in ((name, "is finished"), (f"{name}-stopped", "going on after epoch 2")):
        assert ratt.main([*of_0_4["commands"][name].split(), "--out", f"runs/{folder}"]) == 0
        assert said in capsys.readouterr().err
    assert losses(f"runs/{name}-stopped") == pytest.approx(losses(f"runs/{name}"), rel=2e-3)
    parts = [
        {Path(photo).name: part for photo, part in read(f"runs/{folder}/data.json")["drawn"].items()}
        for folder in (name, f"{name}-stopped")
    ]
    assert parts[0] == parts[1]


def test_a_run_of_0_4_is_refused_after_an_edit_to_a_file_that_its_strategy_imports(of_0_4, capsys):
    Path("helper.py").write_text("SHARE = 0.6")
    importlib.reload(sys.modules["pulling"])
    assert ratt.main([*of_0_4["commands"]["pulling"].split(), "--out", "runs/pulling"]) == 1
    assert "other code" in capsys.readouterr().err


def test_a_pretrained_run_of_0_4_captions_as_it_did_and_records_of_0_4_stand_for_their_runs(of_0_4):
    found = ratt.load("runs/vlm", encoder="own/model", precision="fp32").caption(
        [r["file"] for r in of_0_4["captions"]]
    )
    assert [row["caption"] for row in found] == [row["caption"] for row in of_0_4["captions"]]
    for out, runs in (("a", ["runs/default", "runs/pulling"]), ("b", ["records"])):
        assert ratt.main(["report", *runs, "--out", out]) == 0
    assert rows_of("a/table_overview.csv") == rows_of("b/table_overview.csv")
