"""Stores the scores of toy runs in inputs/scores.json, for `reproduce.sh smoke` to compare a user's with.

bash reproduce.sh smoke --seeds 20 --out DIR; python tests/store_scores.py DIR/toy-*

Entries with the same settings are replaced. Forgetting has a long tail, which fewer seeds miss.
Runs on real data need no entry: their records go into results/.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np

from ratt_captioning.commands.stored_scores import checked_figures, compared_settings, stored_run
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import INPUTS

FILE = INPUTS / "scores.json"


def entry(seeds):
    """A further seed may lie four standard deviations from their mean."""
    figures = [checked_figures(run) for run in seeds]
    spreads = {name: np.std([one[name] for one in figures], ddof=1) for name in figures[0]}
    tolerances = {name: 4 * spread * (1 + 1 / len(seeds)) ** 0.5 for name, spread in spreads.items()}
    changed = "old captions changed %"
    tolerances[changed] = max(tolerances[changed], 2)  # one caption, which a near tie may turn on a GPU
    stored = stored_run(seeds, tolerances)
    for name, (value, tolerance) in stored["figures"].items():  # soft masks leak a little in a network this small
        stored["figures"][name] = np.round([value, max(tolerance, tolerances[name])], 4).tolist()
    return stored


def write(content):
    """A line for each run."""
    others = json.dumps({key: value for key, value in content.items() if key != "runs"})
    lines = ",\n".join(map(json.dumps, content["runs"]))
    FILE.write_text(f'{others[:-1]},\n"runs": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    experiments = {}
    for run in map(Run, sys.argv[1:]):
        experiments.setdefault(json.dumps(compared_settings(run)), []).append(run)
    new = [entry(seeds) for seeds in experiments.values()]
    content = json.loads(FILE.read_text())
    kept = [old for old in content["runs"] if old["settings"] not in [one["settings"] for one in new]]
    write(content | {"runs": new + kept})
