"""`grid --sweep`: the values to try for each run."""

import shlex
from itertools import product

from config import Config, Values
from ratt_captioning.commands.flags import make_config, parsed
from ratt_captioning.errors import UserError
from ratt_captioning.reports.ranking import Range, Sweep
from ratt_captioning.settings import idle_settings, settings_of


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
