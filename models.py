"""The decoders of both papers: what they share, the LSTM, SCN, its tagger, and the search for a caption.

Every decoder is this loop, with x_t (embedding,) and h_t, c_t (hidden,), and no masks but under RATT:

    x_t     = a_x ⊙ embed[word_t]                     `Decoder.fold` puts the masks into the weights that read x and h
    i,f,g,o = W x_t + b + U h_{t-1}                   `read` and `drive` have W x_t + b, `recurrent` has U; see `SCN`
    c_t     = σ(f) ⊙ c_{t-1} + σ(i) ⊙ tanh g          `fast.cell`
    h_t     = a_h ⊙ σ(o) ⊙ tanh c_t
    p_t     = softmax(classifier h_t + bias)          `Decoder.classify`

`Decoder.outputs` runs it on whole captions in training, and `Decoder.advance` one word at a time in the search.
A decoder holds no weights. It names them, says which units each one joins, and computes with whichever it is handed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from base import UserError
from config import Config
from data import END, START, UNKNOWN, Image, Rules, Tokens, joined
from fast import Batch, Examples, Factored, Plain, Recurrence, cell, padded, per_gate

Weights = dict[str, Tensor]
State = dict[str, Any]  # what decoding carries along; each tensor has a row per caption


class Role(NamedTuple):
    """Every weight is a matrix from `inputs` to `outputs`, or, if it is `gated`, a stack of them, one per gate.

    The kinds of unit: x (the recurrent layer's input), h (its output), x_factor and h_factor (SCN's, per
    gate), word, tag, feature, and one (the constant that a bias multiplies).
    """

    outputs: str
    inputs: str
    gated: bool = False


class Decoder:
    """What all decoders share: the embedding, the time loop and the classifier."""

    recurrent_map: type[Plain] = Plain
    roles: dict[str, Role]
    examples: type[Examples] = Examples  # what lays its batches out
    scores_image_step = False
    graphs = True  # whether its steps may be recorded as CUDA graphs
    has_own_tokens = False
    vocabulary: Sequence[str] = ()  # of every task, if it is pretrained
    slots_at_once = 16_384  # outside training; each has a logit for every word
    frozen_checksum = ""  # of weights that a run does not store

    def __init__(self, config: Config, feature_width: int, gates: int = 4) -> None:
        self.config, self.gates = config, gates
        self.widths = {"x": config.embedding, "h": config.hidden, "feature": feature_width, "one": 1}
        self.units: dict[str, tuple[int, ...]] = {"x": (config.embedding,), "h": (config.hidden,)}  # maskable
        self.roles = {
            "embed": Role("word", "x"),
            "classifier": Role("word", "h"),
            "classifier_bias": Role("word", "one"),
            "recurrent_bias": Role("h", "one", gated=True),
        }

    @classmethod
    def check(cls, config: Config, images: Sequence[Image]) -> None:
        """Before any photo is encoded: raise a `UserError` for settings or captions that it cannot take."""

    @property
    def reads_tags(self) -> bool:
        return any("tag" in (role.outputs, role.inputs) for role in self.roles.values())

    def draw(self, words: int, tags: int) -> Weights:
        """Fresh weights from torch's generator: as torch's own layers start, unless a range is set."""
        return {name: self.draw_weight(name, words, tags) for name in self.roles}

    def tokens(self, captions: Sequence[Sequence[str]]) -> Tokens:
        return Tokens.of(captions, Rules(self.config.tokens))

    def text(self, words: Sequence[str]) -> str:
        return joined(words, Rules(self.config.tokens))

    def draw_weight(self, name: str, words: int, tags: int) -> Tensor:
        widths = self.widths | {"word": words, "tag": tags}
        role = self.roles[name]
        matrix = widths[role.outputs], widths[role.inputs]
        weight = torch.empty((self.gates, *matrix) if role.gated else matrix)
        if self.config.init_range:
            return weight.uniform_(-self.config.init_range, self.config.init_range)
        return weight.normal_() if name == "embed" else weight.uniform_(*self.first_range(name, widths))

    def first_range(self, name: str, widths: Mapping[str, int]) -> tuple[float, float]:
        inputs = self.roles[name].inputs
        bound = widths[inputs if inputs == "feature" else "h"] ** -0.5
        return -bound, bound

    def cut(self, weights: Weights, picks: Mapping[str, Tensor]) -> Weights:
        """Keep the rows and columns of the picked words, tags or units."""
        part = dict(weights)
        for name, dim, index in self.picked(picks):
            if name in part:
                part[name] = part[name].index_select(dim, index)
        return part

    def paste(self, weights: Weights, part: Weights, picks: Mapping[str, Tensor]) -> Weights:
        """The inverse of `cut`: a copy of `weights` with `part` written back."""
        part = {name: weight.detach().clone() for name, weight in part.items()}
        return part | {
            name: weights[name].index_copy(dim, index, part[name])
            for name, dim, index in self.picked(picks)
            if name in part
        }

    def picked(self, picks: Mapping[str, Tensor]) -> list[tuple[str, int, Tensor]]:
        return [
            (name, dim, picks[kind])
            for name, role in self.roles.items()
            for dim, kind in ((-2, role.outputs), (-1, role.inputs))
            if kind in picks
        ]

    @staticmethod
    def open_units(masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Picks for `cut` that leave out closed units, which add nothing to any output or gradient.

        Closed means exactly 0: eq. 14 scales a small mask's gradient back up. Some closed units stay, to keep to
        a few widths (16, 32, ..., 128, 160, ...); on a GPU all do, since its graphs need fixed shapes.
        """
        picks = {}
        for kind, mask in masks.items():
            if mask.is_cuda:
                continue
            closed = (mask == 0).view(-1, mask.shape[-1]).all(0)  # a factor's place, in all gates
            kept = _rounded_width(len(closed) - int(closed.sum()))
            if kept < len(closed):
                open_first = closed.argsort(stable=True)
                picks[kind] = open_first[:kept].sort().values
        return picks

    def fold(self, weights: Weights, masks: Mapping[str, Tensor]) -> Weights:
        """Mask units by scaling the columns that read them: W (a ⊙ x) = (W ⊙ a) x."""
        return weights | {
            name: weights[name] * masks[role.inputs].unsqueeze(-2)
            for name, role in self.roles.items()
            if role.inputs in masks and name != "embed"  # the embedding writes x; it does not read it
        }

    def context(self, w: Weights, features: Tensor, tags: Tensor) -> State:
        """All that depends on the image alone, a row per caption. `outputs` and `advance` know these keys:

        first_input  (embedding)      x of a step before the start token: the LSTM's image
        first_step   (gates·hidden)   added to the gates at the first step: SCN's C v
        every_step   (gates·hidden)   added to the gates at each step: lstm-rt2's tags
        input_tags   (gates·factors)  SCN's W_b s; recurrent_tags is its U_b s
        """
        raise NotImplementedError

    def recurrent(self, w: Weights, context: State) -> tuple[Tensor, ...]:
        """The arguments of `recurrent_map`."""
        raise NotImplementedError

    def read(self, w: Weights, x: Tensor) -> Tensor:
        """All that depends on the input vector alone."""
        raise NotImplementedError

    def drive(self, w: Weights, read: Tensor, context: State) -> Tensor:
        """The inputs' share of all gates; `read` and `context` have a row per slot."""
        raise NotImplementedError

    def outputs(self, w: Weights, batch: Batch, training: bool = False) -> Tensor:
        """Teacher-forced h: (slots, hidden).

        The inputs' share of the gates is computed for all slots at once, and only the state's share inside the loop.
        """
        context = self.context(w, batch.features, batch.tags)
        dropout = self.config.dropout if training else 0.0
        first_rows = batch.rows[: batch.sizes[0]]  # every caption once
        sizes, rows = batch.sizes, batch.rows
        if "first_input" in context:  # the image takes a time step of its own, before the words
            sizes, rows = (len(first_rows), *sizes), torch.cat([first_rows, rows])

        per_slot = {name: F.embedding(rows, context[name]) for name in context.keys() & {"every_step", "input_tags"}}
        from_input = self.drive(w, self._read_all(w, batch, context, dropout), per_slot)  # (rows, gates·hidden)
        if "first_step" in context:
            from_input = from_input.index_add_(0, first_rows, context["first_step"])
        h = Recurrence.apply(from_input, sizes, self.recurrent_map, *self.recurrent(w, context))
        if not self.scores_image_step:
            h = h[len(rows) - len(batch.rows) :]
        return F.dropout(h, dropout)

    def _read_all(self, w: Weights, batch: Batch, context: State, dropout: float) -> Tensor:
        """`read` of the image, if it takes a step, and then of each slot's word."""
        words = batch.inputs
        places = None
        if not dropout and not words.is_cuda:  # shapes are free to vary
            words, places = words.unique(return_inverse=True)  # three words in four repeat; read each once
        x = F.dropout(F.embedding(words, w["embed"]), dropout).to(batch.features.dtype)
        if "first_input" in context:
            x = torch.cat([context["first_input"], x])
        read = self.read(w, padded(x))[: len(x)]
        if places is None:
            return read
        images = len(x) - len(words)  # their rows come first, and stay as they are
        return read.index_select(0, torch.cat([torch.arange(images), places + images]))

    def classify(self, w: Weights, h: Tensor) -> Tensor:
        return F.linear(padded(h), w["classifier"], w["classifier_bias"].flatten())[: len(h)]

    def logits(self, w: Weights, batch: Batch, training: bool = False) -> Tensor:
        """Teacher-forced: (slots, words). A GPU's fast products need a multiple of 8, so it gets impossible words."""
        if batch.inputs.is_cuda and (extra := -len(w["classifier"]) % 8):
            fillers = {"classifier": 0.0, "classifier_bias": -1e4}
            w = w | {name: F.pad(w[name], (0, 0, 0, extra), value=value) for name, value in fillers.items()}
        return self.classify(w, self.outputs(w, batch, training))

    def start(self, w: Weights, features: Tensor, tags: Tensor) -> State:
        """The state that reads the start token next."""
        state = self.context(w, features, tags)
        state["h"] = state["c"] = features.new_zeros(len(features), w["classifier"].shape[1])
        return self.advance(w, state, state.pop("first_input")) if "first_input" in state else state

    def advance(self, w: Weights, state: State, x: Tensor) -> State:
        state = dict(state)
        from_input = self.drive(w, self.read(w, x), state)
        if "first_step" in state:
            from_input += state.pop("first_step")
        from_state = self.recurrent_map(*self.recurrent(w, state)).forward(state["h"])
        state["h"], state["c"], _ = cell(from_input, from_state, state["c"])
        return state

    def step(self, w: Weights, state: State, words: Tensor) -> tuple[Tensor, State]:
        """Read one word per caption; return the next word's logits."""
        state = self.advance(w, state, F.embedding(words, w["embed"]).to(state["h"].dtype))
        return self.classify(w, state["h"]), state


def _rounded_width(needed: int) -> int:
    """Up to a multiple of 16, and from 128 on to a multiple of at most a quarter: 85 gives 96, and 300 gives 320."""
    needed = max(1, needed)
    step = max(16, 2 ** (needed.bit_length() - 3))
    return needed + -needed % step


def project(x: Tensor, weight: Tensor) -> Tensor:
    """All gates in one product."""
    return F.linear(x, weight.flatten(0, -2))


def cast(weights: Weights, dtype: torch.dtype) -> Weights:
    """To the precision of the products. The embedding is only looked up, so it stays as it is."""
    return {name: weight if name == "embed" else weight.to(dtype) for name, weight in weights.items()}


class LSTM(Decoder):
    """RATT's decoder, and the SCN poster's baselines. It reads the image, then the start token, and then the words."""

    def __init__(self, config: Config, feature_width: int, rows: int = 1) -> None:
        wiring = WIRING[config.decoder]
        super().__init__(config, feature_width)
        self.roles |= {
            "image_bias": Role("x", "one"),
            "input": Role("h", "x", gated=True),
            "input_bias": Role("h", "one", gated=True),
            "recurrent": Role("h", "h", gated=True),
        }
        if wiring.feature:
            self.roles["image"] = Role("x", "feature")
        if wiring.first_tags:
            self.roles["first_tags"] = Role("x", "tag")
        if wiring.step_tags:
            self.roles["step_tags"] = Role("h", "tag", gated=True)

    def context(self, w: Weights, features: Tensor, tags: Tensor) -> State:
        """x_0 = image v + bias, from the feature v or the tags: (captions, embedding)."""
        first = w["image_bias"].flatten()
        for name, seen in (("image", features), ("first_tags", tags)):
            if name in w:
                first = torch.addmm(first, seen, w[name].T)
        context = {"first_input": first}
        if "step_tags" in w:
            context["every_step"] = project(tags, w["step_tags"])
        return context

    def recurrent(self, w: Weights, context: State) -> tuple[Tensor, ...]:
        return (w["recurrent"].flatten(0, 1),)  # U

    def read(self, w: Weights, x: Tensor) -> Tensor:
        """W x + b: (slots, embedding) to (slots, 4·hidden)."""
        return F.linear(x, w["input"].flatten(0, 1), (w["input_bias"] + w["recurrent_bias"]).flatten())

    def drive(self, w: Weights, read: Tensor, context: State) -> Tensor:
        return read + context["every_step"] if "every_step" in context else read


class SCN(Decoder):
    """The poster's equations, with the tags s (tags,) and the feature v (width,):

    eq. 8   x̃ = W_b s ⊙ W_c x_{t-1}                   (factors,)  `context` has W_b s, `read` W_c x, `drive` the ⊙
            h̃ = U_b s ⊙ U_c h_{t-1}                   (factors,)  `context` has U_b s, `fast.Factored` the rest
    eq. 9   h_t = σ(W_a x̃ + U_a h̃ + 1(t = 1) C v)     (hidden,)   we add a bias; SCN-LSTM has this sum for each gate

    W is "input", U "recurrent" and C "image".
    """

    recurrent_map = Factored

    def __init__(self, config: Config, feature_width: int, rows: int = 1) -> None:
        wiring = WIRING[config.decoder]
        super().__init__(config, feature_width, wiring.gates)
        for name, unit in (("input", "x"), ("recurrent", "h")):  # W, U
            factor = f"{unit}_factor"
            self.widths[factor] = config.factors
            self.units[factor] = (self.gates, config.factors)
            self.roles[f"{name}_a"] = Role("h", factor, gated=True)
            self.roles[f"{name}_b"] = Role(factor, "tag", gated=True)
            self.roles[f"{name}_c"] = Role(factor, unit, gated=True)
        if wiring.feature:
            self.roles["image"] = Role("h", "feature", gated=True)  # C

    def first_range(self, name: str, widths: Mapping[str, int]) -> tuple[float, float]:
        """A product of three matrices learns slowly unless W_b s starts near 1 and W_c keeps its input's scale."""
        inputs = self.roles[name].inputs
        if inputs == "tag":
            return 0, 0.4  # an image's tags sum to about 5
        if name.endswith("_c"):
            bound = (3 / widths[inputs]) ** 0.5
            return -bound, bound
        return super().first_range(name, widths)

    def context(self, w: Weights, features: Tensor, tags: Tensor) -> State:
        context = {f"{name}_tags": project(tags, w[f"{name}_b"]) for name in ("input", "recurrent")}
        if "image" in w:
            context["first_step"] = project(features, w["image"])
        return context

    def recurrent(self, w: Weights, context: State) -> tuple[Tensor, ...]:
        return w["recurrent_c"].flatten(0, 1), context["recurrent_tags"], w["recurrent_a"]

    def read(self, w: Weights, x: Tensor) -> Tensor:
        return project(x, w["input_c"])  # W_c x

    def drive(self, w: Weights, read: Tensor, context: State) -> Tensor:
        composed = read * context["input_tags"]  # x̃ of eq. 8
        return per_gate(composed, w["input_a"].mT) + w["recurrent_bias"].flatten()


def word_loss(logits: Tensor, batch: Batch) -> Tensor:
    """Mean cross-entropy per token."""
    return batch.mean(F.cross_entropy(logits, batch.targets, reduction="none"))


class Wiring(NamedTuple):
    """What one of the poster's decoders reads of an image, and when."""

    feature: bool = True  # at the first step
    first_tags: bool = False  # at the first step
    step_tags: bool = False  # at every step, added to the gates
    composed: bool = False  # at every step the tags compose the weights, which is SCN
    gates: int = 4


WIRING = {
    "lstm": Wiring(),  # RATT's decoder, and the poster's LSTM-R
    "lstm-t": Wiring(feature=False, first_tags=True),
    "lstm-rt": Wiring(first_tags=True),
    "lstm-rt2": Wiring(step_tags=True),
    "scn-rnn": Wiring(composed=True, gates=1),
    "scn-lstm-t": Wiring(composed=True, feature=False),
    "scn-lstm": Wiring(composed=True),
}
DECODER_CLASSES: dict[str, Any] = {name: SCN if wiring.composed else LSTM for name, wiring in WIRING.items()}


def make_decoder(config: Config, feature_width: int, rows: int = 1) -> Decoder:
    if config.decoder not in DECODER_CLASSES:
        raise UserError(f"the run's decoder, {config.decoder}, is not ours; use the script that defines it")
    return DECODER_CLASSES[config.decoder](config, feature_width, rows)


# SCN's tagger: an MLP from an image's feature to a probability for each tag (poster, eq. 1).

TAGGER_HIDDEN = 512
TAGGER_BATCH = 128
TAGGER_LR = 1e-3
TAGGER_EPOCHS = 60
TAGGER_PATIENCE = 3  # epochs with no lower validation loss


def tag_labels(tokens: Tokens, tags: Sequence[str]) -> Tensor:
    """(images, tags): whether any caption of the image has the tag."""
    present = np.zeros((tokens.images[-1] + 1, len(tags) + 1), bool)
    present[np.repeat(tokens.images, tokens.lengths), tokens.encoded(tags, unknown=len(tags))] = True
    return torch.from_numpy(present[:, :-1])


def tag_logits(tagger: Weights, features: Tensor) -> Tensor:
    hidden = F.linear(features.float(), tagger["hidden"], tagger["hidden_bias"]).tanh()
    return F.linear(hidden, tagger["output"], tagger["output_bias"])


@torch.no_grad()
def detect_tags(tagger: Weights, features: Tensor) -> Tensor:
    """(images, tags) probabilities; no columns for a decoder that has no tagger."""
    if not tagger:
        return torch.zeros(len(features), 0, device=features.device)
    return torch.cat([tag_logits(tagger, some).sigmoid() for some in features.split(4096)])


def fit_tagger(features: Tensor, truth: Tensor, val_features: Tensor, val_truth: Tensor) -> Weights:
    """Minimise eq. 1, and keep the epoch where it is lowest on validation data.

    −1/N Σ_i Σ_k y_ik log s_ik + (1 − y_ik) log(1 − s_ik), with labels y and s = σ(MLP(v)), both (N images, tags).
    """
    first, second = torch.nn.Linear(features.shape[1], TAGGER_HIDDEN), torch.nn.Linear(TAGGER_HIDDEN, truth.shape[1])
    prior = (truth.sum(0) / len(truth)).logit(1e-4)
    tagger = {"hidden": first.weight, "hidden_bias": first.bias, "output": second.weight, "output_bias": prior}
    tagger = {name: weight.detach().to(features.device).requires_grad_() for name, weight in tagger.items()}
    truth, val_truth = truth.to(features.device), val_truth.to(features.device).float()
    optimizer = torch.optim.Adam(tagger.values(), TAGGER_LR, fused=True)
    best, best_loss, best_epoch = tagger, math.inf, 0
    for epoch in range(TAGGER_EPOCHS):
        for images in torch.randperm(len(features)).to(features.device).split(TAGGER_BATCH):
            logits = tag_logits(tagger, features[images])
            loss = F.binary_cross_entropy_with_logits(logits, truth[images].float(), reduction="sum")
            (loss / len(images)).backward()
            optimizer.step()
            optimizer.zero_grad()
        now = {name: weight.detach().clone() for name, weight in tagger.items()}
        val_loss = F.binary_cross_entropy_with_logits(tag_logits(now, val_features), val_truth).item()
        if val_loss < best_loss:
            best, best_loss, best_epoch = now, val_loss, epoch
        if epoch - best_epoch >= TAGGER_PATIENCE:
            break
    return best


def detect_tags_unseen(folds: int, features: Tensor, truth: Tensor, val_features: Tensor, val_truth: Tensor) -> Tensor:
    """Each training image's tags by a tagger fitted on the other folds: as blunt as a new image's."""
    fold = torch.arange(len(features)) % folds
    tags = torch.empty(truth.shape, device=features.device)
    for k in fold.unique():
        tagger = fit_tagger(features[fold != k], truth[fold != k], val_features, val_truth)
        tags[fold == k] = detect_tags(tagger, features[fold == k])
    return tags


# From a decoder, or an ensemble of them, to words: greedy search and beam search.


class Member(NamedTuple):
    """A decoder and what it sees of the images. An ensemble's members have one vocabulary."""

    decoder: Decoder
    weights: Weights
    features: Tensor
    tags: Tensor


class Beams:
    """The members' states for a changing set of unfinished captions."""

    def __init__(self, members: Sequence[Member], images: slice, unk: bool = True) -> None:
        self.members = members
        self.unk = unk  # whether <unk> may be written
        self.states: list[State] = [m.decoder.start(m.weights, m.features[images], m.tags[images]) for m in members]

    def __len__(self) -> int:
        return len(next(iter(self.states[0].values())))

    def read(self, words: Tensor, normalise: bool = True) -> Tensor:
        """(captions, words): the log of the members' mean probability of each next word."""
        steps = [m.decoder.step(m.weights, s, words) for m, s in zip(self.members, self.states, strict=True)]
        self.states = [state for _, state in steps]
        if len(steps) > 1:
            each = torch.stack([logits.log_softmax(1, dtype=torch.float32) for logits, _ in steps])
            scores = each.logsumexp(0) - math.log(len(steps))
        else:
            scores = steps[0][0].log_softmax(1, dtype=torch.float32) if normalise else steps[0][0]
        scores[:, :END] = -math.inf  # padding and the start token are never written
        if not self.unk:
            scores[:, UNKNOWN] = -math.inf
        return scores

    def keep(self, rows: Tensor) -> None:
        self.states = [
            {name: x.index_select(0, rows) if isinstance(x, Tensor) else x for name, x in state.items()}
            for state in self.states
        ]


def likeliest(logits: Tensor, rows: Tensor, place: int) -> Tensor:
    return logits.max(1).indices


def word_by_word(beams: Beams, max_words: int, choose: Callable[[Tensor, Tensor, int], Tensor] = likeliest) -> Tensor:
    """(captions, max_words); a caption stops at its first END. By default this is greedy search."""
    device = beams.members[0].features.device
    written = torch.full((len(beams), max_words), END, device=device)
    images = torch.arange(len(beams), device=device)  # those whose captions are unfinished
    words = torch.full_like(images, START)
    every = 6 if written.is_cuda else 1  # finding the finished captions makes a GPU wait
    for place in range(max_words):
        words = choose(beams.read(words, normalise=False), images, place)
        written[images, place] = words
        if (place + 1) % every == 0:
            going = (written[images, place + 1 - every : place + 1] != END).all(1).nonzero()[:, 0]
            if not len(going):
                break
            if len(going) < len(words):
                images, words = images[going], words[going]
                beams.keep(going)
    return written


def beam_search(beams: Beams, max_words: int, width: int) -> Tensor:
    """(images, max_words): the likeliest caption found, with no length normalisation.

    Each step keeps an image's `width` best continuations; those that end leave the beam. Scores only
    fall, so an image is done once its best finished caption beats all its unfinished ones. A caption
    that reaches `max_words` counts as finished.
    """
    device = beams.members[0].features.device
    n = len(beams)
    best = torch.full((n, max_words), END, device=device)
    best_score = torch.full((n,), -math.inf, device=device)
    # One row per unfinished caption.
    image = torch.arange(n, device=device)
    slot = torch.zeros_like(image)  # its place in that image's beam
    written = best.clone()
    score = torch.zeros_like(best_score)
    words = torch.full_like(image, START)  # the word that it reads next
    for place in range(max_words):
        scores = beams.read(words)
        top, top_words = scores.topk(min(width, scores.shape[1]))  # (rows, k)
        table = top.new_full((n, width, top.shape[1]), -math.inf)
        table[image, slot] = score[:, None] + top
        row_of = image.new_zeros(n, width)
        row_of[image, slot] = torch.arange(len(image), device=device)
        totals, choice = table.flatten(1).topk(width)  # (images, width)
        parent = row_of.gather(1, choice // top.shape[1])
        chosen = top_words[parent, choice % top.shape[1]]
        longer = written[parent]  # (images, width, max_words)
        longer[:, :, place] = chosen

        ended = (chosen == END) | (place == max_words - 1)
        finished, which = totals.masked_fill(~ended, -math.inf).max(1)
        better = finished > best_score
        best = torch.where(better[:, None], longer[torch.arange(n, device=device), which], best)
        best_score = torch.maximum(best_score, finished)

        image, slot = (~ended & (totals > best_score[:, None])).nonzero().unbind(1)
        if not len(image):
            break
        written, score, words = longer[image, slot], totals[image, slot], chosen[image, slot]
        beams.keep(parent[image, slot])
    return best


def in_pieces(members: Sequence[Member], each: int, unk: bool, write: Callable[[Beams], Tensor]) -> list[list[int]]:
    """The captions that `write` gives some images at a time, with `each` rows of states for an image."""
    features = members[0].features
    size = max(1, (16384 if features.is_cuda else 1024) // each)  # a CPU gains from staying in its cache
    captions = []
    for first in range(0, len(features), size):
        written = write(Beams(members, slice(first, first + size), unk))
        captions += [row[: row.index(END)] if END in row else row for row in written.tolist()]
    return captions


@torch.no_grad()
def search(members: Sequence[Member], max_words: int, width: int = 1, unk: bool = True) -> list[list[int]]:
    """Each image's caption, as places in the vocabulary."""
    if width == 1:
        return in_pieces(members, 1, unk, lambda beams: word_by_word(beams, max_words))
    return in_pieces(members, width, unk, lambda beams: beam_search(beams, max_words, width))
