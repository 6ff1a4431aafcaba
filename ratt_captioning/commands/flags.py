"""From command-line words to settings: each field of `Config` is a flag."""

import argparse
import os
import shlex
import sys
from collections.abc import Collection, Sequence
from dataclasses import Field, replace
from pathlib import Path
from typing import Any, NoReturn

from base import UserError, offered_flags, say
from config import CHOICES, PRESETS, SETTINGS, Trait, Values, flag
from ratt_captioning import settings
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import Config, all_settings, configure, settings_of, shown

_VALUE_NAMES = {int: "N", float: "X", str: "NAME"}


def _destination(name: str) -> str:
    """Where a parser puts a setting. A user's lies apart, since a command may have a value of the same name."""
    return name if name in SETTINGS else f"added {name}"


def _default_notes() -> dict[str, str]:
    """For --help: each setting's default for RATT on COCO, a star if other runs have another, and a table's."""
    on_coco = settings_of(configure(dataset="coco"))
    on_a_table = settings_of(configure(dataset="table", data="captions.csv"))
    others = [settings.defaults_for(Config(dataset="flickr30k", preset=preset)) for preset in PRESETS]
    notes = {}
    for name, spec in all_settings().items():
        default = spec.default if name in (*settings.PLACES, "dataset") else on_coco.get(name, spec.default)
        if default == "" or default is False:
            continue
        note = shown(default) + ("*" if any(other.get(name, default) != default for other in others) else "")
        is_read = name not in settings.unread_settings(settings.TABLE["strategy"])
        if is_read and on_a_table.get(name, default) not in (default, ""):
            note += f"; for a table {shown(on_a_table[name])}" if name != "dataset" else "; table if --data is a file"
        notes[name] = f" [{note}]"
    return notes


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, usage: str | None = None) -> None:
        name = f"{Path(sys.argv[0]).name} {command}".strip()
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(name, usage, description, formatter_class=layout, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def add_argument(self, *names: str, **how: Any) -> argparse.Action:
        if names[0] in self._option_string_actions:
            raise UserError(f"{names[0]} is a flag of `{self.prog}` already; give your setting another name")
        return super().add_argument(*names, **how)

    def add_list(self, name: str, metavar: str, help: str, **how: Any) -> None:
        """A flag that may be given several times."""
        self.add_argument(name, action="append", default=[], metavar=metavar, help=help, **how)

    def read(self, argv: Sequence[str]) -> argparse.Namespace:
        """Parse a command's words, and from then on let messages offer only this command's flags."""
        offered_flags.set(set(self._option_string_actions))
        return self.parse_intermixed_args(argv)

    def add_settings(self, only: Collection[str] | None = None) -> "Parser":
        """A flag per setting, or for `only` some. One that is not given stays absent, for the preset to fill."""
        if only is not None:
            for name, spec in all_settings().items():
                if name in only:
                    _add_flag(self, name, spec)
            return self
        notes = _default_notes()
        section: argparse._ActionsContainer = self
        for name, spec in all_settings().items():
            if spec.metadata["group"]:
                section = self.add_argument_group(spec.metadata["group"])
            _add_flag(section if name in SETTINGS else self, name, spec, notes.get(name, ""))
        return self


class _Once(argparse.Action):
    """argparse lets the last of a repeated flag win, which would drop a file in silence."""

    def __call__(self, parser: object, args: argparse.Namespace, value: Any, name: str | None = None) -> None:
        if getattr(args, self.dest, value) != value:
            joining = "join the tables, with a column `split`; or name them train.csv and test.csv, and give the folder"
            how = f"{joining} with --dataset table" if self.dest == "data" else "gather both in one place"
            raise UserError(f"{name} is given twice, and only one is read; {how}")
        setattr(args, self.dest, value)


def _add_flag(section: argparse._ActionsContainer, name: str, spec: Field[Any], note: str = "") -> None:
    kind = type(spec.default)
    choices = spec.metadata["choices"]
    how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if kind is not bool:
        how = {"type": kind, "choices": choices, "metavar": None if choices else _VALUE_NAMES[kind]}
    if name in ("data", "features", "photos"):
        how["action"] = _Once
    known = f": {', '.join(CHOICES[name])}" if name in CHOICES else ""
    text = (spec.metadata["help"] + known + note).replace("%", "%%")
    if Trait.EDITION in spec.metadata["traits"]:
        text = argparse.SUPPRESS
    section.add_argument(flag(name), dest=_destination(name), default=argparse.SUPPRESS, help=text, **how)


def given(args: argparse.Namespace) -> Values:
    values = vars(args)
    return {name: values[_destination(name)] for name in all_settings() if _destination(name) in values}


def words_of(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError as error:
        raise UserError(f"cannot read the flags {line!r}: {error}; close the quote") from error


def parsed(line: str) -> Values:
    """The settings in a line of flags, such as a grid's --run."""
    return given(Parser("", description=None).add_settings().parse_args(words_of(line)))


def make_config(flags: Values) -> Config:
    """`configure`, which under --from starts from the earlier run's settings."""
    if not flags.get("from_"):
        return configure(**flags)
    earlier = Run(flags["from_"])
    config = settings.going_on(replace(earlier.config, encoder=earlier.data["encoder"]), flags)
    if not (earlier.data["encoder"] or config.features or flags.get("encoder")):
        raise UserError(f"{earlier.path} read features of an unnamed encoder; give --features or --encoder")
    return config


def warn_if_idle(names: Collection[str], configs: Sequence[Config]) -> None:
    for name in names:
        reasons = [settings.idle_settings(config).get(name, "") for config in configs]
        if all(reasons):
            say(f"warning: {flag(name)} has no effect with {' or '.join(dict.fromkeys(reasons))}")


# Flags of single commands.


def add_report_flags(parser: Parser) -> None:
    parser.add_argument("--against", default="", metavar="LABEL", help="add each method's difference from this one")
    parser.add_argument("--plain", action="store_true", help="for your own paper: no notes on the published results")


def run_and_label(text: str) -> tuple[Path, str]:
    """Either side may hold an = of its own."""
    for place, letter in enumerate(text):
        if letter == "=" and os.path.exists(text[:place]) and text[:place] and text[place + 1 :].strip():
            return Path(text[:place]), text[place + 1 :].strip()
    raise argparse.ArgumentTypeError("write it as RUN=TEXT, where RUN is a run's folder or record")


def tag_pair(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.lower().partition("="))
    if not old or not new:
        raise argparse.ArgumentTypeError("write it as OLD=NEW")
    return old, new


REPORTS = ("paper", "scn", "beyond", "scores")
