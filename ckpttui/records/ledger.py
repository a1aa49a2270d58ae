"""Records who did what to a process and when it is to come back, in one file for each process.

A record counts only if root or the process's owner wrote it.
"""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ckpttui.host import clock, procfs
from ckpttui.model import Death, Goal, ProcessId, Record
from ckpttui.records.store import Document, Found, Store, remove, some_of
from ckpttui.support.text import UNKNOWN

NAME = re.compile(r"ckpttui-([0-9]{1,10})-([0-9]{1,20})-[0-9a-f]+\.json")

Index = dict[ProcessId, list[str]]


class _Stored(Document):
    PREFIX = "ckpttui-"
    VERSION = 2

    record: Record

    @classmethod
    def upgrade(cls, stored: dict[str, Any]) -> None:
        """Version 1 marked a sleeper in its note, and kept a wake rule in the queued request."""
        record = stored["record"]
        note = (record.get("freezer") or {}).get("note") or ""
        if note.startswith("share: "):
            record["wake"] = {"on_work": True, "shared": True, "operator": record["operator"]}
        pending = record.get("pending") or {}
        if schedule := pending.get("schedule"):
            record["pending"] = None
            borrower = schedule["borrower"] and _identify(schedule["borrower"])
            record["loans"] = [borrower] if borrower else []
            record["wake"] = {
                "on_work": schedule["wake"],
                "seconds": schedule["seconds"],
                "borrower": borrower,
                "owner": pending["runner"],
                "operator": pending["operator"],
                "since": pending["since"] - record["booted_at"],
            }


def _identify(pid: int) -> Any:
    try:
        return msgspec.to_builtins(procfs.identify(pid))
    except (*procfs.GONE, PermissionError):
        return {"pid": pid, "started": 0}


class Ledger:
    def __init__(self, directory: Path, *also_read: Path) -> None:
        self.directory, self.store = directory, Store(directory, *also_read)
        self._suffix = os.urandom(8).hex()
        self._owners: dict[ProcessId, int] = {}

    def index(self, pids: Iterable[int] | None = None) -> Index:
        """Finds the files about these pids, or about all. Raises `OSError`."""
        files = self.store.find(_Stored.PREFIX)
        if pids is not None:
            wanted = set(map(str, pids))
            files = [each for each in files if each.name.split("-", 2)[1] in wanted]
        return _by_process(files)

    def records_of(self, pids: Iterable[int]) -> dict[int, Record]:
        """The latest record about each pid. It may be of an earlier process with that pid."""
        records = {}
        for process, paths in sorted(self.index(pids).items(), key=lambda each: each[0].started):
            with suppress(*procfs.GONE, PermissionError):
                if record := self._latest(process, self._owner_of(process), paths):
                    records[process.pid] = record
        return records

    def record_of(self, process: ProcessId) -> Record | None:
        record = self.records_of([process.pid]).get(process.pid)
        return record if record and record.process == process else None

    def deaths(self, pids: Iterable[int] | None = None) -> tuple[Death, ...]:
        """Lists the processes that died while frozen. A later write removes their records."""
        index, found = self.index(pids), []
        for process in sorted(some_of(list(index)), key=lambda each: each.pid):
            with suppress(PermissionError):
                if process.pid and procfs.has_exited(process):
                    record = self._latest(process, os.geteuid(), index[process])
                    if record and record.freezer and not record.step:
                        found.append(Death(process.pid, record.guarded, record.goal is Goal.PARK))
        return tuple(found)

    def write(self, record: Record) -> None:
        """Replaces this user's record of the process. The caller holds the process's lock."""
        process = record.process
        record = replace(record, uptime=clock.uptime(), booted_at=clock.booted_at())
        # The name stays the same from step to step, so that a reader never misses the record.
        prefix = f"ckpttui-{process.pid}-{process.started}-"
        self.store.write(name := f"{prefix}{self._suffix}.json", _Stored(record=record))
        if record.runner and record.step:
            return  # a step waits for this, and the transition's first and last writes tidy up
        with suppress(OSError):  # the record is written; the next write can tidy up
            for earlier in some_of([x for x in self.store.find(prefix) if x.name != name]):
                remove(earlier.path)
            if not record.runner and self.store.is_sweep_due(_Stored.PREFIX):
                self._remove_dead_processes()

    def amend(self, process: ProcessId, record: Record | None, **changes: Any) -> None:
        """Writes a record that was read earlier, or a new one, with these fields changed."""
        record = record or Record(process, 0, UNKNOWN, Goal.FREEZE)
        # Readers assume that a record's times match the wall clock at the time of the write.
        if freezer := record.freezer:
            at = clock.on_todays_clock(freezer.at, record)
            record = replace(record, freezer=replace(freezer, at=at))
        self.write(replace(record, written_at=time.time(), **changes))

    def _owner_of(self, process: ProcessId) -> int:
        """Raises `ProcessLookupError` if the process had gone when it was first asked about."""
        if process not in self._owners:
            if procfs.identify(process.pid) != process:
                raise ProcessLookupError
            self._owners[process] = procfs.status(process.pid).uid
        return self._owners[process]

    def _latest(self, process: ProcessId, owner: int, paths: list[str]) -> Record | None:
        entries = filter(None, (self.store.read(_Stored, path) for path in paths))
        trusted = (each.content.record for each in entries if each.author in (0, owner))
        matching = [record for record in trusted if record.process == process]
        if all(record.uptime for record in matching):
            return max(matching, key=lambda record: record.uptime or 0, default=None)
        return max(matching, key=lambda record: record.written_at)  # Release 0.1.0 wrote no uptime.

    def _remove_dead_processes(self) -> None:
        for process, paths in _by_process(some_of(self.store.find(_Stored.PREFIX))).items():
            with suppress(PermissionError):
                if process.pid and not procfs.is_alive(process):  # pid 0 marks a draft
                    self._owners.pop(process, None)
                    for path in paths:
                        remove(path)


def _by_process(files: list[Found]) -> Index:
    index: Index = defaultdict(list)
    for file in files:
        if match := NAME.fullmatch(file.name):
            index[ProcessId(int(match[1]), int(match[2]))].append(file.path)
    return index
