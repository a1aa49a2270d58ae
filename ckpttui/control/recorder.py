"""Turns a transition's events into a recording in the history."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ckpttui import __version__
from ckpttui.driver import Driver
from ckpttui.errors import DriverError
from ckpttui.history import recording
from ckpttui.history.recording import Member, RecordedEvent, Recording, Settings
from ckpttui.history.store import History
from ckpttui.host import system
from ckpttui.measure.timeline import Timeline
from ckpttui.model.events import (
    Event,
    Finished,
    Notice,
    Phase,
    Plan,
    Request,
    Sample,
    StepFinished,
    StepStarted,
)
from ckpttui.records import tally
from ckpttui.records.host import Host

_MAX_SAMPLES = 100_000  # keeps a file under `recording.MAX_BYTES`


class Recorder:
    """Passes a transition's events on, and saves them if any step was taken."""

    def __init__(self, request: Request, host: Host, forward: Callable[[Event], None]):
        self._request, self._host, self._forward = request, host, forward
        self._events: list[Event] = []

    def emit(self, event: Event) -> None:
        self._forward(event)
        last = self._events[-1] if self._events else None
        if isinstance(event, Sample) and isinstance(last, Sample):
            if event.phase is last.phase is Phase.WAIT:  # it may last for days
                self._events[-1] = replace(event, seconds=last.seconds + event.seconds)
                return
            if len(self._events) > _MAX_SAMPLES:
                return
        self._events.append(event)

    def finish(self, finished: Finished) -> Finished:
        timeline = Timeline.of(self._events)
        if not timeline.step_records or not timeline.plan:
            return finished
        new = self._recording(timeline, timeline.plan, finished)
        with suppress(OSError):
            tally.add(self._host.ledger.store, new.goal, new.outcome, new.seconds)
        store = History(self._host)
        try:
            store.save(new)
        except OSError as error:
            self._forward(
                Notice(f"Not saved in the history: {error.strerror} in {store.directory}")
            )
            return finished
        return replace(finished, history_id=new.id)

    def _routes(self, plan: Plan) -> str:
        routes = set()
        for target in filter(None, (member.target for member in plan.members)):
            with suppress(DriverError):
                routes.add(Driver(self._request.route).route_to(target))
        return ", ".join(sorted(routes)) or self._request.route

    def _recording(self, timeline: Timeline, plan: Plan, finished: Finished) -> Recording:
        host, machine, start = self._host, os.uname(), timeline.step_records[0].started.at
        events = [_rebased(each, start) for each in self._events if not isinstance(each, Plan)]
        return Recording(
            format=recording.FORMAT,
            version=recording.VERSION,
            id=os.urandom(4).hex(),
            began_at=time.time() - (time.monotonic() - start),
            goal=self._request.goal,
            outcome=finished.outcome,
            seconds=timeline.seconds,
            bytes=_size(timeline),
            boosted=timeline.boosted,
            simulated=host.simulated,
            members=tuple(Member(each.pid, each.user, each.name) for each in plan.members),
            settings=Settings(
                ckpttui=__version__,
                driver=host.nvml.driver_version(),
                route=self._routes(plan),
                kernel=machine.release,
                cpus=os.cpu_count(),
                thp=system.thp_mode(),
                gpus=tuple(f"{gpu.name}, {gpu.link}" for gpu in host.nvml.known_gpus()),
                hostname=machine.nodename,
            ),
            operator=system.operator_name(),
            note=self._request.note,
            events=(*events, finished),
        )


def _size(timeline: Timeline) -> int | None:
    """Returns the bytes of a save's files, or else of the images. Each image counts once."""
    if timeline.file_bytes is not None:
        return timeline.file_bytes
    sizes = {
        step_record.started.pid: step_record.size_bytes
        for step_record in timeline.step_records[::-1]
        if step_record.copies
    }
    return None if None in sizes.values() else sum(filter(None, sizes.values()))


def _rebased(event: RecordedEvent, start: float) -> RecordedEvent:
    if isinstance(event, Sample):
        event = replace(event, seconds=round(event.seconds, 6))
    if isinstance(event, StepStarted | Sample | StepFinished):
        return replace(event, at=round(event.at - start, 6))
    return event
