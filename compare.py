"""Run folders read back, grouped over seeds, and reduced to numbers with their spread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from config import _METHODS, Config, _method, _varied, flag, unread_settings
from evaluate import References, _bleu, meteor, words
from files import UserError, digest, read_json, say, seed_for
from page import Table
from runs import RunFolder, _check_layout, _Data, _TestImage

NAMES = {name: method.label for name, method in _METHODS.items()}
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

    @cached_property
    def data(self) -> _Data:
        data = cast(_Data, self.folder.read("data.json"))
        if lacking := set(self.tasks) - data["tasks"].keys():
            raise UserError(f"{self.folder.path / 'data.json'} is damaged: it lacks task {min(lacking)!r}; restore it")
        return data

    def test_images(self, task: str) -> list[_TestImage]:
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
    def _earlier(self) -> np.ndarray:
        """1 for each task that others followed, NaN for the rest and where --from changed the decoding."""
        alike = self.results.get("decoded_alike", [True] * len(self.results["after"]))[:-1]
        return np.where(alike + [False] * (len(self.tasks) - len(alike)), 1, np.nan)

    def forgetting(self) -> np.ndarray:
        """In percent, per task. Undefined for the last task, for joint training, and for a score of 0."""
        return (100 - percent(self.final("Bleu_4"), self.fresh("Bleu_4"))) * self._earlier

    def captions(self, task: str, after: str | None = None) -> list[str]:
        """In the order of `test_images`; by default after the last task. Empty if the task was not at hand."""
        path = self.folder.captions_file(after or self.results["after"][-1], task)
        if not path.exists():
            return []
        _check_layout(entries := read_json(path), list[dict[str, Any]], path)
        captions = [entry["caption"] for entry in entries if isinstance(entry.get("caption"), str)]
        if len(captions) != len(self.test_images(task)):
            raise UserError(f"{path} is damaged: it lacks some captions; restore it")
        return captions

    def _scored(self, task: str, after: str | None = None) -> tuple[np.ndarray, np.ndarray] | None:
        results = [words(caption) for caption in self.captions(task, after)]
        references = _references(tuple(tuple(image["captions"]) for image in self.test_images(task)))
        return (references.bleu_counts(results), references.cider(results)) if results else None

    @cached_property
    def per_image(self) -> list[tuple[np.ndarray, np.ndarray] | None]:
        """For each task, the BLEU counts and the CIDEr of each final test caption."""
        return [self._scored(task) for task in self.tasks]

    @cached_property
    def meteor(self) -> np.ndarray:
        scores = np.full(len(self.tasks), np.nan)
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
            if scored := self._scored(task, task) if fresh else self.per_image[place]:
                (counts, cider), times = scored, _resampled(task, len(scored[1]))
                scores = times @ cider / len(cider) if key == "CIDEr" else _bleu(times @ counts)[:, int(key[-1]) - 1]
                draws[:, place] = scores
        return draws

    def _drawn(self, measure: str) -> np.ndarray:
        """(1 + draws, tasks) "BLEU-4" or "forgetting": as measured, then under the bootstrap."""
        if measure == "BLEU-4":
            return np.vstack([self.final("Bleu_4"), self.bootstrap("Bleu_4")])
        lost = 100 - percent(self.bootstrap("Bleu_4"), self.bootstrap("Bleu_4", fresh=True))
        return np.vstack([self.forgetting(), lost * self._earlier])


def _figures(run: Run) -> dict[str, float]:
    """The three that sum a run up."""
    lost = float(mean(run.forgetting()))
    return {"BLEU-4": run.final("Bleu_4").mean(), "CIDEr": run.final("CIDEr").mean(), "forgetting %": lost}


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
    _details: dict[str, str] = field(default_factory=dict)  # the label's parts after the method, by setting

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def config(self) -> Config:
        return self.first.config

    def average(self, measure: Callable[[Run], Any]) -> np.ndarray:
        return np.mean([measure(run) for run in self.runs], 0)

    def _drawn(self, measure: str) -> np.ndarray:
        """`Run._drawn`, averaged over the seeds, which are drawn again too."""
        count = len(self.runs)
        times = np.vstack([np.ones(count), _resampled("seeds", count)])
        each = [run._drawn(measure) for run in sorted(self.runs, key=lambda run: run.config.seed)]
        return np.einsum("ds,sdt->dt", times, each) / count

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
    if config.strategy == "ratt" and config.masks == "hard":
        return "RATT hard (ours)"
    method = _method(config.strategy)
    return method.label + " (ours)" * method.ours


def _origin(run: Run) -> dict[str, str]:
    """What tells runs apart besides their settings: by content, as the files may have moved or changed."""
    begun, results = run.folder.read("run.json")["data"], run.results
    return {
        "features": digest(sorted(zip(begun.get("tasks", []), begun.get("features", []), strict=False))),
        "from_": results.get("lineage") or run.config.from_,
        "members": digest(results["members"], results.get("differing", {})),
    }


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Runs that differ in seed or task order alone. A label is the method, and whatever tells it from the others."""
    by_key: dict[str, Group] = {}
    for run in runs:
        group = by_key.setdefault(digest(run.config._experiment() | {"order": ""}, _origin(run)), Group([]))
        if twin := [r for r in group.runs if (r.config.seed, r.tasks) == (run.config.seed, run.tasks)]:
            raise UserError(f"{twin[0].folder.path} and {run.folder.path} have the same settings and seed; name one")
        group.runs.append(run)
    groups = list(by_key.values())
    for group in groups:
        group._details = _details(group.first, [other.first for other in groups])
        stored = group.first.results.get("method") if group.config.strategy not in _METHODS else None
        group.label = ", ".join([stored["label"] if stored else method_name(group.config), *group._details.values()])
    for twins in [[g for g in groups if g.label == label] for label in {g.label for g in groups}]:
        for group in twins * (len(twins) > 1):
            group.label += f" ({group.first.folder.path.parent.name}/{group.first.folder.path.name})"
    return groups


def _details(run: Run, others: Sequence[Run]) -> dict[str, str]:
    config, values = run.config, run.config._values()
    rivals = [other.config for other in others if method_name(other.config) == method_name(config)]
    special = unread_settings("ft") | {name for other in others for name, _ in other.config._added}
    varied = {*_varied([other.config for other in others])} - special | {*_varied(rivals), *dict(config._added)}
    details = {name: shown(values.get(name)) for name in sorted(varied - {"strategy", "order"})}
    details |= {name: " + ".join(each) for name, each in run.results.get("differing", {}).items()}
    if len({_origin(other)["features"] for other in others if bool(other.config.from_) == bool(config.from_)}) > 1:
        details |= {"features": Path(config.features).name}
    if config.from_:
        several = len({_origin(other)["from_"] for other in others if other.config.from_}) > 1
        details |= {"from_": Path(config.from_).name if several else "an earlier run"}
    details = {name: f"{flag(name)[2:]} {value}" for name, value in details.items() if value}
    return details | ({"members": f"ensemble of {run.results['members']}"} if run.results["members"] > 1 else {})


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
