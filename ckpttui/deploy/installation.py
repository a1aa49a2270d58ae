"""Puts the sharer's service on a host, and takes it away again."""

import json
import os
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ckpttui.deploy import cdi, units
from ckpttui.errors import CkpttuiError, Refused
from ckpttui.helper import library
from ckpttui.helper.status import Option
from ckpttui.settings.config import system_path
from ckpttui.support import files

_UNITS = Path("/etc/systemd/system")
_CDI_SPEC = Path("/etc/cdi/ckpttui.json")
_DATA = Path("/var/lib/ckpttui")
_HELPER_DIRECTORY, _VARIABLES = _DATA / "helper", _DATA / "helper.env"
# A config that differs from this copy has been edited, and is never replaced or removed.
_CONFIG_AS_WRITTEN = _DATA / "config-as-written.toml"
_CONFIG_HEADER = """\
# The policy of this host, for the sharer, the screen and every command.
# A running sharer reads it again when it changes. See docs/sharing.md in ckpttui's manual.
"""
_PURPOSES = {
    units.SHARER: "the sharer's unit",
    units.WAKER: "wakes the sleepers if a stop finds the sharer down",
    units.LOADER: "loads saved processes at each boot",
}
_SHOW_LOG = "journalctl -u ckpttui-share"

Say = Callable[[str], None]


def require_root_and_systemd() -> None:
    if os.geteuid():
        raise Refused("This changes the host, so it needs root. Run it with sudo")
    if not os.path.isdir("/run/systemd/system"):
        raise Refused(
            "systemd does not run this host. Have its own service manager run `ckpttui share`"
        )


def config_text(general: Mapping[str, object], share: Mapping[str, object]) -> bytes:
    """JSON's strings, lists and truth values are TOML's too."""

    def lines(table: Mapping[str, object]) -> str:
        return "".join(f"{k} = {json.dumps(x, ensure_ascii=False)}\n" for k, x in table.items())

    return os.fsencode(f"{_CONFIG_HEADER}{lines(general)}\n[share]\n{lines(share)}")


def choose_config(asked_for: bytes | None) -> bytes | None:
    """What to write to the host's config, or `None` to keep the one that it has."""
    present = _content(system_path())
    if asked_for is None and present is None:
        if (_UNITS / units.SHARER).exists() and not _HELPER_DIRECTORY.exists():
            raise Refused(
                f"{_UNITS / units.SHARER} was installed by hand, and its options would be lost. "
                "Give them to this command too, or give --all"
            )
        return config_text({}, {"all": True})
    if asked_for in (None, present):
        return None
    if present not in (None, _content(_CONFIG_AS_WRITTEN)):
        raise Refused(
            f"{system_path()} has been edited, so these options would overwrite your changes. "
            "Put them in that file, and run this again without them"
        )
    return asked_for


def install(
    config: bytes | None, unit_texts: Mapping[str, str], options: Option, ledger: Path, say: Say
) -> None:
    """It can be repeated. A sharer that runs already is restarted, which wakes nobody."""

    def report(has_changed: bool, path: Path, purpose: str) -> None:
        say(f"{'Wrote' if has_changed else 'Kept '} {path}: {purpose}")

    def put(path: Path, data: bytes, purpose: str) -> None:
        report(files.publish(path, data), path, purpose)

    if config is not None:
        files.publish(_CONFIG_AS_WRITTEN, config)
        files.publish(system_path(), config)
    report(config is not None, system_path(), "which processes are shared, and how")
    helper = _HELPER_DIRECTORY / library.PATH.name
    report(library.copy_to(_HELPER_DIRECTORY), helper, "the helper, for containers and units")
    variables = library.helper_variables(options, ledger, helper)
    lines = "".join(f"{name}={value}\n" for name, value in variables.items())
    put(_VARIABLES, os.fsencode(lines), "an EnvironmentFile for your servers' units")
    spec = json.dumps(cdi.spec(_HELPER_DIRECTORY, options), indent=2) + "\n"
    put(_CDI_SPEC, spec.encode(), f"containers can take --device {cdi.KIND}={cdi.DEVICE}")
    for name, text in unit_texts.items():
        put(_UNITS / name, text.encode(), _PURPOSES[name])
    _systemctl("daemon-reload")
    _systemctl("enable", *(name for name in unit_texts if name != units.WAKER))
    was_running = _systemctl("show", "--property=MainPID", "--value", units.SHARER) != "0"
    try:
        _systemctl("restart", units.SHARER)
    except CkpttuiError:
        raise CkpttuiError(
            f"The service is installed, but its sharer has not started. See why with: {_SHOW_LOG}"
        ) from None
    started = "Restarted" if was_running else "Started"
    say(f"{started} {units.SHARER}, which also starts at boot. Its log: {_SHOW_LOG}")


def stop(say: Say) -> None:
    """The sharer wakes those of its sleepers that fit, and leaves a worker for the others."""
    for name in (each for each in _PURPOSES if (_UNITS / each).exists()):
        _systemctl("daemon-reload")
        _systemctl("disable", "--now", name)
        say(f"Stopped {name}")


def remove_files(say: Say) -> None:
    config, helper = system_path(), _HELPER_DIRECTORY / library.PATH.name
    is_edited = _content(config) not in (None, _content(_CONFIG_AS_WRITTEN))
    ours = [*(_UNITS / name for name in _PURPOSES), _CDI_SPEC, _VARIABLES, helper]
    ours += [] if is_edited else [config]
    present = [path for path in ours if os.path.lexists(path)]
    for path in present:
        path.unlink()
        say(f"Removed {path}")
    _CONFIG_AS_WRITTEN.unlink(missing_ok=True)
    for directory in (_HELPER_DIRECTORY, _DATA, _CDI_SPEC.parent):
        with suppress(OSError):  # it holds somebody else's files too
            directory.rmdir()
    _systemctl("daemon-reload")
    if is_edited:
        say(f"Kept {config}, since it has your own changes")
    if _CDI_SPEC in present:
        say(f"Take {cdi.KIND}={cdi.DEVICE} out of your containers before they next start")
    if not present:
        say("The service is not installed")


def _systemctl(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise CkpttuiError(f"`systemctl {' '.join(arguments)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
