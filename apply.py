"""Using finished runs: captioning photos, scoring an ensemble, and writing the COCO test server's zip."""

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import features
import toy
from captioner import Captioner, caption_together, edit_tags, top_tags
from config import Config
from corpus import Corpus
from data import Image, clean, read_coco_images
from files import UserError, digest, say, write_whole
from hardware import Hardware, choose
from record import Record
from runs import RunFolder
from tagger import detect

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff")
VIDEO_SUFFIXES = (".avi", ".mp4", ".mkv", ".mov", ".webm")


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
        inside = sorted(f for f in path.rglob("*") if f.is_file() and not f.name.startswith("."))
        if others := [file for file in inside if file.suffix.lower() not in suffixes]:
            say(f"{path}: passing over {len(others)} file(s) of other kinds (the first: {others[0].name})")
        if len(others) == len(inside):
            raise UserError(f"{path} holds nothing to caption")
        files += [file for file in inside if file.suffix.lower() in suffixes]
    return list(map(str, files))


def encode(model: Captioner, images: Sequence[Image], name: str, skip_missing: bool) -> tuple[list[Image], Tensor]:
    """The images that can be read, and their features."""
    name = name or model.encoder
    if not name:
        raise UserError("the run's feature file does not say which encoder made it; name that with --encoder")
    found = features.extract(features.make_encoder(name, model.config, model.hardware.device), images, skip_missing)
    if (width := found.matrix.shape[1]) != model.width:
        raise UserError(f"the run reads features of width {model.width}, and {name} gives {width}")
    kept = [image for image in images if str(image.id) in found.rows]
    return kept, torch.from_numpy(found.of(kept)).to(model.hardware.device)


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
    """For each photo: its file, task and caption, the confidence in a guessed task, and any tags."""
    models = load_models(run, choose(device, precision))
    first = models[0]
    beam = (first.config if beam is None else replace(first.config, beam=beam)).beam
    heads = first.heads if task == "auto" else [first.head(clean(task))]
    if only_tags or replace_tags:
        if not first.decoder.reads_tags:
            raise UserError(f"the decoder {first.config.decoder} reads no tags, so there are none to edit")
        if len(heads) == 1:  # refuse an unknown tag before the photos are read
            edit_tags(heads[0], torch.zeros(1, len(heads[0].tags)), only_tags, replace_tags)
    suffixes = VIDEO_SUFFIXES if first.config.dataset == "msvd" else PHOTO_SUFFIXES
    listed = [Image(file, file) for file in list_files(photos, suffixes)]
    images, vectors = encode(first, listed, encoder, skip_missing)

    results: list[dict[str, Any]] = [{"file": image.path, "task": heads[0].name} for image in images]
    if len(heads) > 1:
        confidences, guesses = first.guesser.probabilities(vectors).max(1)
        for result, confidence, guess in zip(results, confidences.tolist(), guesses.tolist(), strict=True):
            result |= {"task": heads[guess].name, "confidence": round(confidence, 3)}
    for head in heads:
        places = [place for place, result in enumerate(results) if result["task"] == head.name]
        if not places:
            continue
        own = [model.head(head.name) for model in models]
        detected = [detect(h.tagger, vectors[places]) for h in own]
        edited = [edit_tags(h, tags, only_tags, replace_tags) for h, tags in zip(own, detected, strict=True)]
        captions = caption_together(models, head.name, vectors[places], beam, edited)
        for place, text, tags in zip(places, captions, top_tags(head, detected[0]), strict=True):
            results[place] |= {"caption": text} | ({"tags": tags} if head.tagger else {})
    return results


def ensemble(
    runs: Sequence[str | Path], out: str | Path, config: Config, corpus: Corpus | None = None
) -> dict[str, Any]:
    """Score runs together into a folder that is used like any run's. `config` is the first member's."""
    hardware, folder = choose(config.device, config.precision), RunFolder(out)
    members = [RunFolder(run) for run in runs]
    scores = [member.results()["test"] for member in members]
    corpus = corpus or Corpus(config, hardware.device)
    for member in members:
        if not corpus.identity().items() <= member.read("run.json")["data"].items():
            raise UserError(f"{member.path} was trained on other data than {config.data or 'the toy data'} now holds")
    with folder.claimed(config, corpus.identity() | {"members": digest(scores)}):
        if not folder.finished:
            models = [model for run in runs for model in load_models(run, hardware)]
            record = Record(folder, corpus, hardware, None)
            record.add_row(models, "all")
            first, *others = (model.saved() for model in models)
            folder.save("checkpoint.pt", {"model": first, "others": others, "record": record.history})
            record.finish(models[0], len(models))
    return folder.results()


def submit(run: str | Path, out: Path, data: str = "", encoder: str = "", device: str = "auto") -> None:
    """Caption all of val2014 and test2014, and zip the two files under the names that the server expects."""
    models = load_models(run, choose(device))
    first = models[0]
    if len(first.heads) > 1:
        raise UserError(f"{run} has several tasks; the test server takes a run with --split karpathy")
    root = Path(data or first.config.data or toy.folder())
    listed = {part: read_coco_images(root, part, {}) for part in ("test2014", "val2014")}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for part, wanted in listed.items():
            images, vectors = encode(first, wanted, encoder, skip_missing=True)
            if len(images) < len(wanted):
                raise UserError(f"the test server wants a caption for every photo of {part}; mend those first")
            captions = caption_together(models, first.heads[0].name, vectors, first.config.beam)
            entries = [{"image_id": i.id, "caption": text} for i, text in zip(images, captions, strict=True)]
            archive.writestr(f"captions_{part}_scn_results.json", json.dumps(entries))
    write_whole(out, buffer.getbuffer())
