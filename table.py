"""`--dataset table`: a user's own captions, from the file's rows to tasks with their three parts."""

import ast
import csv
import io
import os
import posixpath
import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from config import Config
from files import UserError, decode, file_checksum, say, seed_for
from runs import RunFolder
from tasks import PARTS, Dataset, Image, Parts, Task, check_task_name, clean, cleaned
from text import check_length

_COLUMN_NAMES = {  # in lower case, without spaces and signs; the first that a table has is taken
    "image": "image imagepath imagefile imagefilename imagename filename filepath file path photo picture img imgpath "
    "imgname images imageid",
    "caption": "caption captions comment text sentence sentences description raw",
    "task": "task taskname tasks",
    "split": "split",
}
PART_NAMES = {"training": "train", "restval": "train", "valid": "val", "validation": "val", "dev": "val"}
PART_NAMES |= {"testing": "test"} | {part: part for part in PARTS}
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"')


def _columns(header: Sequence[str]) -> dict[str, list[int]]:
    """The places of the columns that we know by name. Captions may have several: caption_1, caption_2, ..."""
    plain = [re.sub(r"[\W_]", "", name) for name in header]
    found = {}
    for role, names in _COLUMN_NAMES.items():
        numbered = r"\d*" if role == "caption" else ""
        each = ([i for i, cell in enumerate(plain) if re.fullmatch(name + numbered, cell)] for name in names.split())
        if places := next(filter(None, each), None):
            found[role] = places
    return found


def _header(path: Path, lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line, the separator that it shows, and its names."""
    if "".join(lines[:1]).lstrip().startswith(("{", "[")):
        how = "with pandas: read_json(FILE, lines=True).to_csv(NEW)"
        raise UserError(f"{path} is JSON or JSON Lines, and --dataset table reads CSV; convert it, for example {how}")
    for start, separator in product(range(min(len(lines), 20)), ",;\t|"):
        header = [clean(cell).strip("\"' ").casefold() for cell in lines[start].split(separator)]
        if {"image", "caption"} <= (columns := _columns(header)).keys():
            for role, places in columns.items():
                if len(places) > 1 and role != "caption":
                    raise UserError(f"{path}, line {start + 1}: the column {role} stands twice")
            return start, separator, header
    raise UserError(
        f"{path}: found no header row with the columns image and caption; name them so "
        f"(the file begins {''.join(lines[:1]).strip()[:60]!r})"
    )


def _records(
    path: Path, lines: list[str], start: int, separator: str, header: list[str]
) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. Files with tabs or bars often have no quoting, so there a stray quote is text."""
    [image] = _columns(header)["image"]
    at = start + 1
    while at < len(lines):
        rest = map(lines.__getitem__, range(at, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        where = f"{path}, line {at + 1}"
        how = 'put the whole cell in quotes and double each " inside it'
        try:
            cells, span = next(reader), reader.line_num
        except csv.Error as error:
            if separator in ",;":
                raise UserError(f"{where}: a quotation mark is out of place ({error}); {how}") from error
            cells, span = lines[at].rstrip("\r\n").split(separator), 1
        if span > 1 and _swallows(lines[at : at + span], separator, len(header), image):
            raise UserError(f"{where}: a quotation mark takes in the rows down to line {at + span}; {how}")
        yield at + 1, cells
        at += span


def _swallows(lines: Sequence[str], separator: str, width: int, image: int) -> bool:
    """Whether the lines of one quoted record are rather rows of their own: two have all cells, and a like image."""
    rows = [cells for line in lines if len(cells := line.split(separator)) >= width]
    kinds = [os.path.splitext(cells[image].strip(' \r\n"'))[1].lower() for cells in rows]
    return len(rows) > 1 and (all(kinds[:2]) or not any(kinds) and len(rows) == len(lines))


def _table(path: Path, encoding: str = "") -> tuple[list[str], dict[str, list[str]]]:
    """The header, and each row's cells by its place in the file."""
    content = decode(path.read_bytes(), path, encoding, ", or name its encoding, as in --encoding cp1252 or utf-16")
    lines = io.StringIO(content, newline="").readlines()
    start, separator, header = _header(path, lines)
    rows = {}
    for line, cells in _records(path, lines, start, separator, header):
        repeats_header = [clean(cell).casefold() for cell in cells] == header
        if any(map(str.strip, cells)) and not repeats_header:
            rows[line] = cells
    _check_widths(path, header, rows, separator)
    filler = ["" for _ in header]
    return header, {f"{path}, line {line}": cells + filler for line, cells in rows.items()}


def _check_widths(path: Path, header: list[str], rows: Mapping[int, list[str]], separator: str) -> None:
    """Refuse a row that a missing or unquoted separator has shifted. Columns after those that we read may be ragged."""
    how = f"quote a cell that holds {separator!r}"
    named = max(place for place, name in enumerate(header) if name) + 1
    columns = _columns(header)
    needed = max(max(places) for places in columns.values()) + 1
    first_line: dict[int, int] = {}  # by number of cells
    for line, cells in rows.items():
        if any(map(str.strip, cells[named:])):
            raise UserError(f"{path}, line {line}: more cells than columns; {how}")
        first_line.setdefault(len(cells), line)
    if len({min(width, named) for width in first_line}) <= 1:
        return
    shortest, longest = min(first_line), max(first_line)
    counts = f"{shortest} in line {first_line[shortest]} and {longest} in line {first_line[longest]}"
    where = f"{path}, line {max(first_line[shortest], first_line[longest])}"
    if shortest < needed or longest > len(header):
        raise UserError(
            f"{where}: rows differ in their number of cells ({counts}); add a missing {separator!r}, or {how}"
        )
    if needed - 1 in columns["caption"]:
        say(f"warning: {where}: rows differ in their number of cells ({counts}); if a caption was cut there, {how}")


def _roles(path: Path, header: list[str], rows: Collection[list[str]], rules: int) -> dict[str, list[int]]:
    """`_columns`, and a split column of any name. A run under token rules 1 goes on without either addition."""
    columns = _columns(header)
    if rules == 1 and "caption" in header:
        columns["caption"] = [header.index("caption")]
    others = [place for place in range(len(header)) if not any(place in places for places in columns.values())]
    splits = [i for i in others if 2 * sum(clean(row[i]).casefold() in PART_NAMES for row in rows) > len(rows)]
    if splits and rules > 1 and "split" not in columns:
        columns["split"] = [others.pop(others.index(splits[0]))]
    if unread := [header[place] for place in others if header[place]]:
        read = ", ".join(f"{'+'.join(header[i] for i in places)} as the {role}" for role, places in columns.items())
        say(f"{path.name}: reading {read}; passing over {', '.join(unread)}")
    return columns


def _cell_captions(cell: str, where: str) -> list[str]:
    """One caption, or a list of them as pandas or numpy prints one."""
    if not re.match(r"""\s*\[\s*['"].*\]\s*$""", cell, re.DOTALL):
        return [cell]
    with suppress(SyntaxError, ValueError):
        if re.fullmatch(r"\s*\[[\s,]*\]\s*", _QUOTED.sub("", cell)):
            return [ast.literal_eval(one.replace("\\/", "/")) for one in _QUOTED.findall(cell)]
    raise UserError(f"{where}: the caption looks like a list, but is not a whole one; give each caption its own row")


def _earlier_parts(config: Config, images: Sequence[Image]) -> dict[str, str]:
    """Path -> part, for the photos of the run that --from names, and for their copies among `images`.

    A copy has the same content or, where one of the two files is not there, the same place below its folder.
    """
    drawn: dict[str, str] = RunFolder(config.from_).read("data.json")["drawn"] if config.from_ else {}
    by_content = {file_checksum(path): part for path, part in drawn.items() if os.path.isfile(path)}
    by_name = defaultdict(list)
    for path in drawn:
        by_name[os.path.basename(path)].append(path)
    copies = {}
    for image in (image for image in images if drawn and image.path not in drawn):
        here = os.path.isfile(image.path)
        twins = [
            old
            for old in by_name[os.path.basename(image.path)]
            if old.endswith(os.sep + os.path.normpath(str(image.id)))
        ]
        parts = [by_content.get(here and file_checksum(image.path) or "")]
        parts += [drawn[old] for old in twins if not (here and os.path.isfile(old))]
        if part := next(filter(None, parts), None):
            copies[image.path] = part
    return drawn | copies


def _draw_parts(name: str, images: Sequence[Image], drawn: dict[str, str], given: Mapping[str, str]) -> Parts:
    """Split a task's images, adding to `drawn`: a photo that an earlier task has keeps its part."""
    new = [image.path for image in images if image.path not in drawn]
    drawn |= {image.path: given.get(image.path) or drawn.get(image.path, "train") for image in images}
    lacking = [part for part in ("test", "val") if not given or all(drawn[i.path] != part for i in images)]
    pool = [path for path in new if drawn[path] == "train"]
    random.Random(seed_for("split", name)).shuffle(pool)
    tenth = max(1, round(len(pool) / 10)) if len(pool) > len(lacking) else 0
    for place, part in enumerate(lacking):
        drawn |= dict.fromkeys(pool[place * tenth : (place + 1) * tenth], part)
        if given and tenth:
            say(f"task {name!r} has no {part} images in the table, so {tenth} of its training images become those")
    return {part: [image for image in images if drawn[image.path] == part] for part in PARTS}


def _read_rows(path: Path, config: Config) -> tuple[Parts, dict[str, str], dict[str, str]]:
    """Each task's images, each task's first row, and the part that the table gives each photo."""
    header, rows = _table(path, config.encoding)
    columns = _roles(path, header, rows.values(), config.tokens)
    folder = Path(config.photos or path.parent)
    captions: dict[str, dict[str, list[str]]] = {}  # task -> image -> captions
    first_row: dict[str, str] = {}
    given: dict[str, str] = {}
    for where, cells in rows.items():
        row = {"task": "all"} | {role: cells[places[0]] for role, places in columns.items()}
        for name in ("image", "task"):
            if not row[name].strip():
                raise UserError(f"{where}: the {name} is empty; every row needs one")
        image = posixpath.normpath(row["image"].strip().replace("\\", "/"))
        task = clean(row["task"])
        if first_row.setdefault(task, where) == where:
            check_task_name(task, captions, where)
        for cell in [cells[place] for place in columns["caption"] if cells[place].strip()] or [""]:
            for caption in _cell_captions(cell, where) if config.tokens > 1 else [cell]:
                check_length(caption, where)
                captions.setdefault(task, {}).setdefault(image, []).append(" ".join(caption.split()))
        if "split" in row:
            part = PART_NAMES.get(clean(row["split"]).casefold())
            photo = os.path.normpath(folder / image)
            if not part:
                raise UserError(f"{where}: the split {row['split']!r} is not train, val or test")
            if given.setdefault(photo, part) != part:
                raise UserError(f"{where}: {image} is in {part} here and in {given[photo]} above")
    tasks = {
        task: [Image(image, os.path.normpath(folder / image), own[image]) for image in sorted(own)]
        for task, own in captions.items()
    }
    return tasks, first_row, given


def read_table(path: Path, config: Config) -> Dataset:
    if path.is_dir() or path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers", ".parquet"):
        raise UserError(f"{path} is not a CSV file; --dataset table reads one, saved as UTF-8")
    tasks, first_row, given = _read_rows(path, config)
    if not tasks:
        raise UserError(f"{path} has no rows below its header")
    tasks = cleaned(tasks, config, f"{path.name}, task '{{}}'")
    for name, images in tasks.items():
        if len(images) < len(PARTS):
            how = "needs at least 3; is its name misspelt?"
            raise UserError(f"{first_row[name]}: task {name!r} has {len(images)} image(s) with a caption, and {how}")
    drawn = _earlier_parts(config, [image for images in tasks.values() for image in images])
    if crossing := [photo for photo, part in given.items() if drawn.get(photo, part) != part]:
        first = f"{crossing[0]}, {drawn[crossing[0]]} there and {given[crossing[0]]} here"
        count = f"{len(crossing)} photo(s) are in other parts than in {config.from_}"
        say(f"warning: {count}, which inflates scores (the first: {first})")
    return Dataset([Task(name, _draw_parts(name, images, drawn, given)) for name, images in tasks.items()], drawn=drawn)


# For scripts written against earlier releases.

COLUMNS = ("image", "caption", "task")


def table_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row below the header, with its place."""
    header, rows = _table(path)
    return ((where, dict(zip(header, cells, strict=False))) for where, cells in rows.items())
