"""Before a grid: what it will cost, and the checks that this machine and this copy of the data can do it."""

import io
import math
import shutil
import time
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import train
from base import UserError, digest, say, usable_cores
from config import PAPER_DECODERS, RESERVED, method_of
from data import PARTS, SPECIALS, Image, Task, facts_of, listed_ids
from fast import Hardware, Replayed, batch_size, choose, unused_gpu
from models import DECODER_CLASSES, make_decoder
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.commands.datasets import tasks_of
from ratt_captioning.commands.workers import threads_of_worker
from ratt_captioning.datasets.download import DOWNLOADS, disk_for, lacking
from ratt_captioning.reports.page import Table
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import Config, configure, idle_settings, reads_rows
from ratt_captioning.training.corpus import Corpus
from ratt_captioning.vision import encoders
from ratt_captioning.vision.features import make_encoder

_TRIAL = {"cpu": (2, 64, 16), "gpu": (30, 512, 512)}  # an epoch's steps, images to caption, captions for EWC
_STORING = 1.5  # seconds a task, at the papers' sizes: its checkpoint, its scores and the task guesser
_REPORTING = 3.0  # seconds a run


class Size(NamedTuple):
    """Of a task."""

    images: int
    held_out: int  # validation and test images
    captions: int
    words: int  # in its vocabulary
    length: int  # of a caption


def costs(configs: Sequence[Config], root: Path, jobs: int) -> list[str]:
    """Lines on the download, the disk and the time. Nothing is fetched for them."""
    first = configs[0]
    hardware = choose(first.device, first.precision)
    sizes = {remote: remote.size for remote in lacking(first)}
    download = f"{sum(sizes.values()) / 1e9:.1f} GB into {first.data}" if sizes else "no data"
    needs_encoder = not first.features and first.encoder not in ("boxes", "pixels") and not Path(first.encoder).exists()
    lines = [
        f"download: {download}" + f", and {first.encoder} unless it is in the cache" * needs_encoder,
        f"disk: {disk_for(sizes) / 1e9:.1f} GB for the download, and {_disk(configs, jobs) / 1e9:.1f} GB in {root}",
    ]
    if not (tasks := _sizes(first)) or first.decoder not in PAPER_DECODERS:
        return lines
    encoding = _encoding_pace(first, hardware) * sum(task.images + task.held_out for task in tasks)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads_of_worker(jobs) if jobs > 1 else threads)
    paces: dict[tuple[str, ...], tuple[float, ...]] = {}
    seconds = [_seconds(config, tasks, hardware, paces) for config in configs if config.decoder in PAPER_DECODERS]
    where = "{device} in {precision}".format_map(hardware.describe())
    torch.set_num_threads(threads)
    at_once = min(jobs, torch.cuda.device_count()) if hardware.device.type == "cuda" else jobs  # one run fills a GPU
    total = max(sum(seconds) / at_once, *seconds) + _REPORTING * len(configs)
    lines.append(f"time: about {_duration(total)} for {len(configs)} run(s), {jobs} at a time, on {where}")
    if first.patience:
        lines[-1] += "; less where they stop early"
    return lines + [f"and about {_duration(encoding)} to encode the photos, unless that is done"] * (encoding > 0)


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{math.ceil(seconds / 60)} min"


def _disk(configs: Sequence[Config], jobs: int) -> int:
    """Each run keeps a checkpoint. One in progress also has Adam's state and the best epoch, twice while it saves."""
    first = configs[0]
    decoder = make_decoder(replace(first, decoder="lstm") if reads_rows(first) else first, feature_width=2048)
    return (2 * len(configs) + 10 * jobs) * sum(w.nbytes for w in decoder.draw(words=10_000, tags=first.tags).values())


def _sizes(config: Config) -> list[Size]:
    """From the data if it is at hand, and otherwise from what we know of the full set."""
    with suppress(UserError, OSError), redirect_stderr(io.StringIO()):
        found = []
        for task in tasks_of(config):
            train, val, test = (len(task.parts[part]) for part in PARTS)
            words, lengths = task.tokens.vocabulary(config.min_count), task.tokens.lengths
            found.append(Size(train, val + test, len(lengths), len(words), round(lengths.mean())))
        return found
    full = facts_of(config.dataset).full_size(config).values()
    share = len(listed_ids(config)) / 123_287 if config.images else 1  # of COCO's images
    counts = [(round(share * train), round(share * held_out)) for train, held_out in full]
    return [Size(train, held_out, 5 * train, round(25 * train**0.5), 12) for train, held_out in counts]  # Heaps' law


def _seconds(config: Config, tasks: Sequence[Size], hardware: Hardware, paces: dict[tuple[str, ...], Any]) -> float:
    """Of a run. `paces` keeps each method's trial. A user's own is taken to be fine-tuning, times its `cost`."""
    method = method_of(config.strategy)
    tried = config if method in RESERVED else replace(config, strategy="ft")
    key = tried.strategy, tried.recipe, tried.decoder
    if key not in paces:
        paces[key] = _trial(tried, tasks, hardware)
    first_step, later_step, image, other = paces[key]
    held_out = sum(task.held_out for task in tasks)
    total = len(tasks) * (_STORING * (config.hidden / Config.hidden) + 2 * held_out * image * config.beam)
    for place, task in enumerate(tasks):
        steps = math.ceil(task.captions / batch_size(config, task.captions))
        watched = held_out if config.curves == "all" else task.held_out
        epoch = steps * (later_step if place else first_step) + watched / 2 * image
        total += train.epochs_of(config, place) * epoch + other * min(task.captions, config.fisher_captions)
    return total * (1 if method in RESERVED else method.cost)


def _trial(config: Config, sizes: Sequence[Size], hardware: Hardware) -> tuple[float, ...]:
    """Train on made-up tasks of the real shapes. That finds a fault of the device's as well.

    Returns the seconds of a first task's step, of a later one's, of decoding an image, and of all else for a caption.
    """
    size = Size(*(round(np.mean(column)) for column in zip(*sizes, strict=True)))
    steps, shown, few = _TRIAL["cpu" if hardware.device.type == "cpu" else "gpu"]
    count = steps * batch_size(config, size.captions)
    rng = np.random.default_rng(0)
    tasks = []
    for name in ("a", "b")[: len(sizes)]:
        words = [name + "".join(chr(97 + int(digit)) for digit in str(number)) for number in range(size.words)]
        images = [Image(n, "", [" ".join(rng.choice(words, size.length))]) for n in range(max(count, shown))]
        task = Task(name, {"train": images[:count], "val": images[:shown], "test": images[:1]})
        tasks.append(train.TaskData(task, lambda some: torch.rand(len(some), 2048).to(hardware.device), min_count=1))
        tasks[-1].vocabulary = [*SPECIALS, *words]
    short = replace(config, epochs=2, first_epochs=2, patience=0, beam=1, max_words=size.length, fisher_captions=few)
    scores = train.Scores(tasks)
    scores.add_row = lambda *_, **__: None  # type: ignore[method-assign]
    with redirect_stderr(io.StringIO()):
        train.learn_tasks(train.Model(short, hardware, width=2048), scores)
    first, last = scores.curves[1]["seconds"], scores.curves[-1]["seconds"]
    per_caption = last["other"] / few if "fisher_captions" not in idle_settings(config) else 0
    per_image = last["validate"] / len(tasks) / shown
    return first["train"] / steps, last["train"] / steps, per_image, per_caption


@torch.no_grad()
def _encoding_pace(config: Config, hardware: Hardware) -> float:
    """The seconds that a ResNet takes for a photo; 0 for any other source of features."""
    if config.features or not (named := [name for name in encoders.RESNETS if name in config.encoder]):
        return 0
    from torchvision import models

    network = encoders.for_inference(getattr(models, named[0])().eval(), *hardware)
    pixels = torch.rand(8, 224, 224, 3).movedim(-1, 1).to(*hardware)
    for _ in range(2):
        began = time.perf_counter()
        network(pixels).sum().item()
    decoding = 0.01 / usable_cores()  # of a JPEG
    return (time.perf_counter() - began) / len(pixels) + decoding


# The checks.


def check_machine(configs: Sequence[Config], root: Path, jobs: int) -> None:
    """Seconds of work that fail wherever hours of it would."""
    config = configs[0]
    hardware = choose(config.device, config.precision)
    say("{device} in {precision}; Python {python}, torch {torch}".format_map(hardware.describe()))
    _check_device(configs, hardware)
    root.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(root).free) < (needed := _disk(configs, jobs)):
        raise UserError(f"{root} has {free / 1e9:.1f} GB free, and this needs {needed / 1e9:.1f}; give another --out")
    if hardware.device.type != "cpu":
        direct, replayed = (_toy_loss(config, hardware, graphs) for graphs in (False, True))
        if not math.isclose(direct, replayed, rel_tol=0.02):
            losses = f"{replayed:.3f} with CUDA graphs and {direct:.3f} without"
            raise UserError(f"a few steps give a loss of {losses}; set RATT_NO_GRAPHS=1")


def _check_device(configs: Sequence[Config], hardware: Hardware) -> None:
    """The papers' own experiments take days on a CPU. Nobody who has a GPU means that, unless they say so."""
    full_size = [c for c in configs if c.preset in ("paper", "scn") and c.dataset in DOWNLOADS and not c.images]
    if hardware.device.type != "cpu" or not any(config.device == "auto" for config in full_size):
        return
    if why := unused_gpu():
        raise UserError(f"these runs need a GPU, and {why}")
    say("warning: these runs need a GPU, and there is none; at full size they may take days on a CPU")


def load_encoder(config: Config, device: torch.device | None = None) -> None:
    DECODER_CLASSES[config.decoder].check(config, images=[])
    if not config.features and config.encoder != "boxes":
        make_encoder(config.encoder, config, device or torch.device("cpu")).load()


def _toy_loss(config: Config, hardware: Hardware, graphs: bool) -> float:
    """After two epochs of RATT on a toy task, with the run's decoder if that is one of ours."""
    trial = configure(batch=128, decoder=config.decoder if config.decoder in PAPER_DECODERS else "lstm")
    corpus = Corpus(trial, hardware.device)
    model = Captioner(trial, hardware, corpus.width)
    trainer = train.Trainer(model, train.prepare(model, corpus.tasks[:1]))
    step = Replayed(trainer.step) if graphs else trainer.step
    trainer.epoch(0, step)
    return trainer.epoch(1, step)


def check_data(config: Config, records: Sequence[Run]) -> None:
    """Show each task's images beside the full set's, and refuse records that the runs could not be compared with."""
    full = facts_of(config.dataset).full_size(config)
    if not (full or records):
        return
    with redirect_stderr(io.StringIO()):  # the run says all that again
        tasks = tasks_of(config)
    rows = []
    for task in tasks if full else ():
        train, val, test = (len(task.parts[part]) for part in PARTS)
        counts = train, full[task.name][0], val + test, full[task.name][1]
        rows.append([task.name, *(f"{count:,}" for count in counts)])
    if rows:
        say(Table("", "", ["task", "training images", "in the full set", "held out", "in the full set"], rows).text())
    ids = {task.name: [str(image.id) for image in task.parts["test"]] for task in tasks}
    is_table = not facts_of(config.dataset).page
    for record in records:
        if record.test_set["checksum"] != digest(ids):
            raise UserError(f"{record.path} was scored on other test images than these runs will be; leave it out")
        if is_table and any(record.data["tasks"][task.name]["fingerprint"] != task.fingerprint for task in tasks):
            raise UserError(f"{record.path} has other captions; leave it out, or try --tokens {record.config.tokens}")
        if record.wrote_unk and record.config.unk and not config.unk:
            raise UserError(f"{record.path} wrote <unk>, and these runs may not; leave it out, or give --unk")
