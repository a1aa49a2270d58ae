"""Describes a read of /proc that failed although the process may still exist."""

import errno
import os

from ckpttui.host.deadline import Overdue
from ckpttui.model import ReadFailure

_REMEDIES = {
    errno.EMFILE: "Raise the limit with `ulimit -n`",
    errno.ENFILE: "Close some programs, or raise fs.file-max",
    errno.ENOMEM: "Free some memory",
    errno.EAGAIN: "Raise the limit with `ulimit -u`",
}


def how_to_get_permission() -> str:
    """Root is refused where it lacks a capability, as it does in most containers."""
    if os.geteuid():
        return "Run with sudo"
    return "Run ckpttui with CAP_SYS_PTRACE and CAP_DAC_OVERRIDE, or outside the container"


def read_failure_from(pid: int | None, error: OSError) -> ReadFailure:
    if isinstance(error, Overdue):
        return ReadFailure(pid, "/proc is slow to answer", "Try again", slow=True)
    remedy = _REMEDIES.get(error.errno or 0, "Try again, and look at `dmesg`")
    remedy = how_to_get_permission() if isinstance(error, PermissionError) else remedy
    return ReadFailure(pid, error.strerror or repr(error), remedy)
