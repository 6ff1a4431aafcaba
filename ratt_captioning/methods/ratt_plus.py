"""`--strategy ratt+`, which is in neither paper."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from config import METHODS
from fast import Hardware
from models import Decoder, Weights
from ratt_captioning.settings import OWN_PARTS, Config
from strategies import RATT, Head, Lesson


class RATTPlus(RATT):
    """RATT with allotted masks, where each later task has its own small change to the frozen weights.

    A change takes one of two forms, and biases change freely under both:

        low-rank   W + scale · up @ down                            `Head.own` has NAME.up and NAME.down
        rounded    W + the parent task's changes + rounded(change)  it has NAME, and in the end NAME.levels and .steps
    """

    method = METHODS["ratt+"]
    needs_units = False
    IMAGE_RANK = 3  # times the others' rank: all that a task sees of a photo passes through this one matrix

    def __init__(self, config: Config, decoder: Decoder, hardware: Hardware) -> None:
        super().__init__(config, decoder, hardware)
        self.inherited: dict[str, Weights] = {}  # by task in training, the sum of its ancestors' changes

    def new_own(self, earlier: list[Head], weights: Weights, picks: dict[str, Tensor]) -> Weights:
        own = super().new_own(earlier, weights, picks)
        if not earlier:  # nothing is frozen yet
            return own
        parts = OWN_PARTS if self.config.own_form == "rounded" else self.config.own.split(",")
        adapted = {
            name: w
            for name, w in self.decoder.cut(weights, picks).items()
            if self.part_of(name) in parts and name != "input_bias"  # the gates' other bias will do
        }
        if self.config.own_form == "rounded":
            new = {name: torch.zeros_like(w) for name, w in adapted.items()}
        else:
            room = self.config.budget * sum(w.numel() for w in weights.values()) - len(own["attention"])
            new = self.low_rank({name: w.flatten(0, -2) for name, w in adapted.items()}, room)
        return own | {name: w.to(self.hardware.device).requires_grad_() for name, w in new.items()}

    def low_rank(self, adapted: Weights, room: float) -> Weights:
        """Changes of the largest rank that has at most `room` parameters, with the biases'."""
        new = {name: torch.zeros_like(w) for name, w in adapted.items() if self.part_of(name) == "bias"}
        reads_photo = {name for name in adapted if self.decoder.roles[name].inputs == "feature"}
        ranks = {name: self.IMAGE_RANK if name in reads_photo else 1 for name in adapted if name not in new}
        room -= sum(w.numel() for w in new.values())
        size_at_rank_1 = sum(rank * sum(adapted[name].shape) for name, rank in ranks.items())
        times = max(0, int(room // max(1, size_at_rank_1)))
        for name, rank in ranks.items():
            rows, columns = adapted[name].shape
            new[f"{name}.up"] = torch.zeros(rows, rank * times)
            new[f"{name}.down"] = torch.randn(rank * times, columns) / math.sqrt(columns)
        return new

    def is_rounded(self, name: str) -> bool:
        return self.config.own_form == "rounded" and self.part_of(name) != "bias"

    def part_of(self, name: str) -> str:
        return getattr(self.decoder, "parts", {}).get(name) or self.part(name)

    @staticmethod
    def part(name: str) -> str:
        """A weight's name in --own."""
        if name.endswith("_bias"):
            return "bias"
        return "image" if name.endswith("_tags") else name.split("_")[0]

    def first_attention(self, position: int) -> Tensor:
        """In place of a learned A: a task has all the earlier tasks' units, and a share of the free ones."""
        taken = 1 - (1 - self.config.first_share) * (1 - self.config.later_share) ** position
        places = [((torch.arange(s[-1]) + 0.5) / s[-1]).expand(s).flatten() for s in self.shapes.values()]
        return torch.where(torch.cat([torch.zeros(0), *places]) < taken, 1e4, -1e4).to(self.hardware.device)

    def begin(self, lesson: Lesson) -> None:
        super().begin(lesson)
        if self.config.own_form == "rounded" and lesson.earlier:
            lesson.head.parent = closest(lesson.head, lesson.earlier)
        self.inherited = {
            source.head.name: self.from_ancestors(self.decoder.cut(lesson.weights, places), source.head)
            for source, places in zip(lesson.sources, lesson.places, strict=True)
        }

    def end(self, lesson: Lesson, weights: Weights) -> None:
        super().end(lesson, weights)
        own = lesson.head.own
        for name in weights:
            if name in own and self.is_rounded(name):
                own[f"{name}.levels"], own[f"{name}.steps"] = packed(own.pop(name))
        self.inherited = {}

    def personalise(self, weights: Weights, head: Head) -> Weights:
        """The changes go in before the masks, or they would read units that later tasks go on to train."""
        changed = dict(weights)
        inherited = self.inherited[head.name] if head.name in self.inherited else self.from_ancestors(weights, head)
        for name, change in inherited.items():
            changed[name] = changed[name] + change
        for name, change in self.whole_changes(weights, head).items():
            changed[name] = changed[name] + change
        for name, w in weights.items():
            if f"{name}.up" in head.own:
                up, down = head.own[f"{name}.up"], head.own[f"{name}.down"]
                changed[name] = w.flatten(0, -2).addmm(up, down, alpha=self.config.own_scale).view_as(w)
        return super().personalise(changed, head)

    def whole_changes(self, weights: Weights, head: Head) -> Weights:
        """A task's own changes, but for the low-rank ones, in the shapes of its own words and tags."""
        changes = {}
        for name, w in weights.items():
            role = self.decoder.roles[name]
            if f"{name}.levels" in head.own:
                columns = len(head.picks["tag"]) if role.inputs == "tag" else w.shape[-1]
                changes[name] = unpacked(head.own[f"{name}.levels"], head.own[f"{name}.steps"])[..., :columns]
            elif name in head.own and self.is_rounded(name):
                changes[name] = rounded(head.own[name])
            elif name in head.own:
                # Without the product, autograd may give this and W one gradient tensor, which `adjust` then zeroes.
                changes[name] = 1.0 * head.own[name].view(*w.shape[:-2], -1, w.shape[-1])
        return changes

    @torch.no_grad()
    def from_ancestors(self, weights: Weights, head: Head) -> Weights:
        """The changes of a task's parent, of that one's parent and so on, for the words and tags that it shares."""
        total: Weights = {}
        ancestor = head.parent
        while ancestor:
            ours = {kind: torch.isin(head.picks[kind], ancestor.picks[kind]).nonzero()[:, 0] for kind in head.picks}
            theirs = {kind: torch.isin(ancestor.picks[kind], head.picks[kind]).nonzero()[:, 0] for kind in head.picks}
            for name, change in self.whole_changes(weights, ancestor).items():
                shared = self.decoder.cut({name: change}, theirs)
                placed = self.decoder.paste({name: torch.zeros_like(weights[name])}, shared, ours)
                total[name] = placed[name] + total.get(name, 0)
            ancestor = ancestor.parent
        return total


def closest(head: Head, earlier: list[Head]) -> Head:
    """The earlier task that has most of a task's words; of several, the latest."""
    words = set(head.vocabulary)
    return max(reversed(earlier), key=lambda other: len(words.intersection(other.vocabulary)))


# A change to a matrix, at two bits a weight. The levels 0 to 3 stand for −1.5, −0.5, 0.5 and 1.5 times the row's step.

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
