"""The sharing demo: two servers that do not fit on one simulated GPU together, and a newcomer."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckpttui.control.runner import run
from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.errors import CkpttuiError
from ckpttui.host import procfs
from ckpttui.model import Goal
from ckpttui.model.events import Request
from ckpttui.support.text import MIB
from ckpttui.workloads.child import Child

_PERCENT = 55
# Work ends well within the documented turn of 5 s, so nobody has to leave in the middle of it.
_WORK_SECONDS, _REST_SECONDS, _FOR_EVER = 4.0, 4.0, 1e6


@contextmanager
def demo_servers(simulation: Simulation) -> Iterator[None]:
    """They start asleep on the last GPU, for a sharer that selects `llm-` to take up."""
    gpu = len(simulation.gpus) - 1
    size = (simulation.free_bytes(gpu) // MIB // 2 + 8) * MIB
    with ExitStack() as cleanup:
        servers = []
        for name in ("llm-a", "llm-b"):
            title = f"stand-in serve.py {name}"
            server = fleet.start_stand_in(simulation, title, size, gpu=gpu, zeros=0.9, tidy=True)
            servers.append(cleanup.enter_context(server))
            sharer = procfs.identify(os.getpid())
            request = Request(Goal.FREEZE, (server.pid,), wake=True, sharer=sharer)
            run(request, simulation.host(), lambda _: None)
        scene = _Scene(simulation, gpu, size, servers)
        cleanup.callback(scene.stop)
        threading.Thread(target=scene.repeat, daemon=True).start()
        yield


class _Scene:
    """Each server gets work in turn. Then a job starts, and asks for room while one is busy.

    It only gives them work. Who is parked or frozen for whom is up to the sharer.
    """

    def __init__(self, simulation: Simulation, gpu: int, size: int, servers: list[Child]) -> None:
        self._simulation, self._gpu, self._size, self._servers = simulation, gpu, size, servers
        self._stopped, self._starting = threading.Event(), threading.Lock()
        self._newcomer: Child | None = None

    def stop(self) -> None:
        with self._starting:
            self._stopped.set()
            if self._newcomer:
                self._newcomer.process.kill()

    def repeat(self) -> None:
        while not self._stopped.is_set():
            # The operator may have ended any of these processes. The demo goes on without it.
            for server in self._servers:
                with suppress(CkpttuiError, OSError, ValueError):
                    self._give_work(server)
            with suppress(CkpttuiError, OSError, ValueError):
                self._run_newcomer()
            self._stopped.wait(_REST_SECONDS)

    def _give_work(self, server: Child) -> None:
        """Returns when it is on the GPU, with most of its work still to do."""
        server.order("work", percent=_PERCENT)
        server.order("call", name="cuLaunchKernel")  # the guard holds it until the server wakes
        server.order("work", percent=_PERCENT, bursts=(_WORK_SECONDS, _FOR_EVER))
        self._stopped.wait(1)

    def _run_newcomer(self) -> None:
        environment = os.environ | fleet.with_helper(self._simulation)
        with self._starting:
            if self._stopped.is_set():
                return
            job = self._newcomer = fleet.start_stand_in(
                self._simulation,
                "stand-in tune.py llm-c",
                MIB,
                gpu=self._gpu,
                zeros=0.9,
                tidy=True,
                progress="init only",
                environment=environment,
            )
        with job:
            if job.order("make context") == 0 == job.order("allocate", mib=self._size // MIB):
                job.order("work", percent=85)
                self._stopped.wait(_WORK_SECONDS)
                job.order("call", name="cuLaunchKernel")  # held if it was frozen after all
