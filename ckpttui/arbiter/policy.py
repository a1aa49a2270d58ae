"""Who leaves the GPU next, and who comes back. Times are seconds up to now."""

import math
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from ckpttui.model import ProcessId
from ckpttui.room.account import Room

# One that was let in during another's pause keeps the GPU for this share of a turn, up to a limit.
_LOAN_SHARE, _LONGEST_LOAN = 0.1, 2.0


class Holder(Struct, frozen=True):
    """A shared process that is on the GPU."""

    id: ProcessId
    memory: Room
    least_turn: float = 0.0  # it keeps the GPU for this long while it is busy
    least_quiet: float = 0.0  # in a pause of this length, others may have the GPU
    # This is enough if its last work came before the waiter's, as with one client of both.
    least_quiet_at_hand_over: float = math.inf
    idle_limit: float = math.inf  # after this long without work it is frozen for nobody
    priority: int = 0
    turn: float = 0.0  # how long it has had the GPU
    quiet: float = 0.0  # since it last submitted work, some of which may still be running
    idle: float = 0.0  # with none submitted and none running
    asked_for: bool = False  # a person had it thawed, so a pause does not end its turn
    was_signalled: bool = False  # its turn is short already, so no lender takes it back early
    was_overdue: bool = False  # it waited for so long that no priority cuts its turn short
    pinned: bool = False  # it cannot be moved just now
    may_park: bool = False
    is_context: bool = False  # of a parked process. Only a freeze frees it, so it goes last


class Waiter(Struct, frozen=True):
    """Processes that have work, and need room for it at the same time."""

    ids: tuple[ProcessId, ...]
    need: Room
    waited: float
    priority: int = 0
    by_hand: bool = False  # a person asks for it
    goes_first: bool = False  # that request waits for nobody's turn
    overdue: bool = False  # it has waited for so long that priorities no longer hold it back
    has_promise: bool = False  # others are making way for it, and must not get that room back
    lent_turn: float | None = None  # the age of a turn that it left early, and that is not over


class Grant(Struct, frozen=True):
    """The waiter gets room. It has it now if `ready`, and otherwise once some holders have left."""

    waiter: Waiter
    leaving: tuple[Holder, ...]  # those that have yet to be told
    ready: bool
    lacking: Room = {}  # what those have to free


class Delay(Struct, frozen=True):
    """With neither `holders` nor `behind`, moving every shared process would not make room."""

    waiter: Waiter
    gpu: str
    holders: tuple[Holder, ...] = ()  # whose turns it waits out
    behind: Waiter | None = None


class Decision(Struct, frozen=True):
    grants: list[Grant]
    delays: list[Delay]
    idle: list[Holder]  # to be frozen although nobody needs their room
    seconds_valid: float  # the soonest that time alone can change it


def decide(
    holders: Sequence[Holder], waiters: Iterable[Waiter], free: Room, coming: Room
) -> Decision:
    """`coming` is what the moves that are under way will add to `free`."""
    staying, free_now = list(holders), dict(free)
    free_soon = {gpu: count + coming.get(gpu, 0) for gpu, count in free.items()}
    free_unpromised = dict(free_soon)
    grants: list[Grant] = []
    delays: list[Delay] = []
    times: list[float] = []
    # For each GPU that an earlier waiter is due to get: how much others may take meanwhile.
    spare: dict[str, tuple[int, Waiter]] = {}
    waiting: set[ProcessId] = set()
    served: set[ProcessId] = set()  # the waiters that room can be made for
    last_served: dict[str, Waiter] = {}  # by GPU
    for waiter in sorted(waiters, key=_place_in_line):
        if any(each.id in waiter.ids for grant in grants for each in grant.leaving):
            continue  # it was growing, and now gives way to an earlier waiter
        waiting.update(waiter.ids)
        everyone = [each for each in holders if each.id not in waiter.ids]
        if gpu := _short_gpu(waiter, free_unpromised, everyone):
            delays.append(Delay(waiter, gpu))
            continue
        others = [each for each in staying if each.id not in waiter.ids]
        if gpu := _short_gpu(waiter, free_soon, others):
            delays.append(Delay(waiter, gpu, behind=last_served.get(gpu)))
            continue
        ahead, last_served = last_served, last_served | dict.fromkeys(waiter.need, waiter)
        served.update(waiter.ids)
        # One that is growing keeps what it has, unless an earlier waiter needs that.
        others = [each for each in others if each.id not in served]
        protected = {each.id: seconds_protected(each, waiter) for each in others}
        delay = _behind_an_earlier_one(waiter, spare)
        movable = [each for each in others if not protected[each.id]]
        if not (delay or (gpu := _short_gpu(waiter, free_soon, movable))):
            leaving = _least_recently_used(waiter, free_soon, movable)
            ready = not leaving and not _short_gpu(waiter, free_now, ())
            lacking = {gpu: need - free_soon.get(gpu, 0) for gpu, need in waiter.need.items()}
            grants.append(Grant(waiter, leaving, ready, lacking))
            staying = [each for each in staying if each not in leaving]
            for gpu in free_soon:
                need = waiter.need.get(gpu, 0)
                # A park frees only what is lacking, so later waiters cannot count on more.
                left = _room_on(gpu, free_soon, leaving) - need
                is_exact = any(each.may_park for each in leaving)
                free_soon[gpu] = min(left, max(0, free_soon[gpu] - need)) if is_exact else left
                free_now[gpu] -= need if ready else 0
                if gpu in spare:
                    spare[gpu] = spare[gpu][0] - need, spare[gpu][1]
            continue
        if gpu:
            in_turn = [each for each in others if protected[each.id] and gpu in each.memory]
            lacks = waiter.need[gpu] - _room_on(gpu, free_soon, movable)
            delay = Delay(
                waiter, gpu, _waited_for(in_turn, gpu, lacks), None if in_turn else ahead.get(gpu)
            )
        delays.append(delay or Delay(waiter, ""))
        times += filter(None, protected.values())
        # Those who came after it do not count, or a stream of them could keep it out for ever.
        earlier = [each for each in others if each.turn >= waiter.waited]
        for gpu, need in waiter.need.items():
            left = _room_on(gpu, free_soon, earlier) - need
            most, first = spare.get(gpu, (left, waiter))
            spare[gpu] = min(most, left), first
    resting = [each for each in staying if not each.pinned and each.id not in waiting]
    resting = [x for x in resting if all(x.id != y.id for grant in grants for y in grant.leaving)]
    idle = sorted((x for x in resting if x.idle >= x.idle_limit), key=lambda each: -each.idle)
    times += (each.idle_limit - each.idle for each in resting if each not in idle)
    return Decision(grants, delays, idle, min(times, default=math.inf))


def seconds_protected(holder: Holder, waiter: Waiter) -> float:
    """The soonest that the holder can be made to leave for this waiter."""
    if holder.pinned:
        return math.inf
    if waiter.goes_first or (waiter.priority > holder.priority and not holder.was_overdue):
        return 0.0
    to_end_of_turn = holder.least_turn - holder.turn
    to_quiet = holder.least_quiet - holder.quiet
    if holder.quiet >= waiter.waited:
        to_quiet = min(to_quiet, holder.least_quiet_at_hand_over - holder.quiet)
    if (waiter.lent_turn or 0) > holder.turn and not (holder.asked_for or holder.was_signalled):
        to_end_of_turn = min(holder.least_turn * _LOAN_SHARE, _LONGEST_LOAN) - holder.turn
    if holder.asked_for and not waiter.by_hand:
        to_quiet = max(to_quiet, to_end_of_turn)
    outranked = waiter.priority < holder.priority and not waiter.overdue
    return max(0.0, to_quiet if outranked else min(to_quiet, to_end_of_turn))


def _place_in_line(waiter: Waiter) -> tuple[float, ...]:
    ahead = not waiter.goes_first, not waiter.has_promise, not waiter.overdue
    priority = 0 if waiter.overdue else waiter.priority
    return *ahead, -priority, waiter.lent_turn is None, -waiter.waited


def _waited_for(in_turn: list[Holder], gpu: str, lacking: int) -> tuple[Holder, ...]:
    """Those whose turns end first, and no more than it needs. A pinned one may come free sooner."""
    needed = in_turn
    for holder in sorted(in_turn, key=lambda x: (not x.pinned, x.turn - x.least_turn)):
        others = [each for each in needed if each is not holder]
        if _room_on(gpu, {}, others) >= lacking:
            needed = others
    return tuple(each for each in in_turn if each.pinned or each in needed)


def _behind_an_earlier_one(waiter: Waiter, spare: Mapping[str, tuple[int, Waiter]]) -> Delay | None:
    for gpu, need in waiter.need.items():
        if gpu in spare and need > spare[gpu][0]:
            return Delay(waiter, gpu, behind=spare[gpu][1])
    return None


def _room_on(gpu: str, free: Room, leaving: Iterable[Holder]) -> int:
    return free.get(gpu, 0) + sum(each.memory.get(gpu, 0) for each in leaving)


def _short_gpu(waiter: Waiter, free: Room, leaving: Sequence[Holder]) -> str | None:
    """A GPU that would still lack room for the waiter if these left."""
    short = (gpu for gpu, need in waiter.need.items() if _room_on(gpu, free, leaving) < need)
    return next(short, None)


def _least_recently_used(waiter: Waiter, free: Room, movable: list[Holder]) -> tuple[Holder, ...]:
    """Starts with all of them, and lets each stay that can, the most recently used first."""
    leaving = movable
    for holder in sorted(movable, key=lambda x: (not x.is_context, x.quiet, -x.priority, x.turn)):
        others = [each for each in leaving if each is not holder]
        if not _short_gpu(waiter, free, others):
            leaving = others
    return tuple(sorted(leaving, key=lambda each: -each.quiet))
