"""The tour's own processes, on the real GPU or a simulated one, and what can be done to them."""

import os
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from ckpttui.control.saving.plan import plan_save_or_load
from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.driver import Driver
from ckpttui.errors import Failed
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Process, Route, Selection, Target
from ckpttui.model.events import Outcome, Request
from ckpttui.model.messages import PipeMessage
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.records.host import Host
from ckpttui.settings.config import Config, ShareConfig
from ckpttui.share.settings import Settings, SettingsSource
from ckpttui.share.sharer import Sharer
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB, MIB
from ckpttui.tour.displays import Command, Sight, Transfers
from ckpttui.worker.client import WorkerClient
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

_STAND_IN_BYTES = 64 * MIB
_RACER_BYTES = 4 * GIB
_SMALLEST_RACER = 256 * MIB
_LOADED_COUNTER_SECONDS = 60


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

    def read_process(self, pid: int | None = None) -> Process:
        """Without a pid, the counter's."""
        pid = pid or self.counter.pid
        if found := self.monitor.snapshot(Selection((pid,))).process(pid):
            return found
        raise Failed(f"The counter, process {pid}, has gone. Start the tour again")

    def driver(self, messages: list[PipeMessage]) -> Driver:
        """One that adds each message that passes to the list."""
        return Driver(self._route, messages.append)

    def target_of(self, pid: int | None = None) -> Target:
        if target := (process := self.read_process(pid)).target:
            return target
        raise Failed(f"{process.pid} has no service thread. See `ckpttui doctor`")

    def start_counter_to_save(self) -> Child:
        """Its input closes when it is loaded, so it ends by itself a little later."""
        spec = {"linger_seconds": _LOADED_COUNTER_SECONDS}
        return self._cleanup.enter_context(Child(python_module("ckpttui.workloads.counter"), spec))

    def new_directory(self) -> str:
        return self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckpttui-tour-"))

    def obstacles_to_saving(self, directory: str) -> list[str]:
        """For a counter like the tour's own."""
        request = Request(Goal.SAVE, (self.counter.pid,), tree=True, saved_in=directory)
        plan = plan_save_or_load(request, self.monitor.snapshot(request.selection))
        return [check.text for check in plan.refusals]

    def share_counter(self, idle: float) -> Callable[[], None]:
        """Returns the function that stops the sharer, which thaws the counter."""
        settings = Settings(Selection((self.counter.pid,)), Config(share=ShareConfig(idle=idle)))
        source = SettingsSource(None, lambda: settings)
        sharer = Sharer(source, self.host, self._route, lambda _: None)
        thread = threading.Thread(target=sharer.run, daemon=True)
        thread.start()

        def stop() -> None:
            if thread.is_alive():
                sharer.stop()
                thread.join()

        self._cleanup.callback(stop)
        return stop

    def start_racer(self) -> Child:
        """Large enough for the copy to matter, and no more than the GPU and the host can spare."""
        if self._simulation:
            racer = fleet.start_stand_in(self._simulation, "job", _STAND_IN_BYTES, tidy=True)
            return self._cleanup.enter_context(racer)
        snapshot = self.monitor.snapshot(Selection((self.counter.pid,)))
        spare = [gpu.free_bytes for gpu in snapshot.gpus_of(self.read_process())]
        spare.append(snapshot.memory_available_bytes)
        size = min([_RACER_BYTES, *(count // 3 for count in spare if count is not None)])
        if size < _SMALLEST_RACER:
            raise Failed("Too little GPU or host memory is free for this stop. Free 1 GiB of each")
        return self._cleanup.enter_context(start_cuda_workload(size - size % _SMALLEST_RACER))

    def run(
        self, goal: Goal, pid: int, stock: bool, beside: Sequence[Timeline] | None = ()
    ) -> Generator[Sight, None, Timeline]:
        """Plots the transfer together with those in `beside`, or not at all if that is `None`."""
        yield Command(f"ckpttui {goal} {pid}" + (" --no-guard --no-boost" if stock else ""))
        request = Request(goal, (pid,), guard=not stock, boost=not stock)
        return (yield from self.carry_out(request, beside))

    def carry_out(
        self, request: Request, beside: Sequence[Timeline] | None = None
    ) -> Generator[Sight, None, Timeline]:
        goal, timeline = request.goal, Timeline()
        for event in WorkerClient(replace(request, route=self._route)).events():
            timeline.apply(event)
            if timeline.step_records and beside is not None:
                shown = [*beside, timeline.frozen_copy()]
                names = [_name_of(each, goal) for each in shown]
                yield Transfers(shown, names)
        if not timeline.finished or timeline.finished.outcome is not Outcome.DONE:
            raise Failed(
                ". ".join(timeline.reasons()) or f"The {goal} failed. See `ckpttui doctor`"
            )
        return timeline


def _name_of(timeline: Timeline, goal: Goal) -> str:
    if parking := [each.step for each in timeline.step_records if each.step.is_parking]:
        return parking[0]
    return f"{'boosted' if timeline.boosted else 'stock'} {goal}"


@contextmanager
def open_stage(host: Host, route: Route) -> Iterator[Stage]:
    with ExitStack() as cleanup:
        simulation = None
        if host.simulated or not host.nvml.gpus():
            simulation = cleanup.enter_context(fleet.empty_simulation())
            os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
            host = simulation.host()
        yield Stage(host, route, simulation, cleanup)
