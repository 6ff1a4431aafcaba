"""The two splits, and the readers of the public datasets."""

import json
import random
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from helpers import ROOT, read, tasks_of

import data
import ratt
from base import UserError
from data import read_task_file, tokenize
from evaluate import words
from ratt_captioning.datasets import toy
from ratt_captioning.scoring import score_files
from ratt_captioning.settings import configure


def counts(capsys, *flags):
    assert ratt.main(["split", "--json", *map(str, flags)]) == 0
    return [(task["train"], task["val"], task["test"]) for task in json.loads(capsys.readouterr().out)["tasks"]]


def test_skip_missing_does_not_let_refused_captions_pass_later(coco):
    file = coco / "annotations/captions_train2014.json"
    content = read(file)
    content["annotations"][0]["caption"] = "word " * 2000
    file.write_text(json.dumps(content))
    assert tasks_of(dataset="toy", data=coco, skip_missing=True)
    with pytest.raises(UserError, match="words"):
        tasks_of(dataset="toy", data=coco)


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


@pytest.mark.whole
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

    monkeypatch.setitem(data.FLICKR30K.cap, "train", 3)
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


@pytest.mark.parametrize("seed", range(4))
def test_no_damaged_file_or_odd_text_gives_a_traceback(tmp_path, seed):
    rng, path, refused = random.Random(seed), tmp_path / "file", 0
    junk = [b'"', b",", b"\n", b"\0", b"\xff", b"[", b"{}", b"null", b"1e999", b"\\ud800", "।".encode(), b"[" * 2000]
    scored = b'[{"image_id": 1, "caption": "a b"}, {"image_id": 2, "caption": "c"}]'
    readers = {
        b"image,caption,split\na,x,train\nb,['y'],val\nc,z,test": lambda: tasks_of(dataset="table", data=path),
        b'{"a": ["ball"], "b": ["square"]}': lambda: read_task_file(path, ["ball", "square"]),
        scored: lambda: score_files(path, path),
    }
    for clean, reader in list(readers.items()) * 60:
        start = rng.randrange(len(clean))
        path.write_bytes(clean[:start] + rng.choice(junk) + clean[start + rng.randint(0, 6) :])
        try:
            reader()
        except UserError:
            refused += 1
        text = "".join(chr(rng.choice([32, 46, 39, rng.randrange(128), rng.randrange(0x3000)])) for _ in range(12))
        assert all(word.strip() for word in (*tokenize(text), *words(text)))
    assert 60 < refused < 180


def test_images_and_order_keep_each_task_as_it_is(tmp_path):
    plain = tasks_of(split="incremental")
    turned = tasks_of(split="incremental", order="Signs, blocks,curves")
    assert list(turned) == ["signs", "blocks", "curves"] and turned == plain
    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(0, 660, 2))))
    for parts in tasks_of(images=tmp_path / "ids.txt").values():
        assert {image.id % 2 for images in parts.values() for image in images} == {0}
        assert len(parts["val"]) - len(parts["test"]) in (0, 1)  # halved after the others have left


def test_cocos_files_are_found_by_name_at_any_depth_and_two_copies_are_named(tmp_path):
    shutil.copytree(toy.folder(), tmp_path / "kaggle/coco 2014")
    (tmp_path / "kaggle/coco 2014/train2014").rename(tmp_path / "photos")
    (tmp_path / "train2014").mkdir()
    (tmp_path / "photos").rename(tmp_path / "train2014/train2014")
    parts = tasks_of(dataset="toy", data=tmp_path)["blocks"]
    assert all(Path(image.path).exists() for images in parts.values() for image in images)
    shutil.copytree(tmp_path / "kaggle/coco 2014/annotations", tmp_path / "kaggle/again/annotations")
    with pytest.raises(UserError, match="both .*again.* and .*coco 2014"):
        tasks_of(dataset="toy", data=tmp_path)


def test_packed_files_are_named(tmp_path):
    (tmp_path / "annotations_trainval2014.zip").touch()
    with pytest.raises(UserError, match="unpack annotations_trainval2014.zip"):
        tasks_of(dataset="coco", data=tmp_path)


def test_karpathys_split_is_followed_wherever_it_lies_and_its_lack_is_said(coco, capsys):
    tasks_of(dataset="coco", data=coco, split="karpathy")
    assert "holds no dataset_coco.json" in capsys.readouterr().err
    entries = [
        dict(cocoid=i, filepath="val2014", filename=f"{i}.jpg", split=split, sentences=[{"raw": "A dog<|im_end|>"}])
        for i, split in enumerate(["train", "restval", "val", "test"])
    ]
    (coco / "caption_datasets").mkdir()
    (coco / "caption_datasets/dataset_coco.json").write_text(json.dumps({"images": entries}))
    [parts] = tasks_of(dataset="coco", data=coco, split="karpathy").values()
    assert [[image.id for image in images] for images in parts.values()] == [[0, 1], [2], [3]]
    assert parts["test"][0].captions == ["A dog"]
