"""Shows a waiting request to every monitor, and cancels it from another terminal.

The ledger shows one queued request for a process, but there can be several. So each also holds
a shared lock on the process, by which `cancel` finds them all, even when nothing is recorded.
"""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.control.checks import unreadable
from ckpttui.control.signals import send_signal
from ckpttui.errors import CkpttuiError, ProcessGone, Refused
from ckpttui.host import procfs
from ckpttui.host.system import operator_name
from ckpttui.model import Goal, Pending, Process, ProcessId, Selection, WakeRule
from ckpttui.model.events import Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.records.ledger import Ledger
from ckpttui.records.locks import Locks, join_queue, queued_for
from ckpttui.support.py310 import Self

# Other programs ignore this signal, so a forged record cannot make root kill one of them.
CANCEL_SIGNAL = signal.SIGURG
_CANCEL_DEADLINE = 30.0
_CANCEL_INTERVAL = 0.05


class QueueEntry:
    """One request's place in the queue. It costs nothing until the request has to wait."""

    def __init__(self, ledger: Ledger, request: Request) -> None:
        self._ledger, self._request = ledger, request
        self._pending: Pending | None = None
        self._queue_fds: dict[ProcessId, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with Locks(self._ledger.directory) as locks:
            self.withdraw(locks)

    def show(self, members: Iterable[Process], reason: str, needs_room: bool, locks: Locks) -> None:
        """Records the wait. Call it at every poll, since it skips members in a transition.

        Raises `OSError` if the ledger cannot be written.
        """
        request, runner = self._request, procfs.identify(os.getpid())
        first = self._pending or Pending(runner, operator_name(), request.goal, time.time(), reason)
        by_hand = not request.automatic
        ours = self._pending = replace(first, reason=reason, needs_room=needs_room, by_hand=by_hand)
        outdated = []
        for member in members:
            if member.id not in self._queue_fds:
                with suppress(*procfs.GONE, PermissionError):
                    self._queue_fds[member.id] = join_queue(member.pid)
            shown = member.ledger.pending
            if shown != ours and (shown is None or shown.runner == runner):
                outdated.append(member)
        for member in outdated:
            if not member.ledger.in_transition and locks.take_process(member.pid):
                self._ledger.amend(member.id, self._ledger.record_of(member.id), pending=ours)

    def withdraw(self, locks: Locks) -> None:
        while self._queue_fds:
            process, fd = self._queue_fds.popitem()
            # A record that stays behind is ignored once this runner has exited.
            with suppress(OSError):
                record = locks.take_process(process.pid) and self._ledger.record_of(process)
                if record and record.pending and record.pending.runner.pid == os.getpid():
                    self._ledger.amend(process, record, pending=None)
            os.close(fd)


def queued(monitor: Monitor, selection: Selection) -> list[Process]:
    """Lists the processes that have a thaw to cancel. Raises `Refused` if there are none."""
    snapshot = monitor.snapshot(selection)
    request = Request(Goal.THAW, selection.pids, tree=selection.tree)
    for check in unreadable.hiding_members(request, snapshot):
        raise Refused(check.text)
    members = [each for each in snapshot.processes if selection.covers(each)]
    if found := [each for each in members if _runners(each)]:
        return found
    advice = "See `ckpttui list`"
    if any(each.is_asleep for each in members):
        advice = "To keep a sleeper frozen, run `ckpttui freeze` on it"
    raise Refused(f"Nothing is queued for {', '.join(map(str, selection.pids))}. {advice}")


def cancel(host: Host, monitor: Monitor, selection: Selection) -> list[Process]:
    """Ends the queued requests and the wake rules of the processes. Returns them as they were."""
    members = queued(monitor, selection)
    # The signal comes first, because it fails for those who may not cancel.
    for runner in {runner for member in members for runner in _runners(member)}:
        with suppress(ProcessGone):
            send_signal(runner, CANCEL_SIGNAL)
    until = time.monotonic() + _CANCEL_DEADLINE
    before = {member.id: member for member in members}
    while True:
        removed = [_remove_rule(host, each, rule) for each in members if (rule := _rule_of(each))]
        # Read the queue before the snapshot. A request that has left the queue to start its steps
        # then shows in the snapshot.
        waiting = any(queued_for(member.pid) for member in members)
        now = [each for each in monitor.snapshot(selection).processes if each.id in before]
        if all(removed) and not waiting and not any(each.ledger.pending for each in now):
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


def _rule_of(process: Process) -> WakeRule | None:
    """Returns the rule to cancel. A sharer's sleeper has one only after a hand-over."""
    rule = process.ledger.wake
    return rule if rule and (not rule.shared or rule.seconds is not None) else None


def _remove_rule(host: Host, member: Process, rule: WakeRule) -> bool:
    """Removes the rule from the member and its group. Returns False if one of them is busy."""
    ledger, done = host.ledger, True
    with Locks(ledger.directory) as locks:
        for record in ledger.records_of([member.pid] if rule.shared else host.pids()).values():
            if record.wake and record.wake.owner == rule.owner:
                if not locks.take_process(record.process.pid):
                    done = False
                elif latest := ledger.record_of(record.process):
                    ledger.amend(record.process, latest, wake=None)
    return done


def _runners(process: Process) -> set[ProcessId]:
    pending, rule = process.ledger.pending, _rule_of(process)
    recorded = (pending.runner if pending else None, rule.owner if rule else None)
    return queued_for(process.pid) | set(filter(None, recorded))
