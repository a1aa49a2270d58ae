"""Builds snapshots of the whole host."""

import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from ckpttui.driver import Driver
from ckpttui.driver.peer import NO_PERMISSION
from ckpttui.errors import CkpttuiError, ProcessGone
from ckpttui.host import attribution, clock, procfs, rosters, system
from ckpttui.host.deadline import PATIENCE, Deadlines, Overdue
from ckpttui.host.discovery import Discovery, Threads
from ckpttui.host.faults import gap_from
from ckpttui.host.holdings import holder_name
from ckpttui.model import Death, Gap, Gpu, Process, ProcessId, Record, Route, Selection, Snapshot
from ckpttui.monitor.idleness import IdleTracker
from ckpttui.monitor.tracking import READ_DEADLINE, Tracker
from ckpttui.support.text import UNKNOWN

T = TypeVar("T")

_SCAN_DEADLINE = 3.0


class Monitor:
    """It changes no process. Not for use from two threads at once."""

    def __init__(self, host: system.Host, route: Route = Route.AUTO, patient: bool = True) -> None:
        """A screen is not `patient`: it shows what is slow as slow, and looks again."""
        self._host, self._driver, self._patient = host, Driver(route), patient
        self._deadlines = Deadlines()
        self._may_wait = True
        self._discovery = Discovery()
        self._idleness = IdleTracker(host)
        self._found: dict[int, Threads] = {}
        self._trackers: dict[int, Tracker] = {}

    def sibling(self, patient: bool = True) -> "Monitor":
        """For another thread."""
        return Monitor(self._host, self._driver.route, patient)

    def snapshot(self, selection: Selection | None = None) -> Snapshot:
        """With a selection, only its processes are asked for their state, and read in depth.

        What could not be read is in the snapshot's `gaps`, and is never taken for absent.
        """
        self._may_wait = self._patient or selection is not None
        nvml = self._host.nvml
        gpus = nvml.gpus(self._may_wait)
        warnings = [nvml.problem] if nvml.problem else []
        warnings += [f"GPU {gpu.index}: {gpu.problem}." for gpu in gpus if gpu.problem]
        named = set(selection.pids) if selection else set()
        gaps = self._scan({share.pid for gpu in gpus for share in gpu.shares or ()} | named)
        records, ledger_problem = self._records()
        looks = [self._look(pid, records.get(pid), selection, gaps) for pid in self._found]
        processes, unmatched = attribution.attribute([each for each in looks if each], gpus)
        processes = [self._trackers[each.pid].with_gpus(each, gpus) for each in processes]
        processes = [each for each in processes if selection or not each.has_no_gpu]
        missing = named - {process.pid for process in processes}
        bystanders = self._bystanders(missing, gaps)
        processes += self._stand_for(gaps, named, processes)
        if gaps and not processes and self._patient and not selection:
            gap = next(iter(gaps.values()))
            raise CkpttuiError(f"{gap.message}. {gap.remedy}")
        if ledger_problem:
            warnings.append(f"{ledger_problem}.")
            # Without the records, a transition in progress looks like an abandoned one.
            processes = [replace(process, alarm=None) for process in processes]
        warnings += list({x.cause: f"{x.message}. {x.remedy}." for x in gaps.values()}.values())
        if unmatched:
            warnings.append(attribution.describe_unmatched(unmatched))
        if foreign := sum(process.problem == NO_PERMISSION for process in processes):
            warnings.append(f"No permission to ask {foreign} of the processes. Run with sudo.")
        (memory_total, memory_available), machine = system.memory(), os.uname()
        snapshot = Snapshot(
            taken_at=time.time(),
            uptime=clock.uptime(),
            hostname=machine.nodename,
            machine=machine.machine,
            driver_version=nvml.driver_version(),
            simulated=self._host.simulated,
            memory_total_bytes=memory_total,
            memory_available_bytes=memory_available,
            thp=system.thp_mode(),
            gpus=gpus,
            processes=tuple(sorted(processes, key=lambda process: process.pid)),
            bystanders=bystanders,
            thread_owners=_thread_owners(missing - bystanders),
            deaths=self.deaths(missing - bystanders) if missing - bystanders else (),
            warnings=tuple(warnings),
            gaps=tuple(gaps.values()),
            ledger_problem=ledger_problem,
            nvml_failed=nvml.failed,
            holder_names=self._holder_names(gpus) if selection else {},
        )
        if selection is None:  # a transition takes many snapshots, and must not wait for this
            snapshot = self._with_sharing(snapshot)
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

    def _with_sharing(self, snapshot: Snapshot) -> Snapshot:
        try:
            read = partial(rosters.shared_processes, self._host.ledger)
            shared = self._in_time("rosters", _SCAN_DEADLINE, read)
        except OSError:
            return snapshot  # it has the warning about the ledger
        processes = (replace(each, sharing=shared.get(each.id)) for each in snapshot.processes)
        return replace(snapshot, processes=tuple(processes))

    def _in_time(self, key: Hashable, seconds: float, function: Callable[[], T]) -> T:
        """Only one call in a snapshot gets the long wait, however many hang."""
        try:
            return self._deadlines.call(
                key, seconds * (PATIENCE if self._may_wait else 1), function
            )
        except Overdue as overdue:
            self._may_wait &= not overdue.waited
            raise

    def _scan(self, always: set[int]) -> dict[int | None, Gap]:
        try:
            self._found, unreadable = self._in_time(
                "scan", _SCAN_DEADLINE, lambda: self._discovery.look(self._host.pids(), always)
            )
        except OSError as error:
            return {None: gap_from(None, error)}
        self._trackers = {pid: each for pid, each in self._trackers.items() if pid in self._found}
        return {pid: gap_from(pid, error) for pid, error in unreadable.items()}

    def _records(self) -> tuple[dict[int, Record], str | None]:
        """By pid, and why there are none if the ledger cannot be read."""
        ledger = self._host.ledger
        try:
            read = partial(ledger.records_of, list(self._found))
            return self._in_time("ledger", _SCAN_DEADLINE, read), None
        except OSError as error:
            cause = error.strerror or "it is slow to answer"
            return {}, f"Could not read who froze what in {ledger.directory}: {cause}"

    def _look(
        self,
        pid: int,
        record: Record | None,
        selection: Selection | None,
        gaps: dict[int | None, Gap],
    ) -> Process | None:
        try:
            read = partial(self._read, pid, record, selection)
            process = self._in_time(pid, READ_DEADLINE, read)
            if process is None or (selection and not selection.covers(process)):
                return process
            return self._trackers[pid].with_state(process, afresh=selection is not None)
        except (*procfs.GONE, ProcessGone):
            return None
        except OSError as error:
            if isinstance(error, PermissionError) and not self._last_seen(pid):
                return None  # hidepid hides it; `attribution` accounts for its GPU memory
            known = self._last_seen(pid)
            gaps[pid] = replace(gap_from(pid, error), ancestors=known.ancestors if known else None)
            return known and replace(known, problem=gaps[pid].cause)

    def _bystanders(self, pids: set[int], gaps: dict[int | None, Gap]) -> frozenset[int]:
        found = set()
        for pid in pids - gaps.keys() if None not in gaps else ():
            try:
                if self._in_time(pid, READ_DEADLINE, partial(procfs.is_process, pid)):
                    found.add(pid)
            except OSError as error:
                gaps[pid] = gap_from(pid, error)
        return frozenset(found)

    def _stand_for(
        self, gaps: dict[int | None, Gap], named: set[int], listed: list[Process]
    ) -> list[Process]:
        """A row for each unread process that was named, or that is known to use CUDA."""
        pids = named | {pid for pid, threads in self._found.items() if threads.service_tid}
        rows = []
        for pid in pids - {process.pid for process in listed}:
            if gap := gaps.get(pid) or (gaps.get(None) if pid in named else None):
                known = self._last_seen(pid) or Process(ProcessId(pid, 0), UNKNOWN, UNKNOWN)
                rows.append(replace(known, problem=gap.cause))
        return rows

    def _holder_names(self, gpus: tuple[Gpu, ...]) -> dict[int, str]:
        names = {}
        for pid in {share.pid for gpu in gpus for share in gpu.other_shares}:
            with suppress(OSError):  # then its pid alone names it
                read = partial(holder_name, pid, self._host.device_prefix)
                if name := self._deadlines.call(pid, READ_DEADLINE, read):
                    names[pid] = name
        return names

    def _read(self, pid: int, record: Record | None, selection: Selection | None) -> Process | None:
        stat, threads = procfs.stat(pid), self._found[pid]
        if stat.dead or self._is_own_kind(pid, stat, threads):
            return None
        identity = ProcessId(pid, stat.started)
        if pid not in self._trackers or self._trackers[pid].id != identity:
            self._trackers[pid] = Tracker(identity, self._host, self._driver, self._deadlines)
        return self._trackers[pid].reader.read(stat, threads, record, selection)

    def _last_seen(self, pid: int) -> Process | None:
        return self._trackers[pid].reader.last if pid in self._trackers else None

    def _is_own_kind(self, pid: int, stat: procfs.Stat, threads: Threads) -> bool:
        """NVML alone starts a service thread, so every ckpttui has one, but no CUDA context."""
        if system.STAND_IN_THREAD_NAME in threads.names:
            return not self._host.simulated
        ours = pid == os.getpid() or stat.name == system.OWN_PROCESS_NAME
        return ours and threads.event_tid is None


def _thread_owners(tids: set[int]) -> dict[int, int]:
    owners = {}
    for tid in tids:
        with suppress(OSError):
            if (owner := procfs.status(tid).number("Tgid")) and owner != tid:
                owners[tid] = owner
    return owners
