"""Captions to scores: BLEU-1 to 4, ROUGE-L and CIDEr-D, as pycocoevalcap defines them.

python evaluate.py REFERENCES.json RESULTS.json [--meteor]

record.py applies these to a run as it learns; compare.py adds the spread over seeds and images.
"""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
import threading
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from files import UserError, exit_status, read_json, say, ways_out
from text import SPECIALS, SPLIT_BY_NLTK, TYPESET, UNKNOWN, check_length, tokenize, warn_if_unspaced

Sentence = Sequence[str]
METRICS = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "ROUGE_L", "CIDEr")
SCORER = 2  # the rules of `words`. Raise it when they change: stored captions are then scored again
VISIBLE = 0.0005  # the least score, or change in one, that three decimals show
AUTHORS_REFERENCES = 5  # --recipe authors scores against an image's first five
PUNCTUATION = frozenset(["", "''", "'", "``", "`", "?", "!", ",", ":", ";", "-", "--", "\u2013", "\u2014", "\u2026"])
_CIDER_SIGMA = 6  # words: the width of the penalty on a difference in length
_CIDER_SCALE = 10
# Odd 64-bit multipliers that mix words into an n-gram's code, and an n-gram with its owner.
NEXT_WORD = np.uint64(0x9E3779B97F4A7C15)
OWNER = np.uint64(0xD1342543DE82EF95)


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
        tokens = _treebank().findall(" ".join(unicodedata.normalize("NFC", caption).translate(TYPESET).split()))
    found = (_SIGNS.get(token, token.lower()) for token in tokens)
    return tuple(sys.intern(word) for word in found if word not in PUNCTUATION and word.strip(".-"))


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
    def as_authors(cls, captions: Sequence[Sequence[str]], vocabulary: Sequence[str], rules: int) -> "References":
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
        length_penalty = np.exp(-(gap**2) / (2 * _CIDER_SIGMA**2))
        mean_over_n = similarity / len(self.grams)
        return _CIDER_SCALE * np.bincount(self.image, mean_over_n * length_penalty) / self.counts

    def scores(self, results: Sequence[Sentence]) -> dict[str, float]:
        rouge = [rouge_l(*pair) for pair in zip(results, self.references, strict=True)]
        values = [*bleu(self.bleu_counts(results)), np.mean(rouge), self.cider(results).mean()]
        return dict(zip(METRICS, map(float, values), strict=True))


def bleu(counts: np.ndarray) -> np.ndarray:
    """Corpus BLEU-1 to 4 from `bleu_counts`."""
    return bleu_of_totals(counts.sum(0))


def bleu_of_totals(totals: np.ndarray) -> np.ndarray:
    """(..., 10) to (..., 4). The two small terms are the peer's guards against 0."""
    precision = (totals[..., :4] + 1e-15) / (totals[..., 4:8] + 1e-9)
    brevity = np.exp(np.minimum(0, 1 - (totals[..., 9:] + 1e-9) / (totals[..., 8:9] + 1e-15)))
    return brevity * np.cumprod(precision, -1) ** (1 / np.arange(1, 5))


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


def meteor_obstacle() -> str | None:
    if not shutil.which("java"):
        return "METEOR needs Java: " + ways_out("install a Java runtime", "leave out --meteor")
    if not find_spec("pycocoevalcap"):
        return "METEOR needs pycocoevalcap: " + ways_out("pip install pycocoevalcap", "leave out --meteor")
    return None


def meteor(references: Sequence[Sequence[Sentence]], results: Sequence[Sentence]) -> float:
    """METEOR 1.5 by pycocoevalcap. Scored words hold neither of its separators, newline and |||."""
    scorer = meteor_process()
    theirs = {i: [" ".join(sentence) for sentence in group] for i, group in enumerate(references)}
    try:
        return scorer.compute_score(theirs, {i: [" ".join(s)] for i, s in enumerate(results)})[0]
    except (OSError, ValueError) as error:
        scorer.lock.release()  # left held, it would hang the scorer's destructor
        with suppress(OSError):
            scorer.meteor_p.stdin.close()  # and left open, this would make it print a traceback
        raise UserError("METEOR's Java process stopped; check that `java -version` works") from error


@cache
def meteor_process() -> Any:
    """pycocoevalcap's scorer, with a Java process that minds neither the locale nor the jar's path."""
    from pycocoevalcap.meteor import meteor as peer

    folder = Path(peer.__file__).parent
    plain = ["-Duser.language=en", "-Duser.country=US", "-Duser.language.format=en", "-Duser.country.format=US"]
    command = ["java", *plain, "-Dfile.encoding=UTF-8", "-Xmx2G", "-jar", peer.METEOR_JAR, "-", "-", "-stdio"]
    command += ["-l", "en", "-norm", "-a", "data/paraphrase-en.gz"]
    scorer = peer.Meteor.__new__(peer.Meteor)
    scorer.lock = threading.Lock()
    pipe = subprocess.PIPE
    scorer.meteor_p = subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    return scorer


def read_captions(path: Path) -> dict[str, list[str]]:
    """Image id -> captions, from either of COCO's formats. The ids 7, 7.0 and "7" are one image."""
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list) or not entries:
        raise UserError(f'{path} holds no list of {{"image_id": ..., "caption": ...}} entries')
    captions: dict[str, list[str]] = {}
    for number, entry in enumerate(entries, 1):
        image = entry.get("image_id") if isinstance(entry, dict) else None
        if type(image) not in (int, float, str) or not isinstance(entry.get("caption"), str):
            raise UserError(f"{path}, entry {number}: needs an image_id, and text as its caption")
        check_length(entry["caption"], f"{path}, entry {number}")
        name = str(int(image) if isinstance(image, float) and image.is_integer() else image)
        captions.setdefault(name.strip(), []).append(entry["caption"])
    warn_if_unspaced(chain.from_iterable(captions.values()), path)
    return captions


def score_files(references_path: Path, results_path: Path, with_meteor: bool = False) -> dict[str, float]:
    if with_meteor and (obstacle := meteor_obstacle()):
        raise UserError(obstacle)
    truth = read_captions(references_path)
    found = read_captions(results_path)
    if blank := sum(not caption.strip() for group in truth.values() for caption in group):
        say(f"{references_path}: left out {blank} blank reference(s)")
        truth = {image: kept for image, group in truth.items() if (kept := list(filter(str.strip, group)))}
    if repeats := sum(len(captions) - len(set(captions)) for captions in found.values()):
        say(f"{results_path}: {repeats} result(s) repeat an earlier one, and count once")
        found = {image: list(dict.fromkeys(captions)) for image, captions in found.items()}
    for image, captions in found.items():
        if len(captions) > 1:
            raise UserError(
                f"{results_path}: image {image} has {len(captions)} captions; results have one an "
                "image, and the references' file comes first"
            )
    if unknown := [image for image in found if image not in truth]:
        raise UserError(
            f"{results_path}: {len(unknown)} image(s) have no reference in {references_path} (the first: {unknown[0]})"
        )
    if len(found) < len(truth):
        say(f"scoring the {len(found)} of {len(truth)} images that have a result")
    if len(found) == 1:
        say("warning: CIDEr is 0 for a single image: it weighs n-grams by their rarity across images")
    references = References.of([truth[image] for image in found])
    results = [words(caption) for [caption] in found.values()]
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
    return exit_status(lambda: print(json.dumps(score_files(args.references, args.results, args.meteor))))


if __name__ == "__main__":
    sys.exit(main())
