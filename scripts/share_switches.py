"""Measures a sharer's switches between two stand-ins: back to back, after a pause, and its memory.

    .venv/bin/python scripts/share_switches.py [SWITCHES]

The stand-ins hold zeros and their link has no pace, so a switch is mostly their own Python.
`ckpttui bench --variants switch` times the same on a real GPU.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from ckpttui.bench.switches import Timed, own_seconds
from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support.spawn import python_module
from ckpttui.support.text import MIB, duration

TIMED, PAUSE, REPORTS = 30, 0.6, 10


def switch(jobs, pause=0.0):
    jobs.reverse()
    time.sleep(pause)
    asked_at = time.time()
    assert jobs[0].order("call", name="cuLaunchKernel") == 0
    return Timed(asked_at, time.time() - asked_at)


def main(count):
    with ExitStack() as cleanup:
        directory = Path(tempfile.mkdtemp())
        simulation = Simulation.create(directory, (fleet.simulated_gpu(0, 256 * MIB, None),))
        cleanup.callback(simulation.remove)
        os.environ[SIMULATION_VARIABLE] = str(directory)
        cleanup.enter_context(fleet.start_stand_in(simulation, "filler", 160 * MIB, zeros=1))
        command = python_module("ckpttui.__main__", "share", "--match", "server")
        sharer = psutil.Popen(command, stderr=subprocess.DEVNULL)
        cleanup.callback(sharer.kill)
        while not any((directory / "ledger").glob("ckpttui-sharer-*")):
            time.sleep(0.05)
        options = {
            "progress": "init only",
            "environment": os.environ | fleet.with_helper(simulation),
        }
        jobs = [fleet.start_stand_in(simulation, "server", MIB, zeros=1, **options) for _ in "ab"]
        for job in map(cleanup.enter_context, jobs):
            assert job.order("make context") == job.order("allocate", mib=30) == 0
        print("SIMULATED GPU")
        for name, pause in (("after a pause", PAUSE), ("back to back", 0)):
            timed = [switch(jobs, pause) for _ in range(TIMED)]
            time.sleep(PAUSE)
            whole = statistics.median(each.seconds for each in timed)
            own = duration(own_seconds(timed, directory / "history"))
            print(f"a switch {name}: {duration(whole)}, of which ckpttui's own share is {own}")
        for part in range(1, REPORTS + 1) if count else ():
            for _ in range(count // REPORTS):
                switch(jobs)
            workers = max(each.memory_info().rss for each in sharer.children())
            print(
                f"{part * (count // REPORTS)} switches: the sharer has "
                f"{sharer.memory_info().rss / MIB:.1f} MiB and {sharer.num_fds()} fds, "
                f"and its largest worker {workers / MIB:.1f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
