"""Runs a request, and shows its events on stderr as they come."""

from msgspec.structs import replace

from ckpttui.cli.common import SIMULATED, StatusLine, tell
from ckpttui.control.client import WorkerClient
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal
from ckpttui.model.events import Event, Notice, Phase, Plan, Request, Verdict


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
                repeated = event == timeline.plan  # which is how a save or load ends a wait
                timeline.apply(event)
                queued = isinstance(event, Notice) and event.queued
                stepping = isinstance(event, Plan) or (stepping and not queued)
                if not (repeated or (quiet and isinstance(event, Plan))):
                    _show(event, request, timeline, line)
                if queued and not hinted:
                    hinted = True
                    cancel = _cancel_command(request, timeline)
                    keys = "Ctrl-C or " * ctrl_c_cancels
                    tell(f"It outlives this terminal. Cancel with {keys}{cancel}")
            break
        except KeyboardInterrupt:
            worker.stop_waiting()
            line.clear()
            if stepping or not ctrl_c_cancels:
                tell(parting)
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
        tell(remark)
    if leg := timeline.current:
        progress = leg.progress()
        line.show(
            f"{leg.started.pid} {leg.step}", progress.fraction, str(progress) * bool(leg.samples)
        )
    if leg and leg.samples and leg.samples[-1].phase is Phase.WAIT:
        earlier = leg.samples[-2:-1]
        if not earlier or earlier[0].phase is not Phase.WAIT:
            line.clear()
            tell(f"{leg.started.pid} is {leg.progress()}. It is safe to stop watching.")
