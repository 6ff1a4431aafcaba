"""What a run on a user's own data is measured against: the lookup, and each half of its consensus alone."""

from collections.abc import Iterator, Sequence

from ratt_captioning.captioning.captioner import Captioner, caption_together
from ratt_captioning.captioning.consensus import PROPOSES, Neighbours
from ratt_captioning.scoring.treebank import words
from ratt_captioning.storage.layouts import LOOKUP, MODEL_ALONE, NEIGHBOURS_ALONE, Rival
from ratt_captioning.training.corpus import TaskData


def rivals(models: Sequence[Captioner], tasks: Sequence[TaskData]) -> dict[str, dict[str, Rival]]:
    found: dict[str, dict[str, Rival]] = {}
    for task in tasks:
        for name, captions in _test_captions(models, task):
            cider = task.test.references.cider(list(map(words, captions))).round(6).tolist()
            found.setdefault(name, {})[task.name] = Rival(Bleu_4=task.test.bleu_4(captions), CIDEr=cider)
    return found


def _test_captions(models: Sequence[Captioner], task: TaskData) -> Iterator[tuple[str, list[str]]]:
    config = models[0].config
    if neighbours := models[0].neighbours.get(task.name):
        yield MODEL_ALONE, caption_together(models, task.name, task.test.features, config.beam, by_consensus=False)
        nothing: list[list[str]] = [[] for _ in task.test.images]
        yield NEIGHBOURS_ALONE, neighbours.by_trust(task.test.means, nothing, config.neighbours)[PROPOSES]
    if task.is_own_data:
        yield LOOKUP, Neighbours(task.train.means, task.train.captions).lookup(task.test.means)
