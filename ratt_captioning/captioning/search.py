"""From a trained decoder, or an ensemble of them, to word sequences: greedy search, beam search and sampling."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ratt_captioning.fast.decoder import Decoder, State, Weights
from ratt_captioning.text import END, START, UNKNOWN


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


def _in_pieces(
    members: Sequence[Member], rows_each: int, unk: bool, write: Callable[[Beams], Tensor]
) -> list[list[int]]:
    features = members[0].features
    size = max(1, (16384 if features.is_cuda else 1024) // rows_each)  # a CPU gains from staying in its cache
    captions = []
    for first in range(0, len(features), size):
        written = write(Beams(members, slice(first, first + size), unk))
        captions += [row[: row.index(END)] if END in row else row for row in written.tolist()]
    return captions


@torch.no_grad()
def search(members: Sequence[Member], max_words: int, width: int = 1, unk: bool = True) -> list[list[int]]:
    """Each image's caption, as places in the vocabulary."""
    if width == 1:
        return _in_pieces(members, 1, unk, lambda beams: word_by_word(beams, max_words))
    return _in_pieces(members, width, unk, lambda beams: beam_search(beams, max_words, width))


@torch.no_grad()
def sample(members: Sequence[Member], max_words: int, count: int, temperature: float) -> list[list[int]]:
    """`count` captions of each image in turn. All images get the same random numbers, so none depends on another."""
    device = members[0].features.device
    order = torch.rand(max_words, count, generator=torch.Generator().manual_seed(0)).argsort(1)
    numbers = ((order + 0.5) / count).to(device)  # at each place, evenly spread between 0 and 1

    def drawn(logits: Tensor, rows: Tensor, place: int) -> Tensor:
        below = (logits.float() / temperature).softmax(1).cumsum(1)
        return torch.searchsorted(below, numbers[place, rows % count, None] * below[:, -1:])[:, 0]

    def write(beams: Beams) -> Tensor:
        beams.keep(torch.arange(len(beams) * count, device=device) // count)
        return word_by_word(beams, max_words, drawn)

    return _in_pieces(members, count, False, write)
