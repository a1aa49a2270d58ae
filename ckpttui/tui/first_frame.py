"""Draws the first list before Textual is imported, which takes longer than everything else.

It is the top of the main screen, from the same code. Meanwhile it answers the keys that need no
more than that: help, quit, and those that move the cursor. Any other key, and all that follow it,
are kept until Textual reads them.
"""

import os
import select
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text

from ckpttui.model import Snapshot
from ckpttui.settings.keys import function_keys
from ckpttui.settings.themes import Palette
from ckpttui.tui import arrangement, paint
from ckpttui.tui.help_pages import help_page
from ckpttui.tui.plots.trends import Trends
from ckpttui.tui.table.layout import TableLayout
from ckpttui.tui.table.rows import CURSOR, GUTTER, Row, room_for_cells
from ckpttui.tui.widgets import sharing

ALTERNATE_SCREEN = "\x1b[?1049h"
_BEGIN = f"{ALTERNATE_SCREEN}\x1b[?25l\x1b[?7l"  # with no cursor, and no wrapping
_END = "\x1b[0m\x1b[?7h\x1b[?25h\x1b[?1049l"
_STDIN, _READ_BYTES = 0, 4096
_DIALOG_WIDTH, _DIALOG_SHARE = 78, 0.92
# A lone Esc is not among them, since only a pause tells it from the start of a sequence.
_NAMED_KEYS = {
    b"\x1b[A": "up",
    b"\x1b[B": "down",
    b"\x1bOA": "up",
    b"\x1bOB": "down",
    b"\x1b[H": "home",
    b"\x1b[F": "end",
    b"\x1b[1~": "home",
    b"\x1b[4~": "end",
    b"\x1bOP": "f1",
    b"\x1b[21~": "f10",
    b"\r": "enter",
    b" ": "space",
}
_MOVES = {"up": -1, "down": 1, "home": -sys.maxsize, "end": sys.maxsize}
HELP_CLOSERS = ("escape", "enter", "q", "?", "f1", "f10")


class FirstFrame:
    """Holds the terminal from `show` until Textual takes it over, or until `close`."""

    def __init__(self, keys: Mapping[str, str], readonly: bool, palette: Palette) -> None:
        # Once it has handed the terminal over, the screen goes on from these three.
        self.selected: Hashable | None = None
        self.shows_help = False
        self.unanswered = b""
        self._keys, self._readonly, self._palette = keys, readonly, palette
        self._modes: list[Any] | None = None  # as they were found
        self._size, self._colours = shutil.get_terminal_size(), _colour_system()
        self._top: list[tuple[Text, str]] = []  # each line with its background
        self._rows: Sequence[Row] = ()
        self._shown_rows = 0
        self._stop_listening: Callable[[], None] = lambda: None

    def show(self, snapshot: Snapshot, view: TableLayout) -> None:
        self._lay_out(snapshot, view)
        picture = self._list()
        try:
            modes = termios.tcgetattr(_STDIN)
            termios.tcsetattr(_STDIN, termios.TCSANOW, _without_echo_or_signals(modes))
        except termios.error:
            return
        self._modes = modes
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # by way of `close`
        print(_BEGIN + picture, end="", flush=True)
        with suppress(OSError, RuntimeError):  # with no fd or thread to spare, all keys wait
            self._listen()

    def hand_over(self) -> list[Any] | None:
        """Returns the modes that the terminal's new owner must restore, if anything was shown."""
        stop, self._stop_listening = self._stop_listening, lambda: None
        stop()
        modes, self._modes = self._modes, None
        return modes

    def close(self) -> None:
        if modes := self.hand_over():
            print(_END, end="", flush=True)
            with suppress(termios.error):
                termios.tcsetattr(_STDIN, termios.TCSAFLUSH, modes)

    def _listen(self) -> None:
        def answer_keys() -> None:
            with suppress(OSError):  # Textual finds out for itself that the terminal has gone
                while stopped not in select.select([_STDIN, stopped], [], [])[0]:
                    if not (typed := os.read(_STDIN, _READ_BYTES)):
                        return
                    self.unanswered = typed
                    while self.unanswered:
                        if not self._answer_one():
                            return

        def stop() -> None:
            os.eventfd_write(stopped, 1)
            thread.join()
            os.close(stopped)

        stopped = os.eventfd(0, os.EFD_CLOEXEC)
        thread = threading.Thread(target=answer_keys, daemon=True)
        thread.start()
        self._stop_listening = stop

    def _answer_one(self) -> bool:
        """Takes the first of the unanswered keys. Returns whether to go on with the next."""
        typed = self.unanswered
        code = next((each for each in _NAMED_KEYS if typed.startswith(each)), typed[:1])
        key = _NAMED_KEYS.get(code) or code.decode("ascii", "replace")
        commands = (x for x in self._keys if key in (self._keys[x], *function_keys(x, self._keys)))
        command = next(commands, None)
        if self.shows_help:
            if key not in HELP_CLOSERS:
                return False
            self.shows_help = False
        elif command == "help":
            self.shows_help = True
        elif command == "quit":
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            return False
        elif command or not self._move(key):
            return False
        self.unanswered = typed[len(code) :]
        print(self._help() if self.shows_help else self._list(), end="", flush=True)
        return True

    def _move(self, key: str) -> bool:
        """It does not scroll."""
        keys = [row.key for row in self._rows if row.key is not None]
        if key not in _MOVES or self.selected not in keys:
            return False
        wanted = keys[max(0, min(keys.index(self.selected) + _MOVES[key], len(keys) - 1))]
        is_shown = any(row.key == wanted for row in self._rows[: self._shown_rows])
        self.selected = wanted if is_shown else self.selected
        return is_shown

    def _lay_out(self, snapshot: Snapshot, view: TableLayout) -> None:
        (width, height), palette, trends = self._size, self._palette, Trends()
        trends.remember(snapshot)
        parts = arrangement.arrange(snapshot, trends, self._readonly, (width, height - 1), palette)
        heading, rows = view.lay_out(snapshot, room_for_cells(width), palette)
        titles = ((title, f"bold {style}") for title, style in heading)
        self._top = [
            (paint.line(" ", parts.host), palette.panel),
            *((paint.line(" ", x), palette.background) for x in (*parts.gpus, *parts.warnings)),
            (paint.line(" " * GUTTER, *titles), palette.panel),
        ]
        details = view.preferences.details
        with_panes = parts.panes_fit(len(rows)) if details is None else details
        room = parts.lines_left - (parts.pane_lines(len(rows)) if with_panes else 0)
        self._rows, self._shown_rows = rows, max(0, room - 1)
        shared = sharing.first_selected(snapshot)
        keys = (row.key for row in rows if row.key is not None)
        self.selected = shared.id if shared else next(keys, None)

    def _list(self) -> str:
        lines, palette, (width, height) = list(self._top), self._palette, self._size
        for row in self._rows[: self._shown_rows]:
            is_selected = row.key is not None and row.key == self.selected
            gutter = ((CURSOR * is_selected).ljust(GUTTER), f"bold {palette.accent}")
            back = palette.selection if is_selected else palette.background
            lines.append((paint.line(gutter, *row.cells()), back))
        lines += [(Text(), palette.background)] * (height - len(lines))
        return self._placed(lines[:height], 0, 0, width)

    def _help(self) -> str:
        """Where style.tcss puts a dialog."""
        palette, (columns, rows) = self._palette, self._size
        page = help_page(0, self._keys, self._readonly, palette)
        width = max(8, min(_DIALOG_WIDTH, columns))
        body = [*page.body[: max(0, int(rows * _DIALOG_SHARE) - 3)], page.hints]
        for line in body:
            line.truncate(width - 4, overflow="ellipsis", pad=True)
        rule = "─" * (width - 6 - page.tabs.cell_len)
        lines = [
            paint.line(("╭─ ", palette.accent), page.tabs, (f" {rule}─╮", palette.accent)),
            *(paint.line(("│ ", palette.accent), x, (" │", palette.accent)) for x in body),
            paint.line((f"╰{'─' * (width - 2)}╯", palette.accent)),
        ]
        x, y = max(0, columns - width) // 2, max(0, rows - len(lines)) // 2
        return self._placed([(each, palette.background) for each in lines], x, y, width)

    def _placed(self, lines: list[tuple[Text, str]], x: int, y: int, width: int) -> str:
        return "".join(
            f"\x1b[{y + index};{x + 1}H"
            + _escaped(line, width, Style(color=self._palette.text, bgcolor=back), self._colours)
            for index, (line, back) in enumerate(lines, start=1)
        )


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
