"""What a notebook imports in place of PyTorch. It makes its kernel a stand-in."""

import os
from pathlib import Path

from ckpttui.demo.application import Application
from ckpttui.demo.context import Context, CudaUse
from ckpttui.demo.gpu import Simulation
from ckpttui.demo.service import Service
from ckpttui.demo.work import Work
from ckpttui.driver.dialects import Dialect
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support.text import MIB

_simulation = Simulation(Path(os.environ[SIMULATION_VARIABLE]))
_context = Context(_simulation, 0, MIB, 0.1, CudaUse.INIT_ONLY)
_service = Service(_context, Dialect.CHANNELS)
_context.libcuda.initialize()
_context.appear()
_application = Application(_context)

is_intact = _context.is_intact
keep_working = Work(_context).start


def allocate(mib):
    """Returns the CUresult of the first call that fails, or 0."""
    return _application.make_context() or _application.allocate(mib * MIB, "plain")
