"""What the screen remembers between snapshots: the log, the transfers, the figures before."""

import re
import time
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from ckpttui.history.diagnosis import diagnose
from ckpttui.measure.timeline import Timeline
from ckpttui.model import Death, Pending, Process, ProcessId, Snapshot, State
from ckpttui.model.events import Event, Finished, Notice, Outcome, Plan, Task
from ckpttui.support.py310 import StrEnum

_KEPT_LINES, _KEPT_TIMELINES = 200, 16


class Tone(StrEnum):
    """Named after the palette's roles."""

    QUIET = "muted"
    NEWS = "text"
    WARNING = "locked"
    FAILURE = "danger"


class Entry(NamedTuple):
    at: float
    words: str
    tone: Tone


class ScreenMemory:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=_KEPT_LINES)
        self.before: dict[ProcessId, Process] = {}
        self.running: dict[Hashable, Timeline] = {}
        self.own: set[Hashable] = set()  # the sources of events that this screen has started
        self.result: Timeline | None = None  # it stays plotted until the operator moves on
        self._done_here: set[int] = set()  # the log need not say who changed these
        self._finished: deque[Timeline] = deque(maxlen=_KEPT_TIMELINES)
        self._at_rest: dict[ProcessId, Process] | None = None
        self._waiting: set[ProcessId] = set()
        self._told: dict[int, State | None] = {}  # states that the log has from a transition
        self._queued: dict[ProcessId, Pending] = {}
        self._shared: set[int] = set()

    def say(self, words: str, tone: Tone = Tone.NEWS) -> None:
        if (
            not self.entries
            or self.entries[-1].words != words
            or time.time() > self.entries[-1].at + 5
        ):
            self.entries.append(Entry(time.time(), words, tone))

    def own_pids(self) -> frozenset[int]:
        """The members of the transitions that this screen has started."""
        plans = (each.plan for source, each in self.running.items() if source in self.own)
        return frozenset(member.pid for plan in plans if plan for member in plan.members)

    def moving(self) -> Timeline | None:
        """The newest of the transitions under way that are worth the plot."""
        begun = (x for key, x in self.running.items() if x.legs and not self._is_turn(key, x))
        return max(begun, key=lambda each: each.legs[0].started.at, default=None)

    def _is_turn(self, source: Hashable, timeline: Timeline) -> bool:
        """A sharer may switch every few seconds, and must not take over the plot and the log."""
        pids = timeline.pids
        return source not in self.own and bool(pids) and self._shared.issuperset(pids)

    def timeline_for(self, pid: int | None) -> Timeline | None:
        """The process's latest transition."""
        timelines = reversed([*self._finished, *self.running.values()])
        return next((each for each in timelines if pid in each.pids), None)

    def apply(self, source: Hashable, event: Event) -> None:
        timeline = self.running.setdefault(source, Timeline())
        timeline.apply(event)
        if isinstance(event, Plan) and not event.refusals:
            copying = {move.pid for move in event.moves if move.step.moves_bytes}
            self.before |= {each.id: each for each in event.members if each.pid in copying}
        elif isinstance(event, Notice):
            self.say(_with_pids(event.text, timeline), Tone.WARNING)
        elif isinstance(event, Finished):
            del self.running[source]
            routine = event.outcome is Outcome.DONE and self._is_turn(source, timeline)
            if timeline.legs:
                self._finished.append(timeline)
                self.result = self.result if routine else timeline
            self._conclude(timeline, event, source in self.own, routine)
            self.own.discard(source)

    def compare(self, snapshot: Snapshot) -> None:
        now = {process.id: process for process in snapshot.processes}
        self._shared = {each.pid for each in snapshot.processes if each.sharing}
        known = now if self._at_rest is None else self._at_rest
        for process in (known[each] for each in known.keys() - now.keys()):
            self._note_departure(process)
            self.before.pop(process.id, None)
            self._told.pop(process.pid, None)
            self._done_here.discard(process.pid)
        self._compare_queues(now, snapshot.taken_at)
        waiting = {
            key for key, each in now.items() if each.waiting and not each.ledger.in_transition
        }
        for key in (each for each in waiting - self._waiting if each.pid not in self._shared):
            self.say(f"{key.pid} is waiting: it has work for the GPU", Tone.WARNING)
        self._waiting = waiting | {key for key in self._waiting & now.keys() if now[key].waiting}
        self._at_rest = {}
        for key, process in now.items():
            earlier = known.get(key)
            if earlier is None:
                self.say(f"{process.label} appeared", Tone.QUIET)
            elif process.state is None or process.ledger.in_transition:
                if earlier.state and process.service and process.service.busy:
                    self.before[key] = earlier
                process = earlier
            elif earlier.state and earlier.state is not process.state:
                self._note_change(earlier, process)
            self._at_rest[key] = process

    def _note_departure(self, process: Process) -> None:
        latest = self.timeline_for(process.pid)
        last = latest.legs[-1] if latest else None
        if last and last.step is Task.DUMP and last.finished and not last.finished.error:
            self.say(f"{process.label} has ended after its save", Tone.QUIET)
        # One that a transition has just thawed may have exited before the next look.
        elif self._told.get(process.pid, process.state) is State.CHECKPOINTED:
            cause = Death(process.pid, process.helper.guarded).likely_cause
            self.say(f"{process.label} died while frozen. {cause}", Tone.FAILURE)
        else:
            self.say(f"{process.label} has gone", Tone.QUIET)

    def _compare_queues(self, now: dict[ProcessId, Process], at: float) -> None:
        earlier = self._queued
        self._queued = {
            key: each.ledger.pending for key, each in now.items() if each.ledger.pending
        }
        for key, pending in self._queued.items():
            was = earlier.get(key)
            if was and (was.runner, was.schedule) == (pending.runner, pending.schedule):
                continue
            if pending.schedule:
                self.say(f"{key.pid} {pending.outlook(at)}, for {pending.operator}", Tone.QUIET)
            else:
                queued = f"{key.pid} {pending.goal} queued by {pending.operator}"
                self.say(f"{queued}. {pending.reason}", Tone.WARNING)
        for key in (earlier.keys() & now.keys()) - self._queued.keys():
            if not earlier[key].schedule:
                self.say(f"{key.pid} {earlier[key].goal} is no longer queued", Tone.QUIET)
            elif now[key].state is State.CHECKPOINTED and not now[key].ledger.in_transition:
                self.say(f"{key.pid} will no longer thaw by itself", Tone.WARNING)

    def _note_change(self, earlier: Process, process: Process) -> None:
        if State.CHECKPOINTED in (earlier.state, process.state):
            self.before[process.id] = earlier
        told = self._told.pop(process.pid, None) is process.state and process.pid in self._done_here
        self._done_here.discard(process.pid)
        if not told and process.pid not in self.own_pids():
            # Queueing a request rewrites the record too, but takes no step, so `work` stays.
            works = [
                each.ledger.record.work if each.ledger.record else None
                for each in (earlier, process)
            ]
            queued_only = earlier.ledger.pending and works[0] == works[1]
            record = (
                None
                if queued_only or process.ledger.record == earlier.ledger.record
                else process.ledger.record
            )
            who = record.operator if record else "another tool"
            tone = Tone.QUIET if record and process.sharing else Tone.NEWS
            self.say(f"{process.pid} {process.state}, by {who}", tone)

    def _conclude(self, timeline: Timeline, finished: Finished, own: bool, routine: bool) -> None:
        if finished.outcome is not Outcome.REFUSED:
            self._told |= {each.pid: each.state for each in finished.standings}
            self._done_here |= {each.pid for each in finished.standings if own}
            for result in timeline.results():
                self.say(result, Tone.QUIET if routine else Tone.NEWS)
        for reason in timeline.reasons():
            self.say(
                _with_pids(f"{finished.outcome.capitalize()}: {reason}", timeline), Tone.FAILURE
            )
        if not routine and (diagnosis := diagnose(timeline)):
            self.say(_with_pids(diagnosis, timeline), Tone.QUIET)


def _with_pids(words: str, timeline: Timeline) -> str:
    """Several transitions can share the log, so each line says whom it is about."""
    pids = [each.pid for each in timeline.plan.members] if timeline.plan else timeline.pids
    named = not pids or any(re.search(rf"\b{pid}\b", words) for pid in pids)
    return words if named else f"{', '.join(map(str, pids))}: {words}"
