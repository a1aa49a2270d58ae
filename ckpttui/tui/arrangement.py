"""What the main screen shows above and below the table, and how its lines are divided. Pure."""

from collections.abc import Mapping
from typing import NamedTuple

from rich.text import Text

from ckpttui.model import Snapshot
from ckpttui.settings.keys import NO_KEY, available, key_name
from ckpttui.settings.themes import Palette
from ckpttui.share import report
from ckpttui.tui import paint
from ckpttui.tui.plots.trends import Trends
from ckpttui.tui.widgets import sharing, strip

_TALL = 36
_LEAST_FOR_PANES, _USUAL_FOR_PANES, _MOST_FOR_PANES = 7, 9, 26
_LEAST_FOR_TABLE = 4
# The panes give way to the table, until it has this many lines with them.
_ENOUGH_FOR_TABLE = 12
# The commands in the line of keys. The later ones are left out where they do not fit.
_HINTED = (
    *("help", "quit", "freeze", "park", "thaw", "share", "set", "timeline", "filter", "swap"),
    *("users", "details", "history", "image", "group", "columns", "tree", "mark", "inspect", "log"),
)


class Arrangement(NamedTuple):
    host: Text
    gpus: list[Text]
    warnings: list[Text]
    sharing: list[Text]
    lines_left: int  # for the table and the panes

    def panes_fit(self, rows: int) -> bool:
        """Whether the table can spare the room for the plot and the details."""
        spare = self.lines_left - rows - 1
        return spare >= _LEAST_FOR_PANES or self.lines_left - _USUAL_FOR_PANES >= _ENOUGH_FOR_TABLE

    def pane_lines(self, rows: int) -> int:
        """The table gets the lines it needs, up to a share. With 0, there is no room for panes."""
        left = self.lines_left
        usual = _USUAL_FOR_PANES + max(0, min(5, left - 27))
        lines = max(usual, left - max(rows + 2, 6))
        if _LEAST_FOR_PANES <= left - rows - 1 < usual:
            lines = left - rows - 1  # a little less for the panes lets every row show
        lines = min(lines, left - _LEAST_FOR_TABLE, _MOST_FOR_PANES)
        return lines if lines >= _LEAST_FOR_PANES else 0


def arrange(
    snapshot: Snapshot, trends: Trends, readonly: bool, size: tuple[int, int], palette: Palette
) -> Arrangement:
    """`size` leaves out the line of keys at the bottom."""
    (width, height), tall = size, size[1] >= _TALL
    gpus = strip.gpu_lines(snapshot, trends, width - 2, 8 if tall else 4, palette)
    told = [*(snapshot.warnings if snapshot.processes else ()), *report.warnings(snapshot)]
    warnings = [paint.line((f"! {each}", palette.locked)) for each in told]
    shared = sharing.lines(snapshot, width - 3, 3 if tall else 1 + (height >= 30), palette)
    taken = 2 + len(gpus) + len(warnings) + len(shared) + log_lines(height)
    host = strip.host_line(snapshot, readonly, width - 2, palette)
    return Arrangement(host, gpus, warnings, shared, height - taken)


def key_hints(keys: Mapping[str, str], readonly: bool, width: int) -> list[tuple[str, str]]:
    """Each key with its command's name. Help and quit come last."""
    hints, left = [], width + 2
    for name in (x for x in _HINTED if x in available(readonly) and keys[x] != NO_KEY):
        if (left := left - len(f"{key_name(keys[name])} {name}  ")) >= 0:
            hints.append((key_name(keys[name]), name))
    return sorted(hints, key=lambda each: each[1] in ("help", "quit"))


def log_lines(height: int) -> int:
    return 4 if height >= _TALL else 3 if height >= 28 else 2
