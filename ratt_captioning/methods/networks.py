"""A decoder of your own: any causal `torch.nn.Module`, between our word embedding and our classifier.

`Network` is what a user writes, as in examples/transformer.py. `NetworkDecoder` makes it one of our decoders, which
hold no weights: it calls the module with whichever weights it is handed.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from base import UserError, seed_for
from config import DECODERS, Method, declare
from data import SPECIALS, Image, Tokens
from fast import Batch, Examples
from models import DECODER_CLASSES, Decoder, Role, State, Weights, cast
from ratt_captioning.settings import Config, reads_rows
from ratt_captioning.storage.older import Rules

_PREFIX = "network."  # of the module's weights, among ours
_NO_ROLE = Role("fixed", "fixed")  # no unit is of this kind, so all of them count as taken after the first task
_LARGE = 10**6  # parameters, from which on a module's padding costs a CPU more than further calls do
_LENGTH_GROUPS = 4
_SLOTS_AT_ONCE = 1024  # where each has a logit for all of a pretrained model's words
NETWORKS: dict[str, type["Network"]] = {}


class Captions(NamedTuple):
    """A module that `shares_photos` is given this as `forward(..., captions=)`."""

    photos: Tensor  # (captions,) each one's place in `features`
    steps: Tensor  # (captions,) how many of its words are no padding


class Network(nn.Module):
    """Subclass this and set `method`, and the class is ready for --decoder. It is made as `cls(config, feature_width)`.

    `forward(words, features)` maps (captions, steps, --embedding) word vectors, the start token's first, and
    (captions, feature_width) features to (captions, steps, --hidden) states. No state may depend on a later word.

    If its `method` reads "rows", it is made as `cls(config, feature_width, rows)`, and its features are
    (captions, rows, feature_width).
    """

    method: ClassVar[Method]  # its name, label, settings and defaults
    units: Mapping[str, int] = {}  # what RATT may mask: a name for each kind of unit, and their number
    roles: Mapping[str, Role] = {}  # by the name of a parameter, the kinds of unit that it joins

    # The rest is for a pretrained model, as in vlm.py.
    vocabulary: Sequence[str] = ()  # the tokens that every task may write; `word_weights` has their rows
    shares_photos = False  # `features` then has each photo once, and a batch has a photo's captions together
    keeps_cache = False  # in decoding, `forward` is then given the newest word alone, and a dict to update
    whole_per_task = False  # under ratt+, each task then has a change to every learned weight, in full precision

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            if cls.method is not DECODERS.get(cls.method.name) or cls.method.name in DECODER_CLASSES:
                declare(cls.method, DECODERS)
            DECODER_CLASSES[cls.method.name] = NetworkDecoder
            NETWORKS[cls.method.name] = cls

    @classmethod
    def check(cls, config: Config, images: Sequence[Image]) -> None:
        """Before any photo is encoded: raise a `UserError` for settings or captions that the module cannot take."""

    def pieces(self, caption: str) -> list[str]:
        """Override this and `text` to have tokens of your own. With no `vocabulary`, a task has its captions'."""
        raise NotImplementedError

    def text(self, pieces: Sequence[str]) -> str:
        return " ".join(pieces)

    def word_weights(self, pieces: Sequence[str]) -> Weights:
        """Frozen rows of "embed", "classifier" and "classifier_bias" for our four special tokens and `vocabulary`."""
        raise NotImplementedError


class NetworkDecoder(Decoder):
    """Parameters that need no gradient are frozen: they stay in the module, and a run stores only their checksum."""

    graphs = False  # a module may do what a CUDA graph cannot record

    def __init__(self, config: Config, feature_width: int, rows: int = 1) -> None:
        super().__init__(config, feature_width)
        if "tags" in NETWORKS[config.decoder].method.reads:
            raise self._refuse('a Network is given no tags; take "tags" out of its `reads`')
        shape = (rows, feature_width) if reads_rows(config) else (feature_width,)
        self.parts: dict[str, str] = {}  # a weight's name in ratt+'s --own, where its own name does not show it
        self.words: Weights = {}  # a pretrained module's frozen embedding and classifier
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed_for(config.seed, "network"))
            self.network = NETWORKS[config.decoder](config, *reversed(shape))
            if bool(self.network.vocabulary) == (type(self.network).word_weights is Network.word_weights):
                raise self._refuse("`word_weights` and `vocabulary` go together; give it both or neither")
            if self.network.vocabulary:
                self._take_words()
            self._check_behaviour(shape)
        self.has_own_tokens = type(self.network).pieces is not Network.pieces
        if self.network.shares_photos:
            self.examples = ByPhoto
        self.placed: tuple[torch.device, torch.dtype] | None = None
        learned = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        self.frozen_checksum = self._frozen_checksum()
        self.is_recurrent = any(isinstance(module, nn.RNNBase) for module in self.network.modules())
        self.is_large = sum(parameter.numel() for parameter in self.network.parameters()) > _LARGE
        self.shapes = {name: parameter.shape for name, parameter in learned.items()}
        self.first = {_PREFIX + name: self._as_matrix(name, p).clone() for name, p in learned.items()}
        self.units = {kind: (count,) for kind, count in self.network.units.items()}
        del self.roles["recurrent_bias"]
        self.ours = list(self.roles)
        for name, parameter in learned.items():
            role = self.network.roles.get(name, _NO_ROLE)
            self.roles[_PREFIX + name] = role
            self.parts[_PREFIX + name] = self._part(parameter, role)
        self._check_roles()

    @classmethod
    def check(cls, config: Any, images: Sequence[Image]) -> None:
        NETWORKS[config.decoder].check(config, images)

    def _take_words(self) -> None:
        """They stay out of the weights, which Adam trains and a run stores. Those keep their rows, with no columns."""
        self.vocabulary = [*SPECIALS, *self.network.vocabulary]
        self.words = self.network.word_weights(self.vocabulary)
        for name in ("embed", "classifier", "classifier_bias"):
            if len(self.words.get(name, ())) != len(self.vocabulary):
                raise self._refuse(f"`word_weights` must return {name!r}, with a row for each of the pieces")
        self.widths |= {"x": self.words["embed"].shape[1], "h": self.words["classifier"].shape[1]}
        self.parts = dict.fromkeys(self.words, "frozen")
        self.slots_at_once = _SLOTS_AT_ONCE

    def _as_matrix(self, name: str, parameter: Tensor) -> Tensor:
        """A bias is one column. torch lays its gates' rows one after another, and we as (gates, units, inputs)."""
        matrix = parameter.detach().reshape(len(parameter) if parameter.dim() else 1, -1)
        role = self.network.roles.get(name, _NO_ROLE)
        units = self.network.units.get(role.outputs, len(matrix))
        return matrix.unflatten(0, (-1, units)) if role.gated and len(matrix) % units == 0 else matrix

    def _part(self, parameter: Tensor, role: Role) -> str:
        """A weight's name in ratt+'s --own."""
        if parameter.dim() < 2 or self.network.whole_per_task:
            return "bias"  # which a task changes whole
        return "image" if role.inputs == "feature" else "recurrent"

    def _refuse(self, cause: str) -> UserError:
        return UserError(f"--decoder {self.config.decoder}: {cause}")

    @torch.no_grad()
    def _check_behaviour(self, shape: tuple[int, ...]) -> None:
        """Try the module on made-up inputs, for the faults that would give wrong results in silence."""
        words = torch.randn(2, 3, self.widths["x"])
        features = torch.randn(2, *shape)
        extra = {"captions": Captions(torch.tensor([0, 0]), torch.tensor([3, 3]))} if self.network.shares_photos else {}
        buffers = {name: buffer.clone() for name, buffer in self.network.named_buffers()}
        states = self.network.train()(words, features, **extra)
        if states.shape != (2, 3, self.widths["h"]):
            raise self._refuse(f"its states are {tuple(states.shape)}; they must be (captions, steps, --hidden)")
        for name, buffer in self.network.named_buffers():
            if name not in buffers or not torch.equal(buffer, buffers[name]):
                raise self._refuse(f"training changes its buffer {name}, which no run stores; use a layer without one")
        before = self.network.eval()(words, features, **extra)
        words[0, -1] = torch.randn(self.widths["x"])
        after = self.network(words, features, **extra)
        if not all(torch.allclose(before[part], after[part], atol=1e-5) for part in (np.s_[0, :-1], 1)):
            raise self._refuse("a state depends on a later word or on another caption; give it a causal mask")

    def _check_roles(self) -> None:
        if unknown := self.network.roles.keys() - self.shapes.keys():
            raise self._refuse(f"`roles` names {min(unknown)}, which is not among its learned parameters")
        for name, role in self.network.roles.items():
            for kind, size in zip((role.outputs, role.inputs), self.first[_PREFIX + name].shape[-2:], strict=True):
                if kind in ("word", "tag"):
                    raise self._refuse(f"the role of {name} has the kind {kind!r}, which is ours; choose another name")
                if size != self.network.units.get(kind, size):
                    how = "if it stacks gates, give its role gated=True"
                    raise self._refuse(f"{name} has {size} units of the kind {kind!r}, and `units` has others; {how}")
        if unread := self.units.keys() - {role.inputs for role in self.roles.values()}:
            raise self._refuse(f"no role has the units {min(unread)!r} as its inputs, so nothing would mask them")

    def _frozen_checksum(self) -> str:
        frozen = [parameter for parameter in self.network.parameters() if not parameter.requires_grad]
        checksum = hashlib.sha256()
        for parameter in [*frozen, *self.words.values()]:
            checksum.update(parameter.float().contiguous().numpy().data)
        return checksum.hexdigest() if frozen or self.words else ""

    def draw(self, words: int, tags: int) -> Weights:
        ours = {key: torch.zeros(words, 0) if self.words else self.draw_weight(key, words, tags) for key in self.ours}
        return ours | {name: weight.clone() for name, weight in self.first.items()}

    def tokens(self, captions: Sequence[Sequence[str]]) -> Tokens:
        return Tokens.of(captions, Rules(self.config.tokens), cut=self.network.pieces if self.has_own_tokens else None)

    def text(self, words: Sequence[str]) -> str:
        return super().text(words) if type(self.network).text is Network.text else self.network.text(words)

    @staticmethod
    def open_units(masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A module keeps its shapes, so closed units stay in."""
        return {}

    def _place(self, device: torch.device, dtype: torch.dtype) -> None:
        """The frozen parameters take the precision of the products once, and not at every call."""
        if self.placed != (device, dtype):
            self.network.to(device)
            for parameter in self.network.parameters():
                if not parameter.requires_grad and parameter.is_floating_point():
                    parameter.data = parameter.data.to(dtype)
            self.words = cast({name: weight.to(device) for name, weight in self.words.items()}, dtype)
            self.placed = device, dtype

    def _embedded(self, w: Weights, words: Tensor, features: Tensor) -> Tensor:
        self._place(features.device, features.dtype)
        return F.embedding(words, (self.words or w)["embed"])

    def _states(
        self, w: Weights, x: Tensor, features: Tensor, captions: Captions, *cache: State, training: bool = False
    ) -> Tensor:
        """(captions, steps, hidden). `features` has each photo once."""
        extra = {"captions": captions} if self.network.shares_photos else {}
        inputs = (x.to(features.dtype), features if extra else features[captions.photos], *cache)
        parameters: dict[str, Any] = {name: w[_PREFIX + name].view(shape) for name, shape in self.shapes.items()}
        self.network.train(training)
        # cuDNN's recurrent layers move their weights into one buffer, and have no backward pass in eval mode.
        kernels = torch.backends.cudnn.flags(enabled=False) if self.is_recurrent else nullcontext()
        in_bf16 = torch.autocast(features.device.type, enabled=features.dtype == torch.bfloat16, dtype=torch.bfloat16)
        with kernels, in_bf16:
            states = torch.func.functional_call(self.network, parameters, inputs, extra)
        return states.to(features.dtype)

    def outputs(self, w: Weights, batch: Batch, training: bool = False) -> Tensor:
        dropout = self.config.dropout if training else 0.0
        words = batch.inputs.new_zeros(batch.sizes[0], len(batch.sizes))  # (captions, steps), padded at the end
        words[batch.rows, batch.times] = batch.inputs
        x = F.dropout(self._embedded(w, words, batch.features), dropout)
        features, captions = self._photos(batch)
        groups = []
        for rows, steps in self._length_groups(batch):
            some = Captions(captions.photos[rows], captions.steps[rows])
            group = self._states(w, x[rows, :steps], features, some, training=training)
            groups.append(F.pad(group, (0, 0, 0, len(batch.sizes) - steps)))
        states = torch.cat(groups)[batch.rows, batch.times]
        # Strategies count on a gradient for every weight. This gives one of 0 to those that are never read.
        nothing = 0 * torch.cat([weight.flatten()[:1] for weight in w.values()]).sum()
        return F.dropout(states + nothing, dropout).to(states.dtype)

    def _photos(self, batch: Batch) -> tuple[Tensor, Captions]:
        """The features of a batch's photos, and the photo of each caption."""
        own = torch.arange(len(batch.features), device=batch.rows.device)
        steps = torch.zeros_like(own).scatter_reduce(0, batch.rows, batch.real * (batch.times + 1), "amax")
        if not self.network.shares_photos:
            return batch.features, Captions(own, steps)
        first_with_same = (batch.images[:, None] == batch.images).int().argmax(1)
        firsts, photos = first_with_same.unique(return_inverse=True)
        return batch.features[firsts], Captions(photos, steps)

    def _length_groups(self, batch: Batch) -> list[tuple[slice, int]]:
        """Captions of like length, and the steps of their longest. A third of a whole batch would be padding."""
        count = batch.sizes[0]
        is_worth_it = self.is_large and not batch.inputs.is_cuda and not self.network.shares_photos
        size = math.ceil(count / _LENGTH_GROUPS) if is_worth_it else count
        return [(slice(first, first + size), sum(n > first for n in batch.sizes)) for first in range(0, count, size)]

    def logits(self, w: Weights, batch: Batch, training: bool = False) -> Tensor:
        if self.words:  # which take no fillers
            return self.classify(w, self.outputs(w, batch, training))
        return super().logits(w, batch, training)

    def classify(self, w: Weights, h: Tensor) -> Tensor:
        return super().classify(self.words or w, h)

    def start(self, w: Weights, features: Tensor, tags: Tensor) -> State:
        """The features are in a tuple, so that they stay as they are when captions end or branch."""
        return {"photos": torch.arange(len(features), device=features.device), "features": (features,)}

    def step(self, w: Weights, state: State, words: Tensor) -> tuple[Tensor, State]:
        """A module that keeps no cache reads the whole caption so far again."""
        kept = dict(state)
        photos, [features] = kept.pop("photos"), kept.pop("features")
        x = self._embedded(w, words, features)[:, None]
        if not self.network.keeps_cache:
            x = kept["read"] = torch.cat([kept["read"], x], 1) if kept else x
        captions = Captions(photos, torch.full_like(photos, x.shape[1]))
        states = self._states(w, x, features, captions, *([kept] if self.network.keeps_cache else []))
        return self.classify(w, states[:, -1]), state | kept


class ByPhoto(Examples):
    """For a module that reads a photo once for all its captions."""

    def shuffled(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        turns = rng.permutation(len(self.features))[self.images]
        return np.split(turns.argsort(kind="stable"), range(size, len(self), size))
