"""`ckpttui save` and `load`."""

from typing import Any

import click

from ckpttui import arguments
from ckpttui.cli import common, selecting
from ckpttui.cli.acting import outcome
from ckpttui.cli.acting.action_options import options, request_from
from ckpttui.cli.acting.follow import follow
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Selection, Step
from ckpttui.model.events import Outcome, Plan, Request, Task
from ckpttui.support import text

_directory = click.argument("saved_in", metavar="DIR", type=click.Path(readable=False))


@click.command()
@click.argument("pids", metavar="[PID]", nargs=-1, type=common.PID)
@_directory
@click.option("--stop", is_flag=True, help="End the processes once they are saved.")
@options("guard boost timeout note force dry json driver selectors")
@common.pass_globals
def save(given: common.Globals, /, **chosen: Any) -> None:
    """Write a whole process to DIR, through CRIU.

    Its descendants are included, and they all run on. Needs root.

    \b
    Example:
      ckpttui save 4121 /var/lib/llm --stop
    """
    _act(given, Goal.SAVE, tree=True, **chosen)


@click.command()
@_directory
@options("guard boost wait map force dry json driver")
@common.pass_globals
def load(given: common.Globals, /, **chosen: Any) -> None:
    """Bring a saved process back, and thaw it.

    It gets its old pid. DIR can be loaded again and again. Needs root.

    \b
    Example:
      ckpttui load /var/lib/llm
    """
    _act(given, Goal.LOAD, Selection(), yes=False, pids=(), **chosen)


def _act(
    given: common.Globals,
    goal: Goal,
    selection: Selection,
    yes: bool,
    as_json: bool,
    saved_in: str,
    **chosen: Any,
) -> None:
    if not chosen["dry_run"]:
        given.require_writable()
    request = request_from(given, goal, saved_in=arguments.directory("DIR", saved_in), **chosen)
    if goal is Goal.SAVE:
        request = selecting.with_first_pid(request, selection, given, yes, "PID DIR")
    timeline = follow(request)
    if not (finished := timeline.finished):
        raise SystemExit(common.FAILED)
    if as_json:
        outcome.report_json(request, timeline, finished)
    elif finished.outcome is not Outcome.DONE or not timeline.plan:
        outcome.report(request, timeline, finished)
    elif request.dry_run:
        _print_plan(request, timeline.plan)
    else:
        _print_result(request, timeline)
    raise SystemExit(outcome.EXIT_CODES[finished.outcome])


def _print_plan(request: Request, plan: Plan) -> None:
    for check in plan.checks:
        common.print_out(f"{check.verdict:<6}  {check.text}")
    steps = [f"{move.step} {move.pid}" for move in plan.moves]
    if request.goal is Goal.LOAD:
        steps.insert(0, f"load {request.saved_in}")
    else:
        freezing = sum(move.step in (Step.LOCK, Step.CHECKPOINT) for move in plan.moves)
        steps.insert(freezing, f"dump {request.pids[0]} to {request.saved_in}")
        if request.stop:
            steps.append(f"end {request.pids[0]} and its descendants")
    for step in steps:
        common.print_out(f"would   {step}")


def _print_result(request: Request, timeline: Timeline) -> None:
    step_record = next(
        step_record
        for step_record in timeline.step_records
        if step_record.step in (Task.DUMP, Task.LOAD)
    )
    saving = request.goal is Goal.SAVE
    done = "saved in" if saving else "loaded from"
    size = text.size(step_record.staged_bytes if saving else step_record.started.image_bytes)
    figures = f"{size} in {text.duration(timeline.seconds)}"
    ended = ", and ended" if request.stop else ""
    common.print_out(f"{step_record.started.pid} {done} {request.saved_in}{ended}: {figures}")
    for standing in timeline.finished.standings if timeline.finished else ():
        common.print_out(f"{standing.pid} {standing.state}")
