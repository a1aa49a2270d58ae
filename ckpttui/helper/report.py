"""What a process's helper says of it, as the model wants it."""

import time

from msgspec.structs import replace

from ckpttui.errors import HelperUnavailable
from ckpttui.helper.status import GuardState, GuardStatus, StatusPage
from ckpttui.host import clock, procfs
from ckpttui.model import HelperState, Process, Span

_WHY_NO_GUARD: dict[int, str] = {
    GuardState.ABSENT: "it holds an older helper, which has no guard. Restart it to get one",
    GuardState.UNSUPPORTED: "its libcuda's entry points are not of a shape that the guard knows",
}


def guard_obstacle(guard: GuardStatus) -> str | None:
    return _WHY_NO_GUARD.get(guard.state)


def with_helper(process: Process, status_fd: int | None) -> Process:
    if status_fd is None:
        # Without the right to list its fds, a helper could be there unseen.
        unseen = process.usage.nvidia_fds is None
        return replace(process, helper=HelperState(guarded=None if unseen else False))
    try:
        with StatusPage(process.pid, status_fd) as page:
            status, guard = page.read(), page.read_guard()
        waited = _seconds_since(guard.waiting_since, process.pid) if guard.gate else None
        unused_for = _seconds_since(guard.last_work_at, process.pid)
    except (HelperUnavailable, PermissionError, *procfs.GONE):
        return process
    helper = HelperState(
        guarded=guard.state == GuardState.ON,
        guard_obstacle=guard_obstacle(guard),
        boosted=status.speeds_up,
        spare_bytes=status.spare_bytes,
        waiting_bytes=status.waiting_bytes,
        seconds_since_work=unused_for if guard.state == GuardState.ON else None,
    )
    image = process.image
    if status.image_bytes:
        span = Span(status.image_address, status.image_bytes)
        image = replace(image, bound_bytes=span.size, span=span)
    waiting = True if waited is not None else None
    return replace(process, helper=helper, image=image, waiting=waiting, waiting_seconds=waited)


def _seconds_since(nanoseconds: int, pid: int) -> float | None:
    if not nanoseconds:
        return None
    return max(0.0, time.monotonic() + clock.monotonic_lead(pid) - nanoseconds / 1e9)
