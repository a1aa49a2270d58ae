"""The commands that change a process's state."""

import os
from collections.abc import Callable
from typing import Any

import click

from ckpttui import schema
from ckpttui.cli import common
from ckpttui.cli.follow import follow
from ckpttui.cli.inside import say_inside
from ckpttui.history.diagnosis import diagnose
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal
from ckpttui.model.events import MAX_NOTE_LENGTH, Finished, Outcome, Request
from ckpttui.settings.config import positive_seconds
from ckpttui.support import text

_EXIT_CODES = {
    Outcome.DONE: common.DONE,
    Outcome.FAILED: common.FAILED,
    Outcome.REFUSED: common.REFUSED,
}


def _note(value: str) -> str:
    if len(value) > MAX_NOTE_LENGTH:
        raise ValueError(f"a note has at most {MAX_NOTE_LENGTH} characters")
    return os.fsencode(value).decode(errors="replace")


_OPTIONS: dict[str, Callable[[Any], Any]] = {
    "tree": click.option("--tree", is_flag=True, help="Include every CUDA descendant."),
    "guard": common.guard_option,
    "boost": common.boost_option,
    "keep": click.option(
        "--keep-image", is_flag=True, help="Boost, and hold the image's memory between cycles."
    ),
    "disk": click.option(
        "--disk",
        metavar="DIR",
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        help="Put the image in a file there, also if the process is frozen already.",
    ),
    "trace": click.option("--trace", is_flag=True, help="Count the driver's ioctls."),
    "timeout": click.option(
        "--timeout",
        "lock_timeout",
        metavar="TIME",
        callback=common.parsed_by(positive_seconds),
        help="How long a lock waits for GPU work, such as 10s (the default) or 500ms.",
    ),
    "wait": click.option("--wait", is_flag=True, help="Wait for room on the GPU."),
    "wait-timeout": click.option(
        "--wait-timeout",
        metavar="TIME",
        callback=common.parsed_by(positive_seconds),
        help="Wait, but give up after this long, such as 30m.",
    ),
    "cancel": click.option(
        "--cancel", is_flag=True, help="Cancel what is queued for them, from any terminal."
    ),
    "note": click.option(
        "--note", callback=common.parsed_by(_note), help="Why, for other operators to see."
    ),
    "map": click.option(
        "--device-map",
        metavar="OLD=NEW,...",
        callback=common.parsed_by(text.parse_device_map),
        help="Restore onto other GPUs, by index or UUID.",
    ),
    "force": click.option("--force", is_flag=True, help="Override refusals that are about risk."),
    "dry": click.option("--dry-run", is_flag=True, help="Show the steps and checks only."),
    "json": common.json_option,
    "driver": common.driver_option,
}


def _command(goal: Goal, options: str, summary: str, example: str) -> click.Command:
    def act(given: common.Globals, /, as_json: bool, **chosen: Any) -> None:
        chosen = {name: value for name, value in chosen.items() if value is not None}
        if not chosen["dry_run"]:
            given.require_writable()
        if chosen.pop("cancel", False):
            _cancel(given, as_json, **chosen)
            return
        if "wait_timeout" in chosen:
            chosen["wait"] = True
        if goal is Goal.SWAP:
            chosen["pids"] = (chosen.pop("out"), chosen.pop("in"))
        chosen.setdefault("lock_timeout", given.config.lock_timeout)
        chosen.setdefault("guard", given.config.guard)
        chosen["boost"] = chosen.get("keep_image") or chosen.get("boost", given.config.boost)
        request = Request(goal, route=given.route, spill=given.config.spill_directory, **chosen)
        timeline = follow(request)
        if timeline.finished:
            (_report_json if as_json else _report)(request, timeline, timeline.finished)
        raise SystemExit(_EXIT_CODES[timeline.finished.outcome] if timeline.finished else 1)

    function: Any = common.pass_globals(act)
    for name in reversed(f"tree {options} force dry json driver".split()):
        function = _OPTIONS[name](function)
    if goal is Goal.SWAP:
        function = click.argument("in", type=common.PID)(function)
        function = click.argument("out", type=common.PID)(function)
    else:
        pids = click.argument("pids", metavar="PID...", nargs=-1, required=True, type=common.PID)
        function = pids(function)
    help_text = f"{summary}\n\n\b\nExample:\n  ckpttui {goal} {example}"
    return click.command(goal.value, help=help_text)(function)


def _cancel(
    given: common.Globals,
    as_json: bool,
    pids: tuple[int, ...],
    tree: bool,
    dry_run: bool,
    **others: object,
) -> None:
    from ckpttui.control import queueing
    from ckpttui.model import Selection

    if any(others.values()):
        raise click.UsageError("--cancel goes only with --tree, --dry-run and --json")
    find = queueing.queued if dry_run else queueing.cancel
    members = find(given.monitor(), Selection(pids, tree))
    if as_json:
        cancelled = [member.pid for member in members]
        common.say_json({"schema": schema.SCHEMA, "dry_run": dry_run, "cancelled": cancelled})
        return
    for member in members:
        goal = member.ledger.pending.goal if member.ledger.pending else "request"
        common.say(f"{'would   cancel' if dry_run else 'Cancelled'} the {goal} of {member.pid}")


def _report(request: Request, timeline: Timeline, finished: Finished) -> None:
    if request.dry_run and timeline.plan:
        for check in timeline.plan.checks:
            common.say(f"{check.verdict:<6}  {check.text}")
        for move in () if timeline.plan.refusals else timeline.plan.moves:
            common.say(f"would   {move.step} {move.pid}")
        if not timeline.plan.moves and not timeline.plan.refusals:
            common.say("would   take no driver step")
        return
    for reason in timeline.reasons():
        common.tell(f"{finished.outcome}: {reason}")
    if finished.outcome is Outcome.REFUSED:
        refusals = timeline.plan.refusals if timeline.plan else ()
        if refusals and all(check.forceable for check in refusals):
            common.tell("Nothing was touched. --force goes ahead at the risk of the process.")
        return
    for line in timeline.results():
        common.say(line)
    if request.trace:
        say_inside(timeline)
    if diagnosis := diagnose(timeline):
        common.tell(f"{diagnosis}.")


def _report_json(request: Request, timeline: Timeline, finished: Finished) -> None:
    plan = timeline.plan
    for reason in timeline.reasons():
        common.tell(f"{finished.outcome}: {reason}")
    common.say_json(
        {
            "schema": schema.SCHEMA,
            "goal": request.goal,
            "outcome": finished.outcome,
            "error": ". ".join(timeline.reasons()) or None,
            "dry_run": request.dry_run,
            "simulated": bool(plan and plan.simulated),
            "checks": [*(plan.checks if plan else ()), *timeline.late_checks],
            "plan": plan.moves if plan else [],
            "steps": schema.result(timeline, finished).steps,
            "processes": finished.standings,
            "seconds": timeline.seconds,
            "diagnosis": diagnose(timeline),
            "history_id": finished.history_id,
        }
    )


freeze = _command(
    Goal.FREEZE,
    "guard boost keep disk trace timeout note",
    "Move GPU state to host memory, freeing the GPU.",
    '4121 --note "lent to the eval run"',
)
thaw = _command(
    Goal.THAW,
    "guard boost keep trace timeout wait wait-timeout cancel map",
    "Put GPU state back and run on.",
    "4121 --wait",
)
swap = _command(
    Goal.SWAP,
    "guard boost keep disk trace timeout wait wait-timeout note map",
    "Freeze OUT and thaw IN.\n\nIf IN cannot come, OUT gets the GPU back.",
    "4121 5310 --keep-image",
)
lock = _command(
    Goal.LOCK, "guard boost timeout", "One step: running to locked.", "4121 --timeout 30s"
)
checkpoint = _command(
    Goal.CHECKPOINT, "guard boost keep disk trace note", "One step: locked to checkpointed.", "4121"
)
restore = _command(
    Goal.RESTORE,
    "guard boost keep trace wait wait-timeout map",
    "One step: checkpointed to locked.",
    "4121",
)
unlock = _command(Goal.UNLOCK, "", "One step: locked to running.", "4121")
prepare = _command(
    Goal.PREPARE,
    "guard keep",
    "Load the helper and set host memory aside for the next freeze.",
    "4121",
)
release = _command(Goal.RELEASE, "", "Give back a prepared or kept image's memory.", "4121")
