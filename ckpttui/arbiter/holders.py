"""Finds out whose memory can be moved, and what keeps the others' where it is."""

import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ckpttui.arbiter import storage
from ckpttui.arbiter.events import Observed
from ckpttui.arbiter.evictions import parkable_bytes
from ckpttui.arbiter.policy import Holder
from ckpttui.arbiter.states import Immovable, Leaving, Member, Returning, Running, Urgency
from ckpttui.control.checks import hazards
from ckpttui.model import AWAY, ProcessId, State
from ckpttui.model.events import Verdict
from ckpttui.room import account
from ckpttui.room.account import Account, Room
from ckpttui.support.text import size

# How long others wait for a process that cannot be moved: not at all, in case the cause is
# momentary, or while something that is known to end is under way.
_LASTING, _DOUBTFUL, _UNDER_WAY = 0.0, 2.0, 120.0
_STARTING_SECONDS = 5.0  # NVML lists a process only a moment after it has made its context
_FAILURES_BEFORE_STAYING = 3
TURN_AFTER_SIGNAL = 1.0
GPU_IS_FULL = f"its GPU lacks the {size(account.LEAST_FREE)} free that a checkpoint needs"
_CLEAN_EXITS_BEFORE_TRUST, _QUIET_ONCE_TRUSTED = 2, 1 / 50


def with_immovability(
    members: Mapping[ProcessId, Member], seen: Observed
) -> dict[ProcessId, Member]:
    reasons = {identity: _why_immovable(each, seen) for identity, each in members.items()}
    movable = [x for key, x in members.items() if x.process.shares and not reasons[key]]
    # A checkpoint needs a little free memory. If there is none, a park or a reserve can make it.
    can_be_eased = {
        gpu
        for each in members.values()
        if (each.is_busy and not each.process.helper.waiting_bytes)
        or (each.process.shares and not reasons[each.process.id] and _parkable(each, seen))
        for gpu in each.process.gpu_uuids
    }
    can_be_eased.update(gpu for each in movable for gpu in each.process.helper.reserves or ())
    for process in (x.process for x in movable if can_be_eased.isdisjoint(x.process.gpu_uuids)):
        if not account.can_checkpoint(process, seen.snapshot):
            reasons[process.id] = GPU_IS_FULL, _DOUBTFUL
    return {key: _with_reason(each, reasons[key], seen.now) for key, each in members.items()}


def _with_reason(member: Member, found: tuple[str, float] | None, now: float) -> Member:
    earlier = member.immovable
    if not found:
        return replace(member, immovable=None) if earlier else member
    since = earlier.since if earlier and earlier.patience == found[1] else now
    return replace(member, immovable=Immovable(found[0], since, found[1]))


def _why_immovable(member: Member, seen: Observed) -> tuple[str, float] | None:
    process, setback, rule = member.process, member.setback, member.process.ledger.wake
    on_gpu = process.state is not State.CHECKPOINTED
    if on_gpu and member.terms.exemption:
        return member.terms.exemption, _LASTING
    if on_gpu and seen.unrecordable:
        return seen.unrecordable, _DOUBTFUL
    if on_gpu and (problem := member.unguardable or process.helper.guard_obstacle):
        return f"it cannot be guarded: {problem}", _LASTING
    if process.is_stopped and on_gpu and not member.chore:
        return "it is stopped", _DOUBTFUL
    if member.is_moving:
        return ("its move takes too long", _LASTING) if member.is_stalled(seen.now) else None
    if member.is_busy or process.id in seen.copying or (process.service and process.service.busy):
        return "it is in the middle of a step", _UNDER_WAY
    if process.is_ending:
        return "it is ending", _UNDER_WAY
    if process.alarm:
        return f"it is {process.alarm}", _DOUBTFUL
    if process.state not in (State.RUNNING, *AWAY):
        return f"its state is {process.state or f'unknown: {process.problem}'}", _DOUBTFUL
    if process.state in AWAY and not (rule or process.ledger.recorded_wake or member.wait):
        by_hand = f"it was {'parked' if process.parked else 'frozen'} by hand"
        may_be_loading = not (on_gpu or process.ledger.record)  # a load records it a moment later
        return process.freeze_cause or by_hand, _STARTING_SECONDS if may_be_loading else _LASTING
    if not on_gpu:
        return None
    if process.tracer_pid:
        return f"it is being traced by {process.tracer_pid}", _DOUBTFUL
    if process.parked and not (rule and rule.on_work and not (rule.seconds or rule.borrower)):
        return "it is parked until a time or a command's end", _LASTING if rule else _DOUBTFUL
    if process.gpu_bytes is None:
        return "NVML does not say how much GPU memory it holds", _STARTING_SECONDS
    checks = [*hazards.supported(seen.snapshot, [process])]
    checks += hazards.restorable(process, seen.snapshot) if process.usage.may_have_peers else ()
    for check in (each for each in checks if each.verdict is Verdict.REFUSE):
        return check.message, _LASTING
    if seen.now < setback.retry_at and not setback.of_thaw:
        gives_up = setback.failures >= _FAILURES_BEFORE_STAYING
        return setback.trouble or "its move was refused", _LASTING if gives_up else _UNDER_WAY
    return None if process.helper.guarded else ("it is not guarded yet", _UNDER_WAY)


def is_dependable(member: Member) -> bool:
    """Whether others may be told that they could have its memory."""
    in_doubt = member.immovable and member.immovable.patience <= _DOUBTFUL
    return not in_doubt and member.setback.failures < _FAILURES_BEFORE_STAYING


def targets(members: Mapping[ProcessId, Member], seen: Observed) -> dict[ProcessId, Room]:
    """What each member will hold once its move is over, or it has taken what it was granted."""
    found = {}
    for identity, member in members.items():
        process, place, request = member.process, member.place, member.process.room_request
        if isinstance(place, Returning) or (
            isinstance(place, Leaving) and not member.is_stalled(seen.now)
        ):
            found[identity] = place.target
        elif isinstance(place, Running) and place.grant and request:
            more = account.requested(request, seen.snapshot)
            if request.serial == place.grant.serial and seen.now < place.grant.deadline:
                found[identity] = account.total(account.held(process, seen.snapshot), more)
    return found


def holders_of(member: Member, room: Account, seen: Observed) -> Iterator[Holder]:
    """A parked process makes two: the rest of its allocations, and its context."""
    process, place, snapshot = member.process, member.place, seen.snapshot
    if member.immovable and seen.now >= member.immovable.deadline:
        return
    if (target := room.targets.get(process.id)) is not None:
        yield Holder(process.id, target, pinned=True)
        return
    if not process.shares:
        return
    memory, parkable = account.held(process, snapshot), _parkable(member, seen)
    if not storage.is_storable(process, snapshot):  # a freeze would move all of it
        memory = dict.fromkeys(memory, parkable)
    holder = Holder(process.id, memory, pinned=bool(member.immovable), may_park=bool(parkable))
    if isinstance(place, Running):
        yield _in_its_turn(holder, member, place, seen.now)
        return
    holder = replace(holder, turn=math.inf, quiet=math.inf)
    yield replace(holder, memory=dict.fromkeys(memory, parkable))
    if not (process.helper.parking and process.helper.parking.has_slices):
        return  # its helper is from before a parked process could be frozen
    yield replace(
        holder,
        memory={gpu: count - parkable for gpu, count in memory.items()},
        is_context=True,
        may_park=False,
        idle=process.helper.seconds_since_work or 0.0,
        idle_limit=math.inf if member.polls_nvml else member.terms.idle,
    )


def _parkable(member: Member, seen: Observed) -> int:
    may_park = seen.config.park or member.process.parked
    return parkable_bytes(member.process, seen.snapshot) if may_park else 0


def _in_its_turn(holder: Holder, member: Member, place: Running, now: float) -> Holder:
    process, terms, turn = member.process, member.terms, place.turn
    idle = min(process.activity.gpu_idle_seconds or 0.0, now - place.returned_at)
    since_work = 0.0 if turn.runs_long_kernels else process.helper.seconds_since_work or 0.0
    if now - since_work < place.thaw_began_at:  # the work that it waited for may be yet to come
        since_work = min(since_work, now - max(turn.began, place.returned_at))
    least_quiet = max(terms.quiet, 2 * turn.longest_pause)
    longest_turn = TURN_AFTER_SIGNAL if turn.urgency is Urgency.SIGNAL else math.inf
    is_trusted = member.clean_exits >= _CLEAN_EXITS_BEFORE_TRUST
    return replace(
        holder,
        least_turn=min(terms.turn, longest_turn),
        least_quiet=least_quiet,
        least_quiet_at_hand_over=least_quiet * _QUIET_ONCE_TRUSTED if is_trusted else least_quiet,
        idle_limit=terms.idle,
        priority=terms.priority,
        turn=now - turn.began,
        quiet=max(since_work, idle),
        idle=idle,
        asked_for=turn.urgency is Urgency.BY_HAND,
        was_signalled=turn.urgency is Urgency.SIGNAL,
        was_overdue=turn.was_overdue,
    )
