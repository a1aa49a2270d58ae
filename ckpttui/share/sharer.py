"""The loop of `ckpttui share`: the watcher says who is due, and the policy who makes room."""

import math
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from ckpttui.errors import CkpttuiError
from ckpttui.host import clock
from ckpttui.host.system import Host
from ckpttui.model import (
    AWAY,
    Process,
    Reservation,
    Route,
    Snapshot,
    State,
    waits,
)
from ckpttui.share.actions import Actions, Failure
from ckpttui.share.contest import Contest
from ckpttui.share.dispatch import Dispatcher, new_rule
from ckpttui.share.jobs import Job, Kind
from ckpttui.share.long_waits import LongWaits
from ckpttui.share.member import Member
from ckpttui.share.membership import Membership
from ckpttui.share.policy import Decision
from ckpttui.share.room.capacity import Capacity, exceeds_cap
from ckpttui.share.room.demands import Demands, presence_file
from ckpttui.share.settings import SettingsSource
from ckpttui.support import log
from ckpttui.support.text import size
from ckpttui.usage.account import Account
from ckpttui.usage.recorder import UsageRecorder
from ckpttui.wake.watcher import WakeWatcher

_POLL_INTERVAL, _POLL_INTERVAL_WITH_A_WAITER, _SHORTEST_SLEEP = 2.0, 0.5, 0.02
_SHORTEST_LOGGED_WAIT = 1.0
_LONGEST_START = 5.0
_REFUSAL_LOG_INTERVAL = 10.0


class Sharer:
    def __init__(
        self, settings: SettingsSource, host: Host, route: Route, log_line: Callable[[str], None]
    ) -> None:
        """`log_line` gets each line of the log, from any thread. It must not block."""
        self._print, self._host, self._settings = log_line, host, settings
        self._watcher = WakeWatcher(host, route, concerns=lambda _: True)
        self._membership = Membership(settings.current, host.ledger.store, self._log)
        self._members, log_once = self._membership.members, self._membership.log_once
        config = settings.current.config
        self._actions = Actions(config, host, route, self._watcher.own_id, self._log)
        self._capacity = Capacity()
        self._demands = Demands(host.ledger.directory, self._capacity, log_once)
        self._usage = UsageRecorder(Account.of(host), log_once)
        self._long_waits = LongWaits(self._actions, self._demands)
        self._dispatcher = Dispatcher(
            self._members, self._watcher, self._actions, self._demands, self._usage, self._log
        )
        self._jobs, self._describe = self._dispatcher.jobs, self._dispatcher.describe
        self._starting_since: dict[int, float] = {}
        self._stopping = False

    def stop(self) -> None:
        """From any thread or a signal handler. Transitions that have begun are finished first."""
        self._stopping = True
        self._watcher.notify()

    def run(self) -> bool:
        """Until `stop`. Returns whether every sleeper was then seen to, as the settings ask."""
        with closing(self._watcher), closing(self._usage), closing(self._actions.workers):
            self._membership.open(self._watcher.poll())
            try:
                while not self._stopping:
                    self._run_once()
            finally:
                self._demands.close()
                all_well = self._hand_over()
                self._dispatcher.await_hooks()
        return all_well

    def _run_once(self) -> None:
        regular, latest = _POLL_INTERVAL, math.inf
        self._watch_for_newcomers()
        try:
            polled_at, snapshot = time.monotonic(), self._poll()
            self._dispatcher.guard_newcomers()
            self._apply_settings(snapshot)
            self._capacity.update(snapshot, self._members)
            due, terms = self._watcher.due(snapshot), self._actions.config.share
            jobs, capacity = self._jobs.running, self._capacity
            contest = Contest(snapshot, self._members, due, jobs, terms, capacity, polled_at)
            decision = contest.decide()
            self._publish(decision, contest)
            self._tell_helpers(decision, contest, snapshot, polled_at)
            self._dispatcher.carry_out(decision, contest, snapshot)
            latest = min(
                decision.seconds_valid,
                self._long_waits.announce(self._members.values()),
                self._seconds_to_next_retry(),
                self._seconds_to_check_on_starts(snapshot),
            )
            if contest.due:
                regular = _POLL_INTERVAL_WITH_A_WAITER
        except (CkpttuiError, OSError) as error:  # the sleepers depend on our going on
            self._membership.log_once(f"Could not look at the host, and will try again: {error}")
        if not self._jobs.running:
            self._actions.workers.keep_ready()
        processes = (member.process for member in self._members.values())
        listened_to = (each for each in processes if each.is_asleep or each.helper.demand)
        self._watcher.sleep(listened_to, regular, max(_SHORTEST_SLEEP, latest))

    def _watch_for_newcomers(self) -> None:
        """cuInit opens these devices. A process that starts with the helper opens our own file."""
        self._demands.announce()
        devices = (f"{self._host.device_prefix}{name}" for name in ("ctl", "-uvm"))
        self._watcher.watch_opens([*devices, str(presence_file(self._host.ledger.directory))])

    def _seconds_to_check_on_starts(self, snapshot: Snapshot) -> float:
        """Nothing announces the end of a cuInit, so one that has just begun is polled."""
        now = time.monotonic()
        self._starting_since = {x: self._starting_since.get(x, now) for x in snapshot.starting}
        age = now - max(self._starting_since.values(), default=-math.inf)
        return age / 8 if age < _LONGEST_START else math.inf

    def _seconds_to_next_retry(self) -> float:
        retries = (each.retry_at - clock.uptime() for each in self._members.values())
        return min((each for each in retries if each > 0), default=math.inf)

    def _apply_settings(self, snapshot: Snapshot) -> None:
        if news := self._settings.reload():
            self._log(news)
            self._actions.config = self._settings.current.config
            self._membership.change_settings(self._settings.current, snapshot)
            self._watcher.notify()
        self._membership.review(snapshot)

    def _tell_helpers(
        self, decision: Decision, contest: Contest, snapshot: Snapshot, polled_at: float
    ) -> None:
        """This comes before any freeze, so that no member takes the room that one makes."""
        promises = contest.promised | {
            x.waiter.ids[0]: dict(x.waiter.need)
            for x in decision.grants
            if x.waiter.ids[0] not in contest.restoring
        }
        config = self._actions.config.share
        self._demands.publish(self._members, snapshot.gpus, promises, config, polled_at)
        for process in self._membership.unwanted(snapshot):
            self._demands.decline(process)
        for identity, why in contest.refused.items():
            self._refuse(self._members[identity], why, snapshot)
        for identity in contest.unaided:
            self._demands.answer(self._members[identity], granted=True)
        for member in self._members.values():
            if (demand := member.process.helper.demand) and demand.asked_after(polled_at):
                self._watcher.notify()

    def _refuse(self, member: Member, why: str, snapshot: Snapshot) -> None:
        request, now = member.process.room_request, clock.uptime()
        if request and exceeds_cap(member, request, snapshot.gpu(request.gpu_uuid)):
            self._demands.send_notice(member.process, f"ckpttui: out of GPU memory: {why}.")
        self._demands.answer(member, granted=False)
        if request and now > member.refusal_logged_at + _REFUSAL_LOG_INTERVAL:
            member.refusal_logged_at = now
            what = "room for a context" if request.bytes is None else f"{size(request.bytes)} more"
            self._log(f"{self._describe(member.process)} cannot have {what}: {why}")

    def _poll(self) -> Snapshot:
        """Ended jobs are taken first, so that the snapshot shows what they did."""
        self._dispatcher.conclude_ended_jobs()
        snapshot = self._watcher.poll()
        if snapshot.ledger_problem:
            raise CkpttuiError(snapshot.ledger_problem)
        now, self._dispatcher.gpus = snapshot.uptime or 0.0, snapshot.gpus
        losses = {each.process.id: each.loss for each in self._watcher.endings if each.loss}
        self._membership.update(snapshot, losses)
        busy = self._dispatcher.moving()
        for process in snapshot.processes:
            if member := self._members.get(process.id):
                self._take_over_rule(process)
                member.is_being_moved = process.id in busy
                if member.is_being_moved:
                    member.process = process
                    continue
                had_wait, waited = member.wait is not None, member.observe(process, now)
                if woken := waited is not None:
                    self._usage.add(process.user, wakes=1, waited=waited if had_wait else None)
                if member.owes_after_thaw and process.state is State.RUNNING:
                    self._dispatcher.run_after_thaw(member, woken)
        self._dispatcher.log_concluded_jobs()
        members = self._members.values()
        self._usage.count_sleepers(each.process for each in members if each.process.is_asleep)
        return snapshot

    def _take_over_rule(self, process: Process) -> None:
        """That of an earlier sharer, or of a worker that has died."""
        rule = process.ledger.recorded_wake
        if not rule or rule.owner == self._watcher.own_id or process.state is State.RUNNING:
            return
        if rule.shared and rule.seconds in (None, 0) and not rule.borrower:
            self._watcher.own(process, new_rule())
        elif rule.shared or not process.ledger.wake:
            self._watcher.own(process, replace(rule, shared=True))
        else:
            return
        self._watcher.notify()

    def _publish(self, decision: Decision, contest: Contest) -> None:
        """Tells the host who waits for what, and whose the room is that comes free."""
        reasons = dict(contest.held_up)
        for delay in decision.delays:
            reasons.update(dict.fromkeys(delay.waiter.ids, contest.explain(delay)))
        waiting = self._dispatcher.moving() | {identity for ids in contest.due for identity in ids}
        for identity, member in self._members.items():
            if identity not in waiting and not member.process.ledger.in_transition:
                member.wait = None
            self._note_wait(member, reasons.get(identity))
        reservations = [
            Reservation(tuple(grant.waiter.need), grant.waiter.ids[0], ready=grant.ready)
            for grant in decision.grants
        ]
        thaws = (job for job in self._jobs.running if job.kind is Kind.THAW and not job.is_stalled)
        reservations += (Reservation(tuple(job.room), job.members[0].process.id) for job in thaws)
        try:
            self._membership.publish(tuple(reservations), self._usage.recent)
            self._dispatcher.may_freeze = True
        except OSError as error:
            # A freeze that goes unrecorded could not be taken up after a kill.
            self._dispatcher.may_freeze, where = False, self._host.ledger.directory
            self._membership.log_once(f"Freezing nothing: {error.strerror} in {where}")

    def _note_wait(self, member: Member, reason: str | None) -> None:
        wait, member.sharing = member.wait, replace(member.sharing, waits_for=reason)
        if not (reason and wait) or clock.uptime() < wait.since + _SHORTEST_LOGGED_WAIT:
            return
        if len(wait.told) < 3 and reason not in wait.told:
            wait.told.add(reason)
            self._log(f"{self._describe(member.process)} waits. {reason}")

    def _hand_over(self) -> bool:
        """Thaws the sleepers that fit, the waiting first. One worker stays on for the others."""
        self._finish_jobs()
        self._dispatcher.drop_host_copies()
        snapshot = self._finish_jobs()
        keeps_asleep = self._actions.config.share.keep_asleep and self._watcher.owned
        if keeps_asleep and not self._actions.workers.new_processes_lack_nvml():
            count = len(self._watcher.owned)
            self._log(f"Leaving {count} asleep. They cannot wake until a sharer runs again")
            return True
        free, fitting = waits.free_room(snapshot) if snapshot else {}, []
        for process in sorted(self._watcher.owned, key=lambda each: not each.waiting):
            healthy = process.state in AWAY and not process.alarm
            if snapshot and healthy and not waits.in_the_way([process], snapshot, free):
                fitting.append(process)
                need = waits.room_needed([process], snapshot)
                free |= {gpu: free[gpu] - count for gpu, count in need.items()}
        if fitting:
            job = Job(Kind.THAW, [self._members[x.id] for x in fitting if x.id in self._members])
            job.reason = "stopping"
            self._jobs.start(job, partial(self._actions.thaw, fitting, job.reason, keep_copy=False))
            self._finish_jobs()
        return self._queue_thaws(self._watcher.owned)

    def _finish_jobs(self) -> Snapshot | None:
        """Waits for those that can end, and returns the host as it is then."""
        snapshot = None
        while True:
            with suppress(CkpttuiError, OSError):  # then an earlier look has to do
                snapshot = self._poll()
                self._membership.publish()
            if all(job.is_stalled for job in self._jobs.running):
                return snapshot
            self._watcher.sleep((), _POLL_INTERVAL_WITH_A_WAITER, _POLL_INTERVAL)

    def _queue_thaws(self, sleepers: list[Process]) -> bool:
        try:
            failure = self._actions.hand_over(sleepers) if sleepers else None
        except CkpttuiError as error:
            failure = Failure(str(error))
        for process in sleepers:
            if failure:
                self._log(f"{process.label} stays frozen: {failure.words}. Use `ckpttui thaw`")
            else:
                self._log(f"The thaw of {process.label} is queued")
        return not failure

    def _log(self, line: str) -> None:
        log.write(f"share: {line}")
        self._print(line)
