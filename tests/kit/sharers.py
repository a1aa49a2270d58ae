"""Runs `ckpttui share` for a test, and reads what it publishes."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager

from helpers import ROOT, eventually

from ckpttui.host import rosters
from ckpttui.monitor.wiring import open_host


def _command(*arguments):
    """ckpttui, with `share` among its commands whether or not root.py lists it."""
    code = "from ckpttui.cli import main, root; root._MODULES['share'] = 'share'; main()"
    return [sys.executable, "-c", code, *map(str, arguments)]


def share_cli(*arguments, code=0):
    done = subprocess.run(_command(*arguments), capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
    return done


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
        line = _command("share", *arguments)
        process = subprocess.Popen(line, stdout=output, stderr=output, cwd=ROOT)
        sharer = RunningSharer(process, output)
        try:
            yield sharer
        finally:
            sharer.kill()
            print(sharer.said(), flush=True)
