"""Whom the screen suggests, and why. Pure."""

from typing import NamedTuple

from ckpttui.model import AWAY, Gpu, Process, Snapshot, State
from ckpttui.model.events import Request
from ckpttui.model.waits import occasion
from ckpttui.room import account, obstacles
from ckpttui.support import text

# A shorter pause is more likely a wait between two steps of work.
_IDLE_SECONDS = 60


class Proposal(NamedTuple):
    request: Request
    why: str | None = None  # where the screen, not the operator, has chosen a member


class Pairing(NamedTuple):
    leaving: Process
    returning: Process
    why: str


class MoveElsewhere(NamedTuple):
    device_map: tuple[tuple[str, str], ...]
    why: str


def idle_seconds(process: Process) -> float:
    """0 unless it is known to have been idle for a while."""
    seconds = process.activity.gpu_idle_seconds or 0
    return seconds if seconds >= _IDLE_SECONDS and not process.activity.gpu_percent else 0


def most_worth_freezing(snapshot: Snapshot) -> Process | None:
    """Of the idle processes, the one that holds the most GPU memory."""
    running = (each for each in snapshot.processes if each.state is State.RUNNING)
    idle = (each for each in running if each.gpu_bytes and idle_seconds(each))
    idle = (each for each in idle if not (each.sharing and each.sharing.is_exempt))
    return max(idle, key=lambda each: each.gpu_bytes or 0, default=None)


def swap_pairings(chosen: list[Process], snapshot: Snapshot) -> list[Pairing]:
    """Who could swap with the chosen process, or the chosen ones with each other. Best first.

    One that would free nothing that the other needs is proposed only if both were chosen.
    """
    pool, ids = chosen if len(chosen) > 1 else snapshot.processes, {each.id for each in chosen}
    ranked = [
        _ranked(leaving, returning, snapshot)
        for returning in pool
        if returning.state in AWAY
        for leaving in pool
        if leaving.state in (State.RUNNING, State.LOCKED) and ids & {leaving.id, returning.id}
        if len(chosen) > 1 or _gpus_in_common(leaving, returning, snapshot)
    ]
    return [pairing for _, pairing in sorted(ranked, key=lambda each: each[0], reverse=True)]


def fits_already(process: Process, snapshot: Snapshot) -> bool:
    """Whether a frozen or parked process could be thawed with nobody frozen for it."""
    if process.state not in AWAY or process.image_bytes is None or not snapshot.gpus:
        return False
    return obstacles.in_the_way([process], snapshot) is None


def waits_for_thaw(process: Process, snapshot: Snapshot) -> bool:
    return bool(
        process.waiting or process.ledger.pending or occasion(process, snapshot.uptime or 0)
    )


def move_elsewhere(process: Process, snapshot: Snapshot) -> MoveElsewhere | None:
    """The thaw onto the emptiest GPU of the same kind, for a frozen process whose own is full."""
    if process.state is not State.CHECKPOINTED or process.ledger.in_transition:
        return None
    home = snapshot.gpu(process.gpu_uuids[0]) if len(process.gpu_uuids) == 1 else None
    need, room = account.needed([process], snapshot), account.Account(snapshot)
    if not (home and room.short_gpu(need)) or process.bytes_in_host_copy:
        return None
    from ckpttui.control.checks.device_map import complete_map  # the first list does without it

    for gpu in sorted(snapshot.gpus, key=lambda each: -(each.free_bytes or 0)):
        device_map = ((str(home.index), str(gpu.index)),)
        pairs, _ = complete_map(device_map, snapshot)
        is_open = pairs and not obstacles.reservation_against([process], [gpu.uuid], snapshot)
        if is_open and gpu.free_bytes and not room.short_gpu({gpu.uuid: need[home.uuid]}):
            free = f"GPU {gpu.index} is of the same kind and has {text.size(gpu.free_bytes)} free"
            return MoveElsewhere(device_map, f"GPU {home.index} has no room for it, but {free}")
    return None


def _gpus_in_common(leaving: Process, returning: Process, snapshot: Snapshot) -> list[Gpu]:
    """Where a GPU is unknown, those that they may have in common."""
    held = snapshot.gpus_of(leaving) if leaving.shares != () else ()
    return [gpu for gpu in snapshot.gpus_of(returning) if gpu in held]


def _ranked(
    leaving: Process, returning: Process, snapshot: Snapshot
) -> tuple[tuple[float, ...], Pairing]:
    shared = _gpus_in_common(leaving, returning, snapshot)
    room = sum(gpu.free_bytes or 0 for gpu in shared) + (leaving.gpu_bytes or 0)
    fits = bool(shared and returning.image_bytes and room >= returning.image_bytes)
    reasons = [f"{leaving.pid} frees nothing that {returning.pid} needs"]
    if shared:
        reasons = [f"{leaving.pid} frees {text.size(leaving.gpu_bytes)} on GPU {shared[0].index}"]
    if fits:
        reasons.append(f"which leaves room for {returning.pid}")
    if idle := idle_seconds(leaving):
        reasons.append(f"it has been idle for {text.age(idle)}")
    if returning.waiting:
        reasons.append(f"{returning.pid} has work waiting")
    rank = (bool(shared), fits, bool(returning.waiting), idle, leaving.gpu_bytes or 0)
    return rank, Pairing(leaving, returning, ", ".join(reasons))
