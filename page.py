"""Tables and figures to files (Markdown, CSV, LaTeX; PNG, PDF) and to one self-contained page.

Every cell and title is plain text until it gets here, and is escaped here for each format.
"""

import base64
import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from files import UserError, write_whole

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NUMBER = re.compile(r"-?[\d.,]+%?( ± [\d.]+| \[.*\]| \([\d.]+%\))?|–|")
LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ these would be read as its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "λ": r"$\lambda$", "±": r"$\pm$", "–": "--"}
)
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .3rem } p { margin: .3rem 0 .6rem }
section { break-inside: avoid; overflow-x: auto } img { max-width: 100% }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid } th, td { padding: .2rem .7rem; text-align: left; vertical-align: top }
tr:nth-child(even) { background: #f5f5f5 } .number { text-align: right; white-space: nowrap }
.note { color: #555; font-size: .88rem }
.warning { background: #fff4d6; border-left: 4px solid #d99a00; padding: .6rem .9rem }
"""


def as_csv_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_negative_number = re.fullmatch(r"-[\d.]+( ± [\d.]+)?", cell)
    return f"'{cell}" if cell.startswith(tuple("=+-@")) and not is_negative_number else cell


@dataclass
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def __post_init__(self) -> None:
        self.header, *self.rows = ([" ".join(cell.split()) for cell in row] for row in [self.header, *self.rows])
        self.numeric = [all(NUMBER.fullmatch(row[i]) for row in self.rows) for i in range(len(self.header))]

    def text(self) -> str:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                c.rjust(w) if right else c.ljust(w) for c, w, right in zip(row, widths, self.numeric, strict=True)
            ).rstrip()
            for row in rows
        )

    def markdown(self, label: str) -> str:
        def plain(text: str) -> str:
            return re.sub(r"[\\`*_\[\]<>|$&~#]", r"\\\g<0>", " ".join(text.split()))

        header, *rows = (list(map(plain, row)) for row in [self.header, *self.rows])
        rule = ["---:" if right else "---" for right in self.numeric]
        grid = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
        return "\n\n".join(filter(None, [f"**{plain(self.title)}**", grid, plain(self.note), plain(label)])) + "\n"

    def csv(self, label: str) -> str:
        buffer = io.StringIO()
        rows = [self.header, *self.rows]
        if label:
            rows = [[*self.header, "note"], *([*row, label] for row in self.rows)]
        csv.writer(buffer).writerows(map(as_csv_text, row) for row in rows)
        return buffer.getvalue()

    def latex(self, label: str) -> str:
        header, *rows = (" & ".join(c.translate(LATEX) for c in row) + r" \\" for row in [self.header, *self.rows])
        caption = " ".join(f"{self.title}. {self.note} {label}".split()).translate(LATEX)
        wide = [max(len(row[i]) for row in [self.header, *self.rows]) > 40 for i in range(len(self.header))]
        columns = "".join(
            "r" if right else "p{5.5cm}" if w else "l" for right, w in zip(self.numeric, wide, strict=True)
        )
        return "\n".join(
            [r"\begin{table}", r"\centering\small", rf"\caption{{{caption}}}", rf"\begin{{tabular}}{{{columns}}}"]
            + [r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""]
        )

    def save(self, out: Path, label: str) -> str:
        """Write the files; return the table as HTML."""
        write_whole(out / f"{self.name}.md", self.markdown(label).encode())
        write_whole(out / f"{self.name}.csv", self.csv(label).encode("utf-8-sig"))
        write_whole(out / f"{self.name}.tex", self.latex(label).encode())
        classes = [' class="number"' if right else "" for right in self.numeric]
        lines = [
            "<tr>"
            + "".join(f"<{tag}{c}>{escape(cell)}</{tag}>" for cell, c in zip(row, classes, strict=True))
            + "</tr>"
            for tag, row in [("th", self.header), *(("td", row) for row in self.rows)]
        ]
        return "<table>\n" + "\n".join(lines) + "\n</table>"


@dataclass
class Picture:
    name: str
    title: str
    figure: "Figure"
    note: str = ""

    def save(self, out: Path, label: str) -> str:
        if label:
            self.figure.text(0, 1.005, label.split(":")[0], color="#777777", size=7, va="bottom", parse_math=False)
        for kind in ("pdf", "png"):
            buffer = io.BytesIO()
            self.figure.savefig(buffer, format=kind, dpi=150, bbox_inches="tight", pad_inches=0.2)
            write_whole(out / f"{self.name}.{kind}", buffer.getbuffer())
        source = "data:image/png;base64," + base64.b64encode(buffer.getbuffer()).decode()
        return f'<img alt="{escape(self.title)}" width="{round(self.figure.get_figwidth() * 100)}" src="{source}">'


Item = Table | Picture


_HEAD = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
)


def own_files(out: Path) -> set[Path]:
    """Those of an earlier report in `out`, which its page lists. Another program's page is refused."""
    page = (out / "index.html").read_text("utf-8", "replace") if (out / "index.html").exists() else None
    if page is not None and not (page.startswith(_HEAD) and "tr:nth-child(even)" in page):
        raise UserError(f"{out / 'index.html'} was not written by this command; give another --out")
    return {path for name in re.findall(r'<section id="(\w+)"', page or "") for path in _files_of(out, name)}


def _files_of(out: Path, name: str) -> list[Path]:
    return [out / f"{name}.{kind}" for kind in (("md", "csv", "tex") if name.startswith("table") else ("pdf", "png"))]


def write_page(out: Path, title: str, label: str, items: Sequence[Item]) -> Path:
    """`label` says how the runs fall short of a reproduction. It goes on the page and into every table."""
    earlier = own_files(out)
    if taken := [path for item in items for path in _files_of(out, item.name) if path.exists() and path not in earlier]:
        raise UserError(f"{taken[0]} is in the way, and the folder's page does not list it; give another --out")
    for path in earlier:
        path.unlink(missing_ok=True)
    top = f"{_HEAD}<title>{escape(title)}</title><style>{STYLE}</style></head><body>\n<h1>{escape(title)}</h1>\n"
    if label:
        top += f'<p class="warning">{escape(label)}</p>\n'
    for whole in (False, True):  # the headings first, so that an interrupted report's files are listed too
        parts = []
        for item in items:
            note = f"{item.note} {label.split(':')[0]}." if label else item.note
            body = f'{item.save(out, label)}\n<p class="note">{escape(note.strip())}</p>' if whole else "unfinished"
            parts.append(f'<section id="{item.name}"><h2>{escape(item.title)}</h2>\n{body}</section>\n')
        write_whole(out / "index.html", (top + "".join(parts) + "</body></html>\n").encode())
    return out / "index.html"
