"""Run folders read back, grouped over seeds, and reduced to numbers with their spread."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from config import (
    DECLARED,
    NAMES,
    Config,
    defaults_for,
    differences,
    experiment_of,
    flag,
    idle_settings,
    method_of,
    settings_of,
    unread_settings,
    varied_settings,
)
from evaluate import AUTHORS_REFERENCES, METRICS, SCORER, VISIBLE, References, bleu_of_totals, meteor, words
from files import UserError, digest, say, seed_for
from page import Table
from runs import DataFile, RunFolder, TestImage

BOOTSTRAP_DRAWS = 1000
_say_once = cache(say)


@cache
def _resampled(name: str, count: int) -> np.ndarray:
    """(draws, count): how often each draw takes each thing. All runs get the same draws, which pairs them."""
    rng = np.random.default_rng(seed_for("bootstrap", name))
    return rng.multinomial(count, np.full(count, 1 / count), BOOTSTRAP_DRAWS).astype(float)


@cache
def _references(captions: tuple[tuple[str, ...], ...]) -> References:
    return References.of(captions)


class Run:
    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        self.results = self.folder.results()
        self.config = Config.from_saved(self.results["config"])
        self.tasks: list[str] = self.results["tasks"]
        self.has_older_scores = False  # besides its test scores, and visibly other than today's scorer would give
        if self.results.get("scorer") != SCORER and self.folder.has("data.json"):
            self._rescore()

    def _rescore(self) -> None:
        """Score an earlier release's test captions again, so that scores made by two rules are never compared."""
        afters = self.results["after"]
        before = self.matrix("CIDEr")
        for column, task in enumerate(self.tasks):
            for after, scores in self.folder.scored_again(task, self.test_images(task), afters).items():
                for key in METRICS:
                    self.results["test"][key][afters.index(after)][column] = scores[key]
        if (abs(self.matrix("CIDEr") - before) > VISIBLE).any():
            self.has_older_scores = True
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
        """[after task i, on task j]; NaN where a task's data was not at hand."""
        return np.array(cast(Any, self.results)[part][key], float)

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
        alike = self.results.get("decoded_alike", [True for _ in range(rows)])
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
        unread = unread_settings(self.config.strategy)
        if self.config.strategy in DECLARED:
            return unread
        # An earlier release did not store them, but left each at Config's own default.
        untouched = unread_settings("ft") - differences(self.config, Config()).keys()
        return unread | set(self.results.get("method", {}).get("unread", untouched))

    def captions(self, task: str, after: str | None = None) -> list[str]:
        """In the order of `test_images`; by default after the last task. Empty if the task was not at hand."""
        return self.folder.test_captions(after or self.results["after"][-1], task, len(self.test_images(task)))

    def scored(self, task: str, after: str | None = None) -> tuple[np.ndarray, np.ndarray] | None:
        results = [words(caption) for caption in self.captions(task, after)]
        references = _references(tuple(tuple(image["captions"]) for image in self.test_images(task)))
        return (references.bleu_counts(results), references.cider(results)) if results else None

    def _authors_counts(self, task: str, after: str | None) -> np.ndarray:
        """The counts behind `Bleu_4_paper` under --recipe authors."""
        captions = [image["captions"][:AUTHORS_REFERENCES] for image in self.test_images(task)]
        references = References.as_authors(captions, self.data["tasks"][task]["vocabulary"], self.config.tokens)
        return references.bleu_counts([caption.split() for caption in self.captions(task, after)])

    @cached_property
    def per_image(self) -> list[tuple[np.ndarray, np.ndarray] | None]:
        """For each task, the BLEU counts and the CIDEr of each final test caption."""
        return [self.scored(task) for task in self.tasks]

    @cached_property
    def meteor(self) -> np.ndarray:
        scores = np.full(len(self.tasks), np.nan)
        if self.config.dataset == "toy":  # it takes longer than a toy run, and says nothing
            return scores
        try:
            for place, task in enumerate(self.tasks):
                references = [[words(c) for c in image["captions"]] for image in self.test_images(task)]
                if results := [words(caption) for caption in self.captions(task)]:
                    scores[place] = meteor(references, results)
        except (UserError, OSError) as error:
            _say_once(f"warning: {error}; going on without METEOR")
        return scores

    def bootstrap(self, key: str, fresh: bool = False) -> np.ndarray:
        """(draws, tasks) final or fresh test scores, with each task's images drawn again with replacement."""
        draws = np.full((BOOTSTRAP_DRAWS, len(self.tasks)), np.nan)
        for place, task in enumerate(self.tasks):
            scored = self.scored(task, after=task) if fresh else self.per_image[place]
            if not scored:
                continue
            counts, cider = scored
            times = _resampled(task, len(cider))
            if key == "CIDEr":
                draws[:, place] = times @ cider / len(cider)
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


def _with_spread(values: np.ndarray, digits: int) -> str:
    text = number(values.mean(), digits)
    if len(values) > 1 and np.isfinite(values).all():
        text += f" ± {values.std(ddof=1):.{digits}f}"
    return text


@dataclass
class Group:
    """Runs that differ in their seed alone."""

    runs: list[Run]
    label: str = ""
    details: dict[str, str] = field(default_factory=dict)  # the label's parts after the method, by setting
    named: bool = False  # by the user, with --label

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def config(self) -> Config:
        return self.first.config

    def average(self, measure: Callable[[Run], Any]) -> np.ndarray:
        return np.mean([measure(run) for run in self.runs], 0)

    def draws(self, measure: str) -> np.ndarray:
        """`Run.draws`, averaged over the seeds, which are drawn again too."""
        count = len(self.runs)
        times = np.vstack([np.ones(count), _resampled("seeds", count)])
        each = [run.draws(measure) for run in sorted(self.runs, key=lambda run: run.config.seed)]
        return np.einsum("ds,sdt->dt", times, each) / count

    def cells(self, measure: Callable[[Run], Any], digits: int = 3) -> list[str]:
        """Mean ± standard deviation over the seeds, of each number that `measure` gives."""
        values = np.array([np.atleast_1d(measure(run)) for run in self.runs], float).T
        return [_with_spread(seeds, digits) for seeds in values]

    def score_cells(self, key: str) -> list[str]:
        """Final test scores per task, then their mean. A single run gets a 95% bootstrap interval."""
        if key == "METEOR":
            return self.cells(lambda run: with_mean(run.meteor))
        cells = self.cells(lambda run: with_mean(run.final(key)))
        if len(self.runs) > 1 or key not in ("Bleu_4", "CIDEr"):
            return cells
        low, high = np.percentile(with_mean(self.first.bootstrap(key)), [2.5, 97.5], axis=0)
        return [c if np.isnan(a) else f"{c} [{a:.3f}, {b:.3f}]" for c, a, b in zip(cells, low, high, strict=True)]


SPREAD = "± is the standard deviation over seeds. Brackets hold a single run's 95% bootstrap interval over test images."


def method_name(config: Config) -> str:
    if config.strategy == "ratt" and config.masks == "hard":
        return "RATT hard (ours)"
    name = NAMES.get(config.strategy, config.strategy)
    return f"{name} (ours)" if method_of(config.strategy).ours else name + recipe_note(config.recipe)


def recipe_note(recipe: str) -> str:
    return " (authors' recipe)" if recipe == "authors" else ""


def _origin(run: Run) -> dict[str, str]:
    """What tells runs apart besides their settings: by content, as the files may have moved or changed."""
    begun = run.folder.read("run.json")["data"]
    results = run.results
    return {
        "features": digest(sorted(zip(begun.get("tasks", []), begun.get("features", []), strict=False))),
        "from_": results.get("lineage") or run.config.from_,
        "members": digest(results["members"], results.get("differing", {})),
    }


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Runs that differ in seed or task order alone. A label is the method, and whatever tells it from the others."""
    by_key: dict[str, Group] = {}
    for run in runs:
        key = digest(experiment_of(run.config) | {"order": ""}, _origin(run))
        group = by_key.setdefault(key, Group([]))
        if twin := [r for r in group.runs if (r.config.seed, r.tasks) == (run.config.seed, run.tasks)]:
            raise UserError(f"{twin[0].folder.path} and {run.folder.path} have the same settings and seed; name one")
        group.runs.append(run)
    groups = list(by_key.values())
    for group in groups:
        if len({run.folder.read("run.json").get("code") for run in group.runs} - {None}) > 1:
            raise UserError(f"the seeds of {group.first.folder.path} were made with different code; train them again")
        group.details = _details(group.first, [other.first for other in groups])
        group.label = ", ".join([_method_label(group.first), *group.details.values()])
    counts = Counter(group.label for group in groups)
    for group in groups:
        if counts[group.label] > 1:
            path = group.first.folder.path
            group.label += f" ({path.parent.name}/{path.name})"
    return groups


def _method_label(run: Run) -> str:
    """A run of a user's strategy has its label with it, for reports made without that strategy's file."""
    if run.config.strategy not in {*DECLARED, *NAMES} and "method" in run.results:
        return run.results["method"]["label"]
    return method_name(run.config)


def _details(run: Run, everyone: Sequence[Run]) -> dict[str, str]:
    """The parts of a run's label after its method, by setting."""
    values = settings_of(run.config)
    found = {name: shown(values.get(name)) for name in _telling_settings(run.config, [r.config for r in everyone])}
    for name, members_values in run.results.get("differing", {}).items():
        found[name] = " + ".join(members_values)
    found |= _telling_origin(run, everyone)
    details = {name: f"{flag(name).removeprefix('--')} {value}" for name, value in found.items() if value}
    if run.results["members"] > 1:
        details["members"] = f"ensemble of {run.results['members']}"
    return details


def _telling_settings(config: Config, everyone: Sequence[Config]) -> list[str]:
    """A common setting tells if any runs of one recipe differ in it; a method's own, if runs of that method do."""
    same_recipe = [other for other in everyone if other.recipe == config.recipe]
    same_method = [other for other in everyone if method_name(other) == method_name(config)]
    same_network = [other for other in same_method if other.decoder == config.decoder]
    added = {name for other in everyone for name, _ in other.added}
    telling = set(varied_settings(same_recipe)) - unread_settings("ft") - added
    telling |= set(varied_settings(same_method)) - added
    telling |= set(varied_settings(same_network))
    if "preset" in telling:  # it stands for its values
        usual = defaults_for(config)
        telling = {name for name in telling if name not in usual or usual[name] != getattr(config, name, None)}
    return sorted(telling - {"strategy", "order"} - idle_settings(config).keys())


def _telling_origin(run: Run, everyone: Sequence[Run]) -> dict[str, str]:
    """The run's feature file and the run that it went on from, where those tell it from the others."""
    config = run.config
    alike = [_origin(other) for other in everyone if bool(other.config.from_) == bool(config.from_)]
    found = {}
    if len({origin["features"] for origin in alike}) > 1:
        found["features"] = Path(config.features).name
    if config.from_:
        several = len({origin["from_"] for origin in alike}) > 1
        found["from_"] = Path(config.from_).name if several else "an earlier run"
    return found


def shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def check_comparable(runs: Sequence[Run]) -> None:
    first = runs[0]
    for run in runs[1:]:
        if sorted(run.tasks) != sorted(first.tasks):
            raise UserError(
                f"cannot compare runs on different tasks: {first.folder.path} has {first.tasks}, "
                f"{run.folder.path} has {run.tasks}; report on each alone"
            )
        for task in run.tasks:
            if run.data["tasks"][task]["fingerprint"] != first.data["tasks"][task]["fingerprint"]:
                raise UserError(
                    f"cannot compare runs on different tasks: {task!r} has other images or captions "
                    f"in {run.folder.path} than in {first.folder.path}"
                )


def older_scores_note(groups: Sequence[Group]) -> str:
    """For a table of scores whose captions no run stores, so that they cannot be scored again."""
    older = [group.label for group in groups if any(run.has_older_scores for run in group.runs)]
    return f" Do not compare these with the others, as an older scorer made them: {'; '.join(older)}." if older else ""


def overview(groups: Sequence[Group]) -> Table:
    """One row a method: means over the tasks."""
    measures: dict[str, Callable[[Run], Any]] = {
        "BLEU-4 right after": lambda run: np.mean(run.fresh("Bleu_4")),
        "BLEU-4 at the end": lambda run: np.mean(run.final("Bleu_4")),
        "CIDEr right after": lambda run: np.mean(run.fresh("CIDEr")),
        "CIDEr at the end": lambda run: np.mean(run.final("CIDEr")),
    }
    rows = [
        [group.label, str(len({run.config.seed for run in group.runs}))]
        + [cell for measure in measures.values() for cell in group.cells(measure)]
        + group.cells(lambda run: [mean(run.points_lost()), mean(run.forgetting())], digits=1)
        for group in groups
    ]
    note = (
        "Test scores right after each task was learned and after the last. Points lost are 100 × the fall in BLEU-4, "
        "on all tasks but the last, and forgetting is that fall in % of each task's score. "
        "± is the standard deviation over seeds."
    )
    if any("–" in row[2:-2] for row in rows):
        note += " A dash: some task's data was not at hand."
    header = ["method", "seeds", *measures, "points lost", "forgetting %"]
    best = dict.fromkeys(measures, "highest") | dict.fromkeys(["points lost", "forgetting %"], "lowest")
    return Table("table_overview", "Mean over the tasks", header, rows, note, best)


def task_by_task(run: Run, name: str = "", title: str = "") -> Table:
    rows = [
        [f"after {after}", *map(number, with_mean(scores))]
        for after, scores in zip(run.results["after"], run.matrix("Bleu_4"), strict=True)
    ]
    if len(rows) > 1:
        for label, lost in (("points lost", run.points_lost()), ("forgetting %", run.forgetting())):
            rows.append([label, *(number(value, digits=1) for value in with_mean(lost, mean))])
    rows.append(["final CIDEr", *map(number, with_mean(run.final("CIDEr")))])
    if len(run.tasks) > 1:
        rows.append(["final CIDEr, task guessed", *map(number, with_mean(run.final("CIDEr", "test_auto")))])
        right = 100 * np.array(run.results["guessed_right"][-1], float)
        rows.append(["guessed right %", *(number(value, digits=1) for value in with_mean(right))])
    return Table(name, title, ["test BLEU-4", *run.tasks, "mean"], rows)


def run_summary(run: Run) -> str:
    """What a run prints when it ends."""
    lines = [task_by_task(run).text()]
    for task, parts in run.results["tagger"].items():
        lines.append(
            f"tagger of {task}, on validation data: " + ", ".join(f"{k} {v:.3f}" for k, v in parts["val"].items())
        )
    return "\n".join([*lines, f"run folder: {run.folder.path}"])
