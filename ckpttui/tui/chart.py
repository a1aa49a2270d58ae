"""Draws amounts over time in block characters. Pure."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from ckpttui.measure.series import Mark, Point
from ckpttui.settings.themes import Palette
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
    height -= len(chart.rulers)
    if width < 4 * _LABEL_WIDTH or height < 3:
        return []
    columns, rows, span = width - _LABEL_WIDTH, height - 1, max(chart.span, 0.01)
    peak = max((x.rate for curve in chart.curves for run in curve.runs for x in run), default=0)
    top = round_up(peak / GIB) * GIB
    if chart.ceiling and (not peak or chart.ceiling <= _CEILING_WITHIN * peak):
        top = min(max(peak, chart.ceiling), _STAGING_WITHIN * chart.ceiling)

    per_row, per_column = top / (rows - 0.5), span / columns
    levels = {0: "0 ", rows - 1: _short(top) + ("+" if peak > top else " ")}
    if rows > 4:
        levels[rows // 2] = f"{_short((rows // 2 + 0.5) * per_row)} "
    grid = [[(" ", "")] * columns for _ in range(rows)]
    if chart.ceiling and chart.ceiling <= top:
        grid[int(chart.ceiling / per_row)] = [("┄", palette.muted)] * columns
    for curve in chart.curves:
        for x, rate in _by_column(curve, per_column, columns):
            for y, sign in _column(min(rate, top) / per_row, curve.marker):
                grid[y][x] = sign, curve.colour
    for at in chart.gaps:
        grid[0][min(columns - 1, int(at / per_column))] = GAP, palette.danger
    lines = [
        paint.line((levels.get(y, "").rjust(_LABEL_WIDTH), palette.muted), *_runs(grid[y]))
        for y in reversed(range(rows))
    ]
    step = round_up(span / max(2, width // 12))
    times = (step * index for index in range(math.ceil(span / step)))
    axis = labels(((int(at / per_column), f"{at:g} s" if at else "0") for at in times), columns)
    lines.append(paint.line(" " * _LABEL_WIDTH, (axis, palette.muted)))
    return lines + [_ruler(marks, per_column, columns, palette) for marks in chart.rulers]


def area(heights: Sequence[float | None], rows: int) -> list[str]:
    """A line for each row, the top one first. Heights are in rows, and `None` stays blank."""
    eighths = [round((height or 0) * 8) for height in heights]
    return [
        "".join([_EIGHTHS[0 if each <= low else min(8, each - low)] for each in eighths])
        for low in range(8 * (rows - 1), -1, -8)
    ]


def labels(placed: Iterable[tuple[int, str]], columns: int) -> str:
    """A line with each label at its column. One that has no room there is left out."""
    line = " " * columns
    for x, label in placed:
        if 0 <= x <= columns - len(label) and line[max(0, x - 1) : x + len(label) + 1].isspace():
            line = line[:x] + label + line[x + len(label) :]
    return line


def _runs(cells: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for colour, run in groupby(cells, key=lambda cell: cell[1]):
        yield "".join(sign for sign, _ in run), colour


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
        yield from [(full, _EIGHTHS[eighths])] * bool(eighths)
    elif full or eighths:
        yield int(height), marker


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


def round_up(value: float) -> float:
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 4, 5, 8, 10, 20) if unit * factor >= value)


def _short(rate: float) -> str:
    gib = rate / GIB
    return f"{gib:.{0 if gib >= 9.95 else 1 if gib >= 0.995 else 2}f}"[: _LABEL_WIDTH - 1]
