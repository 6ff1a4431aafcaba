"""A user's own strategy: the hooks, its memory, the checksum of its code, and the examples."""

import csv
import os
import subprocess
import sys
from collections import Counter, deque
from typing import NamedTuple

import numpy as np
import pytest
import torch
from helpers import QUICK, ROOT, as_flags, outcome, read, rows_of, second_lesson, start, stopped_at_every_save

import api
import compare
import ratt
import report
import strategies
import toy
import train
from config import VERSION, configure
from files import UserError
from memory import refilled, stored
from ratt import EWC, RATT, LwF, Method, RATTPlus, Replay, Strategy, setting
from usercode import code_checksum

pytestmark = pytest.mark.usefixtures("no_meteor", "registries")

SCRIPT = """
import sys
import ratt
FACTOR = {factor}
def scaled(loss):
    return {sign} FACTOR * loss  # {comment}
class Mine(ratt.Strategy):
    method = ratt.Method("mine", "Mine")
    def loss(self, lesson, batch):
        return scaled(super().loss(lesson, batch))
"""


def test_a_run_of_edited_code_is_neither_reused_nor_resumed_until_fresh_sets_it_aside(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)

    def run(name, *more, factor=1, sign="+", comment=""):
        (tmp_path / f"{name}.py").write_text(SCRIPT.format(factor=factor, sign=sign, comment=comment))
        monkeypatch.delitem(sys.modules, name, raising=False)
        sys.path_importer_cache.pop(str(tmp_path), None)
        __import__(name)
        return ratt.main([*as_flags(QUICK | dict(strategy="mine", epochs=1, out=tmp_path / "run")), *more])

    assert run("first") == run("commented", comment="a comment changes nothing") == 0
    begun = read(tmp_path / "run/run.json")
    assert begun["version"] == VERSION == ratt.__version__ and f'"{VERSION}"' in (ROOT / "pyproject.toml").read_text()
    assert run("other_constant", factor=2) == run("other_function", sign="-") == 1
    assert "--fresh" in capsys.readouterr().err.splitlines()[-1]
    before = outcome(tmp_path / "run")
    assert run("negated", "--fresh", sign="-") == 0
    assert outcome(tmp_path / "run.old1") == before != outcome(tmp_path / "run")

    del begun["code"]  # as an earlier release wrote it
    train.RunFolder(tmp_path / "run").write("run.json", begun)
    assert run("again", factor=3) == 0


READING = """
import functools, torch, ratt, helper
name = {name}
scale = torch.tensor({scale})
@functools.cache
def cached():
    return {cached}
class Mine(ratt.Strategy):
    @torch.no_grad()
    def adjust(self, lesson, batch):
        for name in lesson.weights:
            print(name, scale, cached(), helper.SIZE, {body})
"""


@pytest.mark.parametrize("in_a_file", [True, False])
def test_the_checksum_covers_all_that_a_class_reads_and_nothing_else(in_a_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    numbers = iter(range(99))

    def checksum(size=1, **changes):
        module = f"reading_{in_a_file}_{next(numbers)}"
        (tmp_path / f"helper_{module}.py").write_text(f"SIZE = {size}")
        code = READING.format(**dict(name=1, scale=1, cached=1, body=1) | changes)
        (tmp_path / f"{module}.py").write_text(code)
        sys.path_importer_cache.pop(str(tmp_path), None)
        monkeypatch.setitem(sys.modules, "helper", __import__(f"helper_{module}"))
        if in_a_file:
            return code_checksum(__import__(module).Mine)
        exec(code, namespace := {"__name__": "notebook"})
        return code_checksum(namespace["Mine"])

    first = checksum()
    assert checksum(name=2) == first
    assert first not in [checksum(**{part: 2}) for part in ("size", "scale", "cached", "body")]


def test_a_setting_that_an_older_script_declared_stays_its_own_beside_ours_of_that_name(registries, tmp_path):
    seen = []

    class Older(Strategy):
        method = Method("older", "Older", settings={"schedule": setting("linear", ""), "centre": setting(0.5, "")})

        def begin(self, lesson):
            seen.append((self.config.schedule, self.config.centre, lesson.head.mean))

    flags = QUICK | dict(strategy="older", schedule="steps", split="karpathy", epochs=1, out=tmp_path)
    assert ratt.main(as_flags(flags)) == 0 and seen == [("steps", 0.5, None)]
    assert configure(strategy="older", dataset="coco", preset="small").added[1] == ("centre", 0.5)
    registries()
    assert ratt.load(tmp_path).tasks == ["all"]


def test_a_setting_named_like_a_commands_flag_keeps_the_name(no_report, tmp_path):
    seen = []
    names = ["fresh", "part", "sweep", "plain", "against"]

    class Older(Strategy):
        method = Method("older", "Older", settings={name: setting(1, "") for name in names})

        def begin(self, lesson):
            seen.append([getattr(self.config, name) for name in names])

    flags = QUICK | dict(split="karpathy", epochs=1, fresh=2, sweep=3)
    run = as_flags(flags | dict(strategy="older", out=tmp_path / "run"))
    assert ratt.main(run) == ratt.main(run) == 0 and seen == [[2, 1, 3, 1, 1]]
    assert ratt.main([*run, "--ratt-fresh"]) == 0 and (tmp_path / "run.old1").is_dir()
    assert ratt.main(["grid", "--run=--strategy older --part 4", *as_flags(flags | dict(out=tmp_path / "grid"))]) == 0
    assert seen[-1] == [2, 4, 3, 1, 1]


def test_memory_comes_back_in_its_own_types_and_arrays_are_refilled_in_place():
    held = np.zeros(2)
    memory = {"shape": torch.Size([2]), "counts": Counter(a=1), "pair": (np.ones(2), torch.float16)}
    back = refilled({"pair": (held, None)}, stored(memory))
    assert str(back) == str(memory) and back["pair"][0] is held and held.tolist() == [1, 1]


def test_fresh_sets_nothing_aside_for_a_misspelt_strategy_and_fit_takes_numpys_numbers(tmp_path):
    assert ratt.fit(tmp_path / "run", **QUICK | dict(epochs=np.int64(1)))["config"]["epochs"] == 1
    assert ratt.main(["--strategy", "fy", "--fresh", "--out", str(tmp_path / "run")]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_our_own_methods_have_no_checksum_and_a_grid_starts_afresh_too(no_report, tmp_path):
    words = ["grid", "--run=--strategy ewc", *as_flags(QUICK | dict(epochs=1, out=tmp_path))]
    assert ratt.main(words) == ratt.main([*words, "--fresh"]) == 0
    assert [read(path)["code"] for path in tmp_path.glob("*/run.json")] == ["", ""]


@pytest.mark.parametrize("bases", [(RATT, Replay), (RATTPlus, Replay), (LwF, Replay), (EWC, Replay), (Replay, EWC)])
@pytest.mark.parametrize("decoder", ["lstm", "scn-lstm"])
def test_a_method_with_replay_trains_each_task_on_its_own_words(bases, decoder, monkeypatch):
    """With λ = 0, the loss of each source's batch is that of the weights which caption its task."""
    monkeypatch.setattr("tagger.MOST_EPOCHS", 1)
    strategies.STRATEGIES["mixed"] = type("Mixed", bases, {})
    model, trainer = second_lesson(strategy="mixed", decoder=decoder, lambda_=0, masks="soft")
    lesson = trainer.lesson
    assert len(lesson.sources) == 2
    trainer.epoch(0, trainer.step)
    trainer.publish()
    for number, source in enumerate(lesson.sources):
        batch = source.examples.unpack(*source.examples.pack(np.arange(9), number, step=1, last=1))
        expected = ratt.word_loss(model.decoder.logits(model.view(source.head), batch), batch)
        torch.testing.assert_close(model.strategy.loss(lesson, batch), expected)
    if EWC in bases:
        before = model.strategy.recall(lesson)["classifier"]
        model.strategy.end(lesson, model.weights)
        gained = (model.strategy.recall(lesson)["classifier"] > before).any(1)
        assert gained.nonzero()[:, 0].tolist() == lesson.within[0]["word"].tolist()


@pytest.mark.parametrize("where", ["lesson", "shared"])
def test_changes_to_the_weights_in_end_are_kept(where, tmp_path):
    class Zeroing(Strategy):
        method = Method("zeroing", "Zeroing")

        def end(self, lesson, weights):
            (lesson.weights if where == "lesson" else weights)["recurrent"].detach()[0] = 0

    train.run(configure(**QUICK | dict(strategy="zeroing", epochs=1)), tmp_path)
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
    whole, broken = (torch.load(tmp_path / name / "checkpoint.pt")["model"]["memory"] for name in ("whole", "broken"))
    assert str(whole) == str(broken)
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

    strategies.STRATEGIES["ft"] = Idle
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

    monkeypatch.setattr(train, "merit", lambda point, config: -point["epoch"])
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


EXAMPLES = {"si": dict(strategy="si", strength=1), "der": dict(strategy="der++"), "packnet": dict(strategy="packnet")}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.whole
def test_each_example_forgets_less_than_fine_tuning_and_is_reported_without_its_file(
    name, example, registries, trained, tmp_path
):
    example(name)
    sizes = dict(epochs=5, batch=48, embedding=24, hidden=48)
    folders = [trained(strategy="ft", **sizes), trained(**EXAMPLES[name] | sizes)]
    registries()
    ft, own = map(compare.Run, folders)
    assert own.final("Bleu_4")[:2].sum() > ft.final("Bleu_4")[:2].sum() + 0.1
    if name == "packnet":
        assert own.points_lost()[:2].tolist() == [0, 0]
    if name == "si":
        assert [line.split()[0] for line in report.write(folders, tmp_path).splitlines()[1:3]] == ["FT", "SI"]
        page = (tmp_path / "index.html").read_text("utf-8")
        assert not any(text in page for text in ("RATT on", "not tested", "--lambda", "SI, damping"))
        assert "--strength 1" in page and len(ratt.load(folders[1]).caption(toy.folder() / "test2014")) == 12


def test_der_looks_up_the_logits_that_each_stored_caption_had(example, machine):
    example("der")
    model, trainer = second_lesson(strategy="der++", beta=0, **machine)
    examples = trainer.lesson.sources[1].examples
    batch = examples.unpack(*examples.pack(np.array([31, 2, 77, 14, 60]), source=1))
    assert model.strategy.loss(trainer.lesson, batch) < 1e-4
    assert model.strategy.loss(trainer.lesson, batch._replace(captions=batch.captions.flip(0))) > 1e-3


@pytest.mark.whole
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_resumes_to_the_same_results(name, example, trained, tmp_path, monkeypatch):
    example(name)
    assert stopped_at_every_save(EXAMPLES[name], tmp_path, monkeypatch) == (15 if name == "packnet" else 9)
    assert outcome(tmp_path) == outcome(trained(**EXAMPLES[name]))


@pytest.mark.whole
@pytest.mark.parametrize("name", [*EXAMPLES, "transformer"])
def test_each_example_runs_away_from_the_checkout_against_the_package(name, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/ratt_captioning").symlink_to(ROOT)
    (tmp_path / "mine.py").write_text((ROOT / "examples" / f"{name}.py").read_text("utf-8"), "utf-8")
    flags = as_flags(QUICK | EXAMPLES.get(name, dict(decoder=name)) | dict(epochs=1, out="run"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "mine.py", *flags], cwd=tmp_path, env=environment, check=True)
    assert read(tmp_path / "run/run.json")["code"]


def test_the_manual_lists_every_hook_and_every_name_that_users_are_offered():
    page = (ROOT / "docs/hooks.md").read_text("utf-8")
    hooks = [name for name in vars(Strategy) if not name.startswith("_")]
    assert [name for name in [*hooks, *api.__all__] if f"`{name}" not in page] == []
