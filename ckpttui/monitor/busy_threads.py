"""Finds the service threads that are busy, cheaply enough to ask several times a second."""

from collections.abc import Iterable

from ckpttui.host import procfs
from ckpttui.host.deadline import Deadlines
from ckpttui.model import Process, Target

_DEADLINE = 1.0


class BusyThreads:
    def __init__(self) -> None:
        self._deadlines = Deadlines()
        self._resting: dict[int, str] = {}  # by tid: its counters, just before it was seen at rest

    def busy_among(self, processes: Iterable[Process]) -> list[Process]:
        """A thread that has not run since it was seen at rest is not looked at again.

        Only one thread may call this.
        """
        before, self._resting = self._resting, {}
        busy = []
        for process in processes:
            if not (service := process.service):
                continue
            counters = procfs.run_counters(process.pid, service.tid)
            unchanged = counters is not None and counters == before.get(service.tid)
            verdict = False if unchanged else self.is_busy(process)
            if verdict:
                busy.append(process)
            elif counters and verdict is False:
                self._resting[service.tid] = counters
        return busy

    def is_busy(self, process: Process) -> bool | None:
        """`None` if that could not be read."""
        if not (target := process.target):
            return False
        try:
            return self._deadlines.call(process.pid, _DEADLINE, lambda: _is_busy(target))
        except OSError:
            return None


def _is_busy(target: Target) -> bool:
    return procfs.service_thread(target.id.pid, target.service.tid).busy
