"""Makes and drops host copies in the background, one at a time, as `host_copies` decides."""

import os
from collections.abc import Callable, Iterable
from functools import partial

from ckpttui.arbiter.events import Failure
from ckpttui.host import cgroups, clock
from ckpttui.model import Process, ProcessId, Snapshot
from ckpttui.share.actions import Actions
from ckpttui.share.member import Member
from ckpttui.share.room import host_copies
from ckpttui.support import log


class Copier:
    def __init__(self, actions: Actions, log_line: Callable[[str], None]) -> None:
        self.busy: set[ProcessId] = set()  # the arbiter gives these no order meanwhile
        self._actions, self._log = actions, log_line

    def tend(self, members: list[Member], snapshot: Snapshot, may_copy: bool) -> None:
        """`members` are those with no order under way."""
        if self.busy:
            return
        snapshot = host_copies.within(cgroups.memory_limits(os.getpid()), snapshot)
        if member := host_copies.to_drop(members, snapshot):
            self._log(f"Host memory is short, so {member.process.label} gives its copy back")
            member.drop_tried_at = clock.uptime()
            self._start(self._actions.drop_copy, member.process)
        elif may_copy and (member := host_copies.to_copy(members, snapshot)):
            member.copied_at = clock.uptime()
            self._start(self._actions.copy_ahead, member.process)

    def drop_all(self, members: Iterable[Member]) -> None:
        """For a stop, after which nobody would give them back under memory pressure."""
        for member in filter(host_copies.can_drop, members):
            self._start(self._actions.drop_copy, member.process)

    def _start(self, action: Callable[[Process], Failure | None], process: Process) -> None:
        def conclude(failure: Failure | None) -> None:
            if failure:
                log.write(f"share: The host copy of {process.label}: {failure.words}")
            self.busy.discard(process.id)

        self.busy.add(process.id)
        self._actions.in_background(partial(action, process), conclude)
