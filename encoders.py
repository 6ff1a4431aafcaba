"""The frozen networks that turn a photo or a clip into a vector."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image as PIL
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

import hardware
import hub
from config import PAPER_ENCODER, TOKEN_RULES, Config
from files import UserError, digest, file_checksum, read_json
from photos import centre, open_photo, read_photo
from tasks import expecting

Statistics = tuple[Sequence[float], ...]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # each colour's mean, and its deviation
KINETICS = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
CLIP_FRAMES = 16
CLIP_STRIDE = 8
FRAMES_PER_SECOND = 2
RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
# Their config.json is known to change nothing, so a cache that lacks it still needs no network.
_KNOWN_RESNETS = (PAPER_ENCODER, "timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k")
VIDEO_NETWORKS = ("r3d_18", "mc3_18", "r2plus1d_18")


def normalised(pixels: np.ndarray, statistics: Statistics, device: torch.device) -> Tensor:
    """(n, ..., 3) bytes to (n, 3, ...) numbers, still stored channels last."""
    mean, deviation = (torch.tensor(values, device=device) for values in statistics)
    return ((torch.from_numpy(pixels).to(device) / 255 - mean) / deviation).movedim(-1, 1)


class Encoder:
    """`pixels`: the photo shrunk to 12×12, less its background. It needs no download, and suits the toy data."""

    shows_progress = True
    dtype = torch.float32
    rules = TOKEN_RULES  # a run keeps reading photos as it did when it began (--tokens)

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device

    @cached_property
    def fingerprint(self) -> str:
        return "pixels"

    def cache_name(self, *versions: int) -> str:
        """Of the folder for its features. Each precision has its own."""
        if self.dtype == torch.float32:
            return digest(*versions, self.fingerprint)
        return digest(*versions, self.fingerprint, str(self.dtype))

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
    """The pooled outputs of a frozen torchvision ResNet."""

    @cached_property
    def weights_file(self) -> Path:
        return Path(self.name) if self.name.endswith(".safetensors") else hub.model_file(self.name, "model.safetensors")

    @cached_property
    def statistics(self) -> Statistics:
        """Those that a timm checkpoint was trained with. One whose forward pass is not torchvision's is refused."""
        if self.rules < 3 or self.name in _KNOWN_RESNETS or self.weights_file.name != "model.safetensors":
            return IMAGENET
        is_file = self.name.endswith(".safetensors")
        path = hub.optional_file(str(self.weights_file.parent) if is_file else self.name, "config.json")
        if path is None:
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
        return self.network(normalised(np.stack(inputs), self.statistics, self.device).to(self.dtype)).float()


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
        if {k: w.shape for k, w in network.state_dict().items()} == {k: w.shape for k, w in weights.items()}:
            network.load_state_dict(weights, assign=True)
            return network.float().eval()
    raise UserError(f"the weights in {path} fit none of torchvision's {', '.join(makers)}")


class _Vision(NamedTuple):
    processor: Any
    network: Any
    pools: bool  # whether the checkpoint has its pooling layer; one that it lacks would be random
    has_class_token: bool


class _Transformers(Encoder):
    """A vision model of `transformers`, with its own preprocessing: its pooled output, class token or mean token."""

    @cached_property
    def files(self) -> list[Path]:
        preprocessing = hub.first_file(self.name, "preprocessor_config.json", "processor_config.json")
        return [*hub.weight_files(self.name), hub.model_file(self.name, "config.json"), preprocessing]

    @cached_property
    def fingerprint(self) -> str:
        checksum = digest(*map(file_checksum, self.files))
        if self.rules < 3:
            return checksum
        return digest(checksum, "mean") if self.takes_mean else checksum

    @cached_property
    def loaded(self) -> _Vision:
        transformers = _import_transformers(self.name)
        folder = self.files[0].parent
        safely: dict[str, Any] = dict(trust_remote_code=False, local_files_only=True)
        try:
            processor = transformers.AutoImageProcessor.from_pretrained(folder, **safely)
            model, loading = transformers.AutoModel.from_pretrained(folder, output_loading_info=True, **safely)
        except Exception as error:
            raise UserError(f"transformers cannot load {self.name} as a vision model ({error})") from error
        network = getattr(model, "vision_model", model)  # CLIP and its kin have a text model too
        missing = [key for key in loading["missing_keys"] if network is model or key.startswith("vision_model.")]
        if lacking := [key for key in missing if "pooler" not in key]:
            raise UserError(f"{self.name} lacks the weight {min(lacking)} of a {type(network).__name__}; take another")
        has_class_token = any(re.search("cls_token|class_embedding", name) for name, _ in network.named_parameters())
        return _Vision(processor, network.float().eval().to(self.device), not missing, has_class_token)

    @cached_property
    @torch.no_grad()
    def takes_mean(self) -> bool:
        """Whether it has neither a pooled output nor a class token. Finding that out is the model's trial."""
        vision = self.loaded
        noise = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)
        try:
            pixels = [self.read(PIL.fromarray(noise))]
            output = self._output(pixels)
            takes_mean = self.rules > 2 and self._pooled(output) is None and not vision.has_class_token
            once, again = (self._feature(one, takes_mean) for one in (output, self._output(pixels)))
        except Exception as error:
            raise UserError(
                f"{self.name} gives no feature from a photo's pixels alone ({error}); take another"
            ) from error
        if self.rules > 2 and (once.dim() != 2 or len(once) != 1):
            raise UserError(
                f"{self.name} gives a photo numbers of the shape {tuple(once.shape)}, no vector; take another"
            )
        if self.rules > 2 and not torch.allclose(once, again, rtol=1e-3, atol=1e-5):
            raise UserError(f"{self.name} gives one photo other features each time, as masked models do; take another")
        return takes_mean

    def load(self) -> None:
        _ = self.takes_mean

    def read(self, path: Any) -> np.ndarray:
        return self.loaded.processor(read_photo(path), return_tensors="pt")["pixel_values"][0].numpy()

    def _output(self, inputs: list[np.ndarray]) -> Any:
        return self.loaded.network(pixel_values=torch.from_numpy(np.stack(inputs)).to(self.device))

    def _pooled(self, output: Any) -> Tensor | None:
        return output.get("pooler_output") if self.loaded.pools else None

    def _feature(self, output: Any, takes_mean: bool) -> Tensor:
        if (pooled := self._pooled(output)) is not None:
            return pooled.flatten(1)
        states = output.last_hidden_state  # (photos, tokens, width), or a map: (photos, width, height, breadth)
        if not takes_mean:
            return states[:, 0]
        return states.mean((2, 3)) if states.dim() == 4 else states.mean(1)

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        if len({pixels.shape for pixels in inputs}) > 1:
            return torch.cat([self.encode([pixels]) for pixels in inputs])
        return self._feature(self._output(inputs), self.takes_mean)


def _import_transformers(encoder: str) -> Any:
    try:
        installed = version("transformers")
    except PackageNotFoundError:
        raise UserError(f"the encoder {encoder} needs transformers: pip install transformers") from None
    if int(installed.split(".")[0]) < 5:
        raise UserError(
            f"the encoder {encoder} needs transformers 5, and this is {installed}: pip install -U transformers"
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class Video(ResNet):
    """A clip's feature from a torchvision video network (standing in for C3D), joined to its frames'."""

    def __init__(self, name: str, video_name: str, device: torch.device) -> None:
        super().__init__(name, device)
        self.video_name = video_name

    @cached_property
    def fingerprint(self) -> str:
        own_file = self.video_name.endswith(".safetensors")
        video = file_checksum(self.video_name) if own_file else self.video_name
        frames = ResNet(self.name, self.device)
        frames.rules = self.rules
        return digest(frames.fingerprint, video)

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

    def load(self) -> None:
        if not find_spec("av"):
            raise UserError("reading video needs PyAV: pip install av")
        _ = self.network, self.video_network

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
    if name == "boxes":
        raise UserError("box features come from COCO's annotations, so a run on them cannot read photos")
    encoder: Encoder
    if config.dataset == "msvd":
        encoder = Video(name, config.video_encoder, device)
    elif name == "pixels":
        encoder = Encoder(name, device)
        encoder.shows_progress = config.dataset != "toy"  # checks read the toy data unasked
    elif _is_resnet(name):
        encoder = ResNet(name, device)
        if config.tokens > 2 and config.precision != "fp32" and hardware.has_bf16(device):
            encoder.dtype = torch.bfloat16
    else:
        encoder = _Transformers(name, device)
    encoder.rules = config.tokens
    return encoder


def _is_resnet(name: str) -> bool:
    if name.startswith("timm/") or name.endswith(".safetensors"):
        return True
    with hub.weight_files(name)[0].open("rb") as file:
        header = file.read(1 << 20)  # it names the weights
    return b'"layer1.0.conv1.weight"' in header
