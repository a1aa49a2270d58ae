"""Where the journal's SQLite files are, what is in them, and how one is opened.

Times are seconds since the epoch. Version 1 had only the account's three tables.
"""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta

from ckpttui.errors import BadFile
from ckpttui.model import ProcessId
from ckpttui.records.host import Host
from ckpttui.support import paths

VERSION = 2
DAY = 86400
# While a process is shared, its `last_at` is renewed at least this often.
RENEWAL_SECONDS = 10.0
LATEST_TIME = 2**36  # later ones cannot be shown as a date
Figure = Annotated[float, Meta(ge=0, le=LATEST_TIME)]

_EXTRACTS = Path("/var/lib/ckpttui/journal")
_LOCK_TIMEOUT = 5.0
# `awake`, `waiting` and `away` are all the seconds that the process has spent so until `at`. Two
# look-ups therefore tell how it spent any stretch of time, however many events lie in between.
_TABLES = {
    "events": """(
        id INTEGER PRIMARY KEY, at REAL, place INTEGER, awake REAL, waiting REAL, away REAL,
        process INTEGER, kind TEXT, reason TEXT, others TEXT, wait_seconds REAL,
        gpu_bytes INTEGER, parked INTEGER)""",
    "processes": """(
        key INTEGER PRIMARY KEY, pid INTEGER, user TEXT, uid INTEGER, title TEXT, command TEXT,
        gpus TEXT, first_at REAL, last_at REAL,
        at REAL, place INTEGER, awake REAL, waiting REAL, away REAL)""",
    "totals": """(
        start INTEGER, user TEXT, freed_byte_seconds REAL, sleeps INTEGER, wakes INTEGER,
        longest_wait REAL, PRIMARY KEY (start, user)) WITHOUT ROWID""",
    "waits": """(
        start INTEGER, user TEXT, seconds REAL, count INTEGER,
        PRIMARY KEY (start, user, seconds)) WITHOUT ROWID""",
    "give_ways": """(
        at REAL, user TEXT, job TEXT, to_user TEXT, to_job TEXT, gpu_bytes INTEGER, seconds REAL,
        PRIMARY KEY (at, job, to_job)) WITHOUT ROWID""",
}
_INDEXES = {
    "events_by_time": "events (at)",
    "events_by_process": "events (process, at)",
    "processes_by_time": "processes (last_at)",
}


class Locations(NamedTuple):
    own: Path  # the journal of this user's sharers, which for root covers the whole host
    extracts: Path  # the directory in which root keeps each user's part of its journal

    @classmethod
    def on(cls, host: Host) -> "Locations":
        if host.history_directory:
            directory = host.history_directory.parent
            return cls(directory / "usage.sqlite", directory / "journal")
        return cls(paths.state_directory() / "usage.sqlite", _EXTRACTS)

    def extract(self, uid: int) -> Path:
        return self.extracts / f"{uid}.sqlite"


class Damaged(BadFile):
    pass


def key_of(process: ProcessId, boot: str) -> int:
    digest = hashlib.blake2b(f"{boot} {process.pid} {process.started}".encode(), digest_size=8)
    return int.from_bytes(digest.digest(), "big", signed=True)


def storable(text: str) -> str:
    """A name or a command line need not be UTF-8."""
    return text.encode(errors="replace").decode()


def uri(path: Path, mode: str) -> str:
    return f"{path.absolute().as_uri()}?mode={mode}"


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """It migrates nothing, since a sharer of the earlier release may still be writing."""
    # With `rw`, SQLite undoes a write that a kill cut short, if this user may write to the file.
    with _connected(path, "rw", _LOCK_TIMEOUT) as (database, version):
        if version < VERSION:
            present = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            for name in _TABLES.keys() - present:
                database.execute(f"CREATE TEMP TABLE {name} {_TABLES[name]}")
        yield database


@contextmanager
def writing(path: Path, lock_timeout: float = _LOCK_TIMEOUT) -> Iterator[sqlite3.Connection]:
    """Makes or migrates the file first. What is done inside is one transaction."""
    with _connected(path, "rwc", lock_timeout) as (database, version), database:
        database.execute("BEGIN IMMEDIATE")
        if version < VERSION:
            path.chmod(0o600)  # it will hold command lines
            for name, columns in _TABLES.items():
                database.execute(f"CREATE TABLE IF NOT EXISTS {name} {columns}")
            for name, columns in _INDEXES.items():
                database.execute(f"CREATE INDEX IF NOT EXISTS {name} ON {columns}")
            database.execute(f"PRAGMA user_version = {VERSION}")
        yield database


@contextmanager
def _connected(path: Path, mode: str, timeout: float) -> Iterator[tuple[sqlite3.Connection, int]]:
    try:
        if mode == "rwc" and not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Nobody else must get to open it, even while it is empty.
            os.close(os.open(path, os.O_CREAT | os.O_RDONLY, 0o600))
        with closing(sqlite3.connect(uri(path, mode), timeout, uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise BadFile(f"{path} is from a later ckpttui. Upgrade to use it")
            yield database, version
    except sqlite3.OperationalError as error:
        is_held = "locked" in str(error)  # Python 3.10 gives no error code
        advice = "Close the program that holds it" if is_held else "Check its disk and owner"
        raise BadFile(f"Cannot use {path}: {error}. {advice}") from None
    except sqlite3.DatabaseError as error:
        raise Damaged(f"Cannot use {path}: {error}. Move it away to start anew") from None
    except OSError as error:
        raise BadFile(f"Cannot use {path}: {error.strerror}") from None
