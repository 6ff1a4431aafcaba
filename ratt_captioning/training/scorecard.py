"""Scoring a model as it learns, and writing that down as the run's results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from config import SETTINGS, Config
from evaluate import References
from models import detect_tags, tag_labels
from ratt_captioning.captioning.captioner import Captioner, caption_together
from ratt_captioning.captioning.consensus import Neighbours
from ratt_captioning.captioning.tags import edit_tags, tagger_quality, top_tags
from ratt_captioning.errors import say
from ratt_captioning.files import csv_text, write_json, write_whole
from ratt_captioning.hardware import Hardware
from ratt_captioning.methods.authors import RECIPES
from ratt_captioning.resolving import method_of, unread_settings
from ratt_captioning.scoring.treebank import SCORER, words
from ratt_captioning.storage import older
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import SCORE_KEYS, Consensus, History, Point, Pooled, Results, Row, saved_settings
from ratt_captioning.storage.privacy import drawn_as_examples
from ratt_captioning.training.corpus import Corpus, TaskData
from ratt_captioning.training.rivals import rivals


def current_task_bleu(point: Point) -> float:
    """Validation BLEU-4 of the task in training; under joint training, the mean over all.

    Under --recipe authors it is the authors' BLEU-4.
    """
    if "Bleu_4_paper" in point:
        return point["Bleu_4_paper"]
    scores = point["Bleu_4"]
    return scores.get(point["task"], float(np.mean(list(scores.values()))))


def decoding_of(config: Config) -> list[int]:
    return [config.beam, config.max_words, config.unk]


def decodes_alike(earlier: Sequence[int], config: Config) -> bool:
    """Whether a run decodes the old tasks as the run before it did. With no --max-words, each keeps its own limit."""
    beam, max_words, unk = older.whole_decoding(earlier)
    return (beam, unk) == (config.beam, config.unk) and config.max_words in (0, max_words)


def flat(point: Point) -> dict[str, Any]:
    """An epoch as a row of curves.csv, and as `ratt.fit` hands it to `on_epoch`."""
    row = {"task": point["task"], "epoch": point["epoch"], "loss": point["loss"], "Bleu_4": current_task_bleu(point)}
    row |= {"phase": point.get("phase", 0), "seconds": point["seconds"]["train"] + point["seconds"]["validate"]}
    if "val_loss" in point:
        row["val_loss"] = point["val_loss"]
    row |= {f"loss/{name}": value for name, value in point.get("parts", {}).items()}
    return row | {f"Bleu_4/{task}": value for task, value in point["Bleu_4"].items()}


class Scorecard:
    def __init__(self, folder: RunFolder, corpus: Corpus, hardware: Hardware, history: History | None) -> None:
        self.folder, self.corpus, self.hardware = folder, corpus, hardware
        self.history: History = history or {"data": {}, "rows": [], "curves": [], "scorer": SCORER}
        self.decoded: dict[str, list[str]] = {}  # the validation captions of the model as it stands, by task
        self.written: dict[tuple[str, str, str, int], str] = {}  # captions by head, task, part and image
        self.listener: Callable[[dict[str, Any]], object] | None = None  # is given each epoch's row
        self.tasks = []  # those at hand
        for task in corpus.tasks:
            if task.name not in self.history["data"]:
                self.history["data"][task.name] = task.summary()
            if self.history["data"][task.name]["fingerprint"] == task.fingerprint:
                self.tasks.append(task)
            else:
                say(
                    f"warning: task {task.name!r} was learned from other captions than these, so they are "
                    "neither trained on nor scored; to learn them, give them a new task name"
                )

    def validate(self, model: Captioner, tasks: Sequence[TaskData]) -> dict[str, float]:
        """Greedy validation BLEU-4 of some tasks: one point of the curves."""
        self.decoded = {t.name: model.caption(model.head_or_latest(t.name), t.val.features) for t in tasks}
        return {task.name: task.val.bleu_4(self.decoded[task.name]) for task in tasks}

    def validate_into(self, point: Point, model: Captioner, learned: Sequence[TaskData]) -> None:
        """Add an epoch's validation scores, with the one by which the recipe picks the best epoch."""
        point["Bleu_4"] = self.validate(model, self.tasks if model.config.curves == "all" else learned)
        if RECIPES[model.config.recipe].picks_by_paper_bleu:
            [task] = learned
            point["Bleu_4_paper"] = task.paper_bleu_4(task.val, self.decoded[task.name], model.config.recipe)

    def add_epoch(self, curve: Sequence[Point]) -> None:
        """`curve` has the epochs of the task in training."""
        self._write_curves([*self.history["curves"], *curve])
        if self.listener:
            self.listener(flat(curve[-1]))

    def _write_curves(self, points: Sequence[Point]) -> None:
        """The file is written whole each time, so that no interruption repeats or loses a row."""
        rows = [flat(point) for point in points]
        header = list(dict.fromkeys(column for row in rows for column in row))
        cells = [[row.get(column, "") for column in header] for row in rows]
        write_whole(self.folder.path / "curves.csv", csv_text([header, *cells]).encode())

    def add_task(self, model: Captioner, after: str, curve: list[Point], best_epoch: int) -> None:
        self.history["curves"] += curve
        self.add_row([model], after, best_epoch)

    def add_row(self, models: Sequence[Captioner], after: str, best_epoch: int | None = None) -> None:
        """Score the tasks with a model, or an ensemble, and write the test captions."""
        row = Row(after=after, best_epoch=best_epoch, val={}, test={}, test_auto={}, guessed_right={})
        model = models[0]
        config = model.config
        learned = {head.name for head in model.heads}
        is_last = len(learned) >= len(self.history["data"])
        # Where no old logit moves, an old task's captions stand. The last row measures that they really do.
        if config.curves == "all" or is_last or not model.strategy.forgets_nothing:
            self.written.clear()
        given: list[str] = []
        guessed: list[str] = []
        for task in (task for task in self.tasks if config.curves == "all" or task.name in learned):
            head = model.head_or_latest(task.name).name
            if config.neighbours and not any(name == task.name for _, name, *_ in self.written):  # it may take minutes
                say(f"captioning the validation and test photos of {task.name}", is_progress=True)
            val = self.decoded.pop(task.name, None) or self._captions(models, head, task, "val")
            test = self._captions(models, head, task, "test")
            auto, share_right = self._without_label(models, task)
            scores = task.scores(task.test, test, config.recipe)
            row["val"][task.name] = task.scores(task.val, val, config.recipe)
            row["test"][task.name] = scores
            row["test_auto"][task.name] = scores if auto == test else task.scores(task.test, auto, config.recipe)
            row["guessed_right"][task.name] = share_right
            entries = [{"image_id": i.id, "caption": c} for i, c in zip(task.test.images, test, strict=True)]
            write_json(self.folder.captions_file(after, task.name), entries)
            given += test
            guessed += auto
        if is_last:
            row["pooled"] = self.pooled(row, given, guessed)
        self.history["rows"].append(row)

    def _captions(
        self, models: Sequence[Captioner], head: str, task: TaskData, part: str, places: Sequence[int] = ()
    ) -> list[str]:
        """What a head writes for some images of a task's part; by default for all."""
        features = getattr(task, part).features
        places = places or range(len(features))
        if new := [place for place in places if (head, task.name, part, place) not in self.written]:
            captions = caption_together(models, head, features[new], models[0].config.beam)
            self.written |= {(head, task.name, part, place): text for place, text in zip(new, captions, strict=True)}
        return [self.written[head, task.name, part, place] for place in places]

    def _without_label(self, models: Sequence[Captioner], task: TaskData) -> tuple[list[str], float]:
        """The test captions with each image's task guessed, and the share guessed right."""
        captions: dict[int, str] = {}
        right = 0
        for head, places, _ in models[0].guessed(task.test.features):
            captions |= zip(places, self._captions(models, head.name, task, "test", places), strict=True)
            right += len(places) if head.name == task.name else 0
        return [captions[place] for place in sorted(captions)], right / len(captions)

    def pooled(self, row: Row, given: list[str], guessed: list[str]) -> Pooled:
        """The scores over all test images together, with and without the task label."""
        everything = References([group for task in self.tasks for group in task.test.references.references])
        right = sum(row["guessed_right"][task.name] * len(task.test.images) for task in self.tasks)
        test, auto = (everything.scores([words(caption) for caption in found]) for found in (given, guessed))
        return {"test": test, "test_auto": auto, "guessed_right": right / len(given)}

    def finish(self, models: Sequence[Captioner]) -> None:
        """results.json comes last: it marks the run as finished."""
        model = models[0]
        config = model.config
        rows = self.history["rows"]
        names = list(self.history["data"])
        about = {"tasks": self.history["data"], "encoder": model.encoder, "width": model.width}
        warnings = dict.fromkeys([*self.history.get("warnings", []), *self.corpus.warnings])
        self.folder.write("data.json", self.corpus.about | about | {"warnings": list(warnings)})
        val, test, test_auto = (
            {key: [[row[part].get(name, {}).get(key) for name in names] for row in rows] for key in SCORE_KEYS}
            for part in ("val", "test", "test_auto")
        )
        tagged = [task for task in self.tasks if model.head(task.name).tagger and len(models) == 1]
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
            "curves": self.history["curves"],
            "units": units(model),
            "parameters": {
                "shared": sum(w.numel() for w in model.weights.values()),
                "own": [sum(w.nbytes for w in head.own.values()) // 4 for head in model.heads],  # as fp32 numbers
            },
            "tagger": {task.name: _tagger_scores(model, task) for task in tagged},
            "tag_examples": {task.name: self._tag_examples(model, task) for task in tagged},
            "members": len(models),
            "environment": self.hardware.describe(),
            "method": {
                "label": method_of(config.strategy).label,
                "ours": method_of(config.strategy).ours,
                "unread": sorted(unread_settings(config.strategy) & SETTINGS.keys()),
            },
            "scorer": SCORER,
            "decoded_alike": ["decoding" not in row or decodes_alike(row["decoding"], config) for row in rows],
            "lineage": self.history.get("lineage", ""),
            "differing": self.history.get("differing", {}),
            "rivals": rivals(models, self.tasks),
            "consensus": {
                task.name: self._consensus(model.neighbours[task.name], task)
                for task in self.tasks
                if task.name in model.neighbours
            },
        }
        if self.history["curves"]:
            self._write_curves(self.history["curves"])
        self.folder.write("results.json", results)

    def _tag_examples(self, model: Captioner, task: TaskData) -> list[dict[str, Any]]:
        return tag_examples(model, task, drawn_as_examples(self.history["data"][task.name]["test"])[:6])

    def _consensus(self, neighbours: Neighbours, task: TaskData) -> Consensus:
        captions = self.folder.test_captions(self.history["rows"][-1]["after"], task.name, len(task.test.images))
        return Consensus(trust=neighbours.trust, copied=float(np.mean(list(map(neighbours.has, captions)))))


def units(model: Captioner) -> dict[str, list[list[int]]]:
    """For each kind of unit and each task, 1 where the task's mask is above a half."""
    masks = [model.strategy.units(head) for head in model.heads]
    return {kind: [(m[kind] > 0.5).int().flatten().tolist() for m in masks] for kind in masks[0]}


def _tagger_scores(model: Captioner, task: TaskData) -> dict[str, dict[str, float]]:
    head = model.head(task.name)
    return {
        name: tagger_quality(detect_tags(head.tagger, part.means), tag_labels(part.tokens, head.tags))
        for name, part in (("train", task.train), ("val", task.val))
    }


def tag_examples(model: Captioner, task: TaskData, drawn: list[int]) -> list[dict[str, Any]]:
    """The poster's tag edits on some test images."""
    head = model.head(task.name)
    features = task.test.means[drawn]
    tags = detect_tags(head.tagger, features)
    detected = top_tags(head, tags)
    examples = []
    for i, (place, own) in enumerate(zip(drawn, detected, strict=True)):
        strongest = list(own)[:2]
        edits = {
            f"only {','.join(only)}": edit_tags(head, tags[i : i + 1], only)
            for only in (strongest[:1], strongest[1:], strongest)
        }
        foreign = [tag for other in detected[i + 1 :] + detected[:i] for tag in other if tag not in own]
        for old, new in zip(strongest, dict.fromkeys(foreign), strict=False):
            edits[f"{old}={new}"] = edit_tags(head, tags[i : i + 1], replacements=[(old, new)])
        captions = {
            edit: model.caption(head, features[i : i + 1], model.config.beam, t)[0] for edit, t in edits.items()
        }
        examples.append({"image_id": task.test.images[place].id, "tags": own, "edits": captions})
    return examples


def log_line(point: Point, epochs: int) -> str:
    losses = dict(point["parts"])
    rest = point["loss"] - sum(losses.values())  # what a strategy added to the loss without logging it
    if abs(rest) > 0.01 * abs(point["loss"]):
        losses["other terms" if losses else "loss"] = rest
    listed = ", ".join(f"{name} {value:.3f}" for name, value in losses.items())
    seconds = sum(point["seconds"].values())
    where = f"{point['task']} {point['epoch']}/{epochs}"
    return f"{where}: {listed}, validation BLEU-4 {current_task_bleu(point):.3f}, {seconds:.1f} s"
