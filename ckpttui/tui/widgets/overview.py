"""The main screen's picture: GPUs, processes, plot, detail and log."""

import itertools
import textwrap
import time
from collections.abc import Hashable
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.message import Message

from ckpttui.model import Process, Snapshot
from ckpttui.model.events import Sample
from ckpttui.settings.columns import COLUMNS
from ckpttui.settings.config import Config
from ckpttui.settings.keys import key_name
from ckpttui.settings.preferences import Preferences
from ckpttui.support import moments, text
from ckpttui.support.command_line import short_name
from ckpttui.tui import advice, arrangement, paint
from ckpttui.tui.base import Painted, palette_of
from ckpttui.tui.memory import Entry, ScreenMemory, Tone
from ckpttui.tui.plots.plot import TransferPlot
from ckpttui.tui.plots.trend_plot import TrendPlot
from ckpttui.tui.plots.trends import Trends
from ckpttui.tui.table import owners
from ckpttui.tui.table.layout import TableLayout
from ckpttui.tui.table.rows import Cells, room_for_cells
from ckpttui.tui.table.totals import census
from ckpttui.tui.widgets import detail, sharing
from ckpttui.tui.widgets.lines import Lines
from ckpttui.tui.widgets.rowlist import RowList

_MOST_WAITERS_TRIED, _MOST_NAMED, _NAME_WIDTH = 8, 3, 16
_BAR_INTERVAL = 0.1  # during a transfer, between two drawings of the selected process's bar
if TYPE_CHECKING:
    from ckpttui.journal.feed import Recent

_NO_PROCESS = "No CUDA process is running. Start one, or try `ckpttui --demo`."


class Overview(Vertical):
    class PreferencesChanged(Message):
        pass

    def __init__(
        self, config: Config, memory: ScreenMemory, readonly: bool, preferences: Preferences
    ) -> None:
        super().__init__()
        self.snapshot: Snapshot | None = None
        self.view = TableLayout(config.columns, preferences)
        self.table = RowList()
        self.trends = Trends()
        self.plot, self._trend = TransferPlot(), TrendPlot(self.trends, config.refresh)
        self.plot.display = False
        self._most_rows, self._panes_fit, self._selected_drawn_at = 0, True, 0.0
        self._memory, self._readonly = memory, readonly
        self._thaw_key = None if readonly else key_name(config.keys["thaw"])
        self._host, self._gpus = Lines(classes="bar"), Lines(id="gpus")
        self._warnings, self._status = Painted(id="warnings"), Lines(id="status")
        self._sharing = Lines(id="sharing")
        self._detail = Lines(id="detail", classes="pane")
        self._lower = Horizontal(self._trend, self.plot, self._detail, id="lower")
        self._recent = Lines(id="log")

    def compose(self) -> ComposeResult:
        yield from (self._host, self._gpus, self._warnings, self.table, self._status)
        yield from (self._sharing, self._lower, self._recent)

    @property
    def selected(self) -> Process | None:
        processes = self.snapshot.processes if self.snapshot else ()
        return next((each for each in processes if each.id == self.table.selected), None)

    @property
    def selected_other(self) -> owners.OtherOwner | None:
        """The owner of the selected row, if that is not a CUDA process."""
        return next((x for x in self.view.others if owners.row_key(x) == self.table.selected), None)

    @property
    def hidden_marks(self) -> set[Hashable]:
        return self.table.marked - {row.key for row in self.table.rows}

    def receive(self, snapshot: Snapshot) -> None:
        first, self.snapshot = self.snapshot is None, snapshot
        self.trends.remember(snapshot)
        self.table.marked &= {process.id for process in snapshot.processes}
        self.redraw()
        if first:
            if chosen := sharing.first_selected(snapshot):
                self.table.select(chosen.id)
            self.replot()

    def receive_journal(self, recent: "Recent") -> None:
        self._memory.take_journal(recent.events)
        self._trend.journal = recent.by_pid
        self.redraw_log()
        self._redraw_selected()

    def receive_sample(self, sample: Sample) -> None:
        if process := self.snapshot and self.snapshot.process(sample.pid):
            self.trends.add_sample(sample, process.gpu_uuids)

    def on_resize(self) -> None:
        self.redraw()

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
            self.change_preferences()

    def redraw(self) -> None:
        palette, snapshot = palette_of(self), self.snapshot
        # The first list is drawn before the first layout, which leaves a line for the keys.
        size = self.size if self.size.area else self.app.size - (0, 1)
        width = size.width
        if snapshot is None:
            self._host.show([paint.line(("ckpttui", f"bold {palette.accent}"), "  looking…")])
            return
        parts = arrangement.arrange(snapshot, self.trends, self._readonly, size, palette)
        self._host.show([parts.host])
        for pane, lines in ((self._gpus, parts.gpus), (self._sharing, parts.sharing)):
            pane.display, pane.styles.height = bool(lines), len(lines)
            pane.show(lines)
        self._warnings.display = bool(parts.warnings)
        self._warnings.show(paint.block(parts.warnings))
        room = room_for_cells(width)
        heading, rows = self.view.lay_out(snapshot, room, palette)
        self.table.show(heading, rows, self._why_empty(snapshot, room))

        # The panes do not move up and down as a few processes come and go, or with a filter.
        count = max(len(rows), len(snapshot.processes))
        self._most_rows = max(self._most_rows, count) if 2 * count >= self._most_rows else count
        self._panes_fit = parts.panes_fit(self._most_rows)
        pane_lines, wanted = parts.pane_lines(self._most_rows), self.view.preferences.details
        if wanted is None:
            wanted = self._panes_fit or self.plot.display
        self._lower.display = bool(wanted and pane_lines and (snapshot.gpus or snapshot.processes))
        self._lower.styles.height = pane_lines
        self._detail.display = width >= 70
        self._detail.styles.width = 48 if width >= 130 else 40 if width >= 100 else 30
        self.redraw_log()
        self._redraw_selected()

    def change_preferences(self) -> None:
        """Call it after changing any of `view.preferences`."""
        self._most_rows = 0
        self.redraw()
        self.post_message(self.PreferencesChanged())

    def toggle_panes(self) -> None:
        """A choice that agrees with the room that there is leaves it to the room again."""
        wanted = not self._lower.display
        is_automatic = wanted == (self._panes_fit or self.plot.display)
        self.view.preferences.details = None if is_automatic else wanted
        self.change_preferences()

    def redraw_log(self) -> None:
        count = arrangement.log_lines(self.size.height)
        width, entries = self.size.width - 2, self._memory.log[-2 * count :]
        # A result must stay in sight, so asides and older entries get one line at most.
        older = [each for each in entries[:-1] if count > 2 or each.tone is not Tone.QUIET]
        lines = [line for each in older for line in self.log_lines(each, width, most=1)]
        for newest in entries[-1:]:
            lines += self.log_lines(newest, width, most=1 if newest.tone is Tone.QUIET else count)
        # Without the panes, the table gets the lines that the log does not use.
        self._recent.styles.height = count if self._lower.display else min(count, len(lines))
        self._recent.show(lines[-count:])

    def log_lines(self, entry: Entry, width: int, most: int | None = None) -> list[Text]:
        palette, stamp = palette_of(self), f"{moments.stamp(entry.at, time.time())} "
        room = max(10, width - len(stamp))
        parts = textwrap.wrap(text.clip(entry.text, room) if most == 1 else entry.text, room)[:most]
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
        if self.plot.display != bool(timeline):
            self.plot.display, self._trend.display = bool(timeline), not timeline
            self.redraw()  # a transfer is worth the room that the panes take
        if not timeline:
            return self._redraw_selected()
        if time.monotonic() > self._selected_drawn_at + _BAR_INTERVAL:
            self._redraw_selected()
        copies = [x for x in timeline.step_records if x.copies] or timeline.step_records[-1:]
        by_step: dict[str, list[str]] = {}
        for each in copies[:_MOST_NAMED]:
            by_step.setdefault(each.step, []).append(self._name_of(each.started.pid))
        name = ", ".join(f"{step} of {' and '.join(names)}" for step, names in by_step.items())
        name += (", boosted" if timeline.boosted else "") + (
            ", observed" if timeline.step_records[0].started.observed else ""
        )
        return self.plot.plot([timeline], [name], simulated)

    def _name_of(self, pid: int) -> str:
        process = self.snapshot.process(pid) if self.snapshot else None
        return short_name(process.title, process.command, _NAME_WIDTH) if process else str(pid)

    def _redraw_selected(self) -> None:
        self._selected_drawn_at = time.monotonic()
        if (snapshot := self.snapshot) is None:
            return
        self._status.show([self._status_line(snapshot)])
        process, other, size = self.selected, self.selected_other, self._detail.content_size
        if not (self._lower.display and self._lower.size.area):
            return
        if self._trend.display:
            self._trend.plot(snapshot, process, other)
        title, lines = "process", []
        if process:
            before = self._memory.before.get(process.id)
            steps = (each.latest_record(process.pid) for each in self._memory.running.values())
            step = next(filter(None, steps), None)
            lines = detail.describe(
                process, before, snapshot, size, palette_of(self), self._thaw_key, step
            )
        elif other:
            lines = detail.describe_other(other, snapshot, size.width, palette_of(self))
        if (shown := process or other) and shown.pid:
            room = size.width - len(f"{shown.pid} ") - 2
            fits = shown.title and len(shown.title) <= room
            name = shown.title if fits else short_name(shown.title, shown.command, room)
            title = f"{shown.pid} {name}"
        elif other:
            title = "other memory"
        self._detail.entitle(paint.line(title))
        self._detail.show(lines)

    def _status_line(self, snapshot: Snapshot) -> Text:
        palette = palette_of(self)
        parts = [(census(snapshot.processes), palette.muted)] if snapshot.processes else []
        if self.view.others and not snapshot.processes:
            parts = [(" ".join(snapshot.warnings) or _NO_PROCESS, palette.locked)]
        elif self.view.query:
            shown = sum(not isinstance(x, owners.OtherOwner) for x in self.view.found.processes)
            parts = [(f"{shown} of {len(snapshot.processes)} shown", palette.muted)]
        if self.table.marked:
            parts.append((f"{len(self.table.marked)} marked", palette.accent))
        if hidden := self.hidden_marks:
            parts.append((f"{len(hidden)} of them hidden, and left alone", palette.locked))
        if mistake := self.view.found.mistake:
            parts = [(mistake, palette.danger)]
        elif doubt := self.view.found.doubt:
            parts.append((doubt, palette.locked))
        elif len(parts) == 1 and (offer := self._offer_of_another_gpu(snapshot)):
            parts.append((offer, palette.locked))
        elif len(parts) == 1 and (idler := advice.most_worth_freezing(snapshot)):
            waste = f"{text.size(idler.gpu_bytes)} idle for {COLUMNS['idle'].cell(idler, snapshot)}"
            parts.append((f"{idler.pid} holds {waste}", palette.locked))
        if not self.view.found.mistake:
            parts.insert(1, self._sharer_words(snapshot))
        return paint.line((" · ", palette.muted)).join(map(paint.line, parts))

    def _sharer_words(self, snapshot: Snapshot) -> tuple[str, str]:
        palette, sharers = palette_of(self), snapshot.sharers
        if any(each.is_stopped for each in sharers):
            return "a sharer is stopped", palette.danger
        if len(sharers) > 1:
            return f"{len(sharers)} sharers run", palette.accent
        return ("a sharer runs", palette.accent) if sharers else ("no sharer", palette.muted)

    def _offer_of_another_gpu(self, snapshot: Snapshot) -> str | None:
        waiting = (each for each in snapshot.processes if advice.waits_for_thaw(each, snapshot))
        for process in itertools.islice(waiting, _MOST_WAITERS_TRIED):
            if move := advice.move_elsewhere(process, snapshot):
                name = short_name(process.title, process.command, 20)
                return f"{process.pid} {name} would fit on GPU {move.device_map[0][1]}"
        return None

    def _why_empty(self, snapshot: Snapshot, room: int) -> Cells:
        reasons = [*snapshot.warnings]
        if snapshot.processes or self.view.others:
            reasons = ["No process matches the filter. Esc clears it."]
        elif snapshot.gpus and not snapshot.read_failures:
            reasons.append(_NO_PROCESS)
        lines = (line for each in reasons for line in textwrap.wrap(each, max(10, room)))
        return tuple((line, palette_of(self).locked) for line in lines)
