"""From a trained decoder, or an ensemble of them, to word sequences: greedy and beam search."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from models import Decoder, State, Weights
from ratt_captioning.text import END, START


class Member(NamedTuple):
    """A decoder and what it sees of the images. An ensemble's members have one vocabulary."""

    decoder: Decoder
    weights: Weights
    features: Tensor
    tags: Tensor


class Beams:
    """The members' states for a changing set of unfinished captions."""

    def __init__(self, members: Sequence[Member], images: slice) -> None:
        self.members = members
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
        return scores

    def keep(self, rows: Tensor) -> None:
        self.states = [{name: x.index_select(0, rows) for name, x in s.items()} for s in self.states]


def greedy(beams: Beams, max_words: int) -> Tensor:
    """(images, max_words); a caption stops at its first END."""
    device = beams.members[0].features.device
    written = torch.full((len(beams), max_words), END, device=device)
    images = torch.arange(len(beams), device=device)  # those whose captions are unfinished
    words = torch.full_like(images, START)
    every = 6 if written.is_cuda else 1  # finding the finished captions makes a GPU wait
    for place in range(max_words):
        words = beams.read(words, normalise=False).max(1).indices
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


@torch.no_grad()
def search(members: Sequence[Member], max_words: int, width: int = 1) -> list[list[int]]:
    """Each image's caption, as places in the vocabulary."""
    features = members[0].features
    size = max(1, (16384 if features.is_cuda else 1024) // width)  # a CPU gains from staying in its cache
    captions = []
    for first in range(0, len(features), size):
        beams = Beams(members, slice(first, first + size))
        written = greedy(beams, max_words) if width == 1 else beam_search(beams, max_words, width)
        captions += [row[: row.index(END)] if END in row else row for row in written.tolist()]
    return captions
