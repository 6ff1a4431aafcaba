"""--decoder vlm, with a tiny seeded model. One test has the real weights."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    QUICK,
    ROOT,
    as_flags,
    by_default,
    outcome,
    read,
    rows_of,
    save_tiny_vlm,
    start,
    stopped_at_every_save,
    toy_rows,
    write_table,
)
from PIL import Image as PIL

import ratt
import train
from base import UserError
from data import END, PAD, SPECIALS
from evaluate import References
from fast import choose
from models import search
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.captioning.consensus import Neighbours, sample
from ratt_captioning.methods import vlm
from ratt_captioning.reports import report
from ratt_captioning.settings import VLM, configure
from ratt_captioning.vision import features
from ratt_captioning.vision.encoders import weight_files


@pytest.fixture(scope="module")
def model_flags(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tiny(model_flags, tmp_path_factory):
    """With a table of two small tasks."""
    table = write_table(tmp_path_factory.mktemp("table") / "t.csv", toy_rows(["blocks", "curves"], 20))
    return model_flags | dict(data=str(table), batch=20)


@pytest.fixture(scope="module")
def finished(trained, tiny):
    return trained(**tiny)


def our_logits(model, captions, rows):
    """Of each caption of some photos: (its tokens and the end, our words), from one batch of them all."""
    head = model.add_head("task", model.decoder.vocabulary, [])
    examples = model.examples(head, model.decoder.tokens(captions), rows)
    batch = examples.batch(np.arange(len(examples)))
    logits = model.decoder.logits(model.view(head), batch)
    return [logits[(batch.captions[batch.rows] == number) & batch.real] for number in range(len(examples))]


def assert_equal_on_its_words(ours, theirs, model, tolerance):
    written = model.decoder.network.described.tokenizer.convert_tokens_to_ids(
        [vlm.STOP, *model.decoder.vocabulary[len(SPECIALS) :]]
    )
    places = [END, *range(len(SPECIALS), ours.shape[1])]
    torch.testing.assert_close(ours[:, places], theirs[-len(ours) :, written], atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["idefics3", "smolvlm"])
@torch.no_grad()
def test_captions_that_share_a_photo_have_the_logits_that_transformers_gives_each_alone(kind, tmp_path):
    config = configure(**QUICK | save_tiny_vlm(tmp_path, kind=kind))
    encoder = features.make_encoder(config.encoder, config, torch.device("cpu"))
    pixels = [encoder.read(toy_rows([name], 1)[0][0]) for name in ("blocks", "signs")]
    captions = [["A red square.", "Two words", "Zürich, <image> and more words than those"], ["A blue cross."]]
    model = Captioner(config, choose("cpu", "fp32"), 32, rows=4)
    found = iter(our_logits(model, captions, encoder.encode(pixels)))

    whole = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for photo, own in zip(pixels, captions, strict=True):
        seen = (torch.tensor(photo) / 127.5 - 1).movedim(2, 0)[None, None]
        for caption in own:
            ids = tokenizer.encode(vlm.BEFORE + "<image>" * 4 + vlm.AFTER)
            ids += tokenizer.encode(" " + caption, split_special_tokens=True)
            assert_equal_on_its_words(next(found), whole(torch.tensor([ids]), pixel_values=seen).logits[0], model, 1e-4)


@pytest.mark.whole
@torch.no_grad()
def test_the_real_model_has_the_logits_of_transformers_own_processor_and_forward_pass():
    name = VLM.defaults["encoder"]
    try:
        weight_files(name)
        processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False, do_resize=False)
    except (UserError, OSError) as error:
        pytest.skip(f"needs the pretrained model: {error}")
    config = configure(decoder="vlm", precision="fp32")
    encoder = features.make_encoder(name, config, torch.device("cpu"))
    pixels = encoder.read(toy_rows(images=1)[0][0])
    captions = ["A red square on a grey ground.", "Ein rotes Viereck."]
    model = Captioner(config, choose("cpu", "fp32"), 576, rows=64)
    found = our_logits(model, [captions], encoder.encode([pixels]))

    whole = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    question = [{"type": "image"}, {"type": "text", "text": "Describe this image in one sentence."}]
    prompt = processor.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    for caption, ours in zip(captions, found, strict=True):
        inputs = processor(text=f"{prompt} {caption}", images=[PIL.fromarray(pixels)], return_tensors="pt")
        assert_equal_on_its_words(ours, whole(**inputs).logits[0], model, 2e-3)


@torch.no_grad()
def test_a_target_that_is_left_out_changes_no_logit(tiny):
    model, [task, _] = start(**tiny)
    lesson = train.prepare(model, [task])
    batch = lesson.sources[0].examples.batch(np.arange(3))
    masked = batch._replace(targets=batch.targets.masked_fill(batch.times == 2, PAD))
    assert torch.equal(model.decoder.logits(lesson.weights, masked), model.decoder.logits(lesson.weights, batch))


def test_the_encoder_in_bf16_is_close_to_that_in_fp32(model_flags, monkeypatch):
    monkeypatch.setattr("fast.has_bf16", lambda device: True)
    found = []
    for precision in ("fp32", "bf16"):
        encoder = features.make_encoder(model_flags["encoder"], configure(precision=precision), torch.device("cpu"))
        found.append(encoder.encode([encoder.read(toy_rows(images=1)[0][0])]))
    assert 0 < (found[0] - found[1]).norm() < 0.05 * found[0].norm()


def test_the_cache_gives_the_captions_of_reading_each_whole_caption_again(tiny, monkeypatch):
    model, [task, _] = start(**tiny)
    head = train.prepare(model, [task]).head
    member = model.member(head, task.train.features[:5])
    classify = model.decoder.classify
    ending_early = 3.0 * (torch.arange(len(head.vocabulary)) == END)
    monkeypatch.setattr(model.decoder, "classify", lambda w, h: classify(w, h) + ending_early)

    def written():
        return search([member], 6), search([member], 6, width=3), sample([member], 6, count=4)

    cached = written()
    model.decoder.network.keeps_cache = False
    assert cached == written()
    assert len(set(map(len, cached[2]))) > 2  # so some captions left before the others


def test_every_task_may_write_every_word_of_the_models(tiny):
    model, [task, _] = start(**tiny)
    head = train.prepare(model, [task]).head
    pieces = model.decoder.network.pieces("Żółw <end_of_utterance> 龟")
    assert set(pieces) <= set(head.vocabulary) and model.decoder.text(pieces) == "Żółw <end_of_utterance> 龟"


def test_a_batch_has_a_photos_captions_together(tiny):
    model, [task, _] = start(**tiny)
    examples = train.prepare(model, [task]).sources[0].examples
    batches = examples.shuffled(2 * len(task.train.captions[0]), np.random.default_rng(0))
    assert {len(set(examples.images[batch])) for batch in batches} == {2}
    assert sorted(np.concatenate(batches)) == list(range(len(examples)))


@pytest.mark.parametrize("strategy", by_default(["ft", "joint", "ewc", "lwf", "ratt", "ratt+", "replay"], "lwf"))
def test_it_learns_under_every_strategy_and_stores_none_of_the_frozen_model(strategy, tiny, tmp_path):
    results = ratt.fit(tmp_path, **QUICK | tiny | dict(strategy=strategy, beam=2, neighbours=0, lambda_=0.01))
    losses = [point["parts"]["caption loss"] for point in results["curves"]]
    assert all(late < early for early, late in zip(losses[::2], losses[1::2], strict=True))
    stored = torch.load(tmp_path / "checkpoint.pt")["model"]["weights"]
    assert {name.split(".")[-1] for name, weight in stored.items() if weight.numel()} == {"a", "b"}
    if strategy != "joint":
        first, last = (read(tmp_path / f"captions/{after}/blocks.json") for after in ("blocks", "curves"))
        assert (first == last) == strategy.startswith("ratt")


def test_the_default_forgets_nothing_and_has_the_neighbours(finished):
    results = read(finished / "results.json")
    assert read(finished / "captions/blocks/blocks.json") == read(finished / "captions/curves/blocks.json")
    assert results["config"]["strategy"] == "ratt+" and list(results["consensus"]) == ["blocks", "curves"]


def test_neighbours_are_found_by_their_own_encoder_wherever_the_photos_are_at_hand(finished, tiny, monkeypatch):
    widths = []
    nearest = Neighbours._nearest

    def noted(self, features, count):
        found = list(nearest(self, features, count))
        widths.append(len(found[0][0]))
        return found

    monkeypatch.setattr(Neighbours, "_nearest", noted)
    run, photo = ratt.load(finished), toy_rows()[0][0]
    for given in (photo, PIL.open(photo), np.ones((1, 4, 32))):
        run.caption(given, task="blocks")
    assert widths == [579, 579, 32]  # of `pixels`, and of a row


def test_it_judges_a_quarter_of_the_consensus_until_another_way_leads(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(References, "cider", lambda self, captions: np.ones(len(captions)))
    results = ratt.fit(tmp_path, **QUICK | tiny | dict(epochs=1))
    assert {task["trust"] for task in results["consensus"].values()} == {"it judges a quarter"}


def test_a_run_captions_scores_and_reports(finished, tiny, tmp_path, capsys, no_meteor):
    photos = [image["photo"] for image in read(finished / "data.json")["tasks"]["curves"]["test"]]
    stored = [entry["caption"] for entry in read(finished / "captions/curves/curves.json")]
    mixed = [PIL.open(photos[0]), *photos[1:]]
    assert [row["caption"] for row in ratt.load(finished, precision="fp32").caption(mixed, task="curves")] == stored
    assert ratt.main(["score", str(finished), "--data", tiny["data"]]) == 0
    assert ratt.main(["record", str(finished), "--out", str(tmp_path / "records")]) == 0
    assert ratt.main(["report", str(tmp_path / "records"), "--out", str(tmp_path / "report")]) == 0
    assert "the lookup" in capsys.readouterr().out


def test_from_adds_a_task_and_leaves_the_old_captions(finished, tmp_path):
    table = write_table(tmp_path / "t.csv", toy_rows(["signs"], 20))
    ratt.fit(tmp_path / "run", from_=str(finished), data=str(table), preset="few")
    photos = [row[0] for row in toy_rows(["blocks"], 3)]
    before, after = (ratt.load(run) for run in (finished, tmp_path / "run"))
    assert after.tasks == ["blocks", "curves", "signs"]
    assert before.caption(photos, task="blocks") == after.caption(photos, task="blocks")


def test_exported_rows_give_the_run_that_the_photos_gave(finished, tiny, tmp_path):
    made = ["features", "--data", tiny["data"], "--decoder", "vlm", "--encoder", tiny["encoder"], "--precision", "fp32"]
    assert ratt.main([*made, "--out", str(tmp_path / "rows.npz")]) == 0
    flags = QUICK | tiny | dict(features=str(tmp_path / "rows.npz"))
    del flags["encoder"]
    ratt.fit(tmp_path / "run", **flags)
    assert outcome(tmp_path / "run") == outcome(finished)

    moved = str(shutil.copytree(tiny["encoder"], tmp_path / "moved"))
    ratt.fit(tmp_path / "again", **flags | dict(encoder=moved, epochs=1, neighbours=0))
    assert read(tmp_path / "again/data.json")["encoder"] == moved
    save_tiny_vlm(tmp_path / "moved", seed=1)
    with pytest.raises(UserError, match="was made by other weights"):
        ratt.fit(tmp_path / "refused", **flags, encoder=moved)


def test_a_moved_model_is_named_with_encoder_and_other_weights_are_refused(finished, tiny, tmp_path):
    shutil.copy(finished / "checkpoint.pt", tmp_path)  # alone, it has no path
    photo = toy_rows(images=1)[0][0]
    assert ratt.load(tmp_path, str(shutil.copytree(tiny["encoder"], tmp_path / "moved"))).caption(photo)
    save_tiny_vlm(tmp_path / "moved", seed=1)
    with pytest.raises(UserError, match="frozen weights"):
        ratt.load(tmp_path, str(tmp_path / "moved"))


@pytest.mark.parametrize("fault", ["family", "pixels", "tokenizer", "context", "centre", "features"])
def test_bad_input_is_refused_before_any_encoding(fault, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(vlm, "load_smolvlm", None)
    folder = shutil.copytree(tiny["encoder"], tmp_path / "model")
    flags = tiny | dict(encoder=folder)
    rows = toy_rows(["blocks"], 20)
    if fault == "family":
        (folder / "config.json").write_text(json.dumps({"model_type": "llava"}))
    elif fault == "pixels":
        flags["encoder"] = "pixels"
    elif fault == "tokenizer":
        (folder / "tokenizer.json").unlink()
    elif fault == "context":
        flags["data"] = write_table(tmp_path / "t.csv", [*rows, (rows[0][0], "龟" * 100, "blocks")])
    elif fault == "centre":
        flags["centre"] = "task"
    else:
        ids = sorted({row[0] for row in toy_rows(["blocks", "curves"], 20)})
        np.savez(tmp_path / "f.npz", ids=ids, features=np.ones((len(ids), 32)), encoder=str(flags.pop("encoder")))
        flags["features"] = tmp_path / "f.npz"
    assert ratt.main([*as_flags(flags), "--out", str(tmp_path / "run")]) == 1
    cause = dict(
        tokenizer="has no tokenizer.json",
        context="has 301 tokens",
        centre="leave out --centre",
        features="reads 4 rows of 32 numbers, and these features have 1 of 32",
    )
    assert cause.get(fault, "of another family") in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.whole
def test_it_resumes_to_the_bit(tiny, finished, tmp_path, monkeypatch):
    assert stopped_at_every_save(tiny, tmp_path, monkeypatch) == 6
    assert outcome(tmp_path) == outcome(finished)


def test_beside_the_default_a_report_names_it_by_its_decoder_and_not_by_that_decoders_defaults(tmp_path):
    report.write([ROOT / "results/hundred", ROOT / "results/hundred-vlm"], tmp_path)
    assert rows_of(tmp_path / "table_overview.csv")[-1][0] == "RATT+ (ours), decoder vlm, with stored data"
