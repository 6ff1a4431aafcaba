"""A JSON file as records, and records as a `Sheet`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from base import UserError, read_json, say
from data import clean, coco_captions
from ratt_captioning.datasets.cells import (
    COLUMN_NAMES,
    KEY,
    Sheet,
    check_once,
    find_columns,
    named_photos,
    no_columns,
    plain_name,
)
from ratt_captioning.files import PHOTO_SUFFIXES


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
    records = {
        f"{path}, annotation {number}": annotation | images[name]
        for number, (name, annotation) in enumerate(annotations, 1)
    }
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
    check_once(str(path), columns)
    return Sheet(header, {where: [record.get(key) for key in header] for where, record in folded.items()}, columns)
