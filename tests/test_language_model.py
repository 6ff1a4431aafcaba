"""examples/language_model.py, with a tiny seeded model."""

import pytest
import torch
from helpers import QUICK, by_default, outcome, read, save_tiny_model, some_batch, start, stopped_at_every_save

import ratt
import train
from ratt_captioning.datasets import toy
from ratt_captioning.errors import UserError

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def registered(example, monkeypatch):
    monkeypatch.setattr("models.TAGGER_EPOCHS", 2)
    example("language_model")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "gpt2")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_training_and_cached_decoding_give_the_whole_models_logits_on_the_tasks_pieces(kind, tmp_path):
    model, tasks = start(**save_tiny_model(tmp_path, kind), strategy="ft")
    lesson = train.prepare(model, tasks[:1])
    w, decoder, examples = lesson.weights, model.decoder, lesson.sources[0].examples
    network, batch = decoder.network, examples.batch(torch.arange(1).numpy())
    pieces = [lesson.head.vocabulary[word] for word in batch.inputs[1:]]
    assert decoder.text(pieces) == tasks[0].train.captions[0][0]  # ordinary text, with its capital and its stop

    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = torch.tensor([[network.tokenizer.eos_token_id, *network.tokenizer.convert_tokens_to_ids(pieces)]])
    seen = network.scale * network.say(network.see(batch.features).tanh()).view(1, -1, 32)
    embed = whole.get_input_embeddings()
    likeliest = sorted(zip(batch.tags[0].tolist(), lesson.head.tags, strict=True), reverse=True)[:6]
    tags = [
        embed(torch.tensor(network.tokenizer.encode(" " + tag))).mean(0) + network.scale * chance * network.sure
        for chance, tag in likeliest
    ]
    inputs = torch.cat([seen[:, 1:], torch.stack(tags)[None], embed(ids) + seen[:, :1]], 1)
    own = network.tokenizer.convert_tokens_to_ids(lesson.head.vocabulary[4:])
    expected = whole(inputs_embeds=inputs).logits[0, -ids.shape[1] :, own]
    torch.testing.assert_close(decoder.logits(w, batch)[:, 4:], expected)
    state = decoder.start(w, batch.features, batch.tags)
    for word, row in zip(batch.inputs, expected, strict=True):
        logits, state = decoder.step(w, state, word[None])
        torch.testing.assert_close(logits[0, 4:], row)


def test_a_large_module_reads_captions_in_groups_of_like_length_and_gives_the_same_logits(tiny):
    model, tasks = start(**tiny, strategy="ft")
    lesson = train.prepare(model, tasks[:1])
    batch = some_batch(lesson, size=14)
    at_once = model.decoder.logits(lesson.weights, batch)
    shapes = []
    model.decoder.network.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    model.decoder.is_large = True
    torch.testing.assert_close(model.decoder.logits(lesson.weights, batch), at_once)
    assert [captions for captions, _ in shapes] == [4, 4, 4, 2] and shapes[-1][1] < shapes[0][1]


def test_pieces_that_a_task_never_had_do_not_swamp_its_validation_loss(tiny):
    model, [task, *_] = start(**tiny, strategy="ft")
    train.prepare(model, [task])
    usual = train.validation_loss(model, task)
    for captions in task.val.captions:
        captions[:] = [caption + " @#%&@#%&@#%&" for caption in captions]
    assert usual != train.validation_loss(model, task) == pytest.approx(usual, rel=0.2)


@pytest.mark.parametrize("strategy", by_default(["ft", "joint", "ewc", "lwf", "ratt", "ratt+", "replay"], "ratt+"))
def test_it_learns_under_every_strategy_and_stores_none_of_the_frozen_model(strategy, tiny, tmp_path):
    results = ratt.fit(tmp_path, **QUICK | tiny | dict(strategy=strategy, beam=2, lambda_=0.3))
    losses = [point["parts"]["caption loss"] for point in results["curves"]]
    assert all(late < early for early, late in zip(losses[::2], losses[1::2], strict=True))
    stored = torch.load(tmp_path / "checkpoint.pt")["model"]["weights"]
    assert {name.split(".")[-1] for name in stored if not name.startswith(("network.see", "network.say"))} == {
        "a",
        "b",
        "sure",
    }
    if strategy.startswith("ratt"):
        assert read(tmp_path / "captions/signs/blocks.json") == read(tmp_path / "captions/blocks/blocks.json")


def test_a_run_captions_as_it_did_and_refuses_other_frozen_weights(tmp_path):
    flags = QUICK | save_tiny_model(tmp_path / "model", "gpt2") | dict(strategy="ratt+", epochs=1)
    ratt.fit(tmp_path / "run", **flags)
    photos = [image["photo"] for image in read(tmp_path / "run/data.json")["tasks"]["curves"]["test"]]
    found = ratt.load(tmp_path / "run", precision="fp32").caption(photos, task="curves")
    assert [row["caption"] for row in found] == [
        e["caption"] for e in read(tmp_path / "run/captions/signs/curves.json")
    ]
    save_tiny_model(tmp_path / "model", "gpt2", seed=1)
    with pytest.raises(UserError, match="frozen weights"):
        ratt.load(tmp_path / "run").caption(toy.folder() / "test2014")


@pytest.mark.whole
def test_it_resumes_to_the_bit(tiny, trained, tmp_path, monkeypatch):
    assert stopped_at_every_save(tiny, tmp_path, monkeypatch) == 9
    assert outcome(tmp_path) == outcome(trained(**tiny))
