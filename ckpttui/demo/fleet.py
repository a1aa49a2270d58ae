"""Starts programs to freeze: one stand-in, or the demo's host full of them."""

import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from ckpttui.demo.gpu import Simulation
from ckpttui.driver.pipes import PipeDriver
from ckpttui.errors import HelperUnavailable
from ckpttui.helper.library import boost_options, helper_variables
from ckpttui.helper.status import Option
from ckpttui.host.discovery import target_of
from ckpttui.model import Gpu, Step
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.child import Child


class _Job(NamedTuple):
    title: str
    gpu: int
    mib: int
    zeros: float  # the share of its memory that it has never written to
    percent: int = 0
    bursts: tuple[float, float] | None = None
    frozen: bool = False  # as another tool would do it, leaving no record


_DEMO_GPUS, _DEMO_GPU_BYTES = 3, 512 * MIB
# With every image in RAM, one more in flight, and the interpreters, this stays under 1.5 GiB.
_DEMO_JOBS = (
    _Job("train.py --lr 3e-4", gpu=0, mib=320, zeros=0.5, percent=96),
    # Once frozen, it starts waiting when its next request comes.
    _Job("serve.py --port 8000", gpu=1, mib=192, zeros=0.75, percent=60, bursts=(3, 7)),
    _Job("eval.ipynb", gpu=1, mib=256, zeros=0.75),
    _Job("embed.py --shard 3", gpu=2, mib=96, zeros=0.5, percent=35),
    _Job("notebook", gpu=0, mib=64, zeros=0.5, frozen=True),
)
# The sharing demo brings its own servers, and keeps to one GPU so that they are what one sees.
_JOBS_BESIDE_SHARING = (_Job("embed.py --shard 3", gpu=0, mib=96, zeros=0.5, percent=15),)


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
    zeros: float = 0,
    tidy: bool = False,
    progress: str = "context",
    wrapper: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Child:
    """`zeros` is the share of its memory that is zero.

    With `tidy`, it removes the simulation if its parent dies without doing so.
    """
    spec = {
        "directory": str(simulation.directory),
        "title": title,
        "size": size,
        "gpu": gpu,
        "counter": counter,
        "zeros": zeros,
        "tidy": tidy,
        "progress": progress,
    }
    return Child([*wrapper, *python_module("ckpttui.demo.standin")], spec, environment)


def with_helper(simulation: Simulation) -> dict[str, str]:
    """The variables of `ckpttui env`. A stand-in that starts with them can be parked at once."""
    try:
        return helper_variables(Option.GUARD | boost_options(), simulation.host().ledger.directory)
    except HelperUnavailable:
        return {}


@contextmanager
def empty_simulation(gpus: int = 1, gpu_bytes: int = GIB) -> Iterator[Simulation]:
    directory = Path(tempfile.mkdtemp(prefix="ckpttui-demo-")).resolve()
    simulation = Simulation.create(
        directory, tuple(simulated_gpu(n, gpu_bytes) for n in range(gpus))
    )
    try:
        yield simulation
    finally:
        simulation.remove()


@contextmanager
def demo(for_sharing: bool = False) -> Iterator[Simulation]:
    gpus, jobs = (1, _JOBS_BESIDE_SHARING) if for_sharing else (_DEMO_GPUS, _DEMO_JOBS)
    with empty_simulation(gpus, _DEMO_GPU_BYTES) as simulation, ExitStack() as cleanup:

        def start(job: _Job) -> None:
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": simulation.gpus[job.gpu].uuid}
            child = start_stand_in(
                simulation,
                f"stand-in {job.title}",
                job.mib * MIB,
                gpu=job.gpu,
                zeros=job.zeros,
                tidy=True,
                environment=environment | ({} if job.frozen else with_helper(simulation)),
            )
            cleanup.enter_context(child)
            child.order("work", percent=job.percent, bursts=job.bursts)
            if job.frozen:
                for step in (Step.LOCK, Step.CHECKPOINT):
                    PipeDriver().perform(target_of(child.pid), step, lock_timeout=1.0)

        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(start, jobs))
        yield simulation
