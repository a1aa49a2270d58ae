"""Keeps a view supplied: with snapshots, and with events for steps that others started."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckpttui.errors import HelperUnavailable
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines
from ckpttui.host.discovery import read_threads
from ckpttui.host.nvml import Nvml
from ckpttui.measure.sampler import Sampler
from ckpttui.model import Process, Snapshot, State
from ckpttui.model.events import Event, Finished, Outcome, StepFinished, StepStarted, Task
from ckpttui.monitor.activity import ActivityTracker
from ckpttui.monitor.snapshots import Monitor

_GLANCE_INTERVAL = 0.2
_FOLLOW_INTERVAL = 0.02
_BUSY_REFRESH = 0.25
_GLANCE_DEADLINE = 1.0


class Watcher:
    def __init__(
        self,
        monitor: Monitor,
        nvml: Nvml,
        refresh: float,
        on_snapshot: Callable[[Snapshot], None],
        on_event: Callable[[int, Event], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """The callbacks run on the watcher's threads. Events come with their process's pid."""
        self.own_pids: frozenset[int] = frozenset()  # the view has these steps at first hand
        self._monitor, self._nvml, self._refresh = monitor.sibling(patient=False), nvml, refresh
        self._on_snapshot, self._on_event, self._on_error = on_snapshot, on_event, on_error
        self._deadlines = Deadlines()
        self._snapshot: Snapshot | None = None
        self._at_rest: dict[int, Process] = {}  # each as last seen with a known state
        self._followed: set[int] = set()
        self._poked = threading.Event()
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._take_snapshots, daemon=True).start()
        threading.Thread(target=self._glance, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self.poke()

    def poke(self) -> None:
        self._poked.set()

    def _take_snapshots(self) -> None:
        activity = ActivityTracker(self._nvml)
        while not self._stopped:
            self._poked.clear()
            try:
                snapshot = self._monitor.snapshot()
                if self._snapshot is None:
                    self._on_snapshot(snapshot)  # the first list does not wait for the rest
                snapshot = activity.add_to(snapshot)
            except Exception as error:  # a frozen screen would go on showing what was true once
                self._on_error(error)
            else:
                self._at_rest = {
                    each.pid: each if each.state else self._at_rest.get(each.pid, each)
                    for each in snapshot.processes
                }
                self._snapshot = snapshot
                self._on_snapshot(snapshot)
            moving = self._followed or self.own_pids
            self._poked.wait(min(self._refresh, _BUSY_REFRESH) if moving else self._refresh)

    def _glance(self) -> None:
        """A restore can be over between two snapshots, so busy threads are looked for apart."""
        while not self._stopped:
            time.sleep(_GLANCE_INTERVAL)
            if (snapshot := self._snapshot) is None:
                continue
            skipped = self._followed | self.own_pids
            watched = [each for each in snapshot.processes if each.pid not in skipped]
            for process in self._busy(watched):
                self._followed.add(process.pid)
                threading.Thread(target=self._follow, args=(process,), daemon=True).start()

    def _busy(self, processes: list[Process]) -> list[Process]:
        try:
            return self._deadlines.call(
                "glance", _GLANCE_DEADLINE, lambda: list(filter(_is_busy, processes))
            )
        except OSError:
            return []

    def _follow(self, process: Process) -> None:
        try:
            time.sleep(_FOLLOW_INTERVAL)  # somebody's query is over by now
            if self._busy([process]) and process.pid not in self.own_pids:
                self.poke()
                self._sample_step(process)
                self.poke()
        finally:
            self._followed.discard(process.pid)

    def _sample_step(self, process: Process) -> None:
        snapshot, before = self._snapshot, self._at_rest.get(process.pid, process)
        step = _deduce_step(before)
        if snapshot is None or step is None:
            return
        pid = process.pid
        started = StepStarted(
            pid,
            step,
            time.monotonic(),
            before.image_bytes,
            snapshot.link_of(before),
            before.helper.boosted,
            observed=True,
            estimated=before.image_is_estimate,
        )
        with ExitStack() as cleanup:
            page = None
            with suppress(HelperUnavailable, OSError):
                if page := StatusPage.find(pid):
                    cleanup.enter_context(page)
            self._on_event(pid, started)
            nvml, gpus = self._nvml, snapshot.gpus_of(before)
            with Sampler(started, nvml, gpus, page, lambda sample: self._on_event(pid, sample)):
                while self._busy([process]) and not self._stopped:
                    time.sleep(_FOLLOW_INTERVAL)
        self._on_event(pid, StepFinished(pid, step, time.monotonic()))
        self._on_event(pid, Finished(Outcome.DONE))


def _is_busy(process: Process) -> bool:
    try:
        return bool(
            process.service and procfs.service_thread(process.pid, process.service.tid).busy
        )
    except OSError:
        return False


def _deduce_step(before: Process) -> Task | None:
    """Which transfer a busy service thread is making. `None` while it only waits for a lock."""
    if before.step and before.step.moves_bytes:
        return Task(before.step)
    if before.state is State.CHECKPOINTED:
        return Task.RESTORE
    try:
        event_tid = read_threads(before.pid).event_tid
        paused = event_tid and "futex" in (procfs.wait_channel(before.pid, event_tid) or "")
    except OSError:
        return None
    if not paused:
        return None
    # NVML lists a process during its checkpoint, but not during its restore.
    return Task.CHECKPOINT if before.state or before.shares else Task.RESTORE
