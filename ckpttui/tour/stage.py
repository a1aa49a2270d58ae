"""The tour's own processes, on the real GPU or a simulated one, and what can be done to them."""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ckpttui.control.client import WorkerClient
from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.errors import Failed
from ckpttui.host.system import Host
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Process, Route, Selection
from ckpttui.model.events import Outcome, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB, MIB
from ckpttui.tour.sights import Command, Sight, Transfers
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

_STAND_IN_BYTES = 64 * MIB
_RACER_BYTES = 4 * GIB
_SMALLEST_RACER = 256 * MIB


class Stage:
    def __init__(
        self, host: Host, route: Route, simulation: Simulation | None, cleanup: ExitStack
    ) -> None:
        self.host, self.monitor = host, Monitor(host, route)
        self._route, self._simulation, self._cleanup = route, simulation, cleanup
        self.last_answer: int | None = None  # of the counter
        self.counter = cleanup.enter_context(
            fleet.start_stand_in(simulation, "counter", _STAND_IN_BYTES, counter=True, tidy=True)
            if simulation
            else Child(python_module("ckpttui.workloads.counter"), spec=None)
        )

    def look(self) -> Process:
        """At the counter's process."""
        pid = self.counter.pid
        if found := self.monitor.snapshot(Selection((pid,))).process(pid):
            return found
        raise Failed(f"The counter, process {pid}, has gone. Start the tour again")

    def start_racer(self) -> Child:
        """Large enough for the copy to matter, and no more than the GPU and the host can spare."""
        if self._simulation:
            racer = fleet.start_stand_in(self._simulation, "racer", _STAND_IN_BYTES, tidy=True)
            return self._cleanup.enter_context(racer)
        snapshot = self.monitor.snapshot(Selection((self.counter.pid,)))
        spare = [gpu.free_bytes for gpu in snapshot.gpus_of(self.look())]
        spare.append(snapshot.memory_available_bytes)
        size = min([_RACER_BYTES, *(count // 3 for count in spare if count is not None)])
        if size < _SMALLEST_RACER:
            raise Failed("Too little GPU or host memory is free for the race. Free 1 GiB of each")
        return self._cleanup.enter_context(start_cuda_workload(size - size % _SMALLEST_RACER))

    def run(
        self, goal: Goal, pid: int, stock: bool, beside: Sequence[Timeline] | None = ()
    ) -> Generator[Sight, None, Timeline]:
        """Plots the transfer together with those in `beside`, or not at all if that is `None`."""
        yield Command(f"ckpttui {goal} {pid}" + " --no-guard --no-boost" * stock)
        request = Request(goal, (pid,), guard=not stock, boost=not stock, route=self._route)
        timeline = Timeline()
        for event in WorkerClient(request).events():
            timeline.apply(event)
            if timeline.legs and beside is not None:
                shown = [*beside, timeline.frozen_copy()]
                names = [f"{'boosted' if each.boosted else 'stock'} {goal}" for each in shown]
                yield Transfers(shown, names)
        if not timeline.finished or timeline.finished.outcome is not Outcome.DONE:
            raise Failed(
                ". ".join(timeline.reasons()) or f"The {goal} failed. See `ckpttui doctor`"
            )
        return timeline


@contextmanager
def open_stage(host: Host, route: Route) -> Iterator[Stage]:
    with ExitStack() as cleanup:
        simulation = None
        if host.simulated or not host.nvml.gpus():
            simulation = cleanup.enter_context(fleet.empty_simulation())
            os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
            host = simulation.host()
        yield Stage(host, route, simulation, cleanup)
