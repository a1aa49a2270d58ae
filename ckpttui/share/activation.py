"""Makes a sleeping process the active one, on an operator's word."""

from ckpttui.errors import Refused
from ckpttui.model import Goal, Process, Route
from ckpttui.model.events import Finished, Request
from ckpttui.worker.client import WorkerClient


def make_active(process: Process, route: Route = Route.AUTO) -> Finished:
    """Queues its thaw, for which the sharer makes room at once. Returns when that is over.

    Raises `Refused` unless a sharer has it asleep.
    """
    if not process.sharing:
        raise Refused(f"{process.label} is not shared. Thaw it, or swap it for another")
    # The ledger knows of a sleep a moment before the sharer has published it.
    if not (process.is_asleep or process.sharing.asleep):
        raise Refused(f"{process.label} is not asleep: {process.sharing.left_alone or 'it runs'}")
    request = Request(Goal.THAW, (), wait=True, note="made active", route=route)
    *_, event = WorkerClient(request.for_exactly([process.id])).events()
    assert isinstance(event, Finished)
    return event
