"""A photo is known by what it shows, and photos that only look alike are still split."""

import base64
import gzip
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import QUICK, noise, read, write_table
from PIL import Image as PIL
from PIL import ImageDraw

import data
import ratt
from ratt_captioning.commands.flags import make_config
from ratt_captioning.datasets import looks


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scene(number):
    return noise(number, (5, 4)).resize((160, 128), PIL.Resampling.BICUBIC)


def form(number):
    rng = random.Random(number)
    page = PIL.new("L", (200, 260), 245)
    pen = ImageDraw.Draw(page)
    pen.rectangle((10, 8, 190, 40), fill=40)
    for top in range(50, 250, 25):
        pen.rectangle((10, top, 190, top + 20), outline=0)
        pen.text((15 + rng.randrange(80), top + 4), "".join(rng.choices("ABCDEF ", k=rng.randrange(3, 12))), fill=0)
    return page


def table(name, entries, task="first", **saving):
    """Each entry is a file's name, its photo, its caption and perhaps its part."""
    for file, photo, *_ in entries:
        photo.save(file, **saving)
    header = ["task", "image", "caption", "split"][: len(entries[0])]
    return write_table(name, [(task, file, *rest) for file, _, *rest in entries], header)


def parts(path, **flags):
    task = data.read_dataset(make_config(dict(data=path, **flags))).tasks[-1]
    return {Path(image.path).stem: part for part, images in task.parts.items() for image in images}


def first_run(photos, **flags):
    path = table("a.csv", [(f"{n}.jpg", photo, f"photo {n}") for n, photo in enumerate(photos)])
    ratt.fit("run", **QUICK | dict(data=path, encoder="pixels", epochs=1, preset="toy") | flags)
    return parts(path, **flags)


COPIES = {
    "smaller": lambda photo: photo.resize((photo.width * 2 // 3, photo.height * 2 // 3)),
    "grey": lambda photo: photo.convert("L"),
}


@pytest.mark.parametrize("tokens", [5, 6], ids=["of 0.4", "of today"])
@pytest.mark.parametrize("draw, copy", [(scene, "smaller"), (scene, "grey"), (form, "smaller")])
def test_a_copy_under_another_name_and_caption_keeps_its_part(draw, copy, tokens):
    photos = list(map(draw, range(20)))
    before = first_run(photos, tokens=tokens)
    assert Counter(before.values()) == {"train": 16, "val": 2, "test": 2}
    copies = [(f"c{n}.jpg", COPIES[copy](photo), f"copy {n}") for n, photo in enumerate(photos)]
    assert parts(table("b.csv", copies, "second", quality=60), from_="run") == {f"c{n}": p for n, p in before.items()}


def test_photos_that_were_saved_again_are_not_scored_as_new_and_no_record_has_a_thumbnail(capsys):
    first_run(map(scene, range(20)))
    table("a.csv", [(f"{n}.jpg", scene(n), f"photo {n}") for n in range(20)], comment="holiday")
    assert ratt.main(["score", "run", "--data", "a.csv"]) == 0 and "left out 18 photo(s)" in capsys.readouterr().err
    assert ratt.main(["record", "run", "--out", "records"]) == 0
    thumbnail = next(key for key in read("run/data.json")["subjects"] if key.startswith("look ")).split()[1].encode()
    assert thumbnail not in gzip.decompress(Path("records/run.json.gz").read_bytes())
    assert thumbnail not in Path("run/checkpoint.pt").read_bytes()


def test_many_crops_with_one_caption_share_a_part():
    boxes = [(k, k % 5, 140 + k, 115 + k % 5) for k in range(0, 20, 2)]
    crops = [(f"{n}-{k}.png", scene(n).crop(box), f"photo {n}") for n in range(10) for k, box in enumerate(boxes)]
    found = parts(table("a.csv", crops))
    assert len({(name.split("-")[0], part) for name, part in found.items()}) == 10


@pytest.mark.parametrize("draw", [scene, form])
def test_photos_that_share_a_stock_sentence_are_split_also_where_they_look_alike(draw):
    found = parts(table("a.csv", [(f"{n}.png", draw(n), f"Nothing of note, kind {n % 4}.") for n in range(40)]))
    for kind in range(4):
        assert "train" in {part for name, part in found.items() if int(name) % 4 == kind}
    assert Counter(found.values()) == {"train": 32, "val": 4, "test": 4}


def test_a_thing_in_another_colour_is_no_copy():
    for name in ("red", "green"):
        photo = PIL.new("RGB", (64, 64), "white")
        ImageDraw.Draw(photo).ellipse((10, 10, 40, 50), fill=name)
        photo.save(f"{name}.png")
    found = looks.looks_of([data.Image(name, f"{name}.png", [name]) for name in ("red", "green")])
    assert max(map(len, looks.same_photos(list(found.values())))) == 1


def test_training_views_of_a_held_out_photo_are_left_out_and_stay_so_under_from():
    given = ["train"] * 8 + ["val"] * 2 + ["test"] * 2
    entries = [(f"{n}.png", scene(n), f"this is what photo number {n} shows", part) for n, part in enumerate(given)]
    entries += [("side.png", scene(99), entries[-1][2], "train"), ("small.png", scene(8).reduce(2), "a copy", "train")]
    assert parts(table("a.csv", entries)) == {str(n): part for n, part in enumerate(given)}
    ratt.fit("run", **QUICK | dict(data="a.csv", encoder="pixels", epochs=1, preset="toy"))
    more = table("b.csv", [(f"n{n}.png", scene(50 + n), f"new {n}", part) for n, part in enumerate(given)], "second")
    Path("both.csv").write_text(Path("a.csv").read_text() + Path(more).read_text().split("\n", 1)[1])
    assert None not in ratt.fit("later", from_="run", data="both.csv", device="cpu")["test"]["CIDEr"][-1]


def test_copies_are_found_among_thousands_that_are_never_all_compared():
    rng = np.random.default_rng(0)
    pixels = rng.integers(20, 235, (5000, 288))
    pixels[-100:] = pixels[:100] + rng.integers(-6, 7, (100, 288))
    texts = [f"{base64.b64encode(row.astype(np.uint8).tobytes()).decode()} {n} 1" for n, row in enumerate(pixels)]
    assert set(map(tuple, looks.same_photos(texts))) == {(n, 4900 + n) for n in range(100)}
