"""Models of `transformers` as encoders: any vision model, and SmolVLM's with its connector."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image as PIL
from torch import Tensor

from base import UserError, digest, expecting, read_json
from ratt_captioning.files import file_checksum
from ratt_captioning.settings import Config
from ratt_captioning.vision.encoders import Encoder, Statistics, model_files, normalised, weight_files
from ratt_captioning.vision.photos import read_photo


def from_pretrained(loader: str, model: str, **how: Any) -> Any:
    """Through one of the classes of `transformers`, which then fetches nothing and runs no code of the model's."""
    import transformers  # which takes seconds

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = weight_files(model)[0].parent
    load = getattr(transformers, loader).from_pretrained
    try:
        return load(folder, trust_remote_code=False, local_files_only=True, **how)
    except Exception as error:
        raise UserError(f"transformers cannot load {model} as a vision model ({error})") from error


class _Vision(NamedTuple):
    processor: Any
    network: Any
    pools: bool  # whether the checkpoint has its pooling layer; one that it lacks would be random
    has_class_token: bool


class TransformersEncoder(Encoder):
    """A vision model of `transformers`, with its own preprocessing: its pooled output, class token or mean token.

    Its rows are its last layer's tokens, or the places of its last map.
    """

    def set_up(self, config: Config, rows: bool) -> None:
        self.gives_rows, self.dtype = rows, self.fastest(config, self.rules.transformers_in_bf16)

    @cached_property
    def files(self) -> list[Path]:
        preprocessing = model_files(self.name, "preprocessor_config.json", "processor_config.json")
        return [*weight_files(self.name), *model_files(self.name, "config.json"), *preprocessing]

    @cached_property
    def fingerprint(self) -> str:
        checksum = digest(*map(file_checksum, self.files))
        if not self.rules.mean_token:
            return checksum
        return digest(checksum, "mean") if self.takes_mean else checksum

    @cached_property
    def loaded(self) -> _Vision:
        processor = from_pretrained("AutoImageProcessor", self.name)
        model, loading = from_pretrained("AutoModel", self.name, output_loading_info=True, weights_only=True)
        network = getattr(model, "vision_model", model)  # CLIP and its kin have a text model too
        missing = [key for key in loading["missing_keys"] if network is model or key.startswith("vision_model.")]
        if lacking := [key for key in missing if "pooler" not in key]:
            raise UserError(f"{self.name} lacks the weight {min(lacking)} of a {type(network).__name__}; take another")
        has_class_token = any(re.search("cls_token|class_embedding", name) for name, _ in network.named_parameters())
        return _Vision(processor, network.eval().to(self.device, self.dtype), not missing, has_class_token)

    @cached_property
    @torch.no_grad()
    def takes_mean(self) -> bool:
        """Whether it has neither a pooled output nor a class token. Finding that out is the model's trial."""
        vision = self.loaded
        noise = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)
        try:
            pixels = [self.read(PIL.fromarray(noise))]
            output = self._output(pixels)
            takes_mean = self.rules.mean_token and self._pooled(output) is None and not vision.has_class_token
            once, again = (self._feature(one, takes_mean) for one in (output, self._output(pixels)))
        except Exception as error:
            raise UserError(f"{self.name} gives no feature from a photo's pixels alone ({error})") from error
        if self.rules.mean_token and (once.dim() != 2 or len(once) != 1):
            raise UserError(f"{self.name} gives a photo {tuple(once.shape)} numbers, and no vector; take another")
        if self.rules.mean_token and not torch.allclose(once, again, rtol=1e-3, atol=1e-5):
            raise UserError(f"{self.name} gives one photo other features each time, as masked models do; take another")
        return takes_mean

    def load(self) -> None:
        _ = self.takes_mean

    def read(self, path: Any) -> np.ndarray:
        return self.loaded.processor(read_photo(path), return_tensors="pt")["pixel_values"][0].numpy()

    def _output(self, inputs: list[np.ndarray]) -> Any:
        return self.loaded.network(pixel_values=torch.from_numpy(np.stack(inputs)).to(self.device, self.dtype))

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
            each = [self.encode([pixels]) for pixels in inputs]
            if len({feature.shape for feature in each}) > 1:
                raise UserError(f"{self.name} gives photos of other sizes other numbers of rows; take another")
            return torch.cat(each)
        output = self._output(inputs)
        if not self.gives_rows:
            return self._feature(output, self.takes_mean).float()
        states = output.last_hidden_state.float()
        return states.flatten(2).mT if states.dim() == 4 else states


def is_smolvlm(model: str) -> bool:
    with expecting(settings := model_files(model, "config.json")[0], "a model's config.json"):
        return read_json(settings).get("model_type") in ("idefics3", "smolvlm")


def load_smolvlm(model: str, dtype: torch.dtype) -> Any:
    whole, loading = from_pretrained("AutoModelForImageTextToText", model, dtype=dtype, output_loading_info=True)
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

    def set_up(self, config: Config, rows: bool) -> None:
        self.dtype = self.fastest(config)

    @cached_property
    def preprocessing(self) -> Path:
        return model_files(self.name, "preprocessor_config.json", "processor_config.json")[0]

    @cached_property
    def fingerprint(self) -> str:
        files = [*weight_files(self.name), model_files(self.name, "config.json")[0], self.preprocessing]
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

        model = load_smolvlm(self.name, self.dtype).model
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
