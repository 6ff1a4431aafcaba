"""Stores runs' scores in inputs/scores.json, for `reproduce.sh` to compare a user's with.

python tests/store_scores.py RUN...

Entries with the same settings are replaced. If the runs include all four of the paper's methods, so are the claims that
held. Give toy runs 20 seeds: forgetting has a long tail, which five miss.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch

from config import INPUTS, PAPER_METHODS
from ratt_captioning.commands import stored_scores
from ratt_captioning.reports import ratt_paper
from ratt_captioning.reports.groups import group_runs, method_name
from ratt_captioning.reports.scores import Run, headline_figures
from ratt_captioning.training.corpus import Corpus

# The largest standard deviation over seeds that any method has on `coco-objects` at `small` (docs/results.md).
SPREAD = {"BLEU-4": 0.006, "CIDEr": 0.016, "forgetting %": 3.5}


def tolerance(figure, runs):
    """The one rule for real data: three standard deviations of the difference between two runs.

    It does not look at the scores that it will judge. Toy scores swing far more, and take theirs from many seeds.
    """
    config = runs[0].config
    if figure == "forgetting %" and config.strategy in ("ratt", "ratt+") and config.mask_layers == "all":
        return ratt_paper.NO_FORGETTING
    if config.dataset == "toy":
        return 4 * np.std([headline_figures(run)[figure] for run in runs], ddof=1) * (1 + 1 / len(runs)) ** 0.5
    return 3 * 2**0.5 * SPREAD[figure]


def entry(runs):
    first = runs[0]
    means = {figure: np.mean([headline_figures(run)[figure] for run in runs]) for figure in SPREAD}
    figures = {figure: [value, tolerance(figure, runs)] for figure, value in means.items() if np.isfinite(value)}
    found = {"label": method_name(first.config), "runs": len(runs), "figures": figures}
    if len(runs) == 1:
        found["by task"] = {key: first.final(key).tolist() for key in ("Bleu_4", "Bleu_4_paper", "CIDEr")}
        if np.isfinite(lost := first.forgetting()).any():
            found["by task"]["forgetting"] = lost[np.isfinite(lost)].tolist()
        found["environment"] = first.results["environment"]
    rounded = json.loads(json.dumps(found), parse_float=lambda x: round(float(x), 5))
    sketch = stored_scores.caption_sketch(Corpus(first.config, torch.device("cpu")))
    return rounded | dict(
        settings=stored_scores.compared_settings(first), images=stored_scores.image_counts(first), captions=sketch
    )


def claims_held(runs):
    by_key = defaultdict(list)
    for run in runs:
        if run.config.dataset != "toy":
            by_key[stored_scores.claims_key(run.config)].append(run)
    studies = {key: ratt_paper.Study(group_runs(own)) for key, own in by_key.items()}
    return {
        key: [claim for claim, finding in ratt_paper.verdicts(study).items() if finding.verdict == "held"]
        for key, study in studies.items()
        if len(study.methods) == len(PAPER_METHODS)
    }


def write(path, entries, held):
    lines = ",\n".join(map(json.dumps, entries))
    path.write_text(f'{{"format": 1,\n"held": {json.dumps(held)},\n"runs": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    runs = [Run(path) for path in sys.argv[1:]]
    experiments = defaultdict(list)
    for run in runs:
        experiments[json.dumps(stored_scores.compared_settings(run))].append(run)
    new = [entry(seeds) for seeds in experiments.values()]
    stored = stored_scores.read_stored(INPUTS / "scores.json")
    kept = [old for old in stored["runs"] if old["settings"] not in [one["settings"] for one in new]]
    write(INPUTS / "scores.json", kept + new, stored.get("held", {}) | claims_held(runs))
