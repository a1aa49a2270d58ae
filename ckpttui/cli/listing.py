"""`ckpttui list`."""

import click

from ckpttui import schema
from ckpttui.cli import common, selecting
from ckpttui.model import Selection
from ckpttui.monitor.selecting import select
from ckpttui.room import obstacles
from ckpttui.settings.columns import COLUMNS
from ckpttui.support import text
from ckpttui.tui import advice

_SHOWN = "pid user state gpu gpu_mem idle rss_anon fds vmas service container title frozen command"


@click.command("list")
@common.json_option
@common.driver_option
@selecting.selector_options
@common.pass_globals
def list_command(options: common.Globals, selection: Selection, as_json: bool) -> None:
    """List the CUDA processes, frozen ones included.

    \b
    Example:
      ckpttui list --json | jq '.processes[] | select(.state == "checkpointed") | .pid'
    """
    monitor = options.monitor()
    snapshot = monitor.snapshot()
    warnings = [common.SIMULATED] if snapshot.simulated else []
    warnings += snapshot.warnings
    warnings += [f"{death.message}." for death in monitor.deaths()]
    processes = snapshot.processes
    if selection.has_selectors:
        found = select(selection, snapshot)
        processes = found.selected
        warnings += [f"{doubt}." for doubt in found.doubts]
    if as_json:
        common.print_json(
            {
                "schema": schema.SCHEMA,
                "simulated": snapshot.simulated,
                "driver_version": snapshot.driver_version,
                "gpus": [schema.gpu_json(gpu) for gpu in snapshot.gpus],
                "processes": [schema.process_info(each, snapshot) for each in processes],
                "warnings": warnings,
            }
        )
        return
    for gpu in snapshot.gpus:
        used = f"{text.size(gpu.used_bytes)} of {text.size(gpu.total_bytes)} used"
        used = "uses host memory" if gpu.unified else used
        common.print_out(f"GPU {gpu.index}  {gpu.name}  {used}  {gpu.link}  {gpu.uuid}")
    columns = [COLUMNS[name] for name in _SHOWN.split()]
    columns = [c for c in columns if any(c.cell(each, snapshot) for each in processes)]
    rows = [[column.cell(each, snapshot) for column in columns] for each in processes]
    if rows:
        figures = [index for index, column in enumerate(columns) if column.amount]
        common.print_table([[column.title for column in columns], *rows], figures)
    elif snapshot.processes:
        warnings.append("No CUDA process matches. `ckpttui list` shows them all.")
    elif snapshot.gpus and not snapshot.warnings:
        warnings.append("No CUDA process is running. Start one, or try `ckpttui --demo`.")
    problems = [f"{each.pid}: {each.problem}." for each in processes if each.problem]
    reasons = ((each.pid, obstacles.why_waiting(each, snapshot)) for each in processes)
    problems += [f"{pid} waits. {reason}." for pid, reason in reasons if reason]
    for process in (each for each in processes if advice.waits_for_thaw(each, snapshot)):
        if move := advice.move_elsewhere(process, snapshot):
            command = f"ckpttui thaw {process.pid} --device-map {'='.join(move.device_map[0])}"
            problems.append(f"{process.pid}: {move.why}. To thaw it there: {command}")
    for warning in warnings + problems:
        common.print_err(warning)
