"""From flags to a `Config`: the flags go over the tables of config.py, and those over the declared defaults."""

from collections.abc import Collection
from dataclasses import Field
from pathlib import Path
from typing import Any

import numpy as np

from config import (
    ANY,
    DECLARED_DECODERS,
    FLICKR30K_DECODING,
    FLICKR30K_SCHEDULE,
    LAMBDAS,
    METHODS,
    PAPER_ENCODER,
    PAPER_METHODS,
    PRESETS,
    SETTINGS,
    SPLITS,
    TABLE,
    TABLE_ENCODER,
    UNAIDED,
    VIDEO,
    WITHOUT_PHOTOS,
    Config,
    Values,
)
from ratt_captioning.declaring import Method, Trait, check_value, flag, settings_read
from ratt_captioning.errors import UserError, nearest
from ratt_captioning.files import cache_folder, named_encoder


def having(traits: Trait) -> list[str]:
    """The settings that have any of these traits."""
    return [name for name, spec in SETTINGS.items() if spec.metadata["traits"] & traits]


def lambda_for(config: Config) -> float:
    by_method: dict[str, float] = {}
    for (preset, dataset), row in LAMBDAS.items():
        if preset in (ANY, config.preset) and dataset in (ANY, config.dataset):
            by_method |= row
    if config.recipe == "authors":
        by_method["ewc"] = by_method.get("authors' ewc", LAMBDAS[ANY, "coco"]["authors' ewc"])
    if config.decoder == VLM.name:
        by_method |= VLM_LAMBDAS
    [name, *_] = method_of(config.strategy).lambdas or [config.strategy]
    return float(by_method.get(name, Config.lambda_))


def defaults_for(config: Config) -> Values:
    """What the tables give a run with this preset, data, recipe, decoder and strategy."""
    values = PRESETS[config.preset] | {"lambda_": lambda_for(config)}
    if config.dataset == "flickr30k":
        values = FLICKR30K_DECODING | values
        if config.preset == "paper":
            values |= FLICKR30K_SCHEDULE
    if config.dataset == "msvd":
        values |= VIDEO
    if config.dataset == "table":
        values["max_words"] = 0
        if config.strategy != TABLE["strategy"]:
            values |= UNAIDED
    encoder = config.encoder or named_encoder(config.features)
    if encoder in ("boxes", "pixels") or (config.dataset == "toy" and not encoder):
        values |= WITHOUT_PHOTOS
    if config.recipe == "authors":  # their decoding cuts the first and the last word
        max_words = max(0, values.get("max_words", Config.max_words) - 2)
        values |= dict(masks="soft", centre="none", max_words=max_words, unk=True)
    values |= dict(decoder_of(config.decoder).defaults) | dict(method_of(config.strategy).defaults)
    if config.features:  # which stand in for a decoder's own encoder
        values.pop("encoder", None)
    return values


class NotInRecipe(UserError):
    """The authors' code has no such run."""


def configure(**flags: Any) -> Config:
    flags = tidied(flags)
    if "later_share" in flags:  # leave it some units to share
        flags.setdefault("first_share", 0.9)
    for name in flags.keys() & SETTINGS.keys():
        if form := SETTINGS[name].metadata["needs"].get("own_form"):  # only that form reads it
            flags.setdefault("own_form", form)
    asked: Values = {name: value for name, value in flags.items() if name in SETTINGS}
    asked = _experiment_for(flags) | asked
    if len(lambdas := method_of(asked.get("strategy", "")).lambdas) > 1 and "lambda_" not in flags:
        raise UserError(
            f"--strategy {asked['strategy']} builds on {' and '.join(lambdas)}, which each have their own λ; "
            'give its Method one for both, as in defaults={"lambda_": 1}'
        )
    return completed(defaults_for(Config(**asked)) | asked | flags, given=flags)


def dataset_of(flags: Values) -> str:
    return str(flags.get("dataset", "table" if Path(flags.get("data", "")).expanduser().is_file() else "toy"))


def _experiment_for(flags: Values) -> Values:
    """The dataset, preset and strategy where no flag names them."""
    dataset = dataset_of(flags)
    if dataset == "toy" and "dataset" not in flags and (path := flags.get("data") or flags.get("features")):
        if not Path(path).exists():
            raise UserError(f"{path} does not exist")
        raise UserError("say what kind of data that is: --dataset coco, flickr30k, msvd or table")
    if dataset != "table":
        return dict(dataset=dataset, preset="toy" if dataset == "toy" else "paper")
    if flags.get("recipe") == "authors":
        return dict(dataset=dataset, preset="paper")
    if flags.keys().isdisjoint(METHODS["ratt"].reads):
        return TABLE | dict(dataset=dataset)
    return TABLE | dict(dataset=dataset, strategy="ratt")  # `flags.make_config` says so


def tidied(flags: Values) -> Values:
    """Checked, and each value in one spelling, so that equal runs get equal names."""
    tidy: Values = {}
    for name, value in flags.items():
        value = value.item() if isinstance(value, np.generic) else value
        if spec := SETTINGS.get(name):
            check_value(name, value, spec, is_flag=True)
            value = float(value) if spec.type is float else value
        tidy[name] = str(Path(value).expanduser().resolve()) if value and _is_path(name, value) else value
    for name, spec in SETTINGS.items():
        if spec.metadata["follows"] in tidy:
            tidy.setdefault(name, tidy[spec.metadata["follows"]])
    return tidy


def completed(values: Values, given: Collection[str]) -> Config:
    """The `Config` with these values. Those that only other strategies or decoders read are dropped."""
    strategy = values.get("strategy", Config.strategy)
    decoder = values.get("decoder", Config.decoder)
    for kind, name, known in (("strategy", strategy, METHODS), ("decoder", decoder, DECLARED_DECODERS)):
        if name not in known:
            raise UserError(f"--{kind} {name}: choose from {', '.join(known)}, or use the script that defines it")
    if all(name in given and values[name] for name in ("encoder", "features")) and decoder != VLM.name:
        raise UserError("give --encoder or --features, not both")
    if unknown := values.keys() - all_settings().keys():
        raise UserError(f"there is no setting {min(unknown)}; the nearest are {nearest(min(unknown), SETTINGS)}")
    added = {}
    for name, spec in {**method_of(strategy).settings, **decoder_of(decoder).settings}.items():
        added[name] = values.get(name, spec.default)
        check_value(name, added[name], spec)
    read = SETTINGS.keys() - unread_settings(strategy)
    ours = {name: value for name, value in values.items() if name in read}
    config = Config(**ours | _data_defaults(ours), added=tuple(added.items()), given_by_flags=frozenset(given))
    _check_recipe(config)
    return config


def _data_defaults(values: Values) -> Values:
    dataset = values.get("dataset", Config.dataset)
    if dataset not in SPLITS:
        raise UserError(f"--dataset {dataset}: choose from {', '.join(SPLITS)}")
    split = values.get("split") or SPLITS[dataset][0]
    if split not in SPLITS[dataset]:
        raise UserError(f"--dataset {dataset} brings its own split; leave out --split")
    if values.get("tasks") and split not in ("disjoint", "incremental"):
        raise UserError("--tasks needs COCO or Flickr30k, and --split disjoint or incremental")
    if dataset in ("table", "msvd") and not values.get("data"):
        raise UserError(f"--dataset {dataset} needs --data; docs/data.md shows what it holds")
    found: Values = {"split": split}
    if dataset != "table":  # later editions concern tables alone, and equal runs get equal settings
        found |= {name: min(4, values.get(name, 4)) for name in having(Trait.EDITION)}
    if dataset != "toy" and not values.get("data"):
        found["data"] = str(download_folder(dataset))
    if not values.get("features") and not values.get("encoder"):
        if dataset == "msvd" and Path(values["data"], "features").is_dir():
            found["features"] = str(Path(values["data"], "features"))
        else:
            found["encoder"] = {"toy": "pixels", "table": TABLE_ENCODER}.get(dataset, PAPER_ENCODER)
    return found


def _is_path(name: str, value: Any) -> bool:
    if name in having(Trait.MODEL) and value not in ("boxes", "pixels"):
        return str(value).endswith(".safetensors") or Path(value).expanduser().is_dir()
    return name in having(Trait.PATH)


def download_folder(dataset: str) -> Path:
    return (cache_folder() / "datasets" / dataset).resolve()


def _check_recipe(config: Config) -> None:
    if config.recipe != "authors":
        return
    if config.strategy not in PAPER_METHODS:
        raise NotInRecipe(f"--recipe authors has no --strategy {config.strategy}; it has {', '.join(PAPER_METHODS)}")
    if config.decoder != "lstm":
        raise NotInRecipe(f"--recipe authors has no --decoder {config.decoder}; give --decoder lstm")
    if config.strategy == "ratt" and config.masks != "soft":
        raise NotInRecipe("--recipe authors has no --masks hard; give --masks soft")


# The declared methods.

# The class of this decoder is in methods/vlm.py, and needs torch.
VLM = Method(
    "vlm",
    "SmolVLM",
    reads=("rows", "factors"),
    defaults=dict(
        encoder="HuggingFaceTB/SmolVLM-256M-Instruct", factors=8, centre="none", dropout=0.0,
        lr=1.5e-3, schedule="decay", clip=1.0, batch=10, epochs=2, first_epochs=2, select="loss",
        beam=1, max_words=0, unk=False, curves="own", fisher_captions=100,
    ),
)  # fmt: skip
VLM_LAMBDAS = {"ewc": 30, "lwf": 0.3, "ratt": 0.03}  # the best on the validation photos of `hundred`
DECLARED_DECODERS[VLM.name] = VLM


def declare(method: Method, among: dict[str, Method]) -> None:
    """Add a user's method to METHODS, or their decoder to DECLARED_DECODERS."""
    if taken := method.settings.keys() & {*dir(Config), "out"}:
        raise UserError(f"{flag(min(taken))} is a setting already; name it in `reads`, or choose another name")
    among[method.name] = method


def method_of(strategy: str) -> Method:
    return METHODS.get(strategy, Method(strategy, strategy))


def decoder_of(name: str) -> Method:
    return DECLARED_DECODERS.get(name, Method(name, name))


def reads_rows(config: Config) -> bool:
    return "rows" in decoder_of(config.decoder).reads


def all_settings() -> dict[str, Field[Any]]:
    """Ours, and those that users' methods declare."""
    methods = [*METHODS.values(), *DECLARED_DECODERS.values()]
    return SETTINGS | {name: spec for method in methods for name, spec in method.settings.items()}


def unread_settings(strategy: str) -> set[str]:
    """The settings that only other strategies read. One whose `Method` is not at hand may read any of ours."""
    special = {name for method in METHODS.values() for name in settings_read(method)}
    return special - (settings_read(METHODS[strategy]) if strategy in METHODS else SETTINGS.keys())
