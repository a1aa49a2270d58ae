"""The commands that change a process's state."""

from typing import Any

import click

from ckpttui import schema
from ckpttui.cli import common, selecting
from ckpttui.cli.acting import outcome
from ckpttui.cli.acting.action_options import options, request_from
from ckpttui.cli.acting.follow import follow
from ckpttui.model import Goal, Selection
from ckpttui.model.events import Request


def _command(goal: Goal, names: str, summary: str, example: str) -> click.Command:
    def act(
        given: common.Globals, /, selection: Selection, yes: bool, as_json: bool, **chosen: Any
    ) -> None:
        if not chosen["dry_run"]:
            given.require_writable()
        if chosen.pop("cancel", False):
            _cancel(given, selection, yes, as_json, **chosen)
            return
        request = request_from(given, goal, **chosen)
        if goal is Goal.SWAP:
            request = selecting.with_first_pid(request, selection, given, yes, "OUT IN")
        else:
            request = selecting.with_pids(request, selection, given, goal, yes)
        timeline = follow(request)
        if not (finished := timeline.finished):
            raise SystemExit(common.FAILED)
        (outcome.report_json if as_json else outcome.report)(request, timeline, finished)
        raise SystemExit(outcome.EXIT_CODES[finished.outcome])

    function = options(f"tree {names} force dry json driver selectors")(common.pass_globals(act))
    metavar = "[OUT] IN" if goal is Goal.SWAP else "[PID]..."
    function = click.argument("pids", metavar=metavar, nargs=-1, type=common.PID)(function)
    help_text = f"{summary}\n\n\b\nExample:\n  ckpttui {goal} {example}"
    return click.command(goal.value, help=help_text)(function)


def _cancel(
    given: common.Globals,
    selection: Selection,
    yes: bool,
    as_json: bool,
    pids: tuple[int, ...],
    tree: bool,
    dry_run: bool,
    **others: object,
) -> None:
    from ckpttui.control import queueing

    if any(others.values()):
        raise click.UsageError("--cancel goes only with selectors, --tree, --dry-run and --json")
    request = Request(Goal.THAW, pids, tree=tree, dry_run=dry_run)
    request = selecting.with_pids(request, selection, given, "cancel what is queued for", yes)
    if dry_run:
        members = queueing.queued(given.monitor(), request.selection)
    else:
        members = queueing.cancel(given.host, given.monitor(), request.selection)
    if as_json:
        cancelled = [member.pid for member in members]
        common.print_json({"schema": schema.SCHEMA, "dry_run": dry_run, "cancelled": cancelled})
        return
    for member in members:
        goal = member.ledger.pending.goal if member.ledger.pending else "thaw"
        common.print_out(
            f"{'would   cancel' if dry_run else 'Cancelled'} the {goal} of {member.pid}"
        )


freeze = _command(
    Goal.FREEZE,
    "wake for guard boost keep disk trace timeout note",
    "Move GPU state to host memory, freeing the GPU.",
    '4121 --note "lent to the eval run"',
)
park = _command(
    Goal.PARK,
    "wake for timeout note",
    "Give the large allocations back, and keep the context.\n\nThat is much faster than a freeze, "
    "and `thaw` ends it. A process that cannot be parked is frozen.",
    "4121 --wake",
)
thaw = _command(
    Goal.THAW,
    "guard boost keep trace timeout wait wait-timeout cancel map",
    "Put GPU state back and run on.",
    "4121 --wait",
)
swap = _command(
    Goal.SWAP,
    "park guard boost keep disk trace timeout wait wait-timeout note map",
    "Freeze OUT and thaw IN.\n\nIf IN cannot come, OUT gets the GPU back. Selectors choose OUT.",
    "4121 5310 --keep-image",
)
lock = _command(
    Goal.LOCK, "guard boost trace timeout", "One step: running to locked.", "4121 --timeout 30s"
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
unlock = _command(Goal.UNLOCK, "trace", "One step: locked to running.", "4121")
prepare = _command(
    Goal.PREPARE,
    "copy guard keep",
    "Load the helper and set host memory aside for the next freeze.",
    "4121",
)
release = _command(
    Goal.RELEASE, "", "Give back a prepared or kept image, or a spare host copy.", "4121"
)
