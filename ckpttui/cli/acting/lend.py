"""`ckpttui lend`."""

from typing import Any

import click
from msgspec.structs import replace

from ckpttui.cli import common, selecting
from ckpttui.cli.acting import outcome
from ckpttui.cli.acting.action_options import options, request_from
from ckpttui.cli.acting.borrower import Borrower, exit_like
from ckpttui.cli.acting.follow import follow, start_worker, watch
from ckpttui.cli.replace_process import CannotRun
from ckpttui.control.checks.wake_rules import to_thaw_later
from ckpttui.errors import NothingMatches
from ckpttui.host import procfs
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Goal, Process, Selection
from ckpttui.model.events import Outcome, Request
from ckpttui.worker.client import WorkerClient


class _WithCommand(click.Command):
    """click drops the `--`, which is all that tells the pids from the command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        if end == len(args) and not ctx.resilient_parsing and {"-h", "--help"}.isdisjoint(args):
            ctx.fail("Put -- before the command, as in `ckpttui lend 4121 -- python eval.py`.")
        rest = super().parse_args(ctx, args[:end])
        ctx.params["command"] = args[end + 1 :]
        return rest


@click.command(cls=_WithCommand)
@click.argument("pids", metavar="[PID]... -- CMD...", nargs=-1, type=common.PID)
@options("tree park guard boost keep disk timeout note force dry driver selectors")
@common.pass_globals
def lend(
    given: common.Globals, /, selection: Selection, yes: bool, command: list[str], **chosen: Any
) -> None:
    """Freeze, run CMD on the free GPU, and thaw.

    It exits as CMD does. The thaw comes even if CMD or ckpttui is killed.

    \b
    Example:
      ckpttui lend 4121 -- python eval.py
    """
    if not command:
        raise click.UsageError("Name a command after --.")
    if not chosen["dry_run"]:
        given.require_writable()
    request = request_from(given, Goal.PARK if chosen.pop("park") else Goal.FREEZE, **chosen)
    try:
        borrower = Borrower(command)
    except CannotRun as error:
        common.print_err(f"ckpttui: {error}")
        raise SystemExit(error.exit_code) from None
    with borrower:
        try:
            request = selecting.with_pids(request, selection, given, "freeze", yes)
        except NothingMatches:
            if request.pids or request.dry_run:
                raise
            common.print_err("No CUDA process is known to match, so CMD runs with no loan.")
            exit_like(borrower.run(start=True), if_it_succeeded=common.DONE)
        request = replace(request, borrower=borrower.id)
        worker = start_worker(request)
        lent = _freeze(worker, request)
        status = borrower.run(start=not worker.cancelled)
    thawed = _thaw(worker, request, lent)
    exit_like(status, if_it_succeeded=common.DONE if thawed else common.FAILED)


def _freeze(worker: WorkerClient, request: Request) -> list[Process]:
    """Returns those that will be thawed afterwards. Exits if the command is not to run."""
    with worker.cancelled_by_sigterm():
        timeline = watch(worker, request)
    if not (finished := timeline.finished):
        raise SystemExit(common.FAILED)
    if request.dry_run or finished.outcome is not Outcome.DONE or not timeline.plan:
        outcome.report(request, timeline, finished)
        raise SystemExit(outcome.EXIT_CODES[finished.outcome])
    _print_outcome(timeline)
    lent = to_thaw_later(request, timeline.plan.members)
    for member in (each for each in timeline.plan.members if each not in lent):
        common.print_err(f"{member.pid} was frozen already, so this loan will not thaw it")
    return lent


def _thaw(worker: WorkerClient, freeze: Request, lent: list[Process]) -> bool:
    worker.end_loan()
    request = freeze.thaw_of((each.id for each in lent), "the loan ended")
    timeline = watch(worker, request, ctrl_c_cancels=False)
    if worker.died and (alive := list(filter(procfs.is_alive, request.seen))):
        timeline = follow(request.for_exactly(alive))
    _print_outcome(timeline)
    # The worker tells of a death, but may have died itself.
    survived = not any(map(procfs.is_known_to_have_exited, request.seen))
    if worker.died and not survived:
        common.print_err("failed: A process died during the loan. See `ckpttui list`")
    return bool(survived and timeline.finished and timeline.finished.outcome is Outcome.DONE)


def _print_outcome(timeline: Timeline) -> None:
    """Standard output is the command's."""
    if finished := timeline.finished:
        outcome.print_reasons(timeline, finished)
        for line in timeline.results():
            common.print_err(line)
