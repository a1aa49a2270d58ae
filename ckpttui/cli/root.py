"""`ckpttui` itself: the options before a command, and the TUI when there is none."""

import copy
import importlib
import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ckpttui import __version__
from ckpttui.cli import common
from ckpttui.cli.streams import Streams
from ckpttui.errors import BadSelection, BadSettings, CkpttuiError, Refused

_MODULES = {
    "list": "listing",
    **dict.fromkeys(("freeze", "park", "thaw", "swap", "lock", "checkpoint"), "acting.actions"),
    **dict.fromkeys(("restore", "unlock", "prepare", "release"), "acting.actions"),
    "lend": "acting.lend",
    "share": "serving.share",
    **dict.fromkeys(("set", "status"), "serving.steering"),
    "slurm": "serving.slurm",
    "service": "serving.service",
    "cdi": "serving.cdi",
    **dict.fromkeys(("save", "load"), "acting.saved"),
    "usage": "serving.usage",
    "log": "serving.log",
    **dict.fromkeys(("run", "env"), "preload"),
    "image": "investigating.image",
    **dict.fromkeys(("history", "export", "replay"), "investigating.history"),
    "doctor": "investigating.doctor",
    "bench": "investigating.bench",
    "metrics": "serving.metrics",
    "tour": "investigating.tour",
    "completion": "completion",
}
# Other tools' words for our commands. They are only suggested: a guess must not act on a process.
_MEANT = {
    **dict.fromkeys(("ls", "ps"), "ckpttui list"),
    **dict.fromkeys(("suspend", "pause", "stop"), "ckpttui freeze PID"),
    **dict.fromkeys(("resume", "unfreeze", "continue"), "ckpttui thaw PID"),
    **dict.fromkeys(("top", "tui", "monitor"), "ckpttui"),
    **{word: f"ckpttui --{word}" for word in ("demo", "help", "version")},
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"ckpttui.cli.{_MODULES[cmd_name]}")
        commands = (each for each in vars(module).values() if isinstance(each, click.Command))
        command = next(command for command in commands if command.name == cmd_name)
        _accept_global_options(command, self.params)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"There is no command {args[0]!r}. {_advice(args[0].lower())}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except CkpttuiError as error:
            common.print_err(f"ckpttui: {error}")
            if isinstance(error, BadSettings | BadSelection):
                ctx.exit(common.USAGE)
            ctx.exit(common.REFUSED if isinstance(error, Refused) else common.FAILED)
        except OSError as error:
            where = f": {error.filename}" if error.filename else ""
            common.print_err(f"ckpttui: {error.strerror or error}{where}")
            ctx.exit(common.FAILED)
        except KeyboardInterrupt:
            acted = ctx.ensure_object(common.Globals).may_have_acted
            common.print_err(
                "ckpttui: interrupted" + (". See `ckpttui list` for the states" if acted else "")
            )
            ctx.exit(common.FAILED)


def _advice(word: str) -> str:
    import difflib

    if word.isdecimal():
        return f"Did you mean `ckpttui freeze {word}` or `ckpttui thaw {word}`?"
    meant = {name: f"ckpttui {name}" for name in _MODULES} | _MEANT
    if close := difflib.get_close_matches(word, meant, n=1):
        return f"Did you mean `{meant[close[0]]}`?"
    return f"Choose from: {', '.join(_MODULES)}."


def _accept_global_options(command: click.Command, options: list[click.Parameter]) -> None:
    """Lets them follow the command too, unless it has an option of that name itself."""
    taken = {word for each in command.params for word in (each.name, *each.opts)}
    for option in options:
        if option.name != "version" and taken.isdisjoint((option.name, *option.opts)):
            late = copy.copy(option)
            assert isinstance(late, click.Option)
            late.hidden, late.is_eager, late.expose_value = True, True, False
            late.callback = option.callback or _take_late_option
            command.params.append(late)
    for subcommand in getattr(command, "commands", {}).values():
        _accept_global_options(subcommand, options)


def _take_late_option(context: click.Context, option: click.Parameter, value: object) -> None:
    assert option.name
    given = context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
    if given and not context.resilient_parsing:
        _set_global(context.find_root(), option.name, value)


def _set_global(context: click.Context, name: str, value: object) -> None:
    options = context.ensure_object(common.Globals)
    if name == "ascii_only":
        Streams.ascii |= bool(value)
    elif name != "demo":
        setattr(options, name, value)
    elif value and not options.demo:
        from ckpttui.demo import fleet
        from ckpttui.monitor.wiring import SIMULATION_VARIABLE

        options.demo = True
        simulation = context.with_resource(fleet.demo(for_sharing=options.command == "share"))
        os.environ[SIMULATION_VARIABLE] = str(simulation.directory)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option("--demo", is_flag=True, help="Use stand-in processes on a simulated GPU.")
@click.option("--readonly", is_flag=True, help="Only watch: allow no action on a process.")
@common.guard_option
@common.boost_option
@common.driver_option
@click.option("--theme", metavar="NAME", help="dark, light, colorblind, projector, or your own.")
@click.option("--ascii", "ascii_only", is_flag=True, help="Draw with ASCII characters only.")
@click.option(
    "--config", "config_path", type=click.Path(path_type=Path), help="Read this config file."
)
@click.version_option(__version__, "--version", message="ckpttui %(version)s")
@click.pass_context
def root(context: click.Context, /, demo: bool, **given: object) -> None:
    """See CUDA processes, freeze one to free its GPU, and thaw it later.

    With no command, opens the terminal UI.

    \b
    Examples:
      ckpttui --demo                       try it, with no GPU
      ckpttui freeze 4121 --note "lent"    move a process's GPU state to host memory
      ckpttui thaw 4121 --wait             bring it back once there is room
      ckpttui share --all --idle 10m       do both by itself, for every process
      ckpttui freeze --idle 1h --wake      free the GPU of the idle, until they have work
      ckpttui lend 4121 -- python eval.py  borrow a process's GPU for one command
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
    options.command = context.invoked_subcommand
    for name, value in given.items():
        _set_global(context, name, value)
    if context.invoked_subcommand is None:
        from ckpttui.cli.screen import check_terminal

        check_terminal(options)
    _set_global(context, "demo", demo)
    if context.invoked_subcommand is None:
        from ckpttui.cli.screen import open_monitor

        open_monitor(options)
