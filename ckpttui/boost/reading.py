"""What a process's helper says of it, as the model wants it."""

import time

from msgspec.structs import replace

from ckpttui.boost.status import GuardState, GuardStatus, StatusPage
from ckpttui.errors import BoostUnavailable
from ckpttui.host import clock, procfs
from ckpttui.model import Process

_WHY_NO_GUARD: dict[int, str] = {
    GuardState.ABSENT: "it holds an older helper, which has no guard. Restart it to get one",
    GuardState.UNSUPPORTED: "its libcuda's entry points are not of a shape that the guard knows",
}


def guard_obstacle(guard: GuardStatus) -> str | None:
    return _WHY_NO_GUARD.get(guard.state)


def with_helper(process: Process, status_fd: int | None) -> Process:
    if status_fd is None:
        # Without the right to list its fds, a helper could be there unseen.
        return replace(process, guarded=None if process.nvidia_fds is None else False)
    try:
        with StatusPage(process.pid, status_fd) as page:
            status, guard = page.read(), page.read_guard()
        waited = _seconds_since(guard.waiting_since, process.pid) if guard.gate else None
    except (BoostUnavailable, PermissionError, *procfs.GONE):
        return process
    return replace(
        process,
        boosted=status.speeds_up,
        spare_bytes=status.spare_bytes,
        waiting_bytes=status.waiting_bytes,
        image_bound_bytes=status.image_bytes or process.image_bound_bytes,
        guarded=guard.state == GuardState.ON,
        guard_obstacle=guard_obstacle(guard),
        waiting=True if waited is not None else None,
        waiting_seconds=waited,
    )


def _seconds_since(nanoseconds: int, pid: int) -> float | None:
    if not nanoseconds:
        return None
    return max(0.0, time.monotonic() + clock.monotonic_lead(pid) - nanoseconds / 1e9)
