"""A task's progress from epoch to epoch: what an interrupted run goes on from, and which epoch was best."""

import math
from typing import TYPE_CHECKING

from captioner import Captioner
from files import say
from memory import refilled, stored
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
    def phase(self) -> int:
        return self.state.get("phase", 0)

    @property
    def best(self) -> Point:
        return self.curve[self.state["best_epoch"]]

    @property
    def best_captions(self) -> dict[str, list[str]]:
        return self.state.get("best_captions", {})

    def goes_on(self, epochs: int) -> bool:
        """Whether the phase has epochs left, and patience for them."""
        done = sum(point.get("phase", 0) == self.phase for point in self.curve)
        patience = self.model.config.patience
        stalled = patience and done and len(self.curve) - self.best["epoch"] >= patience
        return done < epochs and not stalled

    def begin_phase(self, trainer: "Trainer", phase: int) -> None:
        """Start from the best epoch of the phase before, with a new Adam. None of its epochs can be chosen any more."""
        self.restore_best(trainer)
        trainer.reset_adam()
        self.state["phase"] = phase
        self.state["best_merit"] = -math.inf

    def resume(self, trainer: "Trainer") -> None:
        """Bring a new trainer to the end of the last saved epoch, if there is one."""
        if not self.curve:
            return
        say(f"going on after epoch {len(self.curve)} of {self.curve[0]['task']}")
        trainer.restore(self.state["parameters"])
        trainer.moments, trainer.steps = self.state["adam"]
        if "memory" in self.state:
            refilled(self.model.strategy.memory, self.state["memory"])

    def add(self, trainer: "Trainer", point: Point, merit: float, captions: dict[str, list[str]]) -> None:
        """Save a finished epoch. If its merit is the highest so far, it becomes the epoch that the task will end on."""
        state = self.state
        self.curve.append(point)
        state["taggers"] = [head.tagger for head in self.model.heads[self.position :]]
        state["parameters"] = trainer.snapshot()
        state["adam"] = (trainer.moments, trainer.steps)
        state["memory"] = stored(self.model.strategy.memory)
        if merit > state["best_merit"]:
            state["best_merit"] = merit
            state["best_epoch"] = len(self.curve) - 1
            state["best"] = state["parameters"]
            state["best_memory"] = state["memory"]
            state["best_captions"] = captions
        self.folder.save("epoch.pt", state)

    def restore_best(self, trainer: "Trainer") -> None:
        strategy = self.model.strategy
        trainer.restore(self.state["best"])
        if strategy.rolls_back and "best_memory" in self.state:
            refilled(strategy.memory, self.state["best_memory"])
