"""Draws rates over time with plotext. Pure, and slow enough to belong off the UI thread."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from ckpttui.measure.series import Mark, Point
from ckpttui.settings.themes import Palette, rgb
from ckpttui.support.text import GIB
from ckpttui.tui import paint

AREA, DOTS, GAP = "█", "•", "?"
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_LABEL_WIDTH = 5
# The link's ceiling is drawn unless that would flatten everything else. Staging can be far
# faster than the link: then it is cut off, and the axis says so.
_CEILING_WITHIN, _STAGING_WITHIN = 5, 2


class Curve(NamedTuple):
    runs: list[list[Point]]
    colour: str
    marker: str = AREA


class Chart(NamedTuple):
    curves: list[Curve]
    gaps: list[float]
    rulers: list[list[Mark]]
    ceiling: float | None
    span: float


def draw(chart: Chart, width: int, height: int, palette: Palette) -> list[Text]:
    """The plot, its time axis, and the rulers."""
    from textual_plotext.plot import Plot  # not needed until bytes move

    height -= len(chart.rulers)
    if width < 4 * _LABEL_WIDTH or height < 3:
        return []
    columns, rows, span = width - _LABEL_WIDTH, height - 1, max(chart.span, 0.01)
    peak = max((x.rate for curve in chart.curves for run in curve.runs for x in run), default=0)
    top = _round_up(peak / GIB) * GIB
    if chart.ceiling and (not peak or chart.ceiling <= _CEILING_WITHIN * peak):
        top = min(max(peak, chart.ceiling), _STAGING_WITHIN * chart.ceiling)

    # In units of cells, so that an area can end part-way up one.
    plot = Plot()
    plot.plotsize(width, height)
    plot._set_size(width, height)
    plot.theme("clear")
    plot.frame(False)
    plot.xlim(0, columns - 1)
    plot.ylim(0, rows - 1)
    per_row, per_column = top / (rows - 0.5), span / columns
    levels = (
        {0: "0 ", rows // 2: f"{_short((rows // 2 + 0.5) * per_row)} "} if rows > 4 else {0: "0 "}
    )
    levels[rows - 1] = _short(top) + ("+" if peak > top else " ")
    plot.yticks(list(levels), [label.rjust(_LABEL_WIDTH) for label in levels.values()])
    step = _round_up(span / max(2, width // 12))
    times = [step * index for index in range(math.ceil(span / step))]
    plot.xticks(
        [int(each / per_column) for each in times], [f"{x:g} s" if x else "0" for x in times]
    )

    def put(cells: list[tuple[int, int, str]], colour: str) -> None:
        if cells:
            xs, ys, markers = map(list, zip(*cells, strict=True))
            plot.scatter(xs, ys, marker=markers, color=rgb(colour))  # type: ignore[arg-type]

    put([(0, 0, " ")], palette.muted)  # plotext draws no axes without data
    if chart.ceiling and chart.ceiling <= top:
        put([(x, int(chart.ceiling / per_row), "┄") for x in range(columns)], palette.muted)
    for curve in chart.curves:
        heights = {
            x: min(rate, top) / per_row for x, rate in _by_column(curve, per_column, columns)
        }
        put(list(_cells(heights, curve.marker)), curve.colour)
    put([(min(columns - 1, int(at / per_column)), 0, GAP) for at in chart.gaps], palette.danger)
    lines = list(Text.from_ansi(plot.build(), style=palette.muted).split("\n"))[:height]
    return lines + [_ruler(marks, per_column, columns, palette) for marks in chart.rulers]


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


def _cells(heights: dict[int, float], marker: str) -> Iterator[tuple[int, int, str]]:
    for x, height in heights.items():
        full, eighths = divmod(round(height * 8), 8)
        if marker == AREA:
            yield from ((x, y, AREA) for y in range(full))
            yield from [(x, full, _EIGHTHS[eighths])] * bool(eighths)
        elif full or eighths:
            yield x, int(height), marker


def _ruler(marks: list[Mark], per_column: float, columns: int, palette: Palette) -> Text:
    starts = [min(columns - 1, int(mark.at / per_column)) for mark in marks]
    cells = [" "] * columns
    for mark, start, end in zip(marks, starts, [*starts[1:], columns], strict=False):
        if (room := end - start) > 0:
            label = (
                mark.label if len(mark.label) < room else f"{mark.label[: room - 2]}…" * (room > 4)
            )
            cells[start:end] = f"│{label}".ljust(room)
    return paint.line(" " * _LABEL_WIDTH, ("".join(cells), palette.text))


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 4, 5, 8, 10, 20) if unit * factor >= value)


def _short(rate: float) -> str:
    gib = rate / GIB
    return f"{gib:.{0 if gib >= 9.95 else 1 if gib >= 0.995 else 2}f}"[: _LABEL_WIDTH - 1]
