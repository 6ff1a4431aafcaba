"""A finished run read back: its scores, their bootstrap, and how numbers are printed."""

from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from config import METHODS, Values, unread_settings
from evaluate import AUTHORS_REFERENCES, VISIBLE, References, bleu_of_totals
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import seed_for
from ratt_captioning.scoring.meteor import meteor, meteor_obstacle
from ratt_captioning.scoring.treebank import words
from ratt_captioning.settings import experiment_of
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import DataFile, TestImage, config_from
from ratt_captioning.storage.older import rules_of, score_results_again
from ratt_captioning.text import SPECIALS, UNKNOWN, written_tokens

BOOTSTRAP_DRAWS = 1000
_say_once = cache(say)


@cache
def resampled(name: str, count: int) -> np.ndarray:
    """(draws, count): how often each draw takes each thing. All runs get the same draws, which pairs them."""
    rng = np.random.default_rng(seed_for("bootstrap", name))
    return rng.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_DRAWS).astype(float)


@cache
def _references(captions: tuple[tuple[str, ...], ...]) -> References:
    return References.of(captions)


class _Meteor(NamedTuple):
    scores: np.ndarray  # by task
    obstacle: str = ""


class Run:
    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        self.results = self.folder.results()
        self.config = config_from(self.results["config"])
        self.tasks: list[str] = self.results["tasks"]
        self.has_older_scores = score_results_again(self.results, lambda: self.data["tasks"], self.folder.test_captions)
        if self.has_older_scores:
            _say_once(
                f"note: {self.folder.path} was scored by older rules, so its test captions are scored again; "
                "its validation scores, and those without the task label, are as stored"
            )

    @cached_property
    def data(self) -> DataFile:
        data = cast(DataFile, self.folder.read("data.json"))
        if lacking := set(self.tasks) - data["tasks"].keys():
            raise UserError(f"{self.folder.path / 'data.json'} is damaged: it lacks task {min(lacking)!r}; restore it")
        return data

    def test_images(self, task: str) -> list[TestImage]:
        return self.data["tasks"][task]["test"]

    def matrix(self, key: str, part: str = "test") -> np.ndarray:
        """[after task i, on task j]; NaN where a task was not scored."""
        matrix = np.array(cast(Any, self.results)[part][key], float)
        if key == "CIDEr":  # which weighs n-grams by their rarity across images, so that one image always gives 0
            images = [self.data["tasks"][task]["images"][part.removesuffix("_auto")] for task in self.tasks]
            matrix[:, np.array(images) == 1] = np.nan
        return matrix

    def final(self, key: str, part: str = "test") -> np.ndarray:
        return self.matrix(key, part)[-1]

    def fresh(self, key: str, part: str = "test") -> np.ndarray:
        """Each task's score right after it was learned."""
        matrix = self.matrix(key, part)
        return matrix.diagonal() if len(matrix) > 1 else matrix[0]

    @property
    def followed(self) -> np.ndarray:
        """1 for each task that others followed, NaN for the rest and where --from changed the decoding."""
        rows = len(self.results["after"])
        alike = self.results["decoded_alike"]
        followed = np.full(len(self.tasks), np.nan)
        followed[: rows - 1] = np.where(alike[:-1], 1, np.nan)
        return followed

    @property
    def forgetting_key(self) -> str:
        return "Bleu_4_paper" if self.config.recipe == "authors" else "Bleu_4"

    def forgetting(self) -> np.ndarray:
        """In percent, per task. Undefined for the last task, for joint training, and for a score of 0."""
        kept = percent(self.final(self.forgetting_key), self.fresh(self.forgetting_key))
        return (100 - kept) * self.followed

    def points_lost(self) -> np.ndarray:
        """Per task, 100 × the BLEU-4 lost since it was learned. Unlike `forgetting`, no weak task can dominate it."""
        return 100 * (self.fresh("Bleu_4") - self.final("Bleu_4")) * self.followed

    @property
    def unread(self) -> set[str]:
        """The settings that its strategy ignores, also where that strategy's file is not at hand."""
        stored = () if self.config.strategy in METHODS else self.results["method"]["unread"]
        return unread_settings(self.config.strategy).union(stored)

    @property
    def experiment(self) -> Values:
        return {name: value for name, value in experiment_of(self.config).items() if name not in self.unread}

    def captions(self, task: str, after: str | None = None) -> list[str]:
        """In the order of `test_images`; by default after the last task. Empty if the task was not at hand."""
        return self.folder.test_captions(after or self.results["after"][-1], task, len(self.test_images(task)))

    def wrote_unk(self) -> bool:
        written = (self.captions(task, after) for task in self.tasks for after in self.results["after"])
        return any(SPECIALS[UNKNOWN] in caption for captions in written for caption in captions)

    def scored(self, task: str, after: str | None = None) -> tuple[np.ndarray, np.ndarray] | None:
        results = [words(caption) for caption in self.captions(task, after)]
        references = _references(tuple(tuple(image["captions"]) for image in self.test_images(task)))
        return (references.bleu_counts(results), references.cider(results)) if results else None

    def _authors_counts(self, task: str, after: str | None) -> np.ndarray:
        """The counts behind `Bleu_4_paper` under --recipe authors."""
        captions = [image["captions"][:AUTHORS_REFERENCES] for image in self.test_images(task)]
        references = References.as_authors(captions, self.data["tasks"][task]["vocabulary"], rules_of(self.config))
        return references.bleu_counts([written_tokens(c, rules_of(self.config)) for c in self.captions(task, after)])

    @cached_property
    def per_image(self) -> list[tuple[np.ndarray, np.ndarray] | None]:
        """For each task, the BLEU counts and the CIDEr of each final test caption."""
        return [self.scored(task) for task in self.tasks]

    @cached_property
    def meteor(self) -> _Meteor:
        scores = np.full(len(self.tasks), np.nan)
        if self.config.dataset == "toy":
            return _Meteor(scores, "it takes longer than a toy run, and says nothing of one")
        if meteor_obstacle():
            return _Meteor(scores, "it needs Java and pycocoevalcap")
        try:
            for place, task in enumerate(self.tasks):
                references = [[words(c) for c in image["captions"]] for image in self.test_images(task)]
                if results := [words(caption) for caption in self.captions(task)]:
                    scores[place] = meteor(references, results)
        except (UserError, OSError) as error:
            _say_once(f"warning: {error}; going on without METEOR")
            return _Meteor(scores, str(error))
        return _Meteor(scores)

    def bootstrap(self, key: str, fresh: bool = False) -> np.ndarray:
        """(draws, tasks) final or fresh test scores, with each task's images drawn again with replacement."""
        draws = np.full((BOOTSTRAP_DRAWS, len(self.tasks)), np.nan)
        for place, task in enumerate(self.tasks):
            scored = self.scored(task, after=task) if fresh else self.per_image[place]
            if not scored:
                continue
            counts, cider = scored
            times = resampled(task, len(cider))
            if key == "CIDEr":
                draws[:, place] = times @ cider / len(cider) if len(cider) > 1 else np.nan
                continue
            if key == "Bleu_4_paper":
                counts = self._authors_counts(task, after=task if fresh else None)
            n = int(key.split("_")[1])
            draws[:, place] = bleu_of_totals(times @ counts)[:, n - 1]
        return draws

    def draws(self, measure: str) -> np.ndarray:
        """(1 + draws, tasks) "BLEU-4", "CIDEr", "points lost" or "forgetting": as measured, then as drawn."""
        if measure in ("BLEU-4", "CIDEr"):
            key = "Bleu_4" if measure == "BLEU-4" else measure
            return np.vstack([self.final(key), self.bootstrap(key)])
        if measure == "points lost":
            lost = 100 * (self.bootstrap("Bleu_4", fresh=True) - self.bootstrap("Bleu_4"))
            return np.vstack([self.points_lost(), lost * self.followed])
        kept = percent(self.bootstrap(self.forgetting_key), self.bootstrap(self.forgetting_key, fresh=True))
        return np.vstack([self.forgetting(), (100 - kept) * self.followed])


def headline_figures(run: Run) -> dict[str, float]:
    """The three that sum a run up."""
    lost = float(mean(run.forgetting()))
    return {"BLEU-4": run.final("Bleu_4").mean(), "CIDEr": run.final("CIDEr").mean(), "forgetting %": lost}


def mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, of the values that are there: forgetting has none for the last task."""
    count = np.isfinite(values).sum(-1)
    return np.nansum(values, -1) / np.where(count, count, np.nan)


def percent(score: np.ndarray | float, of: np.ndarray | float) -> np.ndarray:
    """Undefined where `of` is printed as 0. BLEU is smoothed, so with no match it is tiny but never 0."""
    return 100 * (score / np.where(of >= VISIBLE, of, np.nan))


def with_mean(values: np.ndarray, average: Callable[[np.ndarray], Any] | None = None) -> np.ndarray:
    """Append the mean over the tasks. If one was not scored there is none, since it would compare with nothing."""
    return np.concatenate([values, np.asarray(average(values) if average else values.mean(-1))[..., None]], -1)


def number(value: float, digits: int = 3) -> str:
    return "–" if np.isnan(value) else f"{round(float(value), digits) + 0.0:.{digits}f}"
