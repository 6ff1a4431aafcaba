"""Runs grouped over their seeds, and labelled by what tells the groups apart."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from config import METHODS, PRESETS, Config, defaults_for, method_of, unread_settings
from ratt_captioning.declaring import flag, shown
from ratt_captioning.errors import UserError
from ratt_captioning.files import digest
from ratt_captioning.reports.scores import Run, number, resampled, with_mean
from ratt_captioning.settings import idle_settings, settings_of, varied_settings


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
    place: int = 0  # among a report's groups, which gives it one colour in every figure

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
        times = np.vstack([np.ones(count), resampled("seeds", count)])
        each = [run.draws(measure) for run in sorted(self.runs, key=lambda run: run.config.seed)]
        return np.einsum("ds,sdt->dt", times, each) / count

    def cells(self, measure: Callable[[Run], Any], digits: int = 3) -> list[str]:
        """Mean ± standard deviation over the seeds, of each number that `measure` gives."""
        values = np.array([np.atleast_1d(measure(run)) for run in self.runs], float).T
        return [_with_spread(seeds, digits) for seeds in values]

    def score_cells(self, key: str) -> list[str]:
        """Final test scores per task, then their mean. A single run gets a 95% bootstrap interval."""
        if key == "METEOR":
            return self.cells(lambda run: with_mean(run.meteor.scores))
        cells = self.cells(lambda run: with_mean(run.final(key)))
        if len(self.runs) > 1 or key not in ("Bleu_4", "CIDEr"):
            return cells
        low, high = np.percentile(with_mean(self.first.bootstrap(key)), [2.5, 97.5], axis=0)
        return [c if np.isnan(a) else f"{c} [{a:.3f}, {b:.3f}]" for c, a, b in zip(cells, low, high, strict=True)]


SPREAD = "± is the standard deviation over seeds. Brackets hold a single run's 95% bootstrap interval over test images."


def colours_of(groups: Iterable[Group]) -> dict[str, int]:
    return {group.label: group.place for group in groups}


def without_meteor(groups: Iterable[Group]) -> str:
    """A sentence on why some runs have no METEOR; empty if they have."""
    why = next((run.meteor.obstacle for group in groups for run in group.runs if run.meteor.obstacle), "")
    return why and f"METEOR is left out: {why}."


def method_name(config: Config) -> str:
    if config.strategy == "ratt" and config.masks == "hard":
        return "RATT hard (ours)"
    name = method_of(config.strategy).label
    return f"{name} (ours)" if method_of(config.strategy).ours else name + recipe_note(config.recipe)


def recipe_note(recipe: str) -> str:
    return " (authors' recipe)" if recipe == "authors" else ""


def _origin(run: Run) -> dict[str, str]:
    """What tells runs apart besides their settings: by content, as the files may have moved or changed."""
    begun = run.folder.read("run.json")["data"]
    results = run.results
    return {
        "features": digest(sorted(zip(begun.get("tasks", []), begun.get("features", []), strict=False))),
        "from_": results["lineage"] or run.config.from_,
        "members": digest(results["members"], results["differing"]),
    }


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Runs that differ in seed or task order alone. A label is the method, and whatever tells it from the others."""
    by_key: dict[str, Group] = {}
    for run in runs:
        key = digest(run.experiment | {"order": ""}, _origin(run))
        group = by_key.setdefault(key, Group([], place=len(by_key)))
        if twin := [r for r in group.runs if (r.config.seed, r.tasks) == (run.config.seed, run.tasks)]:
            raise UserError(f"{twin[0].folder.path} and {run.folder.path} have the same settings and seed; name one")
        group.runs.append(run)
    groups = list(by_key.values())
    for group in groups:
        if len({run.folder.read("run.json")["code"] for run in group.runs} - {None}) > 1:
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
    if run.config.strategy not in METHODS:
        return run.results["method"]["label"]
    return method_name(run.config)


def _details(run: Run, everyone: Sequence[Run]) -> dict[str, str]:
    """The parts of a run's label after its method, by setting."""
    values = settings_of(run.config)
    found = {name: shown(values.get(name)) for name in _telling_settings(run.config, everyone)}
    for name, members_values in run.results["differing"].items():
        found[name] = " + ".join(members_values)
    found |= _telling_origin(run, everyone)
    details = {name: f"{flag(name).removeprefix('--')} {value}" for name, value in found.items() if value}
    if run.results["members"] > 1:
        details["members"] = f"ensemble of {run.results['members']}"
    return details


def _telling_settings(config: Config, everyone: Sequence[Run]) -> list[str]:
    """A common setting tells if any runs of one recipe differ in it; a method's own, if runs of that method do."""
    same_recipe = [run.experiment for run in everyone if run.config.recipe == config.recipe]
    same_method = [run.experiment for run in everyone if method_name(run.config) == method_name(config)]
    same_network = [other for other in same_method if other["decoder"] == config.decoder]
    added = {name for run in everyone for name, _ in run.config.added}
    telling = set(varied_settings(same_recipe)) - unread_settings("ft") - added
    telling |= set(varied_settings(same_method)) - added
    telling |= set(varied_settings(same_network))
    if "preset" in telling:  # it stands for its values
        usual = settings_of(Config()) | defaults_for(config)
        by_preset = {name for values in PRESETS.values() for name in values} | {"lambda_"}
        telling -= {name for name in by_preset if usual[name] == getattr(config, name)}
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


def check_comparable(runs: Sequence[Run]) -> None:
    first = runs[0]
    without_unk = [run for run in runs if not run.config.unk]
    if without_unk and (with_unk := [run for run in runs if run.config.unk and run.wrote_unk()]):
        raise UserError(
            f"cannot compare scores that were decoded under two rules: {with_unk[0].folder.path} wrote <unk>, and "
            f"{without_unk[0].folder.path} may not; report on each alone, or train that one with --unk"
        )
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
