"""Runs a request, and shows its events on stderr as they come."""

from ckpttui.cli.common import SIMULATED, StatusLine, tell
from ckpttui.control.client import Transition
from ckpttui.events import Event, Notice, Phase, Plan, Request, Verdict
from ckpttui.measure.transfer import Transfer


def follow(request: Request, quiet: bool = False) -> Transfer:
    """The transfer has no `finished` only if the operator stopped watching."""
    transition = Transition(request, fork=True)
    with transition.cancelled_by_sigterm():
        return _watch(transition, request, quiet)


def _watch(transition: Transition, request: Request, quiet: bool) -> Transfer:
    transfer, line = Transfer(), StatusLine()
    stepping = hinted = False
    for parting in (
        "A transition is not cut short. Press Ctrl-C again to stop watching.",
        "It goes on in the background. See `ckpttui list`.",
    ):
        try:
            for event in transition.events():
                transfer.apply(event)
                queued = isinstance(event, Notice) and event.queued
                stepping = isinstance(event, Plan) or (stepping and not queued)
                if not (quiet and isinstance(event, Plan)):
                    _show(event, request, transfer, line)
                if queued and not hinted:
                    hinted = True
                    tell(
                        f"It outlives this terminal. Cancel with Ctrl-C or {request.cancel_command}"
                    )
            break
        except KeyboardInterrupt:
            transition.stop_waiting()
            line.clear()
            if stepping:
                tell(parting)
    line.clear()
    return transfer


def _show(event: Event, request: Request, transfer: Transfer, line: StatusLine) -> None:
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
    if leg := transfer.current:
        progress = leg.progress()
        line.show(
            f"{leg.started.pid} {leg.step}", progress.fraction, str(progress) * bool(leg.samples)
        )
    if leg and leg.samples and leg.samples[-1].phase is Phase.WAIT:
        earlier = leg.samples[-2:-1]
        if not earlier or earlier[0].phase is not Phase.WAIT:
            line.clear()
            tell(f"{leg.started.pid} is {leg.progress()}. It is safe to stop watching.")
