"""Builds snapshots of the whole host."""

import os
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from ckpttui.driver import Driver
from ckpttui.errors import CkpttuiError, ProcessGone, how_to_get_permission
from ckpttui.host import attribution, clock, orphans, procfs, system
from ckpttui.host.deadline import ONE_SNAPSHOT_FACTOR, Deadlines, Overdue
from ckpttui.host.discovery import Discovery, Found, Threads
from ckpttui.host.faults import read_failure_from
from ckpttui.host.holdings import LimitReader, holder_name
from ckpttui.model import (
    Death,
    Gpu,
    Override,
    Process,
    ProcessId,
    ReadFailure,
    Record,
    Reservation,
    Route,
    Selection,
    Snapshot,
    State,
)
from ckpttui.model.sharers import SharerInfo
from ckpttui.model.usage import with_waits_under_way
from ckpttui.monitor.idleness import IdleTracker
from ckpttui.monitor.other_processes import read_other_process
from ckpttui.monitor.tracking import READ_DEADLINE, Tracker
from ckpttui.records import overrides, rosters
from ckpttui.records.host import Host
from ckpttui.support.text import UNKNOWN

T = TypeVar("T")

_SCAN_DEADLINE = 3.0
_ORPHANS_MAX_AGE = 5.0
_OLDEST_GIVEN = 0.1
_MOST_READINGS = 3  # of one process in one snapshot


class Monitor:
    """It changes no process. Not for use from two threads at once."""

    def __init__(self, host: Host, route: Route = Route.AUTO, patient: bool = True) -> None:
        """A screen is not `patient`: it shows what is slow as slow, and polls again."""
        self._host, self._driver, self._patient = host, Driver(route), patient
        # Otherwise a process keeps its last state meanwhile, and no question waits behind a step.
        self.asks_in_transitions = True
        self.reads_traits = False  # of each process that has GPU memory or a host copy
        self.given: Snapshot | None = None  # another monitor's, for the next snapshot alone
        self._deadlines = Deadlines()
        self._may_wait = True
        self._discovery = Discovery()
        self._idleness = IdleTracker(host)
        self._found: dict[int, Threads] = {}
        self._trackers: dict[int, Tracker] = {}
        self._others: dict[int, Process] = {}
        self._orphans: tuple[orphans.Orphan, ...] = ()
        self._overrides: dict[ProcessId, tuple[Override, ...]] = {}
        self._orphans_sought_for: set[int] = set()
        self._orphans_sought_at = 0.0

    def sibling(self, patient: bool = True) -> "Monitor":
        """For another thread."""
        return Monitor(self._host, self._driver.route, patient)

    def snapshot(
        self,
        selection: Selection | None = None,
        unchanged: Mapping[int, Process] | None = None,
        is_hurried: bool = False,
        seeks_newcomers: bool = True,
    ) -> Snapshot:
        """With a selection, only its processes are asked for their state, and read in depth.

        Other frozen processes are then left out, since no check looks at them. `unchanged` holds
        processes from an earlier snapshot, which are read again only if their record has changed.
        What could not be read is in the `read_failures`, and is never taken for absent.
        """
        self._may_wait = self._patient or selection is not None
        given, self.given = self.given, None
        if given and selection and self._still_holds(given, selection.pids):
            return self._with_sharing(given)
        nvml = self._host.nvml
        gpus = nvml.gpus(self._may_wait)
        warnings = [nvml.problem] if nvml.problem else []
        warnings += [f"GPU {gpu.index}: {gpu.problem}." for gpu in gpus if gpu.problem]
        named = set(selection.pids) if selection else set()
        holders = {share.pid for gpu in gpus for share in gpu.shares or ()}
        read_failures = self._scan(holders | named, seeks_newcomers)
        records, ledger_problem = self._records(list(self._found))
        processes, unread = [], set(self._found)
        for pid in unread - holders - named:
            record, earlier = records.get(pid), (unchanged or {}).get(pid)
            if earlier and record and earlier.ledger.record == record:
                processes.append(earlier)
                unread.remove(pid)
            elif selection and not selection.tree and _is_plainly_frozen(record):
                unread.remove(pid)
        named_first = sorted(unread, key=lambda pid: (pid not in named, pid))
        readings = self._read_with_records(named_first, records, selection, read_failures)
        read, unmatched = attribution.attribute(readings, gpus)
        read = [self._trackers[each.pid].with_gpus(each, gpus) for each in read]
        processes += [each for each in read if selection or not each.has_no_gpu]
        if self.reads_traits:
            limits = LimitReader()
            processes = [self._with_traits(each, limits) for each in processes]
        missing = named - {process.pid for process in processes}
        bystanders = self._bystanders(missing, read_failures)
        processes += self._stand_for(read_failures, named, processes)
        if read_failures and not processes and self._patient and not selection:
            failure = next(iter(read_failures.values()))
            raise CkpttuiError(f"{failure.message}. {failure.remedy}")
        if ledger_problem:
            warnings.append(f"{ledger_problem}.")
            # Without the records, a transition in progress looks like an abandoned one.
            processes = [replace(process, alarm=None) for process in processes]
        warnings += list(
            {x.cause: f"{x.message}. {x.remedy}." for x in read_failures.values()}.values()
        )
        holder_names = self._holder_names(gpus) if selection else {}
        if unseen := {share.pid for share in unmatched}:
            if keepers := self._find_orphans(unseen):
                holder_names |= dict.fromkeys(unseen, orphans.holder_name(keepers))
            warnings.append(attribution.describe_unmatched(unmatched, keepers))
        if foreign := sum(process.is_forbidden for process in processes):
            remedy = how_to_get_permission()
            warnings.append(f"No permission to ask {foreign} of the processes. {remedy}.")
        (memory_total, memory_available), machine = system.memory(), os.uname()
        snapshot = Snapshot(
            taken_at=time.time(),
            uptime=clock.uptime(),
            hostname=machine.nodename,
            machine=machine.machine,
            driver_version=nvml.driver_version(),
            simulated=self._host.simulated,
            device_prefix=self._host.device_prefix,
            cannot_save=self._host.cannot_save(),
            memory_total_bytes=memory_total,
            memory_available_bytes=memory_available,
            thp=system.thp_mode(),
            gpus=gpus,
            processes=tuple(sorted(processes, key=lambda process: process.pid)),
            bystanders=bystanders,
            starting=tuple(each.pid for each in read if each.has_no_gpu),
            thread_owners=_thread_owners(missing - bystanders),
            deaths=self.deaths(missing - bystanders) if missing - bystanders else (),
            warnings=tuple(warnings),
            read_failures=tuple(read_failures.values()),
            ledger_problem=ledger_problem,
            nvml_failed=nvml.failed,
            holder_names=holder_names,
            other_processes=() if self._patient else self._other_processes(gpus),
        )
        snapshot = self._with_sharing(snapshot)
        # NVML's samples are slow to come, and neither a transition nor a switch should wait.
        if selection is None and not (is_hurried and self._idleness.is_recent(snapshot)):
            with suppress(OSError):  # then idleness is unknown
                add_idleness = partial(self._idleness.add_to, snapshot)
                return self._in_time("idleness", _SCAN_DEADLINE, add_idleness)
        return snapshot

    def deaths(self, pids: set[int] | None = None) -> tuple[Death, ...]:
        """Processes that ckpttui froze and that have gone, among these pids or all."""
        try:
            return self._in_time("deaths", _SCAN_DEADLINE, partial(self._host.ledger.deaths, pids))
        except OSError:
            return ()  # a snapshot has the warning about the ledger

    def _still_holds(self, given: Snapshot, pids: tuple[int, ...]) -> bool:
        """It is recent and shows these processes at rest, and no ckpttui has touched one since."""
        if clock.uptime() > (given.uptime or 0) + _OLDEST_GIVEN:
            return False
        records, problem = self._records(list(pids))
        return not problem and all(
            (x := given.process(pid))
            and x.state in (State.RUNNING, State.PARKED)
            and x.traits
            and not x.ledger.in_transition
            and x.ledger.record == records.get(pid)
            for pid in pids
        )

    def _with_traits(self, process: Process, limits: LimitReader) -> Process:
        if not (process.target and (process.shares or process.host_copy_bytes)):
            return process
        return self._trackers[process.pid].with_traits(process, self._found[process.pid], limits)

    def _with_sharing(self, snapshot: Snapshot) -> Snapshot:
        """Adds what the sharers say of each process, and what they and the loans reserve."""
        store, live = self._host.ledger.store, []
        sharers: tuple[SharerInfo, ...] = ()

        def read() -> None:
            nonlocal live, sharers
            live = rosters.live(store)
            sharers = rosters.sharers(live)
            self._overrides = overrides.of_processes(store, snapshot.processes, clock.uptime())

        # The snapshot has the warning about the ledger. The last overrides then stand, since a
        # process must not lose its exemption to a failed read.
        with suppress(OSError):
            self._in_time("rosters", _SCAN_DEADLINE, read)
        shared = rosters.sharing_of(snapshot.processes, live)
        loans = (
            Reservation(tuple(gpu.uuid for gpu in snapshot.gpus_of(each)), borrower, loan=True)
            for each in snapshot.processes
            for borrower in each.ledger.loans
            if each.state is not State.RUNNING and not _is_us_or_our_ancestor(borrower.pid)
        )
        processes = tuple(
            replace(x, sharing=shared.get(x.id), overrides=self._overrides.get(x.id, ()))
            for x in snapshot.processes
        )
        return replace(
            snapshot,
            processes=processes,
            sharers=sharers,
            reservations=(*loans, *rosters.reservations(live)),
            usage=tuple(with_waits_under_way(rosters.usage(live), processes)),
        )

    def _in_time(self, key: Hashable, seconds: float, function: Callable[[], T]) -> T:
        """Only one call in a snapshot gets the long wait, however many hang."""
        try:
            return self._deadlines.call(
                key, seconds * (ONE_SNAPSHOT_FACTOR if self._may_wait else 1), function
            )
        except Overdue as overdue:
            self._may_wait &= not overdue.waited
            raise

    def _scan(self, always: set[int], seeks_newcomers: bool) -> dict[int | None, ReadFailure]:
        def scan() -> Found:
            if seeks_newcomers:
                return self._discovery.scan(self._host.pids(), always)
            return self._discovery.scan_only(self._found, always)

        try:
            self._found, unreadable = self._in_time("scan", _SCAN_DEADLINE, scan)
        except OSError as error:
            return {None: read_failure_from(None, error)}
        self._trackers = {pid: each for pid, each in self._trackers.items() if pid in self._found}
        return {pid: read_failure_from(pid, error) for pid, error in unreadable.items()}

    def _records(self, pids: list[int]) -> tuple[dict[int, Record], str | None]:
        """By pid, and why there are none if the ledger cannot be read."""
        ledger = self._host.ledger
        try:
            read = partial(ledger.records_of, pids)
            return self._in_time("ledger", _SCAN_DEADLINE, read), None
        except OSError as error:
            cause = error.strerror or "it is slow to answer"
            return {}, f"Could not read who froze what in {ledger.directory}: {cause}"

    def _read_with_records(
        self,
        pids: list[int],
        records: dict[int, Record],
        selection: Selection | None,
        read_failures: dict[int | None, ReadFailure],
    ) -> list[Process]:
        """Each process is in a transition, or had the same record before and after it was read.

        A step of ours that began in between would otherwise pass for another tool's.
        """
        read: dict[int, Process | None] = {}
        for _ in range(_MOST_READINGS):
            for pid in pids:
                read[pid] = self._read_process(pid, records.get(pid), selection, read_failures)
            at_rest = [pid for pid in pids if (x := read[pid]) and not x.ledger.in_transition]
            newer, problem = self._records(at_rest) if at_rest else ({}, None)
            pids = [pid for pid in at_rest if not problem and newer.get(pid) != records.get(pid)]
            records = newer
        return [each for each in read.values() if each]

    def _read_process(
        self,
        pid: int,
        record: Record | None,
        selection: Selection | None,
        read_failures: dict[int | None, ReadFailure],
    ) -> Process | None:
        try:
            read = partial(self._read, pid, record, selection)
            process = self._in_time(pid, READ_DEADLINE, read)
            if process is None or (selection and not selection.covers(process)):
                return process
            may_ask = self.asks_in_transitions or not process.ledger.in_transition
            return self._trackers[pid].with_state(process, selection is not None, may_ask)
        except (*procfs.GONE, ProcessGone):
            return None
        except OSError as error:
            if isinstance(error, PermissionError) and not self._last_seen(pid):
                return None  # hidepid hides it; `attribution` accounts for its GPU memory
            known = self._last_seen(pid)
            read_failures[pid] = replace(
                read_failure_from(pid, error), ancestors=known.ancestors if known else None
            )
            return known and replace(known, problem=read_failures[pid].cause)

    def _bystanders(
        self, pids: set[int], read_failures: dict[int | None, ReadFailure]
    ) -> frozenset[int]:
        found = set()
        for pid in pids - read_failures.keys() if None not in read_failures else ():
            try:
                if self._in_time(pid, READ_DEADLINE, partial(procfs.is_process, pid)):
                    found.add(pid)
            except OSError as error:
                read_failures[pid] = read_failure_from(pid, error)
        return frozenset(found)

    def _stand_for(
        self, read_failures: dict[int | None, ReadFailure], named: set[int], listed: list[Process]
    ) -> list[Process]:
        """A row for each unread process that was named, or that is known to use CUDA."""
        pids = named | {pid for pid, threads in self._found.items() if threads.service_tid}
        rows = []
        for pid in pids - {process.pid for process in listed}:
            if failure := read_failures.get(pid) or (
                read_failures.get(None) if pid in named else None
            ):
                known = self._last_seen(pid) or Process(ProcessId(pid, 0), UNKNOWN, UNKNOWN)
                rows.append(replace(known, problem=failure.cause))
        return rows

    def _find_orphans(self, unseen: set[int]) -> tuple[orphans.Orphan, ...]:
        """It reads every process of the host, so the answer is kept for a while."""
        is_old = time.monotonic() > self._orphans_sought_at + _ORPHANS_MAX_AGE
        try:
            if is_old or unseen != self._orphans_sought_for:
                cuda = {pid for pid, threads in self._found.items() if threads.service_tid}
                find = partial(orphans.find, self._host.device_prefix, cuda)
                self._orphans = self._in_time("orphans", _SCAN_DEADLINE, find)
                self._orphans_sought_for, self._orphans_sought_at = unseen, time.monotonic()
            return tuple(each for each in self._orphans if procfs.is_alive(each.id))
        except OSError:
            return ()  # the warning then names only the pids that NVML lists

    def _holder_names(self, gpus: tuple[Gpu, ...]) -> dict[int, str]:
        names = {}
        for pid in {share.pid for gpu in gpus for share in gpu.other_shares}:
            with suppress(OSError):  # then its pid alone names it
                read = partial(holder_name, pid, self._host.device_prefix)
                if name := self._deadlines.call(pid, READ_DEADLINE, read):
                    names[pid] = name
        return names

    def _other_processes(self, gpus: tuple[Gpu, ...]) -> tuple[Process, ...]:
        earlier, self._others = self._others, {}
        for pid in {share.pid for gpu in gpus for share in gpu.other_shares}:
            with suppress(OSError):  # then its pid alone names it
                read = partial(read_other_process, pid, self._host.device_prefix, earlier.get(pid))
                if process := self._deadlines.call(pid, READ_DEADLINE, read):
                    self._others[pid] = process
        return tuple(self._others.values())

    def _read(self, pid: int, record: Record | None, selection: Selection | None) -> Process | None:
        stat, threads = procfs.stat(pid), self._found[pid]
        if stat.dead or self._is_own_kind(pid, stat, threads):
            return None
        identity = ProcessId(pid, stat.started)
        if pid not in self._trackers or self._trackers[pid].id != identity:
            self._trackers[pid] = Tracker(identity, self._host, self._driver, self._deadlines)
        is_unrelated = selection is not None and self._is_unrelated(pid, selection)
        return self._trackers[pid].reader.read(stat, threads, record, selection, is_unrelated)

    def _is_unrelated(self, pid: int, selection: Selection) -> bool:
        """It is not selected, and those that are, which have been read, share no memory."""
        named = map(self._last_seen, selection.pids)
        is_covered = selection.tree or pid in selection.pids
        return not is_covered and all(each and not each.usage.ipc_files for each in named)

    def _last_seen(self, pid: int) -> Process | None:
        return self._trackers[pid].reader.last if pid in self._trackers else None

    def _is_own_kind(self, pid: int, stat: procfs.Stat, threads: Threads) -> bool:
        """NVML alone starts a service thread, so every ckpttui has one, but no CUDA context."""
        if system.STAND_IN_THREAD_NAME in threads.names:
            return not self._host.simulated
        ours = pid == os.getpid() or stat.name == system.OWN_PROCESS_NAME
        return ours and threads.event_tid is None


def as_if_selected(snapshot: Snapshot, pids: Collection[int]) -> Snapshot:
    """Leaves out the frozen processes that a snapshot for these pids would not have read."""
    kept = (
        x
        for x in snapshot.processes
        if x.pid in pids or x.shares or not _is_plainly_frozen(x.ledger.record)
    )
    return replace(snapshot, processes=tuple(kept))


def _is_us_or_our_ancestor(pid: int) -> bool:
    """A loan does not hold up what its own borrower does."""
    with suppress(OSError):  # then the loan holds, until the next snapshot can tell
        return pid in (os.getpid(), *procfs.ancestors(os.getpid()))
    return False


def _is_plainly_frozen(record: Record | None) -> bool:
    """Nothing is happening to the process, and it keeps no GPU for anybody."""
    return bool(record and record.freezer and not (record.runner or record.loans))


def _thread_owners(tids: set[int]) -> dict[int, int]:
    owners = {}
    for tid in tids:
        with suppress(OSError):
            if (owner := procfs.status(tid).number("Tgid")) and owner != tid:
                owners[tid] = owner
    return owners
