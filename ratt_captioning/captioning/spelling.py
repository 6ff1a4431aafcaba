"""How a task's training captions spell and space their words. The model knows only tokens in lower case."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from data import CHARACTER, INVISIBLE, TYPESET, Tokens, joined, unescaped

_READ = 5000  # captions, besides the first that holds each word
_BEFORE_CLOSING = re.compile(r" (?=(?:[.,;:!?%)\]}]+|''?|'(?:s|m|d|re|ve|ll)|n't)(?!\S)|[”’»…।؟،])")
_AFTER_OPENING = re.compile(r"(?:(?<=[(\[{$«¿¡])|(?<=``)) ")
_BEFORE_SENTENCE = ("", ".", "!", "?")  # "" stands before the first token


class _Typed(NamedTuple):
    before: str  # the token before it
    token: str
    gap: str  # a space, or nothing
    form: str


class Spelling(NamedTuple):
    """Each table has what is commonest. Two tokens make a key with a space between them."""

    forms: dict[str, str]  # of a token within a sentence
    capitals: dict[str, str]  # of a token that opens one
    capital_after: list[str]  # those of `_BEFORE_SENTENCE` that a capital follows
    gaps: dict[str, str]  # between two kinds of token
    pairs: dict[str, str]  # the gap and form of a pair's second token, where the tables above would be wrong

    @classmethod
    def learned(cls, captions: Sequence[Sequence[str]], tokens: Tokens, vocabulary: Container[str]) -> "Spelling":
        forms, capitals, is_capital, gaps, pairs = (defaultdict[str, Counter[str]](Counter) for _ in range(5))
        for (before, token, gap, form), count in _count_typed(captions, tokens).items():
            if token not in vocabulary:  # a checkpoint keeps no other word
                continue
            before = before if not before or before in vocabulary else "word"
            opens = before in _BEFORE_SENTENCE
            if opens and form[0].isupper():
                capitals[token][form] += count
            else:
                forms[token][form] += count
            if opens and form[0].lower() != form[0].upper():
                is_capital[before]["yes" if form[0].isupper() else "no"] += count
            gaps[f"{_kind(before)} {_kind(token)}"][gap] += count
            pairs[f"{before} {token}"][gap + form] += count
        capital_after = [before for before, answer in _commonest(is_capital).items() if answer == "yes"]
        usual = cls(_commonest(forms), _commonest(capitals), capital_after, _commonest(gaps), pairs={})
        for pair, typed in _commonest(pairs).items():
            is_one_word = pair.replace(" ", "").isalpha() and not typed.startswith(" ") and not pair.startswith(" ")
            is_no_slip = pairs[pair][typed] > 1 or is_one_word  # such as cannot
            if is_no_slip and typed != usual._after(*pair.split(" ")):
                usual.pairs[pair] = typed
        return usual

    def write(self, tokens: Sequence[str]) -> str:
        return "".join(self._after(before, token) for before, token in pairwise(["", *tokens]))

    def _after(self, before: str, token: str) -> str:
        if typed := self.pairs.get(f"{before} {token}"):
            return typed
        capital = self.capitals.get(token, "")
        form = self.forms.get(token) or _within_sentence(capital) or readable(token)
        if before in self.capital_after and form.islower():  # iPhone stays
            form = capital or form[0].upper() + form[1:]
        usual_gap = " " if before and " " in readable(joined([before, token])) else ""
        return self.gaps.get(f"{_kind(before)} {_kind(token)}", usual_gap) + form


def readable(caption: str) -> str:
    """A caption as English is typed, with its punctuation and its 's on their words. NLTK's quotes become plain."""
    return re.sub("``|''", '"', _AFTER_OPENING.sub("", _BEFORE_CLOSING.sub("", caption)))


def _commonest(counts: dict[str, Counter[str]]) -> dict[str, str]:
    return {key: counter.most_common(1)[0][0] for key, counter in counts.items()}


def _within_sentence(capital: str) -> str:
    """For a word that was only seen opening one. MRI stays, and Turkish İ becomes a plain i."""
    return capital if capital[1:] != capital[1:].lower() else capital.lower().replace("i\u0307", "i")


def _kind(token: str) -> str:
    """Words are spaced alike, and so are numbers. Each sign, and an ending such as n't, has its own way."""
    if not token[:1].isalnum() or "'" in token:
        return token
    return "character" if CHARACTER.match(token) else "number" if token[0].isdigit() else "word"


def _count_typed(captions: Sequence[Sequence[str]], tokens: Tokens) -> Counter[_Typed]:
    """A few captions in all capitals would teach those to their rare words, so they count only if most are so."""
    texts = [caption for group in captions for caption in group]
    ends = np.cumsum(tokens.lengths)
    first_uses = np.searchsorted(ends, np.unique(tokens.ids, return_index=True)[1], side="right")
    read = sorted({*range(0, len(texts), math.ceil(len(texts) / _READ)), *first_uses.tolist()})
    in_lower_case = [number for number in read if not texts[number].isupper()]
    counts: Counter[_Typed] = Counter()
    for number in in_lower_case if 2 * len(in_lower_case) > len(read) else read:
        own = [tokens.words[word] for word in tokens.ids[ends[number] - tokens.lengths[number] : ends[number]].tolist()]
        counts.update(_aligned(unescaped(texts[number], tokens.rules), own))
    return counts


def _aligned(caption: str, tokens: Sequence[str]) -> Iterator[_Typed]:
    """Each token as the caption has it. Should the two ever part, the rest is passed over."""
    rest = unicodedata.normalize("NFC", caption).translate(INVISIBLE).strip()
    for before, token in pairwise(["", *tokens]):
        gap = " " if rest[:1].isspace() else ""
        rest = rest.lstrip()
        wanted = '"' if token in ("``", "''") and not rest.startswith(token) else token  # NLTK's two quotes
        lengths = range(len(wanted), 0, -1)  # İ has two characters in lower case
        form = next((rest[:n] for n in lengths if rest[:n].lower().translate(TYPESET) == wanted), "")
        if not form:
            return
        yield _Typed(before, token, gap, form)
        rest = rest[len(form) :]
