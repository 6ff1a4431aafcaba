"""The decoders of both papers: the LSTM, SCN and its tagger.

Every decoder is this loop, with x_t (embedding,) and h_t, c_t (hidden,), and no masks but under RATT:

    x_t     = a_x ⊙ embed[word_t]                     `Decoder.fold` puts the masks into the weights that read x and h
    i,f,g,o = W x_t + b + U h_{t-1}                   `read` and `drive` have W x_t + b, `recurrent` has U; see `SCN`
    c_t     = σ(f) ⊙ c_{t-1} + σ(i) ⊙ tanh g          `recurrence.cell`
    h_t     = a_h ⊙ σ(o) ⊙ tanh c_t
    p_t     = softmax(classifier h_t + bias)          (the task's words,)

A decoder holds no weights. It names them, says which units each one joins, and computes with whichever it is handed.
The base class, in ratt_captioning/fast/decoder.py, runs the loop.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from config import Config
from ratt_captioning.fast.batches import Batch
from ratt_captioning.fast.decoder import Decoder, Role, State, Weights, project
from ratt_captioning.fast.recurrence import Factored, per_gate
from ratt_captioning.text import Tokens


class LSTM(Decoder):
    """RATT's decoder, and the SCN poster's baselines."""

    @staticmethod
    def plain_outputs(w: Weights, feature: Tensor, words: Tensor) -> Tensor:
        """RATT's decoder on one caption, as its equations are written: h after each word, (words, hidden).

        This is for reading, and no run calls it. What trains is `Decoder.outputs`, made of the methods below and
        `recurrence.cell`; a test holds the two equal. tests/plain.py has the other decoders in this form.
        """
        image = w["image"] @ feature + w["image_bias"][:, 0]
        bias = (w["input_bias"] + w["recurrent_bias"])[..., 0]  # (gates, hidden)
        h = c = torch.zeros_like(bias[0])
        outputs = []
        for x in [image, *w["embed"][words]]:
            i, f, g, o = w["input"] @ x + w["recurrent"] @ h + bias
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs[1:])  # the image's own step predicts nothing

    def __init__(self, config: Config, feature_width: int, wiring: "Wiring") -> None:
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
        first = w["image_bias"].flatten()
        for name, seen in (("image", features), ("first_tags", tags)):
            if name in w:
                first = torch.addmm(first, seen, w[name].T)
        context = {"first_input": first}
        if "step_tags" in w:
            context["every_step"] = project(tags, w["step_tags"])
        return context

    def recurrent(self, w: Weights, context: State) -> tuple[Tensor, ...]:
        return (w["recurrent"].flatten(0, 1),)

    def read(self, w: Weights, x: Tensor) -> Tensor:
        return F.linear(x, w["input"].flatten(0, 1), (w["input_bias"] + w["recurrent_bias"]).flatten())

    def drive(self, w: Weights, read: Tensor, context: State) -> Tensor:
        return read + context["every_step"] if "every_step" in context else read


class SCN(Decoder):
    """The poster's equations, with the tags s (tags,) and the feature v (width,):

    eq. 8   x̃ = W_b s ⊙ W_c x_{t-1}                   (factors,)  `context` has W_b s, `read` W_c x, `drive` the ⊙
            h̃ = U_b s ⊙ U_c h_{t-1}                   (factors,)  `context` has U_b s, `recurrence.Factored` the rest
    eq. 9   h_t = σ(W_a x̃ + U_a h̃ + 1(t = 1) C v)     (hidden,)   we add a bias; SCN-LSTM has this sum for each gate

    W is "input", U "recurrent" and C "image".
    """

    recurrent_map = Factored

    def __init__(self, config: Config, feature_width: int, wiring: "Wiring") -> None:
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
        return project(x, w["input_c"])

    def drive(self, w: Weights, read: Tensor, context: State) -> Tensor:
        return per_gate(read * context["input_tags"], w["input_a"].mT) + w["recurrent_bias"].flatten()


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


def make_decoder(config: Config, feature_width: int) -> Decoder:
    wiring = WIRING[config.decoder]
    return (SCN if wiring.composed else LSTM)(config, feature_width, wiring)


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
        return features.new_zeros(len(features), 0)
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
