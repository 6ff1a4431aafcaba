"""Tables and figures to files (Markdown, CSV, LaTeX; PNG, PDF) and to one self-contained page.

Every cell and title is plain text until it gets here, and is escaped here for each format.
"""

import base64
import io
import re
import tempfile
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from base import UserError
from ratt_captioning.files import csv_text, write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NUMBER = re.compile(r"-?[\d.,]+%?( ± [\d.]+| \[.*\]| \([\d.]+%\))?|–|")
LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "×": r"$\times$"}
)
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .3rem } p { margin: .3rem 0 .6rem }
h1 { margin-top: 3rem } code { background: #f0f0f0; padding: .1rem .3rem }
section { break-inside: avoid; overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid } th, td { padding: .2rem .7rem; text-align: left; vertical-align: top }
tr:nth-child(even) { background: #f5f5f5 } .number { text-align: right; white-space: nowrap }
nav ul { columns: 24rem; margin: 0; padding-left: 1.2rem } a { color: #0b3c68 }
.note { color: #555; font-size: .88rem }
.warning { background: #fff4d6; border-left: 4px solid #d99a00; padding: .6rem .9rem }
"""


def _as_latex(text: str) -> str:
    """Two hyphens, as in a flag, must not join into a dash."""
    escaped = "-{}-".join(part.translate(LATEX) for part in text.split("--"))
    return "".join(letter if letter.isascii() else _for_pdflatex(letter) for letter in escaped)


def _for_pdflatex(letter: str) -> str:
    """It knows the common accents and, in formulas, Greek. In place of any other letter it prints that one's number."""
    if re.fullmatch(
        "[a-zA-Z][\u0300-\u0303\u0308\u030a\u030c\u0327]|[ßæøœłÆØŒŁ]", unicodedata.normalize("NFD", letter)
    ):
        return letter
    if greek := re.fullmatch(r"GREEK SMALL LETTER (?!OMICRON)(\w+)", unicodedata.name(letter, "")):
        return "$\\" + greek[1].lower().replace("lamda", "lambda") + "$"
    return rf"\ifdefined\Umathchar {letter}\else\texttt{{U+{ord(letter):04X}}}\fi{{}}"


def _with_breaks(text: str) -> str:
    """A long list of settings, a folder's name or a path may then wrap in its column."""
    return re.sub(r"\S{21,}", lambda word: re.sub(r"[,/-](?=\w)", r"\g<0>\\allowbreak{}", word[0]), text)


def _stacked(lines: Sequence[str], aligned: str) -> str:
    """`aligned` is "t" or "b": whether its top or its bottom line is level with the row."""
    if len(lines) < 2:
        return "".join(lines)
    return rf"\begin{{tabular}}[{aligned}]{{@{{}}r@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _latex_number(cell: str, bold: bool) -> str:
    """A value with its spread in smaller type: a deviation beside it, an interval below it."""
    value, _, spread = cell.partition(" ")
    value, spread = (re.sub(r"-(?=\d)", "$-$", _as_latex(part)) for part in (value, spread))
    if bold:
        value = rf"\textbf{{{value}}}"
    if not spread:
        return value
    if "[" in spread:
        return _stacked([value, rf"{{\scriptsize {spread}}}"], aligned="t")
    return value + r"\,{\scriptsize " + spread.replace(" ", "") + "}"


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    best: Mapping[str, str] = field(default_factory=dict)  # by column, "highest" or "lowest": LaTeX sets it in bold
    bounds: tuple[str, ...] = ()  # how the rows begin that are upper bounds, and so do not compete for that

    def __post_init__(self) -> None:
        self.header, *self.rows = ([" ".join(cell.split()) for cell in row] for row in [self.header, *self.rows])
        self.numeric = [all(NUMBER.fullmatch(row[i]) for row in self.rows) for i in range(len(self.header))]

    def text(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{'<>'[right]}{width}}}" for width, right in zip(widths, self.numeric, strict=True))
        return "\n".join(layout.format(*row).rstrip() for row in rows)

    def markdown(self, label: str) -> str:
        def plain(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", " ".join(text.split()))

        header, *rows = (list(map(plain, row)) for row in [self.header, *self.rows])
        rule = ["---:" if right else "---" for right in self.numeric]
        grid = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
        return "\n\n".join(filter(None, [f"**{plain(self.title)}**", grid, plain(self.note), plain(label)])) + "\n"

    def csv(self, label: str) -> str:
        rows = [self.header, *self.rows]
        if label:  # once, in the first row
            notes = chain(["note", label], repeat(""))
            rows = [[*row, note] for row, note in zip(rows, notes, strict=False)]
        return csv_text(rows)

    def _winners(self, column: int) -> list[int]:
        """The rows that hold a column's best value. Published figures take no part."""
        direction = self.best.get(self.header[column])
        ours = {i: row for i, row in enumerate(self.rows) if ", published" not in row[0]}
        rivals = {i: row[column] for i, row in ours.items() if not row[0].startswith(self.bounds)}
        values = {i: float(found[0]) for i, cell in rivals.items() if (found := re.match(r"-?\d+(\.\d+)?", cell))}
        if not direction or not self.numeric[column] or len(set(values.values())) < 2:
            return []
        best = max(values.values()) if direction == "highest" else min(values.values())
        return [i for i, value in values.items() if value == best]

    def latex(self, label: str) -> str:
        """For \\input, or for pdflatex as it is. With booktabs it has finer rules; with graphicx it fits the text."""
        cells = [[_with_breaks(_as_latex(cell)) for cell in row] for row in self.rows]
        header = [_as_latex(cell) for cell in self.header]
        for column in (column for column, is_numeric in enumerate(self.numeric) if is_numeric):
            words = textwrap.wrap(self.header[column], width=12)
            header[column] = _stacked(list(map(_as_latex, words)), aligned="b")
            winners = self._winners(column)
            for i, row in enumerate(self.rows):
                cells[i][column] = _latex_number(row[column], bold=i in winners)
        lines = [
            *textwrap.wrap(f"{self.note} {label}", width=400, initial_indent="% ", subsequent_indent="% "),
            r"\ifdefined\section\else\documentclass{article}\usepackage{booktabs,graphicx}",
            r"\def\alone{}\begin{document}\fi",
            r"\begin{table}\providecommand{\resizebox}[3]{#3}",
            *(rf"\providecommand{{\{place}rule}}{{\hline}}" for place in ("top", "mid", "bottom")),
            r"\centering\small\setlength{\tabcolsep}{4pt}\setlength{\belowcaptionskip}{4pt}",
            rf"\caption{{{_as_latex(self.title)}}}",
            rf"\label{{tab:{self.name.removeprefix('table_')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{@{{}}{self._latex_columns()}@{{}}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in cells),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
            r"\ifdefined\alone\def\alone{\end{document}}\expandafter\alone\fi",
        ]
        return "\n".join(lines) + "\n"

    def _latex_columns(self) -> str:
        """Columns of long text wrap, and share most of the line between them."""
        longest = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        wraps = [length > 36 and not is_numeric for length, is_numeric in zip(longest, self.numeric, strict=True)]
        room = 0.3 if any(self.numeric) else 0.75
        wrapped = rf"p{{{room / max(1, sum(wraps)):.2f}\linewidth}}"
        return "".join(wrapped if wrap else "lr"[right] for right, wrap in zip(self.numeric, wraps, strict=True))

    def save(self, out: Path, label: str) -> str:
        """Write the files; return the table as HTML."""
        write_whole(out / f"{self.name}.md", self.markdown(label).encode())
        write_whole(out / f"{self.name}.csv", self.csv(label).encode("utf-8-sig"))
        write_whole(out / f"{self.name}.tex", self.latex(label).encode())
        classes = [' class="number"' if right else "" for right in self.numeric]
        cells = "".join(f"<td{one}>{{}}</td>" for one in classes)
        lines = [cells.replace("td", "th").format(*map(escape, self.header))]
        lines += [cells.format(*map(escape, row)) for row in self.rows]
        return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


@dataclass
class Picture:
    name: str
    title: str
    figure: "Figure"
    note: str = ""
    links: Mapping[str, str] = field(default_factory=dict)  # text -> address, for the photos that it cannot show

    def save(self, out: Path, label: str) -> str:
        """The figure carries the label, since its files can travel alone."""
        self.figure.text(0, 1.005, label.split(":")[0], color="#777777", size=7, va="bottom", parse_math=False)
        write_whole(out / f"{self.name}.png", png := self._rendered("png"))
        write_whole(out / f"{self.name}.pdf", self._rendered("pdf"))
        source = "data:image/png;base64," + base64.b64encode(png).decode()
        image = f'<img alt="{escape(self.title)}" width="{round(self.figure.get_figwidth() * 100)}" src="{source}">'
        links = [f'<a href="{escape(address)}">{escape(text)}</a>' for text, address in self.links.items()]
        return f'{image}\n<p class="note">See {", ".join(links)}.</p>' if links else image

    def _rendered(self, kind: str) -> bytes:
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format=kind, dpi=150, bbox_inches="tight", pad_inches=0.2)
        return buffer.getvalue()


Item = Table | Picture


_HEAD = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
_VIEWPORT = '<meta name="viewport" content="width=device-width">'


def _files_of(out: Path, name: str) -> list[Path]:
    return [out / f"{name}.{kind}" for kind in (("md", "csv", "tex") if name.startswith("table") else ("pdf", "png"))]


def files_of_report(out: Path) -> set[Path]:
    """Those of an earlier report in `out`, which its page lists. Another program's page is refused."""
    page = (out / "index.html").read_text("utf-8", "replace") if (out / "index.html").exists() else None
    if page is not None and not (page.startswith(_HEAD) and "tr:nth-child(even)" in page):
        raise UserError(f"{out / 'index.html'} was not written by this command; give another --out")
    return {path for name in re.findall(r'<section id="(\w+)"', page or "") for path in _files_of(out, name)}


class Section(NamedTuple):
    """An item as a page shows it."""

    name: str
    title: str
    html: str
    note: str


def html_page(title: str, parts: Sequence[Section | str]) -> bytes:
    """A part that is no section is HTML already. A table's note does not repeat a sentence of an earlier table's."""
    lines = [f"{_HEAD}{_VIEWPORT}<title>{escape(title)}</title><style>{STYLE}</style></head><body>"]
    lines.append(f"<h1>{escape(title)}</h1>")
    said: set[str] = set()
    for part in parts:
        if isinstance(part, Section):
            sentences = [sentence for sentence in re.split(r"(?<=\.) ", part.note) if sentence not in said]
            said.update(sentences if part.html.startswith("<table") else ())
            note = f'<p class="note">{escape(" ".join(sentences))}</p>'
            part = f'<section id="{part.name}"><h2>{escape(part.title)}</h2>\n{part.html}\n{note}</section>'
        lines.append(part)
    return "\n".join([*lines, "</body></html>\n"]).encode()


def write_page(
    out: Path, title: str, label: str, items: Sequence[Any], opening: int = 0, numbers: Mapping[str, str] = {}
) -> dict[str, Section]:
    """`label` says how the runs fall short of a reproduction. It goes once on the page and into each file.

    Each of `items` is an `Item`, or a part for `html_page`. The list of contents follows the first `opening` of them.
    `numbers` are further CSV files, which may replace only those with their header beside an earlier page.
    """
    earlier = files_of_report(out)
    files = [path for item in items if isinstance(item, Item) for path in _files_of(out, item.name)]
    for name, text in numbers.items():
        is_ours = earlier and (out / name).exists() and (out / name).read_bytes().startswith(text.split()[0].encode())
        files += [] if is_ours else [out / name]
    if taken := [path for path in files if path.exists() and path not in earlier]:
        raise UserError(f"{taken[0]} is in the way, and the folder's page does not list it; give another --out")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as aside:  # the earlier report stays until this one is whole
        parts = [
            Section(item.name, item.title, item.save(Path(aside), label), item.note) if isinstance(item, Item) else item
            for item in items
        ]
        later = [part for part in parts[opening:] if isinstance(part, Section)]
        listed = [f'<li><a href="#{part.name}">{escape(part.title)}</a></li>' for part in later]
        parts.insert(opening, f"<nav><h2>Contents</h2><ul>{''.join(listed)}</ul></nav>")
        warning = f'<p class="warning">{escape(label)}</p>' if label else ""
        write_whole(Path(aside, "index.html"), html_page(title, [warning, *parts]))
        for name, text in numbers.items():
            write_whole(Path(aside, name), text.encode())
        for path in earlier:
            path.unlink(missing_ok=True)
        for path in sorted(Path(aside).iterdir(), key=lambda path: path.name != "index.html"):  # which lists the rest
            path.replace(out / path.name)
    return {part.name: part for part in parts if isinstance(part, Section)}
