"""Watches the frozen processes for `--wake`, `--for`, `lend` and `share` alike.

It says who is due, and sleeps until that may change. It also remembers the wake rules that this
process owns, so that they outlast a ledger file that vanishes or cannot be written.
"""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from ckpttui.host import clock, procfs
from ckpttui.model import (
    AWAY,
    Death,
    Freezer,
    Goal,
    Process,
    ProcessId,
    Record,
    Route,
    Snapshot,
    State,
    WakeRule,
    waits,
)
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.records.locks import Locks
from ckpttui.wake.notifier import Notifier

# Each poll reads this many sleepers afresh, for what nothing announces: a call that the driver
# itself holds. The others are read only when they show a sign.
_REREAD_PER_POLL = 12
# A regular poll comes no sooner than this many times its own CPU time after the last one.
_REST_PER_CPU_SECOND = 80
# That rest is cut to so many seconds or regular intervals, whichever is longer.
_LONGEST_REST, _MOST_INTERVALS = 8.0, 8
# Any process can notify us without pause. After a burst, we then use only this share of a core.
_MOST_CPU_SHARE, _CPU_BURST_SECONDS = 0.5, 2.0


class Cause(Enum):
    """Why a wake rule has ended."""

    THAWED = auto()
    REPLACED = auto()  # by another rule
    CANCELLED = auto()  # the process stays frozen
    DIED = auto()
    LEFT_CUDA = auto()  # it executed another program


class Ending(NamedTuple):
    process: Process
    cause: Cause

    @property
    def loss(self) -> str | None:
        """What became of the process, if it can never be thawed."""
        if self.cause is Cause.DIED:
            death = Death(self.process.pid, self.process.helper.guarded, self.process.parked)
            return death.describe(self.process.label)
        if self.cause is Cause.LEFT_CUDA:
            return f"{self.process.label} has become another program, so there is nothing to thaw"
        return None


@dataclass
class _Owned:
    process: Process  # as last seen
    record: Record  # what the ledger should say of it
    known_at: float  # a record that was written later than this knows better
    taken_from: WakeRule | None = None  # an earlier owner's rule, which ours replaces


class WakeWatcher:
    """`notify` may be called from any thread or signal handler."""

    def __init__(
        self, host: Host, route: Route, concerns: Callable[[int], bool], reads_traits: bool = False
    ) -> None:
        """A sleep ends when the record of a pid that `concerns` us changes."""
        self.own_id = procfs.identify(os.getpid())
        self.endings: list[Ending] = []  # found by the last poll
        self.ledger_problem: str | None = None
        self._ledger, self._monitor = host.ledger, Monitor(host, route, patient=False)
        self._monitor.asks_in_transitions = False
        self._monitor.reads_traits = reads_traits
        self._notifier = Notifier(host.ledger.store, concerns)
        self.notify, self.watch_opens = self._notifier.notify, self._notifier.watch_opens
        self.await_notice = self._notifier.wait
        self._cpu_debt, self._woke_at = 0.0, time.monotonic()
        self._has_sought = False  # newcomers, in the last poll
        self._owned: dict[ProcessId, _Owned] = {}
        self._frozen: dict[int, tuple[Process, str | None]] = {}  # the longest unread first
        self._due_since: dict[tuple[ProcessId, ...], float] = {}
        self._next_due_at, self._cpu_at_wake = math.inf, time.process_time()

    @property
    def owned(self) -> list[Process]:
        return [each.process for each in self._owned.values()]

    def own(self, process: Process, rule: WakeRule) -> None:
        """Takes on a rule. `process` is frozen, or is as it was just before its freeze."""
        record, just_frozen = process.ledger.record, bool(process.shares) and not process.parked
        if just_frozen or not record:
            record = None
            with suppress(OSError):
                record = self._ledger.record_of(process.id)
            if record and record.wake and record.wake.owner == self.own_id:
                self._owned[process.id] = _Owned(process, record, record.uptime or 0)
                return
        if just_frozen and record and record.freezer:
            return  # somebody has frozen it by hand since
        if just_frozen or not record:  # the freeze went unrecorded
            freezer = Freezer(rule.operator, time.time()) if just_frozen else None
            footprint = process.shares or process.image.footprint
            record = Record(process.id, 0, rule.operator, Goal.FREEZE, freezer, footprint)
        loans = tuple(dict.fromkeys((*record.loans, *filter(None, [rule.borrower]))))
        ours = replace(record, wake=replace(rule, owner=self.own_id), loans=loans)
        self._owned[process.id] = _Owned(process, ours, clock.uptime(), record.wake)

    def disown(self, processes: Iterable[ProcessId]) -> None:
        for process in processes:
            self._owned.pop(process, None)

    def poll(self, is_hurried: bool = False) -> Snapshot:
        """Raises `OSError` and `CkpttuiError`. Our own rules are in it even if unrecorded.

        A hurried poll, like one after a process has had work, may leave idle times unknown.
        """
        counters = {pid: _run_counters(seen[0]) for pid, seen in self._frozen.items()}
        notified = self._notifier.take_notified()
        unchanged = self._unchanged(counters, notified)
        # Work does not wait for a search of all processes, unless one has opened the GPU's device.
        self._has_sought = self._notifier.take_open() or not (notified and self._has_sought)
        is_hurried = is_hurried or bool(notified)
        snapshot = self._monitor.snapshot(None, unchanged, is_hurried, self._has_sought)
        self.endings, self.ledger_problem = [], snapshot.ledger_problem
        processes = {each.id: each for each in snapshot.processes}
        self._frozen = {pid: seen for pid, seen in self._frozen.items() if pid in unchanged}
        for process in snapshot.processes:
            record = process.ledger.record
            if process.state is State.CHECKPOINTED and not process.ledger.in_transition:
                self._frozen[process.pid] = process, counters.get(process.pid)
            if record and record.wake and record.wake.owner == self.own_id:
                known = self._owned.get(process.id)
                if known and process.is_ending:
                    continue  # the last poll knew more of it
                if not known or (record.uptime or 0) >= known.known_at:
                    self._owned[process.id] = _Owned(process, record, record.uptime or 0)
        for identity, owned in list(self._owned.items()):
            if cause := self._ending(owned, processes.get(identity), snapshot):
                self._end(owned, processes.get(identity), cause)
            elif identity in processes and not processes[identity].is_ending:
                processes[identity] = self._with_our_record(owned, processes[identity])
        rules = filter(None, (each.ledger.wake for each in processes.values()))
        times = (rule.due_at or 0 for rule in rules)
        self._next_due_at = min((x for x in times if x > (snapshot.uptime or 0)), default=math.inf)
        return replace(snapshot, processes=tuple(processes.values()))

    def due(self, snapshot: Snapshot) -> list[waits.Due]:
        """Whoever is due, each with the time at which we first found it so."""
        found = waits.find_due(snapshot)
        self._due_since = {x.ids: self._due_since.get(x.ids, x.since) for x in found}
        found = [replace(each, since=self._due_since[each.ids]) for each in found]
        return sorted(found, key=lambda each: each.since)

    def sleep(self, listening_to: Iterable[Process], regular: float, latest: float) -> None:
        """Until one of the processes has work, a record changes, or a rule's time comes.

        Otherwise for `regular` seconds, or longer where polls are costly, but at most `latest`.
        """
        self._notifier.listen_to(listening_to)
        spent = time.process_time() - self._cpu_at_wake
        self._cpu_debt += spent - _MOST_CPU_SHARE * (time.monotonic() - self._woke_at)
        self._woke_at = time.monotonic()
        self._cpu_debt = min(max(0.0, self._cpu_debt), 2 * _CPU_BURST_SECONDS)
        if self._cpu_debt > _CPU_BURST_SECONDS:
            time.sleep(spent / _MOST_CPU_SHARE - spent)
        costly = min(_REST_PER_CPU_SECOND * spent, max(_LONGEST_REST, _MOST_INTERVALS * regular))
        seconds = min(max(regular, costly), latest)
        self._notifier.wait(max(0, min(seconds, self._next_due_at - clock.uptime())))
        self._cpu_at_wake = time.process_time()

    def close(self) -> None:
        self._notifier.close()

    def _unchanged(
        self, counters: dict[int, str | None], notified: set[ProcessId]
    ) -> dict[int, Process]:
        """Frozen processes whose service threads have not run, and that show no other sign."""
        return {
            pid: process
            for pid, (process, before) in list(self._frozen.items())[_REREAD_PER_POLL:]
            if before and counters[pid] == before and process.id not in notified
            if not (process.ledger.pending or process.ledger.loans)
        }

    def _ending(self, owned: _Owned, process: Process | None, snapshot: Snapshot) -> Cause | None:
        identity = owned.process.id
        if process is None:
            if procfs.has_exited(identity):
                return Cause.THAWED if self._was_thawed(owned) else Cause.DIED
            unread = any(failure.pid in (None, identity.pid) for failure in snapshot.read_failures)
            return None if unread else Cause.LEFT_CUDA
        record = process.ledger.record
        if process.ledger.in_transition:
            return None
        if process.is_ending:  # a death is told once the process has gone
            return Cause.THAWED if self._was_thawed(owned) else None
        if process.state is State.RUNNING or (process.ledger.outdated and owned.record.work):
            return Cause.THAWED
        if not record or record is owned.record or (record.uptime or 0) <= owned.known_at:
            return None
        if record.wake:
            return None if _same_owner(record.wake, owned.taken_from) else Cause.REPLACED
        if process.state is State.LOCKED:
            return Cause.THAWED
        # A queued request writes a record with no freezer where ours has vanished.
        return Cause.CANCELLED if record.freezer or not owned.record.freezer else None

    def _was_thawed(self, owned: _Owned) -> bool:
        """A process can be thawed, finish its work and exit, all between two polls."""
        with suppress(OSError):
            record = self._ledger.record_of(owned.process.id)
            if record and (record.uptime or 0) > owned.known_at:
                return not (record.freezer or record.pending)
        return False

    def _end(self, owned: _Owned, process: Process | None, cause: Cause) -> None:
        del self._owned[owned.process.id]
        self.endings.append(Ending(owned.process, cause))
        # A record that still has our rule would wake a later freeze, or report a false death.
        stale = process is None or process.ledger.record is owned.record
        if cause in (Cause.THAWED, Cause.LEFT_CUDA) and stale:
            self._rewrite(owned.record, owned.record.at_rest().unfrozen(), outdated=not process)

    def _with_our_record(self, owned: _Owned, process: Process) -> Process:
        """Rewrites a record that is missing, another owner's, or left open by a killed worker."""
        entry, ours = process.ledger, owned.record
        owned.process = process
        if not process.is_at_rest or (entry.record is ours and not ours.runner):
            return process
        if process.state in AWAY and process.service:
            with suppress(OSError):
                ours = replace(ours, work=procfs.stat(process.pid, process.service.tid).work)
        ours = replace(ours.at_rest(), pending=entry.pending)
        self._rewrite(entry.record, ours, outdated=entry.outdated)
        loans = tuple(filter(procfs.may_be_alive, ours.loans))
        entry = replace(entry, record=ours, wake=ours.wake, loans=loans)
        image = replace(process.image, footprint=ours.footprint)
        return replace(process, ledger=entry, image=image)

    def _rewrite(self, expected: Record | None, record: Record, outdated: bool = False) -> None:
        """Unless somebody has written the record meanwhile. A later poll tries again."""
        process = record.process
        try:
            with Locks(self._ledger.directory) as locks:
                if locks.take_process(process.pid) and (
                    outdated or self._ledger.record_of(process) == expected
                ):
                    self._ledger.amend(process, record)
        except OSError as error:
            self.ledger_problem = f"{error.strerror} in {self._ledger.directory}"


def _same_owner(rule: WakeRule, other: WakeRule | None) -> bool:
    return other is not None and rule.owner == other.owner


def _run_counters(process: Process) -> str | None:
    return procfs.run_counters(process.pid, process.service.tid) if process.service else None
