"""Run folders read back, grouped over seeds, and reduced to numbers with their spread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from config import PATHS, Config, differences, flag, unread_settings
from evaluate import References, bleu, meteor, words
from files import UserError, read_json
from page import Table
from runs import RunFolder

NAMES = {"ft": "FT", "ewc": "EWC", "lwf": "LwF", "ratt": "RATT", "joint": "Joint", "ratt+": "RATT+", "replay": "Replay"}
BOOTSTRAP_DRAWS = 1000


class Run:
    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        self.results = self.folder.results()
        self.config = Config.from_saved(self.results["config"])
        self.tasks: list[str] = self.results["tasks"]

    @cached_property
    def data(self) -> dict[str, Any]:
        return self.folder.read("data.json")

    def test_images(self, task: str) -> list[dict[str, Any]]:
        return self.data["tasks"][task]["test"]

    def matrix(self, key: str, part: str = "test") -> np.ndarray:
        """[after task i, on task j]; NaN where a task's data was not at hand."""
        return np.array(self.results[part][key], float)

    def final(self, key: str, part: str = "test") -> np.ndarray:
        return self.matrix(key, part)[-1]

    def fresh(self, key: str, part: str = "test") -> np.ndarray:
        """Each task's score right after it was learned."""
        matrix = self.matrix(key, part)
        return matrix.diagonal() if len(matrix) > 1 else matrix[0]

    def forgetting(self) -> np.ndarray:
        """In percent, per task. Undefined for the last task, for joint training, and for a score of 0."""
        lost = 100 - percent(self.final("Bleu_4"), self.fresh("Bleu_4"))
        lost[len(self.results["after"]) - 1 :] = np.nan
        return lost

    def captions(self, task: str, after: str | None = None) -> list[str]:
        """In the order of `test_images`; by default after the last task. Empty if the task was not at hand."""
        path = self.folder.captions_file(after or self.results["after"][-1], task)
        return [entry["caption"] for entry in read_json(path)] if path.exists() else []

    @cached_property
    def per_image(self) -> list[tuple[np.ndarray, np.ndarray] | None]:
        """For each task, the BLEU counts and the CIDEr of each final test caption."""
        found: list[tuple[np.ndarray, np.ndarray] | None] = []
        for task in self.tasks:
            results = [words(caption) for caption in self.captions(task)]
            references = References.of([image["captions"] for image in self.test_images(task)])
            found.append((references.bleu_counts(results), references.cider(results)) if results else None)
        return found

    @cached_property
    def meteor(self) -> np.ndarray:
        scores = []
        for task in self.tasks:
            references = [[words(c) for c in image["captions"]] for image in self.test_images(task)]
            results = [words(caption) for caption in self.captions(task)]
            scores.append(meteor(references, results) if results else np.nan)
        return np.array(scores)

    def bootstrap(self, key: str) -> np.ndarray:
        """(draws, tasks) final test scores, with each task's images drawn again with replacement."""
        rng, draws = np.random.default_rng(0), np.full((BOOTSTRAP_DRAWS, len(self.tasks)), np.nan)
        for task, scored in enumerate(self.per_image):
            if scored:
                counts, cider = scored
                for draw in draws:
                    images = rng.integers(len(cider), size=len(cider))
                    draw[task] = cider[images].mean() if key == "CIDEr" else bleu(counts[images])[int(key[-1]) - 1]
        return draws


def mean(values: np.ndarray) -> np.ndarray:
    """Over the last axis, of the values that are there: forgetting has none for the last task."""
    count = np.isfinite(values).sum(-1)
    return np.nansum(values, -1) / np.where(count, count, np.nan)


def percent(score: np.ndarray | float, of: np.ndarray | float) -> np.ndarray:
    """Undefined where `of` is printed as 0. BLEU is smoothed, so with no match it is tiny but never 0."""
    return 100 * (score / np.where(of >= 0.0005, of, np.nan))


def with_mean(values: np.ndarray, average: Callable[[np.ndarray], Any] | None = None) -> np.ndarray:
    """Append the mean over the tasks. If one was not scored there is none, since it would compare with nothing."""
    return np.concatenate([values, np.asarray(average(values) if average else values.mean(-1))[..., None]], -1)


def number(value: float, digits: int = 3) -> str:
    return "–" if np.isnan(value) else f"{round(float(value), digits) + 0.0:.{digits}f}"


@dataclass
class Group:
    """Runs that differ in their seed alone."""

    runs: list[Run]
    label: str = ""

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def config(self) -> Config:
        return self.first.config

    def average(self, measure: Callable[[Run], Any]) -> np.ndarray:
        return np.mean([measure(run) for run in self.runs], 0)

    def cells(self, measure: Callable[[Run], Any], digits: int = 3) -> list[str]:
        """Mean ± standard deviation over the seeds, of each number that `measure` gives."""
        values = np.array([np.atleast_1d(measure(run)) for run in self.runs], float).T
        return [
            number(v.mean(), digits) + (f" ± {v.std(ddof=1):.{digits}f}" if len(v) > 1 and np.isfinite(v).all() else "")
            for v in values
        ]

    def score_cells(self, key: str) -> list[str]:
        """Final test scores per task, then their mean. A single run gets a 95% bootstrap interval."""
        if key == "METEOR":
            return self.cells(lambda run: with_mean(run.meteor))
        cells = self.cells(lambda run: with_mean(run.final(key)))
        if len(self.runs) > 1 or key not in ("Bleu_4", "CIDEr"):
            return cells
        low, high = np.percentile(with_mean(self.first.bootstrap(key)), [2.5, 97.5], axis=0)
        return [c if np.isnan(a) else f"{c} [{a:.3f}, {b:.3f}]" for c, a, b in zip(cells, low, high, strict=True)]


SPREAD = "± is the standard deviation over seeds; [ , ] is a single run's 95% bootstrap interval over test images."


def method_name(config: Config) -> str:
    name = NAMES.get(config.strategy, config.strategy)
    if config.strategy == "ratt" and config.masks == "hard":
        return "RATT hard (ours)"
    return name + " (ours)" * (config.strategy in ("ratt+", "replay"))


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Each group's label is its method, and whichever settings tell it from the others."""
    groups: dict[object, Group] = {}
    for run in runs:
        settings = replace(run.config, seed=0, device="auto", **dict.fromkeys(PATHS, ""))  # type: ignore[arg-type]
        group = groups.setdefault(
            (settings, run.results["members"], run.results["after"][0], bool(run.config.from_)), Group([])
        )
        if twin := [other for other in group.runs if other.config.seed == run.config.seed]:
            raise UserError(f"{twin[0].folder.path} and {run.folder.path} have the same settings and seed; name one")
        group.runs.append(run)
    for group in groups.values():
        config, name = group.config, method_name(group.config)
        rivals = [other.config for other in groups.values() if method_name(other.config) == name]
        varied = {setting for rival in rivals for setting in differences(config, rival)}
        varied -= {"seed", "device", *PATHS, *unread_settings(config.strategy)}
        varied -= {"first_epochs"} if "epochs" in varied else set()
        details = [f"{flag(setting)[2:]} {shown(getattr(config, setting))}" for setting in sorted(varied)]
        details += ["with tasks added later"] * bool(config.from_) + ["ensemble"] * (group.first.results["members"] > 1)
        group.label = ", ".join([name, *details])
    return list(groups.values())


def shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def check_comparable(runs: Sequence[Run]) -> None:
    first = runs[0]
    for run in runs[1:]:
        if run.tasks != first.tasks:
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


def overview(groups: Sequence[Group]) -> Table:
    """One row a method: means over the tasks."""
    measures: dict[str, Callable[[Run], Any]] = {
        "BLEU-4 right after": lambda run: np.mean(run.fresh("Bleu_4")),
        "BLEU-4 at the end": lambda run: np.mean(run.final("Bleu_4")),
        "CIDEr right after": lambda run: np.mean(run.fresh("CIDEr")),
        "CIDEr at the end": lambda run: np.mean(run.final("CIDEr")),
    }
    rows = [
        [group.label, str(len(group.runs))]
        + [cell for measure in measures.values() for cell in group.cells(measure)]
        + group.cells(lambda run: mean(run.forgetting()), 1)
        for group in groups
    ]
    note = "Test scores right after each task was learned and after the last. ± is the standard deviation over seeds."
    note += " A dash: some task's data was not at hand." * any("–" in row[2:-1] for row in rows)
    return Table("table_overview", "Mean over the tasks", ["method", "seeds", *measures, "forgetting %"], rows, note)


def task_by_task(run: Run, name: str = "", title: str = "") -> Table:
    rows = [
        [f"after {after}", *map(number, with_mean(scores))]
        for after, scores in zip(run.results["after"], run.matrix("Bleu_4"), strict=True)
    ]
    if len(rows) > 1:
        rows.append(["forgetting %", *(number(value, 1) for value in with_mean(run.forgetting(), mean))])
    rows.append(["final CIDEr", *map(number, with_mean(run.final("CIDEr")))])
    if len(run.tasks) > 1:
        rows.append(["final CIDEr, task guessed", *map(number, with_mean(run.final("CIDEr", "test_auto")))])
        right = 100 * np.array(run.results["guessed_right"][-1], float)
        rows.append(["guessed right %", *(number(value, 1) for value in with_mean(right))])
    return Table(name, title, ["test BLEU-4", *run.tasks, "mean"], rows)


def run_summary(run: Run) -> str:
    """What a run prints when it ends."""
    lines = [task_by_task(run).text()]
    for task, parts in run.results["tagger"].items():
        lines.append(
            f"tagger of {task}, on validation data: " + ", ".join(f"{k} {v:.3f}" for k, v in parts["val"].items())
        )
    return "\n".join([*lines, f"run folder: {run.folder.path}"])
