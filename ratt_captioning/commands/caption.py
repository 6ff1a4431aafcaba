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

_WORTH_CACHING = 32  # photos in one call. Each call adds a file to the cache, which every later one opens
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
    use_cache = len(images) >= _WORTH_CACHING
    found = features.extract(encoder_of(model, encoder), images, skip_missing, use_cache, reads_rows(model.config))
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
        gathered = Gathered(reads_rows(model.config))
        if not (read := self._read(photos, gathered, skip_missing)):
            return []
        results: list[dict[str, Any]] = [{"file": file} for file, _ in read]
        found = gathered.whole()
        model.check_features("the run", found.shape, encoder="", checksum="")
        seen = found.seen([Image(name, "") for _, name in read], model.hardware.device)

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

    @torch.no_grad()
    def _read(
        self, photos: _Photo | Iterable[_Photo] | np.ndarray | Tensor, gathered: Gathered, skip_missing: bool
    ) -> list[tuple[str | None, str]]:
        """Each photo's file, and the id of its feature in `gathered`, in order."""
        model = self._model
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
