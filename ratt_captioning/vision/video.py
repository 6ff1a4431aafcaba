"""A clip's feature, for Youtube2Text."""

from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from base import UserError, digest
from ratt_captioning.files import file_checksum
from ratt_captioning.settings import Config
from ratt_captioning.vision.encoders import ResNet, fitting_network, normalised
from ratt_captioning.vision.photos import centre

KINETICS = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)
CLIP_FRAMES = 16
CLIP_STRIDE = 8
FRAMES_PER_SECOND = 2
VIDEO_NETWORKS = ("r3d_18", "mc3_18", "r2plus1d_18")


def _opened(path: str) -> Any:
    """Before PyAV 19, a title that is not UTF-8 stops the reading unless it is told not to."""
    import av

    options: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(path, **options)


class Video(ResNet):
    """A clip's feature from a torchvision video network (standing in for C3D), joined to its frames'."""

    is_slow = True
    reads_in_threads = False

    def set_up(self, config: Config, rows: bool) -> None:
        self.video_name = config.video_encoder

    @cached_property
    def fingerprint(self) -> str:
        own_file = self.video_name.endswith(".safetensors")
        video = file_checksum(self.video_name) if own_file else self.video_name
        return digest(ResNet(self.name, self.device, self.rules).fingerprint, video)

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
            how = "check the network, or give --video-encoder a .safetensors file"
            raise UserError(f"cannot fetch the weights of {self.video_name} ({error}); {how}") from error
        network.fc = torch.nn.Identity()
        return network.eval().to(self.device)

    def load(self) -> None:
        if not find_spec("av"):
            raise UserError("reading video needs PyAV: pip install av")
        _ = self.network, self.video_network

    def check(self, path: str) -> None:
        with _opened(path) as container:
            if not container.streams.video:
                raise ValueError("no video stream")

    def read(self, path: str) -> np.ndarray:
        """Decodes, and runs both networks: a clip is a batch in itself."""
        small, large = [], []
        with _opened(path) as container:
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
