"""The lines about `ckpttui share`: who has the GPU, who sleeps, who waits, and what was saved."""

from collections.abc import Sequence

from rich.text import Text

from ckpttui.model import Process, Snapshot, State, Step
from ckpttui.model.usage import UserUsage
from ckpttui.room import obstacles
from ckpttui.settings.themes import Palette
from ckpttui.support import text
from ckpttui.tui import paint

_LABEL_WIDTH, _MOST_NAMED = 8, 4


def lines(snapshot: Snapshot, width: int, most_waiters: int, palette: Palette) -> list[Text]:
    """Empty if nothing is shared. Otherwise always as many, so that the panes below hold still."""
    shared = [each for each in snapshot.processes if each.sharing]
    if not shared:
        return []
    room = width - _LABEL_WIDTH
    waiters = sorted((x for x in shared if x.waiting), key=lambda x: -(x.waiting_seconds or 0))
    told = [_waiter(each, snapshot, room, palette) for each in waiters[:most_waiters]]
    if more := len(waiters) - len(told):
        rest = f" +{more} more"
        told[-1].truncate(max(1, room - len(rest)), overflow="ellipsis")
        told[-1] = paint.line(told[-1], (rest, f"bold {palette.locked}"))
    told = told or [paint.line(("nobody", palette.muted))]

    def labelled(label: str, content: Text) -> Text:
        return paint.line((f"{label:<{_LABEL_WIDTH}}", f"bold {palette.accent}"), content)

    freed = _totals(snapshot.usage) if snapshot.usage else "nothing yet"
    return [
        labelled("Shared", _holders(shared, room, palette)),
        *(labelled("" if index else "Waiting", each) for index, each in enumerate(told)),
        labelled("Freed", paint.line((freed, "" if snapshot.usage else palette.muted))),
        *[Text()] * (min(most_waiters, len(shared)) - len(told)),
    ]


def first_selected(snapshot: Snapshot) -> Process | None:
    """The screen opens on a shared process if there is one, and prefers one that is awake."""
    shared = (each for each in snapshot.processes if each.sharing)
    return min(shared, key=lambda each: each.is_asleep, default=None)


def wanted(process: Process) -> str:
    """What a waiting process waits for."""
    request = process.room_request
    if process.state is State.RUNNING and request:
        return "room to start" if request.bytes is None else f"{text.size(request.bytes)} more"
    size = (process.image_bytes or 0) + (request.bytes or 0 if request else 0)
    is_due = process.ledger.pending or process.is_asleep
    return text.size(size) if size and is_due else "a thaw"


def _totals(usage: Sequence[UserUsage]) -> str:
    sleeps, wakes = sum(each.sleeps for each in usage), sum(each.wakes for each in usage)
    words = f"{gib_hours(sum(each.freed_gib_hours for each in usage))} GiB-hours in 7 days"
    words += f": {text.counted(sleeps, 'sleep')}, {text.counted(wakes, 'wake')}"
    longest = max((each.wait_seconds_max or 0 for each in usage), default=0)
    return f"{words}, longest wait {text.duration(longest)}" if longest else words


def gib_hours(amount: float) -> str:
    return f"{amount:.{0 if amount >= 100 else 1 if amount >= 1 else 3}f}"


def _holders(shared: list[Process], width: int, palette: Palette) -> Text:
    """Names them where that fits, and counts them where it does not."""
    running = [x for x in shared if x.gpu_bytes and not (x.waiting or x.parked)]
    asleep = [each for each in shared if each.is_asleep and not each.waiting]
    freed = sum(each.image_bytes or 0 for each in asleep)

    def line(most: int) -> Text:
        def names(processes: list[Process]) -> str:
            if len(processes) > most:
                return text.counted(len(processes), "process")
            pids = (f"{x.pid} (parked)" if x.parked else str(x.pid) for x in processes)
            return ", ".join(pids) or "nobody"

        return paint.line(
            ("on the GPU: ", palette.muted),
            (names(running), palette.running),
            ("   asleep: ", palette.muted),
            (names(asleep), palette.frozen),
            (f", which frees {text.size(freed)}" if freed else ""),
        )

    fitting = (each for each in map(line, range(_MOST_NAMED, 0, -1)) if each.cell_len <= width)
    return next(fitting, None) or line(0)


def _waiter(process: Process, snapshot: Snapshot, width: int, palette: Palette) -> Text:
    seconds = process.waiting_seconds
    who = str(process.pid) if seconds is None else f"{process.pid} ({text.age(seconds)})"
    if (
        process.step in (Step.RESTORE, Step.UNPARK, Step.UNLOCK)
        and not process.helper.waiting_bytes
    ):
        return paint.line((f"{who} is being thawed", f"bold {palette.locked}"))
    need, why = f"{who} needs {wanted(process)}", obstacles.why_waiting(process, snapshot) or ""
    if len(f"{need}. {why}") > width:
        for other in snapshot.processes:
            titled = f"{other.pid} ({text.clip(other.title or '', 40)})"
            why = why.replace(other.label, str(other.pid)).replace(titled, str(other.pid))
    return paint.line((need, f"bold {palette.locked}"), (f". {why}" if why else ""))
