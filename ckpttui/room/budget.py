"""Counts the host memory and disk that images and host copies may take. Pure.

A process's bytes have to fit under each of its limits, of which the host's own memory is one. What
other transitions have claimed and not yet taken counts as taken.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from ckpttui.model import AWAY, Limit, Process, Record, Snapshot, State
from ckpttui.support.text import GIB, MIB

HOST_MEMORY = "Host memory"
HOST_RESERVE = 256 * MIB
# The kernel can neither reclaim nor swap a host copy, so copies leave more of the host free.
_SHARE_FREE_OF_COPIES = 1 / 32
# A running process's copy only saves time, so it leaves this much more.
_RESERVE_BESIDE_KEPT_COPIES = GIB
# An image is 9 MiB larger than the footprint.
IMAGE_OVERHEAD = 16 * MIB
IN_FLIGHT = 256 * MIB  # the most of an image that is in memory on its way to a file
_PAGE_TABLE_SHARE = 1 / 512
# The rest of the room stays free, so that an image does not squeeze everything else out.
_SHARE_OF_ROOM_BESIDE_A_FILE = 0.75


def memory_for_image(gpu_bytes: int) -> int:
    """If none of it is zeros."""
    return int((gpu_bytes + IMAGE_OVERHEAD) * (1 + _PAGE_TABLE_SHARE))


def memory_beside_file(room: int) -> int:
    """How much of an image that has a file stays in host memory, which has that much room."""
    return int(max(0, room - IN_FLIGHT) * _SHARE_OF_ROOM_BESIDE_A_FILE)


def kept_free_of_copies(total_bytes: int) -> int:
    """What host copies leave free on a host with that much memory."""
    return HOST_RESERVE + int(total_bytes * _SHARE_FREE_OF_COPIES)


def limits_of(process: Process, snapshot: Snapshot) -> tuple[Limit, ...]:
    host = (snapshot.memory_available_bytes or 0) - HOST_RESERVE
    return (*process.own_limits, Limit(HOST_MEMORY, host, covers_ckpttui=True))


def limit_names(process: Process) -> list[str]:
    return [HOST_MEMORY, *(each.name for each in process.own_limits)]


def claimed_by_others(members: Collection[Process], snapshot: Snapshot) -> Counter[str]:
    """The host memory that other processes may still take, by each limit's name."""
    claimed: Counter[str] = Counter()
    for process, record in _others_that_leave(members, snapshot):
        rest = record.host_claim_bytes
        if rest is None:
            taken = process.image.ram_bytes or (
                0 if process.parked_bytes else process.host_copy_bytes
            )
            rest = max(0, (process.gpu_bytes or 0) - taken)
        claimed.update(dict.fromkeys((HOST_MEMORY, *record.memory_limits), rest))
    return claimed


def room_for_image(process: Process, group: Collection[Process], snapshot: Snapshot) -> int:
    """What its tightest limit leaves for the images of the group that it is frozen with."""
    claimed = claimed_by_others(group, snapshot)
    return max(0, min(x.room_bytes - claimed[x.name] for x in limits_of(process, snapshot)))


def room_for_copy(process: Process, snapshot: Snapshot) -> int:
    """How much its host copy may grow. If this is negative, it should shrink by as much."""
    return min(rooms_for_copy(process, snapshot).values())


def rooms_for_copy(process: Process, snapshot: Snapshot) -> dict[str, int]:
    """The same under each of its limits, by name."""
    claimed = claimed_by_others([process], snapshot)
    return {x.name: x.room_bytes - claimed[x.name] for x in _limits_for_copy(process, snapshot)}


def spare_copy_bytes(process: Process) -> int:
    """How much of its host copy it can give back at once, with nothing written."""
    parking = process.helper.parking
    if not parking or process.is_stopped or (process.waiting and process.state in AWAY):
        return 0
    return parking.copy_bytes if process.state is State.RUNNING else parking.spare_bytes


def others_lack(process: Process, snapshot: Snapshot) -> int:
    """What the parks under way would still take, if this process gave up some of its copy."""
    wanted: Counter[str] = Counter()
    for _, record in _others_that_leave([process], snapshot):
        names = (HOST_MEMORY, *record.memory_limits)
        wanted.update(dict.fromkeys(names, record.host_wanted_bytes))
    limits = _limits_for_copy(process, snapshot)
    return max(0, *(wanted[x.name] and wanted[x.name] - x.room_bytes for x in limits))


def keepable_bytes(process: Process, snapshot: Snapshot, copy_bytes: int) -> int:
    """The most host copy that it may have while it runs. It has `copy_bytes` now.

    Under a limit of its own, its program may grow at any moment, so half of the room stays free.
    """
    if process.traits and process.traits.limits_hidden:
        return 0
    claimed, most = claimed_by_others([process], snapshot), []
    for limit in _limits_for_copy(process, snapshot):
        spare = limit.room_bytes + copy_bytes - claimed[limit.name]
        reserve = spare // 2
        most.append(
            spare - (min(reserve, _RESERVE_BESIDE_KEPT_COPIES) if limit.covers_ckpttui else reserve)
        )
    return max(0, min(most))


def _limits_for_copy(process: Process, snapshot: Snapshot) -> Iterator[Limit]:
    extra = kept_free_of_copies(snapshot.memory_total_bytes or 0) - HOST_RESERVE
    for limit in limits_of(process, snapshot):
        yield replace(limit, room_bytes=limit.room_bytes - extra * (limit.name == HOST_MEMORY))


def _others_that_leave(
    members: Collection[Process], snapshot: Snapshot
) -> Iterator[tuple[Process, Record]]:
    ids = {each.id for each in members}
    for process in snapshot.processes:
        record = process.ledger.record
        leaves = record and (record.destination in AWAY or record.host_wanted_bytes)
        if record and leaves and process.ledger.in_transition and process.id not in ids:
            yield process, record
