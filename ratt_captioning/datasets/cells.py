"""A table's cells and columns: which hold names, captions or the paths of photos."""

import ast
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from base import UserError, ways_out
from data import clean
from ratt_captioning.files import PHOTO_SUFFIXES
from ratt_captioning.storage.older import TODAY, Rules

# The keys that captions stand under, the likeliest first. The later ones hold further records.
CAPTION_NAMES = (
    "caption captions comment text sentence sentences description raw title conversations messages annotations"
)
_INNER_NAMES = [*CAPTION_NAMES.split(), "result", "value", "content"]
_ANSWERING = ("gpt", "assistant", "model")  # in a conversation
_ASKING = ("user", "human", "system", "developer", "prompter", "tool")

_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*['"].*\]\s*$""", re.DOTALL)
_STRUCTURE = re.compile(
    r"""\s*(\{\s*['"]|\[\s*\{|\[\s*\[\s*['"]|\(\s*['"].*['"]\s*,\s*(['"].*['"]\s*)?\)\s*$)""", re.DOTALL
)


def plain_name(name: str) -> str:
    """A column's or key's name in lower case, without spaces and signs."""
    return re.sub(r"[\W_]", "", clean(name).casefold())


def text_in(cell: Any, where: str) -> str:
    """A cell that names something. JSON may give it as a number."""
    if isinstance(cell, dict | list):
        raise UserError(f"{where}: found {str(cell)[:40]} where a name must stand")
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    is_gap = cell is None or (isinstance(cell, float) and math.isnan(cell))  # pandas writes NaN
    return "" if is_gap else str(cell)


def captions_in(cell: Any, where: str, rules: Rules = TODAY, is_inner: bool = False) -> list[str]:
    """One caption, or those in a structure: a list, or a record with a key such as "text", as JSON or Python has it."""
    if isinstance(cell, list | tuple):
        return [caption for item in cell for caption in captions_in(item, where, rules, is_inner=True)]
    if isinstance(cell, dict):
        by_name = {plain_name(str(key)): value for key, value in cell.items()}
        if _says_it_is_no_caption(by_name) or (rules.strict_reading and is_prompt(by_name)):
            return []
        if key := next((name for name in _INNER_NAMES if name in by_name), None):
            return captions_in(by_name[key], where, rules, is_inner=True)
        raise UserError(f'{where}: the caption is a record with no key such as "text"; put the caption\'s text there')
    text = text_in(cell, where)
    is_list = (rules.records_in_cells if is_inner else rules.lists_in_cells) and _LIST_OF_TEXTS.match(text)
    if is_list or (rules.records_in_cells and _STRUCTURE.match(text)):
        return captions_in(_parsed(text, where), where, rules, is_inner=True)
    return [text]


def is_prompt(record: dict[str, Any]) -> bool:
    return any(str(record.get(key)).strip().lower() in _ASKING for key in ("role", "from", "speaker", "author"))


def _says_it_is_no_caption(record: dict[str, Any]) -> bool:
    """A turn that is no answer, a cancelled annotation, or an entry whose type is not text, such as a box."""
    if record.keys().isdisjoint(["result", "value", "content"]):
        return False
    speaker = record.get("role") or record.get("from")
    is_question = speaker and str(speaker).lower() not in _ANSWERING
    is_other_type = not speaker and "text" not in str(record.get("type", "text"))
    return bool(is_question or is_other_type or record.get("wascancelled"))


def photos_in(cell: Any, where: str) -> list[str]:
    """One photo's name, or several views' in a list. In a record, they are the values that name a photo's file."""
    if isinstance(cell, list | tuple):
        return [name for item in cell for name in photos_in(item, where)]
    if isinstance(cell, dict):
        return named_photos(cell, where)
    text = text_in(cell, where)
    return photos_in(_parsed(text, where), where) if _LIST_OF_TEXTS.match(text) or _STRUCTURE.match(text) else [text]


def named_photos(record: dict[str, Any], where: str) -> list[str]:
    """The photos that a record names at any depth. A photo may stand twice, once with more of its path."""
    found = dict(_file_names(record, key=""))
    whole = [name for name in found if not any(other.endswith(f"/{name}") for other in found)]
    if len(keys := sorted({found[name] for name in whole})) > 1:
        raise UserError(f"{where}: both {keys[0]} and {keys[1]} name a photo; choose with --columns image=NAME")
    return whole


def _file_names(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each text within a value that ends as a photo's name does, with the key that it stands under."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            yield from _file_names(inner, str(inner_key))
    elif isinstance(value, list):
        for inner in value:
            yield from _file_names(inner, key)
    elif isinstance(value, str) and value.lower().endswith(PHOTO_SUFFIXES):
        yield value, key


def _parsed(text: str, where: str) -> Any:
    try:
        return _printed_list(text) if _LIST_OF_TEXTS.match(text) else _literal(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        how = "give each caption its own row"
        raise UserError(f"{where}: the cell looks like a list or a record, but is not a whole one; {how}") from error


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


# A table's cells as a `Sheet`, and which of its columns is what.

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
    if twice := [role for role, places in found.items() if len(places) > 1 and role != "caption"]:
        raise UserError(f"the table's column {twice[0]} stands twice; keep one")
    return found if found.get("image") and found.get("caption") else None


def no_columns(path: Path, what: str, named: str) -> UserError:
    if named:
        return UserError(f"{path}: found no header row with the columns of --columns {named} ({what})")
    how = ways_out("rename them", "name them with --columns image=NAME,caption=NAME")
    return UserError(f"{path}: found no header row with the columns image and caption ({what}); {how}")
