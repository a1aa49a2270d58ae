"""Brings one member up to date, with a snapshot or with the end of an order."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from ckpttui.arbiter import reports
from ckpttui.arbiter.events import (
    CheckThaw,
    Done,
    Effect,
    Evict,
    Failure,
    Guard,
    Log,
    Resumed,
    Thaw,
)
from ckpttui.arbiter.states import (
    Away,
    Grant,
    Leaving,
    Member,
    Returning,
    Running,
    Setback,
    Turn,
    Wait,
)
from ckpttui.model import AWAY, Process, Sharing, Snapshot, State, Stay, Terms
from ckpttui.room import account
from ckpttui.support.text import MIB

GRANT_SECONDS = 10.0  # room that has been made is kept for this long
# A move may take this long for the operator's command, and then goes at least this fast.
_MOVE_SECONDS, _SLOWEST_MOVE = 90.0, 50 * MIB
_FIRST_PAUSE = 0.5
_QUIET_RETRIES = 2  # room that has gone for a moment is not worth a line in the log
# A refusal costs nobody anything. A failed step may have paused or evicted a process.
_LONGEST_PAUSE_AFTER_REFUSAL, _LONGEST_PAUSE_AFTER_FAILURE = 10.0, 300.0


def admit(process: Process, terms: Terms, earlier: Sharing, now: float) -> Member:
    """With an earlier sharer's record of it, its turn and its counts go on."""
    sharing, stay = replace(earlier, left_alone=None, waits_for=None), earlier.stay or Stay(now)
    place = Running(Turn(stay.began)) if stay.ended is None else Away()
    return Member(process, terms, sharing, place)


def observe(
    member: Member, process: Process, terms: Terms, snapshot: Snapshot, effects: list[Effect]
) -> Member:
    """What a snapshot shows of a move under way lags behind it, and so changes no place."""
    member, now = replace(member, process=process, terms=terms), snapshot.uptime or 0.0
    if member.is_moving:
        return member
    if member.unlogged:
        effects.append(Log(reports.moved(process, *member.unlogged, snapshot)))
        member = replace(member, unlogged=None)
    if process.ledger.in_transition or process.state not in (State.RUNNING, *AWAY):
        return member
    return _runs(member, now, effects) if process.state is State.RUNNING else _is_away(member, now)


def _runs(member: Member, now: float, effects: list[Effect]) -> Member:
    process, sharing, place, wait = member.process, member.sharing, member.place, member.wait
    if member.owes_after_thaw:
        effects.append(Resumed(process, sharing.asleep))
    if sharing.asleep:
        total = sharing.waited_seconds + (now - wait.since if wait else 0)
        sharing = replace(sharing, asleep=False, wakes=sharing.wakes + 1, waited_seconds=total)
    if not sharing.stay or sharing.stay.ended is not None:
        sharing = replace(sharing, stay=Stay(round(now, 2)))
    member = member if isinstance(place, Running) else begin_turn(member, now)
    assert isinstance(member.place, Running)
    place, request = member.place, process.room_request
    if request and request.granted and not (place.grant and place.grant.serial == request.serial):
        place = replace(place, grant=Grant(request.serial, now + GRANT_SECONDS))
    return replace(member, sharing=sharing, place=place, owes_after_thaw=False)


def _is_away(member: Member, now: float) -> Member:
    process, sharing = member.process, member.sharing
    if sharing.stay and sharing.stay.ended is None:
        sharing = replace(sharing, stay=Stay(sharing.stay.began, round(now, 2)))
    if isinstance(member.place, Running):
        member = replace(member, place=Away(), setback=Setback())
    asleep = process.ledger.wake is not None
    return replace(
        member,
        sharing=replace(sharing, asleep=asleep),
        owes_after_thaw=member.owes_after_thaw or asleep,
        polls_nvml=member.polls_nvml or (process.held_by_driver and not process.parked),
    )


def begin_wait(member: Member, since: float, others: Iterable[Member], now: float) -> Member:
    place, last_work = member.place, _last_work(member, now)
    if member.wait or not isinstance(place, Away) or since >= place.left_at:
        return replace(member, wait=member.wait or Wait(since))
    if any(last_work < _last_work(each, now) <= since for each in others):
        return replace(member, wait=Wait(since))  # another did its work in between
    # It had work again before its move was over, so it was moved during a short pause.
    return replace(
        member, wait=Wait(since, pause_before=max(0.0, since - last_work)), clean_exits=0
    )


def _last_work(member: Member, now: float) -> float:
    return now - (member.process.helper.seconds_since_work or 0)


def lent_turn(member: Member, now: float) -> Turn | None:
    """The turn that it left early, if that has not run out."""
    turn = member.place.lent_turn if isinstance(member.place, Away) else None
    return turn if turn and now < turn.began + member.terms.turn else None


def begin_turn(member: Member, now: float) -> Member:
    """This ends its wait. One that comes back for the rest of a turn gets no new one."""
    wait, place = member.wait or Wait(now), member.place
    lent = None if wait.urgency else lent_turn(member, now)
    earlier = place.turn if isinstance(place, Running) else lent
    pause = max(wait.pause_before, earlier.longest_pause if earlier else 0)
    turn = Turn(lent.began if lent else now, wait.urgency, wait.overdue, pause)
    running = Running(turn, now, place.thaw_began_at if isinstance(place, Away) else math.inf)
    if isinstance(place, Running):
        running = replace(running, freed_for_growth=place.freed_for_growth)
    first_at = now if wait.urgency else member.went_first_at
    return replace(member, place=running, wait=None, setback=Setback(), went_first_at=first_at)


def leaving(member: Member, order: Evict, lends_turn: bool, snapshot: Snapshot) -> Member:
    before = member.place
    assert isinstance(before, Running | Away)
    lent = before.turn if isinstance(before, Running) and lends_turn else None
    held = account.held(member.process, snapshot) if order.park_bytes else {}
    target = {gpu: count - (order.park_bytes or 0) for gpu, count in held.items()}
    place = Leaving(order, before, lent, target, _deadline(order))
    return replace(member, place=place, owes_after_thaw=True)


def returning(member: Member, order: Thaw, snapshot: Snapshot) -> Member:
    process, place = member.process, member.place
    rooms = account.held(process, snapshot), account.needed([process], snapshot)
    target = account.total(*rooms, account.requested(process.room_request, snapshot))
    before = place if isinstance(place, Away) else Away()
    return replace(member, place=Returning(order, before, target, _deadline(order)))


def _deadline(order: Evict | Thaw) -> float:
    count = sum(each.footprint_bytes or 0 for each in order.processes)
    return order.at + _MOVE_SECONDS + count / _SLOWEST_MOVE


def conclude(member: Member, done: Done, effects: list[Effect]) -> Member:
    order, place, failure = done.order, member.place, done.failure
    if isinstance(place, Leaving | Returning):
        member = replace(member, place=place.before)
    member = replace(member, chore=None)
    if failure:
        is_to_blame = member.process.pid in failure.pids or not failure.pids
        return _after_failure(member, done, failure, effects) if is_to_blame else member
    if isinstance(order, CheckThaw):
        return replace(member, wait=member.wait and replace(member.wait, checked=True))
    member = replace(member, setback=Setback())
    if isinstance(place, Leaving) and isinstance(place.before, Running):
        away = Away(done.at, place.lent_turn)
        member = replace(member, place=away, clean_exits=member.clean_exits + 1)
    if isinstance(place, Returning):
        member = replace(member, place=replace(place.before, thaw_began_at=order.at))
    if isinstance(order, Evict | Thaw):
        return replace(member, unlogged=(order, done.at - order.at))
    return member


def _after_failure(member: Member, done: Done, failure: Failure, effects: list[Effect]) -> Member:
    order, place = done.order, member.place
    if isinstance(order, Thaw) and order.overlaps and member.wait:
        return replace(member, wait=replace(member.wait, may_overlap=False))
    if isinstance(order, Guard) and failure.permanent:
        return replace(member, unguardable=failure.words)
    has_a_kernel = isinstance(order, Evict) and order.probing and failure.at_lock
    if has_a_kernel and isinstance(place, Running) and not place.turn.runs_long_kernels:
        effects.append(Log(f"{member.process.label} still has work running, so its turn goes on"))
        turn = replace(place.turn, runs_long_kernels=True)
        return replace(member, place=replace(place, turn=turn))
    is_quiet = failure.lacks_room and member.setback.failures < _QUIET_RETRIES
    trouble, of_thaw = None if is_quiet else failure.words, isinstance(order, Thaw | CheckThaw)
    return back_off(member, trouble, done.at, failure.took_steps, of_thaw)


def back_off(
    member: Member, trouble: str | None, now: float, was_costly: bool, of_thaw: bool
) -> Member:
    failures, wait = member.setback.failures, member.wait
    longest = _LONGEST_PAUSE_AFTER_FAILURE if was_costly else _LONGEST_PAUSE_AFTER_REFUSAL
    retry_at = now + min(longest, _FIRST_PAUSE * 2 ** min(failures, 16))
    wait = wait and replace(wait, checked=False, ready_since=None)
    return replace(member, setback=Setback(failures + 1, trouble, retry_at, of_thaw), wait=wait)
