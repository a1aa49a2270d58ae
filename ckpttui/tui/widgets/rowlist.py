"""A scrolling list with a heading, whose selection follows its row's key."""

from collections.abc import Hashable, Sequence

from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ckpttui.tui import paint
from ckpttui.tui.base import in_order, palette_of
from ckpttui.tui.table.rows import CURSOR, GUTTER, Cells, Row
from ckpttui.tui.widgets.lines import strip_of


class RowList(ScrollView, can_focus=True):
    """Lighter than a DataTable: a refresh redraws only the visible lines that changed."""

    BINDINGS = in_order(
        ("up", "move(-1)"),
        ("down", "move(1)"),
        ("pageup", "page(-1)"),
        ("pagedown", "page(1)"),
        ("home", "move(-1000000)"),
        ("end", "move(1000000)"),
    )

    class Moved(Message):
        pass

    class HeadingClicked(Message):
        def __init__(self, x: int) -> None:
            super().__init__()
            self.x = x

    def __init__(self) -> None:
        super().__init__()
        self.rows: Sequence[Row] = ()
        self.marked: set[Hashable] = set()
        self._heading: Cells = ()
        self._when_empty: Cells = ()
        self._cursor = 0
        self._drawn: dict[int, Cells] = {}

    @property
    def selected(self) -> Hashable | None:
        return self.rows[self._cursor].key if self.rows else None

    def show(self, heading: Cells, rows: Sequence[Row], when_empty: Cells = ()) -> None:
        """`when_empty` is shown, a cell to a line, in place of no rows."""
        before, selected, cursor = self.rows, self.selected, self._cursor
        reshaped = (heading, when_empty, len(rows)) != (
            self._heading,
            self._when_empty,
            len(before),
        )
        self._heading, self.rows, self._when_empty = heading, rows, when_empty
        keys = [row.key for row in rows]
        kept = selected is not None and selected in keys
        self._cursor = keys.index(selected) if kept else self._nearest(cursor, 1)
        if reshaped or cursor != self._cursor:
            self.virtual_size = Size(0, len(rows) + 1)
            if cursor != self._cursor:
                self.call_after_refresh(self._reveal)
            self.refresh()
            return
        top = self.scroll_offset.y
        for index in range(top, min(len(rows), top + self.size.height)):
            if keys[index] != before[index].key or rows[index].cells() != self._drawn.get(index):
                self.refresh_line(index + 1)

    def select(self, key: Hashable) -> None:
        keys = [row.key for row in self.rows]
        if key in keys:
            self.action_move(keys.index(key) - self._cursor)

    def toggle_mark(self) -> None:
        if self.selected is not None:
            self.marked ^= {self.selected}
            self.refresh_line(self._cursor + 1)
            self.action_move(1)

    def action_move(self, by: int) -> None:
        self.refresh_line(self._cursor + 1)
        self._cursor = self._nearest(self._cursor + by, by)
        self.refresh_line(self._cursor + 1)
        self._reveal()
        self.post_message(self.Moved())

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(1, self.size.height - 2))

    def on_resize(self) -> None:
        self.call_after_refresh(self._reveal)

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            self.post_message(self.HeadingClicked(event.x - GUTTER))
        elif (index := self.scroll_offset.y + event.y - 1) < len(self.rows):
            self.action_move(index - self._cursor)

    def render_line(self, y: int) -> Strip:
        palette, style = palette_of(self), self.rich_style
        index = self.scroll_offset.y + y - 1
        text = Text()
        if y == 0:
            text = paint.line(" " * GUTTER, *self._heading)
            style += Style(bgcolor=palette.panel, bold=True)
        elif index < len(self.rows):
            row, chosen = self.rows[index], index == self._cursor
            gutter = (CURSOR if chosen else " ") + ("•" if row.key in self.marked else " ")
            self._drawn[index] = row.cells()
            text = paint.line((gutter, f"bold {palette.accent}"), *self._drawn[index])
            style += Style(bgcolor=palette.selection if chosen else None)
        elif not self.rows and 0 <= y - 2 < len(self._when_empty):
            text = paint.line(" " * GUTTER, self._when_empty[y - 2])
        text.rstrip()
        return strip_of(text, self.scrollable_content_region.width, style)

    def _nearest(self, index: int, direction: int) -> int:
        """The closest row that can be selected. A caption always has one right below it."""
        index = max(0, min(index, len(self.rows) - 1))
        if self.rows and self.rows[index].key is None:
            return index - 1 if direction < 0 and index else index + 1
        return index

    def _reveal(self) -> None:
        top, visible = self.scroll_offset.y, max(1, self.size.height - 1)
        captioned = 0 < self._cursor < len(self.rows) and self.rows[self._cursor - 1].key is None
        wanted = min(self._cursor - captioned, max(top, self._cursor - visible + 1))
        if wanted != top:
            self.scroll_to(y=wanted, animate=False, immediate=True)
