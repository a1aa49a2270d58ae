"""For the demo: stand-in servers that do not fit on one simulated GPU together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ckpttui.control.runner import run
from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.model import Goal
from ckpttui.model.events import Request
from ckpttui.share.seats import NOTE_PREFIX
from ckpttui.support.text import MIB

# Each with the seconds that it works, then rests.
_SERVERS = {"llm-a": (4, 9), "llm-b": (3, 14)}


@contextmanager
def rivals(simulation: Simulation) -> Iterator[None]:
    """They start asleep on the last GPU, for a sharer that selects `llm-` to take up."""
    gpu = len(simulation.gpus) - 1
    size = (simulation.free_bytes(gpu) // MIB // 2 + 8) * MIB
    with ExitStack() as cleanup:
        for name, bursts in _SERVERS.items():
            title = f"stand-in serve.py --model {name}"
            server = fleet.start_stand_in(simulation, title, size, gpu=gpu, zeros=0.9, tidy=True)
            cleanup.enter_context(server)
            request = Request(Goal.FREEZE, (server.pid,), note=f"{NOTE_PREFIX}the demo begins")
            run(request, simulation.host(), lambda _: None)
            server.order("work", percent=55, bursts=bursts)
        yield
