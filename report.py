"""Run folders to a report: a page, and each table and figure as files."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import matplotlib

import figures
import report_beyond
import report_ratt
import report_scn
from compare import Group, Run, check_comparable, group_runs, overview, shown, task_by_task
from config import PAPER_ENCODER, PATHS, STRATEGY_SETTINGS, configure, differences, flag
from files import UserError, say
from page import Item, Table, write_page

TITLES = {
    "paper": "RATT",
    "scn": "Semantic Compositional Networks",
    "beyond": "Beyond the RATT paper",
    "scores": "Scores",
}
DATASETS = {"coco": "MS-COCO", "flickr30k": "Flickr30k", "msvd": "Youtube2Text", "toy": "toy data", "table": "own data"}
# Fewer training images than this cannot be the published data.
FULL_SIZE = {
    ("coco", "disjoint"): 55_000,
    ("flickr30k", "incremental"): 15_600,
    ("coco", "karpathy"): 113_287,
    ("msvd", ""): 1200,
}
NOT_A_DEPARTURE = {*PATHS, "seed", "device", "precision", "encoder", "skip_missing", "preset", "masks", "mask_layers"}


def suited_kind(runs: Sequence[Run]) -> str:
    if runs[0].config.dataset == "table":
        return "scores"
    if len(runs[0].tasks) == 1:
        return "scn"
    return "beyond" if any(run.config.strategy in ("ratt+", "replay") for run in runs) else "paper"


def departures(run: Run, kind: str) -> list[str]:
    """How a run differs from the published experiment."""
    config, preset = run.config, "scn" if kind == "scn" else "paper"
    images = sum(task["images"]["train"] for task in run.data["tasks"].values())
    found = [note.rstrip(".") for note in run.data["notes"]]
    if config.tasks or (config.dataset, config.split) not in FULL_SIZE:
        found.append("toy data" if config.dataset == "toy" else "other data or tasks than the published ones")
    elif images < FULL_SIZE[config.dataset, config.split]:
        found.append(f"only {images:,} training images")
    if run.data["encoder"] != PAPER_ENCODER:
        found.append(f"features from {Path(run.data['encoder']).name or 'a file'}, not known to be ResNet-152's")
    elif config.dataset == "msvd":
        found.append(f"{Path(config.video_encoder).name} stands in for C3D")
    if config.preset != preset:
        found.append(f"--preset {config.preset}")
    same = {name: getattr(config, name) for name in ("dataset", "data", "split", "strategy", "decoder", "preset")}
    swept = {"s_max"} if config.s_max in report_ratt.S_MAX.get(config.dataset, ()) else set()
    changed = differences(config, configure(**same)).keys() & differences(
        config, configure(None, **same | {"preset": preset})
    )
    changed -= NOT_A_DEPARTURE | swept | ({"first_epochs"} if "epochs" in changed else set())
    return found + [f"{flag(name)} {shown(getattr(config, name))}" for name in sorted(changed)]


def scores(groups: Sequence[Group]) -> list[Item]:
    """For experiments that are neither paper's."""
    each = [task_by_task(g.first, f"table_scores_{i}", f"{g.label}, first seed") for i, g in enumerate(groups, 1)]
    study = report_ratt.Study(groups)
    return [overview(groups), *each, *report_ratt.task_tables(study.run), *report_ratt.caption_examples(study)]


def validation_table(groups: Sequence[Group]) -> Table:
    rows = [
        [g.label, *g.cells(lambda run: [run.final(key, "val").mean() for key in ("Bleu_4", "CIDEr")])] for g in groups
    ]
    note = "Means over the tasks, after the last. Choose settings by this table, not by the test scores."
    return Table("table_validation", "Validation scores", ["method", "BLEU-4", "CIDEr"], rows, note)


def provenance(groups: Sequence[Group]) -> list[Item]:
    runs = [run for group in groups for run in group.runs]
    special = {name.rstrip("_") for names in STRATEGY_SETTINGS.values() for name in names}
    facts = [
        run.results["environment"] | {"encoder": run.data["encoder"], "feature width": run.data["width"]}
        for run in runs
    ]
    settings = [
        {flag(name): value for name, value in run.config.saved().items() if name not in special} for run in runs
    ]
    rows = [
        [name, ", ".join(dict.fromkeys(shown(one[name]) for one in table))]
        for table in (facts, settings)
        for name in table[0]
        if any(one[name] != "" for one in table)
    ]
    listed = [
        [
            g.label,
            " ".join(f"{flag(n)} {shown(getattr(g.config, n))}" for n in STRATEGY_SETTINGS.get(g.config.strategy, ())),
            run.folder.path.name,
        ]
        for g in groups
        for run in g.runs
    ]
    return [
        Table("table_runs", "The runs", ["method", "its settings", "folder"], listed),
        Table("table_settings", "Hardware, versions, data and settings", ["what", "value"], rows),
    ]


def write(folders: Sequence[Path], out: Path, kind: str | None = None) -> str:
    """Write the report into `out`; return its headline tables as text."""
    runs = [Run(folder) for folder in dict.fromkeys(folder.resolve() for folder in folders)]
    check_comparable(runs)
    groups, kind, first = group_runs(runs), kind or suited_kind(runs), runs[0]
    if kind == "scn" and len(first.tasks) > 1:
        raise UserError("the poster's tables need runs on one task; use --split karpathy, or another --kind")
    if first.config.data and out.resolve().is_relative_to(first.config.data):
        raise UserError(f"{out} lies inside the runs' --data, which is never written to; give another --out")
    reasons = dict.fromkeys(reason for run in runs for reason in departures(run, kind))
    label = f"Not a reproduction of the published results: {'; '.join(reasons)}." if reasons else ""
    if (kind, first.config.dataset) == ("scores", "table"):  # nobody would take it for one
        label = ""
    say(f"writing the report to {out}")
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the tables hold such text in full
        makers = {"paper": report_ratt.items, "scn": report_scn.items, "beyond": report_beyond.items}
        items = makers.get(kind, scores)(groups)
        items += [validation_table(groups), *provenance(groups)]
        page = write_page(out, f"{TITLES[kind]} on {DATASETS[first.config.dataset]}", label, items)
    headlines = [
        item
        for item in items
        if isinstance(item, Table) and item.name in ("table_claims", "table_overview", "table_poster")
    ]
    return "\n\n".join([*(table.text() for table in headlines), *filter(None, [label]), f"report: {page}"]) + "\n"
