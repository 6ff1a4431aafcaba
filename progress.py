"""A task's progress from epoch to epoch: what an interrupted run goes on from, and which epoch was best."""

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from captioner import Captioner
from files import say
from models import Weights
from runs import EpochState, Point, RunFolder

if TYPE_CHECKING:
    from train import Trainer


class Progress:
    """The content of epoch.pt, for the task that a model is about to learn."""

    def __init__(self, folder: RunFolder, model: Captioner) -> None:
        self.folder, self.model = folder, model
        self.position = len(model.heads)
        self.state: EpochState = {"position": self.position, "curve": [], "best_merit": -math.inf}
        if folder.has("epoch.pt"):
            saved: EpochState = folder.load("epoch.pt", model.hardware.device)
            if saved["position"] == self.position:  # otherwise it is left over from the task before
                self.state = saved
        self.curve = self.state["curve"]

    @property
    def taggers(self) -> list[Weights]:
        """Those that an interrupted task had fitted."""
        return self.state.get("taggers", [])

    @property
    def best(self) -> Point:
        return self.curve[self.state["best_epoch"]]

    @property
    def best_captions(self) -> dict[str, list[str]]:
        return self.state.get("best_captions", {})

    @property
    def out_of_patience(self) -> bool:
        patience = self.model.config.patience
        return bool(patience and self.curve) and len(self.curve) - self.best["epoch"] >= patience

    def resume(self, trainer: "Trainer") -> None:
        """Bring a new trainer to the end of the last saved epoch, if there is one."""
        if not self.curve:
            return
        say(f"going on after epoch {len(self.curve)} of {self.curve[0]['task']}")
        trainer.restore(self.state["parameters"])
        trainer.moments, trainer.steps = self.state["adam"]
        memory = self.model.strategy.memory
        _refilled(memory, self.state.get("memory", memory))

    def add(self, trainer: "Trainer", point: Point, merit: float, captions: dict[str, list[str]]) -> None:
        """Save a finished epoch. If its merit is the highest so far, it becomes the epoch that the task will end on."""
        state, memory = self.state, self.model.strategy.memory
        self.curve.append(point)
        state["taggers"] = [head.tagger for head in self.model.heads[self.position :]]
        state["parameters"] = trainer.snapshot()
        state["adam"] = (trainer.moments, trainer.steps)
        state["memory"] = memory
        if merit > state["best_merit"]:
            state["best_merit"] = merit
            state["best_epoch"] = len(self.curve) - 1
            state["best"] = state["parameters"]
            state["best_memory"] = _copied(memory)
            state["best_captions"] = captions
        self.folder.save("epoch.pt", state)

    def restore_best(self, trainer: "Trainer") -> None:
        strategy = self.model.strategy
        trainer.restore(self.state["best"])
        if strategy.rolls_back:
            _refilled(strategy.memory, self.state.get("best_memory", strategy.memory))


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if isinstance(value, Tensor) else value


def _refilled(now: Any, saved: Any) -> Any:
    """`saved`, in the tensors and containers of `now` where they fit, since a strategy may hold on to those."""
    if isinstance(now, Tensor) and isinstance(saved, Tensor) and (now.shape, now.dtype) == (saved.shape, saved.dtype):
        now.detach().copy_(saved)
    elif isinstance(now, dict) and isinstance(saved, dict):
        items = {key: _refilled(now.get(key), value) for key, value in saved.items()}
        now.clear()
        now.update(items)
    elif isinstance(now, list) and isinstance(saved, list):
        now[:] = map(_refilled, now + [None] * len(saved), saved)
    else:
        return saved
    return now
