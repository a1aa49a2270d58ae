"""Runs inside ckpttui's worker: injects a fault there, and reports what the worker does."""

import builtins
import errno
import fcntl
import io
import mmap
import os
import signal
import threading
from pathlib import Path

from campaign import orders
from campaign.simulated import fill
from ckpttui.demo.gpu import Simulation
from ckpttui.model.events import Notice, Plan, StepFinished, StepStarted, Verdict
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.worker import process as worker

_CALLS = {
    (os, "open"): errno.EMFILE,
    (io, "open"): errno.ENFILE,
    (builtins, "open"): errno.ENFILE,
    (os, "listdir"): errno.EMFILE,
    (os, "read"): errno.ENOMEM,
    (os, "write"): errno.ENOMEM,
    (os, "stat"): errno.ENOMEM,
    (os, "readlink"): errno.ENOMEM,
    (os, "pread"): errno.EIO,
    (os, "pwrite"): errno.EIO,
    (os, "rename"): errno.ENOSPC,
    (fcntl, "flock"): errno.ENOLCK,
    (mmap, "mmap"): errno.ENOMEM,
    (threading.Thread, "start"): errno.EAGAIN,
}


class FaultInjector:
    def __init__(self, fault, report, client):
        """`client` is the pid that the client gave itself. By now our parent may be another."""
        self._fault, self._report, self._client = fault, report, client
        self._events, self._calls, self._failures = fault.events, fault.calls, fault.failures
        self._injected = None

    def install(self):
        run = worker.run

        def watched_run(request, host, emit, *rest):
            boosted = request.boost or request.keep_image or request.disk

            def watch(event):
                emit(event)
                self._see(event, together=boosted and (request.tree or len(request.pids) > 1))

            finished = run(request, host, watch, *rest)
            self._report("ended", finished)
            return finished

        worker.run = watched_run
        if self._fault.kind in (orders.KILLED_CLIENT, orders.KILLED_WORKER, orders.FAILING_CALLS):
            for (owner, name), code in _CALLS.items():
                setattr(owner, name, self._wrap(getattr(owner, name), name, code))

    def _see(self, event, together):
        if isinstance(event, Notice):
            self._report("queued" if event.queued else "notice", event.text)
        elif isinstance(event, Plan | StepStarted | StepFinished):
            self._events -= 1
            if isinstance(event, Plan) and event.refusals:
                self._report("notice", event.refusals[0].message)
            elif isinstance(event, Plan):
                for check in (each for each in event.checks if each.verdict is Verdict.WARN):
                    self._report("notice", check.text)
            # The room is not taken between the last check and the restore, which only the helper
            # survives and not every job has one. Members restored together share one check.
            restored = isinstance(event, StepFinished) and event.step == "restore"
            safe = not (isinstance(event, StepStarted) or (restored and together))
            if self._fault.kind == orders.ROOM_TAKEN and safe and self._is_due("fill"):
                fill(Simulation(Path(os.environ[SIMULATION_VARIABLE])), leave=0)

    def _is_due(self, name):
        """True once at most."""
        if self._injected or self._events > 0 or self._fault.only not in (None, name):
            return False
        self._calls -= 1
        if self._calls >= 0:
            return False
        self._injected = name
        self._report("injected", name)
        return True

    def _wrap(self, real, name, code):
        def failing(*arguments, **options):
            if (self._is_due(name) or self._injected == name) and self._failures > 0:
                self._failures -= 1
                if name == "start":
                    raise RuntimeError("can't start new thread")
                raise OSError(code, os.strerror(code))
            return real(*arguments, **options)

        def killing(*arguments, **options):
            result = real(*arguments, **options)
            if self._is_due(name):
                if self._fault.kind == orders.KILLED_WORKER:
                    os.kill(os.getpid(), signal.SIGKILL)
                elif os.getppid() == self._client:
                    os.killpg(self._client, self._fault.signal)
            return result

        return failing if self._fault.kind == orders.FAILING_CALLS else killing
