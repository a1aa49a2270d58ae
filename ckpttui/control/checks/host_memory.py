"""Checks for room in host memory for an image. Pure."""

from collections import Counter
from collections.abc import Collection, Iterator

from ckpttui.control.checks import risky, warn
from ckpttui.model import AWAY, Process, Snapshot, State
from ckpttui.model.events import Check, Verdict
from ckpttui.room.budget import HOST_RESERVE, in_other_transitions, most_held
from ckpttui.support.text import MIB, size

HOST_ROOM = "host-room"
# The image is 9 MiB larger than the footprint.
IMAGE_OVERHEAD = 16 * MIB
IN_FLIGHT = 256 * MIB  # the most of an image that is in memory on its way to a file
_PAGE_TABLE_SHARE = 1 / 512
_HOST_MEMORY = "Host memory"


def _images_to_come(leaving: list[Process], snapshot: Snapshot) -> Counter[str]:
    """The host memory that other transitions' checkpoints may still take, by each limit's name."""
    taken: Counter[str] = Counter()
    for each in in_other_transitions(leaving, snapshot):
        record = each.ledger.record
        if record and record.destination in AWAY and each.ledger.in_transition:
            rest = max(0, (each.gpu_bytes or 0) - (each.image.ram_bytes or each.host_copy_bytes))
            taken.update(dict.fromkeys((_HOST_MEMORY, *record.memory_limits), rest))
    return taken


def most_image_bytes(process: Process, snapshot: Snapshot) -> int:
    known = process.footprint_bytes
    most = sum(most_held(gpu, [process], snapshot) for gpu in snapshot.gpus)
    return (most if known is None else known) + IMAGE_OVERHEAD


def host_room(process: Process, snapshot: Snapshot) -> int:
    """Returns the host memory that the process's tightest limit leaves for its image."""
    rooms = {x.name: x.room_bytes for x in process.traits.limits} if process.traits else {}
    rooms[_HOST_MEMORY] = (snapshot.memory_available_bytes or 0) - HOST_RESERVE
    taken = _images_to_come([process], snapshot)
    return max(0, min(room - taken[name] for name, room in rooms.items()))


def in_host_memory(
    leaving: list[Process], snapshot: Snapshot, with_file: Collection[int] = ()
) -> Iterator[Check]:
    """Each image counts in full, zeros included, unless its pid is among those `with_file`."""
    if not leaving:
        return
    total = 0
    needs: Counter[str] = Counter()
    rooms: dict[str, int] = {}
    soft = set()
    unmatched = [process for process in leaving if process.gpu_bytes is None]
    unclaimed = sum(most_held(gpu, unmatched, snapshot) for gpu in snapshot.gpus)
    for process in leaving:
        footprint = process.footprint_bytes if process.parked else process.gpu_bytes
        if footprint is None:
            most = sum(most_held(gpu, [process], snapshot) for gpu in snapshot.gpus)
            footprint = min(most, unclaimed)
            unclaimed -= footprint
            unknown = f"NVML does not say how much GPU memory {process.pid} holds"
            assumed = f"Assuming the most that it can be, {size(footprint)}" if footprint else None
            yield warn(HOST_ROOM, unknown, assumed, process.pid)
        if process.traits and process.traits.limits_hidden:
            hidden = f"Not all of {process.pid}'s cgroups can be seen, so a limit may be missed"
            yield warn("cgroup", hidden, "In a container, use --cgroupns=host", process.pid)
        image = int((footprint + IMAGE_OVERHEAD) * (1 + _PAGE_TABLE_SHARE))
        # A host copy goes back at the lock. One that has outlasted the lock stays beside the image.
        copy = 0 if process.state is State.LOCKED else process.host_copy_bytes
        need = max(0, image - process.helper.spare_bytes - copy)
        resident = min(need, IN_FLIGHT) if process.pid in with_file else need
        total += resident
        for limit in process.traits.limits if process.traits else ():
            # An image takes its addresses wherever its bytes are.
            needs[limit.name] += need if limit.name.startswith("RLIMIT_AS") else resident
            rooms[limit.name] = limit.room_bytes
            if limit.soft:
                soft.add(limit.name)
    if snapshot.memory_available_bytes is None:
        yield risky(HOST_ROOM, "Could not read how much host memory is available", "Try again")
    else:
        needs[_HOST_MEMORY] = total
        rooms[_HOST_MEMORY] = max(0, snapshot.memory_available_bytes - HOST_RESERVE)
    taken = _images_to_come(leaving, snapshot)
    rooms = {name: max(0, room - taken[name]) for name, room in rooms.items()}
    spare = sum(
        process.helper.spare_bytes + (0 if process.parked else process.host_copy_bytes)
        for process in snapshot.processes
        if process not in leaving
    )
    remedy = "Free memory, raise the limit, or use --disk"
    if spare:
        remedy += f". `ckpttui release` can free {size(spare)} of prepared images"

    def figures(name: str) -> str:
        return f"{name} has room for {size(rooms[name])}; the image needs {size(needs[name])}"

    short = [name for name in rooms if rooms[name] < needs[name]]
    for name in short:
        if name in soft:
            yield warn(HOST_ROOM, figures(name), "Beyond it the kernel slows the process down")
        else:
            yield risky(HOST_ROOM, figures(name), remedy)
    if rooms and not short:
        tightest = min(rooms, key=lambda name: rooms[name] - needs[name])
        yield Check(HOST_ROOM, Verdict.PASS, figures(tightest))
