"""What `share --dry-run` says. Pure."""

from collections.abc import Iterator

from msgspec.structs import replace

from ckpttui.model import Process, Sharing, Snapshot, State, waits
from ckpttui.settings.config import ShareConfig
from ckpttui.share.contest import Contest
from ckpttui.share.member import Member, Turn
from ckpttui.share.room.capacity import Capacity
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB, age, size


def forecast(
    selected: tuple[Process, ...], snapshot: Snapshot, terms: ShareConfig
) -> Iterator[str]:
    """`selected` have their traits, which tell whether the helper could be loaded."""
    now, members = snapshot.uptime or 0.0, {}
    guarded = {each.id for each in selected if each.helper.guarded}
    for process in map(_as_if_shared, selected):
        own_terms = terms_of([process], terms, snapshot)
        member = Member(process, Sharing(process.id), Turn(now), own_terms, process)
        members[process.id] = member
        member.unguardable = _guard_obstacle(process)
        member.observe(process, now)
        if member.obstacle:
            yield f"Would leave {process.label} alone: {member.obstacle}"
        elif process.state is State.RUNNING:
            figures = f"{size(process.gpu_bytes)}, {_idleness(process)}"
            rule = f", under rule {own_terms.rule}" if own_terms.rule else ""
            verb = "share" if process.id in guarded else "try to guard"
            yield f"Would {verb} {process.label}: {figures}{rule}"
    if untried := [x for x in members.values() if not (x.obstacle or x.process.id in guarded)]:
        pids = ", ".join(str(each.process.pid) for each in untried)
        yield f"Only trying shows whether the guard gets into {pids}. What follows assumes it does."
    processes = (members[x.id].process if x.id in members else x for x in snapshot.processes)
    snapshot = replace(snapshot, processes=tuple(processes))
    capacity = Capacity()
    capacity.update(snapshot, members)
    contest = Contest(snapshot, members, waits.find_due(snapshot), (), terms, capacity, 0.0)
    decision = contest.decide()
    for grant in decision.grants:
        reason = contest.due[grant.waiter.ids].reason
        for holder in grant.leaving:
            held = sum(holder.memory.values())
            yield f"Would freeze {holder.id.pid}, freeing {size(held)}: {reason}"
        yield f"Would thaw {contest.names(grant.waiter.ids)}: {reason}"
    freed, byte_seconds = 0, 0.0
    for holder in decision.idle:
        held = sum(holder.memory.values())
        yield f"Would freeze {holder.id.pid}, freeing {size(held)}: idle for {age(holder.idle)}"
        freed += held
        byte_seconds += held * (holder.idle - holder.idle_limit)
    yield (
        f"That frees {freed / GIB:.2f} GiB-hours for each hour that they stay idle. "
        f"Sharing would have freed {byte_seconds / GIB / 3600:.2f} GiB-hours of theirs so far."
    )


def _guard_obstacle(process: Process) -> str | None:
    return (
        process.helper.guard_obstacle or (process.traits and process.traits.helper_obstacle) or None
    )


def _as_if_shared(process: Process) -> Process:
    """Guarded if it can be, and with any wake rule that a sharer would take over."""
    rule = process.ledger.recorded_wake
    entry = replace(process.ledger, wake=rule and replace(rule, owner=rule.owner or process.id))
    helper = replace(process.helper, guarded=not _guard_obstacle(process))
    return replace(process, helper=helper, ledger=entry)


def _idleness(process: Process) -> str:
    if not (idle := process.activity.gpu_idle_seconds):
        return "not known to be idle"
    return f"idle for {'at least ' if process.activity.idle_is_lower_bound else ''}{age(idle)}"
