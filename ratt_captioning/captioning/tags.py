"""What is done with a task's tags once its tagger is there: editing them, showing them, and scoring them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ratt_captioning.errors import UserError, nearest
from ratt_captioning.hooks import Head


def edit_tags(
    head: Head, tags: Tensor, only: Sequence[str] = (), replacements: Sequence[tuple[str, str]] = ()
) -> Tensor:
    """The poster's edits: keep only some tags, at probability 1; or hand one tag's probability to another."""

    def place(tag: str) -> int:
        if tag not in head.tags:
            raise UserError(f"task {head.name!r} has no tag {tag!r}; the nearest are {nearest(tag, head.tags)}")
        return head.tags.index(tag)

    edited = tags.clone()
    if only:
        edited.zero_()[:, [place(tag) for tag in only]] = 1
    before = edited.clone()
    edited[:, [place(old) for old, _ in replacements]] = 0
    for old, new in replacements:
        edited[:, place(new)] = torch.maximum(edited[:, place(new)], before[:, place(old)])
    return edited


def top_tags(head: Head, tags: Tensor, most: int = 8) -> list[dict[str, float]]:
    values, places = tags.topk(min(most, tags.shape[1]))
    return [
        {head.tags[place]: round(value, 3) for place, value in zip(*row, strict=True) if value > 0}
        for row in zip(places.tolist(), values.tolist(), strict=True)
    ]


def tagger_quality(probabilities: Tensor, truth: Tensor) -> dict[str, float]:
    """Precision and recall at 0.5 over all pairs, and mean average precision over the tags that occur."""
    probabilities = probabilities.cpu()
    chosen = probabilities > 0.5
    right = int((chosen & truth).sum())
    ranked = truth.gather(0, probabilities.argsort(dim=0, descending=True, stable=True)).float()
    precision_at = ranked.cumsum(0) / torch.arange(1, len(ranked) + 1)[:, None]
    average = (precision_at * ranked).sum(0) / ranked.sum(0)  # NaN for a tag that never occurs
    return {
        "precision": right / max(int(chosen.sum()), 1),
        "recall": right / max(int(truth.sum()), 1),
        "mean_ap": float(average.nanmean().nan_to_num()),
    }
