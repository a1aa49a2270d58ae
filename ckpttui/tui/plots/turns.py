"""Who had a shared GPU when: a row for each process, on the plot's time axis. Pure."""

from collections.abc import Sequence
from math import inf

from rich.text import Text

from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.model.journal import Event, Place
from ckpttui.settings.themes import Palette
from ckpttui.support.command_line import short_name
from ckpttui.tui import paint
from ckpttui.tui.plots.trends import TimeAxis
from ckpttui.tui.timeline.signs import AWAKE, AWAY, WAITING, coloured

Columns = list[float | None]
# Where a column has several, the one that comes last here is shown.
_SIGNS = {Place.UNWATCHED: " ", Place.AWAY: AWAY, Place.AWAKE: AWAKE, Place.WAITING: WAITING}
_RANKS = "".join(_SIGNS.values())


def takers(snapshot: Snapshot, gpu: Gpu, selected: Process | None, most: int) -> list[Process]:
    """Where not all fit: the selected one, the waiting, and those that had it last."""

    def rank(process: Process) -> tuple[bool, bool, float]:
        stay = process.sharing and process.sharing.stay
        return process is selected, bool(process.waiting), stay.ended or inf if stay else 0

    shared = (x for x in snapshot.processes if x.sharing and gpu in snapshot.gpus_of(x))
    return sorted(sorted(shared, key=rank, reverse=True)[:most], key=lambda each: each.pid)


def signs(
    events: Sequence[Event], booted_at: float, held: Columns, waits: Columns, axis: TimeAxis
) -> list[str]:
    """The journal tells until its last event. From there on `held` and `waits` do.

    Those are what the screen saw, which is newer, and is all that is known of others' processes.
    """
    cells, last = [" "] * axis.columns, axis.columns - 1
    starts = [min(axis.column(each.at - booted_at), last) for each in events]
    for event, start, end in zip(events, starts, [*starts[1:], last], strict=False):
        for x in range(max(0, start), end + 1):
            cells[x] = max(cells[x], _SIGNS[event.place], key=_RANKS.index)
    for x in range(max(0, starts[-1] + 1) if starts else 0, axis.columns):
        if held[x] is not None or waits[x]:
            cells[x] = WAITING if waits[x] else AWAKE if held[x] else AWAY
    return cells


def row(process: Process, cells: list[str], name_width: int, palette: Palette) -> Text:
    assert process.sharing
    status = (
        "waiting" if process.waiting else "parked" if process.parked else process.sharing.status
    )
    return paint.line(
        paint.fitted(short_name(process.title, process.command, name_width), name_width),
        (f"{status:>10} ", f"bold {paint.state_colour(process, palette)}"),
        coloured(cells, palette),
    )
