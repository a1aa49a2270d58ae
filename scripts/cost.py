"""Measures what ckpttui costs, beside nvitop in the same run if that is on PATH.

It needs a GPU. With --demo it uses stand-ins, and its figures are not a real host's.
"""

import compileall
import fcntl
import operator
import os
import pty
import select
import shutil
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import click
import psutil

import ckpttui
from ckpttui.demo import fleet
from ckpttui.host import procfs
from ckpttui.host.discovery import target_of
from ckpttui.monitor.activity import ActivityTracker
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import SIMULATION_VARIABLE, open_host
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.pattern import start_cuda_workload

CKPTTUI = [sys.executable, "-m", "ckpttui"]


class Program(NamedTuple):
    command: list[str]
    once: list[str]  # prints the list and exits
    help_key: bytes
    help_words: bytes


OURS = Program(CKPTTUI, [*CKPTTUI, "list", "--json"], b"?", b"Freeze:")
# The first frame answers help, quit and the cursor's keys. The others wait until Textual runs.
LATE_KEY, LATE_WORDS = b"/", b"keep the filter"
NVITOP = Program(["nvitop"], ["nvitop", "-1"], b"h", b"Press any key")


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
def workloads(start, sizes):
    with ExitStack() as running, ThreadPoolExecutor(8) as pool:
        yield [running.enter_context(each) for each in pool.map(start, sizes)]


def wakeups(jobs):
    statuses = (procfs.status(job.pid, target_of(job.pid).service.tid) for job in jobs)
    return sum(status.number("voluntary_ctxt_switches") for status in statuses)


def median_seconds(function, runs):
    def timed():
        began = time.monotonic()
        function()
        return time.monotonic() - began

    return statistics.median(timed() for _ in range(runs))


def start_up(command, jobs, key, answer):
    """Seconds until a process is listed, and until a key that is pressed then has its answer."""
    with ExitStack() as cleanup:
        terminal = Terminal(command, cleanup)
        assert terminal.wait_for(str(jobs[0].pid).encode())
        listed = time.monotonic() - terminal.began
        return listed, listed + terminal.press(key, answer)


def start_up_cost(programs, jobs, runs):
    """The programs take turns, so that a busy moment on the host slows each of them alike."""
    times, late = {name: [] for name in programs}, []
    for _ in range(runs):
        late.append(start_up(programs["ckpttui"].command, jobs, LATE_KEY, LATE_WORDS)[1])
        for name, each in programs.items():
            listed, answered = start_up(each.command, jobs, each.help_key, each.help_words)
            once = partial(subprocess.run, each.once, capture_output=True, check=True)
            times[name].append((listed, answered, median_seconds(once, 1)))
    medians = {
        name: [statistics.median(x) for x in zip(*each, strict=True)]
        for name, each in times.items()
    }
    for name, (listed, answered, once) in medians.items():
        option = " ".join(programs[name].once[len(programs[name].command) :])
        print(
            f"{name}: first list {listed:.3f} s, first key {answered:.3f} s, {option} {once:.3f} s"
        )
    print(f"ckpttui: a first key that needs the whole screen {statistics.median(late):.3f} s")
    if "nvitop" in medians:
        listed, answered, _ = map(operator.truediv, medians["ckpttui"], medians["nvitop"])
        print(f"against nvitop: first list {listed:.2f}x, first key {answered:.2f}x")


def idle_cost(commands, jobs, seconds):
    with ExitStack() as cleanup:
        terminals = {name: Terminal(command, cleanup) for name, command in commands.items()}

        def run_for(length):
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda terminal: terminal.idle(length), terminals.values()))
            pids = {name: each.process.pid for name, each in terminals.items()}
            return {name: procfs.cpu_nanoseconds(pid, ()) / 1e9 for name, pid in pids.items()}

        before, woken = run_for(4), wakeups(jobs)
        for name, cpu in run_for(seconds).items():
            rss = terminals[name].process.memory_info().rss
            print(
                f"{name}: idle {(cpu - before[name]) / seconds:.2%} of a core, {rss / MIB:.0f} MiB"
            )
        print(f"service threads woken while idle: {wakeups(jobs) - woken}")


def key_latency(start, size):
    with workloads(start, [size, MIB]) as (large, _), ExitStack() as cleanup:
        terminal = Terminal(CKPTTUI, cleanup)
        terminal.wait_for(b"Service thread")
        # Without boost, or the transfer would be over within a few keys.
        slowly = [*CKPTTUI, "freeze", "--no-boost", str(large.pid)]
        freeze = subprocess.Popen(slowly, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        assert terminal.wait_for(b"staging"), "the transfer was not plotted"
        delays = []
        while freeze.poll() is None or not delays:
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
@click.option("--runs", default=9, help="How often each program is started.")
@click.option("--crowd", is_flag=True, help="Also try 5,000 others and 80 CUDA processes: slow.")
@click.option("--demo", is_flag=True, help="Use stand-ins.")
def main(idle_seconds, runs, crowd, demo):
    compileall.compile_dir(os.path.dirname(ckpttui.__file__), quiet=1)  # as an installation does
    programs = {"ckpttui": OURS}
    if shutil.which("nvitop") and not demo:
        programs["nvitop"] = NVITOP
    else:
        print("SIMULATED: these are stand-ins" if demo else "nvitop is not on PATH: no comparison")
    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory())
        os.environ.update(XDG_STATE_HOME=scratch, XDG_CONFIG_HOME=scratch)
        os.environ["CKPTTUI_SYSTEM_CONFIG"] = os.devnull
        start = start_cuda_workload
        if demo:
            simulation = cleanup.enter_context(fleet.empty_simulation())
            os.environ[SIMULATION_VARIABLE] = str(simulation.directory)
            start = partial(fleet.start_stand_in, simulation, "stand-in")
        key_latency(start, 256 * MIB if demo else 8 * GIB)
        jobs = sorted(cleanup.enter_context(workloads(start, [MIB] * 8)), key=lambda job: job.pid)
        start_up_cost(programs, jobs, runs)
        idle_cost({name: each.command for name, each in programs.items()}, jobs, idle_seconds)
        refresh("")
        if crowd:
            cleanup.enter_context(workloads(start, [MIB] * 72))
            for _ in range(5000):
                cleanup.callback(subprocess.Popen(["sleep", "300"]).kill)
            refresh(" among 5,000 others")


if __name__ == "__main__":
    main()
