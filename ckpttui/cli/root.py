"""`ckpttui` itself: the options before a command, and the TUI when there is none."""

import importlib
import os
from pathlib import Path
from typing import Any

import click

from ckpttui import __version__
from ckpttui.cli import common
from ckpttui.cli.streams import Streams
from ckpttui.errors import BadSettings, CkpttuiError, Refused

_MODULES = {
    "list": "listing",
    **dict.fromkeys(("freeze", "thaw", "swap", "lock", "checkpoint", "restore"), "actions"),
    **dict.fromkeys(("unlock", "prepare", "release"), "actions"),
    **dict.fromkeys(("save", "load"), "saved"),
    "run": "preload",
    "image": "image",
    **dict.fromkeys(("history", "export", "replay"), "history"),
    "doctor": "doctor",
    "bench": "bench",
    "metrics": "metrics",
    "tour": "tour",
    "completion": "completion",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"ckpttui.cli.{_MODULES[cmd_name]}")
        commands = (each for each in vars(module).values() if isinstance(each, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CkpttuiError as error:
            common.tell(f"ckpttui: {error}")
            if isinstance(error, Refused):
                ctx.exit(common.REFUSED)
            ctx.exit(common.USAGE if isinstance(error, BadSettings) else common.FAILED)
        except OSError as error:
            where = f": {error.filename}" if error.filename else ""
            common.tell(f"ckpttui: {error.strerror or error}{where}")
            ctx.exit(common.FAILED)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option("--demo", is_flag=True, help="Use stand-in processes on a simulated GPU.")
@click.option("--readonly", is_flag=True, help="Remove every action.")
@common.guard_option
@common.boost_option
@common.driver_option
@click.option("--theme", metavar="NAME", help="dark, light, colorblind, projector, or your own.")
@click.option("--ascii", "ascii_only", is_flag=True, help="Draw with ASCII characters only.")
@click.option("--config", type=click.Path(path_type=Path), help="Read this config file.")
@click.version_option(__version__, "--version", message="ckpttui %(version)s")
@click.pass_context
def root(
    context: click.Context,
    demo: bool,
    readonly: bool,
    guard: bool | None,
    boost: bool | None,
    theme: str | None,
    ascii_only: bool,
    config: Path | None,
) -> None:
    """See CUDA processes, freeze one to free its GPU, and thaw it later.

    With no command, opens the terminal UI.

    \b
    Examples:
      ckpttui --demo                       try it, with no GPU
      ckpttui freeze 4121 --note "lent"    move a process's GPU state to host memory
      ckpttui thaw 4121 --wait             bring it back once there is room
      ckpttui swap 4121 5310               trade one process for another
      ckpttui history last                 see where the last transfer's time went

    \b
    In place of NVIDIA's cuda-checkpoint:
      ckpttui --get-state | --get-restore-tid | --toggle  --pid PID
      ckpttui --action lock|checkpoint|restore|unlock  --pid PID
              [--timeout MS] [--device-map OLD=NEW,...] [--wait] [--force]
      ckpttui --launch-job COMMAND...

    Exit codes: 0 done, 1 failed, 2 usage, 3 refused by a check with nothing touched.
    """
    options = context.ensure_object(common.Globals)
    options.readonly, options.config_path = readonly, config
    options.guard, options.boost = guard, boost
    options.theme, options.command = theme, context.invoked_subcommand
    Streams.ascii |= ascii_only
    if context.invoked_subcommand is None:
        from ckpttui.cli.screen import check_terminal

        check_terminal(options)
    if demo:
        from ckpttui.demo import fleet
        from ckpttui.monitor.wiring import SIMULATION_VARIABLE

        os.environ[SIMULATION_VARIABLE] = str(context.with_resource(fleet.demo()).directory)
    if context.invoked_subcommand is None:
        from ckpttui.cli.screen import open_monitor

        open_monitor(options)
