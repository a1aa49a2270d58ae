"""Sends a signal to a process, and never to a later owner of its pid."""

import os
import signal

from ckpttui.errors import CkpttuiError, ProcessGone, how_to_get_permission
from ckpttui.host import procfs
from ckpttui.model import ProcessId

_SYS_PIDFD_SEND_SIGNAL = 424  # on x86-64 and on Arm


def send_signal(process: ProcessId, number: signal.Signals) -> None:
    try:
        # The open directory serves as a pidfd.
        directory = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not procfs.is_alive(process):
                raise ProcessLookupError
            _pidfd_send_signal(directory, number)
        finally:
            os.close(directory)
    except PermissionError:
        remedy = how_to_get_permission("CAP_KILL")
        raise CkpttuiError(f"{process.pid} is another user's. {remedy}") from None
    except (FileNotFoundError, ProcessLookupError):
        raise ProcessGone(f"{process.pid} has exited") from None
    except OSError as error:
        raise CkpttuiError(f"No signal was sent to {process.pid}: {error.strerror}") from None


def _pidfd_send_signal(pidfd: int, number: int) -> None:
    """conda's Python is built without `signal.pidfd_send_signal`."""
    import ctypes

    arguments = map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))
    if ctypes.CDLL(None, use_errno=True).syscall(*arguments) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
