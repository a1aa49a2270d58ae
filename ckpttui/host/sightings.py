"""What earlier looks found out about idleness, kept beside the ledger: one file for each user.

A user believes only their own file and root's, so nobody can make another's process look idle.
"""

import os
from contextlib import suppress

import msgspec

from ckpttui.host.ledger import UNREADABLE, Ledger, read_shared
from ckpttui.model import ProcessId

VERSION = 1
_PREFIX = "ckpttui-idle-"
_MAX_BYTES = 256 << 10


class Sighting(msgspec.Struct, frozen=True, array_like=True):
    """One look at one process. Times are seconds since boot."""

    process: ProcessId
    at: float
    idle_since: float
    lower_bound: bool  # nobody saw work at `idle_since`, so it may have been idle for longer
    running: bool  # it had work on the GPU, which may have gone on after the look
    cpu_nanoseconds: int | None


class _Stored(msgspec.Struct):
    version: int
    boot: str
    sightings: list[Sighting]


def load(ledger: Ledger) -> list[Sighting]:
    found = []
    for author in {0, os.geteuid()}:
        with suppress(*UNREADABLE):
            for name in _names(ledger, author):
                owner, data = read_shared(ledger.directory / name, _MAX_BYTES)
                stored = msgspec.json.decode(data, type=_Stored)
                if (owner, stored.version, stored.boot) == (author, VERSION, ledger.boot):
                    found += stored.sightings
    return found


def save(ledger: Ledger, sightings: list[Sighting]) -> None:
    """Where that fails, a later ckpttui only has less to go on."""
    with suppress(OSError):
        name, *spare = _names(ledger, os.geteuid()) or [f"{_PREFIX}{os.urandom(8).hex()}.json"]
        ledger.publish(name, msgspec.json.encode(_Stored(VERSION, ledger.boot, sightings)))
        for name in spare:  # two of this user's monitors began at the same moment
            (ledger.directory / name).unlink()


def _names(ledger: Ledger, author: int) -> list[str]:
    names = []
    for name in sorted(ledger.names(_PREFIX)):
        with suppress(FileNotFoundError):
            if os.lstat(ledger.directory / name).st_uid == author:
                names.append(name)
    return names
