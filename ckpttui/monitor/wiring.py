"""Chooses between the real host and the demo's."""

import os
from pathlib import Path

from ckpttui.host.nvml import Nvml
from ckpttui.records.host import Host
from ckpttui.records.ledger import Ledger
from ckpttui.records.store import default_directories

# Set by the demo, so that the processes which ckpttui starts see the same GPU.
SIMULATION_VARIABLE = "CKPTTUI_SIMULATION"


def open_host() -> Host:
    if directory := os.environ.get(SIMULATION_VARIABLE):
        from ckpttui.demo.gpu import Simulation

        return Simulation(Path(directory)).host()
    return Host(Nvml(), Ledger(*default_directories()))


def ledger_directory() -> Path:
    """That of `open_host`, without opening the host."""
    simulation = os.environ.get(SIMULATION_VARIABLE)
    return Path(simulation) / "ledger" if simulation else default_directories()[0]
