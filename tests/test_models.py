"""The fast decoders against the equations, and the searches against exhaustive ones."""

import itertools
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import torch
from plain import mean_ap
from torch.nn import functional as F

from base import UserError
from config import PAPER_DECODERS
from data import END, PAD, SPECIALS, START, Tokens
from fast import Examples, Hardware, choose
from models import (
    Beams,
    Member,
    beam_search,
    cast,
    detect_tags,
    detect_tags_unseen,
    fit_tagger,
    make_decoder,
    search,
    tag_labels,
    word_loss,
)
from ratt_captioning.settings import configure

VOCABULARY = [*SPECIALS, "a", "b", "c"]
CAPTIONS = [["a b c a", "b"], ["c c x a b a b"], ["a a", "b c", "c"]] * 4  # x is unknown
CPU = Hardware(torch.device("cpu"), torch.float64)


def small(kind, seed=0, images=12):
    torch.manual_seed(seed)
    decoder = make_decoder(configure(decoder=kind, embedding=6, hidden=5, factors=3, init_range=0.9), 7)
    weights = {name: w.double() for name, w in decoder.draw(len(VOCABULARY), 4).items()}
    return Member(decoder, weights, torch.randn(images, 7).double(), torch.rand(images, 4).double())


@pytest.mark.parametrize("kind", PAPER_DECODERS)
def test_fast_decoder_equals_the_equations_in_loss_and_gradients(kind, machine):
    hardware = choose(**machine)
    decoder, weights, features, tags = small(kind)
    masks = {unit: torch.rand(shape).double() for unit, shape in decoder.units.items()}
    leaves = [x.requires_grad_() for x in (*weights.values(), *masks.values())]
    losses = []
    for image, captions in enumerate(CAPTIONS):
        for caption in captions:
            ids = [VOCABULARY.index(w) if w != "x" else 3 for w in caption.split()]
            logits = plain.step_by_step(kind, weights, features[image], tags[image], [START, *ids], masks)
            losses.append(F.cross_entropy(logits, torch.tensor([*ids, END]), reduction="none"))
    expected = torch.cat(losses).mean()

    def there(tensors):
        return {name: x.to(hardware.device, torch.float32) for name, x in tensors.items()}

    examples = Examples(Tokens.of(CAPTIONS), VOCABULARY, features.to(*hardware), tags.to(*hardware), hardware)
    batch = examples.batch(np.arange(len(examples)))
    loss = word_loss(decoder.logits(cast(decoder.fold(there(weights), there(masks)), hardware.dtype), batch), batch)

    tolerance = 1e-5 if hardware.dtype == torch.float32 else 0.06
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    for ours, theirs in zip(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves), strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("kind", PAPER_DECODERS)
def test_teacher_forcing_and_decoding_give_the_logits_of_the_equations(kind):
    decoder, weights, features, tags = small(kind)
    expected = plain.step_by_step(kind, weights, features[0], tags[0], [START, 4, 5, 6, 4])
    batch = Examples(Tokens.of(CAPTIONS), VOCABULARY, features, tags, CPU).batch(np.array([0]))
    torch.testing.assert_close(decoder.logits(weights, batch), expected)
    state = decoder.start(weights, features[:1], tags[:1])
    for word, row in zip([START, 4, 5, 6, 4], expected, strict=True):
        logits, state = decoder.step(weights, state, torch.tensor([word]))
        torch.testing.assert_close(logits[0], row)


@pytest.mark.parametrize("kind", ["lstm", "scn-lstm", "scn-rnn"])
def test_backward_works_twice_and_second_derivatives_are_refused(kind):
    decoder, weights, features, tags = small(kind)
    leaves = [w.requires_grad_() for w in weights.values()]
    batch = Examples(Tokens.of(CAPTIONS), VOCABULARY, features, tags, CPU).batch(np.arange(9))
    loss = word_loss(decoder.logits(weights, batch), batch)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)))
    with pytest.raises(UserError, match="no second derivatives"):
        torch.autograd.grad(loss, leaves, create_graph=True)


def test_the_fast_lstm_equals_the_plain_one():
    decoder, w, features, tags = small("lstm")
    batch = Examples(Tokens.of(CAPTIONS), VOCABULARY, features, tags, CPU).batch(np.array([0]))
    torch.testing.assert_close(decoder.outputs(w, batch), plain.lstm_outputs(w, features[0], batch.inputs))


def test_a_batch_is_laid_out_as_its_docstring_draws_it():
    words = [*SPECIALS, "a", "red", "bus", "dogs"]
    examples = Examples(Tokens.of([["dogs"], ["a red bus"]]), words, torch.eye(2), torch.zeros(2, 0), CPU)
    batch = examples.batch(np.arange(2))
    assert (batch.sizes, batch.rows.tolist()) == ((2, 2, 1, 1), [0, 1, 0, 1, 0, 0])
    assert [words[i] for i in batch.inputs] == ["<start>", "<start>", "a", "dogs", "red", "bus"]
    assert [words[i] for i in batch.targets] == ["a", "dogs", "red", "<end>", "bus", "<end>"]


def test_lstm_equals_the_benchmarks_plain_loop():
    decoder, w, features, tags = small("lstm")
    theirs = plain.PlainLSTM(7, 6, 5, len(VOCABULARY)).double()
    names = [
        "image",
        "image_bias",
        "embed",
        "input",
        "recurrent",
        "input_bias",
        "recurrent_bias",
        "classifier",
        "classifier_bias",
    ]
    torch.nn.utils.vector_to_parameters(torch.cat([w[name].flatten() for name in names]), theirs.parameters())
    batch = Examples(Tokens.of(CAPTIONS), VOCABULARY, features, tags, CPU).batch(np.array([0, 3]))
    inputs = torch.tensor([[START, 4, 5, 6, 4], [START, 4, 4, PAD, PAD]])
    torch.testing.assert_close(decoder.logits(w, batch), theirs(features[[0, 2]], None, inputs, [5, 3]))


def test_an_epoch_has_every_caption_once_and_a_cpu_batch_has_no_padding():
    _, _, features, tags = small("lstm")
    examples = Examples(Tokens.of(CAPTIONS), VOCABULARY, features, tags, CPU)
    batches = examples.shuffled(5, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(24))
    targets = torch.cat([examples.batch(captions).targets for captions in batches])
    assert len(targets) == 4 * (17 + 6) and PAD not in targets


@pytest.mark.parametrize("kind", PAPER_DECODERS)
def test_the_fixed_shapes_of_a_gpu_change_neither_loss_nor_gradients(kind, monkeypatch):
    decoder, weights, features, tags = small(kind)
    leaves = [w.requires_grad_() for w in weights.values()]
    examples = Examples(Tokens.of(CAPTIONS), VOCABULARY, features, tags, CPU)
    exact = examples.batch(np.array([0, 1, 3]))
    gpu = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float64, put=torch.from_numpy)
    monkeypatch.setattr(examples, "hardware", gpu)
    padded = examples.batch(np.array([0, 1, 3]))
    assert (exact.sizes, padded.sizes) == ((3, 3, 2, 1, 1), (3,) * 6)
    losses = [word_loss(decoder.logits(weights, batch), batch) for batch in (exact, padded)]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, leaves)) for loss in losses))


def test_bf16_is_used_only_where_there_are_instructions_for_it(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert (choose("cpu").dtype, choose("cpu", "fp32").dtype) == (torch.bfloat16, torch.float32)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert choose("cpu").dtype == torch.float32
    with pytest.raises(UserError, match="no instructions"):
        choose("cpu", "bf16")


def log_probability(members, image, words):
    each = [
        plain.step_by_step(m.decoder.config.decoder, m.weights, m.features[image], m.tags[image], [START, *words[:-1]])
        for m in members
    ]
    return torch.stack(each).softmax(2).mean(0).log()[range(len(words)), words].sum().item()


def talkative(kind, seed=0):
    """A model whose captions are neither all empty nor all alike."""
    member = small(kind, seed, images=6)
    member.weights["classifier"] *= 6
    member.weights["classifier"][END] /= 3
    member.weights["classifier_bias"][END] = -1
    return member


@pytest.mark.parametrize("kinds", [[kind] for kind in PAPER_DECODERS] + [["lstm", "scn-lstm"]], ids="+".join)
def test_a_wide_beam_equals_exhaustive_search(kinds):
    members = [talkative(kind, seed) for seed, kind in enumerate(kinds)]
    written = range(END + 1, len(VOCABULARY))
    candidates = [[*words, END][:3] for length in range(4) for words in itertools.product(written, repeat=length)]
    for image, found in enumerate(search(members, 3, width=200)[:3]):
        assert [*found, END][:3] == max(candidates, key=lambda words: log_probability(members, image, words))


@pytest.mark.parametrize("kind", PAPER_DECODERS)
def test_beam_1_is_greedy(kind):
    member = talkative(kind)
    rows = beam_search(Beams([member], slice(None)), 8, 1).tolist()
    assert [[word for word in row if word != END] for row in rows] == search([member], 8)


@pytest.mark.parametrize("kind", PAPER_DECODERS)
def test_batched_beam_search_equals_one_image_at_a_time(kind):
    member = talkative(kind)
    assert search([member], 8, 3) == [plain.beam_one_image(member, image, 8, 3) for image in range(6)]


@pytest.mark.parametrize("width", [1, 3])
def test_an_ensemble_of_copies_equals_one_model(width):
    member = talkative("scn-lstm")
    assert search([member] * 3, 8, width) == search([member], 8, width)


@pytest.mark.parametrize("width", [1, 3])
def test_a_model_that_never_ends_a_sentence_still_gives_a_caption(width):
    member = small("lstm")
    member.weights["classifier_bias"][: END + 1, 0] = torch.tensor([20, 20, -1e4])
    for caption in search([member], 5, width):
        assert len(caption) == 5 and min(caption) > END


def test_tags_are_frequent_content_words_and_labels_follow_the_captions():
    tokens = Tokens.of([["A dog on the grass.", "The dog's ball, 2"], ["A cat on grass"], ["dog"]])
    assert tokens.tags(3) == ["dog", "grass", "ball"]
    assert tag_labels(tokens, ["dog", "grass"]).tolist() == [[True, True], [False, True], [True, False]]


def test_tagger_learns_a_rule_and_cross_fitted_tags_do_not_memorise_noise():
    torch.manual_seed(0)
    features = torch.randn(600, 200)
    truth = torch.stack([features[:, :20].sum(1) > 0, torch.rand(600) < 0.5], 1)  # a rule, and noise
    labelled = features[:500], truth[:500], features[500:], truth[500:]
    fitted = fit_tagger(*labelled)
    assert mean_ap(detect_tags(fitted, features[500:])[:, :1], truth[500:, :1]) > 0.8
    seen, unseen = detect_tags(fitted, features[:500]), detect_tags_unseen(3, *labelled)
    assert mean_ap(unseen[:, 1:], truth[:500, 1:]) < 0.62 < mean_ap(seen[:, 1:], truth[:500, 1:])
