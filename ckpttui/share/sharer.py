"""The loop that follows the policy: look, decide, act, sleep."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.control.client import keep_a_worker_ready
from ckpttui.errors import CkpttuiError
from ckpttui.host import clock
from ckpttui.host.system import Host
from ckpttui.model import Goal, ProcessId, Route, Selection
from ckpttui.model.events import Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.settings.config import Config
from ckpttui.share import policy, steps
from ckpttui.share.doorbell import Doorbell
from ckpttui.share.membership import Membership
from ckpttui.share.policy import Decision, Room, Tenant
from ckpttui.share.seats import NOTE_PREFIX, Seat, free_room, tenants_of
from ckpttui.support import log
from ckpttui.support.text import duration

_SHORTEST_SLEEP, _SLEEP_WITH_A_WAITER, _LONGEST_SLEEP = 0.02, 0.5, 2.0
# A lock waits for running kernels, so a short one tests whether a quiet process is really at rest.
_PROBING_LOCK_TIMEOUT = 0.5


class Sharer:
    def __init__(
        self,
        selection: Selection,
        config: Config,
        host: Host,
        route: Route,
        tell: Callable[[str], None],
    ) -> None:
        self._selection, self._config, self._rules = selection, config, config.share
        self._route, self._tell = route, tell
        self._monitor, self._ledger = Monitor(host, route), host.ledger
        self._members = Membership(selection, self._monitor, self._ledger, route, self._say)
        self._doorbell = Doorbell()
        self._stopping = False

    def look_now(self) -> None:
        self._doorbell.ring()

    def stop(self) -> None:
        """From any thread or a signal handler. A transition that has begun is finished first."""
        self._stopping = True
        self._doorbell.ring()

    def run(self) -> bool:
        """Until `stop`. Returns whether every sleeper was then thawed, or has a thaw queued."""
        try:
            self._members.open(self._monitor.snapshot())
            try:
                while not self._stopping:
                    self._go_round()
            finally:
                all_well = self._hand_over()
            return all_well
        finally:
            self._members.close()

    def _go_round(self) -> None:
        sleep, sleepers = _LONGEST_SLEEP, []
        try:
            tenants, free = self._look()
            if decision := policy.decide(tenants, free, self._rules):
                return self._carry_out(decision)
            if self._members.guard_newcomers(clock.uptime()):
                return None
            sleepers = [x for each in tenants if each.asleep for x in each.members]
            sleepers = [x for x in sleepers if not self._members.seats[x].process.waiting]
            if any(seat.waiting_since for seat in self._members.seats.values()):
                sleep = _SLEEP_WITH_A_WAITER
            sleep = max(_SHORTEST_SLEEP, min(sleep, policy.seconds_to_next(tenants, self._rules)))
        except (CkpttuiError, OSError) as error:  # the sleepers depend on our going on
            self._members.say_once(f"Could not look at the host, and will try again: {error}")
        keep_a_worker_ready()
        return self._doorbell.wait(sleepers, sleep)

    def _look(self) -> tuple[list[Tenant], Room]:
        snapshot = self._monitor.snapshot()
        now = clock.uptime()
        if snapshot.ledger_problem:
            raise CkpttuiError(snapshot.ledger_problem)
        for process in self._members.update(snapshot, now):
            self._after_thaw(self._members.seats[process.id], "it is running again")
        seats = self._members.seats.values()
        tenants = tenants_of(seats, self._selection, snapshot, now)
        try:
            self._members.publish()
        except OSError as error:
            # A freeze that goes unrecorded could not be taken up after a kill.
            where = self._ledger.directory
            self._members.say_once(f"Freezing nothing: {error.strerror} in {where}")
            tenants = [each for each in tenants if each.asleep]
        return tenants, free_room(snapshot)

    def _carry_out(self, decision: Decision) -> None:
        began, reason = clock.uptime(), decision.reason
        leaving = self._seats([x for each in decision.leaving for x in each.members])
        returning = self._seats(decision.returning.members if decision.returning else ())
        early = bool(decision.returning and not decision.returning.asked_for) and any(
            each.turn < self._rules.turn for each in decision.leaving
        )
        if not self._before_freeze(leaving, reason):
            return
        parts = [(Goal.FREEZE, leaving), (Goal.THAW, returning)]
        if len(leaving) == len(returning) == 1:
            parts = [(Goal.SWAP, leaving + returning)]
        for goal, seats in (part for part in parts if part[1]):
            request = self._request(goal, seats, reason)
            if early:
                request = replace(request, lock_timeout=_PROBING_LOCK_TIMEOUT)
            if setback := steps.perform(request):
                self._take_note(setback, seats, early)
                for seat in leaving if goal is not Goal.THAW else ():
                    self._after_thaw(seat, "it was not frozen after all")
                return
            for seat in leaving:
                seat.moved_out(clock.uptime())
        did = [f"froze {_names(leaving)}"] * bool(leaving)
        did += [f"thawed {_names(returning)}"] * bool(returning)
        done = " and ".join(did)
        self._say(f"{done[0].upper()}{done[1:]} in {duration(clock.uptime() - began)}: {reason}")

    def _take_note(self, setback: steps.Setback, seats: list[Seat], early: bool) -> None:
        for seat in [each for each in seats if each.process.pid in setback.pids] or seats:
            if early and setback.at_lock and not seat.runs_long_kernels:
                seat.runs_long_kernels = True
                self._say(f"{seat.process.label} still has work running, so its turn goes on")
            else:
                seat.rest(setback.words, clock.uptime())

    def _before_freeze(self, leaving: list[Seat], reason: str) -> bool:
        for count, seat in enumerate(leaving, 1):
            if problem := steps.run_hook(self._rules.before_freeze, seat.process, reason):
                seat.rest(f"the command before a freeze failed: {problem}", clock.uptime())
                for told in leaving[:count]:
                    self._after_thaw(told, "it was not frozen after all")
                return False
        return True

    def _after_thaw(self, seat: Seat, reason: str) -> None:
        if problem := steps.run_hook(self._rules.after_thaw, seat.process, reason):
            self._say(f"The command after the thaw of {seat.process.label} failed: {problem}")

    def _hand_over(self) -> bool:
        """Thaws those that fit, the waiting first, and leaves a queued thaw for each other one."""
        with suppress(CkpttuiError, OSError):  # then the last look has to do
            self._look()
        all_well = True
        seats = [x for x in self._members.seats.values() if x.sharing.asleep]
        for seat in sorted(seats, key=lambda each: each.waiting_since or float("inf")):
            label = seat.process.label
            request = replace(self._request(Goal.THAW, [seat], "stopping"), wait=True)
            setback = steps.perform(request)
            if setback and setback.queued:
                self._say(f"The thaw of {label} is queued. {setback.words}")
            elif setback:
                all_well = False
                self._say(f"{label} stays frozen: {setback.words}. Thaw it with `ckpttui thaw`")
            else:
                self._say(f"Thawed {label}: stopping")
                self._after_thaw(seat, "it is running again")
        return all_well

    def _request(self, goal: Goal, seats: list[Seat], reason: str) -> Request:
        request = Request(
            goal,
            (),
            boost=self._config.boost,
            lock_timeout=self._config.lock_timeout,
            note=NOTE_PREFIX + reason,
            route=self._route,
            spill=self._config.spill_directory,
        )
        return request.for_exactly(seat.process.id for seat in seats)

    def _seats(self, members: Sequence[ProcessId]) -> list[Seat]:
        return [self._members.seats[each] for each in members]

    def _say(self, line: str) -> None:
        log.write(f"share: {line}")
        with suppress(OSError):  # a terminal that has gone must not keep anybody asleep
            self._tell(line)


def _names(seats: list[Seat]) -> str:
    return ", ".join(seat.process.label for seat in seats)
