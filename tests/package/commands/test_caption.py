"""Captioning photos with a finished run, editing tags, ensembles and the test server's zip."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from helpers import caption, outcome, read
from PIL import Image as PIL

import ratt
from base import UserError
from ratt_captioning.captioning.captioner import edit_tags
from ratt_captioning.captioning.guesser import TaskGuesser
from ratt_captioning.commands.flags import make_config
from ratt_captioning.commands.run import ensemble
from ratt_captioning.datasets import toy
from strategies import Head

GOOD = dict(epochs=6, embedding=48, hidden=96, factors=32, batch=48)
SCN = GOOD | dict(decoder="scn-lstm-t", split="karpathy", strategy="ft", epochs=3)


def photos_of(folder, task):
    return [image["photo"] for image in read(folder / "data.json")["tasks"][task]["test"]]


def test_a_copied_checkpoint_captions_as_the_run_did(trained, tmp_path, capsys):
    folder = trained(**GOOD)
    shutil.copy(folder / "checkpoint.pt", tmp_path)
    photos = photos_of(folder, "curves")
    assert (
        ratt.main(
            ["caption", str(tmp_path), "--json", *photos, "--task", "curves", "--device", "cpu", "--precision", "fp32"]
        )
        == 0
    )
    expected = zip(photos, read(folder / "captions/signs/curves.json"), strict=True)
    assert json.loads(capsys.readouterr().out) == [
        {"file": p, "task": "curves", "caption": e["caption"].replace(" .", ".").capitalize()} for p, e in expected
    ]


def test_the_task_is_guessed_by_default_and_the_run_reports_how_well(trained, capsys):
    folder = trained(**GOOD)
    results = read(folder / "results.json")
    for place, task in enumerate(results["tasks"]):
        found = caption(folder, photos_of(folder, task))
        right = sum(one["task"] == task for one in found) / len(found)
        assert right == pytest.approx(results["guessed_right"][-1][place]) and right > 0.8
        assert all(1 / 3 <= one["confidence"] <= 1 for one in found)
    assert results["guessed_right"][0] == [1, 0, 0]
    assert ratt.main(["caption", str(folder), photos_of(folder, "signs")[0]]) == 0
    assert "%]" in capsys.readouterr().out


def test_scores_without_the_label_are_those_of_the_guessed_tasks_captions(trained, monkeypatch):
    monkeypatch.setattr(TaskGuesser, "probabilities", lambda self, features: torch.ones(len(features), 1))
    results = read(trained(seed=77) / "results.json")  # every photo is taken for the first task's
    assert results["test_auto"]["CIDEr"][-1] == results["test"]["CIDEr"][0] != results["test"]["CIDEr"][-1]
    assert results["pooled"]["test_auto"]["CIDEr"] != results["pooled"]["test"]["CIDEr"]


def test_a_folder_is_captioned_whole_and_bad_requests_name_the_way_out(trained, tmp_path, capsys):
    folder = shutil.copytree(toy.folder() / "test2014", tmp_path / "photos")
    (folder / "notes.pdf").touch()
    (folder / "empty.JPG").touch()
    with pytest.raises(UserError, match="empty.JPG: empty file"):
        caption(trained(), [folder])
    assert len(caption(trained(), [folder], skip_missing=True, beam=2)) == 12
    assert "notes.pdf" in capsys.readouterr().err
    for run, options, message in [
        (trained(), dict(task="sings"), "the nearest are signs"),
        (trained(), dict(only_tags=["red"]), "reads no tags"),
        (trained(), dict(beam=0), "--beam 0"),
        (trained(**SCN), dict(replace_tags=[("red", "bleu")]), "no tag 'bleu'; the nearest are blue"),
    ]:
        with pytest.raises(UserError, match=message):
            caption(run, [folder], **options)


def test_tag_edits_by_hand():
    head, tags = Head("t", [], ["a", "b", "c"], {}, {}, {}), torch.tensor([[0.75, 0.25, 0.5]])
    assert edit_tags(head, tags, only=["b", "c"]).tolist() == [[0, 1, 1]]
    assert edit_tags(head, tags, swaps=[("a", "b")]).tolist() == [[0, 0.75, 0.5]]
    assert edit_tags(head, tags, swaps=[("a", "b"), ("b", "a")]).tolist() == [[0.25, 0.75, 0.5]]


def test_editing_a_tag_changes_the_caption(trained, capsys):
    folder = trained(**SCN)
    red = [one["file"] for one in caption(folder, photos_of(folder, "all")) if " red " in one["caption"]]
    edited = caption(folder, red, replace_tags=[("red", "blue")])
    assert len(red) > 5 and sum(" blue " in one["caption"] for one in edited) > 0.8 * len(red)
    assert (
        ratt.main(
            [
                "caption",
                str(folder),
                red[0],
                "--only-tags",
                "Green, left,dark,floor,stands",
                "--beam",
                "3",
                "--show-tags",
            ]
        )
        == 0
    )
    line, tags = capsys.readouterr().out.splitlines()
    assert " green " in line and "red (" in tags


def test_an_ensemble_counts_a_run_once_and_then_captions_like_it(trained, tmp_path):
    folder = trained(**SCN)
    assert ratt.main(["ensemble", str(folder), str(folder), "--out", str(tmp_path), "--device", "cpu"]) == 0
    assert outcome(tmp_path)[1] == outcome(folder)[1] and read(tmp_path / "results.json")["members"] == 1
    photos = [toy.folder() / "test2014"]
    assert caption(tmp_path, photos, precision="fp32") == caption(folder, photos, precision="fp32")
    with pytest.raises(UserError, match="other data"):
        ensemble([folder, trained()], tmp_path / "mixed", make_config({}))


def test_the_test_servers_zip_has_a_caption_for_every_val_and_test_image(trained, tmp_path):
    assert ratt.main(["submit", str(trained(**SCN)), "--out", str(tmp_path / "x.zip")]) == 0
    with zipfile.ZipFile(tmp_path / "x.zip") as archive:
        found = {name: [entry["image_id"] for entry in json.loads(archive.read(name))] for name in archive.namelist()}
    assert found == {
        "captions_val2014_scn_results.json": list(range(480, 660)),
        "captions_test2014_scn_results.json": list(range(660, 672)),
    }


def test_out_replaces_only_what_the_same_command_wrote(trained, tmp_path, capsys):
    folder = shutil.copytree(trained(**SCN), tmp_path / "run")
    before = (folder / "checkpoint.pt").read_bytes()
    for words in (["submit", str(folder)], ["features"]):
        assert ratt.main([*words, "--out", str(folder / "checkpoint.pt")]) == 1
        assert "was not written by this command" in capsys.readouterr().err
        assert [ratt.main([*words, "--out", str(tmp_path / words[0])]) for _ in range(2)] == [0, 0]
    assert (folder / "checkpoint.pt").read_bytes() == before


def test_load_captions_paths_and_pil_images_as_the_command_does(trained, tmp_path):
    folder = shutil.copytree(trained(**GOOD), tmp_path / "run")
    photos = photos_of(folder, "curves")[:3]
    expected, loaded = caption(folder, photos), ratt.load(folder)
    shutil.rmtree(folder)
    assert loaded.caption([photos[0], PIL.open(photos[1]), photos[2]]) == expected
    assert loaded.caption(PIL.open(photos[0]).copy()) == [expected[0] | {"file": None}]


def test_the_package_works_beside_a_users_own_modules(installed, trained, tmp_path):
    for name in ("config", "data", "evaluate"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    folder = trained(**GOOD)
    code = f"""import config, ratt_captioning
print(ratt_captioning.load({str(folder)!r}).caption({photos_of(folder, "signs")[0]!r})[0]["task"])
import data, evaluate
assert config.MINE and data.MINE and evaluate.MINE"""
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "signs\n"), done.stderr
