"""The campaign's card and jobs, on stand-ins."""

import shutil

from campaign import orders
from campaign.jobs import Job, Loss
from ckpttui.demo.fleet import start_stand_in
from ckpttui.demo.gpu import Slot
from ckpttui.host import procfs
from ckpttui.support.text import MIB

_JOB_BYTES = 2 * MIB
_HOG_PID = 1  # a slot counts only while its process lives
_CALL_INTERVAL = 0.02


def fill(simulation, leave):
    """Has a hog take all of the free memory but `leave` bytes, or nothing if that is None."""
    hog = Slot(_HOG_PID, procfs.identify(_HOG_PID).started, gpu_index=0)
    simulation.write(hog)
    if leave is not None:
        simulation.write(hog._replace(held_bytes=max(0, simulation.free_bytes(0) - leave)))


class StandIn(Job):
    def __init__(self, simulation, busy):
        super().__init__(start_stand_in(simulation, "stand-in", _JOB_BYTES), busy)
        self._directory = simulation.directory
        for names in (["cuStreamQuery", "cuCtxSynchronize"], ["cuLaunchKernel"]) * busy:
            self.ask("keep calling", names=names, interval=_CALL_INTERVAL)

    def work_done(self):
        """A figure that changes whenever a launch has gone through."""
        results = self.ask("results")
        if any(set(codes) - {"0"} for codes in results.values()):
            raise Loss(f"CUDA calls of {self.pid} failed: {results}")
        return results.get("cuLaunchKernel")

    def close(self):
        super().close()
        # Every look reads every slot, and every save lists the history: both would slow a long run.
        (self._directory / "slots" / str(self.pid)).unlink(missing_ok=True)
        shutil.rmtree(self._directory / "history", ignore_errors=True)


class SimulatedCard:
    label = "simulated GPU"
    lanes = 2
    lanes_when_full = 2
    extra_faults = (orders.FAILING_STEP, orders.ROOM_TAKEN)
    # Room for no restore, and room for one with ckpttui's margin.
    leftovers = (0, _JOB_BYTES + 9 * MIB)

    def __init__(self, simulation):
        self._simulation = simulation
        self.host = simulation.host()

    def start(self, busy):
        return StandIn(self._simulation, busy)

    def fill(self, leave):
        fill(self._simulation, leave)
