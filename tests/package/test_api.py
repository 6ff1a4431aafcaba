"""A user's own strategy: its hooks, its settings and its memory."""

import csv
import re
from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import QUICK, ROOT, as_flags, outcome, read, rows_of, second_lesson, start, stopped_at_every_save

import config
import ratt
import strategies
import train
from base import UserError
from config import METHODS
from ratt import EWC, RATT, LwF, Method, RATTPlus, Replay, Strategy, setting
from ratt_captioning import api
from ratt_captioning.commands.run import train_run
from ratt_captioning.settings import configure
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.memory import revived, stored
from strategies import STRATEGIES
from train import refilled

pytestmark = pytest.mark.usefixtures("no_meteor", "registries")


@pytest.mark.parametrize("name, command", [("fresh", []), ("plain", ["grid", "--run="])])
def test_a_setting_named_like_a_commands_flag_is_refused(name, command, capsys):
    type("Clash", (Strategy,), {"method": Method("clash", "Clash", settings={name: setting(1, "")})})
    assert ratt.main([*command, "--dry-run"]) == 1
    assert f"--{name} is a flag of" in capsys.readouterr().err


def test_memory_comes_back_in_its_own_types_and_arrays_are_refilled_in_place():
    held = np.zeros(2)
    memory = {"shape": torch.Size([2]), "counts": Counter(a=1), "pair": (np.ones(2), torch.float16)}
    back = refilled({"pair": (held, None)}, revived(stored(memory)))
    assert str(back) == str(memory) and back["pair"][0] is held and held.tolist() == [1, 1]


def test_fresh_sets_nothing_aside_for_a_misspelt_strategy_and_fit_takes_numpys_numbers(tmp_path):
    assert ratt.fit(tmp_path / "run", **QUICK | dict(epochs=np.int64(1)))["config"]["epochs"] == 1
    assert ratt.main(["--strategy", "fy", "--fresh", "--out", str(tmp_path / "run")]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("bases", [(RATT, Replay), (RATTPlus, Replay), (LwF, Replay), (EWC, Replay), (Replay, EWC)])
@pytest.mark.parametrize("decoder", ["lstm", "scn-lstm"])
def test_a_method_with_replay_trains_each_task_on_its_own_words(bases, decoder, monkeypatch):
    """With λ = 0, the loss of each source's batch is that of the weights which caption its task."""
    monkeypatch.setattr("models.TAGGER_EPOCHS", 1)
    type("Mixed", bases, {"method": Method("mixed", "Mixed", ("masks",))})
    model, trainer = second_lesson(strategy="mixed", decoder=decoder, lambda_=0, masks="soft")
    lesson = trainer.lesson
    assert len(lesson.sources) == 2
    trainer.epoch(0, trainer.step)
    trainer.write_back()
    for source in lesson.sources:
        batch = source.examples.unpack(*source.examples.pack(np.arange(9), step=1, last=1))
        expected = ratt.word_loss(model.decoder.logits(model.view(source.head), batch), batch)
        torch.testing.assert_close(model.strategy.loss(lesson, batch), expected)
    if EWC in bases:
        before = model.strategy.recall(lesson)["classifier"]
        model.strategy.end(lesson, model.weights)
        gained = (model.strategy.recall(lesson)["classifier"] > before).any(1)
        assert gained.nonzero()[:, 0].tolist() == lesson.places[0]["word"].tolist()


@pytest.mark.parametrize("where", ["lesson", "shared"])
def test_changes_to_the_weights_in_end_are_kept(where, tmp_path):
    class Zeroing(Strategy):
        method = Method("zeroing", "Zeroing")

        def end(self, lesson, weights):
            (lesson.weights if where == "lesson" else weights)["recurrent"].detach()[0] = 0

    train_run(configure(**QUICK | dict(strategy="zeroing", epochs=1)), tmp_path)
    recurrent = torch.load(tmp_path / "checkpoint.pt")["model"]["weights"]["recurrent"]
    assert not recurrent[0].any() and recurrent[1].all()


class Count(NamedTuple):
    steps: int


def test_numpy_values_and_named_tuples_in_memory_survive_each_stop(tmp_path, monkeypatch):
    class Counting(Strategy):
        method = Method("counting", "Counting")

        def stepped(self, lesson):
            count, seen, last = self.memory.get("all", (Count(0), np.zeros(2), np.float32(0)))
            assert (type(count), type(seen), type(last)) == (Count, np.ndarray, np.float32)
            self.memory["all"] = Count(count.steps + 1), seen + 1, np.float32(count.steps)

    ratt.fit(tmp_path / "whole", **QUICK, strategy="counting")
    assert stopped_at_every_save(dict(strategy="counting"), tmp_path / "broken", monkeypatch) == 9
    whole, broken = (RunFolder(tmp_path / name).load("checkpoint.pt", "cpu") for name in ("whole", "broken"))
    assert "all" in whole["model"]["memory"] and str(whole["model"]["memory"]) == str(broken["model"]["memory"])
    assert len(rows_of(tmp_path / "broken/curves.csv")) == 1 + 6


def test_what_a_checkpoint_cannot_hold_is_refused_at_the_first_save_by_its_key(tmp_path):
    class Queueing(Strategy):
        method = Method("queueing", "Queueing")

        def begin(self, lesson):
            self.memory["buffers"] = [deque()]

    with pytest.raises(UserError, match=r"memory\['buffers'\]\[0\] is of the type deque"):
        ratt.fit(tmp_path, lambda row: pytest.fail("a second epoch"), **QUICK, strategy="queueing")


def test_a_grid_called_from_a_script_trains_the_scripts_strategy(no_report, tmp_path, monkeypatch, capsys):
    class Idle(Strategy):
        def loss(self, lesson, batch):
            return 0 * super().loss(lesson, batch)

    STRATEGIES["ft"] = Idle
    words = ["grid", "--run=--strategy ft", "--seeds", "2", "--jobs", "2"]
    assert ratt.main([*words, *as_flags(QUICK | dict(epochs=1, out=tmp_path))]) == 0
    assert [read(path)["curves"][0]["loss"] for path in tmp_path.glob("*/results.json")] == [0, 0]
    assert "one run at a time" in capsys.readouterr().err


def test_without_graphs_the_fisher_pass_is_not_recorded(monkeypatch):
    monkeypatch.setattr(EWC, "graphs", False)
    monkeypatch.setattr(strategies, "Replayed", lambda work: pytest.fail("recorded"))
    assert second_lesson(strategy="ewc")[0].strategy.memory["recurrent"].any()


def test_a_setting_that_is_on_can_be_switched_off(capsys):
    class Switch(Strategy):
        method = Method("switch", "Switch", settings={"warm": setting(True, "")})

    for flags, line in (([], "--warm True"), (["--no-warm"], "--warm False")):
        assert ratt.main(["--strategy", "switch", "--dry-run", *flags]) == 0
        assert line in capsys.readouterr().out.splitlines()


def test_a_batch_has_its_captions_numbers_and_its_slots_times():
    model, tasks = start()
    examples = train.prepare(model, tasks[:1]).sources[0].examples
    batch = examples.batch(np.array([40, 7, 23]))
    assert sorted(batch.captions.tolist()) == [7, 23, 40]
    places = examples.starts[batch.captions[batch.rows]] + batch.times.numpy()
    assert examples.stream[places].tolist() == batch.inputs.tolist()


def test_a_second_phase_starts_from_the_best_of_the_first_and_the_task_ends_in_it(tmp_path, monkeypatch):
    seen = []

    class TwoPhases(Strategy):
        method = Method("two", "Two")

        def phase_epochs(self, lesson, epochs):
            return [3, 2]

        def begin_epoch(self, lesson, epoch, phase):
            seen.append((epoch, phase, lesson.weights["recurrent"].sum().item()))

    monkeypatch.setattr(train, "current_task_bleu", lambda point: -point["epoch"])
    results = ratt.fit(tmp_path, **QUICK, strategy="two", split="karpathy")
    assert [(epoch, phase) for epoch, phase, _ in seen] == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)]
    assert seen[3][2] == seen[1][2] != seen[2][2] and results["best_epochs"] == [4]


def test_fit_trains_as_the_command_does_and_hands_on_each_row_of_the_curves(trained, tmp_path):
    rows = []

    def on_epoch(row):
        rows.append(row)
        assert len(rows_of(tmp_path / "curves.csv")) == 1 + len(rows)

    results = ratt.fit(tmp_path, on_epoch, **QUICK)
    assert results == read(tmp_path / "results.json") and outcome(tmp_path) == outcome(trained())
    with open(tmp_path / "curves.csv", encoding="utf-8") as file:
        assert list(csv.DictReader(file)) == [{name: str(value) for name, value in row.items()} for row in rows]
    last = results["curves"][-1]
    assert (rows[-1]["task"], rows[-1]["epoch"], rows[-1]["Bleu_4"]) == ("signs", 2, last["Bleu_4"]["signs"])
    assert rows[-1]["loss"] == pytest.approx(rows[-1]["loss/caption loss"] + rows[-1]["loss/penalty"])
    with pytest.raises(UserError, match="no setting lamda; the nearest are lambda_"):
        ratt.fit(lamda=1)


def test_the_manual_lists_every_hook_and_every_name_that_users_are_offered():
    page = (ROOT / "docs/hooks.md").read_text("utf-8")
    hooks = [name for name in vars(Strategy) if not name.startswith("_")]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", page, re.M))
    assert [name for name in [*hooks, *api.__all__] if not re.search(rf"`{name}[`(]", first_cells)] == []


@pytest.mark.parametrize("preset", config.PRESETS)
@pytest.mark.parametrize("bases", [(EWC,), (LwF,), (RATT, Replay), (RATTPlus,), (Replay, EWC)])
def test_a_subclass_has_its_bases_defaults_at_every_preset(bases, preset):
    between = type("Between", bases, {})
    type("Mine", (between,), {"method": Method("mine", "Mine")})
    mine = configure(strategy="mine", dataset="coco", preset=preset)
    for method in (base.method for base in bases):
        theirs = configure(strategy=method.name, dataset="coco", preset=preset)
        assert [getattr(mine, name) for name in method.reads] == [getattr(theirs, name) for name in method.reads]


def test_a_subclass_of_ewc_trains_as_ewc_does(trained, tmp_path):
    type("Mine", (EWC,), {"method": Method("mine", "Mine")})
    ratt.fit(tmp_path, **QUICK, strategy="mine")
    assert outcome(tmp_path) == outcome(trained(strategy="ewc")) != outcome(trained(strategy="ft"))


def test_two_lambdas_and_two_ways_to_run_the_decoder_are_refused(example):
    type("Two", (EWC, LwF), {"method": Method("two", "Two")})
    with pytest.raises(UserError, match="builds on ewc and lwf"):
        configure(strategy="two")
    settled = type("Settled", (EWC, LwF), {"method": Method("settled", "Settled", defaults={"lambda_": 7})})
    type("Later", (settled,), {"method": Method("later", "Later")})
    assert configure(strategy="settled").lambda_ == configure(strategy="later").lambda_ == 7
    for bases in ((RATT, LwF), (LwF, RATTPlus), (RATT, example("der").DER)):
        type("Clash", bases, {"method": Method("clash", "Clash", defaults={"lambda_": 1})})
        with pytest.raises(UserError, match="cannot combine"):
            start(strategy="clash")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", [*METHODS, "si", "der++", "packnet"])
def test_a_penalty_counts_beside_every_method_in_either_order(name, order, example):
    class Penalty(Strategy):
        def begin(self, lesson):
            super().begin(lesson)
            self.weight = 0

        def loss(self, lesson, batch):
            return super().loss(lesson, batch) + self.weight

    for file in ("si", "der", "packnet"):
        example(file)
    bases = (STRATEGIES[name], Penalty)[::order] if name != "ft" else (Penalty,)
    type("Both", bases, {"method": Method("both", "Both")})
    model, trainer = second_lesson(strategy="both", batch=400)
    for source in trainer.lesson.sources:
        batch = source.examples.batch(np.arange(4))
        model.strategy.weight = 0
        without = model.strategy.loss(trainer.lesson, batch).item()
        model.strategy.weight = 100
        assert model.strategy.loss(trainer.lesson, batch).item() == pytest.approx(without + 100)


def test_a_misspelt_strategy_and_a_setting_with_no_type_are_refused(capsys):
    assert ratt.main(["--strategy", "lfw", "--dry-run"]) == 1 and "lwf" in capsys.readouterr().err
    with pytest.raises(UserError, match="None must be a number"):
        setting(None, "")
    assert setting(1, help="as the manual writes it", least=1, most=2).metadata["help"] == "as the manual writes it"


def test_a_batch_that_a_strategy_asks_for_knows_its_source_and_no_passes_keep_that_out_of_the_epoch():
    model, trainer = second_lesson(strategy="replay", rehearsals=0, batch=0)
    new, old = trainer.lesson.sources
    batch = old.examples.batch(np.arange(9))
    trainer.write_back()
    expected = ratt.word_loss(model.decoder.logits(model.view(old.head), batch), batch)
    assert batch.source == 1 and old.head.vocabulary != new.head.vocabulary
    torch.testing.assert_close(model.strategy.loss(trainer.lesson, batch), expected)
    shapes = []
    trainer.epoch(0, lambda shape, data: shapes.append(shape) or torch.zeros(()))
    assert {shape.source for shape in shapes} == {0} and len(shapes) == 25
