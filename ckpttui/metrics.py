"""The Prometheus collector. It asks processes for their state, and sends nothing else."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from ckpttui.errors import CkpttuiError
from ckpttui.host.system import user_name
from ckpttui.model import DRIVER_STATES, Snapshot
from ckpttui.monitor.idleness import POLL_INTERVAL
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records import tally
from ckpttui.records.store import Store
from ckpttui.schema import process_info
from ckpttui.share import report

_LONGEST_SCRAPE_INTERVAL = 300.0
_STATES = (*(state.value for state in DRIVER_STATES), "unknown")
# Fields of `ProcessInfo`.
_PROCESS_GAUGES = {
    "gpu_bytes": "GPU memory that the process holds.",
    "frozen_bytes": "GPU state in host memory; estimated after another tool.",
    "frozen_seconds": "Time since ckpttui froze the process.",
    "image_ram_bytes": "Host memory that its image takes.",
    "image_disk_bytes": "Disk space that its image takes.",
    "idle_seconds": "Time for which it is known to have given the GPU no work.",
    "guarded": "1 if its CUDA calls are safe while it is frozen.",
    "waiting": "1 while its work is held, until a thaw or until there is room.",
    "waiting_seconds": "Time for which its work has been held.",
    "queued_seconds": "Time that a request for the process has been queued.",
    "prepared_bytes": "Host memory that boost holds for the next freeze.",
    "parked": "1 while it is parked. Its state then says running, as the driver does.",
    "parked_bytes": "GPU memory that it has given back by parking.",
    "host_copy_bytes": "Pinned host memory that holds its pages, for this park or the next.",
    "ram_bytes": "Host memory that its image and its host copy take together.",
    "disk_bytes": "Disk space that its image and its host copy take together.",
}
# Fields of `UserUsage`.
_USAGE_GAUGES = {
    "freed_gib_hours": "GPU memory that the user's sleeping processes left to others",
    "sleeps": "Times that one of the user's processes was put to sleep",
    "wakes": "Times that one of the user's processes was woken",
    "wait_seconds_median": "The median wait of the user's work, for a wake or for room",
    "wait_seconds_max": "The longest such wait",
}


class HostCollector(Collector):
    def __init__(self, monitor: Monitor, store: Store) -> None:
        self._monitor, self._store = monitor, store
        self._lock = threading.Lock()
        self._scraped_at = 0.0
        self._polling = False

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            snapshot = self._monitor.snapshot()
            self._scraped_at = time.monotonic()
            if not self._polling:
                threading.Thread(target=self._poll_between_scrapes, daemon=True).start()
                self._polling = True
        yield from _host(snapshot)
        yield from _processes(snapshot)
        yield from _sharing(snapshot)
        yield from _usage(snapshot)
        yield self._transitions()

    def _poll_between_scrapes(self) -> None:
        """Scrapes are further apart than NVML's samples reach, so idle time would never add up."""
        try:
            while time.monotonic() < self._scraped_at + _LONGEST_SCRAPE_INTERVAL:
                time.sleep(POLL_INTERVAL)
                with self._lock, suppress(CkpttuiError, OSError):  # the next scrape reports it
                    self._monitor.snapshot()
        finally:
            self._polling = False

    def _transitions(self) -> Metric:
        totals: dict[tuple[str, str, str], tuple[int, float]] = {}
        for uid, goal, outcome, count in tally.read(self._store):
            key = (user_name(uid), goal.value, outcome.value)
            transitions, seconds = totals.get(key, (0, 0.0))
            totals[key] = (transitions + count.transitions, seconds + count.seconds)
        family = SummaryMetricFamily(
            "ckpttui_transition_seconds",
            "Transitions that took a step, by every user of the host.",
            labels=("user", "goal", "outcome"),
        )
        for key, (transitions, seconds) in totals.items():
            family.add_metric(key, transitions, seconds)
        return family


def _host(snapshot: Snapshot) -> Iterator[Metric]:
    yield GaugeMetricFamily("ckpttui_simulated", "1 if these are stand-ins.", snapshot.simulated)
    problems = "Problems that keep ckpttui from seeing the whole host."
    yield GaugeMetricFamily("ckpttui_warnings", problems, len(snapshot.warnings))
    free = GaugeMetricFamily("ckpttui_gpu_free_bytes", "Free GPU memory.", labels=("gpu", "uuid"))
    for gpu in snapshot.gpus:
        if gpu.free_bytes is not None:
            free.add_metric((str(gpu.index), gpu.uuid), gpu.free_bytes)
    yield free


def _processes(snapshot: Snapshot) -> Iterator[Metric]:
    infos = [process_info(process, snapshot) for process in snapshot.processes]
    counts = GaugeMetricFamily("ckpttui_processes", "CUDA processes.", labels=("state",))
    for state in _STATES:
        counts.add_metric((state,), sum((info.state or "unknown") == state for info in infos))
    yield counts
    labels = ("pid", "user")
    states = GaugeMetricFamily(
        "ckpttui_process_state", "1 for its state.", labels=(*labels, "state")
    )
    alarms = GaugeMetricFamily(
        "ckpttui_process_alarm", "1 while left locked or stranded.", labels=(*labels, "alarm")
    )
    for info in infos:
        states.add_metric((str(info.pid), info.user, info.state or "unknown"), 1)
        if info.alarm:
            alarms.add_metric((str(info.pid), info.user, info.alarm), 1)
    pods = GaugeMetricFamily(
        "ckpttui_process_pod", "1 for its pod, as NAMESPACE/NAME.", labels=(*labels, "name")
    )
    for process in (each for each in snapshot.processes if each.pod):
        pods.add_metric((str(process.pid), process.user, str(process.pod)), 1)
    yield from (states, alarms, pods)
    for field, meaning in _PROCESS_GAUGES.items():
        family = GaugeMetricFamily(f"ckpttui_process_{field}", meaning, labels=labels)
        for info in infos:
            if field == "queued_seconds" and not info.waiting_for:
                continue  # that thaw is not due yet, so nothing is being kept waiting
            if (value := getattr(info, field)) is not None:
                family.add_metric((str(info.pid), info.user), value)
        yield family


def _sharing(snapshot: Snapshot) -> Iterator[Metric]:
    labels = ("pid", "user")
    status = GaugeMetricFamily(
        "ckpttui_share_status", "1 for how its sharer has it.", labels=(*labels, "status")
    )
    freed = GaugeMetricFamily(
        "ckpttui_share_freed_bytes", "GPU memory that is free because it is asleep.", labels=labels
    )
    wakes = CounterMetricFamily("ckpttui_share_wakes", "Times that it was woken.", labels=labels)
    waits = CounterMetricFamily(
        "ckpttui_share_wait_seconds", "Time that its work waited for those wakes.", labels=labels
    )
    for process in snapshot.processes:
        if sharing := process.sharing:
            key = (str(process.pid), process.user)
            status.add_metric((*key, sharing.status), 1)
            if (count := process.image_bytes if sharing.asleep else 0) is not None:
                freed.add_metric(key, count)
            wakes.add_metric(key, sharing.wakes)
            waits.add_metric(key, sharing.waited_seconds)
    yield from (status, freed, wakes, waits)
    unattended = sum(1 for _ in report.troubles(snapshot))
    asleep = sum(bool(each.sharing and each.sharing.asleep) for each in snapshot.processes)
    yield GaugeMetricFamily("ckpttui_sleepers", "Processes that a sharer has asleep.", asleep)
    yield GaugeMetricFamily(
        "ckpttui_sleepers_without_sharer", "Sleepers that have nobody to wake them.", unattended
    )


def _usage(snapshot: Snapshot) -> Iterator[Metric]:
    for field, meaning in _USAGE_GAUGES.items():
        described = f"{meaning}, in the last seven days."
        family = GaugeMetricFamily(f"ckpttui_usage_{field}", described, labels=("user",))
        for usage in snapshot.usage:
            if (value := getattr(usage, field)) is not None:
                family.add_metric((usage.user,), value)
        yield family
