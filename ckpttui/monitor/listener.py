"""Follows the transitions that other ckpttuis broadcast.

As with the ledger, only root and a process's owner are believed about it.
"""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from io import FileIO

import msgspec
from msgspec.structs import replace

from ckpttui.host import procfs
from ckpttui.model import Process
from ckpttui.model.events import Event, Finished, Outcome, Plan, Sample, StepFinished, StepStarted
from ckpttui.records import broadcast
from ckpttui.records.locks import is_locked
from ckpttui.records.store import UNREADABLE, Store, open_shared, some_of
from ckpttui.support.text import UNKNOWN

_MAX_FOLLOWED = 32
_CUT_SHORT = "the ckpttui that ran it stopped telling of it. See `ckpttui list` for where it is"
_Told = StepStarted | Sample | StepFinished | Finished


class _Feed:
    """One broadcast, read as it grows."""

    def __init__(self, file: FileIO) -> None:
        self.file = file
        self.pids: list[int] = []
        self.over = False
        self._author = os.fstat(file.fileno()).st_uid
        self._unread = b""

    def events(self, known: Mapping[int, Process]) -> Iterator[tuple[int, Event]]:
        try:
            # Asked first, so that nothing written before the worker's end is missed.
            live = is_locked(self.file.fileno())
            self._unread += self.file.read(broadcast.MAX_BYTES - self.file.tell()) or b""
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                event = self._event(line) if self.pids else self._plan(line, known)
                yield self.pids[0], event
                if isinstance(event, Finished):
                    self.over = True
                    return
            self.over = not (live and self.pids)
        except UNREADABLE:
            self.over = True
        if self.over and self.pids:
            yield self.pids[0], Finished(Outcome.FAILED, error=_CUT_SHORT)

    def _plan(self, line: bytes, known: Mapping[int, Process]) -> Plan:
        header = msgspec.json.decode(line, type=broadcast.Header)
        members = header.plan.members
        if header.version != broadcast.VERSION or header.client == os.getpid():
            raise ValueError("not for this monitor")
        if not _in_range(msgspec.to_builtins(header)) or not all(map(self._may_report_on, members)):
            raise ValueError("not to be believed")
        if not any(each.pid in known or procfs.is_alive(each.id) for each in members):
            raise ValueError("about processes that cannot be seen from here")
        self.pids = [member.pid for member in members]
        return replace(header.plan, members=tuple(_named(each, known) for each in members))

    def _may_report_on(self, member: Process) -> bool:
        if self._author in (0, os.geteuid()):
            return True
        owner = procfs.status(member.pid).uid
        return owner == self._author and procfs.is_alive(member.id)

    def _event(self, line: bytes) -> Event:
        event: _Told = msgspec.json.decode(line, type=_Told)
        if isinstance(event, Finished):
            sound = all(standing.pid in self.pids for standing in event.standings)
            if self._author != os.geteuid():  # the recording is in that user's history
                event = replace(event, history_id=None)
        else:
            length = event.seconds if isinstance(event, Sample) else 0
            sound = event.pid in self.pids and max(event.at, length) <= time.monotonic()
        if not (sound and _in_range(msgspec.to_builtins(event))):
            raise ValueError("not to be believed")
        return event


class Listener:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._began_at = time.time()
        self._listed_at_change = 0.0
        self._met: set[str] = set()
        self._feeds: list[_Feed] = []
        self.pids: frozenset[int] = frozenset()  # of the transitions that are running

    def poll(self, known: Mapping[int, Process]) -> list[tuple[int, Event]]:
        """What is new, each event with the first pid of its transition."""
        events = [event for feed in self._feeds for event in feed.events(known)]
        with suppress(OSError):
            for feed in self._new_feeds():
                self._feeds.append(feed)
                events += feed.events(known)
        for feed in self._feeds:
            if feed.over:
                feed.file.close()
        self._feeds = [feed for feed in self._feeds if not feed.over]
        self.pids = frozenset(pid for feed in self._feeds for pid in feed.pids)
        return events

    def close(self) -> None:
        for feed in self._feeds:
            feed.file.close()

    def _new_feeds(self) -> Iterator[_Feed]:
        changed_at = max(
            (x.stat().st_mtime for x in self._store.directories if x.exists()), default=0
        )
        # File times are coarse, so a recent one may stand for further changes.
        if changed_at == self._listed_at_change and abs(time.time() - changed_at) > 1:
            return
        names = {x for x, _ in self._store.find(broadcast.PREFIX) if x.endswith(broadcast.SUFFIX)}
        self._met &= names
        written_at = {}
        for name in some_of(list(names - self._met)):
            with suppress(OSError):
                written_at[name] = os.lstat(name).st_mtime
        for name in sorted(written_at, key=written_at.__getitem__):
            if sum(not feed.over for feed in self._feeds) >= _MAX_FOLLOWED:
                return
            self._met.add(name)
            with suppress(*UNREADABLE):
                file = open_shared(name)
                if written_at[name] >= self._began_at or is_locked(file.fileno()):
                    yield _Feed(file)
                else:
                    file.close()
        if names <= self._met:
            self._listed_at_change = changed_at


def _in_range(value: object) -> bool:
    """No figure in it is negative, or so large that drawing it would overflow."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_in_range, value))
    return not isinstance(value, int | float) or 0 <= value < 1 << 60


def _named(member: Process, known: Mapping[int, Process]) -> Process:
    """The broadcast's figures, on what this monitor knows of the process itself."""
    own = known.get(member.pid)
    if own is None or own.id != member.id:
        own = Process(member.id, UNKNOWN, UNKNOWN)
    return replace(own, state=member.state, shares=member.shares, usage=member.usage)
