"""What /proc, the ledger and the helper's page say of one process, without asking it anything."""

import os
import time
from collections.abc import Hashable
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.driver.dialects import DIALECTS, branch_of
from ckpttui.errors import DriverError
from ckpttui.helper.attach import obstacle
from ckpttui.helper.report import with_helper
from ckpttui.host import clock, pods, procfs, system, titles
from ckpttui.host.discovery import Threads
from ckpttui.host.holdings import Holdings, LimitReader, read_holdings, read_traits
from ckpttui.model import (
    Goal,
    ImagePlace,
    LedgerEntry,
    Process,
    ProcessId,
    Record,
    Selection,
    ServiceThread,
    Step,
    Traits,
    Usage,
)
from ckpttui.records.host import Host

_HOLDINGS_MAX_AGE = 30.0
_BY_DRIVER = (Step.CHECKPOINT, Step.RESTORE)
# Somebody else's query keeps a service thread busy for a moment, which is not worth showing.
_BUSY_MOMENT, _BUSY_MOMENT_IF_SELECTED = 0.02, 0.5


class ProcessReader:
    def __init__(self, process: ProcessId, host: Host) -> None:
        self._id, self._host = process, host
        self.last: Process | None = None
        self.holdings = Holdings()
        self.read_at = 0.0  # of the holdings
        self._signs_when_read: Hashable = None
        self._fd_count, self._files_hash = 0, 0
        # It changes when the process is locked or unlocked, which nothing else in /proc shows.
        self.sign_of_a_lock: Hashable = None

    def read(
        self,
        stat: procfs.Stat,
        threads: Threads,
        record: Record | None,
        selection: Selection | None,
        is_unrelated: bool,
    ) -> Process:
        """Of one that `is_unrelated` to the selection, only its GPU memory and record matter."""
        pid, status = self._id.pid, procfs.status(self._id.pid)
        process = self.last = self.last or self._introduce(stat, status)
        if selection and not is_unrelated:
            process = self.last = replace(process, ancestors=procfs.ancestors(pid))
        selected = selection is not None and selection.covers(process)
        is_known_busy = bool(record and record.runner) or bool(
            process.service and process.service.busy
        )
        service = _settled_service_thread(pid, threads.service_tid, selected, is_known_busy)
        entry = self._ledger_entry(record, service)

        if threads.event_tid and (channel := procfs.wait_channel(pid, threads.event_tid)):
            self.sign_of_a_lock = "futex" in channel
        busy = service and service.busy
        # The driver's steps change its fds and mappings. Parks come often, and change neither.
        is_on_gpu = self.holdings.nvidia_vmas and self.holdings.helper_fd
        is_parking = is_on_gpu and is_by_helper(entry.record)
        step_signs = None if is_parking else (entry.record, busy)
        signs = (stat.virtual_bytes, self._sign_of_files(), self.sign_of_a_lock, step_signs)
        is_old = time.monotonic() > self.read_at + _HOLDINGS_MAX_AGE
        # A park's own lock and pipes change the signs, but only until it is over.
        may_wait = (is_parking and entry.in_transition and not selected) or (
            is_on_gpu and is_unrelated
        )
        if (is_old or signs != self._signs_when_read) and not may_wait:
            self.read_holdings()
            self._signs_when_read = signs
            process = _with_current_launchers(process)
            if process.pod and (annotations := pods.annotations_of(pid)) is not None:
                process = replace(process, annotations=annotations)
        if (command := procfs.command(pid)) != process.command:
            process = self._with_command(process, command)
        holdings = self.holdings

        driver_tids = filter(None, (threads.service_tid, threads.event_tid))
        usage = Usage(
            nvidia_fds=holdings.nvidia_fds,
            nvidia_vmas=holdings.nvidia_vmas,
            rss_anon_bytes=status.number("RssAnon"),
            cpu_ticks=stat.work.cpu_ticks,
            own_cpu_nanoseconds=procfs.cpu_nanoseconds(pid, driver_tids),
            ipc_files=holdings.ipc_files,
            uses_nccl=threads.use_nccl,
            unguarded_user=holdings.unguarded_user,
            dies_unguarded=holdings.has_xla,
        )
        process = replace(process, service=service, usage=usage, ledger=entry)
        process = self.last = replace(process, image=self._image(process, threads, status))
        process = with_helper(process, holdings.helper_fd)
        if holdings.has_video_codec:  # work for the encoder or decoder does not pass the guard
            process = replace(process, helper=replace(process.helper, seconds_since_work=None))
        if selected and process.target:
            reason = None if holdings.helper_fd else obstacle(process.target)
            traits = replace(traits_of(process, threads, LimitReader()), helper_obstacle=reason)
            process = replace(process, traits=traits)
        return process

    def read_holdings(self) -> Holdings:
        self.holdings = read_holdings(self._id.pid, self._host.device_prefix)
        self.read_at = time.monotonic()
        return self.holdings

    def _sign_of_files(self) -> int:
        """It ignores sockets and pipes, since a server opens one for each request."""
        if (count := os.stat(f"{procfs.ROOT}/{self._id.pid}/fd").st_size) != self._fd_count:
            with suppress(PermissionError):
                files = procfs.open_files(self._id.pid).items()
                self._files_hash = hash(tuple(x for x in files if x[1].startswith("/")))
            self._fd_count = count
        return self._files_hash

    def _introduce(self, stat: procfs.Stat, status: procfs.Status) -> Process:
        ancestors = procfs.ancestors(self._id.pid)
        launchers = titles.launchers_of(ancestors)
        names = titles.names_of(self._id.pid, launchers)
        return Process(
            id=self._id,
            user=system.user_name(status.uid),
            command=stat.name,
            uid=status.uid,
            gids=frozenset(map(int, (*status.words("Gid")[:1], *status.words("Groups")))),
            ancestors=ancestors,
            launchers=launchers,
            retitled=titles.is_retitled(self._id.pid) and not procfs.has_exited(self._id),
            container=names.container,
            container_name=names.container_name,
            pod=names.pod,
            job=names.job,
            title=names.title,
            started_at=round(clock.booted_at() + self._id.started / procfs.TICKS_PER_SECOND, 2),
        )

    def _with_command(self, process: Process, command: str) -> Process:
        """An exit wipes the command line and the environment too, but gives no new title."""
        retitled = titles.is_retitled(process.pid)
        if procfs.has_exited(self._id):
            return process
        return replace(process, command=command, retitled=retitled)

    def _ledger_entry(self, record: Record | None, service: ServiceThread | None) -> LedgerEntry:
        if record is None or record.process != self._id:
            return LedgerEntry()
        in_transition = bool(record.runner and procfs.may_be_alive(record.runner))
        pending = None
        if record.pending and procfs.may_be_alive(record.pending.runner):
            since = clock.on_todays_clock(record.pending.since, record)
            pending = replace(record.pending, since=since)
        if record.work and service and not in_transition:
            # If another tool has thawed it since, both the name and the size are out of date.
            now = procfs.stat(self._id.pid, service.tid).work
            if now.transferred_since(record.work):
                return LedgerEntry(pending=pending, outdated=True)
        frozen_at = clock.on_todays_clock(record.freezer.at, record) if record.freezer else None
        rule = record.wake
        wake = rule if rule and rule.owner and procfs.may_be_alive(rule.owner) else None
        loans = tuple(filter(procfs.may_be_alive, record.loans))
        return LedgerEntry(record, frozen_at, in_transition, pending, wake, loans)

    def _image(self, process: Process, threads: Threads, status: procfs.Status) -> ImagePlace:
        record = process.ledger.record
        if record and not (process.ledger.in_transition or record.work or record.step):
            record = None  # nothing could show that another tool has moved it since
        footprint = record.footprint if record else ()
        if (record and record.held_nothing) or _has_no_context(process, threads):
            return ImagePlace(footprint, bound_bytes=0)
        # The image is one mapping, wholly populated, so neither of these can be smaller than it.
        private = (status.number("RssAnon") or 0) + (status.number("VmSwap") or 0)
        largest = max((span.size for span in self.holdings.private_memory or ()), default=None)
        return ImagePlace(footprint, None if largest is None else min(largest, private or largest))


def traits_of(process: Process, threads: Threads, limits: LimitReader) -> Traits:
    return replace(read_traits(process.pid, threads, limits), libcuda_branch=_branch(process))


def is_by_helper(record: Record | None) -> bool:
    return bool(record and record.goal in (Goal.PARK, Goal.THAW) and record.step not in _BY_DRIVER)


def _with_current_launchers(process: Process) -> Process:
    """A launcher gets its command line late if CRIU restores it. One that has ended is kept."""
    current = {each.pid: each for each in titles.launchers_of(procfs.ancestors(process.pid))}
    launchers = tuple(current.get(each.pid, each) for each in process.launchers)
    if launchers == process.launchers:
        return process
    title = titles.names_of(process.pid, launchers).title
    return replace(process, launchers=launchers, title=title or process.title)


def _has_no_context(process: Process, threads: Threads) -> bool:
    """Only a context gives an image. In the known libcudas it comes with the event thread."""
    return not threads.event_tid and _branch(process) in DIALECTS


def _branch(process: Process) -> int | None:
    try:
        return branch_of(process.target) if process.target else None
    except (DriverError, PermissionError):
        return None


def _settled_service_thread(
    pid: int, tid: int | None, selected: bool, is_known_busy: bool
) -> ServiceThread | None:
    if tid is None:
        return None
    moment = _BUSY_MOMENT_IF_SELECTED if selected else 0 if is_known_busy else _BUSY_MOMENT
    until = time.monotonic() + moment
    while (thread := procfs.service_thread(pid, tid)).busy and time.monotonic() < until:
        time.sleep(0.002)
    return thread
