"""The strategies in examples/."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import QUICK, ROOT, as_flags, outcome, read, second_lesson, stopped_at_every_save

import ratt
from ratt_captioning.datasets import toy
from ratt_captioning.reports import report
from ratt_captioning.reports.scores import Run

pytestmark = pytest.mark.usefixtures("no_meteor", "registries")


EXAMPLES = {"si": dict(strategy="si", strength=1), "der": dict(strategy="der++"), "packnet": dict(strategy="packnet")}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.whole
def test_each_example_forgets_less_than_fine_tuning_and_is_reported_without_its_file(
    name, example, registries, trained, tmp_path
):
    example(name)
    sizes = dict(epochs=5, batch=48, embedding=24, hidden=48)
    folders = [trained(strategy="ft", **sizes), trained(**EXAMPLES[name] | sizes)]
    registries()
    ft, own = map(Run, folders)
    assert own.final("Bleu_4")[:2].sum() > ft.final("Bleu_4")[:2].sum() + 0.1
    if name == "packnet":
        assert own.points_lost()[:2].tolist() == [0, 0]
    if name == "si":
        assert [line.split()[0] for line in report.write(folders, tmp_path).headlines.splitlines()[1:3]] == ["FT", "SI"]
        page = (tmp_path / "index.html").read_text("utf-8")
        assert not any(text in page for text in ("RATT on", "not tested", "--lambda", "SI, damping"))
        assert "--strength 1" in page and len(ratt.load(folders[1]).caption(toy.folder() / "test2014")) == 12


def test_der_looks_up_the_logits_that_each_stored_caption_had(example, machine):
    example("der")
    model, trainer = second_lesson(strategy="der++", beta=0, **machine)
    examples = trainer.lesson.sources[1].examples
    batch = examples.batch(np.array([31, 2, 77, 14, 60]))
    assert model.strategy.loss(trainer.lesson, batch) < 1e-4
    assert model.strategy.loss(trainer.lesson, batch._replace(captions=batch.captions.flip(0))) > 1e-3


@pytest.mark.whole
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_resumes_to_the_same_results(name, example, trained, tmp_path, monkeypatch):
    example(name)
    assert stopped_at_every_save(EXAMPLES[name], tmp_path, monkeypatch) == (15 if name == "packnet" else 9)
    assert outcome(tmp_path) == outcome(trained(**EXAMPLES[name]))


@pytest.mark.whole
@pytest.mark.parametrize("name", [*EXAMPLES, "transformer"])
def test_each_example_runs_away_from_the_checkout_against_the_package(name, installed, tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "examples" / f"{name}.py").read_text("utf-8"), "utf-8")
    flags = as_flags(QUICK | EXAMPLES.get(name, dict(decoder=name)) | dict(epochs=1, out="run"))
    environment = os.environ | {"PYTHONPATH": str(installed)}
    subprocess.run([sys.executable, "mine.py", *flags], cwd=tmp_path, env=environment, check=True)
    assert read(tmp_path / "run/run.json")["code"]
