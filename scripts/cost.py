"""Measures what ckpttui costs, beside nvitop in the same run. Needs a GPU and nvitop on PATH."""

import fcntl
import os
import pty
import select
import statistics
import struct
import subprocess
import tempfile
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import click
import psutil

from ckpttui.host import procfs
from ckpttui.monitor.activity import ActivityTracker
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import open_host
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.pattern import start_cuda_workload, target_of


class Terminal:
    def __init__(self, command, cleanup):
        self.fd, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 132, 0, 0))
        self.began = time.monotonic()
        environment = os.environ | {"TERM": "xterm-256color"}
        self.process = psutil.Popen(
            command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
        )
        os.close(theirs)
        cleanup.callback(self.process.kill)

    def wait_for(self, words, timeout=30):
        output, until = b"", time.monotonic() + timeout
        while words not in output and time.monotonic() < until:
            if select.select([self.fd], [], [], 0.005)[0]:
                output += os.read(self.fd, 1 << 16)
        return words in output

    def idle(self, seconds):
        self.wait_for(b"never shown", seconds)

    def press(self, keys, answer):
        """Seconds until the answer is on screen."""
        began = time.monotonic()
        os.write(self.fd, keys)
        assert self.wait_for(answer), f"{answer!r} never came"
        return time.monotonic() - began


@contextmanager
def workloads(sizes):
    with ExitStack() as running, ThreadPoolExecutor(8) as pool:
        yield [running.enter_context(each) for each in pool.map(start_cuda_workload, sizes)]


def wakeups(jobs):
    statuses = (procfs.status(job.pid, target_of(job.pid).service.tid) for job in jobs)
    return sum(status.number("voluntary_ctxt_switches") for status in statuses)


def median_seconds(function, runs):
    def timed():
        began = time.monotonic()
        function()
        return time.monotonic() - began

    return statistics.median(timed() for _ in range(runs))


def first_list(command, jobs):
    with ExitStack() as cleanup:
        terminal = Terminal(command, cleanup)
        assert terminal.wait_for(str(jobs[0].pid).encode())
        return time.monotonic() - terminal.began


def idle_cost(jobs, seconds):
    with ExitStack() as cleanup:
        terminals = {name: Terminal([name], cleanup) for name in ("nvitop", "ckpttui")}

        def run_for(length):
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda terminal: terminal.idle(length), terminals.values()))
            return {name: sum(each.process.cpu_times()[:4]) for name, each in terminals.items()}

        before, woken = run_for(4), wakeups(jobs)
        for name, cpu in run_for(seconds).items():
            rss = terminals[name].process.memory_info().rss
            print(
                f"{name}: idle {(cpu - before[name]) / seconds:.2%} of a core, {rss / MIB:.0f} MiB"
            )
        print(f"service threads woken while idle: {wakeups(jobs) - woken}")


def key_latency():
    with workloads([8 * GIB, MIB]) as (large, _), ExitStack() as cleanup:
        terminal = Terminal(["ckpttui"], cleanup)
        terminal.wait_for(str(large.pid).encode())
        freeze = subprocess.Popen(["ckpttui", "freeze", str(large.pid)], stdout=subprocess.DEVNULL)
        terminal.wait_for(b"staging")
        delays = []
        while freeze.poll() is None:
            for keys in (b"\x1b[B", b"\x1b[A"):
                terminal.idle(0.037)
                delays.append(terminal.press(keys, "▸".encode()) * 1000)
        figures = f"median {statistics.median(delays):.0f} ms, worst {max(delays):.0f} ms"
        print(f"{len(delays)} keys during a transfer: {figures}")


def refresh(label):
    monitor = Monitor(open_host())
    activity, snapshots = ActivityTracker(open_host().nvml), []
    monitor.snapshot()
    seconds = median_seconds(lambda: snapshots.append(activity.add_to(monitor.snapshot())), 15)
    found = len(snapshots[-1].processes)
    print(f"refresh with {found} CUDA processes{label}: {seconds * 1000:.0f} ms")


@click.command(help=__doc__)
@click.option("--idle-seconds", default=30)
@click.option(
    "--crowd/--no-crowd", default=True, help="Also try 5,000 others and 80 CUDA processes."
)
def main(idle_seconds, crowd):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(XDG_STATE_HOME=scratch, XDG_CONFIG_HOME=scratch)
        key_latency()
        with workloads([MIB] * 8) as jobs:
            jobs.sort(key=lambda job: job.pid)
            for name, once in (("nvitop", ["-1"]), ("ckpttui", ["list", "--json"])):
                first = statistics.median(first_list([name], jobs) for _ in range(3))
                run = partial(subprocess.run, [name, *once], capture_output=True, check=True)
                one_shot = f"{' '.join(once)} {median_seconds(run, 9):.3f} s"
                print(f"{name}: first list {first:.2f} s, {one_shot}")
            idle_cost(jobs, idle_seconds)
            refresh("")
            if crowd:
                with workloads([MIB] * 72), ExitStack() as cleanup:
                    for _ in range(5000):
                        cleanup.callback(subprocess.Popen(["sleep", "300"]).kill)
                    refresh(" among 5,000 others")


if __name__ == "__main__":
    main()
