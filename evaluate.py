"""The RATT paper's forgetting, and BLEU-1 to 4, ROUGE-L and CIDEr-D as pycocoevalcap defines them.

python evaluate.py REFERENCES.json RESULTS.json [--meteor]
"""

import hashlib
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import chain
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from data import SPECIALS, SPLIT_BY_NLTK, TYPESET, UNKNOWN, Rules, in_characters, tokenize, unescaped

Sentence = Sequence[str]
METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr")
SCORE_KEYS = (*METRICS, "Bleu_4_paper")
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
    def frequencies(self) -> list["Lookup"]:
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


class Point(TypedDict):
    """One epoch of the curves."""

    task: str
    epoch: int
    is_joint: NotRequired[bool]  # `task` is then "all"
    phase: NotRequired[int]  # of a strategy that has several, after the first
    loss: float
    Bleu_4: dict[str, float]  # greedy, on each task's validation images
    parts: NotRequired[dict[str, float]]  # of the loss, by name
    Bleu_4_paper: NotRequired[float]  # of the task in training, where that picks the epoch
    val_loss: NotRequired[float]
    seconds: dict[str, float]  # "train", "validate" and, in a task's last epoch, "other": its tagger or Fisher pass


# The words that are scored: those of pycocoevalcap's Java tokeniser, without Java.

SCORER = 3  # the rules of `words`. Raise it when they change: stored captions are then scored again
PUNCTUATION = frozenset(["", "''", "'", "``", "`", "?", "!", ",", ":", ";", "-", "--", "\u2013", "\u2014", "\u2026"])
_PLAIN = re.compile(r"(?:[a-zA-Z ]|, )*+\.?")  # nearly every caption; a split at spaces is many times faster
_SHORTENED = (  # the abbreviations that keep their full stop
    "mrs? ms drs? profs? st ste ave blvd rd mt ft jr sr etc vs inc co corp ltd bros univ dept gen gov sgt lt col capt "
    "rev jan feb mar apr jun jul aug sept? oct nov dec mon tues? wed thu thurs fri calif penn ky fla"
).replace(" ", "|")
_SIGNS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_SIGNS |= {"€": "$", "£": "#", "¢": "cents", "½": "1/2", "¼": "1/4", "¾": "3/4"} | dict.fromkeys('".«»', "")


@cache
def _treebank() -> re.Pattern[str]:
    """The Penn Treebank's tokens as pycocoevalcap's Java tokeniser cuts them; the first pattern that fits wins."""
    marks = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c) in ("Mn", "Mc"))
    letter = rf"(?:[^\W\d_½¼¾]|[{marks}])"
    part = rf"(?:{letter}|\d)+"
    clitic = rf"(?:[smd]|re|ve|ll)(?!{letter})"
    patterns = [
        r"</?[a-z][\w-]*>",  # <start>, <unk>
        r"(?-i:[A-Z]+(?:[&+][A-Z]+)+)",  # AT&T, but not at&t
        rf"(?:[a-z](?:\.[a-z])+|{_SHORTENED})\.(?!{letter}{{2}})|[a-z]\.(?= |$)|no\.(?= ?\d)",
        rf"(?:can(?=not\b)|gon(?=na\b)|wan(?=na\b)|got(?=ta\b)|gim(?=me\b)|lem(?=me\b)|[a-z]+?(?=n't\b))|n't\b|'{clitic}",
        r"'n'|'n\b|'em\b|'till?\b|'cause\b|'t(?=is\b|was\b)|'[2-9]0s|'\d\d(?= |$)|y'(?=[a-z])",
        rf"[dlo]'(?!{clitic}){part}(?:-{part})*|(?-i:[A-HJ-XZ])'(?!{clitic})[a-z]{{2,}}|[a-z]+[aeiouy]'[aeiou][a-z]*",
        rf"\d+(?:[.,]\d+)+(?:-{part})+|[-+]?\d*(?:[.:,]\d+)+|[-+]\d+",  # 10:45am is two words, and 5pm one
        rf"(?={letter}){part}(?:[.!?](?={letter}){part})+",  # www.x.com
        rf"{part}(?:[-_/]{part})*|[@#]{letter}+",
        r"[?!]+|\.{3,}|-+|[^\s\u200c\u200d\U00010000-\U0010ffff]",
    ]
    return re.compile("|".join(patterns), re.IGNORECASE)


@lru_cache(maxsize=1 << 16)
def words(caption: str) -> Sentence:
    """The words that are scored: pycocoevalcap's tokens, in lower case and without punctuation."""
    if _PLAIN.fullmatch(caption) and not SPLIT_BY_NLTK.search(caption.lower()):
        tokens = caption.lower().replace(",", " ").split()
        tokens[-1:] = _treebank().findall("".join(tokens[-1:]))
    else:
        line = in_characters(unicodedata.normalize("NFC", unescaped(caption)).translate(TYPESET))
        tokens = _treebank().findall(" ".join(line.split()))
    found = (_SIGNS.get(token, token.lower()) for token in tokens)
    return tuple(sys.intern(word) for word in found if word not in PUNCTUATION and word.strip(".-"))


# Counting n-grams with numpy, as 64-bit codes.

# Odd 64-bit multipliers that mix words into an n-gram's code, and an n-gram with its owner.
NEXT_WORD = np.uint64(0x9E3779B97F4A7C15)
OWNER = np.uint64(0xD1342543DE82EF95)


@cache
def word_code(word: str) -> int:
    return int.from_bytes(hashlib.blake2b(word.encode(errors="replace"), digest_size=8).digest())


class Grams(NamedTuple):
    """The distinct n-grams of each sentence, for one n. 64-bit codes let numpy do the counting."""

    sentence: np.ndarray
    code: np.ndarray
    times: np.ndarray


def owned(code: np.ndarray, owner: np.ndarray) -> np.ndarray:
    return code + owner.astype(np.uint64) * OWNER


def count_grams(sentences: Sequence[Sentence]) -> Iterator[Grams]:
    """For n = 1 to 4."""
    word = np.fromiter(map(word_code, chain.from_iterable(sentences)), np.uint64)
    sentence = np.repeat(np.arange(len(sentences)), [len(s) for s in sentences])
    code = word
    for extra in range(4):
        start = sentence[: len(code)]
        whole = start == sentence[extra:]
        start, inside = start[whole], code[whole]
        _, first, count = np.unique(owned(inside, start), return_index=True, return_counts=True)
        yield Grams(start[first], inside[first], count)
        code = code[:-1] * NEXT_WORD + word[extra + 1 :]


class Lookup:
    """Maps 64-bit keys to the largest value given for each, and all other keys to 0."""

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.keys, place = np.unique(np.append(keys, np.iinfo(np.uint64).max), return_inverse=True)
        self.values = np.zeros(len(self.keys), values.dtype)
        np.maximum.at(self.values, place[:-1], values)

    def __getitem__(self, keys: np.ndarray) -> np.ndarray:
        order = np.argsort(keys)  # searching in order keeps to the processor's cache
        place = np.empty_like(order)
        place[order] = np.searchsorted(self.keys, keys[order])
        return np.where(self.keys[place] == keys, self.values[place], 0)


def main(argv: Sequence[str] | None = None) -> int:
    from ratt_captioning.scoring import score_command  # which reads users' files, in all their forms

    return score_command(argv)


if __name__ == "__main__":
    sys.exit(main())
