"""`ckpttui service`."""

import os
import subprocess
import sys
from pathlib import Path

import click

import ckpttui
from ckpttui.cli import common
from ckpttui.cli.serving.share import share
from ckpttui.errors import BadSettings, CkpttuiError, Refused
from ckpttui.model import Route
from ckpttui.monitor.wiring import SIMULATION_VARIABLE
from ckpttui.support import paths

_UNIT = """\
# Made by `ckpttui service`, for /etc/systemd/system/ckpttui-share.service.
[Unit]
Description=Share GPUs: freeze idle CUDA processes, and thaw them when they have work
After=nvidia-persistenced.service
StartLimitIntervalSec=0

[Service]
{environment}ExecStart={command}
SyslogIdentifier=ckpttui
# A freeze or a thaw runs in a process of its own, which must never be killed half-way.
KillMode=process
OOMPolicy=continue
OOMScoreAdjust=-500
TimeoutStopSec=10min
# Nobody wakes the sleepers while this is down, so it is started again whatever ended it.
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target"""
_SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Every ckpttui on the host must agree on these.
_CARRIED_VARIABLES = ("CKPTTUI_LEDGER_DIR", SIMULATION_VARIABLE)
_PACKAGE = Path(ckpttui.__file__).parent


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", metavar="[OPTIONS OF SHARE]", nargs=-1, type=click.UNPROCESSED)
@common.pass_globals
def service(options: common.Globals, arguments: tuple[str, ...]) -> None:
    """Print a systemd unit that runs `ckpttui share`.

    The unit names this installation and your config file, and passes on the options that you give
    here. Restarting it wakes no sleeper. Nothing is installed or started.

    \b
    Example:
      ckpttui service --match ipykernel | sudo tee /etc/systemd/system/ckpttui-share.service
    """
    if options.demo or options.readonly or options.guard is False:
        raise click.UsageError("A service cannot run with --demo, --readonly or --no-guard")
    with share.make_context("ckpttui share", list(arguments)) as parsed:
        if parsed.params["pids"] or parsed.params["dry_run"]:
            raise click.UsageError("A service takes no pids and no --dry-run. Use selectors")
    if not sys.executable.isprintable() or set(sys.executable) & set("\"'\\$"):
        raise Refused(
            f"systemd cannot run {sys.executable}. Install ckpttui under a path without quotes, "
            "backslashes or $"
        )
    environment = _environment()
    command = [sys.executable, "-m", "ckpttui", *_global_options(options), "share", "--keep-asleep"]
    _try_out([*command, "--dry-run", *arguments], environment)
    _warn_if_not_roots([Path(sys.prefix), _PACKAGE, *filter(None, [_config_file(options)])])
    words = (_quoted(word.replace("$", "$$")) for word in (*command, *arguments))
    lines = (f"Environment={_quoted(f'{name}={value}')}\n" for name, value in environment.items())
    for line in _UNIT.format(environment="".join(lines), command=" ".join(words)).split("\n"):
        common.print_out(line)


def _config_file(options: common.Globals) -> Path | None:
    """The unit runs as root, so it has to name even the file that is this user's default."""
    default = paths.config_directory() / "config.toml"
    chosen = options.config_path or (default if os.path.exists(default) else None)
    return chosen.absolute() if chosen else None


def _global_options(options: common.Globals) -> list[str]:
    words = ["--config", str(config)] if (config := _config_file(options)) else []
    if options.guard:
        words.append("--guard")
    if options.boost is not None:
        words.append("--boost" if options.boost else "--no-boost")
    return words if options.route is Route.AUTO else [*words, "--driver", options.route.value]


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


def _quoted(word: str) -> str:
    """One word of a unit file, in ASCII. systemd reads it back as exactly these bytes."""
    data = os.fsencode(word.replace("%", "%%"))
    text = "".join(chr(x) if 32 <= x < 127 and x not in b'"\\' else f"\\x{x:02x}" for x in data)
    plain = text and all(char.isalnum() or char in "/._-=:,+" for char in text)
    return text if plain else f'"{text}"'
