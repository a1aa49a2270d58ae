"""The pane that plots the last minutes of the selected process and of its GPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from rich.text import Text
from textual.color import Color

from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.text import GIB, MIB
from ckpttui.tui import chart, paint, turns
from ckpttui.tui.base import palette_of
from ckpttui.tui.lines import Lines
from ckpttui.tui.trends import KEPT_SECONDS, Change, TimeAxis, Trends

_LABEL_WIDTH = 19
_COLUMN_SECONDS = (0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 10, 20)
_TICK_SECONDS = (10, 30, 60, 120, 300, 600)


class Lane(NamedTuple):
    name: str
    values: list[float | None]  # one for each column
    now: float | None
    top: float
    words: Callable[[float], str]
    colour: str | None  # with none, it is coloured by load


class TrendPlot(Lines):
    def __init__(self, trends: Trends, refresh: float) -> None:
        super().__init__(classes="pane")
        self._trends, self._refresh, self._gap = trends, refresh, 2 * refresh + 2

    def plot(self, snapshot: Snapshot, process: Process | None) -> None:
        palette, (width, height) = palette_of(self), self.content_size
        # Where a process's GPU is unknown, the title says which one is shown.
        gpu = next(iter(snapshot.gpus_of(process) if process else snapshot.gpus), None)
        if width < 2 * _LABEL_WIDTH - 8 or height < 3 or not (gpu or process):
            return self.show([])
        axis = self._axis(gpu.uuid if gpu else process and process.id, width - _LABEL_WIDTH)
        names = [f"GPU {gpu.index}"] if gpu else []
        names += [str(process.pid)] if process else []
        takers = turns.takers(snapshot, gpu, process, (height - 2) // 2) if gpu else []
        what = ", recent history" + " and turns" * bool(takers)
        self.entitle(paint.line(" and ".join(names), (what, palette.muted)))
        room = height - 2 - len(takers)
        lanes = self._lanes(gpu, process, axis, palette)[:room]
        rows, spare = divmod(room, len(lanes))
        lines = [
            line
            for index, lane in enumerate(lanes)
            for line in _draw(lane, rows + (index < spare), palette)
        ]
        for taker in takers:
            readings = self._trends.readings[taker.id]
            held, waits = (axis.spread(readings, figure, self._gap) for figure in (0, 2))
            lines.append(turns.row(taker, held, waits, axis, palette))
        with_a_row = {each.id for each in takers}
        changes = [
            each
            for each in self._trends.changes
            if (gpu and gpu.uuid in each.gpu_uuids) or (process and each.process == process.id)
            if each.process not in with_a_row
        ]
        margin = " " * _LABEL_WIDTH
        lines.append(paint.line(margin, (_ticks(axis), palette.muted)))
        lines.append(paint.line(margin, (_marks(changes, axis), palette.frozen)))
        return self.show(lines)

    def _axis(self, key: object, columns: int) -> TimeAxis:
        """It starts fine, and grows coarser as there is more to show."""
        now = self._trends.now
        seen = min(now - self._trends.readings[key][0].at, KEPT_SECONDS / 2)
        fitting = (each for each in _COLUMN_SECONDS if each >= max(self._refresh, seen / columns))
        return TimeAxis(now, columns, next(fitting, _COLUMN_SECONDS[-1]))

    def _lanes(
        self, gpu: Gpu | None, process: Process | None, axis: TimeAxis, palette: Palette
    ) -> list[Lane]:
        def series(key: object, figure: int) -> tuple[list[float | None], float | None]:
            readings = self._trends.readings[key]
            return axis.spread(readings, figure, self._gap), readings[-1].figures[figure]

        lanes = []
        if gpu:
            used, load, link = (series(gpu.uuid, figure) for figure in range(3))
            lanes += [
                Lane("memory", *used, gpu.total_bytes or _top(used[0]), text.size, palette.to_host),
                Lane("load", *load, 100, "{:.0f}%".format, None),
                Lane("PCIe", *link, _top(link[0], GIB), text.rate, palette.locked),
            ]
        if process:
            held, anon = (series(process.id, figure) for figure in range(2))
            top = _top(held[0] + anon[0])  # one scale, so that a freeze shows as a move
            lanes += [
                Lane("it holds", *held, top, text.size, palette.running),
                Lane("RssAnon", *anon, top, text.size, palette.staging),
            ]
        return lanes


def _top(values: list[float | None], least: float = MIB) -> float:
    peak = max(least, *(each or 0 for each in values))
    unit = GIB if peak > 800 * MIB else MIB
    return chart.round_up(peak / unit) * unit


def _draw(lane: Lane, rows: int, palette: Palette) -> list[Text]:
    # A little is left free at the top to part the lanes, and a known zero is a thin line.
    scale = (rows - 0.25) / lane.top
    heights = [None if x is None else max(1 / 8, min(x, lane.top) * scale) for x in lane.values]
    now = text.UNKNOWN if lane.now is None else lane.words(lane.now)
    colour = lane.colour or paint.load_colour((lane.now or 0) / lane.top, palette)
    labels = [
        paint.line(f"{lane.name:<8}", (f"{now:>10} ", f"bold {colour}")),
        paint.line((f"of {lane.words(lane.top)} ".rjust(_LABEL_WIDTH), palette.muted)),
    ]
    lines = []
    for y, row in enumerate(chart.area(heights, rows)):
        level = (rows - y) / rows
        shade = lane.colour or paint.load_colour(level - 0.5 / rows, palette)
        shade = _faded(shade, palette.background, 0.4 + 0.45 * level)
        lines.append(paint.line(labels[y] if y < 2 else " " * _LABEL_WIDTH, (row, shade)))
    return lines


@functools.lru_cache(maxsize=128)
def _faded(colour: str, background: str, strength: float) -> str:
    return Color.parse(background).blend(Color.parse(colour), strength).hex


def _ticks(axis: TimeAxis) -> str:
    step = next(each for each in _TICK_SECONDS if each >= 12 * axis.seconds)
    placed = [(axis.columns - 4, "now│")]
    for ago in range(step, int(axis.columns * axis.seconds), step):
        minutes, seconds = divmod(ago, 60)
        placed.append((axis.columns - 1 - int(ago / axis.seconds), f"│-{minutes}:{seconds:02}"))
    return chart.labels(placed, axis.columns)


def _marks(changes: list[Change], axis: TimeAxis) -> str:
    """An arrow for every change, and words beside those that have room, the newest first."""
    shown = {axis.column(each.at): each for each in changes if axis.column(each.at) >= 0}
    cells = [" "] * axis.columns
    for x, change in shown.items():
        cells[x] = "↑" if change.frozen else "↓"
    for x, change in reversed(shown.items()):
        words = f" {change.process.pid} {'frozen' if change.frozen else 'thawed'} "
        for start in (x + 1, x - len(words)):
            if start >= 0 and cells[start : start + len(words)] == [" "] * len(words):
                cells[start : start + len(words)] = words
                break
    return "".join(cells)
