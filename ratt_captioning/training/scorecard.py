"""train.py's `Scores` for a run folder: it saves each epoch and task, goes on from them, and guesses tasks."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from base import UserError, say, seed_for
from config import PAPER_DECODERS, SETTINGS, method_of
from data import START
from evaluate import SCORE_KEYS, SCORER, Point, References, words
from fast import batch_size
from models import detect_tags
from ratt_captioning.captioning.captioner import Captioner, edit_tags, top_tags
from ratt_captioning.captioning.consensus import PROPOSES, Neighbours
from ratt_captioning.files import csv_text, write_json, write_whole
from ratt_captioning.settings import Config, unread_settings
from ratt_captioning.storage import layouts
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import LOOKUP, MODEL_ALONE, NEIGHBOURS_ALONE, History, Pooled
from ratt_captioning.storage.memory import revived, stored
from ratt_captioning.storage.privacy import drawn_as_examples
from ratt_captioning.training.corpus import Corpus
from strategies import RATT, Head
from train import Part, Progress, Scores, TaskData, current_task_bleu


def decoding_of(config: Config) -> list[int]:
    return [config.beam, config.max_words, config.unk]


def decodes_alike(earlier: Sequence[int], config: Config) -> bool:
    """Whether a run decodes the old tasks as the run before it did. With no --max-words, each keeps its own limit."""
    beam, max_words, unk = [*earlier, True][:3]  # the first versions had no --unk
    return (beam, unk) == (config.beam, config.unk) and config.max_words in (0, max_words)


def flat(point: Point) -> dict[str, Any]:
    """An epoch as a row of curves.csv, and as `ratt.fit` hands it to `on_epoch`."""
    row = {"task": point["task"], "epoch": point["epoch"], "loss": point["loss"], "Bleu_4": current_task_bleu(point)}
    row |= {"phase": point.get("phase", 0), "seconds": point["seconds"]["train"] + point["seconds"]["validate"]}
    if "val_loss" in point:
        row["val_loss"] = point["val_loss"]
    row |= {f"loss/{name}": value for name, value in point.get("parts", {}).items()}
    return row | {f"Bleu_4/{task}": value for task, value in point["Bleu_4"].items()}


class Scorecard(Scores):
    def __init__(self, folder: RunFolder, corpus: Corpus, history: History | None = None) -> None:
        self.folder = folder
        self.history: History = history or {"data": {}, "rows": [], "curves": [], "scorer": SCORER}
        known = self.history["data"]
        known |= {task.name: corpus.summary(task) for task in corpus.tasks if task.name not in known}
        super().__init__([task for task in corpus.tasks if known[task.name]["fingerprint"] == task.fingerprint])
        self.rows, self.curves = self.history["rows"], self.history["curves"]  # type: ignore[assignment]
        self.written: dict[tuple[str, Part], dict[int, str]] = {}  # captions by head and part, and then by image
        self.listener: Callable[[dict[str, Any]], object] | None = None  # is given each epoch's row
        self.promised: list[Tensor] = []  # the old tasks' logits, where they must not move

    def task_begins(self, model: Any) -> Progress:
        if model.strategy.forgets_nothing and len(self.promised) < len(model.heads):
            self.promised = logits_of(model)
        saved = self.folder.load("epoch.pt", model.hardware.device) if self.folder.has("epoch.pt") else {}
        if saved.get("position") != len(model.heads):  # it may be left over from the task before
            return super().task_begins(model)
        return Progress(**{spec.name: revived(saved[spec.name]) for spec in fields(Progress) if spec.name in saved})

    def head_added(self, model: Any) -> None:
        """Forward transfer counts from the untrained model's scores, which are far from 0 if it is pretrained."""
        if len(model.heads) == 1 and model.config.curves == "all":
            [head] = model.heads
            written = {task: model.caption(head, task.test.features, model.config.beam) for task in self.tasks[1:]}
            self.history["untrained"] = {task.name: task.scores(task.test, own) for task, own in written.items()}

    def watched(self, model: Any, needed: Collection[str]) -> Sequence[TaskData]:
        return [task for task in self.tasks if model.config.curves == "all" or task.name in needed]

    def epoch_ended(self, progress: Progress) -> None:
        memories = {"memory": stored(progress.memory), "best_memory": stored(progress.best_memory)}
        self.folder.save("epoch.pt", vars(progress) | memories)
        self.write_curves([*self.curves, *progress.curve])
        if self.listener:
            self.listener(flat(progress.curve[-1]))

    def write_curves(self, points: Sequence[Point]) -> None:
        """The file is written whole each time, so that no interruption repeats or loses a row."""
        rows = [flat(point) for point in points]
        header = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[row.get(column, "") for column in header] for row in rows]
        write_whole(self.folder.path / "curves.csv", csv_text([header, *cells]).encode())

    def task_ended(self, model: Any, progress: Progress) -> None:
        model.views = {}
        if model.strategy.forgets_nothing:
            self.promised = unchanged_logits(model, self.promised)
        warn_if_starved(model)
        super().task_ended(model, progress)
        model.views = None
        self.save(model)

    def save(self, model: Captioner) -> None:
        others = [other.saved() for other in model.others]
        self.folder.save("checkpoint.pt", {"model": model.saved(), "others": others, "record": self.history})

    def add_row(self, model: Any, after: str, best_epoch: int | None = None) -> None:
        """Also write the test captions, and score them once more with each image's task guessed."""
        is_last = len(model.heads) >= len(self.history["data"])
        # Where no old logit moves, an old task's captions stand. The last row measures that they really do.
        if model.config.curves == "all" or is_last or not model.strategy.forgets_nothing:
            self.written.clear()
        if model.config.neighbours:  # it may take minutes
            say(f"captioning the validation and test photos after {after}", is_progress=True)
        super().add_row(model, after, best_epoch)
        row = self.rows[-1]
        row.update(test_auto={}, guessed_right={})
        given: list[str] = []
        guessed: list[str] = []
        for task in (task for task in self.tasks if task.name in row["test"]):
            test = self.captions(model, model.head_or_latest(task.name), task.test)
            auto, row["guessed_right"][task.name] = self._without_label(model, task)
            scores = row["test"][task.name]
            row["test_auto"][task.name] = scores if auto == test else task.scores(task.test, auto, model.config.recipe)
            entries = [{"image_id": i.id, "caption": c} for i, c in zip(task.test.images, test, strict=True)]
            write_json(self.folder.captions_file(after, task.name), entries)
            given += test
            guessed += auto
        if is_last:
            row["pooled"] = self.pooled(row, given, guessed)

    def captions(self, model: Any, head: Head, part: Part, places: Sequence[int] = ()) -> list[str]:
        """What a head writes for some images of a part; by default for all."""
        places = places or range(len(part.images))
        known = self.written.setdefault((head.name, part), {})
        if new := [place for place in places if place not in known]:
            known.update(zip(new, model.best_captions(head, part.features[new], model.config.beam), strict=True))
        return [known[place] for place in places]

    def _without_label(self, model: Captioner, task: TaskData) -> tuple[list[str], float]:
        """The test captions with each image's task guessed, and the share guessed right."""
        captions: dict[int, str] = {}
        right = 0
        for head, places, _ in model.guessed(task.test.features):
            captions |= zip(places, self.captions(model, head, task.test, places), strict=True)
            right += len(places) if head.name == task.name else 0
        return [captions[place] for place in sorted(captions)], right / len(captions)

    def pooled(self, row: dict[str, Any], given: list[str], guessed: list[str]) -> Pooled:
        """The scores over all test images together, with and without the task label."""
        everything = References([group for task in self.tasks for group in task.test.references.references])
        right = sum(row["guessed_right"][task.name] * len(task.test.images) for task in self.tasks)
        test, auto = (everything.scores([words(caption) for caption in found]) for found in (given, guessed))
        return {"test": test, "test_auto": auto, "guessed_right": right / len(given)}


# Checks around each task: of settings that will give a poor run, and of a method's promise to forget nothing.

_STARVED = 0.02  # of RATT's units; a task that takes fewer new ones has little to learn with
_STARVED_IN_A_TABLE = 0.1  # its tasks may have little in common, and then the shared units help less


def warn_of_settings(config: Config, tasks: Sequence[TaskData]) -> None:
    """For the tasks that are still to be learned."""
    if not tasks:
        return
    smallest = min(tasks, key=lambda task: len(task.train.tokens.lengths))
    captions = len(smallest.train.tokens.lengths)
    steps = config.epochs * math.ceil(captions / batch_size(config, captions))
    # Adam moves a weight by about lr a step, and a decoder that has moved less than 0.4 writes one caption for all.
    if steps * config.lr < 0.4 and config.preset not in ("few", "own", "toy") and config.decoder in PAPER_DECODERS:
        name = smallest.name
        say(f"warning: task {name!r} gets {steps} steps, too few for --preset {config.preset}; try --preset few")
    if (config.recipe, config.strategy) == ("authors", "ewc") and config.preset not in ("paper", "lite"):
        say("warning: the authors' F grows with the steps in an epoch, so their λ suits only --preset paper and lite")
    for task in tasks if config.max_words else ():
        lengths = task.train.tokens.lengths
        if (share := np.mean(lengths > config.max_words)) > 0.02:  # COCO and Flickr30k have fewer at the paper's limits
            limit = f"{config.max_words} words at which decoding stops; --max-words {lengths.max()} fits them all"
            say(f"warning: {share:.0%} of the captions of task {task.name!r} are longer than the {limit}")


def warn_if_starved(model: Captioner) -> None:
    """Once RATT has learned a task."""
    ratt = model.strategy
    if not (isinstance(ratt, RATT) and ratt.needs_units):
        return
    *earlier, head = model.heads
    free = torch.cat([units.flatten() for units in ratt.used(earlier).values()]) <= 0.5
    opened = torch.cat([units.flatten() for units in ratt.units(head).values()]) > 0.5
    taken = int((opened & free).sum())
    least = _STARVED_IN_A_TABLE if model.config.dataset == "table" else _STARVED
    if taken < least * len(free):
        cure = "a lower --lambda" if free.float().mean() > 0.5 else "a higher --lambda, a wider model"
        units = f"{taken} new units of {len(free)}, with {int(free.sum())} free"
        say(f"warning: task {head.name!r} took only {units}, so it may have learned little; try {cure} or ratt+")


# The old tasks' logits on a few fixed inputs are taken just before a task is learned and again after it. Both come from
# one process, so a run that goes on with another device or precision is never compared across them.

_IMAGES = 4
_STEPS = 8
_TOLERANCE = 1e-5


@torch.no_grad()
def logits_of(model: Captioner) -> list[Tensor]:
    """Of each learned task, on seeded words, and on seeded features around the task's stored mean."""
    found = []
    for head, mean in zip(model.heads, model.guesser.sums["means"], strict=True):
        generator = torch.Generator().manual_seed(seed_for("guarantee", head.name))
        noise = torch.randn(_IMAGES, *model.shape, generator=generator).to(mean.device)
        words = torch.randint(len(head.vocabulary), (_STEPS, _IMAGES), generator=generator).to(mean.device)
        words[0] = START
        decoder, weights, features, tags = model.member(head, mean + noise * mean.abs().mean())
        state = decoder.start(weights, features, tags)
        steps = []
        for word in words:
            logits, state = decoder.step(weights, state, word)
            steps.append(logits.float())
        found.append(torch.stack(steps))
    return found


def unchanged_logits(model: Captioner, before: list[Tensor]) -> list[Tensor]:
    after = logits_of(model)
    for head, then, now in zip(model.heads, before, after, strict=False):
        if not torch.allclose(then, now, rtol=_TOLERANCE, atol=_TOLERANCE):
            moved = f"moved the logits of {head.name!r} by up to {(now - then).abs().max():.2g}"
            how = "check that only weights with a Role read the decoder's masked units, as docs/extending.md explains"
            raise UserError(f"learning {model.heads[-1].name!r} {moved}, which this strategy must never do; {how}")
    return after


# A run's last step: data.json and results.json.


def finish(model: Captioner, card: Scorecard, corpus: Corpus) -> None:
    """results.json comes last: it marks the run as finished."""
    config = model.config
    folder, history = card.folder, card.history
    rows = history["rows"]
    names = list(history["data"])
    warnings = list(dict.fromkeys([*history.get("warnings", []), *corpus.warnings]))
    about = {"tasks": history["data"], "encoder": model.encoder, "width": model.width, "warnings": warnings}
    folder.write("data.json", corpus.about | about)
    scores = {part: {key: card.matrix(part, key, names) for key in SCORE_KEYS} for part in ("val", "test", "test_auto")}
    tagged = [task for task in card.tasks if model.head(task.name).tagger and not model.others]
    masks = [model.strategy.units(head) for head in model.heads]
    method, unread = method_of(config.strategy), unread_settings(config.strategy)
    consensus = {}
    for task in (task for task in card.tasks if task.name in model.neighbours):
        captions = folder.test_captions(rows[-1]["after"], task.name, len(task.test.images))
        kept = model.neighbours[task.name]
        consensus[task.name] = layouts.Consensus(trust=kept.trust, copied=float(np.mean(list(map(kept.has, captions)))))
    results = {
        "config": layouts.saved_settings(config),
        "tasks": names,
        "after": [row["after"] for row in rows],
        **scores,
        "guessed_right": [[row["guessed_right"].get(name) for name in names] for row in rows],
        "pooled": rows[-1]["pooled"],
        "best_epochs": [row["best_epoch"] for row in rows],
        "curves": history["curves"],
        "units": {kind: [(own[kind] > 0.5).int().flatten().tolist() for own in masks] for kind in masks[0]},
        "parameters": {
            "shared": sum(w.numel() for w in model.weights.values()),
            "own": [sum(w.nbytes for w in head.own.values()) // 4 for head in model.heads],  # as fp32 numbers
        },
        "tag_examples": {t.name: tag_examples(model, t, history["data"][t.name]["test"]) for t in tagged[-1:]},
        "members": 1 + len(model.others),
        "environment": model.hardware.describe(),
        "method": {"label": method.label, "ours": method.ours, "unread": sorted(unread & SETTINGS.keys())},
        "scorer": SCORER,
        "decoded_alike": ["decoding" not in row or decodes_alike(row["decoding"], config) for row in rows],
        "untrained": history.get("untrained", {}),
        "lineage": history.get("lineage", ""),
        "differing": history.get("differing", {}),
        "rivals": _rivals(model, card.tasks, corpus.is_own_data),
        "consensus": consensus,
    }
    if card.curves:
        card.write_curves(card.curves)
    (folder.path / "epoch.pt").unlink(missing_ok=True)
    folder.write("results.json", results)


def _rivals(model: Captioner, tasks: Sequence[TaskData], is_own_data: bool) -> dict[str, dict[str, layouts.Rival]]:
    """What a run is measured against: each half of its consensus alone and, on a user's own data, the lookup."""
    found: dict[str, dict[str, layouts.Rival]] = {}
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
            found.setdefault(name, {})[task.name] = layouts.Rival(Bleu_4=test.bleu_4(captions), CIDEr=cider)
    return found


def tag_examples(model: Captioner, task: TaskData, images: Sequence[layouts.TestImage]) -> list[dict[str, Any]]:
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
            edits[f"{old}={new}"] = partial(edit_tags, swaps=[(old, new)])
        feature = task.test.features[[place]]
        captions = {name: model.best_captions(head, feature, model.config.beam, how)[0] for name, how in edits.items()}
        examples.append({"image_id": images[place]["id"], "tags": own, "edits": captions})
    return examples
