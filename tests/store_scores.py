"""Stores runs' scores in docs/scores.json, for `reproduce.sh` to compare a user's with.

python tests/store_scores.py RUN...

Entries with the same settings are replaced. Give toy runs 20 seeds: forgetting has a long tail, which five miss.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import numpy as np  # noqa: E402

import checks  # noqa: E402
import compare  # noqa: E402
from report_ratt import NO_FORGETTING  # noqa: E402

# For a run with one seed: the largest standard deviations over three seeds at `small` (docs/results.md).
SPREAD = {"BLEU-4": 0.006, "CIDEr": 0.016, "forgetting %": 3.5}
# EWC's two seeds at `lite` lie further apart than that.
EWC_SPREAD = {"BLEU-4": 0.009, "CIDEr": 0.033, "forgetting %": 8.9}


def entry(runs, pooled):
    """A tolerance is 3 standard deviations of a new run's distance from the mean; 4 for the many toy figures."""
    first, figures = runs[0], {}
    known = EWC_SPREAD if first.config.strategy == "ewc" else SPREAD
    for name in SPREAD:
        values = np.array([compare._figures(run)[name] for run in runs])
        if np.isfinite(values).all():
            spread = 4 * max(values.std(ddof=1), pooled[name]) if len(runs) > 1 else 3 * known[name]
            frozen = name == "forgetting %" and abs(values).max() < NO_FORGETTING / 4
            figures[name] = [values.mean(), NO_FORGETTING if frozen else spread * (1 + 1 / len(runs)) ** 0.5]
    settings, images = checks._about(first)
    details = [f"{name} {compare.shown(settings[name])}" for name in ("decoder", "mask_layers") if name in settings]
    details += [f"s_max {first.config.s_max:g}"] * ("s_max" in settings)
    found = {"label": ", ".join([compare.method_name(first.config), *details]), "runs": len(runs), "figures": figures}
    if len(runs) == 1:
        found["by task"] = {key: first.final(key).tolist() for key in ("Bleu_4", "Bleu_4_paper", "CIDEr")}
        if np.isfinite(lost := first.forgetting()).any():
            found["by task"]["forgetting"] = lost[np.isfinite(lost)].tolist()
        found["environment"] = first.results["environment"]
    return json.loads(json.dumps(found), parse_float=lambda x: round(float(x), 5)) | dict(
        settings=settings, images=images
    )


if __name__ == "__main__":
    groups, path = defaultdict(list), ROOT / "docs/scores.json"
    for run in map(compare.Run, sys.argv[1:]):
        if run.results["members"] == 1:
            groups[json.dumps(checks._about(run))].append(run)
    seeded = [[compare._figures(run) for run in runs] for runs in groups.values() if len(runs) > 1]
    variances = {name: [np.var([one[name] for one in each], ddof=1) for each in seeded] for name in SPREAD}
    pooled = {name: float(compare.mean(np.array(values))) ** 0.5 for name, values in variances.items()}
    new = [entry(runs, pooled) for runs in groups.values()]
    kept = [old for old in checks._read_stored(path) if old["settings"] not in [one["settings"] for one in new]]
    path.write_text('{"format": 1, "runs": [\n' + ",\n".join(map(json.dumps, kept + new)) + "\n]}\n")
