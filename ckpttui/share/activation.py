"""Makes a sleeping process the active one, on an operator's word."""

from contextlib import suppress

from ckpttui.control.client import WorkerClient
from ckpttui.control.queueing import CANCEL_SIGNAL
from ckpttui.control.signals import send_signal
from ckpttui.errors import CkpttuiError, Refused
from ckpttui.model import Goal, Process, Route
from ckpttui.model.events import Finished, Notice, Request

# Other programs ignore this signal, so a forged roster cannot make root kill one of them.
LOOK_SIGNAL = CANCEL_SIGNAL


def make_active(process: Process, route: Route = Route.AUTO) -> Finished:
    """Queues its thaw, for which the sharer makes room at once. Returns when that is over.

    Raises `Refused` unless a sharer has it asleep.
    """
    if not process.sharing:
        raise Refused(f"{process.label} is not shared. Thaw it, or swap it for another")
    if not process.sharing.asleep:
        raise Refused(f"{process.label} is not asleep: {process.sharing.left_alone or 'it runs'}")
    request = Request(Goal.THAW, (), wait=True, note="made active", route=route)
    for event in WorkerClient(request.for_exactly([process.id])).events():
        if isinstance(event, Notice) and event.queued:
            with suppress(CkpttuiError, OSError):  # then the sharer's next look finds it
                send_signal(process.sharing.sharer, LOOK_SIGNAL)
    assert isinstance(event, Finished)
    return event
