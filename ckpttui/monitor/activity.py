"""The figures that need two looks, or that only a screen wants: load, heat, idle time."""

import os
import time
from typing import NamedTuple

from msgspec.structs import replace

from ckpttui.host.nvml import Nvml
from ckpttui.measure.traffic import LinkMeter
from ckpttui.model import Activity, Gpu, Process, ProcessId, Snapshot, State

# The counters wrap too soon to span two refreshes, so traffic is a spot sample.
_TRAFFIC_WINDOW = 0.02
# NVML samples a process a few times a second: a shorter look could miss a busy one.
_UTILIZATION_WINDOW = 1.0
# Around a transfer, looks can be milliseconds apart: less than it takes to make one.
_CPU_WINDOW = 1.0
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class _CpuUse(NamedTuple):
    at: float
    ticks: int
    percent: float | None


class ActivityTracker:
    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._looked_at: float | None = None
        self._busy_at: dict[ProcessId, float] = {}
        self._cpu: dict[ProcessId, _CpuUse] = {}

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        now = snapshot.uptime or snapshot.taken_at
        # NVML stamps its samples by the wall clock.
        since = snapshot.taken_at - max(now - (self._looked_at or now), _UTILIZATION_WINDOW)
        gpus: list[Gpu] = []
        by_gpu: dict[str, dict[int, int] | None] = {}
        for gpu in self._with_traffic(snapshot.gpus):
            load = self._nvml.activity(gpu.index, int(since * 1e6)) if not gpu.problem else None
            by_gpu[gpu.uuid] = load and load.by_pid
            if load:
                gpu = replace(
                    gpu, utilization=load.utilization, celsius=load.celsius, watts=load.watts
                )
            gpus.append(gpu)
        self._cpu = {each.id: self._cpu_use(each, now) for each in snapshot.processes}
        self._busy_at = {each.id: self._busy_at.get(each.id, now) for each in snapshot.processes}
        processes = []
        for process in snapshot.processes:
            process = replace(process, activity=Activity(self._cpu[process.id].percent))
            processes.append(self._with_gpu_load(process, by_gpu, now))
        self._looked_at = now
        return replace(snapshot, gpus=tuple(gpus), processes=tuple(processes))

    def _cpu_use(self, process: Process, now: float) -> _CpuUse:
        if (last := self._cpu.get(process.id)) is None:
            return _CpuUse(now, process.usage.cpu_ticks, None)
        if 0 <= now - last.at < _CPU_WINDOW:
            return last
        seconds = (process.usage.cpu_ticks - last.ticks) / _TICKS_PER_SECOND
        return _CpuUse(now, process.usage.cpu_ticks, max(0, 100 * seconds / (now - last.at)))

    def _with_gpu_load(
        self, process: Process, by_gpu: dict[str, dict[int, int] | None], now: float
    ) -> Process:
        loads = [by_gpu.get(share.gpu_uuid) for share in process.shares or ()]
        if not loads or None in loads or process.state is State.CHECKPOINTED:
            self._busy_at[process.id] = now
            return process
        percent = max(load.get(process.pid, 0) for load in loads if load is not None)
        if percent:
            self._busy_at[process.id] = now
        idle = now - self._busy_at[process.id]
        return replace(process, activity=Activity(process.activity.cpu_percent, percent, idle))

    def _with_traffic(self, gpus: tuple[Gpu, ...]) -> list[Gpu]:
        meters = {gpu.index: LinkMeter(self._nvml, gpu) for gpu in gpus if not gpu.problem}
        if meters:
            time.sleep(_TRAFFIC_WINDOW)
        found = []
        for gpu in gpus:
            if gpu.index in meters and (rates := meters[gpu.index].spot_rates()):
                gpu = replace(gpu, to_host_rate=rates[0], to_gpu_rate=rates[1])
            found.append(gpu)
        return found
