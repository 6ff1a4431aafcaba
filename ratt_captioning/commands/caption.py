"""`caption`, `load`, `submit` and `score`: a finished run's captions for new photos."""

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

from base import UserError, digest, say
from config import Values
from data import Image, clean, facts_of, read_coco_images
from evaluate import METRICS, References, words
from fast import Hardware, choose
from models import detect_tags
from ratt_captioning import files, settings
from ratt_captioning.captioning.captioner import Captioner, edit_tags, top_tags
from ratt_captioning.datasets import toy
from ratt_captioning.datasets.download import COCO_TEST_SERVER, download
from ratt_captioning.datasets.parts import learned_from
from ratt_captioning.datasets.table import Rows, read_rows
from ratt_captioning.files import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from ratt_captioning.reports.page import Table
from ratt_captioning.reports.scores import number
from ratt_captioning.settings import Config, configure, reads_rows, tidied
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import PRIVATE, config_from
from ratt_captioning.vision import features
from ratt_captioning.vision.encoders import OF_ROWS, Encoder
from ratt_captioning.vision.feature_files import Features, Gathered, means_of
from ratt_captioning.vision.features import make_encoder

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


def _listed(path: Path, suffixes: Sequence[str]) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    inside = files.visible_files(path)
    if others := [file for file in inside if file.suffix.lower() not in suffixes]:
        say(f"{path}: passing over {len(others)} file(s) of other kinds (the first: {others[0].name})")
    if len(others) == len(inside):
        raise UserError(f"{path} holds nothing to caption")
    return [str(file) for file in inside if file.suffix.lower() in suffixes]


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
        edit = partial(edit_tags, only=only_tags, swaps=replace_tags) if only_tags or replace_tags else None
        if edit and not model.decoder.reads_tags:
            raise UserError(f"the decoder {model.config.decoder} reads no tags, so there are none to edit")
        if edit and len(heads) == 1:  # refuse an unknown tag before the photos are read
            edit(heads[0], torch.zeros(1, len(heads[0].tags)))
        found, paths = self._read(photos, skip_missing)
        if not found:
            return []
        results: list[dict[str, Any]] = [{"file": paths.get(name) or None} for name in found.places]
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
        listed = [each for p in photos for each in ([p] if isinstance(p, PIL.Image) else _listed(Path(p), suffixes))]
        if not (by_id := {str(number): photo for number, photo in enumerate(listed)}):
            return None, {}
        found = features.of_photos(self._encoder, by_id, Gathered(reads_rows(model.config)), skip_missing)
        features.add_likeness(found, by_id, model.config, model.hardware.device)
        return found, {name: getattr(p, "filename", p if isinstance(p, str) else "") for name, p in by_id.items()}


def as_lines(result: Mapping[str, Any], with_tags: bool) -> str:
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
    files.check_replaceable(out, set(names.values()))
    model = load_model(run, choose(device), encoder)
    if len(model.heads) > 1:
        raise UserError(f"{run} has several tasks; the test server takes a run with --split karpathy")
    root = Path(data or model.config.data or toy.folder())
    if root == settings.download_folder("coco"):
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
    files.write_whole(out, buffer.getbuffer())


# `score`: a finished run's scores on another table.


def score(run: Path, flags: Values, out: Path | None) -> Table:
    encoder = tidied({"encoder": flags.get("encoder", "")})["encoder"]
    reading = {name: value for name, value in flags.items() if name != "encoder"}
    config = replace(configure(dataset="table", **reading), from_=str(run))
    if out:
        _claim(out, run, flags)
    model = load_model(run, choose(config.device, config.precision), encoder)
    if encoder and config.features:
        settings.check_encoder_beside_features(model.config.decoder)
    table = read_rows(Path(config.data), config)
    tasks = _to_score(table, config)
    every = [image for images in tasks.values() for image in images]
    found = _features_of(every, model, config, encoder)
    features.add_likeness(found, features.paths_of(every), model.config, model.hardware.device)
    learned = model.learned
    beam = flags.get("beam", model.config.beam)
    rows = []
    for name, listed in tasks.items():
        if not (images := [image for image in listed if str(image.id) in found.places]):
            raise UserError(f"task {name!r} has no photo that can be read")
        task = name if table.names_tasks and name in learned else ""
        seen = found.seen(images, model.hardware.device)
        written: dict[int, str] = {}
        for head, places, _ in model.guessed(seen, task):
            written |= zip(places, model.best_captions(head, seen[places], beam), strict=True)
        captions = [written[place] for place in sorted(written)]
        scores = References.of([image.captions for image in images]).scores(list(map(words, captions)))
        if len(images) == 1:  # CIDEr weighs n-grams by their rarity across images
            scores["CIDEr"] = np.nan
        label = name if task or len(learned) == 1 else f"{name} (task guessed)"
        rows.append([label, f"{len(images):,}", *map(number, scores.values())])
        if out:
            _write(out, name, images, captions)
    return Table("scores", "Scores", ["task", "images", *METRICS], rows)


def _claim(out: Path, run: Path, flags: Values) -> None:
    """Only the same command, on the same files, may write there again, as it does after a kill."""
    inputs = [path for path in (run / "checkpoint.pt", Path(flags["data"])) if path.exists()]
    mark = out / f".score-{digest(list(map(files.stamp, inputs)), str(sorted(flags.items())))}"
    if not mark.exists() and (taken := sorted(out.glob("*.json"))):
        raise UserError(f"{taken[0]} is in the way; give a new folder as --out")
    for other in out.glob(".score-*"):
        other.unlink()
    files.write_whole(mark, b"")


def _to_score(table: Rows, config: Config) -> dict[str, list[Image]]:
    """Each task's test images, or with no split all its images, but for those that the run has learned from."""
    tasks = table.tasks()
    if table.given:
        tasks = {name: [i for i in images if table.given[i.path] == "test"] for name, images in tasks.items()}
    every = [image for images in tasks.values() for image in images]
    if not every:
        raise UserError(f"{table.path} has no test rows; to score every row, give --columns split=")
    folder = RunFolder(config.from_)
    if not folder.has("data.json"):
        if not table.given:
            how = "restore that, or mark the rows that it has never seen as test in a column split"
            raise UserError(f"{folder.path} has no data.json, so its training photos cannot be left out; {how}")
    elif seen := learned_from(config, every, table.groups):
        say(f"left out {len(seen)} photo(s) that the run trained or validated on (the first: {min(seen)})")
        tasks = {name: [image for image in images if image.path not in seen] for name, images in tasks.items()}
    if not any(tasks.values()):
        raise UserError(f"the run has trained or validated on every photo of {table.path}, so none is left to score")
    if empty := [name for name, images in tasks.items() if not images]:
        say(f"no photo is left to score of {', '.join(empty)}")
    return {name: images for name, images in tasks.items() if images}


def _features_of(images: Sequence[Image], model: Captioner, config: Config, encoder: str) -> Features:
    if not config.features:
        return encode(model, images, encoder, config.skip_missing)
    found = features.load(config, images, model.hardware.device, reads_rows(model.config))
    model.check_features("the run", found.shape, found.encoder, found.checksum)
    return found


def _write(out: Path, task: str, images: Sequence[Image], captions: Sequence[str]) -> None:
    """The two files that evaluate.py and pycocoevalcap read."""
    results = [{"image_id": image.id, "caption": caption} for image, caption in zip(images, captions, strict=True)]
    references = [{"image_id": image.id, "caption": caption} for image in images for caption in image.captions]
    annotations = [{"id": place} | entry for place, entry in enumerate(references, 1)]
    about = dict(info={}, licenses=[], type="captions", images=[{"id": image.id} for image in images])
    files.write_json(out / f"{files.file_name(task)}.results.json", results)
    files.write_json(out / f"{files.file_name(task)}.references.json", about | {"annotations": annotations})
