"""From a command's flags to a `Config`: what config.py's `configure` does, for every dataset and under --from."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import config as papers
from base import UserError, nearest
from config import (
    PAPER_ENCODER,
    SETTINGS,
    WITHOUT_PHOTOS,
    Trait,
    Values,
    check_value,
    checked,
    decoder_of,
    flag,
    method_of,
    named_encoder,
    with_followers,
)
from ratt_captioning.files import cache_folder
from ratt_captioning.settings import (
    DATA_SETTINGS,
    TABLE_ENCODER,
    Config,
    all_settings,
    differences,
    having,
    idle_settings,
    settings_of,
    unread_settings,
)

TABLE: Values = dict(preset="own", strategy="ratt+")  # for a user's own table, where no flag says otherwise
UNAIDED: Values = dict(decoder="lstm", neighbours=0)  # there, for every other strategy, and for all runs of a grid


def configure(**flags: Any) -> Config:
    flags = tidied(flags)
    asked = _experiment_for(flags) | {name: value for name, value in flags.items() if name in SETTINGS}
    if len(lambdas := method_of(asked.get("strategy", "")).lambdas) > 1 and "lambda_" not in flags:
        raise UserError(
            f"--strategy {asked['strategy']} builds on {' and '.join(lambdas)}, which each have their own λ; "
            'give its Method one for both, as in defaults={"lambda_": 1}'
        )
    return completed(defaults_for(Config(**asked)) | asked | flags, given=flags)


def defaults_for(config: Config) -> Values:
    on_this_data: Values = {}
    if config.dataset == "table":
        on_this_data = {"max_words": 0} | ({} if config.strategy == TABLE["strategy"] else UNAIDED)
    if config.dataset == "toy" and not (config.encoder or named_encoder(config.features)):
        on_this_data = WITHOUT_PHOTOS
    values = papers.defaults_for(config, on_this_data)
    if config.features:  # which stand in for a decoder's own encoder
        values.pop("encoder", None)
    return values


def dataset_of(flags: Values) -> str:
    return str(flags.get("dataset", "table" if Path(flags.get("data", "")).expanduser().is_file() else "toy"))


def _experiment_for(flags: Values) -> Values:
    """The dataset, preset and strategy where no flag names them."""
    dataset = dataset_of(flags)
    if dataset == "toy" and "dataset" not in flags and (path := flags.get("data") or flags.get("features")):
        if not Path(path).exists():
            raise UserError(f"{path} does not exist")
        raise UserError("say what kind of data that is: --dataset coco, flickr30k, msvd or table")
    if dataset == "table" and flags.get("recipe") != "authors":
        return TABLE | dict(dataset=dataset)
    return dict(dataset=dataset, preset="toy" if dataset == "toy" else "paper")


def tidied(flags: Values) -> Values:
    """Checked, and each value in one spelling, so that equal runs get equal names."""
    tidy: Values = {}
    for name, value in flags.items():
        value = value.item() if isinstance(value, np.generic) else value
        if spec := SETTINGS.get(name):
            check_value(name, value, spec)
            if spec.type in (int, float) and value > spec.metadata["limit"]:
                raise UserError(f"{flag(name)} {value}: the limit is {spec.metadata['limit']:,}")
            value = float(value) if spec.type is float else value
        tidy[name] = str(Path(value).expanduser().resolve()) if value and _is_path(name, value) else value
    return with_followers(tidy)


def _is_path(name: str, value: Any) -> bool:
    if name in having(Trait.MODEL) and value not in ("boxes", "pixels"):
        return str(value).endswith(".safetensors") or Path(value).expanduser().is_dir()
    return name in having(Trait.PATH)


def completed(values: Values, given: Collection[str]) -> Config:
    """The `Config` with these values. Those that only other strategies or decoders read are dropped."""
    strategy = method_of(values.get("strategy", Config.strategy))
    decoder = decoder_of(values.get("decoder", Config.decoder))
    if all(name in given and values[name] for name in ("encoder", "features")):
        check_encoder_beside_features(decoder.name)
    if unknown := values.keys() - all_settings().keys():
        raise UserError(f"there is no setting {min(unknown)}; the nearest are {nearest(min(unknown), SETTINGS)}")
    added = {}
    for name, spec in {**strategy.settings, **decoder.settings}.items():
        added[name] = values.get(name, spec.default)
        check_value(name, added[name], spec)
    read = SETTINGS.keys() - unread_settings(strategy.name)
    ours = {name: value for name, value in values.items() if name in read}
    config = checked(Config(**ours, added=tuple(added.items()), given_by_flags=frozenset(given)))
    return replace(config, **_data_defaults(config))


def check_encoder_beside_features(decoder: str) -> None:
    """Both are needed only where the encoder's model is the decoder's too."""
    if "encoder" not in decoder_of(decoder).defaults:
        raise UserError("give --encoder or --features, not both")


def _data_defaults(config: Config) -> Values:
    dataset = config.dataset
    if dataset in ("table", "msvd") and not config.data:
        raise UserError(f"--dataset {dataset} needs --data; docs/data.md shows what it holds")
    found: Values = {}
    if config.split in (
        "disjoint",
        "incremental",
    ):  # later editions do not concern these, and equal runs get equal settings
        found |= {name: min(4, getattr(config, name)) for name in having(Trait.EDITION)}
    if dataset != "toy" and not config.data:
        found["data"] = str(download_folder(dataset))
    if not config.features and not config.encoder:
        if dataset == "msvd" and Path(config.data, "features").is_dir():
            found["features"] = str(Path(config.data, "features"))
        else:
            found["encoder"] = {"toy": "pixels", "table": TABLE_ENCODER}.get(dataset, PAPER_ENCODER)
    return found


def download_folder(dataset: str) -> Path:
    return (cache_folder() / "datasets" / dataset).resolve()


# Under --from.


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
