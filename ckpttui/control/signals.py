"""Sends a signal to a process, and never to a later owner of its pid."""

import os
import signal

from ckpttui.errors import CkpttuiError, ProcessGone
from ckpttui.host import procfs
from ckpttui.model import ProcessId


def send_signal(process: ProcessId, number: signal.Signals) -> None:
    try:
        # The open directory serves as a pidfd.
        directory = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not procfs.is_alive(process):
                raise ProcessLookupError
            signal.pidfd_send_signal(directory, number)
        finally:
            os.close(directory)
    except PermissionError:
        raise CkpttuiError(f"{process.pid} is another user's. Run ckpttui with sudo") from None
    except (FileNotFoundError, ProcessLookupError):
        raise ProcessGone(f"{process.pid} has exited") from None
    except OSError as error:
        raise CkpttuiError(f"No signal was sent to {process.pid}: {error.strerror}") from None
