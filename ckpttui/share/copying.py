"""Makes and shrinks host copies in the background, one at a time, as `host_copies` decides."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace as replace_member
from functools import partial

from msgspec.structs import replace

from ckpttui.arbiter.events import Failure
from ckpttui.arbiter.evictions import parkable_bytes
from ckpttui.host import clock
from ckpttui.host.holdings import read_limits
from ckpttui.model import ProcessId, Snapshot, State, Traits
from ckpttui.share import host_copies
from ckpttui.share.actions import Actions
from ckpttui.share.host_copies import CopyAhead
from ckpttui.share.member import Member
from ckpttui.support import log
from ckpttui.support.text import size

_INTERVAL = 0.5  # between two readings of the processes' limits
_IDLE_BEFORE_TRIAL = 1.0


class Copier:
    def __init__(self, actions: Actions, log_line: Callable[[str], None]) -> None:
        self.busy: set[ProcessId] = set()  # the arbiter gives these no order meanwhile
        self._actions, self._log = actions, log_line
        self._due_at = 0.0

    def tend(self, members: list[Member], snapshot: Snapshot, is_calm: bool) -> None:
        """`members` are those with no order under way. Nobody waits or moves if it `is_calm`."""
        now, by_id = clock.uptime(), {each.process.id: each for each in members}
        if self.busy or now < self._due_at:
            return
        self._due_at = now + _INTERVAL
        members = [_with_limits(each) for each in members]
        # A park under way has claimed memory that a switch is about to hand over.
        is_moving = any(each.ledger.in_transition for each in snapshot.processes)
        if not is_moving and (shrink := host_copies.to_shrink(members, snapshot)):
            member = by_id[shrink.member.process.id]
            count = size(member.process.host_copy_bytes - shrink.keep_bytes)
            how = "gives back" if member.process.state is State.RUNNING else "moves to disk"
            self._log(f"Host memory is short, so {member.process.label} {how} {count} of its copy")
            self._start(
                member, partial(self._actions.shrink_copy, member.process, shrink.keep_bytes)
            )
        elif self._actions.config.share.park and (
            copy := host_copies.to_copy(members, snapshot, is_calm)
            or _to_try(members, snapshot, is_calm)
        ):
            member = by_id[copy.member.process.id]
            member.copied_at = now
            self._start(member, partial(self._actions.copy_ahead, member.process, copy.park_bytes))

    def drop_all(self, members: Iterable[Member]) -> None:
        """For a stop, after which nobody would give them back under memory pressure."""
        for member in members:
            process = member.process
            has_copy = process.host_copy_bytes or process.host_copy_disk_bytes
            if has_copy and process.state is State.RUNNING and not process.is_stopped:
                self._start(member, partial(self._actions.drop_copy, process))

    def _start(self, member: Member, action: Callable[[], Failure | None]) -> None:
        def conclude(failure: Failure | None) -> None:
            if failure:
                log.write(f"share: The host copy of {member.process.label}: {failure.words}")
                member.shrink_failed_at = clock.uptime()
            self.busy.discard(member.process.id)

        self.busy.add(member.process.id)
        self._actions.in_background(action, conclude)


def _to_try(members: list[Member], snapshot: Snapshot, is_calm: bool) -> CopyAhead | None:
    """One beside a sleeper that has yet to go through a park's trial, which needs free memory.

    Afterwards it can be parked however full an unshared program leaves the card.
    """
    wanted = {gpu for each in snapshot.processes if each.is_asleep for gpu in each.gpu_uuids}
    for member in members if is_calm else ():
        process, now = member.process, snapshot.uptime or 0.0
        idle, parking = process.helper.seconds_since_work or 0.0, process.helper.parking
        is_untried = parking and not parking.is_proven and member.copied_at < now - idle
        is_due = is_untried and idle >= _IDLE_BEFORE_TRIAL and not member.exemption
        if is_due and wanted.intersection(process.gpu_uuids) and parkable_bytes(process, snapshot):
            return CopyAhead(member, 1)
    return None


def _with_limits(member: Member) -> Member:
    """Only for one that is on a GPU and can be parked, since the others may be hundreds."""
    process = member.process
    with suppress(OSError):  # it has ended
        if process.shares and process.helper.parking and process.helper.parking.is_proven:
            traits = Traits(limits=read_limits(process.pid))
            return replace_member(member, process=replace(process, traits=traits))
    return member
