"""Measures a sharer with many sleepers, on stand-ins: its CPU at rest, a wake, and its stop.

    .venv/bin/python scripts/share_scale.py [SLEEPERS]

Each stand-in takes about 25 MiB of host memory. The sharer runs with 1,024 file descriptors.
"""

import os
import resource
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil

from ckpttui.control.runner import run
from ckpttui.demo import fleet
from ckpttui.model import Goal, ProcessId
from ckpttui.model.events import Outcome, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.records import rosters
from ckpttui.support.spawn import python_module
from ckpttui.support.text import MIB

AT_ONCE, SECONDS_AT_REST = 10, 60


def put_to_sleep(simulation, cleanup, count):
    jobs = []
    while len(jobs) < count:
        batch = [
            cleanup.enter_context(fleet.start_stand_in(simulation, "sleeper", 4 * MIB, zeros=1))
            for _ in range(min(AT_ONCE, count - len(jobs)))
        ]
        pids = tuple(job.pid for job in batch)
        request = Request(Goal.FREEZE, pids, wake=True, sharer=ProcessId(1, 0))
        assert run(request, simulation.host(), lambda _: None).outcome is Outcome.DONE
        jobs += batch
    return jobs


def percent_of_a_core(process):
    before = sum(process.cpu_times()[:2])
    time.sleep(SECONDS_AT_REST)
    return 100 * (sum(process.cpu_times()[:2]) - before) / SECONDS_AT_REST


def limit_fds():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


def main(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with fleet.empty_simulation(gpu_bytes=80 * MIB) as simulation, ExitStack() as cleanup:
        os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
        host, jobs = simulation.host(), put_to_sleep(simulation, cleanup, count)
        command = python_module("ckpttui.__main__", "share", "--all")
        sharer = psutil.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=limit_fds)
        cleanup.callback(lambda: sharer.poll() is None and sharer.kill())
        while not rosters.live(host.ledger.store):
            time.sleep(1)
        time.sleep(30)
        print(f"SIMULATED GPU, {count} sleepers")
        print(f"at rest: {percent_of_a_core(sharer):.2f}% of a core, {sharer.num_fds()} fds")
        began = time.monotonic()
        assert jobs[-1].order("verify")
        print(f"a wake: {time.monotonic() - began:.2f} s")
        began = time.monotonic()
        sharer.terminate()
        print(f"the stop: exit {sharer.wait()} after {time.monotonic() - began:.2f} s")
        rules = [each.ledger.wake for each in Monitor(host).snapshot().processes]
        owners = {rule.owner.pid for rule in rules if rule}
        print(f"left behind: {len(owners)} process for {sum(map(bool, rules))} queued thaws")
        time.sleep(30)
        for owner in map(psutil.Process, owners):
            print(f"it uses {percent_of_a_core(owner):.2f}% of a core")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
