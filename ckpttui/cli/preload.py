"""`ckpttui run`."""

import os

import click

from ckpttui.cli import common
from ckpttui.cli.become import CannotRun, become
from ckpttui.errors import HelperUnavailable
from ckpttui.helper.library import boost_options, preload_environment
from ckpttui.helper.status import Option
from ckpttui.monitor.wiring import open_host


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@common.guard_option
@common.boost_option
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@common.pass_globals
def run(
    given: common.Globals, guard: bool | None, boost: bool | None, command: tuple[str, ...]
) -> None:
    """Start a program, and its children, with the guard and boost in place.

    For hosts that forbid ptrace. ckpttui becomes the program, so its pid, signals and exit
    status are the program's own.

    \b
    Example:
      ckpttui run -- python train.py
    """
    options = Option.NONE
    if given.config.guard if guard is None else guard:
        options |= Option.GUARD
    if given.config.boost if boost is None else boost:
        options |= boost_options(open_host().nvml.driver_version())
    environment = dict(os.environ)
    try:
        environment = preload_environment(options) if options else environment
    except HelperUnavailable as error:
        common.tell(f"ckpttui: running without the guard and boost: {error}")
    try:
        become(command, environment)
    except CannotRun as error:
        common.tell(f"ckpttui: {error}")
        raise SystemExit(error.exit_code) from None
