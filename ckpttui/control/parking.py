"""Takes the two steps that the helper makes by itself: park and unpark."""

import time

from ckpttui.control.checks import parking, refuse, room
from ckpttui.control.helper_session import HelperSession
from ckpttui.control.host_claims import HostClaim
from ckpttui.control.rechecks import Obstructed
from ckpttui.errors import DriverError
from ckpttui.helper.layout import ParkResult
from ckpttui.model import Process, State
from ckpttui.model.events import Request
from ckpttui.room import budget

# While another process is being parked, a slice waits for this long for its room.
_SECONDS_FOR_ROOM_TO_COME = 3.0
_RETRY_INTERVAL = 0.05
# A copy is kept for a park a little larger than the last, so that it need not shrink and grow.
_SPARE_SHARE = 1 / 64


class ParkFailed(DriverError):
    """The process is as it was, so a freeze can be tried instead."""


def park(request: Request, member: Process, helper: HelperSession, claim: HostClaim) -> None:
    count = parking.bytes_to_park(request, member)
    if member.parked and request.destination(member) is not State.PARKED:  # a rollback
        count = member.parked_bytes - helper.parked_bytes
        if count <= 0:
            return helper.unlock()
    ahead = (request.park_bytes or 0) if request.copies_ahead else 0
    is_for_freeze = not member.parked and request.destination(member) is State.CHECKPOINTED
    image = budget.memory_for_image((member.gpu_bytes or 0) - count) if is_for_freeze else 0
    with claim.for_park(count or ahead or member.gpu_bytes or 0, image):
        result, problem = helper.park(count, ahead)
    if result is not ParkResult.DONE:
        helper.drop_copy()  # nobody else would, and it may count against a memory limit
        raise ParkFailed(claim.shortage or problem)
    if request.copies_ahead:
        helper.shrink_copy(claim.keepable_bytes())
    return None


def unpark(
    request: Request,
    member: Process,
    helper: HelperSession,
    claim: HostClaim,
    room_is_coming: bool,
    force: bool,
) -> None:
    """Without room the member stays parked. Only a forced request that has no queue waits here."""
    parked, seconds = helper.parked_bytes, _SECONDS_FOR_ROOM_TO_COME if room_is_coming else 0
    while True:
        with claim.for_unpark():
            result, problem = helper.unpark(seconds)
        if result is ParkResult.DONE:
            break
        if result is not ParkResult.NO_ROOM:
            helper.end_if_damaged()
            raise DriverError(f"{problem}. It stays parked")
        if room_is_coming or request.respects_reservations or not force:
            stays = f"{member.pid} stays parked: {problem}"
            raise Obstructed(stays, refuse(room.GPU_ROOM, stays, "Use --wait"))
        time.sleep(_RETRY_INTERVAL)
    if request.keep_image or request.keep_copy:
        helper.shrink_copy(min(claim.keepable_bytes(), int(parked * (1 + _SPARE_SHARE))))
    else:
        helper.drop_copy()
