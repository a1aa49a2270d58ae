"""Decides which running processes get a host copy ahead of need, and which lose theirs. Pure.

A copy is kept only while host memory has room for the freeze of any shared process beside it.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from ckpttui.arbiter.evictions import parkable_bytes
from ckpttui.model import Limit, Process, Snapshot, State
from ckpttui.share.member import Member
from ckpttui.support.text import GIB

IDLE_BEFORE_COPY = 3.0
_HOST_RESERVE = GIB
_DROP_RETRY = 5.0


def can_drop(member: Member) -> bool:
    """A stopped process takes no command."""
    process = member.process
    return bool(
        process.host_copy_bytes and process.state is State.RUNNING and not process.is_stopped
    )


def within(own_limits: Iterable[Limit], snapshot: Snapshot) -> Snapshot:
    """The host as the sharer can use it: its memory ends at the sharer's tightest limit."""
    rooms = (each.room_bytes for each in own_limits)
    available = min((snapshot.memory_available_bytes or 0, *rooms))
    return replace(snapshot, memory_available_bytes=available)


def to_drop(members: Iterable[Member], snapshot: Snapshot) -> Member | None:
    """The largest copy, if host memory is short."""
    now = snapshot.uptime or 0.0
    keeping = (x for x in members if can_drop(x) and now >= x.drop_tried_at + _DROP_RETRY)
    largest = max(keeping, key=lambda each: each.process.host_copy_bytes, default=None)
    return largest if largest and _spare_bytes(snapshot) < 0 else None


def to_copy(members: Iterable[Member], snapshot: Snapshot) -> Member | None:
    """One that is idle on a GPU that is filling up, and has had work since its last copy."""
    for member in members:
        process, now = member.process, snapshot.uptime or 0.0
        idle = min(process.activity.gpu_idle_seconds or 0, process.helper.seconds_since_work or 0)
        if process.state is not State.RUNNING or not IDLE_BEFORE_COPY <= idle < member.terms.idle:
            continue
        is_current = member.copied_at > now - (process.helper.seconds_since_work or 0)
        if is_current or member.exemption or not (most := parkable_bytes(process, snapshot)):
            continue
        if _is_contested(process, snapshot) and most - process.host_copy_bytes <= _spare_bytes(
            snapshot
        ):
            return member
    return None


def _is_contested(process: Process, snapshot: Snapshot) -> bool:
    (gpu,) = snapshot.gpus_of(process)
    return 2 * (gpu.free_bytes or 0) < (gpu.total_bytes or 0)


def _spare_bytes(snapshot: Snapshot) -> int:
    """A process's own copy is given back before its freeze, and so counts towards the image."""
    awake = (x for x in snapshot.processes if x.sharing and x.state is State.RUNNING)
    largest = max(((x.gpu_bytes or 0) - x.host_copy_bytes for x in awake), default=0)
    return (snapshot.memory_available_bytes or 0) - largest - _HOST_RESERVE
