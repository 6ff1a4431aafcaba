"""A CSV file as a `Sheet`."""

import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from base import UserError
from data import clean
from ratt_captioning.datasets.cells import Sheet, check_once, find_columns, no_columns
from ratt_captioning.files import PHOTO_SUFFIXES
from ratt_captioning.storage.older import Rules

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20  # the most that may stand above the header
_PHOTO = re.compile(
    rf"[^,;\t|]+({'|'.join(map(re.escape, PHOTO_SUFFIXES))})(#\d+)?", re.IGNORECASE
)  # a.jpg#2 numbers a caption


def from_csv(path: Path, lines: list[str], named: str, rules: Rules) -> Sheet:
    for start, separator in product(range(min(len(lines), _TITLE_ROWS)), _SEPARATORS):
        header = [clean(cell).strip("\"' ").casefold() for cell in lines[start].split(separator)]
        if columns := find_columns(header, named):
            break
    else:
        return _without_header(path, lines, named)
    check_once(f"{path}, line {start + 1}", columns)
    rows = {}
    with _long_cells():
        for line, cells in _csv_records(path, lines, start + 1, separator, len(header), columns["image"][0]):
            repeats_header = [clean(cell).casefold() for cell in cells] == header
            if any(map(str.strip, cells)) and not repeats_header:
                rows[line] = cells
    needed = max(place for places in columns.values() for place in places)
    _check_widths(
        path,
        header,
        rows,
        separator,
        needed + 1 if needed in columns["image"] or not rules.strict_reading else len(header),
    )
    filler = ["" for _ in header]
    return Sheet(header, {f"{path}, line {line}": cells + filler for line, cells in rows.items()}, columns)


def _without_header(path: Path, lines: list[str], named: str) -> Sheet:
    """A first row that names one photo is data. Its caption is its only other cell, or its only one with a space."""
    first = next(filter(str.strip, lines), "")
    refusal = no_columns(path, f"the file begins {first.strip()[:60]!r}", named)
    for separator in "\t|;,":
        cells = [cell.strip(' "\r\n') for cell in first.split(separator)]
        if len(cells) > 1 and any(map(_PHOTO.fullmatch, cells)):
            break
    else:
        raise refusal
    with _long_cells():
        records = _csv_records(path, lines, 0, separator, width=2, image=0 if _PHOTO.fullmatch(cells[0]) else -1)
        rows = {f"{path}, line {line}": own for line, own in records if any(map(str.strip, own))}
    cells = [cell.strip() for cell in next(iter(rows.values()))]
    header = [f"column {number}" for number in range(1, len(cells) + 1)]
    images = [place for place, cell in enumerate(cells) if _PHOTO.fullmatch(cell)]
    others = [place for place, cell in enumerate(cells) if cell and place not in images]
    captions = others if len(others) == 1 else [place for place in others if " " in cells[place]]
    for role, places in (("image", images), ("caption", captions)):
        if len(places) == 1:
            header[places[0]] = role
    if not (columns := find_columns(header, named)):
        raise refusal
    for where, own in rows.items():
        if len(own) != len(header):
            raise UserError(
                f"{where}: {len(own)} cells, and the first row has {len(header)}; quote a cell with {separator!r}"
            )
        own[columns["image"][0]] = re.sub(r"#\d+$", "", own[columns["image"][0]].strip())
    return Sheet(header, rows, columns)


@contextmanager
def _long_cells() -> Iterator[None]:
    """A column that we pass over may hold a whole picture, and the csv module stops at 131,072 characters."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _csv_records(
    path: Path, lines: list[str], at: int, separator: str, width: int, image: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. Files with tabs or bars often have no quoting, so there a stray quote is text."""
    how = 'put the whole cell in quotes and double each " inside it'
    while at < len(lines):
        rest = map(lines.__getitem__, range(at, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        where = f"{path}, line {at + 1}"
        try:
            cells = next(reader)
            span = reader.line_num
        except csv.Error as error:
            if separator in ",;":
                raise UserError(f"{where}: a quotation mark is out of place ({error}); {how}") from error
            cells = lines[at].rstrip("\r\n").split(separator)
            span = 1
        if span > 1 and _swallows(lines[at : at + span], separator, width, image):
            raise UserError(f"{where}: a quotation mark takes in the rows down to line {at + span}; {how}")
        yield at + 1, cells
        at += span


def _swallows(lines: Sequence[str], separator: str, width: int, image: int) -> bool:
    """Whether the lines of one quoted record are rather rows of their own: two have all cells, and a like image."""
    rows = [cells for line in lines if len(cells := line.split(separator)) >= width]
    suffixes = [os.path.splitext(cells[image].strip(' \r\n"'))[1] for cells in rows]
    are_files = all(suffixes[:2])
    are_ids = not any(suffixes) and len(rows) == len(lines)
    return len(rows) > 1 and (are_files or are_ids)


def _check_widths(path: Path, header: list[str], rows: Mapping[int, list[str]], separator: str, least: int) -> None:
    """Refuse rows that a missing or unquoted separator may have shifted. Past the `least` cells they may be ragged."""
    how = f"quote a cell that holds {separator!r}"
    named = max(place for place, name in enumerate(header) if name) + 1
    first_line: dict[int, int] = {}  # by number of cells
    for line, cells in rows.items():
        if any(map(str.strip, cells[named:])):
            raise UserError(f"{path}, line {line}: more cells than columns; {how}")
        first_line.setdefault(len(cells), line)
    if len({min(width, named, least) for width in first_line}) > 1:
        shortest, longest = min(first_line), max(first_line)
        where = f"{path}, line {max(first_line[shortest], first_line[longest])}"
        counts = f"{shortest} in line {first_line[shortest]} and {longest} in line {first_line[longest]}"
        raise UserError(
            f"{where}: rows differ in their number of cells ({counts}); add a missing {separator!r}, or {how}"
        )
