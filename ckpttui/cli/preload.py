"""`ckpttui run`."""

import os
import signal

import click

from ckpttui.boost.library import preload_environment
from ckpttui.cli import common
from ckpttui.errors import BoostUnavailable
from ckpttui.wiring import open_host

_CANNOT_RUN, _NOT_FOUND = 126, 127  # as a shell has them


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Start a program, and its children, with boost in place.

    For hosts that forbid ptrace. ckpttui becomes the program, so its pid, signals and exit
    status are the program's own.

    \b
    Example:
      ckpttui run -- python train.py
    """
    try:
        environment = preload_environment(open_host().nvml.driver_version())
    except BoostUnavailable as error:
        common.tell(f"ckpttui: running without boost: {error}")
        environment = dict(os.environ)
    # Python ignores these two, and that would outlast the exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        common.tell(f"ckpttui: cannot run {command[0]!r}: {reason}. Check its name and mode")
        raise SystemExit(
            _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
        ) from None
