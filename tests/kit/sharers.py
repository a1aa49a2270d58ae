"""Runs `ckpttui share` for a test, and reads what it publishes."""

import subprocess
import tempfile
from contextlib import contextmanager

from helpers import ROOT, command, eventually

from ckpttui.host import rosters
from ckpttui.monitor.wiring import open_host


class RunningSharer:
    def __init__(self, process, output):
        self.process, self._output, self._ledger = process, output, open_host().ledger

    def said(self):
        with open(self._output.name) as file:
            return file.read()

    def of(self, pid):
        assert self.process.poll() is None, "the sharer has exited"
        shared = rosters.shared_processes(self._ledger)
        return next((each for process, each in shared.items() if process.pid == pid), None)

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


@contextmanager
def sharing(*arguments):
    """What it said is printed at the end, which pytest shows if the test fails."""
    with tempfile.NamedTemporaryFile("ab") as output:
        line = command("share", *arguments)
        process = subprocess.Popen(line, stdout=output, stderr=output, cwd=ROOT)
        sharer = RunningSharer(process, output)
        try:
            yield sharer
        finally:
            sharer.kill()
            print(sharer.said(), flush=True)
