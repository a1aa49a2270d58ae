"""Runs one request from start to end. Every face of ckpttui comes through here."""

import math
import threading
import time
from collections.abc import Callable

from msgspec.structs import replace

from ckpttui.control import (
    checks,
    descriptors,
    gaps,
    placement,
    room,
    schedule_checks,
    staging,
    turns,
)
from ckpttui.control.execution import Execution
from ckpttui.control.locks import FurtherLocks, Locks
from ckpttui.control.plan import make_plan, override
from ckpttui.control.queueing import Ticket
from ckpttui.errors import Refused, StepFailed
from ckpttui.host.system import Host
from ckpttui.model import Goal, ProcessId, Snapshot, State, Step
from ckpttui.model.events import (
    Check,
    Event,
    Finished,
    Notice,
    Outcome,
    Plan,
    Request,
    Standing,
    Verdict,
)
from ckpttui.monitor.snapshots import Monitor
from ckpttui.support import log, text

_WAIT_INTERVAL = 0.2
_LONGEST_PAUSE = 60.0
_WORTH_WAITING_FOR = {room.GPU_ROOM, checks.BUSY, turns.HELD}
_PASSING = {"stopped", "traced", gaps.UNREADABLE}
# What monitors show. It is written once, so it holds no figure that could go out of date.
_REASONS = {
    room.GPU_ROOM: "There is no room on the GPU",
    checks.BUSY: "A process is busy, or slow to answer",
}


def run(
    request: Request,
    host: Host,
    emit: Callable[[Event], None],
    cancelled: threading.Event | None = None,
) -> Finished:
    """`cancelled` ends a wait. Steps that have begun are finished or undone regardless.

    Of a freeze that ends by itself this is only the freeze: the worker sees to the thaw.
    """
    cancellation = cancelled or threading.Event()

    def run_steps(part: Request, emit: Callable[[Event], None], held: Locks | None) -> Finished:
        with Ticket(host.ledger, part.goal) as ticket:
            monitor = Monitor(host, part.route)
            return Runner(part, host, emit, ticket, monitor, held).run(cancellation)

    if request.goal in (Goal.SAVE, Goal.LOAD):
        from ckpttui.control.saving import SaveOrLoad

        return SaveOrLoad(request, host, emit, cancellation, run_steps).run()
    return run_steps(request, emit, held=None)


def may_wait(request: Request, plan: Plan) -> bool:
    """Every request waits for its turn on the GPU; for anything else, only if it asked to."""
    obstacles = {check.name for check in plan.refusals} - {turns.TURN}
    return obstacles <= _WORTH_WAITING_FOR if request.wait else not obstacles


class Runner:
    def __init__(
        self,
        request: Request,
        host: Host,
        emit: Callable[[Event], None],
        ticket: Ticket,
        monitor: Monitor,
        held: Locks | None = None,
    ) -> None:
        self._held = held
        self._request, self._host, self._emit, self._ticket = request, host, emit, ticket
        self._monitor = monitor
        self._still_wanted: Callable[[Snapshot], tuple[ProcessId, ...]] | None = None
        self._turn = turns.Turn()
        self._plan = Plan((), (), ())
        self._announced: str | None = None  # the reason, while the request is queued
        self._unrecorded = False
        self._last_bad_look: str | None = None
        self._pause = _WAIT_INTERVAL
        # The attempts that took steps, lost the room, and were undone.
        self._setbacks = 0
        self._states_at_first: dict[int, State | None] = {}

    def run(self, cancelled: threading.Event) -> Finished:
        timeout = self._request.wait_timeout
        deadline = time.monotonic() + (timeout or math.inf)
        while not (finished := self._attempt()):
            # However long the wait, it is for these processes and not for their pids.
            seen = {each.pid: each.id for each in self._plan.members}
            seen |= {each.pid: each for each in self._request.seen}
            self._request = replace(self._request, seen=tuple(seen.values()))
            left = deadline - time.monotonic()
            if timeout and left <= 0:
                return self._give_up(f"Gave up after {text.duration(timeout)}")
            if cancelled.wait(min(self._pause, left)):
                return self._give_up("Stopped waiting")
        return self._over_all_attempts(finished)

    def run_unattended(
        self, cancelled: threading.Event, still_wanted: Callable[[Snapshot], tuple[ProcessId, ...]]
    ) -> Finished:
        """Nobody is there to ask again, so it goes on for whichever members are still wanted."""
        self._still_wanted = still_wanted
        return self.run(cancelled)

    @property
    def _outlasts_trouble(self) -> bool:
        return bool(self._announced or self._still_wanted)

    def _attempt(self) -> Finished | None:
        """None means that the request is queued."""
        self._pause = _WAIT_INTERVAL
        with FurtherLocks(self._host.ledger.directory, self._held) as locks:
            try:
                snapshot = self._look(locks)
            except Refused as refusal:
                return self._untouched(Outcome.REFUSED, str(refusal))
            except OSError as error:
                cause = f"The processes could not be examined: {error.strerror or error}"
                if not self._outlasts_trouble:
                    return self._untouched(Outcome.REFUSED, f"{cause}. Try again")
                # One bad look must not end a wait that nobody may be watching.
                if cause != self._last_bad_look:
                    self._last_bad_look = cause
                    self._emit(Notice(f"{cause}. Still waiting", queued=True))
                    log.write(cause, error)
                return None
            request, plan = self._request, self._plan
            if request.dry_run or not (may_wait(request, plan) or self._passing_trouble()):
                self._emit(plan)
                return self._untouched(Outcome.REFUSED if plan.refusals else Outcome.DONE)
            if plan.refusals:
                self._queue(plan.refusals[0], locks)
                return None
            return self._execute(snapshot, locks)

    def _passing_trouble(self) -> bool:
        """A queued request outlasts a member that is paused or slow to answer for a while."""
        silent = {each.pid for each in self._plan.members if each.service and not each.state}
        lasting = (
            check
            for check in self._plan.refusals
            if check.name not in _PASSING and not (check.name == "state" and check.pid in silent)
        )
        rest = replace(self._plan, checks=tuple(lasting))
        return self._outlasts_trouble and self._request.wait and may_wait(self._request, rest)

    def _execute(self, snapshot: Snapshot, locks: Locks) -> Finished | None:
        self._announced = None
        if self._request.force:
            # Their locks are held by now, unless the operator has chosen to do without.
            self._turn.skip(_gpus_to_fill(self._plan, snapshot))
        self._emit(self._plan)
        if self._request.goal.is_staging:
            self._ticket.withdraw(locks)
            return staging.run(self._request, self._plan, snapshot, self._host, self._emit)
        execution = Execution(
            self._request,
            self._plan,
            snapshot,
            self._host,
            self._monitor,
            self._heed,
            locks,
            self._turn,
        )
        finished = execution.run(once_recorded=lambda: self._ticket.withdraw(locks))
        if not (self._request.wait and execution.obstacle):
            return finished
        if finished.outcome is Outcome.FAILED:
            for standing in finished.standings:
                self._states_at_first.setdefault(standing.pid, standing.before)
            # Each such attempt pauses processes, so one that keeps failing must become rare.
            self._setbacks += 1
            self._pause = min(_LONGEST_PAUSE, _WAIT_INTERVAL * 2 ** min(self._setbacks, 16))
        states = {standing.pid: standing.state for standing in finished.standings}
        members = (
            replace(each, state=states[each.pid], ledger=replace(each.ledger, pending=None))
            for each in self._plan.members
        )
        self._plan = replace(self._plan, members=tuple(members))
        self._queue(execution.obstacle, locks)
        return None

    def _heed(self, event: Event) -> None:
        """Only attaching can show that the guard does not fit, and that is before any step."""
        if isinstance(event, Notice) and event.check:
            check = schedule_checks.insist_on_guard(self._request, event.check)
            if check.verdict is Verdict.REFUSE:
                raise StepFailed(check.text)
        self._emit(event)

    def _look(self, locks: Locks) -> Snapshot:
        """Makes a new plan. If that has no refusal, every lock that it needs is held."""
        request = self._request
        descriptors.require(len(request.pids))
        if self._announced or request.dry_run:
            # Locking the processes at every look would turn other operators away as busy.
            snapshot = self._monitor.snapshot(request.selection)
            self._plan = self._with_turn(self._plan_for(snapshot, locks), snapshot, locks)
            if self._plan.refusals or request.dry_run:
                return snapshot
        snapshot, plan = self._plan_under_lock(locks)
        self._plan = self._with_turn(plan, snapshot, locks)
        return snapshot

    def _plan_under_lock(self, locks: Locks) -> tuple[Snapshot, Plan]:
        """A tree's members are known only after a look, and need another once locked."""
        pids = set(self._request.pids)
        while True:
            contested = [pid for pid in sorted(pids) if not locks.take_process(pid)]
            snapshot = self._monitor.snapshot(self._request.selection)
            plan = self._plan_for(snapshot, locks)
            explained = {check.pid for check in plan.refusals}
            if unexplained := [pid for pid in contested if pid not in explained]:
                working = f"Another ckpttui is working on {', '.join(map(str, unexplained))}"
                busy = checks.refuse(checks.BUSY, working, "Try again when that is over")
                plan = replace(plan, checks=(busy, *plan.checks))
            descriptors.require(len(plan.members))
            pids = {member.pid for member in plan.members if member.pid not in locks}
            if plan.refusals or not pids:
                return snapshot, plan

    def _plan_for(self, snapshot: Snapshot, locks: Locks) -> Plan:
        if self._still_wanted:
            self._request = self._request.for_exactly(self._still_wanted(snapshot))
            self._ticket.withdraw(locks, keep=self._request.seen)
        plan = make_plan(self._request, snapshot)
        return schedule_checks.with_checks(self._request, plan, snapshot)

    def _with_turn(self, plan: Plan, snapshot: Snapshot, locks: Locks) -> Plan:
        unusable = placement.check_directory(self._request, plan, snapshot)
        plan = replace(plan, checks=(*unusable, *plan.checks))
        if plan.refusals or self._request.dry_run:
            return plan
        gpus = _gpus_to_fill(plan, snapshot)
        found = self._turn.take(locks, gpus, snapshot)
        if self._request.force:
            found = [override(check) for check in found]
        return replace(plan, checks=(*found, *plan.checks))

    def _queue(self, obstacle: Check, locks: Locks) -> None:
        reason = _REASONS.get(obstacle.name, obstacle.message)
        problem = None
        try:
            self._ticket.show(self._plan.members, reason, locks)
        except OSError as error:
            problem = f"{error.strerror} in {self._host.ledger.directory}"
        if reason != self._announced:
            self._announced = reason
            self._emit(Notice(f"Waiting: {obstacle.message}", queued=True))
            log.write(f"Queued the {self._request.label}: {obstacle.message}")
        if problem and not self._unrecorded:
            self._unrecorded = True
            self._emit(Notice(f"The wait is unrecorded, so no monitor shows it: {problem}"))

    def _give_up(self, how: str) -> Finished:
        error = f"{how}. {self._announced}" + ". Nothing was touched" * (not self._setbacks)
        return self._over_all_attempts(self._untouched(Outcome.REFUSED, error))

    def _untouched(self, outcome: Outcome, error: str | None = None) -> Finished:
        members = self._plan.members
        standings = (Standing(each.pid, each.state, each.state, each.problem) for each in members)
        return Finished(outcome, tuple(standings), error)

    def _over_all_attempts(self, last: Finished) -> Finished:
        """A refusal promises that nothing was touched, which an earlier attempt makes untrue."""
        standings = (
            replace(each, before=self._states_at_first.get(each.pid, each.before))
            for each in last.standings
        )
        failed = self._setbacks and last.outcome is Outcome.REFUSED
        outcome = Outcome.FAILED if failed else last.outcome
        return replace(last, outcome=outcome, standings=tuple(standings))


def _gpus_to_fill(plan: Plan, snapshot: Snapshot) -> set[str]:
    returning = {move.pid for move in plan.moves if move.step is Step.RESTORE}
    members = (member for member in plan.members if member.pid in returning)
    return turns.gpus_filled_by(members, snapshot, dict(plan.gpu_pairs))
