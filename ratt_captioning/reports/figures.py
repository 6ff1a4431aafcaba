"""The kinds of figure that reports draw. They take numbers and text, and know nothing of runs."""

import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import ImageOps

from base import seed_for
from ratt_captioning.settings import Config, shareable
from ratt_captioning.vision.photos import UNREADABLE, read_photo

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a caption or a task's name is a dollar sign
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}
COLOURS = {  # Okabe and Ito's
    "ft": "#555555", "ewc": "#e69f00", "lwf": "#009e73", "ratt": "#0072b2",
    "hard": "#d55e00", "ratt+": "#cc79a7", "replay": "#56b4e9", "joint": "#000000",
}  # fmt: skip
_OTHER_COLOURS = ("#882255", "#999933", "#332288", "#aa4499", "#8c510a", "#e31a1c")  # for users' methods, by name
_LETTER = 0.067  # inches, in the examples' font
_MARKERS = ("", "s", "^", "D", "v", "x", "*", "P")
Looks = Mapping[str, dict[str, Any]]  # by a line's label


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the tables hold such text in full
        yield


def looks(configs: Mapping[str, Config]) -> Looks:
    """A method has one colour, whatever else is drawn. The authors' recipe is dashed, and variants get markers."""
    found = {}
    drawn: Counter[tuple[str, str]] = Counter()
    for label, config in configs.items():
        method = "hard" if (config.strategy, config.masks) == ("ratt", "hard") else config.strategy
        colour = COLOURS.get(method, _OTHER_COLOURS[seed_for(method) % len(_OTHER_COLOURS)])
        dashes = "--" if config.recipe == "authors" else "-"
        marker = _MARKERS[drawn[colour, dashes] % len(_MARKERS)]
        found[label] = dict(color=colour, ls=dashes, lw=1.3, ms=4, marker=marker)
        drawn[colour, dashes] += 1
    return found


def _legend(figure: Figure, looks: Looks) -> None:
    """In as many columns as fit; an inch holds about 13 letters."""
    columns = max(1, int(13 * figure.get_figwidth()) // (max(map(len, looks)) + 7))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(looks) / columns))  # the panels keep their room
    lines = [Line2D([], [], **look) for look in looks.values()]
    figure.legend(lines, list(looks), loc="outside lower center", ncols=min(columns, len(looks)))


def annotated(ax: Axes, values: np.ndarray, columns: Sequence[str], rows: Sequence[str], top: float, form: str) -> None:
    ax.imshow(values, cmap="viridis", vmin=0, vmax=top)
    ax.set_xticks(range(len(columns)), columns, rotation=40, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(rows)), rows)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            ink = "black" if value > 0.55 * top else "white"
            ax.text(column, row, format(value, form), ha="center", va="center", size=7.5, color=ink)


def heatmaps(panels: Mapping[str, np.ndarray], tasks: Sequence[str], top: float, measure: str) -> Figure:
    """Each panel is [after task i, on task j], on the one scale from 0 to `top`. The paper's four fill a row."""
    side = max(1.9, 0.42 * len(tasks))
    across = min(len(panels), max(1, int(11 // side)), 5 if len(panels) == 5 else 4)
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(side * across + 1.8, (side + 0.7) * down + 0.4), layout="constrained")
    axes = figure.subplots(down, across, squeeze=False)
    for place, (ax, (title, values)) in enumerate(zip(axes.flat, panels.items(), strict=False)):
        is_leftmost = place % across == 0
        annotated(ax, values, columns=tasks, rows=tasks, top=top, form=".3f")
        ax.set(title=textwrap.fill(title, width=26), xlabel="scored on", ylabel="after training on" * is_leftmost)
        ax.tick_params(labelleft=is_leftmost)
    for ax in axes.flat[len(panels) :]:
        ax.set_axis_off()
    figure.colorbar(axes[0, 0].images[0], ax=axes, label=measure, shrink=0.85, pad=0.015)
    return figure


def cooccurrence(counts: Mapping[str, Mapping[str, int]]) -> Figure:
    values = np.array([list(row.values()) for row in counts.values()])
    figure = Figure(figsize=(0.56 * len(counts) + 1.9, 0.56 * len(counts) + 0.9), layout="constrained")
    ax = figure.subplots()
    annotated(ax, values, list(counts), list(counts), values.max(), ",")
    figure.colorbar(ax.images[0], label="images with both categories", shrink=0.8)
    return figure


def curves(lines: Mapping[str, Sequence[np.ndarray]], tasks: Sequence[str], looks: Looks) -> Figure:
    """A row of panels for each task, and a column for each recipe. A line has [epoch, task scored] for each task."""
    lengths = [max(len(stages[i]) for stages in lines.values()) for i in range(len(tasks))]
    starts = np.cumsum([0, *lengths])
    recipes = list(dict.fromkeys(look["ls"] for look in looks.values()))
    figure = Figure(figsize=(6 + 2.5 * len(recipes), 1.35 * len(tasks) + 0.8), layout="constrained")
    axes = figure.subplots(len(tasks), len(recipes), sharex=True, sharey="row", squeeze=False)
    for (scored, column), ax in np.ndenumerate(axes):
        ax.axvspan(starts[scored] + 0.5, starts[scored + 1] + 0.5, color="#ededed", lw=0)
        for label in (label for label in lines if looks[label]["ls"] == recipes[column]):
            epochs = np.hstack([start + 1 + np.arange(len(s)) for start, s in zip(starts, lines[label], strict=False)])
            ax.plot(epochs, np.concatenate(lines[label])[:, scored], markevery=0.08, **looks[label])
        ax.set(ylabel=tasks[scored] * (column == 0), xlim=(0.5, starts[-1] + 0.5))
    for ax in axes[:, 0]:
        ax.set_ylim(bottom=0)
    for top, bottom in zip(axes[0], axes[-1], strict=True):
        above = top.secondary_xaxis("top", xlabel="training on")
        above.set_xticks((starts[:-1] + starts[1:] + 1) / 2, tasks)
        above.tick_params(length=0)
        above.spines[:].set_visible(False)
        bottom.set_xlabel("epoch")
        bottom.locator_params("x", integer=True)
    figure.supylabel("validation BLEU-4 on", size=9)
    _legend(figure, looks)
    return figure


def bands(panels: Mapping[str, Mapping[str, Any]], looks: Looks) -> Figure:
    """A panel for each score. Each line is [run, tasks seen], drawn as its mean ± a standard deviation."""
    figure = Figure(figsize=(5.5, 2.6), layout="constrained")  # a page's width
    for ax, (name, lines) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for label, values in lines.items():
            middle, spread = np.mean(values, 0), np.std(values, 0, ddof=min(1, len(values) - 1))
            seen = 1 + np.arange(len(middle))
            ax.plot(seen, middle, **looks[label] | {"marker": looks[label]["marker"] or "o"})
            ax.fill_between(seen, middle - spread, middle + spread, fc=looks[label]["color"], alpha=0.15)
        ax.set(xlabel="tasks seen", ylabel=f"mean {name}", ylim=(0, None))
        ax.locator_params("x", integer=True)
    _legend(figure, looks)
    return figure


class Example(NamedTuple):
    image: object  # its id
    photo: str | None
    columns: Sequence[Sequence[tuple[str, str]]]  # lines of (label, text); a line with no text is a heading


def _wrapped(column: Sequence[tuple[str, str]], inches: float) -> list[tuple[str, str]]:
    """Lines of (label, text), with the labels in a margin. A no-break space keeps a full stop with its word."""
    room = int(inches / _LETTER)
    margin = max((len(label) + 1 for label, text in column if label and text and len(label) < 0.4 * room), default=0)
    lines = []
    for label, text in column:
        pieces = textwrap.wrap(re.sub(r" ([.,;:!?])(?!\S)", "\xa0\\1", text), room - margin, subsequent_indent="  ")
        labels = [*textwrap.wrap(label, room), ""]
        above = labels[: -2 if len(label) < margin else -1] if text else labels[:-1]
        lines += [(line, "") for line in above]
        lines += zip_longest(labels[len(above) : -1], (" " * margin + piece for piece in pieces), fillvalue="")
    return lines


def examples(rows: Sequence[Example]) -> Figure:
    """A photo, or its id where the photo is not at hand, with columns of captions beside it."""
    count = len(rows[0].columns)
    columns = [[_wrapped(column, inches=10 / count - 0.2) for column in row.columns] for row in rows]
    heights = [0.2 + max(1.7 * bool(row.photo), 0.145 * max(map(len, columns[i]))) for i, row in enumerate(rows)]
    figure = Figure(figsize=(11.7, sum(heights)))
    figure.subplots_adjust(left=0, right=1, top=1, bottom=0, wspace=0.04, hspace=0.1)
    grid = figure.add_gridspec(len(rows), 1 + count, height_ratios=heights, width_ratios=[0.17 * count] + [1] * count)
    for row, own, (picture, *axes) in zip(rows, columns, grid.subplots(squeeze=False), strict=True):
        picture.set(xticks=[], yticks=[], facecolor="#f2f2f2", anchor="N")
        picture.spines[:].set_visible(False)
        try:
            picture.imshow(ImageOps.contain(read_photo(row.photo or ""), (400, 400)))
        except UNREADABLE:
            name = textwrap.fill(str(shareable(row.image)), 22)
            picture.text(0.5, 0.5, f"image\n{name}", ha="center", va="center", color="#555555")
        for ax, lines in zip(axes, own, strict=True):
            ax.set_axis_off()
            for part, look in zip(zip(*lines, strict=True), (dict(weight="bold", color="#0b3c68"), {}), strict=True):
                ax.text(0, 1, "\n".join(part), va="top", size=8, family="monospace", **look)
    return figure
