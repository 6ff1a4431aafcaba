"""What people share, a checkpoint and a report's page, has none of their data."""

import gzip
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, as_flags, by_default, outcome, toy_rows, write_table
from torch.utils._pytree import tree_leaves

import ratt
from base import UserError
from ratt_captioning.storage.folder import RunFolder

ROWS = toy_rows(["blocks", "curves"], 20)
PHOTOS = sorted({image for image, _, _ in ROWS})


@pytest.fixture
def own_run(tmp_path):
    """Trains on a table, with every default that keeps some of its data."""

    def run(name="run", **flags):
        table = write_table(tmp_path / "t.csv", ROWS)
        ratt.fit(tmp_path / name, **QUICK | dict(data=table, encoder="pixels", neighbours=3, centre="none") | flags)
        return tmp_path / name

    return run


def findings(path, features):
    """The kinds of the user's data that a file of torch's holds."""
    leaves = tree_leaves(torch.load(path, weights_only=True))
    text = b"".join(map(zipfile.ZipFile(path).read, zipfile.ZipFile(path).namelist()))
    found = set()
    if any(caption.lower().rstrip(" .").encode() in text.lower() for _, caption, _ in ROWS):
        found.add("captions")
    if any(isinstance(leaf, str) and leaf.startswith("/") for leaf in leaves):
        found.add("paths")
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor) and leaf.ndim == 2 and leaf.shape[1] == features.shape[1] and len(leaf):
            cosines = torch.cosine_similarity(leaf.float()[:, None], features[None], dim=-1)
            found |= {"features"} if cosines.max() > 0.9999 else set()
    return found


@pytest.mark.parametrize("strategy", by_default(["ratt+", "replay", "der++", "ewc"], "replay"))
def test_a_checkpoint_has_no_caption_feature_or_path(strategy, own_run, example, tmp_path):
    example("der")
    run = own_run(strategy=strategy)
    ratt.main(["features", "--data", str(tmp_path / "t.csv"), "--encoder", "pixels", "--out", str(tmp_path / "f.npz")])
    features = torch.from_numpy(np.load(tmp_path / "f.npz")["features"]).float()
    assert findings(run / "checkpoint.pt", features) == set()
    assert findings(run / "private_data.pt", features) == {"captions", "features", "paths"}


def test_a_checkpoint_alone_captions_by_search_and_guesses_the_task_but_cannot_go_on(own_run, tmp_path, capsys):
    run, searching = own_run(), own_run("searching", neighbours=0)
    (shared := tmp_path / "shared").mkdir()
    shutil.copy(run / "checkpoint.pt", shared)
    found, expected = (ratt.load(folder).caption(PHOTOS[:6]) for folder in (shared, searching))
    assert [(row["task"], row["caption"]) for row in found] == [(row["task"], row["caption"]) for row in expected]
    assert "by search alone" in capsys.readouterr().err
    (run / "private_data.pt").unlink()
    with pytest.raises(UserError, match="lacks private_data.pt"):
        ratt.fit(tmp_path / "later", from_=run, data=write_table(tmp_path / "later.csv", toy_rows(["signs"], 9)))


def test_the_private_data_of_another_checkpoint_is_refused(trained, tmp_path):
    run = shutil.copytree(trained(), tmp_path / "run")
    shutil.copy(trained(strategy="ft") / "private_data.pt", run)
    with pytest.raises(UserError, match="is not that of this checkpoint.pt"):
        RunFolder(run).load("checkpoint.pt", "cpu")


@pytest.mark.parametrize("target", ["checkpoint.pt.next", "private_data.pt", "checkpoint.pt"])
def test_a_kill_between_a_checkpoints_two_files_loses_nothing(target, trained, tmp_path, monkeypatch):
    unbroken, replace, renames = outcome(trained()), Path.replace, []

    def dying(source, name):
        renames.append(name.name)
        if renames.count(target) == 2:
            raise KeyboardInterrupt
        return replace(source, name)

    flags = [*as_flags(QUICK), "--out", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        assert ratt.main(flags) == 130
    assert ratt.main(flags) == 0 and outcome(tmp_path) == unbroken and not list(tmp_path.glob("*.next"))


def test_a_reports_page_has_no_absolute_path(tmp_path, no_meteor):
    (folder := tmp_path / "my photos").mkdir()
    rows = [(shutil.copy(image, folder), caption, task) for image, caption, task in ROWS]
    rows += [(shutil.copy(PHOTOS[0], folder / "copy.png"), "a copy", ROWS[0][2]), (folder / "gone.png", "a", "blocks")]
    flags = QUICK | dict(data=write_table(folder / "t.csv", rows), encoder="pixels", skip_missing=True)
    ratt.fit(tmp_path / "run", **flags)
    assert ratt.main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "report")]) == 0
    page = (tmp_path / "report/index.html").read_text("utf-8")
    assert "gone.png" not in page and "t.csv" in page
    assert tmp_path.name not in page and folder.name not in page


def test_a_planted_sentence_and_file_name_reach_no_shared_file(tmp_path, no_meteor):
    sentence = "Zebras quietly juggle eleven Xylophones"
    rows = [(shutil.copy(PHOTOS[0], tmp_path / f"alibi{n}.png"), sentence, "blocks", "train") for n in range(2)]
    rows += [(image, caption, task, ("train", "val", "test")[PHOTOS.index(image) % 3]) for image, caption, task in ROWS]
    rows += [(PHOTOS[n], "a lone one", "tiny", part) for n, part in ((3, "train"), (1, "val"), (2, "test"))]
    table = write_table(tmp_path / "t.csv", rows, ["image", "caption", "task", "split"])
    ratt.fit(tmp_path / "run", **QUICK, data=table, encoder="pixels", neighbours=0, centre="task")
    for command in ("record", "report"):
        assert ratt.main([command, str(tmp_path / "run"), "--out", str(tmp_path / "shared")]) == 0
    model = torch.load(tmp_path / "run/checkpoint.pt")["model"]
    texts = [" ".join(leaf for leaf in tree_leaves(model) if isinstance(leaf, str))]
    texts += [gzip.decompress((tmp_path / "shared/run.json.gz").read_bytes()).decode()]
    texts += [path.read_text("utf-8") for path in tmp_path.glob("shared/*") if path.suffix in (".html", ".csv", ".md")]
    assert "xylophones" in texts[0] and "alibi" in (tmp_path / "run/data.json").read_text()
    assert not any(secret in text.lower() for text in texts for secret in ("alibi", "quietly juggle", "juggle eleven"))
    assert not model["guesser"] and model["heads"][-1]["mean"] is None


@pytest.mark.parametrize("loss", ["deleted", "another seed's", "another copy's"])
def test_a_run_that_has_lost_its_model_is_not_finished(loss, trained, tmp_path, capsys):
    run = shutil.copytree(trained(), tmp_path / "run")
    (run / "checkpoint.pt").unlink()
    if loss != "deleted":
        ratt.fit(tmp_path / "other", **QUICK, seed=int("seed" in loss))
        for name in ("checkpoint.pt", "private_data.pt"):
            shutil.copy(tmp_path / "other" / name, run)
    assert ratt.main([*as_flags(QUICK), "--out", str(run)]) == 1
    assert re.fullmatch(r"error: .*run/checkpoint.pt .*--fresh.*", capsys.readouterr().err.splitlines()[-1])
