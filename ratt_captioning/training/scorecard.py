"""train.py's `Scores` for a run folder: it saves each epoch and task, goes on from them, and guesses tasks."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor

from base import say
from evaluate import SCORER, Point, References, words
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.files import csv_text, write_json, write_whole
from ratt_captioning.settings import Config
from ratt_captioning.storage import older
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import History, Pooled
from ratt_captioning.storage.memory import revived, stored
from ratt_captioning.training import checks
from ratt_captioning.training.corpus import Corpus
from strategies import Head
from train import Part, Progress, Scores, TaskData, current_task_bleu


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
            self.promised = checks.logits_of(model)
        saved = self.folder.load("epoch.pt", model.hardware.device) if self.folder.has("epoch.pt") else {}
        if saved.get("position") != len(model.heads):  # it may be left over from the task before
            return super().task_begins(model)
        return Progress(**{spec.name: revived(saved[spec.name]) for spec in fields(Progress) if spec.name in saved})

    def head_added(self, model: Any) -> None:
        """Forward transfer counts from the untrained model's scores, which are far from 0 if it is pretrained."""
        if len(model.heads) == 1 and model.config.curves == "all":
            written = {
                task: model.caption(model.heads[0], task.test.features, model.config.beam) for task in self.tasks[1:]
            }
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
            self.promised = checks.unchanged_logits(model, self.promised)
        checks.warn_if_starved(model)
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
