"""A finished run read back: its scores, their bootstrap, and how numbers are printed."""

import heapq
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from base import UserError, digest, say, say_once, seed_for
from config import METHODS, Values
from data import SPECIALS, UNKNOWN, written_tokens
from evaluate import AUTHORS_REFERENCES, References, Sentence, bleu_of_totals, forgetting, words
from ratt_captioning.scoring import meteor, meteor_obstacle
from ratt_captioning.settings import Config, defaults_for, experiment_of, settings_of, shareable, unread_settings
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import DataFile, Example, Meteor, Origin, Scored, TestImage, TestSet, config_from
from ratt_captioning.storage.older import rules_of, score_results_again
from ratt_captioning.storage.privacy import drawn_as_examples

_SKETCH = 100  # captions that stand for a dataset
_SKETCH_MISSES = 2  # of those, how many another copy of the data may lack; public copies differ in a few captions
_LEARNED = 0.01  # BLEU-4
BOOTSTRAP_DRAWS = 1000
LAST_TASKS_EXAMPLES = 12  # Figure 12 chooses among them, and the poster's panels show the first. Other tasks have one
NAMES = {"Bleu_4": "BLEU-4", "CIDEr": "CIDEr"}  # of the two scores that every report has


@cache
def resampled(name: str, count: int) -> np.ndarray:
    """(draws, count): how often each draw takes each thing. All runs get the same draws, which pairs them."""
    rng = np.random.default_rng(seed_for("bootstrap", name))
    return rng.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_DRAWS).astype(float)


_references = cache(References.of)


def caption_sketch(images: Iterable[tuple[object, Sequence[str]]]) -> list[int]:
    """The smallest checksums of an image's id with one of its captions. Case, punctuation and order do not count."""
    lines = (str(image) + re.sub(r"\W", "", caption.lower()) for image, captions in images for caption in captions)
    return heapq.nsmallest(_SKETCH, {zlib.crc32(line.encode()) for line in lines})


def _bytes(value: object) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return len(value.encode())
    return getattr(value, "nbytes", 8)  # a tensor or an array; otherwise a number


class Run:
    """A run's folder. `records.Record` answers the same questions from one small file."""

    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        self.path = self.folder.path
        self.name = self.path.name
        self.results = self.folder.results()
        self.config = config_from(self.results["config"])
        self.tasks: list[str] = self.results["tasks"]
        self.has_older_scores = score_results_again(self.results, lambda: self.data["tasks"], self.folder.test_captions)
        if self.has_older_scores:
            how = "its validation scores, and those without the task label, are as stored"
            say_once(f"note: {self.path} was scored by older rules, so its test captions are scored again; {how}")

    # What a folder and a record both hold.

    def matrix(self, key: str, part: str = "test") -> np.ndarray:
        """[after task i, on task j]; NaN where a task was not scored."""
        matrix = np.array(cast(Any, self.results)[part][key], float)
        if key == "CIDEr":  # which weighs n-grams by their rarity across images, so that one image always gives 0
            images = [self.data["tasks"][task]["images"][part.removesuffix("_auto")] for task in self.tasks]
            matrix[:, np.array(images) == 1] = np.nan
        return matrix

    def final(self, key: str, part: str = "test") -> np.ndarray:
        """Each task's score after the last task. results.json lacks those that only a report computes."""
        if key.startswith("METEOR"):
            return np.array((self.authors_meteor if key.endswith("_paper") else self.meteor)["scores"], float)
        return np.array(self.authors_cider, float) if key == "CIDEr_paper" else self.matrix(key, part)[-1]

    def fresh(self, key: str, part: str = "test") -> np.ndarray:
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
    def has_learned(self) -> bool:
        """A rehearsal has not, and then says nothing about a paper. Captions of <unk> alone score well their way."""
        return bool((self.matrix("Bleu_4") >= _LEARNED).any())

    @property
    def is_joint(self) -> bool:
        return len(self.results["after"]) < len(self.tasks) and bool(self.results["curves"])

    @property
    def main_key(self) -> str:
        """The score that sums it up. On a small table, or with short captions, BLEU-4 is 0 even for perfect ones."""
        return "CIDEr" if self.config.dataset == "table" else "Bleu_4"

    @property
    def forgetting_key(self) -> str:
        return "Bleu_4_paper" if self.config.recipe == "authors" else self.main_key

    def forgetting(self) -> np.ndarray:
        """In percent, per task. Undefined for the last task, for joint training, and for a score of 0."""
        scored = self.fresh(self.main_key).round(3) > 0  # captions of <unk> alone score well the authors' way
        return forgetting(self.fresh(self.forgetting_key) * scored, self.final(self.forgetting_key)) * self.followed

    def points_lost(self) -> np.ndarray:
        """Per task, 100 × the main score lost since it was learned. Unlike in `forgetting`, no weak task dominates."""
        return 100 * (self.fresh(self.main_key) - self.final(self.main_key)) * self.followed

    @property
    def unread(self) -> set[str]:
        """The settings that its strategy ignores, also where that strategy's file is not at hand."""
        stored = () if self.config.strategy in METHODS else self.results["method"]["unread"]
        return unread_settings(self.config.strategy).union(stored)

    @property
    def experiment(self) -> Values:
        return {name: self.settings[name] for name in experiment_of(self.config) if name not in self.unread}

    def has_captions_of(self, sketch: Sequence[int]) -> bool:
        return len(set(self.test_set["sketch"]) - set(sketch)) <= _SKETCH_MISSES

    def is_twin(self, other: "Run") -> bool:
        ours, its = ((r.experiment | {"order": r.tasks}, r.config.seed, r.origin["edits"]) for r in (self, other))
        return ours == its

    @property
    def settings(self) -> Values:
        """As a report shows them: a path by its last name alone."""
        return shareable(settings_of(self.config))

    @property
    def image_counts(self) -> dict[str, list[int]]:
        """By task: train, val and test."""
        return {task: list(self.data["tasks"][task]["images"].values()) for task in self.tasks}

    def check_outside_data(self, out: Path) -> None:
        if self.config.data and out.resolve().is_relative_to(self.config.data):
            raise UserError(f"{out} lies inside the runs' --data, which is never written to; give another --out")

    def defaults(self, preset: str = "") -> Values:
        """The settings that it would have with no flags but its data's and method's, under its preset or another."""
        config = replace(self.config, preset=preset or self.config.preset, encoder=self.data["encoder"], features="")
        return settings_of(Config()) | defaults_for(config)

    def _bootstrap(self, key: str, per_image: Sequence[Scored | None]) -> np.ndarray:
        """(draws, tasks) test scores, with each task's images drawn again with replacement."""
        draws = np.full((BOOTSTRAP_DRAWS, len(self.tasks)), np.nan)
        name = "authors_" * key.endswith("_paper") + ("cider" if key.startswith("CIDEr") else "counts")
        for place, scored in enumerate(per_image):
            if scored and name in scored:
                images = len(scored["cider"])
                totals = resampled(self.tasks[place], images) @ np.array(scored[name], float).T
                if name.endswith("counts"):
                    draws[:, place] = bleu_of_totals(totals)[:, 3]
                elif images > 1:
                    draws[:, place] = totals / images
        return draws

    def draws(self, measure: str) -> np.ndarray:
        """(1 + draws, tasks) a final BLEU-4 or CIDEr, "points lost" or "forgetting": as measured, then as drawn."""
        if measure not in ("points lost", "forgetting"):
            return np.vstack([self.final(measure), self._bootstrap(measure, self.per_image)])
        key = self.forgetting_key if measure == "forgetting" else self.main_key
        fresh = np.vstack([self.fresh(key), self._bootstrap(key, self.fresh_per_image)])
        lost = forgetting(fresh, self.draws(key)) if measure == "forgetting" else 100 * (fresh - self.draws(key))
        return lost * self.followed

    @cached_property
    def changed(self) -> np.ndarray:
        """By task, the share of its test captions that later tasks changed."""
        pairs = zip(self.fresh_per_image, self.per_image, strict=True)
        shares = [np.mean(np.not_equal(then["cider"], now["cider"])) if then and now else np.nan for then, now in pairs]
        return np.array(shares) * self.followed

    def at_stake(self, measure: str) -> np.ndarray:
        """By task, what another seed's luck is in proportion to. Where no old caption changes, no seed forgets."""
        if measure == "forgetting":
            return 100 * self.changed
        return 100 * self.fresh(self.main_key) * self.changed if measure == "points lost" else self.final(measure)

    def rival_draws(self, name: str) -> np.ndarray:
        """`draws("CIDEr")` of one of results.json's `rivals`; NaN where the run has none."""
        draws = np.full((1 + BOOTSTRAP_DRAWS, len(self.tasks)), np.nan)
        for task, rival in self.results["rivals"].get(name, {}).items():
            if (images := len(rival["CIDEr"])) > 1:
                times = np.vstack([np.ones(images), resampled(task, images)])
                draws[:, self.tasks.index(task)] = times @ rival["CIDEr"] / images
        return draws

    # What needs the folder's other files. A record keeps the answers.

    @cached_property
    def data(self) -> DataFile:
        data = cast(DataFile, self.folder.read("data.json"))
        if lacking := set(self.tasks) - data["tasks"].keys():
            raise UserError(f"{self.path / 'data.json'} is damaged: it lacks task {min(lacking)!r}; restore it")
        return data

    def test_images(self, task: str) -> list[TestImage]:
        return self.data["tasks"][task]["test"]

    def captions(self, task: str, after: str | None = None) -> list[str]:
        """In the order of `test_images`; by default after the last task. Empty if the task was not at hand."""
        return self.folder.test_captions(after or self.results["after"][-1], task, len(self.test_images(task)))

    def _to_score(self, task: str, after: str | None, as_authors: bool) -> tuple[References, list[Sentence]]:
        """A task's test references, and the words of the captions written for them."""
        captions = tuple(tuple(image["captions"]) for image in self.test_images(task))
        if not as_authors:
            return _references(captions), [words(caption) for caption in self.captions(task, after)]
        rules = rules_of(self.config)
        count = AUTHORS_REFERENCES if self.config.recipe == "authors" else None
        vocabulary = self.data["tasks"][task]["vocabulary"]
        references = References.as_authors([group[:count] for group in captions], vocabulary, rules)
        return references, [written_tokens(caption, rules) for caption in self.captions(task, after)]

    def scored(self, task: str, after: str) -> Scored | None:
        scored = {}
        for prefix in ("", "authors_"):
            references, results = self._to_score(task, after, as_authors=bool(prefix))
            if not results:
                return None
            scored[f"{prefix}counts"] = references.bleu_counts(results).T.astype(int).tolist()
            scored[f"{prefix}cider"] = references.cider(results).round(6).tolist()
        return scored

    @cached_property
    def per_image(self) -> list[Scored | None]:
        """For each task, the numbers of each final test caption."""
        return [self.scored(task, self.results["after"][-1]) for task in self.tasks]

    @cached_property
    def fresh_per_image(self) -> list[Scored | None]:
        """The same, right after the task was learned."""
        return [None if self.is_joint else self.scored(task, after=task) for task in self.tasks]

    @cached_property
    def examples(self) -> dict[str, list[Example]]:
        """By task. All runs on the same data have the same images, and an older run also those of its tag edits."""
        found: dict[str, list[Example]] = {}
        last = self.results["after"][-1]
        for task in self.tasks:
            images = self.test_images(task)
            edited = {example["image_id"] for example in self.results["tag_examples"].get(task, ())}
            drawn = drawn_as_examples(images)
            count = LAST_TASKS_EXAMPLES if task == self.tasks[-1] else 1
            captions = {after: self.captions(task, after) for after in (task, last)}
            found[task] = []
            for place in drawn[:count] + [place for place in drawn[count:] if images[place]["id"] in edited]:
                written = {after: own[place] for after, own in captions.items() if own}
                found[task].append(Example(**images[place], place=place, written=written))
        return found

    def example(self, task: str, image: object) -> Example | None:
        return next((example for example in self.examples.get(task, ()) if example["id"] == image), None)

    @cached_property
    def authors_cider(self) -> list[Any]:
        """Each task's final CIDEr as the RATT authors computed it: against the references of `Bleu_4_paper`."""
        return [np.mean(own["authors_cider"]) if own and len(own["cider"]) > 1 else np.nan for own in self.per_image]

    @cached_property
    def meteor(self) -> Meteor:
        return self._meteor(as_authors=False)

    @cached_property
    def authors_meteor(self) -> Meteor:
        return self._meteor(as_authors=True)

    def _meteor(self, as_authors: bool) -> Meteor:
        obstacle = "it takes longer than a toy run, and says nothing of one" * (self.config.dataset == "toy")
        if not as_authors and len(self.tasks) > 1:
            obstacle = "only the poster's table has it"
        if not (obstacle := obstacle or "it needs Java, pycocoevalcap and a run's folder" * bool(meteor_obstacle())):
            try:
                pairs = (self._to_score(task, None, as_authors) for task in self.tasks)
                scores = [meteor(known.references, results) if results else np.nan for known, results in pairs]
                return Meteor(scores=scores, obstacle="")
            except (UserError, OSError) as error:
                say_once(f"warning: {error}; going on without METEOR")
        return Meteor(scores=[np.nan for _ in self.tasks], obstacle=obstacle or "its Java process failed")

    @cached_property
    def origin(self) -> Origin:
        begun = self.folder.read("run.json")
        data = begun["data"]
        return Origin(
            version=begun["version"],
            code=begun["code"],
            edits=begun["edits"],
            features=digest(sorted(zip(data.get("tasks", []), data.get("features", []), strict=False))),
            earlier_run=digest(self.results["lineage"] or self.config.from_),
        )

    @cached_property
    def test_set(self) -> TestSet:
        ids = {task: [str(image["id"]) for image in self.test_images(task)] for task in self.tasks}
        images = ((image["id"], image["captions"]) for task in self.tasks for image in self.test_images(task))
        return TestSet(checksum=digest(ids), sketch=caption_sketch(images), ids=ids)

    @cached_property
    def shared_words(self) -> list[list[int]]:
        """[task i][task j]: the number of words that both vocabularies have."""
        known = [set(self.data["tasks"][task]["vocabulary"]) for task in self.tasks]
        return [[len(one & other) for other in known] for one in known]

    @cached_property
    def wrote_unk(self) -> bool:
        written = (self.captions(task, after) for task in self.tasks for after in self.results["after"])
        return any(SPECIALS[UNKNOWN] in caption for captions in written for caption in captions)

    @cached_property
    def variety(self) -> list[float]:
        """The percentages of final test captions that are distinct, and that hold <unk>, as means over the tasks."""
        written = [captions for captions in map(self.captions, self.tasks) if captions]
        each = [[len(set(w)) / len(w), np.mean([SPECIALS[UNKNOWN] in c.split() for c in w])] for w in written]
        return list(100 * np.array(each or [[np.nan] * 2]).mean(0))

    @cached_property
    def kept_bytes(self) -> list[float]:
        """The shared weights; then, per task, the columns of the table of costs. NaN without a checkpoint."""
        import torch  # a report on records does without it

        try:
            saved = self.folder.load("checkpoint.pt", torch.device("cpu"))
        except (UserError, FileNotFoundError) as error:
            say(f"warning: the table of costs leaves out this run's bytes: {error}")
            return [np.nan] * 7
        models = [saved["model"], *saved["others"]]
        heads = [head for model in models for head in model["heads"]]
        parts = [
            [[head["own"], head["mean"]] if head["mean"] is not None else head["own"] for head in heads],
            [[model["memory"], model["neighbours"]] for model in models],
            [head["tagger"] for head in heads],
            [[model["guesser"], model["held_out"]] for model in models],
            [[head["vocabulary"], head["tags"], head["picks"]] for head in heads] + [m["spellings"] for m in models],
        ]
        each = [_bytes(part) / len(self.tasks) for part in parts]
        return [_bytes([model["weights"] for model in models]), *each, sum(each)]

    @cached_property
    def warnings(self) -> list[str]:
        """What it said about its data, without the examples in brackets, which name photos, and without folders."""
        lines = [re.sub(r" \(.*\)", "", line, flags=re.DOTALL) for line in self.data["warnings"]]
        paths = [path for path in map(str, settings_of(self.config).values()) if os.path.isabs(path)]
        for folder in sorted(map(os.path.dirname, paths), key=len, reverse=True):
            lines = [line.replace(f"{folder}/", "") for line in lines]
        return [re.sub(r"(?<!\S)/(?:[^/\s]+/)+", "", line) for line in lines]


def mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, of the values that are there: forgetting has none for the last task."""
    count = np.isfinite(values).sum(-1)
    return np.nansum(values, -1) / np.where(count, count, np.nan)


def with_mean(values: np.ndarray, average: Callable[[np.ndarray], Any] | None = None) -> np.ndarray:
    """Append the mean over the tasks. If one was not scored there is none, since it would compare with nothing."""
    return np.concatenate([values, np.asarray(average(values) if average else values.mean(-1))[..., None]], -1)


def number(value: float | None, digits: int = 3) -> str:
    return "–" if value is None or np.isnan(value) else f"{round(float(value), digits) + 0.0:.{digits}f}"
