"""The log file, where errors go in full. All of one user's ckpttui processes share it."""

import os
from contextlib import suppress
from pathlib import Path

from ckpttui.support import paths
from ckpttui.support.text import printable

_MAX_BYTES = 1 << 20
_MAX_ENTRY_LENGTH = 1 << 15
_FORMAT = "%(asctime)s %(process)d %(levelname)s %(message)s"


def path() -> Path:
    return paths.state_directory() / "ckpttui.log"


def write(message: str, error: BaseException | None = None) -> bool:
    """Add one entry, with the error's traceback. False if it could not be written."""
    try:
        # Imported here, because most commands log nothing and should not pay for it at start-up.
        import logging
        import traceback
        from logging.handlers import RotatingFileHandler

        class Handler(RotatingFileHandler):
            def _open(self):  # type: ignore[no-untyped-def]
                return os.fdopen(_open_privately(), "a", encoding="utf-8")

            def handleError(self, record: logging.LogRecord) -> None:
                raise OSError  # by default, a full disk would put a traceback on the screen

        details = "".join(traceback.format_exception(error)) if error else ""
        lines = [message[:_MAX_ENTRY_LENGTH], *details[-_MAX_ENTRY_LENGTH:].splitlines()]
        handler = Handler(path(), maxBytes=_MAX_BYTES, backupCount=1)
        try:
            handler.setFormatter(logging.Formatter(_FORMAT))
            logger = logging.Logger("ckpttui")
            logger.addHandler(handler)
            # Messages quote other processes, and the log is read on a terminal.
            logger.log(logging.ERROR if error else logging.INFO, "\n".join(map(printable, lines)))
        finally:
            handler.close()
    except OSError:
        return False
    return True


def unexpected(error: BaseException) -> str:
    """Log an error that ckpttui has no words for, and return what to tell the user."""
    logged = write("Unexpected error", error)
    return f"ckpttui failed: {error!r}. Please report it" + f", with {path()}" * logged


def open_for_output() -> int:
    """An fd for another process's stderr, so that even its crash is kept. Else /dev/null."""
    with suppress(OSError):
        if path().stat().st_size >= _MAX_BYTES:
            write("The log was full, so this one was started")
    try:
        return _open_privately()
    except OSError:
        return os.open(os.devnull, os.O_WRONLY)


def _open_privately() -> int:
    """Only for its owner, since it holds command lines, and never through a symlink."""
    path().parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path(), flags, 0o600)
