"""The words that are scored: those of pycocoevalcap's Java tokeniser, without Java."""

import re
import sys
import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache

from ratt_captioning.text import SPLIT_BY_NLTK, TYPESET, in_characters, unescaped

Sentence = Sequence[str]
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
