"""Runs grouped over their seeds, and labelled by what tells the groups apart."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from base import UserError, digest, say
from config import METHODS, PRESETS, decoder_of, flag, method_of
from data import facts_of
from ratt_captioning.reports.scores import Run, number, resampled, sketches_agree, with_mean
from ratt_captioning.settings import Config, idle_settings, shown, unread_settings, varied_settings

_OF_FINAL_CAPTIONS: dict[str, Callable[[Run], np.ndarray]] = {  # the scores that results.json does not hold
    "METEOR": lambda run: run.meteor.scores,
    "METEOR_paper": lambda run: run.authors_meteor.scores,
    "CIDEr_paper": lambda run: run.authors_cider,
}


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

    @property
    def with_captions(self) -> Run | None:
        """The run whose captions stand as examples. A record of a user's own data has none."""
        return next((run for run in self.runs if any(run.examples.values())), None)

    def average(self, measure: Callable[[Run], Any]) -> np.ndarray:
        return np.mean([measure(run) for run in self.runs], 0)

    def draws(self, measure: str) -> np.ndarray:
        return self.over_seeds(lambda run: run.draws(measure))

    def over_seeds(self, draws_of: Callable[[Run], np.ndarray]) -> np.ndarray:
        """Some draws such as `Run.draws`, averaged over the seeds, which are drawn again too."""
        count = len(self.runs)
        times = np.vstack([np.ones(count), resampled("seeds", count)])
        each = [draws_of(run) for run in sorted(self.runs, key=lambda run: run.config.seed)]
        return np.einsum("ds,sdt->dt", times, each) / count

    def cells(self, measure: Callable[[Run], Any], digits: int = 3) -> list[str]:
        """Mean ± standard deviation over the seeds, of each number that `measure` gives."""
        values = np.array([np.atleast_1d(measure(run)) for run in self.runs], float).T
        return [_with_spread(seeds, digits) for seeds in values]

    def score_cells(self, key: str) -> list[str]:
        """Final test scores per task, then their mean. A single run gets a 95% bootstrap interval."""
        if key in _OF_FINAL_CAPTIONS:
            return self.cells(lambda run: with_mean(_OF_FINAL_CAPTIONS[key](run)))
        cells = self.cells(lambda run: with_mean(run.final(key)))
        if len(self.runs) > 1 or key not in ("Bleu_4", "CIDEr"):
            return cells
        low, high = np.percentile(with_mean(self.first.bootstrap(key)), [2.5, 97.5], axis=0)
        return [c if np.isnan(a) else f"{c} [{a:.3f}, {b:.3f}]" for c, a, b in zip(cells, low, high, strict=True)]


SPREAD = "± is the standard deviation over seeds. Brackets hold a single run's 95% bootstrap interval over test images."


def colours_of(groups: Iterable[Group]) -> dict[str, int]:
    return {group.label: group.place for group in groups}


def without_meteor(groups: Iterable[Group], as_authors: bool = False) -> str:
    """A sentence on why some runs have no METEOR; empty if they have."""
    found = (run.authors_meteor if as_authors else run.meteor for group in groups for run in group.runs)
    why = next((meteor.obstacle for meteor in found if meteor.obstacle), "")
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
    return {
        "captions": digest(_fingerprints(run)),
        "edits": run.origin["edits"],
        "features": run.origin["features"],
        "from_": run.origin["earlier_run"],
        "members": digest(run.results["members"], run.differing),
    }


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Runs that differ in seed or task order alone. A label is the method, and whatever tells it from the others."""
    by_key: dict[str, Group] = {}
    for run in runs:
        key = digest(run.experiment | {"order": ""}, _origin(run))
        group = by_key.setdefault(key, Group([], place=len(by_key)))
        if twin := [r for r in group.runs if (r.config.seed, r.tasks) == (run.config.seed, run.tasks)]:
            raise UserError(f"{twin[0].path} and {run.path} have the same settings and seed; name one")
        group.runs.append(run)
    groups = list(by_key.values())
    for group in groups:
        if len({run.origin["code"] for run in group.runs} - {None}) > 1:
            raise UserError(f"the seeds of {group.first.path} were made with different code; train them again")
        group.details = _details(group.first, [other.first for other in groups])
        group.label = ", ".join([_method_label(group.first), *group.details.values()])
    counts = Counter(group.label for group in groups)
    for group in groups:
        if counts[group.label] > 1:
            group.label += f" ({group.first.path.parent.name}/{group.first.name})"
    return groups


def _method_label(run: Run) -> str:
    """A run of a user's strategy has its label with it, for reports made without that strategy's file."""
    if run.config.strategy not in METHODS:
        return run.results["method"]["label"]
    return method_name(run.config)


def _details(run: Run, everyone: Sequence[Run]) -> dict[str, str]:
    """The parts of a run's label after its method, by setting."""
    found = {name: shown(run.settings.get(name)) for name in _telling_settings(run, everyone)}
    for name, members_values in run.differing.items():
        found[name] = " + ".join(members_values)
    found |= _telling_origin(run, everyone)
    details = {name: f"{flag(name).removeprefix('--')} {value}" for name, value in found.items() if value}
    if run.results["members"] > 1:
        details["members"] = f"ensemble of {run.results['members']}"
    if run.config.dataset == "table" and (aids := _aids(run)):
        details["aids"] = f"with {' and '.join(aids)}"
    return details


def _aids(run: Run) -> list[str]:
    """What a run keeps for each task that a method's name does not promise."""
    keeps_data = run.config.neighbours or "memory" not in run.unread
    return ["taggers"] * bool(run.results["tagger"]) + ["stored data"] * bool(keeps_data)


def _telling_settings(one: Run, everyone: Sequence[Run]) -> list[str]:
    """A common setting tells if any runs of one recipe differ in it; a method's own, if runs of that method do."""
    config = one.config
    same_recipe = [run.experiment for run in everyone if run.config.recipe == config.recipe]
    same_method = [run.experiment for run in everyone if method_name(run.config) == method_name(config)]
    same_network = [other for other in same_method if other["decoder"] == config.decoder]
    added = {name for run in everyone for name, _ in run.config.added}
    telling = set(varied_settings(same_recipe)) - unread_settings("ft") - added
    telling |= set(varied_settings(same_method)) - added
    telling |= set(varied_settings(same_network))
    if "preset" in telling:  # it stands for its values
        usual = one.defaults()
        by_preset = {name for values in PRESETS.values() for name in values} | {"lambda_"}
        telling -= {name for name in by_preset if usual[name] == getattr(config, name)}
    if "decoder" in telling:  # and so does a decoder that has defaults of its own
        usual = one.defaults()
        by_decoder = {name for run in everyone for name in decoder_of(run.config.decoder).defaults} & usual.keys()
        telling -= {name for name in by_decoder if usual[name] == one.settings[name]}
    return sorted(telling - {"strategy", "order"} - idle_settings(config).keys())


def _telling_origin(run: Run, everyone: Sequence[Run]) -> dict[str, str]:
    """The run's feature file, its edits to our code and the run that it went on from, where those tell it apart."""
    config = run.config
    alike = [_origin(other) for other in everyone if bool(other.config.from_) == bool(config.from_)]
    found = {}
    if len({origin["features"] for origin in alike}) > 1:
        found["features"] = Path(config.features).name
    if len({other.origin["edits"] for other in everyone}) > 1:
        found["edited"] = textwrap.shorten(run.origin["edits"], width=80, placeholder=" …")
    if config.from_:
        several = len({origin["from_"] for origin in alike}) > 1
        found["from_"] = Path(config.from_).name if several else "an earlier run"
    return found


def check_comparable(runs: Sequence[Run]) -> None:
    first = runs[0]
    without_unk = [run for run in runs if not run.config.unk]
    if without_unk and (with_unk := [run for run in runs if run.config.unk and run.wrote_unk]):
        raise UserError(
            f"cannot compare scores that were decoded under two rules: {with_unk[0].path} wrote <unk>, and "
            f"{without_unk[0].path} may not; report on each alone, or train that one with --unk"
        )
    for run in runs[1:]:
        if sorted(run.tasks) != sorted(first.tasks):
            raise UserError(
                f"cannot compare runs on different tasks: {first.path} has {first.tasks}, "
                f"{run.path} has {run.tasks}; report on each alone"
            )
        other = [task for task in run.tasks if _fingerprints(run)[task] != _fingerprints(first)[task]]
        if other and not _has_a_copy_of_the_data(run, first):
            raise UserError(
                f"cannot compare runs on different tasks: {other[0]!r} has other images or captions "
                f"in {run.path} than in {first.path}"
            )
    if any(_fingerprints(run) != _fingerprints(first) for run in runs):
        say("note: the runs have the same test images, but their copies of the dataset differ in some captions")


def _fingerprints(run: Run) -> dict[str, str]:
    return {task: run.data["tasks"][task]["fingerprint"] for task in run.tasks}


def _has_a_copy_of_the_data(run: Run, other: Run) -> bool:
    """Copies of a public dataset differ in their captions' order and case, and in a few captions."""
    is_public = run.config.dataset == other.config.dataset and bool(facts_of(run.config.dataset).page)
    same_images = run.image_counts == other.image_counts and run.test_set["checksum"] == other.test_set["checksum"]
    return is_public and same_images and sketches_agree(run.test_set["sketch"], other.test_set["sketch"])
