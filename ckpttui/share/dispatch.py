"""Starts the jobs that carry a sharer's decision out, and takes note of how they end."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from ckpttui.host import cgroups, clock
from ckpttui.host.system import operator_name
from ckpttui.model import Gpu, Process, ProcessId, Snapshot, State, WakeRule, waits
from ckpttui.share.actions import Actions, Failure
from ckpttui.share.contest import Contest
from ckpttui.share.jobs import Job, Jobs, Kind
from ckpttui.share.member import LONGEST_PAUSE_AFTER_FAILURE, LONGEST_PAUSE_AFTER_REFUSAL, Member
from ckpttui.share.policy import Decision, Grant
from ckpttui.share.room import host_copies
from ckpttui.share.room.demands import Demands
from ckpttui.share.room.evictions import Eviction, parkable_bytes, plan_evictions
from ckpttui.support import log
from ckpttui.support.text import duration, size
from ckpttui.usage.recorder import UsageRecorder
from ckpttui.wake.watcher import WakeWatcher

_MOST_IDLE_FREEZES = _MOST_GUARDS = 8  # at the same time
# Room that was made for another ckpttui's thaw is kept for this long.
_GRANT_SECONDS = 10.0
_QUIET_RETRIES = 2  # room that has gone for a moment is not worth a line in the log
_SHARE_FOR_GROWTH = 1 / 8  # of a GPU


def new_rule() -> WakeRule:
    return WakeRule(on_work=True, operator=operator_name(), since=clock.uptime(), shared=True)


def _may_overlap(members: list[Member], evictions: list[Eviction]) -> bool:
    """Whether they can copy in while the others copy out. A first park needs a little room."""
    ready = all(x.process.parked and x.wait and not x.wait.came_early for x in members)
    parkings = ((x.park_bytes, x.process.helper.parking) for x in evictions)
    return ready and all(count and parking and parking.is_proven for count, parking in parkings)


class Dispatcher:
    def __init__(
        self,
        members: Mapping[ProcessId, Member],
        watcher: WakeWatcher,
        actions: Actions,
        demands: Demands,
        usage: UsageRecorder,
        log_line: Callable[[str], None],
    ) -> None:
        self._members, self._watcher, self._actions = members, watcher, actions
        self._demands, self._usage, self._log = demands, usage, log_line
        self._after_thaw_hooks: dict[ProcessId, threading.Thread] = {}
        self._unlogged: list[Job] = []
        self.jobs = Jobs(on_end=watcher.notify)
        self.gpus: tuple[Gpu, ...] = ()
        self.may_freeze = True

    def conclude_ended_jobs(self) -> None:
        for job in self.jobs.take_ended():
            self._conclude(job)

    def log_concluded_jobs(self) -> None:
        """Once the members have been seen again, since a park may have become a freeze."""
        for job in self._unlogged:
            verb = "Thawed" if job.kind is Kind.THAW else "Froze"
            if job.park_bytes and job.members[0].process.parked:
                verb = f"Parked {size(job.members[0].process.parked_bytes)} of"
            whom = ", ".join(map(self.describe, job.processes))
            self._log(f"{verb} {whom} in {duration((job.ended or 0) - job.began)}: {job.reason}")
        self._unlogged.clear()

    def await_hooks(self) -> None:
        for hook in self._after_thaw_hooks.values():
            hook.join()

    def moving(self) -> set[ProcessId]:
        jobs = (job for job in self.jobs.running if job.moves_members)
        return {member.process.id for job in jobs for member in job.members}

    def carry_out(self, decision: Decision, contest: Contest, snapshot: Snapshot) -> None:
        for grant in decision.grants:
            due, members = contest.due[grant.waiter.ids], contest.members_of(grant.waiter.ids)
            if grant.leaving:
                self._make_room(grant, contest, snapshot, alone=len(decision.grants) == 1)
            elif not grant.ready or due.ids[0] in contest.restoring:
                continue
            elif not self._demands.was_reserved_for(due.ids[0]):
                self._watcher.notify()
            elif due.ids[0] in contest.growing:
                self._let_grow(members[0], due)
            elif due.ids[0] in contest.to_freeze:
                members[0].freeze_tried_at = clock.uptime()
                self._evict([Eviction(members[0].process, None)], due.reason, probing=False)
            else:
                self._let_in(grant, due, members)
        ready = {grant.waiter.ids[0] for grant in decision.grants if grant.ready}
        for member in contest.members_of(contest.growing - ready):
            if member.wait:
                member.wait.needed_others = True
        for holder in () if self._actions.workers.has_lost_nvml else decision.idle:
            member = self._members[holder.id]
            parks = member.polls_nvml and self._actions.config.share.park
            count = parkable_bytes(member.process, snapshot) if parks else 0
            if self.jobs.count(Kind.FREEZE) < _MOST_IDLE_FREEZES:
                eviction = Eviction(member.process, count or None)
                self._evict([eviction], f"idle for {duration(holder.idle)}", probing=False)
        self._tend_host_copies(snapshot, is_calm=not (contest.due or self.jobs.running))

    def drop_host_copies(self) -> None:
        """For a stop, after which nobody would give them back under memory pressure."""
        for member in filter(host_copies.can_drop, self._members.values()):
            self._drop_copy(member)

    def _tend_host_copies(self, snapshot: Snapshot, is_calm: bool) -> None:
        busy = self.jobs.busy_members()
        members = [each for each in self._members.values() if each not in busy]
        if self.jobs.count(Kind.COPY):
            return
        snapshot = host_copies.within(cgroups.memory_limits(os.getpid()), snapshot)
        if member := host_copies.to_drop(members, snapshot):
            self._log(f"Host memory is short, so {member.process.label} gives its copy back")
            self._drop_copy(member)
        elif (
            is_calm
            and self._actions.config.share.park
            and (member := host_copies.to_copy(members, snapshot))
        ):
            member.copied_at = clock.uptime()
            self.jobs.start(
                Job(Kind.COPY, [member]), partial(self._actions.copy_ahead, member.process)
            )

    def _drop_copy(self, member: Member) -> None:
        member.drop_tried_at = clock.uptime()
        self.jobs.start(Job(Kind.COPY, [member]), partial(self._actions.drop_copy, member.process))

    def _let_in(
        self, grant: Grant, due: waits.Due, members: list[Member], early: bool = False
    ) -> None:
        if not self.jobs.busy_members().isdisjoint(members):
            return
        # Room for what it asked for is part of the grant. Otherwise it could be thawed, ask
        # again, and be frozen for an earlier waiter, for ever.
        for member in members:
            self._demands.answer(member, granted=True)
        if due.owner == self._watcher.own_id:
            job = Job(Kind.THAW, members, due.reason, grant.waiter.need, is_early=early)
            self.jobs.start(job, partial(self._actions.thaw, due.members, due.reason, early=early))
            return
        now = clock.uptime()
        for member, wait in ((each, each.wait) for each in members if each.wait):
            wait.ready_since = wait.ready_since or now
            if now > wait.ready_since + _GRANT_SECONDS:
                unused = f"{due.owner.pid}, which is to thaw it, did not take the room"
                member.back_off(unused, now, LONGEST_PAUSE_AFTER_FAILURE)

    def _let_grow(self, member: Member, due: waits.Due) -> None:
        self._demands.answer(member, granted=True)
        if (waited := member.end_wait_for_room(clock.uptime())) is not None:
            self._usage.add(member.process.user, waited=waited)
            whom = self.describe(member.process)
            self._log(f"Made room for {whom} in {duration(waited)}: {due.reason}")

    def _make_room(self, grant: Grant, contest: Contest, snapshot: Snapshot, alone: bool) -> None:
        """`alone` says that no other waiter is being given room."""
        due, members = contest.due[grant.waiter.ids], contest.members_of(grant.waiter.ids)
        frozen = [each for each in members if each.process.state is State.CHECKPOINTED]
        if not all(member.wait and member.wait.checked for member in frozen):
            if self.jobs.busy_members().isdisjoint(members):
                check = partial(self._actions.check_thaw, due.members)
                self.jobs.start(Job(Kind.CHECK, members), check)
            return
        # One that grows would otherwise come back for every allocation.
        grows = due.ids[0] in contest.growing
        wished = {
            x.uuid: int((x.total_bytes or 0) * _SHARE_FOR_GROWTH) for x in snapshot.gpus if grows
        }
        leaving = [self._members[each.id].process for each in grant.leaving]
        may_park = self._actions.config.share.park
        evictions = plan_evictions(leaving, grant.lacking, wished, snapshot, may_park)
        early = any(each.turn < each.least_turn for each in grant.leaving)
        reason = f"{due.ids[0].pid} needs the room"
        self._evict(evictions, reason, probing=early and not grant.waiter.goes_first)
        is_ours = due.owner == self._watcher.own_id and due.ids[0] not in contest.to_freeze
        if alone and is_ours and self.may_freeze and _may_overlap(members, evictions):
            self._let_in(grant, due, members, early=True)

    def _evict(self, evictions: Sequence[Eviction], reason: str, probing: bool) -> None:
        """The freezes make one transition, and each park one of its own."""
        if frozen := [each.process for each in evictions if not each.park_bytes]:
            self._freeze(frozen, reason, probing, None)
        for process, count in (each for each in evictions if each.park_bytes):
            self._freeze([process], reason, probing, count)

    def _freeze(
        self, processes: list[Process], reason: str, probing: bool, park_bytes: int | None
    ) -> None:
        members = [self._members[each.id] for each in processes]
        if not self.may_freeze or not self.jobs.busy_members().isdisjoint(members):
            return
        unfinished = [self._after_thaw_hooks.pop(each.id, None) for each in processes]

        def freeze() -> Failure | None:
            # The commands for one process run in order.
            for hook in filter(
                None, unfinished if self._actions.config.share.before_freeze else ()
            ):
                hook.join()
            return self._actions.freeze(processes, reason, probing, park_bytes)

        for member in members:
            member.owes_after_thaw = True
        job = Job(Kind.FREEZE, members, reason, park_bytes=park_bytes, probing=probing)
        self.jobs.start(job, freeze)

    def guard_newcomers(self) -> None:
        now = clock.uptime()
        busy = {member.process.id for job in self.jobs.running for member in job.members}
        for identity, member in self._members.items():
            process = member.process
            wanted = process.state is State.RUNNING and not process.helper.guarded
            possible = not member.unguardable and now >= member.retry_at and identity not in busy
            if wanted and possible and self.jobs.count(Kind.GUARD) < _MOST_GUARDS:
                self.jobs.start(Job(Kind.GUARD, [member]), partial(self._actions.guard, process))

    def _conclude(self, job: Job) -> None:
        if job.failure:
            return self._conclude_failure(job, job.failure)
        for member in job.members:
            member.trouble = None
            if job.kind is Kind.CHECK and member.wait:
                member.wait.checked = True
        for process in job.processes if job.kind is Kind.FREEZE else ():
            self._watcher.own(replace(process, state=State.RUNNING), new_rule())
            self._usage.add(process.user, sleeps=not process.parked)
        for member in job.members if job.kind is Kind.FREEZE else ():
            member.evicted_at = job.ended or 0.0
        if job.moves_members:
            self._unlogged.append(job)
        return None

    def _conclude_failure(self, job: Job, failure: Failure) -> None:
        longest = LONGEST_PAUSE_AFTER_FAILURE if failure.took_steps else LONGEST_PAUSE_AFTER_REFUSAL
        for member in [x for x in job.members if x.process.pid in failure.pids] or job.members:
            if job.is_early and member.wait:
                member.wait.came_early = True  # the next attempt waits until the room is there
            elif failure.lacks_room and member.failures < _QUIET_RETRIES:
                member.back_off(None, clock.uptime(), LONGEST_PAUSE_AFTER_REFUSAL)
            elif job.kind is Kind.COPY:
                log.write(f"share: The host copy of {member.process.label}: {failure.words}")
            elif job.kind is Kind.GUARD and failure.permanent:
                member.unguardable = failure.words
            elif job.probing and failure.at_lock and not member.turn.runs_long_kernels:
                member.turn.runs_long_kernels = True
                self._log(f"{member.process.label} still has work running, so its turn goes on")
            else:
                member.back_off(failure.words, clock.uptime(), longest)

    def run_after_thaw(self, member: Member, woken: bool) -> None:
        member.owes_after_thaw = False
        if self._actions.config.share.after_thaw:
            reason = "it is running again" if woken else "it was not frozen after all"
            hook = threading.Thread(target=self._actions.after_thaw, args=(member.process, reason))
            self._after_thaw_hooks = {
                k: x for k, x in self._after_thaw_hooks.items() if x.is_alive()
            }
            self._after_thaw_hooks[member.process.id] = hook
            hook.start()

    def describe(self, process: Process) -> str:
        request = process.room_request
        uuids = process.gpu_uuids or ([request.gpu_uuid] if request else [])
        gpus = (gpu for gpu in self.gpus if gpu.uuid in uuids)
        where = [f"GPU {gpu.index}" for gpu in gpus]
        facts = (
            process.user,
            process.title,
            *where,
            size(process.footprint_bytes) if process.footprint_bytes else None,
        )
        return f"{process.label} [{', '.join(filter(None, facts))}]"
