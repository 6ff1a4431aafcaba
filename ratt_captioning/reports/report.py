"""Run folders and records to a report: a page, and each table and figure as files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from base import UserError, say
from config import PAPER_DECODERS, PAPER_ENCODER, RESERVED, Trait, flag, method_of
from data import facts_of
from evaluate import percent
from ratt_captioning.commands.plan import Ranking
from ratt_captioning.reports import figures, ratt_paper, scn_poster, tables
from ratt_captioning.reports.groups import SPREAD, Group, check_comparable, group_runs, intervals_note
from ratt_captioning.reports.page import Item, Picture, Section, Table, write_page
from ratt_captioning.reports.records import open_runs, write_records
from ratt_captioning.reports.scores import NAMES, Run, number, with_mean
from ratt_captioning.settings import PLACES, having, shown, without_followers

TITLES = dict(paper="RATT", scn="Semantic Compositional Networks", beyond="Beyond the RATT paper", scores="Captioning")
_HEADLINES = ("table_claims", "table_overview", "table_poster")
_OURS_MARK = " (ours)"


def suited_kind(runs: Sequence[Run]) -> str:
    methods = [method_of(run.config.strategy) for run in runs]
    is_ours = all(method in RESERVED for method in methods) and all(r.config.decoder in PAPER_DECODERS for r in runs)
    facts = facts_of(runs[0].config.dataset)
    if not is_ours or not (facts.tasks or facts.page):
        return "scores"
    if len(runs[0].tasks) == 1:
        return "scn"
    return "beyond" if any(method.ours for method in methods) else "paper"


def departures(run: Run, kind: str) -> list[str]:
    config = run.config
    facts = facts_of(config.dataset)
    preset = "scn" if kind == "scn" else "paper"
    images = sum(task["images"]["train"] for task in run.data["tasks"].values())
    found = [note.rstrip(".") for note in run.data["notes"]]
    if not (sizes := facts.full_size(config)):
        found.append("toy data" if config.dataset == "toy" else "other data or tasks than the published ones")
    elif images < 0.99 * sum(train for train, _ in sizes.values()):
        found.append(f"only {images:,} training images")
    if run.data["encoder"] != PAPER_ENCODER:
        found.append(f"features from {Path(run.data['encoder']).name or 'a file'}, not known to be ResNet-152's")
    elif facts.is_video:
        found.append(f"{Path(config.video_encoder).name} stands in for C3D")
    if config.preset != preset:
        found.append(f"--preset {config.preset}")
    values = run.settings
    usual = [run.defaults(), run.defaults(preset)]
    changed = {name for name, value in values.items() if all(value != one.get(name, value) for one in usual)}
    changed -= {*PLACES, *having(Trait.NEUTRAL), *run.unread}
    if config.s_max in facts.s_max_ablation:  # the paper's ablation
        changed.discard("s_max")
    return found + [f"{flag(name)} {shown(values[name])}" for name in sorted(without_followers(changed))]


def _of_kind(kind: str, groups: Sequence[Group], shared: Sequence[Group]) -> list[Item]:
    """With several task orders: the summary over the `shared` ones, and then each order's own tables and figures."""
    make = {"paper": ratt_paper.items, "scn": scn_poster.items, "beyond": beyond}.get(kind, scores)
    orders = list(dict.fromkeys(order for group in groups for order in group.orders))
    if len(orders) == 1:
        return make(groups)
    summary = tables.overview(shared)
    seen = [" ".join(map(str, sorted(orders.index(order) + 1 for order in group.orders))) for group in shared]
    rows = [[label, numbers, *cells] for (label, *cells), numbers in zip(summary.rows, seen, strict=True)]
    note = "Test scores, on the orders that all methods have if there are any. ± is over a method's orders and seeds."
    header = ["method", "orders", *summary.header[1:]]
    items: list[Item] = [replace(summary, title="Over the task orders", header=header, rows=rows, note=note)]
    for place, order in enumerate(orders, 1):
        for item in make([group.on([order]) for group in groups if order in group.orders]):
            title = f"Order {place} ({', '.join(order)}). {item.title}"
            items.append(replace(item, name=f"{item.name}_order{place}", title=title))
    return items


def _by_run(labels: Mapping[Path, str], runs: Sequence[Run]) -> dict[Path, str]:
    """A label for a folder of records goes to each of them."""
    found: dict[Path, str] = {}
    for path, label in labels.items():
        if not (named := [run.path for run in runs if path.resolve() in (run.path, run.path.parent)]):
            raise UserError(f"--label {path}: that is not one of the report's runs")
        found |= dict.fromkeys(named, label)
    return found


def _disclaimer(runs: Sequence[Run], kind: str) -> str:
    if (kind, runs[0].config.dataset) == ("scores", "table"):  # nobody would take it for a reproduction
        return ""
    reasons = dict.fromkeys(reason for run in runs for reason in departures(run, kind))
    if not all(run.has_learned for run in runs):
        reasons["a run whose BLEU-4 never reached 0.01 has learned nothing, and is not set against the papers"] = None
    return f"Not a reproduction of the published results: {'; '.join(reasons)}." if reasons else ""


def _opens(item: Item) -> bool:
    """What a reader came for: the claims, the scores and the heatmaps."""
    return item.name in _HEADLINES or item.name.endswith("methods_heatmaps")


def _items(kind: str, groups: Sequence[Group], against: str, rankings: Sequence[Ranking]) -> list[Item]:
    """A kind's own items, with those that every report has: the comparisons after the headline, the rest at the end."""
    run = groups[0].first
    swept = [tuning(rankings, groups)] if rankings else []  # first, since it leaves its remarks on the groups
    orders = set.intersection(*(set(group.orders) for group in groups))
    shared = [group.on(orders) for group in groups] if orders else groups
    compared: list[Item] = [tables.against(groups, against)] if against else []
    compared += tables.against_lookup(shared)
    measures = [tables.costs(shared), tables.variety(shared), *tables.provenance(groups)]
    if len(run.tasks) > 1:
        compared.append(seen_so_far(shared))
        measures.insert(0, tables.transfer(shared))
    compared += swept
    of_kind = _of_kind(kind, groups, shared)
    if kind not in ("paper", "scn"):
        of_kind[0].note += " METEOR is left out: it is slow, so only --kind paper and scn compute it."
    if run.config.dataset == "toy":  # shapes say nothing about the papers' claims
        of_kind = [item for item in of_kind if not item.name.startswith("table_claims")]
    others = [item for item in of_kind if not _opens(item)]
    items = [*filter(_opens, of_kind), *compared, tables.validation(shared), *others, *measures]
    bounds = tuple(group.label for group in groups if group.first.is_joint)
    return [replace(item, bounds=bounds) if isinstance(item, Table) else item for item in items]


class Report(NamedTuple):
    headlines: str  # its main tables as text, and its page's path
    sections: dict[str, Section]


def write(
    paths: Sequence[Path],
    out: Path,
    kind: str | None = None,
    *,
    against: str = "",
    labels: Mapping[Path, str] = {},
    plain: bool = False,
    rankings: Sequence[Ranking] = (),
    trained: Sequence[Path] = (),
) -> Report:
    """`trained` are a grid's folders. They go before `paths`, replace their like there, and leave their records."""
    own = open_runs(trained)
    runs = own + [run for run in open_runs(paths) if not any(map(run.is_twin, own))]
    check_comparable(runs)
    groups = group_runs(runs, _by_run(labels, runs))
    ours = _OURS_MARK if plain else ""
    for group in groups:
        group.label = group.label if group.named else group.label.replace(ours, "")
    kind = kind or suited_kind(runs)
    if kind == "scn" and len(runs[0].tasks) > 1:
        raise UserError("the poster's tables need runs on one task; use --split karpathy, or another --kind")
    for run in runs:
        run.check_outside_data(out)
    disclaimer = "" if plain else _disclaimer(runs, kind)
    say(f"writing the report to {out}")
    with figures.styled():
        items = [replace(item, title=item.title.replace(ours, "")) for item in _items(kind, groups, against, rankings)]
        title = f"{TITLES[kind]} on {facts_of(runs[0].config.dataset).label}"
        numbers = {"scores.csv": tables.scores_csv(groups), "cider_by_image.csv": tables.cider_by_image_csv(groups)}
        sections = write_page(out, title, disclaimer, items, sum(map(_opens, items)), numbers)
    write_records(own, out / "records", may_replace=True)

    printed = {*_HEADLINES, "table_against", "table_lookup", "table_sweep"}
    texts = [item.text() for item in items if isinstance(item, Table) and item.name in printed]
    records = f"records, from which `report` draws it again: {out / 'records'}" if own else ""
    texts += [disclaimer, f"report: {out / 'index.html'}", records]
    return Report("\n\n".join(filter(None, texts)) + "\n", sections)


# The reports that are neither paper's, and the figures that a paper of one's own needs.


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
    items += [against_fine_tuning(group, groups) for group in groups if group.config.strategy == "ft"][:1]
    items += [tables.without_labels(groups), tables.parameters(groups)]
    return items + ratt_paper.units_taken({group.label: group for group in groups})


def _heatmaps(study: ratt_paper.Study) -> list[Item]:
    if len(study.tasks) == 1 or not study.sequential:
        return []
    return [study.heatmaps("fig_methods_heatmaps", "All methods", study.sequential)]


def against_fine_tuning(ft: Group, groups: Sequence[Group]) -> Table:
    rows = []
    for key, name in NAMES.items():
        yardstick = with_mean(np.mean([run.fresh(key) for run in ft.runs], 0))

        def relative(run: Run, key: str = key, yardstick: np.ndarray = yardstick) -> np.ndarray:
            return percent(with_mean(run.final(key)), yardstick)

        rows += [[name, group.label, *group.cells(relative, digits=0)] for group in groups]
    title = "Test score after the last task, in % of fine-tuning's right after that task"
    note = "100 is what a whole copy of the model per task scores (the mean over fine-tuning's seeds)."
    return Table("table_relative", title, ["score", "method", *ft.first.tasks, "mean"], rows, note)


def seen_so_far(groups: Sequence[Group]) -> Picture:
    def so_far(run: Run, key: str) -> np.ndarray:
        """Joint training has only the last point."""
        matrix = run.matrix(key)
        means = np.full(len(run.tasks), np.nan)
        for seen, scores in enumerate(matrix, len(run.tasks) - len(matrix) + 1):
            means[seen - 1] = with_mean(scores[:seen])[-1]
        return means

    panels = {name: {g.label: [so_far(run, key) for run in g.runs] for g in groups} for key, name in NAMES.items()}
    note = "Test data. Bands are one standard deviation over a method's runs."
    figure = figures.bands(panels, figures.looks({group.label: group.config for group in groups}))
    return Picture("fig_seen_so_far", "Mean score over the tasks seen so far", figure, note)


def tuning(rankings: Sequence[Ranking], groups: Sequence[Group]) -> Table:
    rows = []
    for ranking in rankings:
        [group] = [group for group in groups if ranking.winners_folder.resolve() in [run.path for run in group.runs]]
        group.remark = "; ".join(f"{flag(name)[2:]} at an end of its range" for name in ranking.at_an_end())
        for config, score in zip(ranking.sweep.candidates, ranking.scores, strict=True):
            verdict = f"chosen; {group.remark}".removesuffix("; ") if config == ranking.winner else ""
            rows.append([group.label, ranking.values_of(config), number(score), verdict])
    measure = f"validation {NAMES[groups[0].first.main_key]}"
    note = f"Mean {measure} after the last task, on the first seed. Only the chosen runs have test scores here."
    return Table("table_sweep", "Settings tried on validation data", ["method", "settings", measure, ""], rows, note)
