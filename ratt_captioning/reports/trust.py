"""For a user's own data: what tells whether its scores can be trusted."""

from collections.abc import Sequence

import numpy as np

from ratt_captioning.reports.groups import Group
from ratt_captioning.reports.page import Item, Table
from ratt_captioning.reports.scores import Run, number, with_mean


def nearest_row(run: Run, key: str) -> list[list[str]]:
    """The score of copying the nearest training photo's first caption, which a model should beat."""
    about = [run.data["tasks"][task] for task in run.tasks]
    if not all("nearest" in task for task in about):
        return []
    scores = [np.nan if key == "CIDEr" and task["images"]["test"] == 1 else task["nearest"][key] for task in about]
    return [["the nearest training photo's caption", *map(number, with_mean(np.array(scores)))]]


def guessed_rows(groups: Sequence[Group], key: str) -> list[list[str]]:
    """The scores as `caption` gives them by default."""
    return [
        [f"{group.label}, task guessed", *group.cells(lambda run: with_mean(run.final(key, "test_auto")))]
        for group in groups
        if len(group.first.tasks) > 1
    ]


def data_tables(groups: Sequence[Group]) -> list[Item]:
    run = groups[0].first
    rows = [
        [task, f"{about['images']['test']:,}", number(100 * about.get("seen", np.nan), digits=1)]
        for task, about in run.data["tasks"].items()
    ]
    note = "A score from a few images is mostly chance, and a test caption that training holds can be copied."
    header = ["task", "test images", "% of test captions that occur in training"]
    tables: list[Item] = []
    if any("seen" in about for about in run.data["tasks"].values()):  # a user's own data
        tables.append(Table("table_trust", "How far the scores can be trusted", header, rows, note))
    if said := dict.fromkeys(line for group in groups for one in group.runs for line in one.warnings):
        lines = [[line.removeprefix("warning: ")] for line in said]
        tables.append(Table("table_warnings", "What the runs said about their data", ["message"], lines))
    return tables
