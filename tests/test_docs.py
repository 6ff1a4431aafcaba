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
import report
import toy
from compare import number
from config import INPUTS
from report_ratt import PUBLISHED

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
    for line in "".join(blocks("sh")).replace("timm/resnet50.a1_in1k", "pixels").splitlines():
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


def lite_tables():
    """The README's table, and the three of the results page, as the stored scores and the published ones give them."""
    stored = {
        run["label"]: run for run in read(INPUTS / "scores.json")["runs"] if run["settings"].get("preset") == "lite"
    }
    columns = ["FT", "EWC", "LwF", "RATT"]
    by_task = {"Bleu_4_paper": {}, "CIDEr": {}, "forgetting": {}}
    for method in [*columns, "RATT hard (ours)", "RATT+ (ours)", "Joint"]:
        for key, rows in by_task.items():
            for label in (method, f"{method} (authors' recipe)"):
                if key in stored.get(label, {}).get("by task", {}):
                    rows[label] = stored[label]["by task"][key]
            if method in columns:
                published = [task[columns.index(method)] for task in PUBLISHED["coco"][key]]
                rows[f"{method}, published"] = published[:-1] if key == "forgetting" else published

    def cells(key, label, with_tasks=True):
        values = by_task[key].get(label)
        shown = [*values, np.mean(values)] if values else [np.nan]
        return [number(x, 1 if key == "forgetting" else 3) for x in (shown if with_tasks else shown[-1:])]

    tables = {key: [[label, *cells(key, label)] for label in by_task[key]] for key in ("Bleu_4_paper", "forgetting")}
    tables["means"] = [
        [label, *(cell for key in by_task for cell in cells(key, label, with_tasks=False))]
        for label in by_task["CIDEr"]
        if label.split()[0].strip(",") in columns and "hard" not in label
    ]
    tables["standard"] = [
        [label, *(number(stored[label]["figures"][figure][0]) for figure in ("BLEU-4", "CIDEr"))]
        for label in by_task["CIDEr"]
        if label in stored
    ]
    return tables


def test_the_lite_tables_hold_the_stored_scores_and_no_others():
    def rows(page, header):
        lines = (ROOT / page).read_text("utf-8").split(f"\n| {header} |")[1].split("\n\n")[0].splitlines()[2:]
        return [[cell.strip() for cell in line.split("|") if cell.strip()] for line in lines]

    tables = lite_tables()
    assert rows("README.md", "`lite`") == tables["means"]
    assert rows("docs/results.md", "mean over the tasks, by the standard scorer") == tables["standard"]
    assert rows("docs/results.md", "`Bleu_4_paper`") == tables["Bleu_4_paper"]
    assert rows("docs/results.md", "forgetting %") == tables["forgetting"]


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


def test_the_map_of_the_code_names_every_module():
    page = (ROOT / "docs/code.md").read_text("utf-8")
    modules = [path.stem for path in ROOT.glob("*.py") if not path.stem.startswith("report_")]
    assert [name for name in modules if f"`{name}`" not in page] == []


def test_links_and_named_tests_exist():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/*.py"))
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
