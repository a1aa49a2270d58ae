"""Checks for room in host memory for an image. Pure."""

from collections import Counter
from collections.abc import Collection, Iterator

from ckpttui.control.checks import risky, warn
from ckpttui.model import Process, Snapshot, State
from ckpttui.model.events import Check, Verdict
from ckpttui.room.account import most_held
from ckpttui.room.budget import (
    HOST_MEMORY,
    IMAGE_OVERHEAD,
    IN_FLIGHT,
    claimed_by_others,
    limits_of,
    memory_for_image,
)
from ckpttui.support.text import size

HOST_ROOM = "host-room"


def _most_held_anywhere(unmatched: list[Process], snapshot: Snapshot) -> int:
    return sum(most_held(gpu, unmatched, snapshot) for gpu in snapshot.gpus)


def most_image_bytes(process: Process, snapshot: Snapshot) -> int:
    known = process.footprint_bytes
    return (_most_held_anywhere([process], snapshot) if known is None else known) + IMAGE_OVERHEAD


def in_host_memory(
    leaving: list[Process], snapshot: Snapshot, with_file: Collection[int] = ()
) -> Iterator[Check]:
    """Each image counts in full, zeros included, unless its pid is among those `with_file`."""
    if not leaving:
        return
    needs: Counter[str] = Counter()
    rooms: dict[str, int] = {}
    soft = set()
    unmatched = [process for process in leaving if process.gpu_bytes is None]
    unclaimed = _most_held_anywhere(unmatched, snapshot)
    for process in leaving:
        footprint = process.gpu_bytes  # what is parked reads as zeros, which take no memory
        if footprint is None:
            footprint = min(_most_held_anywhere([process], snapshot), unclaimed)
            unclaimed -= footprint
            unknown = f"NVML does not say how much GPU memory {process.pid} holds"
            assumed = f"Assuming the most that it can be, {size(footprint)}" if footprint else None
            yield warn(HOST_ROOM, unknown, assumed, process.pid)
        if process.traits and process.traits.limits_hidden:
            hidden = f"Not all of {process.pid}'s cgroups can be seen, so a limit may be missed"
            yield warn("cgroup", hidden, "In a container, use --cgroupns=host", process.pid)
        image = memory_for_image(footprint)
        # A host copy goes back at the lock. One that has outlasted the lock stays beside the image.
        copy = process.host_copy_bytes if process.state is State.RUNNING else 0
        resident = need = max(0, image - process.helper.spare_bytes - copy)
        if process.pid in with_file:  # then that much of a parked process's copy goes to disk first
            freed = process.host_copy_bytes if process.parked else copy
            resident = max(0, min(image - process.helper.spare_bytes, IN_FLIGHT) - freed)
        for limit in limits_of(process, snapshot):
            # An image takes its addresses wherever its bytes are.
            needs[limit.name] += need + process.parked_bytes if limit.on_addresses else resident
            rooms[limit.name] = limit.room_bytes
            if limit.soft:
                soft.add(limit.name)
    if snapshot.memory_available_bytes is None:
        yield risky(HOST_ROOM, "Could not read how much host memory is available", "Try again")
        del rooms[HOST_MEMORY]
    taken = claimed_by_others(leaving, snapshot)
    rooms = {name: max(0, room - taken[name]) for name, room in rooms.items()}
    spare = sum(
        process.helper.spare_bytes + (0 if process.bytes_in_host_copy else process.host_copy_bytes)
        for process in snapshot.processes
        if process not in leaving
    )
    remedy = "Free memory, raise the limit, or use --disk"
    if spare:
        remedy += f". `ckpttui release` can free {size(spare)} of prepared images and copies"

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
