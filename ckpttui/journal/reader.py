"""Reads all of the journal that this user may: their own sharers', and their part of root's."""

import heapq
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec import Struct

from ckpttui.journal import account, database, rows
from ckpttui.journal.database import LATEST_TIME, RENEWAL_SECONDS, Figure, Locations
from ckpttui.journal.rows import MARK, SUBJECT, Mark
from ckpttui.model.journal import Event, Kind, Life, Place, Spent, Subject
from ckpttui.model.usage import GiveWay, UserUsage

# The file is not held while its reader is slow, as a pager is, since that would hold the sharer up.
_EVENTS_AT_ONCE = 2000
_SELECT_EVENTS = f"""
SELECT id, at, kind, process, place, reason, others, CASE kind WHEN '{Kind.WAIT}' THEN (
    SELECT max(0.0, later.waiting - events.waiting) FROM events AS later
    WHERE later.process = events.process AND later.at >= events.at AND later.id > events.id
        AND (later.kind = '{Kind.WAIT}' OR later.place != {Place.WAITING:d})
    ORDER BY later.at, later.id LIMIT 1
) ELSE wait_seconds END, gpu_bytes, parked FROM events"""
_SELECT_LIVES = f"SELECT {SUBJECT}, first_at, last_at, place FROM processes"
_SELECT_MARKS = f"""
WITH RECURSIVE edges(n) AS (SELECT :first UNION ALL SELECT n + 1 FROM edges WHERE n < :last)
SELECT {MARK} FROM edges LEFT JOIN events ON id = (
    SELECT id FROM events WHERE process = :key AND at <= :start + n * :step
    ORDER BY at DESC, id DESC LIMIT 1
) ORDER BY n"""


class _EventRow(Struct, array_like=True):
    id: int
    at: Figure
    kind: Kind
    process: int
    place: Place
    reason: str
    others: str | None
    wait_seconds: Figure | None
    gpu_bytes: int | None
    parked: int


class _LifeRow(rows.ProcessRow):
    first_at: Figure
    last_at: Figure
    place: Place

    def known_until(self, now: float) -> float:
        """Until now, if its sharer has been heard from as often as it should be."""
        is_fresh = now - self.last_at < 1.5 * RENEWAL_SECONDS
        return now if is_fresh and self.place is not Place.UNWATCHED else self.last_at


class Reader:
    """Every method raises `BadFile` if a file cannot be used. Any thread may call them."""

    def __init__(self, locations: Locations) -> None:
        self._locations = locations

    def users(self, since: float = 0, until: float = LATEST_TIME) -> list[UserUsage]:
        return account.users(self._open(), since, until)

    def give_ways(self, since: float = 0, until: float = LATEST_TIME) -> list[GiveWay]:
        found = (x for journal in self._open() for x in account.give_ways(journal, since, until))
        return sorted(found, key=lambda each: each.at)

    def events(
        self,
        since: float = 0,
        until: float = LATEST_TIME,
        users: Collection[str] = (),
        pids: Collection[int] = (),
    ) -> Iterator[Event]:
        """The oldest comes first. `users` and `pids` narrow it down, unless they are empty."""
        give_ways = () if pids else self.give_ways(since, until)
        of_jobs = (_as_event(x) for x in give_ways if not users or x.user in users)
        streams = (_stream(path, since, until, users, pids) for path in self._files())
        return heapq.merge(of_jobs, *streams, key=lambda each: each.at)

    def stamp(self) -> list[object]:
        """It changes with every new event."""
        latest = "SELECT id, at FROM events ORDER BY id DESC LIMIT 1"
        return [journal.execute(latest).fetchone() for journal in self._open()]

    def latest(self, count: int) -> list[Event]:
        """The oldest comes first."""
        found: list[Event] = []
        for journal in self._open():
            found += reversed(_events(journal, "ORDER BY id DESC LIMIT ?", count))
        return sorted(found, key=lambda each: each.at)[-count:]

    def lives(self, since: float, until: float) -> list[Life]:
        """The processes that were shared at some time between the two."""
        found: dict[int, Life] = {}
        now = time.time()
        for journal in self._open():
            chosen = journal.execute(
                f"{_SELECT_LIVES} WHERE last_at >= ? AND first_at <= ?",
                (since - 2 * RENEWAL_SECONDS, until),
            )
            for row in rows.sound(chosen.fetchall(), _LifeRow):
                first_at, last_at = row.first_at, row.known_until(now)
                if other := found.get(row.key):
                    first_at, last_at = min(first_at, other.first_at), max(last_at, other.last_at)
                if last_at >= since:
                    found[row.key] = Life(row.subject, first_at, last_at)
        return list(found.values())

    def spent(
        self, keys: Sequence[int], start: float, step: float, count: int
    ) -> dict[int, list[Spent]]:
        """How each process spent each of `count` stretches of time, which last `step` seconds."""
        found = {key: [Spent()] * count for key in keys}
        for journal in self._open():
            for key, stretches in found.items():
                for n, spent in _spent(journal, key, start, step, count):
                    stretches[n] = max(stretches[n], spent, key=_seconds)
        return found

    def around(self, key: int, since: float, until: float) -> list[Event]:
        """One process's events between the two, and those of any wait that reaches in."""
        edge = (
            "SELECT at FROM events WHERE process = :key "
            f"AND place != {Place.WAITING:d} AND at {{}} ORDER BY at {{}} LIMIT 1"
        )
        before, after = edge.format("<= :since", "DESC"), edge.format(">= :until", "ASC")
        found = []
        for journal in self._open():
            first, last = journal.execute(
                f"SELECT coalesce(({before}), 0), coalesce(({after}), {LATEST_TIME})",
                {"key": key, "since": since, "until": until},
            ).fetchone()
            where = "WHERE process = ? AND at BETWEEN ? AND ? ORDER BY at, id"
            found += _events(journal, where, key, first, last)
        return sorted(found, key=lambda each: each.at)

    def nearest_wait(self, key: int, at: float, later: bool) -> Event | None:
        """The process's first wait after that time, or its last one before."""
        where = f"WHERE process = ? AND kind = '{Kind.WAIT}' AND at "
        where += "> ? ORDER BY at LIMIT 1" if later else "< ? ORDER BY at DESC LIMIT 1"
        found = (x for journal in self._open() for x in _events(journal, where, key, at))
        return min(found, key=lambda each: abs(each.at - at), default=None)

    def longest_wait(self, since: float, until: float) -> Event | None:
        """The event that ended it, of all those between the two times."""
        where = (
            "WHERE id = (SELECT id FROM events WHERE at BETWEEN ? AND ? AND wait_seconds >= 0 "
            "ORDER BY wait_seconds DESC LIMIT 1)"
        )
        found = (x for journal in self._open() for x in _events(journal, where, since, until))
        return max(found, key=lambda each: each.wait_seconds or 0, default=None)

    def _files(self) -> list[Path]:
        own, extract = self._locations.own, self._locations.extract(os.geteuid())
        # On a simulated host all users have one directory, and what is in it may be root's.
        is_ours = os.path.exists(own) and (os.geteuid() == 0 or own.stat().st_uid != 0)
        return [own] * is_ours + [extract] * os.path.exists(extract)

    def _open(self) -> Iterator[sqlite3.Connection]:
        for path in self._files():
            with database.reading(path) as journal:
                yield journal


def _stream(
    path: Path, since: float, until: float, users: Collection[str], pids: Collection[int]
) -> Iterator[Event]:
    wanted: dict[str, list[object]] = {"user": [*map(database.storable, users)], "pid": [*pids]}
    tests = [f"{name} IN ({', '.join('?' * len(x))})" for name, x in wanted.items() if x]
    # The plus keeps SQLite on the index of times, so that it need not sort for every batch.
    chosen = f"AND +process IN (SELECT key FROM processes WHERE {' AND '.join(tests)})" * any(tests)
    query = (
        f"{_SELECT_EVENTS} WHERE (at, id) > (?, ?) AND at < ? {chosen} "
        f"ORDER BY at, id LIMIT {_EVENTS_AT_ONCE}"
    )
    last = (since, 0)
    while True:
        with database.reading(path) as journal:
            values = (*last, until, *wanted["user"], *wanted["pid"])
            batch = journal.execute(query, values).fetchall()
            events = _decoded(journal, batch)
        yield from events
        if len(batch) < _EVENTS_AT_ONCE:
            return
        last = (batch[-1][1], batch[-1][0])


def _events(journal: sqlite3.Connection, clauses: str, *values: object) -> list[Event]:
    return _decoded(journal, journal.execute(f"{_SELECT_EVENTS} {clauses}", values).fetchall())


def _decoded(journal: sqlite3.Connection, found: list[Any]) -> list[Event]:
    subjects: dict[int, Subject | None] = {}

    def named(key: int) -> Subject | None:
        if key not in subjects:
            query = f"SELECT {SUBJECT} FROM processes WHERE key = ?"
            row = rows.checked(journal.execute(query, (key,)).fetchone(), rows.ProcessRow)
            subjects[key] = row.subject if row else None
        return subjects[key]

    return [
        Event(
            row.at,
            row.kind,
            subject,
            row.place,
            row.reason,
            tuple(named(each.key) or each for each in rows.to_others(row.others)),
            row.wait_seconds,
            row.gpu_bytes,
            bool(row.parked),
        )
        for row in rows.sound(found, _EventRow)
        if (subject := named(row.process))
    ]


def _as_event(given: GiveWay) -> Event:
    job = Subject(0, None, given.user, title=f"job {given.job}")
    reason = f"job {given.to_job} ({given.to_user}) needed the GPU"
    return Event(
        given.at, Kind.GAVE_WAY, job, Place.AWAY, reason, (), given.seconds, given.gpu_bytes
    )


def _spent(
    journal: sqlite3.Connection, key: int, start: float, step: float, count: int
) -> Iterator[tuple[int, Spent]]:
    row = journal.execute(f"{_SELECT_LIVES} WHERE key = ?", (key,)).fetchone()
    if not (life := rows.checked(row, _LifeRow)):
        return
    known_until = life.known_until(time.time())
    first, last = (
        max(0, int((life.first_at - start) // step)),
        int((known_until - start) // step) + 1,
    )
    if first >= (last := min(count, last)):
        return
    # Before its oldest event that is still kept, nothing is known of it.
    oldest = journal.execute(
        f"SELECT {MARK} FROM events WHERE process = ? ORDER BY at, id LIMIT 1", (key,)
    ).fetchone()
    latest = f"SELECT {MARK} FROM processes WHERE key = ?"
    if not (fallback := rows.checked(oldest or journal.execute(latest, (key,)).fetchone(), Mark)):
        return
    edges = {"key": key, "start": start, "step": step, "first": first, "last": last}
    sums = [
        ((found[0] and rows.checked(found, Mark)) or fallback).spent_by(
            min(start + n * step, known_until)
        )
        for n, found in enumerate(journal.execute(_SELECT_MARKS, edges), first)
    ]
    for n, (old, new) in enumerate(pairwise(sums), first):
        parts = (new.awake - old.awake, new.waiting - old.waiting, new.away - old.away)
        yield n, Spent(*(min(max(round(each, 4), 0), step) for each in parts))


def _seconds(spent: Spent) -> float:
    return spent.awake + spent.waiting + spent.away
