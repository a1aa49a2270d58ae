"""Browses the user's past transitions. A marked one is overlaid with the selected one."""

from functools import partial

from textual.app import ComposeResult

from ckpttui.history import describe
from ckpttui.history.recording import Recording, Summary
from ckpttui.history.store import History
from ckpttui.measure.timeline import Timeline
from ckpttui.records.host import Host
from ckpttui.support.text import printable
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_background, in_order, palette_of
from ckpttui.tui.plots.plot import TransferPlot
from ckpttui.tui.screens.page import Page
from ckpttui.tui.screens.replay import ReplayScreen, accounts
from ckpttui.tui.table.rows import Cells, Row
from ckpttui.tui.widgets.rowlist import RowList


class HistoryScreen(Page):
    BINDINGS = in_order(
        ("space", "mark", "mark to compare"),
        ("enter", "replay", "replay"),
    )

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.shown: list[Recording] = []
        self._host, self._history = host, History(host)
        self._summaries: list[Summary] = []
        self._problems: list[str] = []
        self._list = RowList()

    def compose_body(self) -> ComposeResult:
        yield from (self._list, TransferPlot(), Painted(id="account"))

    def on_mount(self) -> None:
        in_background(self, self._history.summaries, self._listed, self._failed)

    def on_row_list_moved(self) -> None:
        names = self._wanted()
        in_background(
            self, lambda: list(map(self._history.load, names)), self._loaded, self._failed
        )

    def action_mark(self) -> None:
        self._list.marked &= {self._list.selected}
        self._list.refresh()
        self._list.toggle_mark()

    def action_replay(self) -> None:
        if self.shown:
            self.app.push_screen(ReplayScreen(self.shown))

    def redraw(self) -> None:
        palette = palette_of(self)
        skipped = f"; skipped: {self._problems[0]}" if self._problems else ""
        self.frame(f"History{skipped}", self._host.simulated)
        table = [describe.TITLES, *map(describe.row, self._summaries)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]

        def cells(row: tuple[str, ...], style: str = "") -> Cells:
            return tuple(
                (printable(x).ljust(width + 1), style) for x, width in zip(row, widths, strict=True)
            )

        rows = [Row(row[0], partial(cells, row)) for row in table[1:]]
        self._list.styles.height = max(3, min(len(rows) + 1, self.size.height // 5))
        empty = (("You have made no transition yet. For a sample: ckpttui replay boosted", ""),)
        self._list.show(cells(table[0], palette.muted), rows, empty)
        timelines = [Timeline.of(each.events) for each in self.shown]
        self.query_one(TransferPlot).plot(
            timelines, list(map(describe.name, self.shown)), self._host.simulated
        )
        self.query_one("#account", Painted).show(accounts(self.shown, palette))

    def _wanted(self) -> list[str]:
        return [str(key) for key in dict.fromkeys([*self._list.marked, self._list.selected]) if key]

    def _listed(self, found: tuple[list[Summary], list[str]]) -> None:
        self._summaries, self._problems = found
        self.redraw()
        self.on_row_list_moved()

    def _loaded(self, recordings: list[Recording]) -> None:
        if [each.id for each in recordings] == self._wanted():
            self.shown = recordings
            self.redraw()

    def _failed(self, error: str) -> None:
        self.shown = []
        self.redraw()
        self.query_one("#account", Painted).show(paint.line((error, palette_of(self).danger)))
