"""A frozen language model as the decoder. It reads the photo through a prefix, and learns through low-rank changes.

python examples/language_model.py --decoder lm --language-model distilbert/distilgpt2 --strategy ratt+ ...

Here `ft` is sequential LoRA, `ratt+` is an adapter per task, and `ratt` learns masks over the adapters' ranks.
"""

import inspect
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
try:
    import ratt  # the checkout
except ModuleNotFoundError:
    import ratt_captioning as ratt  # type: ignore[no-redef]

# The attention's input and the MLP's output, as GPT-2 and Llama name them.
ADAPTED = ("c_attn", "mlp.c_proj", "q_proj", "k_proj", "v_proj", "down_proj")
PREFIX_UNITS = 32
NEVER = -20.0  # the bias of our special tokens that are never written


class LowRank(nn.Module):
    """A frozen linear layer plus B A x (Hu et al., 2022). B starts at 0, so the model starts as it was."""

    def __init__(self, frozen: Any, rank: int) -> None:
        super().__init__()
        outputs, inputs = frozen.weight.shape if isinstance(frozen, nn.Linear) else frozen.weight.T.shape
        self.frozen = frozen
        self.a = nn.Parameter(torch.randn(rank, inputs) / math.sqrt(inputs))
        self.b = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + x @ self.a.T @ self.b.T


def load(name: str) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ratt.UserError(
            f"--language-model {name} is no causal model on the hub or in a folder ({error})"
        ) from error
    return tokenizer, model.requires_grad_(False)


class LanguageModel(ratt.Network):
    method = ratt.Method(
        "lm",
        "Language model",
        reads=("tags",),
        settings={
            "language_model": ratt.setting("distilbert/distilgpt2", "lm: a causal model on the hub, or its folder"),
            "rank": ratt.setting(8, "lm: of each low-rank change", least=1),
            "prefix": ratt.setting(1, "lm: vectors that the photo becomes, before the caption", least=1),
            "shown_tags": ratt.setting(6, "lm: of the likeliest tags, which follow the prefix"),
        },
        defaults=dict(
            lr=2e-3, schedule="decay", epochs=2, first_epochs=2, batch=16, max_words=32, tags=200, tag_folds=3
        ),
    )
    keeps_cache = True
    whole_per_task = True

    def __init__(self, config: ratt.Config, feature_width: int) -> None:
        super().__init__()
        self.tokenizer, model = load(config.language_model)
        self.body = model.base_model
        self.head = model.get_output_embeddings()
        self.embedding = model.get_input_embeddings()
        arguments = inspect.signature(self.body.forward).parameters
        self.cache_argument = "cache" if "cache" in arguments else "past_key_values"  # transformers 5 renamed it
        self.rows = self.embedding.weight.detach(), self.head.weight.detach()  # these stay in fp32
        self.width = self.embedding.embedding_dim
        self.scale = float(self.rows[0].std())  # of a word vector's numbers
        self.see = nn.Linear(feature_width, PREFIX_UNITS)
        self.say = nn.Linear(PREFIX_UNITS, (config.prefix + 1) * self.width)
        self.shown_tags = config.shown_tags
        self.sure = nn.Parameter(torch.randn(self.width))  # added to a tag's vector, times its probability

        units = {"prefix": PREFIX_UNITS}
        roles = {
            "see.weight": ratt.Role(outputs="prefix", inputs="feature"),
            "see.bias": ratt.Role(outputs="prefix", inputs="one"),
            "say.weight": ratt.Role(outputs="stream", inputs="prefix"),
        }
        adapted = [name for name, _ in self.body.named_modules() if name.endswith(ADAPTED)]
        if not adapted:
            raise ratt.UserError(f"{config.language_model} has no layer that ADAPTED names; add its own to that list")
        for name in adapted:
            self.body.set_submodule(name, LowRank(self.body.get_submodule(name), config.rank))
            units[name] = config.rank
            roles[f"body.{name}.a"] = ratt.Role(outputs=name, inputs="stream")
            roles[f"body.{name}.b"] = ratt.Role(outputs="stream", inputs=name)
        self.units, self.roles = units, roles

    def pieces(self, caption: str) -> list[str]:
        return self.tokenizer.tokenize(" " + " ".join(caption.split()), split_special_tokens=True)

    def text(self, pieces: Sequence[str]) -> str:
        return self.tokenizer.convert_tokens_to_string(list(pieces)).strip()

    def word_weights(self, pieces: Sequence[str]) -> ratt.Weights:
        """The first four are ours: padding, start, end and unknown. All of them take the model's end of text."""
        ids = [self.tokenizer.eos_token_id for _ in pieces[:4]] + self.tokenizer.convert_tokens_to_ids(pieces[4:])
        bias = torch.zeros(len(ids)) if self.head.bias is None else self.head.bias[ids].float().cpu()
        bias[[0, 1, 3]] += NEVER
        embed, classifier = self.rows
        return {"embed": embed[ids], "classifier": classifier[ids], "classifier_bias": bias[:, None]}

    def tag_vectors(self, tags: Sequence[str]) -> Tensor:
        """The mean of each tag's pieces, as the model would read them."""
        embed = self.rows[0]
        vectors = torch.zeros(len(tags), self.width)
        for place, tag in enumerate(tags):
            vectors[place] = embed[self.tokenizer.convert_tokens_to_ids(self.pieces(tag))].mean(0)
        return vectors

    def likeliest(self, tags: ratt.Tags) -> Tensor:
        """(captions, --shown-tags, width)."""
        probabilities, places = tags.probabilities.topk(min(self.shown_tags, len(tags.vectors)))
        return tags.vectors[places] + self.scale * probabilities[..., None] * self.sure

    def forward(
        self, words: Tensor, features: Tensor, cache: dict[str, Tensor] | None = None, *, tags: ratt.Tags
    ) -> Tensor:
        """In decoding, `words` is the newest word alone, and `cache` has each layer's keys and values so far."""
        self.body.eval()  # the frozen model's own dropout stays off
        seen = self.scale * self.say(self.see(features).tanh()).unflatten(1, (-1, self.width))
        x = words + seen[:, :1]  # one vector goes to every word, and the others come before the caption
        if not cache:
            x = torch.cat([seen[:, 1:], self.likeliest(tags), x], 1)
        if cache is None:
            return self.body(inputs_embeds=x, use_cache=False).last_hidden_state[:, -words.shape[1] :]

        past = transformers.DynamicCache()
        for layer in range(len(cache) // 2):
            past.update(cache[f"keys {layer}"], cache[f"values {layer}"], layer)
        states = self.body(inputs_embeds=x, use_cache=True, **{self.cache_argument: past}).last_hidden_state
        for layer, (keys, values, *_) in enumerate(past):
            cache |= {f"keys {layer}": keys, f"values {layer}": values}
        return states[:, -1:]


if __name__ == "__main__":
    sys.exit(ratt.main())
