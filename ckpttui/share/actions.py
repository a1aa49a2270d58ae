"""What a sharer does to processes. Each of these may block, so it runs on a thread of its own."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from msgspec.structs import replace

from ckpttui.arbiter.events import CheckThaw, Evict, Failure, Order, Thaw
from ckpttui.control.checks import room, wake_rules
from ckpttui.control.helper_session import HelperSession
from ckpttui.control.plan import make_plan
from ckpttui.driver import Driver
from ckpttui.errors import CkpttuiError, HelperHindered, HelperUnavailable
from ckpttui.helper import claim
from ckpttui.model import Goal, Process, ProcessId, Route, Snapshot, State, Step
from ckpttui.model.events import Event, Finished, Outcome, Plan, Request, StepFinished
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.records.locks import Locks
from ckpttui.settings.config import Config
from ckpttui.share.hooks import run_hook
from ckpttui.support import log
from ckpttui.worker.client import WorkerClient
from ckpttui.worker.pool import WorkerPool

# A lock waits for running kernels, so a short one tests whether a quiet process is really at rest.
_PROBING_LOCK_TIMEOUT = 0.5
_RESERVE_DEADLINE = 2.0
_LOST_NVML = (
    "NVML fails in new processes, as after an upgrade of the driver's packages. Sleepers still "
    "wake while this sharer runs, and it freezes nobody for being idle. Reboot soon"
)
_ABOUT_ROOM = (room.GPU_ROOM, room.ROOM_TO_CHECKPOINT, wake_rules.LENT, wake_rules.RESERVED)

_Action = Callable[[], Failure | None]


class Actions:
    """An action returns `None` if it succeeded. It may also raise `CkpttuiError` or `OSError`."""

    def __init__(
        self,
        config: Config,
        host: Host,
        route: Route,
        own_id: ProcessId,
        log_line: Callable[[str], None],
        on_end: Callable[[], None],
    ) -> None:
        self.config, self._host, self._route = config, host, route
        self._own_id, self._log, self._on_end = own_id, log_line, on_end
        self.workers = WorkerPool(host, on_lost_nvml=lambda: log_line(_LOST_NVML))
        self.snapshot: Snapshot | None = None  # the sharer's latest
        self._after_thaw_hooks: dict[ProcessId, threading.Thread] = {}

    def close(self) -> None:
        self.workers.close()
        for hook in self._after_thaw_hooks.values():
            hook.join()

    def in_background(self, action: _Action, conclude: Callable[[Failure | None], None]) -> None:
        """No action waits for another, or holds up the loop."""

        def run() -> None:
            conclude(_outcome_of(action))
            self._on_end()

        if not _start_thread(run):
            conclude(Failure("no thread can be started"))

    def carry_out(self, order: Order) -> Failure | None:
        match order:
            case Evict():
                return self._evict(order)
            case Thaw(processes, _, reason, overlaps, keep_copy):
                request = self._request(Goal.THAW, processes, reason)
                request = replace(request, keep_copy=keep_copy, room_is_coming=overlaps)
                return self._run(request, all(x.state is State.PARKED for x in processes))
            case CheckThaw(processes):
                return self._check_thaw(processes)
        return self._guard(*order.processes)

    def _guard(self, process: Process) -> Failure | None:
        try:
            with self._helper_of(process) as helper:
                obstacle = helper.switch_guard(on=True)
        except HelperUnavailable as error:
            return Failure(str(error), permanent=not isinstance(error, HelperHindered))
        return Failure(obstacle, permanent=True) if obstacle else None

    def _check_thaw(self, processes: Sequence[Process]) -> Failure | None:
        request = self._request(Goal.THAW, processes, None)
        snapshot = Monitor(self._host, self._route).snapshot(request.selection)
        plan = make_plan(request, snapshot)
        for refusal in (each for each in plan.refusals if each.name not in _ABOUT_ROOM):
            return Failure(refusal.text)
        for member in plan.members:
            if member.target and member.image_disk_bytes:
                with self._helper_of(member) as helper:
                    helper.verify_file()
        return None

    def _evict(self, order: Evict) -> Failure | None:
        """A park that fails becomes a freeze."""
        command = self.config.share.before_freeze
        for process in (each for each in order.processes if command and not each.parked):
            if earlier := self._after_thaw_hooks.get(process.id):
                earlier.join()  # the commands for one process run in order
            if problem := run_hook(command, process, order.reason, self._log):
                failed = f"the command before a freeze failed: {problem}"
                return Failure(failed, frozenset([process.pid]), took_steps=True)
        goal = Goal.PARK if order.park_bytes else Goal.FREEZE
        request = self._request(goal, order.processes, order.reason)
        request = replace(request, wake=True, park_bytes=order.park_bytes)
        if order.probing:
            request = replace(request, lock_timeout=_PROBING_LOCK_TIMEOUT)
        return self._run(request, by_helper=goal is Goal.PARK)

    def _run(self, request: Request, by_helper: bool = False) -> Failure | None:
        """The helper stops harmlessly where room is lacking, so the sharer's snapshot will do."""
        return _failure_in(self.workers.run(request, self.snapshot if by_helper else None))

    def copy_ahead(self, process: Process, park_bytes: int) -> Failure | None:
        request = self._request(Goal.PREPARE, [process], "copying ahead of need")
        request = replace(
            request, park=True, park_bytes=park_bytes, lock_timeout=_PROBING_LOCK_TIMEOUT
        )
        return self._run(request)

    def shrink_copy(self, process: Process, keep_bytes: int) -> Failure | None:
        with self._helper_of(process) as helper:
            helper.shrink_copy(keep_bytes, self.config.spill_directory)
            has_shrunk = helper.page.read().park.copy_bytes < process.host_copy_bytes
        return None if has_shrunk else Failure("it did not shrink")

    def write_copy_ahead(self, process: Process, count: int) -> Failure | None:
        with self._helper_of(process) as helper:
            before = helper.page.read().spare_copy_bytes
            helper.write_copy_ahead(count, self.config.spill_directory)
            has_written = helper.page.read().spare_copy_bytes > before
        return None if has_written else Failure("none of it was written")

    def drop_copy(self, process: Process) -> Failure | None:
        with self._helper_of(process) as helper:
            helper.drop_copy()
        return None

    def set_reserve(self, process: Process, gpu_uuid: str | None) -> None:
        """It takes no lock, so no command is turned away. A later snapshot shows the outcome."""
        with suppress(CkpttuiError, OSError):
            claim.ask_for_reserve(process.id, gpu_uuid)
            if process.target and not process.is_stopped:
                Driver(self._route).state(process.target, _RESERVE_DEADLINE)

    def hand_over(self, processes: Sequence[Process]) -> Failure | None:
        """One worker stays behind, and thaws each of them as soon as it fits."""
        if self.workers.new_processes_lack_nvml():
            forced = "once `nvidia-smi` works again, or with --force"
            return Failure(f"no new process has NVML, so it can be thawed only {forced}")
        request = replace(self._request(Goal.THAW, processes, None), wait=True)
        return _outcome_of(lambda: _failure_in(WorkerClient(request).events()))

    def after_thaw(self, process: Process, was_asleep: bool) -> None:
        reason = "it is running again" if was_asleep else "it was not frozen after all"
        if hook := self._start_hook(
            self.config.share.after_thaw, "after the thaw", process, reason
        ):
            alive = {k: x for k, x in self._after_thaw_hooks.items() if x.is_alive()}
            self._after_thaw_hooks = alive | {process.id: hook}

    def on_wait(self, process: Process, reason: str) -> None:
        self._start_hook(self.config.share.on_wait, "for the wait", process, reason)

    def _start_hook(
        self, command: Sequence[str], occasion: str, process: Process, reason: str
    ) -> threading.Thread | None:
        def run() -> None:
            if problem := run_hook(command, process, reason, self._log):
                self._log(f"The command {occasion} of {process.label} failed: {problem}")

        return _start_thread(run) if command else None

    @contextmanager
    def _helper_of(self, process: Process) -> Iterator[HelperSession]:
        """Holds the process's lock for as long as the block runs."""
        with Locks(self._host.ledger.directory) as locks:
            if not (process.target and locks.take_process(process.pid)):
                raise CkpttuiError("another ckpttui is working on it")
            with closing(HelperSession(process.target, Driver(self._route))) as helper:
                yield helper

    def _request(self, goal: Goal, processes: Sequence[Process], reason: str | None) -> Request:
        request = Request(
            goal,
            (),
            boost=self.config.boost,
            lock_timeout=self.config.lock_timeout,
            note=reason and f"share: {reason}",
            route=self._route,
            spill=self.config.spill_directory,
            sharer=self._own_id,
            automatic=True,
            never_parks=not self.config.share.park,
        )
        return request.for_exactly(each.id for each in processes)


def _start_thread(run: Callable[[], None]) -> threading.Thread | None:
    with suppress(RuntimeError):  # no more threads are allowed
        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread
    return None


def _outcome_of(action: _Action) -> Failure | None:
    try:
        return action()
    except Exception as error:
        return Failure(log.explain(error))


def _failure_in(events: Iterable[Event]) -> Failure | None:
    words, pids, at_lock, lacks_room = [], set(), False, False
    for event in events:
        if isinstance(event, Plan):
            words = [check.text for check in event.refusals]
            pids = {check.pid for check in event.refusals if check.pid}
            lacks_room = bool(words) and all(x.name in _ABOUT_ROOM for x in event.refusals)
        elif isinstance(event, StepFinished) and event.error:
            pids.add(event.pid)
            at_lock |= event.step == Step.LOCK.value
            # A pool that grows, or a helper's trial, can take a checkpoint's room for a moment.
            lacks_room |= event.step == Step.CHECKPOINT.value and event.lacked_memory
        elif isinstance(event, Finished) and event.outcome is not Outcome.DONE:
            took_steps = event.outcome is Outcome.FAILED
            reason = event.error or ". ".join(words)
            return Failure(reason, frozenset(pids), took_steps, at_lock, lacks_room=lacks_room)
    return None
