"""Captions are written as the task's own were typed."""

import pytest
import torch
from helpers import QUICK, toy_rows, write_table

import ratt
from data import Tokens, tokenize
from ratt_captioning.captioning.spelling import Spelling


def written(typed, *captions, min_count=1):
    tokens = Tokens.of([captions])
    return Spelling.learned([captions], tokens, tokens.vocabulary(min_count)).write(tokenize(typed))


TYPED = [
    "Eine Straße führt über den Rhein nach Köln.",
    "An MRI of the knee. It shows no tear (grade II), says Dr. Li.",
    "The US flag flies above us.",
    "A sign reads “Open”, and another 'back in 5' by the B&B.",
    "A 7\" nail cannot hold 10–12 kg, and won't.",
    "iPhone on a desk",
    "Işık, İzmir'de yanıyor.",
    "Ο ΟΔΟΣ είναι δρόμος.",  # noqa: RUF001
    "Un chat dit « miaou » : l’été est là !",  # noqa: RUF001
    "แมวนอนบนโต๊ะ สุนัขวิ่ง 2 ตัว",
    "一只狗在 iPad 旁边。",
    "¿Qué ves? ¡Un perro!",
]


@pytest.mark.parametrize("typed", TYPED)
def test_a_learned_sentence_comes_back_as_it_was_typed(typed):
    assert written(typed, typed, typed) == written(typed, *TYPED, *TYPED, typed) == typed


def test_a_new_sentence_follows_the_tasks_ways():
    captions = ["Zwei Kinder in Bonn (am Rhein).", "Ein Bus, ein Hund.", "Von 2011–2014 am See."]
    assert (
        written("bus (am see) in 2014, zwei kinder am rhein.", *captions)
        == "Bus (am See) in 2014, zwei Kinder am Rhein."
    )
    assert written("kedi i̇ki", "İki kedi") == "Kedi iki"
    assert written("Red bus.", "a red bus.") == "red bus."


def test_a_slip_in_one_caption_is_not_learned():
    captions = ["A man rides a horse.", "A MAN RIDES A ZEBRA.", "A man rides a Bus .", "A bus stops.", "A bus turns."]
    assert written("a man rides a zebra.", *captions) == "A man rides a zebra."
    assert written("a man rides a bus.", *captions) == "A man rides a bus."


def test_each_task_has_its_own_spelling_and_a_checkpoint_keeps_no_rare_word_and_no_pair(tmp_path):
    typed = {"blocks": "The US flag flies.", "curves": "the us FLAG flies."}
    rows = [(image, typed[task], task) for image, _, task in toy_rows(list(typed), 12)]
    rows += [(image, f"Meet Zebedee{number}.", task) for number, (image, _, task) in enumerate(rows[:4])]
    rows += [(image, "Let us go.", task) for image, _, task in rows[:4]]
    flags = QUICK | dict(encoder="pixels", strategy="joint", min_count=2, epochs=12, lr=0.03, dropout=0, centre="none")
    ratt.fit(
        tmp_path / "run", **flags | dict(batch=8, patience=0, select="bleu"), data=write_table(tmp_path / "t.csv", rows)
    )
    loaded = ratt.load(tmp_path / "run")
    assert loaded.caption(rows[8][0], task="blocks")[0]["caption"] == typed["blocks"]
    assert loaded.caption(rows[20][0], task="curves")[0]["caption"] == typed["curves"]
    shared = torch.load(tmp_path / "run" / "checkpoint.pt")["model"]["spellings"]
    assert "zebedee" not in str(shared).lower() and not shared["blocks"]["pairs"]
    assert torch.load(tmp_path / "run" / "private_data.pt")["models"][0]["spellings"]["blocks"]["pairs"] == {
        "let us": " us"
    }
