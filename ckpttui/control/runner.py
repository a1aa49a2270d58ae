"""Runs one request from start to end. The screen, the commands and the API all use it."""

import math
import threading
import time

from msgspec.structs import replace

from ckpttui.control import checks, descriptors, staging, turns
from ckpttui.control.bookkeeping import Bookkeeper
from ckpttui.control.checks import placement, room, unreadable, wake_rules
from ckpttui.control.execution import Execution
from ckpttui.control.plan import make_plan, override
from ckpttui.control.queueing import QueueEntry
from ckpttui.errors import Refused
from ckpttui.model import Goal, Snapshot, State
from ckpttui.model.events import (
    Check,
    Emit,
    Event,
    Finished,
    Notice,
    Outcome,
    Plan,
    Request,
    Standing,
)
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.records.locks import Locks
from ckpttui.support import log, text

_WAIT_INTERVAL = 0.2
_LONGEST_PAUSE = 60.0
# The refusals that `--wait` waits out, by the check's name.
_WORTH_WAITING_FOR = {
    *(room.GPU_ROOM, wake_rules.LENT, wake_rules.RESERVED),
    *(checks.BUSY, checks.STOPPED, turns.HELD),
}
# These refusals do not start a wait, but neither do they end one that has begun.
_TRANSIENT = {checks.TRACED, unreadable.UNREADABLE}
# Monitors show these reasons. Each is written once, so it holds no figure that could change.
_REASONS = {
    room.GPU_ROOM: "There is no room on the GPU",
    checks.BUSY: "A process is busy, or slow to answer",
}


def run(
    request: Request,
    host: Host,
    emit: Emit,
    cancelled: threading.Event | None = None,
    monitor: Monitor | None = None,
) -> Finished:
    """`cancelled` ends a wait. Steps that have begun are finished or undone regardless.

    For a freeze with a wake rule, this runs only the freeze. The rule's owner runs the thaw.
    A `monitor` from an earlier request saves reading again what has not changed.
    """
    cancellation = cancelled or threading.Event()

    def run_steps(part: Request, emit: Emit, held: Locks | None) -> Finished:
        with QueueEntry(host.ledger, part) as entry:
            reader = monitor or Monitor(host, request.route)
            return Runner(part, host, reader, emit, entry, held).run(cancellation)

    if request.goal in (Goal.SAVE, Goal.LOAD):
        from ckpttui.control.saving.load import Load
        from ckpttui.control.saving.save import Save

        return (Save if request.goal is Goal.SAVE else Load)(
            request, host, emit, cancellation, run_steps
        ).run()
    return run_steps(request, emit, held=None)


def may_wait(request: Request, plan: Plan) -> bool:
    """Every request waits for its turn on the GPU. Other obstacles are waited out on request."""
    obstacles = {check.name for check in plan.refusals} - {turns.TURN}
    return obstacles <= _WORTH_WAITING_FOR if request.wait else not obstacles


class Runner:
    def __init__(
        self,
        request: Request,
        host: Host,
        monitor: Monitor,
        emit: Emit,
        entry: QueueEntry,
        held: Locks | None,
    ) -> None:
        """`held` has the locks that a longer transition, such as a save, holds throughout."""
        self._request, self._host, self._emit = request, host, emit
        self._entry, self._held = entry, held
        self._monitor = monitor
        self._gpu_lock = turns.GpuLock()
        self._plan = Plan((), (), ())
        self._queued_for: str | None = None  # the reason, while the request is queued
        self._sent_notices: set[str] = set()
        self._pause = _WAIT_INTERVAL
        # The attempts that took steps, lost the room, and were undone.
        self._undone_attempts = 0
        self._states_at_first: dict[int, State | None] = {}

    def run(self, cancelled: threading.Event) -> Finished:
        timeout = self._request.wait_timeout
        deadline = time.monotonic() + (timeout or math.inf)
        while not (finished := self._attempt()):
            # Remember which processes these are, since a pid may be reused during a long wait.
            seen = {each.pid: each.id for each in self._plan.members}
            seen |= {each.pid: each for each in self._request.seen}
            self._request = replace(self._request, seen=tuple(seen.values()))
            left = deadline - time.monotonic()
            if timeout and left <= 0:
                return self._give_up(f"Gave up after {text.duration(timeout)}")
            if cancelled.wait(min(self._pause, left)):
                return self._give_up("Stopped waiting")
        return self._over_all_attempts(finished)

    def _attempt(self) -> Finished | None:
        """Locks and plans, and then refuses, queues or executes. Returns `None` if it queued."""
        self._pause = _WAIT_INTERVAL
        with Locks(self._host.ledger.directory, self._held) as locks:
            try:
                snapshot = self._lock_and_plan(locks)
            except Refused as refusal:
                return self._untouched(Outcome.REFUSED, str(refusal))
            except OSError as error:
                return self._after_failed_snapshot(error)
            if self._request.dry_run or not self._may_go_on():
                self._emit(self._plan)
                return self._untouched(Outcome.REFUSED if self._plan.refusals else Outcome.DONE)
            if self._plan.refusals:
                self._queue(self._plan.refusals[0], locks)
                return None
            return self._execute(snapshot, locks)

    def _lock_and_plan(self, locks: Locks) -> Snapshot:
        """Makes a new plan. If that has no refusal, every lock that it needs is held."""
        request = self._request
        descriptors.require(len(request.pids))
        if self._queued_for or request.dry_run:
            # Locking the processes at every poll would turn other operators away as busy.
            snapshot = self._monitor.snapshot(request.selection)
            plan = make_plan(request, snapshot, placement.check_directory)
            self._plan = self._with_gpu_lock(plan, snapshot, locks)
            if self._plan.refusals or request.dry_run:
                return snapshot
        snapshot, plan = self._plan_under_lock(locks)
        self._plan = self._with_gpu_lock(plan, snapshot, locks)
        return snapshot

    def _plan_under_lock(self, locks: Locks) -> tuple[Snapshot, Plan]:
        """A snapshot finds a tree's members. Once they are locked, another one is taken."""
        pids = set(self._request.pids)
        while True:
            contested = [pid for pid in sorted(pids) if not locks.take_process(pid)]
            snapshot = self._monitor.snapshot(self._request.selection)
            plan = make_plan(self._request, snapshot, placement.check_directory)
            explained = {check.pid for check in plan.refusals}
            if unexplained := [pid for pid in contested if pid not in explained]:
                working = f"Another ckpttui is working on {', '.join(map(str, unexplained))}"
                busy = checks.refuse(checks.BUSY, working, "Try again when that is over")
                plan = replace(plan, checks=(busy, *plan.checks))
            descriptors.require(len(plan.members))
            pids = {member.pid for member in plan.members if member.pid not in locks}
            if plan.refusals or not pids:
                return snapshot, plan

    def _with_gpu_lock(self, plan: Plan, snapshot: Snapshot, locks: Locks) -> Plan:
        if plan.refusals or self._request.dry_run:
            return plan
        found = self._gpu_lock.take(locks, _gpus_to_fill(plan, snapshot), snapshot)
        if self._request.force:
            found = [override(check) for check in found]
        return replace(plan, checks=(*found, *plan.checks))

    def _may_go_on(self) -> bool:
        """A request that is queued already also outlasts a member that is slow to answer."""
        plan = self._plan
        if self._queued_for and self._request.wait:
            silent = {each.pid for each in plan.members if each.service and not each.state}
            lasting = (
                check
                for check in plan.refusals
                if check.name not in _TRANSIENT
                and not (check.name == "state" and check.pid in silent)
            )
            plan = replace(plan, checks=tuple(lasting))
        return may_wait(self._request, plan)

    def _execute(self, snapshot: Snapshot, locks: Locks) -> Finished | None:
        request, plan, host = self._request, self._plan, self._host
        self._queued_for = None
        if request.force:
            # Their locks are held by now, unless the operator has chosen to do without.
            self._gpu_lock.skip(_gpus_to_fill(plan, snapshot))
        self._emit(plan)
        if request.goal.is_staging and not request.copies_ahead:
            self._entry.withdraw(locks)
            return staging.run(request, plan, snapshot, host, self._emit)
        execution = Execution(
            request, plan, snapshot, host, self._monitor, self._forward, locks, self._gpu_lock
        )
        finished = execution.run(once_recorded=lambda: self._entry.withdraw(locks))
        if execution.park_failed and all(x.state is x.before for x in finished.standings):
            instead = ". Freezing instead" if request.goal is Goal.PARK or request.park else ""
            self._emit(Notice(f"warning: {finished.error}{instead}"))
            self._request, self._pause = request.as_freeze(), 0
            return None
        if request.sets_wake_rule and finished.outcome is Outcome.DONE:
            Bookkeeper(host.ledger, request, self._emit_once).record_wake_rules(plan.members)
        if request.wait and execution.obstacle:
            self._queue_again(finished, execution.obstacle, locks)
            return None
        return finished

    def _forward(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._sent_notices.add(event.text)
        self._emit(event)

    def _emit_once(self, event: Event) -> None:
        if isinstance(event, Notice) and event.text not in self._sent_notices:
            self._forward(event)

    def _after_failed_snapshot(self, error: OSError) -> Finished | None:
        cause = f"The processes could not be examined: {error.strerror or error}"
        if not self._queued_for:
            return self._untouched(Outcome.REFUSED, f"{cause}. Try again")
        # One failed snapshot must not end a wait that nobody may be watching.
        if (
            notice := Notice(f"{cause}. Still waiting", queued=True)
        ).text not in self._sent_notices:
            log.write(cause, error)
        self._emit_once(notice)
        return None

    def _queue_again(self, finished: Finished, obstacle: Check, locks: Locks) -> None:
        """The room went between the plan and the restore, and any steps have been undone."""
        if finished.outcome is Outcome.FAILED:
            for standing in finished.standings:
                self._states_at_first.setdefault(standing.pid, standing.before)
            # Each such attempt pauses processes, so one that keeps failing must become rare.
            self._undone_attempts += 1
            self._pause = min(_LONGEST_PAUSE, _WAIT_INTERVAL * 2 ** min(self._undone_attempts, 16))
        states = {standing.pid: standing.state for standing in finished.standings}
        members = (
            replace(each, state=states[each.pid], ledger=replace(each.ledger, pending=None))
            for each in self._plan.members
        )
        self._plan = replace(self._plan, members=tuple(members))
        self._queue(obstacle, locks)

    def _queue(self, obstacle: Check, locks: Locks) -> None:
        reason, problem = _REASONS.get(obstacle.name, obstacle.message), None
        try:
            self._entry.show(self._plan.members, reason, self._needs_only_room(), locks)
        except OSError as error:
            problem = f"{error.strerror} in {self._host.ledger.directory}"
        if reason != self._queued_for:
            self._queued_for = reason
            self._emit(Notice(f"Waiting: {obstacle.message}", queued=True))
            log.write(f"Queued the {self._request.label}: {obstacle.message}")
        if problem:
            self._emit_once(Notice(f"The wait is unrecorded, so no monitor shows it: {problem}"))

    def _needs_only_room(self) -> bool:
        """Whether the request could go on if a sharer made room on its members' GPUs."""
        request, for_room = self._request, {room.GPU_ROOM, wake_rules.RESERVED, turns.TURN}
        returns = request.goal in (Goal.THAW, Goal.RESTORE, Goal.SWAP) and not request.device_map
        return returns and all(check.name in for_room for check in self._plan.refusals)

    def _give_up(self, how: str) -> Finished:
        error = f"{how}. {self._queued_for}"
        if not self._undone_attempts:
            error += ". Nothing was touched"
        return self._over_all_attempts(self._untouched(Outcome.REFUSED, error))

    def _untouched(self, outcome: Outcome, error: str | None = None) -> Finished:
        members = self._plan.members
        standings = (Standing(each.pid, each.state, each.state, each.problem) for each in members)
        return Finished(outcome, tuple(standings), error)

    def _over_all_attempts(self, last: Finished) -> Finished:
        """Turns a refusal into a failure if an earlier attempt took steps.

        A refusal would say that nothing was touched.
        """
        standings = (
            replace(each, before=self._states_at_first.get(each.pid, each.before))
            for each in last.standings
        )
        failed = self._undone_attempts and last.outcome is Outcome.REFUSED
        outcome = Outcome.FAILED if failed else last.outcome
        return replace(last, outcome=outcome, standings=tuple(standings))


def _gpus_to_fill(plan: Plan, snapshot: Snapshot) -> set[str]:
    returning = {move.pid for move in plan.moves if move.step.fills_gpu}
    members = (member for member in plan.members if member.pid in returning)
    return room.gpus_filled_by(members, snapshot, dict(plan.gpu_pairs))
