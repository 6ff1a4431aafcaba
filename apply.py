"""Using finished runs: captioning photos, scoring an ensemble, and writing the COCO test server's zip."""

import io
import json
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image as PIL
from torch import Tensor

import features
import toy
from captioner import Captioner, caption_together, edit_tags, top_tags
from config import Config, settings_of, tidied, varied_settings
from corpus import Corpus
from data import Image, clean, read_coco_images
from encoders import Encoder, make_encoder
from files import PHOTO_SUFFIXES, VIDEO_SUFFIXES, UserError, check_replaceable, digest, say, visible_files, write_whole
from hardware import Hardware, choose
from record import Record
from runs import Results, RunFolder, other_data
from tagger import detect

_Photo = str | Path | PIL.Image


def load_models(run: str | Path, hardware: Hardware) -> list[Captioner]:
    """A run's model, or an ensemble's members."""
    folder = RunFolder(run)
    if not folder.has("checkpoint.pt"):
        raise UserError(f"{folder.path} has no checkpoint.pt; name first a run folder with a finished task")
    saved = folder.load("checkpoint.pt", hardware.device)
    return [Captioner.from_saved(model, hardware) for model in (saved["model"], *saved["others"])]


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


def encode(model: Captioner, images: Sequence[Image], name: str, skip_missing: bool) -> tuple[list[Image], Tensor]:
    """The images that can be read, and their features."""
    return _encode(model, images, _encoder_of(model, name), skip_missing)


def _encoder_of(model: Captioner, name: str) -> Encoder:
    if not (name or model.encoder):
        raise UserError("the run's feature file does not say which encoder made it; name that with --encoder")
    encoder = make_encoder(name or model.encoder, model.config, model.hardware.device)  # in the run's precision
    model.check_features("the run", model.width, encoder.name, encoder.fingerprint)
    return encoder


def _encode(
    model: Captioner, images: Sequence[Image], encoder: Encoder, skip_missing: bool
) -> tuple[list[Image], Tensor]:
    found = features.extract(encoder, images, skip_missing)
    model.check_features("the run", found.matrix.shape[1], encoder.name, found.checksum)
    kept = [image for image in images if str(image.id) in found.rows]
    return kept, torch.from_numpy(found.of(kept)).to(model.hardware.device)


class LoadedRun:
    """A run's model and encoder, loaded once: what `ratt.load` returns."""

    def __init__(self, run: str | Path, encoder: str = "", device: str = "auto", precision: str = "auto") -> None:
        self._models = load_models(run, choose(device, precision))
        self._encoder = _encoder_of(self._models[0], tidied({"encoder": encoder})["encoder"])
        self.tasks = [head.name for head in self._models[0].heads]

    def caption(
        self,
        photos: _Photo | Iterable[_Photo],
        *,
        task: str = "auto",
        beam: int | None = None,
        only_tags: Sequence[str] = (),
        replace_tags: Sequence[tuple[str, str]] = (),
        skip_missing: bool = False,
    ) -> list[dict[str, Any]]:
        """For each photo: its file, task and caption, the confidence in a guessed task, and any tags."""
        first = self._models[0]
        beam = first.config.beam if beam is None else tidied({"beam": beam})["beam"]
        heads = first.heads if task == "auto" else [first.head(clean(task))]
        if (only_tags or replace_tags) and not first.decoder.reads_tags:
            raise UserError(f"the decoder {first.config.decoder} reads no tags, so there are none to edit")
        if len(heads) == 1:  # refuse an unknown tag before the photos are read
            edit_tags(heads[0], torch.zeros(1, len(heads[0].tags)), only_tags, replace_tags)
        if not (read := self._read([photos] if isinstance(photos, _Photo) else list(photos), skip_missing)):
            return []
        results: list[dict[str, Any]] = [{"file": file} for file, _ in read]
        vectors = torch.stack([vector for _, vector in read])

        if len(heads) > 1:
            routes = list(first.guessed(vectors))
        else:
            routes = [(heads[0], list(range(len(read))), [])]
        for head, places, confidences in routes:
            own = [model.head(head.name) for model in self._models]
            detected = [detect(h.tagger, vectors[places]) for h in own]
            edited = [edit_tags(h, tags, only_tags, replace_tags) for h, tags in zip(own, detected, strict=True)]
            captions = caption_together(self._models, head.name, vectors[places], beam, edited)
            for i, tags in enumerate(top_tags(head, detected[0])):
                result = results[places[i]]
                result["task"] = head.name
                if confidences:
                    result["confidence"] = round(confidences[i], 3)
                result["caption"] = captions[i]
                if head.tagger:
                    result["tags"] = tags
        return results

    @torch.no_grad()
    def _read(self, photos: Sequence[_Photo], skip_missing: bool) -> list[tuple[str | None, Tensor]]:
        """Each photo's file and feature, in order. Files go through the cache; PIL images cannot."""
        model = self._models[0]
        encoder = self._encoder
        suffixes = VIDEO_SUFFIXES if model.config.dataset == "msvd" else PHOTO_SUFFIXES
        listed = [each for p in photos for each in ([p] if isinstance(p, PIL.Image) else list_files([p], suffixes))]
        known: dict[str, Tensor] = {}
        if files := [Image(file, file) for file in listed if isinstance(file, str)]:
            images, vectors = _encode(model, files, encoder, skip_missing)
            known = {image.path: vector for image, vector in zip(images, vectors, strict=True)}
        found: list[tuple[str | None, Tensor]] = []
        for photo in listed:
            if isinstance(photo, PIL.Image):
                [vector] = encoder.encode([encoder.read(photo)]).half().to(model.hardware.device)
                found.append((getattr(photo, "filename", None) or None, vector))
            elif photo in known:
                found.append((photo, known[photo]))
        return found


def caption(
    run: str | Path,
    photos: Sequence[str | Path],
    *,
    task: str = "auto",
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


def ensemble(runs: Sequence[str | Path], out: str | Path, config: Config, corpus: Corpus | None = None) -> Results:
    """Score runs together into a folder that is used like any run's. `config` is the first member's."""
    hardware = choose(config.device, config.precision)
    folder = RunFolder(out)
    results = [RunFolder(run).results() for run in runs]
    members: dict[str, RunFolder] = {}
    for member, found in zip(map(RunFolder, runs), results, strict=True):
        if members.setdefault(digest(found["config"], found["test"]), member) is not member:
            say(f"warning: {member.path} is a run that was named already; it counts once")
    corpus = corpus or Corpus(config, hardware.device)
    for member in members.values():
        if set(other_data(member.read("run.json")["data"], corpus.identity())) - {"--from run", "members"}:
            raise UserError(f"{member.path} was trained on other data than {config.data or 'the toy data'} now holds")
    with folder.claimed(config, corpus.identity() | {"members": digest([found["test"] for found in results])}):
        if not folder.finished:
            models = [model for member in members.values() for model in load_models(member.path, hardware)]
            configs = [Config.from_saved(found["config"]) for found in results]
            record = Record(folder, corpus, hardware, None)
            record.history["differing"] = {
                name: list(dict.fromkeys(str(settings_of(c).get(name)) for c in configs))
                for name in varied_settings(configs)
            }
            record.add_row(models, "all")
            first, *others = (model.saved() for model in models)
            folder.save("checkpoint.pt", {"model": first, "others": others, "record": record.history})
            record.finish(models[0], len(models))
    return folder.results()


def submit(run: str | Path, out: Path, data: str = "", encoder: str = "", device: str = "auto") -> None:
    """Caption all of val2014 and test2014, and zip the two files under the names that the server expects."""
    names = {part: f"captions_{part}_scn_results.json" for part in ("test2014", "val2014")}
    check_replaceable(out, set(names.values()))
    models = load_models(run, choose(device))
    first = models[0]
    if len(first.heads) > 1:
        raise UserError(f"{run} has several tasks; the test server takes a run with --split karpathy")
    root = Path(data or first.config.data or toy.folder())
    listed = {part: read_coco_images(root, part, {}) for part in names}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for part, wanted in listed.items():
            images, vectors = encode(first, wanted, encoder, skip_missing=True)
            if len(images) < len(wanted):
                raise UserError(f"the test server wants a caption for every photo of {part}; mend those first")
            captions = caption_together(models, first.heads[0].name, vectors, first.config.beam)
            entries = [{"image_id": i.id, "caption": text} for i, text in zip(images, captions, strict=True)]
            archive.writestr(names[part], json.dumps(entries))
    write_whole(out, buffer.getbuffer())
