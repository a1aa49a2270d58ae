"""A monitor whose NVML misbehaves."""

import subprocess
from dataclasses import replace
from types import SimpleNamespace

from ckpttui.demo.gpu import SimulatedNvml
from ckpttui.host.nvml import Nvml
from ckpttui.model import Route
from ckpttui.monitor.snapshots import Monitor
from ckpttui.support.text import MIB


def monitor_with(rig, **calls):
    library = SimulatedNvml(rig.simulation)
    for name, call in calls.items():
        setattr(library, name, call)
    return Monitor(replace(rig.host, nvml=Nvml(library)), Route.PIPES)


def graphics_program(rig, mib, used_mib):
    """A real process that NVML lists as holding `mib` of 256, and a monitor that is told so."""
    with open(f"{rig.host.device_prefix}0") as device:
        game = rig.cleanup.enter_context(subprocess.Popen(["sleep", "600"], stdin=device))
    rig.cleanup.callback(game.kill)
    listed = [SimpleNamespace(pid=game.pid, usedGpuMemory=mib * MIB)]
    memory = SimpleNamespace(total=256 * MIB, used=used_mib * MIB, free=(256 - used_mib) * MIB)
    return game, monitor_with(
        rig,
        nvmlDeviceGetGraphicsRunningProcesses=lambda _: listed,
        nvmlDeviceGetMemoryInfo=lambda *_: memory,
    )
