"""Makes restores onto one GPU take turns, and names whoever a request is waiting for.

The lock alone cannot be relied on, since any user can hold it and a holder can be stopped. So the
room check also counts every restore that the ledger shows as under way, and a request may go on
without a lock whose holder makes no progress.
"""

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from ckpttui.control.checks import refuse, risky, warn
from ckpttui.control.checks.room import gpus_filled_by
from ckpttui.host import procfs
from ckpttui.host.system import OWN_PROCESS_NAME, user_name
from ckpttui.model import Process, Snapshot
from ckpttui.model.events import Check
from ckpttui.records.locks import LockHeld, Locks

# These name three checks. Every request waits for TURN, only --wait waits for HELD, and none waits
# for NO_LOCK.
TURN, HELD, NO_LOCK = "gpu-turn", "gpu-lock-held", "gpu-lock"
# A restore records itself a moment after it has taken the lock.
IDLE_HOLDER_SECONDS = 0.3
UNSEEN_HOLDER_SECONDS = 5.0


class _Holder(NamedTuple):
    words: str
    stopped: bool = False
    trusted: bool = False  # it is a ckpttui of root's or of this user's


class GpuLock:
    """One request's attempts to get the locks of the GPUs that it will fill."""

    def __init__(self) -> None:
        self._stalled_since: float | None = None
        self._skipped: set[str] = set()

    def skip(self, uuids: Iterable[str]) -> None:
        """Do not insist on these locks from now on."""
        self._skipped.update(uuids)

    def take(
        self, locks: Locks, uuids: Iterable[str], snapshot: Snapshot, urgent: bool = False
    ) -> list[Check]:
        """Never blocks. Unless a refusal is returned, the locks are held or can be done without.

        An `urgent` caller has processes locked, so it does not queue behind a restore that is
        itself waiting for room.
        """
        wanted = set(uuids) - self._skipped
        try:
            found = [warn(NO_LOCK, warning, None) for warning in locks.take_gpus(wanted)]
            self._stalled_since = None
        except LockHeld as held:
            found = [self._judge_holder(held, snapshot, urgent)]
        except OSError as error:
            problem = f"The GPU's lock cannot be taken: {error.strerror}"
            return [risky(NO_LOCK, problem, "Without it, two restores may count on the same room")]
        # A worker that is killed loses the lock, but the driver goes on with its restore.
        if going := _restores_without_worker(wanted, snapshot):
            message = f"The driver is still restoring {_pids(going)}, which may take the room"
            return [refuse(_name_for(going, urgent), message, None)]
        return found

    def _judge_holder(self, held: LockHeld, snapshot: Snapshot, urgent: bool) -> Check:
        holder = _describe(held.holder)
        moved = [
            each
            for each in snapshot.processes
            if each.ledger.in_transition and each.ledger.record and each.ledger.record.runner
            if each.ledger.record.runner.pid == held.holder
        ]
        services = [each.service for each in moved if each.service]
        stopped = holder.stopped or any(each.stopped for each in services)
        if not stopped and (holder.trusted or any(each.busy for each in services)):
            self._stalled_since = None
            filling = f"Another restore is filling the GPU: {holder.words} works on"
            return refuse(_name_for(moved, urgent), f"{filling} {_pids(moved) or 'it'}", None)
        message = f"The GPU's lock {held.path} is held by {holder.words}"
        self._stalled_since = self._stalled_since or time.monotonic()
        waited = time.monotonic() - self._stalled_since
        if waited < (IDLE_HOLDER_SECONDS if held.holder else UNSEEN_HOLDER_SECONDS):
            return refuse(TURN, message, None)
        if held.holder:
            return warn(NO_LOCK, message, "It makes no progress, so the restore goes on without it")
        return risky(HELD, message, "Have it let go, or use --wait. --force goes without the lock")


def _name_for(restoring: list[Process], urgent: bool) -> str:
    endless = urgent and any(each.helper.waiting_bytes for each in restoring)
    return HELD if endless else TURN


def _pids(processes: list[Process]) -> str:
    return ", ".join(str(each.pid) for each in processes)


def _restores_without_worker(uuids: set[str], snapshot: Snapshot) -> list[Process]:
    # A process that could not be read appears as it was last seen, however long ago that was.
    unread = {failure.pid for failure in snapshot.read_failures}
    return [
        each
        for each in snapshot.processes
        if each.ledger.record and each.ledger.record.step and each.ledger.record.step.fills_gpu
        if each.service and each.service.busy and not each.ledger.in_transition
        if each.pid not in unread and uuids & gpus_filled_by([each], snapshot, {})
    ]


def _describe(pid: int | None) -> _Holder:
    if pid is None:
        return _Holder("a process that cannot be seen from here (try `lslocks` on the host)")
    try:
        stat, owner = procfs.stat(pid), procfs.status(pid).uid
    except OSError:
        return _Holder(str(pid))
    stopped = stat.state in "Tt"
    facts = [stat.name, f"user {user_name(owner)}", *(["stopped"] if stopped else [])]
    trusted = stat.name == OWN_PROCESS_NAME and owner in (0, os.geteuid())
    return _Holder(f"{pid} ({', '.join(facts)})", stopped, trusted)
