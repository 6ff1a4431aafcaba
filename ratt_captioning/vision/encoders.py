"""What every encoder does, and the two that need no other library: `pixels` and the ResNets. All are frozen."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

from ratt_captioning.errors import UserError, say
from ratt_captioning.files import digest, expecting, file_checksum, read_json
from ratt_captioning.rules import TODAY
from ratt_captioning.vision.photos import centre, open_photo, read_photo

Statistics = tuple[Sequence[float], ...]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each colour's mean, and its deviation
_SAFE_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model-*-of-*.bin")  # only for a model that has no others
_DESCRIPTIONS = ("*.index.json", "config.json", "*processor_config.json")
_ELSEWHERE = "name a model's folder or a ResNet's .safetensors file as the encoder"
OF_ROWS = " rows"  # ends the checksum of features that have several rows
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def normalised(pixels: np.ndarray, statistics: Statistics, device: torch.device) -> Tensor:
    """(n, ..., 3) bytes to (n, 3, ...) numbers, still stored channels last."""
    mean, deviation = (torch.tensor(values, device=device) for values in statistics)
    return ((torch.from_numpy(pixels).to(device) / 255 - mean) / deviation).movedim(-1, 1)


def model_folder(model: str) -> Path:
    """A model's own folder, or its copy in the Hugging Face cache. What is cached needs no network."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    cached = None
    for weights in (_SAFE_WEIGHTS, _PICKLED_WEIGHTS):
        with suppress(OSError, ValueError):  # not cached
            folder = Path(snapshot_download(model, allow_patterns=list(weights), local_files_only=True))
            if any(any(folder.glob(pattern)) for pattern in weights):
                cached = folder
    if cached and _is_whole(cached, model):
        return cached
    try:
        with _fetching(model):
            return _download(model)
    except UserError:
        if cached:  # the file that it lacks is named when it is needed
            return cached
        raise


def model_file(model: str, *names: str) -> Path:
    """The first of some small files that a model has. Its weights are not fetched for this."""
    from huggingface_hub import errors, hf_hub_download, utils

    for name in names:
        if Path(model, name).is_file():
            return Path(model, name)
        with suppress(OSError, ValueError):  # not cached
            return Path(hf_hub_download(model, name, local_files_only=True))
    for name in () if Path(model).is_dir() else names:
        with _fetching(model), suppress(errors.RemoteEntryNotFoundError), utils.disable_progress_bars():
            return Path(hf_hub_download(model, name))
    raise UserError(f"the encoder {model} has no {' and no '.join(names)}; take another, or {_ELSEWHERE}")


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


def _is_whole(folder: Path, model: str) -> bool:
    """Another program may have cached only the files that it needed, and a download may have stopped between two."""
    shards = [file.stem for file in folder.glob("*model-*-of-*")]
    lacks_shards = any(len(shards) < int(shard.rpartition("-")[2]) for shard in shards)
    has_preprocessing = model.startswith("timm/") or any(folder.glob("*processor_config.json"))
    return (folder / "config.json").exists() and has_preprocessing and not lacks_shards


def _download(model: str) -> Path:
    from huggingface_hub import snapshot_download, utils

    for weights in (_SAFE_WEIGHTS, _PICKLED_WEIGHTS):
        with utils.disable_progress_bars():
            listed = snapshot_download(model, allow_patterns=list(weights), dry_run=True)
        if listed:
            break
    size = sum(file.file_size or 0 for file in listed if file.will_download)
    if size:
        say(f"downloading the encoder {model}: {size / 1e6:,.0f} MB", is_progress=True)
    return Path(snapshot_download(model, allow_patterns=[*weights, *_DESCRIPTIONS]))


def model_files(model: str, *patterns: str) -> list[Path]:
    """The files of the first pattern that fits any."""
    for pattern in patterns:
        if found := sorted(model_folder(model).glob(pattern)):
            return found
    raise UserError(f"the encoder {model} has no {' and no '.join(patterns)}; take another, or {_ELSEWHERE}")


def weight_files(model: str) -> list[Path]:
    """One file, or a checkpoint's shards."""
    return model_files(model, *_SAFE_WEIGHTS, *_PICKLED_WEIGHTS)


class Encoder:
    """`pixels`: the photo shrunk to 12×12, less its background. It needs no download, and suits the toy data."""

    shows_progress = True
    is_slow = False  # its features are then cached every few files
    gives_rows = False  # `encode` then gives (photos, rows, width), and not (photos, width)
    dtype = torch.float32
    rules = TODAY  # a run keeps reading photos as it did when it began (--tokens)

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    @cached_property
    def fingerprint(self) -> str:
        return "pixels"

    @property
    def checksum(self) -> str:
        """Equal for encoders that give equal features, up to their precision."""
        return self.fingerprint + OF_ROWS if self.gives_rows else self.fingerprint

    def cache_name(self, *versions: object) -> str:
        """Of the folder for its features. Each precision has its own."""
        if self.dtype == torch.float32:
            return digest(*versions, self.checksum)
        return digest(*versions, self.checksum, str(self.dtype))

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

    @cached_property
    def weights_file(self) -> Path:
        return Path(self.name) if self.name.endswith(".safetensors") else weight_files(self.name)[0]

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
            if (
                architecture not in RESNETS
                or described.get("model_args")
                or described.get("global_pool", "avg") != "avg"
            ):
                raise UserError(
                    f"{path} describes timm's {architecture} in a form that torchvision does not compute; "
                    f"take a plain {', '.join(RESNETS)}, or a model of transformers"
                )
            return tuple(trained.get("mean", IMAGENET[0])), tuple(trained.get("std", IMAGENET[1]))

    @cached_property
    def fingerprint(self) -> str:
        checksum = file_checksum(self.weights_file)
        return checksum if self.statistics == IMAGENET else digest(checksum, self.statistics)

    @cached_property
    def network(self) -> torch.nn.Module:
        from torchvision import models

        network = fitting_network(self.weights_file, {name: getattr(models, name) for name in RESNETS})
        fold_batch_norms(network)
        return network.to(self.device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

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


def fold_batch_norms(network: torch.nn.Module) -> None:
    """In eval mode a batch normalisation is linear, so it can become part of the convolution before it."""
    for block in list(network.modules()):
        for (first, convolution), (second, norm) in pairwise(list(block.named_children())):
            if isinstance(convolution, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
                setattr(block, first, fuse_conv_bn_eval(convolution, norm))
                setattr(block, second, torch.nn.Identity())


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
