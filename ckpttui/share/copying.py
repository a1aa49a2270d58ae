"""Makes and shrinks host copies in the background, as `host_copies` decides."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ckpttui.arbiter.events import Evict, Failure
from ckpttui.arbiter.evictions import Eviction
from ckpttui.host import clock
from ckpttui.model import AWAY, ProcessId, Snapshot, State
from ckpttui.share import host_copies
from ckpttui.share.actions import Actions
from ckpttui.share.member import Member
from ckpttui.support import log
from ckpttui.support.text import MIB, size

_INTERVAL = 0.5  # between two decisions
_SECONDS_FOR_A_SHRINK, _SLOWEST_DISK = 2.0, 50 * MIB


class Copier:
    def __init__(self, actions: Actions, log_line: Callable[[str], None]) -> None:
        self.busy: list[ProcessId] = []  # the arbiter gives these no order meanwhile
        self._actions, self._log = actions, log_line
        self._due_at, self._was_busy = 0.0, False
        self._before_moves: list[tuple[threading.Event, float]] = []  # each with a deadline

    def before_snapshot(self) -> frozenset[ProcessId]:
        """Returns those whose copies the snapshot may catch in the middle of a change."""
        self._was_busy = bool(busy := frozenset(self.busy))
        return busy

    def tend(self, members: list[Member], snapshot: Snapshot, is_calm: bool) -> None:
        """`members` are those with no order under way. Nobody waits or moves if it `is_calm`."""
        now = clock.uptime()
        if self.busy or self._was_busy or now < self._due_at:
            return
        self._due_at = now + _INTERVAL
        # A park under way has claimed memory that a switch is about to hand over.
        is_moving = any(each.ledger.in_transition for each in snapshot.processes)
        if not is_moving and (shrink := host_copies.to_shrink(members, snapshot)):
            self._shrink(*shrink)
        elif is_calm and (write := host_copies.to_write_ahead(members, snapshot)):
            (member, count), self._due_at = write, now  # there may be more
            self._start(member, partial(self._actions.write_copy_ahead, member.process, count))
        elif self._actions.config.share.park and (
            copy := host_copies.to_copy(members, snapshot, is_calm)
            or host_copies.to_try(members, snapshot, is_calm)
        ):
            member, count = copy
            member.copied_at = now
            self._start(member, partial(self._actions.copy_ahead, member.process, count))

    def make_room_for(
        self, orders: Sequence[Evict], members: list[Member], snapshot: Snapshot
    ) -> None:
        """Has `members`, which have no order under way, free the host memory that these lack."""
        waiters = {pid for order in orders for pid in order.waiters}
        staying = (x for x in members if not (x.process.pid in waiters and x.process.state in AWAY))
        donors = [each for each in staying if each.process.host_copy_bytes]
        if not donors:
            return
        leaving = [Eviction(x, each.park_bytes) for each in orders for x in each.processes]
        coming = [each for each in snapshot.processes if each.pid in waiters]
        shrinks = host_copies.before_moves(leaving, coming, donors, snapshot)
        count = sum(each.member.process.host_copy_bytes - each.keep_bytes for each in shrinks)
        deadline = time.monotonic() + _SECONDS_FOR_A_SHRINK + count / _SLOWEST_DISK
        self._before_moves = [each for each in self._before_moves if not each[0].is_set()] + [
            (self._shrink(*each), deadline) for each in shrinks
        ]

    def await_room(self) -> None:
        """Any thread may call this. A move that goes ahead without the room only spills more."""
        for ended, deadline in self._before_moves:
            ended.wait(max(0, deadline - time.monotonic()))

    def drop_all(self, members: Iterable[Member]) -> None:
        """For a stop, after which nobody would give them back under memory pressure."""
        for member in members:
            process = member.process
            has_copy = process.host_copy_bytes or process.host_copy_disk_bytes
            if has_copy and process.state is State.RUNNING and not process.is_stopped:
                self._start(member, partial(self._actions.drop_copy, process))

    def _shrink(self, member: Member, keep_bytes: int) -> threading.Event:
        process = member.process
        count = size(process.host_copy_bytes - keep_bytes)
        how = "gives back" if process.state is State.RUNNING else "moves to disk"
        self._log(f"Host memory is short, so {process.label} {how} {count} of its copy")
        return self._start(member, partial(self._actions.shrink_copy, process, keep_bytes))

    def _start(self, member: Member, action: Callable[[], Failure | None]) -> threading.Event:
        """Returns an event that is set at the action's end."""
        ended = threading.Event()

        def in_turn() -> Failure | None:
            with member.copy_lock:
                return action()

        def conclude(failure: Failure | None) -> None:
            if failure:
                log.write(f"share: The host copy of {member.process.label}: {failure.words}")
                member.shrink_failed_at = clock.uptime()
            self.busy.remove(member.process.id)
            ended.set()

        self.busy.append(member.process.id)
        self._actions.in_background(in_turn, conclude)
        return ended
