"""Tables that are in neither paper: transfer and costs, scores against a model per task, and guessed tasks."""

from collections.abc import Sequence

import numpy as np

from evaluate import percent
from ratt_captioning.reports import figures
from ratt_captioning.reports.groups import Group, colours_of
from ratt_captioning.reports.overview import older_scores_note, overview
from ratt_captioning.reports.page import Item, Picture, Table
from ratt_captioning.reports.ratt_paper import methods_heatmaps, units_taken
from ratt_captioning.reports.scores import NAMES, Run, mean, number, with_mean


def against_fine_tuning(ft: Group, groups: Sequence[Group]) -> list[Item]:
    """The yardstick is fine-tuning right after each task: what a whole copy of the model per task scores."""
    tasks = ft.first.tasks
    rows = []
    panels = {}
    for key, name in NAMES.items():
        yardstick = with_mean(np.mean([run.fresh(key) for run in ft.runs], 0))

        def relative(run: Run, key: str = key, yardstick: np.ndarray = yardstick) -> np.ndarray:
            return percent(with_mean(run.final(key)), yardstick)

        rows += [[name, group.label, *group.cells(relative, digits=0)] for group in groups]
        panels[name] = {group.label: np.array([relative(run)[:-1] for run in group.runs]) for group in groups}
    title = "Test score after the last task, in % of fine-tuning's right after that task"
    note = "100 is what a whole copy of the model per task scores (the mean over fine-tuning's seeds)."
    figure = figures.by_position(panels, tasks, "% of FT right after the task", colours_of(groups))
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

    rows = [[group.label, *group.cells(scores), *group.cells(shares, digits=1)] for group in groups]
    header = ["method", "CIDEr, task given", "CIDEr, task guessed", "% kept", "% guessed right"]
    note = "All tasks' test images are scored together." + older_scores_note(groups)
    return Table("table_task_auto", "Without the task label", header, rows, note)


def parameters(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        shared, own = group.first.results["parameters"].values()
        rows.append([group.label, f"{shared:,}", f"{max(own):,}", f"{100 * max(own) / shared:.1f}"])
    note = "Sixteen weights of two bits count as one parameter. The table of costs counts all else that a run keeps."
    return Table("table_parameters", "Parameters", ["method", "shared", "most for one task", "% of shared"], rows, note)


def transfer(groups: Sequence[Group]) -> Table:
    def measures(run: Run) -> list[object]:
        found: list[object] = []
        for key in NAMES:
            before = run.matrix(key).diagonal(1) if len(run.results["after"]) > 1 else np.array([np.nan])
            found += [run.final(key).mean(), mean((run.final(key) - run.fresh(key)) * run.followed), before.mean()]
        return found

    header = ["method", *(f"{name} {measure}" for name in NAMES.values() for measure in ("ACC", "BWT", "FWT"))]
    note = (
        "As Lopez-Paz and Ranzato (2017) define them, with R[i, j] the test score on task j after task i, and T tasks. "
        "ACC is the mean of R[T, j], BWT of R[T, j] - R[j, j] for j < T, and FWT of R[j - 1, j] for j > 1: we take an "
        "untrained model's score, which they subtract, as 0."
    )
    rows = [[group.label, *group.cells(measures)] for group in groups]
    best = dict.fromkeys(header[1:], "highest")
    return Table("table_transfer", "Final average, backward and forward transfer", header, rows, note, best)


def costs(groups: Sequence[Group]) -> Table:
    def minutes(run: Run) -> float:
        return sum(sum(point["seconds"].values()) for point in run.results["curves"]) / 60 or np.nan

    rows = []
    for group in groups:
        kilobytes = [number(count / 1e3, digits=0) for count in group.first.kept_bytes]
        rows.append([group.label, *group.cells(minutes, digits=1), *kilobytes])
    header = ["method", "minutes", "shared weights", "own", "memory", "tagger", "guesser", "words", "all, per task"]
    note = (
        "Minutes of training and validation. The rest is kB, for the first seed; after the shared weights, it is per "
        "task. Own: masks and changes to weights. Memory: the Fisher information, stored images' "
        "features and captions, and the like."
    )
    return Table("table_costs", "Time, and all the bytes kept", header, rows, note)


def variety(groups: Sequence[Group]) -> Table:
    header = ["method", "% distinct", "% with <unk>"]
    rows = [[g.label, *g.cells(lambda run: run.variety, digits=1)] for g in groups]
    return Table("table_variety", "The final test captions", header, rows, "Means over the tasks.")


def items(groups: Sequence[Group]) -> list[Item]:
    found: list[Item] = [overview(groups), *methods_heatmaps(groups)]
    if fine_tuning := [group for group in groups if group.config.strategy == "ft"]:
        found += against_fine_tuning(fine_tuning[0], groups)
    found += [without_labels(groups), parameters(groups)]
    return found + units_taken({group.label: group for group in groups})
