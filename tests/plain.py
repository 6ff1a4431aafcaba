"""The slow, obvious versions, written from the equations. Tests compare with them; the benchmark times them."""

import math

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from data import END, START


def lstm_outputs(w, feature, words):
    """RATT's decoder on one caption, as its equations are written: h after each word, (words, hidden)."""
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


def ewc_penalty(strategy, lesson):
    """λ/2 · Σ_i F_i (θ_i − θ*_i)²."""
    return sum((strategy.stiffness[n] * (w - strategy.anchor[n]) ** 2).sum() for n, w in lesson.weights.items()) / 2


def step_by_step(kind, w, feature, tags, words, masks=None):
    """Logits of one caption, one step and one gate at a time, with the masks on the units themselves.

    SCN's matrices are the explicit sum of one matrix per tag (poster, eq. 5 and 10).
    """
    a = dict.fromkeys(["x", "h"], 1) | dict.fromkeys(["x_factor", "h_factor"], [1] * 4) | (masks or {})
    gates = range(len(w["recurrent_bias"]))
    inputs = [w["embed"][word] for word in words]
    every = [w["recurrent_bias"][g, :, 0] for g in gates]
    first = [0] * len(gates)
    if kind.startswith("scn"):

        def composed(name, g, factors):
            wa, wb, wc = (w[f"{name}_{part}"][g] for part in "abc")
            return sum(s * (wa @ torch.diag(wb[:, k] * factors[g]) @ wc) for k, s in enumerate(tags))

        from_x = [composed("input", g, a["x_factor"]) for g in gates]
        from_h = [composed("recurrent", g, a["h_factor"]) for g in gates]
        if kind != "scn-lstm-t":
            first = [w["image"][g] @ feature for g in gates]
    else:
        from_x, from_h = w["input"], w["recurrent"]
        image = w["image_bias"][:, 0]
        if kind != "lstm-t":
            image = image + w["image"] @ feature
        if kind in ("lstm-t", "lstm-rt"):
            image = image + w["first_tags"] @ tags
        inputs.insert(0, image)
        every = [every[g] + w["input_bias"][g, :, 0] for g in gates]
        if kind == "lstm-rt2":
            every = [every[g] + w["step_tags"][g] @ tags for g in gates]

    h = c = torch.zeros_like(every[0])
    logits = []
    for t, x in enumerate(inputs):
        z = [from_x[g] @ (a["x"] * x) + from_h[g] @ h + every[g] + (0 if t else first[g]) for g in gates]
        if kind == "scn-rnn":
            h = a["h"] * z[0].sigmoid()
        else:
            c = z[1].sigmoid() * c + z[0].sigmoid() * z[2].tanh()
            h = a["h"] * z[3].sigmoid() * c.tanh()
        logits.append(w["classifier"] @ h + w["classifier_bias"][:, 0])
    return torch.stack(logits[-len(words) :])


class PlainLSTM(nn.Module):
    """An LSTMCell stepped over a packed batch, with the classifier over all words."""

    def __init__(self, width, embedding, hidden, words):
        super().__init__()
        self.image, self.embed = nn.Linear(width, embedding), nn.Embedding(words, embedding)
        self.cell, self.classifier = nn.LSTMCell(embedding, hidden), nn.Linear(hidden, words)

    def forward(self, features, tags, inputs, lengths):
        packed = pack_padded_sequence(self.embed(inputs), lengths, batch_first=True)
        h, c = self.cell(self.image(features))
        outputs = []
        for x in packed.data.split(packed.batch_sizes.tolist()):
            h, c = self.cell(x, (h[: len(x)], c[: len(x)]))
            outputs.append(h)
        return self.classifier(torch.cat(outputs))


class PlainSCN(nn.Module):
    """Eq. 8-9 as they are printed: gate by gate, inside the time loop."""

    def __init__(self, width, embedding, hidden, factors, tags, words):
        super().__init__()
        shapes = dict(
            wa=(factors, hidden), wb=(tags, factors), wc=(embedding, factors), c=(width, hidden),
            ua=(factors, hidden), ub=(tags, factors), uc=(hidden, factors),
        )  # fmt: skip
        self.gates = nn.ModuleList(
            nn.ModuleDict({name: nn.Linear(*shape, bias=name == "wa") for name, shape in shapes.items()})
            for _ in range(4)
        )
        self.embed, self.classifier = nn.Embedding(words, embedding), nn.Linear(hidden, words)
        self.dropout = nn.Dropout(0.5)

    def forward(self, features, tags, inputs, lengths):
        packed = pack_padded_sequence(self.embed(inputs), lengths, batch_first=True)
        h = c = features.new_zeros(len(features), self.classifier.in_features)
        outputs = []
        for x in self.dropout(packed.data).split(packed.batch_sizes.tolist()):
            s, h, c = tags[: len(x)], h[: len(x)], c[: len(x)]
            i, f, g, o = (
                m.wa(m.wb(s) * m.wc(x)) + m.ua(m.ub(s) * m.uc(h)) + (0 if outputs else m.c(features))
                for m in self.gates
            )
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return self.classifier(self.dropout(torch.cat(outputs)))


@torch.no_grad()
def beam_one_image(member, image, max_words, width):
    """Beam search for one image, its beam in one batch; it stops once nothing can beat its best."""
    decoder, w, features, tags = member
    state = decoder.start(w, features[image : image + 1], tags[image : image + 1])
    beam, scores, best = [[START]], torch.zeros(1, device=features.device), (-math.inf, [])
    for place in range(max_words):
        logits, state = decoder.step(w, state, torch.tensor([b[-1] for b in beam], device=features.device))
        totals = scores[:, None] + logits.log_softmax(1, dtype=torch.float32)
        totals[:, :END] = -math.inf
        top, choice = totals.flatten().topk(min(width, totals.numel()))
        going = []
        for score, (row, word) in zip(top.tolist(), (divmod(i, logits.shape[1]) for i in choice.tolist()), strict=True):
            if word == END or place == max_words - 1:
                best = max(best, (score, beam[row][1:] + [word] * (word != END)))
            elif score > best[0]:
                going.append((score, row, beam[row] + [word]))
        if not going:
            break
        scores, rows, beam = zip(*going, strict=True)
        scores, rows = (torch.tensor(x, device=features.device) for x in (scores, rows))
        state = {name: x[rows] for name, x in state.items()}
    return best[1]


def mean_ap(probabilities, truth):
    """Mean average precision, over the tags that occur."""
    ranked = truth.gather(0, probabilities.argsort(dim=0, descending=True, stable=True)).float()
    precision_at = ranked.cumsum(0) / torch.arange(1, len(ranked) + 1)[:, None]
    return float(((precision_at * ranked).sum(0) / ranked.sum(0)).nanmean())
