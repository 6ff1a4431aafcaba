"""Two checks around a grid: before it, that this machine can do it; after it, that its scores are the stored ones."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import torch

import features
import train
from captioner import Captioner
from compare import Run, _figures, number
from config import Config, configure
from corpus import Corpus
from files import UserError, check_format, read_json, say
from hardware import Hardware, Replayed, choose
from models import make_decoder
from page import Table
from runs import _check_layout


def _preflight(configs: Sequence[Config], root: Path, jobs: int) -> None:
    """Seconds of work that fail wherever hours of it would."""
    config = configs[0]
    hardware = choose(config.device, config.precision)
    say("{device} in {precision}; Python {python}, torch {torch}".format_map(hardware.describe()))
    with torch.device("meta"):
        size = sum(w.nbytes for w in make_decoder(config, 2048).draw(10_000, config.tags).values())
    needed = size * (2 * len(configs) + 10 * jobs)  # checkpoints; Adam's state and the best epoch, twice while written
    root.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(root).free) < needed:
        raise UserError(
            f"{root} has {free / 1e9:.1f} GB free, and the runs need {needed / 1e9:.1f}; give another --out"
        )
    _load_encoder(config, hardware.device)
    direct, replayed = (_trial_loss(config, hardware, graphs) for graphs in (False, True))
    if not math.isclose(direct, replayed, rel_tol=0.02):
        how = "set RATT_NO_GRAPHS=1"
        raise UserError(f"a few steps give a loss of {replayed:.3f} with CUDA graphs and {direct:.3f} without; {how}")


def _load_encoder(config: Config, device: torch.device | None = None) -> None:
    if not config.features and config.encoder != "boxes":
        features.make_encoder(config.encoder, config, device or torch.device("cpu"))._load()


def _trial_loss(config: Config, hardware: Hardware, graphs: bool) -> float:
    """After two epochs of RATT on a toy task, with the run's decoder."""
    trial = replace(configure(batch=128), decoder=config.decoder)
    corpus = Corpus(trial, hardware.device)
    model = Captioner(trial, hardware, corpus.width)
    trainer = train.Trainer(model, train.prepare(model, corpus.tasks[:1]))
    step = Replayed(trainer.step) if graphs else trainer.step
    return [trainer.epoch(number, step) for number in range(2)][-1]


class _Stored(TypedDict):
    """A run in docs/scores.json, which tests/store_scores.py writes."""

    label: str
    settings: dict[str, Any]
    images: dict[str, list[int]]  # by task: train, val and test
    figures: dict[str, list[float]]  # the stored value and its tolerance


def _read_stored(path: Path) -> list[_Stored]:
    content = read_json(path)
    check_format(content.get("format") if isinstance(content, dict) else None, 1, path)
    _check_layout(content.get("runs"), list[_Stored], path)
    return content["runs"]


def _about(run: Run) -> tuple[dict[str, Any], dict[str, list[int]]]:
    """A run's settings and data, but for what the tolerance covers: seed, device and precision."""
    settings = {name: value for name, value in run.config._experiment().items() if name != "precision"}
    images = {task: list(run.data["tasks"][task]["images"].values()) for task in run.tasks}
    return settings | {"from_": True} if run.config.from_ else settings, images


def _twin(run: Run, stored: Sequence[_Stored]) -> _Stored | None:
    settings, images = _about(run)
    for other in stored:
        if other["settings"] == settings and list(other["images"]) == list(images):
            counts = zip(sum(images.values(), []), sum(other["images"].values(), []), strict=True)
            if all(math.isclose(ours, theirs, rel_tol=0.01) for ours, theirs in counts):
                return other
    return None


def _compare_with_stored(folders: Sequence[Path], stored: Sequence[_Stored]) -> None:
    rows, others = [], 0
    for run in map(Run, folders):
        if not (twin := _twin(run, stored)):
            others += 1
            continue
        for name, (value, tolerance) in twin["figures"].items():
            found, digits = _figures(run)[name], 1 if "%" in name else 3
            cells = number(found, digits), f"{number(value, digits)} ± {number(tolerance, digits)}"
            rows.append([twin["label"], name, *cells, "ok" if abs(found - value) <= tolerance else "OUTSIDE"])
    if rows:
        print(Table("", "", ["run", "mean over the tasks", "yours", "stored ± tolerance", ""], rows).text())
    if others:
        print(f"Not compared: {others} run(s) have other flags or data than the stored ones.")
    if outside := [f"{label}: {name}" for label, name, *_, verdict in rows if verdict != "ok"]:
        raise UserError(f"{len(outside)} of {len(rows)} figures are outside the tolerance ({'; '.join(outside)})")
    if rows:
        print(f"All {len(rows)} figures match the stored ones.", flush=True)
