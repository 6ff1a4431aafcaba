"""The manual's examples run, and what it points to exists."""

import re
import shlex
import shutil

import numpy as np
import pytest
from helpers import QUICK, ROOT, as_flags, read, toy_rows, write_table

import config
import data
import ratt
from config import INPUTS
from ratt_captioning.datasets import toy
from ratt_captioning.reports import ratt_paper, report
from ratt_captioning.reports.scores import mean, number

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
pytestmark = pytest.mark.usefixtures("no_meteor")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S)


@pytest.mark.whole
def test_own_photos_to_captions_as_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    header = blocks("csv")[0].splitlines()[0].split(",")
    names = {"blocks": "animals", "curves": "vehicles"}
    write_table("captions.csv", [(i, c, names[task]) for i, c, task in toy_rows(names, 10)], header)
    write_table("more.csv", toy_rows(["signs"], 10), header)
    shutil.copytree(toy.folder() / "test2014", "new_photos")
    for line in (
        "".join(blocks("sh")).replace("--out runs/two", "--out runs/two --encoder pixels --epochs 2").splitlines()
    ):
        assert ratt.main(shlex.split(line)[1:]) == 0, line
    assert read("runs/three/results.json")["tasks"] == ["animals", "vehicles", "signs"]
    assert capsys.readouterr().out.count("[animals]") == 12


def test_a_dataset_added_as_the_manual_says_is_reported_without_its_reader(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(data.READERS, "mine", lambda root, _: data.read_coco(root, config.configure()))
        patch.setitem(config.SPLITS, "mine", ("",))
        flags = QUICK | dict(dataset="mine", data=toy.folder(), encoder="pixels", out=tmp_path / "run")
        assert ratt.main(as_flags(flags)) == 0
    assert "RATT hard" in report.write([tmp_path / "run"], tmp_path / "report")


def lite_rows():
    """Each method's means over the tasks, as the stored scores and the published ones give them."""
    keys = {"Bleu_4_paper": 3, "CIDEr": 3, "forgetting": 1}  # with their digits
    stored = [run for run in read(INPUTS / "scores.json")["runs"] if run["settings"]["preset"] == "lite"]
    by_task = {run["label"]: run["by task"] for run in stored}
    for column, method in enumerate(["FT", "EWC", "LwF", "RATT"]):
        published = ratt_paper.PUBLISHED["coco"]
        by_task[f"{method}, published"] = {key: [task[column] for task in published[key]] for key in keys}
    return {
        label: [number(mean(np.array(own.get(key, [np.nan]))), digits) for key, digits in keys.items()]
        for label, own in by_task.items()
    }


def rows_under(header, page):
    lines = (ROOT / page).read_text("utf-8").split(f"\n{header}")[1].split("\n\n")[0].splitlines()[2:]
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {label: figures for label, *figures in cells}


def test_the_lite_table_holds_the_stored_scores_and_no_others():
    assert rows_under("| `lite` | BLEU-4 |", "docs/results.md") == lite_rows()


def test_the_readmes_table_is_the_mean_over_the_seeds():
    stored = {
        r["label"]: r["figures"] for r in read(INPUTS / "scores.json")["runs"] if r["settings"]["preset"] == "lite"
    }
    second = re.findall(r"([\d.]+) and ([\d.]+)% for (\w+)", (ROOT / "docs/results.md").read_text("utf-8"))
    for label, row in rows_under("| `lite` | seeds |", "README.md").items():
        seeds = [[stored[label][figure][0] for figure in ("BLEU-4", "forgetting %")]]
        seeds += [[float(bleu), float(lost)] for bleu, lost, name in second if name == label]
        bleu, lost = np.mean(seeds, 0)
        assert row == [str(len(seeds)), number(bleu), number(lost, 1), lite_rows()[f"{label}, published"][2]]


@pytest.mark.whole
def test_the_manuals_new_strategy_is_tuned_and_reported_as_it_says(registries, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python")[0], {"__name__": "anchor"})
    words = shlex.split(blocks("bash")[0].replace("\\\n", ""))[2:]
    assert (
        ratt.main([*words, "--seeds", "2", "--only", "anchor,replay", "--part", *as_flags(QUICK | dict(epochs=1))]) == 0
    )
    assert "is best on validation data" in capsys.readouterr().err
    named = re.findall(r"`(\w+\.(?:tex|pdf))`", (ROOT / "docs/extending.md").read_text("utf-8"))
    assert named and set(named) <= {path.name for path in tmp_path.glob("runs/reports/*/*")}


def test_the_map_of_the_code_names_every_folder():
    page = (ROOT / "docs/code.md").read_text("utf-8")
    folders = [path.parent.name for path in ROOT.glob("ratt_captioning/*/__init__.py")]
    assert folders and [name for name in folders if f"`{name}/`" not in page] == []


def test_links_and_named_tests_exist():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    for page in PAGES:
        text = page.read_text("utf-8")
        for target, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name}: {target}"
            if section:
                headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
                assert section in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        for name in re.findall(r"`(test_\w{12,})`", text):
            assert f"def {name}(" in tests, f"{page.name}: {name}"


def test_every_name_that_the_examples_take_from_us_is_promised():
    page = (ROOT / "docs/hooks.md").read_text("utf-8")
    code = "".join(path.read_text("utf-8") for path in ROOT.glob("examples/*.py"))
    used = set(re.findall(r"(?=\b((?:decoder|lesson|source|examples|batch|head)\.\w+))", code))
    used -= {"head.weight", "head.bias"}  # of the language model's own head
    assert "lesson.head" in used and [name for name in used if f"`{name}" not in page] == []
