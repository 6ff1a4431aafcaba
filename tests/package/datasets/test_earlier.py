"""Under --from, a photo and a subject keep their part, wherever the files have gone."""

import shutil
from pathlib import Path

import pytest
from helpers import QUICK, noise, write_table

import data
import ratt
from ratt_captioning.commands.flags import make_config

COUNT = 20


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(folder, seed, name="{}.png", **columns):
    """Writes photos and their table. Each further column is a function of the photo's number."""
    Path(folder).mkdir()
    rows = []
    for number in range(COUNT):
        noise(seed + number, (12, 12)).save(f"{folder}/{name.format(number)}")
        rows.append(
            [name.format(number), f"photo {number}", f"task {seed} {name}", *(f(number) for f in columns.values())]
        )
    return write_table(f"{folder}/t.csv", rows, ["image", "caption", "task", *columns])


def parts_of(config):
    """The part of each photo, by its number."""
    [task] = data.read_dataset(config).tasks
    return {int(image.captions[0].split()[1]): part for part, images in task.parts.items() for image in images}


def first_run(path, **flags):
    flags = QUICK | dict(data=path, encoder="pixels", epochs=1, preset="toy") | flags
    ratt.fit("run", **flags)
    return parts_of(make_config(flags))


def later_parts(path):
    return parts_of(make_config(dict(from_="run", data=path)))


def subject(number):
    return f"P{number}"


def last_held_out(number):
    return "train" if number < 12 else "val" if number < 16 else "test"


def first_held_out(number):
    return last_held_out(COUNT - 1 - number)


def test_copies_under_other_names_keep_their_parts_after_the_old_photos_were_moved():
    before = first_run(table("a", 0))
    shutil.move("a", "moved")
    assert later_parts(table("b", 0, "copy of {}.png")) == before


@pytest.mark.parametrize("tokens", [4, 5], ids=["of 0.3", "of today"])
def test_subjects_keep_the_parts_that_the_first_tables_split_gave_them(tokens):
    before = first_run(table("a", 0, group=subject, split=last_held_out), tokens=tokens)
    assert before == {number: last_held_out(number) for number in range(COUNT)}
    assert later_parts(table("b", 100, "new {}.png", group=lambda number: subject(number).lower())) == before


def test_subjects_keep_their_parts_against_the_second_tables_split_and_that_is_said(capsys):
    before = first_run(table("a", 0, group=subject, split=last_held_out))
    assert later_parts(table("b", 100, "new {}.png", group=subject, split=first_held_out)) == before
    assert "16 photo(s) are in other parts than in" in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["a", "b"])
def test_other_photos_with_the_old_ones_names_have_the_parts_of_their_own_table(folder):
    first_run(table("a", 0, split=last_held_out))
    shutil.rmtree("a")
    found = later_parts(table(folder, 100, split=first_held_out))
    assert found == {number: first_held_out(number) for number in range(COUNT)}


def test_a_photo_of_a_trained_subject_and_a_held_out_one_is_left_out(capsys):
    first_run(table("a", 0, group=subject, split=last_held_out))
    path = table("b", 100, "new {}.png", group=subject)
    with open(path, "a") as file:
        file.write("new 0.png,photo 0 again,task 100 new {}.png,P19\n")
    assert sorted(later_parts(path)) == list(range(1, COUNT))
    assert "left out 1 photo(s)" in capsys.readouterr().err
