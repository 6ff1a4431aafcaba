"""The scores against hand calculations, NLTK and pycocoevalcap."""

import json
import math
import os
import random
from pathlib import Path

import pytest
from helpers import command, start
from nltk.translate.bleu_score import corpus_bleu

import evaluate
from evaluate import References, rouge_l, words
from ratt_captioning.scoring import meteor_obstacle, score_files


def random_corpus(seed, shortest=4):
    rng = random.Random(seed)

    def sentence(least):
        return rng.choices("abcd", k=rng.randint(least, 12))

    return [[sentence(1) for _ in range(rng.randint(1, 7))] for _ in range(40)], [sentence(shortest) for _ in range(40)]


@pytest.mark.parametrize("seed", range(5))
def test_bleu_equals_nltks(seed):
    references, results = random_corpus(seed)  # NLTK counts a sentence under n words as one n-gram
    scores = References(references).scores(results)
    for n in range(1, 5):
        assert scores[f"Bleu_{n}"] == pytest.approx(corpus_bleu(references, results, [1 / n] * n))


def test_bleu_clips_matches_and_takes_the_shorter_of_two_equally_close_references():
    scores = References.of([["the cat sat", "the the cat is here"]]).scores([["the"] * 4])
    assert scores["Bleu_1"] == pytest.approx(2 / 4)
    assert References.of([["a b c d"]]).scores([["a", "b"]])["Bleu_2"] == pytest.approx(math.exp(1 - 4 / 2))


def test_rouge_l_by_hand():
    precision, recall = 3 / 4, 2 / 2  # the best of each, from different references
    assert rouge_l(list("abcd"), [list("axcyd"), list("bd")]) == pytest.approx(
        2.44 * precision * recall / (recall + 1.44 * precision)
    )


def test_cider_by_hand():
    # Image 1: unigrams a (in both images: weight 0), b, c against a, b; bigrams ab, bc against ab.
    cider = References.of([["a b c"], ["a d"]]).cider([["a", "b"], []])
    assert cider.tolist() == pytest.approx([10 * (2 / math.sqrt(2)) / 4 * math.exp(-1 / 72), 0])


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_pycocoevalcaps_even_for_short_and_empty_results(seed):
    pytest.importorskip("pycocoevalcap")
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    references, results = random_corpus(seed, shortest=0)
    sides = (
        {i: list(map(" ".join, r)) for i, r in enumerate(references)},
        {i: [" ".join(r)] for i, r in enumerate(results)},
    )
    bleu, rouge, cider = (scorer.compute_score(*sides)[0] for scorer in (Bleu(4), Rouge(), Cider()))
    assert list(References(references).scores(results).values()) == pytest.approx([*bleu, rouge, cider])


@pytest.mark.parametrize(
    "name, expected",
    [
        ("coco", [0.743017, 0.581051, 0.444972, 0.340699, 0.549537, 1.040373]),
        ("msvd", [0.809756, 0.697032, 0.605894, 0.510957, 0.705537, 0.776731]),
    ],
)
def test_the_scn_authors_captions_score_as_with_pycocoevalcap(sample, name, expected):
    done = command(
        sample / f"scores/{name}_references.json", sample / f"scores/{name}_scn_results.json", script="evaluate.py"
    )
    assert json.loads(done.stdout) == pytest.approx(dict(zip(evaluate.METRICS, expected, strict=True)), abs=1e-4)


ODD = 'A "caf\u00e9"\r\n||| at\u2028St. Mark\u2019s...'


def test_a_caption_is_scored_as_its_words():
    assert words(ODD) == ("a", "café", "|", "|", "|", "at", "st.", "mark", "'s")
    assert words("a <unk> on a <unk> .") == ("a", "<unk>", "on", "a", "<unk>")


def test_bleu_4_paper_keeps_punctuation_and_hides_rare_words():
    _, [task, *_] = start()
    task.val.images = [task.val.images[0]._replace(captions=["A red zeppelin stands."])]
    scores = task.scores(task.val, ["a red <unk> stands ."])
    assert scores["Bleu_4_paper"] == pytest.approx(1) and scores["Bleu_1"] == pytest.approx(3 / 4)


@pytest.fixture
def files(tmp_path):
    def write(results, references=((1, ODD), (2, "two dogs run on grass"), (3, "a cat"))):
        entries = [
            [{"image_id": image, "caption": caption} for image, caption in pairs] for pairs in (references, results)
        ]
        (tmp_path / "references.json").write_text(json.dumps({"annotations": entries[0]}), encoding="utf-8-sig")
        (tmp_path / "results.json").write_text(json.dumps(entries[1]))
        return [str(tmp_path / "references.json"), str(tmp_path / "results.json")]

    return write


def test_only_images_with_results_count_whatever_the_type_of_their_ids(files, capsys):
    assert evaluate.main(files([("1", ODD), (2.0, "Two dogs run on grass.")])) == 0
    out, err = capsys.readouterr()
    assert list(json.loads(out).values()) == pytest.approx([1] * 5 + [10]) and "2 of 3 images" in err


def test_a_result_that_is_repeated_counts_once(files, capsys):
    results = [(1, "a café"), (2, "two dogs run")]
    once = score_files(*map(Path, files(results)))
    assert score_files(*map(Path, files([*results, results[0]]))) == once
    assert "1 result(s) repeat" in capsys.readouterr().err


def test_cider_of_a_single_image_is_0_with_a_warning(files, capsys):
    assert evaluate.main(files([(1, ODD)])) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["CIDEr"] == 0 and "single image" in err


@pytest.mark.parametrize(
    "results, message",
    [
        ([(1, "a"), (1, "b")], "image 1 has 2 captions"),
        ([(9, "a")], "(the first: 9)"),
        ([(1, "a"), (2, None)], "entry 2"),
        ([], "no list"),
    ],
)
def test_bad_results_give_one_line(files, capsys, results, message):
    assert evaluate.main(files(results)) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.whole
def test_meteor_scores_odd_captions_as_their_words(files):
    if meteor_obstacle():
        pytest.skip(meteor_obstacle())
    german = os.environ | {"JAVA_TOOL_OPTIONS": "-Duser.language=de -Duser.country=DE"}
    done = command(*files([(1, ODD), (2, "two dogs\nrun on grass")]), "--meteor", script="evaluate.py", env=german)
    assert json.loads(done.stdout)["METEOR"] == 1


def test_no_nltk_data_is_needed_and_meteor_without_java_gives_the_way_out(files, tmp_path):
    bare = os.environ | {"PATH": "", "NLTK_DATA": str(tmp_path), "HOME": str(tmp_path)}
    paths = files([(1, ODD), (2, "a")])
    assert command(*paths, script="evaluate.py", env=bare).returncode == 0
    done = command(*paths, "--meteor", script="evaluate.py", env=bare)
    assert done.returncode == 1 and done.stderr.startswith("error: METEOR needs Java")


def test_words_equal_the_java_tokenisers():
    if meteor_obstacle():
        pytest.skip(meteor_obstacle())
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    texts = [
        "<start> A bus. It's 7:30pm at the B&B (St. John's) <end>",
        "बिल्ली सोती है।",
        "Two cats don't eat $3.50 hot-dogs/buns; they cannot.",
        'A "U.S." flag & 1,000 kids... wow!',
    ]
    theirs = PTBTokenizer().tokenize({0: [{"caption": text} for text in texts]})[0]
    assert [" ".join(words(text)) for text in texts] == theirs


def test_captions_by_id_score_as_cocos_formats_do(tmp_path):
    by_id = {"refs": {"1": ["a red bus", "one bus"], "2": ["a dog runs"]}, "res": {"1": ["a bus"], "2": ["a dog"]}}
    for name, content in by_id.items():
        (tmp_path / f"{name}_by_id").write_text(json.dumps(content))
        (tmp_path / name).write_text(json.dumps([{"image_id": i, "caption": c} for i in content for c in content[i]]))
    scores = score_files(tmp_path / "refs_by_id", tmp_path / "res_by_id")
    assert scores == score_files(tmp_path / "refs", tmp_path / "res") and scores["CIDEr"] > 1


@pytest.mark.parametrize("as_cell", [list, str, json.dumps])
def test_references_in_a_list_count_one_by_one(as_cell, tmp_path):
    groups = [["A red bus stops here.", "It's a long bus."], ["A dog runs far away.", "Some dog."]]
    files = {
        "plain": [{"image_id": n, "caption": one} for n, group in enumerate(groups) for one in group],
        "listed": [{"image_id": n, "caption": as_cell(group)} for n, group in enumerate(groups)],
        "results": [{"image_id": n, "caption": as_cell(group[:1])} for n, group in enumerate(groups)],
    }
    for name, entries in files.items():
        (tmp_path / name).write_text(json.dumps(entries))
    plain, listed = (score_files(tmp_path / name, tmp_path / "results") for name in ("plain", "listed"))
    assert listed == plain and plain["Bleu_4"] == pytest.approx(1)
