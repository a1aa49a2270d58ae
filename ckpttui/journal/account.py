"""The journal's sums for each user and period, which are kept for longer than its events."""

import math
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import astuple

from ckpttui.journal.database import DAY, LATEST_TIME, storable
from ckpttui.model.journal import Event, Kind
from ckpttui.model.usage import GiveWay, UserUsage
from ckpttui.support.text import GIB, UNKNOWN

PERIOD = 300
DAYS_IN_DETAIL, DAYS_KEPT = 35, 400  # between the two, a period is a whole day
MOST_GIVE_WAYS = 10_000


def _is_figure(column: str) -> str:
    """SQLite lets any column hold NULL, text or infinity. It orders text after every number."""
    return f"{column} BETWEEN 0 AND 1e30"


def _figure(column: str) -> str:
    """A value that is no figure counts as 0, so that it spoils no sum."""
    return f"CASE WHEN {_is_figure(column)} THEN {column} ELSE 0 END"


def _adding(column: str) -> str:
    return f"{column} = {_figure(column)} + {_figure(f'excluded.{column}')}"


_ADD_TO_TOTALS = f"""
ON CONFLICT (start, user) DO UPDATE SET
    {_adding("freed_byte_seconds")}, {_adding("sleeps")}, {_adding("wakes")},
    longest_wait = max({_figure("longest_wait")}, {_figure("excluded.longest_wait")})"""
_ADD_TO_WAITS = f"ON CONFLICT (start, user, seconds) DO UPDATE SET {_adding('count')}"
_READ_TOTALS = f"""
SELECT CAST(user AS TEXT), total({_figure("freed_byte_seconds")}), total({_figure("sleeps")}),
    total({_figure("wakes")}), max({_figure("longest_wait")})
FROM totals WHERE start >= ? AND start < ? GROUP BY 1"""
_READ_WAITS = f"""
SELECT CAST(user AS TEXT), seconds, total(count) FROM waits
WHERE start >= ? AND start < ? AND {_is_figure("seconds")} AND {_is_figure("count")} AND count >= 1
GROUP BY 1, 2"""
_OLD_DETAIL = f"WHERE start < ? AND start % {DAY} != 0"


@dataclass
class _Sums:
    freed_byte_seconds: float = 0.0
    sleeps: int = 0
    wakes: int = 0
    longest_wait: float = 0.0
    waits: Counter[float] = field(default_factory=Counter)


def add(
    database: sqlite3.Connection, events: Iterable[Event], freed: Mapping[str, float], now: float
) -> None:
    """`freed` has the byte-seconds that each user's sleepers have newly left to others."""
    added: dict[tuple[float, str], _Sums] = defaultdict(_Sums)
    for user, byte_seconds in freed.items():
        added[now // PERIOD * PERIOD, storable(user)].freed_byte_seconds += byte_seconds
    for event in events:
        waited = event.wait_seconds
        if event.kind in (Kind.SLEEP, Kind.WAKE) or waited is not None:
            sums = added[event.at // PERIOD * PERIOD, storable(event.subject.user)]
            sums.sleeps += event.kind is Kind.SLEEP
            sums.wakes += event.kind is Kind.WAKE
            if waited is not None:
                sums.longest_wait = max(sums.longest_wait, waited)
                # Two significant digits bound the number of rows.
                sums.waits[float(f"{round(waited, 3):.2g}")] += 1
    for key, sums in added.items():
        database.execute(
            f"INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?) {_ADD_TO_TOTALS}",
            (*key, sums.freed_byte_seconds, sums.sleeps, sums.wakes, sums.longest_wait),
        )
        database.executemany(
            f"INSERT INTO waits VALUES (?, ?, ?, ?) {_ADD_TO_WAITS}",
            ((*key, *each) for each in sums.waits.items()),
        )


def add_give_way(database: sqlite3.Connection, event: GiveWay) -> None:
    database.execute(
        "INSERT OR REPLACE INTO give_ways VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(event)
    )
    database.execute(
        "DELETE FROM give_ways WHERE at <= "
        "(SELECT at FROM give_ways ORDER BY at DESC LIMIT 1 OFFSET ?)",
        (MOST_GIVE_WAYS,),
    )


def compact(database: sqlite3.Connection, latest: float) -> None:
    """Makes days of the old periods, and deletes the oldest. Ages count from `latest`."""
    old, day = (latest // DAY * DAY - DAYS_IN_DETAIL * DAY,), f"start / {DAY} * {DAY}"
    database.execute(
        f"INSERT INTO totals SELECT {day}, user, freed_byte_seconds, sleeps, wakes, "
        f"longest_wait FROM totals {_OLD_DETAIL} {_ADD_TO_TOTALS}",
        old,
    )
    database.execute(
        f"INSERT INTO waits SELECT {day}, user, seconds, count FROM waits "
        f"{_OLD_DETAIL} {_ADD_TO_WAITS}",
        old,
    )
    for table in ("totals", "waits"):
        database.execute(f"DELETE FROM {table} {_OLD_DETAIL}", old)
        database.execute(f"DELETE FROM {table} WHERE start < ?", (latest - DAYS_KEPT * DAY,))


def users(databases: Iterable[sqlite3.Connection], since: float, until: float) -> list[UserUsage]:
    """Whoever has freed the most comes first."""
    found: dict[str, _Sums] = defaultdict(_Sums)
    periods = _periods(since, until)
    for database in databases:
        for user, seconds, count in database.execute(_READ_WAITS, periods):
            found[user].waits[seconds] += int(count)
        for user, freed, sleeps, wakes, longest in database.execute(_READ_TOTALS, periods):
            sums = found[user]
            sums.freed_byte_seconds += freed
            sums.sleeps, sums.wakes = sums.sleeps + int(sleeps), sums.wakes + int(wakes)
            sums.longest_wait = max(sums.longest_wait, longest)
    return [
        UserUsage(
            user,
            sums.freed_byte_seconds / GIB / 3600,
            sums.sleeps,
            sums.wakes,
            *_median_and_longest(sums.waits, sums.longest_wait),
            sums.waits.total(),
        )
        for user, sums in sorted(found.items(), key=lambda x: (-x[1].freed_byte_seconds, x[0]))
    ]


def give_ways(database: sqlite3.Connection, since: float, until: float) -> list[GiveWay]:
    rows = database.execute(
        "SELECT at, coalesce(CAST(user AS TEXT), :unknown), CAST(job AS TEXT), "
        "coalesce(CAST(to_user AS TEXT), :unknown), CAST(to_job AS TEXT), "
        f"CAST({_figure('gpu_bytes')} AS INTEGER), "
        f"CASE WHEN {_is_figure('seconds')} THEN seconds END "
        "FROM give_ways WHERE at >= :since AND at < :until ORDER BY at",
        {"unknown": UNKNOWN, "since": max(since, 0), "until": min(until, LATEST_TIME)},
    )
    return [GiveWay(*row) for row in rows]


def _periods(since: float, until: float) -> tuple[float, float]:
    """A period counts in full, and a day goes to the side that has more of it.

    So the reports for two months that follow each other add up, in any time zone.
    """
    in_detail_from = time.time() - DAYS_IN_DETAIL * DAY
    first = since // PERIOD * PERIOD if since > in_detail_from else _nearest_day(since)
    return first, until if until > in_detail_from else _nearest_day(until)


def _nearest_day(at: float) -> float:
    return math.floor(at / DAY + 0.5) * DAY


def _median_and_longest(waits: Counter[float], longest: float) -> tuple[float | None, float | None]:
    """`longest` is exact, and 0 if it was lost. The waits are rounded."""
    if not waits:
        return None, None
    longest = longest or max(waits)
    return min(_median(waits), longest), longest


def _median(counts: Counter[float]) -> float:
    values = sorted(counts)
    running = list(zip(values, accumulate(counts[each] for each in values), strict=True))
    total = running[-1][1]
    middles = ((total + 1) // 2, total // 2 + 1)
    return sum(next(value for value, upto in running if upto >= at) for at in middles) / 2
