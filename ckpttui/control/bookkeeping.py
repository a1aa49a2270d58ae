"""Writes a transition's progress to the ledger. A failure to write never stops a step."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.host import procfs
from ckpttui.host.ledger import Ledger
from ckpttui.host.system import operator_name
from ckpttui.model import Freezer, Process, Record, Share, Span, State, Step, Work
from ckpttui.model.events import MAX_NOTE_LENGTH, Event, Notice, Request


class Bookkeeper:
    def __init__(self, ledger: Ledger, request: Request, emit: Callable[[Event], None]) -> None:
        self._ledger, self._request, self._emit = ledger, request, emit
        self._records: dict[int, Record] = {}
        self._complained = False
        self._runner = procfs.identify(os.getpid())

    def open(self, member: Process) -> None:
        # Another operator's request stays queued through this transition.
        theirs = member.ledger.pending and member.ledger.pending.runner != self._runner
        self._write(
            Record(
                member.id,
                written_at=0,
                operator=operator_name(),
                goal=self._request.goal,
                freezer=member.freezer,
                footprint=member.image.footprint if member.state is State.CHECKPOINTED else (),
                image=member.ledger.record.image
                if member.ledger.record and member.freezer
                else None,
                runner=self._runner,
                work=_work_of(member),
                guarded=member.helper.guarded,
                pending=member.ledger.pending if theirs else None,
            )
        )

    def footprint(self, pid: int) -> tuple[Share, ...]:
        return self._records[pid].footprint

    def before(self, member: Process, step: Step, guarded: bool) -> None:
        record = replace(self._records[member.pid], step=step, work=None)
        if step is Step.CHECKPOINT:
            note = self._request.note and self._request.note[:MAX_NOTE_LENGTH]
            # A thaw that is undone does not change who froze it.
            freezer = record.freezer or Freezer(record.operator, time.time(), note)
            record = replace(record, footprint=member.shares or (), freezer=freezer)
            record = replace(record, guarded=guarded)
        self._write(record)

    def found_image(self, pid: int, image: Span | None) -> None:
        self._records[pid] = replace(self._records[pid], image=image)

    def close(self, member: Process, state: State | None) -> None:
        record = replace(self._records[member.pid], runner=None, step=None)
        if state in (State.RUNNING, State.LOCKED):
            record = replace(record, freezer=None, footprint=(), image=None)
            if record.pending and record.pending.schedule:  # its worker leaves at its next look
                record = replace(record, pending=None)
        self._write(replace(record, work=_work_of(member)))

    def _write(self, record: Record) -> None:
        pid = record.process.pid
        self._records[pid] = record = replace(record, written_at=time.time())
        try:
            self._ledger.write(record)
        except OSError as error:
            if not self._complained:
                self._complained = True
                where = self._ledger.directory
                self._emit(Notice(f"Going on unrecorded: {error.strerror} in {where}"))


def _work_of(member: Process) -> Work | None:
    with suppress(OSError):
        return procfs.stat(member.pid, member.service.tid).work if member.service else None
    return None
