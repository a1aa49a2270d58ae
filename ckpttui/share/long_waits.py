"""Tells an owner, once for each wait, that their work has been waiting for long."""

import math
import threading
from collections.abc import Iterable
from contextlib import suppress

from ckpttui.host import clock
from ckpttui.share.actions import Actions
from ckpttui.share.member import Member
from ckpttui.share.room.demands import Demands
from ckpttui.support.text import age


class LongWaits:
    def __init__(self, actions: Actions, demands: Demands) -> None:
        self._actions, self._demands = actions, demands

    def announce(self, members: Iterable[Member]) -> float:
        """Returns the seconds until the next wait becomes a long one."""
        config, now, soonest = self._actions.config.share, clock.uptime(), math.inf
        for member in members:
            process, wait = member.process, member.wait
            if not (wait and process.waiting) or wait.is_announced:
                continue
            if (left := wait.since + config.long_wait - now) > 0:
                soonest = min(soonest, left)
                continue
            wait.is_announced = True
            reason = member.sharing.waits_for or "Room is being made for it"
            if config.notice:
                waited = f"this process has waited {age(now - wait.since)} for the GPU"
                self._demands.send_notice(process, f"ckpttui: {waited}. {reason}.")
            if config.on_wait:
                hook = threading.Thread(target=self._actions.on_wait, args=(process, reason))
                hook.daemon = True
                with suppress(RuntimeError):  # no more threads are allowed
                    hook.start()
        return soonest
