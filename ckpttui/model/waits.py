"""Which frozen processes are due to come back. Pure."""

from collections import defaultdict

from msgspec import Struct

from ckpttui.model.identity import ProcessId
from ckpttui.model.process import Process
from ckpttui.model.snapshot import Snapshot
from ckpttui.model.states import State
from ckpttui.support.text import duration


class Due(Struct, frozen=True):
    """Processes that are to come back together, as soon as there is room."""

    members: tuple[Process, ...]
    reason: str
    owner: ProcessId  # the process that will thaw them
    since: float  # in seconds since boot
    by_hand: bool = False  # somebody asked for it just now, as with `thaw --wait`

    @property
    def ids(self) -> tuple[ProcessId, ...]:
        return tuple(member.id for member in self.members)


def find_due(snapshot: Snapshot) -> list[Due]:
    """By a wake rule or by a queued thaw, whoever owns it. Those that were due first come first."""
    now, due = snapshot.uptime or 0.0, []
    groups: dict[tuple[ProcessId, ProcessId | None], list[Process]] = defaultdict(list)
    queued: dict[ProcessId, list[Process]] = defaultdict(list)
    for process in snapshot.processes:
        rule, pending = process.ledger.wake, process.ledger.pending
        if process.state is State.RUNNING:
            continue
        if pending and pending.needs_room:
            queued[pending.runner].append(process)
        elif rule and rule.owner:
            groups[rule.owner, process.id if rule.shared else None].append(process)
    for runner, members in queued.items():
        pending = members[0].ledger.pending
        assert pending
        since = now - (snapshot.taken_at - pending.since)
        reason = f"{pending.operator} asked for {members[0].pid}"
        due.append(Due(tuple(members), reason, runner, since, pending.by_hand))
    for (owner, _), members in groups.items():
        if occasions := [found for each in members if (found := occasion(each, now))]:
            since, reason = min(occasions)
            due.append(Due(tuple(members), reason, owner, since))
    return sorted(due, key=lambda each: each.since)


def occasion(process: Process, now: float) -> tuple[float, str] | None:
    """Since when and why the process's own wake rule holds, if it does."""
    if not (rule := process.ledger.wake):
        return None
    if process.state is State.LOCKED and not process.ledger.in_transition:
        return now, f"{process.pid} was left locked"
    if rule.on_work and process.waiting:
        return now - (process.waiting_seconds or 0), f"{process.pid} had work"
    if rule.due_at is not None and rule.due_at <= now:
        frozen_for = f"it was frozen for {duration(rule.seconds)}" if rule.seconds else None
        return rule.due_at, frozen_for or "the process that was to wake it was told to end"
    if rule.borrower and rule.borrower not in process.ledger.loans:
        return now, f"{rule.borrower.pid}, which had borrowed the GPU, ended"
    return None
