"""The lines about `ckpttui share`: who has the GPU, who sleeps, who waits, and what was saved."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from ckpttui.model import Process, Snapshot, State, Step
from ckpttui.model.usage import UserUsage
from ckpttui.room import obstacles
from ckpttui.settings.themes import Palette
from ckpttui.support import labels, text
from ckpttui.support.command_line import short_name
from ckpttui.tui import paint

_LABEL_WIDTH, _MOST_NAMED = 8, 4
_NAME_WIDTHS = (30, 20, 12)


def lines(snapshot: Snapshot, width: int, most_waiters: int, palette: Palette) -> list[Text]:
    """Empty if nothing is shared. Otherwise always as many, so that the panes below hold still."""
    shared = [each for each in snapshot.processes if each.sharing]
    if not shared:
        return []
    room = width - _LABEL_WIDTH
    waiters = sorted((x for x in shared if x.waiting), key=lambda x: -(x.waiting_seconds or 0))
    more = len(waiters) - most_waiters
    rest = f" +{more} more" if more > 0 else ""
    told = [_waiter(each, snapshot, room - len(rest), palette) for each in waiters[:most_waiters]]
    if rest:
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

    def line(most: int, name_width: int) -> Text:
        def names(processes: list[Process]) -> str:
            if len(processes) > most:
                return text.counted(len(processes), "process")
            named = (_name(x, shared, name_width) + " (parked)" * x.parked for x in processes)
            return ", ".join(named) or "nobody"

        return paint.line(
            ("on the GPU: ", palette.muted),
            (names(running), palette.running),
            ("   asleep: ", palette.muted),
            (names(asleep), palette.frozen),
            (f", which frees {text.size(freed)}" if freed else ""),
        )

    counts = {len(each) for each in (running, asleep) if len(each) <= _MOST_NAMED}
    tries = (line(most, x) for most in sorted(counts, reverse=True) for x in _NAME_WIDTHS)
    return next((each for each in tries if each.cell_len <= width), None) or line(0, 0)


def _name(process: Process, among: Iterable[Process], width: int) -> str:
    """With its pid, if another has the same name."""
    name = short_name(process.title, process.command, width)
    twins = (x for x in among if x.id != process.id)
    is_unique = all(short_name(x.title, x.command, width) != name for x in twins)
    return name if is_unique else f"{name} [{process.pid}]"


def _waiter(process: Process, snapshot: Snapshot, width: int, palette: Palette) -> Text:
    seconds, style = process.waiting_seconds, f"bold {palette.locked}"
    is_returning = process.step in (Step.RESTORE, Step.UNPARK, Step.UNLOCK)
    why = obstacles.why_waiting(process, snapshot) or ""
    others = [x for x in snapshot.processes if x is not process and str(x.pid) in why]
    why = labels.without_labels(why, (label for each in others for label in each.labels))

    def line(name_width: int, need: str) -> Text:
        who = _name(process, snapshot.processes, name_width)
        who += "" if seconds is None else f" ({text.age(seconds)})"
        if is_returning and not process.helper.waiting_bytes:
            return paint.line((f"{who} is being thawed", style))
        names = {each.pid: _name(each, snapshot.processes, name_width) for each in others}
        reason = labels.with_names(why, names)
        return paint.line((who + need, style), f". {reason}" * bool(why))

    # The cause says more than the size does.
    needs = (f" needs {wanted(process)}", "") if why else (f" needs {wanted(process)}",)
    tries = [line(name_width, need) for need in needs for name_width in _NAME_WIDTHS]
    return next((each for each in tries if each.cell_len <= width), tries[len(_NAME_WIDTHS) - 1])
