"""`bash reproduce.sh tables`: draws each report from our records, and checks the manual's tables against them.

A table of scores says in its first header cell where it comes from. That is either the words "no record", or a link
whose title names the reports' tables that it is an excerpt of, as in [lite](results/lite "lite/table_overview").
"""

import argparse
import csv
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from ratt_captioning.errors import UserError, exit_status
from ratt_captioning.reports import report

REPORTS = {  # each one's records under results/, its --kind and its --against
    "lite": (["lite"], "paper", "FT"),
    "small": (["small", "masks"], "paper", "FT"),
    "examples": (["examples", "small/*-ratt+-*"], "scores", "replay"),
}
SCORE = re.compile(r"\b\d\.\d{3}\b")


def draw(name, out):
    patterns, kind, against = REPORTS[name]
    records = [path for pattern in patterns for path in sorted(ROOT.glob(f"results/{pattern}")) or [ROOT / pattern]]
    return report.write(records, out / name, kind, against=against)


def tables_of(text):
    """Each Markdown table, as its header and its rows."""
    for block in re.findall(r"(?:^\|.*\n?)+", text, re.M):
        header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in block.splitlines())
        yield header, rows


def cells_of(header, rows):
    return {(row[0], column): cell for row in rows for column, cell in zip(header[1:], row[1:], strict=True)}


def faults_of(header, rows, out):
    """How one table of the manual differs from the reports under `out`."""
    link = re.search(r'\]\(\S+ "(.+)"\)', header[0])
    if not link:
        has_scores = any(SCORE.search(cell) for row in rows for cell in row)
        if has_scores and "no record" not in header[0]:
            yield f"the table under {' | '.join(header)!r} neither names its records nor says that it has no record"
        return
    drawn = {}
    for name in link[1].split():
        with open(out / f"{name}.csv", encoding="utf-8-sig", newline="") as file:
            drawn_header, *drawn_rows = csv.reader(file)
        drawn |= cells_of(drawn_header, drawn_rows)
    for (row, column), cell in cells_of(header, rows).items():
        right = drawn.get((row, column), "no such cell").removeprefix("'")  # which guards a spreadsheet
        if cell.replace("−", "-") != right:
            yield f"{row}, {column}: it has {cell}, and {link[1]} has {right}"


def check(pages, out):
    """Return the number of tables that were compared."""
    tables = [(page, *table) for page in pages for table in tables_of(page.read_text("utf-8"))]
    if faults := [f"{page.name}: {fault}" for page, header, rows in tables for fault in faults_of(header, rows, out)]:
        raise UserError(f"the manual differs from the records ({'; '.join(faults)})")
    return sum('")' in header[0] for _, header, _ in tables)


def main():
    parser = argparse.ArgumentParser("reproduce.sh tables", description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs"), metavar="DIR", help="the reports go into DIR/tables")
    out = parser.parse_args().out / "tables"
    with ProcessPoolExecutor(len(REPORTS)) as pool:
        for name, headlines in zip(REPORTS, pool.map(draw, REPORTS, [out] * len(REPORTS)), strict=True):
            print(f"== {name} ==\n\n{headlines}", flush=True)
    compared = check([ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], out)
    print(f"All {compared} tables in the README and docs/ that name records agree with them.")
    print(f"Open {out / 'lite' / 'index.html'} first.")


if __name__ == "__main__":
    sys.exit(exit_status(main))
