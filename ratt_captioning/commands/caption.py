"""`caption` and `load`: a finished run's captions for new photos."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image as PIL
from torch import Tensor

from data import facts_of
from models import detect_tags
from ratt_captioning.captioning.captioner import Captioner, caption_together
from ratt_captioning.captioning.tags import edit_tags, top_tags
from ratt_captioning.datasets.tasks import Image
from ratt_captioning.errors import UserError, say
from ratt_captioning.files import PHOTO_SUFFIXES, VIDEO_SUFFIXES, visible_files
from ratt_captioning.hardware import Hardware, choose
from ratt_captioning.resolving import reads_rows, tidied
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import PRIVATE, config_from
from ratt_captioning.text import clean
from ratt_captioning.vision import features
from ratt_captioning.vision.encoders import OF_ROWS, Encoder
from ratt_captioning.vision.feature_files import Features, Gathered
from ratt_captioning.vision.features import make_encoder
from ratt_captioning.vision.rows import means_of

_WORTH_CACHING = 32  # photos in one call. Each call adds a file to the cache, which every later one opens
_Photo = str | Path | PIL.Image


def load_models(run: str | Path, hardware: Hardware, encoder: str = "") -> list[Captioner]:
    """A run's model, or an ensemble's members. `encoder` says where theirs is now, for a decoder that is part of it."""
    folder = RunFolder(run)
    if not folder.has("checkpoint.pt"):
        raise UserError(f"{folder.path} has no checkpoint.pt; name first a run folder with a finished task")
    saved = folder.load("checkpoint.pt", hardware.device)
    if "record" not in saved and saved["model"]["config"]["neighbours"]:
        say(f"note: {folder.path} has no {PRIVATE}, so it captions by search alone, with no neighbours")
    models = []
    for model in (saved["model"], *saved["others"]):
        config = config_from(model["config"])
        models.append(Captioner.from_saved(model, hardware, replace(config, encoder=encoder or config.encoder)))
    return models


def list_files(paths: Sequence[str | Path], suffixes: Sequence[str]) -> list[str]:
    files: list[Path] = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(path)
            continue
        inside = visible_files(path)
        if others := [file for file in inside if file.suffix.lower() not in suffixes]:
            say(f"{path}: passing over {len(others)} file(s) of other kinds (the first: {others[0].name})")
        if len(others) == len(inside):
            raise UserError(f"{path} holds nothing to caption")
        files += [file for file in inside if file.suffix.lower() in suffixes]
    return list(map(str, files))


def encoder_of(model: Captioner, name: str) -> Encoder:
    if not (name or model.encoder):
        raise UserError("the run's feature file does not say which encoder made it; name that with --encoder")
    rows = model.encoder_checksum.endswith(OF_ROWS) if model.encoder_checksum else None
    encoder = make_encoder(name or model.encoder, model.config, model.hardware.device, rows)  # in the run's precision
    model.check_features("the run", model.shape, encoder.name, encoder.checksum)
    return encoder


def encode(model: Captioner, images: Sequence[Image], encoder: Encoder, skip_missing: bool) -> Features:
    found = features.extract(encoder, images, skip_missing, len(images) >= _WORTH_CACHING, reads_rows(model.config))
    model.check_features("the run", found.shape, found.encoder, found.checksum)
    return found


def _add_array(gathered: Gathered, array: np.ndarray | Tensor, width: int) -> list[str]:
    """One vector, or a feature for each photo. Returns their ids."""
    array = np.atleast_2d(array.detach().float().cpu().numpy() if isinstance(array, Tensor) else array).copy()
    if array.ndim > 2 and array.shape[-1] != width:
        raise UserError(f"an array is read as a row of features for each photo, not as {array.shape}; give a PIL image")
    if ids := list(map(str, range(len(array)))):
        gathered.add(ids, array, "the array")
    return ids


class LoadedRun:
    """A run's model and encoder, loaded once: what `ratt.load` returns."""

    def __init__(self, run: str | Path, encoder: str = "", device: str = "auto", precision: str = "auto") -> None:
        self._encoder_name = tidied({"encoder": encoder})["encoder"]
        self._models = load_models(run, choose(device, precision), self._encoder_name)
        if encoder:  # a wrong one is refused at once
            self._encoder = encoder_of(self._models[0], self._encoder_name)
        self.tasks = [head.name for head in self._models[0].heads]

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_of(self._models[0], self._encoder_name)

    def caption(
        self,
        photos: _Photo | Iterable[_Photo] | np.ndarray | Tensor,
        *,
        task: str = "",
        beam: int | None = None,
        only_tags: Sequence[str] = (),
        replace_tags: Sequence[tuple[str, str]] = (),
        skip_missing: bool = False,
    ) -> list[dict[str, Any]]:
        """For each photo, or row of features: its file, task, caption and any tags.

        With no task, or with "auto" if none has that name, it is guessed, which adds `confidence` and `fits_no_task`.
        """
        first = self._models[0]
        beam = first.config.beam if beam is None else tidied({"beam": beam})["beam"]
        is_guessed = not task or (task == "auto" and task not in self.tasks)
        heads = first.heads if is_guessed else [first.head(clean(task))]
        if (only_tags or replace_tags) and not first.decoder.reads_tags:
            raise UserError(f"the decoder {first.config.decoder} reads no tags, so there are none to edit")
        if len(heads) == 1:  # refuse an unknown tag before the photos are read
            edit_tags(heads[0], torch.zeros(1, len(heads[0].tags)), only_tags, replace_tags)
        gathered = Gathered(reads_rows(first.config))
        if not (read := self._read(photos, gathered, skip_missing)):
            return []
        results: list[dict[str, Any]] = [{"file": file} for file, _ in read]
        found = gathered.whole()
        first.check_features("the run", found.shape, encoder="", checksum="")
        seen = found.seen((name for _, name in read), first.hardware.device)

        if len(heads) > 1:
            routes = list(first.guessed(seen))
        else:
            routes = [(heads[0], list(range(len(read))), [])]
        strangers = first.guesser.fits_none(means_of(seen)) if is_guessed else []
        for head, places, confidences in routes:
            own = [model.head(head.name) for model in self._models]
            detected = [detect_tags(h.tagger, means_of(seen)[places]) for h in own]
            edited = [edit_tags(h, tags, only_tags, replace_tags) for h, tags in zip(own, detected, strict=True)]
            as_detected = not (only_tags or replace_tags)  # the neighbours' captions would undo an edit
            captions = caption_together(
                self._models, head.name, seen[places], beam, edited, is_scored=False, by_consensus=as_detected
            )
            for i, tags in enumerate(top_tags(head, detected[0])):
                result = results[places[i]]
                result["task"] = head.name
                if confidences:
                    result["confidence"] = round(confidences[i], 3)
                result["caption"] = first.as_typed(head, captions[i])
                if strangers:
                    result["fits_no_task"] = strangers[places[i]]
                if head.tagger:
                    result["tags"] = tags
        return results

    @torch.no_grad()
    def _read(
        self, photos: _Photo | Iterable[_Photo] | np.ndarray | Tensor, gathered: Gathered, skip_missing: bool
    ) -> list[tuple[str | None, str]]:
        """Each photo's file, and the id of its feature in `gathered`, in order."""
        model = self._models[0]
        if isinstance(photos, Tensor) or (isinstance(photos, np.ndarray) and photos.dtype.kind not in "OU"):
            return [(None, name) for name in _add_array(gathered, photos, model.width)]
        photos = [photos] if isinstance(photos, _Photo) else photos
        encoder = self._encoder
        suffixes = VIDEO_SUFFIXES if facts_of(model.config.dataset).is_video else PHOTO_SUFFIXES
        listed = [each for p in photos for each in ([p] if isinstance(p, PIL.Image) else list_files([p], suffixes))]
        if files := list(dict.fromkeys(file for file in listed if isinstance(file, str))):
            features.gather(encoder, files, gathered, skip_missing, use_cache=len(files) >= _WORTH_CACHING)
        found: list[tuple[str | None, str]] = []
        for number, photo in enumerate(listed):
            if isinstance(photo, PIL.Image):
                name = f"\0{number}"  # which no file has
                gathered.add([name], encoder.encode([encoder.read(photo)]).half().cpu().numpy(), encoder.name)
                found.append((getattr(photo, "filename", None) or None, name))
            elif photo in gathered.places:
                found.append((photo, photo))
        return found


def caption(
    run: str | Path,
    photos: Sequence[str | Path],
    *,
    task: str = "",
    beam: int | None = None,
    only_tags: Sequence[str] = (),
    replace_tags: Sequence[tuple[str, str]] = (),
    encoder: str = "",
    skip_missing: bool = False,
    device: str = "auto",
    precision: str = "auto",
) -> list[dict[str, Any]]:
    return LoadedRun(run, encoder, device, precision).caption(
        photos, task=task, beam=beam, only_tags=only_tags, replace_tags=replace_tags, skip_missing=skip_missing
    )


def as_lines(result: Mapping[str, Any], with_tags: bool) -> str:
    """A photo's caption, as the command prints it."""
    guess = result["task"] + (f" {result['confidence']:.0%}" if "confidence" in result else "")
    if result.get("fits_no_task"):
        guess = f"fits no task; nearest: {result['task']}"
    lines = [f"{result['file']}  [{guess}]  {result['caption']}"]
    if with_tags and "tags" in result:
        lines.append("    detected tags: " + ", ".join(f"{tag} ({p:.3f})" for tag, p in result["tags"].items()))
    return "\n".join(lines)
