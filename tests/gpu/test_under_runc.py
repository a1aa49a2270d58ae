"""A switch between two servers under runc, beside the same two outside containers."""

import os
import stat
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import cli_json, eventually
from runc import start_container
from sandbox import sandbox
from sharers import sharing

from ckpttui.support.text import GIB
from ckpttui.workloads.pattern import start_cuda_workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(500)]

WARM_UP, MEASURED = 4, 10


def median_switch(size, ways_to_start):
    with sharing("--all") as sharer, ExitStack() as cleanup:
        sharer.await_start()
        servers = [cleanup.enter_context(start_cuda_workload(size, **x)) for x in ways_to_start]
        seconds = []
        for number in range(WARM_UP + MEASURED):
            time.sleep(0.3)  # the other one has gone quiet by then
            began = time.perf_counter()
            assert servers[number % 2].order("check")
            seconds.append(time.perf_counter() - began)
        eventually(lambda: sharer.said().count("Thawed") >= len(seconds), timeout=5)
    print("switches of", *(f"{each:.2f}" for each in seconds), "s")
    return statistics.median(seconds[WARM_UP:])


def test_a_switch_under_runc_takes_at_most_a_fifth_longer(namespaces, empty_card, nvml):
    size = int(nvml.gpus()[0].free_bytes * 0.57) // GIB * GIB
    devices = [x for x in Path("/dev").glob("nvidia*") if stat.S_ISCHR(x.stat().st_mode)]
    with sandbox(most_memory=2 * size + 20 * GIB) as host:
        names = ("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH")
        variables = {name: os.environ[name] for name in names if name in os.environ}
        # The sharer stays outside the sandbox, where NVML's pids are.
        wrappers = [start_container(host, x, size + 8 * GIB, devices, variables) for x in "ab"]
        inside = median_switch(size, [{"wrapper": each} for each in wrappers])
    eventually(lambda: not nvml.gpus()[0].shares)
    outside = median_switch(size, [{"environment": os.environ | cli_json("env")}] * 2)
    print(f"a switch of {size // GIB} GiB: {outside:.3f} s outside, {inside:.3f} s under runc")
    assert inside <= 1.2 * outside
