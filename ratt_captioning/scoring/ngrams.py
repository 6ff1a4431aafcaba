"""Counting n-grams with numpy, as 64-bit codes."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from ratt_captioning.scoring.treebank import Sentence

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
