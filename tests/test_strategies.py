"""Each method against values worked out by hand, and the claim that RATT does not forget."""

import math

import numpy as np
import plain
import pytest
import torch
from helpers import logits_after_each_task, outcome, pairs, second_lesson, some_batch, start
from plain import ewc_penalty

import models
import strategies
import train
from config import PAPER_DECODERS
from data import SPECIALS
from fast import Replayed, choose
from models import word_loss
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.captioning.guesser import TaskGuesser
from ratt_captioning.settings import configure
from ratt_captioning.training.scorecard import warn_if_starved

EXACT = [
    dict(strategy="ratt"),
    dict(strategy="ratt+", first_share=0.6),
    dict(strategy="ratt+", first_share=1),
    dict(strategy="ratt+", first_share=0.6, own_form="rounded"),
]


@pytest.mark.parametrize("decoder, flags", pairs(PAPER_DECODERS, EXACT))
def test_old_task_logits_do_not_move_by_a_bit(flags, decoder, machine, monkeypatch):
    monkeypatch.setattr(models, "TAGGER_EPOCHS", 2)
    first, second, third = logits_after_each_task(decoder=decoder, clip=1, dropout=0.1, **flags | machine)
    assert torch.equal(first[0], second[0]) and torch.equal(first[0], third[0]) and torch.equal(second[1], third[1])


@pytest.mark.parametrize(
    "flags",
    [
        dict(strategy="ft"),
        dict(masks="soft", s_max=5),
        dict(mask_layers="lstm+classifier"),
        dict(mask_layers="lstm+embedding"),
    ],
    ids=str,
)
def test_old_task_logits_move_without_all_the_hard_masks(flags):
    first, _, third = logits_after_each_task(**flags)
    assert not torch.equal(first[0], third[0])


@pytest.mark.parametrize(
    "strategy, first, second, warning",
    [
        ("ratt", 98, 100, ""),
        ("ratt", 99, 100, "took only 1 new units of 100, with 1 free, so it may have learned little; try a higher"),
        ("ratt", 30, 30, "took only 0 new units of 100, with 70 free, so it may have learned little; try a lower"),
        ("ratt+", 100, 100, ""),
    ],
)
def test_a_task_that_takes_almost_no_new_units_is_warned_of(strategy, first, second, warning, capsys):
    model = Captioner(configure(strategy=strategy, embedding=40, hidden=60), choose("cpu"), 3)
    for name, opened in (("old", first), ("new", second)):
        model.add_head(name, SPECIALS, []).own["attention"] = opened - 0.5 - torch.arange(100)
    warn_if_starved(model)
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)


@pytest.mark.parametrize("dataset, warned", [("table", True), ("coco", False)])
def test_a_tables_task_needs_more_new_units(dataset, warned, capsys):
    config = configure(dataset=dataset, data="d", preset="paper", strategy="ratt", embedding=40, hidden=60)
    model = Captioner(config, choose("cpu"), 3)
    head = model.add_head("only", SPECIALS, [])
    head.own["attention"] = 5.5 - torch.arange(100)
    warn_if_starved(model)
    assert ("took only 6 new units" in capsys.readouterr().err) == warned


def test_finished_soft_masks_have_the_steepness_s_max():
    model = Captioner(configure(masks="soft", s_max=50, embedding=1, hidden=2), choose("cpu"), 3)
    head = model.add_head("task", SPECIALS, [])
    head.own["attention"] = torch.tensor([0.02, -0.04, 0.0])
    masks = model.strategy.units(head)
    assert [*masks["x"], *masks["h"]] == pytest.approx([0.7310586, 0.1192029, 0.5])  # σ(1), σ(−2), σ(0)


@pytest.mark.parametrize(
    "tokens, masks, used", [(4, [0, 0.02, 0.3, 0.7], [0, 1, 1, 1]), (3, [0, 0, 0, 1], [0, 0, 0, 1])]
)
def test_hard_masks_close_the_smallest_and_keep_the_other_values_but_in_older_runs(tokens, masks, used):
    model = Captioner(configure(embedding=1, hidden=4, tokens=tokens), choose("cpu"), 3)
    head = model.add_head("only", SPECIALS, [])
    head.own["attention"] = torch.tensor([0.9, 0.005, 0.02, 0.3, 0.7]).logit() / 400
    assert model.strategy.units(head)["h"].tolist() == pytest.approx(masks, rel=1e-4, abs=0)
    assert model.strategy.used([head])["h"].tolist() == used


def test_attention_starts_at_the_logit_of_0_6_plus_noise():
    model, _ = start(hidden=8000)
    torch.manual_seed(0)
    attention = model.strategy.new_own([], {}, {})["attention"].detach()
    assert (attention.mean().item(), attention.std().item()) == pytest.approx((0.405, 1), abs=0.04)


def test_gradient_mask_by_hand():
    mask = strategies.gradient_mask(torch.tensor([1.0, 0.25]), torch.tensor([0.0, 0.5, 1.0]))
    assert mask.tolist() == [[1, 0.5, 0], [1, 0.75, 0.75]]


def test_annealing_runs_from_the_inverse_of_s_max_to_s_max_in_each_epoch():
    model, trainer = second_lesson(s_max=4, batch=300)
    seen = []

    def step(shape, data):
        loss = trainer.step(shape, data)
        seen.append(model.strategy.s.item())
        return loss

    for epoch in range(2):
        trainer.epoch(epoch, step)
    assert seen == [0.25, 2.125, 4] * 2


def test_an_epoch_of_one_step_trains_with_the_masks_that_evaluation_uses():
    model, _ = second_lesson(s_max=4, batch=9999)
    assert model.strategy.s == 4


def test_compensation_by_hand():
    factor = strategies.compensation(torch.tensor([0.0, 0.5, -30.0]), torch.tensor(2.0), 400)
    expected = [200, 200 * 2.5430806 / 2.1276260, 200 * (math.cosh(50) + 1) / (math.cosh(30) + 1)]
    assert factor.tolist() == pytest.approx(expected, rel=1e-5)


def test_penalty_by_hand():
    assert torch.tensor([0.9, 0.5, 0.2]) @ strategies.price(torch.tensor([1.0, 0.0, 0.5])) == pytest.approx(0.6 / 1.5)
    assert strategies.price(torch.ones(3)).tolist() == [0, 0, 0]


def test_ratt_step_applies_the_penalty_the_compensation_and_the_gradient_masks():
    model, trainer = second_lesson(lambda_=3, s_max=5)
    lesson, (old, new) = trainer.lesson, model.heads
    batch = some_batch(lesson)._replace(progress=torch.tensor(0.5))
    attention, s = new.own["attention"], (5 + 1 / 5) / 2
    a_x, a_h = (s * attention).sigmoid().split([16, 24])
    used_x, used_h = ((5 * old.own["attention"]).sigmoid() >= 0.01).float().split([16, 24])
    captions = word_loss(model.decoder.logits(model.decoder.fold(lesson.weights, {"x": a_x, "h": a_h}), batch), batch)
    expected = captions + 3 * sum((a * (1 - u)).sum() / (1 - u).sum() for a, u in ((a_x, used_x), (a_h, used_h)))
    *raw, raw_attention = torch.autograd.grad(expected, trainer.parameters)

    loss = model.strategy.loss(lesson, batch)
    loss.backward()
    model.strategy.adjust(lesson, batch)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        attention.grad, raw_attention * 5 * ((s * attention).cosh() + 1) / (s * (attention.cosh() + 1))
    )
    used_words = torch.tensor([float(word in old.vocabulary) for word in new.vocabulary])
    frozen = {
        "embed": used_words.outer(used_x), "classifier": used_words.outer(used_h),
        "classifier_bias": used_words[:, None], "input": used_h.outer(used_x), "recurrent": used_h.outer(used_h),
        "image": used_x[:, None], "image_bias": used_x[:, None],
        "input_bias": used_h[:, None], "recurrent_bias": used_h[:, None],
    }  # fmt: skip
    for (name, weight), gradient in zip(lesson.weights.items(), raw, strict=True):
        torch.testing.assert_close(weight.grad, gradient * (1 - frozen[name]))


@pytest.mark.parametrize("decoder, masks", pairs(["lstm", "lstm-rt2", "scn-lstm"], ["soft", "hard"]))
def test_leaving_out_closed_units_changes_no_loss_gradient_step_or_caption(decoder, masks, monkeypatch):
    monkeypatch.setattr(models, "TAGGER_EPOCHS", 2)
    model, trainer = second_lesson(decoder=decoder, masks=masks, embedding=40, hidden=50, factors=36, lr=1e-3)
    lesson, examples = trainer.lesson, trainer.lesson.sources[0].examples
    for attention in model.strategy.by_kind(lesson.head.own["attention"].data).values():
        attention[..., 1::3] = attention[..., 2::3] = -3  # closed
        attention[..., 4] = -0.05  # nearly closed: its gradient is tiny until eq. 14 scales it up
    before, found = trainer.snapshot(), []
    opened = model.decoder.open_units(model.strategy.units(lesson.head))
    assert set(opened) == set(model.decoder.units) and all(len(kept) <= 32 for kept in opened.values())
    for _ in ("open units", "all units"):
        trainer = train.Trainer(model, lesson)
        trainer.restore(before)
        loss = model.strategy.loss(lesson, examples.batch(np.arange(20))._replace(progress=torch.tensor(0.9)))
        slopes = torch.autograd.grad(loss, trainer.parameters)
        for step in range(4):
            trainer.step(*examples.pack(np.arange(20) + 20 * step, step, 3))
        trainer.write_back()
        found.append((loss, slopes, trainer.snapshot(), model.caption(lesson.head, examples.features[:20], 2)))
        monkeypatch.setattr(model.decoder, "open_units", lambda masks: {})
    (*ours, our_captions), (*full, captions) = found
    torch.testing.assert_close(ours[:2], full[:2], rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(ours[1][-1], full[1][-1], rtol=1e-2, atol=1e-20)
    torch.testing.assert_close(ours[2], full[2], rtol=0, atol=5e-5)
    assert our_captions == captions


@pytest.mark.parametrize(
    "layers, protected",
    [
        ("lstm", "recurrent recurrent_bias"),
        ("lstm+classifier", "recurrent recurrent_bias classifier classifier_bias"),
        ("lstm+embedding", "recurrent recurrent_bias image image_bias embed input input_bias"),
    ],
)
def test_each_ablation_protects_its_layers(layers, protected):
    model, _ = second_lesson(mask_layers=layers)
    assert set(model.strategy.protection) == set(protected.split())
    assert ("x" in model.strategy.units(model.heads[0])) == ("embedding" in layers)


@pytest.mark.parametrize("decoder", ["lstm", "scn-lstm"])
def test_fisher_equals_a_loop_over_single_captions(decoder, machine, monkeypatch):
    monkeypatch.setattr(
        strategies.EWC, "sample", staticmethod(lambda log_p: torch.full_like(log_p[:, :1], 5, dtype=torch.long))
    )
    model, trainer = second_lesson(strategy="ewc", decoder=decoder, **machine)
    weights, examples, captions = trainer.lesson.weights, trainer.lesson.sources[0].examples, np.arange(6) * 7
    expected = [0] * len(weights)
    for caption in captions:
        image, words = (
            examples.images[caption],
            examples.stream[examples.starts[caption] :][: examples.steps[caption]],
        )
        logits = plain.step_by_step(
            decoder, weights, examples.features[image].float(), examples.tags[image].float(), words
        )
        slopes = torch.autograd.grad(logits.log_softmax(1)[:, 5].sum(), list(weights.values()))
        expected = [total + slope**2 / len(captions) for total, slope in zip(expected, slopes, strict=True)]
    for ours, theirs in zip(model.strategy.fisher(weights, examples, captions).values(), expected, strict=True):
        assert (ours - theirs).norm() < (1e-4 if machine["precision"] == "fp32" else 0.08) * theirs.norm()


def test_fisher_targets_are_drawn_from_the_model():
    torch.manual_seed(0)
    drawn = strategies.EWC.sample(torch.tensor([0.2, 0.0, 0.7, 0.1]).log().expand(20_000, 4))
    assert (drawn.flatten().bincount() / 20_000).tolist() == pytest.approx([0.2, 0, 0.7, 0.1], abs=0.01)


def test_ewc_pulls_old_weights_back_and_leaves_new_words_alone():
    model, trainer = second_lesson(strategy="ewc", lambda_=7)
    lesson, (old, new) = trainer.lesson, model.heads
    for weight in lesson.weights.values():
        weight.data += 0.5
        weight.grad = torch.zeros_like(weight)
    model.strategy.adjust(lesson, some_batch(lesson))
    fisher = model.strategy.memory["recurrent"]
    assert fisher.min() > 0
    torch.testing.assert_close(lesson.weights["recurrent"].grad, 7 * fisher * 0.5, rtol=1e-4, atol=0)
    slopes = torch.autograd.grad(ewc_penalty(model.strategy, lesson), trainer.parameters)
    torch.testing.assert_close([weight.grad for weight in trainer.parameters], slopes)
    for name in ("embed", "classifier", "classifier_bias"):
        pulled = {word for word, row in zip(new.vocabulary, lesson.weights[name].grad, strict=True) if row.any()}
        assert "the" in pulled and pulled <= set(old.vocabulary) and "sky" in set(new.vocabulary) - pulled


def test_fisher_is_summed_over_finished_tasks(monkeypatch):
    monkeypatch.setattr(
        strategies.EWC, "fisher", lambda self, weights, *_: {n: torch.ones_like(w) for n, w in weights.items()}
    )
    model, trainer = second_lesson(strategy="ewc")
    model.strategy.end(trainer.lesson, model.weights)
    by_word = dict(zip(model.names["word"], model.strategy.memory["embed"][:, 0].tolist(), strict=True))
    assert (by_word["floor"], by_word["the"], by_word["sky"]) == (1, 2, 1)


def test_ewc_with_lambda_0_equals_fine_tuning(trained):
    assert outcome(trained(strategy="ewc", lambda_=0)) == outcome(trained(strategy="ft"))
    assert outcome(trained(strategy="ewc"))[2] != outcome(trained(strategy="ft"))[2]


@pytest.mark.parametrize("temperature", [1, 2])
def test_lwf_gradient_is_zero_while_student_equals_teacher(temperature):
    def gradients(lambda_, shift):
        model, trainer = second_lesson(strategy="lwf", lambda_=lambda_, temperature=temperature)
        trainer.lesson.weights["recurrent"].data += shift
        loss = model.strategy.loss(trainer.lesson, some_batch(trainer.lesson))
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trainer.parameters)])

    assert (gradients(1, 0) - gradients(0, 0)).abs().max() < 1e-6
    assert (gradients(1, 0.3) - gradients(0, 0.3)).abs().max() > 1e-4


def test_lwf_loss_and_gradients_equal_equation_4_and_old_embeddings_are_frozen():
    model, trainer = second_lesson(strategy="lwf", lambda_=3, temperature=2)
    lesson, (old, new), teacher = trainer.lesson, model.heads, model.weights
    trainer.epoch(0, trainer.step)
    trainer.write_back()
    student, examples = {n: w.requires_grad_() for n, w in model.weights.items()}, lesson.sources[0].examples
    assert torch.equal(student["embed"][old.picks["word"]], teacher["embed"][old.picks["word"]])
    assert not torch.equal(student["embed"], teacher["embed"])

    own = torch.from_numpy(examples.stream[: examples.steps[0] + 1]).long()
    ours, theirs = (
        plain.step_by_step("lstm", w, examples.features[0].float(), None, new.picks["word"][own[:-1]])
        for w in (student, teacher | {"embed": student["embed"].detach()})
    )
    soft = (theirs[:, old.picks["word"]] / 2).softmax(1) * (ours[:, old.picks["word"]] / 2).log_softmax(1)
    expected = torch.nn.functional.cross_entropy(ours[:, new.picks["word"]], own[1:]) - 3 * soft.sum(1).mean()
    loss = model.strategy.loss(lesson, some_batch(lesson, 1))
    torch.testing.assert_close(loss, expected)
    wanted = dict(zip(student, torch.autograd.grad(expected, list(student.values())), strict=True))
    found = dict(zip(lesson.weights, torch.autograd.grad(loss, trainer.parameters), strict=True))
    torch.testing.assert_close(found, model.decoder.cut(wanted, lesson.picks))


@pytest.mark.parametrize("strategy", ["ft", "ewc", "lwf", "ratt", "ratt+", "replay"])
def test_a_step_replayed_as_a_cuda_graph_equals_the_step_itself(strategy):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    found = []
    for wrap in (Replayed, lambda step: step):
        _, trainer = second_lesson(strategy=strategy, device="cuda", batch=48)
        step = wrap(trainer.step)
        found.append(([trainer.epoch(epoch, step) for epoch in range(2)], trainer.snapshot()))
    torch.testing.assert_close(*found)


def test_replay_stores_its_quota_and_interleaves_it():
    model, trainer = second_lesson(strategy="replay", memory=10, batch=25, rehearsals=2)
    features, captions = model.strategy.memory["blocks"]
    assert len(features) == len(captions) == 10
    first = start()[1][0].train
    assert all(
        torch.equal(x, first.features[first.captions.index(own)]) for x, own in zip(features, captions, strict=True)
    )
    order = []
    trainer.epoch(0, lambda shape, data: order.append(shape.source) or torch.zeros(()))
    assert order.count(1) == 2 * 10 * 5 / 25 and order not in (sorted(order), sorted(order, reverse=True))


@pytest.mark.parametrize("preset, words, width", [("small", 1000, 320), ("small", 1000, 2048), ("paper", 2500, 2048)])
def test_ratt_plus_adds_at_most_5_percent_a_task(preset, words, width):
    model = Captioner(configure(strategy="ratt+", preset=preset), choose("cpu"), width)
    for task in range(4):
        head = model.add_head(str(task), [*SPECIALS, *map(str, range(task * 300, task * 300 + words))], [])
        share = sum(w.numel() for w in head.own.values()) / sum(w.numel() for w in model.weights.values())
        assert 0.04 * bool(task) <= share <= 0.05


def test_task_guesser_learned_task_by_task_equals_one_fitted_on_all_data():
    rng = np.random.default_rng(0)
    classes = [rng.normal(size=(n, 6)) @ rng.normal(size=(6, 6)) + rng.normal(size=6) for n in (40, 25, 5000)]
    guesser = TaskGuesser.empty(6, torch.device("cpu"))
    for features in classes:
        guesser.add(torch.from_numpy(features), torch.from_numpy(features))
        guesser.probabilities(torch.zeros(1, 6))
    pooled = np.cov(np.concatenate([x - x.mean(0) for x in classes]).T, bias=True)
    pooled = (1 - guesser.SHRINKAGE) * pooled + guesser.SHRINKAGE * np.trace(pooled) / 6 * np.eye(6)
    points = rng.normal(size=(20, 6)) * 3
    gaps = [points - x.mean(0) for x in classes]
    density = np.array(
        [len(x) * np.exp(-((g @ np.linalg.inv(pooled)) * g).sum(1) / 2) for x, g in zip(classes, gaps, strict=True)]
    )
    np.testing.assert_allclose(guesser.probabilities(torch.from_numpy(points)), (density / density.sum(0)).T, atol=1e-4)
    assert sum(x.numel() for x in guesser.sums.values()) == 3 + 3 * 6 + 6 * 6


def test_a_step_equals_one_by_torchs_adam():
    model, trainer = second_lesson(strategy="ft")
    lesson, copies = trainer.lesson, [w.requires_grad_() for w in trainer.snapshot()]
    optimizer, examples = torch.optim.Adam(copies, model.config.lr), lesson.sources[0].examples
    for captions in np.arange(60).reshape(3, -1):
        batch = examples.batch(captions)
        optimizer.zero_grad()
        word_loss(model.decoder.logits(dict(zip(lesson.weights, copies, strict=True)), batch), batch).backward()
        optimizer.step()
        trainer.step(*examples.pack(captions))
    torch.testing.assert_close(trainer.parameters, copies, atol=1e-4, rtol=0)


def test_clip_bounds_the_gradient_that_adam_sees():
    norms = []
    for clip in (0, 1e-3):
        _, trainer = second_lesson(strategy="ft", clip=clip)
        trainer.step(*trainer.lesson.sources[0].examples.pack(np.arange(8)))
        norms.append(float(torch.cat([m.flatten() for m in trainer.moments[0]]).norm()) / 0.1)
    assert norms[0] > 0.1 and norms[1] == pytest.approx(1e-3, rel=1e-3)


def test_ratt_plus_adds_its_low_rank_change_times_own_scale():
    model, trainer = second_lesson(strategy="ratt+", first_share=1, own_scale=7, budget=0.5)
    own, weights = trainer.lesson.head.own, trainer.lesson.weights
    own["image.up"].data.normal_()
    changed = model.strategy.personalise(weights, trainer.lesson.head)
    assert own["image.up"].numel()
    torch.testing.assert_close(changed["image"], weights["image"] + 7 * own["image.up"] @ own["image.down"])


def test_under_the_schedule_decay_the_rate_rises_for_a_tenth_of_a_task_and_then_falls_to_0():
    _, trainer = second_lesson(strategy="ft", schedule="decay", lr=0.01, epochs=2, batch=70)
    rates = []
    for epoch in range(2):  # of ten steps each
        trainer.epoch(epoch, lambda *_: rates.append(float(trainer.lr) / 0.01) or torch.zeros(()))
    assert rates == pytest.approx([0.25, 0.75, *((19.5 - step) / 18 for step in range(2, 20))])
    before = trainer.snapshot()[-1]
    trainer.step(*trainer.lesson.sources[0].examples.pack(np.arange(8)))
    assert (trainer.snapshot()[-1] - before).abs().max() == pytest.approx(
        0.01 * rates[-1], rel=1e-3
    )  # Adam's first step
