import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

import data
import ratt
import train
from captioner import Captioner
from config import configure
from corpus import Corpus
from hardware import choose
from runs import RunFolder

ROOT = Path(__file__).resolve().parent.parent
QUICK = dict(
    epochs=2, embedding=16, hidden=24, factors=8, batch=128, fisher_captions=20, device="cpu", precision="fp32"
)


def as_flags(settings):
    return [
        word for name, value in settings.items() for word in (f"--{name.rstrip('_').replace('_', '-')}", str(value))
    ]


def command(*words, script="ratt.py", **options):
    return subprocess.run([sys.executable, ROOT / script, *map(str, words)], capture_output=True, text=True, **options)


def reproduce(*words, launcher=(), checkout=ROOT):
    program = [*launcher, "bash", checkout / "reproduce.sh", *map(str, words)]
    return subprocess.run(program, capture_output=True, text=True, env=os.environ | {"PYTHON": sys.executable})


def copy_of_the_checkout(folder):
    shutil.copytree(ROOT / "inputs", folder / "inputs")
    for path in [*ROOT.glob("*.py"), ROOT / "reproduce.sh", ROOT / "pyproject.toml"]:
        shutil.copy(path, folder)
    return folder


def read(path):
    return json.loads(Path(path).read_text())


def outcome(folder):
    """All that a run produced, but for its timings."""
    results = read(folder / "results.json")
    curves = [{key: value for key, value in point.items() if key != "seconds"} for point in results["curves"]]
    weights = torch.load(folder / "checkpoint.pt", "cpu", weights_only=True)["model"]["weights"]
    return (
        results | {"curves": curves, "config": None, "method": None},
        {str(path.relative_to(folder)): read(path) for path in folder.glob("captions/*/*.json")},
        {name: weight.numpy().tobytes() for name, weight in weights.items()},
    )


def stopped_at_every_save(flags, out, monkeypatch):
    """Run the command again and again, as if it were killed after each epoch and task. Returns the number of stops."""
    save = RunFolder.save

    def save_and_die(self, name, content):
        save(self, name, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", save_and_die)
        for stops in range(30):
            if (status := ratt.main([*as_flags(QUICK | flags), "--out", str(out)])) != 130:
                assert status == 0
                return stops
    raise AssertionError("the run never ended")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start(**flags):
    """An untrained model, and the toy tasks."""
    config = configure(**QUICK | flags)
    hardware = choose(config.device, config.precision)
    corpus = Corpus(config, hardware.device)
    return Captioner(config, hardware, corpus.width), corpus.tasks


def second_lesson(**flags):
    """A model that has trained for an epoch on the first toy task, and its trainer for the second."""
    model, tasks = start(**flags)
    first = train.Trainer(model, train.prepare(model, tasks[:1]))
    first.epoch(0, first.step)
    first.publish()
    model.strategy.end(first.lesson, model.weights)
    return model, train.Trainer(model, train.prepare(model, tasks[1:2]))


def some_batch(lesson, size=8):
    return lesson.sources[0].examples.batch(np.arange(size) * 5)


def toy_rows(names=("blocks", "curves", "signs"), images=30):
    """Toy photos as rows of (image, caption, task)."""
    tasks = {task.name: task for task in data.read_dataset(configure()).tasks}
    return [(i.path, c, name) for name in names for i in tasks[name].parts["train"][:images] for c in i.captions]


def write_table(path, rows, header=("image", "caption", "task")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))
