"""Where a user's own files go."""

import os
import pwd
from contextlib import suppress
from pathlib import Path


def config_directory() -> Path:
    return _base("XDG_CONFIG_HOME", ".config") / "ckpttui"


def state_directory() -> Path:
    return _base("XDG_STATE_HOME", ".local/state") / "ckpttui"


def _base(variable: str, default: str) -> Path:
    chosen = Path(os.environ.get(variable, ""))
    return chosen if chosen.is_absolute() else _home() / default


def _home() -> Path:
    """Where sudo keeps the caller's HOME, root must not leave its files there."""
    home = os.environ.get("HOME", "")
    with suppress(OSError):
        if os.stat(home).st_uid == os.geteuid():
            return Path(home)
    with suppress(KeyError):
        return Path(pwd.getpwuid(os.geteuid()).pw_dir)
    return Path(home or "/")
