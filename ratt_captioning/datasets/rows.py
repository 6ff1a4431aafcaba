"""A user's captions as rows: from a CSV or JSON file, or from a folder of photos with their captions or tables.

Every form becomes a `Sheet`, and table.py makes the tasks from that.
"""

import csv
import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

from base import UserError, decode, read_json, say, ways_out
from data import PART_NAMES, clean, coco_captions
from ratt_captioning.datasets.cells import COLUMN_NAMES, KEY, Sheet, find_columns, named_photos, no_columns, plain_name
from ratt_captioning.files import PHOTO_SUFFIXES, visible_files
from ratt_captioning.settings import Config
from ratt_captioning.storage.older import Rules, rules_of

_TABLES = (".csv", ".tsv", ".json", ".jsonl")
_ARCHIVES = (".tar", ".tgz", ".gz", ".zip")
_PART_WORDS = {*PART_NAMES, "eval"}


def read_sheet(path: Path, config: Config) -> Sheet:
    if path.is_dir():
        return _from_folder(path, config)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
        raise UserError(f"{path} is neither CSV nor JSON; save it as a CSV file in UTF-8")
    _check_unpacked([path])
    content = _text_of(path, config.encoding)
    begins_as_json = re.match(r'\s*(\{|\[\s*[\[{"\]]|\[\s*$)', content)
    if begins_as_json or path.suffix.lower() in (".json", ".jsonl"):
        return from_records(path, json_records(path, content), config.columns)
    return from_csv(path, io.StringIO(content, newline="").readlines(), config.columns, rules_of(config))


def _text_of(path: Path, encoding: str) -> str:
    way_out = ways_out("save it as UTF-8", "name its encoding, as in --encoding cp1252 or utf-16")
    return decode(path.read_bytes(), path, encoding, way_out.removeprefix("save it as UTF-8"))


def _check_unpacked(files: Sequence[Path]) -> None:
    if archives := [file for file in files if file.suffix.lower() in _ARCHIVES]:
        raise UserError(f"{archives[0]} is an archive; unpack it, and give the table or the folder that comes out")


def _from_folder(folder: Path, config: Config) -> Sheet:
    files = visible_files(folder)
    photos = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
    # Where a photo has both, the later is taken.
    suffixes = (".txt", ".caption") if rules_of(config).caption_files else (".txt",)
    texts = [file for suffix in suffixes for file in files if file.suffix.lower() == suffix]
    tables = _tables(folder, files)
    if found := _beside(photos, texts) or (not tables and _in_parallel_folders(photos, texts)):
        if unread := sorted(set(texts) - set(found.values())):
            say(f"{folder}: passing over {len(unread)} text file(s) with no photo (the first: {unread[0].name})")
        return from_records(folder, _caption_files(folder, photos, found, config), config.columns)
    if tables:
        return _joined(folder, tables, config)
    _check_unpacked(files)
    how = "give --data such a folder, or a table"
    raise UserError(f"{folder} holds no photo with a .txt of the same name, and no table such as train.csv; {how}")


# A file of captions for each photo.


def _beside(photos: Sequence[Path], texts: Sequence[Path]) -> dict[Path, Path]:
    """a.jpg has a.txt, or a.jpg.txt."""
    by_stem = {file.with_suffix(""): file for file in texts}
    return {photo: text for photo in photos if (text := by_stem.get(photo) or by_stem.get(photo.with_suffix("")))}


def _in_parallel_folders(photos: Sequence[Path], texts: Sequence[Path]) -> dict[Path, Path]:
    """images/a.jpg has texts/a.txt: their paths are equal once either, or each, loses a folder."""

    def places(path: Path) -> set[tuple[str, ...]]:
        return {path.parts, *(path.parts[:i] + path.parts[i + 1 :] for i in range(len(path.parts) - 1))}

    by_place = defaultdict(set)
    for text in texts:
        for place in places(text.with_suffix("")):
            by_place[place].add(text)
    found: dict[Path, Path] = {}
    owners: dict[Path, Path] = {}
    for photo in photos:
        for text in sorted(set().union(*(by_place[place] for place in places(photo) | places(photo.with_suffix(""))))):
            if found.setdefault(photo, text) != text:
                raise UserError(f"both {found[photo]} and {text} fit {photo}; move one of their folders away")
            if owners.setdefault(text, photo) != photo:
                raise UserError(f"{text} fits both {owners[text]} and {photo}; move one of their folders away")
    return found


def _caption_files(folder: Path, photos: Sequence[Path], texts: Mapping[Path, Path], config: Config) -> dict[str, Any]:
    """Each line is a caption; under --paragraphs, the whole file is one."""
    records = {}
    for photo in photos:
        text = texts.get(photo)
        lines = re.split(r"\r\n|\r|\n", _text_of(text, config.encoding)) if text else []
        records[f"{text or photo} for {photo.name}"] = {
            "image": photo.relative_to(folder).as_posix(),
            "caption": [" ".join(lines)] if config.paragraphs else [line for line in lines if line.strip()],
        }
    if several := sum(len(record["caption"]) > 1 for record in records.values()):
        how = "if a file is one caption, give --paragraphs"
        say(f"{folder}: reading each line as a caption, and {several} file(s) have several; {how}")
    return records


# A table for each part.


def _tables(folder: Path, files: Sequence[Path]) -> dict[Path, str]:
    """Those named after a part, alone in a part's folder or named metadata, each with the word for its part."""
    tables = [file.relative_to(folder) for file in files if file.suffix.lower() in _TABLES]
    in_folder = Counter(table.parent for table in tables)
    found = {}
    for table in tables:
        in_name = [word for word in re.findall("[a-z]+", table.stem.lower()) if word in _PART_WORDS]
        above = [name.lower() for name in table.parent.parts if name.lower() in _PART_WORDS]
        if in_name or table.stem.lower() == "metadata" or (above and in_folder[table.parent] == 1):
            found[table] = [*in_name, *above, ""][0]
    return found


def _joined(folder: Path, tables: Mapping[Path, str], config: Config) -> Sheet:
    """The tables' rows as one sheet. Each row counts from its own table's folder, or from one named after the table."""
    parts = PART_NAMES | {"eval": "val" if "test" in tables.values() else "test"}
    first_of: dict[tuple[Path, str], Path] = {}
    records = {}
    for table, word in tables.items():
        if (other := first_of.setdefault((table.parent, word), table)) != table:
            raise UserError(f"{folder / other} and {table.name} are tables of one part; move one of them away")
        sheet = read_sheet(folder / table, config)
        place = table.parent / word if word in table.stem.lower() else table.parent
        for where, cells in sheet.rows.items():
            record = {KEY: place.as_posix()} | ({"split": parts[word]} if all(tables.values()) else {})
            record |= {role: cells[at[0]] for role, at in sheet.columns.items() if at}
            records[where] = record | {"caption": [cells[at] for at in sheet.columns["caption"]]}
    say(f"{folder}: reading {', '.join(map(str, tables))}")
    return from_records(folder, records, named="split=" if sheet.columns.get("split") == [] else "")


# A JSON file as records, and records as a `Sheet`.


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
    return any(plain_name(key).rstrip("0123456789") in COLUMN_NAMES[role].split() for key in record)


def _coco_records(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """An annotation joined to its image. An image with no annotation gets a record of its own, to be counted."""
    images, annotations = coco_captions(path, content)
    records = {f"{path}, annotation {n}": own | images[name] for n, (name, own) in enumerate(annotations, 1)}
    captioned = {name for name, _ in annotations}
    return records | {f"{path}, image {name}": image for name, image in images.items() if name not in captioned}


def from_records(path: Path, records: Mapping[str, Any], named: str) -> Sheet:
    for where, record in records.items():
        if not isinstance(record, dict):
            raise UserError(f'{where} is no record such as {{"image": "a.jpg", "caption": "A dog."}}')
    if not records:
        raise UserError(f"{path} holds no records")
    folded = {where: {clean(key).casefold(): value for key, value in own.items()} for where, own in records.items()}
    header = list(dict.fromkeys(key for record in folded.values() for key in record))
    if not find_columns(header, named) and "image" not in header and find_columns([*header, "image"], named):
        for where, record in folded.items():  # the photo stands deeper, or under a name that we do not know
            record["image"] = named_photos(record, where)
        header += ["image"] if any(record["image"] for record in folded.values()) else []
    if not (columns := find_columns(header, named)):
        raise no_columns(path, f"its records have {', '.join(header)[:80]}", named)
    return Sheet(header, {where: [record.get(key) for key in header] for where, record in folded.items()}, columns)


# A CSV file.

_SEPARATORS = ",;\t|"
_Numbered = Iterator[tuple[int, list[str]]]  # each row's line and cells
_TITLE_ROWS = 20  # the most that may stand above the header
_PHOTO = re.compile(rf"(?i)[^,;\t|]+({'|'.join(map(re.escape, PHOTO_SUFFIXES))})(#\d+)?")  # a.jpg#2 numbers a caption


def from_csv(path: Path, lines: list[str], named: str, rules: Rules) -> Sheet:
    for start, separator in product(range(min(len(lines), _TITLE_ROWS)), _SEPARATORS):
        header = [clean(cell).strip("\"' ").casefold() for cell in lines[start].split(separator)]
        if columns := find_columns(header, named):
            break
    else:
        return _without_header(path, lines, named)
    rows = {}
    with _long_cells():
        for line, cells in _csv_records(path, lines, start + 1, separator, len(header), columns["image"][0]):
            repeats_header = [clean(cell).casefold() for cell in cells] == header
            if any(map(str.strip, cells)) and not repeats_header:
                rows[line] = cells
    needed = max(place for places in columns.values() for place in places)
    may_be_ragged = needed in columns["image"] or not rules.strict_reading
    _check_widths(path, header, rows, separator, least=needed + 1 if may_be_ragged else len(header))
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
            raise UserError(f"{where}: {len(own)} cells, and the first row has {len(header)}; quote each {separator!r}")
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


def _csv_records(path: Path, lines: list[str], at: int, separator: str, width: int, image: int) -> _Numbered:
    """Files with tabs or bars often have no quoting, so there a stray quote is text."""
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
        raise UserError(f"{where}: rows differ in their number of cells ({counts}); add the missing one, or {how}")
