"""Turns a snapshot and a sharer's members into the policy's holders and waiters, and back."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from ckpttui.model import Alarm, Process, ProcessId, Snapshot, State, waits
from ckpttui.model.gpu import ComputeMode
from ckpttui.settings.config import ShareConfig
from ckpttui.share import policy
from ckpttui.share.jobs import Job, Kind
from ckpttui.share.member import Member
from ckpttui.share.policy import Delay, Holder, Waiter
from ckpttui.share.room.capacity import LEAST_FREE, Capacity, bytes_wanted, exceeds_cap, margin
from ckpttui.share.room.evictions import parkable_bytes, unparkable_bytes
from ckpttui.support.text import clip, duration, size

# A waiter that has waited for this many turns is no longer held back by higher priorities.
OVERDUE_TURNS = 4
_NAMED = 3
_FREEZE_RETRY = 60.0  # for a parked process that nobody needs out of the way


class Contest:
    """Who has the GPUs and who wants them, at one moment."""

    def __init__(
        self,
        snapshot: Snapshot,
        members: Mapping[ProcessId, Member],
        due: Iterable[waits.Due],
        jobs: Iterable[Job],
        terms: ShareConfig,
        capacity: Capacity,
        polled_at: float,
    ) -> None:
        """A request that was made after `polled_at` is newer than the snapshot's figures."""
        self._snapshot, self._members, self._terms = snapshot, members, terms
        self._now, self._capacity = snapshot.uptime or 0.0, capacity
        self._jobs = {member.process.id: job for job in jobs for member in job.members}
        self._free, self._coming = waits.free_room(snapshot), Counter[str]()
        shareable = (x for x in snapshot.gpus if x.compute_mode is not ComputeMode.EXCLUSIVE)
        self._margins = {x.uuid: margin(x) for x in shareable if not x.unified}
        self.promised: dict[ProcessId, waits.Room] = {}  # room that is being filled just now
        self.refused: dict[ProcessId, str] = {}  # requests for room that no eviction could help
        self.unaided: list[ProcessId] = []  # requests that the driver alone is to answer
        self._wanted = self._sort_requests(polled_at)
        self._holders = self._find_holders()
        self.due: dict[tuple[ProcessId, ...], waits.Due] = {}
        self.growing: set[ProcessId] = set()  # those among `due` that run, and ask for more
        self.restoring: set[ProcessId] = set()  # those among `due` whose restore waits for room
        self.to_freeze: set[ProcessId] = (
            set()
        )  # those among `due` that are parked, and are to be frozen
        self.held_up: dict[ProcessId, str] = {}  # those that are due, and out of the policy's reach
        ours = [each for each in due if not members.keys().isdisjoint(each.ids)]
        self._waiters = [*self._find_waiters(ours), *self._find_stuck_restores()]
        self._waiters += self._find_parked_to_freeze()

    def decide(self) -> policy.Decision:
        free = {gpu: count - self._margins.get(gpu, 0) for gpu, count in self._free.items()}
        waiters = [replace(each, need=self._within_reach(each)) for each in self._waiters]
        decision = policy.decide(self._holders, waiters, free, self._coming)
        for delay in (each for each in decision.delays if not (each.holders or each.behind)):
            self._choose_contexts_to_free(delay)
        return decision

    def _choose_contexts_to_free(self, delay: Delay) -> None:
        """Marks parked processes to be frozen, if the waiter would fit without their contexts."""
        gpu, waiter, snapshot = delay.gpu, delay.waiter, self._snapshot
        parked = self._parked_beside(waiter, gpu)
        movable = sum(x.memory.get(gpu, 0) for x in self._holders if x.id not in waiter.ids)
        lacking = (
            waiter.need.get(gpu, 0)
            + LEAST_FREE
            - self._free.get(gpu, 0)
            - self._coming[gpu]
            - movable
        )
        if lacking - LEAST_FREE > sum(unparkable_bytes(x.process, snapshot) for x in parked):
            return
        # One that was parked later has run beside the others' contexts, so it can come back.
        for member in sorted(parked, key=lambda each: -each.evicted_at):
            if lacking > 0:
                member.must_freeze = True
                lacking -= unparkable_bytes(member.process, snapshot)

    def _parked_beside(self, waiter: Waiter, gpu: str) -> list[Member]:
        others = (x for x in self._members.values() if x.process.id not in waiter.ids)
        return [x for x in others if x.is_parked_sleeper and gpu in x.process.gpu_uuids]

    def members_of(self, ids: Iterable[ProcessId]) -> list[Member]:
        return [self._members[each] for each in ids if each in self._members]

    def explain(self, delay: Delay) -> str:
        if delay.behind:
            return f"It is in line behind {self.names(delay.behind.ids)}"
        if delay.holders:
            return f"It waits for the turn of {self.names(x.id for x in delay.holders)} to end"
        if not (gpu := self._snapshot.gpu(delay.gpu)):
            return "Its GPU is not among those that NVML shows"
        if first := [
            x
            for x, member in self._members.items()
            if member.must_freeze and x not in delay.waiter.ids
        ]:
            return f"It waits for {self.names(first)} to be frozen"
        ours = [each.id.pid for each in self._holders]
        unmovable = f"{waits.no_room(gpu, self._snapshot, ours)}. The sharer cannot make enough"
        return waits.never_fits(gpu, delay.waiter.need[gpu.uuid]) or unmovable

    def names(self, ids: Iterable[ProcessId]) -> str:
        processes = (member.process for member in self.members_of(ids))
        labels = [f"{x.pid} ({clip(x.title, 40)})" if x.title else x.label for x in processes]
        more = [f"{len(labels) - _NAMED} more"] if labels[_NAMED:] else []
        return ", ".join([*labels[:_NAMED], *more])

    def _within_reach(self, waiter: Waiter) -> waits.Room:
        """A waiter that fits only without the margin gets as much of the margin as there is."""
        need = dict(waiter.need)
        for gpu, count in waiter.need.items():
            if gpu not in self._margins:
                continue
            others = (x.memory.get(gpu, 0) for x in self._holders if x.id not in waiter.ids)
            reach = self._free.get(gpu, 0) + self._coming[gpu] + sum(others)
            asks = waiter.ids[0] in self._wanted
            request = asks and self._members[waiter.ids[0]].process.room_request
            is_frozen_next = waiter.ids[0] in self.to_freeze
            keeps_free = (
                request or is_frozen_next or self._can_leave_checkpoint_room(waiter, gpu, reach)
            )
            least = LEAST_FREE if keeps_free else 0
            if keeps_free and waiter.ids[0] not in self.growing:
                least -= waits.GPU_MARGIN  # its thaw takes no more than it gave back
            if request and request.bytes is None and waiter.ids[0] in self.growing:
                least -= count  # a context is smaller than estimated, so any room may do
            if count + least <= reach:
                need[gpu] = min(count, reach - self._margins[gpu])
        return need

    def _can_leave_checkpoint_room(self, waiter: Waiter, gpu: str, reach: int) -> bool:
        """If it ever can, it waits for that. Without that room, nobody on the GPU can be frozen.

        `reach` may be too low for now, as when a holder is between two steps.
        """
        parked = [each.process for each in self._parked_beside(waiter, gpu)]
        if any(each.parked_bytes + LEAST_FREE <= reach for each in parked):
            return True  # a freeze of that one would free its context
        contexts = sum(unparkable_bytes(each, self._snapshot) for each in parked)
        spare = self._capacity.spare_beside([x.process for x in self.members_of(waiter.ids)], gpu)
        return spare - contexts >= LEAST_FREE

    def _sort_requests(self, polled_at: float) -> dict[ProcessId, waits.Room]:
        """Returns what those ask for that have to be found room."""
        wanted = {}
        for identity, member in self._members.items():
            process, request = member.process, member.process.room_request
            if not request or request.granted is False or request.asked_at >= polled_at:
                continue
            gpu = self._snapshot.gpu(request.gpu_uuid)
            # While it moves, NVML's figure and the helper's are from different moments.
            is_judged = not (request.granted or self._is_moving(process))
            if not (self._terms.room_on_demand or exceeds_cap(member, request, gpu)):
                if request.attempts > 1:
                    self.refused[identity] = "room_on_demand is off"
                elif not request.granted:
                    self.unaided.append(identity)
            elif is_judged and (refusal := self._capacity.refusal(member, request, gpu)):
                self.refused[identity] = refusal
            elif gpu and not process.is_stopped:
                # On a GPU that allows one context, nobody else has memory to give.
                alone = gpu.compute_mode is ComputeMode.EXCLUSIVE and request.bytes is not None
                room = {} if alone else {gpu.uuid: waits.share_of(gpu, bytes_wanted(request, gpu))}
                if request.granted and (
                    process.state is State.RUNNING or self._is_thawing(process)
                ):
                    self.promised[identity] = room
                else:
                    wanted[identity] = room
        return wanted

    def _find_holders(self) -> list[Holder]:
        """Also counts the room that transitions under way will take or give."""
        holders, restoring, promised = [], [], Counter[str]()
        granted = sum(map(Counter, self.promised.values()), Counter[str]())
        for process in self._snapshot.processes:
            member, job = self._members.get(process.id), self._jobs.get(process.id)
            asked_for = Counter(self.promised.get(process.id, {}))
            if (
                member
                and process.parked_bytes
                and process.shares
                and (
                    self._is_thawing(process)
                    or (job and job.kind is Kind.FREEZE and not job.park_bytes)
                )
            ):
                # Its memory is coming back, also if that is only for a freeze.
                whole = Counter({x.gpu_uuid: x.bytes or 0 for x in process.image.footprint})
                rest = whole - Counter(self._as_holder(member).memory)
                self.promised[process.id] = asked_for + rest
                granted.update(rest)
                holders.append(Holder(process.id, whole + asked_for, 0, 0, 0, pinned=True))
            elif not process.shares and self._is_thawing(process):
                frozen = replace(process, state=State.CHECKPOINTED)
                need = waits.room_needed([frozen], self._snapshot)
                promised.update(need)
                restoring.append(process)
                room = self.promised[process.id] = asked_for + Counter(need)
                if not process.is_stopped:
                    holders.append(Holder(process.id, room, 0, 0, 0, pinned=True))
            elif member and process.id in self.promised:
                # It is about to use its room. Afterwards it can be moved like any other.
                memory = Counter(self._as_holder(member).memory) + asked_for
                if member.can_leave(self._snapshot):
                    holders.append(Holder(process.id, memory, 0, 0, 0, pinned=True))
            elif not process.shares:
                continue
            elif member and job and job.kind is Kind.FREEZE:
                if not job.is_stalled:
                    self._coming.update(self._still_to_free(member, job))
            elif member and (holder := self._movable_holder(member, job)):
                holders.append(holder)
        for gpu in self._snapshot.gpus:
            self._free[gpu.uuid] -= max(0, promised[gpu.uuid] - waits.taken_so_far(restoring, gpu))
            self._free[gpu.uuid] -= granted[gpu.uuid]
        return holders

    def _still_to_free(self, member: Member, job: Job) -> policy.Room:
        held = self._as_holder(member).memory
        if not job.park_bytes:
            return held
        kept = (job.processes[0].gpu_bytes or 0) - job.park_bytes
        return {gpu: max(0, count - kept) for gpu, count in held.items()}

    def _is_thawing(self, process: Process) -> bool:
        record, job = process.ledger.record, self._jobs.get(process.id)
        restoring = process.ledger.in_transition and record and record.destination is State.RUNNING
        return bool(restoring or (job and job.kind is Kind.THAW))

    def _movable_holder(self, member: Member, job: Job | None) -> Holder | None:
        """`None` for one that is not expected to become movable."""
        process = member.process
        busy = bool(job or process.ledger.in_transition)
        if member.unguardable or member.exemption or process.is_stopped:
            return None
        if member.is_parked_sleeper and self._now >= member.retry_at:
            rest = dict.fromkeys(process.gpu_uuids, parkable_bytes(process, self._snapshot))
            return Holder(
                process.id,
                rest,
                0,
                0,
                math.inf,
                turn=math.inf,
                quiet=math.inf,
                pinned=busy,
                may_park=True,
            )
        if not busy and (process.state is not State.RUNNING or self._now < member.retry_at):
            return None
        may_park = self._terms.park and parkable_bytes(process, self._snapshot) > 0
        pinned = busy or not process.helper.guarded
        return replace(self._as_holder(member), pinned=pinned, may_park=may_park)

    def _as_holder(self, member: Member) -> Holder:
        return member.as_holder(self._snapshot, self._now)

    def _find_waiters(self, all_due: list[waits.Due]) -> list[Waiter]:
        all_due = [*all_due, *self._due_for_more()]
        waiters, contenders = [], len(all_due) + len(self._holders)
        for due in all_due:
            members = self.members_of(due.ids)
            own_waits = [each.wait or each.begin_wait(due.since) for each in members]
            waited = self._now - min(wait.since for wait in own_waits)
            # A request goes first only once in a round of turns, however often it is repeated.
            round_began = self._now - self._terms.turn * contenders
            first = due.by_hand and all(each.went_first_at < round_began for each in members)
            overdue = waited >= OVERDUE_TURNS * self._terms.turn
            for wait in own_waits:
                wait.goes_first, wait.overdue = first, overdue
            self.due[due.ids] = due
            growing = due.ids[0] in self.growing
            # One that was frozen while it waited for more comes back with room for that too.
            need = Counter({} if growing else waits.room_needed(due.members, self._snapshot))
            for identity in due.ids:
                need.update(self._wanted.get(identity, {}))
            priority = max(each.terms.priority for each in members)
            if not growing and (obstacle := self._obstacle(due, members, need)):
                self.held_up.update(dict.fromkeys(due.ids, obstacle))
            elif not any(self._is_moving(each) for each in due.members):
                waiters.append(Waiter(due.ids, need, waited, priority, due.by_hand, first, overdue))
        return waiters

    def _due_for_more(self) -> Iterator[waits.Due]:
        for identity in self._wanted:
            member = self._members[identity]
            process, request = member.process, member.process.room_request
            if request and process.state is State.RUNNING:
                self.growing.add(identity)
                since = max(member.turn.began, self._now - (process.waiting_seconds or 0))
                what = "a context" if request.bytes is None else f"{size(request.bytes)} more"
                reason = f"{process.pid} asked for {what}"
                yield waits.Due((process,), reason, member.sharing.sharer, since)

    def _find_stuck_restores(self) -> Iterator[Waiter]:
        """Somebody took their room. What they lack has been taken off what is free already."""
        for identity, room in self.promised.items():
            member = self._members.get(identity)
            if member and member.process.helper.waiting_bytes:
                reason = f"the restore of {identity.pid} found the GPU full"
                self.due[identity,] = waits.Due((member.process,), reason, identity, self._now)
                self.restoring.add(identity)
                yield Waiter((identity,), dict.fromkeys(room, 0), 0.0, goes_first=True)

    def _find_parked_to_freeze(self) -> Iterator[Waiter]:
        """A freeze first brings the parked memory back, so it needs room like a thaw."""
        is_calm = not (self.due or self._jobs)
        for identity, member in self._members.items():
            process = member.process
            if not member.is_parked_sleeper or self._is_moving(process):
                continue
            if any(identity in ids for ids in self.due) or self._now < member.retry_at:
                continue
            need = waits.room_needed([process], self._snapshot)
            idle = process.helper.seconds_since_work or 0.0
            is_long_idle = idle >= member.terms.idle and not member.polls_nvml
            fits = all(self._free[x] - self._margins.get(x, 0) >= need[x] for x in need)
            is_due = (
                is_calm
                and is_long_idle
                and fits
                and self._now > member.freeze_tried_at + _FREEZE_RETRY
            )
            if member.must_freeze or is_due:
                reason = (
                    f"the context of {identity.pid} is in the way"
                    if member.must_freeze
                    else f"idle for {duration(idle)}"
                )
                self.due[identity,] = waits.Due(
                    (process,), reason, member.sharing.sharer, self._now
                )
                self.to_freeze.add(identity)
                is_calm = False
                # It goes before the waiter that it makes way for, which could take its room.
                waited = math.inf if member.must_freeze else 0.0
                yield Waiter((identity,), need, waited, overdue=member.must_freeze)

    def _is_moving(self, process: Process) -> bool:
        job = self._jobs.get(process.id)
        return process.ledger.in_transition or (job is not None and job.moves_members)

    def _obstacle(self, due: waits.Due, members: list[Member], need: waits.Room) -> str | None:
        for process in due.members:
            if process.is_stopped:
                return f"{process.pid} is stopped"
            if process.alarm is Alarm.STRANDED:
                return f"{process.pid} is stranded: an earlier restore failed half-way"
        for member in members:
            if self._now < member.retry_at and member.process.state is not State.LOCKED:
                return f"Its thaw will be tried again: {member.trouble or 'its room was taken'}"
        # A queued request has made sure for itself that no loan is in its way.
        queued = any(each.ledger.pending for each in due.members)
        reservation = waits.reservation_against(due.members, need, self._snapshot)
        if reservation and reservation.loan and not queued:
            return waits.describe_reservation(reservation)
        return None
