"""Keeps a sharer running in a DaemonSet's pod, as systemd does on a host.

Kubernetes sends the same signal for an update as for a removal, and kills every process of a
container whose first one ends. So this stays while a sharer's workers do, and starts a crashed
sharer again itself. In an update the new pod starts first and stands by. A sharer that has such a
successor leaves its sleepers to it, and any other wakes them.
"""

import ctypes
import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ckpttui.errors import CkpttuiError
from ckpttui.records.locks import try_lock
from ckpttui.support import paths
from ckpttui.support.spawn import python_module

_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS, _RESTART_SECONDS = 0.2, 2.0
_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGCHLD}


class Node:
    def __init__(self, directory: Path) -> None:
        """The directory is the node's, so the old pod and the new one lock the same files."""
        directory.mkdir(0o700, parents=True, exist_ok=True)
        self._on_duty, self._standing_by = (
            os.open(directory / name, os.O_RDONLY | os.O_CREAT, 0o600)
            for name in ("on-duty.lock", "standing-by.lock")
        )
        self._is_ending = False

    def run(self, ready_file: Path) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        fcntl.flock(self._standing_by, fcntl.LOCK_SH)
        # A config that cannot work must not replace a sharer that does.
        if not try_lock(self._on_duty):
            _say("Standing by until this node's other sharer ends")
            if os.waitpid(_start_sharer("--dry-run"), 0)[1]:
                sys.exit(1)
        ready_file.touch()
        while not try_lock(self._on_duty):
            self._pause(_POLL_SECONDS)
            if self._is_ending:
                return
        fcntl.flock(self._standing_by, fcntl.LOCK_UN)
        while not self._is_ending:
            self._run_sharer()
        if not self._has_successor():
            _wake_stranded()
        self._await_workers()

    def _run_sharer(self) -> None:
        sharer, was_told = _start_sharer(), False
        while sharer not in list(_ended_children()):
            if self._is_ending and not was_told:
                os.kill(sharer, signal.SIGUSR1 if self._has_successor() else signal.SIGTERM)
                was_told = True
            self._pause(None)
        if not was_told:
            _say("The sharer has ended. Starting it again")
            time.sleep(_RESTART_SECONDS)

    def _await_workers(self) -> None:
        """One may be waiting for room to thaw a sleeper. A successor takes that over."""
        while workers := psutil.Process().children():
            if self._has_successor() and not any(map(_is_moving_a_process, workers)):
                return
            self._pause(_POLL_SECONDS)
            list(_ended_children())

    def _has_successor(self) -> bool:
        is_alone = try_lock(self._standing_by)
        fcntl.flock(self._standing_by, fcntl.LOCK_UN)
        return not is_alone

    def _pause(self, seconds: float | None) -> None:
        got = signal.sigtimedwait(_SIGNALS, seconds) if seconds else signal.sigwaitinfo(_SIGNALS)
        self._is_ending |= got is not None and got.si_signo != signal.SIGCHLD


def _is_moving_a_process(worker: psutil.Process) -> bool:
    """A worker holds a lock on a process for as long as it takes steps on it."""
    with suppress(OSError):
        for fd in Path(f"/proc/{worker.pid}/fdinfo").iterdir():
            with suppress(OSError):
                if "FLOCK  ADVISORY  WRITE" in fd.read_text():
                    return True
    return False


def _wake_stranded() -> None:
    """A sharer that was starting, or had crashed, has woken nobody."""
    from ckpttui.model import Route
    from ckpttui.monitor.wiring import open_host
    from ckpttui.share.activation import wake_stranded

    try:
        wake_stranded(open_host(), Route.AUTO)
    except (CkpttuiError, OSError) as error:
        _say(str(error))


def _start_sharer(*arguments: str) -> int:
    command = python_module("ckpttui.__main__", "share", *arguments)
    return os.posix_spawn(command[0], command, os.environ, setsigmask=())


def _ended_children() -> Iterator[int]:
    with suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            yield pid


def _say(line: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {line}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    Node(paths.state_directory()).run(Path(sys.argv[1]))
