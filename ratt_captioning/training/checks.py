"""Checks around each task: of settings that will give a poor run, and of a method's promise to forget nothing."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from base import UserError, say, seed_for
from config import PAPER_DECODERS
from data import START
from fast import batch_size
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.settings import Config
from strategies import RATT
from train import TaskData

_STARVED = 0.02  # of RATT's units; a task that takes fewer new ones has little to learn with
_STARVED_IN_A_TABLE = 0.1  # its tasks may have little in common, and then the shared units help less


def warn_of_settings(config: Config, tasks: Sequence[TaskData]) -> None:
    """For the tasks that are still to be learned."""
    if not tasks:
        return
    smallest = min(tasks, key=lambda task: len(task.train.tokens.lengths))
    captions = len(smallest.train.tokens.lengths)
    steps = config.epochs * math.ceil(captions / batch_size(config, captions))
    # Adam moves a weight by about lr a step, and a decoder that has moved less than 0.4 writes one caption for all.
    if steps * config.lr < 0.4 and config.preset not in ("few", "own", "toy") and config.decoder in PAPER_DECODERS:
        name = smallest.name
        say(f"warning: task {name!r} gets {steps} steps, too few for --preset {config.preset}; try --preset few")
    if (config.recipe, config.strategy) == ("authors", "ewc") and config.preset not in ("paper", "lite"):
        say("warning: the authors' F grows with the steps in an epoch, so their λ suits only --preset paper and lite")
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


# The old tasks' logits on a few fixed inputs are taken just before a task is learned and again after it. Both come from
# one process, so a run that goes on with another device or precision is never compared across them.

_IMAGES = 4
_STEPS = 8
_TOLERANCE = 1e-5


@torch.no_grad()
def logits_of(model: Captioner) -> list[Tensor]:
    """Of each learned task, on seeded words, and on seeded features around the task's stored mean."""
    found = []
    for head, mean in zip(model.heads, model.guesser.sums["means"], strict=True):
        generator = torch.Generator().manual_seed(seed_for("guarantee", head.name))
        noise = torch.randn(_IMAGES, *model.shape, generator=generator).to(mean.device)
        words = torch.randint(len(head.vocabulary), (_STEPS, _IMAGES), generator=generator).to(mean.device)
        words[0] = START
        decoder, weights, features, tags = model.member(head, mean + noise * mean.abs().mean())
        state = decoder.start(weights, features, tags)
        steps = []
        for word in words:
            logits, state = decoder.step(weights, state, word)
            steps.append(logits.float())
        found.append(torch.stack(steps))
    return found


def unchanged_logits(model: Captioner, before: list[Tensor]) -> list[Tensor]:
    after = logits_of(model)
    for head, then, now in zip(model.heads, before, after, strict=False):
        if not torch.allclose(then, now, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise UserError(
                f"learning {model.heads[-1].name!r} moved the logits of {head.name!r} by up to "
                f"{(now - then).abs().max():.2g}, which --strategy {model.config.strategy} must never do; "
                "check that only weights with a Role read the decoder's masked units, as docs/decoders.md explains"
            )
    return after
