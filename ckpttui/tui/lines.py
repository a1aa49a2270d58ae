"""A pane of lines that is cheap to keep up to date."""

import functools
from itertools import zip_longest

from rich.segment import Segment
from rich.style import Style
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
    _width_and_style: tuple[int, Style] | None = None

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

    def render_lines(self, crop: Region) -> list[Strip]:
        self._width_and_style = None
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        # Textual works these out from the whole tree of widgets, so once must do for all lines.
        self._width_and_style = self._width_and_style or (self.content_size.width, self.rich_style)
        line = self._lines[y] if y < len(self._lines) else Text()
        return strip_of(line, *self._width_and_style)


def strip_of(line: Text, width: int, base: Style) -> Strip:
    """For a line from `paint`, whose spans never overlap. Rich's own way takes twice as long."""
    if line.cell_len > width:
        line = line.copy()
        line.truncate(max(1, width), overflow="ellipsis")
    plain, done, segments = line.plain, 0, []
    for start, end, style in line.spans:
        if start > done:
            segments.append(Segment(plain[done:start], base))
        segments.append(Segment(plain[start:end], _over(base, style)))
        done = end
    segments.append(Segment(plain[done:] + " " * (width - line.cell_len), base))
    return Strip(segments, max(width, line.cell_len))


@functools.lru_cache(maxsize=512)
def _over(base: Style, style: Style | str) -> Style:
    return base + (Style.parse(style) if isinstance(style, str) else style)
