"""Chooses between the real host and the demo's."""

import os
from pathlib import Path

from ckpttui.host.ledger import Ledger, default_directory
from ckpttui.host.nvml import Nvml
from ckpttui.host.system import Host

# Set by the demo, so that the processes which ckpttui starts see the same GPU.
SIMULATION_VARIABLE = "CKPTTUI_SIMULATION"


def open_host() -> Host:
    if directory := os.environ.get(SIMULATION_VARIABLE):
        from ckpttui.demo.gpu import Simulation

        return Simulation(Path(directory)).host()
    return Host(Nvml(), Ledger(default_directory()))
