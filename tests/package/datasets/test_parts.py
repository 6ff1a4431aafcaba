"""Nothing that is held out has its like in training."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import QUICK, noise, read, toy_rows, write_table

import data
import ratt
from base import UserError
from ratt_captioning.settings import configure


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parts(rows, header=("image", "caption"), **flags):
    """Image -> part, over all tasks."""
    tasks = data.read_dataset(configure(data=write_table("t.csv", rows, header), **flags)).tasks
    return {image.id: part for task in tasks for part, images in task.parts.items() for image in images}


def photos_in(*folders, count=4):
    return [(f"{folder}/{n}.png", f"photo {n} of {folder}") for folder in folders for n in range(count)]


@pytest.mark.parametrize(
    "meant",
    [
        {"a/train": "train", "a/Val": "val", "a/test": "test"},
        {"train/train": "train", "valid/train": "val", "eval/train": "test"},
        {"bus/train": "train", "bus/eval": "val", "bus/test": "test"},
        {"test/other": "train", "test/val": "val", "test/test": "test"},
    ],
)
def test_folders_named_after_parts_are_the_split(meant):
    assert parts(photos_in(*meant)) == {image: meant[image.rsplit("/", 1)[0]] for image, _ in photos_in(*meant)}
    assert list(parts(photos_in(*meant), tokens=3).values()).count("train") == 10


def test_a_folder_of_trains_or_one_above_all_photos_is_no_split():
    for folders in (["bus", "train"], ["test/bus", "test/car"]):
        assert parts(photos_in(*folders, count=10)) == parts(photos_in(*folders, count=10), tokens=3)


def test_a_few_photos_with_the_same_captions_share_a_part_and_a_stock_phrase_ties_none():
    views = parts([(f"{study}{view}.png", f"report {study}") for study in range(30) for view in "ab"])
    assert all(views[f"{study}a.png"] == views[f"{study}b.png"] for study in range(30))
    assert Counter(views.values()) == {"train": 48, "val": 6, "test": 6}
    assert Counter(parts([(f"{n}.png", "normal") for n in range(20)]).values()) == {"train": 16, "val": 2, "test": 2}


def test_a_group_shares_a_part_across_tasks_and_under_from():
    header = ("image", "caption", "task", "study")
    rows = [(f"{study}{view}.png", f"{view} of {study}", view, study) for view in "ab" for study in range(20)]
    found = parts(rows, header, columns="group=study")
    assert all(found[f"{study}a.png"] == found[f"{study}b.png"] for study in range(20))
    np.savez("f.npz", ids=[row[0] for row in rows], features=np.eye(40))
    flags = dict(features="f.npz", columns="group=study", device="cpu")
    ratt.fit("a", **QUICK | flags, data=write_table("a.csv", rows[:20], header))
    ratt.fit("b", **flags, from_="a", data=write_table("b.csv", rows[20:], header))
    assert {image["id"] for image in read("b/data.json")["tasks"]["b"]["test"]} == {
        image for image, part in found.items() if part == "test" and "b." in image
    }
    with pytest.raises(UserError, match="fewer than 3 groups"):
        parts(
            [(image, caption, n % 2) for n, (image, caption) in enumerate(photos_in("a"))],
            ("image", "caption", "group"),
        )


def test_a_training_copy_of_a_held_out_photo_is_left_out(capsys):
    for number, name in enumerate(["a", "b", "c", "d"]):
        noise(number).save(f"{name}.png")
    shutil.copy("d.png", "e.png")
    rows = [(f"{n}.png", n, p) for n, p in zip("abcde", ["train", "train", "val", "test", "train"], strict=True)]
    assert list(parts(rows, ("image", "caption", "split"))) == ["a.png", "b.png", "c.png", "d.png"]
    assert "left out 1 training photo(s)" in capsys.readouterr().err
    assert parts(rows, ("image", "caption", "split"), tokens=3)["e.png"] == "train"


def test_a_table_that_follows_an_older_run_is_read_by_todays_rules():
    for number in range(10):
        noise(number).save(f"{number}.png")
        shutil.copy(f"{number}.png", f"{number} copy.png")
    rows = [(f"{n}{copy}.png", json.dumps({"text": f"photo {n}{copy}"})) for n in range(10) for copy in ("", " copy")]
    ratt.fit("old", **QUICK, data=write_table("a.csv", toy_rows(["blocks"], 5)), encoder="pixels", tokens=1)
    ratt.fit("new", from_="old", data=write_table("b.csv", rows, ("image", "caption")), device="cpu")
    first, second = read("new/data.json")["tasks"]["all"]["test"]
    assert first["captions"][0] == second["captions"][0] + " copy" and "{" not in first["captions"][0]


def test_a_column_called_group_may_be_the_split_and_a_large_group_stays_in_training():
    meant = {f"{n}.png": "train" if n < 30 else "val" if n < 36 else "test" for n in range(40)}
    assert parts([(image, image, part) for image, part in meant.items()], ("image", "caption", "group")) == meant
    groups = [(image, image, part.upper() + "s") for image, part in meant.items()]
    assert Counter(parts(groups, ("image", "caption", "group")).values())["train"] == 30


def test_an_empty_split_column_turns_the_folders_off():
    rows = photos_in("bus", "testing", count=10)
    assert parts(rows, columns="split=") == parts(rows, tokens=3) != parts(rows)


def test_a_part_that_was_drawn_stays_for_a_copy_in_a_later_task_and_under_from():
    header = ("image", "caption", "task", "split")
    for number in range(12):
        noise(number).save(f"a{number}.png")
        shutil.copy(f"a{number}.png", f"b{number}.png")
    rows = [(f"{t}{n}.png", f"{t} {n}", t, "val" if n < 2 else "train") for t in "ab" for n in range(12)]
    found = parts(rows, header)
    assert [found[f"a{n}.png"] for n in range(12)] == [found[f"b{n}.png"] for n in range(12)]
    ratt.fit("a", **QUICK, data=write_table("a.csv", rows[:12], header), encoder="pixels")
    results = ratt.fit("b", from_="a", data=write_table("b.csv", rows, header), device="cpu")
    assert None not in results["test"]["Bleu_4"][-1]


@pytest.mark.parametrize("first, second", [("P{}", "p{}"), ("{}", "{}.0"), ("{}", "00{}"), ("É{}", " e\u0301{}")])
def test_a_subject_under_two_spellings_has_one_part(first, second):
    views = {"a": first, "b": second}
    rows = [(f"{n}{view}.png", f"{view} of {n}", name.format(n)) for n in range(20) for view, name in views.items()]
    found = parts(rows, ("image", "caption", "group"))
    assert all(found[f"{n}a.png"] == found[f"{n}b.png"] for n in range(20)) and len(set(found.values())) == 3


def test_a_photo_in_two_groups_joins_them():
    rows = [(f"{n}.png", f"photo {n}", f"P{n}") for n in range(40)]
    rows += [(f"pair {n}.png", f"{who} of pair {n}", f"P{who}") for n in range(20) for who in (n, n + 20)]
    found = parts(rows, ("image", "caption", "group"))
    assert all(found[f"{n}.png"] == found[f"pair {n}.png"] == found[f"{n + 20}.png"] for n in range(20))
    assert len(set(found.values())) == 3
