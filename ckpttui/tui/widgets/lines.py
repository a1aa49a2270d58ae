"""A pane of lines that is cheap to keep up to date."""

from itertools import zip_longest

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from ckpttui.tui import paint


class Lines(Widget):
    """Shows what `paint` made, and paints again only the lines that differ. It does not wrap."""

    ALLOW_SELECT = False
    _lines: tuple[Text, ...] = ()
    _title: Text | None = None
    _width_and_style: tuple[int, Style] | None = None

    class Resized(Message):
        """Whoever fits the lines to the pane must make them again."""

        def can_replace(self, message: Message) -> bool:
            return isinstance(message, Lines.Resized)  # one layout resizes many panes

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

    def render_lines(self, crop: Region) -> list[Strip]:
        self._width_and_style = None
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        # Textual works these out from the whole tree of widgets, so once must do for all lines.
        self._width_and_style = self._width_and_style or (self.content_size.width, self.rich_style)
        line = self._lines[y] if y < len(self._lines) else Text()
        return strip_of(line, *self._width_and_style)


def strip_of(line: Text, width: int, base: Style) -> Strip:
    if line.cell_len > width:
        line = line.copy()
        line.truncate(max(1, width), overflow="ellipsis")
    segments = [Segment(words, style) for words, style in paint.pieces(line, base)]
    segments.append(Segment(" " * (width - line.cell_len), base))
    return Strip(segments, max(width, line.cell_len))
