"""The Python API. It goes through the same plan, checks and runner as the commands."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ckpttui import arguments, schema
from ckpttui.control.checks.wake_rules import to_thaw_later
from ckpttui.errors import CkpttuiError, Failed, Refused
from ckpttui.host import procfs
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Process, Selection, Snapshot
from ckpttui.model.events import (
    DEFAULT_LOCK_TIMEOUT,
    Finished,
    Outcome,
    Request,
    Sample,
    StepStarted,
)
from ckpttui.monitor.selecting import select
from ckpttui.schema import ProcessInfo, Progress, Result
from ckpttui.support import text
from ckpttui.worker.client import WorkerClient

if TYPE_CHECKING:
    from typing_extensions import Unpack

OnProgress = Callable[[Progress], object]


def list_processes(**selectors: "Unpack[arguments.Selectors]") -> list[ProcessInfo]:
    """Every CUDA process on the host, frozen ones included, or those that the selectors find."""
    selection, snapshot = arguments.selection(selectors), _snapshot()
    found = _find(selection, snapshot) if selection.has_selectors else snapshot.processes
    return [schema.process_info(process, snapshot) for process in found]


def freeze(
    *pids: int,
    tree: bool = False,
    guard: bool = True,
    boost: bool = True,
    timeout: float = DEFAULT_LOCK_TIMEOUT,
    note: str | None = None,
    disk: str | os.PathLike[str] | None = None,
    wake: bool = False,
    thaw_after: float | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
    **selectors: "Unpack[arguments.Selectors]",
) -> Result:
    """Move the processes' GPU state to host memory, or to `disk`. Raises `Refused` or `Failed`.

    They thaw by themselves when one has work, with `wake`, or after `thaw_after` seconds.
    """
    request = arguments.request(
        Goal.FREEZE,
        pids=pids,
        tree=tree,
        guard=guard,
        boost=boost,
        timeout=timeout,
        note=note,
        disk=disk,
        wake=wake,
        thaw_after=thaw_after,
        force=force,
    )
    return _run(_with_pids(request, selectors), on_progress)


def park(
    *pids: int,
    tree: bool = False,
    timeout: float = DEFAULT_LOCK_TIMEOUT,
    note: str | None = None,
    wake: bool = False,
    thaw_after: float | None = None,
    on_progress: OnProgress | None = None,
    **selectors: "Unpack[arguments.Selectors]",
) -> Result:
    """Give their large allocations back until `thaw`. One that cannot be parked is frozen."""
    request = arguments.request(
        Goal.PARK,
        pids=pids,
        tree=tree,
        timeout=timeout,
        note=note,
        wake=wake,
        thaw_after=thaw_after,
    )
    return _run(_with_pids(request, selectors), on_progress)


def thaw(
    *pids: int,
    tree: bool = False,
    guard: bool = True,
    boost: bool = True,
    wait: bool = False,
    wait_timeout: float | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
    **selectors: "Unpack[arguments.Selectors]",
) -> Result:
    """Let the processes run again; with `wait` or `wait_timeout`, as soon as there is room."""
    request = arguments.request(
        Goal.THAW,
        pids=pids,
        tree=tree,
        guard=guard,
        boost=boost,
        wait=wait,
        wait_timeout=wait_timeout,
        force=force,
    )
    request = replace(request, wait=request.wait or request.wait_timeout is not None)
    return _run(_with_pids(request, selectors), on_progress)


@contextmanager
def frozen(
    *pids: int,
    tree: bool = False,
    guard: bool = True,
    boost: bool = True,
    timeout: float = DEFAULT_LOCK_TIMEOUT,
    note: str | None = None,
    disk: str | os.PathLike[str] | None = None,
    wait_timeout: float | None = None,
    on_progress: OnProgress | None = None,
    **selectors: "Unpack[arguments.Selectors]",
) -> Iterator[Result]:
    """Freeze for the length of the block. However it ends, thaw as soon as there is room."""
    wait_timeout = arguments.request(Goal.THAW, pids=(), wait_timeout=wait_timeout).wait_timeout
    request = arguments.request(
        Goal.FREEZE,
        pids=pids,
        tree=tree,
        guard=guard,
        boost=boost,
        timeout=timeout,
        note=note,
        disk=disk,
    )
    named, freezing = bool(request.pids), Timeline()
    # If the caller is killed inside the block, the worker thaws in its place.
    request = replace(_with_pids(request, selectors), borrower=procfs.identify(os.getpid()))
    arguments.check_callback("on_progress", on_progress)
    worker = WorkerClient(request)
    try:
        yield _follow(worker, on_progress, freezing)
    finally:
        if freezing.plan and freezing.finished and freezing.finished.outcome is Outcome.DONE:
            members = freezing.plan.members
            lent = members if named else to_thaw_later(request, members)
            thaw_all = request.thaw_of((each.id for each in lent), reason=None)
            try:
                _thaw_survivors(replace(thaw_all, wait_timeout=wait_timeout), on_progress)
            finally:
                worker.end_loan(thaw=False)
                list(worker.events())


def save(
    pid: int,
    directory: str | os.PathLike[str],
    *,
    stop: bool = False,
    timeout: float = DEFAULT_LOCK_TIMEOUT,
    note: str | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Result:
    """Write the process and its descendants to a new directory. They run on, unless `stop`."""
    request = arguments.request(
        Goal.SAVE,
        pids=(pid,),
        tree=True,
        directory=directory,
        stop=stop,
        timeout=timeout,
        note=note,
        force=force,
    )
    return _run(request, on_progress)


def load(
    directory: str | os.PathLike[str],
    *,
    wait: bool = False,
    force: bool = False,
    on_progress: OnProgress | None = None,
    wake: bool = False,
) -> Result:
    """Bring saved processes back: with `wait` when the GPU has room, and with `wake` asleep."""
    request = arguments.request(
        Goal.LOAD,
        pids=(),
        directory=directory,
        wait=wait,
        wake=wake,
        force=force,
    )
    return _run(request, on_progress)


def _snapshot() -> Snapshot:
    from ckpttui.monitor.snapshots import Monitor
    from ckpttui.monitor.wiring import open_host

    try:
        return Monitor(open_host()).snapshot()
    except OSError as error:
        raise CkpttuiError(f"The processes could not be listed: {error}") from error


def _find(selection: Selection, snapshot: Snapshot) -> tuple[Process, ...]:
    found = select(selection, snapshot)
    for doubt in (*snapshot.warnings, *found.doubts):
        warnings.warn(text.printable(doubt), RuntimeWarning, stacklevel=1)
    return found.selected


def _with_pids(request: Request, selectors: arguments.Selectors) -> Request:
    selection = replace(arguments.selection(selectors), pids=request.pids, tree=request.tree)
    if not selection.has_selectors:
        if not request.pids:
            raise Refused("`pids` is empty. Name at least one pid, or a selector such as `match`")
        return request
    if not (found := _find(selection, _snapshot())):
        raise Refused("No CUDA process matches. `list_processes()` gives them all")
    return request.for_exactly(process.id for process in found)


def _thaw_survivors(request: Request, on_progress: OnProgress | None) -> None:
    alive = tuple(filterfalse(procfs.is_known_to_have_exited, request.seen))
    while alive:
        try:
            _run(request.for_exactly(alive), on_progress)
            return
        except (Refused, Failed):
            # A member that exits during the wait ends the request, but the others still need it.
            asked, alive = alive, tuple(filterfalse(procfs.is_known_to_have_exited, alive))
            if alive == asked:
                raise


def _run(request: Request, on_progress: OnProgress | None) -> Result:
    arguments.check_callback("on_progress", on_progress)
    return _follow(WorkerClient(request), on_progress, Timeline())


def _follow(worker: WorkerClient, on_progress: OnProgress | None, timeline: Timeline) -> Result:
    try:
        for event in worker.events():
            timeline.apply(event)
            if on_progress and isinstance(event, StepStarted | Sample):
                on_progress(schema.progress(timeline.step_records[-1]))
    finally:
        # After an interruption the transition goes on, and the caller must not race it.
        worker.stop_waiting()
        for event in worker.events():
            timeline.apply(event)
    finished = timeline.finished
    assert isinstance(finished, Finished)
    if finished.outcome is Outcome.REFUSED:
        raise Refused(". ".join(timeline.reasons()))
    if finished.outcome is Outcome.FAILED:
        raise Failed(". ".join(timeline.reasons() + timeline.results()))
    return schema.result(timeline, finished)
