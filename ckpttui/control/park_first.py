"""Gives a freeze that has no room for its whole image a way to leave the zeros out. Pure.

The driver cannot be stopped in a checkpoint, so room is set aside for every byte of an image. A
park counts the zeros first, takes room only for the rest, and is undone if that is lacking. What
is parked then reads as zeros in the checkpoint.
"""

from msgspec.structs import replace

from ckpttui.control.checks import host_memory, parking, warn
from ckpttui.control.checks.directory import DISK
from ckpttui.model import Goal, Process, Snapshot, State, Step
from ckpttui.model.events import Move, Plan, Request

_ABOUT_ROOM = (host_memory.HOST_ROOM, DISK)
_FREEZING = (Goal.FREEZE, Goal.SWAP)  # the first part of a save is a freeze too


def if_refused(request: Request, plan: Plan, snapshot: Snapshot) -> Plan:
    """The plan with parks before its checkpoints, if that takes away every refusal."""
    is_plain = not (request.disk or request.keep_image or request.park or request.never_parks)
    if not (request.goal in _FREEZING and request.guard and request.boost and is_plain):
        return plan
    if not plan.refusals or any(check.name not in _ABOUT_ROOM for check in plan.refusals):
        return plan
    leaving = [each for each in plan.members if Move(each.pid, Step.CHECKPOINT) in plan.moves]
    parkers = [x for x in leaving if x.state is State.RUNNING and not parking.obstacle(x, snapshot)]
    afterwards = [_once_parked(each) if each in parkers else each for each in leaving]
    why = "has no room for its whole image, so it is parked first, which leaves its zeros out"
    checks = (
        *(warn(parking.PARK, f"{each.pid} {why}", None, each.pid) for each in parkers),
        *(check for check in plan.checks if check.name not in _ABOUT_ROOM),
        *host_memory.in_host_memory(afterwards, snapshot),
    )
    # Nothing runs in between, since the guard holds the work of a parked process.
    parks = (Move(each.pid, step) for step in (Step.PARK, Step.LOCK) for each in parkers)
    locks = [move for move in plan.moves if move.step is Step.LOCK]
    moves = (*locks, *parks, *(move for move in plan.moves if move not in locks))
    other = replace(plan, moves=moves, checks=checks)
    return other if parkers and not other.refusals else plan


def _once_parked(member: Process) -> Process:
    known = member.helper.parking
    assert known and member.shares
    (share,), count = member.shares, known.parkable_bytes
    helper = replace(member.helper, parking=replace(known, parked_bytes=count, parkable_bytes=0))
    rest = replace(share, bytes=max(0, (share.bytes or 0) - count))
    return replace(member, state=State.PARKED, shares=(rest,), helper=helper)
