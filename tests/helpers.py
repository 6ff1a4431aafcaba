import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image as PIL
from safetensors.torch import save_file

import data
import ratt
import train
from fast import Examples, Replayed, choose
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.commands import grid
from ratt_captioning.commands.plan import Plan
from ratt_captioning.settings import configure
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.training.corpus import Corpus
from ratt_captioning.vision import features
from ratt_captioning.vision.feature_files import Gathered

ROOT = Path(__file__).resolve().parent.parent
TOP = ("ratt", "base", "fast", "config", "data", "models", "strategies", "train", "evaluate")
QUICK = dict(
    epochs=2, embedding=16, hidden=24, factors=8, batch=128, fisher_captions=20, device="cpu", precision="fp32"
)


def pairs(firsts, seconds):
    """Cases for every pair. Each first is paired with one second by default, and CI runs the other pairs too."""
    return [
        pytest.param(first, second, marks=() if i % len(seconds) == j else pytest.mark.whole)
        for i, first in enumerate(firsts)
        for j, second in enumerate(seconds)
    ]


def by_default(cases, *kept):
    """Cases of which only `kept` run by default. CI runs the others too."""
    return [pytest.param(case, marks=() if case in kept else pytest.mark.whole) for case in cases]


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
    for name in ("inputs", "results", "ratt_captioning"):
        shutil.copytree(ROOT / name, folder / name)
    for name in [*(f"{module}.py" for module in TOP), "reproduce.sh", "pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, folder)
    return folder


def checkout_without_fingerprints(folder):
    """They take half a minute before each target, and the test of `smoke` has them."""
    change(copy_of_the_checkout(folder) / "reproduce.sh", '"$python" "$here/ratt.py" fingerprints', ":")
    return folder


def change(path, old, new):
    code = path.read_text("utf-8")
    assert code.count(old) == 1, old
    path.write_text(code.replace(old, new), "utf-8")


def caption(run, photos, encoder="", precision="auto", **options):
    return ratt.load(run, encoder, precision=precision).caption(photos, **options)


def run_all(configs, kind, root, **options):
    grid.run_plan(Plan(list(configs)), grid.Options(kind, root, **options))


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
    return Captioner(config, hardware, corpus.width, rows=corpus.rows), corpus.tasks


def second_lesson(**flags):
    """A model that has trained for an epoch on the first toy task, and its trainer for the second."""
    model, tasks = start(**flags)
    first = train.Trainer(model, train.prepare(model, tasks[:1]))
    model.strategy.begin_epoch(first.lesson, 0, 0)
    first.epoch(0, first.step)
    first.write_back()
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


def noise(seed, size=(40, 30)):
    return PIL.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def seeded_weights(path, make, seed=0):
    torch.manual_seed(seed)
    network = make()
    save_file(network.state_dict(), path)
    network.fc = torch.nn.Identity()
    return network.eval()


def logits_after_each_task(**flags):
    """[after task i][task j ≤ i]: the teacher-forced validation logits."""
    model, tasks = start(**flags)
    found = []
    for task in tasks:
        trainer = train.Trainer(model, train.prepare(model, [task]))
        trainer.epoch(0, Replayed(trainer.step))
        trainer.write_back()
        found.append([])
        for head, old in zip(model.heads, tasks, strict=False):
            member = model.member(head, old.val.features)
            examples = Examples(old.val.tokens, head.vocabulary, member.features, member.tags, model.hardware)
            found[-1].append(model.decoder.logits(member.weights, examples.batch(np.arange(len(examples)))))
    return found


def tasks_of(**flags):
    return {task.name: task.parts for task in data.read_dataset(configure(**flags)).tasks}


def save_tiny_vlm(folder, seed=0, kind="idefics3"):
    """A seeded model of SmolVLM's family, which gives a photo 4 rows. Returns the flags that use it."""
    import transformers

    special = ["<|im_start|>", "<fake_token_around_image>", "<global-img>", "<image>", "<end_of_utterance>"]
    captions = [caption for _, caption, _ in toy_rows()]
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(
        captions, vocab_size=340, new_special_tokens=special, show_progress=False
    )
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=4, initializer_range=0.2)
    text = dict(num_hidden_layers=2, num_key_value_heads=2, vocab_size=len(tokenizer), max_position_embeddings=200)
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=sizes | text | dict(model_type="llama"),
        vision_config=sizes | dict(num_hidden_layers=1, image_size=32, patch_size=8),
        scale_factor=2,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        initializer_range=0.2,
    )
    torch.manual_seed(seed)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)))
    return dict(decoder="vlm", encoder=str(folder), factors=4, lr=0.02, max_words=4, neighbour_encoder="pixels")


def extract(encoder, images, skip_missing):
    return features.of_photos(encoder, features.paths_of(images), Gathered(False), skip_missing, cached_from=0)


def blocks(page, language):
    """The code in a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S)
