"""The manual's examples run, and what it points to exists."""

import re
import shlex
import shutil

import pytest
from helpers import QUICK, ROOT, as_flags, read, toy_rows, write_table

import config
import data
import ratt
import report
import toy
from compare import number
from report_ratt import PUBLISHED

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
pytestmark = pytest.mark.usefixtures("no_meteor")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S)


def test_own_photos_to_captions_as_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    header = blocks("csv")[0].splitlines()[0].split(",")
    names = {"blocks": "animals", "curves": "vehicles"}
    write_table("captions.csv", [(i, c, names[task]) for i, c, task in toy_rows(names, 10)], header)
    write_table("more.csv", toy_rows(["signs"], 10), header)
    shutil.copytree(toy.folder() / "test2014", "new_photos")
    for line in "".join(blocks("sh")[:-1]).replace("timm/resnet18.a1_in1k", "pixels").splitlines():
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
    """The README's and the results page's, from the stored scores; the latter has the paper's in brackets."""
    headline, by_task = [], {"Bleu_4_paper": [], "forgetting": []}
    columns = {"FT": 0, "EWC": 1, "LwF": 2, "RATT": 3}
    for run in read(ROOT / "docs/scores.json")["runs"]:
        if run["settings"].get("preset") != "lite":
            continue
        label, figures = run["label"], zip(run["figures"].values(), (3, 3, 1), strict=False)
        headline.append([label, *(" ± ".join(number(x, digits) for x in pair) for pair, digits in figures)])
        for key in by_task.keys() & run["by task"].keys():
            series = [run["by task"][key]]
            if label in columns:
                series.append([task[columns[label]] for task in PUBLISHED["coco"][key][: len(series[0])]])
            texts = [[number(x, 1 if key == "forgetting" else 3) for x in (*s, sum(s) / len(s))] for s in series]
            cells = [" (".join(pair) + ")" * (len(pair) - 1) for pair in zip(*texts, strict=True)]
            by_task[key].append([label, *cells])
    return headline, *by_task.values()


def test_the_lite_tables_hold_the_stored_scores_and_no_others():
    def rows(page, header):
        lines = (ROOT / page).read_text("utf-8").split(f"\n| {header} |")[1].split("\n\n")[0].splitlines()[2:]
        return [[cell.strip() for cell in line.split("|") if cell.strip()] for line in lines]

    headline, scores, forgetting = lite_rows()
    assert headline and rows("README.md", "`lite`") == headline
    assert rows("docs/results.md", "`Bleu_4_paper`") == scores
    assert rows("docs/results.md", "forgetting %") == forgetting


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
