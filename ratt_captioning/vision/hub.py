"""A pretrained model's files: from its own folder, or from the Hugging Face hub. What is cached needs no network."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from base import UserError, say

REVISIONS = {  # so that an upload changes no feature. Any other model is taken as it is now
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "d039ab0d4b9311b617e8ffec1d06c8464364aeb3",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
_DESCRIPTIONS = ("*.index.json", "*config.json")
_ELSEWHERE = "name a model's folder or a ResNet's .safetensors file as the encoder"


def weight_files(model: str) -> list[Path]:
    """One file, or a checkpoint's shards. Pickled weights are only for a model that has no others."""
    return model_files(model, *_WEIGHTS)


def model_files(model: str, *patterns: str) -> list[Path]:
    """The files of the first pattern that fits any. Nothing else is fetched, but for the model's descriptions."""
    folder = Path(model)
    if not folder.is_dir():
        folder = _cached(model, patterns) or _download(model, patterns)
    if found := _fitting(folder, patterns):
        return found
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{model} is a LoRA adapter, and no whole model; merge it into its model, and name that folder")
    raise UserError(f"the encoder {model} has no {' and no '.join(patterns)}; take another, or {_ELSEWHERE}")


def _fitting(folder: Path, patterns: Sequence[str]) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])


def _cached(model: str, patterns: Sequence[str]) -> Path | None:
    """Another program may have cached only the files that it needed, and a download may have stopped between two."""
    from huggingface_hub import snapshot_download

    for pattern in patterns:
        with suppress(OSError, ValueError):  # not cached
            folder = snapshot_download(
                model, revision=REVISIONS.get(model), allow_patterns=pattern, local_files_only=True
            )
            found = _fitting(Path(folder), [pattern])
            if found and ("-of-" not in pattern or len(found) == int(found[0].stem.rpartition("-")[2])):
                return Path(folder)
    return None


def _download(model: str, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download, utils

    fetch: Any = partial(snapshot_download, model, revision=REVISIONS.get(model))
    with _fetching(model):
        with utils.disable_progress_bars():
            lists = ((pattern, fetch(allow_patterns=pattern, dry_run=True)) for pattern in patterns)
            pattern, listed = next((pair for pair in lists if pair[1]), (patterns[0], []))
        if (size := sum(file.file_size or 0 for file in listed if file.will_download)) > 1e7:
            say(f"downloading the encoder {model}: {size / 1e6:,.0f} MB", is_progress=True)
        with nullcontext() if size > 1e7 else utils.disable_progress_bars():
            return Path(fetch(allow_patterns=[pattern, *_DESCRIPTIONS]))


@contextmanager
def _fetching(model: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.WARNING)  # says why it waits, and how long
    try:
        yield
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        refusal = error.__cause__ if isinstance(error, errors.DryRunError) else error
        if isinstance(refusal, errors.GatedRepoError):
            cause = f"it is gated; accept its terms at huggingface.co/{model} and log in with `hf auth login`"
        elif isinstance(refusal, errors.RepositoryNotFoundError | errors.HFValidationError):
            cause = "there is no such folder, and no such public model on huggingface.co; check the name"
        elif constants.HF_HUB_OFFLINE:
            cause = "it is not in the cache, and HF_HUB_OFFLINE is set; unset that"
        else:
            cause = f"huggingface.co gave no answer that helps ({type(refusal).__name__}); check the network"
        raise UserError(f"cannot fetch the encoder {model}: {cause}, or {_ELSEWHERE}") from error
