"""A user's captions as rows: from a file, or from a folder of photos with their captions or tables.

Every form becomes a `Sheet`, and table.py makes the tasks from that.
"""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from base import UserError, decode, say, ways_out
from data import PART_NAMES
from ratt_captioning.datasets.cells import KEY, Sheet
from ratt_captioning.datasets.csv_rows import from_csv
from ratt_captioning.datasets.json_rows import from_records, json_records
from ratt_captioning.files import PHOTO_SUFFIXES, visible_files
from ratt_captioning.settings import Config
from ratt_captioning.storage.older import rules_of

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
    raise UserError(
        f"{folder} holds no photo with a .txt of the same name, and no table such as train.csv; "
        "give --data such a folder, or a table"
    )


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
        say(
            f"{folder}: reading each line as a caption, and {several} file(s) have several; "
            "if a file is one caption, give --paragraphs"
        )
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
