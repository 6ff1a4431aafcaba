"""`bash reproduce.sh tables`: draws each report from our records, and checks the manual's tables against them.

A table of scores says in its first header cell where it comes from. That is either the words "no record", or a link
whose title names the reports' tables that it is an excerpt of, as in [lite](results/lite "lite/table_overview").
Or each row begins with such a link, to tables of one row. The columns of `table_against` are named as in
"CIDEr, minus FT's", since other tables have the same names.
"""

import argparse
import csv
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from base import UserError, usable_cores
from ratt_captioning.errors import exit_status
from ratt_captioning.reports import report

REPORTS = {  # each one's records under results/, its --kind and its --against
    "lite": (["lite"], "paper", "FT"),
    "small": (["small", "small-masks"], "paper", "FT"),
    "hundred": (["hundred"], "scores", ""),
    "coco-photos": (["coco-photos"], "scores", ""),
    "domains": (["domains"], "scores", ""),
    "both-decoders": (["hundred", "hundred-vlm"], "scores", "the default"),
    "vlm": (["vlm"], "scores", "FT"),
    "vlm-lambdas": (["vlm", "vlm-other-lambdas"], "scores", ""),
}
LABELS = {"both-decoders": {"hundred": "the default", "hundred-vlm": "SmolVLM"}}  # by report, and then by folder
LINK = re.compile(r'\]\(\S+ "(.+)"\)')
SCORE = re.compile(r"\b\d\.\d{3}\b")


def draw(name, out):
    patterns, kind, against = REPORTS[name]
    records = [path for pattern in patterns for path in sorted(ROOT.glob(f"results/{pattern}")) or [ROOT / pattern]]
    named = LABELS.get(name, {}).items()
    labels = {path: label for folder, label in named for path in ROOT.glob(f"results/{folder}/*.json.gz")}
    return report.write(records, out / name, kind, against=against, labels=labels)


def tables_of(text):
    """Each Markdown table, as its header and its rows."""
    for block in re.findall(r"(?:^\|.*\n?)+", text, re.M):
        header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in block.splitlines())
        yield header, rows


def drawn_rows(cell, out):
    """The rows of the reports' tables that a cell links to, by their first cell and then by column."""
    rows = {}
    for name in LINK.search(cell)[1].split():
        with open(out / f"{name}.csv", encoding="utf-8-sig", newline="") as file:
            header, *drawn = csv.reader(file)
        folder, table = name.split("/")
        if table == "table_against":
            header = [f"{column}, minus {REPORTS[folder][2]}'s" for column in header]
        for label, *cells in drawn:
            rows.setdefault(label, {}).update(zip(header[1:], cells, strict=True))
    return rows


def right_cells(header, row, out):
    """What the reports under `out` have for a row of the manual, by column; None if it names no records."""
    if LINK.search(row[0]):
        [cells] = drawn_rows(row[0], out).values()
        return cells
    return drawn_rows(header[0], out).get(row[0], {}) if LINK.search(header[0]) else None


def faults_of(header, rows, out):
    """How one table of the manual differs from the reports."""
    for row in rows:
        drawn = right_cells(header, row, out)
        if drawn is None:
            if any(map(SCORE.search, row)) and "no record" not in header[0]:
                yield f"the table under {' | '.join(header)!r} neither names its records nor says that it has no record"
            continue
        for column, cell in zip(header[1:], row[1:], strict=True):
            if not cell and drawn and column not in drawn:  # such as a baseline's gap from itself
                continue
            right = drawn.get(column, "no such cell").removeprefix("'")  # which guards a spreadsheet
            if cell.replace("−", "-") != right:
                yield f"{row[0]}, {column}: it has {cell}, and the report has {right}"


def check(pages, out):
    """Return the number of tables that were compared."""
    tables = [(page, *table) for page in pages for table in tables_of(page.read_text("utf-8"))]
    faults = [f"{page.name}: {fault}" for page, header, rows in tables for fault in faults_of(header, rows, out)]
    if faults:
        raise UserError(f"the manual differs from the records ({'; '.join(dict.fromkeys(faults))})")
    return sum(any(LINK.search(row[0]) for row in [header, *rows]) for _, header, rows in tables)


def main():
    parser = argparse.ArgumentParser("reproduce.sh tables", description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="the reports go into DIR/tables")
    out = parser.parse_args().out / "tables"
    with ProcessPoolExecutor(min(len(REPORTS), usable_cores())) as pool:
        for name, headlines in zip(REPORTS, pool.map(draw, REPORTS, [out] * len(REPORTS)), strict=True):
            print(f"== {name} ==\n\n{headlines}", flush=True)
    compared = check([ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], out)
    print(f"All {compared} tables in the README and docs/ that name records agree with them.")
    print(f"Open {out / 'lite' / 'index.html'} first.")


if __name__ == "__main__":
    sys.exit(exit_status(main))
