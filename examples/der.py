"""DER++ (Buzzega et al., 2020): replay that also holds the stored captions' logits near those that they once had.

python examples/der.py --strategy der++ --alpha 0.3

It shows how to build on a strategy of ours, and how to look up what belongs to a batch's captions. Unlike the original,
it stores logits once, when a task ends, and replayed captions come in batches of their own.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
try:
    import ratt  # the checkout
except ModuleNotFoundError:
    import ratt_captioning as ratt  # type: ignore[no-redef]


class DER(ratt.Replay):
    method = ratt.Method(
        "der++",
        "DER++",
        settings={
            "alpha": ratt.setting(0.3, "der++: weight of the squared distance from the stored logits"),
            "beta": ratt.setting(1.0, "der++: weight of the stored captions' own loss"),
        },
    )

    @torch.no_grad()
    def end(self, lesson: ratt.Lesson, weights: ratt.Weights) -> None:
        super().end(lesson, weights)  # draws the images to store
        source = self.rehearsal([lesson.head])[-1]
        examples = source.examples
        batch = examples.batch(np.arange(len(examples)))
        logits = self.decoder.logits(self.task_weights(lesson, batch), batch)
        first_slots = torch.from_numpy(examples.steps.cumsum() - examples.steps).to(logits.device)  # of each caption
        kept = logits.new_zeros(int(examples.steps.sum()), len(lesson.head.vocabulary), dtype=torch.float16)
        kept[self.places(first_slots, batch)[batch.real]] = logits[batch.real, : kept.shape[1]].half()
        self.memory[f"logits of {lesson.head.name}"] = first_slots, kept

    @staticmethod
    def places(first_slots: Tensor, batch: ratt.Batch) -> Tensor:
        """(slots,) each slot's row among the stored logits, which lie caption after caption."""
        return torch.where(batch.real, first_slots[batch.captions[batch.rows]] + batch.times, 0)

    def network_loss(self, lesson: ratt.Lesson, batch: ratt.Batch) -> Tensor:
        if batch.source == 0:  # the new task
            return super().network_loss(lesson, batch)
        first_slots, kept = self.memory[f"logits of {lesson.sources[batch.source].head.name}"]
        logits = self.decoder.logits(self.task_weights(lesson, batch), batch, training=True)
        gaps = logits[:, : kept.shape[1]].float() - kept[self.places(first_slots, batch)]
        distance = self.log_part("stored logits", self.config.alpha * batch.mean(gaps.square().mean(1)))
        return distance + self.log_part("stored captions", self.config.beta * ratt.word_loss(logits, batch))


if __name__ == "__main__":
    sys.exit(ratt.main())
