"""A sharer's settings, which are read again when the config file changes."""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpttui.errors import BadSettings, CkpttuiError
from ckpttui.model import Selection
from ckpttui.settings.config import Config, default_path, default_paths

# An editor may empty the file before it writes it, and an empty config has no exemptions.
_SETTLING_SECONDS = 0.5


class Settings(NamedTuple):
    selection: Selection
    config: Config
    warnings: tuple[str, ...] = ()  # about the parts of them that cannot work
    rejection: str | None = None  # why these are older than the config


class ConfigFiles(NamedTuple):
    named: Path | None  # with none, the default files are read

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.named,) if self.named else default_paths()

    def find_main(self) -> Path:
        """The one whose [share] counts now."""
        return self.named or default_path()


class SettingsSource:
    def __init__(
        self,
        files: ConfigFiles | None,
        load: Callable[[], Settings],
        load_first: Callable[[], Settings] | None = None,
    ) -> None:
        """Each loader raises `CkpttuiError` for a bad config, and so does this.

        `load_first` takes the place of `load` at the start, when there are no old settings to keep.
        """
        self._files, self._load = files, load
        self._stamps = self._read_stamps()
        self.path = self._find_main()  # the config file that is in force, if there is one
        self.current = (load_first or load)()

    def reload(self) -> str | None:
        """Returns a line for the log if a file has changed. A bad one changes nothing."""
        stamps = self._read_stamps()
        written = [path for path, stamp in stamps.items() if stamp != self._stamps.get(path)]
        is_settling = any(abs(time.time() - stamps[x][1]) < _SETTLING_SECONDS for x in written)
        if stamps == self._stamps or is_settling:
            return None
        self._stamps = stamps
        try:
            if self.path and self.path not in stamps and not written:
                raise BadSettings(f"{self.path} has gone")
            self.current = self._load()
        except CkpttuiError as error:
            self.current = self.current._replace(rejection=str(error))
            return f"Keeping the old settings. {error}"
        self.path = self._find_main()
        return f"Read {' and '.join(map(str, stamps)) or 'the default settings'} again"

    def _find_main(self) -> Path | None:
        main = self._files.find_main() if self._files else None
        return main if main in self._stamps else None

    def _read_stamps(self) -> dict[Path, tuple[int, float]]:
        """Of the files that exist. A pipe can be read only once, so it never has one."""
        stamps = {}
        for path in self._files.paths if self._files else ():
            with suppress(OSError):
                if stat.S_ISREG((found := os.stat(path)).st_mode):
                    stamps[path] = found.st_ino, found.st_ctime
        return stamps
