"""A pane of lines that is cheap to keep up to date."""

from itertools import zip_longest

from rich.text import Text
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget


class Lines(Widget):
    """Shows what `paint` made, and paints again only the lines that differ. It does not wrap."""

    ALLOW_SELECT = False
    _lines: tuple[Text, ...] = ()
    _title: Text | None = None

    class Resized(Message):
        """Whoever fits the lines to the pane must make them again."""

    def on_resize(self) -> None:
        self.post_message(self.Resized())

    def show(self, lines: list[Text]) -> None:
        before, self._lines = self._lines, tuple(lines)
        for y, (old, new) in enumerate(zip_longest(before, lines)):
            if old != new:
                self.refresh(Region(0, y, self.content_size.width, 1))

    def entitle(self, title: Text) -> None:
        if title != self._title:
            self._title = self.border_title = title

    def render(self) -> str:
        return ""  # or Textual would draw the widget's name under its lines

    def render_line(self, y: int) -> Strip:
        width, style = self.content_size.width, self.rich_style
        line = self._lines[y] if y < len(self._lines) else Text()
        if line.cell_len > width:
            line = line.copy()
            line.truncate(max(1, width), overflow="ellipsis")
        return (
            Strip(line.render(self.app.console)).apply_style(style).adjust_cell_length(width, style)
        )
