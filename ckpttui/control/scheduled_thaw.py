"""The second half of a freeze that ends by itself: sleeping until there is a reason to thaw."""

import math
import os
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.control.locks import Locks
from ckpttui.control.queueing import Ticket
from ckpttui.control.runner import Runner
from ckpttui.control.schedule_checks import to_thaw_later
from ckpttui.errors import HelperUnavailable
from ckpttui.helper.status import StatusPage
from ckpttui.host import clock, procfs
from ckpttui.host.system import Host
from ckpttui.model import Goal, Process, ProcessId, Selection, Snapshot, State
from ckpttui.model.events import Event, Finished, Notice, Outcome, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.support import log, text

# A look finds what nothing announces: a call that the driver holds, an exit, another's thaw.
_LOOK_INTERVAL = 5.0
_LOOK_INTERVAL_WITHOUT_LENDER = 1.0
_LISTENING_SECONDS = 3600.0

Emit = Callable[[Event], None]
# Runs a request's steps as a transition of its own in the history.
Recorded = Callable[[Request, Callable[[Emit], Finished]], Finished]


class ScheduledThaw:
    """`cancel`, `hurry` and `lender_left` may be called from any thread or signal handler."""

    def __init__(self, freeze: Request, host: Host) -> None:
        self._freeze, self._host = freeze, host
        self._monitor = Monitor(host, freeze.route)
        self._ticket = Ticket(host.ledger, Goal.THAW)
        self._members: tuple[ProcessId, ...] = ()
        self._began_at, self._due_at = 0.0, math.inf  # both on `clock.uptime`
        self._have_work: set[ProcessId] = set()
        self._woken_by_work = self._hurried = self._lender_left = self._gpu_unused = False
        self._cancelled = threading.Event()
        self._nudges: queue.SimpleQueue[None] = queue.SimpleQueue()

    def begin(self, frozen: Iterable[Process], emit: Emit) -> None:
        """`frozen` is the members as they were before the freeze. Monitors show it from now on."""
        self._members = tuple(each.id for each in to_thaw_later(self._freeze, frozen))
        self._began_at = clock.uptime()
        self._due_at = self._began_at + (self._freeze.thaw_after or math.inf)
        for member in self._members if self._freeze.wake else ():
            threading.Thread(target=self._listen, args=(member,), daemon=True).start()
        if problem := self._look():
            emit(
                Notice(f"warning: The coming thaw is unrecorded, so no monitor shows it: {problem}")
            )

    def cancel(self) -> None:
        self._cancelled.set()
        self._nudges.put(None)

    def hurry(self) -> None:
        """The worker is told to end, and must leave nobody frozen with no one to thaw them."""
        self._hurried = not self._freeze.borrower  # a borrower keeps the GPU while it runs
        self._nudges.put(None)

    def lender_left(self) -> None:
        self._lender_left = bool(self._freeze.borrower)
        self._nudges.put(None)

    def run(self, recorded: Recorded) -> Finished:
        with self._ticket:
            finished = Finished(Outcome.DONE)
            while reason := self._await_reason():
                asked = self._members
                finished = self._thaw(reason, recorded)
                if finished.outcome is Outcome.DONE and finished.standings:
                    return finished
                # If a member has left, that may be what ended it, and the rest still count on us.
                self._look()
                if self._members == asked and not self._cancelled.is_set():
                    return finished
            if self._members:
                return Finished(Outcome.REFUSED, error="The thaw was cancelled")
            return finished

    def _thaw(self, reason: str, recorded: Recorded) -> Finished:
        request = self._freeze.thaw_of(self._members, reason)

        def steps(emit: Emit) -> Finished:
            runner = Runner(request, self._host, emit, self._ticket, self._monitor)
            return runner.run_unattended(self._cancelled, self._still_wanted)

        return recorded(request, steps)

    def _await_reason(self) -> str | None:
        """None if it was cancelled, or if nobody is left to thaw."""
        while self._members and not self._cancelled.is_set():
            if reason := self._reason():
                return reason
            interval = _LOOK_INTERVAL_WITHOUT_LENDER if self._lender_left else _LOOK_INTERVAL
            try:
                self._nudges.get(timeout=max(0, min(interval, self._due_at - clock.uptime())))
            except queue.Empty:
                self._look()
        return None

    def _reason(self) -> str | None:
        working = [str(each.pid) for each in self._members if each in self._have_work]
        self._woken_by_work = bool(working)
        if working:
            return f"{', '.join(working)} had work"
        if self._freeze.thaw_after and clock.uptime() >= self._due_at:
            return f"it was frozen for {text.duration(self._freeze.thaw_after)}"
        if self._hurried:
            return "the process that was to thaw it later was told to end"
        if borrower := self._freeze.borrower:
            with suppress(OSError):  # then the next look may tell
                if not procfs.is_alive(borrower):
                    return f"{borrower.pid}, which had borrowed the GPU, ended"
            if self._gpu_unused:
                return f"the lender had gone, and {borrower.pid} was not using the GPU"
        return None

    def _listen(self, member: ProcessId) -> None:
        try:
            if page := StatusPage.find(member.pid):
                with page:
                    while not page.await_work(_LISTENING_SECONDS):
                        continue
                self._have_work.add(member)
                self._nudges.put(None)
        except (HelperUnavailable, OSError, ValueError) as error:
            log.write(f"The guard of {member.pid} cannot be heard, so it will wake late", error)

    def _look(self) -> str | None:
        """Returns what went wrong, if anything. One bad look must not end the sleep."""
        try:
            snapshot = self._monitor.snapshot(Selection(tuple(each.pid for each in self._members)))
            members = self._update(snapshot)
            self._gpu_unused = self._lender_left and not self._may_be_borrowed(snapshot)
            left = self._freeze.thaw_after and self._due_at - clock.uptime()
            schedule = replace(self._freeze, thaw_after=left).schedule
            assert schedule
            with Locks(self._host.ledger.directory) as locks:
                self._ticket.withdraw(locks, keep=self._members)
                self._ticket.show(members, schedule.reason, locks, schedule)
        except OSError as error:
            return error.strerror or str(error)
        return None

    def _update(self, snapshot: Snapshot) -> list[Process]:
        self._members = tuple(each for each in self._members if self._is_ours(each, snapshot))
        members = [each for each in snapshot.processes if each.id in self._members]
        if self._freeze.wake:
            self._have_work.update(each.id for each in members if each.waiting)
        return members

    def _still_wanted(self, snapshot: Snapshot) -> tuple[ProcessId, ...]:
        """Nobody, if the one that had work has left: the others sleep on."""
        self._update(snapshot)
        lapsed = self._woken_by_work and self._have_work.isdisjoint(self._members)
        return () if lapsed else self._members

    def _is_ours(self, member: ProcessId, snapshot: Snapshot) -> bool:
        """Whether it is still in the freeze that we are to end."""
        if not procfs.is_alive(member) or member.pid in snapshot.bystanders:
            return False
        process = snapshot.process(member.pid)
        if process is None or process.ledger.in_transition:
            return True
        began_at, pending = clock.booted_at() + self._began_at, process.ledger.pending
        frozen_again = process.freezer and process.freezer.at > began_at
        theirs = pending and pending.schedule and pending.runner.pid != os.getpid()
        replaced = pending and theirs and pending.since > began_at
        return not (process.state in (State.RUNNING, State.LOCKED) or frozen_again or replaced)

    def _may_be_borrowed(self, snapshot: Snapshot) -> bool:
        assert self._freeze.borrower
        family = Selection((self._freeze.borrower.pid,), tree=True)
        others = (each for each in snapshot.processes if each.id not in self._members)
        return bool(snapshot.gaps) or any(map(family.covers, others))
