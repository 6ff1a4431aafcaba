"""A sweep's runs, and the choice among them on validation data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from base import say
from config import Values, flag
from evaluate import VISIBLE
from ratt_captioning.reports.groups import method_name
from ratt_captioning.reports.scores import Run, mean
from ratt_captioning.settings import Config, shareable_settings, shown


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


class Ranking:
    """A finished sweep. It reads no test score."""

    def __init__(self, sweep: Sweep, folders: Sequence[Path]) -> None:
        self.sweep = sweep
        self.scores = [float(np.nan_to_num(mean(run.final(run.main_key, "val")))) for run in map(Run, folders)]
        best = int(np.argmax(self.scores))
        self.winner = sweep.candidates[best]
        self.winners_folder = folders[best]

    def values_of(self, config: Config) -> str:
        values = shareable_settings({tried.setting: getattr(config, tried.setting) for tried in self.sweep.ranges})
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
