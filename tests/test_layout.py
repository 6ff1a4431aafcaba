"""The papers lie in the files at the top, and the package on top of them."""

import ast
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, TOP, by_default, change, command, copy_of_the_checkout, read

import config
import models
from data import COCO_TASKS
from ratt_captioning import settings
from ratt_captioning.settings import unread_settings

PAPERS = [name for name in TOP if name != "ratt"]


def imported(path, but_for=""):
    """Also within functions, and for type checkers."""
    tree = ast.parse(path.read_text("utf-8"))
    for node in (
        node for top in tree.body if getattr(top, "name", "") != but_for or not but_for for node in ast.walk(top)
    ):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names)


@pytest.mark.parametrize("name", PAPERS)
def test_no_file_at_the_top_imports_the_package_or_names_its_additions(name):
    """`evaluate.main` reads users' files through the package."""
    path = ROOT / f"{name}.py"
    allowed = {*PAPERS, *sys.stdlib_module_names, "torch", "numpy", "nltk"}
    assert set(imported(path, but_for="main" if name == "evaluate" else "")) <= allowed
    assert [word for word in ("vlm", "ratt+", '"table"') if word in path.read_text("utf-8").lower()] == []


@pytest.fixture(scope="module")
def small_coco(tmp_path_factory):
    """COCO's five tasks with made-up captions, and features that show what those say."""
    root = tmp_path_factory.mktemp("coco")
    (root / "annotations").mkdir()
    rng = np.random.default_rng(0)
    names = [name for own in COCO_TASKS.values() for name in own]
    kinds = [names.index(name) for own in COCO_TASKS.values() for name in own[:2]]
    features = []
    for part, count in (("train", 200), ("val", 80)):
        ids = range(len(features), len(features) + count)
        captions = [(i, f"A {names[kinds[i % 10]]} is {place} the road.") for i in ids for place in ("on", "near")]
        files = {
            "captions": [{"image_id": i, "caption": text} for i, text in captions],
            "instances": [{"image_id": i, "category_id": kinds[i % 10]} for i in ids],
        }
        common = {"images": [{"id": i, "file_name": f"{i}.jpg"} for i in ids]}
        common["categories"] = [{"id": number, "name": name} for number, name in enumerate(names)]
        for kind, annotations in files.items():
            (root / f"annotations/{kind}_{part}2014.json").write_text(json.dumps(common | {"annotations": annotations}))
        features += [np.eye(10)[i % 10] + rng.normal(0, 0.3, 10) for i in ids]
    np.savez(root / "features.npz", ids=np.arange(len(features)), features=np.array(features, np.float16))
    return root


@pytest.mark.parametrize("strategy", by_default(config.PAPER_METHODS, "ratt"))
def test_the_papers_files_alone_give_the_programs_very_scores(strategy, small_coco, tmp_path):
    (tmp_path / "examples").mkdir()
    for name in [*PAPERS, "examples/papers_only"]:
        shutil.copy(ROOT / f"{name}.py", tmp_path / f"{name}.py")
    for name in ("ratt_captioning", "PIL", "matplotlib", "torchvision", "transformers", "huggingface_hub"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    features = small_coco / "features.npz"
    words = [sys.executable, tmp_path / "examples/papers_only.py", small_coco, features, strategy, "toy"]
    alone = json.loads(subprocess.check_output(words, cwd=tmp_path))
    flags = ["--dataset", "coco", "--data", small_coco, "--features", features, "--preset", "toy"]
    assert command(*flags, "--strategy", strategy, "--out", tmp_path / "run").returncode == 0
    assert alone == read(tmp_path / "run/results.json")["test"]["Bleu_4"] and np.max(alone) > 0.3


@pytest.mark.parametrize("dataset", ["coco", "flickr30k"])
@pytest.mark.parametrize("preset", ["paper", "scn", "lite", "small", "few", "toy"])
def test_the_papers_files_resolve_each_preset_as_the_program_does(preset, dataset):
    for flags in [dict(strategy="ewc", epochs=3), dict(recipe="authors", decoder="lstm"), dict(encoder="boxes")]:
        flags = dict(dataset=dataset, preset=preset, data="/data", encoder="timm/x") | flags
        alone, whole = config.configure(**flags), settings.configure(**flags)
        unread = {"tokens", *unread_settings(whole.strategy)}
        assert {name for name, value in vars(alone).items() if value != getattr(whole, name)} <= unread


def test_the_wheel_has_our_files_and_those_that_they_import_but_no_other_file_of_a_users(installed):
    assert {path.name for path in installed.iterdir()} == {
        "ratt_captioning",
        f"ratt_captioning-{config.VERSION}.dist-info",
    }
    ours = {path.stem for path in (ROOT / "ratt_captioning").iterdir()} - {"wheel_hook", "__pycache__"}
    assert {path.stem for path in (installed / "ratt_captioning").iterdir()} - {"__pycache__"} == {
        *ours,
        *TOP,
        "inputs",
    }


@pytest.mark.whole
@pytest.mark.parametrize("version", ["standard", "editable"])
def test_an_install_runs_beside_a_users_own_modules_and_has_a_new_file_that_ours_import(version, tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    (checkout / "mine.py").write_text("import config as settings\n\nSHARE = 0.6 if settings.VERSION else 0")
    change(checkout / "strategies.py", "_FIRST_MASK = 0.6 ", "from mine import SHARE\n_FIRST_MASK = SHARE ")
    [wheel] = builder(str(checkout)).build(directory=str(tmp_path), versions=[version])
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    for name in ("config", "data"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    script = """
import config as mine, data as own, ratt_captioning as ratt
from ratt_captioning import config, data
assert mine.MINE and own.MINE and config.SPLITS
ratt.fit("run", epochs=1)
assert "table" in data.READERS
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert [edit.split()[0] for edit in read(tmp_path / "run/run.json")["edits"].split(", ")] == [
        "mine.py",
        "strategies.py",
    ]


def test_help_opens_with_three_examples_and_hides_the_flags_of_reproduce_sh():
    first = command("--help").stdout.split("\n\n")[0].splitlines()
    assert [line.split()[0] for line in first] == ["usage:", "ratt.py", "ratt.py", "ratt.py"]
    grids = command("grid", "--help").stdout
    assert "--seeds" in grids and "--needs" not in grids


def test_each_decoder_is_declared_as_it_is_wired():
    assert list(models.WIRING) == list(config.PAPER_DECODERS)
    for name in config.PAPER_DECODERS:
        declared = config.DECODERS[name]
        decoder = models.make_decoder(config.configure(decoder=name), 3)
        assert ("tags" in declared.reads, "factors" in declared.reads) == (
            decoder.reads_tags,
            "h_factor" in decoder.units,
        )
