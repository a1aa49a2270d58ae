"""Each user's totals. Enter shows only that user's processes."""

from collections.abc import Callable
from functools import partial

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.screen import ModalScreen

from ckpttui.model import Snapshot
from ckpttui.settings.columns import NOTHING
from ckpttui.support import text
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_order, palette_of
from ckpttui.tui.table import owners, totals
from ckpttui.tui.table.rows import Cells, Row
from ckpttui.tui.widgets.rowlist import RowList
from ckpttui.tui.widgets.sharing import gib_hours

EVERYBODY = ""
_USER_WIDTH = 12
_TITLES = {"PROCESSES": 9, "GPU MEM": 10, "IDLE": 10, "OFF GPU": 10}
_SHARING_TITLES = {"FREED": 10, "MAX WAIT": 9}
_LEGEND = (
    "IDLE is the part of GPU MEM that has had no work for a minute or more.",
    "OFF GPU is what the user's frozen and parked processes have given back.",
)
_SHARING_LEGEND = "FREED (in GiB-hours) and MAX WAIT are from the last 7 days of sharing."


class UsersDialog(ModalScreen[str | None]):
    BINDINGS = in_order(("enter", "choose"), ("escape,q,u,f10", "dismiss(None)"))

    def __init__(self, latest: Callable[[], Snapshot | None], refresh: float) -> None:
        super().__init__()
        self._latest, self._refresh = latest, refresh
        self._list, self._below = RowList(), Painted(classes="keys")

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as box:
            box.border_title = paint.line("Users")
            yield from (self._list, self._below)

    def on_mount(self) -> None:
        self._redraw()
        self.set_interval(self._refresh, self._redraw)

    def action_choose(self) -> None:
        self.dismiss(str(self._list.selected or EVERYBODY))

    def _redraw(self) -> None:
        if not (snapshot := self._latest()):
            return
        palette = palette_of(self)
        titles = _TITLES | (_SHARING_TITLES if snapshot.usage else {})

        def cells(name: str, figures: list[str], style: str = "") -> Cells:
            shown = text.clip(text.printable(name), _USER_WIDTH).ljust(_USER_WIDTH)
            padded = (x.rjust(width) for x, width in zip(figures, titles.values(), strict=False))
            return ((shown + "".join(padded), style),)

        everybody = totals.add_up((*snapshot.processes, *owners.other_owners(snapshot)))
        rows = [Row(EVERYBODY, partial(cells, "All users", _figures(everybody), "bold"))]
        for user, now, usage in totals.by_user(snapshot):
            figures = _figures(now)
            if usage:
                wait = usage.wait_seconds_max
                figures.append(gib_hours(usage.freed_gib_hours))
                figures.append(NOTHING if wait is None else text.duration(wait))
            rows.append(Row(user, partial(cells, user, figures)))
        self._list.styles.height = min(len(rows) + 1, max(3, self.app.size.height - 10))
        self._list.show(cells("USER", list(titles), palette.muted), rows)
        legend = (*_LEGEND, _SHARING_LEGEND) if snapshot.usage else _LEGEND
        keys = paint.hints([("Enter", "show only this user"), ("Esc", "close")], palette)
        self._below.show(paint.block(["", *((each, palette.muted) for each in legend), keys]))


def _figures(added: totals.Totals) -> list[str]:
    sizes = (added.gpu_bytes, added.idle_bytes, added.away_bytes)
    return [str(added.processes), *(NOTHING if x == 0 else text.size(x) for x in sizes)]
