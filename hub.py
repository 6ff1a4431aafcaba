"""A model's files, from its folder, the Hugging Face cache or the hub. What is cached needs no network."""

import logging
from contextlib import suppress
from pathlib import Path

from files import UserError, read_json
from tasks import expecting

_ELSEWHERE = "name a model's folder or a ResNet's .safetensors file as the encoder"


def model_file(model: str, name: str) -> Path:
    return first_file(model, name)


def optional_file(model: str, name: str) -> Path | None:
    """None if the model has no such file. That the hub cannot be asked is still an error."""
    return _local(model, name) or (None if Path(model).is_dir() else _fetched(model, name))


def first_file(model: str, *names: str) -> Path:
    """The first of some files that the model has."""
    local = (_local(model, name) for name in names)
    if path := next(filter(None, local), None) or next(filter(None, (optional_file(model, n) for n in names)), None):
        return path
    raise UserError(f"the encoder {model} has no {' and no '.join(names)}; take another, or {_ELSEWHERE}")


def weight_files(model: str) -> list[Path]:
    """One file, or the shards that an index lists."""
    path = first_file(model, "model.safetensors", "model.safetensors.index.json")
    if path.suffix != ".json":
        return [path]
    with expecting(path, "the index of a sharded checkpoint"):
        shards = sorted(set(read_json(path)["weight_map"].values()))
    return [model_file(model, shard) for shard in shards]


def _local(model: str, name: str) -> Path | None:
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # no name of a repository, which `_fetched` explains
        if isinstance(cached := try_to_load_from_cache(model, name), str):
            return Path(cached)
    return None


def _fetched(model: str, name: str) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.WARNING)  # says why it waits, and how long
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return None
        if isinstance(error, errors.GatedRepoError):
            cause = f"it is gated; accept its terms at huggingface.co/{model} and log in with `hf auth login`"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            cause = "there is no such folder, and no such public model on huggingface.co; check the name"
        elif constants.HF_HUB_OFFLINE:
            cause = "it is not in the cache, and HF_HUB_OFFLINE is set; unset that"
        else:
            cause = f"huggingface.co gave no answer that helps ({type(error).__name__}); check the network"
        raise UserError(f"cannot fetch {name} of the encoder {model}: {cause}, or {_ELSEWHERE}") from error
