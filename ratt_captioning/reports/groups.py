"""Runs grouped over their seeds, and labelled by what tells the groups apart."""

import textwrap
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from base import UserError, digest, say, seed_for
from config import METHODS, PRESETS, decoder_of, flag, method_of
from data import facts_of
from ratt_captioning.reports.scores import BOOTSTRAP_DRAWS, NAMES, Run, mean, number, with_mean
from ratt_captioning.settings import Config, idle_settings, shareable, shown, unread_settings, varied_settings

SPREAD = "± is the standard deviation over seeds."
_ENOUGH = 4  # degrees of freedom, from which on the runs at hand can do without `Group.usual_spread`


@dataclass(eq=False)
class Group:
    """Runs that differ in their seed or their order of tasks alone."""

    runs: list[Run]
    label: str = ""
    details: dict[str, str] = field(default_factory=dict)  # the label's parts after the method, by setting
    named: bool = False  # by the user, with --label
    remark: str = ""  # for the table of all methods
    peers: list["Group"] = field(default_factory=list, repr=False)  # all the rows of its report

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

    @property
    def validation(self) -> np.ndarray:
        return self.average(lambda run: run.matrix(run.main_key, "val"))

    @property
    def has_learned(self) -> bool:
        return all(run.has_learned for run in self.runs)

    @property
    def orders(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(tuple(run.tasks) for run in self.runs))

    @property
    def usual_spread(self) -> float:
        """Between seeds, as a share of what is at stake: that of results/coco-third or results/small, rounded up."""
        return 0.10 if self.config.preset == "paper" else 0.04

    def on(self, orders: Container[tuple[str, ...]]) -> "Group":
        return replace(self, runs=[run for run in self.runs if tuple(run.tasks) in orders])

    def draws(self, measure: str) -> np.ndarray:
        """`Run.draws`, averaged over the runs, and in each draw moved as other seeds might have moved that average.

        A few seeds may agree by chance, so their spread counts as at least that of all the report's rows together.
        """
        own, _ = seed_spread([self], measure)
        pooled, freedom = seed_spread(self.peers or [self], measure)
        spread = max(own, pooled, self.usual_spread if freedom < _ENOUGH else 0)
        who = self.first.experiment, _origin(self.first), sorted(run.config.seed for run in self.runs)
        luck = np.random.default_rng(seed_for("seeds", who)).standard_t(max(freedom, _ENOUGH), 1 + BOOTSTRAP_DRAWS)
        luck[0] = 0  # the value as measured
        each = []
        for rows in (self.on([order]) for order in self.orders):
            error = spread * np.nan_to_num(rows.average(lambda run: run.at_stake(measure))) / len(self.runs) ** 0.5
            each.append(rows.average(lambda run: run.draws(measure)) + luck[:, None] * error)
        return np.mean(each, 0)

    def cells(self, measure: Callable[[Run], Any], digits: int = 3) -> list[str]:
        """Mean ± standard deviation over the seeds, of each number that `measure` gives."""
        values = np.array([np.atleast_1d(measure(run)) for run in self.runs], float).T
        has_spread = np.isfinite(values).all(1) & (len(self.runs) > 1)
        spreads = [f" ± {own.std(ddof=1):.{digits}f}" if has_spread[i] else "" for i, own in enumerate(values)]
        return [number(own.mean(), digits) + spread for own, spread in zip(values, spreads, strict=True)]

    def score_cells(self, key: str) -> list[str]:
        """Final test scores per task, then their mean. A single run gets a 95% bootstrap interval."""
        if len(self.runs) == 1 and key in NAMES:
            return list(map(with_interval, with_mean(self.draws(key)).T))
        return self.cells(lambda run: with_mean(run.final(key)))


def seed_spread(groups: Sequence[Group], measure: str) -> tuple[float, int]:
    """The standard deviation over seeds in one order, as a share of what is at stake, and its degrees of freedom."""
    squares = stakes = 0.0
    freedom = 0
    for seeds in (group.on([order]).runs for group in groups for order in group.orders):
        stake = np.mean([mean(run.at_stake(measure)) for run in seeds])
        if len(seeds) > 1 and stake > 0:
            squares += len(seeds) * float(np.var([mean(run.draws(measure)[0]) for run in seeds]))
            stakes += (len(seeds) - 1) * stake**2
            freedom += len(seeds) - 1
    return (float(np.nan_to_num(squares / stakes)) ** 0.5 if freedom else 0.0), freedom


def intervals_note(groups: Sequence[Group]) -> str:
    _, freedom = seed_spread(groups[0].peers or groups, "CIDEr")
    shares = " or ".join(f"{share:.0%}" for share in sorted({group.usual_spread for group in groups}))
    figure = f"{shares} of a score, as measured on our records"
    source = "that of the rows that have several" + (f", or {figure}" if freedom < _ENOUGH else "")
    covers = "A 95% interval in brackets allows for the choice of test images, which are paired, and for seeds."
    return f"{covers} With one seed, the spread over seeds is {source if freedom else figure}."


def gap(one: Group, other: Group, measure: str) -> np.ndarray:
    """The draws of one group's mean over the tasks minus another's, on the orders of tasks that both have."""
    shared = set(one.orders) & set(other.orders)
    pair = one.on(shared), other.on(shared)
    if not shared or not all(np.isfinite(run.final("Bleu_4")).all() for group in pair for run in group.runs):
        return np.full(1 + BOOTSTRAP_DRAWS, np.nan)  # a mean over some of the tasks would compare with nothing
    return mean(pair[0].draws(measure)) - mean(pair[1].draws(measure))


def with_interval(draws: np.ndarray, digits: int = 3) -> str:
    """A number as measured, and the 95% interval of its further draws."""
    if np.isnan(draws).mean() > 0.025:
        return number(draws[0], digits)
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    return f"{number(draws[0], digits)} [{number(low, digits)}, {number(high, digits)}]"


def without_meteor(groups: Iterable[Group], as_authors: bool = False) -> str:
    """A sentence on why some runs have no METEOR; empty if they have."""
    found = (run.authors_meteor if as_authors else run.meteor for group in groups for run in group.runs)
    why = next((meteor["obstacle"] for meteor in found if meteor["obstacle"]), "")
    return why and f"METEOR is left out: {why}."


def method_name(config: Config) -> str:
    """The published RATT has soft masks, and ours hard ones."""
    method = method_of(config.strategy)
    name = f"{method.label} {config.masks}" if config.strategy == "ratt" else method.label
    return f"{name} (ours)" if method.ours or name == "RATT hard" else name + recipe_note(config.recipe)


def recipe_note(recipe: str) -> str:
    return " (authors' recipe)" if recipe == "authors" else ""


def _origin(run: Run) -> dict[str, str]:
    """What tells runs apart besides their settings: by content, as the files may have moved or changed."""
    return {
        "captions": digest(_fingerprints(run)),
        "edits": run.origin["edits"],
        "features": run.origin["features"],
        "from_": run.origin["earlier_run"],
        "members": digest(run.results["members"], shareable(run.results["differing"])),
    }


def group_runs(runs: Sequence[Run], labels: Mapping[Path, str] = {}) -> list[Group]:
    """Runs that differ in seed or task order alone, unless their `labels` differ too. One label names them all.

    Any other label is the method, and whatever tells it from the others.
    """
    keys = [digest(run.experiment | {"order": ""}, _origin(run)) for run in runs]
    by_key: dict[tuple[str, str], Group] = {}
    for run, key in zip(runs, keys, strict=True):
        given = {labels.get(one.path, "") for one, its in zip(runs, keys, strict=True) if its == key} - {""}
        label = given.pop() if len(given) == 1 else labels.get(run.path, "")
        group = by_key.setdefault((key, label), Group([], label, named=bool(label)))
        if twin := list(filter(run.is_twin, group.runs)):
            raise UserError(f"{twin[0].path} and {run.path} have the same settings and seed; name one")
        group.runs.append(run)
    groups = list(by_key.values())
    for group in groups:
        if len({run.origin["code"] for run in group.runs} - {None}) > 1:
            raise UserError(f"the seeds of {group.first.path} were made with different code; train them again")
        group.peers = groups
        group.details = _details(group.first, [other.first for other in groups])
        # A run of a user's strategy has its label with it, for reports made without that strategy's file.
        stored = group.first.results["method"]["label"]
        method = method_name(group.config) if group.config.strategy in METHODS else stored
        group.label = group.label or ", ".join([method, *group.details.values()])
    counts = Counter(group.label for group in groups)
    for group in (group for group in groups if counts[group.label] > 1):
        if group.named:
            raise UserError("--label gives two different methods one name; give each its own")
        group.label += f" ({group.first.path.parent.name}/{group.first.name})"
    return groups


def _details(run: Run, everyone: Sequence[Run]) -> dict[str, str]:
    found = {name: shown(run.settings.get(name)) for name in _telling_settings(run, everyone)}
    for name, members_values in shareable(run.results["differing"]).items():
        found[name] = " + ".join(members_values)
    found |= _telling_origin(run, everyone)
    details = {name: f"{flag(name).removeprefix('--')} {value}" for name, value in found.items() if value}
    if run.results["members"] > 1:
        details["members"] = f"ensemble of {run.results['members']}"
    keeps_data = run.config.neighbours or "memory" not in run.unread
    kept = {"taggers": "tags" in decoder_of(run.config.decoder).reads, "stored data": keeps_data}
    if run.config.dataset == "table" and (aids := [name for name in kept if kept[name]]):  # which no name promises
        details["aids"] = f"with {' and '.join(aids)}"
    return details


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
    stood_for: set[str] = set()  # a preset stands for its values, and so does a decoder that has defaults of its own
    if "preset" in telling:
        stood_for |= {name for values in PRESETS.values() for name in values} | {"lambda_"}
    if "decoder" in telling:
        stood_for |= {name for run in everyone for name in decoder_of(run.config.decoder).defaults}
    usual = one.defaults()
    telling -= {name for name in stood_for & usual.keys() if usual[name] == one.settings[name]}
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
        rest = f"{without_unk[0].path} may not; report on each alone, or train that one with --unk"
        raise UserError(f"scores were decoded under two rules: {with_unk[0].path} wrote <unk>, and {rest}")
    refusal = "cannot compare runs on different tasks"
    for run in runs[1:]:
        if sorted(run.tasks) != sorted(first.tasks):
            raise UserError(f"{refusal}: {first.path} has {first.tasks}, {run.path} has {run.tasks}")
        other = [task for task in run.tasks if _fingerprints(run)[task] != _fingerprints(first)[task]]
        # Copies of a public dataset differ in their captions' order and case, and in a few captions.
        is_public = run.config.dataset == first.config.dataset and facts_of(run.config.dataset).page
        same_images = run.image_counts == first.image_counts and run.test_set["checksum"] == first.test_set["checksum"]
        if other and not (is_public and same_images and run.has_captions_of(first.test_set["sketch"])):
            raise UserError(f"{refusal}: {other[0]!r} has other images or captions in {run.path} than in {first.path}")
    if any(_fingerprints(run) != _fingerprints(first) for run in runs):
        say("note: the runs have the same test images, but their copies of the dataset differ in some captions")


def _fingerprints(run: Run) -> dict[str, str]:
    return {task: run.data["tasks"][task]["fingerprint"] for task in run.tasks}
