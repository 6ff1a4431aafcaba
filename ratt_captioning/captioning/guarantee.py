"""The check, after every task, that a method which promises to forget nothing has kept its promise.

The old tasks' logits on a few fixed inputs are taken just before a task is learned and again after it. Both come from
one process, so a run that goes on with another device or precision is never compared across them.
"""

import torch
from torch import Tensor

from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.errors import UserError
from ratt_captioning.files import seed_for
from ratt_captioning.text import START

_IMAGES = 4
_STEPS = 8
_TOLERANCE = 1e-5


@torch.no_grad()
def old_logits(model: Captioner, count: int) -> list[Tensor]:
    """Of each of the first `count` tasks, on seeded words, and on seeded features around the task's stored mean."""
    found = []
    for head, mean in zip(model.heads[:count], model.guesser.sums["means"], strict=False):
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


def check_unchanged(model: Captioner, before: list[Tensor]) -> None:
    for head, then, now in zip(model.heads, before, old_logits(model, len(before)), strict=False):
        if not torch.allclose(then, now, rtol=_TOLERANCE, atol=_TOLERANCE):
            raise UserError(
                f"learning {model.heads[-1].name!r} moved the logits of {head.name!r} by up to "
                f"{(now - then).abs().max():.2g}, which --strategy {model.config.strategy} must never do; "
                "check that only weights with a Role read the decoder's masked units, as docs/decoders.md explains"
            )
