"""A record: all that a report needs of a finished run, in one small file with no weights and no user's data."""

import gzip
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from base import UserError, digest
from config import MASK_LAYERS, METHODS
from data import facts_of
from ratt_captioning.files import write_whole
from ratt_captioning.reports.scores import Meteor, Run, Scored
from ratt_captioning.settings import shareable_settings
from ratt_captioning.storage import older
from ratt_captioning.storage.layouts import (
    RECORD_FORMAT,
    DataFile,
    Example,
    RecordFile,
    Results,
    check_format,
    config_from,
)
from ratt_captioning.storage.privacy import is_public

SUFFIX = ".json.gz"


class Record(Run):
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.name = self.path.name.removesuffix(SUFFIX)
        stored = _read(self.path)
        self.results = cast(Results, older.upgraded("results.json", dict(stored["results"])))
        self.config = config_from(self.results["config"])
        self.tasks = self.results["tasks"]
        self.data = stored["data"]
        self.warnings = self.data["warnings"]
        self.has_older_scores = stored["has_older_scores"]
        self.origin = stored["origin"]
        self.test_set = stored["test_set"]
        self.per_image = list(map(_scored_from, stored["per_image"]))
        self.fresh_per_image = list(map(_scored_from, stored["fresh_per_image"]))
        self.authors_cider = np.array(stored["authors_cider"], float)
        self.meteor = _meteor_from(stored["meteor"])
        self.authors_meteor = _meteor_from(stored["authors_meteor"])
        self.examples = stored.get("examples", {})
        self.shared_words = stored["shared_words"]
        self.wrote_unk = stored["wrote_unk"]
        self.variety = np.array(stored["variety"], float)
        self.kept_bytes = np.array(stored["kept_bytes"], float)


def _read(path: Path) -> RecordFile:
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise UserError(f"{path} is damaged, or is no record; give a run's folder, or what `record` wrote") from error
    check_format(content, path, newest=RECORD_FORMAT)
    if content.pop("checksum", None) != digest(content):
        raise UserError(f"{path} is damaged: it has changed since `record` wrote it; restore it")
    return content


def _scored_from(stored: dict[str, Any] | None) -> Scored | None:
    return Scored(**{name: np.array(rows, float).T for name, rows in stored.items()}) if stored else None


def _meteor_from(stored: dict[str, Any]) -> Meteor:
    return Meteor(np.array(stored["scores"], float), stored["obstacle"])


def open_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a run's folder, a record, or a folder of records. What is named twice counts once."""
    runs: dict[Path, Run] = {}
    for path in (path.expanduser().resolve() for path in paths):
        if not path.exists():
            raise UserError(f"{path} does not exist")
        found: Sequence[Run]
        if path.is_file():
            found = [Record(path)]
        elif (path / "run.json").exists() or not (files := sorted(path.glob(f"[!.]*{SUFFIX}"))):
            found = [Run(path)]
        else:
            found = sorted(map(Record, files), key=_papers_order)
        runs |= {run.path: run for run in found}
    return list(runs.values())


def _papers_order(run: Run) -> tuple[bool, int, bool, int, int]:
    config = run.config
    methods = [*(name for name in METHODS if name != "joint"), "joint", config.strategy]
    layers = MASK_LAYERS.index(config.mask_layers)
    return config.recipe != "ours", methods.index(config.strategy), config.masks != "soft", -layers, config.seed


# Writing.


def write_records(paths: Sequence[Path], out: Path) -> list[Path]:
    """A file in `out` for each run, named after its folder. No record of another run is replaced."""
    runs: dict[Path, Run] = {}
    for run in open_runs(paths):
        run.check_outside_data(out)
        file = out / f"{run.name}{SUFFIX}"
        if runs.setdefault(file, run) is not run:
            raise UserError(f"{runs[file].path} and {run.path} would both become {file}; give each its own --out")
        if file.exists() and _shareable_results(Record(file)) != _shareable_results(run):
            raise UserError(f"{file} is the record of another run than {run.path}; remove it, or give another --out")
    for file, run in runs.items():
        content = _content(run)
        text = json.dumps(content | {"checksum": digest(content)}, allow_nan=False, separators=(",", ":"))
        write_whole(file, gzip.compress(text.encode(), mtime=0))
    return list(runs)


def _content(run: Run) -> dict[str, Any]:
    """A `RecordFile`, but for its checksum."""
    ids = run.test_set["ids"]
    are_numbers = all(image.isdecimal() for images in ids.values() for image in images)
    meteor = run.meteor if len(run.tasks) == 1 else Meteor(np.zeros(0), "only the poster's table has it")
    examples = run.examples if isinstance(run, Record) else _public_examples(run)
    edits = {
        task: [edited for edited in own if edited["image_id"] in [example["id"] for example in examples.get(task, ())]]
        for task, own in run.results["tag_examples"].items()
    }
    return {
        "format": RECORD_FORMAT,
        "results": _shareable_results(run) | {"tag_examples": edits},
        "data": _shareable_data(run),
        "has_older_scores": run.has_older_scores,
        "origin": run.origin,
        "test_set": run.test_set | {"ids": ids if are_numbers else {}},
        "per_image": list(map(_scored_as_lists, run.per_image)),
        "fresh_per_image": list(map(_scored_as_lists, run.fresh_per_image)),
        "authors_cider": _listed(run.authors_cider),
        "meteor": {"scores": _listed(meteor.scores), "obstacle": meteor.obstacle},
        "authors_meteor": {"scores": _listed(run.authors_meteor.scores), "obstacle": run.authors_meteor.obstacle},
        "examples": examples,
        "shared_words": run.shared_words,
        "wrote_unk": run.wrote_unk,
        "variety": _listed(run.variety),
        "kept_bytes": _listed(run.kept_bytes),
    }


def _public_examples(run: Run) -> dict[str, list[Example]]:
    """A model that went on from another run may have learned a user's captions there."""
    if run.config.from_ or not facts_of(run.config.dataset).page:
        return {}
    return {
        task: [example | {"photo": None, "captions": example["captions"][:1]} for example in own if is_public(example)]
        for task, own in run.examples.items()
    }


def _shareable_results(run: Run) -> Results:
    config = shareable_settings(run.results["config"])
    return run.results | {"config": config, "differing": run.differing, "tag_examples": {}}


def _shareable_data(run: Run) -> DataFile:
    """A warning loses its example in brackets, which names a photo."""
    return run.data | {
        "tasks": {name: task | {"vocabulary": [], "test": []} for name, task in run.data["tasks"].items()},
        "encoder": run.encoder,
        "drawn": {},
        "subjects": {},
        "checksums": {},
        "warnings": [re.sub(r" \(.*\)", "", line, flags=re.DOTALL) for line in run.warnings],
    }


def _scored_as_lists(scored: Scored | None) -> dict[str, Any] | None:
    if not scored:
        return None
    numbers = {name: rows for name, rows in scored._asdict().items() if rows is not None}
    return {name: (rows.T.astype(int) if "counts" in name else rows).tolist() for name, rows in numbers.items()}


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in values]
