"""The figures that only a screen wants: CPU use, and each GPU's load, heat and traffic."""

import time
from contextlib import suppress
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from ckpttui.host import procfs
from ckpttui.host.nvml import Nvml
from ckpttui.measure.traffic import LinkMeter
from ckpttui.model import Gpu, ProcessId, Snapshot

# The counters wrap too soon to span two refreshes, so traffic is a spot sample.
_TRAFFIC_WINDOW = 0.02
# Around a transfer, polls can be milliseconds apart, which is too short to count CPU ticks in.
_CPU_WINDOW = 1.0


class _CpuUse(NamedTuple):
    at: float
    seconds: float
    percent: float | None


class ActivityTracker:
    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._cpu: dict[ProcessId, _CpuUse] = {}
        self._host_cpu: _CpuUse | None = None

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        now = snapshot.uptime or snapshot.taken_at
        self._cpu = {
            x.id: _cpu_use(self._cpu.get(x.id), now, x.usage.cpu_ticks / procfs.TICKS_PER_SECOND)
            for x in snapshot.processes
        }
        processes = (
            replace(each, activity=replace(each.activity, cpu_percent=self._cpu[each.id].percent))
            for each in snapshot.processes
        )
        return replace(
            snapshot,
            cpu_percent=self._host_cpu_percent(),
            gpus=tuple(map(self._with_load, self._with_traffic(snapshot.gpus))),
            processes=tuple(processes),
        )

    def _host_cpu_percent(self) -> float | None:
        with suppress(OSError):
            times = psutil.cpu_times()
            busy = times.user + times.nice + times.system + times.irq + times.softirq + times.steal
            # The time of all cores together stands in for the clock, so that 100% is all of them.
            self._host_cpu = _cpu_use(self._host_cpu, busy + times.idle + times.iowait, busy)
            return self._host_cpu.percent and min(100.0, self._host_cpu.percent)
        return None

    def _with_load(self, gpu: Gpu) -> Gpu:
        return gpu if gpu.problem else replace(gpu, **self._nvml.activity(gpu.index)._asdict())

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


def _cpu_use(last: _CpuUse | None, now: float, seconds: float) -> _CpuUse:
    if last is None:
        return _CpuUse(now, seconds, None)
    if 0 <= now - last.at < _CPU_WINDOW:
        return last
    return _CpuUse(now, seconds, max(0, 100 * (seconds - last.seconds) / (now - last.at)))
