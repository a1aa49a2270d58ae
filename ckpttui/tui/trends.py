"""The last minutes of every GPU and process, as the screen has seen them. No widgets."""

import math
from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ckpttui.model import Gpu, Process, ProcessId, Snapshot, State

KEPT_SECONDS = 600
# Around a transfer, snapshots come much faster than the plot could show.
_CLOSEST_SECONDS = 0.45

Figures = tuple[float | None, ...]


class Reading(NamedTuple):
    at: float
    figures: Figures


class TimeAxis(NamedTuple):
    """Each column is a fixed slot of time, so that a shape does not waver as it moves left."""

    now: float
    columns: int
    seconds: float  # of one column

    def column(self, at: float) -> int:
        return self.columns - 1 - int(self.now // self.seconds - at // self.seconds)

    def spread(self, readings: Iterable[Reading], figure: int, gap: float) -> list[float | None]:
        """Each column's highest reading. One holds until the next, unless that is `gap` late."""
        values: list[float | None] = [None] * self.columns
        last_x, last_at, last = 0, -math.inf, None
        for at, figures in readings:
            x, value = self.column(at), figures[figure]
            if x > last_x + 1 and at - last_at <= gap:
                for between in range(max(0, last_x + 1), x):
                    values[between] = last
            if 0 <= x < self.columns and value is not None:
                values[x] = max(value, values[x] or 0)
            last_x, last_at, last = x, at, value
        return values


class Change(NamedTuple):
    at: float
    process: ProcessId
    gpu_uuids: tuple[str, ...]
    frozen: bool


def gpu_figures(gpu: Gpu) -> Figures:
    """Memory, utilisation, and traffic over the link in both directions."""
    rates = gpu.to_host_rate, gpu.to_gpu_rate
    return gpu.used_bytes, gpu.utilization, None if None in rates else sum(filter(None, rates))


def process_figures(process: Process) -> Figures:
    return process.gpu_bytes, process.usage.rss_anon_bytes, process.waiting


class Trends:
    def __init__(self) -> None:
        self.now = 0.0
        self.readings: dict[Hashable, deque[Reading]] = {}  # by a GPU's uuid or a process's id
        self.changes: deque[Change] = deque(maxlen=200)
        self._frozen: dict[ProcessId, bool | None] = {}

    def remember(self, snapshot: Snapshot) -> None:
        self.now = snapshot.uptime or snapshot.taken_at
        fresh: dict[Hashable, Figures] = {gpu.uuid: gpu_figures(gpu) for gpu in snapshot.gpus}
        fresh.update((each.id, process_figures(each)) for each in snapshot.processes)
        self.readings = {key: self.readings.get(key) or deque() for key in fresh}
        for key, readings in self.readings.items():
            if readings and self.now - readings[-1].at < _CLOSEST_SECONDS:
                readings[-1] = Reading(readings[-1].at, fresh[key])
            else:
                readings.append(Reading(self.now, fresh[key]))
            while readings[0].at < self.now - KEPT_SECONDS:
                readings.popleft()
        self._note_changes(snapshot)

    def recent_loads(self, gpu: Gpu, count: int) -> list[float | None]:
        readings = self.readings[gpu.uuid]
        indexes = range(len(readings) - count, len(readings))
        return [readings[index].figures[1] if index >= 0 else None for index in indexes]

    def _note_changes(self, snapshot: Snapshot) -> None:
        earlier, self._frozen = self._frozen, {}
        for process in snapshot.processes:
            was = earlier.get(process.id)
            frozen = process.state is State.CHECKPOINTED if process.state else was
            self._frozen[process.id] = frozen
            if was is not None and frozen != was:
                gpus = tuple(gpu.uuid for gpu in snapshot.gpus_of(process))
                self.changes.append(Change(self.now, process.id, gpus, not was))
