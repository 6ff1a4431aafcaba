"""train.py's `Model` as a product: with consensus, spelling, the task guesser, ensembles and a saved form."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from base import UserError, nearest
from data import facts_of, unescaped, written_tokens
from evaluate import References
from fast import Hardware
from models import Weights, detect_tags, search
from ratt_captioning import methods  # noqa: F401 (its classes add themselves to our tables)
from ratt_captioning.captioning import consensus
from ratt_captioning.captioning.consensus import Neighbours
from ratt_captioning.captioning.guesser import TaskGuesser
from ratt_captioning.captioning.spelling import Spelling, readable
from ratt_captioning.files import file_checksum
from ratt_captioning.settings import Config, reads_rows
from ratt_captioning.storage.layouts import config_from, saved_settings
from ratt_captioning.storage.memory import revived, stored
from ratt_captioning.storage.older import rounded_masks, rules_of
from ratt_captioning.vision.encoders import OF_ROWS
from ratt_captioning.vision.feature_files import Rows, means_of
from strategies import STRATEGIES, Head, Source, Strategy
from train import Model, TaskData, refilled

_CAPTIONING_HOOKS = ("personalise", "units", "by_kind", "hardened")
Edit = Callable[[Head, Tensor], Tensor] | None  # from a head's detected tags to those that it reads
_FEW = 10  # photos
_PHOTOS_AT_ONCE, _CAPTIONS_AT_ONCE = 64, 512  # in decoding, where features have rows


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


class Captioner(Model):
    def __init__(self, config: Config, hardware: Hardware, width: int, encoder: str = "", rows: int = 1) -> None:
        super().__init__(replace(config, encoder=config.encoder or encoder), hardware, width, rows)
        self.config: Config = config
        self.encoder = encoder
        self.encoder_checksum = ""  # where it is known
        self.shape = (rows, width) if reads_rows(config) else (width,)  # of a feature, as the decoder reads it
        if not rules_of(config).masks_keep_values:
            vars(self.strategy)["hardened"] = rounded_masks
        self.neighbours: dict[str, Neighbours] = {}  # by task, under --neighbours
        self.spellings: dict[str, Spelling] = {}  # by task
        self.guesser = TaskGuesser.empty(width, hardware.device)
        self.others: list[Captioner] = []  # an ensemble's further members
        self.views: dict[str, Weights] | None = None  # by task, while the weights stand still

    def begin_task(self, task: TaskData, fitted: Weights) -> Source:
        self.spellings[task.name] = Spelling.learned(task.train.captions, task.train.tokens, set(task.vocabulary))
        return super().begin_task(task, fitted)

    def mean_for(self, features: Tensor) -> Tensor | None:
        """A checkpoint holds the mean, and that of a few photos would give them away."""
        is_few = len(features) < _FEW and rules_of(self.config).hides_small_means
        return next((head.mean for head in self.heads[:1]), None) if is_few else super().mean_for(features)

    def close_task(self, head: Head, task: TaskData) -> None:
        """Keep what captioning needs of the task's images."""
        super().close_task(head, task)
        config = self.config
        train, val = task.train, task.val
        self.guesser.add(means_of(train.features), means_of(val.features))
        if config.neighbours:
            some = slice(None, None, math.ceil(len(val.images) / consensus.DECIDING))
            written = self.proposals(head, val.features[some], config.beam, samples=consensus.SAMPLES)
            truth = References.of(val.captions[some])
            is_pretrained = bool(self.decoder.vocabulary)
            at_first = consensus.JUDGES_A_QUARTER if is_pretrained else consensus.PROPOSES
            self.neighbours[head.name] = kept = Neighbours.sampled(train.features, train.captions, at_first)
            kept.choose_trust(val.features[some], written, config.neighbours, config.max_words, truth)

    def view(self, head: Head) -> Weights:
        if self.views is None:
            return super().view(head)
        return self.views.get(head.name) or self.views.setdefault(head.name, super().view(head))

    def caption(self, head: Head, features: Tensor, beam: int = 1) -> list[str]:
        """By search alone."""
        return [caption for [caption] in self.proposals(head, features, beam)]

    def proposals(
        self, head: Head, features: Tensor, beam: int, edit: Edit = None, unk: bool = True, samples: int = 0
    ) -> list[list[str]]:
        """For each image, what the model or the ensemble writes: its caption by search, and then some samples."""
        size = max(1, min(_PHOTOS_AT_ONCE, _CAPTIONS_AT_ONCE // max(beam, samples)))
        if isinstance(features, Rows) and len(features) > size:
            pieces = (features[first : first + size] for first in range(0, len(features), size))
            return [own for some in pieces for own in self.proposals(head, some, beam, edit, unk, samples)]
        members = []
        for model in [self, *self.others]:
            own = model.head(head.name)
            if own.vocabulary != head.vocabulary:
                raise UserError(f"an ensemble's runs need the same words for task {head.name!r}; check --min-count")
            members.append(model.member(own, features, edit(own, detect_tags(own.tagger, features)) if edit else None))
        found = self.text(head, search(members, self.max_words(head), beam, unk and self.config.unk))
        sampled = iter(self.text(head, consensus.sample(members, self.max_words(head), samples)) if samples else [])
        return [[caption, *islice(sampled, samples)] for caption in found]

    def best_captions(self, head: Head, features: Tensor, beam: int, edit: Edit = None, unk: bool = True) -> list[str]:
        """The consensus of `proposals` and of the task's neighbours, if there are any. Those would undo an edit."""
        if edit or head.name not in self.neighbours:
            return [caption for [caption] in self.proposals(head, features, beam, edit, unk)]
        written = self.proposals(head, features, beam, unk=unk, samples=consensus.SAMPLES)
        neighbours = self.neighbours[head.name]
        return neighbours.consensus(features, written, self.config.neighbours, self.max_words(head))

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

    def guessed(self, features: Tensor, task: str = "") -> Iterator[tuple[Head, list[int], list[float]]]:
        """Each task that is guessed for some images, with their places and the confidence in each; or the one given."""
        if task:
            yield self.head(task), list(range(len(features))), []
            return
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
            how = "give --features that were made as the run's were"
            raise UserError(f"{run} and these differ in whether {encoder} gave rows or its pooled output; {how}")
        if not same:
            how = "give --encoder the ones that it was trained with"
            raise UserError(f"{run} reads {self.encoder} as it was then, and {encoder} has other weights; {how}")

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
            "classifier": self.guesser.classifier,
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
        refilled(model.strategy.memory, revived(saved["memory"]))
        for head in saved["heads"]:
            parent = model.head(head["parent"]) if head["parent"] else None
            model.heads.append(Head(**head | {"parent": parent}))
        model.neighbours = {name: Neighbours(*kept) for name, kept in saved["neighbours"].items()}
        model.spellings = {name: Spelling(**tables) for name, tables in saved["spellings"].items()}
        model.guesser = TaskGuesser(saved["guesser"], saved["held_out"], saved["classifier"])
        return model


def edit_tags(head: Head, tags: Tensor, only: Sequence[str] = (), swaps: Sequence[tuple[str, str]] = ()) -> Tensor:
    """The poster's edits: keep only some tags, at probability 1; or hand one tag's probability to another."""

    def place(tag: str) -> int:
        if tag not in head.tags:
            raise UserError(f"task {head.name!r} has no tag {tag!r}; the nearest are {nearest(tag, head.tags)}")
        return head.tags.index(tag)

    edited = tags.clone()
    if only:
        edited.zero_()[:, [place(tag) for tag in only]] = 1
    before = edited.clone()
    edited[:, [place(old) for old, _ in swaps]] = 0
    for old, new in swaps:
        edited[:, place(new)] = torch.maximum(edited[:, place(new)], before[:, place(old)])
    return edited


def top_tags(head: Head, tags: Tensor, most: int = 8) -> list[dict[str, float]]:
    values, places = tags.topk(min(most, tags.shape[1]))
    each = (zip(*row, strict=True) for row in zip(places.tolist(), values.tolist(), strict=True))
    return [{head.tags[place]: round(value, 3) for place, value in own if value > 0} for own in each]
