"""Tokens, the two splits, and the readers on clean and on real-life files."""

import csv
import io
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from contextlib import suppress

import pytest
from helpers import ROOT, command, read, write_table
from nltk import word_tokenize

import config
import data
import evaluate
import ratt
import toy
from config import configure, differences
from files import UserError, file_name
from text import MAX_TOKENS, SPECIALS, Tokens, tokenize


def tasks_of(**flags):
    return {task.name: task.parts for task in data.read_dataset(configure(**flags)).tasks}


def counts(capsys, *flags):
    assert ratt.main(["split", "--json", *map(str, flags)]) == 0
    return [(task["train"], task["val"], task["test"]) for task in json.loads(capsys.readouterr().out)["tasks"]]


def test_tokens_equal_nltks_on_random_text():
    rng = random.Random(0)
    pieces = ["A", "dog", "cannot", "wanna", "t-shirt", "3", "it's", ", ", *'    ,.-"(\n']
    for _ in range(4000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 7)))
        assert tokenize(text, 1) == word_tokenize(" ".join(text.lower().split()), preserve_line=True), text
        if "." not in text:
            assert tokenize(text) == tokenize(text, 1), text


def test_a_text_of_several_sentences_has_the_tokens_that_nltk_gives_each():
    rng = random.Random(0)
    words = ["A", "dog", "cannot", "t-shirt", "3", "2.5", "it's", "red,", "(big)", "u.s. flag"]
    for _ in range(1000):
        sentences = [" ".join(rng.choices(words, k=rng.randint(1, 4))) + "." for _ in range(rng.randint(1, 3))]
        expected = [word for one in sentences for word in word_tokenize(one.lower(), preserve_line=True)]
        assert tokenize(" ".join(sentences)) == expected, sentences


def test_inner_full_stops_and_other_scripts_marks_are_split_off_under_the_new_rules_only():
    text = "A bus. A u.s. flag of 2.5 m."
    assert " ".join(tokenize(text)) == "a bus . a u.s. flag of 2.5 m ."
    assert " ".join(tokenize(text, 1)) == "a bus. a u.s. flag of 2.5 m ."
    assert tokenize("बिल्ली सोती है।") == ["बिल्ली", "सोती", "है", "।"]
    assert set(Tokens.of([["बिल्ली सोती।"]]).tags(9)) == {"बिल्ली", "सोती"}


def test_typeset_and_decomposed_text_gives_the_same_tokens():
    assert tokenize("The cafe\u0301\u2019s\u00a0sign\u200b\0") == ["the", "caf\u00e9", "'s", "sign"]


def test_vocabulary_has_the_words_seen_often_enough():
    assert Tokens.of([["b a", "b c."], ["B a"]]).vocabulary(2) == [*SPECIALS, "b", "a"]


@pytest.mark.parametrize("seed", range(20))
def test_both_splits_equal_the_papers_set_equations(seed):
    rng = random.Random(seed)
    categories = rng.sample("abcdefghijkl", 12)
    tasks = {t: categories[3 * t : 3 * t + rng.randint(1, 3)] for t in range(rng.randint(1, 4))}
    images = [set(rng.sample(categories, rng.randint(0, 4))) for _ in range(200)]
    candidates = [{i for i, own in enumerate(images) if own & set(tasks[t])} for t in tasks]
    for t in tasks:
        later, earlier = set().union(*candidates[t + 1 :]), set().union(*candidates[:t])
        assert {i for i, own in enumerate(images) if data.disjoint(own, tasks) == t} == candidates[t] - later - earlier
        assert {i for i, own in enumerate(images) if data.incremental(own, tasks) == t} == candidates[t] - later


def test_disjoint_split_of_all_of_coco(sample):
    labels = read(sample / "coco-labels.json")
    names = {category["id"]: category["name"] for category in labels["categories"]}
    found = Counter(data.disjoint([names[i] for i in ids], data.COCO_TASKS) for ids in labels["images"].values())
    assert [found[task] for task in data.COCO_TASKS] == [21128, 13860, 14845, 11594, 26221]


@pytest.mark.parametrize(
    "folder, train, held_out",
    [
        ("coco-objects", [3257, 2311, 2246, 2017, 4319], [1700, 1126, 1153, 955, 2143]),
        ("coco-photos", [254, 153, 162, 144, 335], [107, 85, 68, 57, 118]),
    ],
)
def test_coco_sample_counts(sample, capsys, folder, train, held_out):
    expected = [(n, m - m // 2, m // 2) for n, m in zip(train, held_out, strict=True)]
    assert counts(capsys, "--dataset", "coco", "--data", sample / folder) == expected


def test_flickr30k_counts_with_the_cap_and_with_missing_features(sample, capsys):
    flags = ["--dataset", "flickr30k", "--data", sample / "flickr30k"]
    assert counts(capsys, *flags) == [(7000, 250, 250), (3312, 107, 113), (4084, 123, 149), (1290, 42, 42)]
    flags += ["--features", sample / "flickr30k/features.npz", "--skip-missing"]
    assert counts(capsys, *flags) == [(4816, 166, 174), (2239, 69, 66), (1204, 37, 43), (234, 6, 9)]
    together = data.read_dataset(configure(dataset="flickr30k", data=sample / "flickr30k")).together
    assert (together["people"]["people"], together["people"]["scene"], together["animals"]["vehicles"]) == (
        29937,
        23649,
        234,
    )


def test_youtube2text_counts(sample, capsys):
    assert counts(capsys, "--dataset", "msvd", "--data", sample / "msvd") == [(1200, 100, 670)]


def test_counting_and_scoring_need_no_torch():
    code = "import sys, ratt, evaluate; ratt.main(['split']); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "blocks" in done.stdout


def test_the_lower_ids_of_val2014_are_test_and_the_toy_data_tells_the_splits_apart():
    disjoint, incremental = tasks_of(), tasks_of(split="incremental")
    for parts in disjoint.values():
        assert max(image.id for image in parts["test"]) < min(image.id for image in parts["val"])
    assert len(disjoint["signs"]["train"]) < len(incremental["signs"]["train"]) == 160


@pytest.fixture
def coco(tmp_path):
    shutil.copytree(toy.folder() / "annotations", tmp_path / "annotations")
    return tmp_path


def test_karpathys_restval_trains_and_a_folder_without_his_file_says_so(coco):
    assert [len(images) for images in tasks_of(split="karpathy")["all"].values()] == [480 + 60, 60, 60]
    own = data.read_dataset(configure(dataset="coco", data=coco, split="karpathy"))
    assert [len(images) for images in own.tasks[0].parts.values()] == [480, 90, 90]
    assert "No dataset_coco.json" in own.notes[0]


def test_images_with_one_seven_or_no_captions_and_with_no_objects(coco, capsys):
    (coco / "tasks.json").write_text(json.dumps(toy.TASKS))
    flags = dict(dataset="coco", data=coco, tasks=coco / "tasks.json")
    assert [image.id for image in tasks_of(**flags)["blocks"]["train"][:4]] == [0, 3, 6, 9]
    captions, instances = (coco / "annotations" / f"{kind}_train2014.json" for kind in ("captions", "instances"))
    content = read(captions)
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] not in (0, 3, 6)]
    content["annotations"] += [{"image_id": image, "caption": "a\nb"} for image in [0] + [3] * 7]
    captions.write_text(json.dumps(content))
    content = read(instances)
    instances.write_text(
        json.dumps(content | {"annotations": [a for a in content["annotations"] if a["image_id"] != 9]})
    )
    first = tasks_of(**flags)["blocks"]["train"][:3]
    assert [(image.id, len(image.captions)) for image in first] == [(0, 1), (3, 7), (12, 5)]
    assert tasks_of(**flags)["blocks"]["train"][:3] == first  # now from the cache
    assert capsys.readouterr().err.count("left out 1 image(s) with no caption (the first: 6)") == 2


def test_a_json_file_of_another_kind_is_named(coco):
    shutil.copy(coco / "annotations/instances_val2014.json", coco / "annotations/captions_val2014.json")
    with pytest.raises(UserError, match="captions_val2014.json is not a COCO captions file: 'caption' is missing"):
        tasks_of(dataset="coco", data=coco)


def test_flickr30k_markup_zip_or_unpacked_and_the_cap(tmp_path, monkeypatch):
    kinds = ["scene", "animals/other", "vehicles", "instruments"]
    with zipfile.ZipFile(tmp_path / "annotations.zip", "w") as archive:
        for i in range(40):
            archive.writestr(
                f"Sentences/{i}.txt", f"[/EN#1/people/scene A man] with [/EN#22/{kinds[i % 4]} one thing] .\r\nHi .\r\n"
            )
    for part, ids in dict(train=range(24), val=range(24, 32), test=range(32, 40)).items():
        (tmp_path / f"{part}.txt").write_text("\n".join(map(str, ids)))
    zipped = tasks_of(dataset="flickr30k", data=tmp_path)
    first = zipped["animals"]["train"][0]
    assert (first.id, first.captions, first.categories) == (
        1,
        ["A man with one thing .", "Hi ."],
        {"people", "scene", "animals", "other"},
    )
    shutil.unpack_archive(tmp_path / "annotations.zip", tmp_path)
    (tmp_path / "annotations.zip").unlink()
    assert tasks_of(dataset="flickr30k", data=tmp_path) == zipped

    monkeypatch.setitem(data.FLICKR30K_CAP, "train", 3)
    config = configure(dataset="flickr30k", data=tmp_path)
    capped = data.read_dataset(config, lambda images: {str(i.id) for i in images} - {"0", "4", "8"})
    assert [i.id for i in capped.tasks[0].parts["train"]] == [12, 16, 20]  # missing images leave before the cap
    assert [len(task.parts["train"]) for task in capped.tasks] == [3] * 4


def test_own_tasks_come_in_their_order(tmp_path):
    (tmp_path / "t.json").write_text('{"last": ["Cross ", "arrow"], "first": "square"}', encoding="utf-16")
    tasks = tasks_of(tasks=tmp_path / "t.json")
    assert list(tasks) == ["last", "first"]
    assert all("square" in image.categories for image in tasks["first"]["train"])


@pytest.mark.parametrize(
    "text, message",
    [
        ('{"a": ["sqare"]}', "unknown category 'sqare'; the nearest are square"),
        (
            '{"a": ["ball"], "b": ["ball", "ring"]}',
            "leaves task 'a' no images: all that have its categories have one of another",
        ),
        ('{"a": ["ball"], "a": ["ring"]}', "'a' stands twice"),
        ('{"a": ["ball"], "A": ["ring"]}', "differ only in case"),
        ('{"a": []}', "needs a list"),
        ('["ball"]', "must map task names"),
        ('{"a": ["ball"],\n"b": ring}', "line 2: not valid JSON"),
    ],
)
def test_a_bad_tasks_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(UserError, match=message):
        tasks_of(tasks=tmp_path / "t.json")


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
        (b'{"image": "a", "caption": "x"}', "one list of records"),
        (b'{"image": "a", "caption": "x"}\n{"image": "b"}\n\n{"image": ', "line 4: not valid JSON"),
        (b'[{"image": "a", "caption": "x"}, 7]', "record 2 is no record"),
        (b'[{"image": ["a"], "caption": "x"}]', "record 1: found .'a'. where a name must stand"),
        (b'[{"shot": "a", "words": "x"}]', "its records have shot, words.*--columns"),
        (b'{"images": [], "annotations": [{"image_id": 1, "caption": "x"}]}', "captioned but not listed"),
        (b"image,caption\na,\"{'label': 'dog'}\"", "line 2: the caption is a record with no key"),
        (b'image,caption\na,"[{""text"": [""A dog"', "line 2: the caption looks like a list or a record"),
        (b"image,caption\na," + b"x" * 140_000, "line 2: a caption has 140,000 characters"),
        (b"image,caption,task\na," + b"word " * (MAX_TOKENS + 1) + b",t", "line 2: a caption has 251 words"),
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


def test_presets_and_flags():
    coco, flickr = configure(dataset="coco"), configure(dataset="flickr30k")
    assert (coco.lr, coco.batch, coco.first_epochs, coco.epochs, coco.max_words, coco.s_max, coco.lambda_) == (
        4e-4,
        128,
        30,
        20,
        26,
        400,
        5000,
    )
    assert (
        flickr.lr,
        flickr.batch,
        flickr.first_epochs,
        flickr.epochs,
        flickr.max_words,
        flickr.s_max,
        flickr.lambda_,
    ) == (1e-4, 32, 70, 50, 40, 2000, 5)
    assert configure(dataset="coco", epochs=3).first_epochs == 3
    assert configure(lambda_=1).name() == configure(lambda_=1.0, device="cpu").name() != configure(lambda_=2).name()


@pytest.mark.parametrize(
    "flags, centre",
    [
        (dict(preset="small"), config.CENTRE),
        (dict(preset="few", features="f.npz"), config.CENTRE),
        (dict(preset="small", encoder="boxes"), "none"),
        (dict(preset="few", encoder="pixels"), "none"),
        (dict(preset="small", recipe="authors"), "none"),
        *((dict(preset=name), "none") for name in ("paper", "lite", "scn")),
    ],
)
def test_only_our_presets_centre_and_only_the_features_of_photos(flags, centre):
    assert configure(dataset="coco", **flags).centre == centre


@pytest.mark.parametrize(
    "flags",
    ["--recipe authors --strategy joint", "--recipe authors --masks hard", "--recipe authors --decoder scn-lstm",
     "--strategy nope", "--epochs 0", "--lambda -1", "--lambda nan", "--batch x", "--dataset table", "--data .",
     "--nope", "--dataset coco --data nowhere", "--dataset coco", "--encoder a --features b",
     "--features nowhere.npz --dataset toy",
     "report nowhere --out x", "caption nowhere x.jpg", "split --tasks nowhere.json", "--own imag",
     "--beam 10000000000000", "--hidden 99999", "--max-words 9999", "--budget 99", "--order blocks,curves",
     "grid --run '--lambda", "grid --run= --only nope", "grid --run= --shared --data .", "grid --run= --jobs -1"],
)  # fmt: skip
def test_bad_input_gives_one_line_and_leaves_nothing(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert ratt.main(flags.split()) == 1
    out, err = capsys.readouterr()
    [line] = [line for line in err.splitlines() if not line.startswith("Training on the toy")]
    assert line.startswith("error: ") and not out and not list(tmp_path.iterdir())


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
    assert captions_in(tmp_path, "image,caption,note\na,x\nb,y,blurry\nc,z") == dict(a=["x"], b=["y"], c=["z"])
    assert "line 3: rows differ" in capsys.readouterr().err  # "y,blurry" may have been one caption


def test_stray_quotes_in_a_tab_separated_file_are_text(tmp_path):
    found = captions_in(tmp_path, 'image\tcaption\na.jpg\t"Stop sign\nb.jpg\tx\nc.jpg\ta 7" nail\n')
    assert found == {"a.jpg": ['"Stop sign'], "b.jpg": ["x"], "c.jpg": ['a 7" nail']}


def test_a_split_under_another_name_is_followed_and_a_lacking_part_is_drawn(tmp_path, capsys):
    rows = [(i, "x", "test" if i < 3 else "train", "猫がソファーで寝ています") for i in range(13)]
    path = write_table(tmp_path / "t.csv", rows, ("image", "caption", "Subset", "caption2"))
    parts = tasks_of(dataset="table", data=path)["all"]
    assert [image.id for image in parts["test"]] == ["0", "1", "2"] and len(parts["val"]) == 1
    said = capsys.readouterr().err
    assert "has no val images in the table" in said and "cut the text into words" in said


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


@pytest.mark.parametrize("seed", range(4))
def test_no_damaged_file_or_odd_text_gives_a_traceback(tmp_path, seed):
    rng, path, refused = random.Random(seed), tmp_path / "file", 0
    junk = [b'"', b",", b"\n", b"\0", b"\xff", b"[", b"{}", b"null", b"1e999", b"\\ud800", "।".encode(), b"[" * 2000]
    scored = b'[{"image_id": 1, "caption": "a b"}, {"image_id": 2, "caption": "c"}]'
    readers = {
        b"image,caption,split\na,x,train\nb,['y'],val\nc,z,test": lambda: tasks_of(dataset="table", data=path),
        b'{"a": ["ball"], "b": ["square"]}': lambda: data.read_task_file(path, ["ball", "square"]),
        scored: lambda: evaluate.score_files(path, path),
    }
    for clean, reader in list(readers.items()) * 60:
        start = rng.randrange(len(clean))
        path.write_bytes(clean[:start] + rng.choice(junk) + clean[start + rng.randint(0, 6) :])
        try:
            reader()
        except UserError:
            refused += 1
        text = "".join(chr(rng.choice([32, 46, 39, rng.randrange(128), rng.randrange(0x3000)])) for _ in range(12))
        assert all(word.strip() for word in (*tokenize(text), *evaluate.words(text)))
    assert 60 < refused < 180


def test_images_and_order_keep_each_task_as_it_is(tmp_path):
    plain = tasks_of(split="incremental")
    turned = tasks_of(split="incremental", order="Signs, blocks,curves")
    assert list(turned) == ["signs", "blocks", "curves"] and turned == plain
    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(0, 660, 2))))
    for parts in tasks_of(images=tmp_path / "ids.txt").values():
        assert {image.id % 2 for images in parts.values() for image in images} == {0}
        assert len(parts["val"]) - len(parts["test"]) in (0, 1)  # halved after the others have left


def test_lite_is_the_papers_schedule_on_the_listed_images():
    assert differences(configure(dataset="coco", preset="lite"), configure(dataset="coco")) == {
        "preset": ("lite", "paper"),
        "batch": (29, 128),
    }
    assert len(set((ROOT / "inputs/lite_images.txt").read_text().split())) == 29_937


def test_each_lambda_is_the_one_in_the_manuals_table():
    page = (ROOT / "docs/method.md").read_text("utf-8")
    rows = [line.split("|")[1:-1] for line in page.split("| λ of EWC")[1].split("\n\n")[0].splitlines()[2:]]
    for preset, dataset in itertools.product(["paper", "lite", "small", "few", "scn", "toy"], config.SPLITS):
        fits = (row for row in rows if f"`{preset}`" in row[0] and row[1].strip("` ") in (dataset, "any"))
        stated = [float(value.strip("* ").replace(",", "")) for value in next(fits, rows[-1])[2:]]
        flags = dict(preset=preset, dataset=dataset, data="d")
        assert [configure(**flags, strategy=name).lambda_ for name in ("ewc", "lwf", "ratt")] == stated, flags


def test_a_dry_run_prints_the_settings_and_flags_with_no_effect_are_named(capsys):
    assert ratt.main(["--dataset", "flickr30k", "--strategy", "lwf", "--s-max", "9", "--dry-run"]) == 0
    out, err = capsys.readouterr()
    assert "--lambda 2.0" in out.splitlines() and "--s-max" not in out
    assert err == "warning: --s-max has no effect with --strategy lwf\n"
    assert ratt.main(["grid", "--strategy", "ft", "--run", "--lambda 1", "--only", "nope"]) == 1
    assert "--lambda has no effect with --strategy ft" in capsys.readouterr().err
