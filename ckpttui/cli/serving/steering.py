"""`ckpttui set` and `ckpttui status`."""

from typing import Any

import click
from msgspec import UNSET
from msgspec.structs import replace

from ckpttui import schema
from ckpttui.cli import common, selecting
from ckpttui.errors import Refused
from ckpttui.model import Override, Process, Selection, Snapshot
from ckpttui.model.terms import describe_terms
from ckpttui.settings.config import memory_cap, positive_seconds, whole_number
from ckpttui.share import overriding, report, summary
from ckpttui.support import text

_seconds = common.parsed_by(positive_seconds)
# The cap comes in a tuple, since `None` is both a lifted cap and an option that was not given.
_cap = common.parsed_by(lambda value: (memory_cap(value),))


@click.command("set")
@click.argument("pids", nargs=-1, type=common.PID)
@click.option("--exempt/--no-exempt", default=None, help="Never move it off the GPU.")
@click.option(
    "--priority",
    metavar="N",
    callback=common.parsed_by(whole_number),
    help="A higher one does not wait out a lower one's turn. 0 is the usual.",
)
@click.option("--max-memory", metavar="SIZE", callback=_cap, help="Its cap: 20GiB, or none.")
@click.option("--for", "seconds", metavar="TIME", callback=_seconds, help="Only for this long.")
@click.option("--reset", is_flag=True, help="Take the earlier overrides away.")
@selecting.sharing_selector_options
@selecting.yes_option
@common.json_option
@common.pass_globals
def set_command(
    options: common.Globals,
    /,
    pids: tuple[int, ...],
    selection: Selection,
    seconds: float | None,
    reset: bool,
    yes: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Override the sharer's rules for a process.

    An override lasts as long as the process, or --for a while. Under root's sharer an owner may
    give way, but only root may take more.

    \b
    Examples:
      sudo ckpttui set --title thesis.ipynb --exempt --for 12h
      ckpttui set 4121 --priority -1 --idle 2m
      ckpttui set 4121 --reset
    """
    (cap,) = given.pop("max_memory") or (UNSET,)
    given["idle"] = selection.idle
    wanted = Override("", max_memory=cap, **{k: v for k, v in given.items() if v is not None})
    selection = replace(selection, pids=pids, idle=None)
    if not (pids or selection.has_selectors):
        raise click.UsageError("Name a PID, or a selector such as --match or --title.")
    if not wanted.values and (seconds or not reset):
        raise click.UsageError(
            "Say what to set: --exempt, --priority, --idle or --max-memory. Or give only --reset."
        )
    options.require_writable()
    monitor = options.monitor()
    snapshot = monitor.snapshot()
    if selection.has_selectors:
        chosen = selecting.choose(selection, snapshot, "change the terms of", yes)
    else:
        chosen = tuple(_named(pid, snapshot) for pid in dict.fromkeys(pids))
    store = options.host.ledger.store
    lines = overriding.set_terms(chosen, wanted, seconds, reset, snapshot, store)
    if as_json:
        after, ids = monitor.snapshot(), {each.id for each in chosen}
        processes = [schema.process_info(x, after) for x in after.processes if x.id in ids]
        document = {"simulated": after.simulated, "processes": processes}
        return common.print_json({"schema": schema.SCHEMA} | document)
    for line in lines:
        common.print_out(f"{line}.")
    return None


def _named(pid: int, snapshot: Snapshot) -> Process:
    if process := snapshot.process(pid):
        return process
    raise Refused(f"There is no CUDA process {pid}. See `ckpttui list`")


@click.command()
@common.json_option
@common.pass_globals
def status(options: common.Globals, as_json: bool) -> None:
    """Say whether a sharer runs, and with which settings.

    It also shows the rules, the budget, and what applies to each process. It exits 1 if
    a sleeper has nobody to wake it.

    \b
    Example:
      ckpttui status --json | jq '.sharers[].rejected_config'
    """
    snapshot = options.monitor().snapshot()
    if snapshot.ledger_problem:
        raise click.ClickException(f"{text.printable(snapshot.ledger_problem)}.")
    troubles = [f"{what}. {remedy}" for what, remedy in report.troubles(snapshot)]
    if as_json:
        sharers = [
            schema.sharer_json(each, report.members(each, snapshot))
            | {"budget": summary.budget_of(each, snapshot)._asdict()}
            for each in snapshot.sharers
        ]
        document = {"simulated": snapshot.simulated, "sharers": sharers, "problems": troubles}
        common.print_json({"schema": schema.SCHEMA} | document)
    else:
        _print_status(snapshot)
        for trouble in troubles:
            common.print_out(trouble)
    raise click.exceptions.Exit(common.FAILED if troubles else common.DONE)


def _print_status(snapshot: Snapshot) -> None:
    if snapshot.simulated:
        common.print_err(common.SIMULATED)
    if not snapshot.sharers:
        common.print_out("No sharer runs. Start one with `ckpttui share`, or on the screen.")
    for sharer in snapshot.sharers:
        common.print_out(report.headline(sharer, snapshot))
        for label, words in report.details(sharer, summary.budget_of(sharer, snapshot)):
            common.print_out(f"  {label:<9} {words}")
        for process in report.members(sharer, snapshot):
            if (sharing := process.sharing) and sharing.terms:
                terms = "; ".join(describe_terms(sharing.terms, snapshot.uptime or 0))
                common.print_out(f"  {process.label}, {sharing.status}: {terms}")
