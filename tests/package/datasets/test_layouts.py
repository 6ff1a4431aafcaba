"""Finding a table's photos, nested records, tables with no header, and folders as datasets."""

import json
from pathlib import Path

import pytest
from helpers import QUICK, as_flags

import data
import ratt
from base import UserError
from ratt_captioning.datasets.table import read_rows
from ratt_captioning.settings import configure
from ratt_captioning.vision import features


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(files):
    """A photo holds its own name, so that none is another's copy."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


def photos(*names):
    return {name: name for name in names}


def rows(source, **flags):
    """Each photo's captions, and its part where the table gives one."""
    config = configure(dataset="table", data=source, **flags)
    table = read_rows(Path(config.data), config)
    return {
        Path(image.path).relative_to(Path.cwd()).as_posix(): [
            *image.captions,
            *filter(None, [table.given.get(image.path)]),
        ]
        for images in table.tasks().values()
        for image in images
    }


@pytest.mark.parametrize(
    ("named", "file"),
    [
        ("a.jpg", "imgs/a.jpg"),
        ("cats/a", "imgs/cats/a.jpg"),
        ("/srv/media/upload/7/a.jpg", "upload/7/a.jpg"),
        ("old/set/upload/7/a.jpg", "upload/7/a.jpg"),
        ("D:\\Work\\Shots\\A.JPG", "imgs/a.jpg"),
        ("https://example.org/files/my%20cat.jpg", "imgs/my cat.jpg"),
        ("42", "imgs/000042.png"),
        ("42.0", "0042.png"),
        ("4/42.png", "imgs/004/0042.png"),
    ],
)
def test_a_photo_is_found_by_the_end_of_its_path(named, file):
    lay_out({"t.csv": f"image,caption\n{named},A cat.\n"} | photos(file, "imgs/420.png", "imgs/ba.jpg"))
    assert rows("t.csv") == {file: ["A cat."]}


def test_the_longest_ending_wins_and_two_alike_are_both_named():
    lay_out({"t.csv": "image,caption\nC:/x/dogs/1.jpg,A dog.\n", "u.csv": "image,caption\n1.jpg,A dog.\n"})
    lay_out(photos("all/cats/1.jpg", "all/dogs/1.jpg"))
    assert rows("t.csv") == {"all/dogs/1.jpg": ["A dog."]}
    with pytest.raises(UserError, match=r"fits both .*cats/1.jpg and .*dogs/1.jpg"):
        rows("u.csv")


def test_a_missing_photo_is_not_taken_for_its_namesake_in_another_folder():
    lay_out({"t.csv": "image,caption\ncats/1.jpg,A cat.\n"} | photos("dogs/1.jpg"))
    assert list(rows("t.csv")) == ["cats/1.jpg"]
    lay_out({"t.csv": "image,caption\n/x/cats/1.jpg,A cat.\n/x/dogs/1.jpg,A dog.\n"})
    with pytest.raises(UserError, match=r"both /x/cats/1\.jpg and /x/dogs/1\.jpg lead to"):
        rows("t.csv", tokens=5)
    lay_out(photos("cats/2.jpg"))
    config = configure(data="t.csv")
    assert read_rows(Path(config.data), config).photos["/x/cats/1.jpg"] == "/x/cats/1.jpg"


@pytest.mark.parametrize("command", [[], ["grid", "--run", "--strategy ft"]])
def test_missing_photos_are_named_before_any_download(command, monkeypatch, capsys):
    monkeypatch.setattr(features, "make_encoder", pytest.fail)
    lay_out({"t.csv": "image,caption\n" + "".join(f"{n}.jpg,Cat {n}.\n" for n in range(5))})
    assert ratt.main([*command, "--data", "t.csv", *as_flags(QUICK)]) == 1
    assert "--photos" in capsys.readouterr().err.splitlines()[-1]


def test_a_second_table_is_refused_with_the_way_to_give_both(capsys):
    assert ratt.main(["--data", "train.csv", "--data", "test.csv"]) == 1
    assert "--data is given twice" in capsys.readouterr().err


def annotation(*results, **more):
    return {"id": 1, "result": list(results), **more}


TEXT = {"type": "textarea", "value": {"text": ["A cat."]}}
NESTED = [
    {
        "image": "a.jpg",
        "conversations": [{"from": "human", "value": "<image> What?"}, {"from": "gpt", "value": "A cat."}],
    },
    {
        "images": ["a.jpg"],
        "messages": [
            {"role": role, "content": text} for role, text in dict(system="Be brief.", assistant="A cat.").items()
        ],
    },
    {
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": "a.jpg"}}, {"type": "text", "text": "?"}],
            },
            {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
        ]
    },
    {
        "file_upload": "a.jpg",
        "data": {"shot": "/data/upload/1/a.jpg"},
        "predictions": [annotation({"type": "textarea", "value": {"text": ["A guess."]}})],
        "annotations": [
            annotation({"type": "choices", "value": {"choices": ["Indoors"]}}, TEXT),
            annotation({"type": "textarea", "value": {"text": ["Skipped."]}}, was_cancelled=True),
        ],
    },
    {"image": {"bytes": None, "path": "a.jpg"}, "text": "A cat."},
]


@pytest.mark.parametrize("record", NESTED)
def test_a_nested_record_gives_its_photo_and_only_its_answer(record):
    lay_out({"t.json": [record], "t.jsonl": f"{json.dumps(record)}\r\n" * 2} | photos("a.jpg"))
    assert rows("t.json") == {"a.jpg": ["A cat."]} and rows("t.jsonl") == {"a.jpg": ["A cat."] * 2}


def test_a_record_that_names_two_kinds_of_photo_is_refused():
    lay_out({"t.json": [{"shot": "a.jpg", "mask": "m.png", "text": "A cat."}]})
    with pytest.raises(UserError, match="both mask and shot name a photo"):
        rows("t.json")
    assert list(rows("t.json", columns="image=shot")) == ["a.jpg"]


def test_a_studys_views_share_its_captions_and_its_part():
    studies = [{"images": [f"{n}/front.png", f"{n}/side.png"], "text": "Normal."} for n in range(30)]
    as_printed = "images,text\n" + "".join(f'"{study["images"]}",Normal.\n' for study in studies)
    lay_out({"t.json": studies, "t.csv": as_printed})
    for table in ("t.json", "t.csv"):
        [task] = data.read_dataset(configure(data=table)).tasks
        seen = [[image.id.split("/")[0] for image in images] for images in task.parts.values()]
        assert list(map(len, seen)) == [48, 6, 6] and [len(set(own)) for own in seen] == [24, 3, 3]


@pytest.mark.parametrize(
    "content",
    [
        'a.jpg,"A cat, asleep."\nb.jpg,Dog\n',
        "\ufeff\nA cat, asleep.\ta.jpg\r\nDog\tb.jpg\r\n",
        "a.jpg#0\tA cat, asleep.\nb.jpg#0\tDog\n",
        "a.jpg| 0| A cat, asleep.\nb.jpg| 0| Dog\n",
        "7;A cat, asleep.;a.jpg\n8;Dog;b.jpg\n",
    ],
)
def test_a_first_row_that_names_a_photo_is_data(content):
    lay_out({"t.txt": content})
    assert rows("t.txt") == {"a.jpg": ["A cat, asleep."], "b.jpg": ["Dog"]}


def test_a_table_with_no_header_is_refused_where_its_caption_is_in_doubt():
    lay_out({"t.csv": "a.jpg,A cat,In a box\n", "u.csv": "a.jpg,A cat\nb.jpg,A dog, asleep\n"})
    with pytest.raises(UserError, match="no header row"):
        rows("t.csv")
    assert rows("t.csv", columns="caption=column3") == {"a.jpg": ["In a box"]}
    with pytest.raises(UserError, match="line 2: 3 cells"):
        rows("u.csv")


@pytest.mark.parametrize(
    "tables",
    [
        {
            "s/train/metadata.csv": "file_name,text\n1.jpg,A cat.",
            "s/test/metadata.jsonl": {"file_name": ["1.jpg"], "text": ["A dog."]},
        },
        {"s/captions_train.csv": "image,caption\n1.jpg,A cat.", "s/test.tsv": "1.jpg\tA dog."},
        {"s/notes/train.csv": "image,title\ntrain/1.jpg,A cat.", "s/notes/eval.csv": "image,text\ntest/1.jpg,A dog."},
        {"s/metadata.csv": "file_name,text\ntrain/1.jpg,A cat.\ntest/1.jpg,A dog."},
        {"s/train/1.caption": "A cat.", "s/train/1.txt": "cat, indoors", "s/test/1.jpg.caption": "A dog.\r\n"},
        {"s/train/texts/1.txt": "A cat.", "s/test/texts/1.txt": "A dog."},
    ],
)
def test_a_folder_is_a_dataset_in_its_own_parts(tables):
    lay_out(tables | photos("s/train/1.jpg", "s/test/1.jpg", "s/README.txt"))
    assert rows("s") == {"s/train/1.jpg": ["A cat.", "train"], "s/test/1.jpg": ["A dog.", "test"]}


def test_texts_beside_images_are_their_captions_unless_two_folders_fit():
    lay_out({"s/texts/1.txt": "A cat."} | photos("s/images/1.png"))
    assert rows("s") == {"s/images/1.png": ["A cat."]}
    lay_out({"s/labels/1.txt": "0 0.5 0.5 0.1 0.1"})
    with pytest.raises(UserError, match=r"both .*labels/1.txt and .*texts/1.txt fit"):
        rows("s")


@pytest.mark.parametrize("source", ["shards", "shards/0.tar"])
def test_an_archive_is_told_to_be_unpacked(source):
    lay_out({"shards/0.tar": ""})
    with pytest.raises(UserError, match="unpack it"):
        rows(source)


@pytest.mark.parametrize("named", ["/home/me/cats/1.jpg", "C:/cats/train/2.jpg", "cats/train/2.jpg"])
def test_a_missing_folders_photos_are_not_another_folders(named):
    lay_out({"t.csv": f"image,caption\n{named},A cat.\n"} | photos("dogs/1.jpg", "dogs/train/2.jpg"))
    config = configure(data="t.csv")
    assert not Path(*read_rows(Path(config.data), config).photos.values()).exists()


@pytest.mark.parametrize("who, what", [("role", "text"), ("speaker", "sentence"), ("from", "caption")])
def test_a_prompt_is_no_caption_under_any_key(who, what):
    turns = [{who: "System", what: "Be brief."}, {who: "user", what: "What?"}, {who: "assistant", what: "A cat."}]
    lay_out({"a.json": [{"image": "a.jpg", "messages": turns}], "b.json": [{"image": "a.jpg"} | t for t in turns]})
    assert rows("a.json") == rows("b.json") == {"a.jpg": ["A cat."]}
