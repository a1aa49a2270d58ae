"""The main screen's picture: GPUs, processes, plot, detail and log."""

import textwrap
import time

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from ckpttui.measure.timeline import Timeline
from ckpttui.model import Process, Snapshot
from ckpttui.settings.config import Config
from ckpttui.tui import detail, paint, strip
from ckpttui.tui.base import Painted, palette_of
from ckpttui.tui.memory import Entry, ScreenMemory
from ckpttui.tui.plot import TransferPlot
from ckpttui.tui.rowlist import Cells, RowList
from ckpttui.tui.table_layout import TableLayout

_SHORT, _TALL = 20, 36


class Overview(Vertical):
    def __init__(self, config: Config, memory: ScreenMemory, readonly: bool) -> None:
        super().__init__()
        self.snapshot: Snapshot | None = None
        self.view = TableLayout(config.columns)
        self.table = RowList()
        self.plot = TransferPlot("Transfers are plotted here, whoever starts them.")
        self._memory, self._readonly = memory, readonly
        self._strip = strip.GpuStrip()
        self._host, self._gpus = Painted(classes="bar"), Painted(id="gpus", classes="lines")
        self._warnings = Painted(id="warnings")
        self._detail = Painted(id="detail", classes="pane lines")
        self._lower = Horizontal(self.plot, self._detail, id="lower")
        self._recent = Painted(id="log", classes="lines")

    def compose(self) -> ComposeResult:
        yield from (self._host, self._gpus, self._warnings, self.table, self._lower, self._recent)

    @property
    def selected(self) -> Process | None:
        processes = self.snapshot.processes if self.snapshot else ()
        return next((each for each in processes if each.id == self.table.selected), None)

    def receive(self, snapshot: Snapshot) -> None:
        first, self.snapshot = self.snapshot is None, snapshot
        self._strip.remember(snapshot)
        self.table.marked &= {process.id for process in snapshot.processes}
        self.redraw()
        if first:
            self.replot()

    def on_resize(self) -> None:
        self.redraw()
        self.call_after_refresh(self.redraw)  # by then the table knows its own width

    def on_row_list_moved(self) -> None:
        self._redraw_detail()
        if self._wanted_timeline() is not next(iter(self.plot.timelines), None):
            self.replot()

    def on_row_list_heading_clicked(self, event: RowList.HeadingClicked) -> None:
        if column := self.view.column_at(event.x):
            self.view.sort_on(column)
            self.redraw()

    def redraw(self) -> None:
        palette, snapshot = palette_of(self), self.snapshot
        width, height = self.size
        self.redraw_log()
        if snapshot is None:
            self._host.show(paint.line(("ckpttui", f"bold {palette.accent}"), "  looking…"))
            return
        self._host.show(strip.host_line(snapshot, self._readonly, palette))
        gpu_lines = self._strip.lines(snapshot, width - 2, 8 if height >= _TALL else 4, palette)
        self._gpus.styles.height = len(gpu_lines)
        self._gpus.show(paint.block(gpu_lines))
        warnings = snapshot.warnings if snapshot.processes else ()
        self._warnings.show(paint.block((f"! {each}", palette.locked) for each in warnings))
        self._gpus.display, self._warnings.display = bool(gpu_lines), bool(warnings)

        # The table gets the lines it needs, up to a share; the plot gets the rest.
        left = height - 1 - len(gpu_lines) - len(warnings) - self._log_lines()
        table_lines = min(max(len(snapshot.processes) + 2, 7), max(6, left // 2 - 1, left - 13))
        self._lower.display = height >= _SHORT - 1
        self._lower.styles.height = min(left - table_lines, 26)
        self._detail.display = width >= 70
        self._detail.styles.width = 44 if width >= 130 else 33
        self.table.show(
            *self.view.lay_out(snapshot, self.table.room, palette), self._why_empty(snapshot)
        )
        self._redraw_detail()

    def redraw_log(self) -> None:
        count = self._log_lines()
        self._recent.styles.height = count
        entries = list(self._memory.entries)[-count:]
        lines = [line for entry in entries for line in self.log_lines(entry, self.size.width - 2)]
        # A long entry is read from its start, at the cost of older ones.
        newest = self.log_lines(entries[-1], self.size.width - 2) if entries else []
        self._recent.show(paint.block(newest[:count] if len(newest) > count else lines[-count:]))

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
        if not (timeline := self._wanted_timeline()):
            return self.plot.plot([], [], simulated)
        steps = " and ".join(dict.fromkeys(leg.step for leg in timeline.legs if leg.copies))
        name = f"{', '.join(map(str, timeline.pids[:3]))} {steps or timeline.legs[-1].step}"
        name += ", boosted" * timeline.boosted + ", observed" * timeline.legs[0].started.observed
        return self.plot.plot([timeline], [name], simulated)

    def _wanted_timeline(self) -> Timeline | None:
        return self._memory.timeline_for(self.selected.pid if self.selected else None)

    def _log_lines(self) -> int:
        return 5 if self.size.height >= _TALL else 3 if self.size.height >= 23 else 2

    def _redraw_detail(self) -> None:
        process, snapshot = self.selected, self.snapshot
        self._detail.entitle(
            paint.line(f"{process.pid} {process.command[:200]}" if process else "process")
        )
        picture = Text()
        if process and snapshot:
            before, width = self._memory.before.get(process.id), self._detail.content_size.width
            picture = detail.describe(process, before, snapshot, width, palette_of(self))
        self._detail.show(picture)

    def _why_empty(self, snapshot: Snapshot) -> Cells:
        reasons = [*snapshot.warnings]
        if snapshot.processes:
            reasons = ["No process matches the filter. Esc clears it."]
        elif snapshot.gpus and not snapshot.gaps:
            reasons.append("No CUDA process is running. Start one, or try `ckpttui --demo`.")
        lines = (line for each in reasons for line in textwrap.wrap(each, max(10, self.table.room)))
        return tuple((line, palette_of(self).locked) for line in lines)
