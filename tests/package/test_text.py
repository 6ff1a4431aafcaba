"""Captions to tokens."""

import random

import pytest
from nltk import word_tokenize

from data import SPECIALS, Tokens, joined, tokenize, unescaped
from evaluate import words
from ratt_captioning.captioning.spelling import readable
from ratt_captioning.storage.older import Rules


def test_tokens_equal_nltks_on_random_text():
    rng = random.Random(0)
    pieces = ["A", "dog", "cannot", "wanna", "t-shirt", "3", "it's", ", ", *'    ,.-"(\n']
    for _ in range(4000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 7)))
        assert tokenize(text, Rules(1)) == word_tokenize(" ".join(text.lower().split()), preserve_line=True), text
        if "." not in text:
            assert tokenize(text) == tokenize(text, Rules(1)), text


def test_a_text_of_several_sentences_has_the_tokens_that_nltk_gives_each():
    rng = random.Random(0)
    words = ["A", "dog", "cannot", "t-shirt", "3", "2.5", "it's", "red,", "(big)", "u.s. flag"]
    for _ in range(1000):
        sentences = [" ".join(rng.choices(words, k=rng.randint(1, 4))) + "." for _ in range(rng.randint(1, 3))]
        expected = [word for one in sentences for word in word_tokenize(one.lower(), preserve_line=True)]
        assert tokenize(" ".join(sentences)) == expected, sentences


def test_inner_full_stops_and_other_scripts_marks_are_split_off_under_the_new_rules_only():
    text = "A bus. A u.s. flag of 2.5 m."
    assert " ".join(tokenize(text)) == "a bus . a u.s. flag of 2.5 m ."
    assert " ".join(tokenize(text, Rules(1))) == "a bus. a u.s. flag of 2.5 m ."
    assert tokenize("बिल्ली सोती है।") == ["बिल्ली", "सोती", "है", "।"]
    assert set(Tokens.of([["बिल्ली सोती।"]]).tags(9)) == {"बिल्ली", "सोती"}


def test_typeset_and_decomposed_text_gives_the_same_tokens():
    assert tokenize("The cafe\u0301\u2019s\u00a0sign\u200b\0") == ["the", "caf\u00e9", "'s", "sign"]


def test_vocabulary_has_the_words_seen_often_enough():
    assert Tokens.of([["b a", "b c."], ["B a"]]).vocabulary(2) == [*SPECIALS, "b", "a"]


@pytest.mark.parametrize(
    "typed",
    ["the baker's cat, which isn't here.", 'a sign (red) says "stop".', "it costs $5, or 3.5%!", "一只狗在跑。"],
)
def test_a_caption_is_written_back_as_it_was_typed(typed):
    assert readable(joined(tokenize(typed))) == typed


def test_a_script_without_spaces_is_cut_into_characters_with_their_marks():
    assert tokenize("一只狗 ran 3米") == ["一", "只", "狗", "ran", "3", "米"]
    assert tokenize("ที่นี่") == ["ที่", "นี่"] and tokenize("큰 개") == ["큰", "개"]
    assert words("一只狗") == words("一 只 狗") == ("一", "只", "狗")
    assert tokenize("一只狗", Rules(3)) == ["一只狗"]


def test_whole_html_entities_are_decoded_for_training_and_for_scores():
    escaped, plain = "the baker &apos;s &quot;tea &amp; caf&#233;&quot;", 'the baker \'s "tea & café"'
    assert tokenize(escaped) == tokenize(plain) != tokenize(escaped, Rules(3)) and words(escaped) == words(plain)
    assert unescaped("R&notes; a&b") == "R&notes; a&b"
