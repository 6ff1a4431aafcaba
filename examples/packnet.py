"""PackNet (Mallya and Lazebnik, 2018): each task keeps its largest weights, and leaves the rest to later tasks.

python examples/packnet.py --strategy packnet --prune 0.5

It shows a second phase of training, and weights that differ from task to task.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
try:
    import ratt  # the checkout
except ModuleNotFoundError:
    import ratt_captioning as ratt  # type: ignore[no-redef]

FREE = 0  # the owner of a weight that no task has; tasks count from 1


class PackNet(ratt.Strategy):
    method = ratt.Method(
        "packnet",
        "PackNet",
        settings={
            "prune": ratt.setting(0.5, "packnet: the share of a task's weights that it gives up", most=1),
            "retraining": ratt.setting(2, "packnet: epochs after the pruning", least=1),
        },
    )
    forgets_nothing = True  # so that each run checks it

    def new_own(self, earlier: list[ratt.Head], weights: ratt.Weights, picks: dict[str, torch.Tensor]) -> ratt.Weights:
        number = torch.tensor(len(earlier) + 1, device=self.hardware.device)
        return super().new_own(earlier, weights, picks) | {"number": number}

    def phase_epochs(self, lesson: ratt.Lesson, epochs: int) -> list[int]:
        return [epochs, self.config.retraining]

    def begin(self, lesson: ratt.Lesson) -> None:
        super().begin(lesson)
        self.memory["latest"] = len(lesson.earlier) + 1
        self.memory["pruned"] = False

    def begin_epoch(self, lesson: ratt.Lesson, epoch: int, phase: int) -> None:
        super().begin_epoch(lesson, epoch, phase)
        if phase == 1 and not self.memory["pruned"]:
            self.prune(lesson)
            self.memory["pruned"] = True
        trained_owner = self.memory["latest"] if self.memory["pruned"] else FREE
        self.trained = {name: owner == trained_owner for name, owner in self.recall(lesson, "owner").items()}

    @torch.no_grad()
    def prune(self, lesson: ratt.Lesson) -> None:
        """In each matrix, the task takes the largest of the free weights, and the others go to 0."""
        owners = self.recall(lesson, "owner")
        for name, w in lesson.weights.items():
            free = owners[name] == FREE
            sizes = w[free].abs().sort().values
            given_up = int(self.config.prune * len(sizes))
            if given_up < len(sizes):
                owners[name][free & (w.abs() >= sizes[given_up])] = self.memory["latest"]
            w[owners[name] == FREE] = 0
        self.keep(lesson, owners, "owner")

    def adjust(self, lesson: ratt.Lesson, batch: ratt.Batch) -> None:
        super().adjust(lesson, batch)
        for name, w in lesson.weights.items():
            assert w.grad is not None
            w.grad *= self.trained[name]

    def personalise(self, weights: ratt.Weights, head: ratt.Head) -> ratt.Weights:
        """An old task sees its own and earlier tasks' weights. The latest task sees all."""
        weights = super().personalise(weights, head)
        number = int(head.own["number"])
        if number == self.memory["latest"]:
            return weights
        owners = self.recall_for(weights, head.picks, "owner")
        return {name: w * ((owners[name] != FREE) & (owners[name] <= number)) for name, w in weights.items()}


if __name__ == "__main__":
    sys.exit(ratt.main())
