"""A monitor whose NVML misbehaves."""

from dataclasses import replace

from ckpttui.demo.gpu import SimulatedNvml
from ckpttui.host.nvml import Nvml
from ckpttui.model import Route
from ckpttui.monitor.snapshots import Monitor


def monitor_with(rig, **calls):
    library = SimulatedNvml(rig.simulation)
    for name, call in calls.items():
        setattr(library, name, call)
    return Monitor(replace(rig.host, nvml=Nvml(library)), Route.PIPES)
