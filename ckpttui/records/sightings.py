"""Stores the idle times that earlier snapshots found, in one file for each user.

A user trusts only their own file and root's, so nobody can make another's process look idle.
"""

import os
from contextlib import suppress

import msgspec

from ckpttui.model import ProcessId
from ckpttui.records.store import Document, Store, new_name, remove


class Sighting(msgspec.Struct, frozen=True, array_like=True):
    """What one snapshot found out about one process. Times are seconds since boot."""

    process: ProcessId
    at: float
    idle_since: float
    lower_bound: bool  # No work was seen at `idle_since`, so it may have been idle for longer.
    running: bool  # It had work on the GPU, which may have continued afterwards.
    cpu_nanoseconds: int | None


class _Stored(Document):
    PREFIX = "ckpttui-idle-"
    MAX_BYTES = 256 << 10

    sightings: list[Sighting]


def load(store: Store) -> list[Sighting]:
    with suppress(OSError):
        trusted = (x.content for x in store.read_all(_Stored) if x.author in (0, os.geteuid()))
        return [sighting for each in trusted for sighting in each.sightings]
    return []


def save(store: Store, sightings: list[Sighting]) -> None:
    """Ignores a failure to write, which only makes later idle times shorter."""
    with suppress(OSError):
        paths = store.own_files(_Stored)
        store.write(paths[0].name if paths else new_name(_Stored), _Stored(sightings=sightings))
        for path in paths[1:]:  # two of this user's monitors began at the same moment
            remove(path)
