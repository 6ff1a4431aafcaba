"""The seven files at the top, and the layers of the package."""

import ast

from helpers import ROOT, TOP, command

import models
from config import DECODERS, VERSION
from ratt_captioning.resolving import configure

LAYERS = [  # each imports only from itself and from those before it
    "errors", "quotas", "locks", "files", "declaring", "config", "resolving", "settings", "hardware", "rules", "text",
    "cells", "scoring", "evaluate", "storage", "datasets", "data", "vision", "fast", "models", "hooks", "strategies",
    "methods", "captioning", "training", "train", "reports", "commands", "api", "ratt", "__init__", "wheel_hook",
]  # fmt: skip


def imported(path):
    """Also within functions, and for type checkers."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).removeprefix("ratt_captioning.").split(".")[0] for alias in node.names)


def test_no_import_runs_up_the_layers():
    package = ROOT / "ratt_captioning"
    layer_of = {ROOT / f"{name}.py": name for name in TOP}
    layer_of |= {path: path.relative_to(package).parts[0].removesuffix(".py") for path in package.rglob("*.py")}
    assert set(layer_of.values()) == set(LAYERS)
    for path, layer in layer_of.items():
        assert set(imported(path)).isdisjoint(LAYERS[LAYERS.index(layer) + 1 :]), path


def test_the_papers_files_know_nothing_of_older_runs():
    for name in ("models", "strategies"):
        assert "storage" not in imported(ROOT / f"{name}.py")


def test_the_wheel_has_the_seven_files_and_the_inputs_but_no_file_of_a_users(installed):
    assert {path.name for path in installed.iterdir()} == {"ratt_captioning", f"ratt_captioning-{VERSION}.dist-info"}
    names = {path.stem for path in (installed / "ratt_captioning").iterdir()} - {"__pycache__"}
    assert names == {*LAYERS, "inputs"} - {"wheel_hook"}


def test_help_opens_with_three_examples_and_hides_the_flags_of_reproduce_sh():
    first = command("--help").stdout.split("\n\n")[0].splitlines()
    assert [line.split()[0] for line in first] == ["usage:", "ratt.py", "ratt.py", "ratt.py"]
    grids = command("grid", "--help").stdout
    assert "--seeds" in grids and "--needs" not in grids


def test_each_decoder_is_declared_as_it_is_wired():
    assert list(models.WIRING) == list(DECODERS)
    for name, declared in DECODERS.items():
        decoder = models.make_decoder(configure(decoder=name), 3)
        assert ("tags" in declared.reads, "factors" in declared.reads) == (
            decoder.reads_tags,
            "h_factor" in decoder.units,
        )
