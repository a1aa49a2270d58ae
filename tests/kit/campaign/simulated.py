"""The campaign's card and jobs, on stand-ins."""

import os
import random
import shutil
from contextlib import contextmanager

from helpers import customised

from campaign import orders
from campaign.jobs import Job, Loss
from ckpttui.demo.fleet import start_stand_in
from ckpttui.demo.gpu import Slot
from ckpttui.host import procfs
from ckpttui.model.gpu import CHECKPOINT_ROOM
from ckpttui.room.account import THAW_MARGIN
from ckpttui.support.text import MIB

# All but 2 MiB of each can be parked, and the first size is the least for that.
_JOB_BYTES, _SHARED_JOB_BYTES = 10 * MIB, 52 * MIB
_FIRST_PARK_ROOM = 36 * MIB
_HOG_PID = 1  # a slot counts only while its process lives
_CALL_INTERVAL = 0.02
_SIGNAL_HANDLERS = """
import ctypes, os, signal
from ckpttui.demo.imitation import STAND_IN_LIBCUDA
release = ctypes.CDLL(str(STAND_IN_LIBCUDA)).cuDevicePrimaryCtxRelease_v2
signal.signal(signal.SIGTERM, lambda *_: os._exit(release(0)))
for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
"""


def fill(simulation, leave):
    """Has a hog take all of the free memory but `leave` bytes, or nothing if that is None."""
    hog = Slot(_HOG_PID, procfs.identify(_HOG_PID).started, gpu_index=0)
    simulation.write(hog)
    if leave is not None:
        simulation.write(hog._replace(held_bytes=max(0, simulation.free_bytes(0) - leave)))


class StandIn(Job):
    def __init__(self, simulation, tree, size, busy, handles_signals=False):
        wrapper = [*tree.wrapper, *(customised(_SIGNAL_HANDLERS) if handles_signals else ())]
        child = start_stand_in(simulation, "stand-in", size, zeros=0.5, wrapper=wrapper)
        super().__init__(child, busy)
        self.has_large_allocation = True
        self._directory, self._size, self._chance = simulation.directory, size, random.Random(0)
        for names in (["cuStreamQuery", "cuCtxSynchronize"], ["cuLaunchKernel"]) * busy:
            self.ask("keep calling", names=names, interval=_CALL_INTERVAL)

    def change_data(self):
        offset, data = self._chance.randrange(self._size - 4), self._chance.randbytes(4)
        self.child.order("change", offset=offset, hex=data.hex())

    def work_done(self):
        """A figure that changes whenever a launch has gone through."""
        results = self.ask("results")
        if any(set(codes) - {"0"} for codes in results.values()):
            raise Loss(f"CUDA calls of {self.pid} failed: {results}")
        return results.get("cuLaunchKernel")

    def close(self):
        super().close()
        # Snapshots read every slot and workers list the history, which would slow a long run.
        (self._directory / "slots" / str(self.pid)).unlink(missing_ok=True)
        shutil.rmtree(self._directory / "history", ignore_errors=True)


class SimulatedCard:
    label = "simulated GPU"
    trees = 2
    trees_when_full = 2
    extra_faults = (orders.FAILING_STEP, orders.ROOM_TAKEN)
    # Room for nothing, for one restore, for a checkpoint until a job returns, and for a first park.
    leftovers = (0, _JOB_BYTES + THAW_MARGIN + 5 * MIB, CHECKPOINT_ROOM + MIB, _FIRST_PARK_ROOM)
    # Room for a reserve and a checkpoint, and not for another job.
    leftover_when_shared = _SHARED_JOB_BYTES + THAW_MARGIN - 3 * MIB

    def __init__(self, simulation):
        self._simulation = simulation
        self.host = simulation.host()

    def start(self, tree, busy):
        return StandIn(self._simulation, tree, _JOB_BYTES, busy)

    def start_shared(self, tree):
        return StandIn(self._simulation, tree, _SHARED_JOB_BYTES, busy=False, handles_signals=True)

    def start_small(self, tree):
        """On SIGTERM it gives its context back, and then exits."""
        return StandIn(self._simulation, tree, MIB, busy=False, handles_signals=True)

    def fill(self, leave):
        fill(self._simulation, leave)

    @contextmanager
    def outsider(self, leave):
        """Beside the hog, an unshared program takes all of the free memory but `leave` bytes."""
        slot = Slot(os.getpid(), procfs.identify(os.getpid()).started, gpu_index=0)
        with self._simulation.exclusively():
            held = max(0, self._simulation.free_bytes(0) - leave)
            self._simulation.write(slot._replace(held_bytes=held))
        try:
            yield
        finally:
            (self._simulation.directory / "slots" / str(slot.pid)).unlink()
