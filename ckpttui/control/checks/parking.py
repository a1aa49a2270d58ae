"""Decides who can be parked, and by how much. Pure."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ckpttui.control.checks import refuse, warn
from ckpttui.model import Process, Snapshot, State
from ckpttui.model.events import Check, Request, Verdict
from ckpttui.model.gpu import ComputeMode
from ckpttui.room import account, budget
from ckpttui.support.text import size

PARK = "park"


def obstacle(process: Process, snapshot: Snapshot) -> str | None:
    """Why a park cannot give any more of its memory back."""
    parking, gpus = process.helper.parking, snapshot.gpus_of(process)
    unseen = "the helper has not seen its allocations. It will have after one freeze and thaw"
    if process.helper.guard_obstacle:
        return process.helper.guard_obstacle
    if not parking:
        return "its helper cannot park" if process.helper.guarded else unseen
    if parking.obstacle:
        return parking.obstacle
    if not process.gpu_bytes or len(gpus) != 1:
        return "NVML does not show it on exactly one GPU"
    if gpus[0].unified or gpus[0].compute_mode is ComputeMode.EXCLUSIVE:
        return f"a park would make no room on GPU {gpus[0].index}"
    if process.usage.unguarded_user:
        return f"{process.usage.unguarded_user} may use its GPU memory"
    if process.usage.ipc_files and not parking.has_seen_every_export:
        return "it may share GPU memory with another process"
    if not parking.parkable_bytes:
        return "the rest of its memory cannot be parked" if parking.parked_bytes else unseen
    return None


def has_room_for_trial(process: Process, snapshot: Snapshot) -> bool:
    """Only its first park, or copy ahead, needs free memory on its GPU."""
    known, gpus = process.helper.parking, snapshot.gpus_of(process)
    is_roomy = all((gpu.free_bytes or 0) >= account.FIRST_PARK_ROOM for gpu in gpus)
    return is_roomy or bool(known and known.is_proven)


def destination(
    request: Request, member: Process, snapshot: Snapshot
) -> tuple[State, Check | None]:
    """Where the request takes the member. The check says why, if that is not what was asked."""
    asked, pid = request.destination(member), member.pid
    if asked is State.PARKED and member.state is State.CHECKPOINTED:
        return State.CHECKPOINTED, None
    if asked is State.PARKED and member.state is not State.PARKED:
        why = obstacle(member, snapshot) if request.guard else "the guard is switched off"
        if why:
            return State.CHECKPOINTED, warn(
                PARK, f"{pid} cannot be parked: {why}", "Freezing it", pid
            )
        parks = f"{pid} will give back up to {size(bytes_to_park(request, member))}"
        return asked, Check(PARK, Verdict.PASS, parks, pid=pid)
    knows_how = member.helper.parking and member.helper.parking.has_slices
    if member.parked and asked in (State.LOCKED, State.CHECKPOINTED) and not knows_how:
        older = f"{pid} is parked, and its helper is too old to freeze it as it is"
        return State.PARKED, refuse(PARK, older, "Thaw it first", pid)
    return asked, None


def has_nothing_to_park(request: Request, member: Process) -> bool:
    """Such as a server's front process. In a group, it is left running."""
    is_to_park = request.destination(member) is State.PARKED or request.copies_ahead
    return is_to_park and member.state is State.RUNNING and member.gpu_bytes == 0


def bytes_to_park(request: Request, member: Process) -> int:
    """At least this much goes back. With 0, only the host copy is made."""
    parkable = member.helper.parking.parkable_bytes if member.helper.parking else 0
    return 0 if request.copies_ahead else min(parkable, request.park_bytes or parkable)


def check_copy_ahead(
    request: Request, members: list[Process], snapshot: Snapshot
) -> Iterator[Check]:
    """A sharer may ask only to have the zeros counted."""
    for member in members:
        why = obstacle(member, snapshot)
        if member.state is not State.RUNNING:
            why = f"it is {member.state}"
        elif not (why or has_room_for_trial(member, snapshot)):
            why = f"its first one needs {size(account.FIRST_PARK_ROOM)} free on its GPU. Make room"
        elif not (
            request.sharer or budget.keepable_bytes(member, snapshot, member.host_copy_bytes)
        ):
            why = why or "host memory has no room to spare, or its limits cannot be seen"
        if why:
            yield Check(PARK, Verdict.REFUSE, f"No copy of {member.pid}: {why}", pid=member.pid)


def once_parked(request: Request, members: list[Process], snapshot: Snapshot) -> Snapshot:
    """The GPUs as they will be when these have given their memory back."""
    freed: Counter[str] = Counter()
    for member in members:
        freed.update(dict.fromkeys(member.gpu_uuids, bytes_to_park(request, member)))
    gpus = (
        gpu if gpu.free_bytes is None else replace(gpu, free_bytes=gpu.free_bytes + freed[gpu.uuid])
        for gpu in snapshot.gpus
    )
    return replace(snapshot, gpus=tuple(gpus))
