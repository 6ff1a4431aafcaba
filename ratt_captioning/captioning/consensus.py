"""Captions chosen by the captions of a photo's nearest training photos: the lookup, and the consensus of --neighbours.

Both take the candidate that agrees most, by CIDEr-D, with some weighted judges. The lookup has no model. The consensus
adds a model's captions, and validation data decides how far to trust them.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evaluate import References, Sentence, count_grams, length_penalty, owned, words
from models import Beams, Member, in_pieces, word_by_word
from ratt_captioning.storage import older
from ratt_captioning.storage.layouts import LOOKUP
from ratt_captioning.vision.feature_files import means_of

SAMPLES = 32  # of the model, beside its likeliest caption
TEMPERATURE = 0.6  # of those samples
KEPT = 10_000  # training photos a task
DECIDING = 500  # the most validation photos that decide the trust in the model
JUDGES = 200  # photos
RIDGE = 1.0
SELF = 0.5  # of its weight, what counts when a training caption judges itself; a model's never does
LOOKUP_PHOTOS = 100
LOOKUP_TEMPERATURE = 0.2

# The ways to choose a caption, by their trust in the model. The values are its captions' share of the judges' weight.
# The last way is `LOOKUP`, which does not trust it at all.
PROPOSES, JUDGES_A_QUARTER = "it proposes", "it judges a quarter"
SHARES = {PROPOSES: 0.0, JUDGES_A_QUARTER: 0.25, "it judges half": 0.5, "it judges all": 1.0}
Texts = Sequence[Sequence[str]]  # some captions of each photo


@torch.no_grad()
def sample(members: Sequence[Member], max_words: int, count: int) -> list[list[int]]:
    """`count` captions of each image in turn. All images get the same random numbers, so none depends on another."""
    device = members[0].features.device
    order = torch.rand(max_words, count, generator=torch.Generator().manual_seed(0)).argsort(1)
    numbers = ((order + 0.5) / count).to(device)  # at each place, evenly spread between 0 and 1

    def drawn(logits: Tensor, rows: Tensor, place: int) -> Tensor:
        below = (logits.float() / TEMPERATURE).softmax(1).cumsum(1)
        return torch.searchsorted(below, numbers[place, rows % count, None] * below[:, -1:])[:, 0]

    def write(beams: Beams) -> Tensor:
        beams.keep(torch.arange(len(beams) * count, device=device) // count)
        return word_by_word(beams, max_words, drawn)

    return in_pieces(members, count, False, write)


class Neighbours:
    """The features and captions of some of a task's training photos."""

    def __init__(self, features: Tensor, captions: Texts, trust: str = PROPOSES, likeness: Any = None) -> None:
        self.features, self.captions, self.trust = means_of(features), captions, trust
        self.likeness = getattr(features, "likeness", likeness)  # the features of --neighbour-encoder

    @classmethod
    def sampled(cls, features: Tensor, captions: Texts, trust: str = PROPOSES) -> "Neighbours":
        kept = np.sort(np.random.default_rng(0).permutation(len(captions))[:KEPT]).tolist()
        return cls(features[kept], [list(captions[place]) for place in kept], trust)

    @cached_property
    def references(self) -> References:
        return References.of(self.captions)

    def saved(self) -> list[object]:
        return [self.features, self.captions, self.trust, self.likeness]

    @cached_property
    def typed(self) -> set[str]:
        return {caption for group in self.captions for caption in group}

    @cached_property
    def _sentences(self) -> set[Sentence]:
        return {sentence for group in self.references.references for sentence in group}

    def has(self, caption: str) -> bool:
        """Whether a training photo has this caption, word for word."""
        return words(caption) in self._sentences

    def lookup(self, features: Tensor) -> list[str]:
        """For each photo, the training caption that agrees most with those of its nearest photos."""
        chosen = []
        for photo, places, others in self._nearest(features, LOOKUP_PHOTOS):
            weights = (others @ photo / LOOKUP_TEMPERATURE).softmax(0)
            judges, shares = self._judges(places, weights)
            merit, _ = self._agreement(judges, shares[:, None], candidates=len(judges))
            chosen.append([caption for place in places for caption in self.captions[place]][merit.argmax()])
        return chosen

    def consensus(self, features: Tensor, written: Texts, count: int, max_words: int) -> list[str]:
        """Each photo's caption, from those that a model has `written` for it and those of `count` neighbours."""
        if self.trust == LOOKUP:
            return self.lookup(features)
        if self.trust == older.EQUAL_JUDGES:
            each = zip(written, self._nearest(features, count), strict=True)
            return [older.by_equal_judges(own, places, self.references) for own, (_, places, _) in each]
        return self.by_trust(features, written, count, max_words)[self.trust]

    def by_trust(self, features: Tensor, written: Texts, count: int, max_words: int = 0) -> dict[str, list[str]]:
        """The photos' captions under each of `SHARES`. None has more than `max_words`, unless that is 0."""
        chosen: dict[str, list[str]] = {trust: [] for trust in SHARES}
        for own, (photo, places, others) in zip(written, self._nearest(features, max(JUDGES, count)), strict=True):
            copies = [caption for place in places[:count] for caption in self.captions[place]]
            judges, shares = self._judges(places, ridge_weights(photo, others))
            sentences = [*map(words, own), *judges]
            candidates = [*own, *copies]
            panels = np.zeros((len(sentences), 2))
            panels[: len(own), 0] = 1 / max(len(own) - 1, 1)
            panels[len(own) :, 1] = shares
            by_all, by_itself = self._agreement(sentences, panels, len(candidates))
            by_model, by_photos = (by_all - by_itself * [1, 1 - SELF]).T
            too_long = np.array([0 < max_words < len(sentence) for sentence in sentences[: len(candidates)]])
            for trust, share in SHARES.items():
                merit = np.where(too_long, -np.inf, share * by_model + (1 - share) * by_photos)
                chosen[trust].append(candidates[merit.argmax()])
        return chosen

    def choose_trust(self, features: Tensor, written: Texts, count: int, max_words: int, truth: References) -> None:
        """On validation photos. They may be few, so a way must lead `trust` by two standard errors to replace it."""
        captions = self.by_trust(features, written, count, max_words)
        if not max_words:  # which the lookup does not keep to
            captions[LOOKUP] = self.lookup(features)
        cider = {trust: truth.cider(list(map(words, found))) for trust, found in captions.items()}

        def sure_lead(trust: str) -> float:
            lead = cider[trust] - cider[self.trust]
            return lead.mean() - 2 * lead.std() / max(len(lead) - 1, 1) ** 0.5

        self.trust = max([self.trust, *cider], key=sure_lead)  # of equals, the first

    def _nearest(self, features: Tensor, count: int) -> Iterator[tuple[Tensor, list[int], Tensor]]:
        """For each photo: its direction from the training photos' mean, and its neighbours' places and directions."""
        known, asked = self.likeness, getattr(features, "likeness", None)
        if known is None or asked is None:
            known, asked = self.features, means_of(features)
        mean = known.mean(0, dtype=torch.float32)
        others = F.normalize(known - mean)
        for some in asked.split(256):
            photos = F.normalize(some - mean)
            nearest = (photos @ others.T).topk(min(count, len(others))).indices
            for photo, places in zip(photos, nearest, strict=True):
                yield photo, places.tolist(), others[places]

    def _judges(self, places: list[int], weights: Tensor) -> tuple[list[Sentence], np.ndarray]:
        """Some photos' captions. Those of a photo share its weight."""
        counts = self.references.counts[places]
        sentences = [sentence for place in places for sentence in self.references.references[place]]
        return sentences, np.repeat(weights.cpu().numpy() / counts, counts)

    def _agreement(self, judges: Sequence[Sentence], panels: np.ndarray, candidates: int) -> tuple[np.ndarray, ...]:
        """For each of the first judges: (candidates, panels) its weighted CIDEr-D against all of them, up to a factor,
        and the part of that which it gave itself. `panels` has a column of weights for each way to weigh the judges.
        """
        lengths = np.array(list(map(len, judges)))
        distinct, length_of = np.unique(lengths, return_inverse=True)
        penalty = length_penalty(distinct[:, None] - distinct)
        by_others = np.zeros((candidates, panels.shape[1]))
        own = np.zeros(candidates)
        for matches in self._matches(judges):
            judge, code, said, heard = matches
            own += np.bincount(judge, said * heard, len(judges))[:candidates]
            # Only an n-gram counts that a candidate shares with another sentence, and most of the longer ones do not.
            _, row, times = np.unique(code, return_inverse=True, return_counts=True)
            is_shared = (times > 1) & (np.bincount(row, judge < candidates) > 0)
            judge, code, said, heard = (values[is_shared[row]] for values in matches)
            # Adding the judges up by n-gram and length first spares comparing each candidate with each judge.
            cell = np.unique(code, return_inverse=True)[1] * len(distinct) + length_of[judge]
            for panel, weights in enumerate(panels.T):
                votes = heard * weights[judge]
                totals = np.bincount(cell, votes, is_shared.sum() * len(distinct)).reshape(-1, len(distinct)) @ penalty
                earned = said * (totals.ravel()[cell] - votes)
                by_others[:, panel] += np.bincount(judge, earned, len(judges))[:candidates]
        by_itself = own[:, None] * panels[:candidates]
        return by_others + by_itself, by_itself

    def _matches(self, sentences: Sequence[Sentence]) -> Iterator[tuple[np.ndarray, ...]]:
        """For each n, each n-gram's sentence and code, and its factors in CIDEr-D as a candidate's and as a judge's.

        An n-gram's second occurrence has a code of its own, and matches only a second one: CIDEr-D's clipping.
        """
        for grams, frequency in zip(count_grams(sentences), self.references.frequencies, strict=True):
            rarity = np.log(len(self.captions) / np.maximum(frequency[grams.code], 1))
            norms = np.bincount(grams.sentence, (grams.times * rarity) ** 2).clip(min=1e-18) ** 0.5
            factor = rarity / norms[grams.sentence]
            each = np.repeat(np.arange(len(factor)), grams.times)
            occurrence = np.arange(len(each)) - np.searchsorted(each, each)
            yield grams.sentence[each], owned(grams.code[each], occurrence), factor[each], (factor * grams.times)[each]


def ridge_weights(photo: Tensor, others: Tensor) -> Tensor:
    """The weights with which a ridge regression on some photos' features predicts anything about another photo.

    They sum to 1. Unlike the lookup's, they are shared among photos that are alike, and may be negative.
    """
    mean = others.mean(0)
    centred = others - mean
    gram = centred @ centred.T + RIDGE * torch.eye(len(others), device=others.device)
    return 1 / len(others) + torch.linalg.solve(gram, centred @ (photo - mean))
