"""Draws a transfer's rates over time, with plotext."""

import math
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.text import Text

from ckpttui.measure.series import Mark, Point, shows_link
from ckpttui.settings.themes import Palette, rgb
from ckpttui.support.text import GIB
from ckpttui.tui import paint

AREA, DOTS, GAP = "█", "•", "?"
_LABEL_WIDTH = 5
# Staging can be far faster than the link: then it is cut off, and the axis says so.
_STAGING_WITHIN = 2
# plotext has one figure for the whole process, and each plot draws on a thread of its own.
_FIGURE = threading.Lock()

_Cell = tuple[int, int, str]  # column, row from the bottom, and sign


class Curve(NamedTuple):
    runs: list[list[Point]]
    colour: str
    marker: str = AREA


class Chart(NamedTuple):
    curves: list[Curve]
    unmeasured: list[float]
    rulers: list[list[Mark]]
    ceiling: float | None
    span: float


def draw(chart: Chart, width: int, height: int, palette: Palette) -> list[Text]:
    """The plot, its time axis, and the rulers."""
    height -= len(chart.rulers)
    if width < 4 * _LABEL_WIDTH or height < 3:
        return []
    columns, rows, span = width - _LABEL_WIDTH, height - 1, max(chart.span, 0.01)
    peak = max((x.rate for curve in chart.curves for run in curve.runs for x in run), default=0)
    top = round_up(peak / GIB) * GIB
    if chart.ceiling and shows_link(chart.ceiling, peak):
        top = min(max(peak, chart.ceiling), _STAGING_WITHIN * chart.ceiling)

    per_row, per_column = top / (rows - 0.5), span / columns
    levels = {0: "0 ", rows - 1: _short(top) + ("+" if peak > top else " ")}
    if rows > 4:
        levels[rows // 2] = f"{_short((rows // 2 + 0.5) * per_row)} "
    layers: list[tuple[list[_Cell], str]] = []
    if chart.ceiling and chart.ceiling <= top:
        link = [(x, int(chart.ceiling / per_row), "┄") for x in range(columns)]
        layers.append((link, palette.muted))
    for curve in chart.curves:
        cells = [
            (x, y, sign)
            for x, rate in _by_column(curve, per_column, columns)
            for y, sign in _column(min(rate, top) / per_row, curve.marker)
        ]
        layers.append((cells, curve.colour))
    unmeasured = [(min(columns - 1, int(at / per_column)), 0, GAP) for at in chart.unmeasured]
    layers.append((unmeasured, palette.danger))
    step = round_up(span / max(2, width // 12))
    moments = (step * index for index in range(math.ceil(span / step)))
    times = {int(at / per_column): f"{at:g} s" if at else "0" for at in moments}
    picture = Text.from_ansi(_build(layers, levels, times, (width, height), palette.muted))
    lines = list(picture.split("\n"))[:height]
    return lines + [_ruler(marks, per_column, columns, palette) for marks in chart.rulers]


def _build(
    layers: list[tuple[list[_Cell], str]],
    levels: dict[int, str],
    times: dict[int, str],
    size: tuple[int, int],
    axis_colour: str,
) -> str:
    """The axes count in cells, so that an area can end part-way up one."""
    import plotext  # not needed until bytes move

    width, height = size
    with _FIGURE:
        plotext.clear_figure()
        plotext.limit_size(False, False)  # or it shrinks the plot to what it takes for the terminal
        plotext.plot_size(width, height)
        plotext.theme("clear")
        plotext.frame(False)
        plotext.ticks_color(rgb(axis_colour))
        plotext.xlim(0, width - _LABEL_WIDTH - 1)
        plotext.ylim(0, height - 2)
        plotext.xticks(list(times), list(times.values()))
        plotext.yticks(list(levels), [label.rjust(_LABEL_WIDTH) for label in levels.values()])
        plotext.scatter([0], [0], marker=" ")  # it draws no axes without data
        for cells, colour in layers:
            if cells:
                xs, ys, signs = map(list, zip(*cells, strict=True))
                plotext.scatter(xs, ys, marker=signs, color=rgb(colour))
        return str(plotext.build())


def labels(placed: Iterable[tuple[int, str]], columns: int) -> str:
    """A line with each label at its column. One that has no room there is left out."""
    line = " " * columns
    for x, label in placed:
        if 0 <= x <= columns - len(label) and line[max(0, x - 1) : x + len(label) + 1].isspace():
            line = line[:x] + label + line[x + len(label) :]
    return line


def _by_column(curve: Curve, per_column: float, columns: int) -> Iterator[tuple[int, float]]:
    """Each column's mean rate, over the part of it that was sampled."""
    moved, covered = [0.0] * columns, [0.0] * columns
    for point in (point for run in curve.runs for point in run):
        start = max(0, point.end - point.seconds)
        for x in range(int(start / per_column), min(columns, int(point.end / per_column) + 1)):
            overlap = max(0, min(point.end, (x + 1) * per_column) - max(start, x * per_column))
            moved[x] += point.rate * overlap
            covered[x] += overlap
    return ((x, moved[x] / covered[x]) for x in range(columns) if covered[x] > per_column / 100)


def _column(height: float, marker: str) -> Iterator[tuple[int, str]]:
    full, eighths = divmod(round(height * 8), 8)
    if marker == AREA:
        yield from ((y, AREA) for y in range(full))
        if eighths:
            yield full, paint.EIGHTHS[eighths]
    elif full or eighths:
        yield int(height), marker


def _ruler(marks: list[Mark], per_column: float, columns: int, palette: Palette) -> Text:
    starts = [min(columns - 1, int(mark.at / per_column)) for mark in marks]
    cells = [" "] * columns
    for mark, start, end in zip(marks, starts, [*starts[1:], columns], strict=False):
        if (room := end - start) > 0:
            label = (
                mark.label
                if len(mark.label) < room
                else (f"{mark.label[: room - 2]}…" if room > 4 else "")
            )
            cells[start:end] = f"│{label}".ljust(room)
    return paint.line(" " * _LABEL_WIDTH, ("".join(cells), palette.text))


def round_up(value: float) -> float:
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 3, 4, 5, 8, 10, 20) if unit * factor >= value)


def _short(rate: float) -> str:
    gib = rate / GIB
    return f"{gib:.{0 if gib >= 9.95 else 1 if gib >= 0.995 else 2}f}"[: _LABEL_WIDTH - 1]
