"""What all decoders share: their weights by name, cutting those to a task, and the fast form of the time loop."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from config import Config
from ratt_captioning.fast.batches import Batch, Examples
from ratt_captioning.fast.recurrence import Plain, Recurrence, cell, padded
from ratt_captioning.storage.older import rules_of
from ratt_captioning.text import Tokens, joined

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
        self.parts: dict[str, str] = {}  # a weight's name in ratt+'s --own, where its own name does not show it
        self.roles = {
            "embed": Role("word", "x"),
            "classifier": Role("word", "h"),
            "classifier_bias": Role("word", "one"),
            "recurrent_bias": Role("h", "one", gated=True),
        }

    @property
    def reads_tags(self) -> bool:
        return any("tag" in (role.outputs, role.inputs) for role in self.roles.values())

    def draw(self, words: int, tags: int) -> Weights:
        """Fresh weights from torch's generator: as torch's own layers start, unless a range is set."""
        return {name: self.draw_weight(name, words, tags) for name in self.roles}

    def tokens(self, captions: Sequence[Sequence[str]]) -> Tokens:
        return Tokens.of(captions, rules_of(self.config))

    def text(self, words: Sequence[str]) -> str:
        return joined(words, rules_of(self.config))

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
        """Teacher-forced h: (slots, hidden). This is the fast form of `LSTM.plain_outputs`, for every decoder.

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
