"""The frozen networks that turn a photo or a clip into a vector."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from config import Config
from files import UserError, digest, file_checksum
from photos import centre, open_photo, read_photo

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each colour's mean, and its deviation
KINETICS = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
CLIP_FRAMES = 16
CLIP_STRIDE = 8
FRAMES_PER_SECOND = 2
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
VIDEO_NETWORKS = ("r3d_18", "mc3_18", "r2plus1d_18")


def normalised(pixels: np.ndarray, statistics: tuple[Sequence[float], ...], device: torch.device) -> Tensor:
    """(n, ..., 3) bytes to (n, 3, ...) numbers, still stored channels last."""
    mean, deviation = (torch.tensor(values, device=device) for values in statistics)
    return ((torch.from_numpy(pixels).to(device) / 255 - mean) / deviation).movedim(-1, 1)


class Encoder:
    """`pixels`: the photo shrunk to 12×12, less its background. It needs no download, and suits the toy data."""

    shows_progress = True

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    @cached_property
    def fingerprint(self) -> str:
        return "pixels"

    def load(self) -> object:
        """Fetch and load the weights now, so that a fault in them is not taken for a photo's."""
        return None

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


def _model_file(model: str, name: str) -> Path:
    """From a model's folder, the hub's cache or the hub, in that order: what is cached needs no network."""
    if Path(model).is_dir():
        return Path(model, name)
    from huggingface_hub import hf_hub_download

    with suppress(Exception):
        return Path(hf_hub_download(model, name, local_files_only=True))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.WARNING)  # says why it waits, and how long
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # the hub's own errors, and those of whichever HTTP library it uses
        raise UserError(
            f"cannot fetch {name} of the encoder {model} from huggingface.co ({type(error).__name__}); check "
            "the name and the network, or give --encoder a model's folder or a ResNet's .safetensors file"
        ) from error


class ResNet(Encoder):
    """The pooled outputs of a frozen torchvision ResNet."""

    @cached_property
    def weights_file(self) -> Path:
        return Path(self.name) if self.name.endswith(".safetensors") else _model_file(self.name, "model.safetensors")

    @cached_property
    def fingerprint(self) -> str:
        return file_checksum(self.weights_file)

    @cached_property
    def network(self) -> torch.nn.Module:
        from torchvision import models

        network = fitting_network(self.weights_file, {name: getattr(models, name) for name in RESNETS})
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def load(self) -> object:
        return self.network

    def read(self, path: Any) -> np.ndarray:
        return centre(read_photo(path), short=256, crop=224)

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        return self.network(normalised(np.stack(inputs), IMAGENET, self.device))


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
        if {k: w.shape for k, w in network.state_dict().items()} == {k: w.shape for k, w in weights.items()}:
            network.load_state_dict(weights, assign=True)
            return network.float().eval()
    raise UserError(f"the weights in {path} fit none of torchvision's {', '.join(makers)}")


class _Transformers(ResNet):
    """A vision model of `transformers`, with its own preprocessing."""

    @cached_property
    def files(self) -> list[Path]:
        return [
            self.weights_file,
            *(_model_file(self.name, f"{name}.json") for name in ("config", "preprocessor_config")),
        ]

    @cached_property
    def fingerprint(self) -> str:
        return digest(*map(file_checksum, self.files))

    @cached_property
    def loaded(self) -> tuple[Any, Any, bool]:
        """The preprocessing, the network, and whether the checkpoint has its pooling layer."""
        try:
            import transformers
        except ImportError as error:
            raise UserError(f"the encoder {self.name} needs transformers: pip install transformers") from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder = self.files[0].parent
        safely: dict[str, Any] = dict(trust_remote_code=False, local_files_only=True)
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, **safely)
            model, loading = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **safely)
        except Exception as error:
            raise UserError(f"transformers cannot load {self.name} as a vision model ({error})") from error
        if lacking := [key for key in loading["missing_keys"] if "pooler" not in key]:
            raise UserError(f"{self.weights_file} lacks the weight {min(lacking)}; fetch it again")
        network = getattr(model, "vision_model", model)  # CLIP and its kin have a text model too
        return processor, network.float().eval().to(self.device), not loading["missing_keys"]

    def read(self, path: Any) -> np.ndarray:
        return self.loaded[0](read_photo(path), return_tensors="pt")["pixel_values"][0].numpy()

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        _, network, pools = self.loaded
        if len({pixels.shape for pixels in inputs}) > 1:
            return torch.cat([self.encode([pixels]) for pixels in inputs])
        output = network(pixel_values=torch.from_numpy(np.stack(inputs)).to(self.device))
        pooled = output.get("pooler_output") if pools else None  # a layer that the checkpoint lacks is random
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

    def load(self) -> object:
        return self.loaded


class Video(ResNet):
    """A clip's feature from a torchvision video network (standing in for C3D), joined to its frames'."""

    def __init__(self, name: str, video_name: str, device: torch.device) -> None:
        super().__init__(name, device)
        self.video_name = video_name

    @cached_property
    def fingerprint(self) -> str:
        own_file = self.video_name.endswith(".safetensors")
        video = ResNet(self.video_name, self.device).fingerprint if own_file else self.video_name
        return digest(ResNet(self.name, self.device).fingerprint, video)

    @cached_property
    def video_network(self) -> torch.nn.Module:
        from torchvision.models import video

        makers = {name: getattr(video, name) for name in VIDEO_NETWORKS}
        if self.video_name.endswith(".safetensors"):
            return fitting_network(Path(self.video_name), makers).to(self.device)
        if self.video_name not in makers:
            raise UserError(f"--video-encoder is one of {', '.join(makers)}, or a .safetensors file")
        try:
            network = makers[self.video_name](weights="KINETICS400_V1")
        except OSError as error:
            raise UserError(
                f"cannot fetch the weights of {self.video_name} ({error}); check the network, or give "
                "--video-encoder a .safetensors file"
            ) from error
        network.fc = torch.nn.Identity()
        return network.eval().to(self.device)

    def load(self) -> object:
        if not find_spec("av"):
            raise UserError("reading video needs PyAV: pip install av")
        return self.network, self.video_network

    def check(self, path: str) -> None:
        import av

        with av.open(path, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError("no video stream")

    def read(self, path: str) -> np.ndarray:
        """Decodes, and runs both networks: a clip is a batch in itself."""
        import av

        small, large = [], []
        with av.open(path, metadata_errors="ignore") as container:
            stream = container.streams.video[0]
            every = max(1, round((stream.average_rate or 25) / FRAMES_PER_SECOND))
            for number, frame in enumerate(container.decode(stream)):
                picture = frame.to_image().rotate(frame.rotation, expand=True)
                small.append(centre(picture, short=128, crop=112))
                if number % every == 0:
                    large.append(centre(picture, short=256, crop=224))
        if not small:
            raise ValueError("no frames")
        small += small[-1:] * (CLIP_FRAMES - len(small))
        windows = [np.stack(small[i : i + CLIP_FRAMES]) for i in range(0, len(small) - CLIP_FRAMES + 1, CLIP_STRIDE)]
        with torch.no_grad():
            moving = [self.video_network(normalised(w[None], KINETICS, self.device)) for w in windows]
            still = [ResNet.encode(self, large[i : i + 16]) for i in range(0, len(large), 16)]
        return torch.cat([torch.cat(moving).mean(0), torch.cat(still).mean(0)]).cpu().numpy()

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(inputs))


def make_encoder(name: str, config: Config, device: torch.device) -> Encoder:
    if config.dataset == "msvd":
        return Video(name, config.video_encoder, device)
    if name == "boxes":
        raise UserError("box features come from COCO's annotations, so a run on them cannot read photos")
    if name == "pixels":
        encoder = Encoder(name, device)
        encoder.shows_progress = config.dataset != "toy"  # checks read the toy data unasked
        return encoder
    if name.startswith("timm/") or name.endswith(".safetensors"):
        return ResNet(name, device)
    with _model_file(name, "model.safetensors").open("rb") as file:
        header = file.read(1 << 20)  # it names the weights
    return ResNet(name, device) if b'"layer1.0.conv1.weight"' in header else _Transformers(name, device)
