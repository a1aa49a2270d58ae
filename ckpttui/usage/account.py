"""The SQLite file behind `ckpttui usage`. Times are seconds since the epoch.

Figures are added up by user and period, so the file grows with neither processes nor events.
"""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from msgspec.structs import astuple

from ckpttui.errors import BadFile
from ckpttui.host.system import Host
from ckpttui.model.usage import GiveWay, UserUsage
from ckpttui.support import paths
from ckpttui.support.text import GIB, UNKNOWN

VERSION = 1
PERIOD, DAY = 300, 86400
DAYS_IN_DETAIL, DAYS_KEPT = 35, 400  # between the two, a period is a whole day
MOST_GIVE_WAYS = 10_000
_LOCK_TIMEOUT = 5.0
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS totals (
    start INTEGER, user TEXT, freed_byte_seconds REAL, sleeps INTEGER, wakes INTEGER,
    longest_wait REAL, PRIMARY KEY (start, user)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS waits (
    start INTEGER, user TEXT, seconds REAL, count INTEGER,
    PRIMARY KEY (start, user, seconds)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS give_ways (
    at REAL, user TEXT, job TEXT, to_user TEXT, to_job TEXT, gpu_bytes INTEGER, seconds REAL,
    PRIMARY KEY (at, job, to_job)) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
"""
_LATEST_TIME = 2**36  # later ones cannot be shown as a date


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
FROM totals WHERE start >= ? GROUP BY 1 ORDER BY 2 DESC, 1"""
_READ_WAITS = f"""
SELECT CAST(user AS TEXT), seconds, total(count) FROM waits
WHERE start >= ? AND {_is_figure("seconds")} AND {_is_figure("count")} AND count >= 1
GROUP BY 1, 2"""
_OLD_DETAIL = f"WHERE start < ? AND start % {DAY} != 0"


@dataclass
class Additions:
    """What has happened to one user's processes since the account was last written."""

    freed_byte_seconds: float = 0.0
    sleeps: int = 0
    wakes: int = 0
    waits: list[float] = field(default_factory=list)


class Account:
    """Every method raises `BadFile` if the file cannot be used. Any thread may call them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._compacted_on: int | None = None

    @classmethod
    def of(cls, host: Host) -> "Account":
        """This user's own, which for root's sharer covers the whole host."""
        directory = host.history_directory.parent if host.history_directory else None
        return cls((directory or paths.state_directory()) / "usage.sqlite")

    def add(self, by_user: dict[str, Additions], at: float) -> None:
        start = int(at // PERIOD * PERIOD)
        with self._open() as database:
            for name, new in by_user.items():
                user = name.encode(errors="replace").decode()  # a name need not be UTF-8
                totals = (new.freed_byte_seconds, new.sleeps, new.wakes, max(new.waits, default=0))
                database.execute(
                    f"INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?) {_ADD_TO_TOTALS}",
                    (start, user, *totals),
                )
                # Two significant digits bound the number of rows.
                rounded = Counter(float(f"{round(each, 3):.2g}") for each in new.waits)
                database.executemany(
                    f"INSERT INTO waits VALUES (?, ?, ?, ?) {_ADD_TO_WAITS}",
                    ((start, user, *each) for each in rounded.items()),
                )
            self._compact(database, at)

    def record_give_way(self, event: GiveWay) -> None:
        """Call it again with `seconds` filled in, once the job runs again."""
        with self._open() as database:
            database.execute(
                "INSERT OR REPLACE INTO give_ways VALUES (?, ?, ?, ?, ?, ?, ?)", astuple(event)
            )
            database.execute(
                "DELETE FROM give_ways WHERE at <= "
                "(SELECT at FROM give_ways ORDER BY at DESC LIMIT 1 OFFSET ?)",
                (MOST_GIVE_WAYS,),
            )
            self._compact(database, event.at)

    def users(self, since: float = 0) -> list[UserUsage]:
        """The period in which `since` falls counts in full."""
        if not self.path.exists():
            return []
        period = PERIOD if since > time.time() - DAYS_IN_DETAIL * DAY else DAY
        start = (since // period * period,)
        waits: dict[str, Counter[float]] = defaultdict(Counter)
        with self._open() as database:
            for user, seconds, count in database.execute(_READ_WAITS, start):
                waits[user][seconds] = int(count)
            totals = database.execute(_READ_TOTALS, start).fetchall()
        return [
            UserUsage(
                user,
                freed / GIB / 3600,
                int(sleeps),
                int(wakes),
                *_median_and_longest(waits[user], longest),
                waits[user].total(),
            )
            for user, freed, sleeps, wakes, longest in totals
        ]

    def give_ways(self, since: float = 0) -> list[GiveWay]:
        if not self.path.exists():
            return []
        with self._open() as database:
            rows = database.execute(
                "SELECT at, coalesce(CAST(user AS TEXT), :unknown), CAST(job AS TEXT), "
                "coalesce(CAST(to_user AS TEXT), :unknown), CAST(to_job AS TEXT), "
                f"CAST({_figure('gpu_bytes')} AS INTEGER), "
                f"CASE WHEN {_is_figure('seconds')} THEN seconds END "
                "FROM give_ways WHERE at BETWEEN :since AND :latest ORDER BY at",
                {"unknown": UNKNOWN, "since": since, "latest": _LATEST_TIME},
            )
            return [GiveWay(*row) for row in rows]

    def _compact(self, database: sqlite3.Connection, at: float) -> None:
        """A clock that is set far ahead deletes nothing: age counts from the newest earlier day."""
        today = int(at // DAY * DAY)
        if today == self._compacted_on:
            return
        self._compacted_on = today
        (latest,) = database.execute(
            "SELECT coalesce(max(start), 0) FROM totals WHERE start < ?", (today,)
        ).fetchone()
        old = (latest // DAY * DAY - DAYS_IN_DETAIL * DAY,)
        day = f"start / {DAY} * {DAY}"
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

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """What is done inside is one transaction."""
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, _LOCK_TIMEOUT)) as database:
                database.text_factory = lambda text: text.decode(errors="replace")
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise BadFile(f"{self.path} is from a later ckpttui. Upgrade to use it")
                if not version:
                    database.executescript(_SCHEMA)
                with database:
                    yield database
        except sqlite3.OperationalError as error:
            raise BadFile(f"Cannot use {self.path}: {error}. Check its disk and owner") from None
        except sqlite3.DatabaseError as error:
            raise BadFile(f"Cannot use {self.path}: {error}. Move it away to start anew") from None
        except OSError as error:
            raise BadFile(f"Cannot use {self.path}: {error.strerror}") from None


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
