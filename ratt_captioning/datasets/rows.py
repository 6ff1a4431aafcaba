"""A user's captions as rows: from a CSV or JSON file, or from a folder of photos with a .txt beside each.

Every format becomes a `Sheet`, and table.py makes the tasks from that.
"""

import ast
import csv
import io
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from config import Config
from ratt_captioning.datasets.coco_files import coco_captions
from ratt_captioning.datasets.tasks import clean
from ratt_captioning.errors import UserError, say, ways_out
from ratt_captioning.files import PHOTO_SUFFIXES, decode, read_json, visible_files
from ratt_captioning.rules import Rules

Columns = dict[str, list[int]]  # a role's places in the header; only captions may have several

_COLUMN_NAMES = {  # in lower case, without spaces and signs; the first that a table has is taken
    "image": "image imagepath imagefile imagefilename imagename filename filepath file path photo picture img imgpath "
    "imgname images imageid",
    "caption": "caption captions comment text sentence sentences description raw title",
    "task": "task taskname tasks",
    "split": "split",
    "group": "group",
}
KEY = "(key)"  # the column of the JSON keys that a record stands under
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 20  # the most that may stand above the header
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*['"].*\]\s*$""", re.DOTALL)
_STRUCTURE = re.compile(
    r"""\s*(\{\s*['"]|\[\s*\{|\[\s*\[\s*['"]|\(\s*['"].*['"]\s*,\s*(['"].*['"]\s*)?\)\s*$)""", re.DOTALL
)


class Sheet(NamedTuple):
    header: list[str]  # in lower case
    rows: dict[str, list[Any]]  # by their place, as a message names it. A cell is text or, from JSON, any value
    columns: Columns


def read_sheet(path: Path, config: Config) -> Sheet:
    encoding, named = config.encoding, config.columns
    if path.is_dir():
        return _from_records(path, _sidecars(path, encoding, config.paragraphs), named)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
        raise UserError(f"{path} is neither CSV nor JSON; save it as a CSV file in UTF-8")
    content = _text_of(path, encoding)
    begins_as_json = re.match(r'\s*(\{|\[\s*[\[{"\]]|\[\s*$)', content)
    if begins_as_json or path.suffix.lower() in (".json", ".jsonl"):
        return _from_records(path, json_records(path, content), named)
    return _from_csv(path, io.StringIO(content, newline="").readlines(), named)


def _text_of(path: Path, encoding: str) -> str:
    way_out = ways_out("save it as UTF-8", "name its encoding, as in --encoding cp1252 or utf-16")
    return decode(path.read_bytes(), path, encoding, way_out.removeprefix("save it as UTF-8"))


# The columns.


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", clean(name).casefold())


def _named_columns(named: str) -> dict[str, list[str]]:
    """From "image=file,caption=title". A role with no name, as in "task=", has no column."""
    names: dict[str, list[str]] = {}
    for pair in filter(str.strip, named.split(",")):
        role, equals, name = (part.strip() for part in pair.partition("="))
        if not equals or role not in _COLUMN_NAMES:
            raise UserError(f"--columns {named}: write ROLE=NAME,ROLE=NAME, with roles of {', '.join(_COLUMN_NAMES)}")
        names.setdefault(role, []).extend([plain_name(name)] if name else [])
    return names


def _columns(header: Sequence[str], named: str) -> Columns | None:
    """Those that --columns names, and then those that we know by name. None if any that is needed is lacking."""
    plain = [plain_name(name) for name in header]
    wanted = _named_columns(named)
    if any(name not in plain for names in wanted.values() for name in names):
        return None
    found = {role: [place for place, cell in enumerate(plain) if cell in names] for role, names in wanted.items()}
    free = [place for place in range(len(plain)) if not any(place in places for places in found.values())]
    for role, names in _COLUMN_NAMES.items():
        number = r"\d*" if role == "caption" else ""  # caption_1, caption_2, ...
        fitting = ([place for place in free if re.fullmatch(name + number, plain[place])] for name in names.split())
        if role not in found and (places := next(filter(None, fitting), None)):
            found[role] = places
    return found if found.get("image") and found.get("caption") else None


def _no_columns(path: Path, what: str, named: str) -> UserError:
    if named:
        return UserError(f"{path}: found no header row with the columns of --columns {named} ({what})")
    how = ways_out("rename them", "name them with --columns image=NAME,caption=NAME")
    return UserError(f"{path}: found no header row with the columns image and caption ({what}); {how}")


def _check_once(where: str, columns: Columns) -> None:
    for role, places in columns.items():
        if len(places) > 1 and role != "caption":
            raise UserError(f"{where}: the column {role} stands twice")


# CSV.


def _from_csv(path: Path, lines: list[str], named: str) -> Sheet:
    for start, separator in product(range(min(len(lines), _TITLE_ROWS)), _SEPARATORS):
        header = [clean(cell).strip("\"' ").casefold() for cell in lines[start].split(separator)]
        if columns := _columns(header, named):
            break
    else:
        raise _no_columns(path, f"the file begins {''.join(lines[:1]).strip()[:60]!r}", named)
    _check_once(f"{path}, line {start + 1}", columns)
    rows = {}
    with _long_cells():
        for line, cells in _csv_records(path, lines, start + 1, separator, len(header), columns["image"][0]):
            repeats_header = [clean(cell).casefold() for cell in cells] == header
            if any(map(str.strip, cells)) and not repeats_header:
                rows[line] = cells
    _check_widths(path, header, columns, rows, separator)
    filler = ["" for _ in header]
    return Sheet(header, {f"{path}, line {line}": cells + filler for line, cells in rows.items()}, columns)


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


def _check_widths(
    path: Path, header: list[str], columns: Columns, rows: Mapping[int, list[str]], separator: str
) -> None:
    """Refuse a row that a missing or unquoted separator has shifted. Columns after those that we read may be ragged."""
    how = f"quote a cell that holds {separator!r}"
    named = max(place for place, name in enumerate(header) if name) + 1
    needed = max(place for places in columns.values() for place in places) + 1
    first_line: dict[int, int] = {}  # by number of cells
    for line, cells in rows.items():
        if any(map(str.strip, cells[named:])):
            raise UserError(f"{path}, line {line}: more cells than columns; {how}")
        first_line.setdefault(len(cells), line)
    if len({min(width, named) for width in first_line}) <= 1:
        return
    shortest, longest = min(first_line), max(first_line)
    where = f"{path}, line {max(first_line[shortest], first_line[longest])}"
    counts = f"{shortest} in line {first_line[shortest]} and {longest} in line {first_line[longest]}"
    problem = f"{where}: rows differ in their number of cells ({counts})"
    if shortest < needed or longest > len(header):
        raise UserError(f"{problem}; add a missing {separator!r}, or {how}")
    if needed - 1 in columns["caption"]:
        say(f"warning: {problem}; if a caption was cut there, {how}")


# JSON, and folders.


def json_records(path: Path, content: str, keep: frozenset[str] | None = None) -> dict[str, Any]:
    """JSON Lines; COCO's format; or records: in a list, in the one list of an object as Karpathy's, or under keys."""
    lines = {number: line for number, line in enumerate(re.split(r"\r\n|\r|\n", content), 1) if line.strip()}
    if len(lines) > 1 and all(re.fullmatch(r"\{.*\}", line.strip()) for line in list(lines.values())[:2]):
        return {f"{path}, line {n}": read_json(path, content=line, first_line=n) for n, line in lines.items()}
    value = read_json(path, keep, content)
    if isinstance(value, dict) and {"images", "annotations"} <= value.keys():
        return _coco_records(path, value)
    if isinstance(value, dict):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1:
            [value] = lists
        elif _has(value, "image") and _has(value, "caption"):
            value = _by_row(path, value)
        else:
            return _without_metadata(path, dict(_under_keys(str(path), value, ())))
    if not isinstance(value, list):
        raise UserError(f"{path} holds no records")
    return {f"{path}, record {number}": record for number, record in enumerate(value, 1)}


def _by_row(path: Path, columns: dict[str, Any]) -> list[dict[str, Any]]:
    """From whole columns, as pandas writes them. One record alone is no table."""
    cells = [list(column.values()) if isinstance(column, dict) else column for column in columns.values()]
    if not all(isinstance(column, list) and len(column) == len(cells[0]) for column in cells):
        raise UserError(f'{path} must hold a list of records, such as {{"image": "a.jpg", "caption": "A dog."}}')
    return [dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True)]


class _Key(str):
    """A JSON key that is taken for a photo's name."""


def _without_metadata(path: Path, records: dict[str, Any]) -> dict[str, Any]:
    """Beside records or names of files, an entry such as "version": "1.0" is no photo with its caption."""
    names = {where: record.get("image") for where, record in records.items()}
    doubtful = [w for w, name in names.items() if isinstance(name, _Key) and not name.lower().endswith(PHOTO_SUFFIXES)]
    if not 0 < len(doubtful) < len(records):
        return records
    say(f"{path}: passing over {len(doubtful)} entries that name no photo (the first: {names[doubtful[0]]})")
    for where in doubtful:
        del records[where]
    return records


def _under_keys(where: str, value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Records under a class or a part keep those keys as their folder. The last key above bare captions is a photo."""
    if isinstance(value, dict) and not (keys and _has(value, "caption")):
        for key, inner in value.items():
            yield from _under_keys(f"{where}, {key!r}", inner, (*keys, key))
        return
    for number, item in enumerate(value if isinstance(value, list) and value else [value], 1):
        record = item if isinstance(item, dict) else {"caption": item}
        if _has(record, "image") and not keys[-1].lower().endswith(PHOTO_SUFFIXES):
            yield f"{where}, record {number}", record | {KEY: "/".join(keys)}
        else:
            yield f"{where}, record {number}", record | {"image": _Key(keys[-1]), KEY: "/".join(keys[:-1])}


def _has(record: Mapping[str, Any], role: str) -> bool:
    return any(plain_name(key).rstrip("0123456789") in _COLUMN_NAMES[role].split() for key in record)


def _coco_records(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """An annotation joined to its image. An image with no annotation gets a record of its own, to be counted."""
    images, annotations = coco_captions(path, content)
    records = {
        f"{path}, annotation {number}": annotation | images[name]
        for number, (name, annotation) in enumerate(annotations, 1)
    }
    captioned = {name for name, _ in annotations}
    return records | {f"{path}, image {name}": image for name, image in images.items() if name not in captioned}


def _sidecars(folder: Path, encoding: str, paragraphs: bool) -> dict[str, Any]:
    """Each line of a.txt, or of a.jpg.txt, is a caption of a.jpg; under --paragraphs, the whole file is one."""
    files = visible_files(folder)
    texts = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    beside = {
        photo: texts.get(photo) or texts.get(photo.with_suffix(""))
        for photo in files
        if photo.suffix.lower() in PHOTO_SUFFIXES
    }
    if not any(beside.values()):
        raise UserError(f"{folder} holds no photo with a .txt of the same name; give --data such a folder, or a table")
    if lonely := sorted(set(texts.values()) - set(beside.values())):
        say(f"{folder}: passing over {len(lonely)} .txt file(s) with no photo (the first: {lonely[0].name})")
    records = {}
    for photo, text in beside.items():
        lines = re.split(r"\r\n|\r|\n", _text_of(text, encoding)) if text else []
        records[str(text or photo) + f" for {photo.name}"] = {
            "image": photo.relative_to(folder).as_posix(),
            "caption": [" ".join(lines)] if paragraphs else [line for line in lines if line.strip()],
        }
    if several := sum(len(record["caption"]) > 1 for record in records.values()):
        say(
            f"{folder}: reading each line as a caption, and {several} .txt file(s) have several; "
            "if a file is one caption, give --paragraphs"
        )
    return records


def _from_records(path: Path, records: Mapping[str, Any], named: str) -> Sheet:
    for where, record in records.items():
        if not isinstance(record, dict):
            raise UserError(f'{where} is no record such as {{"image": "a.jpg", "caption": "A dog."}}')
    if not records:
        raise UserError(f"{path} holds no records")
    folded = {where: {clean(key).casefold(): value for key, value in own.items()} for where, own in records.items()}
    header = list(dict.fromkeys(key for record in folded.values() for key in record))
    if not (columns := _columns(header, named)):
        raise _no_columns(path, f"its records have {', '.join(header)[:80]}", named)
    _check_once(str(path), columns)
    return Sheet(header, {where: [record.get(key) for key in header] for where, record in folded.items()}, columns)


# Cells.


def text_in(cell: Any, where: str) -> str:
    """A cell that names something. JSON may give it as a number."""
    if isinstance(cell, dict | list):
        raise UserError(f"{where}: found {str(cell)[:40]} where a name must stand")
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    is_gap = cell is None or (isinstance(cell, float) and math.isnan(cell))  # pandas writes NaN
    return "" if is_gap else str(cell)


def captions_in(cell: Any, where: str, rules: Rules) -> list[str]:
    """One caption, or those in a structure: a list, or a record with a key such as "text", as JSON or Python has it."""
    inner = rules._replace(lists_in_cells=rules.records_in_cells)  # the rules for what a structure holds
    if isinstance(cell, list | tuple):
        return [caption for item in cell for caption in captions_in(item, where, inner)]
    if isinstance(cell, dict):
        by_name = {plain_name(str(key)): value for key, value in cell.items()}
        if key := next((name for name in _COLUMN_NAMES["caption"].split() if name in by_name), None):
            return captions_in(by_name[key], where, inner)
        raise UserError(f'{where}: the caption is a record with no key such as "text"; put the caption\'s text there')
    text = text_in(cell, where)
    is_list = rules.lists_in_cells and _LIST_OF_TEXTS.match(text)
    if not (is_list or (rules.records_in_cells and _STRUCTURE.match(text))):
        return [text]
    try:
        return captions_in(_printed_list(text) if is_list else _literal(text), where, inner)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        how = "give each caption its own row"
        raise UserError(f"{where}: the caption looks like a list or a record, but is not a whole one; {how}") from error


def _printed_list(text: str) -> list[str]:
    """As pandas prints one, or numpy, which writes no commas."""
    if not re.fullmatch(r"\s*\[[\s,]*\]\s*", _QUOTED.sub("", text)):
        raise ValueError(text)
    return [ast.literal_eval(one.replace("\\/", "/")) for one in _QUOTED.findall(text)]


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        value = ast.literal_eval(text.strip())
    if isinstance(value, set):  # which has no order
        raise ValueError(text)
    return value
