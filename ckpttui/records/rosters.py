"""Records the processes that each `ckpttui share` manages, in one file for each sharer."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ckpttui.host import procfs, system
from ckpttui.model import Process, ProcessId, Reservation, Selection, Sharing
from ckpttui.model.selection import REPEATABLE
from ckpttui.model.sharers import SharerInfo, SharerSettings
from ckpttui.model.usage import UserUsage
from ckpttui.records.store import Document, Entry, Store


class Roster(Document):
    PREFIX = "ckpttui-share-"
    VERSION = 3
    MAX_BYTES = 4 << 20

    sharer: ProcessId
    selection: Selection
    members: list[tuple[ProcessId, Sharing]]
    reservations: tuple[Reservation, ...] = ()
    usage: tuple[UserUsage, ...] = ()  # the sharer's totals for the last seven days
    settings: SharerSettings | None = None

    @classmethod
    def upgrade(cls, stored: dict[str, Any]) -> None:
        """In version 1 a selector had one value. Until version 2 a member had many stays."""
        if stored["version"] < 2:
            selection = stored["selection"]
            selection |= {x: [selection[x]] if selection.get(x) else [] for x in REPEATABLE}
        for _, sharing in stored["members"]:
            sharing["stay"] = (sharing.get("stays") or [None])[-1]


def live(store: Store) -> list[Entry[Roster]]:
    """Lists the running sharers' rosters by precedence: root's first, and then the oldest."""
    found = (x for x in store.read_all(Roster) if procfs.may_be_alive(x.content.sharer))
    return sorted(found, key=lambda each: precedence(each.author, each.content.sharer))


def sharers(rosters: list[Entry[Roster]]) -> tuple[SharerInfo, ...]:
    """Leaves out a roster that names another user's process as its sharer."""
    found = []
    for entry in rosters:
        roster, uid = entry.content, entry.author
        with suppress(*procfs.GONE, PermissionError):
            if uid == 0 or procfs.status(roster.sharer.pid).uid == uid:
                who = roster.sharer, uid, system.user_name(uid)
                is_stopped = _is_stopped(roster.sharer)
                found.append(SharerInfo(*who, roster.selection, roster.settings, is_stopped))
    return tuple(found)


def precedence(author: int, sharer: ProcessId) -> tuple[bool, int, int]:
    return author != 0, sharer.started, sharer.pid


def sharing_of(
    processes: Iterable[Process], rosters: list[Entry[Roster]]
) -> dict[ProcessId, Sharing]:
    """A roster counts for a process only if root or the process's owner wrote it."""
    owners, found = {each.id: each.uid for each in processes}, {}
    for roster in reversed(rosters):
        is_stopped = _is_stopped(roster.content.sharer)
        for process, sharing in roster.content.members:
            if process in owners and roster.author in (0, owners[process]):
                if is_stopped:  # whatever it was doing for a waiter, it is not doing it now
                    sharing = replace(sharing, sharer_is_stopped=True, waits_for=None)
                found[process] = sharing
    return found


def _is_stopped(process: ProcessId) -> bool:
    with suppress(OSError):
        return procfs.stat(process.pid).state in "Tt"
    return False


def reservations(rosters: list[Entry[Roster]]) -> list[Reservation]:
    """Ignores other users' sharers, except root's, since they could hold up everybody's thaws."""
    trusted = (each.content for each in rosters if each.author in (0, os.geteuid()))
    return [each for roster in trusted for each in roster.reservations]


def usage(rosters: list[Entry[Roster]]) -> tuple[UserUsage, ...]:
    """That of root's sharer, or else of this user's own."""
    return next((x.content.usage for x in rosters if x.author in (0, os.geteuid())), ())
