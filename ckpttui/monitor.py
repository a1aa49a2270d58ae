"""Builds snapshots, and asks a process for its state only when /proc gives a reason."""

import os
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from ckpttui.boost.attach import obstacle
from ckpttui.boost.reading import with_helper
from ckpttui.driver import Driver
from ckpttui.driver.dialects import DIALECTS, branch_of
from ckpttui.driver.peer import NO_PERMISSION
from ckpttui.errors import CkpttuiError, DriverError, ProcessGone
from ckpttui.host import attribution, cgroups, clock, procfs, system
from ckpttui.host.deadline import PATIENCE, Deadlines, Overdue
from ckpttui.host.discovery import Discovery, Threads
from ckpttui.host.faults import gap_from
from ckpttui.host.held_calls import driver_holds_a_call
from ckpttui.host.holdings import (
    Holdings,
    holder_name,
    read_holdings,
    read_traits,
    shows_failed_restore,
)
from ckpttui.host.visibility import visible_gpus
from ckpttui.model import (
    Alarm,
    Death,
    Gap,
    Gpu,
    Process,
    ProcessId,
    Record,
    Route,
    ServiceThread,
    Share,
    Snapshot,
    State,
)
from ckpttui.text import UNKNOWN

T = TypeVar("T")

BUSY = "its service thread is busy with a step"
STOPPED = "it is stopped, so it cannot be asked"
UNREACHABLE = "it is alive, but could not be asked. Try again, and look at `ulimit -n`"
NO_SERVICE_THREAD = "it has no service thread. Checkpointing needs driver 570 or later"

_SCAN_DEADLINE = 3.0
_READ_DEADLINE = 1.0
_ASK_DEADLINE = 1.0
_ASK_AGAIN_AFTER_FAILURE = 5.0
_HOLDINGS_MAX_AGE = 30.0
# Somebody else's query keeps a service thread busy for a moment, which is not worth showing.
_BUSY_MOMENT, _BUSY_MOMENT_IN_FOCUS = 0.02, 0.5


@dataclass(frozen=True)
class Focus:
    """The processes of a request: they are asked afresh and read in depth, the rest not asked."""

    pids: tuple[int, ...]
    tree: bool = False

    def covers(self, process: Process) -> bool:
        return process.pid in self.pids or (
            self.tree and not set(self.pids).isdisjoint(process.ancestors)
        )


@dataclass
class _Memo:
    """What earlier looks found out about one process."""

    process: Process
    holdings: Holdings
    holdings_key: Hashable = None
    holdings_read_at: float = 0.0
    events_paused: bool | None = None
    asked_for: Hashable = None
    asked_at: float = 0.0
    ask_again_at: float | None = None
    state: State | None = None
    problem: str | None = None
    gpu_uuids: tuple[str, ...] = ()
    record_outdated: bool = False
    waiting_seen_at: float | None = None


class Monitor:
    """Not for use from two threads at once."""

    def __init__(self, host: system.Host, route: Route = Route.AUTO) -> None:
        self.host = host
        self.route = route
        self.driver = Driver(route)
        # A screen turns this off: it shows what is slow as slow, and looks again.
        self.patient = True
        self._deadlines = Deadlines()
        self._may_wait = True
        self._discovery = Discovery()
        self._found: dict[int, Threads] = {}
        self._memos: dict[int, _Memo] = {}

    def sibling(self) -> "Monitor":
        """For another thread."""
        return Monitor(self.host, self.route)

    def snapshot(self, focus: Focus | None = None) -> Snapshot:
        """What could not be read is in its `gaps`, and is never taken for absent."""
        self._may_wait = self.patient or focus is not None
        nvml = self.host.nvml
        gpus = nvml.gpus(self._may_wait)
        warnings = [nvml.problem] if nvml.problem else []
        warnings += [f"GPU {gpu.index}: {gpu.problem}." for gpu in gpus if gpu.problem]
        named = set(focus.pids) if focus else set()
        gaps = self._scan({share.pid for gpu in gpus for share in gpu.shares or ()} | named)
        records, ledger_problem = self._records()
        looks = [self._look(pid, records.get(pid), focus, gaps) for pid in self._found]
        processes, unmatched = attribution.attribute([each for each in looks if each], gpus)
        processes = [self._with_likely_gpus(process, gpus) for process in processes]
        processes = [replace(each, has_no_gpu=self._has_no_gpu(each)) for each in processes]
        processes = [each for each in processes if focus or not each.has_no_gpu]
        missing = named - {process.pid for process in processes}
        bystanders = self._bystanders(missing, gaps)
        processes += self._stand_for(gaps, named, processes)
        if gaps and not processes and self.patient and not focus:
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
        return Snapshot(
            taken_at=time.time(),
            uptime=clock.uptime(),
            hostname=machine.nodename,
            machine=machine.machine,
            driver_version=nvml.driver_version(),
            simulated=self.host.simulated,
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
            holder_names=self._holder_names(gpus) if focus else {},
        )

    def deaths(self, pids: set[int] | None = None) -> tuple[Death, ...]:
        """Processes that ckpttui froze and that have gone, among these pids or all."""
        try:
            return self._in_time("deaths", _SCAN_DEADLINE, partial(self.host.ledger.deaths, pids))
        except OSError:
            return ()  # a snapshot has the warning about the ledger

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
                "scan", _SCAN_DEADLINE, lambda: self._discovery.look(self.host.pids(), always)
            )
        except OSError as error:
            return {None: gap_from(None, error)}
        self._memos = {pid: memo for pid, memo in self._memos.items() if pid in self._found}
        return {pid: gap_from(pid, error) for pid, error in unreadable.items()}

    def _records(self) -> tuple[dict[int, Record], str | None]:
        """By pid, and why there are none if the ledger cannot be read."""
        ledger = self.host.ledger
        try:
            read = partial(ledger.records_of, list(self._found))
            return self._in_time("ledger", _SCAN_DEADLINE, read), None
        except OSError as error:
            cause = error.strerror or "it is slow to answer"
            return {}, f"Could not read who froze what in {ledger.directory}: {cause}"

    def _look(
        self, pid: int, record: Record | None, focus: Focus | None, gaps: dict[int | None, Gap]
    ) -> Process | None:
        try:
            read = partial(self._read, pid, self._found[pid], record, focus)
            process = self._in_time(pid, _READ_DEADLINE, read)
            if process is None or (focus and not focus.covers(process)):
                return process
            process = self._with_state(process, afresh=focus is not None)
            return self._with_waiting(process)
        except (*procfs.GONE, ProcessGone):
            return None
        except OSError as error:
            if isinstance(error, PermissionError) and pid not in self._memos:
                return None  # hidepid hides it; `attribution` accounts for its GPU memory
            known = self._memos[pid].process if pid in self._memos else None
            gaps[pid] = replace(gap_from(pid, error), ancestors=known.ancestors if known else None)
            return known and replace(known, problem=gaps[pid].cause)

    def _bystanders(self, pids: set[int], gaps: dict[int | None, Gap]) -> frozenset[int]:
        found = set()
        for pid in pids - gaps.keys() if None not in gaps else ():
            try:
                if self._in_time(pid, _READ_DEADLINE, partial(procfs.is_process, pid)):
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
                memo = self._memos.get(pid)
                known = memo.process if memo else Process(ProcessId(pid, 0), UNKNOWN, UNKNOWN)
                rows.append(replace(known, problem=gap.cause))
        return rows

    def _holder_names(self, gpus: tuple[Gpu, ...]) -> dict[int, str]:
        names = {}
        for pid in {share.pid for gpu in gpus for share in gpu.other_shares}:
            with suppress(OSError):  # then its pid alone names it
                read = partial(holder_name, pid, self.host.device_prefix)
                if name := self._deadlines.call(pid, _READ_DEADLINE, read):
                    names[pid] = name
        return names

    def _read(
        self, pid: int, threads: Threads, record: Record | None, focus: Focus | None
    ) -> Process | None:
        stat = procfs.stat(pid)
        if stat.dead or self._is_own_kind(pid, stat, threads):
            return None
        status = procfs.status(pid)
        owner = int(status.words("Uid")[0])
        memo = self._memos.get(pid)
        if memo is None or memo.process.id.started != stat.started:
            memo = self._memos[pid] = _Memo(_introduce(pid, stat, owner), Holdings())
        process = memo.process
        if focus:
            process = memo.process = replace(process, ancestors=procfs.ancestors(pid))
        in_focus = focus is not None and focus.covers(process)
        service = _settled_service_thread(pid, threads.service_tid, in_focus, process.service)

        if record and record.process != process.id:
            record = None
        in_transition = bool(record and record.runner and _may_be_alive(record.runner))
        pending = record.pending if record else None
        if record and pending:
            pending = replace(pending, since=clock.on_todays_clock(pending.since, record))
        freezer = record.freezer if record else None
        frozen_at = clock.on_todays_clock(freezer.at, record) if record and freezer else None
        if record and record.work and service and not in_transition:
            # If another tool has thawed it since, both the name and the size are out of date.
            now = procfs.stat(pid, service.tid).work
            memo.record_outdated = now.transferred_since(record.work)
            record = None if memo.record_outdated else record

        if threads.event_tid and (channel := procfs.wait_channel(pid, threads.event_tid)):
            memo.events_paused = "futex" in channel
        fd_count = os.stat(f"{procfs.ROOT}/{pid}/fd").st_size
        key = (stat.virtual_bytes, fd_count, memo.events_paused, record, service and service.busy)
        if key != memo.holdings_key or time.monotonic() > memo.holdings_read_at + _HOLDINGS_MAX_AGE:
            memo.holdings = read_holdings(pid, self.host.device_prefix)
            memo.holdings_key, memo.holdings_read_at = key, time.monotonic()
            process = replace(process, command=procfs.command(pid))
        holdings = memo.holdings

        rss_anon = status.number("RssAnon")
        private = (rss_anon or 0) + (status.number("VmSwap") or 0)
        largest = max((span.size for span in holdings.private_memory or ()), default=None)
        process = replace(
            process,
            service=service,
            cpu_ticks=stat.work.cpu_ticks,
            nvidia_fds=holdings.nvidia_fds,
            nvidia_vmas=holdings.nvidia_vmas,
            rss_anon_bytes=rss_anon,
            # The image is one mapping, wholly populated, so neither figure can be below it.
            image_bound_bytes=None if largest is None else min(largest, private or largest),
            dies_unguarded=holdings.has_xla,
            footprint=record.footprint if record and (in_transition or record.work) else (),
            ipc_files=holdings.ipc_files,
            uses_nccl=threads.use_nccl,
            record=record,
            frozen_at=frozen_at,
            in_transition=in_transition,
            pending=pending if pending and _may_be_alive(pending.runner) else None,
        )
        memo.process = process
        if _has_no_context(process, threads):
            process = replace(process, image_bound_bytes=0)
        process = with_helper(process, holdings.boost_fd)
        if in_focus and process.target:
            traits = read_traits(pid, threads, holdings)
            reason = None if holdings.boost_fd else obstacle(process.target)
            process = replace(process, traits=replace(traits, boost_obstacle=reason))
        return process

    def _is_own_kind(self, pid: int, stat: procfs.Stat, threads: Threads) -> bool:
        """NVML alone starts a service thread, so every ckpttui has one, but no CUDA context."""
        if system.STAND_IN_THREAD_NAME in threads.names:
            return not self.host.simulated
        ours = pid == os.getpid() or stat.name == system.OWN_PROCESS_NAME
        return ours and threads.event_tid is None

    def _with_state(self, process: Process, afresh: bool) -> Process:
        memo, target = self._memos[process.pid], process.target
        if target is None:
            return replace(process, problem=NO_SERVICE_THREAD)
        if target.service.busy:
            memo.asked_for = None
            return replace(process, problem=BUSY)
        signs = (target.service.tid, process.nvidia_fds, memo.events_paused, process.record)
        retry = memo.ask_again_at is not None and time.monotonic() > memo.ask_again_at
        if afresh or retry or signs != memo.asked_for:
            if target.service.stopped:
                return replace(process, problem=STOPPED)
            memo.asked_for, memo.asked_at = signs, time.monotonic()
            try:
                memo.state = self.driver.state(target, _ASK_DEADLINE)
                memo.problem = memo.ask_again_at = None
            except ProcessGone:
                # Dropping a living process would split its group, so /proc has the last word.
                if not procfs.is_alive(process.id) or not procfs.stat(process.pid).virtual_bytes:
                    raise
                memo.state, memo.problem, memo.asked_for = None, UNREACHABLE, None
            except DriverError as error:
                memo.state, memo.problem = None, str(error)
                memo.ask_again_at = time.monotonic() + _ASK_AGAIN_AFTER_FAILURE
        process = replace(process, state=memo.state, problem=memo.problem)
        return replace(process, alarm=self._alarm(process))

    def _with_waiting(self, process: Process) -> Process:
        """The driver itself holds the calls of an unguarded process, and a few of a guarded one."""
        memo, waiting = self._memos[process.pid], process.waiting
        if process.state is State.RUNNING:
            memo.waiting_seen_at = None
            return replace(process, waiting=False, waiting_seconds=None)
        if waiting:
            return process
        if process.state:
            with suppress(OSError):
                look = partial(driver_holds_a_call, process.pid, memo.holdings.code)
                waiting = self._deadlines.call(process.pid, _READ_DEADLINE, look)
        if not waiting:
            memo.waiting_seen_at = None
            return replace(process, waiting=False if process.guarded else waiting)
        # /proc does not say since when, so this is a lower bound.
        memo.waiting_seen_at = memo.waiting_seen_at or time.monotonic()
        seconds = time.monotonic() - memo.waiting_seen_at
        return replace(process, waiting=True, waiting_seconds=seconds)

    def _has_no_gpu(self, process: Process) -> bool:
        memo = self._memos[process.pid]
        if process.state is not State.RUNNING or process.shares:
            return False
        if memo.holdings.cuda_is_initialised is False and memo.holdings_read_at < memo.asked_at:
            # A thaw may have come between the look at its mappings and the driver's answer.
            with suppress(OSError):
                recount = partial(read_holdings, process.pid, self.host.device_prefix)
                memo.holdings = self._deadlines.call(process.pid, _READ_DEADLINE, recount)
                memo.holdings_read_at = time.monotonic()
        return memo.holdings.cuda_is_initialised is False

    def _alarm(self, process: Process) -> Alarm | None:
        if process.in_transition:
            return None
        if process.state is State.CHECKPOINTED and process.nvidia_fds:
            # The count may date from before a checkpoint that has ended since.
            with suppress(OSError):
                recount = partial(read_holdings, process.pid, self.host.device_prefix)
                holdings = self._deadlines.call(process.pid, _READ_DEADLINE, recount)
                if shows_failed_restore(holdings, process.record):
                    return Alarm.STRANDED
        return Alarm.LEFT_LOCKED if process.state is State.LOCKED else None

    def _with_likely_gpus(self, process: Process, gpus: tuple[Gpu, ...]) -> Process:
        """Where NVML and the ledger do not say, we may have seen it earlier or can narrow it."""
        memo = self._memos[process.pid]
        memo.gpu_uuids = process.gpu_uuids or memo.gpu_uuids
        if process.gpu_uuids:
            return process
        if memo.gpu_uuids and process.state not in (State.RUNNING, State.LOCKED):
            past = tuple(Share(process.pid, uuid, None) for uuid in memo.gpu_uuids)
            return replace(process, footprint=past)
        # An earlier thaw may have moved it with a device map, which its environment cannot show.
        if process.traits and len(gpus) > 1 and not memo.record_outdated:
            with suppress(OSError):
                read = partial(visible_gpus, process.pid, gpus, self.host.device_prefix)
                visible = self._deadlines.call(process.pid, _READ_DEADLINE, read)
                return replace(process, visible_gpus=visible)
        return process


def _has_no_context(process: Process, threads: Threads) -> bool:
    """Only a context gives an image. In the known libcudas it comes with the event thread."""
    if threads.event_tid or not process.target:
        return False
    try:
        return branch_of(process.target) in DIALECTS
    except (DriverError, PermissionError):
        return False


def _thread_owners(tids: set[int]) -> dict[int, int]:
    owners = {}
    for tid in tids:
        with suppress(OSError):
            if (owner := procfs.status(tid).number("Tgid")) and owner != tid:
                owners[tid] = owner
    return owners


def _may_be_alive(runner: ProcessId) -> bool:
    try:
        return procfs.is_alive(runner)
    except PermissionError:  # hidepid shows that the pid exists, and nothing more
        return True


def _introduce(pid: int, stat: procfs.Stat, owner: int) -> Process:
    return Process(
        id=ProcessId(pid, stat.started),
        user=system.user_name(owner),
        command=stat.name,
        ancestors=procfs.ancestors(pid),
        container=cgroups.container_id(pid),
    )


def _settled_service_thread(
    pid: int, tid: int | None, in_focus: bool, before: ServiceThread | None
) -> ServiceThread | None:
    if tid is None:
        return None
    moment = _BUSY_MOMENT_IN_FOCUS if in_focus else 0 if before and before.busy else _BUSY_MOMENT
    until = time.monotonic() + moment
    while (thread := procfs.service_thread(pid, tid)).busy and time.monotonic() < until:
        time.sleep(0.002)
    return thread
