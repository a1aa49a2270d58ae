"""The main screen's picture: GPUs, processes, plot, detail and log."""

import textwrap
import time
from collections.abc import Hashable

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from ckpttui.model import Process, Snapshot
from ckpttui.settings.columns import COLUMNS
from ckpttui.settings.config import Config
from ckpttui.support import text
from ckpttui.support.command_line import shorten
from ckpttui.tui import advice, detail, paint, strip
from ckpttui.tui.base import Painted, palette_of
from ckpttui.tui.lines import Lines
from ckpttui.tui.memory import Entry, ScreenMemory, Tone
from ckpttui.tui.plot import TransferPlot
from ckpttui.tui.rowlist import Cells, RowList
from ckpttui.tui.table_layout import TableLayout, census
from ckpttui.tui.trend_plot import TrendPlot
from ckpttui.tui.trends import Trends

_SHORT, _TALL = 20, 36


def _clipped(entry: Entry, width: int) -> Entry:
    return entry._replace(words=text.clip(entry.words, max(10, width - len("00:00:00 "))))


class Overview(Vertical):
    def __init__(self, config: Config, memory: ScreenMemory, readonly: bool) -> None:
        super().__init__()
        self.snapshot: Snapshot | None = None
        self.view = TableLayout(config.columns)
        self.table = RowList()
        self.trends = Trends()
        self.plot, self._trend = TransferPlot(), TrendPlot(self.trends, config.refresh)
        self.plot.display = False
        self._most_rows = 0  # the panes do not move up and down as processes come and go
        self._memory, self._readonly = memory, readonly
        self._strip = strip.GpuStrip(self.trends)
        self._host, self._gpus = Lines(classes="bar"), Lines(id="gpus")
        self._warnings, self._status = Painted(id="warnings"), Lines(id="status")
        self._detail = Lines(id="detail", classes="pane")
        self._lower = Horizontal(self._trend, self.plot, self._detail, id="lower")
        self._recent = Lines(id="log")

    def compose(self) -> ComposeResult:
        yield from (self._host, self._gpus, self._warnings, self.table, self._status)
        yield from (self._lower, self._recent)

    @property
    def selected(self) -> Process | None:
        processes = self.snapshot.processes if self.snapshot else ()
        return next((each for each in processes if each.id == self.table.selected), None)

    @property
    def hidden_marks(self) -> set[Hashable]:
        return self.table.marked - {row.key for row in self.table.rows}

    def receive(self, snapshot: Snapshot) -> None:
        first, self.snapshot = self.snapshot is None, snapshot
        self.trends.remember(snapshot)
        self.table.marked &= {process.id for process in snapshot.processes}
        self.redraw()
        if first:
            self.replot()

    def on_resize(self) -> None:
        self.redraw()
        self.call_after_refresh(self.redraw)  # by then the table knows its own width

    def on_lines_resized(self) -> None:
        self._redraw_selected()

    def on_row_list_moved(self) -> None:
        if self._memory.result:
            self._memory.result = None
            self.replot()
        self._redraw_selected()

    def on_row_list_heading_clicked(self, event: RowList.HeadingClicked) -> None:
        if column := self.view.column_at(event.x):
            self.view.sort_on(column)
            self.redraw()

    def redraw(self) -> None:
        palette, snapshot = palette_of(self), self.snapshot
        width, height = self.size
        self.redraw_log()
        if snapshot is None:
            self._host.show([paint.line(("ckpttui", f"bold {palette.accent}"), "  looking…")])
            return
        self._host.show([strip.host_line(snapshot, self._readonly, width - 2, palette)])
        gpu_lines = self._strip.lines(snapshot, width - 2, 8 if height >= _TALL else 4, palette)
        self._gpus.styles.height = len(gpu_lines)
        self._gpus.show(gpu_lines)
        warnings = snapshot.warnings if snapshot.processes else ()
        self._warnings.show(paint.block((f"! {each}", palette.locked) for each in warnings))
        self._gpus.display, self._warnings.display = bool(gpu_lines), bool(warnings)

        # The table gets the lines it needs, up to a share; the plot gets the rest.
        left = height - 2 - len(gpu_lines) - len(warnings) - self._log_lines()
        self._most_rows = max(self._most_rows, len(snapshot.processes))
        rows = self._most_rows + (len(snapshot.gpus) + 1) * self.view.by_gpu
        table_lines = min(max(rows + 1, 6), max(5, left // 2 - 1, left - 9 - 5 * (height >= _TALL)))
        self._lower.display = height >= _SHORT - 1 and bool(snapshot.gpus or snapshot.processes)
        self._lower.styles.height = min(left - table_lines, 26)
        self._detail.display = width >= 70
        self._detail.styles.width = 44 if width >= 130 else 33 if width >= 100 else 28
        self.table.show(
            *self.view.lay_out(snapshot, self.table.room, palette), self._why_empty(snapshot)
        )
        self._redraw_selected()

    def redraw_log(self) -> None:
        count = self._log_lines()
        self._recent.styles.height = count
        width, entries = self.size.width - 2, list(self._memory.entries)[-2 * count :]
        # A result must stay in sight, so asides and older entries get one line at most.
        older = [each for each in entries[:-1] if count > 2 or each.tone is not Tone.QUIET]
        lines = [line for each in older for line in self.log_lines(_clipped(each, width), width)]
        for newest in entries[-1:]:
            shown = _clipped(newest, width) if newest.tone is Tone.QUIET else newest
            lines += self.log_lines(shown, width)[:count]
        self._recent.show(lines[-count:])

    def log_lines(self, entry: Entry, width: int) -> list[Text]:
        palette = palette_of(self)
        stamp = time.strftime("%H:%M:%S ", time.localtime(entry.at))
        parts = textwrap.wrap(entry.words, max(10, width - len(stamp)))
        return [
            paint.line(
                (" " * len(stamp) if index else stamp, palette.muted),
                (part, getattr(palette, entry.tone)),
            )
            for index, part in enumerate(parts)
        ]

    def replot(self) -> None:
        simulated = bool(self.snapshot and self.snapshot.simulated)
        timeline = self._memory.moving() or self._memory.result
        self.plot.display, self._trend.display = bool(timeline), not timeline
        if not timeline:
            return self._redraw_selected()
        steps = " and ".join(dict.fromkeys(leg.step for leg in timeline.legs if leg.copies))
        name = f"{', '.join(map(str, timeline.pids[:3]))} {steps or timeline.legs[-1].step}"
        name += ", boosted" * timeline.boosted + ", observed" * timeline.legs[0].started.observed
        return self.plot.plot([timeline], [name], simulated)

    def _log_lines(self) -> int:
        return 4 if self.size.height >= _TALL else 3 if self.size.height >= 28 else 2

    def _redraw_selected(self) -> None:
        if (snapshot := self.snapshot) is None:
            return
        process, width = self.selected, self._detail.content_size.width
        self._status.show([self._status_line(snapshot)])
        if self._trend.display:
            self._trend.plot(snapshot, process)
        title, lines = "process", []
        if process:
            title = f"{process.pid} {process.title or shorten(process.command, width - 10)}"
            before = self._memory.before.get(process.id)
            lines = detail.describe(process, before, snapshot, width, palette_of(self))
        self._detail.entitle(paint.line(title))
        self._detail.show(lines)

    def _status_line(self, snapshot: Snapshot) -> Text:
        palette = palette_of(self)
        parts = [(census(list(snapshot.processes)), palette.muted)] * bool(snapshot.processes)
        if self.view.query:
            shown = sum(row.key is not None for row in self.table.rows)
            parts = [(f"{shown} of {len(snapshot.processes)} shown", palette.muted)]
        if self.table.marked:
            parts.append((f"{len(self.table.marked)} marked", palette.accent))
        if hidden := self.hidden_marks:
            parts.append((f"{len(hidden)} of them hidden, and left alone", palette.locked))
        if mistake := self.view.found.mistake:
            parts = [(mistake, palette.danger)]
        elif doubt := self.view.found.doubt:
            parts.append((doubt, palette.locked))
        elif len(parts) == 1 and (idler := advice.most_worth_freezing(snapshot)):
            waste = f"{text.size(idler.gpu_bytes)} idle for {COLUMNS['idle'].cell(idler, snapshot)}"
            parts.append((f"{idler.pid} holds {waste}", palette.locked))
        return paint.line((" · ", palette.muted)).join(map(paint.line, parts))

    def _why_empty(self, snapshot: Snapshot) -> Cells:
        reasons = [*snapshot.warnings]
        if snapshot.processes:
            reasons = ["No process matches the filter. Esc clears it."]
        elif snapshot.gpus and not snapshot.gaps:
            reasons.append("No CUDA process is running. Start one, or try `ckpttui --demo`.")
        lines = (line for each in reasons for line in textwrap.wrap(each, max(10, self.table.room)))
        return tuple((line, palette_of(self).locked) for line in lines)
