"""What a process's helper says of it, as the model wants it."""

import os
import time
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.errors import HelperUnavailable
from ckpttui.helper import image_file
from ckpttui.helper.status import GuardState, GuardStatus, StatusPage, StoreStatus
from ckpttui.host import clock, procfs
from ckpttui.model import HelperState, ImagePlace, Process, Span

OLDER_HELPER = "it holds an older helper, which has no guard. Restart it to get one"
_WHY_NO_GUARD: dict[int, str] = {
    GuardState.ABSENT: OLDER_HELPER,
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
            status, guard, store = page.read(), page.read_guard(), page.read_store()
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
        if guard.state != GuardState.ABSENT:
            image = _with_store(image, store, process.pid)
    if store.stalled_threads:
        stalled = f"its image's file fails: {image_file.describe(store.disk_error)}"
        process = replace(process, problem=stalled)
    waiting = True if waited is not None else None
    return replace(process, helper=helper, image=image, waiting=waiting, waiting_seconds=waited)


def _with_store(image: ImagePlace, store: StoreStatus, pid: int) -> ImagePlace:
    image = replace(image, ram_bytes=store.image_ram_bytes, disk_bytes=store.image_disk_bytes)
    if not store.file_fd:
        return image
    with suppress(OSError):
        path = os.readlink(f"{procfs.ROOT}/{pid}/fd/{store.file_fd}")
        image = replace(
            image, directory=os.fsencode(os.path.dirname(path)).decode(errors="replace")
        )
    return image


def _seconds_since(nanoseconds: int, pid: int) -> float | None:
    if not nanoseconds:
        return None
    return max(0.0, time.monotonic() + clock.monotonic_lead(pid) - nanoseconds / 1e9)
