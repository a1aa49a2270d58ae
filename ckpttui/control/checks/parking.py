"""Decides who can be parked, and what becomes of a parked member in a freeze. Pure."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ckpttui.control.checks import room, warn
from ckpttui.helper import library
from ckpttui.model import Process, Snapshot, State
from ckpttui.model.events import Check, Request, Verdict
from ckpttui.model.gpu import ComputeMode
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
    if process.traits and not library.can_park(process.traits.libcuda_branch):
        return "its libcuda is not one whose ioctls are known"
    if not process.gpu_bytes or len(gpus) != 1:
        return "NVML does not show it on exactly one GPU"
    if gpus[0].unified or gpus[0].compute_mode is ComputeMode.EXCLUSIVE:
        return f"a park would make no room on GPU {gpus[0].index}"
    if process.usage.may_have_peers:
        return "it may share GPU memory with another process"
    if not parking.parkable_bytes:
        return "the rest of its memory cannot be parked" if parking.parked_bytes else unseen
    return None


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
    if asked is State.CHECKPOINTED and member.state is State.PARKED and _may_stay(request, member):
        found = *room.on_gpus([member], [], snapshot, {}), *room.for_checkpoint([member], snapshot)
        if any(check.verdict is Verdict.REFUSE for check in found):
            stays = f"{pid} stays parked, since its memory has no room to come back for a freeze"
            return State.PARKED, warn(PARK, stays, None, pid)
    return asked, None


def _may_stay(request: Request, member: Process) -> bool:
    """Whether the freeze is only there to keep it off the GPU, and not to get an image."""
    needs_image = request.disk or request.saved_in or request.sharer
    return not needs_image and bool(request.wake_rule or member.ledger.wake)


def bytes_to_park(request: Request, member: Process) -> int:
    """At least this much goes back. With 0, only the host copy is made."""
    parkable = member.helper.parking.parkable_bytes if member.helper.parking else 0
    return 0 if request.copies_ahead else min(parkable, request.park_bytes or parkable)


def check_copy_ahead(members: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    for member in members:
        why = obstacle(member, snapshot)
        if member.state is not State.RUNNING:
            why = f"it is {member.state}"
        elif not may_keep_copy(member):
            why = why or "it has a memory limit of its own, which the copy would count against"
        if why:
            yield Check(PARK, Verdict.REFUSE, f"No copy of {member.pid}: {why}", pid=member.pid)


def may_keep_copy(member: Process) -> bool:
    """The kernel cannot reclaim pinned memory, so under a limit it could get the process killed.

    A limit that covers ckpttui too is watched as the host's memory is.
    """
    traits = member.traits
    return bool(
        traits and not traits.limits_hidden and all(x.covers_ckpttui for x in traits.limits)
    )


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
