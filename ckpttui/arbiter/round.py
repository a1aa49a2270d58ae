"""One round of decisions on one snapshot: it answers requests, and orders the next moves."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from ckpttui.arbiter import holders, members, policy, reports, reserves, storage, waiters
from ckpttui.arbiter.checkpoint_room import CheckpointRoom
from ckpttui.arbiter.events import (
    Answer,
    CheckThaw,
    Effect,
    Evict,
    FailHeldCalls,
    Guard,
    Log,
    Observed,
    SetReserve,
    Thaw,
)
from ckpttui.arbiter.evictions import Eviction, can_freeze_idle, parkable_bytes, plan_evictions
from ckpttui.arbiter.policy import Delay, Grant, Waiter
from ckpttui.arbiter.states import Arbiter, Leaving, Member, Returning, Running, Urgency
from ckpttui.arbiter.supply import Supply
from ckpttui.arbiter.waiters import Kind, Want
from ckpttui.model import Process, ProcessId, Reservation, State
from ckpttui.room import account, obstacles
from ckpttui.room.account import Room
from ckpttui.support.text import duration, size

# A waiter that has waited for this many turns is no longer held back by higher priorities.
OVERDUE_TURNS = 4
_MOST_AT_ONCE = 8  # of the freezes for being idle, and of the guards
# One that keeps growing gets twice as much at each eviction, between these shares of its GPU.
_LEAST_FOR_GROWTH, _MOST_FOR_GROWTH = 1 / 128, 1 / 8
_TRIAL_POLL_INTERVAL, _SHORTEST_POLL_INTERVAL = 0.02, 0.005
_SIGNAL_SECONDS, _SECONDS_BETWEEN_SIGNALS = 10.0, 5 * holders.TURN_AFTER_SIGNAL
_REFUSAL_LOG_INTERVAL = 10.0
_NOT_STORABLE = "its image would fit neither in host memory nor on disk"
_DRIVER_REFUSED = "the driver has no room for it, and the sharer makes none on that GPU"


class Round:
    """It changes only its own copy of the state, and the list of effects."""

    def __init__(self, state: Arbiter, seen: Observed, effects: list[Effect]) -> None:
        self._state, self._seen, self._effects = state, seen, effects
        self._snapshot, self._now, self._members = seen.snapshot, seen.now, dict(state.members)
        self._supply = Supply(state, seen)
        self._account, self._holders = self._supply.account, self._supply.holders
        self._checkpoints = CheckpointRoom(self._account, state.members.values(), seen)
        self._wants: dict[tuple[ProcessId, ...], Want] = {}
        self._reasons: dict[ProcessId, str] = {}  # why each waits
        self._stays: dict[ProcessId, str] = {}  # why each is not frozen although it is idle
        self._full: set[str] = set()  # the GPUs on which a freeze lacks the room for its checkpoint
        self._times: list[float] = []  # at which something may change by itself

    def decide(self) -> Arbiter:
        self._guard_newcomers()
        self._update_figures()
        line = self._line_up(answered=self._answer_at_once())
        free = self._supply.free_beyond_margin
        decision = policy.decide(self._holders, line, free, self._account.coming)
        for grant in (each for each in decision.grants if each.ready):
            self._checkpoints.promise(self._wants[grant.waiter.ids].need)
        for grant in decision.grants:
            self._serve(grant)
        self._overlap(decision.grants)
        for delay in decision.delays:
            self._explain(delay)
        self._freeze_idle(decision.idle if self._seen.freezes_idle else ())
        self._tend_reserves(decision.grants)
        self._times.append(self._now + decision.seconds_valid)
        return self._next_state(decision.grants)

    # What each process could have.

    def _update_figures(self) -> None:
        for identity, member in self._state.members.items():
            process = member.process
            is_moving = member.is_moving or process.ledger.in_transition
            has_asked = process.helper.demand and process.helper.demand.figures_asked
            if has_asked and not (is_moving and member.obtainable):
                obtainable = self._supply.obtainable(process, waiters.allowance(member))
                self._change(identity, obtainable=obtainable)

    def _answer_at_once(self) -> set[ProcessId]:
        """Answers the requests that no eviction could help, or is allowed to."""
        answered = set()
        for identity, member in self._state.members.items():
            # While it moves, NVML's figure and the helper's are from different moments.
            if member.is_busy or not (request := waiters.open_request(member, self._seen)):
                continue
            process, gpu = member.process, self._snapshot.gpu(request.gpu_uuid)
            if waiters.exceeds_cap(member, request, gpu):
                self._refuse(member, f"its max_memory is {size(member.terms.max_memory)}", True)
            elif not (gpu and account.is_known(gpu) and self._seen.config.room_on_demand):
                self._answer(member, request.attempts == 1, _DRIVER_REFUSED)  # the driver decides
            elif why := waiters.refusal(process, request, gpu, self._supply, self._seen):
                self._refuse(member, why)
            else:
                continue
            answered.add(identity)
        return answered

    def _answer(
        self, member: Member, granted: bool, why_not: str = "", notice: str | None = None
    ) -> None:
        if request := member.process.room_request:
            # A context's size is known only afterwards, so the next allocation asks again.
            allowance = waiters.allowance(member) if request.bytes else 0
            self._effects.append(Answer(member.process, granted, allowance, notice, why_not))

    def _refuse(self, member: Member, why: str, tells_owner: bool = False) -> None:
        process, request = member.process, member.process.room_request
        notice = f"ckpttui: out of GPU memory: {why}." if tells_owner else None
        self._answer(member, False, why, notice)
        if request and self._now > member.refusal_logged_at + _REFUSAL_LOG_INTERVAL:
            self._change(process.id, refusal_logged_at=self._now)
            self._log(f"{self._describe(process)} cannot have {reports.wanted(request)}: {why}")

    # Who waits.

    def _line_up(self, answered: set[ProcessId]) -> list[Waiter]:
        wants = list(waiters.find_wants(self._members, answered, self._account, self._seen))
        round_of_turns = self._seen.config.turn * (len(wants) + len(self._holders))
        line = []
        for want in wants:
            self._wants[want.due.ids] = want
            waiter = self._as_waiter(want, round_of_turns)
            ours = self._members_of(waiter.ids)
            if want.kind is Kind.THAW and (why := waiters.why_held_up(want, ours, self._seen)):
                self._reasons |= dict.fromkeys(waiter.ids, why)
                self._note_in_the_way(waiter.ids, ())
                self._fail_if_signalled(x for x in ours if not x.setback.failures)
            else:
                line.append(waiter)
        waiting = {identity for ids in self._wants for identity in ids}
        for identity, member in self._members.items():
            request = member.process.room_request
            asks_again = request and request.granted is None and identity not in answered
            # Its state is unknown while its service thread answers anybody, even for a moment.
            is_busy = member.is_busy or (member.process.service and member.process.service.busy)
            if member.wait and not (identity in waiting or is_busy or asks_again):
                self._change(identity, wait=None)
        return line

    def _as_waiter(self, want: Want, round_of_turns: float) -> Waiter:
        due, now = want.due, self._now
        everyone = self._state.members.values()
        ours = [members.begin_wait(x, due.since, everyone, now) for x in self._members_of(due.ids)]
        waited = now - min(each.wait.since for each in ours if each.wait)
        overdue, urgency = waited >= OVERDUE_TURNS * self._seen.config.turn, None
        # Repeating a request or a signal gets a process no more than a fair part of the GPU.
        since_first = now - max(each.went_first_at for each in ours)
        if due.by_hand and since_first > round_of_turns:
            urgency = Urgency.BY_HAND
        elif any(map(self._is_signalled, ours)) and since_first > _SECONDS_BETWEEN_SIGNALS:
            urgency = Urgency.SIGNAL
        self._members |= {each.process.id: each for each in ours}
        self._change_waits(due.ids, urgency=urgency, overdue=overdue)
        lent = [now - turn.began for each in ours if (turn := members.lent_turn(each, now))]
        return Waiter(
            due.ids,
            self._supply.beyond_margin(due.members, want.need, want.kind is not Kind.GROW),
            waited,
            max(each.terms.priority for each in ours),
            due.by_hand,
            goes_first=bool(urgency) or want.kind is Kind.FINISH,
            overdue=overdue,
            has_promise=due.ids[0] in self._state.promised,
            lent_turn=max(lent, default=None),
        )

    def _is_signalled(self, member: Member) -> bool:
        demand = member.process.helper.demand
        at = demand.signalled_at if demand else None
        return at is not None and self._seen.began_at - at < _SIGNAL_SECONDS

    def _fail_if_signalled(self, hopeless: Iterable[Member]) -> None:
        self._effects += (FailHeldCalls(x.process) for x in hopeless if self._is_signalled(x))

    # Who moves.

    def _serve(self, grant: Grant) -> None:
        want, ours = self._wants[grant.waiter.ids], self._members_of(grant.waiter.ids)
        first = want.due.members[0]
        if not grant.ready:
            self._reasons |= dict.fromkeys(grant.waiter.ids, reports.MAKING_ROOM)
        if grant.leaving:
            self._make_room(grant, want, ours)
        elif not grant.ready or want.kind is Kind.FINISH or self._is_any_busy(ours):
            return
        elif first.id not in self._state.promised:
            # An allocation between the snapshot and the promise would share the room.
            self._times.append(self._now)
        elif want.kind is Kind.THAW:
            self._let_in(want, ours)
        else:
            (member,) = ours
            self._answer(member, granted=True)
            if member.wait and member.wait.was_delayed:
                waited, whom = self._now - member.wait.since, self._describe(first)
                self._log(f"Made room for {whom} in {duration(waited)}: {want.due.reason}")
                self._put(members.begin_turn(member, self._now))
            self._change(first.id, wait=None)

    def _let_in(self, want: Want, ours: list[Member], overlaps: bool = False) -> None:
        due, now = want.due, self._now
        for member in ours:
            if waiters.open_request(member, self._seen):
                self._answer(member, granted=True)
        if due.owner == self._state.sharer:
            self._effects.append(order := Thaw(due.members, now, due.reason, overlaps))
            for member in ours:
                self._put(members.returning(member, order, self._snapshot))
            return
        for member, wait in ((each, each.wait) for each in ours if each.wait):
            member = replace(member, wait=replace(wait, ready_since=wait.ready_since or now))
            self._times.append(deadline := (wait.ready_since or now) + members.GRANT_SECONDS)
            if now >= deadline:
                unused = f"{due.owner.pid}, which is to thaw it, did not take the room"
                member = members.back_off(member, unused, now, was_costly=True, of_thaw=True)
            self._put(member)

    def _make_room(self, grant: Grant, want: Want, ours: list[Member]) -> None:
        self._note_in_the_way(grant.waiter.ids, (each.id.pid for each in grant.leaving))
        self._change_waits(grant.waiter.ids, was_delayed=True)
        frozen = [x for x in ours if x.process.state is State.CHECKPOINTED and not x.is_moving]
        if want.kind is Kind.THAW and not all(x.wait and x.wait.checked for x in frozen):
            if not self._is_any_busy(ours):
                self._start_chore(CheckThaw(want.due.members, self._now))
            return
        # A park frees whole slices, and its trial keeps a little. What it gives shows afterwards.
        if any(grant.waiter.ids[0].pid in order.waiters for order in self._evictions().values()):
            return
        wished = self._wished_for_growth(ours[0]) if want.kind is Kind.GROW else {}
        is_easing = any(self._account.coming.get(gpu) for gpu in grant.lacking)
        parkers = () if is_easing else [x for x in self._holders if x.may_park and not x.pinned]
        evictions = plan_evictions(grant.leaving, parkers, grant.lacking, wished, self._snapshot)
        if not (evictions or is_easing):
            self._note_if_full(x.process for x in self._members_of(x.id for x in grant.leaving))
        place = self._members[ours[0].process.id].place
        if want.kind is Kind.GROW and evictions and isinstance(place, Running):
            count = sum(max(x, wished.get(gpu, 0)) for gpu, x in grant.lacking.items())
            self._change(ours[0].process.id, place=replace(place, freed_for_growth=count))
        waiter, cut_short = grant.waiter, [x.id for x in grant.leaving if x.turn < x.least_turn]
        lenders = () if waiter.by_hand or waiter.lent_turn is not None else cut_short
        probing = bool(cut_short) and not waiter.goes_first
        self._evict(evictions, f"{waiter.ids[0].pid} needs the room", probing, lenders, waiter.ids)

    def _wished_for_growth(self, member: Member) -> Room:
        """The first eviction in a turn frees only the shortfall."""
        place = member.place
        if not isinstance(place, Running) or self._now >= place.turn.began + member.terms.turn:
            return {}
        twice = 2 * place.freed_for_growth
        totals = {gpu.uuid: gpu.total_bytes or 0 for gpu in self._snapshot.gpus}
        return {
            gpu: int(min(max(twice, total * _LEAST_FOR_GROWTH), total * _MOST_FOR_GROWTH))
            for gpu, total in totals.items()
            if twice
        }

    def _evict(
        self,
        evictions: Sequence[Eviction],
        reason: str,
        probing: bool = False,
        lenders: Sequence[ProcessId] = (),
        waiters: Sequence[ProcessId] = (),
    ) -> None:
        """The freezes make one transition, and each park one of its own."""
        evictions = [x for x in evictions if not self._members[x.process.id].is_busy]
        whole = (each.process for each in evictions if not each.park_bytes)
        frozen = tuple(filter(self._checkpoints.take_for_freeze, whole))
        parks = (((x,), count) for x, count in evictions if count)
        pids = tuple(each.pid for each in waiters)
        for processes, count in (x for x in (*parks, (frozen, None)) if x[0]):
            self._effects.append(order := Evict(processes, self._now, reason, count, probing, pids))
            for member in self._members_of(each.id for each in order.processes):
                lends = member.process.id in lenders
                self._put(members.leaving(member, order, lends, self._snapshot))

    def _overlap(self, grants: list[Grant]) -> None:
        """An unpark copies in while the parks that make its room copy out.

        It takes all memory as that comes free, so nothing else may need any meanwhile.
        """
        contested = {gpu for grant in grants if grant.ready for gpu in grant.waiter.need}
        for grant in (x for x in grants if contested.isdisjoint(x.waiter.need)):
            want, ours = self._wants[grant.waiter.ids], self._members_of(grant.waiter.ids)
            evictions = self._evictions()
            leaving = [
                x for x in self._members_of(evictions) if want.need.keys() & x.process.gpu_uuids
            ]
            if (
                want.kind is Kind.THAW
                and want.due.owner == self._state.sharer
                and all(x.process.parked and x.wait and x.wait.may_overlap for x in ours)
                and not self._is_any_busy(ours)
                and all(self._members[each.id].is_moving for each in grant.leaving)
                and leaving
                and all(evictions[each.process.id].park_bytes for each in leaving)
            ):
                parkings = (each.process.helper.parking for each in leaving)
                if all(each and each.is_proven for each in parkings):
                    self._checkpoints.promise(want.need)
                    self._let_in(want, ours, overlaps=True)
                else:  # nothing announces the end of a first park's trial
                    self._times.append(self._now + _TRIAL_POLL_INTERVAL)

    def _evictions(self) -> dict[ProcessId, Evict]:
        """Those that are under way, and can be counted on."""
        return {
            identity: each.place.order
            for identity, each in self._members.items()
            if isinstance(each.place, Leaving) and not each.is_stalled(self._now)
        }

    def _freeze_idle(self, idle: Sequence[policy.Holder]) -> None:
        for holder in idle:
            member, count = self._members[holder.id], None
            if member.polls_nvml and holder.may_park:
                count = parkable_bytes(member.process, self._snapshot)
            if count or can_freeze_idle(holder, member.process, self._snapshot):
                if len(self._evictions()) < _MOST_AT_ONCE:
                    reason = f"idle for {duration(holder.idle)}"
                    self._evict([Eviction(member.process, count)], reason)
            elif storage.is_storable(member.process, self._snapshot):
                self._note_if_full([member.process])
                self._stays[holder.id] = holders.GPU_IS_FULL
            else:
                self._stays[holder.id] = _NOT_STORABLE

    def _note_if_full(self, processes: Iterable[Process]) -> None:
        for process in processes:
            gpus = self._snapshot.gpus_of(process)
            self._full.update(x.uuid for x in gpus if account.lacks_checkpoint_room(process, x))

    def _tend_reserves(self, grants: list[Grant]) -> None:
        contested = {gpu for grant in grants for gpu in grant.waiter.need}
        free = {gpu: count for gpu, count in self._account.free.items() if gpu not in contested}
        everyone = list(self._members.values())
        changes = reserves.to_give_up(everyone, self._full)
        for change in (*changes, *reserves.to_take(everyone, free, self._snapshot)):
            self._set_reserve(change)

    def _set_reserve(self, change: SetReserve) -> None:
        due_at = self._members[change.process.id].reserve_set_at + reserves.RETRY_SECONDS
        if self._now >= due_at:
            self._change(change.process.id, reserve_set_at=self._now)
            self._effects.append(change)
        self._times.append(due_at if self._now < due_at else self._now + reserves.RETRY_SECONDS)

    def _guard_newcomers(self) -> None:
        room = _MOST_AT_ONCE - sum(isinstance(x.chore, Guard) for x in self._members.values())
        for member in self._state.members.values():
            process, is_due = member.process, self._now >= member.setback.retry_at
            wanted = process.state is State.RUNNING and not process.helper.guarded
            if wanted and is_due and room > 0 and not (member.unguardable or member.is_busy):
                self._start_chore(Guard((process,), self._now))
                room -= 1

    def _start_chore(self, chore: Guard | CheckThaw) -> None:
        self._effects.append(chore)
        for member in self._members_of(each.id for each in chore.processes):
            self._change(member.process.id, chore=chore)

    # What is said.

    def _explain(self, delay: Delay) -> None:
        ids, gpu = delay.waiter.ids, self._snapshot.gpu(delay.gpu)
        want, reason = self._wants[ids], reports.who_delays(delay, self._members)
        in_the_way = delay.behind.ids if delay.behind else (each.id for each in delay.holders)
        self._note_in_the_way(ids, (each.pid for each in in_the_way))
        for immovable in filter(None, (self._members[x.id].immovable for x in delay.holders)):
            # Nothing announces its end, and most last only a moment.
            age = self._now - immovable.since
            self._times.append(self._now + max(_SHORTEST_POLL_INTERVAL, age / 2))
        if gpu and not reason:
            spare = self._supply.spare(want.due.members, gpu)
            reserved = (x for x in self._members_of(ids) if x.process.reserve_bytes(gpu.uuid))
            if spare >= account.THAW_MARGIN and (member := next(reserved, None)):
                self._set_reserve(SetReserve(member.process, None))
                reason = reports.MAKING_ROOM
            elif spare >= account.LEAST_FREE and self._account.unowned_bytes(gpu):
                reason = f"It waits for memory on GPU {gpu.index} that may be about to come free"
            else:
                ours = [each.id.pid for each in self._holders]
                self._note_in_the_way(ids, (x.pid for x in obstacles.largest_holders(gpu, ours)[0]))
                found = obstacles.no_room(gpu, want.need[gpu.uuid], self._snapshot, ours)
                reason = f"{found.text}. The sharer cannot make enough"
                self._fail_if_signalled(self._members_of(ids))
        self._reasons |= dict.fromkeys(ids, reason or "Its GPU is not among those that NVML shows")

    def _note_in_the_way(self, ids: Iterable[ProcessId], pids: Iterable[int]) -> None:
        self._change_waits(ids, in_the_way=tuple(dict.fromkeys(pids)))

    def _next_state(self, grants: list[Grant]) -> Arbiter:
        promised: dict[ProcessId, Room] = {self._state.sharer: self._checkpoints.placeholders}
        reservations = []
        for identity, member in self._members.items():
            reasons = self._reasons.get(identity), self._stays.get(identity)
            self._put(member := reports.report(member, *reasons, self._seen, self._effects))
            self._times += (x for x in member.deadlines(self._seen.config) if x > self._now)
            if identity in self._account.targets and not isinstance(member.place, Leaving):
                held = account.held(member.process, self._snapshot)
                promised[identity] = Counter(self._account.targets[identity]) - Counter(held)
            if isinstance(member.place, Returning) and not member.is_stalled(self._now):
                reservations.append(Reservation(tuple(member.place.target), identity))
        for grant in grants:
            first, want = grant.waiter.ids[0], self._wants[grant.waiter.ids]
            promised[first] = account.total(promised.get(first, {}), want.need)
            gpus = tuple(want.need)
            reservations += (Reservation(gpus, x, ready=grant.ready) for x in want.due.ids)
        sharer, unowned, at = self._state.sharer, self._supply.unowned, min(self._times)
        return Arbiter(sharer, self._members, promised, tuple(reservations), unowned, at)

    def _put(self, member: Member) -> None:
        self._members[member.process.id] = member

    def _change(self, identity: ProcessId, **changes: Any) -> None:
        self._members[identity] = replace(self._members[identity], **changes)

    def _change_waits(self, ids: Iterable[ProcessId], **changes: Any) -> None:
        for member in self._members_of(ids):
            self._put(replace(member, wait=member.wait and replace(member.wait, **changes)))

    def _members_of(self, ids: Iterable[ProcessId]) -> list[Member]:
        return [self._members[each] for each in ids if each in self._members]

    def _is_any_busy(self, ours: Iterable[Member]) -> bool:
        return any(each.is_busy or each.process.id in self._seen.copying for each in ours)

    def _describe(self, process: Process) -> str:
        return reports.describe(process, self._snapshot)

    def _log(self, line: str) -> None:
        self._effects.append(Log(line))
