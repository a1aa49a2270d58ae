"""A sharer's settings, which are read again when the config file changes."""

import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ckpttui.errors import CkpttuiError
from ckpttui.model import Selection
from ckpttui.settings.config import Config

# An editor may empty the file before it writes it, and an empty config has no exemptions.
_SETTLING_SECONDS = 0.5


class Settings(NamedTuple):
    selection: Selection
    config: Config
    warnings: tuple[str, ...] = ()  # about the parts of them that cannot work
    rejection: str | None = None  # why these are older than the config


class SettingsSource:
    def __init__(
        self,
        path: Path | None,
        load: Callable[[], Settings],
        load_first: Callable[[], Settings] | None = None,
    ) -> None:
        """Each loader raises `CkpttuiError` for a bad config, and so does this.

        `load_first` takes the place of `load` at the start, when there are no old settings to keep.
        """
        self._path, self._load = path, load
        self._stamp = self._read_stamp()
        self.current = (load_first or load)()

    @property
    def path(self) -> Path | None:
        """The config file, if there is one."""
        return self._path if self._stamp else None

    def reload(self) -> str | None:
        """Returns a line for the log if the file has changed. A bad one changes nothing."""
        stamp = self._read_stamp()
        if stamp == self._stamp or (stamp and abs(time.time() - stamp[1]) < _SETTLING_SECONDS):
            return None
        self._stamp = stamp
        if not stamp:
            self.current = self.current._replace(rejection=f"{self._path} has gone")
            return f"Keeping the old settings: {self._path} has gone"
        try:
            self.current = self._load()
        except CkpttuiError as error:
            self.current = self.current._replace(rejection=str(error))
            return f"Keeping the old settings. {error}"
        return f"Read {self._path} again"

    def _read_stamp(self) -> tuple[int, float] | None:
        """A pipe can be read only once, so it never has one."""
        try:
            found = os.stat(self._path or "")
        except OSError:
            return None
        return (found.st_ino, found.st_ctime) if stat.S_ISREG(found.st_mode) else None
