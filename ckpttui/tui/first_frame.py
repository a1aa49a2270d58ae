"""Draws the first list before Textual is imported, which takes longer than everything else.

It is the top of the main screen, from the same code. Keys that are typed meanwhile wait in the
terminal, and take effect when Textual reads them.
"""

import os
import shutil
import signal
import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text

from ckpttui.model import Snapshot
from ckpttui.settings.themes import Palette
from ckpttui.tui import arrangement, paint
from ckpttui.tui.plots.trends import Trends
from ckpttui.tui.table.layout import TableLayout
from ckpttui.tui.table.rows import CURSOR, GUTTER, room_for_cells
from ckpttui.tui.widgets import sharing

ALTERNATE_SCREEN = "\x1b[?1049h"
_BEGIN = f"{ALTERNATE_SCREEN}\x1b[?25l\x1b[?7l"  # with no cursor, and no wrapping
_END = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_STDIN = 0


class FirstFrame:
    """Holds the terminal from `show` until Textual takes it over, or until `close`."""

    def __init__(self) -> None:
        self._modes: list[Any] | None = None  # as they were found

    def show(self, snapshot: Snapshot, view: TableLayout, readonly: bool, palette: Palette) -> None:
        width, height = shutil.get_terminal_size()
        rows = [*_lines(snapshot, view, readonly, (width, height - 1), palette)][:height]
        rows += [(Text(), palette.background)] * (height - len(rows))
        colours = _colour_system()
        picture = "".join(
            f"\x1b[{y};1H{_escaped(line, width, Style(color=palette.text, bgcolor=back), colours)}"
            for y, (line, back) in enumerate(rows, start=1)
        )
        try:
            modes = termios.tcgetattr(_STDIN)
            termios.tcsetattr(_STDIN, termios.TCSANOW, _without_echo_or_signals(modes))
        except termios.error:
            return
        self._modes = modes
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # by way of `close`
        print(_BEGIN + picture, end="", flush=True)

    def hand_over(self) -> list[Any] | None:
        """Returns the modes that the terminal's new owner must restore, if anything was shown."""
        modes, self._modes = self._modes, None
        return modes

    def close(self) -> None:
        if modes := self.hand_over():
            print(_END, end="", flush=True)
            with suppress(termios.error):
                termios.tcsetattr(_STDIN, termios.TCSAFLUSH, modes)


def _lines(
    snapshot: Snapshot, view: TableLayout, readonly: bool, size: tuple[int, int], palette: Palette
) -> Iterator[tuple[Text, str]]:
    """Each line with its background."""
    trends = Trends()
    trends.remember(snapshot)
    parts = arrangement.arrange(snapshot, trends, readonly, size, palette)
    yield paint.line(" ", parts.host), palette.panel
    yield from ((paint.line(" ", x), palette.background) for x in (*parts.gpus, *parts.warnings))
    heading, rows = view.lay_out(snapshot, room_for_cells(size[0]), palette)
    titles = ((title, f"bold {style}") for title, style in heading)
    yield paint.line(" " * GUTTER, *titles), palette.panel
    details = view.preferences.details
    with_panes = parts.panes_fit(len(rows)) if details is None else details
    room = parts.lines_left - (parts.pane_lines(len(rows)) if with_panes else 0)
    # An early key acts on the selected row, so that must be the one that the screen will select.
    shared = sharing.first_selected(snapshot)
    selected = shared.id if shared else next((x.key for x in rows if x.key is not None), None)
    for row in rows[: max(0, room - 1)]:
        if row.key is not None and row.key == selected:
            cursor = (CURSOR.ljust(GUTTER), f"bold {palette.accent}")
            yield paint.line(cursor, *row.cells()), palette.selection
        else:
            yield paint.line(" " * GUTTER, *row.cells()), palette.background


def _escaped(line: Text, width: int, base: Style, colours: ColorSystem | None) -> str:
    line.truncate(max(1, width), overflow="ellipsis", pad=True)
    pieces = []
    for words, style in paint.pieces(line, base):
        codes = ["0"]
        if style.bold:
            codes.append("1")
        if style.reverse:
            codes.append("7")
        for colour, is_foreground in ((style.color, True), (style.bgcolor, False)):
            if colour and colours:
                codes += colour.downgrade(colours).get_ansi_codes(is_foreground)
        pieces.append(f"\x1b[{';'.join(codes)}m{words}")
    return "".join(pieces) + "\x1b[0m"


def _colour_system() -> ColorSystem | None:
    if os.environ.get("NO_COLOR"):
        return None
    if os.environ.get("COLORTERM", "").lower() in ("truecolor", "24bit"):
        return ColorSystem.TRUECOLOR
    has_256 = os.environ.get("TERM", "").endswith(("256color", "kitty"))
    return ColorSystem.EIGHT_BIT if has_256 else ColorSystem.STANDARD


def _without_echo_or_signals(modes: list[Any]) -> list[Any]:
    changed = list(modes)
    changed[tty.IFLAG] &= ~(termios.ICRNL | termios.IXON)
    changed[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
    return changed
