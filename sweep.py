"""`grid --sweep`: the values to try for each run, and the choice among them on validation data."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from compare import Run, mean, method_name, shown
from config import Config, Values, flag, idle_settings, settings_of
from evaluate import VISIBLE
from files import UserError, say
from flags import make_config, parsed


class Range(NamedTuple):
    """One --sweep."""

    setting: str
    values: list[Any]
    only: Values  # the sweep's other flags, which say which runs it is for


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


@dataclass
class Sweep:
    """One --run, with each combination of its swept settings."""

    ranges: list[Range]
    candidates: list[Config]
    seeds: int  # for the winner

    @classmethod
    def of(cls, flags: Values, ranges: list[Range], seeds: int) -> "Sweep":
        names = [tried.setting for tried in ranges]
        if len(set(names)) < len(names):
            raise UserError("two --sweep give one run values for the same setting; join them into one")
        combinations = product(*(tried.values for tried in ranges))
        candidates = [make_config(flags | dict(zip(names, values, strict=True))) for values in combinations]
        return cls(ranges, candidates, seeds)


class Ranking:
    """A finished sweep. It reads no test score."""

    def __init__(self, sweep: Sweep, folders: Sequence[Path]) -> None:
        self.sweep = sweep
        self.scores = [float(mean(Run(folder).final("Bleu_4", "val"))) for folder in folders]
        best = int(np.argmax(self.scores))
        self.winner = sweep.candidates[best]
        self.winners_folder = folders[best]

    def values_of(self, config: Config) -> str:
        return " ".join(f"{flag(r.setting)} {shown(getattr(config, r.setting))}" for r in self.sweep.ranges)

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
