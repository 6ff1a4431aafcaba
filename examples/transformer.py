"""A Transformer as the decoder. RATT masks its feed-forward units; all else is frozen after the first task.

python examples/transformer.py --decoder transformer --strategy ratt
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
try:
    import ratt  # the checkout
except ModuleNotFoundError:
    import ratt_captioning as ratt  # type: ignore[no-redef]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.queries_keys_values = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, inner)
        self.down = nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        projected = self.queries_keys_values(self.attention_norm(x))  # (captions, steps, 3·width)
        q, k, v = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # (captions, heads, steps, ·)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Transformer(ratt.Network):
    method = ratt.Method(
        "transformer",
        "Transformer",
        settings={
            "layers": ratt.setting(2, "transformer: blocks", least=1),
            "heads": ratt.setting(4, "transformer: attention heads", least=1),
        },
    )

    def __init__(self, config: ratt.Config, feature_width: int) -> None:
        super().__init__()
        width = config.hidden
        inner = 4 * config.hidden
        if width % config.heads:
            raise ratt.UserError(f"--hidden {width} must be a multiple of --heads {config.heads}")
        self.words = nn.Linear(config.embedding, width)
        self.image = nn.Linear(feature_width, width)
        self.blocks = nn.Sequential(*(Block(width, config.heads, inner) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(width)

        # Only `down` reads a block's inner units, and it is linear, so masking them is exact. The residual stream is
        # read by layer norms and by attention, so it is no kind of unit.
        self.units = {f"inner{number}": inner for number in range(config.layers)}
        roles = {"image.weight": ratt.Role(outputs="stream", inputs="feature")}
        for number, kind in enumerate(self.units):
            roles[f"blocks.{number}.up.weight"] = ratt.Role(outputs=kind, inputs="stream")
            roles[f"blocks.{number}.up.bias"] = ratt.Role(outputs=kind, inputs="one")
            roles[f"blocks.{number}.down.weight"] = ratt.Role(outputs="stream", inputs=kind)
        self.roles = roles

    def forward(self, words: Tensor, features: Tensor) -> Tensor:
        x = self.words(words) + self.image(features)[:, None]  # every step sees the image
        return self.norm(self.blocks(x + positions(x).to(x.dtype)))


def positions(x: Tensor) -> Tensor:
    """(steps, width) sines and cosines, so that a caption may have any length."""
    _, steps, width = x.shape
    rates = 10_000 ** -torch.linspace(0, 1, (width + 1) // 2, device=x.device)
    angles = torch.arange(steps, device=x.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :width]


if __name__ == "__main__":
    sys.exit(ratt.main())
