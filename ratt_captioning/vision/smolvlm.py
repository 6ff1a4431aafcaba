"""SmolVLM's vision model and connector as the encoder. Their rows are what its language model reads of a photo."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image as PIL
from torch import Tensor

from ratt_captioning.errors import UserError
from ratt_captioning.files import digest, expecting, file_checksum, read_json
from ratt_captioning.vision.encoders import Encoder, Statistics, model_file, normalised, weight_files
from ratt_captioning.vision.photos import read_photo

FAMILY = ("idefics3", "smolvlm")  # as a config.json has them under `model_type`


def is_of_family(settings: Path) -> bool:
    with expecting(settings, "a model's config.json"):
        return read_json(settings).get("model_type") in FAMILY


def load(model: str, dtype: torch.dtype) -> Any:
    """The whole model, frozen."""
    import transformers  # which takes seconds

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = weight_files(model)[0].parent
    loader: Any = transformers.AutoModelForImageTextToText
    try:
        whole, loading = loader.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:
        raise UserError(f"transformers cannot load {model} ({error})") from error
    if loading["missing_keys"]:
        raise UserError(f"{model} lacks the weight {min(loading['missing_keys'])}; take another")
    return whole.requires_grad_(False).eval()


def _head_by_head(_: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, scaling: float, **rest: Any) -> Any:
    """Attention with no mask, on (photos, heads, patches, width). In bf16 on a CPU, torch's is 2.7 times as slow."""
    heads = zip((scaling * q).unbind(1), k.unbind(1), v.unbind(1), strict=True)
    return torch.stack([(queries @ keys.mT).softmax(2) @ values for queries, keys, values in heads], 2), None


class SmolVLMEncoder(Encoder):
    """A photo is stretched to the model's square, and not split into tiles, each of which would cost as much again."""

    gives_rows = True
    is_slow = True

    @cached_property
    def preprocessing(self) -> Path:
        return model_file(self.name, "preprocessor_config.json", "processor_config.json")

    @cached_property
    def fingerprint(self) -> str:
        files = [*weight_files(self.name), model_file(self.name, "config.json"), self.preprocessing]
        return digest(*map(file_checksum, files))

    @cached_property
    def statistics(self) -> Statistics:
        with expecting(self.preprocessing, "a description of how photos are prepared"):
            described = read_json(self.preprocessing)
            described = described.get("image_processor", described)
            return described["image_mean"], described["image_std"]

    @cached_property
    def networks(self) -> tuple[Any, Any]:
        import transformers

        model = load(self.name, self.dtype).model
        if self.device.type == "cpu" and self.dtype == torch.bfloat16:
            transformers.AttentionInterface.register("head_by_head", _head_by_head)
            model.vision_model.set_attn_implementation("head_by_head")
        return model.vision_model.to(self.device), model.connector.to(self.device)

    def load(self) -> None:
        _ = self.statistics, self.networks

    def read(self, path: Any) -> np.ndarray:
        side = self.networks[0].config.image_size
        return np.asarray(read_photo(path).resize((side, side), PIL.Resampling.LANCZOS))

    def encode(self, inputs: list[np.ndarray]) -> Tensor:
        vision, connector = self.networks
        pixels = normalised(np.stack(inputs), self.statistics, self.device).to(self.dtype)
        at_once = len(pixels) if pixels.is_cuda else 1  # one photo's patches fill a CPU's cache
        return torch.cat([connector(vision(some).last_hidden_state) for some in pixels.split(at_once)]).float()
