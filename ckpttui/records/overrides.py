"""Keeps what `ckpttui set` was told, in one file for each override.

An override counts only if root or the process's owner wrote it. It ends with its process.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ckpttui.host import clock, procfs, system
from ckpttui.model import Override, Process, ProcessId
from ckpttui.records.store import Document, Store, remove, some_of

NAME = re.compile(r"ckpttui-set-([0-9]{1,10})-([0-9]{1,20})-[0-9a-f]+\.json")
_MOST_LISTINGS = 3


class _Stored(Document):
    PREFIX = "ckpttui-set-"

    override: Override


def of_processes(
    store: Store, processes: Iterable[Process], now: float
) -> dict[ProcessId, tuple[Override, ...]]:
    """Those that hold now, the oldest first. Raises `OSError`."""
    owners = {each.id: each.uid for each in processes}
    found: dict[ProcessId, list[Override]] = {}
    for _ in range(_MOST_LISTINGS):
        read = [(x, path, _read(store, path)) for x, path in _files(store) if x in owners]
        # A file that has just gone may have made way for one that is newer than the listing.
        if all(override or os.path.lexists(path) for _, path, override in read):
            break
    for process, _path, override in read:
        if override and override.author in (0, owners[process]) and override.holds_at(now):
            found.setdefault(process, []).append(override)
    return {process: tuple(sorted(own, key=lambda x: x.at)) for process, own in found.items()}


def add(store: Store, process: ProcessId, override: Override) -> None:
    """Also removes this user's earlier ones that it leaves nothing of. Raises `OSError`."""
    earlier = _paths_of(store, process)
    _write(store, process, override)
    for path in earlier:
        old = _read(store, path)
        if old and old.author == os.geteuid() and _supersedes(override, old):
            remove(path)
    remove_ended(store)


def reset(store: Store, process: ProcessId, successor: Override | None = None) -> None:
    """Root removes all of the process's, and another user their own. Raises `OSError`.

    A successor is written first, so that the process is at no time without both.
    """
    earlier = _paths_of(store, process)
    if successor:
        _write(store, process, successor)
    for path in earlier:
        with suppress(FileNotFoundError, IsADirectoryError):
            if os.geteuid() in (0, os.lstat(path).st_uid):
                os.unlink(path)
    with suppress(OSError):  # a sharer listens for new files only, and would notice this later
        remove(_write(store, process, Override("reset", until=0)))


def remove_ended(store: Store) -> None:
    """Those whose time is up, or whose process has gone."""
    with suppress(OSError):
        for process, path in some_of(list(_files(store))):
            override = _read(store, path)
            is_over = override and not override.holds_at(clock.uptime())
            if is_over or not procfs.may_be_alive(process):
                remove(path)


def _write(store: Store, process: ProcessId, override: Override) -> Path:
    name = f"{_Stored.PREFIX}{process.pid}-{process.started}-{os.urandom(8).hex()}.json"
    store.write(name, _Stored(override=override))
    return store.directory / name


def _paths_of(store: Store, process: ProcessId) -> list[str]:
    return [path for each, path in _files(store) if each == process]


def _files(store: Store) -> Iterator[tuple[ProcessId, str]]:
    for file in store.find(_Stored.PREFIX):
        if match := NAME.fullmatch(file.name):
            yield ProcessId(int(match[1]), int(match[2])), file.path


def _read(store: Store, path: str) -> Override | None:
    """The file's owner is its author, whatever it says. Only root may name somebody else."""
    if not (entry := store.read(_Stored, path)):
        return None
    override, author = entry.content.override, entry.author
    source = f"set by {system.user_name(author)}" if author else override.source
    return replace(override, author=author, source=source)


def _supersedes(new: Override, old: Override) -> bool:
    lasts_as_long = (new.until or math.inf) >= (old.until or math.inf)
    return lasts_as_long and new.values.keys() >= old.values.keys()
