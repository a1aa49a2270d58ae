"""The process table's columns as plain text, for the screen and for `list`."""

from collections.abc import Callable
from typing import NamedTuple

from ckpttui.model import Process, Snapshot, State
from ckpttui.support import text

NOTHING = "-"
_STATE_MARKS = {State.RUNNING: "●", State.LOCKED: "◆", State.CHECKPOINTED: "○", State.FAILED: "✗"}


class Column(NamedTuple):
    title: str
    cell: Callable[[Process, Snapshot], str]
    # For a figure: what it sorts by. It is set flush right, and sorts largest first.
    amount: Callable[[Process], float | None] | None = None
    widest: int = 24


def state_words(process: Process) -> str:
    if process.helper.waiting_bytes:
        return "needs room"
    if process.step:
        return text.ongoing(process.step)
    if process.service and process.service.stopped:
        return f"{process.state}, stopped" if process.state else "stopped"
    if process.service and process.service.busy:
        return "busy"
    if process.ledger.pending and not process.alarm:
        return f"{process.ledger.pending.goal} queued"
    if process.waiting_seconds is not None and not process.alarm:
        return f"waiting {text.age(process.waiting_seconds)}"
    return process.alarm or process.state or "unknown"


def state_mark(process: Process) -> str:
    if process.step or (process.service and process.service.busy):
        return "◐"
    if process.alarm:
        return "!"
    if process.waiting:
        return "◌"
    return _STATE_MARKS.get(process.state, "◐") if process.state else "?"


def frozen_words(process: Process, snapshot: Snapshot) -> str:
    if process.state is not State.CHECKPOINTED:
        return (
            f"{text.size(process.helper.spare_bytes)} prepared"
            if process.helper.spare_bytes
            else ""
        )
    image = "~" * process.image_is_estimate + text.size(process.image_bytes)
    image += ", unguarded" * (process.helper.guarded is False) + ", waiting?" * (
        process.waiting is None
    )
    if not (freezer := process.freezer):
        return f"{image}, another tool"
    ago = text.age(snapshot.taken_at - freezer.at)
    return f"{image}, {freezer.operator}, {ago} ago" + (f": {freezer.note}" if freezer.note else "")


def _gpus(process: Process, snapshot: Snapshot) -> str:
    indexes = snapshot.gpu_indexes(process)
    return text.UNKNOWN if indexes is None else ",".join(map(str, indexes)) or NOTHING


def _gpu_memory(process: Process, _: Snapshot) -> str:
    return NOTHING if process.gpu_bytes == 0 else text.size(process.gpu_bytes)


def _gpu_load(process: Process, _: Snapshot) -> str:
    return NOTHING if process.gpu_bytes == 0 else text.figure(process.activity.gpu_percent)


def _idle(process: Process, _: Snapshot) -> str:
    if process.activity.gpu_idle_seconds is None and process.gpu_bytes != 0:
        return text.UNKNOWN
    # In minutes: a figure that changed on every refresh would redraw every row.
    minutes = int((process.activity.gpu_idle_seconds or 0) // 60)
    if not minutes:
        return "<1 min" if process.activity.gpu_percent == 0 else NOTHING
    return "1 min" if minutes == 1 else text.age(minutes * 60)


def _cpu(process: Process, _: Snapshot) -> str:
    return (
        text.UNKNOWN
        if process.activity.cpu_percent is None
        else f"{process.activity.cpu_percent:.0f}"
    )


def _service(process: Process, _: Snapshot) -> str:
    if not (service := process.service):
        return "none"
    return f"{service.tid} {'stop' if service.stopped else 'busy' if service.busy else 'idle'}"


COLUMNS = {
    "pid": Column("PID", lambda p, _: str(p.pid), lambda p: -p.pid),
    "user": Column("USER", lambda p, _: p.user, widest=10),
    "state": Column("STATE", lambda p, _: state_words(p)),
    "gpu": Column("GPU", _gpus, widest=15),
    "gpu_mem": Column("GPU MEM", _gpu_memory, lambda p: p.gpu_bytes),
    "gpu_util": Column("GPU%", _gpu_load, lambda p: p.activity.gpu_percent),
    "idle": Column("IDLE", _idle, lambda p: p.activity.gpu_idle_seconds),
    "cpu": Column("CPU%", _cpu, lambda p: p.activity.cpu_percent),
    "rss_anon": Column(
        "RSSANON", lambda p, _: text.size(p.usage.rss_anon_bytes), lambda p: p.usage.rss_anon_bytes
    ),
    "fds": Column(
        "FDS", lambda p, _: text.figure(p.usage.nvidia_fds), lambda p: p.usage.nvidia_fds
    ),
    "vmas": Column(
        "VMAS", lambda p, _: text.figure(p.usage.nvidia_vmas), lambda p: p.usage.nvidia_vmas
    ),
    "service": Column("SERVICE", _service, lambda p: -p.service.tid if p.service else None),
    "container": Column("CONTAINER", lambda p, _: p.container or ""),
    "frozen": Column("IMAGE", frozen_words, widest=44),
    "command": Column("COMMAND", lambda p, _: p.command, widest=4096),
}
