"""The training loop: what it learns, which epoch it keeps, and what it never looks at."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import QUICK, by_default, command, outcome, read, second_lesson, some_batch, start, toy_rows, write_table
from plain import lstm_outputs

import models
import ratt
import strategies
import train
from base import UserError
from config import PAPER_DECODERS
from data import END, START, tokenize
from fast import choose
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.commands.caption import load_model
from ratt_captioning.commands.run import train_run
from ratt_captioning.datasets import toy
from ratt_captioning.reports.scores import Run
from ratt_captioning.scoring import score_files
from ratt_captioning.settings import configure
from ratt_captioning.training.corpus import Corpus
from strategies import STRATEGIES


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
    rescored = score_files(toy.folder() / "annotations/captions_val2014.json", folder / "captions/signs/curves.json")
    assert rescored == pytest.approx({key: results["test"][key][2][1] for key in rescored})


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.whole
def test_every_strategy_learns_the_toy_tasks_and_only_fine_tuning_loses_them(strategy, tmp_path):
    train_run(configure(strategy=strategy), tmp_path)
    run = Run(tmp_path)
    assert run.fresh("Bleu_4").min() > 0.3
    assert len(run.matrix("Bleu_4")) == (1 if strategy == "joint" else 3)
    assert (tmp_path / "captions" / ("all" if strategy == "joint" else "blocks") / "signs.json").exists()
    if strategy in ("ratt", "ratt+"):
        assert run.forgetting()[:2].tolist() == [0, 0]
    elif strategy != "joint":
        assert (run.forgetting()[:2].mean() > 70) == (strategy == "ft")


@pytest.mark.parametrize("decoder", by_default(list(PAPER_DECODERS)[1:], "scn-lstm"))
def test_every_strategy_keeps_more_of_the_first_task_than_fine_tuning_with_every_decoder(decoder, monkeypatch):
    """A strategy that did nothing would have fine-tuning's loss on it."""
    monkeypatch.setattr(models, "TAGGER_EPOCHS", 1)
    losses = {}
    for strategy in ("ft", "ewc", "lwf", "joint", "replay"):
        model, tasks = start(strategy=strategy, decoder=decoder, lambda_=1000 if strategy == "ewc" else 3, lr=0.03)
        for together in [tasks[:2]] if model.strategy.all_at_once else [tasks[:1], tasks[1:2]]:
            trainer = train.Trainer(model, train.prepare(model, together))
            for epoch in range(3):
                trainer.epoch(epoch, trainer.step)
            trainer.write_back()
            model.strategy.end(trainer.lesson, model.weights)
        losses[strategy] = train.validation_loss(model, tasks[0])
    assert max(losses[name] for name in ("ewc", "lwf", "joint", "replay")) < 0.9 * losses["ft"], losses


def test_one_seed_gives_the_same_results_twice_and_another_seed_does_not(trained, tmp_path, machine):
    train_run(configure(**QUICK | machine), tmp_path)
    assert outcome(tmp_path) == outcome(trained(**machine))
    assert outcome(tmp_path)[2] != outcome(trained(seed=1, **machine))[2]


def test_a_task_ends_on_its_best_epoch_and_stops_when_patience_runs_out(tmp_path, monkeypatch):
    scripted, seen = iter([0.1, 0.3, 0.2, 0.2]), []

    def caption(model, head, features):
        seen.append(model.weights["recurrent"].numpy().tobytes())

    monkeypatch.setattr(Captioner, "caption", caption)
    monkeypatch.setattr(train.Part, "bleu_4", lambda part, captions: next(scripted))
    results = train_run(configure(**QUICK | dict(split="karpathy", epochs=9, patience=2)), tmp_path)
    assert results["best_epochs"] == [2] and len(results["curves"]) == 4
    assert outcome(tmp_path)[2]["recurrent"] == seen[1] != seen[3]


def test_select_loss_keeps_the_epoch_with_the_lowest_validation_loss(tmp_path, monkeypatch):
    scripted, seen = iter([3.0, 1.0, 2.0, 2.5]), []

    def validation_loss(model, task):
        seen.append(model.weights["recurrent"].numpy().tobytes())
        return next(scripted)

    monkeypatch.setattr(train, "validation_loss", validation_loss)
    results = train_run(configure(**QUICK | dict(split="karpathy", strategy="ft", select="loss", epochs=4)), tmp_path)
    bleu = [point["Bleu_4"]["all"] for point in results["curves"]]
    assert results["best_epochs"] == [2] != [1 + np.argmax(bleu)]
    assert outcome(tmp_path)[2]["recurrent"] == seen[1] != seen[3]


def test_validation_loss_is_the_mean_over_all_validation_tokens():
    model, [task, *_] = start(strategy="ft", centre="task")
    head = train.prepare(model, [task]).head
    centred = task.val.features.float() - task.train.features.float().mean(0)
    losses = []
    for feature, captions in zip(centred, task.val.captions, strict=True):
        for text in captions:
            words = torch.tensor([START, *map(head.vocabulary.index, tokenize(text)), END])
            logits = model.decoder.classify(model.weights, lstm_outputs(model.weights, feature, words[:-1]))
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
    [first, *_] = train_run(configure(**QUICK | dict(lambda_=5000, epochs=1)), tmp_path)["curves"]
    caption, penalty = map(
        float, re.search(r"caption loss ([\d.]+), penalty ([\d.]+),", capsys.readouterr().err).groups()
    )
    assert caption < 4 and penalty > 1000 and caption + penalty == pytest.approx(first["loss"], abs=0.01)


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
        train_run(configure(**QUICK), tmp_path)
    assert len(torch.load(tmp_path / "epoch.pt", weights_only=True)["curve"]) == 1
    train_run(configure(**QUICK), tmp_path)
    assert outcome(tmp_path) == outcome(trained())


def test_epochs_are_chosen_and_val_is_scored_on_validation_images_alone(trained, tmp_path):
    """With the test references spoilt, nothing changes but the test scores."""
    config = configure(**QUICK | dict(epochs=6))
    corpus = Corpus(config, torch.device("cpu"))
    for task in corpus.tasks:
        task.test.images = [image._replace(captions=["nothing at all"]) for image in task.test.images]
    for select in ("bleu", "loss"):
        spoilt = train_run(replace(config, select=select), tmp_path / select, corpus)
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
    train_run(config, tmp_path, corpus)
    spoilt, clean = (load_model(run, choose("cpu")) for run in (tmp_path, trained(decoder="scn-lstm")))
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


def test_a_joint_run_keeps_the_epoch_with_the_best_mean_also_where_a_task_is_named_all(tmp_path):
    rows = [(image, text, "all" if task == "blocks" else task) for image, text, task in toy_rows()]
    flags = dict(data=write_table(tmp_path / "t.csv", rows), encoder="pixels", preset="toy", strategy="joint", batch=16)
    seen = []
    results = ratt.fit(tmp_path / "run", seen.append, **QUICK | flags | dict(epochs=4))
    means = [np.mean(list(point["Bleu_4"].values())) for point in results["curves"]]
    assert [row["Bleu_4"] for row in seen] == means != [point["Bleu_4"]["all"] for point in results["curves"]]
    assert results["best_epochs"] == [1 + np.argmax(means)]
    assert ratt.main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "report")]) == 0


def test_a_run_with_too_few_steps_names_the_preset_few(tmp_path, capsys):
    train_run(configure(**QUICK | dict(preset="small", epochs=1, split="karpathy")), tmp_path)
    assert capsys.readouterr().err.splitlines()[0].endswith("steps, too few for --preset small; try --preset few")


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


def test_the_benchmarks_two_loops_still_train(monkeypatch):
    import benchmark

    monkeypatch.setattr("models.TAGGER_EPOCHS", 1)  # which it sets too
    trainer = benchmark.second_task(benchmark.choose("cpu", "fp32"), captions=16, strategy="ft", hidden=16)
    network = benchmark.plain.PlainLSTM(benchmark.WIDTH, 8, 16, benchmark.ALL_WORDS)
    weights = [trainer.lesson.weights["recurrent"], next(network.parameters())]
    before = [weight.detach().clone() for weight in weights]
    benchmark.race({"ours": benchmark.fast_epoch(trainer), "plain": benchmark.plain_epoch(network, trainer)}, rounds=1)
    assert not any(map(torch.equal, weights, before))
