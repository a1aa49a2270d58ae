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
from ckpttui.history import recording
from ckpttui.host.nvml import Nvml
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Gpu, Snapshot
from ckpttui.model.events import Task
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
    own_seconds: float | None  # the sharer's and its workers' part of `seconds`
    back_to_back_seconds: float  # when each request follows the other process's answer at once
    back_to_back_own_seconds: float | None
    disk_seconds: float | None = None  # what the disk alone takes for those two


class Timed(NamedTuple):
    asked_at: float  # since the epoch
    seconds: float  # until the answer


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
        with _shared_workloads(gpu, case, count) as (workloads, link, history):
            found = _measure(case, workloads, count, free, link, history)
        if found.written_bytes or found.read_bytes:
            disk = measure_disk(str(Config.spill_directory), GIB)
            found.disk_seconds = (
                found.written_bytes / disk["write"] + found.read_bytes / disk["read"]
            )
        results.append(found)
    return results


@contextmanager
def _shared_workloads(
    gpu: Gpu, case: Case, count: int
) -> Iterator[tuple[list[Child], float, Path]]:
    """Also yields the link's rate towards the GPU, and the folder of the sharer's history."""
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
        yield workloads, link, Path(scratch, "ckpttui", "history")


def _measure(
    case: Case, workloads: list[Child], count: int, free: int, link: float, history: Path
) -> Switches:
    order = "verify" if case.rewrites else "check"
    timed, stays, moved = [], [], []
    for workload in workloads * (case.warm_up_rounds + case.rounds):
        time.sleep(_PAUSE)
        before = [_counts(each) for each in workloads]
        timed.append(_ask(workload, order))
        after = [_counts(each) for each in workloads]
        stays.append(_ask(workload, order).seconds)
        changes = [_Counts(*map(operator.sub, *pair)) for pair in zip(after, before, strict=True)]
        own = changes[workloads.index(workload)]
        moved.append(own._replace(written=sum(each.written for each in changes)))
    back_to_back = [_ask(each, order) for each in workloads * (case.rounds + 1)][1:]
    time.sleep(_PAUSE)  # a move is recorded a moment after the answer
    first, median = timed[0].seconds, statistics.median
    del timed[: -case.rounds * len(workloads)], moved[: -case.rounds * len(workloads)]
    times = [each.seconds for each in timed]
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
        own_seconds=own_seconds(timed, history),
        back_to_back_seconds=median(each.seconds for each in back_to_back),
        back_to_back_own_seconds=own_seconds(back_to_back, history),
    )


def own_seconds(switches: Sequence[Timed], history: Path) -> float | None:
    """The median time from a request until both its park and its unpark have begun.

    The driver's lock is left out. Nothing has to be added for the end of a switch, since the helper
    lets the held call through by itself. `None` if no switch was made by parking.
    """
    steps = [
        (step.step, found.began_at + step.started.at, step.finished.at - step.started.at)
        for found in map(recording.load, history.glob("*.json"))
        for step in Timeline.of(found.events).step_records
        if step.finished
    ]
    shares = []
    for asked_at, seconds in switches:
        own = [x for x in steps if asked_at <= x[1] <= asked_at + seconds]
        begun = {task: (at, length) for task, at, length in sorted(own, key=lambda x: -x[1])}
        if {Task.LOCK, Task.PARK, Task.UNPARK} <= begun.keys():
            parks_at = begun[Task.PARK][0] - begun[Task.LOCK][1]
            shares.append(max(parks_at, begun[Task.UNPARK][0]) - asked_at)
    return statistics.median(shares) if shares else None


def _ask(workload: Child, order: str) -> Timed:
    asked_at, began = time.time(), time.perf_counter()
    if not workload.order(order):
        raise Failed("GPU memory differs after a switch. Report this")
    return Timed(asked_at, time.perf_counter() - began)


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
