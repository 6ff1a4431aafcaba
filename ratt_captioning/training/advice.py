"""Warnings about settings that will give a poor run, or have."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from config import DECODERS, Config
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.errors import say
from ratt_captioning.fast.batches import batch_size
from ratt_captioning.training.corpus import TaskData
from strategies import RATT

_STARVED = 0.02  # of RATT's units; a task that takes fewer new ones has little to learn with
_STARVED_IN_A_TABLE = 0.1  # its tasks may have little in common, and then the shared units help less


def warn_of_schedule(config: Config, tasks: Sequence[TaskData]) -> None:
    smallest = min(tasks, key=lambda task: len(task.train.tokens.lengths))
    captions = len(smallest.train.tokens.lengths)
    steps = config.epochs * math.ceil(captions / batch_size(config, captions))
    # Adam moves a weight by about lr a step, and a decoder that has moved less than 0.4 writes one caption for all.
    if steps * config.lr < 0.4 and config.preset not in ("few", "own", "toy") and config.decoder in DECODERS:
        name = smallest.name
        say(f"warning: task {name!r} gets {steps} steps, too few for --preset {config.preset}; try --preset few")
    if (config.recipe, config.strategy) == ("authors", "ewc") and config.preset not in ("paper", "lite"):
        say("warning: the authors' F grows with the steps in an epoch, so their λ suits only --preset paper and lite")


def warn_of_long_captions(config: Config, tasks: Sequence[TaskData]) -> None:
    for task in tasks if config.max_words else ():
        lengths = task.train.tokens.lengths
        if (share := np.mean(lengths > config.max_words)) > 0.02:  # COCO and Flickr30k have fewer at the paper's limits
            say(
                f"warning: {share:.0%} of the captions of task {task.name!r} are longer than the {config.max_words} "
                f"words at which decoding stops, which lowers the scores; --max-words {lengths.max()} fits them all"
            )


def warn_if_starved(model: Captioner) -> None:
    """Once RATT has learned a task."""
    ratt = model.strategy
    if not (isinstance(ratt, RATT) and ratt.needs_units):
        return
    *earlier, head = model.heads
    free = torch.cat([units.flatten() for units in ratt.used(earlier).values()]) <= 0.5
    opened = torch.cat([units.flatten() for units in ratt.units(head).values()]) > 0.5
    taken = int((opened & free).sum())
    least = _STARVED_IN_A_TABLE if model.config.dataset == "table" else _STARVED
    if taken < least * len(free):
        cure = "a lower --lambda" if free.float().mean() > 0.5 else "a higher --lambda, a wider model"
        say(
            f"warning: task {head.name!r} took only {taken} new units of {len(free)}, with "
            f"{int(free.sum())} free, so it may have learned little; try {cure} or --strategy ratt+"
        )
