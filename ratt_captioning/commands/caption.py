"""`caption`, `load` and `submit`: a finished run's captions for new photos."""

import io
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image as PIL
from torch import Tensor

from base import UserError, say
from data import Image, clean, facts_of, read_coco_images
from fast import Hardware, choose
from models import detect_tags
from ratt_captioning.captioning.captioner import Captioner, edit_tags, top_tags
from ratt_captioning.datasets import toy
from ratt_captioning.datasets.download import COCO_TEST_SERVER, download
from ratt_captioning.files import PHOTO_SUFFIXES, VIDEO_SUFFIXES, check_replaceable, visible_files, write_whole
from ratt_captioning.resolving import download_folder, tidied
from ratt_captioning.settings import reads_rows
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import PRIVATE, config_from
from ratt_captioning.vision import features
from ratt_captioning.vision.encoders import OF_ROWS, Encoder
from ratt_captioning.vision.feature_files import Features, Gathered
from ratt_captioning.vision.features import make_encoder
from ratt_captioning.vision.rows import means_of

_Photo = str | Path | PIL.Image


def load_model(run: str | Path, hardware: Hardware, encoder: str = "") -> Captioner:
    """With an ensemble's other members. `encoder` says where its own is now, for a decoder that is part of it."""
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
    models[0].others = models[1:]
    return models[0]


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


def encode(model: Captioner, images: Sequence[Image], encoder: str, skip_missing: bool) -> Features:
    features.check_present(images, skip_missing)
    gathered = Gathered(reads_rows(model.config))
    found = features.of_photos(encoder_of(model, encoder), features.paths_of(images), gathered, skip_missing)
    model.check_features("the run", found.shape, found.encoder, found.checksum)
    return found


def _of_array(array: np.ndarray | Tensor, model: Captioner) -> Features | None:
    """One vector, or a feature for each photo."""
    array = np.atleast_2d(array.detach().float().cpu().numpy() if isinstance(array, Tensor) else array).copy()
    if array.ndim > 2 and array.shape[-1] != model.width:
        raise UserError(f"an array is read as a row of features for each photo, not as {array.shape}; give a PIL image")
    if not len(array):
        return None
    gathered = Gathered(reads_rows(model.config))
    gathered.add(list(map(str, range(len(array)))), array, "the array")
    return gathered.whole()


class LoadedRun:
    """A run's model and encoder, loaded once: what `ratt.load` returns."""

    def __init__(self, run: str | Path, encoder: str = "", device: str = "auto", precision: str = "auto") -> None:
        self._encoder_name = tidied({"encoder": encoder})["encoder"]
        self._model = load_model(run, choose(device, precision), self._encoder_name)
        if encoder:  # a wrong one is refused at once
            self._encoder = encoder_of(self._model, self._encoder_name)
        self.tasks = self._model.learned

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_of(self._model, self._encoder_name)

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

        With no task, it is guessed, which adds `confidence` and `fits_no_task`.
        """
        model = self._model
        beam = model.config.beam if beam is None else tidied({"beam": beam})["beam"]
        heads = [model.head(clean(task))] if task else model.heads
        edit = partial(edit_tags, only=only_tags, replacements=replace_tags) if only_tags or replace_tags else None
        if edit and not model.decoder.reads_tags:
            raise UserError(f"the decoder {model.config.decoder} reads no tags, so there are none to edit")
        if edit and len(heads) == 1:  # refuse an unknown tag before the photos are read
            edit(heads[0], torch.zeros(1, len(heads[0].tags)))
        found, files = self._read(photos, skip_missing)
        if not found:
            return []
        results: list[dict[str, Any]] = [{"file": files.get(name)} for name in found.places]
        model.check_features("the run", found.shape, encoder="", checksum="")
        seen = found.seen([Image(name, "") for name in found.places], model.hardware.device)

        strangers = [] if task else model.guesser.fits_none(means_of(seen))
        for head, places, confidences in model.guessed(seen, task=heads[0].name if len(heads) == 1 else ""):
            captions = model.best_captions(head, seen[places], beam, edit, unk=False)
            for i, tags in enumerate(top_tags(head, detect_tags(head.tagger, seen[places]))):
                result = results[places[i]]
                result["task"] = head.name
                if confidences:
                    result["confidence"] = round(confidences[i], 3)
                result["caption"] = model.as_typed(head, captions[i])
                if strangers:
                    result["fits_no_task"] = strangers[places[i]]
                if head.tagger:
                    result["tags"] = tags
        return results

    def _read(self, photos: Any, skip_missing: bool) -> tuple[Features | None, dict[str, str | None]]:
        """Their features, in order, and their files."""
        model = self._model
        if isinstance(photos, Tensor) or (isinstance(photos, np.ndarray) and photos.dtype.kind not in "OU"):
            return _of_array(photos, model), {}
        photos = [photos] if isinstance(photos, _Photo) else photos
        suffixes = VIDEO_SUFFIXES if facts_of(model.config.dataset).is_video else PHOTO_SUFFIXES
        listed = [each for p in photos for each in ([p] if isinstance(p, PIL.Image) else list_files([p], suffixes))]
        if not (by_id := {str(number): photo for number, photo in enumerate(listed)}):
            return None, {}
        found = features.of_photos(self._encoder, by_id, Gathered(reads_rows(model.config)), skip_missing)
        features.add_likeness(found, by_id, model.config, model.hardware.device)
        return found, {
            name: p if isinstance(p, str) else getattr(p, "filename", "") or None for name, p in by_id.items()
        }


def as_lines(result: Mapping[str, Any], with_tags: bool) -> str:
    """A photo's caption, as the command prints it."""
    guess = result["task"] + (f" {result['confidence']:.0%}" if "confidence" in result else "")
    if result.get("fits_no_task"):
        guess = f"fits no task; nearest: {result['task']}"
    lines = [f"{result['file']}  [{guess}]  {result['caption']}"]
    if with_tags and "tags" in result:
        lines.append("    detected tags: " + ", ".join(f"{tag} ({p:.3f})" for tag, p in result["tags"].items()))
    return "\n".join(lines)


def submit(run: str | Path, out: Path, data: str = "", encoder: str = "", device: str = "auto") -> None:
    """Caption all of val2014 and test2014, and zip the two files under the names that the server expects."""
    names = {part: f"captions_{part}_scn_results.json" for part in ("test2014", "val2014")}
    check_replaceable(out, set(names.values()))
    model = load_model(run, choose(device), encoder)
    if len(model.heads) > 1:
        raise UserError(f"{run} has several tasks; the test server takes a run with --split karpathy")
    root = Path(data or model.config.data or toy.folder())
    if root == download_folder("coco"):
        download(COCO_TEST_SERVER, root)
    listed = {part: read_coco_images(root, part, {}) for part in names}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for part, images in listed.items():
            found = encode(model, images, encoder, skip_missing=True)
            if len(found.places) < len(images):
                raise UserError(f"the test server wants a caption for every photo of {part}; mend those first")
            seen = found.seen(images, model.hardware.device)
            captions = model.best_captions(model.heads[0], seen, model.config.beam)
            entries = [{"image_id": i.id, "caption": text} for i, text in zip(images, captions, strict=True)]
            archive.writestr(names[part], json.dumps(entries))
    write_whole(out, buffer.getbuffer())
