"""Measures a switch between processes that do not fit together, under a real sharer."""

import operator
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ckpttui.bench.disk_speed import measure_disk
from ckpttui.errors import Failed, Refused
from ckpttui.helper import library
from ckpttui.helper.status import Option, StatusPage
from ckpttui.host.nvml import Nvml
from ckpttui.model import Gpu, Snapshot
from ckpttui.settings.config import Config
from ckpttui.support.spawn import python_module
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

# Between requests, since a sharer lets a holder be until it has been quiet for a while.
_PAUSE = 0.3
_HOST_ALLOWANCE, _MOST_OF_RAM = 4 * GIB, 0.9


class Case(NamedTuple):
    name: str
    share_of_card: float  # for each process. Of a card of 80 GB, 0.57 is 45 GiB
    block_size: int | None = None  # of its allocations; `None` for a single one
    zeros: float = 0.0
    rewrites: bool = False  # every request rewrites all of its memory
    processes: int = 2
    rounds: int = 3
    warm_up_rounds: int = 2


CASES = (
    Case("models in one allocation", 0.57),
    Case("training in one allocation", 0.57, rewrites=True),
    Case("models in 32 MiB allocations", 0.57, 32 * MIB),
    Case("servers with empty caches", 0.93, GIB, zeros=0.78),
    Case("servers with full caches", 0.93, GIB),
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
    shortfall_bytes: int  # what the card lacks for two of them
    shortfall_link_seconds: float
    first_seconds: float  # of the first switch
    host_copy_bytes: int  # the most that one of them had at the end
    disk_bytes: int  # in all of their files at the end
    written_bytes: int  # to the disk, in one switch
    read_bytes: int
    disk_seconds: float | None = None  # what the disk alone takes for those two


class _Counts(NamedTuple):
    to_gpu: int
    copying_nanoseconds: int  # in either direction
    written: int
    read: int
    copy_bytes: int
    disk_bytes: int


def fits_in_ram(case: Case, gpu: Gpu, snapshot: Snapshot) -> bool:
    """Whether the data that is off the card at any one time needs no disk."""
    away = (case.processes * case.share_of_card - 1) * (gpu.free_bytes or 0) * (1 - case.zeros)
    return away + _HOST_ALLOWANCE <= (snapshot.memory_available_bytes or 0) * _MOST_OF_RAM


def measure_switches(
    gpu: Gpu, cases: Sequence[Case], announce: Callable[[str], None]
) -> list[Switches]:
    """The cases' shares are of what is free on the GPU."""
    free = gpu.free_bytes or 0
    if free < 4 * GIB:
        raise Refused(f"A switch fills GPU {gpu.index}, so it needs 4 GiB or more free there")
    results = []
    for case in cases:
        announce(f"a switch between {case.name}")
        unit = max(case.block_size or GIB, GIB // 2)
        count = int(free * case.share_of_card) // unit * unit
        with _shared_workloads(gpu, case, count) as (workloads, link):
            found = _measure(case, workloads, count, free, link)
        if found.written_bytes or found.read_bytes:
            disk = measure_disk(str(Config.spill_directory), GIB)
            found.disk_seconds = (
                found.written_bytes / disk["write"] + found.read_bytes / disk["read"]
            )
        results.append(found)
    return results


@contextmanager
def _shared_workloads(gpu: Gpu, case: Case, count: int) -> Iterator[tuple[list[Child], float]]:
    """Also yields the link's rate towards the GPU. The sharer has a ledger of its own."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        names = ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "CKPTTUI_LEDGER_DIR")
        environment = (
            os.environ | dict.fromkeys(names, scratch) | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        )
        environment["CKPTTUI_SYSTEM_CONFIG"] = os.devnull
        with start_cuda_workload(GIB, environment=environment) as alone:
            link = alone.order("link")["pinned_in"]
        line = python_module("ckpttui.__main__", "share", "--match", re.escape(scratch))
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
        workloads = [
            cleanup.enter_context(
                start_cuda_workload(
                    count,
                    zeros=case.zeros,
                    block_size=case.block_size,
                    environment=environment,
                    tag=scratch,
                )
            )
            for _ in range(case.processes)
        ]
        yield workloads, link


def _measure(case: Case, workloads: list[Child], count: int, free: int, link: float) -> Switches:
    order = "verify" if case.rewrites else "check"
    times, stays, moved = [], [], []
    for workload in workloads * (case.warm_up_rounds + case.rounds):
        time.sleep(_PAUSE)
        before = [_counts(each) for each in workloads]
        times.append(_seconds_to_answer(workload, order))
        after = [_counts(each) for each in workloads]
        stays.append(_seconds_to_answer(workload, order))
        changes = [_Counts(*map(operator.sub, *pair)) for pair in zip(after, before, strict=True)]
        own = changes[workloads.index(workload)]
        moved.append(own._replace(written=sum(each.written for each in changes)))
    first, median = times[0], statistics.median
    del times[: -case.rounds * len(workloads)], moved[: -case.rounds * len(workloads)]
    usual = moved[times.index(statistics.median_low(times))]
    rate = usual.to_gpu / usual.copying_nanoseconds * 1e9 if usual.copying_nanoseconds else None
    shares = (share for gpu in Nvml().gpus() for share in gpu.shares or ())
    footprint = next((x.bytes for x in shares if x.pid == workloads[-1].pid), None) or count
    shortfall, data_bytes = 2 * footprint - free, round(count * (1 - case.zeros))
    return Switches(
        case=case.name,
        size=count,
        data_bytes=data_bytes,
        seconds=median(times),
        seconds_without_switch=median(stays),
        link_seconds=data_bytes / link,
        copied_in_bytes=usual.to_gpu,
        copy_in_share_of_link=rate and rate / link,
        shortfall_bytes=shortfall,
        shortfall_link_seconds=shortfall / link,
        first_seconds=first,
        host_copy_bytes=max(each.copy_bytes for each in after),
        disk_bytes=sum(each.disk_bytes for each in after),
        written_bytes=usual.written,
        read_bytes=usual.read,
    )


def _seconds_to_answer(workload: Child, order: str) -> float:
    began = time.perf_counter()
    if not workload.order(order):
        raise Failed("GPU memory differs after a switch. Report this")
    return time.perf_counter() - began


def _counts(workload: Child) -> _Counts:
    if not (page := StatusPage.find(workload.pid)):
        raise Failed("The helper did not start in the benchmark's process. See `ckpttui doctor`")
    with page:
        status = page.read()
    return _Counts(
        status.bytes_to_gpu,
        status.copying_time,
        status.store.bytes_to_disk,
        status.copy.bytes_from_disk,
        status.park.copy_bytes,
        status.copy.disk_bytes,
    )
