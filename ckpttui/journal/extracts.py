"""Copies each user's part of root's journal to a file that only that user and root may read.

An extract stays root's, and an ACL lets its user read it. It is never read back, and can always be
made again. So whatever a user does with one, such as holding its lock, affects nobody else.
"""

import errno
import os
import sqlite3
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckpttui.errors import BadFile
from ckpttui.host.system import uid_of
from ckpttui.journal import database
from ckpttui.journal.database import DAY, Damaged, Locations, storable

_LOCK_TIMEOUT = 0.2
_OVERLAP_SECONDS = 3600  # what has changed in the journal may be dated a little earlier
# From linux/posix_acl.h and linux/posix_acl_xattr.h.
_ACL_VERSION, _OWNER, _USER, _GROUP, _MASK, _OTHERS, _NO_ID = 2, 1, 2, 4, 16, 32, 0xFFFFFFFF
_READ, _WRITE = 4, 2


def update(locations: Locations, users: Iterable[str], now: float) -> None:
    """Raises `BadFile` for the first extract that fails, once the others are done."""
    failures = []
    for user in sorted(set(users)) if os.geteuid() == 0 else ():
        if uid := uid_of(user):
            try:
                _update_one(locations, uid, user, now)
            except BadFile as error:
                failures.append(error)
    if failures:
        raise failures[0]


def update_all(locations: Locations, now: float) -> None:
    """Also those of users who have had no event for long, and deletes those that are empty."""
    if os.geteuid() != 0 or not locations.own.exists():
        return
    with database.reading(locations.own) as journal:
        found = journal.execute(
            "SELECT user FROM totals UNION SELECT user FROM processes WHERE first_at IS NOT NULL "
            "UNION SELECT user FROM give_ways UNION SELECT to_user FROM give_ways"
        )
        users = [user for (user,) in found if isinstance(user, str)]
    wanted = {locations.extract(uid) for uid in map(uid_of, users) if uid}
    for path in set(locations.extracts.glob("*.sqlite")) - wanted:
        with suppress(OSError):
            path.unlink()
    update(locations, users, now)


def _update_one(locations: Locations, uid: int, user: str, now: float) -> None:
    path = locations.extract(uid)
    try:
        _make_directory(path.parent)
        try:
            _copy(locations.own, path, uid, user, now)
        except Damaged:
            path.unlink()
            _copy(locations.own, path, uid, user, now)
        _let_read(path, uid)
    except OSError as error:
        advice = ". Put it on a file system with ACLs" * (error.errno == errno.ENOTSUP)
        raise BadFile(f"Cannot use {path}: {error.strerror}{advice}") from None


def _make_directory(directory: Path) -> None:
    if not directory.is_dir():
        _make_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        directory.chmod(0o755)  # whatever the umask is


def _let_read(path: Path, uid: int) -> None:
    entries = [
        (_OWNER, _READ | _WRITE, _NO_ID),
        (_USER, _READ, uid),
        (_GROUP, 0, _NO_ID),
        (_MASK, _READ, _NO_ID),
        (_OTHERS, 0, _NO_ID),
    ]
    acl = struct.pack("<I", _ACL_VERSION) + b"".join(struct.pack("<HHI", *x) for x in entries)
    os.setxattr(path, "system.posix_acl_access", acl)


def _copy(journal: Path, path: Path, uid: int, user: str, now: float) -> None:
    with database.writing(path, _LOCK_TIMEOUT) as extract:
        extract.execute("ATTACH ? AS whole", (database.uri(journal, "ro"),))
        extract.execute("CREATE TABLE IF NOT EXISTS copied (at REAL, event INTEGER, event_at REAL)")
        copied_at, last_event = _copied_so_far(extract)
        # The journal drops its old rows once a day, and the first copy of a day follows suit.
        is_new_day = copied_at // DAY != now // DAY or copied_at > now
        values = {
            "uid": uid,
            "user": storable(user),
            "event": last_event,
            "now": now,
            "since": 0 if is_new_day else copied_at - _OVERLAP_SECONDS,
        }
        own = "WHERE start >= :since AND user = :user"
        for statement in (
            "DELETE FROM main.events WHERE id > :event OR id < (SELECT min(id) FROM whole.events)",
            "DELETE FROM main.processes WHERE last_at >= :since",
            "INSERT OR REPLACE INTO main.processes SELECT * FROM whole.processes "
            "WHERE last_at >= :since AND uid = :uid",
            "INSERT INTO main.events SELECT * FROM whole.events NOT INDEXED "
            "WHERE id > :event AND process IN (SELECT key FROM main.processes)",
            *(f"DELETE FROM main.{x} WHERE start >= :since" for x in ("totals", "waits")),
            *(f"INSERT INTO main.{x} SELECT * FROM whole.{x} {own}" for x in ("totals", "waits")),
            "DELETE FROM main.give_ways",
            "INSERT INTO main.give_ways SELECT * FROM whole.give_ways "
            "WHERE :user IN (user, to_user)",
            "DELETE FROM copied",
            "INSERT INTO copied SELECT :now, max(id), at FROM whole.events",
        ):
            extract.execute(statement, values)


def _copied_so_far(extract: sqlite3.Connection) -> tuple[float, int]:
    """When, and up to which event. It is nothing if the journal has been begun anew since."""
    found: tuple[float, int] | None = extract.execute(
        "SELECT copied.at, event FROM copied JOIN whole.events "
        "ON id = event AND events.at = event_at"
    ).fetchone()
    return found or (0, 0)
