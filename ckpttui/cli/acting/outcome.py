"""Tells how an action ended: in words, in JSON, and by the exit code."""

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.cli.investigating.inside import print_inside
from ckpttui.history.diagnosis import advice, diagnose
from ckpttui.measure.timeline import Timeline
from ckpttui.model.events import Finished, Outcome, Request

EXIT_CODES = {
    Outcome.DONE: common.DONE,
    Outcome.FAILED: common.FAILED,
    Outcome.REFUSED: common.REFUSED,
}


def print_reasons(timeline: Timeline, finished: Finished) -> None:
    for reason in timeline.reasons():
        common.print_err(f"{finished.outcome}: {reason}")


def report(request: Request, timeline: Timeline, finished: Finished) -> None:
    if request.dry_run and timeline.plan:
        for check in timeline.plan.checks:
            common.print_out(f"{check.verdict:<6}  {check.text}")
        for move in () if timeline.plan.refusals else timeline.plan.moves:
            common.print_out(f"would   {move.step} {move.pid}")
        if not timeline.plan.moves and not timeline.plan.refusals:
            common.print_out("would   take no driver step")
        if request.wake_rule and not request.borrower and not timeline.plan.refusals:
            common.print_out(f"then    it {request.wake_rule.outlook()}")
        return
    print_reasons(timeline, finished)
    if finished.outcome is Outcome.REFUSED:
        refusals = timeline.plan.refusals if timeline.plan else ()
        if refusals and all(check.forceable for check in refusals):
            common.print_err("Nothing was touched. --force goes ahead at the risk of the process.")
        return
    for line in timeline.results():
        common.print_out(line)
    if request.wake_rule and finished.outcome is Outcome.DONE:
        common.print_err(
            f"It {request.wake_rule.outlook()}. To stop that: {request.cancel_command}"
        )
    if request.trace:
        print_inside(timeline)
    if advised := advice(timeline):
        common.print_err(f"{advised}.")


def report_json(request: Request, timeline: Timeline, finished: Finished) -> None:
    print_reasons(timeline, finished)
    common.print_json(as_json(request, timeline, finished))


def as_json(request: Request, timeline: Timeline, finished: Finished) -> dict[str, object]:
    plan = timeline.plan
    return {
        "schema": schema.SCHEMA,
        "goal": request.goal,
        "outcome": finished.outcome,
        "error": ". ".join(timeline.reasons()) or None,
        "dry_run": request.dry_run,
        "simulated": bool(plan and plan.simulated),
        "checks": [*(plan.checks if plan else ()), *timeline.late_checks],
        "plan": plan.moves if plan else [],
        "steps": schema.result(timeline, finished).steps,
        "processes": list(map(schema.standing_json, finished.standings)),
        "seconds": timeline.seconds,
        "diagnosis": diagnose(timeline),
        "history_id": finished.history_id,
    }
