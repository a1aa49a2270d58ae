"""Writes a transition's events to a file beside the ledger, so that every monitor can show them.

The first line is a `Header`, and each later one an event. The worker holds a lock on the file for
as long as it writes. The ledger may lie on a tmpfs of a few MiB, so these files must stay small.
"""

import os
import shutil
import time
from contextlib import suppress
from io import FileIO

import msgspec
from msgspec.structs import replace

from ckpttui.model import Process, Usage
from ckpttui.model.events import Event, Finished, Notice, Plan, Sample, StepStarted
from ckpttui.records.locks import is_locked, try_lock
from ckpttui.records.store import UNREADABLE, Store, open_shared, some_of
from ckpttui.support.files import private

VERSION = 1
PREFIX, SUFFIX = "ckpttui-events-", ".jsonl"
MAX_BYTES = 512 << 10
_ROOM_LEFT_FOR_THE_LEDGER = 2 << 20
# A short transition may end between two polls of a monitor, so its file stays for a while.
_KEPT_SECONDS = 5.0
# Samples are merged over this long, and over longer as a step goes on.
_SHORTEST_SAMPLE, _SHARE_OF_STEP = 0.04, 0.01


class Header(msgspec.Struct):
    version: int
    client: int  # This pid gets the events directly from the worker.
    plan: Plan


class Broadcaster:
    """Never raises, since a failure to show a transition must not stop it."""

    def __init__(self, store: Store, client: int) -> None:
        self._store, self._client = store, client
        self._plan: Plan | None = None
        self._file: FileIO | None = None
        self._failed = False
        self._step_began_at = 0.0
        self._held: Sample | None = None

    def send(self, event: Event) -> None:
        if isinstance(event, Plan):
            self._plan = event
        elif not (self._failed or isinstance(event, Notice)):
            try:
                self._send(event)
            except OSError:
                self._failed = True
        if isinstance(event, Finished) and self._file:
            with suppress(OSError):
                self._file.close()
                if self._store.is_sweep_due(PREFIX):
                    self._sweep()

    def _send(self, event: Event) -> None:
        if isinstance(event, StepStarted):
            self._step_began_at = event.at
            self._file = self._file or self._open()
        held, self._held = self._held, None
        if held and isinstance(event, Sample) and _kind(held) == _kind(event):
            event = _merged(held, event)
        elif held:
            self._write(held)
        if isinstance(event, Sample):
            enough = max(_SHORTEST_SAMPLE, _SHARE_OF_STEP * (event.at - self._step_began_at))
            if event.seconds < enough:
                self._held = event
                return
        self._write(event)

    def _open(self) -> FileIO | None:
        if not self._plan:
            return None
        if shutil.disk_usage(self._store.directory).free < _ROOM_LEFT_FOR_THE_LEDGER:
            self._sweep()
            raise OSError("the ledger needs the room that is left")
        path = self._store.directory / f"{PREFIX}{os.urandom(8).hex()}{SUFFIX}"
        # Monitors ignore this name, so none sees the file before it is locked and has its header.
        draft = path.with_suffix(".draft")
        file = FileIO(draft, "x", opener=private)
        try_lock(file.fileno())
        plan = replace(self._plan, members=tuple(map(_public, self._plan.members)), checks=())
        file.write(msgspec.json.encode(Header(VERSION, self._client, plan)) + b"\n")
        os.fchmod(file.fileno(), 0o644)
        draft.rename(path)
        return file

    def _write(self, event: Event) -> None:
        if not self._file or (isinstance(event, Sample) and self._file.tell() > MAX_BYTES // 2):
            return
        if isinstance(event, Finished) and event.error and self._plan:
            error = event.error
            for member in self._plan.members:
                error = error.replace(member.label, str(member.pid))
            event = replace(event, error=error)
        self._file.write(msgspec.json.encode(event) + b"\n")

    def _sweep(self) -> None:
        for path, _ in some_of(self._store.find(PREFIX)):
            with suppress(*UNREADABLE), open_shared(path) as file:
                age = time.time() - os.fstat(file.fileno()).st_mtime
                if abs(age) > _KEPT_SECONDS and not is_locked(file.fileno()):
                    os.unlink(path)


def _public(member: Process) -> Process:
    """Keeps the member's figures, and drops the names that a host may hide from other users."""
    usage = Usage(member.usage.nvidia_fds, member.usage.nvidia_vmas, member.usage.rss_anon_bytes)
    return Process(member.id, "", "", state=member.state, shares=member.shares, usage=usage)


def _kind(sample: Sample) -> tuple[object, ...]:
    missing = (count is None for count in (sample.to_host, sample.to_gpu, sample.staged))
    return sample.pid, sample.phase, sample.source, *missing


def _merged(first: Sample, second: Sample) -> Sample:
    counts = {
        name: getattr(first, name) + getattr(second, name)
        for name in ("seconds", "to_host", "to_gpu", "staged")
        if getattr(second, name) is not None
    }
    return replace(second, **counts)
