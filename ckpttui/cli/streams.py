"""Standard streams that never interrupt a command: closed, full, or unable to show Unicode."""

import io
import os
import select
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from ckpttui.support.text import ascii_only

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Destination(io.FileIO):
    """Remembers a failed write instead of raising it, which would abandon an action half-way."""

    error: OSError | None = None

    def write(self, data: "ReadableBuffer", /) -> int:
        while self.error is None:
            try:
                written: int | None = super().write(data)
            except OSError as error:
                self.error = error
            else:
                if written is not None:
                    return written
                select.select([], [self], [])  # the fd is non-blocking, and its reader is slow
        return memoryview(data).nbytes


class _Output(io.TextIOWrapper):
    def __init__(self, fd: int) -> None:
        self.destination = _Destination(fd, "w", closefd=False)
        buffer = io.BufferedWriter(self.destination)
        super().__init__(buffer, encoding="utf-8", errors="replace", line_buffering=True)

    def write(self, text: str, /) -> int:
        super().write(ascii_only(text) if Streams.ascii else text)
        return len(text)


class Streams:
    """Making one replaces `sys.stdin`, `sys.stdout` and `sys.stderr`."""

    ascii = False  # whether all text is written as its nearest ASCII

    def __init__(self) -> None:
        _fill_closed_fds()
        encoding = sys.stdout.encoding if sys.stdout else "utf-8"
        Streams.ascii = _asks_for_c_locale() or "utf" not in encoding.lower()
        self._output, self._errors = _Output(1), _Output(2)
        sys.stdin = open(0, errors="replace", closefd=False)  # noqa: SIM115
        sys.stdout, sys.stderr = self._output, self._errors

    def finish(self) -> OSError | None:
        """Flush, and return the error that cost standard output some of its text."""
        self._errors.flush()
        self._output.flush()
        return self._output.destination.error


def _fill_closed_fds() -> None:
    """Otherwise the next pipe or file would get such a number, and our messages would go into it.

    Standard output is opened for reading, so that writing a result to it still fails.
    """
    for fd, mode in enumerate((os.O_RDONLY, os.O_RDONLY, os.O_WRONLY)):
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, mode), True)


def _asks_for_c_locale() -> bool:
    """Python swaps that locale for a UTF-8 one, even in `os.environ`. /proc has what was asked."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        name = given.get(b"LC_ALL") or given.get(b"LC_CTYPE") or given.get(b"LANG")
        return name in (b"C", b"POSIX")
    return False
