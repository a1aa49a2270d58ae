"""What the arbiter says: who has moved, who waits for what, and who is left alone."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from ckpttui.arbiter.events import Effect, Evict, Log, LongWait, Observed, Thaw
from ckpttui.arbiter.policy import Delay
from ckpttui.arbiter.states import Member, Wait
from ckpttui.model import Process, ProcessId, Snapshot
from ckpttui.model.demand import RoomRequest
from ckpttui.room.obstacles import with_own_names_only
from ckpttui.support.text import duration, size

MAKING_ROOM = "Room is being made for it on the GPU"
BEING_THAWED = "It is being thawed"
_NAMED = 3
_SHORTEST_LOGGED_WAIT, _MOST_LOGGED_REASONS = 1.0, 3


def names(processes: Iterable[Process]) -> str:
    labels = [each.labels[-1] for each in processes]
    more = [f"{len(labels) - _NAMED} more"] if labels[_NAMED:] else []
    return ", ".join([*labels[:_NAMED], *more])


def gpus_of(process: Process) -> tuple[str, ...]:
    """Those that it is on, or else the one on which it has asked for a context."""
    return process.gpu_uuids or ((x.gpu_uuid,) if (x := process.room_request) else ())


def describe(process: Process, snapshot: Snapshot) -> str:
    where = [f"GPU {gpu.index}" for gpu in snapshot.gpus if gpu.uuid in gpus_of(process)]
    footprint = size(process.footprint_bytes) if process.footprint_bytes else None
    facts = (process.user, None if process.retitled else process.title, *where, footprint)
    return f"{process.label} [{', '.join(filter(None, facts))}]"


def wanted(request: RoomRequest) -> str:
    return "a context" if request.bytes is None else f"{size(request.bytes)} more"


def moved(process: Process, order: Evict | Thaw, seconds: float, snapshot: Snapshot) -> str:
    """`process` is as it is after the move, since a park may have become a freeze."""
    verb = f"Parked {size(process.parked_bytes)} of" if process.parked else "Froze"
    verb = "Thawed" if isinstance(order, Thaw) else verb
    return f"{verb} {describe(process, snapshot)} in {duration(seconds)}: {order.reason}"


def who_delays(delay: Delay, members: Mapping[ProcessId, Member]) -> str | None:
    """`None` if the waiter would not fit even with every other member gone."""

    def named(ids: Iterable[ProcessId]) -> str:
        return names(members[each].process for each in dict.fromkeys(ids) if each in members)

    if delay.behind:
        return f"It is in line behind {named(delay.behind.ids)}"
    if in_turn := [each.id for each in delay.holders if not each.pinned]:
        return f"It waits for the turn of {named(in_turn)} to end"
    pinned = named(each.id for each in delay.holders)
    return f"It waits until {pinned} can be moved" if pinned else None


def report(
    member: Member,
    waits_for: str | None,
    stays_for: str | None,
    seen: Observed,
    effects: list[Effect],
) -> Member:
    """`stays_for` is why it is not frozen although it is idle."""
    process, immovable, sharing = member.process, member.immovable, member.sharing
    is_for_good = immovable and (process.is_ending or seen.now >= immovable.deadline)
    trouble = member.setback.trouble or stays_for
    left_alone = immovable.reason if immovable and is_for_good else trouble
    if left_alone and left_alone != sharing.left_alone:
        effects.append(Log(f"Leaving {process.label} alone: {left_alone}"))
    sharing = replace(sharing, left_alone=left_alone, waits_for=waits_for)
    wait = member.wait and _report_wait(process, member.wait, waits_for, seen, effects)
    return replace(member, sharing=sharing, wait=wait)


def _report_wait(
    process: Process, wait: Wait, reason: str | None, seen: Observed, effects: list[Effect]
) -> Wait:
    waited = seen.now - wait.since
    is_news = reason not in (*wait.logged, MAKING_ROOM) and len(wait.logged) < _MOST_LOGGED_REASONS
    if reason and is_news and waited >= _SHORTEST_LOGGED_WAIT:
        effects.append(Log(f"{describe(process, seen.snapshot)} waits. {reason}"))
        wait = replace(wait, logged=wait.logged | {reason})
    if process.waiting and not wait.is_announced and waited >= seen.config.long_wait:
        why = reason or BEING_THAWED
        for_owner = with_own_names_only(why, seen.snapshot, process.uid)
        effects.append(LongWait(process, waited, why, for_owner))
        wait = replace(wait, is_announced=True)
    return replace(wait, was_delayed=wait.was_delayed or reason not in (None, MAKING_ROOM))
