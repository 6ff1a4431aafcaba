"""--recipe authors against the numbers that the authors' own code gives (github.com/delchiaro/RATT, commit fb16703).

authors_steps.json is a made-up case, computed in float64 with nothing random: every epoch takes the batches in the
listed order, each task goes on from the last step of the one before, and EWC's targets are the likeliest words.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import QUICK, read, start
from plain import ewc_penalty, lstm_outputs

import strategies
import train
from data import START, Tokens
from fast import Hardware
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.commands.run import train_run
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import configure
from ratt_captioning.storage.folder import RunFolder
from train import TaskData

TOLERANCE = 1e-4
GIVEN = Path(os.environ.get("RATT_DATA", "/no such folder"), "authors", "steps.json")
CASE = read(GIVEN if GIVEN.exists() else Path(__file__).with_name("authors_steps.json"))
OUR_NAMES = {
    "image.weight": "image",
    "image.bias": "image_bias",
    "embedding": "embed",
    "lstm.weight_ih": "input",
    "lstm.weight_hh": "recurrent",
    "lstm.bias_ih": "input_bias",
    "lstm.bias_hh": "recurrent_bias",
    "classifier.weight": "classifier",
    "classifier.bias": "classifier_bias",
}


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def laid_out(theirs, model):
    """The file's weights in the model's shapes and order of words. A word that the file does not list has 0."""
    ours = {}
    for name, values in theirs.items():
        like = model.weights[OUR_NAMES[name]]
        if isinstance(values, dict):
            zero = np.zeros_like(next(iter(values.values()))).tolist()
            values = [values.get(word, zero) for word in model.names["word"]]
        ours[OUR_NAMES[name]] = torch.tensor(values, dtype=torch.float64).view_as(like)
    return ours


def attention(theirs):
    return torch.tensor(theirs["input"] + theirs["hidden"])


def as_task(number, task):
    """What `train.prepare` reads of a task, and the captions' numbers in each of its batches."""
    captions = [caption for batch in task["batches"] for caption in batch["captions"]]
    words = task["vocabulary"]
    ids = np.array([words.index(word) for caption in captions for word in caption])
    tokens = Tokens(words, ids, np.array([len(caption) for caption in captions]), np.arange(len(captions)))
    features = torch.tensor([row for batch in task["batches"] for row in batch["features"]])
    part = SimpleNamespace(tokens=tokens, features=features, captions=[[""] for _ in captions])
    ends = np.cumsum([len(batch["captions"]) for batch in task["batches"]])
    return SimpleNamespace(name=str(number), vocabulary=words, train=part), np.split(tokens.images, ends[:-1])


def model_of(strategy, monkeypatch):
    """A model that starts from the file's weights in place of random ones."""
    settings = CASE["settings"]
    flags = {"lambda_" if name == "lambda" else name: value for name, value in settings.get(strategy, {}).items()}
    flags = {name: value for name, value in flags.items() if name in ("lambda_", "temperature", "s_max")}
    flags |= dict(embedding=settings["embedding"], hidden=settings["hidden"], lr=settings["adam"]["lr"])
    config = configure(strategy=strategy, recipe="authors", **flags)
    model = Captioner(config, Hardware(torch.device("cpu"), torch.float64), settings["features"])
    draw = model.decoder.draw

    def given_weights(words, tags):
        return laid_out(CASE["start"]["weights"], SimpleNamespace(weights=draw(words, tags), names=model.names))

    def given_attention(earlier, weights, picks):
        return {"attention": attention(CASE["start"]["attention"][len(earlier)]).requires_grad_()}

    monkeypatch.setattr(model.decoder, "draw", given_weights)
    if strategy == "ratt":
        monkeypatch.setattr(model.strategy, "new_own", given_attention)
    if strategy == "ewc":
        monkeypatch.setattr(model.strategy, "sample", lambda log_p: log_p.argmax(1, keepdim=True))
    return model


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("strategy", ["ft", "ewc", "lwf", "ratt"])
def test_every_loss_and_weight_equals_the_authors(strategy, monkeypatch, float64):
    model = model_of(strategy, monkeypatch)
    for number, (given, expected) in enumerate(zip(CASE["tasks"], CASE["results"][strategy], strict=True)):
        task, batches = as_task(number, given)
        monkeypatch.setattr(strategies.AuthorsExamples, "shuffled", lambda *_, listed=batches: listed)
        trainer = train.Trainer(model, train.prepare(model, [task]))
        lesson, losses = trainer.lesson, []
        for _ in range(CASE["settings"]["epochs"]):
            for place, captions in enumerate(batches):
                # EWC trains on its penalty's gradient, and never computes the penalty itself.
                penalty = ewc_penalty(model.strategy, lesson).item() if strategy == "ewc" else 0
                packed = lesson.sources[0].examples.pack(captions, step=place, last=len(batches) - 1)
                losses.append(trainer.step(*packed).item() + penalty)
        trainer.write_back()
        model.strategy.end(lesson, model.weights)

        assert_close(losses, expected["losses"])
        assert_close(model.weights, laid_out(expected["weights"], model))
        if strategy == "ratt":
            assert_close(lesson.head.own["attention"].detach(), attention(expected["attention"]))
        if strategy == "ewc" and number:
            assert_close(
                {name: model.strategy.memory[name] for name in model.weights}, laid_out(expected["fisher"], model)
            )


def test_decoding_reads_the_image_steps_best_word_in_place_of_the_start_token():
    model, [task, *_] = start(recipe="authors", strategy="ft")
    member = model.member(train.prepare(model, [task]).head, task.val.features[:1])
    w, decoder = member.weights, model.decoder
    w["classifier_bias"][7] = 99
    logits, _ = decoder.step(w, decoder.start(w, member.features, member.tags), torch.tensor([START]))
    torch.testing.assert_close(logits, decoder.classify(w, lstm_outputs(w, member.features[0], [7])))
    assert [configure(recipe="authors", dataset=name).max_words for name in ("coco", "flickr30k")] == [24, 38]


def test_their_bleu_on_five_references_picks_the_epoch_and_gives_forgetting(tmp_path, monkeypatch):
    _, [task, *_] = start()
    task.val.images = [task.val.images[0]._replace(captions=["a"] * 5 + ["a red bar stands"])]
    assert [round(task.paper_bleu_4(task.val, ["a red bar stands"], recipe)) for recipe in ("ours", "authors")] == [
        1,
        0,
    ]

    calls = iter(range(999, 0, -1))  # their BLEU-4 falls with each call, while the usual one rises
    monkeypatch.setattr(TaskData, "paper_bleu_4", lambda *_: next(calls) / 1000)
    results = train_run(configure(**QUICK, recipe="authors", strategy="ft"), tmp_path)
    theirs = np.array(results["test"]["Bleu_4_paper"])
    assert results["best_epochs"] == [1, 1, 1]
    run = Run(tmp_path)
    run.results["test"]["Bleu_4"][0][0] = 0.5  # a task that was not learned at all has no forgetting
    assert run.forgetting()[0] == pytest.approx(100 * (1 - theirs[2, 0] / theirs[0, 0]))


def test_ewcs_running_gradient_comes_from_the_last_step_and_not_from_the_best_epoch(tmp_path, monkeypatch):
    last, stepped = [], strategies.AuthorsEWC.stepped

    def noting(self, lesson):
        last[:] = [lesson.weights["recurrent"].grad.clone()]
        stepped(self, lesson)

    monkeypatch.setattr(strategies.AuthorsEWC, "stepped", noting)
    monkeypatch.setattr(train, "current_task_bleu", lambda point: -point["epoch"])
    train_run(configure(**QUICK, recipe="authors", strategy="ewc", split="karpathy"), tmp_path)
    assert torch.equal(RunFolder(tmp_path).load("checkpoint.pt", "cpu")["model"]["memory"]["G recurrent"], last[0])
