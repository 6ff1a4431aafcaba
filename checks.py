"""Two checks around a grid: before it, that this machine can do it; after it, that its scores are the stored ones."""

import heapq
import math
import re
import shutil
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

import report_ratt
import train
from captioner import Captioner, new_decoder
from compare import Run, group_runs, headline_figures, number, shown
from config import DATA_SETTINGS, DECODERS, INPUTS, Config, Values, configure, experiment_of, flag, settings_of
from corpus import Corpus
from encoders import make_encoder
from files import UserError, check_format, read_json, say
from hardware import Hardware, Replayed, choose
from page import Table
from runs import check_layout

_SKETCH = 100  # captions that stand for a dataset
_SKETCH_MATCH = 98  # of those, how many another copy of the data must have; public copies differ in a few captions


def preflight(configs: Sequence[Config], root: Path, jobs: int) -> None:
    """Seconds of work that fail wherever hours of it would."""
    config = configs[0]
    hardware = choose(config.device, config.precision)
    say("{device} in {precision}; Python {python}, torch {torch}".format_map(hardware.describe()))
    _check_disk(configs, root, jobs)
    direct = _trial_loss(config, hardware, graphs=False)
    replayed = _trial_loss(config, hardware, graphs=True)
    if not math.isclose(direct, replayed, rel_tol=0.02):
        how = "set RATT_NO_GRAPHS=1"
        raise UserError(f"a few steps give a loss of {replayed:.3f} with CUDA graphs and {direct:.3f} without; {how}")


def _check_disk(configs: Sequence[Config], root: Path, jobs: int) -> None:
    weights = new_decoder(configs[0], feature_width=2048).draw(words=10_000, tags=configs[0].tags)
    # Each run keeps a checkpoint. One in progress also has Adam's state and the best epoch, twice while it writes them.
    copies = 2 * len(configs) + 10 * jobs
    needed = copies * sum(w.nbytes for w in weights.values())
    root.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(root).free
    if free < needed:
        raise UserError(
            f"{root} has {free / 1e9:.1f} GB free, and the runs need {needed / 1e9:.1f}; give another --out"
        )


def load_encoder(config: Config, device: torch.device | None = None) -> None:
    if not config.features and config.encoder != "boxes":
        make_encoder(config.encoder, config, device or torch.device("cpu")).load()


def _trial_loss(config: Config, hardware: Hardware, graphs: bool) -> float:
    """After two epochs of RATT on a toy task, with the run's decoder if that is one of ours."""
    trial = configure(batch=128, decoder=config.decoder if config.decoder in DECODERS else "lstm")
    corpus = Corpus(trial, hardware.device)
    model = Captioner(trial, hardware, corpus.width)
    trainer = train.Trainer(model, train.prepare(model, corpus.tasks[:1]))
    step = Replayed(trainer.step) if graphs else trainer.step
    trainer.epoch(0, step)
    return trainer.epoch(1, step)


class StoredRun(TypedDict):
    label: str
    settings: Values
    images: dict[str, list[int]]  # by task: train, val and test
    captions: NotRequired[list[int]]  # `caption_sketch`
    figures: dict[str, list[float]]  # the stored value and its tolerance


class StoredScores(TypedDict):
    """inputs/scores.json, which tests/store_scores.py writes."""

    runs: list[StoredRun]
    held: NotRequired[dict[str, list[str]]]  # the paper's claims that held, by `claims_key`


def read_stored(path: Path) -> StoredScores:
    content = read_json(path)
    check_format(content.get("format") if isinstance(content, dict) else None, 1, path)
    check_layout(content, StoredScores, path)
    for run in content["runs"]:
        if not run["figures"] or any(len(pair) != 2 for pair in run["figures"].values()):
            raise UserError(f"{path}: {run['label']} needs figures, each with its tolerance; restore the file")
    return content


def caption_sketch(corpus: Corpus) -> list[int]:
    """The smallest checksums of an image's id with one of its captions. Case, punctuation and order do not count."""
    images = [image for task in corpus.tasks for part in (task.train, task.val, task.test) for image in part.images]
    lines = (str(image.id) + re.sub(r"\W", "", caption.lower()) for image in images for caption in image.captions)
    return heapq.nsmallest(_SKETCH, {zlib.crc32(line.encode()) for line in lines})


def compared_settings(run: Run) -> Values:
    """A run's settings, but for what the tolerance covers: seed, device, precision and the edition of --tokens."""
    covered = ("precision", "tokens")
    settings = {name: value for name, value in experiment_of(run.config).items() if name not in covered}
    if run.config.from_:
        settings["from_"] = True
    return settings


def image_counts(run: Run) -> dict[str, list[int]]:
    return {task: list(run.data["tasks"][task]["images"].values()) for task in run.tasks}


def claims_key(config: Config) -> str:
    return f"{config.dataset}, {config.preset}, {config.recipe}"


def _other_settings(run: Run, stored: StoredRun) -> list[str]:
    ours = compared_settings(run)
    theirs = {name: value for name, value in stored["settings"].items() if name != "tokens"}
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _distance(run: Run, stored: StoredRun) -> tuple[bool, int]:
    """A stored run of the same strategy is nearer than any other."""
    other = _other_settings(run, stored)
    return "strategy" in other, len(other)


def _has_same_data(run: Run, sketch: Sequence[int], stored: StoredRun) -> bool:
    counts = image_counts(run)
    if list(counts) != list(stored["images"]):
        return False
    pairs = [pair for task in counts for pair in zip(counts[task], stored["images"][task], strict=True)]
    lacking = set(stored.get("captions", ())) - set(sketch)
    return all(math.isclose(*pair, rel_tol=0.01) for pair in pairs) and len(lacking) <= _SKETCH - _SKETCH_MATCH


def _as_flags(names: Collection[str], values: Mapping[str, Any]) -> str:
    return " ".join(f"{flag(name)} {shown(values.get(name))}" for name in names)


def _flags_in_the_way(run: Run, nearest: StoredRun, flags: Collection[str]) -> str:
    """The user's flags that keep a run from being compared. If none does, our code or data has changed: an error."""
    values = settings_of(run.config)
    if other := _other_settings(run, nearest):
        blamed = [name for name in other if name in flags]
        theirs = _as_flags(other, settings_of(Config()) | nearest["settings"])
        cause = f"{_as_flags(other, values)}, where the nearest stored run has {theirs}"
    else:
        sources = [name for name in flags if name in DATA_SETTINGS and name not in nearest["settings"]]
        blamed = [name for name in sources if name != "dataset" and Path(str(values[name])).parent != INPUTS]
        cause = "other images or captions than the stored run"
    if not blamed:
        raise UserError(
            f"{run.folder.path} cannot be compared, and no flag explains it: it has {cause}; undo that change"
        )
    return _as_flags(blamed, values)


def _figure_rows(run: Run, stored: StoredRun) -> list[list[str]]:
    found = headline_figures(run)
    rows = []
    for name, (value, tolerance) in stored["figures"].items():
        digits = 1 if "%" in name else 3
        yours = found.get(name, math.nan)
        verdict = "ok" if abs(yours - value) <= tolerance else "OUTSIDE"
        rows.append([stored["label"], name, *(number(x, digits) for x in (yours, value, tolerance)), verdict])
    return rows


def _contradicted(runs: Sequence[Run], held: Mapping[str, Sequence[str]]) -> list[str]:
    """The claims that are stored as held, and that these runs contradict."""
    found = []
    for key, claims in held.items():
        if own := [run for run in runs if claims_key(run.config) == key]:
            verdicts = report_ratt.verdicts(report_ratt.Study(group_runs(own)))
            found += [f"contradicted: {claim}" for claim in claims if verdicts[claim].verdict == "contradicted"]
    return found


def compare_with_stored(sketches: Mapping[Path, Sequence[int]], stored: StoredScores, flags: Collection[str]) -> None:
    """`sketches` has each run folder's `caption_sketch`, and `flags` the settings that the command line gave."""
    if not stored["runs"]:
        raise UserError("the file of stored scores holds no run, so nothing was compared; restore it")
    rows = []
    compared = []
    obstacles = []
    for folder, sketch in sketches.items():
        run = Run(folder)
        nearest = min(stored["runs"], key=partial(_distance, run))
        if _other_settings(run, nearest) or not _has_same_data(run, sketch, nearest):
            obstacles.append(_flags_in_the_way(run, nearest, flags))
        else:
            compared.append(run)
            rows += _figure_rows(run, nearest)
    if rows:
        print(Table("", "", ["run", "mean over the tasks", "yours", "stored", "may differ by", ""], rows).text())
    if obstacles:
        print(f"Not compared: {len(obstacles)} run(s). No scores are stored for {'; '.join(dict.fromkeys(obstacles))}.")
    faults = [f"{label}: {name}" for label, name, *_, verdict in rows if verdict != "ok"]
    faults += _contradicted(compared, stored.get("held", {}))
    if faults:
        raise UserError(f"the results are not the stored ones ({'; '.join(faults)})")
    if rows:
        print(f"All {len(rows)} figures match the stored ones.", flush=True)
