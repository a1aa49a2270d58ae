"""The selector options that `list` and the actions share, and asking before an action."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import click
from msgspec.structs import replace

from ckpttui.cli import common
from ckpttui.errors import NothingMatches, Refused
from ckpttui.model import Goal, Process, Resolution, Selection, Snapshot
from ckpttui.model.events import Request
from ckpttui.model.selection import SELECTORS
from ckpttui.monitor.selecting import select
from ckpttui.settings.config import positive_seconds
from ckpttui.support import text
from ckpttui.support.command_line import shorten

_repeatable = functools.partial(click.option, multiple=True)
_OPTIONS = (
    _repeatable("--match", metavar="REGEX", help="Those whose command line has a match."),
    _repeatable("--exclude", metavar="REGEX", help="Not those whose command line has a match."),
    _repeatable("--user", metavar="USER", help="Those of this user, by name or uid."),
    _repeatable("--gpu", metavar="GPU", help="Those on this GPU, by index or UUID."),
    _repeatable("--container", metavar="NAME", help="Those in this container or pod, or id."),
    _repeatable("--job", metavar="ID", help="Those of this Slurm job, or of any with '*'."),
    _repeatable("--title", metavar="REGEX", help="Those whose title has a match."),
    _repeatable("--group", metavar="GROUP", help="Those that run in this Unix group."),
    _repeatable("--pod", metavar="NS/NAME", help="Those in a pod that has opted in; '*' is any."),
    click.option("--all", is_flag=True, help="Every CUDA process."),
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask about a selection.")


def sharing_selector_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """For the commands in which --idle selects nothing, and is a setting."""
    meaning = "Move it off the GPU once it has been idle for this long."
    return selector_options(command, meaning, positive_seconds)


def selector_options(
    command: Callable[..., Any],
    idle_help: str = "Those known to have been idle for this long, such as 10m.",
    parse_idle: Callable[[str], float] = text.parse_duration,
) -> Callable[..., Any]:
    """The command gets them as one `selection`, with no pids: `replace` adds those and `tree`."""

    @functools.wraps(command)
    def with_selection(*arguments: Any, **options: Any) -> Any:
        given = {name: options.pop(name) for name in (*SELECTORS, "all")}
        try:
            selection = Selection(**given)
        except ValueError as error:
            raise click.UsageError(text.printable(str(error))) from None
        return command(*arguments, selection=selection, **options)

    decorated: Callable[..., Any] = with_selection
    shortest = common.parsed_by(lambda given: min(map(parse_idle, given), default=None))
    idle = _repeatable("--idle", metavar="TIME", callback=shortest, help=idle_help)
    for option in reversed((*_OPTIONS, idle)):
        decorated = option(decorated)
    return decorated


def find(selection: Selection, snapshot: Snapshot) -> Resolution:
    """Resolves it, and tells of the processes that were left out for want of knowledge."""
    found = select(selection, snapshot)
    for doubt in found.doubts:
        common.print_err(f"{doubt}.")
    return found


def choose(selection: Selection, snapshot: Snapshot, verb: str, yes: bool) -> tuple[Process, ...]:
    """Shows whom the selectors found, and asks. Raises `Refused` unless the answer is yes.

    Put their ids in `Request.seen`, since a pid may be reused while the question is open.
    """
    chosen = _show(selection, snapshot)
    if not yes:
        _ask(verb, len(chosen))
    return chosen


def with_pids(
    request: Request, selection: Selection, given: common.Globals, verb: str, yes: bool
) -> Request:
    """If there are selectors, the request for exactly those whom they showed."""
    if not selection.has_selectors:
        if not request.pids:
            raise click.UsageError("Name a PID, or a selector such as --match or --all.")
        return request
    selection = replace(selection, pids=request.pids, tree=request.tree)
    chosen = choose(selection, given.monitor().snapshot(), verb, yes or request.dry_run)
    return request.for_exactly(process.id for process in chosen)


def with_first_pid(
    request: Request, selection: Selection, given: common.Globals, yes: bool, usage: str
) -> Request:
    """For an action on one process or tree. Selectors stand in for the first word of `usage`."""
    first, _, rest = usage.partition(" ")
    if len(request.pids) + selection.has_selectors != (2 if request.goal is Goal.SWAP else 1):
        raise click.UsageError(f"Give {usage}, or selectors and {rest}.")
    if not selection.has_selectors:
        return request
    snapshot = given.monitor().snapshot()
    others = tuple(each for each in snapshot.processes if not request.selection.covers(each))
    chosen = _show(replace(selection, tree=request.tree), replace(snapshot, processes=others))
    pids = {process.pid for process in chosen}
    tops = [each for each in chosen if not request.tree or pids.isdisjoint(each.ancestors)]
    if len(tops) > 1:
        raise Refused(
            f"{len(tops)} processes match, and a {request.goal} takes one as {first}. "
            "Narrow the selection, or name a pid"
        )
    if not (yes or request.dry_run):
        _ask("swap out" if request.goal is Goal.SWAP else request.goal, len(chosen))
    return replace(request, pids=(tops[0].pid, *request.pids), seen=(tops[0].id,))


def _show(selection: Selection, snapshot: Snapshot) -> tuple[Process, ...]:
    for warning in snapshot.warnings:  # what could not be seen could not be selected either
        common.print_err(warning)
    chosen = find(selection, snapshot).selected
    if not chosen:
        raise NothingMatches
    for process in chosen:
        common.print_err(_describe(process))
    return chosen


def _ask(verb: str, count: int) -> None:
    whom = "this process" if count == 1 else f"these {count} processes"
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise Refused(f"There is no terminal to ask on. To {verb} {whom}, add --yes")
    try:
        agreed = click.confirm(f"{verb.capitalize()} {whom}?", err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise Refused("Not confirmed, so nothing was touched")


def _describe(process: Process) -> str:
    activity, idle = process.activity, None
    if activity.gpu_percent:
        idle = f"busy on the GPU ({activity.gpu_percent}%)"
    elif activity.gpu_idle_seconds is not None:
        at_least = "≥" if activity.idle_is_lower_bound else ""
        idle = f"idle {at_least}{text.age(activity.gpu_idle_seconds)}"
    state = process.state or "state unknown"
    facts = (process.user, state, text.size(process.image_bytes), idle, process.title)
    return f"{process.pid:>8}  {', '.join(filter(None, facts))}: {shorten(process.command, 80)}"
