"""The kinds of figure that reports draw. They take numbers and text, and know nothing of runs."""

import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path

from base import seed_for
from ratt_captioning.settings import Config, without_folder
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
        found[label] = dict(
            color=colour, ls=dashes, lw=1.3, ms=4, marker=_MARKERS[drawn[colour, dashes] % len(_MARKERS)]
        )
        drawn[colour, dashes] += 1
    return found


def _legend(figure: Figure, looks: Looks) -> None:
    """In as many columns as fit; an inch holds about 13 letters."""
    columns = max(1, int(13 * figure.get_figwidth()) // (max(map(len, looks)) + 7))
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
    figure = Figure(figsize=(6 + 2.5 * len(recipes), 1.35 * len(tasks) + 1.1), layout="constrained")
    axes = figure.subplots(len(tasks), len(recipes), sharex=True, sharey="row", squeeze=False)
    for (scored, column), ax in np.ndenumerate(axes):
        ax.axvspan(starts[scored] + 0.5, starts[scored + 1] + 0.5, color="#ededed", lw=0)
        for label in (label for label in lines if looks[label]["ls"] == recipes[column]):
            epochs = np.concatenate(
                [start + 1 + np.arange(len(s)) for start, s in zip(starts, lines[label], strict=False)]
            )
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


def unit_use(masks: Mapping[str, np.ndarray], tasks: Sequence[str]) -> Figure:
    """Each panel is [task, unit]. Units are sorted by the first task to take them."""
    colours = {"not used": "#eeeeee", "shared with an earlier task": "#56b4e9", "taken by this task": "#0b3c68"}
    figure = Figure(figsize=(10, 0.32 * len(tasks) + 1.3), layout="constrained")
    axes = figure.subplots(1, len(masks), sharey=True, squeeze=False)[0]
    for ax, (title, used) in zip(axes, masks.items(), strict=True):
        used = used[:, np.lexsort(-used[::-1])]
        is_first_use = used.cumsum(0) == 1
        places = np.where(is_first_use, 2 * used, used)  # in `colours`
        ax.imshow(places, ListedColormap(list(colours.values())), vmin=0, vmax=2, aspect="auto", interpolation="none")
        ax.hlines(np.arange(len(tasks) - 1) + 0.5, -0.5, used.shape[1] - 0.5, color="white")
        ax.set_yticks(range(len(tasks)), tasks)
        ax.set(title=title, xlabel="unit")
    figure.legend([Patch(color=c) for c in colours.values()], list(colours), loc="outside lower center", ncols=3)
    return figure


def bands(panels: Mapping[str, Mapping[str, Any]], ticks: Sequence[str], x: str, y: str, looks: Looks) -> Figure:
    """Each line is [run, tick], drawn as its mean ± a standard deviation. `y` has {} for a panel's name."""
    are_names = max(map(len, ticks)) > 2
    figure = Figure(
        figsize=(10, 3.9) if are_names else (5.5, 2.9), layout="constrained"
    )  # the latter is a page's width
    for ax, (name, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for label, values in lines.items():
            middle, spread = np.mean(values, 0), np.std(values, 0, ddof=min(1, len(values) - 1))
            ax.plot(middle, **looks[label] | {"marker": looks[label]["marker"] or "o"})
            ax.fill_between(
                range(len(ticks)), middle - spread, middle + spread, color=looks[label]["color"], alpha=0.15, lw=0
            )
        ax.set_xticks(range(len(ticks)), ticks, rotation=40 * are_names)
        ax.set(xlabel=x, ylabel=y.format(name), ylim=(0, None))
    _legend(figure, looks)
    return figure


def sweeps(panels: Mapping[str, Mapping[str, Sequence[tuple[Any, float]]]], measure: str, looks: Looks) -> Figure:
    """A panel for each swept setting. Each line is a method's (value, validation score), with a ring at its best."""
    figure = Figure(figsize=(max(3.5, 2.75 * len(panels)), 2.6), layout="constrained")
    for ax, (setting, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for label, points in lines.items():
            ax.plot(*zip(*points, strict=True), **looks[label] | {"marker": looks[label]["marker"] or "o"})
            ax.plot(*max(points, key=lambda point: point[1]), "o", color=looks[label]["color"], ms=10, mfc="none")
        numbers = sorted({value for points in lines.values() for value, _ in points if not isinstance(value, str)})
        if numbers:
            if numbers[0] > 0 and numbers[-1] >= 8 * numbers[0]:
                ax.set_xscale("log")
            ax.set_xticks(numbers, [f"{value:g}" for value in numbers])
            ax.minorticks_off()
        ax.set(xlabel=setting, ylabel=measure)
    _legend(figure, {label: looks[label] for lines in panels.values() for label in lines})
    return figure


class Example(NamedTuple):
    image: object  # its id
    photo: str | None
    columns: Sequence[Sequence[tuple[str, str]]]  # lines of (label, text); a line with no text is a heading


@cache
def letter_width(letter: str) -> float:
    """In inches, at the captions' size."""
    return text_to_path.get_text_width_height_descent(letter, FontProperties(size=8), ismath=False)[0] / 72


def wrap(text: str, inches: float) -> list[str]:
    """Lines that fit a width. A no-break space keeps a punctuation token with its word."""
    text = re.sub(r" ([.,;:!?])(?!\S)", "\N{NO-BREAK SPACE}\\1", text)
    for letters in range(max(10, int(inches / 0.055)), 9, -1):
        lines = textwrap.wrap(text, letters, subsequent_indent="   ")
        if all(sum(map(letter_width, line)) <= inches for line in lines):
            break
    return lines or [""]


def examples(rows: Sequence[Example]) -> Figure:
    """A photo, or its id where the photo is not at hand, with columns of captions beside it."""
    width = 11.0  # inches, as are all lengths here
    photo_side = 1.7
    line = 0.165
    letter = 0.075  # the width of one in a label
    column_width = (width - photo_side - 0.2) / len(rows[0].columns)

    def fitted(label: str, text: str) -> list[tuple[str, str]]:
        """A label that would leave its text too little room gets lines of its own."""
        if letter * len(label) < 0.4 * column_width:
            return [(label, text)]
        heading = [(piece, "") for piece in textwrap.wrap(label, int(column_width / letter))]
        return [*heading, ("", text)] if text else heading

    rows = [row._replace(columns=[[f for pair in c for f in fitted(*pair)] for c in row.columns]) for row in rows]
    label_letters = max(len(label) for row in rows for column in row.columns for label, text in column if text)
    indent = letter * label_letters + 0.12 if label_letters else 0

    def wrapped(label: str, text: str) -> list[str]:
        return wrap(text, column_width - 0.15 - (indent if label else 0))

    heights = [
        0.3 + max(photo_side if row.photo else 0, *(line * sum(len(wrapped(*pair)) for pair in c) for c in row.columns))
        for row in rows
    ]
    figure = Figure(figsize=(width, sum(heights)))
    top = sum(heights)
    for row, height in zip(rows, heights, strict=True):
        side = min(photo_side, height - 0.3)
        ax = figure.add_axes((0, (top - 0.1 - side) / sum(heights), photo_side / width, side / sum(heights)))
        ax.set(xticks=[], yticks=[], facecolor="#f2f2f2")
        ax.spines[:].set_visible(False)
        try:
            photo = read_photo(row.photo or "")
            photo.thumbnail((400, 400))
            ax.imshow(photo)
        except UNREADABLE:
            name = textwrap.fill(str(without_folder(row.image)), 22)
            ax.text(0.5, 0.5, f"image\n{name}", ha="center", va="center", color="#555555")
        for place, column in enumerate(row.columns):
            x = photo_side + 0.2 + place * column_width
            y = top - 0.1
            for label, text in column:
                ink = "#0b3c68" if text else "black"
                figure.text(x / width, y / sum(heights), label, va="top", size=8, weight="bold", color=ink)
                for piece in wrapped(label, text):
                    figure.text((x + (indent if label else 0)) / width, y / sum(heights), piece, va="top", size=8)
                    y -= line
        top -= height
    return figure
