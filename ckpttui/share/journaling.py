"""Works out the journal's events from how the arbiter's members change. It does no I/O.

It compares states rather than follows orders, so a change that somebody else made leaves no gap.
Times are seconds since boot until they go into an event.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ckpttui.arbiter import reports
from ckpttui.arbiter.events import Answer, Done, Effect, Evict, FailHeldCalls, Thaw
from ckpttui.arbiter.states import Leaving, Member, Returning, Running, Wait
from ckpttui.journal.database import key_of
from ckpttui.model import Process, ProcessId, Snapshot
from ckpttui.model.journal import Event, Kind, Place, Subject
from ckpttui.room import obstacles
from ckpttui.support.text import UNKNOWN

# A program may ask again thousands of times. Its repeats within this time become one event.
_REFUSAL_SECONDS = 10.0
_SECONDS_BETWEEN_REASONS = 1.0  # of one wait
_NO_ROOM_TO_END = "it was told to end, and no room can be made, so its held calls fail"


@dataclass
class _Told:
    """What the journal has been told of one member."""

    member: Member
    subject: Subject
    is_away: bool
    at_rest: Process  # as it was last seen with a known state, and in no transition
    at: float = -math.inf  # of its latest event
    wait: Wait | None = None
    reason: str | None = None  # for that wait. Until it has one, the wait is not in the journal
    in_the_way: tuple[Subject, ...] = ()
    move: tuple[Evict | Thaw, float] | None = None  # one that has ended, and when
    has_failed_calls: bool = False  # in that wait
    refused_request: tuple[int, int] | None = None
    refusal: tuple[float, str, int | None] | None = None  # the latest that is in the journal
    repeats: int = 0  # of that refusal, since then

    @property
    def place(self) -> Place:
        return Place.WAITING if self.reason else Place.AWAY if self.is_away else Place.AWAKE


class Journaler:
    def __init__(self, boot: str) -> None:
        self._boot = boot
        self._told: dict[ProcessId, _Told] = {}
        self._events: list[Event] = []
        self._snapshot, self._now = Snapshot(0, ""), 0.0

    @property
    def shared(self) -> dict[Subject, int]:
        """Every member, with the GPU memory that it leaves to others by being asleep."""
        processes = ((each.subject, each.member.process) for each in self._told.values())
        return {key: x.image_bytes or 0 if x.is_asleep else 0 for key, x in processes}

    def note_done(self, done: Done) -> None:
        """The event waits for the next snapshot, since a park may have become a freeze."""
        if isinstance(done.order, Evict | Thaw) and not done.failure:
            for told in filter(None, (self._told.get(x.id) for x in done.order.processes)):
                told.move = done.order, done.at

    def compare(
        self, members: Mapping[ProcessId, Member], effects: list[Effect], snapshot: Snapshot
    ) -> list[Event]:
        """Returns what has happened since the last call."""
        self._snapshot, self._now, self._events = snapshot, snapshot.uptime or 0.0, []
        answers = {x.process.id: x for x in effects if isinstance(x, Answer)}
        failed = {x.process.id for x in effects if isinstance(x, FailHeldCalls)}
        for identity in self._told.keys() - members.keys():
            is_there = (found := snapshot.process(identity.pid)) and found.id == identity
            self._end(identity, "its sharer no longer has it" if is_there else "it ended")
        for identity, member in members.items():
            told = self._told.get(identity) or self._begin(member)
            self._follow(told, member, answers.get(identity))
            if identity in failed and not told.has_failed_calls:
                told.has_failed_calls = True
                self._add(told, Kind.REFUSAL, _NO_ROOM_TO_END)
        return self._events

    def stop(self, now: float) -> list[Event]:
        self._now, self._events = now, []
        for identity in list(self._told):
            self._end(identity, "its sharer stopped")
        return self._events

    def _begin(self, member: Member) -> _Told:
        process = member.process
        told = _Told(member, self._subject(process), _is_away(member), process)
        self._told[process.id] = told
        rule = process.ledger.recorded_wake  # that of a sharer that has ended, too
        away = "asleep" if rule and rule.on_work else "parked" if process.parked else "frozen"
        self._add(told, Kind.SHARED, f"it is {away if told.is_away else 'running'}")
        if member.sharing.left_alone:
            self._add(told, Kind.LEFT_ALONE, member.sharing.left_alone)
        return told

    def _end(self, identity: ProcessId, reason: str) -> None:
        told = self._told.pop(identity)
        self._add_repeats(told)
        self._end_wait(told, Kind.GAVE_UP, reason)
        self._add(told, Kind.UNSHARED, reason, place=Place.UNWATCHED)

    def _follow(self, told: _Told, member: Member, answer: Answer | None) -> None:
        before, told.member = told.member, member
        process, left_alone = member.process, member.sharing.left_alone
        if _names(process) != _names(before.process):
            subject = self._subject(process)
            told.subject = replace(subject, gpus=subject.gpus or told.subject.gpus)
        self._follow_place(told, before)
        told.at_rest = process if process.is_at_rest else told.at_rest
        is_over = told.wait and not (member.wait and member.wait.since == told.wait.since)
        if answer and not answer.granted:
            self._refuse(told, answer, ends_wait=bool(is_over and told.reason))
        elif is_over and answer and told.wait and (request := before.process.room_request):
            self._end_wait(told, Kind.ROOM, f"it asked for {reports.wanted(request)}")
        if is_over:
            self._end_wait(told, Kind.GAVE_UP, "it no longer asks for the GPU")
        if member.wait:
            self._follow_wait(told, member.wait)
        if left_alone and left_alone != before.sharing.left_alone and not process.is_ending:
            self._add(told, Kind.LEFT_ALONE, left_alone)
        if told.refusal and self._now >= told.refusal[0] + _REFUSAL_SECONDS:
            self._add_repeats(told)

    def _follow_place(self, told: _Told, before: Member) -> None:
        member, process = told.member, told.member.process
        (order, at), told.move = told.move or (None, self._now), None
        moved: dict[str, Any] = {"gpu_bytes": process.image_bytes, "parked": process.parked}
        if isinstance(order, Evict):
            kind, told.is_away = Kind.FREEZE if told.is_away else Kind.SLEEP, True
            self._add(told, kind, order.reason, at, others=self._subjects(order.waiters), **moved)
        if told.is_away == _is_away(member):
            if isinstance(order, Thaw):  # no snapshot has shown it running yet
                told.move = order, at
            return None
        told.is_away = not told.is_away
        if told.is_away:
            who = process.freezer.operator if process.freezer else "another tool"
            reason = process.freeze_cause or f"{who} asked for it"
            return self._add(told, Kind.FREEZE, reason, **moved)
        record = process.record_of_change(told.at_rest)
        who, cause = (record.operator, record.cause) if record else ("another tool", "")
        reason = order.reason if isinstance(order, Thaw) else cause or f"{who} asked for it"
        kind = Kind.WAKE if member.sharing.wakes > before.sharing.wakes else Kind.THAW
        if told.wait and not told.reason:
            told.is_away = True
            self._add_wait(told, told.wait, reports.BEING_THAWED, ())
            told.is_away = False
        return self._end_wait(told, kind, reason) if told.wait else self._add(told, kind, reason)

    def _follow_wait(self, told: _Told, wait: Wait) -> None:
        told.wait, reason = wait, told.member.sharing.waits_for
        if not (reason or told.reason) and isinstance(told.member.place, Returning):
            reason = reports.BEING_THAWED
        if not reason or (told.reason and self._now < told.at + _SECONDS_BETWEEN_REASONS):
            return
        known = {each.pid for each in told.in_the_way}
        if reason != reports.MAKING_ROOM:
            is_news = reason != told.reason
        elif wait.in_the_way:  # those whose turn it has waited out are in its way until they leave
            is_news = not known.issuperset(wait.in_the_way)
            reason = f"Room is being made by moving {', '.join(map(str, wait.in_the_way))}"
        else:
            is_news = not told.reason and self._now >= wait.since + _SECONDS_BETWEEN_REASONS
        if is_news:
            self._add_wait(told, wait, reason, self._subjects(wait.in_the_way))

    def _add_wait(self, told: _Told, wait: Wait, reason: str, others: tuple[Subject, ...]) -> None:
        at = self._now if told.reason else wait.since
        told.reason, told.in_the_way = reason, others
        process, request = told.member.process, told.member.process.room_request
        count = (process.image_bytes or 0) * told.is_away + ((request and request.bytes) or 0)
        self._add(told, Kind.WAIT, reason, at, others=others, gpu_bytes=count or None)

    def _end_wait(self, told: _Told, kind: Kind, reason: str, **facts: Any) -> None:
        """A request for room that had it at once was no wait, and is left out."""
        wait, was_told, others = told.wait, told.reason, told.in_the_way
        told.wait, told.reason, told.in_the_way, told.has_failed_calls = None, None, (), False
        if wait and (was_told or told.is_away):
            waited = max(0.0, self._now - wait.since)
            self._add(told, kind, reason, others=others, wait_seconds=waited, **facts)

    def _refuse(self, told: _Told, answer: Answer, ends_wait: bool) -> None:
        request, reason = answer.process.room_request, answer.reason
        if not request or told.refused_request == (request.serial, request.attempts):
            return
        told.refused_request = request.serial, request.attempts
        if told.refusal and told.refusal[1] == reason and not ends_wait:
            told.repeats += 1
            return
        self._add_repeats(told)
        told.refusal = self._now, reason, request.bytes
        add = self._end_wait if ends_wait else self._add
        add(told, Kind.REFUSAL, reason, gpu_bytes=request.bytes)

    def _add_repeats(self, told: _Told) -> None:
        if told.refusal and told.repeats:
            times = "once more" if told.repeats == 1 else f"{told.repeats} more times"
            self._add(told, Kind.REFUSAL, f"{told.refusal[1]}. This happened {times}")
        told.refusal, told.repeats = None, 0

    def _add(
        self, told: _Told, kind: Kind, reason: str, at: float | None = None, **facts: Any
    ) -> None:
        """An event may be dated back, but never to before the member's last one."""
        told.at = max(told.at, self._now if at is None else min(at, self._now))
        reason = obstacles.with_pids_only(reason, self._snapshot)
        wall_time = told.at + self._snapshot.taken_at - (self._snapshot.uptime or 0)
        facts = {"place": told.place} | facts
        self._events.append(Event(wall_time, kind, told.subject, reason=reason, **facts))

    def _subjects(self, pids: Iterable[int]) -> tuple[Subject, ...]:
        def subject(pid: int) -> Subject:
            if process := self._snapshot.process(pid):
                return self._subject(process)
            key, name = key_of(ProcessId(pid, 0), self._boot), self._snapshot.holder_names.get(pid)
            return Subject(key, pid, UNKNOWN, command=name)

        return tuple(map(subject, pids))

    def _subject(self, process: Process) -> Subject:
        title, command, uuids = _names(process)
        gpus = tuple(gpu.index for gpu in self._snapshot.gpus if gpu.uuid in uuids)
        key = key_of(process.id, self._boot)
        return Subject(key, process.pid, process.user, process.uid, title, command, gpus)


def _names(process: Process) -> tuple[str | None, str, tuple[str, ...]]:
    return process.title, process.command, reports.gpus_of(process)


def _is_away(member: Member) -> bool:
    place = member.place
    return not isinstance(place.before if isinstance(place, Leaving) else place, Running)
