"""A table's cells as a `Sheet`, and which of its columns is what."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ratt_captioning.cells import CAPTION_NAMES
from ratt_captioning.errors import UserError, ways_out
from ratt_captioning.text import plain_name

Columns = dict[str, list[int]]  # a role's places in the header; only captions may have several

COLUMN_NAMES = {  # in lower case, without spaces and signs; the first that a table has is taken
    "image": "image imagepath imagefile imagefilename imagename filename filepath file path photo picture img imgpath "
    "imgname images imageid",
    "caption": CAPTION_NAMES,
    "task": "task taskname tasks",
    "split": "split",
    "group": "group",
}
KEY = "(key)"  # the column of the JSON keys that a record stands under


class Sheet(NamedTuple):
    header: list[str]  # in lower case
    rows: dict[str, list[Any]]  # by their place, as a message names it. A cell is text or, from JSON, any value
    columns: Columns


def _named_columns(named: str) -> dict[str, list[str]]:
    """From "image=file,caption=title". A role with no name, as in "task=", has no column."""
    names: dict[str, list[str]] = {}
    for pair in filter(str.strip, named.split(",")):
        role, equals, name = (part.strip() for part in pair.partition("="))
        if not equals or role not in COLUMN_NAMES:
            raise UserError(f"--columns {named}: write ROLE=NAME,ROLE=NAME, with roles of {', '.join(COLUMN_NAMES)}")
        names.setdefault(role, []).extend([plain_name(name)] if name else [])
    return names


def find_columns(header: Sequence[str], named: str) -> Columns | None:
    """Those that --columns names, and then those that we know by name. None if any that is needed is lacking."""
    plain = [plain_name(name) for name in header]
    wanted = _named_columns(named)
    if any(name not in plain for names in wanted.values() for name in names):
        return None
    found = {role: [place for place, cell in enumerate(plain) if cell in names] for role, names in wanted.items()}
    free = [place for place in range(len(plain)) if not any(place in places for places in found.values())]
    for role, names in COLUMN_NAMES.items():
        number = r"\d*" if role == "caption" else ""  # caption_1, caption_2, ...
        fitting = ([place for place in free if re.fullmatch(name + number, plain[place])] for name in names.split())
        if role not in found and (places := next(filter(None, fitting), None)):
            found[role] = places
    return found if found.get("image") and found.get("caption") else None


def no_columns(path: Path, what: str, named: str) -> UserError:
    if named:
        return UserError(f"{path}: found no header row with the columns of --columns {named} ({what})")
    how = ways_out("rename them", "name them with --columns image=NAME,caption=NAME")
    return UserError(f"{path}: found no header row with the columns image and caption ({what}); {how}")


def check_once(where: str, columns: Columns) -> None:
    for role, places in columns.items():
        if len(places) > 1 and role != "caption":
            raise UserError(f"{where}: the column {role} stands twice")
