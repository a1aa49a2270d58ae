"""The Python API. It goes through the same plan, checks and runner as the commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckpttui import views
from ckpttui.control.client import Transition
from ckpttui.errors import Failed, Refused
from ckpttui.events import DEFAULT_LOCK_TIMEOUT, Finished, Outcome, Request, Sample, StepStarted
from ckpttui.measure.transfer import Transfer
from ckpttui.model import Goal, ProcessId
from ckpttui.views import ProcessInfo, Progress, Result

OnProgress = Callable[[Progress], object]


def list_processes() -> list[ProcessInfo]:
    """Every CUDA process on the host, frozen ones included."""
    from ckpttui.monitor import Monitor
    from ckpttui.wiring import open_host

    snapshot = Monitor(open_host()).snapshot()
    return [views.process_info(process, snapshot) for process in snapshot.processes]


def freeze(
    *pids: int,
    tree: bool = False,
    boost: bool = False,
    timeout: float = DEFAULT_LOCK_TIMEOUT,
    note: str | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Result:
    """Move the processes' GPU state to host memory. Raises `Refused` or `Failed`."""
    request = Request(
        Goal.FREEZE, pids, tree=tree, boost=boost, lock_timeout=timeout, note=note, force=force
    )
    return _run(request, on_progress, Transfer())


def thaw(
    *pids: int,
    tree: bool = False,
    boost: bool = False,
    wait: bool = False,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Result:
    """Let the processes run again; with `wait`, as soon as there is room on the GPU."""
    request = Request(Goal.THAW, pids, tree=tree, boost=boost, wait=wait, force=force)
    return _run(request, on_progress, Transfer())


@contextmanager
def frozen(
    *pids: int,
    tree: bool = False,
    boost: bool = False,
    timeout: float = DEFAULT_LOCK_TIMEOUT,
    note: str | None = None,
    on_progress: OnProgress | None = None,
) -> Iterator[Result]:
    """Freeze for the length of the block. However it ends, thaw as soon as there is room."""
    request = Request(Goal.FREEZE, pids, tree=tree, boost=boost, lock_timeout=timeout, note=note)
    freezing = Transfer()
    try:
        yield _run(request, on_progress, freezing)
    finally:
        if freezing.plan and freezing.finished and freezing.finished.outcome is Outcome.DONE:
            members = [member.id for member in freezing.plan.members]
            _thaw_survivors(members, on_progress)


def _thaw_survivors(members: list[ProcessId], on_progress: OnProgress | None) -> None:
    from ckpttui.host.procfs import is_alive

    if alive := tuple(filter(is_alive, members)):
        pids = tuple(member.pid for member in alive)
        _run(Request(Goal.THAW, pids, seen=alive, wait=True), on_progress, Transfer())


def _run(request: Request, on_progress: OnProgress | None, transfer: Transfer) -> Result:
    if not request.pids or not all(type(pid) is int and 0 < pid < 1 << 31 for pid in request.pids):
        raise Refused(f"Name at least one pid, each a positive integer, not {request.pids!r}")
    if not 0 < request.lock_timeout < 1e6:
        raise Refused("The lock timeout must be a positive number of seconds")
    transition = Transition(request)
    try:
        for event in transition.events():
            transfer.apply(event)
            if on_progress and isinstance(event, StepStarted | Sample):
                on_progress(views.progress(transfer.legs[-1]))
    finally:
        # After an interruption the transition goes on, and the caller must not race it.
        transition.stop_waiting()
        for event in transition.events():
            transfer.apply(event)
    finished = transfer.finished
    assert isinstance(finished, Finished)
    if finished.outcome is Outcome.REFUSED:
        raise Refused(". ".join(transfer.reasons()))
    if finished.outcome is Outcome.FAILED:
        raise Failed(". ".join(transfer.reasons() + transfer.results()))
    return views.result(transfer, finished)
