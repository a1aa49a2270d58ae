"""Checks that a freeze's wake rule can be met, and whether a waiting thaw may start. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ckpttui.control.checks import refuse, risky, warn
from ckpttui.model import AWAY, Process, Snapshot
from ckpttui.model.events import Check, Request
from ckpttui.room import obstacles
from ckpttui.support.text import size

_SCHEDULE = "schedule"
LENT, RESERVED = "gpu-lent", "gpu-reserved"


def takes_rule(request: Request, member: Process) -> bool:
    """Whether the request's wake rule replaces the member's.

    A loan does not take over a process that was frozen by hand, or that another loan will thaw.
    """
    if not request.borrower or member.state not in AWAY:
        return True
    rule = member.ledger.wake
    return bool(rule and rule.borrower not in member.ledger.loans)


def to_thaw_later(request: Request, members: Iterable[Process]) -> list[Process]:
    return [each for each in members if takes_rule(request, each)]


def for_freeze(
    request: Request, members: tuple[Process, ...], snapshot: Snapshot
) -> Iterator[Check]:
    if not request.sets_wake_rule:
        return
    if request.wake_rule:
        if not request.sharer:
            yield from _fit_together(to_thaw_later(request, members), snapshot)
        return
    for member in members:
        if (rule := member.ledger.wake) and takes_rule(request, member):
            ends = f"{member.pid} {rule.outlook(snapshot.uptime)}. This freeze keeps it frozen"
            yield warn(_SCHEDULE, ends, "Use --wake or --for to have it come back", member.pid)


def for_thaw(
    request: Request, returning: list[Process], gpu_uuids: set[str], snapshot: Snapshot
) -> Iterator[Check]:
    """A reservation holds up a waiting or automatic thaw. For any other, a loan only warns."""
    if not (reservation := obstacles.reservation_against(returning, gpu_uuids, snapshot)):
        return
    message = obstacles.describe_reservation(reservation)
    if request.respects_reservations:
        yield risky(LENT if reservation.loan else RESERVED, message, "Thaw it without --wait")
    elif reservation.loan:
        yield warn(LENT, message, "This thaw takes room from that command")


def _fit_together(members: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """Members that were frozen at different times may never have been on the GPU together."""
    needs: Counter[str] = Counter()
    for member in members:
        for share in member.shares or member.image.footprint:
            needs[share.gpu_uuid] += (share.bytes or 0) + member.parked_bytes
    for gpu in snapshot.gpus:
        if gpu.total_bytes and needs[gpu.uuid] > gpu.total_bytes:
            never = (
                f"They could never be thawed together: they need {size(needs[gpu.uuid])}, "
                f"and GPU {gpu.index} has {size(gpu.total_bytes)}"
            )
            yield refuse(_SCHEDULE, never, "Give each a command of its own")
