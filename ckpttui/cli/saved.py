"""`ckpttui save` and `load`."""

from functools import partial
from typing import Any

import click

from ckpttui import arguments
from ckpttui.cli import common
from ckpttui.cli.actions import _EXIT_CODES, _OPTIONS, _report, _report_json
from ckpttui.cli.follow import follow
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Step
from ckpttui.model.events import Outcome, Plan, Request, Task
from ckpttui.support import text

_directory = click.argument("saved_in", metavar="DIR", type=click.Path(readable=False))


def _with_options(names: str, function: Any) -> Any:
    for name in reversed(f"guard boost {names} force dry json driver".split()):
        function = _OPTIONS[name](function)
    return function


@click.command()
@click.argument("pid", type=common.PID)
@_directory
@click.option("--stop", is_flag=True, help="End the processes once they are saved.")
@partial(_with_options, "timeout note")
@common.pass_globals
def save(given: common.Globals, /, pid: int, **chosen: Any) -> None:
    """Write a whole process to DIR, through CRIU.

    Its descendants are included, and they all run on. Needs root.

    \b
    Example:
      ckpttui save 4121 /var/lib/llm --stop
    """
    _act(given, Goal.SAVE, pids=(pid,), tree=True, **chosen)


@click.command()
@_directory
@partial(_with_options, "wait map")
@common.pass_globals
def load(given: common.Globals, /, **chosen: Any) -> None:
    """Bring a saved process back, and thaw it.

    It gets its old pid. DIR can be loaded again and again. Needs root.

    \b
    Example:
      ckpttui load /var/lib/llm
    """
    _act(given, Goal.LOAD, pids=(), **chosen)


def _act(given: common.Globals, goal: Goal, as_json: bool, saved_in: str, **chosen: Any) -> None:
    if not chosen["dry_run"]:
        given.require_writable()
    config = given.config
    settings = {"guard": config.guard, "boost": config.boost, "lock_timeout": config.lock_timeout}
    chosen = settings | {name: value for name, value in chosen.items() if value is not None}
    saved_in = arguments.directory("DIR", saved_in)
    request = Request(goal, route=given.route, saved_in=saved_in, **chosen)
    timeline = follow(request)
    if not (finished := timeline.finished):
        raise SystemExit(common.FAILED)
    if as_json:
        _report_json(request, timeline, finished)
    elif finished.outcome is not Outcome.DONE or not timeline.plan:
        _report(request, timeline, finished)
    elif request.dry_run:
        _say_plan(request, timeline.plan)
    else:
        _say_result(request, timeline)
    raise SystemExit(_EXIT_CODES[finished.outcome])


def _say_plan(request: Request, plan: Plan) -> None:
    for check in plan.checks:
        common.say(f"{check.verdict:<6}  {check.text}")
    steps = [f"{move.step} {move.pid}" for move in plan.moves]
    if request.goal is Goal.LOAD:
        steps.insert(0, f"load {request.saved_in}")
    else:
        freezing = sum(move.step in (Step.LOCK, Step.CHECKPOINT) for move in plan.moves)
        steps.insert(freezing, f"dump {request.pids[0]} to {request.saved_in}")
        steps += [f"end {request.pids[0]} and its descendants"] * request.stop
    for step in steps:
        common.say(f"would   {step}")


def _say_result(request: Request, timeline: Timeline) -> None:
    leg = next(leg for leg in timeline.legs if leg.step in (Task.DUMP, Task.LOAD))
    saving = request.goal is Goal.SAVE
    done = "saved in" if saving else "loaded from"
    size = text.size(leg.staged_bytes if saving else leg.started.image_bytes)
    figures = f"{size} in {text.duration(timeline.seconds)}"
    common.say(
        f"{leg.started.pid} {done} {request.saved_in}{', and ended' * request.stop}: {figures}"
    )
    for standing in timeline.finished.standings if timeline.finished else ():
        common.say(f"{standing.pid} {standing.state}")
