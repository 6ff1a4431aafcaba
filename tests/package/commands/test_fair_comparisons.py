"""On a user's table: the lookup beside each run, baselines with no help, CIDEr as the main score, and `score`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, as_flags, read, rows_of, write_table

import ratt
from base import UserError
from ratt_captioning.commands import plan
from ratt_captioning.reports import report
from ratt_captioning.scoring import score_files
from ratt_captioning.settings import configure

pytestmark = pytest.mark.usefixtures("no_meteor")
HEADER = ["image", "caption", "task", "split"]
THINGS = {"auto": ["bus", "van", "tram"], "pets": ["cat", "dog", "hen"]}
PARTS = ["train"] * 18 + ["val"] * 6 + ["test"] * 6
ROWS = [
    (f"{task}{number}.jpg", f"{('Red', 'Blue')[number % 2]} {things[number % 3]}", task, part)
    for task, things in THINGS.items()
    for number, part in enumerate(PARTS)
]
WORDS = sorted({word for row in ROWS for word in row[1].split()})
FEATURES = np.array([[word in row[1].split() for word in WORDS] for row in ROWS], np.float32)
DATA = dict(data="t.csv", features="f.npz")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    write_table(folder / "t.csv", ROWS, HEADER)
    np.savez(folder / "f.npz", ids=[row[0] for row in ROWS], features=FEATURES)
    ratt.fit(folder / "run", **QUICK, data=str(folder / "t.csv"), features=str(folder / "f.npz"))
    return folder


@pytest.fixture(autouse=True)
def elsewhere(made, tmp_path, monkeypatch):
    """A copy, in another place than the run was trained in."""
    shutil.copytree(made, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def scored(capsys, *flags, data="t.csv"):
    assert ratt.main(["score", "run", "--data", str(data), "--features", "f.npz", "--device", "cpu", *flags]) == 0
    out, err = capsys.readouterr()
    return [line.rsplit(maxsplit=7) for line in out.splitlines()[1:]], err


def test_an_untrained_model_ties_with_a_perfect_lookup_and_the_report_says_why():
    assert ratt.main(["record", "run", "--out", "records"]) == 0
    for source in ("run", "records"):
        report.write([Path(source)], Path("report"))
        [row] = rows_of("report/table_lookup.csv")[1:]
        label, ours, lookup, lead, model, neighbours, copied = row
        assert label == "RATT+ (ours), with taggers and stored data" and copied == "100"
        assert ours == lookup == neighbours == "5.000" and lead.startswith("0.000 [") and float(model) < 3


def test_only_the_default_strategy_gets_help_and_in_a_grid_none_does_unless_all_do():
    def helps(configs):
        return {(config.decoder, config.neighbours) for config in configs}

    def grid(*flags):
        runs = ["--run", "--strategy ft", "--run", "--strategy ratt+", "--sweep", "--lr 0.1,0.2"]
        return plan.make_plan(plan.grid_parser().parse_args([*as_flags(DATA), *runs, *flags])).every_run()

    assert helps([configure(**DATA)]) == {("lstm-rt2", 12)}
    others = [configure(**DATA, strategy=name) for name in ("ft", "ewc", "lwf", "ratt", "joint", "replay")]
    assert helps(others) == helps(grid()) == {("lstm", 0)}
    assert helps(grid("--neighbours", "5", "--decoder", "lstm-t")) == {("lstm-t", 5)}


def test_a_sweep_and_forgetting_go_by_cider_where_bleu_4_is_0(capsys):
    flags = as_flags(QUICK | DATA | dict(epochs=6, batch=6, dropout=0))
    assert ratt.main(["grid", *flags, "--run", "--strategy ft", "--sweep", "--lr 0,0.03"]) == 0
    assert "--lr 0.03 is best" in capsys.readouterr().err
    [folder] = Path("runs/reports").iterdir()
    assert rows_of(folder / "table_sweep.csv")[0][2] == "validation CIDEr"
    header, row = rows_of(folder / "table_overview.csv")
    cells = dict(zip(header, row, strict=True))
    fall = float(cells["CIDEr right after"]) - float(cells["CIDEr at the end"])
    assert cells["method"] == "FT" and float(cells["BLEU-4 right after"]) < 0.01
    assert abs(fall) > 0.1 and float(cells["points lost"]) == pytest.approx(200 * fall, abs=0.3)


def test_score_repeats_the_runs_test_scores_and_writes_files_that_give_them_again(capsys):
    rows, _ = scored(capsys, "--out", "out")
    assert [[row[0].strip(), row[1], row[-1]] for row in rows] == [["auto", "6", "5.000"], ["pets", "6", "5.000"]]
    again = score_files(Path("out/pets.references.json"), Path("out/pets.results.json"))
    assert again["CIDEr"] == pytest.approx(read("run/results.json")["test"]["CIDEr"][-1][1])
    Path("out/pets.results.json").unlink()  # as a kill leaves it
    assert scored(capsys, "--out", "out")[0] == rows and Path("out/pets.results.json").exists()
    assert ratt.main(["score", "run", *as_flags(DATA), "--beam", "2", "--out", "out"]) == 1
    assert "is in the way" in capsys.readouterr().err


def test_score_guesses_tasks_and_leaves_out_the_photos_that_were_trained_or_validated_on(capsys):
    [row], said = scored(capsys, data=write_table("all.csv", [row[:2] for row in ROWS], HEADER[:2]))
    assert (row[0].strip(), row[1], row[-1]) == ("all (task guessed)", "12", "5.000") and "left out 48 photo" in said
    trained = write_table("trained.csv", [row[:2] for row in ROWS[:5]], HEADER[:2])
    assert ratt.main(["score", "run", "--data", str(trained), "--features", "f.npz"]) == 1
    assert "none is left to score" in capsys.readouterr().err


def test_a_checkpoint_alone_scores_only_rows_that_are_marked_as_test(capsys):
    for name in ("data.json", "private_data.pt", "run.json", "results.json"):
        Path("run", name).unlink()
    assert [row[1] for row in scored(capsys)[0]] == ["6", "6"]
    unmarked = write_table("all.csv", [row[:2] for row in ROWS], HEADER[:2])
    assert ratt.main(["score", "run", "--data", unmarked, "--features", "f.npz"]) == 1
    assert "its training photos cannot be left out" in capsys.readouterr().err


def test_features_are_captioned_as_their_photos_were_typed_and_a_task_may_be_named_auto():
    loaded = ratt.load("run", device="cpu")
    for features in (FEATURES[-3:], torch.tensor(FEATURES[-3:]), FEATURES[-3:].astype(float)):
        assert [row["caption"] for row in loaded.caption(features)] == [row[1] for row in ROWS[-3:]]
    [forced] = json.loads(json.dumps(loaded.caption(FEATURES[-1], task="auto")))
    assert forced["task"] == "auto" and "confidence" not in forced
    for wrong, message in ((FEATURES[:, 1:], "width 8"), (FEATURES * np.nan, "NaN"), (np.ones((9, 9, 3)), "PIL")):
        with pytest.raises(UserError, match=message):
            loaded.caption(wrong)
