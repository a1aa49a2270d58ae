"""A request that waits: how every monitor comes to show it, and how another terminal cancels it.

The ledger shows one queued request for a process, but there can be several. So each also holds
a shared lock on the process, by which `cancel` finds them all, even when nothing is recorded.
"""

import fcntl
import os
import signal
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.control import gaps
from ckpttui.control.locks import Locks, holders_of
from ckpttui.control.signals import send_signal
from ckpttui.errors import CkpttuiError, ProcessGone, Refused
from ckpttui.host import clock, procfs
from ckpttui.host.ledger import Ledger
from ckpttui.host.system import operator_name
from ckpttui.model import Goal, Pending, Process, ProcessId, Record, Selection
from ckpttui.model.events import Request
from ckpttui.model.records import Schedule
from ckpttui.monitor.snapshots import Monitor
from ckpttui.support.py310 import Self

# Other programs ignore this signal, so a forged record cannot make root kill one of them.
CANCEL_SIGNAL = signal.SIGURG
_CANCEL_DEADLINE = 30.0
_CANCEL_INTERVAL = 0.05


class Ticket:
    """One request's place in the queue. It costs nothing until the request has to wait."""

    def __init__(self, ledger: Ledger, goal: Goal) -> None:
        self._ledger, self._goal = ledger, goal
        self._pending: Pending | None = None
        self._marks: dict[ProcessId, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with Locks(self._ledger.directory) as locks:
            self.withdraw(locks)

    def show(
        self,
        members: Iterable[Process],
        reason: str,
        locks: Locks,
        schedule: Schedule | None = None,
    ) -> None:
        """Call it at every look, since a member that is in a transition is left for later.

        Raises `OSError` if the ledger cannot be written.
        """
        first = self._pending
        if first is None or bool(first.schedule) != bool(schedule):
            runner = procfs.identify(os.getpid())
            first = Pending(runner, operator_name(), self._goal, time.time(), reason, schedule)
        ours = self._pending = replace(first, reason=reason)
        outdated = []
        for member in members:
            self._mark(member.id)
            shown = member.ledger.pending
            # Another's thaw that is not due yet gives way to whatever comes after it.
            if shown != ours and (shown is None or shown.runner == ours.runner or shown.schedule):
                outdated.append(member)
        for member in outdated:
            if not member.ledger.in_transition and locks.take_process(member.pid):
                self._record(member.id, ours)

    def withdraw(self, locks: Locks, keep: Collection[ProcessId] = ()) -> None:
        for process in [each for each in self._marks if each not in keep]:
            fd = self._marks.pop(process)
            # A record that stays behind is ignored once this runner has exited.
            with suppress(OSError):
                if locks.take_process(process.pid):
                    self._record(process, None)
            os.close(fd)

    def _mark(self, process: ProcessId) -> None:
        if process not in self._marks:
            with suppress(*procfs.GONE, PermissionError):
                self._marks[process] = os.open(_mark_path(process.pid), os.O_RDONLY)
                fcntl.flock(self._marks[process], fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _record(self, process: ProcessId, pending: Pending | None) -> None:
        """The caller holds the process's lock, so no transition is writing its record."""
        assert self._pending
        record = self._ledger.records_of([process.pid]).get(process.pid)
        if record and record.process != process:
            return  # its pid has a new owner, which the next plan will say
        shown = record.pending if record else None
        if pending or (shown and shown.runner == self._pending.runner):
            record = record or Record(process, 0, self._pending.operator, self._goal)
            if freezer := record.freezer:
                # The ledger takes a record's times to be on the clock as it is at the write.
                frozen_at = clock.on_todays_clock(freezer.at, record)
                record = replace(record, freezer=replace(freezer, at=frozen_at))
            self._ledger.write(replace(record, pending=pending, written_at=time.time()))


def queued(monitor: Monitor, selection: Selection) -> list[Process]:
    """Those of the processes that a request is queued for. Raises `Refused` if there are none."""
    snapshot = monitor.snapshot(selection)
    for check in gaps.hiding_members(
        Request(Goal.THAW, selection.pids, tree=selection.tree), snapshot
    ):
        raise Refused(check.text)
    found = [each for each in snapshot.processes if selection.covers(each) and _runners(each)]
    if not found:
        pids = ", ".join(map(str, selection.pids))
        raise Refused(f"Nothing is queued for {pids}. See `ckpttui list`")
    return found


def cancel(monitor: Monitor, selection: Selection) -> list[Process]:
    """Ends every request that is queued for the processes. Returns them as they were."""
    members = queued(monitor, selection)
    for member in members:
        for runner in _runners(member):
            with suppress(ProcessGone):
                send_signal(runner, CANCEL_SIGNAL)
    until = time.monotonic() + _CANCEL_DEADLINE
    before = {member.id: member for member in members}
    while True:
        # Asked before the snapshot, so that one which left the queue to begin shows in it.
        marked = any(_marked_by(member.pid) for member in members)
        now = [each for each in monitor.snapshot(selection).processes if each.id in before]
        if not marked and not any(each.ledger.pending for each in now):
            break
        if time.monotonic() > until:
            runners = sorted({runner.pid for each in now for runner in _runners(each)})
            pids = " ".join(map(str, runners))
            raise CkpttuiError(f"The queued request does not answer. End it: kill -KILL {pids}")
        time.sleep(_CANCEL_INTERVAL)
    for process in now:
        was = before[process.id]
        changed = was.state and process.state and process.state is not was.state
        if not was.ledger.in_transition and (process.ledger.in_transition or changed):
            raise CkpttuiError(f"Too late: a transition of {process.pid} began. See `ckpttui list`")
    return members


def _mark_path(pid: int) -> str:
    """Like /proc/PID/fd, only those who may act on the process can open it."""
    return f"/proc/{pid}/ns"


def _marked_by(pid: int) -> set[ProcessId]:
    runners = set()
    with suppress(*procfs.GONE):
        for holder in holders_of(os.stat(_mark_path(pid))):
            with suppress(*procfs.GONE):
                runners.add(procfs.identify(holder))
    return runners


def _runners(process: Process) -> set[ProcessId]:
    return _marked_by(process.pid) | (
        {process.ledger.pending.runner} if process.ledger.pending else set()
    )
