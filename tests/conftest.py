import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import QUICK, ROOT, copy_of_the_checkout

import config
import fast
import models
from ratt_captioning import scoring
from ratt_captioning.commands.run import train_run
from ratt_captioning.datasets import toy
from ratt_captioning.methods import networks
from ratt_captioning.reports import report
from ratt_captioning.settings import configure
from ratt_captioning.storage.folder import run_name
from strategies import STRATEGIES

fast.choose("cpu")  # as every command does before torch starts its threads


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RATT_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("RANK", "WORLD_SIZE", "RATT_MIRROR", *(name for name in os.environ if name.startswith("SLURM_"))):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def sample():
    """Real data, which is not part of the repository."""
    folder = Path(os.environ.get("RATT_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the real sample data: set RATT_DATA")
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a quick toy run with some flags. Tests that ask for the same flags share it."""
    root = tmp_path_factory.mktemp("runs")

    def folder(**flags):
        settings = configure(**QUICK | flags)
        out = root / f"{run_name(settings)}-{settings.device}"
        if not (out / "results.json").exists():
            train_run(settings, out)
        return out

    return folder


@pytest.fixture
def no_meteor(monkeypatch):
    """METEOR is slow to start, and has a test of its own."""
    monkeypatch.setattr(scoring, "find_spec", lambda name: None)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(report, "write", lambda *_, **__: report.Report("", {}))


@pytest.fixture
def registries():
    """Forgets the strategies and decoders that a test defines."""
    tables = [STRATEGIES, networks.NETWORKS, config.METHODS, config.DECODERS, models.DECODER_CLASSES]
    before = [dict(table) for table in tables]

    def forget():
        for table, content in zip(tables, before, strict=True):
            table.clear()
            table.update(content)

    yield forget
    forget()


@pytest.fixture
def example(registries):
    """Runs a file of examples/ as a module, which registers its class."""

    def load(name):
        spec = importlib.util.spec_from_file_location(f"example_{name}", ROOT / "examples" / f"{name}.py")
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder that holds the wheel's content, for PYTHONPATH."""
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder
    folder = tmp_path_factory.mktemp("installed")
    checkout = copy_of_the_checkout(folder / "checkout")
    (checkout / "anchor.py").write_text("MINE = True")
    [wheel] = builder(str(checkout)).build(directory=str(folder), versions=["standard"])
    shutil.unpack_archive(wheel, folder / "site", "zip")
    return folder / "site"


DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=[(device, precision) for device in DEVICES for precision in ("fp32", "bf16")], ids="-".join)
def machine(request, monkeypatch):
    """The flags of each device here, in each precision. For these tests, emulated bf16 will do."""
    monkeypatch.setattr(fast, "has_bf16", lambda device: True)
    return dict(zip(("device", "precision"), request.param, strict=True))


@pytest.fixture
def coco(tmp_path):
    shutil.copytree(toy.folder() / "annotations", tmp_path / "annotations")
    return tmp_path
