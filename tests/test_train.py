"""Whole runs: what they write, and that they survive being stopped."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import (
    QUICK,
    ROOT,
    as_flags,
    command,
    contents,
    outcome,
    read,
    second_lesson,
    some_batch,
    start,
    stopped_at_every_save,
    toy_rows,
    write_table,
)

import apply
import compare
import evaluate
import grid
import ratt
import strategies
import tagger
import toy
import train
from captioner import STRATEGIES
from config import DECODERS, configure
from corpus import Corpus
from files import UserError
from hardware import choose
from models import LSTM
from record import Record
from runs import RunFolder
from text import END, START, tokenize


@pytest.mark.whole
def test_the_readmes_command_learns_each_task_with_no_data(tmp_path):
    done = command("--strategy", "lwf", "--lambda", "1", cwd=tmp_path)
    assert done.returncode == 0 and "--dataset coco" in done.stderr
    [folder] = (tmp_path / "runs").iterdir()
    results = read(folder / "results.json")
    assert (results["format"], results["config"]["lambda"], results["tasks"]) == (1, 1, ["blocks", "curves", "signs"])
    bleu = np.array(results["test"]["Bleu_4"])
    assert bleu.diagonal().min() > 0.3
    [printed] = [line.split()[2:] for line in done.stdout.splitlines() if line.startswith("forgetting")]
    assert float(printed[0]) == pytest.approx(100 * (1 - bleu[2, 0] / bleu[0, 0]), abs=0.051)
    rescored = evaluate.score_files(
        toy.folder() / "annotations/captions_val2014.json", folder / "captions/signs/curves.json"
    )
    assert rescored == pytest.approx({key: results["test"][key][2][1] for key in rescored})


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.whole
def test_every_strategy_learns_the_toy_tasks_and_only_fine_tuning_loses_them(strategy, tmp_path):
    train.run(configure(strategy=strategy), tmp_path)
    run = compare.Run(tmp_path)
    assert run.fresh("Bleu_4").min() > 0.3
    assert len(run.matrix("Bleu_4")) == (1 if strategy == "joint" else 3)
    assert (tmp_path / "captions" / ("all" if strategy == "joint" else "blocks") / "signs.json").exists()
    if strategy in ("ratt", "ratt+"):
        assert run.forgetting()[:2].tolist() == [0, 0]
    elif strategy != "joint":
        assert (run.forgetting()[:2].mean() > 70) == (strategy == "ft")


@pytest.mark.parametrize("decoder", DECODERS[1:])
def test_every_strategy_keeps_more_of_the_first_task_than_fine_tuning_with_every_decoder(decoder, monkeypatch):
    """A strategy that did nothing would have fine-tuning's loss on it."""
    monkeypatch.setattr(tagger, "MOST_EPOCHS", 1)
    losses = {}
    for strategy in ("ft", "ewc", "lwf", "joint", "replay"):
        model, tasks = start(strategy=strategy, decoder=decoder, lambda_=1000 if strategy == "ewc" else 3, lr=0.03)
        for together in [tasks[:2]] if model.strategy.all_at_once else [tasks[:1], tasks[1:2]]:
            trainer = train.Trainer(model, train.prepare(model, together))
            for epoch in range(3):
                trainer.epoch(epoch, trainer.step)
            trainer.publish()
            model.strategy.end(trainer.lesson, model.weights)
        losses[strategy] = train.validation_loss(model, tasks[0])
    assert max(losses[name] for name in ("ewc", "lwf", "joint", "replay")) < 0.9 * losses["ft"], losses


def test_one_seed_gives_the_same_results_twice_and_another_seed_does_not(trained, tmp_path, machine):
    train.run(configure(**QUICK | machine), tmp_path)
    assert outcome(tmp_path) == outcome(trained(**machine))
    assert outcome(tmp_path)[2] != outcome(trained(seed=1, **machine))[2]


def test_a_task_ends_on_its_best_epoch_and_stops_when_patience_runs_out(tmp_path, monkeypatch):
    scripted, seen = iter([0.1, 0.3, 0.2, 0.2]), []

    def validate(self, model):
        seen.append(model.weights["recurrent"].numpy().tobytes())
        return {"all": next(scripted)}

    monkeypatch.setattr(Record, "validate", validate)
    results = train.run(configure(**QUICK | dict(split="karpathy", epochs=9, patience=2)), tmp_path)
    assert results["best_epochs"] == [2] and len(results["curves"]) == 4
    assert outcome(tmp_path)[2]["recurrent"] == seen[1] != seen[3]


def test_select_loss_keeps_the_epoch_with_the_lowest_validation_loss(tmp_path, monkeypatch):
    scripted, seen = iter([3.0, 1.0, 2.0, 2.5]), []

    def validation_loss(model, task):
        seen.append(model.weights["recurrent"].numpy().tobytes())
        return next(scripted)

    monkeypatch.setattr(train, "validation_loss", validation_loss)
    results = train.run(configure(**QUICK | dict(split="karpathy", strategy="ft", select="loss", epochs=4)), tmp_path)
    bleu = [point["Bleu_4"]["all"] for point in results["curves"]]
    assert results["best_epochs"] == [2] != [1 + np.argmax(bleu)]
    assert outcome(tmp_path)[2]["recurrent"] == seen[1] != seen[3]


def test_validation_loss_is_the_mean_over_all_validation_tokens():
    model, [task, *_] = start(strategy="ft", centre="task")
    head = train.prepare(model, [task]).head
    centred = task.val.features.float() - task.train.features.float().mean(0)
    losses = []
    for feature, captions in zip(centred, task.val.captions, strict=True):
        for caption in captions:
            words = torch.tensor([START, *map(head.vocabulary.index, tokenize(caption)), END])
            logits = model.decoder.classify(model.weights, LSTM.plain_outputs(model.weights, feature, words[:-1]))
            losses += torch.nn.functional.cross_entropy(logits, words[1:], reduction="none").tolist()
    assert train.validation_loss(model, task) == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("centre, whose", [("task", 1), ("first", 0)])
def test_training_and_captioning_take_the_same_mean_off_and_the_guesser_none(centre, whose, trained):
    model, trainer = second_lesson(centre=centre, strategy="replay")
    tasks = start()[1]
    means = [task.train.features.float().mean(0) for task in tasks]
    new, replayed = (source.examples for source in trainer.lesson.sources)
    torch.testing.assert_close(new.batch(np.array([0])).features[0], tasks[1].train.features[0] - means[whose])
    torch.testing.assert_close(replayed.batch(np.array([0])).features[0], replayed.features[0] - means[0])
    seen = model.member(model.heads[1], tasks[1].val.features).features
    torch.testing.assert_close(seen, tasks[1].val.features - means[whose])
    centred, plain = (read(folder / "results.json") for folder in (trained(centre=centre), trained()))
    assert centred["guessed_right"] == plain["guessed_right"] and centred["test"] != plain["test"]


def test_the_log_shows_the_caption_loss_apart_from_the_penalty(tmp_path, capsys):
    [first, *_] = train.run(configure(**QUICK | dict(lambda_=5000, epochs=1)), tmp_path)["curves"]
    caption, penalty = map(
        float, re.search(r"caption loss ([\d.]+), penalty ([\d.]+),", capsys.readouterr().err).groups()
    )
    assert caption < 4 and penalty > 1000 and caption + penalty == pytest.approx(first["loss"], abs=0.01)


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
    assert {path.name for path in tmp_path.iterdir()} - {"lock"} == {
        "captions",
        "checkpoint.pt",
        "curves.csv",
        "data.json",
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


@pytest.mark.parametrize("spoil", ["loss", "frozen gradient"])
def test_a_nan_stops_the_run_says_where_and_keeps_the_last_good_epoch(spoil, trained, tmp_path, monkeypatch):
    loss, calls = strategies.RATT.loss, []

    def spoilt(self, lesson, batch):
        value = loss(self, lesson, batch)
        calls.extend([1] * len(lesson.earlier))
        if len(calls) != 9:  # the second task has 6 steps an epoch
            return value
        if spoil == "loss":
            return value * torch.nan
        frozen = lesson.weights["classifier_bias"][0, 0]
        return value + (frozen - frozen.detach()).sqrt()  # adds 0, with an infinite slope

    with monkeypatch.context() as patch, pytest.raises(UserError, match="'curves', epoch 2, by step [34]"):
        patch.setattr(strategies.RATT, "loss", spoilt)
        train.run(configure(**QUICK), tmp_path)
    assert len(torch.load(tmp_path / "epoch.pt", weights_only=True)["curve"]) == 1
    train.run(configure(**QUICK), tmp_path)
    assert outcome(tmp_path) == outcome(trained())


def test_a_finished_run_is_skipped_and_other_settings_are_refused(trained):
    folder = trained()
    before = contents(folder)
    train.run(configure(**QUICK), folder, on_epoch=lambda *_: pytest.fail("trained again"))
    with pytest.raises(UserError, match="--lambda .* there, 9.0 here"):
        train.run(configure(**QUICK, lambda_=9), folder)
    assert contents(folder) == before


def test_a_folder_in_use_or_with_other_files_is_refused(tmp_path):
    with FileLock(tmp_path / "lock"):
        second = command(*as_flags(QUICK), "--out", tmp_path)
    assert second.returncode == 1 and "another process is writing" in second.stderr
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(UserError, match="not a run folder"):
        train.run(configure(**QUICK), tmp_path)
    with pytest.raises(UserError, match="inside, --data"):
        train.run(configure(dataset="coco", data=tmp_path), tmp_path / "run")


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
        assert apply.caption(later, photos, task="blocks") == apply.caption(first, photos, task="blocks")
        assert ratt.main(["report", str(later), str(whole), "--out", str(tmp_path / "report")]) == 0
        partial, complete = compare.overview(compare.group_runs([compare.Run(later), compare.Run(whole)])).rows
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
        train.run(configure(**QUICK | table, data=write_table(folder.with_suffix(".csv"), some), seed=seed), folder)
    later = write_table(tmp_path / "later.csv", [(image, caption, "later") for image, caption, _ in rows])
    configs = [ratt.make_config(dict(from_=folder, data=later, device="cpu")) for folder in earlier]
    with pytest.raises(UserError, match="cannot compare"):
        grid.run_all(configs, [], "scores", tmp_path / "runs")
    for folder, config in zip(earlier, configs, strict=True):
        before, after = (read(run / "data.json")["drawn"] for run in (folder, tmp_path / "runs" / config.name()))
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


def test_epochs_are_chosen_and_val_is_scored_on_validation_images_alone(trained, tmp_path):
    """With the test references spoilt, nothing changes but the test scores."""
    config = configure(**QUICK | dict(epochs=6))
    corpus = Corpus(config, torch.device("cpu"))
    for task in corpus.tasks:
        task.test.images = [image._replace(captions=["nothing at all"]) for image in task.test.images]
    for select in ("bleu", "loss"):
        spoilt = train.run(replace(config, select=select), tmp_path / select, corpus)
        clean = trained(epochs=6, select=select)
        assert outcome(tmp_path / select)[0]["curves"] == outcome(clean)[0]["curves"]
        assert outcome(tmp_path / select)[1:] == outcome(clean)[1:]
        assert spoilt["val"] == read(clean / "results.json")["val"]
        assert np.max(spoilt["test"]["Bleu_1"]) < 0.001 < 0.1 < np.max(spoilt["val"]["Bleu_4"])


def test_neither_the_tagger_nor_the_guesser_learns_from_test_images(trained, tmp_path):
    config = configure(**QUICK | dict(decoder="scn-lstm"))
    corpus = Corpus(config, torch.device("cpu"))
    for task in corpus.tasks:
        task.test.features = -task.test.features
    train.run(config, tmp_path, corpus)
    spoilt, clean = (apply.load_models(run, choose("cpu"))[0] for run in (tmp_path, trained(decoder="scn-lstm")))
    learned = [[model.weights, model.guesser.sums, *(head.tagger for head in model.heads)] for model in (spoilt, clean)]
    torch.testing.assert_close(*learned, rtol=0, atol=0)


def test_each_epoch_has_another_order_and_only_training_has_dropout():
    model, trainer = second_lesson(strategy="ft", dropout=0.5)
    orders = [[], []]
    for number, order in enumerate(orders):
        trainer.epoch(number, lambda shape, data, order=order: order.append(data.tolist()) or torch.zeros(()))
    assert orders[0] != orders[1]
    for training in (False, True):
        twice = (model.decoder.logits(trainer.lesson.weights, some_batch(trainer.lesson), training) for _ in range(2))
        assert torch.equal(*twice) != training


def test_the_first_task_has_its_own_epochs_and_beam_reaches_the_scores(trained):
    greedy, wide = (trained(first_epochs=3, beam=beam) for beam in (1, 4))
    assert [point["epoch"] for point in read(wide / "results.json")["curves"]] == [1, 2, 3, 1, 2, 1, 2]
    assert outcome(greedy)[2] == outcome(wide)[2]
    for part in ("val", "test"):
        assert read(greedy / "results.json")[part] != read(wide / "results.json")[part]


def test_reusing_the_best_epochs_captions_changes_no_score(trained, tmp_path, monkeypatch):
    reused = trained(strategy="ft", epochs=4, lr=0.1)
    assert min(read(reused / "results.json")["best_epochs"]) < 4
    monkeypatch.setattr(train, "captions_like", lambda kind: "")
    train.run(configure(**QUICK | dict(strategy="ft", epochs=4, lr=0.1)), tmp_path)
    assert outcome(tmp_path) == outcome(reused)


def test_a_run_with_too_few_steps_names_the_preset_few(tmp_path, capsys):
    train.run(configure(**QUICK | dict(preset="small", epochs=1, split="karpathy")), tmp_path)
    assert capsys.readouterr().err.splitlines()[0].endswith("steps, too few for --preset small; try --preset few")


def test_a_flipped_bit_or_lacking_keys_and_rows_are_named(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained(), tmp_path / "run"))
    content = bytearray((folder.path / "checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (folder.path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(UserError, match="checkpoint.pt is damaged"):
        train.run(configure(**QUICK), folder.path)
    whole = folder.results()
    for change in ({"tasks": None}, {"after": whole["after"][:2]}, {"test": {}}, {"curves": [{}]}):
        folder.write("results.json", whole | change)
        with pytest.raises(UserError, match="results.json is damaged"):
            compare.Run(folder.path)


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
    train.run(configure(**flags), tmp_path / "a")
    copy = shutil.copytree(tmp_path / "one", tmp_path / "two")
    write_table(copy / "t.csv", [(image, caption, "later") for image, caption, _ in rows])
    assert ratt.main(as_flags(dict(from_=tmp_path / "a", data=copy / "t.csv", out=tmp_path / "b", device="cpu"))) == 0
    old, new = ([i["id"] for i in task["test"]] for task in read(tmp_path / "b/data.json")["tasks"].values())
    assert old == new
    photo = tmp_path / "one" / rows[0][0]
    photo.write_bytes(photo.read_bytes()[:-9] + b"\0" + photo.read_bytes()[-8:])  # of the same size
    with pytest.raises(UserError, match="other photos"):
        train.run(configure(**flags), tmp_path / "a")


def test_another_decoding_under_from_is_not_called_forgetting(tmp_path):
    first = table_run(tmp_path / "a", ["blocks"], epochs=8, batch=16)
    later = compare.Run(table_run(tmp_path / "b", ["blocks", "curves"], from_=first, max_words=4))
    assert later.fresh("Bleu_4")[0] > 0.01 and np.isnan(later.forgetting()).all()


@pytest.mark.parametrize("hidden, setting, threads", [(24, None, 1), (24, "3", 3), (256, None, 3)])
def test_a_tiny_model_trains_on_one_thread_unless_the_user_has_set_them(hidden, setting, threads, monkeypatch):
    trainer, counts = second_lesson(hidden=hidden)[1], [3]
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if setting:
        monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    assert trainer.epoch(0, lambda *_: torch.tensor(torch.get_num_threads())) == threads and counts[-1] == 3


@pytest.mark.parametrize(
    "settings, spins", [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_threads_spin_briefly_unless_the_user_has_said_how_they_wait(settings, spins, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(settings))
    monkeypatch.setattr(ratt, "train_command", lambda words: None)
    ratt.main([])
    assert os.environ.get("GOMP_SPINCOUNT") == spins
