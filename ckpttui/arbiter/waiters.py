"""Finds whoever waits for room, whoever began that wait, and says how much each needs."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ckpttui.arbiter import reports
from ckpttui.arbiter.events import Observed
from ckpttui.arbiter.states import Member, Running
from ckpttui.arbiter.supply import Supply
from ckpttui.model import AWAY, Alarm, Gpu, Process, ProcessId, State, waits
from ckpttui.model.demand import RoomRequest
from ckpttui.room import account, obstacles
from ckpttui.room.account import Account, Room
from ckpttui.support.text import size

_MOST_ATTEMPTS = 8
_COULD_NOT_MOVE_AGAIN = (
    "nobody makes way, since that much would fit neither in host memory nor on disk at its own "
    "turn to sleep. Raise its memory limit if it has one, or give spill_directory more room"
)


class Kind(Enum):
    THAW = auto()
    GROW = auto()  # it runs, and has asked for more
    FINISH = auto()  # its restore or unpark has begun, and has found the GPU full


class Want(NamedTuple):
    kind: Kind
    due: waits.Due
    need: Room


def open_request(member: Member, seen: Observed) -> RoomRequest | None:
    """Its request for room, if that has no answer and is older than the snapshot's figures."""
    request = member.process.room_request
    is_open = request and request.granted is None and request.asked_at < seen.began_at
    return request if is_open else None


def allowance(member: Member) -> int | None:
    """How much more its `max_memory` lets it take."""
    limit = member.terms.max_memory
    return None if limit is None else max(0, limit - (member.process.footprint_bytes or 0))


def exceeds_cap(member: Member, request: RoomRequest, gpu: Gpu | None) -> bool:
    count = request.bytes or (account.requested_bytes(request, gpu) if gpu else 0)
    return (allowed := allowance(member)) is not None and count > allowed


def refusal(
    process: Process, request: RoomRequest, gpu: Gpu, supply: Supply, seen: Observed
) -> str | None:
    """Why no eviction would help."""
    if request.attempts > _MOST_ATTEMPTS:
        return "the driver keeps refusing it, although there is room"
    if seen.began_at - request.began_at > seen.config.room_wait:
        return "it has waited for as long as room_wait allows"
    count = account.requested_bytes(request, gpu)
    most = supply.spare_for_growth(process, gpu) - account.LEAST_FREE
    if count > most:
        if count <= supply.spare([process], gpu) - account.LEAST_FREE:
            return _COULD_NOT_MOVE_AGAIN
        return f"at most {size(max(0, most))} more can be made free on GPU {gpu.index}"
    return None


def find_wants(
    members: Mapping[ProcessId, Member], answered: set[ProcessId], room: Account, seen: Observed
) -> Iterator[Want]:
    snapshot, now = seen.snapshot, seen.now
    for due in waits.find_due(snapshot):
        ours = [members[each] for each in due.ids if each in members]
        is_moving = any(x.is_moving for x in ours) or any(map(_is_in_a_step, due.members))
        if ours and not is_moving:
            # One that was moved while it waited for more comes back with room for that too.
            # Otherwise it could be thawed, ask again and be moved again, for ever.
            asked = (x.process.room_request for x in ours if x.process.id not in answered)
            more = (account.requested(x, snapshot) for x in asked)
            yield Want(Kind.THAW, due, account.total(account.needed(due.members, snapshot), *more))
    for identity, member in members.items():
        process, place, owner = member.process, member.place, member.sharing.sharer
        if process.is_stopped:
            continue
        if (need := _lacking_in_mid_step(member, room, seen)) is not None:
            reason = f"the thaw of {process.pid} found the GPU full"
            yield Want(Kind.FINISH, waits.Due((process,), reason, owner, now), need)
        elif isinstance(place, Running) and process.state is State.RUNNING:
            request = open_request(member, seen)
            if request and identity not in answered:
                since = max(place.turn.began, now - (seen.began_at - request.began_at))
                reason = f"{process.pid} asked for {reports.wanted(request)}"
                due = waits.Due((process,), reason, owner, since)
                yield Want(Kind.GROW, due, account.requested(request, snapshot))


def _is_in_a_step(process: Process) -> bool:
    return process.ledger.in_transition or bool(process.helper.waiting_bytes)


def _lacking_in_mid_step(member: Member, room: Account, seen: Observed) -> Room | None:
    """What the account knows of the thaw has been taken off what is free already."""
    process, target = member.process, room.targets.get(member.process.id)
    if count := process.helper.waiting_bytes:
        gpus = seen.snapshot.gpus_of(process)
        short = (gpu.uuid for gpu in gpus if len(gpus) == 1 or (gpu.free_bytes or 0) < count)
        return dict.fromkeys(target, 0) if target else dict.fromkeys(short, count)
    if not (target and process.parked_bytes) or member.is_moving:
        return None
    # In a swap, its own transition is making the room.
    records = (x.ledger.record for x in seen.snapshot.processes if x.ledger.in_transition)
    is_helped = any(record and record.destination in AWAY for record in records)
    is_short = any(room.free.get(gpu, 0) + room.coming.get(gpu, 0) < 0 for gpu in target)
    return dict.fromkeys(target, 0) if is_short and not is_helped else None


def why_held_up(want: Want, members: list[Member], seen: Observed) -> str | None:
    """What keeps a thaw from being worth any room just now."""
    processes = want.due.members
    for process in processes:
        if process.is_stopped:
            return f"{process.pid} is stopped"
        if process.tracer_pid:
            return f"{process.pid} is being traced by {process.tracer_pid}"
        if process.alarm is Alarm.STRANDED:
            return f"{process.pid} is stranded: an earlier restore failed half-way"
    for member in members:
        setback, is_locked = member.setback, member.process.state is State.LOCKED
        if setback.of_thaw and seen.now < setback.retry_at and not is_locked:
            return f"Its thaw will be tried again: {setback.trouble or 'its room was taken'}"
        if member.chore and member.immovable and seen.now >= member.immovable.deadline:
            return "Its image is still being checked"
    # A queued request has made sure for itself that no loan is in its way.
    is_queued = any(each.ledger.pending for each in processes)
    reservation = obstacles.reservation_against(processes, want.need, seen.snapshot)
    if reservation and reservation.loan and not is_queued:
        return obstacles.describe_reservation(reservation)
    return None
