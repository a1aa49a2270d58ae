"""A sharer's workers. Each runs one request after another, so no switch waits for one to start.

After the driver's packages are upgraded, NVML fails in new processes and goes on working in old
ones. A worker that has no NVML ends at once, and the requests then run in the sharer itself.
"""

import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ckpttui.errors import Refused
from ckpttui.model import Snapshot
from ckpttui.model.events import Event, Finished, Notice, Outcome, Request
from ckpttui.monitor.snapshots import Monitor, as_if_selected
from ckpttui.monitor.wiring import open_host
from ckpttui.records.host import Host
from ckpttui.support import log
from ckpttui.support.spawn import python_module
from ckpttui.worker.client import decode_event
from ckpttui.worker.process import Outbox, become_worker, run_recorded

_READY = 2  # for a park, and the thaw beside it
# More than a few are kept only while they are in use, as when many processes take short turns.
_MOST_IDLE, _SECONDS_FOR_THE_REST = 4, 10.0
_HAS_NVML = b"ready\n"
_NO_NVML = b"no nvml\n"


class _Job(msgspec.Struct):
    request: Request
    snapshot: Snapshot | None


class _Worker:
    def __init__(self) -> None:
        errors = log.open_for_output()
        try:
            self.process = subprocess.Popen(
                python_module("ckpttui.worker.pool"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        finally:
            os.close(errors)
        assert self.process.stdin and self.process.stdout
        self._requests, self._events = self.process.stdin, self.process.stdout
        self._greeting: bytes | None = None
        self.used_at = time.monotonic()

    def greeting(self) -> bytes:
        """Waits until the worker has started."""
        self._greeting = self._greeting or self._events.readline()
        return self._greeting

    def run(self, job: _Job) -> list[Event]:
        with suppress(BrokenPipeError):
            self._requests.write(msgspec.json.encode(job) + b"\n")
            self._requests.flush()
        events = [decode_event(self._events.readline())]
        while not isinstance(events[-1], Finished):
            events.append(decode_event(self._events.readline()))
        self.used_at = time.monotonic()
        return events

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._requests.close()
        self._events.close()
        # Its exit takes a while, as it unloads NVML, and nothing depends on it.
        with suppress(RuntimeError):
            threading.Thread(target=self.process.wait, daemon=True).start()


class WorkerPool:
    """Any thread may use it."""

    def __init__(self, host: Host, on_lost_nvml: Callable[[], None]) -> None:
        self.has_lost_nvml = False  # in new processes
        self._host, self._on_lost_nvml = host, on_lost_nvml
        self._idle: deque[_Worker] = deque()  # the one that was used last is on the right

    def keep_ready(self) -> None:
        unused_since = time.monotonic() - _SECONDS_FOR_THE_REST
        with suppress(IndexError):  # a request has taken it
            while len(self._idle) > _MOST_IDLE and self._idle[0].used_at < unused_since:
                self._idle.popleft().close()
        with suppress(OSError):  # the next request tries again, and says what is wrong
            while len(self._idle) < _READY and not self.has_lost_nvml:
                self._idle.appendleft(_Worker())

    def run(self, request: Request, snapshot: Snapshot | None = None) -> list[Event]:
        """Returns its events, of which the last is `Finished`. Raises `Refused`.

        The worker plans with the `snapshot` if that still holds, and otherwise takes its own.
        """
        if not (worker := self._take()):
            events: list[Event] = []
            finished = run_recorded(request, self._host, events.append, os.getpid())
            return [*events, finished]
        events = worker.run(_Job(request, snapshot and as_if_selected(snapshot, request.pids)))
        # If a worker could not close its record, the transition lasts for as long as the worker.
        is_clean = not any(
            isinstance(x, Notice) or (isinstance(x, Finished) and x.outcome is Outcome.FAILED)
            for x in events
        )
        self._idle.append(worker) if is_clean else worker.close()
        return events

    def new_processes_lack_nvml(self) -> bool:
        """Starts one to find out."""
        with suppress(OSError):
            if not self.has_lost_nvml and self._is_usable(worker := _Worker()):
                worker.close()
        return self.has_lost_nvml

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> _Worker | None:
        with suppress(IndexError):
            while not self._is_usable(worker := self._idle.pop()):
                continue
            return worker
        try:
            if not self.has_lost_nvml and self._is_usable(worker := _Worker()):
                return worker
        except OSError as error:
            limits = "Check the limits in `ulimit -a`"
            raise Refused(f"No worker can be started: {error.strerror}. {limits}") from None
        if not self.has_lost_nvml:
            raise Refused(f"A worker died as it started. See {log.path()}")
        return None

    def _is_usable(self, worker: _Worker) -> bool:
        """Closes it if it is not."""
        if (greeting := worker.greeting()) == _NO_NVML and not self.has_lost_nvml:
            self.has_lost_nvml = True
            self._on_lost_nvml()
        if greeting != _HAS_NVML or worker.process.poll() is not None:
            worker.close()
            return False
        return True


def _serve() -> None:
    become_worker()
    host, client = open_host(), os.getppid()
    host.nvml.is_for_switches = True
    host.nvml.gpus(patient=True)
    with suppress(BrokenPipeError):  # the sharer has stopped meanwhile
        os.write(1, _NO_NVML if host.nvml.failed else _HAS_NVML)
    outbox, monitor = Outbox(), None
    for line in () if host.nvml.failed else sys.stdin.buffer:
        if line.endswith(b"\n"):  # or the sharer died before it had asked
            job = msgspec.json.decode(line, type=_Job)
            request = job.request
            monitor = monitor or Monitor(host, request.route)
            monitor.given = job.snapshot
            finished = run_recorded(request, host, outbox.put, client, monitor=monitor)
            outbox.finish(request.label, finished)
    outbox.close()


if __name__ == "__main__":
    _serve()
    os._exit(0)
