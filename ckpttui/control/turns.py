"""Restores take turns on a GPU. This decides how long to wait for one, and says for whom."""

import time
from collections.abc import Iterable

from ckpttui.control.checks import refuse, risky, warn
from ckpttui.control.locks import LockHeld, Locks
from ckpttui.host import procfs
from ckpttui.host.system import user_name
from ckpttui.model import Process, Snapshot, Step
from ckpttui.model.events import Check

# The names of three checks: worth waiting for, worth it only with --wait, and not at all.
TURN, HELD, NO_LOCK = "gpu-turn", "gpu-lock-held", "gpu-lock"
# Any user can take the lock, so a holder that runs no transition gets only this many seconds.
PATIENCE = 5.0


def gpus_filled_by(
    members: Iterable[Process], snapshot: Snapshot, pairs: dict[str, str]
) -> set[str]:
    return {pairs.get(gpu.uuid, gpu.uuid) for each in members for gpu in snapshot.gpus_of(each)}


class Turn:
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
        """Never blocks. The locks are held unless a refusal is returned.

        An `urgent` caller has processes locked, so it does not queue behind a restore that is
        itself waiting for room.
        """
        wanted = set(uuids) - self._skipped
        try:
            warnings = locks.take_gpus(wanted)
        except LockHeld as held:
            return [self._judge(held, snapshot, urgent)]
        except OSError as error:
            problem = f"The GPU's lock cannot be taken: {error.strerror}"
            return [risky(NO_LOCK, problem, "Without it, two restores may count on the same room")]
        if unfinished := self._judge_restores(_restores_begun(wanted, snapshot), snapshot, urgent):
            return [unfinished]
        self._stalled_since = None
        return [warn(NO_LOCK, warning, None) for warning in warnings]

    def _judge_restores(
        self, begun: list[Process], snapshot: Snapshot, urgent: bool
    ) -> Check | None:
        """A worker that is killed loses the GPU's lock, but the driver goes on with its restore."""
        # A process that could not be read appears as it was last seen, however long ago that was.
        unread = {gap.pid: gap.cause for gap in snapshot.gaps}
        if going := [x for x in begun if x.service and x.service.busy and x.pid not in unread]:
            self._stalled_since = None
            pids = ", ".join(str(each.pid) for each in going)
            message = f"The driver is still restoring {pids}, which may take the room"
            endless = urgent and any(each.helper.waiting_bytes for each in going)
            return refuse(HELD if endless else TURN, message, None)
        for each in begun:
            stopped = each.service and each.service.stopped
            # NVML lists a process again only when its restore is over.
            if (stopped or each.pid in unread) and not each.shares:
                cause = unread.get(each.pid, "it is stopped")
                message = f"Could not tell whether the restore of {each.pid} is over: {cause}"
                return self._stalled(message, "Try again, or use --wait. --force goes ahead")
        return None

    def _judge(self, held: LockHeld, snapshot: Snapshot, urgent: bool) -> Check:
        holder, stopped = _describe(held.holder)
        moved = [
            each
            for each in snapshot.processes
            if each.ledger.in_transition and each.ledger.record and each.ledger.record.runner
            if each.ledger.record.runner.pid == held.holder
        ]
        if (
            moved
            and not stopped
            and not (urgent and any(each.helper.waiting_bytes for each in moved))
        ):
            self._stalled_since = None
            pids = ", ".join(str(each.pid) for each in moved)
            return refuse(
                TURN, f"Another restore is filling the GPU: {holder} works on {pids}", None
            )
        message = f"The GPU's lock {held.path} is held by {holder}"
        return self._stalled(
            message, "Have it let go, or use --wait. --force goes without the lock"
        )

    def _stalled(self, message: str, remedy: str) -> Check:
        """Nothing shows that this obstacle will pass, so it is waited for only briefly."""
        if self._stalled_since is None:
            self._stalled_since = time.monotonic()
        if time.monotonic() < self._stalled_since + PATIENCE:
            return refuse(TURN, message, None)
        return risky(HELD, message, remedy)


def _restores_begun(uuids: set[str], snapshot: Snapshot) -> list[Process]:
    """Those whose restore onto these GPUs has a recorded start, and no recorded end."""
    return [
        each
        for each in snapshot.processes
        if each.ledger.record and each.ledger.record.step is Step.RESTORE
        if uuids & gpus_filled_by([each], snapshot, {})
    ]


def _describe(pid: int | None) -> tuple[str, bool]:
    """Who the holder is, and whether it is stopped."""
    if pid is None:
        return "a process that cannot be seen from here (try `lslocks` on the host)", False
    try:
        stat, owner = procfs.stat(pid), procfs.status(pid).uid
    except OSError:
        return str(pid), False
    stopped = stat.state in "Tt"
    return f"{pid} ({stat.name}, user {user_name(owner)}{', stopped' * stopped})", stopped
