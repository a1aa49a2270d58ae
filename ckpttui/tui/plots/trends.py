"""The last minutes of every GPU and process, as the screen has seen them. No widgets."""

import math
import time
from collections import deque
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ckpttui.host import clock
from ckpttui.model import AWAY, Gpu, Process, ProcessId, Snapshot, State
from ckpttui.model.events import Sample
from ckpttui.support.command_line import short_name

KEPT_SECONDS = 600
_NAME_WIDTH = 14
_TRANSFER_SLOT = 0.25  # the seconds over which a transfer's samples are added up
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
    seconds: float  # of one column. With 0, only one moment is known, and it fills the width

    def column(self, at: float) -> int:
        if not self.seconds:
            return self.columns - 1
        return self.columns - 1 - int(self.now // self.seconds - at // self.seconds)

    def spread(self, readings: Iterable[Reading], figure: int, gap: float) -> list[float | None]:
        """Each column's highest reading. One holds until the next, unless that is `gap` late."""
        if not self.seconds:
            return [each.figures[figure] for each in readings][-1:] * self.columns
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
        if self.now - last_at < _CLOSEST_SECONDS:  # the last reading has been renewed until now
            values[max(0, last_x + 1) :] = [last] * (self.columns - max(0, last_x + 1))
        return values


class Change(NamedTuple):
    at: float
    process: ProcessId
    gpu_uuids: tuple[str, ...]
    state: State  # frozen, parked, or running for any other
    name: str


def gpu_figures(gpu: Gpu) -> Figures:
    """Memory, utilisation, and traffic over the link: to the host, and to the GPU."""
    return gpu.used_bytes, gpu.utilization, gpu.to_host_rate, gpu.to_gpu_rate


def process_figures(process: Process) -> Figures:
    """Its GPU memory, its RssAnon, whether it waits, whether it is on the GPU, and its disk."""
    on_gpu = 0 if process.parked else process.gpu_bytes
    return (
        process.gpu_bytes,
        process.usage.rss_anon_bytes,
        process.waiting,
        on_gpu,
        process.disk_bytes,
    )


class Trends:
    def __init__(self) -> None:
        self.now = 0.0
        self.readings: dict[Hashable, deque[Reading]] = {}  # by a GPU's uuid or a process's id
        self.changes: deque[Change] = deque(maxlen=200)
        self._states: dict[ProcessId, State | None] = {}
        # For each GPU and slot of time, the rates to the host and to the GPU.
        self._transfers: dict[str, dict[float, tuple[float, float]]] = {}

    def remember(self, snapshot: Snapshot) -> None:
        self.now = snapshot.uptime or snapshot.taken_at
        fresh: dict[Hashable, Figures] = {gpu.uuid: gpu_figures(gpu) for gpu in snapshot.gpus}
        fresh.update((each.id, process_figures(each)) for each in snapshot.processes)
        self.readings = {key: self.readings.get(key) or deque() for key in fresh}
        for key, readings in self.readings.items():
            # The very first list has no loads, and would leave a gap at the start of their lanes.
            if len(readings) == 1 and readings[0].figures.count(None) > fresh[key].count(None):
                readings.clear()
            if readings and self.now - readings[-1].at < _CLOSEST_SECONDS:
                readings[-1] = Reading(readings[-1].at, fresh[key])
            else:
                readings.append(Reading(self.now, fresh[key]))
            while readings[0].at < self.now - KEPT_SECONDS:
                readings.popleft()
        self._note_changes(snapshot)

    def add_sample(self, sample: Sample, gpu_uuids: Iterable[str]) -> None:
        """A transfer's own count, since a switch can be over between two readings of a GPU."""
        slot = (sample.at + clock.uptime() - time.monotonic()) // _TRANSFER_SLOT * _TRANSFER_SLOT
        seconds = max(sample.seconds, _TRANSFER_SLOT)
        uuids = tuple(gpu_uuids)
        for uuid in uuids if len(uuids) == 1 else ():  # or nothing says which GPU's bytes they are
            slots = self._transfers.setdefault(uuid, {})
            out, back = slots.get(slot, (0.0, 0.0))
            out += (sample.to_host or 0) / seconds
            slots[slot] = out, back + (sample.to_gpu or 0) / seconds
            while (oldest := next(iter(slots))) < slot - KEPT_SECONDS:
                del slots[oldest]

    def with_transfers(
        self, values: list[float | None], gpu: Gpu, direction: int, axis: TimeAxis
    ) -> list[float | None]:
        """Raises each column of a lane of traffic to what a transfer counted in its time."""
        raised = list(values)
        for at, rates in self._transfers.get(gpu.uuid, {}).items() if axis.seconds else ():
            last = min(axis.column(at + _TRANSFER_SLOT), axis.columns - 1)
            for x in range(max(0, axis.column(at)), last + 1):
                raised[x] = max(raised[x] or 0, rates[direction])
        return raised

    def recent_loads(self, gpu: Gpu, count: int) -> list[float | None]:
        readings = self.readings[gpu.uuid]
        indexes = range(len(readings) - count, len(readings))
        return [readings[index].figures[1] if index >= 0 else None for index in indexes]

    def _note_changes(self, snapshot: Snapshot) -> None:
        earlier, self._states = self._states, {}
        for process in snapshot.processes:
            was = earlier.get(process.id)
            state = was
            if process.state:
                state = process.state if process.state in AWAY else State.RUNNING
            self._states[process.id] = state
            if was and state and state is not was:
                gpus = tuple(gpu.uuid for gpu in snapshot.gpus_of(process))
                name = short_name(process.title, process.command, _NAME_WIDTH)
                self.changes.append(Change(self.now, process.id, gpus, state, name))
