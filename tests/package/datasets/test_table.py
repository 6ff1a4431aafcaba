"""A user's captions and photos as people really have them: other formats, copies, odd names and odd cells."""

import json
import shutil
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, as_flags, read, tasks_of, write_table
from PIL import Image as PIL

import ratt
from base import UserError
from data import Image, listed_ids, read_dataset, tokenize
from evaluate import words
from ratt_captioning.captioning.guesser import TaskGuesser
from ratt_captioning.commands.run import train_run
from ratt_captioning.settings import configure, differences
from ratt_captioning.storage.older import Rules
from ratt_captioning.vision.feature_files import read_npy_folder

NAMES = [f"{colour}.png" for colour in "red green blue yellow purple orange black white pink brown".split()]  # noqa: SIM905
CAPTIONS = {name: [f"A {name[:-4]} square.", f"One {name[:-4]} block, café."] for name in NAMES}
PAIRS = [(f"photos/{name}", caption) for name, captions in CAPTIONS.items() for caption in captions]
TINY = QUICK | dict(dataset="table", encoder="pixels", preset="few", epochs=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for name in NAMES:
        PIL.new("RGB", (8, 8), name[:-4]).save(tmp_path / "photos" / name)
    write_table("plain.csv", PAIRS, ("image", "caption"))
    return tmp_path


def parts_of(data, **flags):
    [parts] = tasks_of(dataset="table", data=data, **flags).values()
    return {part: [(image.path, list(image.captions)) for image in images] for part, images in parts.items()}


def as_csv(header, rows):
    return write_table("made.csv", rows, header) and open("made.csv", encoding="utf-8").read()  # noqa: SIM115


RECORDS = [{"image": image, "caption": caption} for image, caption in PAIRS]
FORMATS = {
    "coco": lambda: json.dumps(
        {
            "images": [{"id": i, "file_name": f"photos/{name}"} for i, name in enumerate([*NAMES, "bare.png"])],
            "annotations": [{"id": n, "image_id": n // 2, "caption": caption} for n, (_, caption) in enumerate(PAIRS)],
        }
    ),
    "karpathy": lambda: json.dumps(
        {
            "dataset": "mine",
            "images": [
                {"filepath": "photos", "filename": name, "sentences": [{"tokens": ["x"], "raw": c} for c in captions]}
                for name, captions in CAPTIONS.items()
            ],
        }
    ),
    "columns": lambda: json.dumps({key: dict(enumerate(r[key] for r in RECORDS)) for key in ("image", "caption")}),
    "records by class": lambda: json.dumps({"a": RECORDS[:8], "b": RECORDS[8:]}),
    "records by folder": lambda: json.dumps({"photos": {n: {"captions": c} for n, c in CAPTIONS.items()}}),
    "lists by photo": lambda: json.dumps({f"photos/{name}": captions for name, captions in CAPTIONS.items()}),
    "records by photo": lambda: json.dumps({f"photos/{n}": [{"text": c} for c in own] for n, own in CAPTIONS.items()}),
    "records": lambda: json.dumps(RECORDS, indent=1),
    "records with lists": lambda: json.dumps([{"Image": f"photos/{n}", "caption": c} for n, c in CAPTIONS.items()]),
    "lines": lambda: "\ufeff" + "".join(json.dumps(record, ensure_ascii=False) + "\r\n" for record in RECORDS),
    "title": lambda: "filepath\ttitle\n" + "".join(f"{image}\t{caption}\n" for image, caption in PAIRS),
    "a folder column": lambda: as_csv(("filepath", "filename", "raw"), [("photos", n, c) for n, c in CAPTIONS.items()]),
    "a labelling tool's cells": lambda: as_csv(
        ("image", "caption"), [(f"photos/{n}", json.dumps([{"text": c}])) for n, c in CAPTIONS.items()]
    ),
    "printed dicts": lambda: as_csv(("image", "caption"), [(i, {"raw": c, "sentid": 1}) for i, c in PAIRS]),
    "records as text in a list": lambda: json.dumps(
        [{"image": i, "caption": [json.dumps({"text": c})]} for i, c in PAIRS]
    ),
    "printed tuples": lambda: as_csv(("image", "caption"), [(f"photos/{n}", tuple(c)) for n, c in CAPTIONS.items()]),
    "a huge cell that is not read": lambda: as_csv(("image", "caption", "data"), [(*p, "x" * 140_000) for p in PAIRS]),
    "no suffixes": lambda: as_csv(("image", "caption"), [(image[:-4], caption) for image, caption in PAIRS]),
}


@pytest.mark.parametrize("content", FORMATS.values(), ids=FORMATS)
def test_each_format_gives_the_rows_of_the_plain_table(content, folder):
    (folder / "captions").write_bytes(content().encode())
    assert parts_of("captions") == parts_of("plain.csv")


def test_a_folder_of_photos_with_a_text_beside_each_gives_the_same_rows(folder, capsys):
    for name, captions in CAPTIONS.items():
        text = f"{name}.txt" if name == "red.png" else name.replace(".png", ".txt")
        (folder / "photos" / text).write_text("\n".join(captions) + "\n\n", "utf-8")
    shutil.copytree(folder / "photos", folder / "photos/.ipynb_checkpoints")
    (folder / "photos/notes.txt").touch()
    assert parts_of("photos") == parts_of("plain.csv")
    assert "1 text file(s) with no photo" in capsys.readouterr().err


def test_a_gap_that_pandas_wrote_is_blank_and_a_list_of_words_gets_a_warning(folder, capsys):
    gap = {"image": "photos/red.png", "caption": float("nan")}
    (folder / "t.json").write_text(json.dumps([*RECORDS, gap]))
    assert parts_of("t.json") == parts_of("plain.csv") and "warning" not in capsys.readouterr().err
    (folder / "t.json").write_text(json.dumps([record | {"caption": record["caption"].split()} for record in RECORDS]))
    parts_of("t.json")
    assert "record 1: each of its captions is one word" in capsys.readouterr().err


def test_columns_names_what_the_header_calls_otherwise_and_can_leave_a_role_out():
    write_table("t.csv", [(i, c, "noise", i) for i, c in PAIRS], ("Shot", "alt text", "text", "task"))
    with pytest.raises(UserError, match="--columns image=NAME,caption=NAME"):
        parts_of("t.csv")
    assert parts_of("t.csv", columns="image=shot, caption=Alt Text, task=") == parts_of("plain.csv")
    for wrong in ("image=shoot", "photo=shot"):
        with pytest.raises(UserError, match=f"--columns {wrong}"):
            parts_of("t.csv", columns=wrong)


def test_a_name_with_its_accent_encoded_the_other_way_is_found_and_an_ambiguous_one_is_refused(folder):
    apart, together = (unicodedata.normalize(form, "café") for form in ("NFD", "NFC"))
    (folder / "photos").rename(apart)
    (folder / apart / "red.png").rename(folder / apart / f"{apart}.png")
    names = [f"{together}/{name}" for name in (f"{together}.png", "blue", "green.png")]
    write_table("t.csv", [(name, "x") for name in names], ("image", "caption"))
    assert all(PIL.open(path) for images in parts_of("t.csv").values() for path, _ in images)
    (folder / apart / "blue.jpg").touch()
    with pytest.raises(UserError, match="line 3: .*blue fits both"):
        parts_of("t.csv")


def test_copies_of_a_photo_share_a_part(folder, capsys):
    for name in NAMES:
        shutil.copy(folder / "photos" / name, folder / "photos" / f"copy of {name}")
    rows = [(f"photos/{start}{name}", name) for name in NAMES for start in ("", "copy of ")]
    parts = parts_of(write_table("t.csv", rows, ("image", "caption")))
    assert [(len(images), len({c[0] for _, c in images})) for images in parts.values()] == [(16, 8), (2, 1), (2, 1)]
    assert "copies of a photo stay in one part, 10 time(s)" in capsys.readouterr().err
    earlier = parts_of(write_table("t.csv", rows, ("image", "caption")), tokens=2)  # a stored run keeps its draw
    assert {c[0] for _, c in earlier["val"]} & {c[0] for _, c in earlier["train"]}


@pytest.mark.parametrize("word", ["<PERSON>", "<person_1>", "@name", "#sunset"])
def test_a_word_that_the_scorer_keeps_whole_is_whole_in_training(word):
    caption = f"{word} holds {word}'s hat, 3 < 4 > 2."
    assert tokenize(caption)[:4] == [word.lower(), "holds", word.lower(), "'s"]
    assert words(" ".join(tokenize(caption))) == words(caption)
    assert tokenize(caption, Rules(2))[0] == word[0]


@pytest.mark.parametrize("rules, captions", [(2, 2 * 8), (3, 8)])
def test_an_invisible_caption_is_blank_and_under_older_rules_no_crash(rules, captions):
    rows = [(f"photos/{name}", caption) for name in NAMES for caption in ("A square.", "\u200b")]
    flags = TINY | dict(data=write_table("t.csv", rows, ("image", "caption")), tokens=rules)
    train_run(configure(**flags, decoder="scn-lstm", strategy="ewc"), "run")
    assert len(read_dataset(configure(**flags)).tasks[0].tokens.lengths) == captions


@pytest.mark.parametrize(
    "content, ids",
    [
        (",image_id\n0,42\n7,73\n", "42 73"),
        ("0,42\n1,73\n2,5\n", "42 73 5"),
        ("index,id\n0,42\n1,73\n", "42 73"),
        (",image\n0,a.jpg\n1,b.jpg\n", "a.jpg b.jpg"),
        ("0    42\n1    73\n", "42 73"),
        ("42, 73, 5\n9\n", "42 73 5 9"),
        ("0\n1\n", "0 1"),
        ("My images\n;id;\n0;42.0;\n;;\n1;73.0;\n", "42 73"),
        ("3,42\n8,73\n9,5\n", None),
        (",id,width\n0,42,640\n", None),
    ],
)
def test_an_index_in_a_list_of_images_is_not_taken_for_ids(content, ids, folder):
    (folder / "ids").write_text(content)
    if ids:
        assert listed_ids(configure(images="ids")) == set(ids.split())
    else:
        with pytest.raises(UserError, match="one id a line"):
            listed_ids(configure(images="ids"))


def test_a_feature_file_named_after_the_images_number_is_found(folder):
    for number in (40, 41):
        np.save(folder / f"{number}.npy", [number])
    images = [Image(40, "val2014/photo.jpg"), Image("COCO_val2014_000000000041.jpg", "COCO_val2014_000000000041.jpg")]
    assert read_npy_folder(folder, images).of(images).tolist() == [[40], [41]]


def test_split_counts_the_words_that_training_with_the_preset_will(capsys):
    assert ratt.main(["split", "--dataset", "table", "--data", "plain.csv", "--preset", "few", "--json"]) == 0
    [task] = json.loads(capsys.readouterr().out)["tasks"]
    ratt.fit("run", **TINY, data="plain.csv")
    assert task["vocabulary"] == len(read("run/data.json")["tasks"]["all"]["vocabulary"]) == 4 + 7 + 8


@pytest.mark.parametrize(
    "name, more, ways",
    [
        ("A", [], "all of these tasks already; give new rows a new task name, or train"),
        ("a", [], "spell them alike, and if not, give it a new task name"),
        ("A", [(PAIRS[0][0], "Another caption.")], "other captions.*new task name to learn them, or leave them out"),
    ],
)
def test_a_known_task_with_other_captions_or_in_another_case_stops_before_any_folder_is_made(name, more, ways):
    ratt.fit("first", **TINY, data=write_table("a.csv", [(*pair, "A") for pair in PAIRS]))
    with pytest.raises(UserError, match=ways):
        ratt.fit("later", from_="first", data=write_table("b.csv", [(*pair, name) for pair in [*PAIRS, *more]]))
    assert not Path("later").exists()


def test_caption_passes_over_hidden_and_system_folders_and_offers_only_its_own_flags(folder, capsys):
    assert ratt.main(as_flags(TINY | dict(data="plain.csv", out="run"))) == 0
    for name in (".thumbnails", "@eaDir", "__MACOSX", "trip"):
        (folder / ".album" / name).mkdir(parents=True)
        shutil.copy("photos/red.png", folder / ".album" / name)
    assert [row["file"] for row in ratt.load("run").caption(".album")] == [".album/trip/red.png"]
    capsys.readouterr()
    for line in (["caption", "run", "photos/red"], ["features", "--dataset", "table", "--data", "plain.csv"]):
        more = [] if line[0] == "caption" else ["--photos", "nowhere", "--encoder", "pixels", "--out", "f.npz"]
        assert ratt.main([*line, *more]) == 1
        assert "--features" not in (said := capsys.readouterr().err)
        assert more or "but there is photos/red.png" in said
    assert ratt.main(as_flags(TINY | dict(data="plain.csv", photos="nowhere"))) == 1
    assert "--features" in capsys.readouterr().err
    with pytest.raises(UserError, match="--precision float32: choose from"):
        ratt.load("run", precision="float32")


def test_the_guesser_keeps_no_square_of_a_very_wide_feature():
    torch.manual_seed(0)
    guesser, centres = TaskGuesser.empty(32_768, torch.device("cpu")), 0.2 * torch.randn(2, 32_768)
    for centre in centres:
        guesser.add(centre + torch.randn(30, 32_768), centre + torch.randn(5, 32_768))
    assert guesser.probabilities(centres + torch.randn(2, 32_768)).argmax(1).tolist() == [0, 1]
    assert sum(x.nbytes for x in guesser.sums.values()) < 1e6


def test_keys_name_the_folder_or_the_part_of_the_records_under_them(folder):
    records = [{"filename": name, "raw": name} for name in NAMES]
    (folder / "a.json").write_text(json.dumps({"photos": records[:5], "absent": records[5:]}))
    paths = {path for images in parts_of("a.json").values() for path, _ in images}
    assert {Path(path).parent.name for path in paths if Path(path).exists()} == {"photos"}
    (folder / "b.json").write_text(json.dumps({"train": records[:5], "val": records[5:8], "test": records[8:]}))
    assert [sorted(c for _, [c] in images) for images in parts_of("b.json", photos="photos").values()] == [
        sorted(NAMES[:5]),
        sorted(NAMES[5:8]),
        sorted(NAMES[8:]),
    ]


def test_photos_are_found_in_subfolders_of_photos_if_their_names_are_unique(folder):
    write_table("t.csv", [(Path(image).name, caption) for image, caption in PAIRS], ("image", "caption"))
    found = parts_of("t.csv", photos=".")
    assert {path for images in found.values() for path, _ in images} == set(map(str, folder.glob("photos/*")))
    shutil.copytree("photos", "more/photos")
    with pytest.raises(UserError, match="red.png fits both"):
        parts_of("t.csv", photos=".")


def test_a_txt_of_several_lines_names_the_flag_that_makes_it_one_caption(folder, capsys):
    for name in NAMES:
        (folder / "photos" / f"{name}.txt").write_text(f"{name}\r\n\r\nLight: soft\n")
    assert parts_of("photos")["val"][0][1][1] == "Light: soft" and "give --paragraphs" in capsys.readouterr().err
    [(path, captions)] = parts_of("photos", paragraphs=True)["val"]
    assert captions == [f"{Path(path).name} Light: soft"] and "--paragraphs" not in capsys.readouterr().err


def test_a_caption_may_have_1000_words_and_a_longer_one_can_be_left_out(capsys):
    def count(length, **flags):
        table = write_table("t.csv", [*PAIRS, (PAIRS[0][0], "word " * length)], ("image", "caption"))
        return sum(len(captions) for images in parts_of(table, **flags).values() for _, captions in images)

    assert (count(1000), count(1001, skip_missing=True)) == (21, 20) and "1 caption(s)" in capsys.readouterr().err
    with pytest.raises(UserError, match="line 22: a caption has 1,001 words.*--skip-missing"):
        count(1001)


@pytest.mark.parametrize("depth", [600, 5000])
def test_deeply_nested_json_gives_one_line(depth, folder):
    (folder / "t.json").write_text('[{"image": "a.png", "caption": ' + "[" * depth + '"a"' + "]" * depth + "}]")
    is_read = depth == 600 and sys.version_info >= (3, 12)  # whose comprehensions take no frame of the stack
    with pytest.raises(UserError, match="has 1 image" if is_read else "nested too deeply"):
        parts_of("t.json")


def test_an_npz_for_each_image_gives_the_mean_of_its_regions(folder):
    (folder / "regions").mkdir()
    np.savez(folder / "regions/300.npz", bbox=np.ones((2, 4)), x=[[1] * 8, [2] * 8], info=np.array({}, object))
    assert read_npy_folder(folder / "regions", [Image("300.jpg", "300.jpg")]).matrix.tolist() == [[1.5] * 8]


def test_a_file_of_pixel_features_gets_the_defaults_of_that_encoder():
    assert ratt.main(["features", "--data", "plain.csv", "--encoder", "pixels", "--out", "f.npz"]) == 0
    from_file, direct = configure(data="plain.csv", features="f.npz"), configure(data="plain.csv", encoder="pixels")
    assert differences(from_file, direct).keys() == {"encoder", "features"}


def test_a_photo_may_stand_under_two_keys_and_metadata_is_no_photo(folder, capsys):
    content = {"version": "1.0", "info": {"author": "A"}, "a": RECORDS[:9], "b": RECORDS[9:]}
    (folder / "t.json").write_text(json.dumps(content))
    assert parts_of("t.json") == parts_of("plain.csv") and "passing over 2 entries" in capsys.readouterr().err
