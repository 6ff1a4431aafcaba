"""What someone who brings a table gets."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, as_flags, noise, read, rows_of, toy_rows, write_table

import ratt
import train
from base import UserError
from ratt_captioning.files import cache_folder
from ratt_captioning.reports import report

pytestmark = pytest.mark.usefixtures("no_meteor")
OWN = QUICK | dict(encoder="pixels", neighbours=0, beam=1, batch=16, lr=0.02, dropout=0, decoder="lstm")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(run, after, task):
    return [entry["caption"] for entry in read(f"{run}/captions/{after}/{task}.json")]


def test_unk_is_written_only_into_the_scored_captions_of_the_papers_presets():
    rows = [(image, f"A rare{number} shape.", "all") for number, (image, *_) in enumerate(toy_rows(["blocks"]))]
    for preset in ("paper", "small"):
        ratt.fit(preset, **OWN, data=write_table("t.csv", rows), preset=preset)
        assert ("<unk>" in written(preset, "all", "all")[0]) == (preset == "paper")
        assert "<unk>" not in ratt.load(preset).caption(rows[0][0])[0]["caption"]
    with pytest.raises(UserError, match="decoded under two rules"):
        report.write([Path("paper"), Path("small")], Path("report"))
    assert ratt.main(["grid", "--run=--preset paper", "--run=--preset small", *as_flags(OWN), "--data", "t.csv"]) == 1
    assert not Path("runs").exists()


def test_each_task_may_write_captions_as_long_as_its_own_also_one_that_is_added_later(capsys):
    long = " ".join(f"w{number}" for number in range(40))
    first = write_table("a.csv", [(image, "A shape.", "short") for image, *_ in toy_rows(["blocks"], 10)])
    later = write_table("b.csv", [(image, long, "long") for image, *_ in toy_rows(["curves"], 10)])
    ratt.fit("a", **OWN, data=first, preset="paper", strategy="ft")
    ratt.fit("b", from_="a", data=later, epochs=25, device="cpu")
    assert written("b", "long", "long") == [long] and "--max-words" not in capsys.readouterr().err
    ratt.fit("c", from_="a", data=later, max_words=26, device="cpu")
    assert "--max-words 40 fits them all" in capsys.readouterr().err


@pytest.mark.parametrize("copies, flags, largest", [(1, {}, 2), (60, {}, 64), (1, dict(batch=7), 7)])
def test_a_small_task_takes_smaller_batches_unless_a_flag_gives_their_size(copies, flags, largest, monkeypatch):
    sizes = []
    monkeypatch.setattr(train.Trainer, "step", lambda self, shape, data: sizes.append(shape.sizes[0]) or 0.0)
    photos = dict.fromkeys(image for image, *_ in toy_rows(["blocks"], 50))
    rows = [(image, f"Shape {n} {k}.", "all") for n, image in enumerate(photos) for k in range(copies)]
    ratt.fit("run", data=write_table("t.csv", rows), encoder="pixels", epochs=1, device="cpu", **flags)
    assert max(sizes) == largest


def test_chinese_is_learned_by_characters_and_written_without_spaces():
    rows = [(image, "一只狗在草地上跑。", "all") for image, *_ in toy_rows(["blocks"], 20)]
    results = ratt.fit("run", **OWN | dict(epochs=8), data=write_table("t.csv", rows))
    assert set(written("run", "all", "all")) == {"一只狗在草地上跑。"}
    assert results["test"]["Bleu_4"] == [[pytest.approx(1)]] == results["test"]["Bleu_4_paper"]


def test_caption_prints_text_marks_a_stranger_and_leaves_the_cache_alone(capsys):
    rows = toy_rows(["blocks", "curves"], 100)
    ratt.fit("run", **OWN | dict(decoder="lstm-rt2", epochs=4), data=write_table("t.csv", rows))
    noise(0, (4, 4)).resize((64, 64)).save("stranger.png")
    cached = set(cache_folder().rglob("*"))
    assert ratt.main(["caption", "run", rows[0][0], "stranger.png"]) == 0
    own, stranger = capsys.readouterr().out.splitlines()
    assert re.search(r"\[blocks \d+%\]  .*\w\.$", own) and "[fits no task; nearest: " in stranger
    assert [row["fits_no_task"] for row in ratt.load("run").caption([rows[0][0], "stranger.png"])] == [False, True]
    assert set(cache_folder().rglob("*")) == cached


def test_scoring_less_often_changes_no_score_that_is_kept():
    table = write_table("t.csv", toy_rows())
    own, every = (ratt.fit(curves, **OWN, data=table, curves=curves) for curves in ("own", "all"))
    assert [len(run["curves"][0]["Bleu_4"]) for run in (own, every)] == [1, 3]
    for part in ("val", "test", "test_auto"):
        whole = every[part]["CIDEr"]
        assert own[part]["CIDEr"] == [row[: i + 1] + [None] * (2 - i) for i, row in enumerate(whole)]


def test_a_report_tells_whether_the_scores_can_be_trusted():
    ids = [str(number) for number in range(8)]
    np.savez("f.npz", ids=ids, features=np.eye(4)[[0, 1, 2, 0, 3, 1, 0, 1]])
    texts = [
        "a red bus stops here",
        "a dog runs very fast",
        "a cat",
        "a red bus stops here",
        "a pie",
        "a dog runs very far",
    ]
    parts = ["train", "train", "val", "test", "val", "test"]
    rows = [(i, text, "one", part) for i, text, part in zip(ids, texts, parts, strict=False)]
    rows += [("6", "a ship", "two", "train"), ("7", "a boat", "two", "test"), ("2", "a raft", "two", "val")]
    table = write_table("t.csv", [*rows, ("0", " ", "one", "train")], ["image", "caption", "task", "split"])
    ratt.fit("run", **QUICK, data=table, features="f.npz")
    report.write([Path("run")], Path("report"))
    assert rows_of("report/table_trust.csv")[1:] == [["one", "2", "50.0"], ["two", "1", "0.0"]]
    assert "left out 1 blank caption" in Path("report/table_warnings.csv").read_text("utf-8")
    model, guessed, lookup = rows_of("report/table_main_cider.csv")[1:]
    assert guessed[0].endswith("task guessed") and model[2] == guessed[2] == lookup[2] == "–"
    by_hand = (9 / 10 * 7 / 8 * 5 / 6 * 3 / 4) ** 0.25
    assert rows_of("report/table_main_bleu_4.csv")[3][:2] == ["the lookup", f"{by_hand:.3f}"]
