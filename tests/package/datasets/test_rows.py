"""CSV files as people and public datasets write them."""

import csv
import io
import os
import random
from contextlib import suppress

import pytest
from helpers import command, tasks_of, write_table

from base import UserError
from data import MAX_TOKENS
from ratt_captioning.files import file_name

ROWS = [
    (f"photos/{task}{i}.jpg", f'Café, "no. {i}" {j}', task)
    for task in ("zoo", "art")
    for i in range(20)
    for j in range(2)
]


def test_a_table_is_split_80_10_10_over_images_and_no_task_shapes_another(tmp_path):
    tasks = tasks_of(dataset="table", data=write_table(tmp_path / "t.csv", ROWS))
    assert list(tasks) == ["zoo", "art"]
    assert [[len(image.captions) for image in images] for images in tasks["zoo"].values()] == [
        [2] * 16,
        [2] * 2,
        [2] * 2,
    ]
    assert tasks["zoo"]["train"][0].path.startswith(str(tmp_path / "photos"))
    assert tasks_of(dataset="table", data=write_table(tmp_path / "t.csv", ROWS[40:]))["art"] == tasks["art"]


def test_an_image_in_two_tasks_has_one_part(tmp_path):
    tasks = tasks_of(
        dataset="table", data=write_table(tmp_path / "t.csv", ROWS[:40] + [(i, c, "again") for i, c, _ in ROWS[:40]])
    )
    assert tasks["zoo"] == tasks["again"]


def test_a_tables_own_split_is_followed(tmp_path):
    rows = [(f"{i}.jpg", "x", "t", part) for i, part in enumerate(["Test", "train", "validation "])]
    parts = tasks_of(
        dataset="table", data=write_table(tmp_path / "t.csv", rows, ("image", "caption", "task", "split"))
    )["t"]
    assert {part: image.id for part, [image] in parts.items()} == {"train": "1.jpg", "val": "2.jpg", "test": "0.jpg"}


SAVED_AS = {
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: (
        text.replace(',"C', ';"C').replace('",', '";').replace("image,caption,task", "image;caption;task")
    ),
    "title and empty rows": lambda text: "My captions,,\n\n" + text.replace("\n", "\n,,\n"),
    "header case": lambda text: text.replace("image,caption,task", " Image, CAPTION ,Task"),
    "windows paths": lambda text: text.replace("photos/", ".\\photos\\"),
    "extra column": lambda text: text.replace("\n", ",more\n"),
    "header repeated": lambda text: text.replace("photos/art0.jpg", "image,caption,task\nphotos/art0.jpg"),
    "other names": lambda text: text.replace("image,caption,task", "File Name,text,task_name"),
    "markers": lambda text: text.replace(',"C', ',"<START> C').replace('",', ' endseq",'),
    "bars": lambda text: text.replace(',"C', '| "C').replace('",', '"| ').replace("e,caption,", "e| caption| "),
    "line break in a cell": lambda text: text.replace("Café, ", "Café,\n"),
}


@pytest.mark.parametrize("change", SAVED_AS.values(), ids=SAVED_AS)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, change):
    path = write_table(tmp_path / "t.csv", ROWS)
    clean = tasks_of(dataset="table", data=path)
    path.write_bytes(change(path.read_text("utf-8")).encode())
    assert tasks_of(dataset="table", data=path) == clean


@pytest.mark.parametrize(
    "content, message",
    [
        (b"one,other\na,b", "no header row"),
        (b"image,caption,task\n", "no rows"),
        (b"image,caption,task\na,x,t\nb,caf\xe9,t", "line 3: not UTF-8"),
        (b"image,caption,task\na,a dog, running,t", "line 2: more cells than columns"),
        (b'image,caption,task\na,"a dog,t\nb,cat,t', "line 2: a quotation mark"),
        (b'image,caption,task\na,"x\ny",t\nb,x,', "line 4: the task is empty"),
        (b"image,caption,task\na,x,Dogs\nb,x,dogs", "line 3: the tasks 'Dogs' and 'dogs'"),
        (b"image,caption,task,split\na,x,t,train\na,y,t,test", "line 3: a is in test here and in train above"),
        (b"image,caption,task,split\na,x,t,", "line 2: the split '' is not"),
        (b"image,caption,task\na,x,t\nb,x,t\nc,x,t\nd,x,t.", "line 5: task 't.' has 1 image"),
        (b"image,caption,task,split\na,x,t,train\nb,x,t,test\nc,x,t,test", "task 't' has no val images"),
        (b"image,task,caption,note\na,t,x,\nb,t,A wet, red dog,\nc,t,x", "line 3: more cells|line 4: rows differ"),
        (b"image,caption\na,x\nb x\nc,x", "line 3: rows differ"),
        (b'image,caption\na.jpg,"A 5 inch\nb.jpg,x\nc.jpg,a 7"', "line 2: a quotation mark"),
        (b'{"image": "a", "caption": "x"}', "a list of records"),
        (b'{"image": "a", "caption": "x"}\n{"image": "b"}\n\n{"image": ', "line 4: not valid JSON"),
        (b'[{"image": "a", "caption": "x"}, 7]', "record 2 is no record"),
        (b'[{"image": "a", "task": ["a"], "caption": "x"}]', "record 1: found .'a'. where a name must stand"),
        (b'[{"shot": "a", "words": "x"}]', "its records have shot, words.*--columns"),
        (b'{"images": [], "annotations": [{"image_id": 1, "caption": "x"}]}', "captioned but not listed"),
        (b"image,caption\na,\"{'label': 'dog'}\"", "line 2: the caption is a record with no key"),
        (b'image,caption\na,"[{""text"": [""A dog"', "line 2: the cell looks like a list or a record"),
        (b"image,caption\na," + b"x" * 140_000, "line 2: a caption has 140,000 characters"),
        (b"image,caption,task\na," + b"word " * (MAX_TOKENS + 1) + b",t", "line 2: a caption has 1,001 words"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_table_names_the_cause_and_the_row(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        tasks_of(dataset="table", data=tmp_path / "t.csv")


def test_task_names_become_distinct_harmless_file_names():
    names = ["../x", "..", ".", "a/b", "a%2Fb", "a\\b", "/", "dogs", "café"]
    found = [file_name(name) for name in names]
    assert len(set(found)) == len(names) and found[-2:] == names[-2:]
    assert not any(name.startswith(".") or "/" in name or "\\" in name for name in found)


def test_a_name_that_the_terminal_cannot_show_is_no_crash(tmp_path):
    table = write_table(tmp_path / "t.csv", [(image, caption, "café") for image, caption, _ in ROWS])
    done = command("split", "--dataset", "table", "--data", table, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "caf\\xe9" in done.stdout


def captions_in(tmp_path, content, **flags):
    (tmp_path / "t.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    tasks = tasks_of(dataset="table", data=tmp_path / "t.txt", **flags)
    return {image.id: image.captions for parts in tasks.values() for images in parts.values() for image in images}


@pytest.mark.parametrize(
    "header, row",
    [
        ("image,Caption 1,Caption 2", "{0},a café,b"),
        (",file_name,captions", """7,{0},"['a café', 'b']\""""),
        ("image_name| comment_number| comment", "{0}| 0| a café\n{0}| 1| b"),
        ("filepath\ttext", "{0}\ta café\n{0}\t[CLS] b [SEP]"),
    ],
)
def test_tables_as_public_datasets_write_them(tmp_path, header, row):
    text, expected = "\n".join([header, *map(row.format, "xyz")]), dict.fromkeys("xyz", ["a café", "b"])
    assert captions_in(tmp_path, text) == captions_in(tmp_path, text.encode("cp1252"), encoding="cp1252") == expected
    with pytest.raises(UserError, match="line 2: not UTF-8.*--encoding cp1252"):
        captions_in(tmp_path, text.encode("cp1252"))


def test_a_ragged_column_that_is_not_read_is_passed_over(tmp_path, capsys):
    assert captions_in(tmp_path, "caption,image,note\nx,a\ny,b,blurry\nz,c") == dict(a=["x"], b=["y"], c=["z"])
    assert "warning" not in capsys.readouterr().err
    with pytest.raises(UserError, match="line 3: rows differ"):  # "y,blurry" may have been one caption
        captions_in(tmp_path, "image,caption,note\na,x\nb,y,blurry\nc,z")


def test_stray_quotes_in_a_tab_separated_file_are_text(tmp_path):
    found = captions_in(tmp_path, 'image\tcaption\na.jpg\t"Stop sign\nb.jpg\tx\nc.jpg\ta 7" nail\n')
    assert found == {"a.jpg": ['"Stop sign'], "b.jpg": ["x"], "c.jpg": ['a 7" nail']}


def test_a_split_under_another_name_is_followed_and_a_lacking_part_is_drawn(tmp_path, capsys):
    rows = [(i, "x", "test" if i < 3 else "train", "猫がソファーで寝ています") for i in range(13)]
    path = write_table(tmp_path / "t.csv", rows, ("image", "caption", "Subset", "caption2"))
    parts = tasks_of(dataset="table", data=path)["all"]
    assert [image.id for image in parts["test"]] == ["0", "1", "2"] and len(parts["val"]) == 1
    said = capsys.readouterr().err
    assert "has no val images in the table" in said


@pytest.mark.parametrize("seed", range(4))
def test_any_table_written_by_csv_comes_back_whole_or_is_refused(tmp_path, seed):
    rng, whole = random.Random(seed), 0
    pieces = ["a", "dog", "é", " ", " ", ",", ";", "\t", "|", '"', "'", "\n", "\r\n", "\\", "x.jpg", "\u2028"]
    for _ in range(100):
        rows = [(f"{i}.jpg", "a" + "".join(rng.choices(pieces, k=rng.randint(0, 6)))) for i in range(4)]
        buffer, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(buffer, delimiter=rng.choice(",;\t|"), quoting=quoting).writerows([("image", "caption"), *rows])
        with suppress(UserError):
            assert captions_in(tmp_path, buffer.getvalue()) == {i: [" ".join(c.split())] for i, c in rows}, rows
            whole += 1
    assert whole > 90
