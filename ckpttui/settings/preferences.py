"""What the screen remembers from one run to the next. See docs/architecture.md for the format."""

from contextlib import suppress
from pathlib import Path

import msgspec

from ckpttui.settings.columns import COLUMNS
from ckpttui.support import files, paths
from ckpttui.support.py310 import StrEnum

VERSION = 1
_MAX_BYTES = 64 << 10


class Grouping(StrEnum):
    NONE = "none"
    GPU = "gpu"
    USER = "user"


class Preferences(msgspec.Struct):
    version: int = VERSION
    sort_by: str = "pid"
    reverse: bool = False
    grouping: Grouping = Grouping.NONE
    tree: bool = False
    driver_columns: bool = False
    details: bool | None = None  # with `None`, the panes show if the table can spare the room
    theme: str | None = None
    theme_in_config: str | None = None  # when `theme` was chosen

    def theme_over(self, configured: str) -> str:
        """The later choice counts, whether it was made on the screen or in the config."""
        return self.theme if self.theme and configured == self.theme_in_config else configured


class _Version(msgspec.Struct):
    version: int


class PreferenceFile:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or paths.state_directory() / "screen.json"

    def load(self) -> Preferences:
        """A file that is missing, damaged or from a later release gives the defaults."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            stored = msgspec.json.decode(files.read_json(self.path, _MAX_BYTES), type=Preferences)
            if stored.version == VERSION and stored.sort_by in COLUMNS:
                return stored
        return Preferences()

    def save(self, preferences: Preferences) -> None:
        """Leaves a later release's file as it is. Raises `OSError`."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            stored = msgspec.json.decode(files.read_json(self.path, _MAX_BYTES), type=_Version)
            if stored.version > VERSION:
                return
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        files.replace(self.path, msgspec.json.encode(preferences))
