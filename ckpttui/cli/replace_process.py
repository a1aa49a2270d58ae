"""Replaces ckpttui with another program, which keeps its pid and its streams."""

import os
import signal
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ckpttui.errors import CkpttuiError


class CannotRun(CkpttuiError):
    def __init__(self, program: str, cause: Exception) -> None:
        reason = getattr(cause, "strerror", cause)
        super().__init__(f"cannot run {program!r}: {reason}. Check its name and mode")
        self.exit_code = 127 if isinstance(cause, FileNotFoundError) else 126  # as a shell has them


def replace_process(
    command: Sequence[str], environment: Mapping[str, str] = os.environ
) -> NoReturn:
    # Python ignores these two, and that would outlast the exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        raise CannotRun(command[0], error) from None
