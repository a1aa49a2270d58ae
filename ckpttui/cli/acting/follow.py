"""Runs a request, and shows its events on stderr as they come."""

from msgspec.structs import replace

from ckpttui.cli.common import SIMULATED, StatusLine, print_err
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal
from ckpttui.model.events import Event, Notice, Phase, Plan, Request, Verdict
from ckpttui.worker.client import WorkerClient


def follow(request: Request, quiet: bool = False) -> Timeline:
    """The transfer has no `finished` only if the operator stopped watching."""
    worker = start_worker(request)
    with worker.cancelled_by_sigterm():
        return watch(worker, request, quiet)


def start_worker(request: Request) -> WorkerClient:
    return WorkerClient(request, fork=not request.seen)  # selecting has started NVML here


def watch(
    worker: WorkerClient, request: Request, quiet: bool = False, ctrl_c_cancels: bool = True
) -> Timeline:
    timeline, line = Timeline(), StatusLine()
    stepping = hinted = False
    ending = "A transition is not cut short"
    if request.goal is Goal.SAVE:
        ending = "An unfinished save is undone once its step is over"
    partings = (
        f"{ending}. Press Ctrl-C again to stop watching.",
        "It goes on in the background. See `ckpttui list`.",
    )
    for parting in partings if ctrl_c_cancels else partings[1:]:
        try:
            for event in worker.events():
                # A save or a load sends its plan again, to end a wait or to name what was loaded.
                repeated = request.saved_in and isinstance(event, Plan) and timeline.plan
                timeline.apply(event)
                queued = isinstance(event, Notice) and event.queued
                stepping = isinstance(event, Plan) or (stepping and not queued)
                if not (repeated or (quiet and isinstance(event, Plan))):
                    _show(event, request, timeline, line)
                if queued and not hinted:
                    hinted = True
                    cancel = _cancel_command(request, timeline)
                    keys = "Ctrl-C or " if ctrl_c_cancels else ""
                    print_err(f"It outlives this terminal. Cancel with {keys}{cancel}")
            break
        except KeyboardInterrupt:
            worker.stop_waiting()
            line.clear()
            if stepping or not ctrl_c_cancels:
                print_err(parting)
    line.clear()
    return timeline


def _cancel_command(request: Request, timeline: Timeline) -> str:
    if not request.pids and timeline.plan:  # a load learns its pids from the directory
        request = replace(request, pids=tuple(member.pid for member in timeline.plan.members))
    return request.cancel_command


def _show(event: Event, request: Request, timeline: Timeline, line: StatusLine) -> None:
    remarks = []
    if isinstance(event, Notice):
        remarks = [event.text]
    elif isinstance(event, Plan) and not request.dry_run:
        warnings = [check for check in event.checks if check.verdict is Verdict.WARN]
        remarks = [f"warning: {check.text}" for check in warnings]
    if isinstance(event, Plan) and event.simulated:
        remarks.insert(0, SIMULATED)
    for remark in remarks:
        line.clear()
        print_err(remark)
    if step_record := timeline.current:
        progress = step_record.progress()
        line.show(
            f"{step_record.started.pid} {step_record.step}",
            progress.fraction,
            str(progress) if step_record.samples else "",
        )
    if step_record and step_record.samples and step_record.samples[-1].phase is Phase.WAIT:
        earlier = step_record.samples[-2:-1]
        if not earlier or earlier[0].phase is not Phase.WAIT:
            line.clear()
            pid = step_record.started.pid
            print_err(f"{pid} is {step_record.progress()}. It is safe to stop watching.")
