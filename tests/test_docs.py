"""The manual's examples run, and what it points to exists."""

import re
import shlex
import shutil
from contextlib import nullcontext

import pytest
from helpers import QUICK, ROOT, as_flags, blocks, read, reproduce, rows_of, toy_rows, write_table

import config
import data
import ratt
from base import UserError
from ratt_captioning.datasets import toy
from ratt_captioning.reports import front, report
from ratt_captioning.settings import configure

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
pytestmark = pytest.mark.usefixtures("no_meteor")


@pytest.mark.whole
def test_own_photos_to_captions_as_the_manual_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    header = blocks("photos", "csv")[0].splitlines()[0].split(",")
    names = {"blocks": "animals", "curves": "vehicles"}
    write_table("captions.csv", [(i, c, names[task]) for i, c, task in toy_rows(names, 10)], header)
    write_table("more.csv", toy_rows(["signs"], 10), header)
    shutil.copytree(toy.folder() / "test2014", "new_photos")
    commands = "".join(blocks("photos", "sh"))
    for line in commands.replace("--out runs/two", "--out runs/two --encoder pixels --epochs 2").splitlines():
        assert ratt.main(shlex.split(line)[1:]) == 0, line
    assert read("runs/three/results.json")["tasks"] == ["animals", "vehicles", "signs"]
    assert capsys.readouterr().out.count("[animals]") == 12


def test_a_dataset_added_as_the_manual_says_is_reported_without_its_reader(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(data.READERS, "mine", lambda root, _: data.read_coco(root, configure()))
        patch.setitem(config.SPLITS, "mine", ("",))
        flags = QUICK | dict(dataset="mine", data=toy.folder(), encoder="pixels", out=tmp_path / "run")
        assert ratt.main(as_flags(flags)) == 0
    assert "RATT hard" in report.write([tmp_path / "run"], tmp_path / "report").headlines


@pytest.mark.whole
def test_tables_draws_every_report_from_the_records_and_the_manual_agrees(tmp_path):
    done = reproduce("tables", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    assert front.check_manual([ROOT / "README.md"], tmp_path / "tables") == 1
    assert front.check_manual(PAGES, tmp_path / "tables") > 3
    drawn = {folder for _, folders, *_ in front.REPORTS.values() for folder in folders}
    assert {path.name for path in ROOT.glob("results/*")} == drawn
    page = (tmp_path / "tables/index.html").read_text("utf-8")
    numbered = re.findall(r"<h2>((?:Table|Figure) \d+)\.", page)
    assert numbered[:13] == ["Table 1", *(f"Figure {number}" for number in range(1, 13))]
    assert all((tmp_path / "tables" / link).exists() for link in re.findall(r'href="([\w-]+/index.html)"', page))


@pytest.mark.parametrize(
    "first, row, fault",
    [
        ('[x](results/x "x/table")', "FT | −0.120", None),
        ('[x](results/x "x/table")', "FT | 0.120", "FT, gap: it has 0.120, and the report has -0.120"),
        ('[x](results/x "x/table")', "FT | ", "and the report has -0.120"),
        ('[x](results/x "x/table")', "EWC | −0.120", "no such cell"),
        ("x", "FT | 0.120", "neither names its records nor says that it has no record"),
        ("x (no record)", "FT | 0.120", None),
    ],
)
def test_a_table_of_the_manual_must_be_an_excerpt_of_a_report_or_say_that_it_has_no_record(first, row, fault, tmp_path):
    (tmp_path / "x").mkdir()
    write_table(tmp_path / "x/table.csv", [["FT", "3", "-0.120"]], ["method", "seeds", "gap"])
    (tmp_path / "page.md").write_text(f"Text.\n\n| {first} | gap |\n|---|---:|\n| {row} |\n\nMore.", "utf-8")
    with pytest.raises(UserError, match=fault) if fault else nullcontext():
        front.check_manual([tmp_path / "page.md"], tmp_path)


@pytest.mark.whole
def test_the_manuals_new_strategy_is_tuned_and_set_against_records(registries, tmp_path, monkeypatch, capsys):
    """The toy data and its records stand in for COCO's."""
    monkeypatch.chdir(tmp_path)
    exec(blocks("extending", "python")[0], {"__name__": "anchor"})
    quick = as_flags(QUICK | dict(epochs=1))
    assert ratt.main([*quick, "--strategy", "ft", "--out", "ft"]) == 0
    assert ratt.main(["record", "ft", "--out", "results/small"]) == 0
    [command] = blocks("extending", "bash")
    words = shlex.split(command.partition("\\\n")[0])[2:]
    assert ratt.main([*words, "--seeds", "2", *quick]) == 0
    assert "is best on validation data" in capsys.readouterr().err
    [out] = tmp_path.glob("runs/reports/*")
    _, first = rows_of(out / "table_against.csv")
    assert first[0] == "FT" and "[" in first[1]
    named = re.findall(r"`(\w+\.(?:tex|pdf))`", (ROOT / "docs/extending.md").read_text("utf-8"))
    assert named and set(named) <= {path.name for path in out.iterdir()}


def test_the_map_of_the_code_names_every_folder():
    page = (ROOT / "docs/code.md").read_text("utf-8")
    folders = [path.parent.name for path in ROOT.glob("ratt_captioning/*/__init__.py")]
    assert folders and [name for name in folders if f"`{name}/`" not in page] == []


def test_links_and_named_tests_exist():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    for page in PAGES:
        text = page.read_text("utf-8")
        for target, section in re.findall(r"\]\((?!http)([^)# ]*)#?([^) ]*)", text):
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
    assert "lesson.head" in used and [name for name in used if f"`{name}" not in page] == []
