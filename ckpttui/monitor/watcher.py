"""Keeps a view supplied: with snapshots, and with events for steps that others started."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from ckpttui.errors import CkpttuiError, HelperUnavailable
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.host.discovery import read_threads
from ckpttui.measure.sampler import Sampler
from ckpttui.model import Process, Selection, Snapshot, State
from ckpttui.model.events import (
    Event,
    Finished,
    Outcome,
    Plan,
    Standing,
    StepFinished,
    StepStarted,
    Task,
)
from ckpttui.monitor.activity import ActivityTracker
from ckpttui.monitor.busy_threads import BusyThreads
from ckpttui.monitor.listener import Listener
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host

_GLANCE_INTERVAL = 0.3
_LISTEN_INTERVAL = 0.05
_FOLLOW_INTERVAL = 0.02
_POLLS_FOR_REST = 4
_BUSY_REFRESH = 0.25
_STATES_AFTER = {
    Task.CHECKPOINT: (State.CHECKPOINTED,),
    Task.RESTORE: (State.LOCKED, State.RUNNING),
    Task.PARK: (State.PARKED, State.RUNNING),
    Task.UNPARK: (State.RUNNING,),
}


class Watcher:
    def __init__(
        self,
        monitor: Monitor,
        host: Host,
        refresh: float,
        on_snapshot: Callable[[Snapshot], None],
        on_event: Callable[[int, Event], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """The callbacks run on the watcher's threads. Events come with a pid.

        For another ckpttui's transition that is its first member's, from the plan to the end.
        """
        self.own_pids: frozenset[int] = frozenset()  # the view has these steps at first hand
        self._monitor, self._host, self._refresh = monitor.sibling(patient=False), host, refresh
        self._on_snapshot, self._on_event, self._on_error = on_snapshot, on_event, on_error
        self._busy_threads = BusyThreads()
        self._snapshot: Snapshot | None = None
        self._at_rest: dict[int, Process] = {}  # each as last seen with a known state
        self._followed: set[int] = set()
        self._broadcast_pids: frozenset[int] = frozenset()
        self._poked = threading.Event()
        self._stopped = False

    def start(self) -> None:
        threading.Thread(target=self._take_snapshots, daemon=True).start()
        threading.Thread(target=self._keep_glancing, daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self.poke()

    def poke(self) -> None:
        self._poked.set()

    def _take_snapshots(self) -> None:
        activity = ActivityTracker(self._host.nvml)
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
            moving = self._followed or self.own_pids or self._broadcast_pids
            self._poked.wait(min(self._refresh, _BUSY_REFRESH) if moving else self._refresh)

    def _keep_glancing(self) -> None:
        """A restore can be over between two snapshots, so busy threads are looked for apart."""
        listener = Listener(self._host.ledger.store)
        while not self._stopped:
            time.sleep(_LISTEN_INTERVAL if self._broadcast_pids else _GLANCE_INTERVAL)
            if (snapshot := self._snapshot) is None:
                continue
            skipped = self._followed | self.own_pids | self._broadcast_pids
            busy = self._busy_threads.busy_among(
                x for x in snapshot.processes if x.pid not in skipped
            )
            # A worker broadcasts a step before it takes it, so this finds any that made one busy.
            self._listen(listener)
            for process in busy:
                if process.pid not in self._broadcast_pids:
                    self._followed.add(process.pid)
                    threading.Thread(target=self._follow, args=(process,), daemon=True).start()
        listener.close()

    def _listen(self, listener: Listener) -> None:
        events = listener.poll(self._at_rest)
        self._broadcast_pids = listener.pids
        for pid, event in events:
            self._on_event(pid, event)
        if any(isinstance(event, Plan | Finished) for _, event in events):
            self.poke()

    def _still_busy(self, process: Process) -> bool:
        """A thread that wakes between the reads of its state and its `wchan` looks at rest."""
        for _ in range(_POLLS_FOR_REST):
            if self._busy_threads.is_busy(process):
                return True
            time.sleep(_FOLLOW_INTERVAL / _POLLS_FOR_REST)
        return False

    def _follow(self, process: Process) -> None:
        try:
            time.sleep(_FOLLOW_INTERVAL)  # somebody's query is over by now
            busy = self._busy_threads.is_busy(process)
            if busy and process.pid not in self.own_pids | self._broadcast_pids:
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
        with ExitStack() as cleanup:
            page, boosted = None, before.helper.boosted
            with suppress(HelperUnavailable, OSError):
                if page := StatusPage.find(pid):
                    # The helper may have come, or been set up, since the last snapshot.
                    boosted = cleanup.enter_context(page).read().speeds_up
            started = StepStarted(
                pid,
                step,
                time.monotonic(),
                before.image_bytes,
                snapshot.link_of(before),
                boosted,
                observed=True,
                estimated=before.image_is_estimate,
            )
            self._on_event(pid, started)
            nvml, gpus = self._host.nvml, snapshot.gpus_of(before)
            with Sampler(started, nvml, gpus, page, lambda sample: self._on_event(pid, sample)):
                while self._still_busy(process) and not self._stopped:
                    time.sleep(_FOLLOW_INTERVAL)
        ended_at, state = time.monotonic(), self._state_now(before)
        if state in _STATES_AFTER[step]:
            self._on_event(pid, StepFinished(pid, step, ended_at))
            self._on_event(pid, Finished(Outcome.DONE))
        else:  # it may have failed, or have been undone at once
            doubt = f"another tool's {step} was seen, but not that it succeeded"
            standing = Standing(pid, before.state, state, doubt)
            self._on_event(pid, Finished(Outcome.FAILED, (standing,)))

    def _state_now(self, process: Process) -> State | None:
        with suppress(CkpttuiError, OSError):
            now = self._monitor.sibling().snapshot(Selection((process.pid,))).process(process.pid)
            return now.state if now and now.id == process.id else None
        return None


def _deduce_step(before: Process) -> Task | None:
    """Which transfer a busy service thread is making. `None` while it only waits for a lock."""
    if before.step and before.step.moves_bytes:
        return Task(before.step)
    if before.state is State.CHECKPOINTED:
        return Task.RESTORE
    try:
        event_tid = read_threads(before.pid).event_tid
        channel = event_tid and procfs.wait_channel(before.pid, event_tid)
    except OSError:
        return None
    paused = "futex" in channel if channel else before.state is State.LOCKED
    if not paused:
        return None
    # NVML lists a process during its checkpoint, but not during its restore.
    return Task.CHECKPOINT if before.state or before.shares else Task.RESTORE
