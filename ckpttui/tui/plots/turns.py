"""Who had a shared GPU when: a row for each process, on the plot's time axis. Pure."""

from itertools import groupby
from math import inf

from rich.text import Text

from ckpttui.model import Gpu, Process, Snapshot
from ckpttui.settings.themes import Palette
from ckpttui.tui import paint
from ckpttui.tui.plots.trends import TimeAxis

ON_THE_GPU, WAITING, AWAY = paint.METER, "░", "·"
Columns = list[float | None]


def takers(snapshot: Snapshot, gpu: Gpu, selected: Process | None, most: int) -> list[Process]:
    """Where not all fit: the selected one, the waiting, and those that had it last."""

    def rank(process: Process) -> tuple[bool, bool, float]:
        stays = process.sharing.stays if process.sharing else ()
        return process is selected, bool(process.waiting), stays[-1].ended or inf if stays else 0

    shared = (x for x in snapshot.processes if x.sharing and gpu in snapshot.gpus_of(x))
    return sorted(sorted(shared, key=rank, reverse=True)[:most], key=lambda each: each.pid)


def row(
    process: Process,
    held: Columns,
    waits: Columns,
    axis: TimeAxis,
    name_width: int,
    palette: Palette,
) -> Text:
    """`held` and `waits` are what the screen saw, and the sharer's turns fill in the rest.

    The sharer notes a turn's end only when the whole switch is over, so the screen knows better.
    """
    assert process.sharing
    cells = [" "] * axis.columns
    for stay in process.sharing.stays:
        last = min(axis.column(stay.ended or axis.now), axis.columns - 1)
        for x in range(max(0, axis.column(stay.began)), last + 1):
            cells[x] = ON_THE_GPU
    for x, (size, waited) in enumerate(zip(held, waits, strict=True)):
        if size is not None or waited:
            cells[x] = WAITING if waited else ON_THE_GPU if size else AWAY
    colours = {ON_THE_GPU: palette.running, WAITING: palette.locked}
    status = (
        "waiting" if process.waiting else "parked" if process.parked else process.sharing.status
    )
    return paint.line(
        f"{process.pid:<{name_width}}",
        (f"{status:>10} ", f"bold {paint.state_colour(process, palette)}"),
        *(("".join(run), colours.get(sign, palette.muted)) for sign, run in groupby(cells)),
    )
