"""ratt+ with --own-form rounded."""

from types import SimpleNamespace

import pytest
import torch
from helpers import start

import ratt
import train
from data import SPECIALS
from fast import choose
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.methods import ratt_plus
from ratt_captioning.methods.ratt_plus import closest
from ratt_captioning.settings import configure, idle_settings

ROUNDED = dict(strategy="ratt+", own_form="rounded", first_share=1)


def test_a_change_is_rounded_to_four_levels_of_its_rows_size():
    change = torch.tensor([[3.0, -1.0, 1.0, -3.0, 0.1], [0.0, 0.0, 0.0, 0.0, 0.0]], requires_grad=True)
    step = 0.996 * (20.01 / 5) ** 0.5
    expected = torch.tensor([[1.5, -0.5, 0.5, -1.5, 0.5], [0, 0, 0, 0, 0]]) * step
    found = ratt_plus.rounded(change)
    torch.testing.assert_close(found, expected)
    (2 * found).sum().backward()
    assert torch.equal(change.grad, torch.full((2, 5), 2.0))


@pytest.mark.parametrize("shape", [(3, 8), (3, 7), (4, 3, 5), (2, 1)])
def test_packing_keeps_the_rounded_change_to_the_bit_at_four_weights_a_byte(shape):
    change = torch.randn(shape)
    levels, steps = ratt_plus.packed(change)
    assert levels.dtype == torch.uint8 and levels.shape == (*shape[:-1], (shape[-1] + 3) // 4)
    assert torch.equal(ratt_plus.unpacked(levels, steps)[..., : shape[-1]], ratt_plus.rounded(change))


def test_the_parent_is_the_earlier_task_with_most_of_the_words():
    model = Captioner(configure(**ROUNDED), choose("cpu"), 3)
    *earlier, new = (model.add_head(words, [*SPECIALS, *words], []) for words in ("abc", "abd", "axyz", "abq"))
    assert closest(new, earlier).name == "abd"


def learned(model, task):
    """The task's weights before its training, after it, and once its change is packed."""
    trainer = train.Trainer(model, train.prepare(model, [task]))
    head = trainer.lesson.head
    before = model.view(head)
    trainer.epoch(0, trainer.step)
    trainer.write_back()
    after = model.view(head)
    model.strategy.end(trainer.lesson, model.weights)
    return before, after, model.view(head)


def places_in_common(head, other):
    words = [place for place, word in enumerate(head.vocabulary) if word in other.vocabulary]
    tags = [place for place, tag in enumerate(head.tags) if tag in other.tags]
    return {"word": torch.tensor(words), "tag": torch.tensor(tags, dtype=torch.long)}


@pytest.mark.parametrize("decoder", ["lstm", "lstm-rt2", "scn-lstm"])
def test_a_task_starts_from_its_parents_weights_and_keeps_what_it_learned(decoder, monkeypatch):
    monkeypatch.setattr("models.TAGGER_EPOCHS", 1)
    monkeypatch.setattr(ratt_plus, "closest", lambda head, earlier: earlier[-1])
    model, tasks = start(**ROUNDED, decoder=decoder)
    (_, _, first), (_, trained, second), (begun, _, third) = (learned(model, task) for task in tasks)
    assert all(torch.equal(trained[name], second[name]) for name in second)
    assert not any(torch.equal(first[name], second[name]) for name in second.keys() - {"input_bias"})

    parent, child = model.heads[1:]
    ours, theirs = places_in_common(child, parent), places_in_common(parent, child)
    torch.testing.assert_close(model.decoder.cut(begun, ours), model.decoder.cut(second, theirs), rtol=0, atol=0)

    reopened = Captioner.from_saved(model.saved(), model.hardware)
    torch.testing.assert_close(reopened.view(reopened.heads[2]), third, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["rounded", "low-rank"])
@pytest.mark.parametrize("decoder", ["lstm", "transformer"])
def test_all_of_a_tasks_own_parameters_learn_whatever_its_parent(form, decoder, example, monkeypatch):
    example("transformer")
    monkeypatch.setattr(ratt_plus, "closest", lambda head, earlier: earlier[-1])
    model, tasks = start(**ROUNDED | dict(own_form=form, decoder=decoder, budget=0.5))
    for task in tasks:
        learned(model, task)
    assert [name for head in model.heads for name, w in head.own.items() if not w.any()] == []


def test_a_task_costs_under_8_percent_of_the_shared_weights_even_with_all_their_words():
    model = Captioner(configure(**ROUNDED, preset="small"), choose("cpu"), 2048)
    _, second = (model.add_head(name, [*SPECIALS, *map(str, range(1000))], []) for name in "ab")
    model.strategy.end(SimpleNamespace(head=second), model.weights)
    own, shared = (sum(w.nbytes for w in weights.values()) for weights in (second.own, model.weights))
    assert 1 / 16 < own / shared < 0.08


@pytest.mark.parametrize(
    "flags, form",
    [
        (dict(dataset="flickr30k", preset="small"), "rounded"),
        (dict(dataset="table", data="captions.csv"), "rounded"),
        (dict(dataset="table", data="captions.csv", own_form="low-rank"), "low-rank"),
        (dict(dataset="coco", encoder="boxes", preset="lite"), "low-rank"),
        (dict(), "low-rank"),
    ],
)
def test_it_is_the_default_for_photos(flags, form):
    config = configure(strategy="ratt+", **flags)
    assert config.own_form == form and ("budget" in idle_settings(config)) == (form == "rounded")


def test_help_gives_the_defaults_that_photos_get(capsys):
    with pytest.raises(SystemExit):
        ratt.main(["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "changes [rounded*]" in text and "for the first task [1*]" in text
