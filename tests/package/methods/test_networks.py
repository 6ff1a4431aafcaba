"""A user's own decoder, through examples/transformer.py, and the check that old tasks stay as they were."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    QUICK,
    ROOT,
    as_flags,
    blocks,
    logits_after_each_task,
    outcome,
    read,
    start,
    stopped_at_every_save,
    toy_rows,
    write_table,
)
from torch import nn

import fast
import ratt
import strategies
import train
from base import UserError
from data import UNKNOWN
from models import search
from ratt import Method, Network, Role
from ratt_captioning.datasets import toy
from ratt_captioning.reports.scores import Run

pytestmark = pytest.mark.usefixtures("no_meteor", "registries")
TRANSFORMER = dict(decoder="transformer", layers=1)


@pytest.fixture
def transformer(example):
    return example("transformer").Transformer


def test_teacher_forcing_and_decoding_give_the_modules_own_logits(transformer):
    model, tasks = start(**TRANSFORMER)
    lesson = train.prepare(model, tasks[:1])
    w, decoder, examples = lesson.weights, model.decoder, lesson.sources[0].examples
    batch = examples.batch(np.arange(9))
    words = batch.inputs[batch.rows == 8]  # the shortest caption
    expected = decoder.classify(w, decoder.network(w["embed"][words][None], batch.features[8:])[0])
    torch.testing.assert_close(decoder.logits(w, batch)[batch.rows == 8], expected)
    state = decoder.start(w, batch.features[8:], batch.tags[8:])
    for word, row in zip(words, expected, strict=True):
        logits, state = decoder.step(w, state, word[None])
        torch.testing.assert_close(logits[0], row)
    together = search([model.member(lesson.head, tasks[0].val.features[:4])], max_words=4, width=3)
    assert together == [search([model.member(lesson.head, x[None])], 4, 3)[0] for x in tasks[0].val.features[:4]]


@pytest.mark.parametrize(
    "flags", [dict(strategy="ratt"), dict(strategy="ratt+"), dict(strategy="ratt+", first_share=1)], ids=str
)
def test_a_transformers_old_logits_do_not_move_by_a_bit(flags, transformer, machine):
    first, second, third = logits_after_each_task(**TRANSFORMER | flags | machine, batch=400)
    assert torch.equal(first[0], second[0]) and torch.equal(first[0], third[0]) and torch.equal(second[1], third[1])


@pytest.mark.parametrize("strategy", ["ft", "joint", "ewc", "lwf", "ratt", "ratt+", "replay"])
def test_a_transformer_learns_under_every_strategy(strategy, transformer, trained):
    curves = read(trained(**TRANSFORMER, strategy=strategy, max_words=3) / "results.json")["curves"]
    losses = [point["parts"]["caption loss"] for point in curves]
    assert all(late < 0.99 * early for early, late in zip(losses[::2], losses[1::2], strict=True))


def test_its_runs_go_on_caption_and_are_reported_without_its_file(transformer, registries, tmp_path, capsys):
    tables = [write_table(tmp_path / f"{name}.csv", toy_rows([name])) for name in ("blocks", "curves")]
    ratt.fit(tmp_path / "a", **QUICK | TRANSFORMER, dataset="table", data=tables[0], encoder="pixels", preset="toy")
    with pytest.raises(UserError, match="trained with --layers 1, not 2"):
        ratt.fit(tmp_path / "b", from_=tmp_path / "a", data=tables[1], layers=2)
    ratt.fit(tmp_path / "b", from_=tmp_path / "a", data=tables[1], device="cpu")
    photos = toy.folder() / "test2014"
    before, after = (ratt.load(tmp_path / run).caption(photos, task="blocks", beam=2) for run in "ab")
    assert before == after
    registries()
    assert ratt.main(["report", str(tmp_path / "b"), "--out", str(tmp_path / "report")]) == 0
    assert ratt.main(["caption", str(tmp_path / "b"), str(photos)]) == 1
    assert "use the script that defines it" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.whole
def test_it_resumes_to_the_bit_and_trains_in_workers(transformer, trained, tmp_path, monkeypatch):
    flags = TRANSFORMER | dict(dropout=0.1)
    assert stopped_at_every_save(flags, tmp_path / "broken", monkeypatch) == 9
    assert outcome(tmp_path / "broken") == outcome(trained(**flags))
    words = ["grid", "--run=", "--seeds", "2", "--jobs", "2", *as_flags(QUICK | flags | dict(out=tmp_path / "runs"))]
    done = subprocess.run([sys.executable, ROOT / "examples/transformer.py", *words], capture_output=True, text=True)
    assert done.returncode == 0 and "2 workers" in done.stderr and "died" not in done.stderr
    assert len(list(tmp_path.glob("runs/*/results.json"))) == 2


def network(layer=nn.Identity, units=None, roles=None, frozen=None):
    """A decoder "own": up, a layer, down."""

    class Own(Network):
        method = Method("own", "Own")

        def __init__(self, config, feature_width):
            super().__init__()
            self.up, self.layer, self.down = nn.Linear(config.embedding, 40), layer(), nn.Linear(40, config.hidden)
            self.unused = nn.Parameter(torch.zeros(()))
            self.units, self.roles = units or {}, roles or {}
            if frozen is not None:
                nn.init.constant_(self.up.bias.requires_grad_(False), frozen)

        def forward(self, words, features):
            return self.down(self.layer(self.up(words)))

    return dict(decoder="own", epochs=1, max_words=3)


MASKED = dict(
    units={"inner": 40},
    roles={"up.weight": Role("inner", "x"), "up.bias": Role("inner", "one"), "down.weight": Role("h", "inner")},
)


class Normalised(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(40)

    def forward(self, x):
        return super().forward(x.mT).mT


@pytest.mark.parametrize(
    "options, cause",
    [
        ({}, "declares no `units` for RATT to mask"),
        (dict(layer=Normalised), "training changes its buffer layer.running_mean"),
        (dict(layer=lambda: nn.Softmax(1)), "depends on a later word"),
        (dict(layer=lambda: nn.Softmax(0)), "or on another caption"),
        (dict(roles={"nope": Role("a", "b")}), "`roles` names nope"),
        (MASKED | dict(units={"inner": 41}), "up.weight has 40 units"),
        (dict(units={"inner": 40}), "nothing would mask them"),
        (MASKED | dict(layer=lambda: nn.LayerNorm(40)), "learning 'curves' moved the logits of 'blocks'"),
    ],
)
def test_a_decoder_that_would_forget_or_go_wrong_in_silence_is_stopped_in_one_line(options, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        ratt.fit(tmp_path, **QUICK | network(**options))
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("strategy, options", [("ratt", MASKED), ("ratt+", {}), ("ewc", {})])
def test_a_weight_with_no_role_is_frozen_after_the_first_task_under_masks_alone(strategy, options, tmp_path):
    biases = []

    def note(row):
        saved = torch.load(tmp_path / "epoch.pt")
        biases.append(saved["parameters"][list(start(**flags)[0].decoder.roles).index("network.down.bias")])

    flags = network(**options) | dict(strategy=strategy)
    ratt.fit(tmp_path, note, **QUICK | flags)
    assert torch.equal(biases[0], biases[2]) == (strategy != "ewc")


def test_frozen_weights_are_not_stored_and_others_are_refused(tmp_path):
    ratt.fit(tmp_path, **QUICK | network(frozen=1), strategy="ft")
    assert "network.up.bias" not in torch.load(tmp_path / "checkpoint.pt")["model"]["weights"]
    assert ratt.load(tmp_path).tasks == ["blocks", "curves", "signs"]
    network(frozen=2)
    with pytest.raises(UserError, match="frozen weights"):
        ratt.load(tmp_path)


@pytest.mark.parametrize("strategy", ["ratt", "ratt+"])
def test_our_own_decoders_are_checked_too(strategy, tmp_path, monkeypatch):
    monkeypatch.setattr(strategies, "gradient_mask", lambda outputs, inputs: 1 + 0 * outputs.unsqueeze(-1))
    with pytest.raises(UserError, match="moved the logits of 'blocks'"):
        ratt.fit(tmp_path, **QUICK | dict(strategy=strategy, epochs=1))


def test_the_check_is_silent_when_a_run_goes_on_in_another_precision(tmp_path, monkeypatch):
    def stop_in_the_second_task(row):
        if row["task"] == "curves":
            raise KeyboardInterrupt

    flags = QUICK | dict(precision="auto", batch=400, max_words=3)
    monkeypatch.setattr(fast, "has_bf16", lambda device: False)
    with pytest.raises(KeyboardInterrupt):
        ratt.fit(tmp_path, stop_in_the_second_task, **flags)
    monkeypatch.setattr(fast, "has_bf16", lambda device: True)
    assert ratt.fit(tmp_path, **flags)["environment"]["precision"] == "bf16"


@pytest.mark.parametrize(
    "flags", [dict(strategy="ratt"), dict(strategy="ratt+"), dict(strategy="ratt+", own_form="rounded")]
)
def test_the_manuals_gru_learns_every_task_and_forgets_nothing(flags, tmp_path):
    exec(blocks("extending", "python")[1], {"__name__": "gru"})
    ratt.fit(tmp_path, **QUICK | flags | dict(decoder="gru", hidden=64, epochs=3, batch=48))
    run = Run(tmp_path)
    assert run.fresh("Bleu_1").min() > 0.4 and run.final("CIDEr").tolist() == run.fresh("CIDEr").tolist()


def test_a_large_module_reads_captions_in_groups_of_like_length_and_gives_the_same_logits(transformer):
    model, tasks = start(**TRANSFORMER)
    lesson = train.prepare(model, tasks[:1])
    batch = lesson.sources[0].examples.batch(np.arange(14) * 5)
    at_once = model.decoder.logits(lesson.weights, batch)
    shapes = []
    model.decoder.network.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    model.decoder.is_large = True
    torch.testing.assert_close(model.decoder.logits(lesson.weights, batch), at_once)
    assert [captions for captions, _ in shapes] == [4, 4, 4, 2] and shapes[-1][1] < shapes[0][1]


def test_own_tokens_that_a_task_never_had_do_not_swamp_its_validation_loss(transformer, monkeypatch):
    monkeypatch.setattr(transformer, "pieces", lambda self, caption: list(caption))
    model, [task, *_] = start(**TRANSFORMER)
    train.prepare(model, [task])
    model.weights["classifier_bias"][UNKNOWN] = -20  # as after training
    usual = train.validation_loss(model, task)
    for captions in task.val.captions:
        captions[:] = [caption + " @#%&@#%&@#%&" for caption in captions]
    assert usual != train.validation_loss(model, task) == pytest.approx(usual, rel=0.2)


def test_frozen_words_need_a_vocabulary(transformer, monkeypatch):
    monkeypatch.setattr(transformer, "word_weights", lambda self, pieces: {})
    with pytest.raises(UserError, match="`word_weights` and `vocabulary` go together"):
        start(**TRANSFORMER)
    monkeypatch.setattr(transformer, "vocabulary", ["a"])
    with pytest.raises(UserError, match="must return 'embed'"):
        start(**TRANSFORMER)


def test_a_network_that_asks_for_tags_is_refused(transformer, monkeypatch):
    monkeypatch.setattr(transformer, "method", transformer.method._replace(reads=("tags",)))
    with pytest.raises(UserError, match="is given no tags"):
        start(**TRANSFORMER)
