"""Runs `ckpttui share` for a test, and reads what it publishes."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from helpers import ROOT, command, eventually

from ckpttui.control.runner import run
from ckpttui.host import procfs
from ckpttui.model import Goal, ProcessId
from ckpttui.model.events import Outcome, Request
from ckpttui.monitor.wiring import open_host
from ckpttui.records import rosters
from ckpttui.share.offers import presence_file

_SECONDS_FOR_WORKERS = 5


class RunningSharer:
    def __init__(self, process, output):
        self.process, self._output, self._ledger = process, output, open_host().ledger

    def said(self):
        with open(self._output.name) as file:
            return file.read()

    def of(self, pid):
        assert self.process.poll() is None, "the sharer has exited"
        live = (each.content for each in rosters.live(self._ledger.store))
        own = (
            x for roster in live if roster.sharer.pid == self.process.pid for x in roster.members
        )
        return next((each for process, each in own if process.pid == pid), None)

    def await_start(self):
        """From then on, a process that starts with the helper waits to be seen.

        That the file exists is not enough, since a sharer that was killed leaves it behind.
        """
        path, process = str(presence_file(self._ledger.directory)), psutil.Process(self.process.pid)
        eventually(lambda: any(each.path == path for each in process.open_files()))

    def await_status(self, status, *pids, timeout=60):
        def reached():
            return all((each := self.of(pid)) and each.status == status for pid in pids)

        eventually(reached, timeout)

    def stop(self):
        self.process.terminate()
        return self.process.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()


def _children_once_stopped(process):
    process.send_signal(signal.SIGSTOP)  # so that it starts no more. It does nothing once ended
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children() if process.returncode is None else []
    return []


@contextmanager
def sharing(*arguments, program=None, **options):
    """What it said is printed at the end, which pytest shows if the test fails."""
    with tempfile.NamedTemporaryFile("ab") as output:
        line = [*program, "share", *arguments] if program else command("share", *arguments)
        process = subprocess.Popen(line, stdout=output, stderr=output, cwd=ROOT, **options)
        sharer = RunningSharer(process, output)
        try:
            yield sharer
        finally:
            workers = _children_once_stopped(process)
            sharer.kill()
            # A worker finishes its request, and would have the test's next one refused as busy.
            until = time.monotonic() + _SECONDS_FOR_WORKERS
            while any(procfs.is_process(x.pid) for x in workers) and time.monotonic() < until:
                time.sleep(0.01)
            print(sharer.said(), flush=True)


def asleep(job, **options):
    """Leaves the job as a sharer that was killed leaves a sleeper."""
    request = Request(Goal.FREEZE, (job.pid,), wake=True, sharer=ProcessId(1, 0), **options)
    assert run(request, open_host(), lambda _: None).outcome is Outcome.DONE
    return job


def parkable(job):
    """One freeze and thaw shows the helper every allocation."""
    for goal in (Goal.FREEZE, Goal.THAW):
        assert run(Request(goal, (job.pid,)), open_host(), lambda _: None).outcome is Outcome.DONE
    return job


def two_that_do_not_fit(rig):
    """For a GPU of 64 MiB. The first is asleep."""
    return asleep(rig.start(36, "server a")), rig.start(36, "server b")


def claimed(rig, *jobs):
    """Waits until a sharer would be asked for room by each."""

    def is_claimed(job):
        helper = rig.monitor.sibling().snapshot().process(job.pid).helper
        return helper.guarded and helper.demand and helper.demand.is_claimed

    eventually(lambda: all(map(is_claimed, jobs)))


def newcomer(rig, title="newcomer", **options):
    """It has called cuInit, and has no context yet."""
    return rig.start(1, title, progress="init only", **options)


def write_config(text):
    path = Path(os.environ["XDG_CONFIG_HOME"]) / "ckpttui" / "config.toml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path
