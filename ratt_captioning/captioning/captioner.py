"""All that a run has learned, and captioning with it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import DECODERS, Config
from data import facts_of
from evaluate import References
from models import detect_tags
from ratt_captioning.captioning import consensus
from ratt_captioning.captioning.consensus import Neighbours
from ratt_captioning.captioning.guesser import TaskGuesser
from ratt_captioning.captioning.search import Member, sample, search
from ratt_captioning.captioning.spelling import Spelling
from ratt_captioning.captioning.strategy_memory import refilled, stored
from ratt_captioning.errors import UserError, nearest
from ratt_captioning.fast.batches import Examples
from ratt_captioning.fast.decoder import Decoder, Weights, cast
from ratt_captioning.files import file_checksum
from ratt_captioning.hardware import Hardware
from ratt_captioning.hooks import STRATEGIES, Head, Strategy
from ratt_captioning.methods import ratt_plus, replay, vlm  # noqa: F401 (their classes add themselves to our tables)
from ratt_captioning.methods.authors import RECIPES
from ratt_captioning.methods.networks import NETWORKS, NetworkDecoder
from ratt_captioning.resolving import reads_rows
from ratt_captioning.storage.code import Code, code_of
from ratt_captioning.storage.layouts import config_from, saved_settings
from ratt_captioning.storage.older import rounded_masks, rules_of
from ratt_captioning.text import Tokens, readable, unescaped, written_tokens
from ratt_captioning.vision.encoders import OF_ROWS
from ratt_captioning.vision.rows import Rows, Seen, in_memory, means_of

_CAPTIONING_HOOKS = ("personalise", "units", "by_kind", "hardened")
_PHOTOS_AT_ONCE, _CAPTIONS_AT_ONCE = 64, 512  # in decoding, where features have rows


def strategy_class(name: str) -> type[Strategy]:
    if name not in STRATEGIES:
        raise UserError(f"--strategy {name}: choose from {', '.join(STRATEGIES)}")
    replacing = [base for base in STRATEGIES[name].__mro__ if "network_loss" in vars(base)]
    if clashing := [base for base in replacing if not issubclass(replacing[0], base)]:
        raise UserError(
            f"--strategy {name} cannot combine {replacing[0].__name__} and {clashing[0].__name__}, which each run the "
            "decoder in their own way; give the class a `network_loss` that does both"
        )
    return STRATEGIES[name]


def _strategy_for(config: Config) -> type[Strategy]:
    return RECIPES[config.recipe].strategies.get(config.strategy) or strategy_class(config.strategy)


def new_decoder(config: Config, feature_width: int, rows: int = 1) -> Decoder:
    if config.decoder in NETWORKS:
        return NetworkDecoder(config, feature_width, rows)
    if config.decoder not in DECODERS:
        raise UserError(f"the run's decoder, {config.decoder}, is not ours; use the script that defines it")
    return RECIPES[config.recipe].make_decoder(config, feature_width)


def code_for(config: Config) -> Code:
    """The code that a run would be made with. An unknown strategy is refused."""
    networks = [NETWORKS[config.decoder]] if config.decoder in NETWORKS else []
    return code_of(_strategy_for(config), *networks)


def stand_in_for(kind: type[Strategy]) -> str:
    """The name of our strategy that can caption in a class's place, with the same result; empty if none can.

    That is an ancestor whose hooks for captioning the class has left as they are.
    """
    for name in ("ft", "ratt", "ratt+"):
        ours = STRATEGIES[name]
        overridden = [hook for hook in _CAPTIONING_HOOKS if getattr(kind, hook, None) is not getattr(ours, hook, None)]
        if issubclass(kind, ours) and not overridden:
            return name
    return ""


class Captioner:
    """The shared weights, a head per task, the strategy's memory and the task guesser."""

    def __init__(self, config: Config, hardware: Hardware, width: int, encoder: str = "", rows: int = 1) -> None:
        self.config, self.hardware, self.width, self.encoder = config, hardware, width, encoder
        self.encoder_checksum = ""  # where it is known
        self.shape = (rows, width) if reads_rows(config) else (width,)  # of a feature, as the decoder reads it
        self.decoder = new_decoder(replace(config, encoder=config.encoder or encoder), width, rows)
        self.strategy = _strategy_for(config)(config, self.decoder, hardware)
        if not rules_of(config).masks_keep_values:
            vars(self.strategy)["hardened"] = rounded_masks
        self.names: dict[str, list[str]] = {"word": [], "tag": []}  # over all tasks, in order of arrival
        self.weights: Weights = {}
        self.heads: list[Head] = []
        self.neighbours: dict[str, Neighbours] = {}  # by task, under --neighbours
        self.spellings: dict[str, Spelling] = {}  # by task
        self.guesser = TaskGuesser.empty(width, hardware.device)

    def add_head(self, name: str, vocabulary: Sequence[str], tags: Sequence[str]) -> Head:
        """Make room in the shared weights for a task's new words and tags."""
        picks = {}
        own_names = {}
        for kind, wanted in (("word", vocabulary), ("tag", tags)):
            self.names[kind] = list(dict.fromkeys([*self.names[kind], *wanted]))
            mine = set(wanted)
            places = [place for place, known in enumerate(self.names[kind]) if known in mine]
            picks[kind] = torch.tensor(places, dtype=torch.long, device=self.hardware.device)
            own_names[kind] = [self.names[kind][place] for place in places]
        fresh = self.decoder.draw(len(self.names["word"]), len(self.names["tag"]))
        fresh = {name: weight.to(self.hardware.device) for name, weight in fresh.items()}
        for key, old in self.weights.items():
            fresh[key][..., : old.shape[-2], : old.shape[-1]] = old
        self.weights = fresh
        own = self.strategy.new_own(self.heads, self.weights, picks)
        self.heads.append(Head(name, own_names["word"], own_names["tag"], picks, tagger={}, own=own))
        return self.heads[-1]

    def close_task(
        self,
        head: Head,
        features: Seen,
        captions: Sequence[Sequence[str]],
        val_features: Seen,
        val_captions: Sequence[Sequence[str]],
    ) -> None:
        """Once a task is learned: fix its own parameters, and keep what captioning needs of its images."""
        config = self.config
        head.own = {key: value.detach() for key, value in head.own.items()}
        self.guesser.add(means_of(features), means_of(val_features))
        if config.neighbours:
            some = slice(None, None, math.ceil(len(val_features) / consensus.DECIDING))
            written = proposals([self], head.name, val_features[some], config.beam, samples=consensus.SAMPLES)
            truth = References.of(val_captions[some])
            is_pretrained = bool(self.decoder.vocabulary)
            at_first = consensus.JUDGES_A_QUARTER if is_pretrained else consensus.PROPOSES
            self.neighbours[head.name] = neighbours = Neighbours.sampled(means_of(features), captions, at_first)
            neighbours.choose_trust(means_of(val_features)[some], written, config.neighbours, config.max_words, truth)

    def head(self, name: str) -> Head:
        for head in self.heads:
            if head.name == name:
                return head
        raise UserError(f"the run has no task {name!r}; the nearest are {nearest(name, [h.name for h in self.heads])}")

    def head_or_latest(self, name: str) -> Head:
        """A task not yet learned is decoded as if it were the latest."""
        return next((head for head in self.heads if head.name == name), self.heads[-1])

    @torch.no_grad()
    def view(self, head: Head) -> Weights:
        """The weights that caption one task."""
        weights = self.strategy.personalise(self.decoder.cut(self.weights, head.picks), head)
        open_units = self.decoder.open_units(self.strategy.units(head))
        return cast(self.decoder.cut(weights, open_units), self.hardware.dtype)

    def member(self, head: Head, features: Seen, tags: Tensor | None = None) -> Member:
        tags = detect_tags(head.tagger, means_of(features)) if tags is None else tags
        dtype = self.hardware.dtype
        return Member(self.decoder, self.view(head), head.centred(in_memory(features)).to(dtype), tags.to(dtype))

    def examples(self, head: Head, tokens: Tokens, features: Seen, tags: Tensor | None = None) -> Examples:
        tags = detect_tags(head.tagger, means_of(features)) if tags is None else tags
        examples = self.decoder.examples(tokens, head.vocabulary, features, tags, self.hardware)
        examples.mean = head.mean
        return examples

    def caption(self, head: Head, features: Seen, beam: int = 1, tags: Tensor | None = None) -> list[str]:
        """By search alone."""
        return caption_together([self], head.name, features, beam, [tags], by_consensus=False)

    def as_typed(self, head: Head, caption: str) -> str:
        """A caption as the task's own are typed. A task that was learned before version 0.4 has no spelling."""
        rules = rules_of(self.config)
        if head.name not in self.spellings and not self.decoder.has_own_tokens:
            return readable(caption)
        if head.name in self.neighbours and caption in self.neighbours[head.name].typed:
            return unescaped(caption, rules)
        if self.decoder.has_own_tokens:
            return caption
        return self.spellings[head.name].write(written_tokens(caption, rules))

    def guessed(self, features: Seen) -> Iterator[tuple[Head, list[int], list[float]]]:
        """Each task that is guessed for some images, with their places and the confidence in each."""
        confidences, guesses = self.guesser.probabilities(means_of(features)).max(1)
        for number in guesses.unique().tolist():
            places = (guesses == number).nonzero()[:, 0]
            yield self.heads[number], places.tolist(), confidences[places].tolist()

    def check_features(self, run: object, shape: tuple[int, ...], encoder: str, checksum: str) -> None:
        """Refuse features of another encoder: by its weights where both are known, and otherwise by its name."""
        if shape[-1] != self.width:
            raise UserError(f"{run} reads features of width {self.width}, and these have {shape[-1]}")
        if shape != self.shape:
            raise UserError(f"{run} reads {self.shape[0]} row(s) of each image, and these features have {shape[0]}")
        ours = self.encoder_checksum
        if not ours and not facts_of(self.config.dataset).is_video and Path(self.encoder).is_file():
            ours = file_checksum(self.encoder)
        named_alike = not (self.encoder and encoder) or Path(self.encoder).name == Path(encoder).name
        same = ours == checksum if ours and checksum else named_alike
        if not same and ours and ours.removesuffix(OF_ROWS) == checksum.removesuffix(OF_ROWS):
            raise UserError(
                f"{run} and these features differ in whether {encoder} gave rows or its pooled output; "
                "give --features that were made as the run's were"
            )
        if not same:
            raise UserError(
                f"{run} reads features of {self.encoder} as it was then, and {encoder} has other weights; "
                "give --encoder the ones that it was trained with"
            )

    def saved(self) -> dict[str, Any]:
        return {
            "config": saved_settings(self.config),
            "width": self.width,
            "rows": math.prod(self.shape[:-1]),
            "encoder": self.encoder,
            "encoder_checksum": self.encoder_checksum,
            "captions_as": stand_in_for(type(self.strategy)),
            "names": self.names,
            "weights": self.weights,
            "heads": [vars(head) | {"parent": head.parent and head.parent.name} for head in self.heads],
            "memory": stored(self.strategy.memory),
            "frozen": self.decoder.frozen_checksum,
            "guesser": self.guesser.sums,
            "neighbours": {name: kept.saved() for name, kept in self.neighbours.items()},
            "spellings": {name: spelling._asdict() for name, spelling in self.spellings.items()},
            "held_out": self.guesser.held_out,
        }

    @classmethod
    def from_saved(cls, saved: dict[str, Any], hardware: Hardware, config: Config | None = None) -> "Captioner":
        """Captioning does without the class of a user's strategy, if that captions as one of ours does."""
        config = config or config_from(saved["config"])
        if config.strategy not in STRATEGIES:
            if not saved["captions_as"]:
                raise UserError(f"the run's strategy, {config.strategy}, is not ours; use the script that defines it")
            config = replace(config, strategy=saved["captions_as"])
        model = cls(config, hardware, saved["width"], saved["encoder"], saved["rows"])
        if saved["frozen"] != model.decoder.frozen_checksum:
            raise UserError(f"the frozen weights of --decoder {config.decoder} are not those that the run learned with")
        model.encoder_checksum = saved["encoder_checksum"]
        model.names = saved["names"]
        model.weights = dict(saved["weights"])
        refilled(model.strategy.memory, saved["memory"])
        for head in saved["heads"]:
            parent = model.head(head["parent"]) if head["parent"] else None
            model.heads.append(Head(**head | {"parent": parent}))
        model.neighbours = {name: Neighbours(*kept) for name, kept in saved["neighbours"].items()}
        model.spellings = {name: Spelling(**tables) for name, tables in saved["spellings"].items()}
        model.guesser = TaskGuesser(saved["guesser"], saved["held_out"])
        return model


def proposals(
    models: Sequence[Captioner],
    task: str,
    features: Seen,
    beam: int,
    tags: Sequence[Tensor | None] = (),
    is_scored: bool = True,
    samples: int = 0,
) -> list[list[str]]:
    """For each image, what a model or an ensemble writes: its caption by search, and then some samples.

    `tags` stand in for those that each model would detect.
    """
    first = models[0]
    vocabulary = first.head(task).vocabulary
    if any(model.head(task).vocabulary != vocabulary for model in models):
        raise UserError(f"an ensemble's runs need the same words for task {task!r}; check --min-count")
    size = max(1, min(_PHOTOS_AT_ONCE, _CAPTIONS_AT_ONCE // max(beam, samples)))
    if isinstance(features, Rows) and len(features) > size:  # no decoder that reads rows has tags
        pieces = (features[first : first + size] for first in range(0, len(features), size))
        return [own for some in pieces for own in proposals(models, task, some, beam, (), is_scored, samples)]
    members = [model.member(model.head(task), features, own) for model, own in zip_longest(models, tags)]
    max_words = first.config.max_words or first.head(task).max_words

    def text(caption: list[int]) -> str:
        return first.decoder.text([vocabulary[place] for place in caption])

    found = map(text, search(members, max_words, beam, unk=is_scored and first.config.unk))
    sampled = map(text, sample(members, max_words, samples, consensus.TEMPERATURE) if samples else [])
    return [[caption, *islice(sampled, samples)] for caption in found]


def caption_together(
    models: Sequence[Captioner],
    task: str,
    features: Seen,
    beam: int,
    tags: Sequence[Tensor | None] = (),
    is_scored: bool = True,
    by_consensus: bool = True,
) -> list[str]:
    """Each image's caption: the consensus of `proposals` and of the task's neighbours, if the run keeps those."""
    config = models[0].config
    neighbours = models[0].neighbours.get(task) if by_consensus else None
    written = proposals(models, task, features, beam, tags, is_scored, samples=consensus.SAMPLES if neighbours else 0)
    if not neighbours:
        return [caption for [caption] in written]
    max_words = config.max_words or models[0].head(task).max_words
    return neighbours.consensus(means_of(features), written, config.neighbours, max_words)
