"""Run folders and records to a report: a page, and each table and figure as files."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import matplotlib

from base import UserError, say
from config import PAPER_DECODERS, PAPER_ENCODER, PAPER_METHODS, Trait, flag
from data import FACTS, facts_of
from ratt_captioning.files import write_whole
from ratt_captioning.reports import additions, comparisons, figures, ratt_paper, scn_poster, trust
from ratt_captioning.reports.groups import SPREAD, Group, check_comparable, group_runs
from ratt_captioning.reports.overview import older_scores_note, overview, task_by_task
from ratt_captioning.reports.page import Item, Table, files_of_report, write_page
from ratt_captioning.reports.ranking import Ranking
from ratt_captioning.reports.records import open_runs
from ratt_captioning.reports.scores import NAMES, Run
from ratt_captioning.settings import PLACES, having, shown, unread_settings, without_followers

TITLES = {
    "paper": "RATT",
    "scn": "Semantic Compositional Networks",
    "beyond": "Beyond the RATT paper",
    "scores": "Captioning",
}
_HEADLINES = ("table_claims", "table_overview", "table_poster")
_OURS_MARK = " (ours)"
_OURS = {"ratt+", "replay"}


def suited_kind(runs: Sequence[Run]) -> str:
    strategies = {run.config.strategy for run in runs}
    has_users_code = strategies - {*PAPER_METHODS, "joint", *_OURS} or any(
        r.config.decoder not in PAPER_DECODERS for r in runs
    )
    if has_users_code or runs[0].config.dataset not in FACTS.keys() - {"table"}:
        return "scores"
    if len(runs[0].tasks) == 1:
        return "scn"
    return "beyond" if strategies & _OURS else "paper"


def departures(run: Run, kind: str) -> list[str]:
    """How a run differs from the published experiment."""
    config = run.config
    facts = facts_of(config.dataset)
    preset = "scn" if kind == "scn" else "paper"
    images = sum(task["images"]["train"] for task in run.data["tasks"].values())
    found = [note.rstrip(".") for note in run.data["notes"]]
    if config.tasks or config.split not in facts.published_size:
        found.append("toy data" if config.dataset == "toy" else "other data or tasks than the published ones")
    elif images < facts.published_size[config.split]:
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


def scores(groups: Sequence[Group]) -> list[Item]:
    """For experiments that are neither paper's."""
    study = ratt_paper.Study(groups)
    items: list[Item] = [overview(groups), *ratt_paper.methods_heatmaps(groups)]
    for key, name in NAMES.items():
        header = ["method", *study.tasks, "mean"]
        rows = [[group.label, *group.score_cells(key)] for group in groups]
        rows += trust.guessed_rows(groups, key) + trust.lookup_row(groups, key)
        title = f"{name}, on test data after the last task"
        items.append(Table(f"table_main_{key.lower()}", title, header, rows, SPREAD, dict.fromkeys(header, "highest")))
    items += [*trust.data_tables(groups), _task_by_task(groups), ratt_paper.task_sizes(study.run)]
    for item in ratt_paper.caption_examples(study):
        items.append(replace(item, title=re.sub(r"^Figure \d+\. ", "", item.title)))  # the RATT paper's number
    return items


def _task_by_task(groups: Sequence[Group]) -> Table:
    tables = [task_by_task(group.first) for group in groups]
    rows = [[group.label, *row] for group, table in zip(groups, tables, strict=True) for row in table.rows]
    return Table("table_scores", "Task by task, first seed", ["method", *tables[0].header], rows)


def validation_table(groups: Sequence[Group]) -> Table:
    rows = [
        [g.label, *g.cells(lambda run: [run.final(key, "val").mean() for key in ("Bleu_4", "CIDEr")])] for g in groups
    ]
    note = "Means over the tasks, after the last. Choose settings by this table, not by the test scores."
    note += older_scores_note(groups)
    best = {"BLEU-4": "highest", "CIDEr": "highest"}
    return Table("table_validation", "Validation scores", ["method", "BLEU-4", "CIDEr"], rows, note, best)


def provenance(groups: Sequence[Group]) -> list[Item]:
    runs = [run for group in groups for run in group.runs]
    special = unread_settings("ft")
    special |= {name for run in runs for name, _ in run.config.added}
    facts = [
        run.results["environment"]
        | {"our version": run.origin["version"], "edited files": run.origin["edits"]}
        | {"encoder": run.encoder, "feature width": run.data["width"]}
        for run in runs
    ]
    settings = [{flag(name): value for name, value in run.settings.items() if name not in special} for run in runs]
    rows = [
        [name, ", ".join(dict.fromkeys(shown(one[name]) for one in table))]
        for table in (facts, settings)
        for name in table[0]
        if any(one[name] != "" for one in table)
    ]
    listed = []
    for group in groups:
        read = [name for name in group.first.settings if name in special - group.first.unread]
        flags = " ".join(f"{flag(name)} {shown(group.first.settings[name])}" for name in read)
        listed += [[group.label, flags, run.name] for run in group.runs]
    return [
        Table("table_runs", "The runs", ["method", "its settings", "folder or record"], listed),
        Table("table_settings", "Hardware, versions, data and settings", ["what", "value"], rows),
    ]


def _of_kind(kind: str, runs: Sequence[Run], groups: Sequence[Group]) -> list[Item]:
    """With several task orders: the summary over them, then each order's own tables and figures."""
    make = {"paper": ratt_paper.items, "scn": scn_poster.items, "beyond": additions.items}.get(kind, scores)
    orders = list(dict.fromkeys(tuple(run.tasks) for run in runs))
    if len(orders) == 1:
        return make(groups)
    summary = overview(groups)
    seen = [sorted({orders.index(tuple(run.tasks)) + 1 for run in group.runs}) for group in groups]
    rows = [[row[0], " ".join(map(str, numbers)), *row[1:]] for row, numbers in zip(summary.rows, seen, strict=True)]
    note = "Test scores. ± is the standard deviation over a method's runs: its orders and seeds."
    items: list[Item] = [
        Table(summary.name, "Over the task orders", ["method", "orders", *summary.header[1:]], rows, note, summary.best)
    ]
    for number, order in enumerate(orders, 1):
        some = [replace(group, runs=[run for run in group.runs if tuple(run.tasks) == order]) for group in groups]
        for item in make([group for group in some if group.runs]):
            title = f"Order {number} ({', '.join(order)}). {item.title}"
            items.append(replace(item, name=f"{item.name}_order{number}", title=title))
    return items


def _named_groups(runs: Sequence[Run], labels: Mapping[Path, str], plain: bool) -> list[Group]:
    groups = group_runs(runs)
    if plain:
        for group in groups:
            group.label = group.label.replace(_OURS_MARK, "")
    holders = {run.path: group for group in groups for run in group.runs}
    for path, label in labels.items():
        if path.resolve() not in holders:
            raise UserError(f"--label {path}: that is not one of the report's runs")
        holders[path.resolve()].label = label
        holders[path.resolve()].named = True
    if len({group.label for group in groups}) < len(groups):
        raise UserError("--label gives two different methods one name; give each its own")
    return groups


def _disclaimer(runs: Sequence[Run], kind: str) -> str:
    if (kind, runs[0].config.dataset) == ("scores", "table"):  # nobody would take it for a reproduction
        return ""
    reasons = dict.fromkeys(reason for run in runs for reason in departures(run, kind))
    return f"Not a reproduction of the published results: {'; '.join(reasons)}." if reasons else ""


def _opens(item: Item) -> bool:
    """What a reader came for: the claims, the scores and the heatmaps."""
    return item.name in _HEADLINES or item.name.endswith("methods_heatmaps")


def _items(kind: str, groups: Sequence[Group], against: str, rankings: Sequence[Ranking]) -> list[Item]:
    """A kind's own items, with those that every report has: the comparisons after the headline, the rest at the end."""
    runs = [run for group in groups for run in group.runs]
    compared: list[Item] = [comparisons.against(groups, against)] if against else []
    compared += trust.against_lookup(groups)
    if len(runs[0].tasks) > 1:
        compared.append(comparisons.seen_so_far(groups))
    if rankings:
        compared += comparisons.tuning(rankings, groups)
    compared.append(validation_table(groups))
    of_kind = _of_kind(kind, runs, groups)
    if kind not in ("paper", "scn"):
        of_kind[0].note += " METEOR is left out: it is slow, so only --kind paper and scn compute it."
    if runs[0].config.dataset == "toy":  # shapes say nothing about the papers' claims
        of_kind = [item for item in of_kind if not item.name.startswith("table_claims")]
    headlines = list(filter(_opens, of_kind))
    others = [item for item in of_kind if not _opens(item)]
    measures = [additions.transfer(groups)] if len(runs[0].tasks) > 1 else []
    measures += [additions.costs(groups), additions.variety(groups)]
    return [*headlines, *compared, *others, *measures, *provenance(groups)]


def write(
    paths: Sequence[Path],
    out: Path,
    kind: str | None = None,
    *,
    against: str = "",
    labels: Mapping[Path, str] = {},
    plain: bool = False,
    rankings: Sequence[Ranking] = (),
) -> str:
    """Write the report into `out`; return its headline tables as text."""
    runs = open_runs(paths)
    check_comparable(runs)
    groups = _named_groups(runs, labels, plain)
    kind = kind or suited_kind(runs)
    first = runs[0].config
    if kind == "scn" and len(runs[0].tasks) > 1:
        raise UserError("the poster's tables need runs on one task; use --split karpathy, or another --kind")
    for run in runs:
        run.check_outside_data(out)
    _check_out(out)
    disclaimer = "" if plain else _disclaimer(runs, kind)
    say(f"writing the report to {out}")
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the tables hold such text in full
        items = _items(kind, groups, against, rankings)
        if plain:
            items = [replace(item, title=item.title.replace(_OURS_MARK, "")) for item in items]
        page = write_page(
            out,
            f"{TITLES[kind]} on {facts_of(first.dataset).label}",
            disclaimer,
            items,
            opening=sum(map(_opens, items)),
        )
    write_whole(out / "scores.csv", comparisons.scores_csv(groups).encode())
    write_whole(out / "cider_by_image.csv", comparisons.cider_by_image_csv(groups).encode())

    printed = {*_HEADLINES, "table_against", "table_lookup", "table_sweep"}
    tables = [item.text() for item in items if isinstance(item, Table) and item.name in printed]
    return "\n\n".join(filter(None, [*tables, disclaimer, f"report: {page}"])) + "\n"


def _check_out(out: Path) -> None:
    """A report replaces an earlier report's files, and no others."""
    has_report = bool(files_of_report(out))
    for name, header in comparisons.CSV_HEADERS.items():
        file = out / name
        if file.exists() and not (has_report and file.read_bytes().startswith(",".join(header).encode())):
            raise UserError(f"{file} was not written by this command; give another --out")
