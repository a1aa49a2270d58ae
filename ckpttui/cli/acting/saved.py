"""`ckpttui save` and `load`."""

from typing import Any

import click

from ckpttui import arguments, schema
from ckpttui.cli import common, selecting
from ckpttui.cli.acting import outcome
from ckpttui.cli.acting.action_options import options, request_from
from ckpttui.cli.acting.follow import start_worker, watch
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Selection, Step
from ckpttui.model.events import Outcome, Plan, Request
from ckpttui.support import text

_DIRECTORY = click.Path(readable=False)


@click.command()
@click.argument("pids", metavar="[PID]", nargs=-1, type=common.PID)
@click.argument("saved_in", metavar="DIR", type=_DIRECTORY)
@click.option("--stop", is_flag=True, help="End the processes once they are saved.")
@options("guard boost timeout note force dry json driver selectors")
@common.pass_globals
def save(
    given: common.Globals, /, selection: Selection, yes: bool, as_json: bool, **chosen: Any
) -> None:
    """Write a whole process to DIR, through CRIU.

    Its descendants are included, and they all run on. Needs root.

    \b
    Example:
      ckpttui save 4121 /var/lib/llm --stop
    """
    request = _request(given, Goal.SAVE, tree=True, **chosen)
    _run([selecting.with_first_pid(request, selection, given, yes, "PID DIR")], as_json)


@click.command()
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=_DIRECTORY)
@click.option(
    "--wake", is_flag=True, help="Load it asleep: its GPU data stays on disk until it has work."
)
@options("guard boost wait map force dry json driver")
@common.pass_globals
def load(
    given: common.Globals, /, directories: tuple[str, ...], as_json: bool, **chosen: Any
) -> None:
    """Bring saved processes back, and thaw them.

    DIR can be loaded again and again. One that fails does not stop the others. Needs root.

    \b
    Examples:
      ckpttui load /var/lib/llm
      ckpttui load /var/lib/models/* --wake
    """
    _run([_request(given, Goal.LOAD, x, pids=(), **chosen) for x in directories], as_json)


def _request(given: common.Globals, goal: Goal, saved_in: str, **chosen: Any) -> Request:
    if not chosen["dry_run"]:
        given.require_writable()
    return request_from(given, goal, saved_in=arguments.directory("DIR", saved_in), **chosen)


def _run(requests: list[Request], as_json: bool) -> None:
    reports, outcomes = [], set()
    worker = None
    for request in requests:
        if worker and worker.cancelled:
            common.print_err(f"{request.saved_in} is not loaded, since you pressed Ctrl-C.")
            outcomes.add(Outcome.REFUSED)
            continue
        worker = start_worker(request)
        with worker.cancelled_by_sigterm():
            timeline = watch(worker, request)
        if not (finished := timeline.finished):
            outcomes.add(Outcome.FAILED)
            continue
        outcomes.add(finished.outcome)
        if len(requests) > 1 and (finished.outcome is not Outcome.DONE or request.dry_run):
            common.print_err(f"{request.saved_in}:")
        if as_json:
            outcome.print_reasons(timeline, finished)
            report = outcome.as_json(request, timeline, finished)
            reports.append(report | {"directory": request.saved_in})
        elif finished.outcome is not Outcome.DONE or not timeline.plan:
            outcome.report(request, timeline, finished)
        elif request.dry_run:
            _print_plan(request, timeline.plan)
        else:
            _print_result(request, timeline, timeline.plan)
    if reports:
        common.print_json(
            {"schema": schema.SCHEMA, "loads": reports} if requests[1:] else reports[0]
        )
    # A refusal says that nothing was touched, so it stands only if all were refused.
    raise SystemExit(outcome.EXIT_CODES[outcomes.pop()] if len(outcomes) == 1 else common.FAILED)


def _print_plan(request: Request, plan: Plan) -> None:
    for check in plan.checks:
        common.print_out(f"{check.verdict:<6}  {check.text}")
    steps = [f"{move.step} {move.pid}" for move in plan.moves]
    if request.goal is Goal.LOAD:
        steps.insert(0, f"load {request.saved_in}{', asleep' if request.wake else ''}")
    else:
        freezing = sum(move.step in (Step.LOCK, Step.CHECKPOINT) for move in plan.moves)
        steps.insert(freezing, f"dump {request.pids[0]} to {request.saved_in}")
        if request.stop:
            steps.append(f"end {request.pids[0]} and its descendants")
    for step in steps:
        common.print_out(f"would   {step}")


def _print_result(request: Request, timeline: Timeline, plan: Plan) -> None:
    size, took = timeline.file_bytes, text.duration(timeline.seconds)
    if request.goal is Goal.SAVE:
        ended = ", and ended" if request.stop else ""
        done = f"{request.pids[0]} saved in {request.saved_in}{ended}"
    else:
        done = f"{', '.join(str(x.pid) for x in plan.members)} loaded from {request.saved_in}"
    common.print_out(f"{done}: {text.size(size)} in {took}")
    rule = request.wake_rule
    for standing in timeline.finished.standings if timeline.finished else ():
        outlook = f", and {rule.outlook()}" if rule else ""
        common.print_out(f"{standing.pid} {standing.state}{outlook}")
