"""Captions to tokens, vocabularies and tags."""

import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html.entities import html5
from itertools import count

import numpy as np

from ratt_captioning.errors import UserError, ways_out
from ratt_captioning.rules import TODAY, Rules

SPECIALS = ("<pad>", "<start>", "<end>", "<unk>")
PAD, START, END, UNKNOWN = range(4)
MAX_TOKENS = 1000  # COCO's longest caption has about 60, and a radiology report may have 400
_MAX_CHARACTERS = 10_000

# Nearly every caption is plain words, commas and a final stop. NLTK's two dozen rules then come down
# to a split at spaces, which is many times faster.
PLAIN = re.compile(r"(?:[a-z0-9 ]|, |-(?=[a-z]))*+\.?")
SPLIT_BY_NLTK = re.compile("cannot|gimme|gonna|gotta|lemme|wanna")
INVISIBLE = str.maketrans("", "", "\u200b\ufeff\u00ad\0")
TYPESET = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"") | INVISIBLE
_MARKER = re.compile(r"<\|?/?(s|start|end|[bes]os|pad|(start|end)oftext)\|?>|\[(start|end|[bes]os|pad|cls|sep)\]"
                     r"|\b(start|end)seq\b", re.IGNORECASE)  # fmt: skip
_ENTITY = re.compile(r"&(#\d+;|#[xX][\da-fA-F]+;|\w+;)")
_WHOLE = re.compile(r"</?[a-z][\w-]*>|(?<!\S)[@#][^\W\d_]+")
# Chinese, Japanese, Thai, Lao, Tibetan, Burmese and Khmer, with the punctuation of the first two.
_UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff01-\uff0f\uff1a-\uff1f\U00020000-\U0003ffff]"
_MARKS = "".join(c for c in map(chr, range(0xE00, 0x1800)) if unicodedata.category(c) in ("Mn", "Mc"))
_CHARACTER = re.compile(f"{_UNSPACED}[{_MARKS}]*")  # with the marks that are written on it
_BEFORE_CLOSING = re.compile(r" (?=(?:[.,;:!?%)\]}]+|''?|'(?:s|m|d|re|ve|ll)|n't)(?!\S)|[”’»…।؟،])")
_AFTER_OPENING = re.compile(r"(?:(?<=[(\[{$«¿¡])|(?<=``)) ")

STOP_WORDS = frozenset(
    """a about above across after against all along also am among an and another any are around as at
    be been before behind being below beneath beside between both but by can could did do does down
    during each for from had has have he her here hers him his how i if in inside into is it its just
    me my near no not of off on one onto or other our out outside over own she so some such than that
    the their them then there these they this those through to too toward towards under underneath up
    upon us very was we were what when where which while who whose will with within without would you
    your s t""".split()  # noqa: SIM905
)


def tokenize(caption: str, rules: Rules = TODAY) -> list[str]:
    """Lower case, then NLTK's `word_tokenize`; the line is kept whole, so no NLTK data is needed.

    Inner full stops and other scripts' punctuation are split off too. <unk>, <person>, @name and #topic stay whole.
    """
    line = unescaped(caption, rules).lower().strip()
    if PLAIN.fullmatch(line) and not SPLIT_BY_NLTK.search(line):
        return line.replace(",", " , ").replace(".", " .").split()
    from nltk import word_tokenize  # half a second to import

    line = unicodedata.normalize("NFC", line).translate(TYPESET)
    line = " ".join((in_characters(line) if rules.cuts_unspaced else line).split())
    if not rules.splits_inner_stops:
        return word_tokenize(line, preserve_line=True)
    line = "".join(f" {c} " if not c.isascii() and unicodedata.category(c)[0] == "P" else c for c in line)
    line = re.sub(r"(?<![\w.])((?:[^\s.]|\.(?=\d))+)\.(?=[\s\"')\]]|$)", r"\1 .", line)  # but not u.s. or ...
    spaced = " ".join(word_tokenize(line, preserve_line=True)).replace("< unk >", SPECIALS[UNKNOWN])
    for whole in _WHOLE.findall(line) if rules.keeps_placeholders else ():
        apart = " ".join(word_tokenize(whole, preserve_line=True))
        spaced = re.sub(rf"(?<!\S){re.escape(apart)}(?!\S)", whole, spaced)
    return spaced.split()


def unescaped(caption: str, rules: Rules = TODAY) -> str:
    """With HTML's entities decoded, but only whole ones: `html.unescape` alone would also change R&notes."""

    def decoded(found: re.Match[str]) -> str:
        return html.unescape(found[0]) if found[1].startswith("#") or found[1] in html5 else found[0]

    return _ENTITY.sub(decoded, caption) if "&" in caption and rules.decodes_entities else caption


def without_markers(caption: str) -> str:
    """Drop <start>, <end> and their kin, which other programs put around a caption."""
    return " ".join(_MARKER.sub(" ", caption).split()) if _MARKER.search(caption) else caption


def in_characters(caption: str) -> str:
    """With spaces around each character of a script that has none."""
    return caption if caption.isascii() else _CHARACTER.sub(r" \g<0> ", caption)


def is_unspaced(token: str) -> bool:
    return bool(_CHARACTER.match(token))


def joined(tokens: Sequence[str], rules: Rules = TODAY) -> str:
    """Tokens with spaces between them, but for those of a script that has none."""
    text = " ".join(tokens)
    return re.sub(f"(?<={_UNSPACED}) | (?={_UNSPACED})", "", text) if rules.cuts_unspaced else text


def written_tokens(caption: str, rules: Rules) -> list[str]:
    """The inverse of `joined`."""
    return (in_characters(caption) if rules.cuts_unspaced else caption).split()


def readable(caption: str) -> str:
    """A caption as English is typed, with its punctuation and its 's on their words. NLTK's quotes become plain."""
    return re.sub("``|''", '"', _AFTER_OPENING.sub("", _BEFORE_CLOSING.sub("", caption)))


def clean(name: str) -> str:
    """A typed name without the differences that nobody can see."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("\u200b", "").split())


def plain_name(name: str) -> str:
    """A column's or key's name in lower case, without spaces and signs."""
    return re.sub(r"[\W_]", "", clean(name).casefold())


def _is_word(token: str) -> bool:
    """Letters, with the marks and joiners that scripts such as Devanagari write inside a word."""
    return token[0].isalpha() and all(unicodedata.category(c) in ("Mn", "Mc", "Cf") or c.isalpha() for c in token)


def is_blank(caption: str, rules: Rules = TODAY) -> bool:
    return not (caption.translate(TYPESET) if rules.invisible_is_blank else caption).strip()


def overlong(caption: str) -> str:
    """Why a caption is too long; empty if it is not."""
    if len(caption) > _MAX_CHARACTERS:
        return f"a caption has {len(caption):,} characters; the limit is {_MAX_CHARACTERS:,}"
    if len(caption) > MAX_TOKENS and (length := len(tokenize(caption))) > MAX_TOKENS:
        return f"a caption has {length:,} words; the limit is {MAX_TOKENS:,}"
    return ""


def check_length(caption: str, where: str) -> None:
    if why := overlong(caption):
        raise UserError(f"{where}: {why}; {ways_out('shorten it', 'leave it out with --skip-missing')}")


@dataclass(frozen=True)
class Tokens:
    """All captions of some images, tokenised once."""

    words: list[str]  # the distinct words
    ids: np.ndarray  # (tokens,) places in `words`, caption after caption
    lengths: np.ndarray  # (captions,)
    images: np.ndarray  # (captions,) the image that each describes
    rules: Rules = TODAY

    @classmethod
    def of(
        cls, captions: Sequence[Sequence[str]], rules: Rules = TODAY, cut: Callable[[str], list[str]] | None = None
    ) -> "Tokens":
        """From each image's captions. `cut` stands in for `tokenize`."""

        def tokens_of(caption: str) -> list[str]:
            return cut(unescaped(caption, rules)) if cut else tokenize(caption, rules)

        index: dict[str, int] = defaultdict(count().__next__)
        ids: list[int] = []
        lengths = []
        for group in captions:
            for tokens in map(tokens_of, group):
                ids += map(index.__getitem__, tokens)
                lengths.append(len(tokens))
        images = np.repeat(np.arange(len(captions)), [len(group) for group in captions])
        return cls(list(index), np.array(ids, np.int32), np.array(lengths), images, rules)

    def frequent(self, min_count: int = 1) -> list[str]:
        """The words seen at least `min_count` times, the most frequent first."""
        ranked = sorted(zip((-np.bincount(self.ids)).tolist(), self.words, strict=True))
        return [word for minus_count, word in ranked if -minus_count >= min_count and word not in SPECIALS]

    def vocabulary(self, min_count: int) -> list[str]:
        return [*SPECIALS, *self.frequent(min_count)]

    def tags(self, most: int) -> list[str]:
        is_word = _is_word if self.rules.tags_with_marks else str.isalpha
        return [word for word in self.frequent() if is_word(word) and word not in STOP_WORDS][:most]

    def encoded(self, vocabulary: Sequence[str], unknown: int = UNKNOWN) -> np.ndarray:
        """(tokens,) places in `vocabulary`."""
        index = {word: place for place, word in enumerate(vocabulary)}
        return np.array([index.get(word, unknown) for word in self.words], np.int32)[self.ids]
