"""Thaws processes as their wake rules fall due, and as they fit. Unlike a sharer, it evicts nobody.

A worker runs this after a freeze with a wake rule, and for the sleepers of a sharer that stops.
"""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ckpttui.control.parallel import MOST_AT_ONCE
from ckpttui.errors import CkpttuiError
from ckpttui.host import clock, procfs
from ckpttui.model import Process, ProcessId, Snapshot, WakeRule, waits
from ckpttui.model.events import Emit, Finished, Notice, Outcome, Request
from ckpttui.records.host import Host
from ckpttui.records.locks import Locks
from ckpttui.room.account import Account, Room, needed
from ckpttui.room.obstacles import Obstacle, in_the_way
from ckpttui.support import log
from ckpttui.wake.watcher import Cause, WakeWatcher

_POLL_INTERVAL, _POLL_INTERVAL_IN_A_LOAN, _POLL_INTERVAL_WHILE_DUE = 5.0, 1.0, 0.2
_POLL_INTERVAL_AFTER_ERROR = 1.0
_PAUSE_AFTER_REFUSAL = 1.0

# Runs a request as a transition of its own in the history.
RunRequest = Callable[[Request], Finished]


class _Thaw(NamedTuple):
    due: waits.Due
    room: Room
    result: Future[Finished]


class Waker:
    """`hurry`, `dismiss` and `notify` may be called from any thread or signal handler."""

    def __init__(self, request: Request, host: Host, run: RunRequest, emit: Emit) -> None:
        """`request` is the freeze, or the hand-over. The thaws take their options from it."""
        self._request, self._ledger, self._run, self._emit = request, host.ledger, run, emit
        self._members: dict[int, ProcessId] = {}
        self._watcher = WakeWatcher(host, request.route, self._members.__contains__)
        self.notify = self._watcher.notify
        self._thaws: list[_Thaw] = []
        self._due: set[ProcessId] = set()
        self._not_before: dict[tuple[ProcessId, ...], float] = {}
        self._told: dict[tuple[ProcessId, ...], str] = {}
        self._hurried = self._dismissed = False
        self._finished = Finished(Outcome.DONE)
        self._losses: list[str] = []

    def begin(self, members: Iterable[Process], rule: WakeRule, owned: list[Process]) -> None:
        """`owned` are those of the `members` that have this rule. Monitors show it from now on."""
        self._members.update((each.pid, each.id) for each in members)
        for process in owned:
            self._watcher.own(process, rule)

    def record(self) -> None:
        """Writes the rules to the ledger now, so that they show as soon as the client returns."""
        with suppress(CkpttuiError, OSError):
            self._poll()

    def hurry(self) -> None:
        """We are told to end, and must leave nobody frozen with no one to thaw them."""
        self._hurried = not self._request.borrower  # a borrower keeps the GPU while it runs
        self.notify()

    def dismiss(self) -> None:
        self._dismissed = True
        self.notify()

    def run(self) -> Finished:
        """Until every rule has ended, and any loan too."""
        with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
            while True:
                self._collect_thaws()
                interval = _POLL_INTERVAL_IN_A_LOAN if self._request.borrower else _POLL_INTERVAL
                try:
                    snapshot = self._poll()
                    if self._dismissed or self._start_thaws(snapshot, pool):
                        interval = _POLL_INTERVAL_WHILE_DUE
                    if not self._thaws and self._is_over():
                        break
                except Exception as error:  # even after a bug of ours, somebody has to thaw them
                    cause = log.explain(error)
                    unexamined = Obstacle(f"The processes could not be examined: {cause}")
                    self._report_obstacle((), unexamined)
                    interval = _POLL_INTERVAL_AFTER_ERROR
                sleepers = (x for x in self._watcher.owned if x.is_asleep and x.id not in self._due)
                self._watcher.sleep(sleepers, interval, math.inf)
        self._watcher.close()
        if self._losses:
            errors = filter(None, (self._finished.error, *self._losses))
            return replace(self._finished, outcome=Outcome.FAILED, error=". ".join(errors))
        return self._finished

    def _poll(self) -> Snapshot:
        if self._hurried:
            self._hurried = False
            for process in self._watcher.owned:
                rule = process.ledger.wake or WakeRule()
                self._watcher.own(process, replace(rule, seconds=0, since=clock.uptime()))
        snapshot = self._watcher.poll()
        for ending in self._watcher.endings:
            if ending.loss:
                self._losses.append(ending.loss)
            elif ending.cause is Cause.CANCELLED:
                self._finished = Finished(Outcome.REFUSED, error="The thaw was cancelled")
        return snapshot

    def _start_thaws(self, snapshot: Snapshot, pool: ThreadPoolExecutor) -> bool:
        """Returns whether anybody is due, and has to wait."""
        account, someone_waits = Account(snapshot), False
        under_way = {each for thaw in self._thaws for each in thaw.due.ids}
        for thaw in (
            each for each in self._thaws if account.targets.keys().isdisjoint(each.due.ids)
        ):
            account.promise(thaw.room)
        all_due = self._watcher.due(snapshot)
        self._due = {each for due in all_due for each in due.ids}
        for due in all_due:
            if due.owner != self._watcher.own_id or not under_way.isdisjoint(due.ids):
                continue
            obstacle = in_the_way(due.members, snapshot, account)
            if obstacle or clock.uptime() < self._not_before.get(due.ids, 0):
                someone_waits = True
                self._report_obstacle(due.ids, obstacle)
                continue
            account.promise(room := needed(due.members, snapshot))
            request = replace(self._request.thaw_of(due.ids, due.reason), wait=False)
            self._thaws.append(_Thaw(due, room, pool.submit(self._run, request)))
            self._thaws[-1].result.add_done_callback(lambda _: self.notify())
        return someone_waits

    def _collect_thaws(self) -> None:
        for thaw in [each for each in self._thaws if each.result.done()]:
            self._thaws.remove(thaw)
            finished, ids = thaw.result.result(), thaw.due.ids
            lost_a_member = not all(map(procfs.may_be_alive, ids))
            if finished.outcome is Outcome.REFUSED or (finished.error and lost_a_member):
                self._not_before[ids] = clock.uptime() + _PAUSE_AFTER_REFUSAL
                if ids not in self._told:  # the figures in a refusal change with each attempt
                    self._report_obstacle(ids, Obstacle(finished.error or "It was refused"))
                continue
            self._watcher.disown(ids)
            if self._finished.outcome is not Outcome.FAILED:
                self._finished = finished
            if finished.outcome is Outcome.FAILED:
                self._amend_each(ids, wake=None)

    def _is_over(self) -> bool:
        borrower = self._request.borrower
        if self._dismissed:
            return self._end_loan()
        return not self._watcher.owned and not (borrower and procfs.is_alive(borrower))

    def _end_loan(self) -> bool:
        """The borrower lives on, so the records must stop naming it. False if one is busy."""
        self._watcher.disown(self._members.values())
        with Locks(self._ledger.directory) as locks:
            for process in self._members.values():
                record = self._ledger.record_of(process)
                if record and self._request.borrower in record.loans:
                    if not locks.take_process(process.pid):
                        return False
                    record = self._ledger.record_of(process) or record
                    loans = tuple(x for x in record.loans if x != self._request.borrower)
                    ours = record.wake and record.wake.owner == self._watcher.own_id
                    wake = None if ours else record.wake
                    with suppress(OSError):
                        self._ledger.amend(process, record, loans=loans, wake=wake)
        return True

    def _amend_each(self, processes: Iterable[ProcessId], **changes: object) -> None:
        with suppress(OSError), Locks(self._ledger.directory) as locks:
            for process in processes:
                if locks.take_process(process.pid) and (record := self._ledger.record_of(process)):
                    self._ledger.amend(process, record, **changes)

    def _report_obstacle(self, ids: tuple[ProcessId, ...], obstacle: Obstacle | None) -> None:
        # A change of holder would otherwise be told for each of hundreds of waiting processes.
        if obstacle and obstacle.cause != self._told.get(ids):
            self._told[ids] = obstacle.cause
            self._emit(Notice(f"Waiting: {obstacle.text}", queued=True))
            pids = " ".join(str(each.pid) for each in ids)
            log.write(f"The thaw of {pids} waits: {obstacle.text}")
