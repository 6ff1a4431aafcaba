"""A record: all that a report needs of a finished run, in one small file with no weights and no user's data."""

import gzip
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from base import UserError, digest
from config import DECODERS, MASK_LAYERS, METHODS
from data import facts_of
from ratt_captioning.files import write_whole
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import shareable
from ratt_captioning.storage import layouts, older
from ratt_captioning.storage.layouts import RECORD_FORMAT, Example, Results
from ratt_captioning.storage.privacy import is_public

SUFFIX = ".json.gz"


class Record(Run):
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.name = self.path.name.removesuffix(SUFFIX)
        vars(self).update({"examples": {}} | _read(self.path))
        self.results = cast(Results, older.upgraded("results.json", dict(self.results)))
        self.config = layouts.config_from(self.results["config"])
        self.tasks = self.results["tasks"]


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(gzip.decompress(path.read_bytes()))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise UserError(f"{path} is damaged, or is no record; give a run's folder, or what `record` wrote") from error
    layouts.check_format(content, path, newest=RECORD_FORMAT)
    if content.pop("checksum", None) != digest(content):
        raise UserError(f"{path} is damaged: it has changed since `record` wrote it; restore it")
    return content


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


def _papers_order(run: Run) -> tuple[object, ...]:
    config = run.config
    place = [*(name for name in METHODS if name != "joint"), "joint", config.strategy].index(config.strategy)
    variant = config.masks != "soft", -MASK_LAYERS.index(config.mask_layers), config.s_max
    decoder = [*DECODERS, config.decoder].index(config.decoder), run.results["members"]
    return config.recipe != "ours", place, variant, decoder, config.seed


# Writing.


def write_records(opened: Sequence[Run], out: Path, may_replace: bool = False) -> list[Path]:
    """A file in `out` for each run, named after its folder."""
    runs: dict[Path, Run] = {}
    for run in opened:
        run.check_outside_data(out)
        file = out / f"{run.name}{SUFFIX}"
        if runs.setdefault(file, run) is not run:
            raise UserError(f"{runs[file].path} and {run.path} would both become {file}; give each its own --out")
        if not may_replace and file.exists() and _shareable_results(Record(file)) != _shareable_results(run):
            raise UserError(f"{file} is the record of another run than {run.path}; remove it, or give another --out")
    for file, run in runs.items():
        content = json.loads(json.dumps(_content(run)), parse_constant=lambda _: None)  # NaN becomes null
        text = json.dumps(content | {"checksum": digest(content)}, separators=(",", ":"))
        write_whole(file, gzip.compress(text.encode(), mtime=0))
    return list(runs)


def _content(run: Run) -> dict[str, Any]:
    """A `RecordFile`, but for its checksum."""
    content = {name: getattr(run, name) for name in list(layouts.RecordFile.__annotations__)[2:]}
    examples = run.examples if isinstance(run, Record) else _public_examples(run)
    shown = [example["id"] for own in examples.values() for example in own]
    edits = {task: [e for e in own if e["image_id"] in shown] for task, own in run.results["tag_examples"].items()}
    tasks = {name: task | {"vocabulary": [], "test": []} for name, task in run.data["tasks"].items()}
    content["results"] = _shareable_results(run) | {"tag_examples": edits}
    content["data"] = run.data | {"tasks": tasks, "encoder": shareable(run.data["encoder"]), "warnings": run.warnings}
    content["data"] |= {"drawn": {}, "subjects": {}, "checksums": {}}
    facts = facts_of(run.config.dataset)
    if not (facts.tasks or facts.page):  # a table's ids name its photos
        content["test_set"] = run.test_set | {"ids": {}, "sketch": []}
    return {"format": RECORD_FORMAT} | content | {"examples": examples}


def _public_examples(run: Run) -> dict[str, list[Example]]:
    """A model that went on from another run may have learned a user's captions there."""
    if run.config.from_ or not facts_of(run.config.dataset).page:
        return {}
    public = {task: filter(is_public, own) for task, own in run.examples.items()}
    return {task: [e | {"photo": None, "captions": e["captions"][:1]} for e in own] for task, own in public.items()}


def _shareable_results(run: Run) -> Results:
    config, differing = shareable([run.results["config"], run.results["differing"]])
    return run.results | {"config": config, "differing": differing, "tag_examples": {}}
