"""Can a freeze that is to end by itself keep that promise, and for whom? Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ckpttui.control.checks import refuse, warn
from ckpttui.control.guarding import GUARD
from ckpttui.model import Goal, Process, Snapshot, State
from ckpttui.model.events import Check, Plan, Request, Verdict
from ckpttui.support.text import size

_SCHEDULE = "schedule"


def was_to_stay_frozen(member: Process) -> bool:
    pending = member.ledger.pending
    return member.state is State.CHECKPOINTED and not (pending and pending.schedule)


def to_thaw_later(request: Request, members: Iterable[Process]) -> list[Process]:
    """A loan gives back what it took. It does not undo somebody else's freeze."""
    return [each for each in members if not (request.borrower and was_to_stay_frozen(each))]


def insist_on_guard(request: Request, check: Check) -> Check:
    """Only the guard can say that a frozen process has work."""
    if not request.wake or check.name != GUARD or check.verdict is Verdict.PASS:
        return check
    needed = f"--wake needs the guard, and {check.pid} cannot have it"
    return refuse(GUARD, needed, check.remedy, check.pid)


def with_checks(request: Request, plan: Plan, snapshot: Snapshot) -> Plan:
    if request.goal is not Goal.FREEZE:
        return plan
    found = [insist_on_guard(request, check) for check in plan.checks]
    if request.schedule:
        found += _fit_together(to_thaw_later(request, plan.members), snapshot)
    for member in plan.members:
        pid, pending = member.pid, member.ledger.pending
        if pending and pending.schedule and not request.schedule:
            still = f"{pid} still {pending.outlook(snapshot.taken_at)}"
            found.append(warn(_SCHEDULE, still, f"To stop that: ckpttui thaw --cancel {pid}", pid))
    return replace(plan, checks=tuple(found))


def _fit_together(members: list[Process], snapshot: Snapshot) -> Iterator[Check]:
    """Those that were frozen at different times may never have been on the GPU together."""
    needs: Counter[str] = Counter()
    for member in members:
        for share in member.shares or member.image.footprint:
            needs[share.gpu_uuid] += share.bytes or 0
    for gpu in snapshot.gpus:
        if gpu.total_bytes and needs[gpu.uuid] > gpu.total_bytes:
            never = (
                f"They could never be thawed together: they need {size(needs[gpu.uuid])}, "
                f"and GPU {gpu.index} has {size(gpu.total_bytes)}"
            )
            yield refuse(_SCHEDULE, never, "Give each a command of its own")
