"""A task's change to a matrix, at two bits a weight. This is how `--own-form rounded` keeps it small.

A weight's level is 0, 1, 2 or 3, and stands for −1.5, −0.5, 0.5 or 1.5 times its row's step.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_MIDDLE = 1.5  # the level that would stand for no change
_STEP = 0.996  # times a row's root mean square; for normal numbers, four even levels then err least (Max, 1960)
_IN_A_BYTE = 4


def _levels_and_steps(change: Tensor) -> tuple[Tensor, Tensor]:
    steps = _STEP * change.square().mean(-1, keepdim=True).sqrt()
    levels = (change / steps.clamp(min=1e-12) + _MIDDLE).round().clamp(0, 3)
    return levels, steps


def rounded(change: Tensor) -> Tensor:
    """What `packed` would keep of a change. The gradient passes as if nothing were rounded (Bengio et al., 2013)."""
    levels, steps = _levels_and_steps(change.detach())
    return (levels - _MIDDLE) * steps + (change - change.detach())


def _shifts(device: torch.device) -> Tensor:
    return 2 * torch.arange(_IN_A_BYTE, dtype=torch.uint8, device=device)


def packed(change: Tensor) -> tuple[Tensor, Tensor]:
    """The levels as bytes, (rows, columns / 4), and the steps, (rows, 1)."""
    levels, steps = _levels_and_steps(change.detach())
    fours = F.pad(levels, (0, -levels.shape[-1] % _IN_A_BYTE)).to(torch.uint8).unflatten(-1, (-1, _IN_A_BYTE))
    return (fours << _shifts(change.device)).sum(-1, dtype=torch.uint8), steps


def unpacked(packed_levels: Tensor, steps: Tensor) -> Tensor:
    """The rounded change again, with up to three further columns that only filled the last byte."""
    levels = (packed_levels[..., None] >> _shifts(steps.device)) & 0b11
    return (levels.flatten(-2) - _MIDDLE) * steps
