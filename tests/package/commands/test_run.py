"""A run and its folder: stopping and going on, --from, and what is refused."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    as_flags,
    caption,
    command,
    contents,
    outcome,
    read,
    run_all,
    stopped_at_every_save,
    toy_rows,
    write_table,
)

import ratt
import train
from base import UserError
from ratt_captioning.commands.flags import make_config
from ratt_captioning.commands.run import train_run
from ratt_captioning.datasets import toy
from ratt_captioning.files import locked
from ratt_captioning.reports.groups import group_runs
from ratt_captioning.reports.scores import Run
from ratt_captioning.reports.tables import overview
from ratt_captioning.settings import configure
from ratt_captioning.storage.folder import RunFolder, run_name
from strategies import STRATEGIES

RESUMED = [dict(strategy=name) for name in STRATEGIES] + [
    dict(masks="soft", centre="task"),
    dict(strategy="ratt+", own_form="rounded"),
    dict(strategy="ewc", recipe="authors"),
    dict(strategy="lwf", decoder="scn-lstm", dropout=0.3),
]


@pytest.mark.whole
@pytest.mark.parametrize("flags", RESUMED, ids=lambda flags: "-".join(map(str, flags.values())))
def test_a_run_stopped_after_every_save_ends_like_an_unbroken_one(flags, machine, trained, tmp_path, monkeypatch):
    # Emulated bf16 is slow. A GPU keeps small batches: it may sum a large one's gradient in no fixed order.
    if machine == dict(device="cpu", precision="bf16"):
        flags = flags | dict(embedding=8, hidden=8, factors=4, batch=400, max_words=3)
    unbroken = outcome(trained(**flags | machine))
    assert stopped_at_every_save(flags | machine, tmp_path, monkeypatch) == (
        3 if flags.get("strategy") == "joint" else 9
    )
    assert outcome(tmp_path) == unbroken
    assert {path.name for path in tmp_path.iterdir()} == {
        "captions",
        "checkpoint.pt",
        "curves.csv",
        "data.json",
        "private_data.pt",
        "results.json",
        "run.json",
    }


@pytest.mark.whole
def test_a_killed_process_goes_on_to_the_same_results(trained, tmp_path):
    flags = [*as_flags(QUICK | dict(epochs=6)), "--out", tmp_path]
    with subprocess.Popen([sys.executable, ROOT / "ratt.py", *flags], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("curves 1/"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    again = command(*flags)
    assert again.returncode == 0 and "blocks 1/" not in again.stderr and "curves 1/" not in again.stderr
    assert outcome(tmp_path) == outcome(trained(epochs=6))


@pytest.mark.parametrize("failing_write", [1, 3, 5, 7, 20, 21])
@pytest.mark.whole
def test_a_full_disk_gives_one_line_and_loses_nothing(failing_write, trained, tmp_path, monkeypatch, capsys):
    unbroken, writes = outcome(trained()), iter(range(1, 99))

    def fsync(descriptor):
        if next(writes) == failing_write:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    flags = [*as_flags(QUICK), "--out", str(tmp_path)]
    assert ratt.main(flags) == 1
    assert "No space left" in capsys.readouterr().err.splitlines()[-1]
    assert ratt.main(flags) == 0 and outcome(tmp_path) == unbroken


def test_a_finished_run_is_skipped_and_other_settings_are_refused(trained):
    folder = trained()
    before = contents(folder)
    train_run(configure(**QUICK), folder, listener=lambda *_: pytest.fail("trained again"))
    with pytest.raises(UserError, match="--lambda .* there, 9.0 here"):
        train_run(configure(**QUICK, lambda_=9), folder)
    assert contents(folder) == before


def test_a_folder_in_use_or_with_other_files_is_refused(tmp_path):
    with locked(tmp_path / "lock"):
        second = command(*as_flags(QUICK), "--out", tmp_path)
    assert second.returncode == 1 and "another process is writing" in second.stderr
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UserError, match="not a run folder"):
        train_run(configure(**QUICK), tmp_path)
    with pytest.raises(UserError, match="inside --data"):
        train_run(configure(dataset="coco", data=tmp_path), tmp_path / "run")


def table_run(folder, names, **flags):
    """A run on some of the toy tasks, through the command line."""
    table = write_table(folder.with_suffix(".csv"), toy_rows(names))
    settings = {} if "from_" in flags else QUICK | dict(dataset="table", encoder="pixels", preset="toy")
    status = ratt.main(as_flags(settings | flags | dict(data=table, out=folder, device="cpu")))
    return folder if status == 0 else None


@pytest.mark.parametrize(
    "flags", [f for f in RESUMED if f.get("strategy") != "joint"], ids=lambda flags: "-".join(map(str, flags.values()))
)
@pytest.mark.whole
def test_a_task_added_later_is_learned_as_in_one_run(flags, tmp_path):
    whole = table_run(tmp_path / "abc", ["blocks", "curves", "signs"], **flags)
    first = table_run(tmp_path / "ab", ["blocks", "curves"], **flags)
    before = contents(first)
    first.with_suffix(".csv").unlink()
    later = table_run(tmp_path / "c", ["signs"], from_=first)
    assert contents(first) == before
    assert read(later / "captions/signs/signs.json") == read(whole / "captions/signs/signs.json")
    assert outcome(later)[2] == outcome(whole)[2]
    (aa, ab, _), (ba, bb, _), (_, _, cc) = read(whole / "results.json")["test"]["Bleu_4"]
    assert read(later / "results.json")["test"]["Bleu_4"] == [[aa, ab, None], [ba, bb, None], [None, None, cc]]
    if flags == dict(strategy="ratt"):
        photos = [toy.folder() / "test2014"]
        assert caption(later, photos, task="blocks") == caption(first, photos, task="blocks")
        assert ratt.main(["report", str(later), str(whole), "--out", str(tmp_path / "report")]) == 0
        partial, complete = overview(group_runs([Run(later), Run(whole)])).rows
        assert partial[2:4] == [complete[2], "–"]  # a mean over one task would look like forgetting


def test_going_on_scores_old_tasks_that_are_at_hand_and_refuses_what_cannot_work(tmp_path, capsys):
    first = table_run(tmp_path / "a", ["blocks"])
    later = table_run(tmp_path / "ab", ["blocks", "curves"], from_=first)
    (before, _), (after, _) = read(later / "results.json")["test"]["CIDEr"]
    assert before == after
    ids = sorted({row[0] for row in toy_rows(["curves"])})
    np.savez(tmp_path / "narrow.npz", ids=ids, features=np.ones((len(ids), 3)))
    for names, flags, message in [
        (["blocks"], dict(from_=first), "learned all of these tasks"),
        (["curves"], dict(from_=first, hidden=9), "trained with --hidden 24, not 9"),
        (["curves"], dict(from_=first, features=tmp_path / "narrow.npz"), "and these have 3"),
        (["curves"], dict(from_=table_run(tmp_path / "joint", ["blocks"], strategy="joint")), "joint"),
        (["curves"], dict(from_=tmp_path / "nowhere"), "not a run folder"),
    ]:
        assert table_run(tmp_path / "refused", names, **flags) is None
        assert message in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "refused").exists()


def test_a_later_table_keeps_shared_photos_in_their_parts_and_takes_the_runs_encoder(tmp_path):
    rows = toy_rows(["blocks"], 60)
    old, new = rows[:200], [(image, caption, "later") for image, caption, _ in rows[100:]]
    a, b, both = (write_table(tmp_path / f"{i}.csv", some) for i, some in enumerate([old, new, old + new]))
    table, file = dict(dataset="table", encoder="pixels"), tmp_path / "a.npz"
    assert ratt.main(["features", *as_flags(table | dict(data=a, out=file))]) == 0
    assert ratt.main(as_flags(QUICK | dict(dataset="table", data=a, features=file, out=tmp_path / "a"))) == 0
    assert ratt.main(as_flags(dict(from_=tmp_path / "a", data=b, out=tmp_path / "b", device="cpu"))) == 0
    assert ratt.main(as_flags(QUICK | table | dict(data=both, out=tmp_path / "both"))) == 0
    assert read(tmp_path / "b/captions/later/later.json") == read(tmp_path / "both/captions/later/later.json")
    assert ratt.main(["ensemble", *[str(tmp_path / "b")] * 2, "--out", str(tmp_path / "ensemble")]) == 0


def test_runs_of_one_grid_that_go_on_from_different_runs_each_keep_their_own_parts(tmp_path):
    rows = toy_rows(["blocks"], 60)
    table = dict(dataset="table", encoder="pixels")
    earlier = [tmp_path / "a", tmp_path / "b"]
    for seed, (folder, some) in enumerate(zip(earlier, (rows[:200], rows[100:]), strict=True)):
        train_run(configure(**QUICK | table, data=write_table(folder.with_suffix(".csv"), some), seed=seed), folder)
    later = write_table(tmp_path / "later.csv", [(image, caption, "later") for image, caption, _ in rows])
    configs = [make_config(dict(from_=folder, data=later, device="cpu")) for folder in earlier]
    with pytest.raises(UserError, match="cannot compare"):
        run_all(configs, "scores", tmp_path / "runs")
    for folder, config in zip(earlier, configs, strict=True):
        before, after = (read(run / "data.json")["drawn"] for run in (folder, tmp_path / "runs" / run_name(config)))
        assert before.items() <= after.items()


def test_changed_data_is_not_taken_for_the_finished_run(tmp_path, capsys):
    assert table_run(tmp_path / "run", ["blocks"])
    assert table_run(tmp_path / "run", ["curves"]) is None
    assert "other captions" in capsys.readouterr().err


def test_files_of_a_newer_format_or_damaged_ones_are_named(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained(), tmp_path / "run"))
    folder.write("results.json", {"format": 2})
    with pytest.raises(UserError, match="has format 2"):
        folder.results()
    os.truncate(folder.path / "checkpoint.pt", 999)
    with pytest.raises(UserError, match="damaged"):
        folder.load("checkpoint.pt", "cpu")


def test_a_flipped_bit_or_lacking_keys_and_rows_are_named(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained(), tmp_path / "run"))
    content = bytearray((folder.path / "checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (folder.path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(UserError, match="checkpoint.pt is damaged"):
        train_run(configure(**QUICK), folder.path)
    whole = folder.results()
    for change in ({"tasks": None}, {"after": whole["after"][:2]}, {"test": {}}, {"curves": [{}]}):
        folder.write("results.json", whole | change)
        with pytest.raises(UserError, match="results.json is damaged"):
            Run(folder.path)


def test_a_full_gpu_is_not_called_a_damaged_checkpoint(trained, monkeypatch, capsys):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    folder = trained()
    monkeypatch.setattr(torch, "load", full)
    assert ratt.main(["caption", str(folder), "x.jpg"]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: out of memory")


def test_photos_count_by_content_under_a_finished_run_and_under_from(tmp_path, capsys):
    (tmp_path / "one").mkdir()
    rows = [(os.path.basename(shutil.copy(i, tmp_path / "one")), c, t) for i, c, t in toy_rows(["blocks"])]
    flags = QUICK | dict(dataset="table", encoder="pixels", data=write_table(tmp_path / "one/t.csv", rows))
    train_run(configure(**flags), tmp_path / "a")
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two")
    write_table(copy / "t.csv", [(image, caption, "later") for image, caption, _ in rows])
    assert ratt.main(as_flags(dict(from_=tmp_path / "a", data=copy / "t.csv", out=tmp_path / "b", device="cpu"))) == 0
    old, new = ([i["id"] for i in task["test"]] for task in read(tmp_path / "b/data.json")["tasks"].values())
    assert old == new
    photo = tmp_path / "one" / rows[0][0]
    photo.write_bytes(photo.read_bytes()[:-9] + b"\0" + photo.read_bytes()[-8:])  # of the same size
    with pytest.raises(UserError, match="other photos"):
        train_run(configure(**flags), tmp_path / "a")


def test_another_decoding_under_from_is_not_called_forgetting(tmp_path):
    first = table_run(tmp_path / "a", ["blocks"], epochs=8, batch=16)
    later = Run(table_run(tmp_path / "b", ["blocks", "curves"], from_=first, max_words=4))
    assert later.fresh("Bleu_4")[0] > 0.01 and np.isnan(later.forgetting()).all()


@pytest.mark.parametrize(
    "error, advice", [(KeyboardInterrupt, "the same command, without --fresh, goes on"), (MemoryError, "--hidden")]
)
def test_the_advice_after_a_stop_fits_the_command(error, advice, tmp_path, monkeypatch, capsys):
    def stop(*_):
        raise error

    monkeypatch.setattr(train, "learn", stop)
    assert ratt.main([*as_flags(QUICK), "--fresh", "--out", str(tmp_path)]) != 0
    assert advice in capsys.readouterr().err


def test_going_on_takes_another_presets_lambda_and_never_rounds_masks_that_kept_their_values(trained, tmp_path):
    assert make_config(dict(from_=trained(strategy="lwf"), preset="small")).lambda_ == 1
    with pytest.raises(UserError, match="would round the old tasks' masks"):
        ratt.fit(tmp_path, from_=trained(), tokens=3)
