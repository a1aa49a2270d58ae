"""What the screen remembers between snapshots: the log, the transfers, the figures before."""

import re
import time
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from ckpttui.history.diagnosis import advice
from ckpttui.journal import wording
from ckpttui.measure.switches import whole_switch
from ckpttui.measure.timeline import Timeline
from ckpttui.model import (
    AWAY,
    Death,
    Pending,
    Process,
    ProcessId,
    Snapshot,
    State,
    WakeRule,
    journal,
)
from ckpttui.model.events import Event, Finished, Notice, Outcome, Plan, Task
from ckpttui.model.journal import Kind
from ckpttui.support.command_line import short_name
from ckpttui.support.labels import bare_pids
from ckpttui.support.py310 import StrEnum

_KEPT_LINES, _KEPT_TIMELINES = 200, 16
_NAME_WIDTH = 20
_SHORTEST_TOLD_WAIT = 1.0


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
    name: str = ""  # of the process that it is about

    @property
    def text(self) -> str:
        return f"{self.name} · {self.words}" if self.name else self.words


_TONES = {
    **dict.fromkeys((Kind.WAIT, Kind.GAVE_UP, Kind.LEFT_ALONE), Tone.WARNING),
    **dict.fromkeys((Kind.ROOM, Kind.FREEZE, Kind.THAW), Tone.NEWS),
    Kind.REFUSAL: Tone.FAILURE,
}


class ScreenMemory:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=_KEPT_LINES)
        self._journal: list[Entry] = []
        self.before: dict[ProcessId, Process] = {}
        self.running: dict[Hashable, Timeline] = {}
        self.own: set[Hashable] = set()  # the sources of events that this screen has started
        self.result: Timeline | None = None  # it stays plotted until the operator moves on
        self._done_here: set[int] = set()  # the log need not say who changed these
        self._finished: deque[Timeline] = deque(maxlen=_KEPT_TIMELINES)
        self._at_rest: dict[ProcessId, Process] | None = None
        self._waiting: set[ProcessId] = set()
        self._told: dict[int, State | None] = {}  # states that the log has from a transition
        self._rules: dict[ProcessId, WakeRule] = {}
        self._queued: dict[ProcessId, Pending] = {}
        self._shared: set[int] = set()
        self._names: dict[int, str] = {}

    @property
    def log(self) -> list[Entry]:
        """The journal's latest events among this screen's own messages, the oldest first."""
        return sorted([*self._journal, *self.entries], key=lambda each: each.at)

    def add_message(self, words: str, tone: Tone = Tone.NEWS) -> None:
        if (
            not self.entries
            or self.entries[-1].words != words
            or time.time() > self.entries[-1].at + 5
        ):
            names = (self._names.get(pid) for pid in bare_pids(words))
            self.entries.append(Entry(time.time(), words, tone, next(filter(None, names), "")))

    def take_journal(self, events: list[journal.Event]) -> None:
        self._journal = [
            Entry(
                each.at,
                f"{each.subject.pid} {wording.sentence(each)}",
                _TONES.get(each.kind, Tone.QUIET),
                wording.name(each.subject, _NAME_WIDTH),
            )
            for each in events
            if _is_worth_a_line(each)
        ]

    def own_pids(self) -> frozenset[int]:
        """The members of the transitions that this screen has started."""
        plans = (each.plan for source, each in self.running.items() if source in self.own)
        return frozenset(member.pid for plan in plans if plan for member in plan.members)

    def moving(self) -> Timeline | None:
        """The newest of the transitions under way that are worth the plot."""
        begun = (
            x for key, x in self.running.items() if x.step_records and not self._is_turn(key, x)
        )
        return max(begun, key=lambda each: each.step_records[0].started.at, default=None)

    def _is_turn(self, source: Hashable, timeline: Timeline) -> bool:
        """A sharer may switch every few seconds, and must not take over the plot and the log."""
        pids, members = timeline.pids, timeline.plan.members if timeline.plan else ()
        shared = self._shared | {each.pid for each in members if each.sharing}  # also newcomers
        return source not in self.own and bool(pids) and shared.issuperset(pids)

    def timeline_for(self, pid: int | None) -> Timeline | None:
        """The process's latest transition."""
        timelines = reversed([*self._finished, *self.running.values()])
        return next((each for each in timelines if pid in each.pids), None)

    def switch_for(self, pid: int) -> Timeline | None:
        """Its latest transition, with the other half if that was a part of a sharer's switch."""
        latest = self.timeline_for(pid)
        return whole_switch(latest, self._finished) if latest and pid in self._shared else latest

    def apply(self, source: Hashable, event: Event) -> None:
        timeline = self.running.setdefault(source, Timeline())
        timeline.apply(event)
        if isinstance(event, Plan) and not event.refusals:
            copying = {move.pid for move in event.moves if move.step.moves_bytes}
            self.before |= {each.id: each for each in event.members if each.pid in copying}
        elif isinstance(event, Notice):
            tone = Tone.QUIET if event.message else Tone.WARNING
            self.add_message(_with_pids(event.text, timeline), tone)
        elif isinstance(event, Finished):
            del self.running[source]
            is_turn = self._is_turn(source, timeline)
            routine = is_turn and event.outcome is Outcome.DONE
            if timeline.step_records:
                self._finished.append(timeline)
                self.result = self.result if is_turn else timeline
            self._conclude(timeline, event, source in self.own, routine)
            self.own.discard(source)

    def compare(self, snapshot: Snapshot) -> None:
        now = {process.id: process for process in snapshot.processes}
        self._shared = {each.pid for each in snapshot.processes if each.sharing}
        known = now if self._at_rest is None else self._at_rest
        self._names = {
            each.pid: short_name(each.title, each.command, _NAME_WIDTH)
            for each in (*known.values(), *now.values())
        }
        for process in (known[each] for each in known.keys() - now.keys()):
            self._note_departure(process)
            self.before.pop(process.id, None)
            self._told.pop(process.pid, None)
            self._done_here.discard(process.pid)
        self._compare_queues(now)
        if not snapshot.ledger_problem:  # or no rule can be seen
            self._compare_rules(now, snapshot.uptime)
        waiting = {
            key for key, each in now.items() if each.waiting and not each.ledger.in_transition
        }
        for key in (each for each in waiting - self._waiting if each.pid not in self._shared):
            self.add_message(f"{key.pid} is waiting: it has work for the GPU", Tone.WARNING)
        self._waiting = waiting | {key for key in self._waiting & now.keys() if now[key].waiting}
        self._at_rest = {}
        for key, process in now.items():
            earlier = known.get(key)
            if earlier is None:
                self.add_message(f"{process.label} appeared", Tone.QUIET)
            elif not process.is_at_rest:
                if earlier.state and process.service and process.service.busy:
                    self.before[key] = earlier
                process = earlier
            elif earlier.state and earlier.state is not process.state:
                self._note_change(earlier, process)
            self._at_rest[key] = process

    def _note_departure(self, process: Process) -> None:
        latest = self.timeline_for(process.pid)
        last = latest.step_records[-1] if latest else None
        if last and last.step is Task.DUMP and last.finished and not last.finished.error:
            self.add_message(f"{process.label} has ended after its save", Tone.QUIET)
        # One that a transition has just thawed may have exited before the next poll.
        elif (state := self._told.get(process.pid, process.state)) in AWAY:
            death = Death(process.pid, process.helper.guarded, parked=state is State.PARKED)
            tone = Tone.WARNING if death.parked else Tone.FAILURE
            self.add_message(death.describe(process.label), tone)
        else:
            self.add_message(f"{process.label} has gone", Tone.QUIET)

    def _compare_queues(self, now: dict[ProcessId, Process]) -> None:
        earlier = self._queued
        self._queued = {key: x.ledger.pending for key, x in now.items() if x.ledger.pending}
        for key, pending in self._queued.items():
            if key not in earlier or earlier[key].runner != pending.runner:
                queued = f"{key.pid} {pending.goal} queued by {pending.operator}"
                self.add_message(f"{queued}. {pending.reason}", Tone.WARNING)
        for key in (earlier.keys() & now.keys()) - self._queued.keys():
            self.add_message(f"{key.pid} {earlier[key].goal} is no longer queued", Tone.QUIET)

    def _compare_rules(self, now: dict[ProcessId, Process], uptime: float | None) -> None:
        earlier = self._rules
        self._rules = {key: x.ledger.wake for key, x in now.items() if x.ledger.wake}
        for key, rule in self._rules.items():
            if not rule.shared and (key not in earlier or earlier[key].owner != rule.owner):
                self.add_message(
                    f"{key.pid} {rule.outlook(uptime)}, for {rule.operator}", Tone.QUIET
                )
        resting = {key for key, x in now.items() if x.state in AWAY and not x.ledger.in_transition}
        for key in (earlier.keys() & resting) - self._rules.keys():
            self.add_message(f"{key.pid} will no longer thaw by itself", Tone.WARNING)

    def _note_change(self, earlier: Process, process: Process) -> None:
        if earlier.state in AWAY or process.state in AWAY:
            self.before[process.id] = earlier
        told = self._told.pop(process.pid, None) is process.state and process.pid in self._done_here
        self._done_here.discard(process.pid)
        # The journal tells of a shared process.
        if not (told or process.sharing or process.pid in self.own_pids()):
            record = process.record_of_change(earlier)
            who = record.operator if record else "another tool"
            self.add_message(f"{process.pid} {_change_words(earlier, process)} by {who}")

    def _conclude(self, timeline: Timeline, finished: Finished, own: bool, routine: bool) -> None:
        if finished.outcome is not Outcome.REFUSED:
            self._told |= {each.pid: each.state for each in finished.standings}
            self._done_here |= {each.pid for each in finished.standings if own}
            for result in () if routine else timeline.results():
                self.add_message(result)
        for reason in timeline.reasons():
            self.add_message(
                _with_pids(f"{finished.outcome.capitalize()}: {reason}", timeline), Tone.FAILURE
            )
        if not routine and (advised := advice(timeline)):
            self.add_message(_with_pids(advised, timeline), Tone.QUIET)


def _is_worth_a_line(event: journal.Event) -> bool:
    """The table shows who is shared, and the event that ends a wait says how long that took."""
    if event.kind is Kind.WAIT and event.wait_seconds is not None:
        return event.wait_seconds >= _SHORTEST_TOLD_WAIT
    return event.kind not in (Kind.SHARED, Kind.UNSHARED)


def _change_words(earlier: Process, process: Process) -> str:
    if process.state in AWAY:
        return "was parked" if process.parked else "was frozen"
    if earlier.state in AWAY:
        return "was thawed" if process.state is State.RUNNING else "was restored, and left locked,"
    if process.state in (State.RUNNING, State.LOCKED):
        return "was unlocked" if process.state is State.RUNNING else "was locked"
    return f"was left {process.state}"


def _with_pids(words: str, timeline: Timeline) -> str:
    """Several transitions can share the log, so each line says whom it is about."""
    pids = [each.pid for each in timeline.plan.members] if timeline.plan else timeline.pids
    named = not pids or any(re.search(rf"\b{pid}\b", words) for pid in pids)
    return words if named else f"{', '.join(map(str, pids))}: {words}"
