"""Run folders and records to a report: a page, and each table and figure as files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from base import UserError, say
from config import PAPER_DECODERS, PAPER_ENCODER, RESERVED, Trait, flag, method_of
from data import facts_of
from ratt_captioning.files import write_whole
from ratt_captioning.reports import additions, figures, ratt_paper, scn_poster, tables
from ratt_captioning.reports.groups import Group, check_comparable, group_runs
from ratt_captioning.reports.page import Item, Section, Table, files_of_report, write_page
from ratt_captioning.reports.ranking import Ranking
from ratt_captioning.reports.records import open_runs, write_records
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import PLACES, having, shown, without_followers

TITLES = {
    "paper": "RATT",
    "scn": "Semantic Compositional Networks",
    "beyond": "Beyond the RATT paper",
    "scores": "Captioning",
}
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
    """How a run differs from the published experiment."""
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
    make = {"paper": ratt_paper.items, "scn": scn_poster.items, "beyond": additions.beyond}.get(kind, additions.scores)
    orders = list(dict.fromkeys(order for group in groups for order in group.orders))
    if len(orders) == 1:
        return make(groups)
    summary = tables.overview(shared)
    seen = [" ".join(map(str, sorted(orders.index(order) + 1 for order in group.orders))) for group in shared]
    rows = [[label, numbers, *cells] for (label, *cells), numbers in zip(summary.rows, seen, strict=True)]
    note = "Test scores, on the orders that all methods have if there are any. ± is over a method's orders and seeds."
    header = ["method", "orders", *summary.header[1:]]
    items: list[Item] = [replace(summary, title="Over the task orders", header=header, rows=rows, note=note)]
    for number, order in enumerate(orders, 1):
        for item in make([group.on([order]) for group in groups if order in group.orders]):
            title = f"Order {number} ({', '.join(order)}). {item.title}"
            items.append(replace(item, name=f"{item.name}_order{number}", title=title))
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
    orders = set.intersection(*(set(group.orders) for group in groups))
    shared = [group.on(orders) for group in groups] if orders else groups
    compared: list[Item] = [tables.against(groups, against)] if against else []
    compared += tables.against_lookup(shared)
    measures = [tables.costs(shared), tables.variety(shared), *tables.provenance(groups)]
    if len(run.tasks) > 1:
        compared.append(additions.seen_so_far(shared))
        measures.insert(0, tables.transfer(shared))
    if rankings:
        compared += additions.tuning(rankings, groups)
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
        won = [ranking for ranking in rankings if ranking.winners_folder.resolve() in [run.path for run in group.runs]]
        group.remark = "; ".join(f"{flag(name)} at an end of its range" for one in won for name in one.at_an_end())
    kind = kind or suited_kind(runs)
    if kind == "scn" and len(runs[0].tasks) > 1:
        raise UserError("the poster's tables need runs on one task; use --split karpathy, or another --kind")
    for run in runs:
        run.check_outside_data(out)
    _check_out(out)
    disclaimer = "" if plain else _disclaimer(runs, kind)
    say(f"writing the report to {out}")
    with figures.styled():
        items = [replace(item, title=item.title.replace(ours, "")) for item in _items(kind, groups, against, rankings)]
        title = f"{TITLES[kind]} on {facts_of(runs[0].config.dataset).label}"
        sections = write_page(out, title, disclaimer, items, opening=sum(map(_opens, items)))
    write_whole(out / "scores.csv", tables.scores_csv(groups).encode())
    write_whole(out / "cider_by_image.csv", tables.cider_by_image_csv(groups).encode())
    write_records(own, out / "records", may_replace=True)

    printed = {*_HEADLINES, "table_against", "table_lookup", "table_sweep"}
    texts = [item.text() for item in items if isinstance(item, Table) and item.name in printed]
    records = f"records, from which `report` draws it again: {out / 'records'}" if own else ""
    return Report(
        "\n\n".join(filter(None, [*texts, disclaimer, f"report: {out / 'index.html'}", records])) + "\n", sections
    )


def _check_out(out: Path) -> None:
    """A report replaces an earlier report's files, and no others."""
    has_report = bool(files_of_report(out))
    for name, header in tables.CSV_HEADERS.items():
        file = out / name
        if file.exists() and not (has_report and file.read_bytes().startswith(",".join(header).encode())):
            raise UserError(f"{file} was not written by this command; give another --out")
