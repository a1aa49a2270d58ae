"""Starts and stops a sharer that outlives the screen. It is an ordinary `ckpttui share`."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ckpttui.control.signals import send_signal
from ckpttui.errors import Failed, Refused
from ckpttui.host import procfs
from ckpttui.model import Selection
from ckpttui.model.sharers import SharerInfo
from ckpttui.share.report import flags
from ckpttui.support.spawn import python_module
from ckpttui.support.text import written_duration

READY = "ready"  # the line with which a sharer tells its launcher that it runs
_POLL_INTERVAL = 0.1


class Start(NamedTuple):
    selection: Selection
    idle: float
    turn: float

    @property
    def arguments(self) -> list[str]:
        times = (f"--{x}={written_duration(getattr(self, x))}" for x in ("idle", "turn"))
        return [*flags(self.selection), *times]


class Launcher(NamedTuple):
    options: Sequence[str] = ()  # those before the command, such as --config
    # For the demo. It gets a function that kills the new sharer, and returns a line for the user.
    after_start: Callable[[Start, Callable[[], None]], str | None] = lambda *_: None

    def preview(self, start: Start) -> list[str]:
        """What its dry run says, the warnings first. Raises `Refused` if it would not start."""
        with self._run("--dry-run", start) as dry_run:
            said, errors = dry_run.communicate()
        if dry_run.returncode:
            raise Refused(_cause(errors))
        warnings = (each for each in errors.splitlines() if not each.startswith("SIMULATED"))
        return [*warnings, *said.splitlines()]

    def start(self, start: Start) -> list[str]:
        """Returns what to tell the user, once it runs. Raises `Failed`."""
        sharer = self._run("--launched", start)
        assert sharer.stdout and sharer.stderr
        with sharer.stdout, sharer.stderr:
            errors = sharer.stderr.read()  # once it runs, it lets go of both streams
            is_ready = sharer.stdout.readline().strip() == READY
        threading.Thread(target=sharer.wait, daemon=True).start()
        if not is_ready:
            raise Failed(f"No sharer was started. {_cause(errors)}")
        more = self.after_start(start, sharer.kill)
        return [f"Sharer {sharer.pid} runs, and goes on when you quit", *filter(None, [more])]

    def _run(self, flag: str, start: Start) -> "subprocess.Popen[str]":
        # A sharer that is stopped from the screen has no successor to leave its sleepers to.
        words = (*self.options, "share", flag, "--no-keep-asleep", *start.arguments)
        return subprocess.Popen(
            python_module("ckpttui.__main__", *words),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            cwd="/",
            start_new_session=True,
        )


def why_not_stop(sharer: SharerInfo) -> str | None:
    if os.geteuid() not in (0, sharer.uid):
        return f"It is {sharer.user}'s. Run with sudo to stop it"
    if not sharer.settings:
        return f"It is an older ckpttui, which may wake nobody. To stop it: kill {sharer.id.pid}"
    if sharer.settings.is_service:
        return "It is a service, which systemd would start again. Use systemctl to stop it"
    if sharer.settings.keep_asleep:
        return "It has keep_asleep, so it would wake nobody. Stop it where it was started"
    return None


def stop(sharer: SharerInfo) -> None:
    """Returns when it has seen to its sleepers, and ended. Raises `CkpttuiError`."""
    if why := why_not_stop(sharer):
        raise Refused(why)
    send_signal(sharer.id, signal.SIGTERM)
    if sharer.is_stopped:
        send_signal(sharer.id, signal.SIGCONT)
    while procfs.is_alive(sharer.id):
        time.sleep(_POLL_INTERVAL)


def _cause(errors: str) -> str:
    last_line = errors.strip().rpartition("\n")[2] or "It ended without a word"
    return last_line.removeprefix("Error: ").removeprefix("ckpttui: ")
