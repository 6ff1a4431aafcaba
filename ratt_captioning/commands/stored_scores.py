"""The check after a target of reproduce.sh, that its scores are those of our records or of inputs/scores.json."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from base import UserError, read_json
from config import SETTINGS, Trait, Values, flag, method_of
from ratt_captioning.reports import ratt_paper
from ratt_captioning.reports.groups import group_runs, method_name
from ratt_captioning.reports.page import Table
from ratt_captioning.reports.records import open_runs
from ratt_captioning.reports.scores import NAMES, Run, mean, number
from ratt_captioning.settings import INPUTS, PLACES, Config, having, idle_settings, settings_of, shown
from ratt_captioning.storage.layouts import check_format, check_layout
from ratt_captioning.storage.older import FORMAT_1_SETTINGS


class StoredRun(TypedDict):
    label: str
    settings: Values
    images: dict[str, list[int]]  # `Run.image_counts`
    sketch: list[int]  # of its test captions
    figures: dict[str, list[float]]  # the stored value and its tolerance


class StoredScores(TypedDict):
    """inputs/scores.json, which tests/store_scores.py writes."""

    records: list[str]  # folders of records, from the file's own folder
    tolerances: dict[str, float]  # of the records' figures
    runs: list[StoredRun]  # those that have no record
    held: dict[str, list[str]]  # the paper's claims that held in them, by `claims_key`


def read_stored(path: Path) -> StoredScores:
    """The file's content, with the runs and the claims that its records add."""
    content = read_json(path)
    check_format(content, path)
    check_layout(content, StoredScores, path)
    for run in content["runs"]:
        if not run["figures"] or any(len(pair) != 2 for pair in run["figures"].values()):
            raise UserError(f"{path}: {run['label']} needs figures, each with its tolerance; restore the file")
    for folder in content["records"]:
        records = open_runs([path.parent / folder])
        groups = group_runs(records)
        content["runs"] += [stored_run(group.runs, content["tolerances"]) for group in groups]
        verdicts = ratt_paper.verdicts(ratt_paper.Study(groups))
        held = [claim for claim, finding in verdicts.items() if finding.verdict == "held"]
        content["held"][claims_key(records[0].config)] = held
    return content


def checked_figures(run: Run) -> dict[str, float]:
    """Gains and losses may cancel in forgetting, so a baseline may have none by luck. But its captions change."""
    shares = {"forgetting %": float(mean(run.forgetting())), "old captions changed %": 100 * float(mean(run.changed))}
    return {name: float(run.final(key).mean()) for key, name in NAMES.items()} | shares


def stored_run(seeds: Sequence[Run], tolerances: Mapping[str, float]) -> StoredRun:
    """The means over some seeds of one experiment. A method that should not forget is held to that."""
    first = seeds[0]
    figures = list(map(checked_figures, seeds))
    if method_of(first.config.strategy).exact and first.config.mask_layers == "all":
        leak = float(np.ptp([own["forgetting %"] for own in figures]))  # of soft masks, which moves a score either way
        tolerances = {**tolerances, "forgetting %": ratt_paper.NO_FORGETTING + leak}
    means = {name: float(np.mean([own[name] for own in figures])) for name in tolerances}
    return StoredRun(
        label=method_name(first.config),
        settings=compared_settings(first),
        images=first.image_counts,
        sketch=first.test_set["sketch"],
        figures={name: [value, tolerances[name]] for name, value in means.items() if math.isfinite(value)},
    )


def compared_settings(run: Run) -> Values:
    """A run's settings, but for what the tolerance covers: seed, device, precision and the edition of --tokens."""
    covered = {"precision", *having(Trait.EDITION), *idle_settings(run.config)}
    if run.config.dataset == "toy":  # which has no rare word
        covered.add("unk")
    settings = {name: value for name, value in run.experiment.items() if name not in covered}
    return settings | ({"from_": True} if run.config.from_ else {})


def claims_key(config: Config) -> str:
    return f"{config.dataset}, {config.preset}, {config.recipe}"


def _other_settings(run: Run, stored: StoredRun) -> list[str]:
    """A setting that was added after the run was stored had its default there."""
    ours = compared_settings(run)
    theirs = {name: SETTINGS[name].default for name in ours.keys() & SETTINGS.keys() - FORMAT_1_SETTINGS}
    theirs |= stored["settings"]
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _has_same_data(run: Run, stored: StoredRun) -> bool:
    ours, theirs = run.image_counts, stored["images"]
    same_sizes = list(ours) == list(theirs) and np.allclose([*ours.values()], [*theirs.values()], rtol=0.01)
    return bool(same_sizes) and run.has_captions_of(stored["sketch"])


def _as_flags(names: Collection[str], values: Mapping[str, Any]) -> str:
    return " ".join(f"{flag(name)} {shown(values.get(name))}" for name in names)


def _flags_in_the_way(run: Run, nearest: StoredRun, flags: Collection[str]) -> str:
    """The user's flags that keep a run from being compared. If none does, our code or data has changed: an error."""
    values = settings_of(run.config)
    if other := _other_settings(run, nearest):
        blamed = [name for name in other if name in flags]
        theirs = _as_flags(other, nearest["settings"])
        cause = f"{_as_flags(other, values)}, where the nearest stored run has {theirs}"
    else:
        sources = [name for name in flags if name in PLACES]
        blamed = [name for name in sources if Path(str(values[name])).parent != INPUTS]
        cause = "other images or captions than the stored run"
    if not blamed:
        raise UserError(f"{run.path} cannot be compared, and no flag explains it: it has {cause}; undo that change")
    return _as_flags(blamed, values)


def _figure_rows(run: Run, stored: StoredRun) -> list[list[str]]:
    found = checked_figures(run)
    rows = []
    for name, (value, tolerance) in stored["figures"].items():
        digits = 1 if "%" in name else 3
        yours = found.get(name, math.nan)
        verdict = "ok" if abs(yours - value) <= tolerance else "OUTSIDE"
        rows.append([stored["label"], name, *(number(x, digits) for x in (yours, value, tolerance)), verdict])
    return rows


def compare_with_stored(folders: Sequence[Path], stored: StoredScores, flags: Collection[str]) -> None:
    """`flags` are the settings that the command line gave."""
    if not stored["runs"]:
        raise UserError("the file of stored scores holds no run, so nothing was compared; restore it")
    rows = []
    compared = []
    obstacles = []
    for run in map(Run, folders):
        alike = [one for one in stored["runs"] if "strategy" not in _other_settings(run, one)]
        nearest = min(alike or stored["runs"], key=lambda one: len(_other_settings(run, one)))
        if _other_settings(run, nearest) or not _has_same_data(run, nearest):
            obstacles.append(_flags_in_the_way(run, nearest, flags))
        else:
            compared.append(run)
            rows += _figure_rows(run, nearest)
    if rows:
        print(Table("", "", ["run", "mean over the tasks", "yours", "stored", "may differ by", ""], rows).text())
    if obstacles:
        print(f"Not compared: {len(obstacles)} run(s). No scores are stored for {'; '.join(dict.fromkeys(obstacles))}.")
    faults = [f"{label}: {name}" for label, name, *_, verdict in rows if verdict != "ok"]
    for key, claims in stored["held"].items():
        if own := [run for run in compared if claims_key(run.config) == key]:
            verdicts = ratt_paper.verdicts(ratt_paper.Study(group_runs(own)))
            faults += [f"contradicted: {claim}" for claim in claims if verdicts[claim].verdict == "contradicted"]
    if faults:
        raise UserError(f"the results are not the stored ones ({'; '.join(faults)})")
    if rows:
        print(f"All {len(rows)} figures match the stored ones.", flush=True)
