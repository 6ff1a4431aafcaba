"""`--decoder vlm`: SmolVLM's language model, frozen, which learns through low-rank changes (Hu et al., 2022).

So `ft` is sequential LoRA, `ratt+` is a change for each task, and `ratt` learns masks over the changes' ranks.
The model is the one that --encoder names, since it can read the rows of its own vision model alone.

All captions of a photo lie in one sequence, behind one prompt. Each sees the prompt and its own earlier words:

    token      <photo's rows> Describe …   :   a  red  bus   :   a  bus
    position   0 …                   80    81  82  83   84   81  82  83
    owner      the prompt                  first caption     second caption
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from base import UserError, expecting, read_json
from config import named_encoder
from data import PAD, SPECIALS, START, UNKNOWN, Image, unescaped
from fast import padded
from models import Role, State, Weights
from ratt_captioning.methods.networks import Captions, Network
from ratt_captioning.settings import VLM, Config
from ratt_captioning.vision.encoders import model_files
from ratt_captioning.vision.pretrained import SmolVLMEncoder, is_smolvlm, load_smolvlm

# The family's chat template, around a photo's rows. Its last token is our start token.
BEFORE = "<|im_start|>User:<fake_token_around_image><global-img>"
AFTER = "<fake_token_around_image>Describe this image in one sentence.<end_of_utterance>\nAssistant:"
STOP = "<end_of_utterance>"
ADAPTED = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj")
_NEVER = -1e4  # added to a logit, it leaves no chance
_PROMPT = -1  # as the owner of a token. Captions count from 1, since 0 pads


class Described(NamedTuple):
    """What a model's small files say. They are fetched before its weights."""

    name: str
    tokenizer: Any
    text: Any  # the settings of its language model
    shape: tuple[int, int]  # of a photo's feature

    @classmethod
    def of(cls, config: Config) -> "Described":
        import transformers  # which takes seconds

        name = config.encoder or named_encoder(config.features) or VLM.defaults["encoder"]
        how = f"give --encoder {VLM.defaults['encoder']}, or features that it made"
        refusal = UserError(f"--decoder vlm reads the rows of a SmolVLM, and {name} is of another family; {how}")
        if name in ("pixels", "boxes") or name.endswith(".safetensors") or not is_smolvlm(name):
            raise refusal
        settings = model_files(name, "config.json")[0]
        transformers.logging.set_verbosity_error()
        pieces = model_files(name, "tokenizer.json")[0]
        with expecting(settings, "a model's config.json"):
            whole = transformers.AutoConfig.for_model(**read_json(settings))
        read_json(pieces)  # which names the fault of a damaged file
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(pieces))
        if whole.text_config.model_type != "llama" or {"<|im_start|>", STOP} - tokenizer.get_added_vocab().keys():
            raise refusal
        side = whole.vision_config.image_size // whole.vision_config.patch_size // whole.scale_factor
        return cls(name, tokenizer, whole.text_config, (side**2, whole.text_config.hidden_size))

    def ids(self, prompt: str) -> list[int]:
        return self.tokenizer.encode(prompt, add_special_tokens=False)

    def pieces(self, caption: str) -> list[str]:
        """A caption is text, also where it spells one of the model's special tokens."""
        return self.tokenizer.tokenize(" " + " ".join(caption.split()), split_special_tokens=True)


class LowRank(nn.Module):
    """A frozen linear layer plus B A x. B starts at 0, so the model starts as it was."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.a = nn.Parameter(torch.randn(rank, frozen.in_features) / math.sqrt(frozen.in_features))
        self.b = nn.Parameter(torch.zeros(frozen.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.frozen(x), x @ self.a.T, self.b.T)


class Layout:
    """Linear layers read a list of tokens with no padding, and attention reads a sequence for each photo."""

    def __init__(self, photos: Tensor, count: int) -> None:
        self.photos = photos  # (tokens,)
        so_far = (photos[:, None] == torch.arange(count, device=photos.device)).cumsum(0)
        self.columns = so_far.gather(1, photos[:, None])[:, 0] - 1  # (tokens,) each one's place in its sequence
        self.shape = count, int(self.columns.max()) + 1
        self.places = photos * self.shape[1] + self.columns

    def by_photo(self, tokens: Tensor) -> Tensor:
        """(tokens, ...) to (photos, longest sequence, ...), with zeros where a sequence has ended."""
        zeros = tokens.new_zeros(math.prod(self.shape), *tokens.shape[1:])
        return zeros.index_copy(0, self.places, tokens[: len(self.places)]).unflatten(0, self.shape)

    def as_list(self, sequences: Tensor) -> Tensor:
        return sequences.flatten(0, 1).index_select(0, self.places)

    def visible(self, owners: Tensor) -> Tensor:
        """(tokens, longest sequence): what each token sees of its photo's sequence."""
        theirs = self.by_photo(owners)[self.photos]
        is_no_later = torch.arange(self.shape[1], device=owners.device) <= self.columns[:, None]
        return is_no_later & ((theirs == _PROMPT) | (theirs == owners[:, None]))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attention where several heads of queries share one of keys. In bf16 on a CPU, torch's is four times as slow."""
    photos, _, queries, width = q.shape
    grouped = (q / math.sqrt(width)).reshape(photos, k.shape[1], -1, width)
    scores = (grouped @ k.mT).view(photos, -1, queries, k.shape[2]) + mask[:, None]
    return (scores.softmax(3).view(*grouped.shape[:3], -1) @ v).view(q.shape)


class SmolVLM(Network):
    method = VLM
    shares_photos = True
    keeps_cache = True
    whole_per_task = True

    @classmethod
    def check(cls, config: Config, images: Sequence[Image]) -> None:
        if config.centre != "none":
            raise UserError("--decoder vlm must read a photo's rows as they are; leave out --centre")
        model = Described.of(config)
        room = model.text.max_position_embeddings - len(model.ids(BEFORE)) - model.shape[0] - len(model.ids(AFTER))
        for image in images:
            if (longest := max((len(model.pieces(unescaped(text))) for text in image.captions), default=0)) > room:
                raise UserError(f"a caption of {image.id} has {longest:,} tokens, and {room:,} have room; shorten it")
        made_by = named_encoder(config.features, "weights")
        if made_by and made_by != SmolVLMEncoder(model.name, torch.device("cpu")).checksum:
            raise UserError(f"{config.features} was made by other weights than {model.name} has; make it again")

    def __init__(self, config: Config, feature_width: int, rows: int) -> None:
        super().__init__()
        self.described = model = Described.of(config)
        if (rows, feature_width) != model.shape:
            these = f"these features have {rows} of {feature_width}; make them with `features --decoder vlm`"
            raise UserError(f"{model.name} reads {model.shape[0]} rows of {model.shape[1]} numbers, and {these}")
        whole = load_smolvlm(model.name, torch.float32)
        body = whole.model.text_model
        self.layers, self.norm, self.rotary = body.layers, body.norm, body.rotary_emb
        self.matrices = body.embed_tokens.weight.data, whole.lm_head.weight.data
        self.before = nn.Parameter(self.matrices[0][model.ids(BEFORE)], requires_grad=False)
        self.after = nn.Parameter(self.matrices[0][model.ids(AFTER)[:-1]], requires_grad=False)
        ids = model.tokenizer.get_vocab()
        special = {token.content for token in model.tokenizer.added_tokens_decoder.values() if token.special}
        self.vocabulary = sorted(ids.keys() - special, key=ids.get)

        units, roles = {}, {}
        for name in (f"layers.{number}.{part}" for number in range(len(self.layers)) for part in ADAPTED):
            self.set_submodule(name, LowRank(self.get_submodule(name), config.factors))  # type: ignore[arg-type]
            units[name] = config.factors
            roles[f"{name}.a"] = Role(outputs=name, inputs="stream")
            roles[f"{name}.b"] = Role(outputs="stream", inputs=name)
        self.units, self.roles = units, roles

    def pieces(self, caption: str) -> list[str]:
        return self.described.pieces(caption)

    def text(self, pieces: Sequence[str]) -> str:
        """On one line, and without the bytes of a letter that was left unfinished."""
        text = self.described.tokenizer.convert_tokens_to_string(list(pieces))
        return " ".join(text.replace("\N{REPLACEMENT CHARACTER}", "").split())

    def word_weights(self, pieces: Sequence[str]) -> Weights:
        ids = self.described.tokenizer.convert_tokens_to_ids([STOP for _ in SPECIALS] + list(pieces[len(SPECIALS) :]))
        ids[START] = self.described.ids(AFTER)[-1]
        bias = torch.zeros(len(ids), 1)
        bias[[PAD, START, UNKNOWN]] = _NEVER
        embed, classifier = vars(self).pop("matrices")  # which are needed no more
        return {"embed": embed[ids], "classifier": classifier[ids], "classifier_bias": bias}

    def forward(self, words: Tensor, features: Tensor, cache: State | None = None, *, captions: Captions) -> Tensor:
        """In decoding, `cache` has each photo's keys and values so far, and which of them each caption sees."""
        caption, step = (torch.arange(words.shape[1], device=words.device) < captions.steps[:, None]).nonzero().T
        x, photos, owners = words[caption, step], captions.photos[caption], caption + 1
        if not cache:
            around = [part.expand(len(features), -1, -1) for part in (self.before, self.after)]
            prompts = torch.cat([around[0], features, around[1]], 1)
            prompts_photos = torch.arange(len(features), device=x.device).repeat_interleave(prompts.shape[1])
            x = torch.cat([prompts.flatten(0, 1), x])
            photos = torch.cat([prompts_photos, photos])
            owners = torch.cat([torch.full_like(prompts_photos, _PROMPT), owners])
        of_words = slice(len(x) - len(caption), len(x))

        layout = Layout(photos, len(features))
        visible = layout.visible(owners)
        if cache:
            visible = torch.cat([cache["visible"], visible], 1)
        past = None
        if cache is not None:
            cache["visible"] = visible[of_words]
            past = cache.setdefault("past", {})
        states = self._read(x, layout, visible, past)[of_words]
        return states.new_zeros(words.shape).index_put((caption, step), states)

    def _read(self, x: Tensor, layout: Layout, visible: Tensor, past: dict[int, Tensor] | None) -> Tensor:
        """Llama's layers on a list of tokens. The sums run in fp32, and the products in the precision of `x`."""
        stream = padded(x).float()
        positions = layout.by_photo(visible.sum(1) - 1)
        cos, sin = (turn[:, None].to(x.dtype) for turn in self.rotary(stream, positions))
        mask = layout.by_photo(torch.where(visible, 0, _NEVER).to(x.dtype))  # (photos, queries, keys)

        def normed(norm: Any) -> Tensor:
            return F.rms_norm(stream, stream.shape[1:], eps=norm.variance_epsilon).to(x.dtype) * norm.weight

        def turned(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        for number, layer in enumerate(self.layers):
            attention = layer.self_attn
            h = normed(layer.input_layernorm)
            q, k, v = (
                layout.by_photo(linear(h)).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
                for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
            )  # (photos, heads, sequence, a head's width)
            q, k = turned(q), turned(k)
            if past is not None:
                new = torch.stack([k, v])
                past[number] = torch.cat([past[number], new], 3) if number in past else new
                k, v = past[number]
            mixed = attend(q, k, v, mask)
            stream = stream + attention.o_proj(padded(layout.as_list(mixed.transpose(1, 2)).flatten(1)))
            stream = stream + layer.mlp(normed(layer.post_attention_layernorm))
        return normed(self.norm)
