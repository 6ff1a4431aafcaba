"""The RATT paper's forgetting, and BLEU-1 to 4, ROUGE-L and CIDEr-D as pycocoevalcap defines them.

python evaluate.py REFERENCES.json RESULTS.json [--meteor]
"""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from ratt_captioning.errors import UserError, exit_status, offered_flags
from ratt_captioning.rules import Rules
from ratt_captioning.scoring.meteor import meteor, meteor_obstacle
from ratt_captioning.scoring.ngrams import Lookup, count_grams, owned
from ratt_captioning.scoring.results_files import paired
from ratt_captioning.scoring.treebank import Sentence, words
from ratt_captioning.text import SPECIALS, UNKNOWN, tokenize

METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr")
AUTHORS_REFERENCES = 5  # --recipe authors scores against an image's first five
VISIBLE = 0.0005  # the least score, or change in one, that three decimals show
_CIDER_SIGMA = 6  # words: the width of the penalty on a difference in length
_CIDER_SCALE = 10


def forgetting(fresh: np.ndarray, final: np.ndarray) -> np.ndarray:
    """The percentage of a task's score, right after it was learned, that is lost after the last task."""
    return 100 - percent(final, of=fresh)


def percent(score: np.ndarray | float, of: np.ndarray | float) -> np.ndarray:
    """Undefined where `of` is printed as 0. BLEU is smoothed, so with no match it is tiny but never 0."""
    return 100 * (score / np.where(of >= VISIBLE, of, np.nan))


def bleu(counts: np.ndarray) -> np.ndarray:
    """Corpus BLEU-1 to 4 from `bleu_counts`."""
    return bleu_of_totals(counts.sum(0))


def bleu_of_totals(totals: np.ndarray) -> np.ndarray:
    """BLEU-n = brevity penalty · (p_1 ⋯ p_n)^(1/n), from (..., 10) to (..., 4).

    The two small terms are pycocoevalcap's guards against 0.
    """
    matches, grams, length, closest = np.split(totals, [4, 8, 9], axis=-1)
    precision = (matches + 1e-15) / (grams + 1e-9)
    brevity = np.exp(np.minimum(0, 1 - (closest + 1e-9) / (length + 1e-15)))
    return brevity * np.cumprod(precision, -1) ** (1 / np.arange(1, 5))


class References:
    """The references of some images, counted once and then used for any number of results."""

    def __init__(self, references: Sequence[Sequence[Sentence]]) -> None:
        self.references = references
        self.size = len(references)
        self.counts = np.array([len(group) for group in references])
        self.image = np.repeat(np.arange(self.size), self.counts)  # (references,)
        flat = list(chain.from_iterable(references))
        self.lengths = np.array([len(sentence) for sentence in flat])
        self.grams = list(count_grams(flat))
        self.most = [Lookup(owned(g.code, self.image[g.sentence]), g.times) for g in self.grams]

    @classmethod
    def of(cls, captions: Sequence[Sequence[str]]) -> "References":
        """From each image's raw captions."""
        return cls([[words(caption) for caption in group] for group in captions])

    @classmethod
    def as_authors(cls, captions: Sequence[Sequence[str]], vocabulary: Sequence[str], rules: Rules) -> "References":
        """As the RATT authors scored, for `Bleu_4_paper`: punctuation is kept, and rare words become <unk>."""
        known = set(vocabulary)

        def rewritten(caption: str) -> list[str]:
            return [word if word in known else SPECIALS[UNKNOWN] for word in tokenize(caption, rules)]

        return cls([[rewritten(caption) for caption in group] for group in captions])

    def bleu_counts(self, results: Sequence[Sentence]) -> np.ndarray:
        """(images, 10): clipped matches and n-grams for n = 1 to 4, length, closest reference length."""
        length = np.array([len(sentence) for sentence in results])
        matches = [
            np.bincount(g.sentence, np.minimum(g.times, most[owned(g.code, g.sentence)]), self.size)
            for g, most in zip(count_grams(results), self.most, strict=True)
        ]
        by_gap = np.lexsort((self.lengths, abs(self.lengths - length[self.image]), self.image))
        closest = self.lengths[by_gap[np.cumsum(self.counts) - self.counts]]
        return np.stack([*matches, *(np.maximum(length - n, 0) for n in range(4)), length, closest], 1)

    @cached_property
    def frequencies(self) -> list[Lookup]:
        """For each n, the number of images whose references hold an n-gram."""
        tables = []
        for g in self.grams:
            _, first = np.unique(owned(g.code, self.image[g.sentence]), return_index=True)
            tables.append(Lookup(*np.unique(g.code[first], return_counts=True)))
        return tables

    def cider(self, results: Sequence[Sentence]) -> np.ndarray:
        """(images,) CIDEr-D: clipped cosine of tf-idf vectors, with a penalty on the length gap."""
        similarity = np.zeros(len(self.image))
        for ours, theirs, frequency in zip(count_grams(results), self.grams, self.frequencies, strict=True):
            our, their = (g.times * np.log(self.size / np.maximum(frequency[g.code], 1)) for g in (ours, theirs))
            facing = Lookup(owned(ours.code, ours.sentence), our)
            clipped = np.minimum(facing[owned(theirs.code, self.image[theirs.sentence])], their)
            product = np.bincount(theirs.sentence, clipped * their, len(self.image))
            squares = np.bincount(ours.sentence, our**2, self.size)[self.image]
            squares = squares * np.bincount(theirs.sentence, their**2, len(self.image))
            similarity += product / np.sqrt(np.where(squares > 0, squares, 1))
        # The peer measures a sentence in bigrams, which matters only when it is empty.
        length = np.array([max(len(sentence), 1) for sentence in results])
        gap = length[self.image] - np.maximum(self.lengths, 1)
        mean_over_n = similarity / len(self.grams)
        return _CIDER_SCALE * np.bincount(self.image, mean_over_n * length_penalty(gap)) / self.counts

    def scores(self, results: Sequence[Sentence]) -> dict[str, float]:
        rouge = [rouge_l(*pair) for pair in zip(results, self.references, strict=True)]
        values = [*bleu(self.bleu_counts(results)), np.mean(rouge), self.cider(results).mean()]
        return dict(zip(METRICS, map(float, values), strict=True))


def length_penalty(gap: np.ndarray) -> np.ndarray:
    """CIDEr-D's factor for a difference in length."""
    return np.exp(-(gap**2) / (2 * _CIDER_SIGMA**2))


def rouge_l(result: Sentence, references: Sequence[Sentence], beta: float = 1.2) -> float:
    """F-measure of the best precision and the best recall of the longest common subsequence."""
    places: dict[str, int] = {}
    for place, word in enumerate(result):
        places[word] = places.get(word, 0) | 1 << place
    everything = (1 << len(result)) - 1
    precision = recall = 0.0
    for reference in references:
        row = everything  # a row of the usual table as bits: 0 where the subsequence grows
        for word in reference:
            matched = row & places.get(word, 0)
            row = (row + matched) | (row - matched)
        if common := len(result) - (row & everything).bit_count():
            precision = max(precision, common / len(result))
            recall = max(recall, common / len(reference))
    return (1 + beta**2) * precision * recall / (recall + beta**2 * precision) if recall else 0.0


def score_files(references_path: Path, results_path: Path, with_meteor: bool = False) -> dict[str, float]:
    if with_meteor and (obstacle := meteor_obstacle()):
        raise UserError(obstacle)
    truth, found = paired(references_path, results_path)
    references = References.of(truth)
    results = [words(caption) for caption in found]
    scores = references.scores(results)
    if with_meteor:
        scores["METEOR"] = meteor(references.references, results)
    return scores


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Score captions; prints one JSON object.")
    parser.add_argument("references", type=Path, help="captions in COCO's annotation format")
    parser.add_argument("results", type=Path, help="one caption an image, in COCO's results format")
    parser.add_argument("--meteor", action="store_true", help="add METEOR (needs Java and pycocoevalcap)")
    args = parser.parse_args(argv)

    def score() -> None:
        offered_flags.set({"--meteor"})
        print(json.dumps(score_files(args.references, args.results, args.meteor)))

    return exit_status(score)


if __name__ == "__main__":
    sys.exit(main())
