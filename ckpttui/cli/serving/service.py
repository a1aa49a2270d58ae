"""`ckpttui service`."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import ckpttui
from ckpttui.cli import common
from ckpttui.cli.preload import helper_options
from ckpttui.cli.serving.share import share
from ckpttui.deploy import installation, units
from ckpttui.errors import BadSettings, CkpttuiError, Refused
from ckpttui.helper import library
from ckpttui.host.system import operator_name
from ckpttui.model import Route
from ckpttui.model.selection import REPEATABLE
from ckpttui.monitor.wiring import SIMULATION_VARIABLE, ledger_directory
from ckpttui.saved import directory, manifest
from ckpttui.settings import config
from ckpttui.share.activation import still_asleep, wake_stranded
from ckpttui.support import paths

_SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Every ckpttui on the host must agree on these.
_CARRIED_VARIABLES = ("CKPTTUI_LEDGER_DIR", SIMULATION_VARIABLE)
_PACKAGE = Path(ckpttui.__file__).parent


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--install", is_flag=True, help="Set sharing up on this host, and start it.")
@click.option("--uninstall", is_flag=True, help="Wake the sleepers, and take it all away.")
@click.option("--stopped", is_flag=True, hidden=True)  # systemd runs this after a stop
@click.option(
    "--load",
    "loads",
    metavar="DIR",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="With --install: load this saved process at each boot, asleep. Repeatable.",
)
@click.argument("arguments", metavar="[OPTIONS OF SHARE]", nargs=-1, type=click.UNPROCESSED)
@common.pass_globals
def service(
    options: common.Globals,
    install: bool,
    uninstall: bool,
    stopped: bool,
    loads: tuple[Path, ...],
    arguments: tuple[str, ...],
) -> None:
    """Keep `ckpttui share` running, as a systemd service.

    --install puts the options that you give in /etc/ckpttui.toml, and shares every CUDA process if
    you give no selector. Repeat it after an upgrade. Stopping the service wakes the sleepers, and
    restarting it does not. With neither flag, this only prints the unit.

    \b
    Examples:
      sudo ckpttui service --install
      sudo ckpttui service --install --match ipykernel --idle 30m
    """
    if options.demo or options.readonly or options.guard is False:
        raise click.UsageError("A service cannot run with --demo, --readonly or --no-guard")
    if stopped:
        return _after_stop(options)
    if loads and not install:
        raise click.UsageError("--load takes a unit of its own, so it needs --install")
    if uninstall:
        if install or arguments:
            raise click.UsageError("--uninstall takes no other options")
        return _uninstall(options)
    with share.make_context("ckpttui share", list(arguments)) as parsed:
        if parsed.params["pids"] or parsed.params["dry_run"] or parsed.params["keep_asleep"]:
            raise click.UsageError(
                "A service takes no pids, --dry-run or --keep-asleep. Use selectors, and restart "
                "the service to keep its sleepers asleep"
            )
    if not sys.executable.isprintable() or set(sys.executable) & set("\"'\\$"):
        raise Refused(
            f"systemd cannot run {sys.executable}. Install ckpttui under a path without quotes, "
            "backslashes or $"
        )
    return _install(options, parsed.params, loads) if install else _print_unit(options, arguments)


def _print_unit(options: common.Globals, arguments: tuple[str, ...]) -> None:
    # The unit runs as root, so it has to name even the file that is this user's default.
    default = config.default_path()
    file = options.config_path or (default if os.path.exists(default) else None)
    words = [f"--{'' if x else 'no-'}{name}" for name, x in _switches(options).items()]
    command, environment = _command(options, file, *words, "share", *arguments), _environment()
    _try_out([*command, "--dry-run"], environment)
    _warn_if_not_roots([Path(sys.prefix), _PACKAGE, *filter(None, [file])])
    for line in units.sharer(command, environment).splitlines():
        common.print_out(line)


def _install(options: common.Globals, given: dict[str, Any], loads: tuple[Path, ...]) -> None:
    installation.require_root_and_systemd()
    library.require()
    for name in map(str, loads):
        with directory.trusted(name) as opened:
            manifest.read(opened, name)
    path, environment = config.system_path(), _environment()
    text = installation.choose_config(_config_asked_for(options, given))
    with tempfile.NamedTemporaryFile(suffix=".toml") as draft:
        draft.write(text or b"")
        draft.flush()
        options.config_path = options.config_path or (path if text is None else Path(draft.name))
        _try_out(_command(options, options.config_path, "share", "--dry-run"), environment)
        helper = helper_options(options, None, None)
    _warn_if_not_roots([Path(sys.prefix), _PACKAGE, *filter(Path.exists, [path])])
    unit_texts = {units.SHARER: units.sharer(_command(options, path, "share"), environment)}
    after_stop = _command(options, path, "service", "--stopped")
    unit_texts[units.WAKER] = units.waker(after_stop, environment)
    if loads:
        words = ["load", *(str(each.absolute()) for each in loads), "--wake"]
        unit_texts[units.LOADER] = units.loader(_command(options, path, *words), environment)
    installation.install(text, unit_texts, helper, ledger_directory(), common.print_out)
    if (own := config.default_path()) != path:
        common.print_err(
            f"warning: Root's own commands follow the [share] in {own}, and the service does not. "
            f"Move that table to {path}"
        )


def _after_stop(options: common.Globals) -> None:
    """A sharer that had crashed, or was still starting, has woken nobody."""
    with suppress(BadSettings):
        if options.read_config().share.keep_asleep:
            return
    wake_stranded(options.host, options.route, operator_name())


def _uninstall(options: common.Globals) -> None:
    installation.require_root_and_systemd()
    options.require_writable()
    installation.stop(common.print_out)
    wake_stranded(options.host, options.route)
    waiting = still_asleep(options.host, options.route)
    installation.remove_files(common.print_out)
    for process in waiting:
        common.print_out(f"{process.label} is not awake yet. It is thawed as soon as it fits")
    if paths.state_directory().exists():
        common.print_out(f"Root's history and usage figures stay in {paths.state_directory()}")


def _config_asked_for(options: common.Globals, given: dict[str, Any]) -> bytes | None:
    """The options of `share` have the names of the config's keys."""
    table = {name: x for name, x in given.items() if x not in (None, ())}
    table = {name: x for name, x in table.items() if x or name in ("park", "notice")}
    table |= {x: f"{table[x]:.15g}s" for x in ("idle", "turn", "quiet") if x in table}
    if options.config_path:
        if table or _switches(options):
            raise click.UsageError("Give --install either --config or options of share, not both")
        options.read_config()
        return options.config_path.read_bytes()
    if not (table or _switches(options)):
        return None
    has_selector = table.keys() & set(REPEATABLE) - {"exclude"}
    table |= {} if has_selector else {"all": True}
    return installation.config_text(_switches(options), table)


def _switches(options: common.Globals) -> dict[str, bool]:
    given = {"guard": options.guard, "boost": options.boost}
    return {name: value for name, value in given.items() if value is not None}


def _command(options: common.Globals, file: Path | None, *rest: str) -> list[str]:
    words = ["--config", str(file.absolute())] if file else []
    route = [] if options.route is Route.AUTO else ["--driver", options.route.value]
    return [sys.executable, "-m", "ckpttui", *words, *route, *rest]


def _environment() -> dict[str, str]:
    found = {x: os.path.abspath(os.environ[x]) for x in _CARRIED_VARIABLES if os.environ.get(x)}
    # Root's Python does not see a user's own site-packages, or a checkout that is not installed.
    where = [sys.executable, "-I", "-c", "import ckpttui; print(ckpttui.__path__[0], end='')"]
    if os.fsdecode(subprocess.run(where, capture_output=True).stdout) != str(_PACKAGE):
        found["PYTHONPATH"] = str(_PACKAGE.parent)
    return found


def _try_out(command: list[str], environment: dict[str, str]) -> None:
    """Runs the unit's command as systemd would, so that a mistake shows now."""
    surroundings = environment | {"PATH": _SYSTEMD_PATH}
    done = subprocess.run(command, capture_output=True, env=surroundings, cwd="/")
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = last_line.removeprefix("Error: ").removeprefix("ckpttui: ")
        kind = BadSettings if done.returncode == common.USAGE else CkpttuiError
        raise kind(f"The service would not start. {reason}")
    for line in done.stderr.decode(errors="replace").split("\n"):
        if line.startswith("warning: "):
            common.print_err(line)


def _warn_if_not_roots(files: list[Path]) -> None:
    for path in (each for each in files if each.stat().st_uid != 0):
        return common.print_err(
            f"warning: The unit runs as root, but {path} is not root's. Its owner could then run "
            "anything as root. On a shared host, install ckpttui and its config as root"
        )
    return None
