"""Holds the manual's tables of scores to the reports that `tables` draws.

A table says in its first header cell where it comes from. That is the words "no record", or a link whose title names
the reports' tables that it is an excerpt of: [lite](… "lite/table_overview").
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from base import UserError, read_text


def check_manual(pages: Sequence[Path], out: Path) -> int:
    """Return the number of tables that were compared with the reports under `out`."""
    faults = []
    compared = 0
    for page in pages:
        for block in re.findall(r"(?:^\|.*\n?)+", page.read_text("utf-8"), re.MULTILINE):
            header, _, *rows = ([cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in block.splitlines())
            if link := re.search(r'\]\(\S+ "(.+)"\)', header[0]):
                compared += 1
                faults += [
                    f"{page.name}: {fault}" for fault in _faults(header, rows, [out / n for n in link[1].split()])
                ]
            elif re.search(r"\b\d\.\d{3}\b", block) and "no record" not in header[0]:
                faults.append(f"{page.name}: {header[0]!r} neither names its records nor says that it has no record")
    if faults:
        raise UserError(f"the manual differs from the records ({'; '.join(faults)})")
    return compared


def _faults(header: list[str], rows: list[list[str]], sources: Sequence[Path]) -> Iterator[str]:
    drawn: dict[str, dict[str, str]] = defaultdict(dict)  # by a row's first cell, and then by column
    for source in sources:
        columns, *lines = csv.reader(read_text(source.with_suffix(".csv")).splitlines())
        for label, *cells in lines:
            drawn[label].update(zip(columns[1:], cells, strict=True))
    for label, *cells in rows:
        for column, cell in zip(header[1:], cells, strict=True):
            nothing = "" if drawn[label.replace("\\", "")] else "no such cell"  # such as a baseline's gap from itself
            right = drawn[label.replace("\\", "")].get(column, nothing).removeprefix("'")  # which guards a spreadsheet
            if cell.replace("−", "-") != right:
                yield f"{label}, {column}: it has {cell}, and the report has {right or 'no such cell'}"
