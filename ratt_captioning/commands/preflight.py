"""The check before a grid, that this machine can do it."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import train
from base import UserError, say
from config import PAPER_DECODERS
from fast import Hardware, Replayed, choose, unused_gpu
from models import DECODER_CLASSES, make_decoder
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.datasets.download import DOWNLOADS
from ratt_captioning.resolving import configure
from ratt_captioning.settings import Config, reads_rows
from ratt_captioning.training.corpus import Corpus
from ratt_captioning.vision.features import make_encoder


def preflight(configs: Sequence[Config], root: Path, jobs: int) -> None:
    """Seconds of work that fail wherever hours of it would."""
    config = configs[0]
    hardware = choose(config.device, config.precision)
    say("{device} in {precision}; Python {python}, torch {torch}".format_map(hardware.describe()))
    _check_device(configs, hardware)
    _check_disk(configs, root, jobs)
    direct = _trial_loss(config, hardware, graphs=False)
    replayed = _trial_loss(config, hardware, graphs=True)
    if not math.isclose(direct, replayed, rel_tol=0.02):
        how = "set RATT_NO_GRAPHS=1"
        raise UserError(f"a few steps give a loss of {replayed:.3f} with CUDA graphs and {direct:.3f} without; {how}")


def _check_device(configs: Sequence[Config], hardware: Hardware) -> None:
    """The papers' own experiments take days on a CPU. Nobody who has a GPU means that, unless they say so."""
    full_size = [c for c in configs if c.preset in ("paper", "scn") and c.dataset in DOWNLOADS and not c.images]
    if hardware.device.type != "cpu" or not any(config.device == "auto" for config in full_size):
        return
    if why := unused_gpu():
        raise UserError(f"these runs need a GPU, and {why}")
    say("warning: these runs need a GPU, and there is none; at full size they take days on a CPU")


def _check_disk(configs: Sequence[Config], root: Path, jobs: int) -> None:
    first = configs[0]
    if reads_rows(first):  # whose number is not yet known
        first = replace(first, decoder="lstm")
    weights = make_decoder(first, feature_width=2048).draw(words=10_000, tags=first.tags)
    # Each run keeps a checkpoint. One in progress also has Adam's state and the best epoch, twice while it writes them.
    copies = 2 * len(configs) + 10 * jobs
    needed = copies * sum(w.nbytes for w in weights.values())
    root.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(root).free
    if free < needed:
        raise UserError(
            f"{root} has {free / 1e9:.1f} GB free, and the runs need {needed / 1e9:.1f}; give another --out"
        )


def load_encoder(config: Config, device: torch.device | None = None) -> None:
    DECODER_CLASSES[config.decoder].check(config, images=[])
    if not config.features and config.encoder != "boxes":
        make_encoder(config.encoder, config, device or torch.device("cpu")).load()


def _trial_loss(config: Config, hardware: Hardware, graphs: bool) -> float:
    """After two epochs of RATT on a toy task, with the run's decoder if that is one of ours."""
    trial = configure(batch=128, decoder=config.decoder if config.decoder in PAPER_DECODERS else "lstm")
    corpus = Corpus(trial, hardware.device)
    model = Captioner(trial, hardware, corpus.width)
    trainer = train.Trainer(model, train.prepare(model, corpus.tasks[:1]))
    step = Replayed(trainer.step) if graphs else trainer.step
    trainer.epoch(0, step)
    return trainer.epoch(1, step)
