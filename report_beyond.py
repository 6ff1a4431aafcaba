"""Tables and figures for our own additions: ratt+, replay, and captioning without the task label."""

from collections.abc import Sequence

import numpy as np

import figures
from compare import Group, Run, overview, percent, with_mean
from page import Item, Picture, Table
from report_ratt import units_taken

KEYS = {"Bleu_4": "BLEU-4", "CIDEr": "CIDEr"}


def against_fine_tuning(ft: Group, groups: Sequence[Group]) -> list[Item]:
    """The yardstick is fine-tuning right after each task: what a whole copy of the model per task scores."""
    tasks, rows, panels = ft.first.tasks, [], {}
    for key, name in KEYS.items():
        yardstick = with_mean(np.mean([run.fresh(key) for run in ft.runs], 0))

        def relative(run: Run, key: str = key, yardstick: np.ndarray = yardstick) -> np.ndarray:
            return percent(with_mean(run.final(key)), yardstick)

        rows += [[name, group.label, *group.cells(relative, 0)] for group in groups]
        panels[name] = {group.label: np.array([relative(run)[:-1] for run in group.runs]) for group in groups}
    title = "Test score after the last task, in % of fine-tuning's right after that task"
    note = "100 is what a whole copy of the model per task scores (the mean over fine-tuning's seeds)."
    figure = figures.by_position(panels, tasks, "% of FT right after the task")
    return [
        Table("table_relative", title, ["score", "method", *tasks, "mean"], rows, note),
        Picture("fig_position", title, figure, f"{note} Bands are one standard deviation over seeds."),
    ]


def without_labels(groups: Sequence[Group]) -> Table:
    def scores(run: Run) -> list[float]:
        return [run.results["pooled"][part]["CIDEr"] for part in ("test", "test_auto")]

    def shares(run: Run) -> list[float]:
        given, guessed = scores(run)
        return [float(percent(guessed, given)), 100 * run.results["pooled"]["guessed_right"]]

    rows = [[group.label, *group.cells(scores), *group.cells(shares, 1)] for group in groups]
    header = ["method", "CIDEr, task given", "CIDEr, task guessed", "% kept", "% guessed right"]
    return Table(
        "table_task_auto", "Without the task label", header, rows, "All tasks' test images are scored together."
    )


def parameters(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        shared, own = group.first.results["parameters"].values()
        rows.append([group.label, f"{shared:,}", f"{max(own):,}", f"{100 * max(own) / shared:.1f}"])
    note = "Every run also stores the task guesser's sums, and replay its images; neither is counted."
    return Table("table_parameters", "Parameters", ["method", "shared", "most for one task", "% of shared"], rows, note)


def items(groups: Sequence[Group]) -> list[Item]:
    found: list[Item] = [overview(groups)]
    if fine_tuning := [group for group in groups if group.config.strategy == "ft"]:
        found += against_fine_tuning(fine_tuning[0], groups)
    found += [without_labels(groups), parameters(groups)]
    return found + units_taken({group.label: group for group in groups})
