"""The manual's examples run, and what it points to exists."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from helpers import ROOT, read, toy_rows, write_table

import ratt
import toy

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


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


def test_the_manuals_new_strategy_forgets_less_than_fine_tuning(tmp_path):
    (tmp_path / "anchor.py").write_text(blocks("python")[0])
    program = [sys.executable, *shlex.split(blocks("sh")[-1])[1:]]
    subprocess.run(program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    anchor, ft = (read(path)["test"]["Bleu_4"][-1] for path in sorted(tmp_path.glob("runs/*/results.json")))
    assert sum(anchor[:2]) > sum(ft[:2]) + 0.1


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
