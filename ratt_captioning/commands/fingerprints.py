"""The check that fails when a method is wrong: the losses of short toy runs, against stored ones.

Final scores are too noisy to show a faulty method. The first epoch's losses are not: they agree across processors and
library versions far more closely than TOLERANCE, and a changed line in a method moves them by more.
"""

import io
import json
import math
import statistics
import tempfile
from collections.abc import Iterable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch

from base import UserError, read_json
from config import PAPER_DECODERS
from data import tokenize
from fast import choose
from ratt_captioning.commands.run import train_run
from ratt_captioning.files import write_whole
from ratt_captioning.settings import Config, configure
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import FORMAT, check_format, check_layout
from ratt_captioning.training.corpus import Corpus

TOLERANCE = 1e-3  # relative
Losses = dict[str, float]  # by task and kind, as in "curves: loss/penalty"

_TOKENS = {  # the toy captions are too plain to need NLTK, whose versions differ
    "A 'stop' sign (red), isn't it?": "a ' stop ' sign ( red ) , is n't it ?",
    'The dog\'s "ball"; 3:30.': "the dog 's `` ball '' ; 3:30 .",
}
_EVERY_RUN: dict[str, Any] = dict(
    device="cpu",
    precision="fp32",
    epochs=1,
    hidden=48,
    lr=4e-3,  # the toy preset's higher rate would magnify rounding errors
    select="loss",  # records the validation loss, which goes through the weights that caption a task
    max_words=3,
)
RUNS: dict[str, dict[str, Any]] = {
    "ft": dict(strategy="ft"),
    "joint": dict(strategy="joint"),
    "ewc": dict(strategy="ewc", fisher_captions=30),
    "lwf": dict(strategy="lwf", lambda_=2, temperature=2),
    "ratt, hard masks": dict(strategy="ratt", lr=0.015),  # so that A moves far enough to matter
    "ratt, soft masks": dict(strategy="ratt", masks="soft", s_max=3, lr=0.015),
    "ratt, two layers": dict(strategy="ratt", masks="soft", mask_layers="lstm+classifier"),
    "ratt+": dict(strategy="ratt+", first_share=0.6, budget=0.3),
    # Adam's first steps are all of one size, so changes would lie at the edge of a level, and never past the last.
    # Gradients that are clipped to the size of its epsilon give steps of every size.
    "ratt+, rounded": dict(strategy="ratt+", first_share=1, own_form="rounded", batch=200, clip=1e-7, lr=0.1),
    "replay": dict(strategy="replay", rehearsals=2),
    "authors' ft": dict(recipe="authors", strategy="ft"),
    "authors' ewc": dict(recipe="authors", strategy="ewc"),
    "authors' lwf": dict(recipe="authors", strategy="lwf", lambda_=2),
    "authors' ratt": dict(recipe="authors", strategy="ratt", s_max=8, lr=0.015),
    "centred, clipped": dict(strategy="ft", centre="task", clip=0.3),
    **{name: dict(strategy="ft", decoder=name, split="karpathy") for name in PAPER_DECODERS},
    "scn-lstm under ratt": dict(strategy="ratt", decoder="scn-lstm"),
}


def measure(names: Iterable[str]) -> dict[str, Losses]:
    """Train the named runs afresh, on the CPU and into a folder that is thrown away."""
    device = choose("cpu").device
    corpora: dict[str, Corpus] = {}
    measured = {}
    for name in names:
        config = configure(**_EVERY_RUN | RUNS[name])
        if config.split not in corpora:
            corpora[config.split] = Corpus(config, device)
        measured[name] = _losses(config, corpora[config.split])
    return measured


def _losses(config: Config, corpus: Corpus) -> Losses:
    """With them goes the size of the gradients: Adam cancels a constant factor, so no loss would show a wrong one."""
    found: Losses = {}

    def note(row: dict[str, Any]) -> None:
        _, squares = RunFolder(folder).load("epoch.pt", torch.device("cpu"))["adam"][0]
        norms = [float(square.sum().sqrt()) for square in squares if square.any()]
        kinds = {kind: value for kind, value in row.items() if "loss" in kind}
        kinds["gradients"] = statistics.geometric_mean(norms)
        found.update({f"{row['task']}: {kind}": value for kind, value in kinds.items()})

    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        train_run(config, folder, corpus, listener=note)
    return found


def read(path: Path) -> dict[str, Losses]:
    content = read_json(path)
    check_format(content, path)
    check_layout(content.get("runs"), dict[str, Losses], path)
    return content["runs"]


def distance(found: Losses, stored: Losses) -> float:
    """The largest relative difference. It is infinite where a loss is on one side only, or is not a number."""
    if found.keys() != stored.keys() or not all(map(math.isfinite, [*found.values(), *stored.values()])):
        return math.inf
    return max(abs(found[kind] - value) / max(abs(value), 1e-6) for kind, value in stored.items())


def check(path: Path) -> str:
    """Compare every run with the file. Return a line on how well they agree, or raise an error that names the rest."""
    stored = read(path)
    for caption, tokens in _TOKENS.items():
        if (found := " ".join(tokenize(caption))) != tokens:
            raise UserError(f"{caption!r} is cut into {found!r}, not {tokens!r}; install the nltk of requirements.txt")
    distances = {name: distance(losses, stored.get(name, {})) for name, losses in measure(RUNS).items()}
    if wrong := [f"{name}, by {value:.1e}" for name, value in distances.items() if value > TOLERANCE]:
        how = "undo any change to their code or, if it is meant, run `python ratt.py fingerprints --store`"
        raise UserError(
            f"{len(wrong)} of {len(RUNS)} toy runs have other losses than {path} ({'; '.join(wrong)}); {how}"
        )
    largest = max(distances.values())
    return f"All {len(RUNS)} fingerprints match: the losses differ by up to {largest:.0e}, and may by {TOLERANCE:.0e}."


def store(path: Path) -> None:
    runs = {name: {kind: float(f"{x:.7g}") for kind, x in losses.items()} for name, losses in measure(RUNS).items()}
    write_whole(path, json.dumps({"format": FORMAT, "runs": runs}, indent=1).encode() + b"\n")
