"""Writes a sharer's events on a thread of its own, so that a slow disk delays nobody."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping

from ckpttui.errors import BadFile
from ckpttui.journal import account, database, extracts
from ckpttui.journal.database import DAY, RENEWAL_SECONDS, Locations
from ckpttui.journal.writer import Writer
from ckpttui.model.journal import Event, Place, Subject
from ckpttui.model.usage import UserUsage
from ckpttui.support.text import printable

RECENT_DAYS = 7
_SHORTEST_INTERVAL = 0.5
_MOST_UNWRITTEN_EVENTS = 100_000
_REST_PER_READ = 500  # `recent` is read again after this many times what that last took


class Recorder:
    def __init__(self, locations: Locations, complain: Callable[[str], None]) -> None:
        self.recent: tuple[UserUsage, ...] = ()  # the totals of the last `RECENT_DAYS`
        self.problem: str | None = None  # with the latest write
        self._locations, self._writer, self._complain = locations, Writer(locations), complain
        self._lock = threading.Lock()
        self._has_news, self._closed = threading.Event(), threading.Event()
        self._events: deque[Event] = deque(maxlen=_MOST_UNWRITTEN_EVENTS)
        self._shared: Mapping[Subject, int] = {}
        self._places: dict[int, Place] = {}  # of the shared processes, by their keys
        self._freed: dict[str, float] = defaultdict(float)
        self._outdated_extracts: set[str] = set()
        self._counted_at = self._next_read_at = self._renewed_at = 0.0
        self._all_extracts_updated_on: float | None = None
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def record(self, events: Iterable[Event], shared: Mapping[Subject, int]) -> None:
        """`shared` has every shared process, with the bytes that it now leaves to others."""
        with self._lock:
            self._count_freed_memory()
            self._shared = shared
            for event in events:
                self._events.append(event)
                self._places[event.subject.key] = event.place
                if event.place is Place.UNWATCHED:
                    del self._places[event.subject.key]
            if self._events:
                self._has_news.set()

    def close(self) -> None:
        self._closed.set()
        self._has_news.set()
        self._thread.join(RENEWAL_SECONDS)

    def _count_freed_memory(self) -> None:
        now = time.monotonic()
        for subject, count in self._shared.items():
            if count:
                self._freed[subject.user] += count * (now - self._counted_at)
        self._counted_at = now

    def _keep_writing(self) -> None:
        while not self._closed.is_set():
            self._write()
            self._closed.wait(_SHORTEST_INTERVAL)
            self._has_news.wait(RENEWAL_SECONDS - (time.monotonic() - self._renewed_at))
        self._write()

    def _write(self) -> None:
        problem = self._try_to_write()
        self.problem = problem and printable(problem)
        if problem:
            self._complain(problem)

    def _try_to_write(self) -> str | None:
        try:
            self._write_journal()
            if (began := time.monotonic()) >= self._next_read_at and self._writer.path.exists():
                with database.reading(self._writer.path) as journal:
                    since = time.time() - RECENT_DAYS * DAY
                    self.recent = tuple(account.users([journal], since, database.LATEST_TIME))
                self._next_read_at = began + _REST_PER_READ * (time.monotonic() - began)
        except BadFile as error:
            return f"The journal is not being written. {error}"
        try:
            self._write_extracts()
        except BadFile as error:
            return f"A user's part of the journal is out of date. {error}"
        return None

    def _write_journal(self) -> None:
        """Between two renewals, only the users who have an event are written."""
        with self._lock:
            if not self._closed.is_set():
                self._has_news.clear()
            self._count_freed_memory()
            events, now = list(self._events), time.time()
            self._events.clear()
            users = {each.subject.user for each in events}
            if self._closed.is_set() or self._counted_at >= self._renewed_at + RENEWAL_SECONDS:
                self._renewed_at = self._counted_at
                users |= {each.user for each in self._shared} | self._freed.keys()
            shared = [each for each in self._shared if each.user in users]
            places = self._places.copy()
            freed = {user: self._freed.pop(user) for user in users & self._freed.keys()}
        try:
            if users:
                self._writer.add(events, now, shared, freed, places)
                self._outdated_extracts |= users
        except BadFile:
            with self._lock:
                self._events = deque([*events, *self._events], _MOST_UNWRITTEN_EVENTS)
                for user, byte_seconds in freed.items():
                    self._freed[user] += byte_seconds
            raise

    def _write_extracts(self) -> None:
        now = time.time()
        if now // DAY != self._all_extracts_updated_on and self._writer.path.exists():
            self._all_extracts_updated_on = now // DAY
            self._writer.add([], now)  # it may be an earlier release's, or have old rows to drop
            extracts.update_all(self._locations, now)
        else:
            extracts.update(self._locations, self._outdated_extracts, now)
        self._outdated_extracts.clear()
