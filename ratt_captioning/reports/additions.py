"""The reports that are neither paper's, and the figures that a paper of one's own needs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from config import flag
from evaluate import percent
from ratt_captioning.reports import figures, ratt_paper, tables
from ratt_captioning.reports.groups import SPREAD, Group, intervals_note
from ratt_captioning.reports.page import Item, Picture, Table
from ratt_captioning.reports.ranking import Ranking
from ratt_captioning.reports.scores import NAMES, Run, number, with_mean
from ratt_captioning.settings import without_folder


def scores(groups: Sequence[Group]) -> list[Item]:
    """For a user's own method or data."""
    study = ratt_paper.Study(groups)
    items: list[Item] = [tables.overview(groups), *_heatmaps(study)]
    for key, name in NAMES.items():
        header = ["method", *study.tasks, "mean"]
        rows = [[group.label, *group.score_cells(key)] for group in groups]
        rows += tables.guessed_rows(groups, key) + tables.lookup_row(groups, key)
        title, note = f"{name}, on test data after the last task", f"{SPREAD} {intervals_note(groups)}"
        items.append(Table(f"table_main_{key.lower()}", title, header, rows, note, dict.fromkeys(header, "highest")))
    each = {group.label: tables.task_by_task(group.first) for group in groups}
    rows = [[label, *row] for label, table in each.items() for row in table.rows]
    first = each[groups[0].label]
    items += [*tables.data_tables(groups), replace(first, header=["method", *first.header], rows=rows)]
    examples = [replace(item, title=item.title.partition(". ")[2]) for item in ratt_paper.caption_examples(study)]
    return [*items, ratt_paper.task_sizes(study.run), *examples]


def beyond(groups: Sequence[Group]) -> list[Item]:
    """For our additions."""
    items: list[Item] = [tables.overview(groups), *_heatmaps(ratt_paper.Study(groups))]
    if fine_tuning := [group for group in groups if group.config.strategy == "ft"]:
        items += against_fine_tuning(fine_tuning[0], groups)
    items += [tables.without_labels(groups), tables.parameters(groups)]
    return items + ratt_paper.units_taken({group.label: group for group in groups})


def _heatmaps(study: ratt_paper.Study) -> list[Item]:
    if len(study.tasks) == 1 or not study.sequential:
        return []
    return [study.heatmaps("fig_methods_heatmaps", "All methods", study.sequential)]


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
        panels[name] = {group.label: [relative(run)[:-1] for run in group.runs] for group in groups}
    title = "Test score after the last task, in % of fine-tuning's right after that task"
    note = "100 is what a whole copy of the model per task scores (the mean over fine-tuning's seeds)."
    figure = figures.bands(panels, tasks, "task", "% of FT's {} right after the task", looks(groups))
    return [
        Table("table_relative", title, ["score", "method", *tasks, "mean"], rows, note),
        Picture("fig_position", title, figure, f"{note} Bands are one standard deviation over seeds."),
    ]


def seen_so_far(groups: Sequence[Group]) -> Picture:
    def so_far(run: Run, key: str) -> np.ndarray:
        """Joint training has only the last point."""
        matrix = run.matrix(key)
        means = np.full(len(run.tasks), np.nan)
        for seen, scores in enumerate(matrix, len(run.tasks) - len(matrix) + 1):
            means[seen - 1] = with_mean(scores[:seen])[-1]
        return means

    panels = {
        name: {group.label: [so_far(run, key) for run in group.runs] for group in groups} for key, name in NAMES.items()
    }
    note = "Test data. Bands are one standard deviation over a method's runs."
    counts = [str(count + 1) for count in range(len(groups[0].first.tasks))]
    figure = figures.bands(panels, counts, "tasks seen", "mean {}", looks(groups))
    return Picture("fig_seen_so_far", "Mean score over the tasks seen so far", figure, note)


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
        Picture("fig_sweep", title, figures.sweeps(panels, measure, looks(groups)), note),
    ]


def looks(groups: Sequence[Group]) -> figures.Looks:
    return figures.looks({group.label: group.config for group in groups})
