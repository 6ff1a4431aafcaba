"""How a setting and a method are declared, and how a setting's value is checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, field
from enum import Flag, auto
from typing import Any, NamedTuple

from ratt_captioning.errors import UserError


class Trait(Flag):
    """What the program must know of a setting besides its value. `settings.having` lists those with a trait."""

    PATH = auto()  # It names a file or a folder.
    MODEL = auto()  # It names a pretrained model, or that model's file or folder.
    PLACE = auto()  # Like a path, it may change between attempts, since the data is compared by content.
    DATA = auto()  # It decides the tasks' images and captions. Parsed annotations are cached by these settings.
    WITH_DATA = auto()  # It describes one --data, so --from drops it when given another.
    CORPUS = auto()  # It decides tokens or features. Runs share their loaded data only if they agree in it.
    FIXED = auto()  # The stored weights depend on it, so --from cannot change it.
    ANEW = auto()  # --from does not take it over.
    NEUTRAL = auto()  # It says which experiment a run is, or where it ran, so it is no departure from a paper.
    EDITION = auto()  # Only stored runs need it, so --help leaves it out.


_NO_TRAITS = Trait(0)


def setting(
    default: Any,
    help: str,
    *choices: str,
    least: float = 0,
    most: float = math.inf,
    limit: float = math.inf,
    group: str = "",
    traits: Trait = _NO_TRAITS,
    of: str = "",
    needs: Mapping[str, Any] = {},
    unless: Mapping[str, Any] = {},
    follows: str = "",
) -> Any:
    """Declare a setting. Its default gives its flag's type.

    limit    bounds a flag alone, so that a stored run opens whatever its sizes
    group    starts a section of --help
    of       the only strategies of ours that read it, with commas
    needs    the values that other settings must have for it to have an effect
    unless   the values of other settings under which it has none
    follows  another setting, whose flag sets this one too
    """
    if type(default) not in (bool, int, float, str):
        raise UserError(f"a setting's default gives its flag's type, so {default!r} must be a number, text or a bool")
    about = {
        "help": f"{of}: {help}" if of else help,
        "choices": choices or None,
        "range": (least, most),
        "limit": limit,
        "group": group,
        "traits": traits,
        "of": of.replace(",", " ").split(),
        "needs": needs,
        "unless": unless,
        "follows": follows,
    }
    return field(default=default, metadata=about)


class Method(NamedTuple):
    """What flags and reports know of a strategy or a decoder, without importing torch."""

    name: str
    label: str
    reads: tuple[str, ...] = ()  # of the settings that only some strategies read; for a decoder, "tags"
    settings: Mapping[str, Field[Any]] = {}  # further ones, each made by `setting`
    defaults: Mapping[str, Any] = {}  # which go over the preset
    ours: bool = False  # in neither paper
    cost: float = 1  # of a run, against fine-tuning's; a grid starts the longest first
    exact: bool = False  # whether its hard masks promise that no old logit moves
    lambdas: tuple[str, ...] = ()  # the methods whose λ it takes; `extending` fills this in


def extending(method: Method, bases: Sequence[Method]) -> Method:
    """A subclass reads what its bases read, with their settings and defaults, until it says otherwise."""
    every = [*reversed(bases), method]  # the later ones win
    lambdas = [name for base in bases if "lambda_" in base.reads for name in base.lambdas or [base.name]]
    return method._replace(
        reads=tuple(dict.fromkeys(name for one in every for name in one.reads)),
        settings={name: spec for one in every for name, spec in one.settings.items()},
        defaults={name: value for one in every for name, value in one.defaults.items()},
        cost=max(one.cost for one in every),
        lambdas=() if "lambda_" in method.defaults else tuple(dict.fromkeys(lambdas)),
    )


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def settings_read(method: Method) -> set[str]:
    return {*method.reads, *method.settings}


def check_value(name: str, value: Any, spec: Field[Any], is_flag: bool = False) -> None:
    choices = spec.metadata["choices"]
    if choices and value not in (*choices, spec.default):
        raise UserError(f"{flag(name)} {value}: choose from {', '.join(choices)}")
    if type(spec.default) not in (int, float):
        return
    least, most = spec.metadata["range"]
    if not (least <= value <= most and value != math.inf):
        span = f"from {least:g} to {most:g}" if most < math.inf else f"of {least:g} or more"
        raise UserError(f"{flag(name)} {value}: give a number {span}")
    if is_flag and value > spec.metadata["limit"]:
        raise UserError(f"{flag(name)} {value}: the limit is {spec.metadata['limit']:,}")


def shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
