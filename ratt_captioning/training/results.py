"""A run's last step: data.json and results.json."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import SETTINGS, method_of
from evaluate import SCORE_KEYS, SCORER, words
from models import detect_tags, tag_labels
from ratt_captioning.captioning.captioner import Captioner, edit_tags, top_tags
from ratt_captioning.captioning.consensus import PROPOSES, Neighbours
from ratt_captioning.settings import unread_settings
from ratt_captioning.storage.layouts import (
    LOOKUP,
    MODEL_ALONE,
    NEIGHBOURS_ALONE,
    Consensus,
    Results,
    Rival,
    TestImage,
    saved_settings,
)
from ratt_captioning.storage.privacy import drawn_as_examples
from ratt_captioning.training.corpus import Corpus
from ratt_captioning.training.scorecard import Scorecard, decodes_alike
from train import TaskData


def finish(model: Captioner, card: Scorecard, corpus: Corpus) -> None:
    """results.json comes last: it marks the run as finished."""
    config = model.config
    folder, history = card.folder, card.history
    rows = history["rows"]
    names = list(history["data"])
    warnings = list(dict.fromkeys([*history.get("warnings", []), *corpus.warnings]))
    about = {"tasks": history["data"], "encoder": model.encoder, "width": model.width, "warnings": warnings}
    folder.write("data.json", corpus.about | about)
    val, test, test_auto = (
        {key: card.matrix(part, key, names) for key in SCORE_KEYS} for part in ("val", "test", "test_auto")
    )
    tagged = [task for task in card.tasks if model.head(task.name).tagger and not model.others]
    results: Results = {
        "config": saved_settings(config),
        "tasks": names,
        "after": [row["after"] for row in rows],
        "val": val,
        "test": test,
        "test_auto": test_auto,
        "guessed_right": [[row["guessed_right"].get(name) for name in names] for row in rows],
        "pooled": rows[-1]["pooled"],
        "best_epochs": [row["best_epoch"] for row in rows],
        "curves": history["curves"],
        "units": units(model),
        "parameters": {
            "shared": sum(w.numel() for w in model.weights.values()),
            "own": [sum(w.nbytes for w in head.own.values()) // 4 for head in model.heads],  # as fp32 numbers
        },
        "tagger": {task.name: _tagger_scores(model, task) for task in tagged},
        "tag_examples": {t.name: tag_examples(model, t, history["data"][t.name]["test"]) for t in tagged[-1:]},
        "members": 1 + len(model.others),
        "environment": model.hardware.describe(),
        "method": {
            "label": method_of(config.strategy).label,
            "ours": method_of(config.strategy).ours,
            "unread": sorted(unread_settings(config.strategy) & SETTINGS.keys()),
        },
        "scorer": SCORER,
        "decoded_alike": ["decoding" not in row or decodes_alike(row["decoding"], config) for row in rows],
        "untrained": history.get("untrained", {}),
        "lineage": history.get("lineage", ""),
        "differing": history.get("differing", {}),
        "rivals": _rivals(model, card.tasks, corpus.is_own_data),
        "consensus": {task.name: _consensus(model, card, task) for task in card.tasks if task.name in model.neighbours},
    }
    if card.curves:
        card.write_curves(card.curves)
    (folder.path / "epoch.pt").unlink(missing_ok=True)
    folder.write("results.json", results)


def _consensus(model: Captioner, card: Scorecard, task: TaskData) -> Consensus:
    neighbours = model.neighbours[task.name]
    captions = card.folder.test_captions(card.rows[-1]["after"], task.name, len(task.test.images))
    return Consensus(trust=neighbours.trust, copied=float(np.mean(list(map(neighbours.has, captions)))))


def _rivals(model: Captioner, tasks: Sequence[TaskData], is_own_data: bool) -> dict[str, dict[str, Rival]]:
    """What a run is measured against: each half of its consensus alone and, on a user's own data, the lookup."""
    found: dict[str, dict[str, Rival]] = {}
    for task in tasks:
        test = task.test
        written = {}
        if neighbours := model.neighbours.get(task.name):
            written[MODEL_ALONE] = model.caption(model.head(task.name), test.features, model.config.beam)
            nothing: list[list[str]] = [[] for _ in test.images]
            written[NEIGHBOURS_ALONE] = neighbours.by_trust(test.features, nothing, model.config.neighbours)[PROPOSES]
        if is_own_data:
            written[LOOKUP] = Neighbours(task.train.features, task.train.captions).lookup(test.features)
        for name, captions in written.items():
            cider = test.references.cider(list(map(words, captions))).round(6).tolist()
            found.setdefault(name, {})[task.name] = Rival(Bleu_4=test.bleu_4(captions), CIDEr=cider)
    return found


def units(model: Captioner) -> dict[str, list[list[int]]]:
    """For each kind of unit and each task, 1 where the task's mask is above a half."""
    masks = [model.strategy.units(head) for head in model.heads]
    return {kind: [(m[kind] > 0.5).int().flatten().tolist() for m in masks] for kind in masks[0]}


def _tagger_scores(model: Captioner, task: TaskData) -> dict[str, dict[str, float]]:
    head = model.head(task.name)
    return {
        name: tagger_quality(detect_tags(head.tagger, part.features), tag_labels(part.tokens, head.tags))
        for name, part in (("train", task.train), ("val", task.val))
    }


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


def tag_examples(model: Captioner, task: TaskData, images: Sequence[TestImage]) -> list[dict[str, Any]]:
    """The poster's tag edits, on the first test images that are drawn as examples."""
    head = model.head(task.name)
    drawn = drawn_as_examples(images)[:6]
    detected = top_tags(head, detect_tags(head.tagger, task.test.features[drawn]))
    examples = []
    for i, (place, own) in enumerate(zip(drawn, detected, strict=True)):
        strongest = list(own)[:2]
        choices = strongest[:1], strongest[1:], strongest
        edits = {f"only {','.join(only)}": partial(edit_tags, only=only) for only in choices}
        foreign = [tag for other in detected[i + 1 :] + detected[:i] for tag in other if tag not in own]
        for old, new in zip(strongest, dict.fromkeys(foreign), strict=False):
            edits[f"{old}={new}"] = partial(edit_tags, replacements=[(old, new)])
        feature = task.test.features[[place]]
        captions = {
            name: model.best_captions(head, feature, model.config.beam, edit)[0] for name, edit in edits.items()
        }
        examples.append({"image_id": images[place]["id"], "tags": own, "edits": captions})
    return examples
