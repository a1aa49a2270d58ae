"""Decides which host copy to make ahead of need, which to write to disk, and which to shrink."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ckpttui.arbiter import storage
from ckpttui.arbiter.evictions import Eviction, parkable_bytes
from ckpttui.control.checks import parking
from ckpttui.model import AWAY, Process, Snapshot, State
from ckpttui.room import account, budget
from ckpttui.share.member import Member
from ckpttui.support.text import MIB

IDLE_BEFORE_COPY, _IDLE_BEFORE_TRIAL = 3.0, 1.0
_SHRINK_RETRY = 5.0
_MOST_FOR_ROUNDING = 256 * MIB  # a park moves whole slices
_MOST_WRITTEN_AT_ONCE = 512 * MIB  # in the background, since a switch may have to wait for it


class Shrink(NamedTuple):
    member: Member
    keep_bytes: int


class WriteAhead(NamedTuple):
    member: Member
    write_bytes: int


class CopyAhead(NamedTuple):
    member: Member
    park_bytes: int  # the park that it is for


def to_shrink(members: Sequence[Member], snapshot: Snapshot) -> Shrink | None:
    """For a host whose memory has become short."""
    for member in _in_order_of_giving_way(members, snapshot):
        process, copy = member.process, member.process.host_copy_bytes
        if process.state is State.RUNNING:
            if (keep := budget.keepable_bytes(process, snapshot, copy)) < copy - copy // 32:
                return Shrink(member, keep)
            continue
        writable = min(_unwritten(process), snapshot.disk_room_bytes or 0, _MOST_WRITTEN_AT_ONCE)
        most = budget.spare_copy_bytes(process) + writable
        if (count := min(most, -budget.room_for_copy(process, snapshot))) > 0:
            return Shrink(member, copy - count)
    return None


def before_moves(
    leaving: Sequence[Eviction],
    coming: Sequence[Process],
    members: Sequence[Member],
    snapshot: Snapshot,
) -> list[Shrink]:
    """Makes the host memory that these evictions lack, so that the latest data stays off the disk.

    Those that are `coming` hand their own pages over. `members` take no part in the moves.
    """
    lacking: Counter[str] = Counter()
    for process, park_bytes in leaving:
        for name, room in budget.rooms_for_copy(process, snapshot).items():
            lacking[name] = lacking.get(name, -room) + _growth(process, park_bytes)
    for process in (each for each in coming if each.parked):
        lacking.subtract(dict.fromkeys(budget.limit_names(process), process.host_copy_bytes))
    # An image may be mostly zeros, so nothing is written for its sake.
    disk = (snapshot.disk_room_bytes or 0) * all(each.park_bytes for each in leaving)
    shrinks = []
    for member in _in_order_of_giving_way(members, snapshot):
        process, names = member.process, budget.limit_names(member.process)
        copy, spare = process.host_copy_bytes, budget.spare_copy_bytes(process)
        most = spare + min(_unwritten(process), disk)
        if (count := min(most, max(lacking[name] for name in names))) > 0:
            shrinks.append(Shrink(member, copy - count))
            lacking.subtract(dict.fromkeys(names, count))
            disk -= max(0, count - spare)
    return shrinks


def to_write_ahead(members: Sequence[Member], snapshot: Snapshot) -> WriteAhead | None:
    """The pages that the next switch may need the memory of, so that it has nothing to write.

    They stay in memory until then, since their process may be the one that comes back.
    """
    donors = _in_order_of_giving_way(members, snapshot)
    sleepers = [each.process for each in members if each.process.state in AWAY]
    if not snapshot.disk_room_bytes or len(sleepers) < 2:
        return None
    parks = ((each.process, _expected_park(each.process, snapshot)) for each in members)
    needs = (_growth(x, count) - budget.room_for_copy(x, snapshot) for x, count in parks if count)
    lacking = max(needs, default=0) - min(each.host_copy_bytes for each in sleepers)
    for member in (each for each in donors if each.process.state in AWAY):
        lacking -= budget.spare_copy_bytes(member.process)
        if (count := min(lacking, _unwritten(member.process), _MOST_WRITTEN_AT_ONCE)) > 0:
            return WriteAhead(member, count)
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
        if storage.storable_bytes(process, snapshot) < count:
            return CopyAhead(member, 1)
    return None


def to_try(members: Sequence[Member], snapshot: Snapshot, is_calm: bool) -> CopyAhead | None:
    """One beside a sleeper that has yet to go through a park's trial, which needs free memory.

    Afterwards it can be parked however full an unshared program leaves the card.
    """
    wanted = {gpu for each in snapshot.processes if each.is_asleep for gpu in each.gpu_uuids}
    for member in members if is_calm else ():
        process, now = member.process, snapshot.uptime or 0.0
        idle, parking = _idle_seconds(process), process.helper.parking
        is_untried = parking and not parking.is_proven and member.copied_at < now - idle
        is_due = is_untried and idle >= _IDLE_BEFORE_TRIAL and not member.exemption
        if is_due and wanted.intersection(process.gpu_uuids) and parkable_bytes(process, snapshot):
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


def _growth(process: Process, park_bytes: int | None) -> int:
    """How much more host memory a park takes, or with `None` a freeze."""
    kept = 0 if process.parked else process.host_copy_bytes
    if not park_bytes:
        return max(0, budget.memory_for_image(process.gpu_bytes or 0) - kept)
    data = park_bytes + min(park_bytes // 8, _MOST_FOR_ROUNDING) - process.zero_bytes
    return max(0, data - kept)


def _unwritten(process: Process) -> int:
    return process.helper.parking.unwritten_bytes if process.helper.parking else 0


def _in_order_of_giving_way(members: Sequence[Member], snapshot: Snapshot) -> list[Member]:
    """Running processes come first, the largest copy first, and then the longest idle sleepers."""
    now = snapshot.uptime or 0.0
    ready = [x for x in members if x.process.host_copy_bytes and not x.process.is_stopped]
    ready = [each for each in ready if now >= each.shrink_failed_at + _SHRINK_RETRY]
    running = (each for each in ready if each.process.state is State.RUNNING)
    asleep = (x for x in ready if x.process.state in AWAY and not x.process.waiting)
    return [
        *sorted(running, key=lambda each: -each.process.host_copy_bytes),
        *sorted(asleep, key=lambda each: -_idle_seconds(each.process)),
    ]
