"""Runs a freeze or a thaw of a job that another node may suspend at any moment."""

import queue
import threading
from collections.abc import Callable

from ckpttui.host import cgroups, procfs
from ckpttui.model import ProcessId
from ckpttui.model.events import Finished, Outcome, Plan, Request
from ckpttui.worker.client import WorkerClient

_CHECK_INTERVAL = 0.25


def perform(request: Request, keep_waiting: Callable[[], bool]) -> Finished | None:
    """Asks `keep_waiting` whenever a member is found stopped, and returns `None` if it says no.

    The worker goes on in either case. The result's error includes the plan's refusals.
    """
    worker, result = WorkerClient(request), queue.SimpleQueue[Finished]()

    def follow() -> None:
        refusals = ""
        for event in worker.events():
            if isinstance(event, Plan):
                refusals = ". ".join(check.message for check in event.refusals)
            elif isinstance(event, Finished):
                error = None if event.outcome is Outcome.DONE else event.error or refusals
                result.put(Finished(event.outcome, event.standings, error))

    threading.Thread(target=follow, daemon=True).start()
    while True:
        try:
            return result.get(timeout=_CHECK_INTERVAL)
        except queue.Empty:
            if any(map(is_stopped, request.seen)) and not keep_waiting():
                return None


def is_stopped(process: ProcessId) -> bool:
    """By a signal or by the freezer, which are Slurm's two ways to suspend."""
    try:
        return procfs.stat(process.pid).state == "T" or cgroups.is_frozen(process.pid)
    except procfs.GONE:
        return False
