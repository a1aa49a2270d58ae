"""Follows the end of the journal, for a screen."""

import time
from typing import NamedTuple

from ckpttui.journal.reader import Reader
from ckpttui.model.journal import Event


class Recent(NamedTuple):
    events: list[Event]  # the latest, of any process
    by_pid: dict[int, list[Event]]  # the last minutes of each process that is shared now


class Feed:
    def __init__(self, journal: Reader, count: int, seconds: float) -> None:
        self._journal, self._count, self._seconds = journal, count, seconds
        self._stamp: list[object] = []
        self._events: list[Event] = []
        self._by_key: dict[int, list[Event]] = {}

    def poll(self) -> Recent | None:
        """`None` if there is no new event. Raises `BadFile`."""
        if (stamp := self._journal.stamp()) == self._stamp:
            return None
        events, now = self._journal.latest(self._count), time.time()
        known = {(each.subject.key, each.at, each.kind) for each in self._events}
        new = [x.subject.key for x in events if (x.subject.key, x.at, x.kind) not in known]
        # If all are new, there may be more.
        kept = {} if len(new) == len(events) else self._by_key
        shared = [each.subject for each in self._journal.lives(now, now)]
        self._by_key = {
            x.key: kept[x.key]
            if x.key in kept and x.key not in new
            else self._journal.around(x.key, now - self._seconds, now)
            for x in shared
        }
        self._stamp, self._events = stamp, events
        return Recent(events, {x.pid: self._by_key[x.key] for x in shared if x.pid})
