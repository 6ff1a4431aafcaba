"""For a user's own data: what tells whether its scores can be trusted."""

from collections.abc import Sequence

import numpy as np

from ratt_captioning.reports.groups import Group
from ratt_captioning.reports.page import Item, Table
from ratt_captioning.reports.scores import Run, number, with_interval, with_mean
from ratt_captioning.storage.layouts import LOOKUP, MODEL_ALONE, NEIGHBOURS_ALONE


def lookup_row(groups: Sequence[Group], key: str) -> list[list[str]]:
    """The score with no model, which a model should beat. It has a row for each kind of feature."""
    runs = {group.first.origin["features"]: group for group in groups if LOOKUP in group.first.results["rivals"]}
    rows = []
    for group in runs.values():
        label = LOOKUP if len(runs) == 1 else f"{LOOKUP}, on the features of {group.label}"
        rows.append([label, *map(number, with_mean(_lookup_scores(group, key)))])
    return rows


def _lookup_scores(group: Group, key: str) -> np.ndarray:
    """By task. Seeds differ in it only if their photos were encoded in different precisions."""
    scores = []
    for run in group.runs:
        if by_task := run.results["rivals"].get(LOOKUP):
            bleu = [by_task[task]["Bleu_4"] if task in by_task else np.nan for task in run.tasks]
            scores.append(dict(zip(run.tasks, bleu if key == "Bleu_4" else run.rival_draws(LOOKUP)[0], strict=True)))
    return np.array([np.mean([own[task] for own in scores]) for task in group.first.tasks])


def against_lookup(groups: Sequence[Group]) -> list[Item]:
    """Each method's CIDEr beside its rivals'. Runs of versions before 0.4 have none."""
    measured = [group for group in groups if all(LOOKUP in run.results["rivals"] for run in group.runs)]
    rows = list(map(_beside_rivals, measured))
    header = ["method", "CIDEr", LOOKUP, "lead over it", MODEL_ALONE, NEIGHBOURS_ALONE, "% copied"]
    note = (
        "Mean test CIDEr. The lookup has no model: it copies the training caption that agrees most with those of the "
        "nearest training photos. The lead's 95% interval is from a paired bootstrap over test images and seeds. "
        "Under --neighbours, the last columns give each half of the consensus alone, and the share of its captions "
        "that a training photo has, word for word."
    )
    return [Table("table_lookup", "Against the lookup", header, rows, note)] if rows else []


def _beside_rivals(group: Group) -> list[str]:
    lead = group.over_seeds(lambda run: run.draws("CIDEr") - run.rival_draws(LOOKUP))
    return [
        group.label,
        *group.cells(lambda run: run.final("CIDEr").mean()),
        number(_lookup_scores(group, "CIDEr").mean()),
        with_interval(lead.mean(1)),
        *group.cells(lambda run: [run.rival_draws(half)[0].mean() for half in (MODEL_ALONE, NEIGHBOURS_ALONE)]),
        *group.cells(_copied, digits=0),
    ]


def _copied(run: Run) -> float:
    return 100 * float(np.mean([task["copied"] for task in run.results["consensus"].values()] or np.nan))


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
