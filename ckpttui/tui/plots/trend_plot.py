"""The pane that plots the last minutes of the selected process and of its GPU."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from rich.text import Text
from textual.color import Color

from ckpttui.model import Gpu, Process, Snapshot, State
from ckpttui.model.journal import Event
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.support.command_line import short_name
from ckpttui.support.text import GIB, MIB
from ckpttui.tui import paint
from ckpttui.tui.base import palette_of
from ckpttui.tui.plots import chart, turns
from ckpttui.tui.plots.trends import KEPT_SECONDS, Change, TimeAxis, Trends
from ckpttui.tui.widgets.lines import Lines

_FIGURE_WIDTH = 11
_LEAST_COLUMNS, _LONGEST_NAME = 8, 16
_LEAST_RATE = GIB // 4  # at the top of a lane of traffic
_CHANGES = {State.CHECKPOINTED: "frozen", State.PARKED: "parked", State.RUNNING: "thawed"}
# A column's time grows in steps of this factor. It is rounded down, so that the plot is always
# full, and a flat line need not be painted again.
_GROWTH = 1.1
_SECONDS_OF_EARLIER_TURNS = 30
_TICK_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600)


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
        self._trends, self._gap = trends, 2 * refresh + 2
        self.journal: dict[int, list[Event]] = {}  # each shared process's last minutes, by pid

    def plot(self, snapshot: Snapshot, process: Process | None, other: Process | None) -> None:
        """For the `other` owner of some GPU memory, only its GPU is plotted."""
        palette, (width, height) = palette_of(self), self.content_size
        # Where a process's GPU is unknown, the title says which one is shown.
        owner = process or other
        gpu = next(iter(snapshot.gpus_of(owner) if owner else snapshot.gpus), None)
        most = min(_LONGEST_NAME, width // 3)
        shared = (short_name(x.title, x.command, most) for x in snapshot.processes if x.sharing)
        name_width = max([len("its GPU mem"), *(len(name) + 1 for name in shared)])
        columns = width - name_width - _FIGURE_WIDTH
        if columns < _LEAST_COLUMNS or height < 3 or not (gpu or process):
            return self.show([])
        takers = (
            turns.takers(snapshot, gpu, process, max(height - 4, 1) * 2 // 3 + 1) if gpu else []
        )
        takers = takers[: height - 3]
        booted_at = snapshot.taken_at - self._trends.now
        told = [x.at - booted_at for each in takers for x in self.journal.get(each.pid, ())]
        axis = self._axis(gpu.uuid if gpu else process and process.id, told, columns)
        names = [f"GPU {gpu.index}"] if gpu else []
        names += [short_name(process.title, process.command, width // 3)] if process else []
        span = ", over time" if axis.seconds else ", now"
        self.entitle(paint.line(" and ".join(names), (span, palette.muted)))
        with_a_row = {each.id for each in takers}
        changes = [
            each
            for each in self._trends.changes
            if (gpu and gpu.uuid in each.gpu_uuids) or (process and each.process == process.id)
            if each.process not in with_a_row
        ]
        room = height - 2 - len(takers)
        lanes = self._lanes(gpu, process, axis, room, palette)[:room]
        rows, spare = divmod(room, len(lanes))
        lines = [
            line
            for index, lane in enumerate(lanes)
            for line in _draw(lane, rows + (index < spare), name_width, palette)
        ]
        for taker in takers:
            readings = self._trends.readings[taker.id]
            held, waits = (axis.spread(readings, figure, self._gap) for figure in (3, 2))
            cells = turns.signs(self.journal.get(taker.pid, ()), booted_at, held, waits, axis)
            lines.append(turns.row(taker, cells, name_width, palette))
        margin = " " * (name_width + _FIGURE_WIDTH)
        lines.append(paint.line(margin, (_ticks(axis), palette.muted)))
        lines.append(paint.line(margin, (_marks(changes, axis), palette.frozen)))
        return self.show(lines)

    def _axis(self, key: object, turns_changed_at: list[float], columns: int) -> TimeAxis:
        """What is known fills the width, from the first moment to the last ten minutes."""
        now, readings = self._trends.now, self._trends.readings[key]
        known = now - readings[0].at if len(readings) > 1 else 0
        ages = (now - at for at in turns_changed_at)
        known = max([known, *(age for age in ages if age <= _SECONDS_OF_EARLIER_TURNS)])
        if known <= 0:
            return TimeAxis(now, columns, 0)
        steps = math.floor(math.log(known / (columns - 1), _GROWTH))
        return TimeAxis(now, columns, min(_GROWTH**steps, KEPT_SECONDS / columns))

    def _lanes(
        self, gpu: Gpu | None, process: Process | None, axis: TimeAxis, room: int, palette: Palette
    ) -> list[Lane]:
        def series(key: object, figure: int) -> tuple[list[float | None], float | None]:
            readings = self._trends.readings[key]
            return axis.spread(readings, figure, self._gap), readings[-1].figures[figure]

        lanes = []
        if gpu:
            used, load, out, back = (series(gpu.uuid, figure) for figure in range(4))
            out, back = (
                (self._trends.with_transfers(values, gpu, direction, axis), now)
                for direction, (values, now) in enumerate((out, back))
            )
            top = _top(out[0] + back[0], _LEAST_RATE)
            lanes += [
                Lane(
                    "GPU memory",
                    *used,
                    gpu.total_bytes or _top(used[0]),
                    text.size,
                    palette.to_host,
                ),
                Lane("GPU load", *load, 100, "{:.0f}%".format, None),
                Lane("↑ to host", *out, top, _rate, palette.to_host),
                Lane("↓ to GPU", *back, top, _rate, palette.to_gpu),
            ]
            if room == len(lanes) - 1:  # one direction alone would mislead, and the load is above
                del lanes[1]
        if process:
            held, anon, disk = (series(process.id, figure) for figure in (0, 1, 4))
            top = _top(held[0] + anon[0] + disk[0])  # one scale, so that a freeze shows as a move
            lanes += [
                Lane("its GPU mem", *held, top, text.size, palette.running),
                Lane("its RAM", *anon, top, text.size, palette.staging),
            ]
            if any(disk[0]):
                lanes.append(Lane("its disk", *disk, top, text.size, palette.frozen))
        return lanes


def _rate(bytes_per_second: float) -> str:
    return f"{bytes_per_second / GIB:.1f} GiB/s"


def _top(values: list[float | None], least: float = MIB) -> float:
    peak = max(least, *(each or 0 for each in values))
    unit = GIB if peak > 800 * MIB else MIB
    return chart.round_up(peak / unit) * unit


def _draw(lane: Lane, rows: int, name_width: int, palette: Palette) -> list[Text]:
    # A little is left free at the top to part the lanes, and a known zero is a thin line.
    scale = (rows - 0.25) / lane.top
    heights = [None if x is None else max(1 / 8, min(x, lane.top) * scale) for x in lane.values]
    now = text.UNKNOWN if lane.now is None else lane.words(lane.now)
    colour = lane.colour or paint.load_colour((lane.now or 0) / lane.top, palette)
    label_width = name_width + _FIGURE_WIDTH
    labels = [
        paint.line(
            f"{lane.name:<{name_width}}", (f"{now} ".rjust(_FIGURE_WIDTH), f"bold {colour}")
        ),
        paint.line((f"of {lane.words(lane.top)} ".rjust(label_width), palette.muted)),
    ]
    lines = []
    for y, row in enumerate(paint.area(heights, rows)):
        level = (rows - y) / rows
        shade = lane.colour or paint.load_colour(level - 0.5 / rows, palette)
        shade = _faded(shade, palette.background, 0.4 + 0.45 * level)
        lines.append(paint.line(labels[y] if y < 2 else " " * label_width, (row, shade)))
    return lines


@functools.lru_cache(maxsize=128)
def _faded(colour: str, background: str, strength: float) -> str:
    return Color.parse(background).blend(Color.parse(colour), strength).hex


def _ticks(axis: TimeAxis) -> str:
    step = next((x for x in _TICK_SECONDS if x >= 12 * axis.seconds), _TICK_SECONDS[-1])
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
        cells[x] = "↓" if change.state is State.RUNNING else "↑"
    for x, change in reversed(shown.items()):
        words = f" {change.name} {_CHANGES[change.state]} "
        for start in (x + 1, x - len(words)):
            if start >= 0 and cells[start : start + len(words)] == [" "] * len(words):
                cells[start : start + len(words)] = words
                break
    return "".join(cells)
