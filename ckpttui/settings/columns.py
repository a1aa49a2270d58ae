"""The process table's columns as plain text, for the screen and for `list`."""

from collections.abc import Callable
from typing import NamedTuple

from ckpttui.model import AWAY, Goal, Process, Snapshot, State, Step, WakeRule, waits
from ckpttui.support import text
from ckpttui.support.command_line import one_line

NOTHING = "-"
_STATE_MARKS = {
    State.RUNNING: "●",
    State.LOCKED: "◆",
    State.CHECKPOINTED: "○",
    State.PARKED: "◔",
    State.FAILED: "✗",
}


class Column(NamedTuple):
    title: str
    cell: Callable[[Process, Snapshot], str]
    # For a figure: what it sorts by. It is set flush right, and sorts largest first.
    amount: Callable[[Process], float | None] | None = None
    widest: int = 24
    # What any ordinary value fits in, so that the screen's columns hold still. With 0, the
    # longest value so far decides.
    width: int = 0


def state_words(process: Process, snapshot: Snapshot) -> str:
    if process.helper.waiting_bytes:
        return "needs room"
    if process.step is Step.PARK and _is_copying_ahead(process):
        return "copying ahead"
    if process.step:
        return text.ongoing(process.step)
    if process.is_stopped:
        return f"{process.state}, stopped" if process.state else "stopped"
    if process.service and process.service.busy:
        return "busy"
    if process.alarm:
        return process.alarm
    if pending := process.ledger.pending:
        return f"{pending.goal} queued"
    rule, now = process.ledger.wake, snapshot.uptime or 0.0
    shared = process.sharing and (process.sharing.asleep or not process.sharing.left_alone)
    if rule and not (shared and process.is_asleep):
        return "thaw queued" if waits.occasion(process, now) else _rule_words(rule, now)
    if process.waiting:
        seconds = process.waiting_seconds
        return "waiting" if seconds is None else f"waiting {text.age(seconds)}"
    if rule:
        return "asleep"
    if process.state is State.RUNNING and process.sharing and process.sharing.is_exempt:
        return "exempt"
    return "shared" if shared and process.state is State.RUNNING else process.state or "unknown"


def _is_copying_ahead(process: Process) -> bool:
    """That takes a park's steps, and gives nothing back."""
    entry = process.ledger
    return bool(entry.in_transition and entry.record and entry.record.goal is Goal.PREPARE)


def _rule_words(rule: WakeRule, now: float) -> str:
    """`WakeRule.outlook`, short enough for the column."""
    if rule.due_at is None:
        return "asleep" if rule.on_work else "lent"
    left = text.age(rule.due_at - now).replace(" ", "").removesuffix("in")
    return f"thaws ≤{left}" if rule.on_work or rule.borrower else f"thaws in {left}"


def state_mark(process: Process) -> str:
    if process.step or (process.service and process.service.busy):
        return "◐"
    if process.alarm:
        return "!"
    if process.waiting:
        return "◌"
    return _STATE_MARKS.get(process.state, "◐") if process.state else "?"


def frozen_words(process: Process, snapshot: Snapshot) -> str:
    if process.host_copy_bytes and process.state not in AWAY:
        return f"{text.size(process.host_copy_bytes)} copied ahead"
    if process.state not in AWAY:
        return (
            f"{text.size(process.helper.spare_bytes)} prepared"
            if process.helper.spare_bytes
            else ""
        )
    image = ("~" if process.image_is_estimate else "") + text.size(process.image_bytes)
    image += f" parked, {text.size(process.host_copy_bytes)} in RAM" if process.parked else ""
    if process.host_copy_disk_bytes:
        image += f", {text.size(process.disk_bytes)} on disk"
    elif process.image.directory:
        image += " on disk"
    image += (", unguarded" if process.helper.guarded is False else "") + (
        ", waiting?" if process.waiting is None else ""
    )
    if not (freezer := process.freezer):
        return f"{image}, another tool"
    ago = text.age(snapshot.taken_at - freezer.at)
    return f"{image}, {freezer.operator}, {ago} ago" + (f": {freezer.note}" if freezer.note else "")


def compact(cell: str) -> str:
    """A size or a time without its unit's tail, such as 20.0G or 50m."""
    return cell.replace(" ", "").removesuffix("iB").removesuffix("in")


def _gpus(process: Process, snapshot: Snapshot) -> str:
    indexes = snapshot.gpu_indexes(process)
    return text.UNKNOWN if indexes is None else ",".join(map(str, indexes)) or NOTHING


def _gpu_memory(process: Process, _: Snapshot) -> str:
    return NOTHING if process.gpu_bytes == 0 else text.size(process.gpu_bytes)


def _gpu_load(process: Process, _: Snapshot) -> str:
    is_off = process.gpu_bytes == 0 or process.parked
    return NOTHING if is_off else text.figure(process.activity.gpu_percent)


def _minutes(seconds: float) -> str:
    """No seconds: a figure that changed on every refresh would redraw every row."""
    return "<1 min" if seconds < 60 else "1 min" if seconds < 120 else text.age(seconds)


def _idle(process: Process, _: Snapshot) -> str:
    seconds = process.activity.gpu_idle_seconds
    if process.gpu_bytes == 0 or process.parked or process.activity.gpu_percent:
        return NOTHING
    if seconds is None:
        return text.UNKNOWN
    if seconds < 60:
        if process.activity.idle_is_lower_bound:
            return text.UNKNOWN  # it has not been watched for long enough to tell
        return _minutes(seconds) if process.activity.gpu_percent == 0 else NOTHING
    return ("≥" if process.activity.idle_is_lower_bound else "") + _minutes(seconds)


def _age(process: Process, snapshot: Snapshot) -> str:
    started = process.started_at
    return text.UNKNOWN if started is None else _minutes(snapshot.taken_at - started)


def _guard(process: Process, _: Snapshot) -> str:
    return {True: "yes", False: "no", None: text.UNKNOWN}[process.helper.guarded]


def _cpu(process: Process, _: Snapshot) -> str:
    return (
        text.UNKNOWN
        if process.activity.cpu_percent is None
        else f"{process.activity.cpu_percent:.0f}"
    )


def _service(process: Process, _: Snapshot) -> str:
    if not (service := process.service):
        return "none"
    return f"{service.tid} {'stop' if service.stopped else 'busy' if service.busy else 'ready'}"


COLUMNS = {
    "pid": Column("PID", lambda p, _: str(p.pid), lambda p: -p.pid),
    "user": Column("USER", lambda p, _: p.user, widest=10),
    "state": Column("STATE", state_words, width=len("○ waiting 59 min")),
    "gpu": Column("GPU", _gpus, widest=15),
    "gpu_mem": Column("GPU MEM", _gpu_memory, lambda p: p.gpu_bytes, width=9),
    "gpu_util": Column("GPU%", _gpu_load, lambda p: p.activity.gpu_percent, width=4),
    "idle": Column("IDLE", _idle, lambda p: p.activity.gpu_idle_seconds, width=8),
    "cpu": Column("CPU%", _cpu, lambda p: p.activity.cpu_percent, width=5),
    "age": Column("AGE", _age, lambda p: p.started_at and -p.started_at, width=7),
    "rss_anon": Column(
        "RSSANON",
        lambda p, _: text.size(p.usage.rss_anon_bytes),
        lambda p: p.usage.rss_anon_bytes,
        width=9,
    ),
    "fds": Column(
        "FDS", lambda p, _: text.figure(p.usage.nvidia_fds), lambda p: p.usage.nvidia_fds, width=3
    ),
    "vmas": Column(
        "VMAS",
        lambda p, _: text.figure(p.usage.nvidia_vmas),
        lambda p: p.usage.nvidia_vmas,
        width=4,
    ),
    "service": Column("SERVICE", _service, lambda p: -p.service.tid if p.service else None),
    "guard": Column("GUARD", _guard, width=5),
    "container": Column("CONTAINER", lambda p, _: p.container or ""),
    "title": Column("TITLE", lambda p, _: p.title or "", widest=32),
    "command": Column("COMMAND", lambda p, _: one_line(p.command), widest=4096),
    "frozen": Column("IMAGE", frozen_words, widest=44, width=44),
}
