"""`bash reproduce.sh tables`: every report from the records in results/, and a front page with both papers."""

import csv
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

from base import UserError, read_text, say, usable_cores
from ratt_captioning.reports import report, scn_poster
from ratt_captioning.reports.groups import gap, group_runs, recipe_note, with_interval
from ratt_captioning.reports.page import Section, Table, write_page
from ratt_captioning.reports.ratt_paper import Study
from ratt_captioning.reports.records import open_runs
from ratt_captioning.reports.scores import NAMES
from ratt_captioning.settings import INPUTS

ROOT = INPUTS.parent
COCO, FLICKR, SCN = "coco-third", "flickr30k", "scn"
REPORTS = {  # each one's text in the list of links, its folders under results/, its --kind and its --against
    COCO: ("all tables and settings of RATT on COCO's photos", [COCO], "paper", "FT"),
    FLICKR: ("the same on Flickr30k's", [FLICKR], "paper", "FT"),
    SCN: ("the same of SCN", [SCN], "scn", ""),
    "lite": ("the paper's schedule on features made from COCO's boxes", ["lite"], "paper", "FT"),
    "small": ("a short schedule on those, with tuned baselines", ["small", "small-masks"], "paper", "FT"),
    "hundred": ("one's own photos, 100 a task", ["hundred", "hundred-vlm"], "scores", "the default"),
    "coco-photos": ("about 200 a task", ["coco-photos"], "scores", ""),
    "domains": ("thousands, in tasks that really differ", ["domains"], "scores", ""),
    "vlm": ("the paper's methods on a pretrained captioner", ["vlm"], "scores", "FT"),
}
_LABELS = {"hundred": "the default", "hundred-vlm": "SmolVLM"}  # by folder
_COMMANDS = {COCO: "coco", FLICKR: "flickr30k", SCN: "scn"}
_DATA = (
    "These are our runs on ResNet-50's features of samples of real photos: a third of COCO, most with one caption and "
    "917 of them testing the five tasks, and a third of Flickr30k, with 292 test photos. They have the papers' "
    "schedules, but neither sample is a random draw, their vocabularies are small and RATT's models overfit early, "
    "so a score near the published one is no reproduction of it."
)
_SUPPLEMENT = [
    (COCO, "table1_word_overlap"), (FLICKR, "fig1_cooccurrence"), (COCO, "fig2_masks_heatmaps"),
    (FLICKR, "fig3_s_max_heatmaps"), (COCO, "fig4_s_max_curves"), (FLICKR, "fig5_s_max_curves"),
    (COCO, "fig6_methods_curves"), (COCO, "fig7_methods_heatmaps"), (FLICKR, "fig8_methods_curves"),
    (FLICKR, "fig9_methods_heatmaps"), (COCO, "fig10_captions"), (FLICKR, "fig11_captions"),
    (COCO, "fig12_ft_beats_ratt"),
]  # fmt: skip
_MAIN_TABLES = ("tasks", "main_bleu_4_paper", "main_meteor", "main_cider_paper", "main_forgetting")


def write_all(out: Path) -> str:
    """Return what to print."""
    if not (ROOT / "results").is_dir():
        raise UserError("the records are in the checkout, and not in the installed package; run this there")
    with ProcessPoolExecutor(min(len(REPORTS), usable_cores())) as pool:
        drawn = {name: pool.submit(_draw, name, out) for name in REPORTS}
        questions = _questions()
        _write_front(out, {name: drawn[name].result().sections for name in _COMMANDS}, questions)
        say(f"the papers' page is ready: {out / 'index.html'}")
    reports = {name: done.result() for name, done in drawn.items()}
    headlines = [f"== {name} ==\n\n{reports[name].headlines}" for name in _COMMANDS]
    compared = check_manual([ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], out)
    agree = f"All {compared} tables of the manual that name records agree with them."
    return "\n".join([*headlines, questions.text(), "", agree, f"Open {out / 'index.html'}"])


def _draw(name: str, out: Path) -> report.Report:
    _, folders, kind, against = REPORTS[name]
    paths = [ROOT / "results" / folder for folder in folders]
    labels = {path: _LABELS[path.name] for path in paths if path.name in _LABELS}
    return report.write(paths, out / name, kind, against=against, labels=labels)


def _write_front(out: Path, drawn: dict[str, dict[str, Section]], questions: Table) -> None:
    def section(source: str, name: str) -> Section:
        found = drawn[source][name]
        command = f"<p>At full size: <code>bash reproduce.sh {_COMMANDS[source]}</code></p>"
        where = {COCO: "MS-COCO", FLICKR: "Flickr30k", SCN: "SCN on MS-COCO"}[source]
        return Section(f"{_COMMANDS[source]}_{name}", f"{found.title} ({where})", found.html + command, found.note)

    links = [f'<li><a href="{name}/index.html">{name}</a>: {text}</li>' for name, (text, *_) in REPORTS.items()]
    opening = [f'<p class="warning">{_DATA}</p>', *(section(source, "table_claims") for source in _COMMANDS), questions]
    parts = [
        *opening,
        "<h1>The RATT paper's supplement</h1>",
        *(section(*place) for place in _SUPPLEMENT),
        "<h1>The RATT paper's main tables</h1>",
        *(section(source, f"table_{name}") for source in (COCO, FLICKR) for name in _MAIN_TABLES),
        "<h1>The SCN poster</h1>",
        section(SCN, "table_poster"),
        *scn_poster.not_run(),
        *(section(SCN, name) for name in ("fig_tag_editing", "fig_tags_and_features")),
        f"<h1>More from our records</h1><ul>{''.join(links)}</ul>",
    ]
    write_page(out, "RATT and Semantic Compositional Networks, on photos", "", parts, len(opening))


def _questions() -> Table:
    study = Study(group_runs(open_runs([ROOT / "results" / COCO])))
    rows = []
    for recipe, methods in study.by_recipe.items():
        lwf, ft = methods["lwf"], methods["ft"]
        name = "LwF minus FT" + recipe_note(recipe)
        scores = NAMES | {f"{key}_paper": f"{text}, their way" for key, text in NAMES.items()}
        rows += [[f"{name}: {text}", with_interval(gap(lwf, ft, key))] for key, text in scores.items()]
        for group in (lwf, ft):
            rows.append([f"{group.label}: % with <unk>", *group.cells(lambda run: run.variety[1], digits=1)])
    theirs, ours = (study.by_recipe[recipe]["ewc"] for recipe in ("authors", "ours"))
    rows.append(["the authors' EWC minus ours: forgetting %", with_interval(gap(theirs, ours, "forgetting"), digits=1)])
    note = "On MS-COCO. “Their way” is against references whose rare words are <unk>, which a caption's <unk> matches."
    return Table("table_questions", "Is LwF ahead of FT, and do the two EWCs differ?", ["figure", "value"], rows, note)


def check_manual(pages: Sequence[Path], out: Path) -> int:
    """Return how many tables were compared with the reports under `out`. A table of scores must begin with the words
    "no record", or with a link whose title names its sources there: [lite](… "lite/table_overview").
    """
    compared = 0
    for page, block in ((p, b) for p in pages for b in re.findall(r"(?m)(?:^\|.*\n?)+", read_text(p))):
        header, _, *rows = ([cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in block.splitlines())
        if not (link := re.search(r'\]\(\S+ "(.+)"\)', header[0])):
            if re.search(r"\b\d\.\d{3}\b", block) and "no record" not in header[0]:
                raise UserError(f"{page}: {header[0]!r} neither names its records nor says that it has no record")
            continue
        compared += 1
        drawn: dict[str, dict[str, str]] = defaultdict(dict)  # by a row's first cell, and then by column
        for source in link[1].split():
            for row in csv.DictReader(read_text(out / f"{source}.csv").splitlines()):
                drawn[next(iter(row.values()))] |= row
        for (label, *cells), (place, column) in product(rows, enumerate(header[1:])):
            right = drawn[label].get(column, "" if drawn[label] else "no such cell").removeprefix("'")
            if cells[place].replace("−", "-") != right:
                raise UserError(f"{page}: {label}, {column}: it has {cells[place]}, and the report has {right}")
    return compared
