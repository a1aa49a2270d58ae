"""Follows one process from poll to poll, so that costly reads and questions are rare."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from ckpttui.driver import Driver
from ckpttui.errors import DriverError, NoPermission, ProcessGone
from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines
from ckpttui.host.discovery import Threads
from ckpttui.host.held_calls import driver_holds_a_call
from ckpttui.host.holdings import LimitReader, shows_failed_restore
from ckpttui.host.visibility import visible_gpus
from ckpttui.model import Alarm, Gpu, Process, ProcessId, Share, State, Traits, driver_branch
from ckpttui.monitor.reading import ProcessReader, is_by_helper, traits_of
from ckpttui.records.host import Host

T = TypeVar("T")

BUSY = "its service thread is busy with a step"
STOPPED = "it is stopped, so it cannot be asked"
NO_SERVICE_THREAD = "it has no service thread. Checkpointing needs driver 570 or later"
NO_SERVICE_THREAD_YET = "it has no service thread. It may still be starting"

READ_DEADLINE = 1.0
_ASK_DEADLINE = 1.0
_FIRST_BRANCH = 570  # of the drivers that can checkpoint
_ASK_AGAIN_AFTER = 5.0
_TRAITS_MAX_AGE = 2.0


class Tracker:
    """Adds to what `reader` finds in /proc: the driver's answer, and what follows from it."""

    def __init__(
        self, process: ProcessId, host: Host, driver: Driver, deadlines: Deadlines
    ) -> None:
        self.id = process
        self.reader = ProcessReader(process, host)
        self._host, self._driver, self._deadlines = host, driver, deadlines
        self._state: State | None = None
        self._problem: str | None = None
        self._signs_when_asked: Hashable = None
        self._asked_at = 0.0
        self._failed = self._is_forbidden = False
        self._waiting_seen_at: float | None = None
        self._gpu_uuids: tuple[str, ...] = ()
        self._traits: Traits | None = None
        self._traits_read_at = 0.0
        self._initialised_tid: int | None = None  # its service thread, once cuInit has succeeded

    def with_state(self, process: Process, afresh: bool, may_ask: bool) -> Process:
        """Asks the driver only if /proc shows a reason to, since a question disturbs the target."""
        if (target := process.target) is None:
            is_recent = (driver_branch(self._host.nvml.driver_version()) or 0) >= _FIRST_BRANCH
            missing = NO_SERVICE_THREAD_YET if is_recent else NO_SERVICE_THREAD
            if procfs.is_known_to_have_exited(process.id):
                process, missing = replace(process, is_ending=True), "it is ending"
            return self._with_waiting(replace(process, problem=missing))
        # Where `wchan` cannot be read, nothing in /proc shows a lock, so only asking finds one.
        record, blind = process.ledger.record, self.reader.sign_of_a_lock is None
        # The helper's own steps leave the driver's state as it is.
        stays_running = self._state is State.RUNNING and is_by_helper(record) and not blind
        if target.service.busy:
            if not (stays_running and process.ledger.in_transition):
                self._signs_when_asked = None
            return self._with_waiting(replace(process, problem=process.problem or BUSY))
        signs = (
            target.service.tid,
            process.usage.nvidia_fds,
            self.reader.sign_of_a_lock,
            None if stays_running else record,
        )
        due = (blind or self._failed) and time.monotonic() > self._asked_at + _ASK_AGAIN_AFTER
        if may_ask and (afresh or due or signs != self._signs_when_asked):
            if target.service.stopped:
                if process.parked_bytes:
                    return self._with_waiting(replace(process, state=State.PARKED))
                if _is_as_it_was_frozen(process):
                    return self._with_waiting(replace(process, state=State.CHECKPOINTED))
                return self._with_waiting(replace(process, problem=STOPPED))
            self._signs_when_asked, self._asked_at = signs, time.monotonic()
            try:
                self._state = self._driver.state(target, _ASK_DEADLINE)
                self._problem, self._failed, self._is_forbidden = None, False, False
            except ProcessGone as error:
                # Dropping a living process would split its group, so /proc has the last word.
                if procfs.has_exited(process.id):
                    raise
                self._state, self._problem, self._signs_when_asked = None, str(error), None
            except DriverError as error:
                self._state, self._problem = None, str(error)
                self._failed, self._is_forbidden = True, isinstance(error, NoPermission)
        # The helper may know why the driver gives no answer.
        problem = self._problem and (process.problem or self._problem)
        is_parked = self._state is State.RUNNING and process.parked_bytes
        state = State.PARKED if is_parked else self._state
        process = replace(process, state=state, problem=problem, is_forbidden=self._is_forbidden)
        return self._with_waiting(replace(process, alarm=self._alarm(process)))

    def with_gpus(self, process: Process, gpus: tuple[Gpu, ...]) -> Process:
        """Once NVML's figures are in: whether it has a GPU at all, and which it is likely on."""
        if self._has_no_gpu(process):
            return replace(process, has_no_gpu=True)
        self._gpu_uuids = process.gpu_uuids or self._gpu_uuids
        if process.gpu_uuids:
            return process
        if self._gpu_uuids and process.state not in (State.RUNNING, State.LOCKED):
            past = tuple(Share(process.pid, uuid, None) for uuid in self._gpu_uuids)
            return replace(process, image=replace(process.image, footprint=past))
        # An earlier thaw may have moved it with a device map, which its environment cannot show.
        if process.traits and len(gpus) > 1 and not process.ledger.outdated:
            read = partial(visible_gpus, process.pid, gpus, self._host.device_prefix)
            return replace(process, visible_gpus=self._if_in_time(read) or ())
        return process

    def with_traits(self, process: Process, threads: Threads, reader: LimitReader) -> Process:
        """The last ones stand during a transition, and when a reading fails."""
        known, now = self._traits, time.monotonic()
        is_old = now > self._traits_read_at + _TRAITS_MAX_AGE
        if known and process.ledger.in_transition:
            return replace(process, traits=known)
        if not known or is_old or known.tracer_pid:
            self._traits = self._if_in_time(partial(traits_of, process, threads, reader)) or known
            self._traits_read_at = now
        elif known.limits:  # the room under them changes all the time
            limits = self._if_in_time(partial(reader.read, process.pid))
            self._traits = known if limits is None else replace(known, limits=limits)
        return replace(process, traits=self._traits)

    def _with_waiting(self, process: Process) -> Process:
        """The driver itself holds the calls of an unguarded process, and a few of a guarded one."""
        held = None
        if process.state is State.RUNNING and not process.room_request:
            held = False
        elif process.waiting:
            return process
        elif process.state and not process.parked:
            code = self.reader.holdings.code
            held = self._if_in_time(partial(driver_holds_a_call, process.pid, code))
        if not held:
            self._waiting_seen_at = None
            waiting = False if process.helper.guarded else held
            return replace(process, waiting=waiting, waiting_seconds=None)
        # /proc does not say since when, so this is a lower bound.
        self._waiting_seen_at = self._waiting_seen_at or time.monotonic()
        seconds = time.monotonic() - self._waiting_seen_at
        return replace(process, waiting=True, waiting_seconds=seconds, held_by_driver=True)

    def _has_no_gpu(self, process: Process) -> bool:
        reader, tid = self.reader, process.service.tid if process.service else None
        if reader.holdings.cuda_is_initialised:
            self._initialised_tid = tid
        # Only an exec undoes a cuInit, so a reading that says otherwise fell between two changes.
        if process.state is not State.RUNNING or process.shares or tid == self._initialised_tid:
            return False
        if process.ledger.in_transition:
            return False
        # A thaw may have come between the read of its mappings and the driver's answer.
        if reader.holdings.cuda_is_initialised is False and reader.read_at < self._asked_at:
            self._if_in_time(reader.read_holdings)
        return reader.holdings.cuda_is_initialised is False

    def _alarm(self, process: Process) -> Alarm | None:
        if process.ledger.in_transition:
            return None
        if process.state is State.CHECKPOINTED and process.usage.nvidia_fds:
            # The count may date from before a checkpoint that has ended since.
            holdings = self._if_in_time(self.reader.read_holdings)
            if holdings and shows_failed_restore(holdings, process.ledger.record):
                return Alarm.STRANDED
        return Alarm.LEFT_LOCKED if process.state is State.LOCKED else None

    def _if_in_time(self, read: Callable[[], T]) -> T | None:
        with suppress(OSError):
            return self._deadlines.call(self.id.pid, READ_DEADLINE, read)
        return None


def _is_as_it_was_frozen(process: Process) -> bool:
    """For one that cannot be asked: its freeze ended well, and nothing has reopened the GPU."""
    record = process.ledger.record
    at_rest = record and record.freezer and record.work and not record.runner
    return bool(at_rest) and process.usage.nvidia_fds == 0
