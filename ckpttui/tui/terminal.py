"""Textual's terminal driver, changed to survive any input and to sleep while there is none."""

import codecs
import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from textual._xterm_parser import XTermParser
from textual.app import App
from textual.constants import ESCAPE_DELAY
from textual.drivers.linux_driver import LinuxDriver
from textual.events import Resize
from textual.message import Message

from ckpttui.tui.first_frame import ALTERNATE_SCREEN, FirstFrame

_READ_BYTES = 4096


class InputDecoder:
    """Turns a terminal's bytes into messages, and drops what makes no sense."""

    def __init__(self) -> None:
        self._text = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._parser = XTermParser()

    def feed(self, data: bytes) -> Iterator[Message]:
        # One character at a time, so that the keys after a bad sequence are kept.
        for character in self._text.decode(data):
            try:
                yield from self._parser.feed(character)
            except (ValueError, ArithmeticError, LookupError):
                self._parser = XTermParser()  # a parser that has raised is finished
        yield from self._parser.tick()


class _SelectableEvent(threading.Event):
    """An event that `select` can wait for beside the keyboard."""

    def __init__(self) -> None:
        super().__init__()
        self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def fileno(self) -> int:
        return self._fd

    def set(self) -> None:
        super().set()
        os.eventfd_write(self._fd, 1)

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._fd)
        super().clear()


class Terminal(LinuxDriver):
    def __init__(self, app: App[Any], **options: Any) -> None:
        super().__init__(app, **options)
        self.exit_event: _SelectableEvent = _SelectableEvent()
        self._is_on_alternate_screen = False
        self._typed_early = b""

    def start_application_mode(self) -> None:
        # Textual draws on stderr, which may be closed or redirected. Stdout is known to be a tty.
        self._file = open(1, "w", encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
        first_frame: FirstFrame | None = getattr(self._app, "first_frame", None)
        modes = first_frame.hand_over() if first_frame else None
        self._is_on_alternate_screen = modes is not None
        self._typed_early = first_frame.unanswered if first_frame and modes else b""
        super().start_application_mode()  # type: ignore[no-untyped-call]
        self._is_on_alternate_screen = False
        self.attrs_before = modes or self.attrs_before

    def write(self, data: str) -> None:
        # Entering that screen again would erase the first frame.
        if not (self._is_on_alternate_screen and data == ALTERNATE_SCREEN):
            super().write(data)

    def run_input_thread(self) -> None:
        decoder, data = InputDecoder(), b""
        while not self.exit_event.is_set():
            # Only the pause after it tells a lone Esc from the start of a sequence.
            early, self._typed_early = self._typed_early, b""
            data = early or self._read(timeout=ESCAPE_DELAY if data else None)
            for message in decoder.feed(data):
                # Only a terminal that has agreed to report its size this way is believed.
                if self._in_band_window_resize or not isinstance(message, Resize):
                    self.process_message(message)

    def _run_input_thread(self) -> None:
        try:
            self.run_input_thread()
        except Exception as error:
            self._app.call_later(self._app._handle_exception, error)

    def _read(self, timeout: float | None) -> bytes:
        if self.fileno not in select.select([self.fileno, self.exit_event], [], [], timeout)[0]:
            return b""
        with suppress(OSError):
            if data := os.read(self.fileno, _READ_BYTES):
                return data
        # The terminal has gone. The kernel says so itself only if it was the controlling one.
        signal.raise_signal(signal.SIGHUP)
        return b""
