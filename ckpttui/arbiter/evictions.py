"""Decides how those that have to make way do so: by a park of some size, or by a freeze."""

from collections.abc import Sequence
from typing import NamedTuple

from ckpttui.arbiter import storage
from ckpttui.arbiter.policy import Holder
from ckpttui.control.checks import parking
from ckpttui.model import Process, Snapshot
from ckpttui.room import account
from ckpttui.room.account import Room

# The contexts of parked processes may take this share of a GPU. Any more processes are frozen.
_CONTEXTS_SHARE = 1 / 8


class Eviction(NamedTuple):
    process: Process
    park_bytes: int | None  # `None` for a freeze


def parkable_bytes(process: Process, snapshot: Snapshot) -> int:
    """How much a park could give back now."""
    known = process.helper.parking
    if not known or parking.obstacle(process, snapshot):
        return 0
    can_start = parking.has_room_for_trial(process, snapshot)
    return min(known.parkable_bytes, storage.storable_bytes(process, snapshot)) if can_start else 0


def can_freeze_idle(holder: Holder, process: Process, snapshot: Snapshot) -> bool:
    """Where its whole image has no room, the freeze parks it first and leaves its zeros out."""
    known = process.helper.parking
    fits_parked = known and parkable_bytes(process, snapshot) == known.parkable_bytes
    by_parking = holder.may_park and fits_parked and account.can_checkpoint(process, snapshot)
    return bool(by_parking) or storage.can_freeze(process, snapshot)


def plan_evictions(
    leaving: Sequence[Holder],
    parkers: Sequence[Holder],
    lacking: Room,
    wished: Room,
    snapshot: Snapshot,
) -> list[Eviction]:
    """`leaving` has the least recently used first. Parks free up to `wished`, if that is more.

    Freezes wait until their GPU has room for a checkpoint. One of the `parkers` may make it.
    """
    by_id = {each.id: each for each in snapshot.processes if each.shares}
    contexts = {each.id for each in leaving if each.is_context}
    processes = [by_id[each] for each in dict.fromkeys(holder.id for holder in leaving)]
    may_park = (by_id[each.id] for each in leaving if each.may_park and each.id not in contexts)
    parks = [each for each in may_park if _is_worth_parking(each, snapshot)]

    def freed_on(gpu: str) -> tuple[int, int]:
        """By the freezes, and at most by the parks."""
        frozen = sum(account.held(x, snapshot).get(gpu, 0) for x in processes if x not in parks)
        return frozen, sum(parkable_bytes(x, snapshot) for x in parks if gpu in x.gpu_uuids)

    for process in [x for x in parks if not x.parked and storage.is_storable(x, snapshot)]:
        if any(sum(freed_on(gpu)) < lacking.get(gpu, 0) for gpu in process.gpu_uuids):
            parks.remove(process)
    left = {gpu: max(x, wished.get(gpu, 0)) - freed_on(gpu)[0] for gpu, x in lacking.items()}
    evictions = []
    for process in parks:
        (gpu,) = process.gpu_uuids
        if (count := min(left.get(gpu, 0), parkable_bytes(process, snapshot))) > 0:
            evictions.append(Eviction(process, count))
            left[gpu] -= count
    frozen = [each for each in processes if each not in parks]
    stuck = [each for each in frozen if not account.can_checkpoint(each, snapshot)]
    if stuck and not evictions:
        near = (x for x in parkers if not x.memory.keys().isdisjoint(stuck[0].gpu_uuids))
        if chosen := max(near, key=lambda each: (each in leaving, each.quiet), default=None):
            count = min(account.LEAST_FREE, parkable_bytes(by_id[chosen.id], snapshot))
            return [Eviction(by_id[chosen.id], count)]
    return evictions + [Eviction(each, None) for each in frozen if each not in stuck]


def _is_worth_parking(process: Process, snapshot: Snapshot) -> bool:
    if process.parked or not storage.can_freeze(process, snapshot):
        return True
    (gpu,) = snapshot.gpus_of(process)
    parked = [x for x in snapshot.processes if x.parked and gpu.uuid in x.gpu_uuids]
    contexts = sum((x.gpu_bytes or 0) - parkable_bytes(x, snapshot) for x in (*parked, process))
    frees_half = 2 * parkable_bytes(process, snapshot) >= (process.gpu_bytes or 0)
    return frees_half and contexts <= _CONTEXTS_SHARE * (gpu.total_bytes or 0)
