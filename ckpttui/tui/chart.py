"""Draws rates over time with plotext. Pure, and slow enough to belong off the UI thread."""

import math
from typing import NamedTuple

from rich.text import Text

from ckpttui.measure.series import Mark, Point
from ckpttui.palette import Palette, rgb
from ckpttui.text import GIB
from ckpttui.tui import paint

_LABEL_WIDTH = 5
# The link's ceiling is drawn unless that would flatten everything else.
_CEILING_WITHIN = 5


class Curve(NamedTuple):
    runs: list[list[Point]]
    colour: str
    marker: str = "braille"
    filled: bool = False


def draw(
    curves: list[Curve],
    marks: list[list[Mark]],
    ceiling: float | None,
    span: float,
    size: tuple[int, int],
    palette: Palette,
) -> list[Text]:
    """The plot, its time axis, and a ruler for each list of marks."""
    from textual_plotext.plot import Plot  # not needed until bytes move

    width, height = size[0], size[1] - len(marks)
    if width < 4 * _LABEL_WIDTH or height < 3:
        return []
    peak = max((point.rate for curve in curves for run in curve.runs for point in run), default=0)
    shows_ceiling = ceiling is not None and (not peak or ceiling <= _CEILING_WITHIN * peak)
    top = max(peak, ceiling or 0) / GIB if shows_ceiling else _round_up(peak / GIB)
    span = max(span, 0.01)

    plot = Plot()
    plot.plotsize(width, height)
    plot._set_size(width, height)
    plot.theme("clear")
    plot.frame(False)
    plot.xlim(0, span)
    plot.ylim(0, top)
    levels = [0, top / 2, top] if height > 5 else [0, top]
    plot.yticks(levels, [f"{_short(level)} ".rjust(_LABEL_WIDTH) for level in levels])
    step = _round_up(span / max(2, width // 12))
    times = [step * index for index in range(int(span / step + 1e-9) + 1)]
    plot.xticks(times, [f"{moment:g} s" if moment else "0" for moment in times])
    plot.scatter([0], [0], marker=" ")  # plotext draws no axes without data
    if shows_ceiling and ceiling:
        plot.plot([0, span], [ceiling / GIB] * 2, marker="┄", color=rgb(palette.muted))
    for curve in curves:
        for run in curve.runs:
            if any(point.rate > top * GIB / 100 for point in run):
                xs = [
                    run[0].end - run[0].seconds,
                    *(x.end - x.seconds / 2 for x in run),
                    run[-1].end,
                ]
                ys = [point.rate / GIB for point in (run[0], *run, run[-1])]
                xs = [min(max(x, 0), span) for x in xs]
                plot.plot(xs, ys, marker=curve.marker, color=rgb(curve.colour), fillx=curve.filled)
    lines = list(Text.from_ansi(plot.build(), style=palette.muted).split("\n"))[:height]
    return lines + [_ruler(each, span, width, palette) for each in marks]


def _ruler(marks: list[Mark], span: float, width: int, palette: Palette) -> Text:
    """A longer phase's name wins over a shorter one's."""
    room = width - _LABEL_WIDTH
    starts = [min(room - 1, round(mark.at / span * (room - 1))) for mark in marks]
    cells = [" "] * room
    for mark, start, end in zip(marks, starts, [*starts[1:], room], strict=False):
        label = f"│{mark.label}" if len(mark.label) < end - start or end - start > 3 else "│"
        if end > start:
            cells[start:end] = label[: end - start].ljust(end - start)
    return paint.line(" " * _LABEL_WIDTH, ("".join(cells), palette.text))


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 4, 5, 8, 10, 20) if unit * factor >= value)


def _short(value: float) -> str:
    return (
        f"{value:.0f}"
        if value >= 10 or not value
        else f"{value:.1f}"
        if value >= 1
        else f"{value:.2f}"
    )
