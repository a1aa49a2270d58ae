"""Makes sure that ckpttui itself has the file descriptors to finish what it begins."""

import os
import resource
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckpttui.control.parallel import MOST_AT_ONCE
from ckpttui.errors import Refused

# One step holds about ten for the service thread's pipes, while other threads read /proc.
_FOR_A_STEP = 16
_FOR_A_ROLLBACK = 16
# A member needs fds for its lock, its queue entry, and its status page and that page's mapping.
_FOR_A_MEMBER = 4


def raise_limit() -> None:
    with suppress(OSError, ValueError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def require(members: int) -> None:
    """Raises `Refused` unless enough are free for a transition of that many processes."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = len(os.listdir("/proc/self/fd"))
    steps_at_once = min(max(members, 1), MOST_AT_ONCE)
    needed += _FOR_A_STEP * steps_at_once + _FOR_A_ROLLBACK + _FOR_A_MEMBER * members
    if limit < needed:
        raise Refused(
            f"ckpttui may have only {limit} open files, and needs at least {needed} to finish "
            "safely. Raise the limit with `ulimit -n`"
        )


@contextmanager
def reserved_for_rollback() -> Iterator[None]:
    """Holds spare fds during the block, and frees them afterwards for a rollback to use."""
    with ExitStack() as reserve:
        for _ in range(_FOR_A_ROLLBACK):
            reserve.callback(os.close, os.open("/", os.O_PATH))
        yield
