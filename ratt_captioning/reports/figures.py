"""The kinds of figure that reports draw. They take numbers and text, and know nothing of runs."""

import math
import re
import textwrap
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path

from ratt_captioning.settings import without_folder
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
COLOURS = ("#555555", "#e69f00", "#009e73", "#0072b2", "#d55e00", "#cc79a7", "#56b4e9", "#000000")  # Okabe-Ito


Colours = Mapping[str, int]  # each line's label, and its method's place among all of the report's


def _look(place: int) -> dict[str, Any]:
    """Later methods are dashed, since hard masks lie almost on top of soft ones, and there are only eight colours."""
    return dict(color=COLOURS[place % len(COLOURS)], ls=("-", "--", ":", "-.")[place // 4 % 4], lw=1.3)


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
    """Each panel is [after task i, on task j], on the one scale from 0 to `top`."""
    side = max(1.9, 0.42 * len(tasks))
    down = math.ceil(len(panels) / max(1, int(11 // side)))
    across = math.ceil(len(panels) / down)
    figure = Figure(figsize=(side * across + 1.8, (side + 0.45) * down + 0.65), layout="constrained")
    axes = figure.subplots(down, across, squeeze=False)
    for place, (ax, (title, values)) in enumerate(zip(axes.flat, panels.items(), strict=False)):
        is_leftmost = place % across == 0
        annotated(ax, values, columns=tasks, rows=tasks, top=top, form=".3f")
        ax.set(
            title=textwrap.fill(title, width=26), xlabel="scored on", ylabel="after training on" if is_leftmost else ""
        )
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


def curves(lines: Mapping[str, Sequence[np.ndarray]], tasks: Sequence[str], colours: Colours) -> Figure:
    """A panel per task. Each method has, per task trained on, an array [epoch, task scored]."""
    lengths = [max(len(stages[i]) for stages in lines.values()) for i in range(len(tasks))]
    starts = np.cumsum([0, *lengths])
    figure = Figure(figsize=(8.5, 1.35 * len(tasks) + 1.1), layout="constrained")
    axes = figure.subplots(len(tasks), sharex=True, squeeze=False)[:, 0]
    for scored, (ax, task) in enumerate(zip(axes, tasks, strict=True)):
        ax.axvspan(starts[scored] + 0.5, starts[scored + 1] + 0.5, color="#ededed", lw=0)
        for method, stages in lines.items():
            epochs = np.concatenate([start + 1 + np.arange(len(s)) for start, s in zip(starts, stages, strict=False)])
            ax.plot(epochs, np.concatenate(stages)[:, scored], **_look(colours[method]))
        ax.set(ylabel=task, ylim=(0, None), xlim=(0.5, starts[-1] + 0.5))
    above = axes[0].secondary_xaxis("top")
    above.set_xticks((starts[:-1] + starts[1:] + 1) / 2, tasks)
    above.tick_params(length=0)
    above.spines[:].set_visible(False)
    above.set_xlabel("training on")
    axes[-1].set_xlabel("epoch")
    axes[-1].locator_params("x", integer=True)
    figure.supylabel("validation BLEU-4 on", size=9)
    figure.legend(axes[0].lines, list(lines), loc="outside lower center", ncols=min(len(lines), 5))
    return figure


def unit_use(masks: Mapping[str, np.ndarray], tasks: Sequence[str]) -> Figure:
    """Each panel is [task, unit]. Units are sorted by the first task to take them."""
    colours = {"not used": "#eeeeee", "shared with an earlier task": "#56b4e9", "taken by this task": "#0b3c68"}
    figure = Figure(figsize=(10, 0.32 * len(tasks) + 1.3), layout="constrained")
    axes = figure.subplots(1, len(masks), sharey=True, squeeze=False)[0]
    for ax, (title, used) in zip(axes, masks.items(), strict=True):
        used = used[:, np.lexsort(-used[::-1])]
        is_first_use = used.cumsum(0) == 1
        ax.imshow(
            np.where(is_first_use, 2 * used, used),  # a place in `colours`
            cmap=ListedColormap(list(colours.values())),
            vmin=0,
            vmax=2,
            aspect="auto",
            interpolation="none",
        )
        ax.hlines(np.arange(len(tasks) - 1) + 0.5, -0.5, used.shape[1] - 0.5, color="white")
        ax.set_yticks(range(len(tasks)), tasks)
        ax.set(title=title, xlabel="unit")
    figure.legend([Patch(color=c) for c in colours.values()], list(colours), loc="outside lower center", ncols=3)
    return figure


def by_position(
    panels: Mapping[str, Mapping[str, np.ndarray]], tasks: Sequence[str], label: str, colours: Colours
) -> Figure:
    """Each line is [seed, task], drawn as its mean with a band of one standard deviation."""
    figure = Figure(figsize=(10, 3.9), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for ax, (title, lines) in zip(axes, panels.items(), strict=True):
        for method, values in lines.items():
            _line_with_band(ax, np.arange(len(tasks)), values, colours[method])
        ax.axhline(100, color="#555555", lw=0.8, ls="--")
        ax.set_xticks(
            range(len(tasks)),
            [f"{i}. {task}" for i, task in enumerate(tasks, 1)],
            rotation=40,
            ha="right",
            rotation_mode="anchor",
        )
        ax.set_title(title)
    axes[0].set(ylabel=label, ylim=(0, None))
    figure.legend(axes[0].lines[: len(lines)], list(lines), loc="outside lower center", ncols=min(len(lines), 5))
    return figure


def so_far(panels: Mapping[str, Mapping[str, np.ndarray]], colours: Colours) -> Figure:
    """Each line is [run, number of tasks seen], drawn as its mean with a band of one standard deviation."""
    figure = Figure(figsize=(5.5, 2.9), layout="constrained")  # a page's width
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (score, lines) in zip(axes, panels.items(), strict=True):
        for method, values in lines.items():
            seen = np.arange(values.shape[1]) + 1
            _line_with_band(ax, seen, values, colours[method])
        ax.set(xlabel="tasks seen", ylabel=f"mean {score}", xticks=seen, ylim=(0, None))
    figure.legend(axes[0].lines, list(lines), loc="outside lower center", ncols=_legend_columns(lines))
    return figure


def _line_with_band(ax: Axes, x: np.ndarray, values: np.ndarray, place: int) -> None:
    middle = values.mean(0)
    spread = values.std(0, ddof=min(1, len(values) - 1))
    look = _look(place)
    ax.plot(x, middle, marker="o", ms=4, **look)
    ax.fill_between(x, middle - spread, middle + spread, color=look["color"], alpha=0.15, lw=0)


def _legend_columns(labels: Collection[str]) -> int:
    """As many as fit a page's width, which holds about 75 letters."""
    return max(1, min(len(labels), 75 // (max(map(len, labels)) + 7)))


def sweeps(
    panels: Mapping[str, Mapping[str, Sequence[tuple[float | str, float]]]], measure: str, colours: Colours
) -> Figure:
    """A panel for each swept setting. Each line is a method's (value, validation score), with a ring at its best."""
    figure = Figure(figsize=(max(3.5, 2.75 * len(panels)), 2.6), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    methods = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    handles = {}
    for ax, (setting, lines) in zip(axes, panels.items(), strict=True):
        for label, points in lines.items():
            look = _look(colours[label])
            [handles[label]] = ax.plot(*zip(*points, strict=True), marker="o", ms=4, **look)
            ax.plot(*max(points, key=lambda point: point[1]), "o", color=look["color"], ms=10, mfc="none")
        numbers = sorted({value for points in lines.values() for value, _ in points if not isinstance(value, str)})
        if numbers:
            if numbers[0] > 0 and numbers[-1] >= 8 * numbers[0]:
                ax.set_xscale("log")
            ax.set_xticks(numbers, [f"{value:g}" for value in numbers])
            ax.minorticks_off()
        ax.set(xlabel=setting, ylabel=measure)
    figure.legend(handles.values(), list(handles), loc="outside lower center", ncols=_legend_columns(methods))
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
            ax.text(
                0.5,
                0.5,
                "image\n" + textwrap.fill(str(without_folder(row.image)), 22),
                ha="center",
                va="center",
                color="#555555",
            )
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
