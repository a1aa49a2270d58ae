"""Decides who holds a reserve: the GPU memory that its own checkpoint will need."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from ckpttui.arbiter.events import SetReserve
from ckpttui.arbiter.states import Member
from ckpttui.model import Snapshot, State
from ckpttui.room import account
from ckpttui.room.account import LEAST_FREE, Room
from ckpttui.support.text import GIB

RETRY_SECONDS = 1.0
_SMALLEST_GPU = GIB  # a smaller one has no room for two contexts


def to_take(members: Collection[Member], free: Room, snapshot: Snapshot) -> Iterator[SetReserve]:
    """`free` has the GPUs on which no room is being made.

    A launch or a checkpoint gets the process's own reserve, but not a neighbour's. So as much again
    stays free if another member is there, or on its way.
    """
    left = dict(free)
    present = (each.process for each in members if each.process.shares or each.is_busy)
    users = Counter(gpu for each in present for gpu in each.gpu_uuids)
    for member in filter(_can_change, members):
        process, held = member.process, member.process.helper.reserves
        if held is None or member.immovable or member.wait or process.room_request:
            continue
        for gpu in (x for x in snapshot.gpus_of(process) if x.uuid not in held):
            is_suitable = account.is_divisible(gpu) and (gpu.total_bytes or 0) >= _SMALLEST_GPU
            if is_suitable and left.get(gpu.uuid, 0) >= min(2, users[gpu.uuid]) * LEAST_FREE:
                left[gpu.uuid] -= LEAST_FREE
                yield SetReserve(process, gpu.uuid)
                break


def to_give_up(members: Iterable[Member], full: Collection[str]) -> Iterator[SetReserve]:
    """Those that will never be frozen, and one on each GPU where a freeze waits for room."""
    lacking = set(full)
    for member in filter(_can_change, members):
        held = member.process.helper.reserves or ()
        stays = member.immovable and not member.immovable.patience
        if held and (stays or lacking.intersection(held)):
            lacking.difference_update(held)
            yield SetReserve(member.process, None)


def _can_change(member: Member) -> bool:
    process = member.process
    is_on_gpu = process.shares and process.state in (State.RUNNING, State.PARKED)
    return bool(is_on_gpu) and not (member.is_busy or process.is_stopped)
