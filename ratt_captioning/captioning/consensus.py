"""`--neighbours`: the choice among a model's own captions for a photo, by consensus.

The one is taken that agrees most with the others, and with the captions of the nearest training photos.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evaluate import References, length_penalty
from ratt_captioning.scoring.ngrams import count_grams
from ratt_captioning.scoring.treebank import Sentence, words

SAMPLES = 32
TEMPERATURE = 0.6
KEPT = 2000  # training photos a task


def nearest_photos(features: Tensor, among: Tensor, count: int) -> list[list[int]]:
    """For each photo, the places of the others with the highest cosine, once the others' mean is taken off."""
    mean = among.mean(0, dtype=torch.float32)
    others = F.normalize(among - mean)
    found = [((some - mean) @ others.T).topk(min(count, len(others))).indices for some in features.split(256)]
    return torch.cat(found).tolist()


class Neighbours:
    """The features and captions of some of a task's training photos."""

    def __init__(self, features: Tensor, captions: list[list[str]]) -> None:
        self.features, self.captions = features, captions

    @classmethod
    def sampled(cls, features: Tensor, captions: Sequence[Sequence[str]]) -> "Neighbours":
        kept = np.random.default_rng(0).permutation(len(captions))[:KEPT].tolist()
        return cls(features[kept], [list(captions[place]) for place in kept])

    @cached_property
    def references(self) -> References:
        return References.of(self.captions)

    def consensus(self, features: Tensor, candidates: Sequence[Sequence[str]], count: int) -> list[str]:
        """Each photo's best candidate. Its judges are its other candidates, and the captions of `count` neighbours."""
        chosen = []
        for own, places in zip(candidates, nearest_photos(features, self.features, count), strict=True):
            theirs = [sentence for place in places for sentence in self.references.references[place]]
            agreement = self._agreement([*map(words, own), *theirs], len(own))
            chosen.append(own[int(agreement.argmax())])
        return chosen

    def _agreement(self, sentences: Sequence[Sentence], candidates: int) -> np.ndarray:
        """(candidates,) for each of the first sentences, nearly its CIDEr-D against all the others."""
        similarity = np.zeros((candidates, len(sentences)))
        for grams, frequency in zip(count_grams(sentences), self.references.frequencies, strict=True):
            codes, column = np.unique(grams.code, return_inverse=True)
            times = np.zeros((len(sentences), len(codes)))
            times[grams.sentence, column] = grams.times
            vectors = times * np.log((1 + len(self.captions)) / np.maximum(frequency[codes], 1))
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)
            once = vectors[:candidates] / times[:candidates].clip(min=1)  # a repeat earns nothing
            similarity += once @ vectors.T
        lengths = np.array(list(map(len, sentences)))
        similarity *= length_penalty(lengths[:candidates, None] - lengths)
        return similarity.sum(1) - similarity.diagonal()
