"""Runs one request from start to end. Every face of ckpttui comes through here."""

import threading
from collections.abc import Callable

from msgspec.structs import replace

from ckpttui.control import checks, room
from ckpttui.control.execution import Execution
from ckpttui.control.locks import Locks
from ckpttui.control.plan import focus_of, make_plan
from ckpttui.events import Event, Finished, Notice, Outcome, Plan, Request, Standing
from ckpttui.model import Snapshot, Step
from ckpttui.monitor import Monitor

_WAIT_INTERVAL = 0.2
_WORTH_WAITING_FOR = {room.GPU_ROOM, checks.BUSY}


def run(
    request: Request,
    monitor: Monitor,
    emit: Callable[[Event], None],
    cancelled: threading.Event | None = None,
) -> Finished:
    """`cancelled` ends a wait. Once the first step is taken, it changes nothing."""
    cancelled = cancelled or threading.Event()
    announced = False
    while True:
        with Locks(monitor.host.ledger.directory) as locks:
            snapshot, plan = _plan_under_lock(request, monitor, locks)
            refusals = plan.refusals
            if request.dry_run or (refusals and not may_wait(request, plan)):
                emit(plan)
                return _untouched(plan, Outcome.REFUSED if refusals else Outcome.DONE)
            if not refusals and all(map(locks.take_gpu, _gpus_to_fill(plan, snapshot))):
                emit(plan)
                return Execution(request, plan, snapshot, monitor, emit).run()
        if not announced:
            announced = True
            reason = refusals[0].message if refusals else "Another restore is filling the GPU"
            emit(Notice(f"Waiting: {reason}"))
        if cancelled.wait(_WAIT_INTERVAL):
            return _untouched(plan, Outcome.REFUSED, "Stopped waiting. Nothing was touched")
        # However long the wait, it is for these processes and not for their pids.
        request = replace(request, seen=request.seen or tuple(each.id for each in plan.members))


def _plan_under_lock(request: Request, monitor: Monitor, locks: Locks) -> tuple[Snapshot, Plan]:
    """A tree's members are known only after a look, and must be looked at again once locked."""
    pids = set() if request.dry_run else set(request.pids)
    while True:
        contested = [pid for pid in sorted(pids) if not locks.take_process(pid)]
        snapshot = monitor.snapshot(focus_of(request))
        plan = make_plan(request, snapshot)
        explained = {check.pid for check in plan.refusals}
        if unexplained := [pid for pid in contested if pid not in explained]:
            working = f"Another ckpttui is working on {', '.join(map(str, unexplained))}"
            busy = checks.refuse(checks.BUSY, working, "Try again when that is over")
            plan = replace(plan, checks=(busy, *plan.checks))
        pids = {member.pid for member in plan.members if member.pid not in locks}
        if request.dry_run or plan.refusals or not pids:
            return snapshot, plan


def may_wait(request: Request, plan: Plan) -> bool:
    return request.wait and all(check.name in _WORTH_WAITING_FOR for check in plan.refusals)


def _gpus_to_fill(plan: Plan, snapshot: Snapshot) -> list[str]:
    pairs = dict(plan.gpu_pairs)
    returning = {move.pid for move in plan.moves if move.step is Step.RESTORE}
    gpus = (gpu for each in plan.members if each.pid in returning for gpu in snapshot.gpus_of(each))
    return sorted({pairs.get(gpu.uuid, gpu.uuid) for gpu in gpus})


def _untouched(plan: Plan, outcome: Outcome, error: str | None = None) -> Finished:
    standings = (Standing(each.pid, each.state, each.state, each.problem) for each in plan.members)
    return Finished(outcome, tuple(standings), error)
