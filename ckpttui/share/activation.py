"""Wakes sleepers on an operator's word."""

import os
import time

from ckpttui.errors import CkpttuiError, Refused
from ckpttui.host import procfs
from ckpttui.model import AWAY, Goal, Process, Route
from ckpttui.model.events import Finished, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.worker.client import WorkerClient

_LONGEST_WAKE = 10.0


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


def wake_stranded(host: Host, route: Route, operator: str | None = None) -> None:
    """Has a worker thaw the sleepers whose sharer has ended, each as soon as it fits.

    With an `operator`, those of other people's sharers stay asleep.
    """
    left = _left_by_a_sharer(Monitor(host, route), operator)
    if stranded := [each.id for each in left if not each.ledger.wake]:
        own_id = procfs.identify(os.getpid())
        request = Request(Goal.THAW, (), wait=True, route=route, sharer=own_id, automatic=True)
        *_, event = WorkerClient(request.for_exactly(stranded)).events()
        if isinstance(event, Finished) and event.error:
            raise CkpttuiError(f"The sleepers could not be woken: {event.error}")


def still_asleep(host: Host, route: Route) -> list[Process]:
    """The sleepers that no sharer has, once those that fit have had a while to wake."""
    monitor, deadline = Monitor(host, route), time.monotonic() + _LONGEST_WAKE
    while (away := _left_by_a_sharer(monitor)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return away


def _left_by_a_sharer(monitor: Monitor, operator: str | None = None) -> list[Process]:
    away = (x for x in monitor.snapshot().processes if x.state in AWAY and not x.sharing)
    rules = ((each, each.ledger.recorded_wake) for each in away)
    return [x for x, rule in rules if rule and rule.shared and operator in (None, rule.operator)]
