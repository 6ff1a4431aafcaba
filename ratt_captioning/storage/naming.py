"""A run's default folder, which is named after its settings."""

import re
from collections.abc import Container
from pathlib import Path

from base import UserError, digest
from config import SETTINGS, Trait, Values, method_of
from ratt_captioning.files import file_name
from ratt_captioning.resolving import download_folder
from ratt_captioning.settings import INPUTS, Config, having, settings_of, unread_settings
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.older import FORMAT_1_SETTINGS, with_lacked_settings

_PLACED = having(Trait.PATH | Trait.MODEL)  # the settings that may be paths


def run_name(config: Config) -> str:
    """Readable, and different whenever a setting is. It depends neither on the device nor on where we are installed."""
    settings = _deciding(config) | {name: _portable(config, name) for name in _PLACED}
    for name in SETTINGS.keys() - FORMAT_1_SETTINGS:  # so that adding a setting renames no run
        if getattr(config, name) == SETTINGS[name].default:
            settings.pop(name, None)
    return f"{_readable(config)}-{digest(settings)[:6]}"


def default_folder(config: Config, root: Path, taken: Container[Path] = ()) -> Path:
    """The folder of that name under `root`, or one that an earlier version named otherwise for the same run.

    `taken` are other runs' folders.
    """
    named = root / run_name(config)
    if RunFolder(named).has("run.json"):
        return named
    pattern = re.escape(_readable(config)) + r"-[0-9a-f]{6}(-tokens\d+)?"
    namesakes = [RunFolder(path) for path in sorted(root.glob("*")) if re.fullmatch(pattern, path.name)]
    found = [folder for folder in namesakes if folder.path not in taken and _holds(folder, config)]
    return max(found, key=lambda folder: folder.stored_config().tokens).path if found else named


def _readable(config: Config) -> str:
    parts = [config.dataset, config.preset, config.decoder, config.strategy]
    if config.recipe != "ours":
        parts.append(config.recipe)
    if "lambda_" in method_of(config.strategy).reads:
        parts.append(f"lambda{config.lambda_:g}")
    if config.strategy == "ratt":
        parts.append(config.masks)
    parts += [f"{name}{value}" for name, value in config.added]
    return file_name("-".join([*parts, f"seed{config.seed}"]))


def _deciding(config: Config) -> Values:
    left_out = {"device", *_PLACED, *unread_settings(config.strategy)}
    return {name: value for name, value in settings_of(config).items() if name not in left_out}


def _portable(config: Config, name: str) -> str:
    """A download's path counts from the cache, and one within the checkout from there."""
    path = Path(getattr(config, name))
    if path == download_folder(config.dataset):
        return f"{path.parent.name}/{path.name}"
    return path.relative_to(INPUTS.parent).as_posix() if path.is_relative_to(INPUTS.parent) else getattr(config, name)


def _holds(folder: RunFolder, config: Config) -> bool:
    try:
        stored = folder.stored_config()
    except (UserError, FileNotFoundError):  # no run that this version could go on with
        return False
    if folder.is_of_earlier_version:
        config = with_lacked_settings(config, stored)
    return _deciding(stored) == _deciding(config) and all(_is_same_place(stored, config, name) for name in _PLACED)


def _is_same_place(stored: Config, config: Config, name: str) -> bool:
    """The checkout or the cache may have moved since. `RunFolder.check` compares the data itself."""
    then, now = getattr(stored, name), getattr(config, name)
    portable = _portable(config, name)
    is_ours = Path(now).parent in (INPUTS, download_folder(config.dataset).parent)
    has_moved = portable != now and (is_ours or not Path(then).exists())
    return then == now or (has_moved and Path(then).as_posix().endswith(f"/{portable}"))
