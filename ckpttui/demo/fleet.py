"""Starts programs to freeze: a real workload, a stand-in, or the demo's three stand-ins."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ckpttui.demo.gpu import Simulation
from ckpttui.driver.pipes import PipeDriver
from ckpttui.host.discovery import target_of
from ckpttui.model import Gpu, Step
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.child import Child

# With one image in flight, and the interpreters, this stays well under 2 GiB.
_DEMO = (("train.py", 320 * MIB), ("serve.py", 192 * MIB), ("notebook", 64 * MIB))


def simulated_gpu(index: int, total_bytes: int, link_width: int | None = 1) -> Gpu:
    """A link this narrow makes a small transfer slow enough to watch. `None` sets no pace."""
    return Gpu(
        index,
        uuid=f"GPU-{uuid.UUID(int=(index + 1) << 96)}",
        name="Simulated GPU",
        total_bytes=total_bytes,
        link_generation=1,
        link_width=link_width,
        persistent=True,
    )


def start_stand_in(
    simulation: Simulation,
    title: str,
    size: int,
    *,
    gpu: int = 0,
    counter: bool = False,
    tidy: bool = False,
    progress: str = "context",
    wrapper: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Child:
    """With `tidy`, it removes the simulation if its parent dies without doing so."""
    spec = {
        "directory": str(simulation.directory),
        "title": title,
        "size": size,
        "gpu": gpu,
        "counter": counter,
        "tidy": tidy,
        "progress": progress,
    }
    return Child([*wrapper, *python_module("ckpttui.demo.standin")], spec, environment)


@contextmanager
def empty_simulation() -> Iterator[Simulation]:
    directory = Path(tempfile.mkdtemp(prefix="ckpttui-demo-")).resolve()
    simulation = Simulation.create(directory, (simulated_gpu(0, GIB),))
    try:
        yield simulation
    finally:
        simulation.remove()


@contextmanager
def demo() -> Iterator[Simulation]:
    with empty_simulation() as simulation, ExitStack() as cleanup:
        for title, size in _DEMO:
            child = start_stand_in(simulation, f"stand-in {title}", size, tidy=True)
            cleanup.enter_context(child)
        # The last one is frozen as another tool would do it, leaving no record.
        for step in (Step.LOCK, Step.CHECKPOINT):
            PipeDriver().perform(target_of(child.pid), step, lock_timeout=1.0)
        yield simulation
