"""Planning a grid: from its flags to its runs and their folders. It trains nothing, and imports no torch."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from base import UserError, say
from config import DECODERS, METHODS, NotInRecipe, Values, flag
from evaluate import VISIBLE
from ratt_captioning import settings
from ratt_captioning.commands import flags as cli
from ratt_captioning.commands.flags import Parser, given, make_config, parsed, warn_if_idle
from ratt_captioning.reports.groups import method_name
from ratt_captioning.reports.scores import Run, mean
from ratt_captioning.settings import Config, idle_settings, settings_of, shareable, shown, tidied
from ratt_captioning.storage.folder import RunFolder, default_folder, run_name

ENSEMBLE = 5  # members


class Range(NamedTuple):
    """One --sweep."""

    setting: str
    values: list[Any]
    only: Values  # the sweep's other flags, which say which runs it is for


@dataclass
class Sweep:
    """One --run, with each combination of its swept settings."""

    ranges: list[Range]
    candidates: list[Config]
    seeds: int  # for the winner


@dataclass
class Plan:
    configs: list[Config] = field(default_factory=list)  # every run, once for each of its seeds
    ensembles: list[Config] = field(default_factory=list)  # the first member of each
    sweeps: list[Sweep] = field(default_factory=list)  # runs whose settings are still to be chosen

    def every_run(self) -> list[Config]:
        members = [member for first in self.ensembles for member in repeated(first, ENSEMBLE)]
        return self.configs + members + [candidate for sweep in self.sweeps for candidate in sweep.candidates]


class _Entry(NamedTuple):
    kind: str  # "run", "once" or "ensemble"
    own: Values  # the flags inside its quotes
    config: Config


def repeated(config: Config, times: int) -> list[Config]:
    return [replace(config, seed=config.seed + i) for i in range(times)]


def grid_parser() -> Parser:
    about = "Train a list of runs, and report on them. Other flags go to every run; a run's own flags win."
    parser = Parser("grid", about, usage="%(prog)s [RECORDS ...] --run 'FLAGS' [--run 'FLAGS' ...] [--seeds N]")
    parser.add_settings()
    parser.add_argument("records", nargs="*", type=Path, metavar="RECORDS", help="or runs, to report beside these")
    parser.add_list("--run", "'FLAGS'", "a run to do once per seed")
    parser.add_list("--sweep", "'--FLAG A,B,C'", "try these on the runs that read it; keep the best on validation data")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each --run")
    parser.add_argument("--only", default="", metavar="A,B", help="strategies or decoders to keep, such as ratt-soft")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time; 0 for as many as suit")
    parser.add_argument("--kind", choices=cli.REPORTS, default="scores", help="which report to write")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs and reports/")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their costs, and train none")
    parser.add_argument("--fresh", action="store_true", help="set the runs' folders aside, and start again")
    cli.add_report_flags(parser)

    for_targets = partial(parser.add_argument, help=argparse.SUPPRESS)  # only reproduce.sh gives these
    for_targets("--once", action="append", default=[])  # a run with the first seed only
    for_targets("--ensemble", action="append", default=[])  # a run to do five times, and then as an ensemble
    for_targets("--stored", type=Path)  # scores that the runs must come close to
    for_targets("--needs", default="")  # flags; the grid is left out if others contradict them
    for_targets("--shared", action="store_true")  # the flags go to several datasets, so one's paths are refused
    for_targets("--part", action="store_true")  # one of several grids, so it may be left with no run
    for_targets("--stage", choices=["plan", "set-aside", "train"])  # each for all of a target's grids, which share runs
    return parser


def make_plan(args: argparse.Namespace) -> Plan:
    if not (1 <= args.seeds <= 1000 and 0 <= args.jobs <= 1000 and args.run + args.once + args.ensemble):
        raise UserError("give at least one --run, 1 to 1000 --seeds, and up to 1000 --jobs")
    common = given(args)
    needs = parsed(args.needs)
    if args.shared and common.keys() & {"data", "features"}:
        raise UserError("this spans several datasets; give --data and --features to one target at a time")
    if contradicted := [name for name, value in tidied(needs).items() if tidied(common).get(name, value) != value]:
        say(f"leaving out {len(args.run)} run(s) that need another {flag(contradicted[0])}")
        return Plan()
    entries = _entries(args, needs | common)
    _warn_of_idle_flags(entries, needs | common if entries else {})
    kept = _kept(entries, args.only, may_keep_none=args.part)
    ranges = [read_range(line) for line in args.sweep]
    for line, tried in zip(args.sweep, ranges, strict=True):
        if not args.part and not any(applies(tried, entry.config, entry.own) for entry in kept):
            raise UserError(f"--sweep {line!r} fits no run: each fixes {flag(tried.setting)} or does not read it")
    plan = Plan()
    for entry in kept:
        seeds = args.seeds if entry.kind == "run" else 1
        if entry.kind == "ensemble":
            plan.ensembles.append(entry.config)
        elif fitting := [tried for tried in ranges if applies(tried, entry.config, entry.own)]:
            plan.sweeps.append(make_sweep(_flags_of_run(needs | common, entry.own), fitting, seeds))
        else:
            plan.configs += repeated(entry.config, seeds)
    return plan


def _flags_of_run(common: Values, own: Values) -> Values:
    """On a table all runs get the same help, and by default none."""
    flags = common | own
    return settings.UNAIDED | flags if settings.dataset_of(flags) == "table" and not flags.get("from_") else flags


def _entries(args: argparse.Namespace, common: Values) -> list[_Entry]:
    """Runs that the authors' recipe lacks are left out, so that it can be asked of a whole target."""
    entries = []
    lacking = []
    for kind in ("run", "once", "ensemble"):
        for own in map(parsed, getattr(args, kind)):
            try:
                entries.append(_Entry(kind, own, make_config(_flags_of_run(common, own))))
            except NotInRecipe as error:
                lacking.append(error)
    if not entries and not args.part:
        raise lacking[0]
    if lacking:
        say(f"leaving out {len(lacking)} run(s): {str(lacking[0]).split(';')[0]}")
    return entries


def _warn_of_idle_flags(entries: Sequence[_Entry], common: Values) -> None:
    for entry in entries:
        warn_if_idle(entry.own, [entry.config])
    warn_if_idle(common, [entry.config for entry in entries])
    for name in common:
        if all(name in entry.own for entry in entries):
            say(f"warning: {flag(name)} has no effect, since each run sets its own; --only keeps some of the runs")


def _kept(entries: list[_Entry], only: str, may_keep_none: bool) -> list[_Entry]:
    wanted = set(only.replace(",", " ").split())
    every = [entry.config for entry in entries]
    names = [{c.strategy, c.decoder, c.recipe, *([f"ratt-{c.masks}"] if c.strategy == "ratt" else [])} for c in every]
    known = set().union(*names)
    if may_keep_none:  # another grid of the target may have it
        known |= {*METHODS, *DECODERS, "ratt-soft", "ratt-hard", "ours", "authors"}
    if unknown := wanted - known:
        raise UserError(f"--only {min(unknown)}: choose from {', '.join(sorted(known))}")
    return [entry for entry, own in zip(entries, names, strict=True) if not wanted or wanted & own]


def folders_of(configs: Sequence[Config], root: Path) -> dict[Config, Path]:
    """A run whose flags give --tokens has the first choice of an earlier version's folder."""
    by_name: dict[str, Path] = {}
    for config in sorted(configs, key=lambda config: "tokens" not in config.given_by_flags):
        by_name.setdefault(run_name(config), default_folder(config, root, taken=by_name.values()))
    return {config: by_name[run_name(config)] for config in configs}


def settled(folders: dict[Config, Path]) -> dict[Path, Config]:
    return {path: RunFolder(path).settings_for(config) for config, path in folders.items()}


def listing(runs: dict[Path, Config], kind: str) -> list[str]:
    """A numbered line for each run: its folder, and what it is."""
    folders = [f"[{number}] {path}" for number, path in enumerate(runs, 1)]
    what = [what_run(c, list(runs.values()), kind) + "  (finished)" * RunFolder(p).finished for p, c in runs.items()]
    return [f"{folder:{max(map(len, folders))}}  {text}" for folder, text in zip(folders, what, strict=True)]


def what_run(config: Config, everyone: Sequence[Config], kind: str = "") -> str:
    """Its method, the flags that tell it from the grid's other runs and, for an ablation of the paper's, its figure."""
    values = settings_of(config)
    usual = settings_of(Config()) | settings.defaults_for(config)
    varied = settings.varied_settings([settings_of(other) for other in everyone])
    departing = {name for name in {*varied} & config.given_by_flags if values[name] != usual.get(name)}
    departing |= {"seed", "decoder"} & {*varied}
    departing -= {"strategy", "recipe", "masks", *idle_settings(config)}
    parts = [f"{name.rstrip('_')} {shown(settings.shareable(values[name]))}" for name in sorted(departing)]
    figures = {"mask_layers": "Figure 2", "s_max": "Figures 3 and 5" if config.dataset == "flickr30k" else "Figure 4"}
    parts += [f"for {figure}" for name, figure in figures.items() if name in departing and kind == "paper"]
    return ", ".join([method_name(config), *parts])


# --sweep: the values to try for each run, and the choice among them on validation data.


def read_range(line: str) -> Range:
    """From "--lambda 1,10,100", or "--strategy ewc --lambda 1,10,100"."""
    words = [part for word in cli.words_of(line) for part in word.split("=", 1)]
    lists = [place for place, word in enumerate(words) if "," in word]
    if len(lists) != 1 or lists == [0]:
        raise UserError(f'--sweep {line!r}: give one flag its values, with commas and no spaces, as in "--lambda 1,10"')
    [place] = lists
    each = [parsed(shlex.join([words[place - 1], value])) for value in words[place].split(",")]
    [setting] = each[0]
    if setting == "seed":
        raise UserError("--sweep cannot choose a seed; --seeds N reports the mean and spread over N of them")
    values = list(dict.fromkeys(flags[setting] for flags in each))
    if not isinstance(values[0], str):
        values.sort()
    return Range(setting, values, only=parsed(shlex.join(words[: place - 1] + words[place + 1 :])))


def applies(tried: Range, config: Config, own: Values) -> bool:
    """Whether a run reads the setting, is of the kind that the sweep names, and has not fixed the setting itself."""
    values = settings_of(config)
    reads = tried.setting in values and tried.setting not in idle_settings(config)
    return reads and tried.setting not in own and all(values.get(name) == value for name, value in tried.only.items())


def make_sweep(flags: Values, ranges: list[Range], seeds: int) -> Sweep:
    names = [tried.setting for tried in ranges]
    if len(set(names)) < len(names):
        raise UserError("two --sweep give one run values for the same setting; join them into one")
    combinations = product(*(tried.values for tried in ranges))
    candidates = [make_config(flags | dict(zip(names, values, strict=True))) for values in combinations]
    return Sweep(ranges, candidates, seeds)


class Ranking:
    """A finished sweep. It reads no test score."""

    def __init__(self, sweep: Sweep, folders: Sequence[Path]) -> None:
        self.sweep = sweep
        self.scores = [float(np.nan_to_num(mean(run.final(run.main_key, "val")))) for run in map(Run, folders)]
        best = int(np.argmax(self.scores))
        self.winner = sweep.candidates[best]
        self.winners_folder = folders[best]

    def values_of(self, config: Config) -> str:
        values = shareable({tried.setting: getattr(config, tried.setting) for tried in self.sweep.ranges})
        return " ".join(f"{flag(name)} {shown(value)}" for name, value in values.items())

    def at_an_end(self) -> list[str]:
        """The settings whose best value is the least or the greatest that was tried."""
        numeric = [tried for tried in self.sweep.ranges if not isinstance(tried.values[0], str)]
        return [r.setting for r in numeric if getattr(self.winner, r.setting) in (r.values[0], r.values[-1])]

    def tell(self) -> None:
        name = method_name(self.winner)
        say(f"{name}: {self.values_of(self.winner)} is best on validation data")
        if ties := sum(max(self.scores) - score < VISIBLE for score in self.scores) - 1:
            say(f"warning: {ties} other choice(s) for {name} tie with that, so it is arbitrary")
        for setting in self.at_an_end():
            say(f"warning: {name}'s best {flag(setting)} lies at an end of the range; try beyond it, if you can")
