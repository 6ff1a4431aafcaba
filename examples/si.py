"""Synaptic Intelligence (Zenke et al., 2017): a strategy that carries a tensor per weight from task to task.

python examples/si.py --strategy si --strength 1
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
try:
    import ratt  # the checkout
except ModuleNotFoundError:
    import ratt_captioning as ratt  # type: ignore[no-redef]


class SI(ratt.Strategy):
    method = ratt.Method(
        "si",
        "SI",
        settings={
            "strength": ratt.setting(0.3, "si: c, the weight of the penalty"),
            "damping": ratt.setting(0.1, "si: ξ, which bounds the importance of weights that barely moved"),
        },
    )

    def begin(self, lesson: ratt.Lesson) -> None:
        super().begin(lesson)
        self.start = {name: w.detach().clone() for name, w in lesson.weights.items()}
        self.importance = self.recall(lesson, "importance")  # Ω
        self.memory["path"] = {name: torch.zeros_like(w) for name, w in self.start.items()}  # ω

    @torch.no_grad()
    def adjust(self, lesson: ratt.Lesson, batch: ratt.Batch) -> None:
        """Add the gradient of c Σ Ω (θ − θ*)², after noting that of the caption loss."""
        self.before = {}
        for name, w in lesson.weights.items():
            assert w.grad is not None
            self.before[name] = w.clone(), w.grad.clone()
            w.grad += 2 * self.config.strength * self.importance[name] * (w - self.start[name])
        super().adjust(lesson, batch)

    def stepped(self, lesson: ratt.Lesson) -> None:
        super().stepped(lesson)
        for name, (before, gradient) in self.before.items():
            self.memory["path"][name] -= gradient * (lesson.weights[name] - before)

    def end(self, lesson: ratt.Lesson, weights: ratt.Weights) -> None:
        super().end(lesson, weights)
        for name, path in self.memory.pop("path").items():
            moved = lesson.weights[name].detach() - self.start[name]
            self.importance[name] += path.clamp(min=0) / (moved**2 + self.config.damping)
        self.keep(lesson, self.importance, "importance")


if __name__ == "__main__":
    sys.exit(ratt.main())
