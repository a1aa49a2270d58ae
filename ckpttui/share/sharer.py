"""The loop of `ckpttui share`: it tells the arbiter what happens, and carries its effects out."""

import math
import os
import queue
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from ckpttui.arbiter import events
from ckpttui.arbiter.events import Done, Effect, Failure, Observed, Order, Stopping
from ckpttui.arbiter.states import Arbiter, Returning, Running
from ckpttui.arbiter.step import step
from ckpttui.errors import CkpttuiError
from ckpttui.host import clock, procfs
from ckpttui.host.system import operator_name
from ckpttui.journal.database import Locations
from ckpttui.journal.recorder import Recorder
from ckpttui.model import Goal, Process, Route, Sharing, Snapshot, State, WakeRule
from ckpttui.records.host import Host
from ckpttui.room import obstacles, spill
from ckpttui.share import summary
from ckpttui.share.actions import Actions
from ckpttui.share.copying import Copier
from ckpttui.share.journaling import Journaler
from ckpttui.share.member import Member
from ckpttui.share.membership import Membership
from ckpttui.share.offers import Offers, presence_file
from ckpttui.share.own_devices import OwnDevices
from ckpttui.share.settings import SettingsSource
from ckpttui.support import log
from ckpttui.support.text import age
from ckpttui.wake.watcher import WakeWatcher

_POLL_INTERVAL, _POLL_INTERVAL_WITH_A_WAITER, _SHORTEST_SLEEP = 2.0, 0.5, 0.002
_LONGEST_START, _SHORTEST_START_POLL = 5.0, 0.02
_END_OF_THAW_SECONDS = 0.01


def _new_rule() -> WakeRule:
    return WakeRule(on_work=True, operator=operator_name(), since=clock.uptime(), shared=True)


class Sharer:
    def __init__(
        self, settings: SettingsSource, host: Host, route: Route, log_line: Callable[[str], None]
    ) -> None:
        """`log_line` gets each line of the log, from any thread. It must not block."""
        self._print, self._host, self._settings = log_line, host, settings
        host.nvml.is_for_switches = True
        self._arbiter = Arbiter(procfs.identify(os.getpid()))
        self._watcher = watcher = WakeWatcher(host, route, self._is_news, reads_traits=True)
        self._membership = Membership(settings.current, host.ledger.store, self._log)
        config, log_once = settings.current.config, self._membership.log_once
        self._actions = Actions(config, host, route, watcher.own_id, self._log, watcher.notify)
        self._copier = Copier(self._actions, self._log)
        self._offers = Offers(host.ledger.directory, log_once)
        self._journaler = Journaler(host.ledger.store.boot)
        self._recorder = Recorder(Locations.on(host), log_once)
        self._done: queue.SimpleQueue[Done] = queue.SimpleQueue()
        self._starting_since: dict[int, float] = {}
        self._unrecordable: str | None = None
        self._stopping = self._restarting = False

    def stop(self, for_restart: bool = False) -> None:
        """From any thread or a signal handler. Transitions that have begun are finished first."""
        self._stopping, self._restarting = True, for_restart
        self._watcher.notify()

    def run(self, when_ready: Callable[[], None] = lambda: None) -> bool:
        """Until `stop`. Returns whether every sleeper was then seen to, as the settings ask."""
        devices = OwnDevices(f"{self._host.device_prefix}ctl", self._watcher.notify)
        with (
            closing(self._watcher),
            closing(self._recorder),
            closing(self._actions),
            closing(devices),
        ):
            self._membership.open(self._watcher.poll())
            when_ready()
            try:
                while not self._stopping:
                    self._run_once()
            finally:
                self._stopping = True
                self._offers.close(release=not self._keeps_asleep)
                all_well = self._hand_over()
                self._recorder.record(self._journaler.stop(clock.uptime()), {})
        return all_well

    @property
    def _keeps_asleep(self) -> bool:
        return self._restarting or self._actions.config.share.keep_asleep

    def _is_news(self, pid: int) -> bool:
        """The records of our own moves are not. A snapshot would only slow their workers down."""
        return not any(key.pid == pid and x.is_moving for key, x in self._arbiter.members.items())

    def _run_once(self) -> None:
        latest, snapshot = math.inf, None
        self._watch_for_newcomers()
        try:
            snapshot = self._observe()
            latest = min(self._arbiter.next_step_at - clock.uptime(), self._start_poll(snapshot))
        except (CkpttuiError, OSError) as error:  # the sleepers depend on our going on
            self._membership.log_once(f"Could not read the host, and will try again: {error}")
        members, now = self._arbiter.members.values(), clock.uptime()
        if snapshot and not any(x.is_moving and not x.is_stalled(now) for x in members):
            self._actions.workers.keep_ready()
            with suppress(OSError):  # the next snapshot tries again
                self._tend_host_copies(snapshot)
        regular = _POLL_INTERVAL_WITH_A_WAITER if any(x.wait for x in members) else _POLL_INTERVAL
        listened_to = (x.process for x in members if x.process.is_asleep or x.process.helper.demand)
        self._watcher.sleep(listened_to, regular, max(_SHORTEST_SLEEP, latest))
        # A client's next request often comes while the last thaw's worker is still tidying up.
        # A snapshot from before its end could lead to no order, and would delay the one that can.
        if any(isinstance(each.place, Returning) for each in members):
            until = time.monotonic() + _END_OF_THAW_SECONDS
            while self._done.empty() and (left := until - time.monotonic()) > 0:
                self._watcher.await_notice(left)

    def _observe(self) -> Snapshot:
        """Orders that have ended come first, so that the snapshot shows what they did."""
        while not self._done.empty():
            self._conclude(self._done.get())
        copying, began_at = self._copier.before_snapshot(), time.monotonic()
        is_hurried = any(each.is_moving or each.unlogged for each in self._arbiter.members.values())
        snapshot = spill.with_disk(self._watcher.poll(is_hurried), self._actions.config)
        if snapshot.ledger_problem:
            raise CkpttuiError(snapshot.ledger_problem)
        self._actions.snapshot = snapshot
        self._update_members(snapshot)
        members, config = self._membership.members, self._actions.config.share
        seen = Observed(
            snapshot,
            {k: (x.process, x.terms_in_force) for k, x in members.items()},
            config,
            began_at,
            self._membership.inherited,
            copying,
            self._unrecordable,
            freezes_idle=not self._actions.workers.has_lost_nvml,
            is_stopping=self._stopping,
        )
        self._arbiter, effects = step(self._arbiter, seen)
        self._publish_roster(snapshot)
        if self._unrecordable and not seen.unrecordable:
            effects = [self._unless_eviction(each, self._unrecordable) for each in effects]
        if not self._stopping:
            # This comes before any eviction, so that no member takes the room that one makes.
            self._offers.publish(self._arbiter, seen, self._actions.config.spill_directory)
            for process in self._membership.unwanted(snapshot):
                self._offers.decline(process)
        if evictions := [each for each in effects if isinstance(each, events.Evict)]:
            self._copier.make_room_for(evictions, self._at_rest(), snapshot)
        self._carry_out(effects)
        happened = self._journaler.compare(self._arbiter.members, effects, snapshot)
        self._recorder.record(happened, self._journaler.shared)
        demands = filter(None, (each.process.helper.demand for each in members.values()))
        if any(demand.asked_after(began_at) for demand in demands):
            self._watcher.notify()
        return snapshot

    def _unless_eviction(self, effect: Effect, problem: str) -> Effect:
        if not isinstance(effect, events.Evict):
            return effect
        self._report_done(effect, Failure(problem))
        return events.Log(f"Freezing nothing: {problem}")

    def _conclude(self, done: Done) -> None:
        if isinstance(done.order, events.Evict) and not done.failure:
            for process in done.order.processes:
                self._watcher.own(replace(process, state=State.RUNNING), _new_rule())
        self._journaler.note_done(done)
        self._arbiter, effects = step(self._arbiter, done)
        self._carry_out(effects)

    def _carry_out(self, effects: list[Effect]) -> None:
        config = self._actions.config.share
        for effect in effects:
            match effect:
                case Order():
                    action = partial(self._obey, effect)
                    self._actions.in_background(action, partial(self._report_done, effect))
                case events.Answer():
                    self._offers.answer(effect)
                case events.FailHeldCalls(process):
                    self._offers.fail_held_calls(process)
                case events.SetReserve(process, gpu_uuid):
                    change = partial(self._actions.set_reserve, process, gpu_uuid)
                    self._actions.in_background(change, lambda _: None)
                case events.Resumed(process, was_asleep):
                    self._actions.after_thaw(process, was_asleep)
                case events.LongWait(process, seconds, reason, for_owner):
                    if config.notice:
                        waited = f"this process has waited {age(seconds)} for the GPU"
                        self._offers.send_notice(process, f"ckpttui: {waited}. {for_owner}.")
                    self._actions.on_wait(process, reason)
                case events.Log(line):
                    self._log(line)

    def _obey(self, order: Order) -> Failure | None:
        if isinstance(order, events.Evict) or (isinstance(order, events.Thaw) and order.overlaps):
            self._copier.await_room()
        return self._actions.carry_out(order)

    def _report_done(self, order: Order, failure: Failure | None) -> None:
        self._done.put(Done(order, clock.uptime(), failure))

    def _update_members(self, snapshot: Snapshot) -> None:
        losses = {each.process.id: each.loss for each in self._watcher.endings if each.loss}
        self._membership.update(snapshot, losses)
        if news := self._settings.reload():
            self._log(news)
            self._actions.config = self._settings.current.config
            self._membership.change_settings(self._settings.current, snapshot)
        shown, problem = self._membership.summary, self._recorder.problem
        if news or not shown or problem != shown.journal_problem:
            settings = self._settings
            self._membership.summary = summary.published(settings.current, settings.path, problem)
        known = self._arbiter.members.items()
        self._membership.review(snapshot, {k for k, x in known if not isinstance(x.place, Running)})
        for member in self._membership.members.values():
            self._take_over_rule(member.process)

    def _take_over_rule(self, process: Process) -> None:
        """That of an earlier sharer, of a load, or of a worker that has died."""
        rule, record = process.ledger.recorded_wake, process.ledger.record
        if not rule or rule.owner == self._watcher.own_id or process.state is State.RUNNING:
            return
        is_for_sharers = rule.shared or (record and record.goal is Goal.LOAD)
        if is_for_sharers and rule.seconds in (None, 0) and not rule.borrower:
            self._watcher.own(process, _new_rule())
        elif rule.shared or not process.ledger.wake:
            self._watcher.own(process, replace(rule, shared=True))
        else:
            return
        self._watcher.notify()

    def _publish_roster(self, snapshot: Snapshot) -> None:
        sharings = [(key, _public(x.sharing, snapshot)) for key, x in self._arbiter.members.items()]
        try:
            self._membership.publish(sharings, self._arbiter.reservations, self._recorder.recent)
            self._unrecordable = None
        except OSError as error:
            where = self._host.ledger.directory
            self._unrecordable = f"its freeze could not be recorded: {error.strerror} in {where}"

    def _tend_host_copies(self, snapshot: Snapshot) -> None:
        is_calm = not any(each.wait or each.is_busy for each in self._arbiter.members.values())
        self._copier.tend(self._at_rest(), snapshot, is_calm)

    def _at_rest(self) -> list[Member]:
        known = self._arbiter.members
        return [x for k, x in self._membership.members.items() if not known[k].is_busy]

    def _watch_for_newcomers(self) -> None:
        """cuInit opens these devices. A process that starts with the helper opens our own file."""
        self._offers.announce()
        devices = (f"{self._host.device_prefix}{name}" for name in ("ctl", "-uvm"))
        self._watcher.watch_opens([*devices, str(presence_file(self._host.ledger.directory))])

    def _start_poll(self, snapshot: Snapshot) -> float:
        """The seconds until the next poll of a cuInit, whose end nothing announces."""
        now = time.monotonic()
        self._starting_since = {x: self._starting_since.get(x, now) for x in snapshot.starting}
        seconds = now - max(self._starting_since.values(), default=-math.inf)
        return max(_SHORTEST_START_POLL, seconds / 8) if seconds < _LONGEST_START else math.inf

    def _hand_over(self) -> bool:
        """Thaws the sleepers that fit, the waiting first. One worker stays on for the others."""
        self._finish_orders()
        self._copier.drop_all(self._membership.members.values())
        for member in () if self._keeps_asleep else self._membership.members.values():
            if member.process.helper.reserves is not None and member.process.shares:
                self._actions.set_reserve(member.process, None)
        snapshot, owned = self._finish_orders(), self._watcher.owned
        if self._keeps_asleep and owned and not self._actions.workers.new_processes_lack_nvml():
            self._log(f"Leaving {len(owned)} asleep. They cannot wake until a sharer runs again")
            return True
        if snapshot:
            self._arbiter, effects = step(self._arbiter, Stopping(snapshot, tuple(owned)))
            self._carry_out(effects)
            self._finish_orders()
        sleepers = self._watcher.owned
        failure = self._actions.hand_over(sleepers) if sleepers else None
        for process in sleepers:
            if failure:
                self._log(f"{process.label} stays frozen: {failure.words}. Use `ckpttui thaw`")
            else:
                self._log(f"The thaw of {process.label} is queued")
        return not failure

    def _finish_orders(self) -> Snapshot | None:
        """Waits for those that can end, and returns the host as it is then."""
        snapshot = None
        while True:
            with suppress(CkpttuiError, OSError):  # then an earlier snapshot has to do
                snapshot = self._observe()
            going = (x for x in self._arbiter.members.values() if not x.process.is_stopped)
            if not any(x.is_moving or x.chore or x.process.id in self._copier.busy for x in going):
                return snapshot
            self._watcher.sleep((), _POLL_INTERVAL_WITH_A_WAITER, _POLL_INTERVAL)

    def _log(self, line: str) -> None:
        log.write(f"share: {line}")
        self._print(line)


def _public(sharing: Sharing, snapshot: Snapshot) -> Sharing:
    """Every user can read a roster, also where /proc hides the others' command lines."""
    reason = sharing.waits_for and obstacles.with_pids_only(sharing.waits_for, snapshot)
    return replace(sharing, waits_for=reason)
