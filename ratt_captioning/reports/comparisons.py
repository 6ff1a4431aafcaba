"""What a paper of one's own needs from a report: paired differences, the usual curve, the tuning, and plain numbers."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from base import UserError
from config import flag
from ratt_captioning.files import csv_text
from ratt_captioning.reports import figures
from ratt_captioning.reports.groups import Group, colours_of
from ratt_captioning.reports.page import Item, Picture, Table
from ratt_captioning.reports.ranking import Ranking
from ratt_captioning.reports.scores import NAMES, Run, mean, number, with_interval, with_mean
from ratt_captioning.settings import without_folder

CSV_HEADERS = {  # of the files of plain numbers
    "scores.csv": ["run", "method", "seed", "part", "after", "task", "metric", "value"],
    "cider_by_image.csv": ["run", "method", "seed", "task", "number", "image", "CIDEr"],
}


def _named(groups: Sequence[Group], wanted: str) -> Group:
    """By its label, with or without "(ours)", or by its strategy."""
    by_label = [
        g for g in groups if wanted.casefold() in (g.label.casefold(), g.label.replace(" (ours)", "").casefold())
    ]
    found = by_label or [group for group in groups if group.config.strategy.casefold() == wanted.casefold()]
    if len(found) != 1:
        raise UserError(f"--against {wanted}: choose from {'; '.join(group.label for group in groups)}")
    return found[0]


def against(groups: Sequence[Group], label: str) -> Table:
    baseline = _named(groups, label)
    measures = {"BLEU-4": 3, "CIDEr": 3, "points lost": 1}  # with their digits

    def over_tasks(group: Group, measure: str) -> np.ndarray:
        """Undefined if a task was not scored: a mean over the others would compare with nothing."""
        is_whole = np.isfinite(group.average(lambda run: run.final("Bleu_4"))).all()
        return mean(group.draws(measure)) + (0 if is_whole else np.nan)

    theirs = {measure: over_tasks(baseline, measure) for measure in measures}

    def cell(group: Group, measure: str) -> str:
        return with_interval(over_tasks(group, measure) - theirs[measure], digits=measures[measure])

    rows = [[group.label, *(cell(group, m) for m in measures)] for group in groups if group is not baseline]
    note = (
        "Means over the tasks' test data, after the last task. The 95% intervals are from a paired bootstrap over test "
        "images and seeds; with one seed, they lack the spread over seeds."
    )
    return Table("table_against", f"Differences from {baseline.label}", ["method", *measures], rows, note)


def seen_so_far(groups: Sequence[Group]) -> Picture:
    def so_far(run: Run, key: str) -> np.ndarray:
        """Joint training has only the last point."""
        matrix = run.matrix(key)
        means = np.full(len(run.tasks), np.nan)
        for seen, scores in enumerate(matrix, len(run.tasks) - len(matrix) + 1):
            means[seen - 1] = with_mean(scores[:seen])[-1]
        return means

    panels = {
        name: {group.label: np.array([so_far(run, key) for run in group.runs]) for group in groups}
        for key, name in NAMES.items()
    }
    note = "Test data. Bands are one standard deviation over a method's runs."
    return Picture(
        "fig_seen_so_far", "Mean score over the tasks seen so far", figures.so_far(panels, colours_of(groups)), note
    )


def tuning(rankings: Sequence[Ranking], groups: Sequence[Group]) -> list[Item]:
    """The sweeps' validation scores. Each line of the figure holds a run's other swept settings at their best."""
    labels = {run.path: group.label for group in groups for run in group.runs}
    rows = []
    panels: dict[str, dict[str, list[tuple[float | str, float]]]] = {}
    for ranking in rankings:
        label = labels[ranking.winners_folder.resolve()]
        scored = list(zip(ranking.sweep.candidates, ranking.scores, strict=True))
        chosen = "chosen, at an end of the range" if ranking.at_an_end() else "chosen"
        for config, score in scored:
            rows.append([label, ranking.values_of(config), number(score), chosen if config == ranking.winner else ""])
        swept = [tried.setting for tried in ranking.sweep.ranges]
        for setting in swept:
            panels.setdefault(flag(setting), {})[label] = [
                (without_folder(getattr(config, setting)), score)
                for config, score in scored
                if all(getattr(config, other) == getattr(ranking.winner, other) for other in swept if other != setting)
            ]
    title = "Settings tried on validation data"
    measure = f"validation {groups[0].first.main_name}"
    note = f"Mean {measure} after the last task, on the first seed. Only the chosen runs have test scores here."
    return [
        Table("table_sweep", title, ["method", "settings", measure, ""], rows, note),
        Picture("fig_sweep", title, figures.sweeps(panels, measure, colours_of(groups)), note),
    ]


def scores_csv(groups: Sequence[Group]) -> str:
    """Every score of every run, one a row."""
    rows: list[Sequence[object]] = [CSV_HEADERS["scores.csv"]]
    for group in groups:
        for run in group.runs:
            who = [run.name, group.label, run.config.seed]
            for part, metric in product(("val", "test", "test_auto"), run.results["test"]):
                for (row, column), value in np.ndenumerate(run.matrix(metric, part)):
                    if np.isfinite(value):
                        rows.append([*who, part, run.results["after"][row], run.tasks[column], metric, float(value)])
    return csv_text(rows)


def cider_by_image_csv(groups: Sequence[Group]) -> str:
    """Each test image's final CIDEr. `number` counts within the task; `image` is its id, where the run has that."""
    rows: list[Sequence[object]] = [CSV_HEADERS["cider_by_image.csv"]]
    for group in groups:
        for run in group.runs:
            for task, scored in zip(run.tasks, run.per_image, strict=True):
                if not scored or len(scored.cider) == 1:  # a single image has no CIDEr
                    continue
                ids = run.test_set["ids"].get(task, [""] * len(scored.cider))
                for place, (image, cider) in enumerate(zip(ids, scored.cider.tolist(), strict=True), 1):
                    rows.append([run.name, group.label, run.config.seed, task, place, image, cider])
    return csv_text(rows)
