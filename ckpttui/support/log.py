"""Writes the log file, where errors go in full. All ckpttui processes of a user share it."""

import functools
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ckpttui.errors import CkpttuiError
from ckpttui.support import paths
from ckpttui.support.text import printable

if TYPE_CHECKING:
    from io import TextIOWrapper
    from logging import Logger

_MAX_BYTES = 1 << 20
_MAX_ENTRY_LENGTH = 1 << 15
_FORMAT = "%(asctime)s %(process)d %(levelname)s %(message)s"


def path() -> Path:
    return paths.state_directory() / "ckpttui.log"


def write(message: str, error: BaseException | None = None) -> bool:
    """Adds one entry, with the error's traceback. Returns whether it could be written."""
    try:
        import traceback

        details = "".join(traceback.format_exception(error)) if error else ""
        lines = [message[:_MAX_ENTRY_LENGTH], *details[-_MAX_ENTRY_LENGTH:].splitlines()]
        # Messages quote other processes, and the log is read on a terminal.
        (_logger().error if error else _logger().info)("\n".join(map(printable, lines)))
    except OSError:
        return False
    return True


def unexpected(error: BaseException) -> str:
    """Logs an error that ckpttui has no message for, and returns what to tell the user."""
    message = f"ckpttui failed: {error!r}. Please report it"
    return f"{message}, with {path()}" if write("Unexpected error", error) else message


def explain(error: Exception) -> str:
    """Returns what to tell the user. Only an unexpected error is also logged."""
    return str(error) if isinstance(error, CkpttuiError | OSError) else unexpected(error)


def open_for_output() -> int:
    """Opens the log as another process's stderr, to keep its crash. Falls back to /dev/null."""
    with suppress(OSError):
        if path().stat().st_size >= _MAX_BYTES:
            write("The log was full, so this one was started")
    try:
        return _open_privately()
    except OSError:
        return os.open(os.devnull, os.O_WRONLY)


@functools.cache
def _logger() -> "Logger":
    """Imports and sets up `logging` at the first entry, since most commands log nothing."""
    import logging
    from logging.handlers import RotatingFileHandler

    class SharedFileHandler(RotatingFileHandler):
        """Opens the file for each entry, because another process may have rotated it."""

        def emit(self, record: logging.LogRecord) -> None:
            self.baseFilename = str(path())
            try:
                super().emit(record)
            finally:
                self.close()

        def _open(self) -> "TextIOWrapper":
            return os.fdopen(_open_privately(), "a", encoding="utf-8")

        def handleError(self, record: logging.LogRecord) -> None:
            raise OSError  # By default, a full disk would put a traceback on the screen.

    handler = SharedFileHandler(path(), maxBytes=_MAX_BYTES, backupCount=1, delay=True)
    handler.setFormatter(logging.Formatter(_FORMAT))
    # The logger is not registered by name, so that a program that uses the API cannot redirect it.
    logger = logging.Logger("ckpttui")
    logger.addHandler(handler)
    return logger


def _open_privately() -> int:
    """Opens the log for its owner alone, as it holds command lines, and never through a symlink."""
    path().parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path(), flags, 0o600)
