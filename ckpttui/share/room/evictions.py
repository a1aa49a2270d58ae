"""Decides how those that have to make way do so: by a park of some size, or by a freeze. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from ckpttui.control.checks import parking
from ckpttui.model import Process, Snapshot
from ckpttui.model.gpu import CHECKPOINT_ROOM
from ckpttui.share.policy import Room

# The contexts of parked processes may take this share of a GPU. Any more processes are frozen.
_CONTEXTS_SHARE = 1 / 8


class Eviction(NamedTuple):
    process: Process
    park_bytes: int | None  # `None` for a freeze


def parkable_bytes(process: Process, snapshot: Snapshot) -> int:
    known = process.helper.parking
    return known.parkable_bytes if known and not parking.obstacle(process, snapshot) else 0


def unparkable_bytes(process: Process, snapshot: Snapshot) -> int:
    """What only a freeze can free."""
    return max(0, (process.gpu_bytes or 0) - parkable_bytes(process, snapshot))


def plan_evictions(
    leaving: Sequence[Process], lacking: Room, wished: Room, snapshot: Snapshot, may_park: bool
) -> list[Eviction]:
    """`leaving` has the least recently used first. Parks free up to `wished`, if that is more."""
    parks = [x for x in leaving if x.parked or (may_park and _is_worth_parking(x, snapshot))]

    def freed_on(gpu: str) -> tuple[int, int]:
        """By the freezes, and at most by the parks."""
        shares = (y for x in leaving if x not in parks for y in x.shares or ())
        frozen = sum(share.bytes or 0 for share in shares if share.gpu_uuid == gpu)
        return frozen, sum(parkable_bytes(x, snapshot) for x in parks if gpu in x.gpu_uuids)

    for process in [x for x in parks if not x.parked and _has_room_to_freeze(x, snapshot)]:
        if any(sum(freed_on(gpu)) < lacking.get(gpu, 0) for gpu in process.gpu_uuids):
            parks.remove(process)
    evictions = [Eviction(each, None) for each in leaving if each not in parks]
    left = {
        gpu: max(count, wished.get(gpu, 0)) - freed_on(gpu)[0] for gpu, count in lacking.items()
    }
    for process in parks:
        (gpu,) = process.gpu_uuids
        if (count := min(left.get(gpu, 0), parkable_bytes(process, snapshot))) > 0:
            evictions.append(Eviction(process, count))
            left[gpu] -= count
    return evictions


def _has_room_to_freeze(process: Process, snapshot: Snapshot) -> bool:
    """A checkpoint needs a little free memory on the GPU. A park needs none, but for the first."""
    return all((gpu.free_bytes or 0) >= CHECKPOINT_ROOM for gpu in snapshot.gpus_of(process))


def _is_worth_parking(process: Process, snapshot: Snapshot) -> bool:
    if not (count := parkable_bytes(process, snapshot)):
        return False
    if not _has_room_to_freeze(process, snapshot):
        return True
    (gpu,) = snapshot.gpus_of(process)
    parked = [x for x in snapshot.processes if x.parked and gpu.uuid in x.gpu_uuids]
    contexts = sum(unparkable_bytes(each, snapshot) for each in (*parked, process))
    return 2 * count >= (process.gpu_bytes or 0) and contexts <= _CONTEXTS_SHARE * (
        gpu.total_bytes or 0
    )
