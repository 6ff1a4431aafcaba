"""Planning a grid: from its flags to its runs and their folders. It trains nothing, and imports no torch."""

import argparse
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

from base import UserError, say
from config import DECODERS, METHODS, NotInRecipe, Values, flag
from ratt_captioning.commands.flags import REPORTS, Parser, add_report_flags, given, make_config, parsed, warn_if_idle
from ratt_captioning.reports.groups import method_name
from ratt_captioning.reports.ranking import Range, Sweep
from ratt_captioning.resolving import UNAIDED, dataset_of, defaults_for, tidied
from ratt_captioning.settings import Config, idle_settings, settings_of, shown, varied_settings, without_folder
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.naming import default_folder, run_name

ENSEMBLE = 5  # members


@dataclass
class Plan:
    configs: list[Config] = field(default_factory=list)  # every run, once for each of its seeds
    ensembles: list[Config] = field(default_factory=list)  # the first member of each
    sweeps: list[Sweep] = field(default_factory=list)  # runs whose settings are still to be chosen

    def every_run(self) -> list[Config]:
        members = [member for first in self.ensembles for member in repeated(first, ENSEMBLE)]
        return self.configs + members + [candidate for sweep in self.sweeps for candidate in sweep.candidates]


@dataclass
class _Entry:
    """One --run, --once or --ensemble."""

    kind: str
    own: Values  # the flags inside its quotes
    config: Config


def repeated(config: Config, times: int) -> list[Config]:
    return [replace(config, seed=config.seed + i) for i in range(times)]


def grid_parser() -> Parser:
    about = "Train a list of runs, and report on them. Other flags go to every run; a run's own flags win."
    parser = Parser("grid", about, usage="%(prog)s [RECORDS ...] --run 'FLAGS' [--run 'FLAGS' ...] [--seeds N]")
    parser.add_settings()
    parser.add_argument(
        "records", nargs="*", type=Path, metavar="RECORDS", help="or finished runs, to report beside these"
    )
    parser.add_argument("--run", action="append", default=[], metavar="'FLAGS'", help="a run to do once per seed")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="'--FLAG A,B,C'",
        help="try these values on the runs that read the setting, and keep the best on validation data",
    )
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="seeds for each --run")
    parser.add_argument("--only", default="", metavar="A,B", help="strategies or decoders to keep, such as ratt-soft")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at a time; 0 for as many as suit")
    parser.add_argument("--kind", choices=REPORTS, default="scores", help="which report to write")
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="holds the runs and reports/")
    parser.add_argument("--dry-run", action="store_true", help="list the runs and their costs, and train none")
    parser.add_argument("--fresh", action="store_true", help="set the runs' folders aside, and start again")
    add_report_flags(parser)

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
    """From the parsed flags of the command `grid`."""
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
    _warn_of_idle_flags(entries, needs | common)
    kept = _kept(entries, args.only, may_keep_none=args.part)
    ranges = [read_range(line) for line in args.sweep]
    for line, tried in zip(args.sweep, ranges, strict=True):
        if not args.part and not any(applies(tried, entry.config, entry.own) for entry in kept):
            raise UserError(
                f"--sweep {line!r} fits no run: each fixes {flag(tried.setting)} itself or does not read it"
            )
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
    return UNAIDED | flags if dataset_of(flags) == "table" and not flags.get("from_") else flags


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
    if not entries:
        return
    for entry in entries:
        warn_if_idle(entry.own, [entry.config])
    warn_if_idle(common, [entry.config for entry in entries])
    for name in common:
        if all(name in entry.own for entry in entries):
            say(f"warning: {flag(name)} has no effect, since each run sets its own; --only keeps some of the runs")


def _names(config: Config) -> set[str]:
    """What --only knows a run by."""
    names = {config.strategy, config.decoder, config.recipe}
    if config.strategy == "ratt":
        names.add(f"ratt-{config.masks}")
    return names


def _kept(entries: list[_Entry], only: str, may_keep_none: bool) -> list[_Entry]:
    wanted = set(only.replace(",", " ").split())
    known = {name for entry in entries for name in _names(entry.config)}
    if may_keep_none:  # another grid of the target may have it
        known |= {*METHODS, *DECODERS, "ratt-soft", "ratt-hard", "ours", "authors"}
    if unknown := wanted - known:
        raise UserError(f"--only {min(unknown)}: choose from {', '.join(sorted(known))}")
    return [entry for entry in entries if not wanted or wanted & _names(entry.config)]


def folders_of(configs: Sequence[Config], root: Path) -> dict[Config, Path]:
    """A run whose flags give --tokens has the first choice of an earlier version's folder."""
    by_name: dict[str, Path] = {}
    for config in sorted(configs, key=lambda config: "tokens" not in config.given_by_flags):
        by_name.setdefault(run_name(config), default_folder(config, root, taken=by_name.values()))
    return {config: by_name[run_name(config)] for config in configs}


def settled(folders: dict[Config, Path]) -> dict[Path, Config]:
    """Each folder's settings."""
    return {path: RunFolder(path).settings_for(config) for config, path in folders.items()}


def listing(runs: dict[Path, Config], kind: str) -> list[str]:
    """A numbered line for each run: its folder, and what it is."""
    width = max(len(str(path)) for path in runs) + len(str(len(runs))) + 3
    return [
        f"[{number}] {path}".ljust(width)
        + f"  {what_run(config, list(runs.values()), kind)}"
        + "  (finished)" * RunFolder(path).finished
        for number, (path, config) in enumerate(runs.items(), 1)
    ]


def what_run(config: Config, everyone: Sequence[Config], kind: str = "") -> str:
    """Its method, the flags that tell it from the grid's other runs and, for an ablation of the paper's, its figure."""
    values = settings_of(config)
    usual = settings_of(Config()) | defaults_for(config)
    varied = varied_settings([settings_of(other) for other in everyone])
    departing = {name for name in {*varied} & config.given_by_flags if values[name] != usual.get(name)}
    departing = (
        (departing | {"seed", "decoder"} & {*varied}) - {"strategy", "recipe", "masks"} - idle_settings(config).keys()
    )
    parts = [f"{name.rstrip('_')} {shown(without_folder(values[name]))}" for name in sorted(departing)]
    figures = {"mask_layers": "Figure 2", "s_max": "Figures 3 and 5" if config.dataset == "flickr30k" else "Figure 4"}
    parts += [f"for {figure}" for name, figure in figures.items() if name in departing and kind == "paper"]
    return ", ".join([method_name(config), *parts])


# --sweep: the values to try for each run.


def read_range(line: str) -> Range:
    """From "--lambda 1,10,100", or "--strategy ewc --lambda 1,10,100"."""
    try:
        words = [part for word in shlex.split(line) for part in word.split("=", 1)]
    except ValueError as error:
        raise UserError(f"cannot read the flags {line!r}: {error}; close the quote") from error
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
