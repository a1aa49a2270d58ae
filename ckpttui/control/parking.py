"""Takes the two steps that the helper makes by itself: park and unpark."""

import time

from ckpttui.control.checks import host_memory, parking, refuse, room
from ckpttui.control.helper_session import HelperSession
from ckpttui.control.rechecks import Obstructed
from ckpttui.errors import DriverError
from ckpttui.helper.layout import ParkResult
from ckpttui.model import Process, Snapshot, State
from ckpttui.model.events import Request

# While another process is being parked, an allocation waits for this long for its room.
_SECONDS_FOR_ROOM_TO_COME = 2.0
_RETRY_INTERVAL = 0.05


class ParkFailed(DriverError):
    """The process is as it was, so a freeze can be tried instead."""


def park(
    request: Request, member: Process, helper: HelperSession, snapshot: Snapshot, among: int
) -> None:
    """`among` members are parked at the same time, and divide the host's room."""
    limit = member.host_copy_bytes + host_memory.host_room(member, snapshot) // among
    is_rollback = member.state is State.PARKED and not helper.parked_bytes
    count = member.parked_bytes if is_rollback else parking.bytes_to_park(request, member)
    result, problem = helper.park(count, limit)
    if result is not ParkResult.DONE:
        helper.drop_copy()  # nobody else would, and it may count against a memory limit
        raise ParkFailed(problem)


def unpark(
    request: Request, member: Process, helper: HelperSession, room_is_coming: bool, force: bool
) -> None:
    """Without room the member stays parked. Only a forced request that has no queue waits here."""
    while True:
        result, problem = helper.unpark(_SECONDS_FOR_ROOM_TO_COME if room_is_coming else 0)
        if result is ParkResult.DONE:
            break
        if result is not ParkResult.NO_ROOM:
            raise DriverError(f"{problem}. It stays parked")
        if room_is_coming or request.respects_reservations or not force:
            stays = f"{member.pid} stays parked: {problem}"
            raise Obstructed(stays, refuse(room.GPU_ROOM, stays, "Use --wait"))
        time.sleep(_RETRY_INTERVAL)
    if not ((request.keep_image or request.keep_copy) and parking.may_keep_copy(member)):
        helper.drop_copy()
