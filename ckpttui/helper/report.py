"""Adds what the helper's status page says to the model of a process."""

import os
import time
import uuid
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.errors import HelperHindered, HelperUnavailable
from ckpttui.helper import image_file
from ckpttui.helper.layout import Command, GuardState, GuardStatus, RequestKind, Status, StoreStatus
from ckpttui.helper.status import StatusPage
from ckpttui.host import clock, procfs
from ckpttui.model import HelperState, ImagePlace, Process, Span
from ckpttui.model.demand import Demand, RoomRequest
from ckpttui.model.parking import Parking
from ckpttui.support.text import printable

_EXPORTED = "it shares GPU memory with another process or device"
UNKNOWN_MESSAGES = "the guard does not understand its driver's messages"
_WHY_NO_GUARD: dict[int, str] = {
    GuardState.UNKNOWN_MESSAGES: UNKNOWN_MESSAGES,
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
            status = page.read()
        guard, store = status.guard, status.store
        lead = clock.monotonic_lead(process.pid)
        waited = _seconds_since(guard.waiting_since, lead) if guard.gate else None
        demand = _demand(status, lead)
        if demand and demand.request:
            waited = max(waited or 0, time.monotonic() - demand.request.began_at)
        unused_for = _seconds_since(guard.last_work_at, lead)
    except (HelperHindered, PermissionError, *procfs.GONE):
        return process
    except HelperUnavailable as error:
        return replace(process, helper=HelperState(guarded=False, guard_obstacle=str(error)))
    helper = HelperState(
        guarded=guard.state == GuardState.ON,
        guard_obstacle=guard_obstacle(guard),
        boosted=status.speeds_up,
        spare_bytes=status.spare_bytes,
        waiting_bytes=status.waiting_bytes,
        seconds_since_work=unused_for if guard.state == GuardState.ON else None,
        last_work_call=status.last_work_name if guard.state == GuardState.ON else None,
        bell=status.bell,
        demand=demand,
        parking=_parking(status),
        reserves=_reserves(status),
    )
    image = process.image
    if status.image_bytes:
        span = Span(status.image_address, status.image_bytes)
        image = replace(image, bound_bytes=max(span.size, status.all_images_bytes), span=span)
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


def _parking(status: Status) -> Parking | None:
    park, copy = status.park, status.copy
    if not park.is_supported:
        return None
    obstacle = (
        _EXPORTED if park.has_exported else printable(status.park_obstacle.decode(errors="replace"))
    )
    return Parking(
        park.parked_bytes,
        park.parkable_bytes,
        park.copy_bytes,
        bool(park.is_proven),
        status.command == Command.PARK,
        obstacle or None,
        copy.disk_bytes,
        copy.zero_bytes,
        spare_bytes=status.spare_copy_bytes,
        unwritten_bytes=status.unwritten_copy_bytes,
        has_slices=bool(copy.has_slices),
        has_seen_every_export=bool(copy.has_slices and not copy.was_checkpointed),
        has_shared=bool(park.has_exported or copy.has_exported_handle),
    )


def _reserves(status: Status) -> tuple[str, ...] | None:
    if not status.reserve.is_supported:
        return None
    return tuple(_gpu_uuid(each) for each in map(bytes, status.reserve.held) if any(each))


def _gpu_uuid(raw: bytes) -> str:
    return f"GPU-{uuid.UUID(bytes=raw)}"


def _demand(status: Status, lead: float) -> Demand | None:
    asked, room, request = status.request, status.room, None
    if not room.is_supported:
        return None
    if asked.kind:
        request = RoomRequest(
            asked.serial,
            _gpu_uuid(bytes(asked.uuid)),
            None if asked.kind == RequestKind.CONTEXT else asked.bytes,
            asked.attempts,
            _on_our_clock(asked.began_at, lead),
            _on_our_clock(asked.asked_at, lead),
            granted=bool(room.answer & 1) if room.answer >> 1 == asked.serial else None,
        )
    unanswered = room.figures_asked > room.figures_answered
    asked_at = _on_our_clock(room.figures_asked_at, lead) if unanswered else None
    return Demand(
        request,
        room.figures_asked,
        asked_at,
        bool(room.awaits_sharer and not room.declined),
        bool(room.timeout),
        _on_our_clock(at, lead) if (at := status.interrupt.signalled_at) else None,
    )


def _on_our_clock(nanoseconds: int, lead: float) -> float:
    """`lead` is how far the process's monotonic clock is ahead of ours."""
    return min(time.monotonic(), nanoseconds / 1e9 - lead)


def _seconds_since(nanoseconds: int, lead: float) -> float | None:
    moment = _on_our_clock(nanoseconds, lead) if nanoseconds else None
    return None if moment is None else time.monotonic() - moment
