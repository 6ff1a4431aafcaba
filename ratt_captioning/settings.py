"""Questions about the settings of runs: which have an effect, where they differ, and what --from takes over."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from config import DECLARED_DECODERS, SETTINGS, Config, Values
from ratt_captioning.declaring import Trait, flag, settings_read, shown
from ratt_captioning.errors import UserError
from ratt_captioning.resolving import VLM, completed, decoder_of, defaults_for, having, tidied, unread_settings

PLACES = having(Trait.PATH | Trait.PLACE)  # where the data lies; what it holds is compared by checksums
DATA_SETTINGS = having(Trait.DATA)


def settings_of(config: Config) -> Values:
    """Every setting by name, with those that a user's method declares."""
    return {name: getattr(config, name) for name in SETTINGS} | dict(config.added)


def without_folder(value: Any) -> Any:
    """An absolute path is cut to its last name, for what users pass on to others. Any other value stays."""
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def shareable_settings(values: Values) -> Values:
    """`without_folder` of each. Stored settings have those of a user's method in a dict of their own."""
    return {
        name: shareable_settings(value) if isinstance(value, dict) else without_folder(value)
        for name, value in values.items()
    }


def differences(one: Config, other: Config) -> dict[str, tuple[Any, Any]]:
    ours, theirs = settings_of(one), settings_of(other)
    return {name: (ours.get(name), theirs.get(name)) for name in ours | theirs if ours.get(name) != theirs.get(name)}


def experiment_of(config: Config) -> Values:
    """The settings that all seeds of one experiment share, wherever they ran and their files lie."""
    left_out = {*PLACES, "seed", "device", *unread_settings(config.strategy)}
    return {name: value for name, value in settings_of(config).items() if name not in left_out}


def varied_settings(experiments: Sequence[Values]) -> list[str]:
    """The settings to which some experiments give different values."""
    names = {
        name for one in experiments for other in experiments for name in one if other.get(name, one[name]) != one[name]
    }
    return sorted(without_followers(names))


def without_followers(names: set[str]) -> set[str]:
    """A flag for --epochs sets --first-epochs too, so the first stands for both."""
    return names - {name for name, spec in SETTINGS.items() if spec.metadata["follows"] in names}


def idle_settings(config: Config) -> dict[str, str]:
    """Each setting that has no effect on a run, and the flag that makes it so."""
    idle = dict.fromkeys(unread_settings(config.strategy), f"--strategy {config.strategy}")
    for decoder in DECLARED_DECODERS.values():
        lacked = {*decoder.reads, *decoder.settings} - settings_read(decoder_of(config.decoder))
        idle |= dict.fromkeys(lacked, f"--decoder {config.decoder}")
    if "tags" in idle:
        idle["tag_folds"] = idle["tags"]
    if config.decoder == VLM.name:  # which brings its own
        idle |= dict.fromkeys(("embedding", "hidden", "init_range"), f"--decoder {config.decoder}")
    for name, spec in SETTINGS.items():
        causes = [other for other, value in spec.metadata["needs"].items() if getattr(config, other) != value]
        causes += [other for other, value in spec.metadata["unless"].items() if getattr(config, other) == value]
        for other in causes:
            value = "" if other in PLACES else f" {shown(getattr(config, other))}"
            idle.setdefault(name, flag(other) + value)
    return idle


def going_on(earlier: Config, flags: Values) -> Config:
    """The settings under --from: flags over those of the earlier run."""
    if earlier.strategy == "joint":
        raise UserError("a joint run learns all its tasks at once, so --from cannot add one to it")
    flags = tidied({"photo_rules": earlier.photo_rules} | flags)
    if Path(flags.get("data", "")).is_file() and earlier.dataset in ("toy", "coco", "flickr30k", "msvd"):
        flags.setdefault("dataset", "table")
    values = _inherited(earlier, flags)
    if flags.get("preset", earlier.preset) != earlier.preset:
        values |= _departures(values | flags)
    if flags.get("dataset", earlier.dataset) == "table":
        values["max_words"] = 0  # each old task keeps its own limit
    config = completed(values | flags, given=flags)
    for name, (was, now) in differences(earlier, config).items():
        if name in (*having(Trait.FIXED), *decoder_of(config.decoder).settings) and name not in idle_settings(config):
            raise UserError(f"{config.from_} was trained with {flag(name)} {was}, not {now}")
    return config


def _inherited(earlier: Config, flags: Values) -> Values:
    """The earlier run's settings, but for those that belong to data which the flags replace."""
    dropped = having(Trait.ANEW)
    if flags.get("dataset", earlier.dataset) != earlier.dataset:
        dropped += set(DATA_SETTINGS) - {"dataset"}
    if "data" in flags:
        dropped += having(Trait.WITH_DATA)
    if flags.get("features"):
        dropped.append("encoder")
    if "encoder" in flags:
        dropped.append("features")
    return {name: value for name, value in settings_of(earlier).items() if name not in dropped}


def _departures(values: Values) -> Values:
    """What another --preset changes under --from: where it departs from the paper's values, and weights allow it."""
    asked = Config(**{name: value for name, value in values.items() if name in SETTINGS})
    fixed = having(Trait.FIXED | Trait.MODEL)
    changeable = {name: value for name, value in defaults_for(asked).items() if name not in fixed}
    return {
        name: value for name, value in changeable.items() if name == "lambda_" or value != getattr(Config, name, None)
    }
