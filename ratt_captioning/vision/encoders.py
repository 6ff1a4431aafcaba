"""What every encoder does, and the two that need no other library: `pixels` and the ResNets. All are frozen."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

import fast
from base import UserError, digest, expecting, read_json, say
from ratt_captioning.files import file_checksum
from ratt_captioning.settings import Config
from ratt_captioning.storage.older import TODAY, Rules
from ratt_captioning.vision.photos import centre, open_photo, read_photo

Statistics = tuple[Sequence[float], ...]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each colour's mean, and its deviation
OF_ROWS = " rows"  # ends the checksum of features that have several rows
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def normalised(pixels: np.ndarray, statistics: Statistics, device: torch.device) -> Tensor:
    """(n, ..., 3) bytes to (n, 3, ...) numbers, still stored channels last."""
    mean, deviation = (torch.tensor(values, device=device) for values in statistics)
    return ((torch.from_numpy(pixels).to(device) / 255 - mean) / deviation).movedim(-1, 1)


class Encoder:
    """`pixels`: the photo shrunk to 12×12, less its background. It needs no download, and suits the toy data."""

    shows_progress = True
    is_slow = False  # its features are then cached every few files
    gives_rows = False  # `encode` then gives (photos, rows, width), and not (photos, width)
    dtype = torch.float32
    reads_in_threads = True

    def __init__(self, name: str, device: torch.device, rules: Rules = TODAY) -> None:
        self.name, self.device, self.rules = name, device, rules

    def set_up(self, config: Config, rows: bool) -> None:
        """For a run, which may want `rows`."""
        self.shows_progress = bool(config.data)  # checks read the toy data unasked

    def fastest(self, config: Config, allowed: bool = True) -> torch.dtype:
        in_bf16 = allowed and config.precision != "fp32" and fast.has_bf16(self.device)
        return torch.bfloat16 if in_bf16 else torch.float32

    @cached_property
    def fingerprint(self) -> str:
        return "pixels"

    @property
    def checksum(self) -> str:
        """Equal for encoders that give equal features, up to their precision."""
        return self.fingerprint + OF_ROWS if self.gives_rows else self.fingerprint

    def load(self) -> None:
        """Fetch, load and try the weights now, so that a fault in them is not taken for a photo's."""

    def check(self, path: str) -> None:
        open_photo(path).close()

    def read(self, path: Any) -> np.ndarray:
        """From a path or a PIL image. The part of the work that runs in other threads, ahead of `encode`."""
        return centre(read_photo(path), short=12, crop=12)

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(np.stack(inputs)).flatten(1, 2) / 255  # (photos, pixels, 3)
        background = pixels.median(1, keepdim=True).values
        contrast = pixels - background
        return torch.cat([contrast.flatten(1), contrast.norm(dim=2), 8 * background.flatten(1) - 4], 1)


class ResNet(Encoder):
    """The pooled outputs of a frozen torchvision ResNet. Its rows are the 7×7 places of the map before that."""

    def set_up(self, config: Config, rows: bool) -> None:
        self.gives_rows, self.dtype = rows, self.fastest(config, self.rules.resnet_in_bf16)

    @cached_property
    def weights_file(self) -> Path:
        if self.name.endswith(".safetensors"):
            return Path(self.name)
        with suppress(UserError):  # `statistics` can do without it
            model_files(self.name, "config.json")
        return weight_files(self.name)[0]

    @cached_property
    def statistics(self) -> Statistics:
        """Those that a timm checkpoint was trained with. One whose forward pass is not torchvision's is refused."""
        path = self.weights_file.with_name("config.json")
        if not (self.rules.follows_checkpoint and self.weights_file.name == "model.safetensors" and path.exists()):
            return IMAGENET
        described = read_json(path)
        with expecting(path, "a timm checkpoint's config.json"):
            trained = described.get("pretrained_cfg", described)
            architecture = described.get("architecture", RESNETS[0])
            is_altered = described.get("model_args") or described.get("global_pool", "avg") != "avg"
            if architecture not in RESNETS or is_altered:
                how = f"torchvision does not compute; take a plain {', '.join(RESNETS)}, or another model"
                raise UserError(f"{path} describes timm's {architecture} in a form that {how}")
            return tuple(trained.get("mean", IMAGENET[0])), tuple(trained.get("std", IMAGENET[1]))

    @cached_property
    def fingerprint(self) -> str:
        checksum = file_checksum(self.weights_file)
        return checksum if self.statistics == IMAGENET else digest(checksum, self.statistics)

    @cached_property
    def network(self) -> torch.nn.Module:
        from torchvision import models

        network = fitting_network(self.weights_file, {name: getattr(models, name) for name in RESNETS})
        return for_inference(network, self.device, self.dtype)

    def load(self) -> None:
        _ = self.statistics, self.network

    def read(self, path: Any) -> np.ndarray:
        return centre(read_photo(path), short=256, crop=224)

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        pixels = normalised(np.stack(inputs), self.statistics, self.device).to(self.dtype)
        if not self.gives_rows:
            return self.network(pixels).float()
        *layers, _pooling, _classifier = self.network.children()
        return torch.nn.Sequential(*layers)(pixels).flatten(2).mT.float()


def for_inference(network: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """In eval mode a batch normalisation is linear, so it can become part of the convolution before it."""
    for block in list(network.modules()):
        for (first, convolution), (second, norm) in pairwise(list(block.named_children())):
            if isinstance(convolution, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
                setattr(block, first, fuse_conv_bn_eval(convolution, norm))
                setattr(block, second, torch.nn.Identity())
    return network.to(device, dtype, memory_format=torch.channels_last)


def fitting_network(path: Path, makers: dict[str, Callable[[], torch.nn.Module]]) -> torch.nn.Module:
    """The network that the file's weights fit, in eval mode and without its classifier."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        weights = {name: w for name, w in load_file(path).items() if not name.startswith("fc.")}
    except SafetensorError as error:
        raise UserError(f"{path} is not a readable .safetensors file ({error})") from error
    for make in makers.values():
        with torch.device("meta"):
            network = make()
        network.fc = torch.nn.Identity()
        counters = {name: torch.tensor(0) for name in network.state_dict() if name.endswith("num_batches_tracked")}
        whole = counters | weights  # older checkpoints lack them, and only training reads them
        if {k: w.shape for k, w in network.state_dict().items()} == {k: w.shape for k, w in whole.items()}:
            network.load_state_dict(whole, assign=True)
            return network.float().eval()
    raise UserError(f"the weights in {path} fit none of torchvision's {', '.join(makers)}")


# A pretrained model's files: from its own folder, or from the Hugging Face hub. What is cached needs no network.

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
