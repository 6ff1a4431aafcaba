"""`score`: a finished run's scores on another table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from base import UserError, digest, say
from config import Values
from data import Image
from evaluate import METRICS, References, words
from fast import choose
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.commands.caption import encode, load_model
from ratt_captioning.datasets.earlier import learned_from
from ratt_captioning.datasets.table import Rows, read_rows
from ratt_captioning.files import file_name, stamp, write_json, write_whole
from ratt_captioning.reports.page import Table
from ratt_captioning.reports.scores import number
from ratt_captioning.resolving import check_encoder_beside_features, configure, tidied
from ratt_captioning.settings import Config, reads_rows
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.vision import features
from ratt_captioning.vision.feature_files import Features


def score(run: Path, flags: Values, out: Path | None) -> Table:
    encoder = tidied({"encoder": flags.get("encoder", "")})["encoder"]
    reading = {name: value for name, value in flags.items() if name != "encoder"}
    config = replace(configure(dataset="table", **reading), from_=str(run))
    if out:
        _claim(out, run, flags)
    model = load_model(run, choose(config.device, config.precision), encoder)
    if encoder and config.features:
        check_encoder_beside_features(model.config.decoder)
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
        captions = _captions(model, task, found.seen(images, model.hardware.device), beam)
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
    mark = out / f".score-{digest(list(map(stamp, inputs)), str(sorted(flags.items())))}"
    if not mark.exists() and (taken := sorted(out.glob("*.json"))):
        raise UserError(f"{taken[0]} is in the way; give a new folder as --out")
    for other in out.glob(".score-*"):
        other.unlink()
    write_whole(mark, b"")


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
            raise UserError(
                f"{folder.path} has no data.json, so its training photos cannot be left out; "
                "restore that, or mark the rows that it has never seen as test in a column split"
            )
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


def _captions(model: Captioner, task: str, seen: Tensor, beam: int) -> list[str]:
    """With no task, each image's is guessed."""
    captions: dict[int, str] = {}
    for head, places, _ in model.guessed(seen, task):
        captions |= zip(places, model.best_captions(head, seen[places], beam), strict=True)
    return [captions[place] for place in sorted(captions)]


def _write(out: Path, task: str, images: Sequence[Image], captions: Sequence[str]) -> None:
    """The two files that evaluate.py and pycocoevalcap read."""
    results = [{"image_id": image.id, "caption": caption} for image, caption in zip(images, captions, strict=True)]
    references = [{"image_id": image.id, "caption": caption} for image in images for caption in image.captions]
    content = {
        "info": {},
        "licenses": [],
        "type": "captions",
        "images": [{"id": image.id} for image in images],
        "annotations": [{"id": place} | entry for place, entry in enumerate(references, 1)],
    }
    write_json(out / f"{file_name(task)}.results.json", results)
    write_json(out / f"{file_name(task)}.references.json", content)
