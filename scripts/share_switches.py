"""Measures a sharer's switches between two stand-ins: back to back, after a pause, and its memory.

    .venv/bin/python scripts/share_switches.py [SWITCHES]

The stand-ins hold zeros and their link has no pace, so a switch is mostly their own Python.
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

from ckpttui.demo import fleet
from ckpttui.demo.gpu import Simulation
from ckpttui.history.store import History
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support.spawn import python_module
from ckpttui.support.text import MIB

TIMED, PAUSE, REPORTS = 30, 0.6, 10


def switch(jobs, pause=0.0):
    """Returns the seconds from the request to the answer."""
    jobs.reverse()
    time.sleep(pause)
    began = time.monotonic()
    assert jobs[0].order("call", name="cuLaunchKernel") == 0
    return time.monotonic() - began


def time_switches(jobs, history, pause):
    """The medians of a whole switch, and of the part before its first step, in milliseconds."""
    found = []
    for _ in range(TIMED):
        seconds = switch(jobs, pause)
        found.append((time.time() - seconds, seconds))
    time.sleep(PAUSE)
    steps = [each.began_at for each in history.summaries()[0] if each.goal == "park"]
    delays = [min(x for x in steps if x > asked_at) - asked_at for asked_at, _ in found]
    return 1000 * statistics.median(x for _, x in found), 1000 * statistics.median(delays)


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
            whole, before = time_switches(jobs, History(simulation.host()), pause)
            print(f"a switch {name}: {whole:.0f} ms, of which {before:.0f} before its first step")
        for report in range(1, REPORTS + 1) if count else ():
            for _ in range(count // REPORTS):
                switch(jobs)
            workers = max(each.memory_info().rss for each in sharer.children())
            print(
                f"{report * (count // REPORTS)} switches: the sharer has "
                f"{sharer.memory_info().rss / MIB:.1f} MiB and {sharer.num_fds()} fds, "
                f"and its largest worker {workers / MIB:.1f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
