"""The two tables that sum runs up, in a report and on the terminal."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ratt_captioning.reports.groups import Group
from ratt_captioning.reports.page import Table
from ratt_captioning.reports.scores import NAMES, Run, mean, number, with_mean


def older_scores_note(groups: Sequence[Group]) -> str:
    """For a table of scores whose captions no run stores, so that they cannot be scored again."""
    older = [group.label for group in groups if any(run.has_older_scores for run in group.runs)]
    return f" Do not compare these with the others, as an older scorer made them: {'; '.join(older)}." if older else ""


def overview(groups: Sequence[Group]) -> Table:
    """One row a method: means over the tasks."""
    measures: dict[str, Callable[[Run], Any]] = {
        "BLEU-4 right after": lambda run: np.mean(run.fresh("Bleu_4")),
        "BLEU-4 at the end": lambda run: np.mean(run.final("Bleu_4")),
        "CIDEr right after": lambda run: np.mean(run.fresh("CIDEr")),
        "CIDEr at the end": lambda run: np.mean(run.final("CIDEr")),
    }
    rows = [
        [group.label, str(len({run.config.seed for run in group.runs}))]
        + [cell for measure in measures.values() for cell in group.cells(measure)]
        + group.cells(lambda run: [mean(run.points_lost()), mean(run.forgetting())], digits=1)
        for group in groups
    ]
    note = (
        "Test scores right after each task was learned and after the last. Points lost are 100 × the fall in "
        f"{groups[0].first.main_name}, on all tasks but the last, and forgetting is that fall in % of each task's "
        "score. ± is the standard deviation over seeds."
    )
    if any("–" in row[2:-2] for row in rows):
        note += " A dash: some task's data was not at hand, or it has too few images."
    header = ["method", "seeds", *measures, "points lost", "forgetting %"]
    best = dict.fromkeys(measures, "highest") | dict.fromkeys(["points lost", "forgetting %"], "lowest")
    return Table("table_overview", "Mean over the tasks", header, rows, note, best)


def task_by_task(run: Run, name: str = "", title: str = "") -> Table:
    rows = [
        [f"after {after}", *map(number, with_mean(scores))]
        for after, scores in zip(run.results["after"], run.matrix(run.main_key), strict=True)
    ]
    if len(rows) > 1:
        for label, lost in (("points lost", run.points_lost()), ("forgetting %", run.forgetting())):
            rows.append([label, *(number(value, digits=1) for value in with_mean(lost, mean))])
    [other] = NAMES.keys() - {run.main_key}
    rows.append([f"final {NAMES[other]}", *map(number, with_mean(run.final(other)))])
    if len(run.tasks) > 1:
        rows.append(["final CIDEr, task guessed", *map(number, with_mean(run.final("CIDEr", "test_auto")))])
        right = 100 * np.array(run.results["guessed_right"][-1], float)
        rows.append(["guessed right %", *(number(value, digits=1) for value in with_mean(right))])
    for rival in run.results["rivals"]:
        rows.append([f"CIDEr of {rival}", *map(number, with_mean(run.rival_draws(rival)[0]))])
    return Table(name, title, [f"test {run.main_name}", *run.tasks, "mean"], rows)


def run_summary(run: Run) -> str:
    """What a run prints when it ends."""
    lines = [task_by_task(run).text()]
    for task, parts in run.results["tagger"].items():
        lines.append(
            f"tagger of {task}, on validation data: " + ", ".join(f"{k} {v:.3f}" for k, v in parts["val"].items())
        )
    return "\n".join([*lines, f"run folder: {run.path}"])
