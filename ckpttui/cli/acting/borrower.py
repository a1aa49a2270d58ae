"""The command that `lend` runs.

Its process is made before the freeze and held back until after it. So the worker knows from the
start whose end to wait for, at whatever moment `lend` itself is killed.
"""

import errno
import os
import resource
import shutil
import signal
from contextlib import suppress
from typing import NoReturn

from ckpttui.cli import common
from ckpttui.cli.replace_process import CannotRun, replace_process
from ckpttui.host import procfs
from ckpttui.support.py310 import Self

_FROM_KEYS = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (*_FROM_KEYS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Borrower:
    def __init__(self, command: list[str]) -> None:
        """Raises `CannotRun`, so that nothing is frozen for a mistyped name."""
        program = command[0]
        if not shutil.which(program):
            code = errno.EACCES if "/" in program and os.path.exists(program) else errno.ENOENT
            raise CannotRun(program, OSError(code, os.strerror(code)))
        theirs, ours = os.pipe()
        if not (pid := os.fork()):
            os.close(ours)
            _become_when_told(command, theirs)
        os.close(theirs)
        self._go_ahead = os.fdopen(ours, "wb", buffering=0)
        self.id = procfs.identify(pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._go_ahead.close()

    def run(self, start: bool) -> int:
        """Returns its exit code, or minus the signal that ended it."""
        heeded = (each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN)
        earlier = {number: signal.signal(number, self._pass_on) for number in heeded}
        with suppress(BrokenPipeError), self._go_ahead:
            self._go_ahead.write(b"!" if start else b"")
        # It stays a zombie for now, so that no signal is passed on to a later owner of its pid.
        os.waitid(os.P_PID, self.id.pid, os.WEXITED | os.WNOWAIT)
        for number, handler in earlier.items():
            signal.signal(number, handler)
        return os.waitstatus_to_exitcode(os.waitpid(self.id.pid, 0)[1])

    def _pass_on(self, number: int, _frame: object) -> None:
        # The terminal has sent these to the command as well.
        if not (number in _FROM_KEYS and _in_the_foreground()):
            with suppress(PermissionError):  # it has become another user's, as sudo does
                os.kill(self.id.pid, number)


def exit_like(status: int, if_it_succeeded: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours could overwrite the command's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        status = 128 - status  # a container's first process outlives its own signal
    raise SystemExit(status or if_it_succeeded)


def _become_when_told(command: list[str], go_ahead: int) -> NoReturn:
    code = common.FAILED
    try:
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if os.read(go_ahead, 1):
            replace_process(command)
    except CannotRun as error:
        common.print_err(f"ckpttui: {error}")
        code = error.exit_code
    finally:
        os._exit(code)


def _in_the_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
