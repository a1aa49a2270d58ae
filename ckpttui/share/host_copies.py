"""Decides which host copy to make ahead of need, and which to shrink. Pure.

The processes have their limits in their traits, if they have a copy or could be given one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ckpttui.control.checks import parking
from ckpttui.model import AWAY, Process, Snapshot, State
from ckpttui.room import account, budget
from ckpttui.share.member import Member
from ckpttui.support.text import GIB

IDLE_BEFORE_COPY = 3.0
# Among servers that take turns, the one that has been away longest is often the next to be asked.
IDLE_BEFORE_SPILL = 60.0
_SHRINK_RETRY = 5.0
_MOST_SPILLED_AT_ONCE = 2 * GIB


class Shrink(NamedTuple):
    member: Member
    keep_bytes: int


class CopyAhead(NamedTuple):
    member: Member
    park_bytes: int  # the park that it is for


def to_shrink(members: Sequence[Member], snapshot: Snapshot) -> Shrink | None:
    """A running process's copy goes first. A sleeper's goes to disk, the longest idle first."""
    now = snapshot.uptime or 0.0
    ready = [x for x in members if x.process.host_copy_bytes and not x.process.is_stopped]
    ready = [each for each in ready if now >= each.shrink_failed_at + _SHRINK_RETRY]
    running = (each for each in ready if each.process.state is State.RUNNING)
    for member in sorted(running, key=lambda each: -each.process.host_copy_bytes):
        copy = member.process.host_copy_bytes
        if (keep := budget.keepable_bytes(member.process, snapshot, copy)) < copy - copy // 32:
            return Shrink(member, keep)
    asleep = [x for x in ready if x.process.state in AWAY and not x.process.waiting]
    asleep = sorted(asleep, key=lambda each: -_idle_seconds(each.process))
    for member in asleep if snapshot.disk_room_bytes else ():
        process = member.process
        lacking = -budget.room_for_copy(process, snapshot)
        # The latest sleeper keeps its pages, since it hands them over in the next switch.
        if member is not asleep[-1] and _idle_seconds(process) >= IDLE_BEFORE_SPILL:
            lacking += max((_still_to_copy(x.process, snapshot) for x in members), default=0)
        if lacking > 0:
            count = min(lacking, _MOST_SPILLED_AT_ONCE, snapshot.disk_room_bytes or 0)
            return Shrink(member, max(0, process.host_copy_bytes - count))
    return None


def to_copy(members: Sequence[Member], snapshot: Snapshot, is_calm: bool) -> CopyAhead | None:
    """One that is idle, has had work since its last copy, and is likely to be parked.

    One that seems too large to be stored is digested even while others wait, to count its zeros.
    """
    for member in members:
        process, now = member.process, snapshot.uptime or 0.0
        idle = min(process.activity.gpu_idle_seconds or 0, _idle_seconds(process))
        is_current = member.copied_at > now - _idle_seconds(process)
        if not IDLE_BEFORE_COPY <= idle < member.terms.idle or is_current or member.exemption:
            continue
        if not (count := _expected_park(process, snapshot)):
            continue
        if is_calm and (keep := budget.keepable_bytes(process, snapshot, process.host_copy_bytes)):
            return CopyAhead(member, min(count, keep + process.zero_bytes))
        if account.storable_bytes(process, snapshot) < count:
            return CopyAhead(member, 1)
    return None


def _idle_seconds(process: Process) -> float:
    return process.helper.seconds_since_work or 0.0


def _expected_park(process: Process, snapshot: Snapshot) -> int:
    """What the largest sleeper on its GPU would lack. With none, a newcomer of its own size."""
    known = process.helper.parking
    if process.state is not State.RUNNING or not known or parking.obstacle(process, snapshot):
        return 0
    (gpu,) = snapshot.gpus_of(process)
    sleepers = (x for x in snapshot.processes if x.is_asleep and gpu.uuid in x.gpu_uuids)
    needs = (account.needed([each], snapshot).get(gpu.uuid, 0) for each in sleepers)
    need = max(needs, default=process.gpu_bytes or 0)
    return max(0, min(known.parkable_bytes, need + account.margin(gpu) - (gpu.free_bytes or 0)))


def _still_to_copy(process: Process, snapshot: Snapshot) -> int:
    return max(0, _expected_park(process, snapshot) - process.zero_bytes - process.host_copy_bytes)
