"""`ckpttui run` and `ckpttui env`, which give a program the helper from its start."""

import os
import shlex

import click

from ckpttui.cli import common
from ckpttui.cli.replace_process import CannotRun, replace_process
from ckpttui.errors import HelperUnavailable
from ckpttui.helper.library import boost_options, helper_variables, preload_environment
from ckpttui.helper.status import Option
from ckpttui.monitor.wiring import ledger_directory
from ckpttui.saved import io_uring


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@common.guard_option
@common.boost_option
@click.option(
    "--allow-io-uring",
    is_flag=True,
    help="Leave io_uring, sudo and other setuid programs usable. `save` may then refuse it.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@common.pass_globals
def run(
    given: common.Globals,
    guard: bool | None,
    boost: bool | None,
    allow_io_uring: bool,
    command: tuple[str, ...],
) -> None:
    """Start a program, and its children, with the helper.

    For hosts that forbid ptrace, for a start that `ckpttui share` must not miss, and for a program
    that is to be saved. ckpttui becomes the program, so its pid, signals and exit status are the
    program's own.

    \b
    Example:
      ckpttui run -- python train.py
    """
    options, environment = helper_options(given, guard, boost), dict(os.environ)
    try:
        environment = preload_environment(options, ledger_directory()) if options else environment
    except HelperUnavailable as error:
        common.print_err(f"ckpttui: running without the guard and boost: {error}")
    try:
        if not allow_io_uring:
            io_uring.make_unavailable()
    except OSError as error:
        common.print_err(f"ckpttui: io_uring stays available, so `save` may refuse it: {error}")
    try:
        replace_process(command, environment)
    except CannotRun as error:
        common.print_err(f"ckpttui: {error}")
        raise SystemExit(error.exit_code) from None


@click.command()
@common.guard_option
@common.boost_option
@common.json_option
@common.pass_globals
def env(given: common.Globals, guard: bool | None, boost: bool | None, as_json: bool) -> None:
    """Print the variables that start CUDA processes with the helper.

    A running `ckpttui share` then always sees such a process before it takes any GPU memory.

    \b
    Examples:
      set -a; eval "$(ckpttui env)"; set +a    for this shell
      ckpttui env >/etc/ckpttui.env            for systemd's EnvironmentFile
    """
    variables = helper_variables(helper_options(given, guard, boost), ledger_directory())
    if as_json:
        return common.print_json(variables)
    for name, value in variables.items():
        common.print_out(f"{name}={shlex.quote(value)}")
    return None


def helper_options(given: common.Globals, guard: bool | None, boost: bool | None) -> Option:
    options = Option.NONE
    if given.config.guard if guard is None else guard:
        options |= Option.GUARD
    if given.config.boost if boost is None else boost:
        options |= boost_options()
    return options
