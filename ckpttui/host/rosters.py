"""Whom each `ckpttui share` looks after, kept beside the ledger: one file for each sharer.

As in the ledger, only root and a process's owner are believed about it.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ckpttui.host import procfs
from ckpttui.host.ledger import UNREADABLE, Ledger, read_shared
from ckpttui.model import ProcessId, Selection, Sharing

VERSION = 1
_PREFIX = "ckpttui-share-"
_MAX_BYTES = 1 << 20


class Roster(msgspec.Struct, frozen=True):
    version: int
    boot: str
    sharer: ProcessId
    selection: Selection
    members: list[tuple[ProcessId, Sharing]]

    @property
    def is_live(self) -> bool:
        try:
            return procfs.is_alive(self.sharer)
        except PermissionError:  # hidepid shows that the pid exists, and nothing more
            return True


def new_name() -> str:
    return f"{_PREFIX}{os.urandom(8).hex()}.json"


def write(ledger: Ledger, name: str, roster: Roster) -> None:
    ledger.publish(name, msgspec.json.encode(roster))


def read(ledger: Ledger) -> Iterator[tuple[str, int, Roster]]:
    """Each with its file's name and its author's uid. Those of dead sharers are included."""
    for name in ledger.names(_PREFIX):
        with suppress(*UNREADABLE):
            author, data = read_shared(ledger.directory / name, _MAX_BYTES)
            roster = msgspec.json.decode(data, type=Roster)
            if (roster.version, roster.boot) == (VERSION, ledger.boot):
                yield name, author, roster


def shared_processes(ledger: Ledger) -> dict[ProcessId, Sharing]:
    found = {}
    # Root's come last, so that they win.
    for _, author, roster in sorted(read(ledger), key=lambda each: -each[1]):
        for process, sharing in roster.members if roster.is_live else ():
            with suppress(*procfs.GONE, PermissionError):
                if author in (0, procfs.status(process.pid).uid):
                    found[process] = msgspec.structs.replace(sharing, sharer=roster.sharer)
    return found
