"""Adds to this user's journal, and keeps it within its bounds."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import astuple

from ckpttui.journal import account, database, rows
from ckpttui.journal.account import DAYS_IN_DETAIL
from ckpttui.journal.database import DAY, Figure, Locations
from ckpttui.journal.rows import MARK, SUBJECT, Mark
from ckpttui.model.journal import Event, Kind, Place, Subject
from ckpttui.model.usage import GiveWay

MOST_EVENTS = 2_500_000
_LARGEST_INTEGER = 2**63 - 1  # a program may ask for more bytes than SQLite can count
_SILENT_END = "nothing was heard from its sharer after this"
_BEGUN_ANEW = "it already was when this journal was begun"


class Writer:
    """Every method raises `BadFile` if the file cannot be used."""

    def __init__(self, locations: Locations) -> None:
        self.path = locations.own
        self._compacted_on: float | None = None

    def add(
        self,
        events: Sequence[Event],
        now: float,
        shared: Iterable[Subject] = (),
        freed: Mapping[str, float] | None = None,
        places: Mapping[int, Place] | None = None,
    ) -> None:
        """`shared` are still shared `now`. `freed` has each user's byte-seconds for the account.

        `places` has where each is, by its key, for a journal that has been moved away meanwhile.
        """
        with database.writing(self.path) as journal:
            for event in events:
                _append(journal, event)
            for subject in shared:
                place = (places or {}).get(subject.key)
                if place is not None and not _has_events(journal, subject):
                    _append(journal, Event(now, Kind.SHARED, subject, place, _BEGUN_ANEW))
                _name(journal, subject, now)
            account.add(journal, events, freed or {}, now)
            journal.execute(
                "DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", (MOST_EVENTS,)
            )
            self._compact(journal, now)

    def add_give_way(self, event: GiveWay) -> None:
        """Call it again with `seconds` filled in, once the job runs again."""
        with database.writing(self.path) as journal:
            account.add_give_way(journal, event)

    def _compact(self, journal: sqlite3.Connection, now: float) -> None:
        """A clock that is set far ahead deletes nothing: age counts from the newest earlier day."""
        today = now // DAY * DAY
        if today == self._compacted_on:
            return
        self._compacted_on = today
        (latest,) = journal.execute(
            "SELECT max((SELECT coalesce(max(start), 0) FROM totals WHERE start < :today), "
            "(SELECT coalesce(max(at), 0) FROM events WHERE at < :today))",
            {"today": today},
        ).fetchone()
        account.compact(journal, latest)
        oldest = latest - DAYS_IN_DETAIL * DAY
        journal.execute("DELETE FROM events WHERE at < ?", (oldest,))
        journal.execute(
            "DELETE FROM processes WHERE last_at < ? OR last_at < (SELECT min(at) FROM events)",
            (oldest,),
        )


def _name(journal: sqlite3.Connection, subject: Subject, at: float) -> None:
    journal.execute(
        f"INSERT INTO processes ({SUBJECT}, last_at) VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
        f"ON CONFLICT (key) DO UPDATE SET ({SUBJECT}, last_at) = "
        f"({', '.join(f'excluded.{each}' for each in SUBJECT.split(', '))}, excluded.last_at)",
        (*rows.of_subject(subject), at),
    )


def _append(journal: sqlite3.Connection, event: Event) -> None:
    subject = event.subject
    known = journal.execute(
        f"SELECT last_at, {MARK} FROM processes WHERE key = ?", (subject.key,)
    ).fetchone()
    mark = known and rows.checked(known[1:], Mark)
    if mark and mark.place is not Place.UNWATCHED and event.kind is Kind.SHARED:
        # Its last sharer was killed. Nobody knows what it did between the two.
        (last_at,) = rows.checked(known[:1], tuple[Figure]) or (mark.at,)
        ended_at = min(max(last_at, mark.at), event.at)
        ending = Event(ended_at, Kind.UNSHARED, subject, Place.UNWATCHED, _SILENT_END)
        mark = _insert(journal, ending, mark)
    mark = _insert(journal, event, mark or Mark(event.at))
    _name(journal, subject, event.at)
    journal.execute(
        f"UPDATE processes SET ({MARK}) = (?, ?, ?, ?, ?), "
        "first_at = min(coalesce(first_at, ?), ?) WHERE key = ?",
        (*astuple(mark), event.at, event.at, subject.key),
    )
    for other in event.others:
        # One that is not shared is kept for its name alone, for as long as the event is.
        if not _has_events(journal, other):
            _name(journal, other, event.at)


def _has_events(journal: sqlite3.Connection, subject: Subject) -> bool:
    query = "SELECT 1 FROM processes WHERE key = ? AND first_at IS NOT NULL"
    return bool(journal.execute(query, (subject.key,)).fetchone())


def _insert(journal: sqlite3.Connection, event: Event, before: Mark) -> Mark:
    mark = before.moved(event.at, event.place)
    journal.execute(
        "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *astuple(mark),
            event.subject.key,
            event.kind.value,
            rows.text(event.reason),
            rows.of_others(event.others),
            event.wait_seconds,
            event.gpu_bytes and min(event.gpu_bytes, _LARGEST_INTEGER),
            event.parked,
        ),
    )
    return mark
