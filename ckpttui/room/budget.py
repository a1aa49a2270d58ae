"""Counts the host memory and disk that images and host copies may take. Pure.

A process's bytes have to fit under each of its limits, of which the host's own memory is one. What
other transitions have claimed and not yet taken counts as taken.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from ckpttui.model import AWAY, Gpu, Limit, Process, Record, Snapshot
from ckpttui.support.text import GIB, MIB

HOST_MEMORY = "Host memory"
HOST_RESERVE = 256 * MIB
# The kernel can neither reclaim nor swap a host copy, so copies leave more of the host free.
_SHARE_FREE_OF_COPIES = 1 / 32
# A running process's copy only saves time, so it leaves this much more.
_RESERVE_BESIDE_KEPT_COPIES = GIB


def kept_free_of_copies(total_bytes: int) -> int:
    """What host copies leave free on a host with that much memory."""
    return HOST_RESERVE + int(total_bytes * _SHARE_FREE_OF_COPIES)


def limits_of(process: Process, snapshot: Snapshot) -> tuple[Limit, ...]:
    host = (snapshot.memory_available_bytes or 0) - HOST_RESERVE
    own = process.traits.limits if process.traits else ()
    return (*own, Limit(HOST_MEMORY, host, covers_ckpttui=True))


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
    claimed = claimed_by_others([process], snapshot)
    return min(room - claimed[limit.name] for limit, room in _rooms_for_copy(process, snapshot))


def others_lack(process: Process, snapshot: Snapshot) -> int:
    """What the parks under way would still take, if this process gave up some of its copy."""
    wanted: Counter[str] = Counter()
    for _, record in _others_that_leave([process], snapshot):
        names = (HOST_MEMORY, *record.memory_limits)
        wanted.update(dict.fromkeys(names, record.host_wanted_bytes))
    rooms = _rooms_for_copy(process, snapshot)
    return max(0, *(wanted[x.name] and wanted[x.name] - room for x, room in rooms))


def keepable_bytes(process: Process, snapshot: Snapshot, copy_bytes: int) -> int:
    """The most host copy that it may have while it runs. It has `copy_bytes` now.

    Under a limit of its own, its program may grow at any moment, so half of the room stays free.
    """
    if process.traits and process.traits.limits_hidden:
        return 0
    claimed, most = claimed_by_others([process], snapshot), []
    for limit, room in _rooms_for_copy(process, snapshot):
        spare = room + copy_bytes - claimed[limit.name]
        reserve = spare // 2
        most.append(
            spare - (min(reserve, _RESERVE_BESIDE_KEPT_COPIES) if limit.covers_ckpttui else reserve)
        )
    return max(0, min(most))


def storable_bytes(process: Process, snapshot: Snapshot) -> int:
    """How much more data of this process's could leave the GPU now."""
    own = 0 if process.parked else process.host_copy_bytes + process.host_copy_disk_bytes
    return own + max(0, room_for_copy(process, snapshot)) + (snapshot.disk_room_bytes or 0)


def _rooms_for_copy(process: Process, snapshot: Snapshot) -> Iterator[tuple[Limit, int]]:
    extra = kept_free_of_copies(snapshot.memory_total_bytes or 0) - HOST_RESERVE
    for limit in limits_of(process, snapshot):
        yield limit, limit.room_bytes - (extra if limit.name == HOST_MEMORY else 0)


def _others_that_leave(
    members: Collection[Process], snapshot: Snapshot
) -> Iterator[tuple[Process, Record]]:
    ids = {each.id for each in members}
    for process in snapshot.processes:
        record = process.ledger.record
        leaves = record and (record.destination in AWAY or record.host_wanted_bytes)
        if record and leaves and process.ledger.in_transition and process.id not in ids:
            yield process, record


def in_other_transitions(members: list[Process], snapshot: Snapshot) -> list[Process]:
    """The processes that some other worker is moving, or was until it was killed."""
    ours = {each.ledger.record.runner for each in members if each.ledger.record}
    ids = {each.id for each in members}
    return [
        each
        for each in snapshot.processes
        if each.ledger.record and each.ledger.record.runner and each.id not in ids
        if not (each.ledger.in_transition and each.ledger.record.runner in ours)
    ]


def most_held(gpu: Gpu, unmatched: list[Process], snapshot: Snapshot) -> int:
    """The most that processes whose pids NVML does not know can hold on this GPU."""
    count = sum(gpu in snapshot.gpus_of(process) for process in unmatched)
    matched = {process.pid for process in snapshot.processes if process.shares}
    sizes = [share.bytes or 0 for share in gpu.shares or () if share.pid not in matched]
    return sum(sorted(sizes)[-count:]) + gpu.unlisted_bytes if count else 0
