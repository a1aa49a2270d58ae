"""Describes a read of /proc that failed although the process may still exist."""

import errno

from ckpttui.errors import how_to_get_permission
from ckpttui.host.deadline import Overdue
from ckpttui.model import ReadFailure

_REMEDIES = {
    errno.EMFILE: "Raise the limit with `ulimit -n`",
    errno.ENFILE: "Close some programs, or raise fs.file-max",
    errno.ENOMEM: "Free some memory",
    errno.EAGAIN: "Raise the limit with `ulimit -u`",
}


def read_failure_from(pid: int | None, error: OSError) -> ReadFailure:
    if isinstance(error, Overdue):
        return ReadFailure(pid, "/proc is slow to answer", "Try again", slow=True)
    remedy = _REMEDIES.get(error.errno or 0, "Try again, and look at `dmesg`")
    remedy = how_to_get_permission() if isinstance(error, PermissionError) else remedy
    return ReadFailure(pid, error.strerror or repr(error), remedy)
