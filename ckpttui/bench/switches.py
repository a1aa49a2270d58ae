"""Measures a switch between two processes that do not fit together, under a real sharer."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ckpttui.errors import Failed, Refused
from ckpttui.helper import library
from ckpttui.helper.status import Option, StatusPage
from ckpttui.model import Gpu, Snapshot
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB, size
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

# On a card of 80 GB, these make 45 GiB, of which a model's weights are 16.
_SHARE_OF_CARD, _SHARE_OF_WEIGHTS = 0.57, 16 / 45
_WARM_UP, _MEASURED = 2, 6
_PAUSE = 0.6  # between requests, so that the holder is quiet and the sharer's workers are ready
_HOST_ALLOWANCE = 4 * GIB
# Each has a name, the size of its allocations, and whether every request rewrites all the memory.
_CASES = (
    ("models in one allocation", None, False),
    ("models in 1 GiB allocations", GIB, False),
    ("training in 1 GiB allocations", GIB, True),
)


@dataclass
class Switches:
    """Times are medians, in seconds."""

    case: str
    size: int
    data_bytes: int  # what is not zero
    seconds: float  # from the request to the answer
    seconds_without_switch: float
    link_seconds: float  # what the pinned link takes for `data_bytes`
    copied_in_bytes: int
    copy_in_share_of_link: float | None


def measure_switches(
    gpu: Gpu, snapshot: Snapshot, announce: Callable[[str], None]
) -> list[Switches]:
    count = int((gpu.total_bytes or 0) * _SHARE_OF_CARD) // GIB * GIB
    if gpu.shares or not count:
        raise Refused(f"A switch fills GPU {gpu.index}, so it needs an unused one of 2 GiB or more")
    if (snapshot.memory_available_bytes or 0) < count + _HOST_ALLOWANCE:
        raise Refused(f"A switch needs {size(count + _HOST_ALLOWANCE)} of free host memory")
    results = []
    for name, block_size, rewrites in _CASES:
        announce(f"a switch between {name}")
        zeros = 0 if rewrites else 1 - _SHARE_OF_WEIGHTS
        with _shared_pair(gpu, count, zeros, block_size) as (pair, link):
            order = "verify" if rewrites else "check"
            results.append(_measure(name, pair, order, count, round(count * (1 - zeros)), link))
    return results


@contextmanager
def _shared_pair(
    gpu: Gpu, count: int, zeros: float, block_size: int | None
) -> Iterator[tuple[list[Child], float]]:
    """Also yields the link's rate towards the GPU. The sharer has a ledger of its own."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        names = ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "CKPTTUI_LEDGER_DIR")
        environment = (
            os.environ | dict.fromkeys(names, scratch) | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        )
        with start_cuda_workload(GIB, environment=environment) as alone:
            link = alone.order("link")["pinned_in"]
        line = python_module("ckpttui.__main__", "share", "--tree", os.getpid())
        sharer = cleanup.enter_context(
            subprocess.Popen(line, env=environment, stderr=subprocess.DEVNULL)
        )
        cleanup.callback(sharer.kill)
        while not any(Path(scratch).glob("ckpttui-sharer-*")):
            if sharer.poll() is not None:
                raise Failed("The benchmark's sharer did not start. Try `ckpttui share --dry-run`")
            time.sleep(0.05)
        environment |= library.helper_variables(
            library.boost_options() | Option.GUARD, Path(scratch)
        )
        pair = [
            cleanup.enter_context(
                start_cuda_workload(
                    count, zeros=zeros, block_size=block_size, environment=environment
                )
            )
            for _ in range(2)
        ]
        yield pair, link


def _measure(
    name: str, pair: list[Child], order: str, count: int, data_bytes: int, link: float
) -> Switches:
    times, stays = [], []
    copies: list[tuple[int, float]] = []
    for turn in range(_WARM_UP + _MEASURED):
        time.sleep(_PAUSE)
        workload = pair[turn % 2]
        copied_before, spent_before = _copied_in(workload)
        seconds = _seconds_to_answer(workload, order)
        copied, spent = _copied_in(workload)
        if turn >= _WARM_UP:
            times.append(seconds)
            stays.append(_seconds_to_answer(workload, order))
            copies.append((copied - copied_before, (spent - spent_before) / 1e9))
    copied, seconds = sorted(copies)[len(copies) // 2]
    share = copied / seconds / link if copied and seconds else None
    median = statistics.median
    return Switches(
        name, count, data_bytes, median(times), median(stays), data_bytes / link, copied, share
    )


def _seconds_to_answer(workload: Child, order: str) -> float:
    began = time.perf_counter()
    if not workload.order(order):
        raise Failed("GPU memory differs after a switch. Report this")
    return time.perf_counter() - began


def _copied_in(workload: Child) -> tuple[int, int]:
    """Its bytes towards the GPU so far, and the nanoseconds of its copies in either direction."""
    if not (page := StatusPage.find(workload.pid)):
        raise Failed("The helper did not start in the benchmark's process. See `ckpttui doctor`")
    with page:
        status = page.read()
    return status.bytes_to_gpu, status.copying_time
