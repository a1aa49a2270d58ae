"""Writes a transition's progress to the ledger. A failure to write never stops a step."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from ckpttui.control.checks import wake_rules
from ckpttui.host import clock, procfs
from ckpttui.host.system import operator_name
from ckpttui.model import (
    AWAY,
    Freezer,
    Gpu,
    Process,
    Record,
    Share,
    Span,
    State,
    Step,
    WakeRule,
    Work,
)
from ckpttui.model.events import MAX_NOTE_LENGTH, Emit, Notice, Request
from ckpttui.records.ledger import Ledger


def rule_of(request: Request) -> WakeRule | None:
    """The wake rule that this process records for the request, starting from now."""
    if not (rule := request.wake_rule):
        return None
    owner = rule.owner or procfs.identify(os.getpid())
    return replace(rule, owner=owner, operator=operator_name(), since=clock.uptime())


class Bookkeeper:
    """The caller holds the locks of the members."""

    def __init__(self, ledger: Ledger, request: Request, emit: Emit) -> None:
        self._ledger, self._request, self._emit = ledger, request, emit
        self._records: dict[int, Record] = {}
        self._failure_reported = False
        self._runner = procfs.identify(os.getpid())

    def open(
        self, member: Process, destination: State | None = None, gpus: Iterable[Gpu] = ()
    ) -> None:
        entry, destination = member.ledger, destination or self._request.destination(member)
        record = Record(
            member.id,
            written_at=0,
            operator=operator_name(),
            goal=self._request.goal,
            runner=self._runner,
            destination=destination,
            # A park claims host memory only when it knows how much it needs.
            host_claim_bytes=0 if destination is State.PARKED else None,
            memory_limits=tuple(x.name for x in member.own_limits),
            unlisted_before=tuple((gpu.uuid, gpu.unlisted_bytes) for gpu in gpus),
            work=_work_of(member),
            guarded=member.helper.guarded,
            cause=self._request.cause,
            # Another operator's request stays queued through this transition.
            pending=entry.pending
            if entry.pending and entry.pending.runner != self._runner
            else None,
            # The rule is recorded before any step, so that a sharer can finish a killed freeze.
            wake=rule_of(self._request),
        )
        if member.state in AWAY or member.parked_bytes:
            earlier = entry.record or record
            record = replace(
                record,
                freezer=member.freezer,
                footprint=member.image.footprint,
                image=earlier.image,
                held_nothing=earlier.held_nothing,
                wake=earlier.wake,
                loans=entry.loans,
            )
        self.write(record)

    def footprint(self, pid: int) -> tuple[Share, ...]:
        return self._records[pid].footprint

    def before(self, member: Process, step: Step, guarded: bool) -> None:
        record = replace(self._records[member.pid], step=step, work=None)
        parks_first = step is Step.PARK and not (member.parked or self._request.copies_ahead)
        if step is Step.CHECKPOINT or parks_first:
            note = self._request.note and self._request.note[:MAX_NOTE_LENGTH]
            record = replace(
                record,
                # A thaw that is undone does not change who froze it.
                freezer=record.freezer or Freezer(record.operator, time.time(), note),
                footprint=member.whole_shares,
                held_nothing=member.shares == (),
                guarded=guarded,
            )
        self.write(record)

    def claim(self, pid: int, claimed: int, wanted: int) -> None:
        """Tells other transitions how much more host memory the process may take, and would."""
        record = self._records[pid]
        if (record.host_claim_bytes or 0, record.host_wanted_bytes) != (claimed, wanted):
            self.write(replace(record, host_claim_bytes=claimed, host_wanted_bytes=wanted))

    def found_image(self, pid: int, image: Span | None) -> None:
        self._records[pid] = replace(self._records[pid], image=image)

    def close(self, member: Process, state: State | None) -> None:
        record = replace(self._records[member.pid], work=_work_of(member)).at_rest()
        is_back = state is State.RUNNING or (state is State.LOCKED and not member.parked_bytes)
        self.write(record.unfrozen() if is_back else record)

    def record_wake_rules(self, members: tuple[Process, ...]) -> None:
        """After a freeze, its rule replaces any earlier one. A plain freeze leaves none."""
        rule, borrower = rule_of(self._request), self._request.borrower
        for member in members:
            with self._tolerating_failure():
                record = self._ledger.record_of(member.id)
                if member.ledger.outdated and member.state is State.CHECKPOINTED:
                    record = None  # Another tool has undone the freeze that it describes.
                earlier = record.wake if record else None
                wake = rule if wake_rules.takes_rule(self._request, member) else earlier
                loans = tuple(dict.fromkeys((*member.ledger.loans, *filter(None, [borrower]))))
                if (wake, loans) != (earlier, record.loans if record else ()):
                    self._ledger.amend(member.id, record, wake=wake, loans=loans)

    def write(self, record: Record) -> None:
        self._records[record.process.pid] = record = replace(record, written_at=time.time())
        with self._tolerating_failure():
            self._ledger.write(record)

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._failure_reported:
                self._failure_reported = True
                where = self._ledger.directory
                self._emit(Notice(f"Going on unrecorded: {error.strerror} in {where}"))


def _work_of(member: Process) -> Work | None:
    with suppress(OSError):
        return procfs.stat(member.pid, member.service.tid).work if member.service else None
    return None
