"""Planning a grid: from its flags to its runs and their folders. It trains nothing, and imports no torch."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from config import DECLARED, DECODERS, Config, NotInRecipe, Values, defaulted_in, flag, tidied
from files import UserError, say
from flags import given, make_config, parsed, warn_if_idle
from runs import RunFolder, default_folder
from sweep import Sweep, applies, read_range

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


def make_plan(args: argparse.Namespace) -> Plan:
    """From the parsed flags of the command `grid`."""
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
            plan.sweeps.append(Sweep.of(needs | common | entry.own, fitting, seeds))
        else:
            plan.configs += repeated(entry.config, seeds)
    return plan


def _entries(args: argparse.Namespace, common: Values) -> list[_Entry]:
    """Runs that the authors' recipe lacks are left out, so that it can be asked of a whole target."""
    entries = []
    lacking = []
    for kind in ("run", "once", "ensemble"):
        for own in map(parsed, getattr(args, kind)):
            try:
                entries.append(_Entry(kind, own, make_config(common | own)))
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
        known |= {*DECLARED, *DECODERS, "ratt-soft", "ratt-hard", "ours", "authors"}
    if unknown := wanted - known:
        raise UserError(f"--only {min(unknown)}: choose from {', '.join(sorted(known))}")
    return [entry for entry in entries if not wanted or wanted & _names(entry.config)]


def folders_of(configs: Sequence[Config], root: Path) -> dict[Config, Path]:
    namesakes = defaultdict(list)
    for config in configs:
        namesakes[config.name()].append(config)
    folders = {config: default_folder(config, root, namesakes[config.name()]) for config in configs}
    for config, joining in _joining(folders).items():
        if joining.name() != config.name():
            folders[config] = default_folder(joining, root)
    return folders


def _joining(folders: dict[Config, Path]) -> dict[Config, Config]:
    """The new runs of a grid. They read the data as its stored runs do, where those began under former defaults."""
    former: Values = {}
    for config, path in folders.items():
        former |= RunFolder(path).former_defaults(config)
    new = {}
    for config, path in folders.items():
        if not RunFolder(path).has("run.json"):
            names = {"tokens", "centre"} & former.keys() & defaulted_in(config)
            new[config] = replace(config, **{name: former[name] for name in names})
    return new


def settled(folders: dict[Config, Path]) -> dict[Path, Config]:
    """Each folder's settings."""
    new = _joining(folders)
    return {path: new.get(config) or RunFolder(path).settings_for(config) for config, path in folders.items()}


def listing(paths: Sequence[Path]) -> list[str]:
    """A numbered line for each run."""
    notes = ["  (finished)" if RunFolder(path).finished else "" for path in paths]
    return [f"[{number}] {path}{note}" for number, (path, note) in enumerate(zip(paths, notes, strict=True), 1)]
