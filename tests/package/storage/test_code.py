"""The checksums of our code and of a user's, and what an edit or a new setting does to stored runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import QUICK, ROOT, as_flags, change, copy_of_the_checkout, outcome, read, rows_of, toy_rows, write_table
from stamp_release import our_checksums

import ratt
from config import DECODERS, METHODS, VERSION
from ratt_captioning.commands.run import code_for
from ratt_captioning.datasets import toy
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import configure
from ratt_captioning.storage import code
from ratt_captioning.storage.code import code_of
from ratt_captioning.storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_meteor", "registries")

SCRIPT = """
import sys
import ratt
FACTOR = {factor}
def scaled(loss):
    return {sign} FACTOR * loss  # {comment}
class Mine(ratt.Strategy):
    method = ratt.Method("mine", "Mine")
    def loss(self, lesson, batch):
        return scaled(super().loss(lesson, batch))
"""


def test_a_run_of_edited_code_is_neither_reused_nor_resumed_until_fresh_sets_it_aside(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)

    def run(name, *more, factor=1, sign="+", comment=""):
        (tmp_path / f"{name}.py").write_text(SCRIPT.format(factor=factor, sign=sign, comment=comment))
        monkeypatch.delitem(sys.modules, name, raising=False)
        sys.path_importer_cache.pop(str(tmp_path), None)
        __import__(name)
        return ratt.main([*as_flags(QUICK | dict(strategy="mine", epochs=1, out=tmp_path / "run")), *more])

    assert run("first") == run("commented", comment="a comment changes nothing") == 0
    begun = read(tmp_path / "run/run.json")
    assert begun["version"] == VERSION == ratt.__version__
    assert run("other_constant", factor=2) == run("other_function", sign="-") == 1
    assert "--fresh" in capsys.readouterr().err.splitlines()[-1]
    before = outcome(tmp_path / "run")
    assert run("negated", "--fresh", sign="-") == 0
    assert outcome(tmp_path / "run.old1") == before != outcome(tmp_path / "run")

    del begun["edits"]  # as 0.3 wrote it, with a checksum of its own kind
    RunFolder(tmp_path / "run").write("run.json", begun | {"code": "0" * 32, "version": "0.3.0"})
    assert run("again", factor=3) == 0 and "cannot tell whether your code has changed" in capsys.readouterr().err
    (tmp_path / "run/results.json").unlink()
    assert run("resumed", factor=3) == 0 and (tmp_path / "run/results.json").exists()


READING = """
import functools, torch, ratt, helper
scale = torch.tensor({scale})
@functools.cache
def cached():
    return {cached}
class Mine(ratt.Strategy):
    @torch.no_grad()
    def adjust(self, lesson, batch):
        for name in lesson.weights:
            print(name, scale, cached(), helper.SIZE, {body})
if __name__ == "__main__":
    name = {name}
"""


@pytest.mark.parametrize("in_a_file", [True, False])
def test_the_checksum_covers_all_that_a_class_reads_but_not_what_starts_the_program(in_a_file, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    numbers = iter(range(99))

    def checksum(size=1, **changes):
        module = f"reading_{in_a_file}_{next(numbers)}"
        (tmp_path / f"helper_{module}.py").write_text(f"SIZE = {size}")
        text = READING.format(**dict(name=1, scale=1, cached=1, body=1) | changes)
        (tmp_path / f"{module}.py").write_text(text)
        sys.path_importer_cache.pop(str(tmp_path), None)
        monkeypatch.setitem(sys.modules, "helper", __import__(f"helper_{module}"))
        if in_a_file:
            return code_of(__import__(module).Mine).users
        exec(text, namespace := {"__name__": "notebook"})
        return code_of(namespace["Mine"]).users

    first = checksum()
    assert checksum(name=2) == first
    assert first not in [checksum(**{part: 2}) for part in ("size", "scale", "cached", "body")]


def test_our_own_methods_have_no_checksum_and_a_grid_starts_afresh_too(no_report, tmp_path):
    words = ["grid", "--run=--strategy ewc", *as_flags(QUICK | dict(epochs=1, out=tmp_path))]
    assert ratt.main(words) == ratt.main([*words, "--fresh"]) == 0
    assert [read(path)["code"] for path in tmp_path.glob("*/run.json")] == ["", ""]


def test_a_library_that_pip_put_beside_a_users_file_is_not_their_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "targeted-1.dist-info").mkdir()
    (tmp_path / "targeted-1.dist-info/RECORD").write_text("targeted.py,,\n")
    (tmp_path / "targeted.py").write_text("SIZE = 1")
    (tmp_path / "beside_it.py").write_text("import targeted")
    [edit] = code.edits_in(__import__("beside_it").__name__)
    assert "beside_it.py" in edit


def test_a_method_in_a_folder_named_like_pythons_own_has_a_checksum(tmp_path, monkeypatch):
    (tmp_path / "my-packages").mkdir()
    (tmp_path / "my-packages/packaged.py").write_text(SCRIPT.format(factor=1, sign="+", comment=""))
    monkeypatch.syspath_prepend(tmp_path / "my-packages")
    assert code_of(__import__("packaged").Mine).users


@pytest.mark.whole
def test_this_version_is_stamped_and_its_wheel_is_no_edit(installed):
    released = {"version": VERSION, "files": our_checksums()}
    assert read(code.RELEASE) == released, "before a release, run python tests/stamp_release.py"
    line = "from ratt_captioning.storage import code; print(code.edits_in('ratt_captioning.train') == [])"
    line = f"import ratt_captioning.train; {line}"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    assert subprocess.check_output([sys.executable, "-c", line], cwd=installed, env=environment, text=True) == "True\n"


@pytest.fixture
def checkout(tmp_path):
    """A copy of our code to edit. Its `ratt` runs a command there, and gives the exit status and all that was said."""
    folder = copy_of_the_checkout(tmp_path / "checkout")

    class Checkout:
        def __truediv__(self, name):
            return folder / name

        def ratt(self, *words):
            done = subprocess.run([sys.executable, "ratt.py", *map(str, words)], cwd=folder, capture_output=True)
            return done.returncode, (done.stdout + done.stderr).decode()

        def train(self, *words):
            return self.ratt(*as_flags(QUICK | dict(epochs=1)), *words)

    return Checkout()


@pytest.mark.whole
def test_an_edited_equation_is_refused_and_neither_a_comment_nor_an_upgrade_is(checkout, tmp_path):
    assert checkout.train()[0] == 0
    change(checkout / "strategies.py", "    free = 1 - used\n", '    """Mine."""\n    free = (1 - used)  # mine\n')
    assert "is finished" in checkout.train()[1]

    change(checkout / "config.py", f'VERSION = "{VERSION}"', 'VERSION = "99.0.0"')
    change(checkout / "train.py", "_WARM_UP = 0.1", "_WARM_UP = 1 / 10")
    (checkout / "tests").mkdir()
    subprocess.run([sys.executable, shutil.copy(ROOT / "tests/stamp_release.py", checkout / "tests")], check=True)
    assert "is finished" in checkout.train()[1]

    change(checkout / "strategies.py", "free / free.sum()", "9 * free / free.sum()")
    status, said = checkout.train()
    assert status == 1 and "other code in strategies.py; give --fresh" in said
    assert checkout.train("--fresh")[0] == 0
    edited, released = sorted((checkout / "runs").iterdir())
    assert outcome(edited) != outcome(released)
    assert checkout.ratt("report", released, edited, "--out", tmp_path / "report")[0] == 0
    _, first, second = rows_of(tmp_path / "report/table_overview.csv")
    assert first[0] == "RATT hard (ours)" and second[0].startswith("RATT hard (ours), edited strategies.py ")


@pytest.mark.whole
def test_a_new_setting_is_one_line_plus_its_use_and_stored_runs_stay_as_they_are(checkout, tmp_path):
    stored = ["grid", "--run=--strategy ft", "--stored", "inputs/scores.json"]
    planned = checkout.ratt(*stored, "--dry-run")
    assert checkout.train("--strategy", "ft", "--out", "before")[0] == 0
    declared = '    decay: float = setting(0.0, "weight decay")\n'
    change(checkout / "config.py", "    clip: float", f"{declared}    clip: float")
    assert "is finished" in checkout.train("--strategy", "ft", "--out", "before")[1]

    change(checkout / "train.py", "weight_decay=0", "weight_decay=self.model.config.decay")
    assert checkout.ratt(*stored, "--dry-run") == planned != checkout.ratt(*stored, "--decay", 0.1, "--dry-run")
    assert "figures match the stored ones" in checkout.ratt(*stored)[1]
    assert checkout.ratt("caption", "before", toy.folder() / "test2014")[0] == 0
    assert checkout.train("--strategy", "ft", "--decay", 0.5, "--out", "after")[0] == 0
    assert outcome(checkout / "after") != outcome(checkout / "before")
    assert checkout.ratt("report", "before", "after", "--out", tmp_path / "report")[0] == 0
    assert "decay 0.5" in rows_of(tmp_path / "report/table_overview.csv")[2][0]


@pytest.mark.whole
def test_a_file_of_ones_own_that_ours_import_counts_and_a_later_run_keeps_the_mark(checkout, tmp_path):
    (checkout / "mine.py").write_text("SHARE = 0.6")
    change(checkout / "strategies.py", "    free = 1 - used\n", "    import mine\n\n    free = mine.SHARE - used / 2\n")
    first, later = (write_table(tmp_path / f"{task}.csv", toy_rows([task], 10)) for task in ("blocks", "curves"))
    flags = ["--data", first, "--encoder", "pixels", "--strategy", "ratt", "--out", "run"]
    assert checkout.train(*flags)[0] == 0
    (checkout / "mine.py").write_text("SHARE = 0.7")
    assert "other code in mine.py; give --fresh" in checkout.train(*flags)[1]

    shutil.copy(ROOT / "strategies.py", checkout / "strategies.py")
    for _ in range(2):
        assert checkout.ratt("--from", "run", "--data", later, "--out", "later")[0] == 0
    edits = Run(checkout / "later").origin["edits"]
    assert [edit.rpartition(" ")[0] for edit in edits.split(", ")] == ["earlier mine.py", "earlier strategies.py"]


def test_a_run_has_the_code_of_its_own_methods_and_encoder_alone():
    def files(**flags):
        return set(code_for(configure(**flags), SimpleNamespace(module="ratt_captioning.vision.encoders")).files)

    plain = files()
    assert {
        "strategies.py",
        "fast.py",
        "train.py",
        "evaluate.py",
        "captioning/captioner.py",
        "vision/photos.py",
    } < plain
    assert not [name for name in plain if re.search("methods/|video|boxes|pretrained", name)]
    assert files(strategy="replay") - plain == {"methods/replay.py"}
    assert files(decoder="vlm") - plain == {"methods/vlm.py", "methods/networks.py", "vision/pretrained.py"}


@pytest.mark.whole
def test_features_that_edited_code_would_compute_otherwise_are_not_taken_from_the_cache(
    checkout, coco, tmp_path_factory
):
    for file in coco.glob("annotations/instances_*"):
        content = read(file)
        content["images"] = [image | dict(width=64, height=64) for image in content["images"]]
        content["annotations"] = [box | dict(bbox=[0, 0, 9, 9]) for box in content["annotations"]]
        file.write_text(json.dumps(content))
    data = shutil.copytree(coco / "annotations", tmp_path_factory.mktemp("data") / "annotations").parent
    flags = ["--dataset", "coco", "--data", data, "--split", "karpathy", "--encoder", "boxes", "--out", "run"]
    assert checkout.train(*flags)[0] == 0
    change(checkout / "ratt_captioning/vision/boxes.py", "size = 2 * ", "size = 3 * ")
    assert "vision/boxes.py; give --fresh" in checkout.train(*flags)[1]
    assert checkout.train(*flags, "--fresh")[0] == 0
    assert (
        read(checkout / "run/run.json")["data"]["features"] != read(checkout / "run.old1/run.json")["data"]["features"]
    )


@pytest.mark.parametrize(
    "base, name", [(ratt.Strategy, "ewc"), (ratt.EWC, "replay"), (ratt.Network, "lstm"), (ratt.Network, "vlm")]
)
def test_a_users_method_may_not_take_one_of_our_names(base, name):
    for method in (ratt.Method(name, "Mine"), (METHODS | DECODERS)[name]):
        with pytest.raises(ratt.UserError, match=f"the name '{name}' is taken"):
            type("Mine", (base,), {"method": method})
