"""The log file, where errors go in full. All of one user's ckpttui processes share it."""

import os
from contextlib import suppress
from pathlib import Path

from ckpttui import xdg

_MAX_BYTES = 1 << 20
_FORMAT = "%(asctime)s %(process)d %(levelname)s %(message)s"


def path() -> Path:
    return xdg.state_directory() / "ckpttui.log"


def write(message: str, error: BaseException | None = None) -> bool:
    """Add one entry, with the error's traceback. False if the file cannot be opened."""
    # Imported here, because most commands log nothing and should not pay for it at start-up.
    import logging
    from logging.handlers import RotatingFileHandler

    try:
        path().parent.mkdir(parents=True, exist_ok=True)
        handler = RotatingFileHandler(
            path(), maxBytes=_MAX_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace"
        )
    except OSError:
        return False
    logging.raiseExceptions = False  # a full disk must not put a traceback on the screen
    handler.setFormatter(logging.Formatter(_FORMAT))
    logger = logging.Logger("ckpttui")
    logger.addHandler(handler)
    logger.log(logging.ERROR if error else logging.INFO, "%s", message, exc_info=error)
    with suppress(OSError):
        os.chmod(path(), 0o600)  # it holds command lines
        handler.close()
    return True


def unexpected(error: BaseException) -> str:
    """Log an error that ckpttui has no words for, and return what to tell the user."""
    logged = write("Unexpected error", error)
    return f"ckpttui failed: {error!r}. Please report it" + f", with {path()}" * logged
