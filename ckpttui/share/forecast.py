"""What `share --dry-run` says. Pure."""

from collections.abc import Iterator

from msgspec.structs import replace

from ckpttui.arbiter import reports
from ckpttui.arbiter.events import CheckThaw, Done, Evict, Observed
from ckpttui.arbiter.states import Arbiter
from ckpttui.arbiter.step import step
from ckpttui.model import Process, ProcessId, Snapshot, State
from ckpttui.settings.config import ShareConfig
from ckpttui.share.terms import terms_of
from ckpttui.support.text import GIB, age, size

_SHARER = ProcessId(0, 0)
_STEPS = 2  # the first checks the thaws and promises their room, and the second orders the moves


def forecast(
    selected: tuple[Process, ...], snapshot: Snapshot, config: ShareConfig, uid: int
) -> Iterator[str]:
    """`selected` have their traits, which tell whether the helper could be loaded."""
    members = {x.id: (_as_if_shared(x), terms_of([x], config, snapshot, uid)) for x in selected}
    processes = (members[x.id][0] if x.id in members else x for x in snapshot.processes)
    seen = Observed(replace(snapshot, processes=tuple(processes)), members, config, began_at=0.0)
    arbiter, orders = Arbiter(_SHARER), list[Evict]()
    for _ in range(_STEPS):
        arbiter, effects = step(arbiter, seen)
        orders += (each for each in effects if isinstance(each, Evict))
        for check in (each for each in effects if isinstance(each, CheckThaw)):
            arbiter, _ = step(arbiter, Done(check, seen.now))
    untried = []
    for process in selected:
        member = arbiter.members[process.id]
        if member.immovable:
            yield f"Would leave {process.label} alone: {member.immovable.reason}"
        elif process.state is State.RUNNING:
            figures = f"{size(process.gpu_bytes)}, {_idleness(process)}"
            rule = f", under rule {member.terms.rule}" if member.terms.rule else ""
            verb = "share" if process.helper.guarded else "try to guard"
            yield f"Would {verb} {process.label}: {figures}{rule}"
            untried += [] if process.helper.guarded else [str(process.pid)]
        elif wake := process.ledger.recorded_wake:
            where = "parked" if process.parked else "frozen"
            yield f"Would share {process.label}: it is {where}, and {wake.outlook(snapshot.uptime)}"
    if untried:
        pids = ", ".join(untried)
        yield f"Only trying shows whether the guard gets into {pids}. What follows assumes it does."
    freed, byte_seconds = 0, 0.0
    for order in orders:
        for process in order.processes:
            count = order.park_bytes or process.gpu_bytes or 0
            verb = "park" if order.park_bytes else "freeze"
            yield f"Would {verb} {process.pid}, freeing {size(count)}: {order.reason}"
            overdue = (process.activity.gpu_idle_seconds or 0) - members[process.id][1].idle
            freed += count if overdue >= 0 else 0
            byte_seconds += count * max(0, overdue)
    for identity in arbiter.promised.keys() & members.keys():
        yield f"Would thaw {reports.names([members[identity][0]])}, which is due"
    yield (
        f"That frees {freed / GIB:.2f} GiB-hours for each hour that they stay idle. "
        f"Sharing would have freed {byte_seconds / GIB / 3600:.2f} GiB-hours of theirs so far."
    )


def _as_if_shared(process: Process) -> Process:
    """Guarded if it can be, and with any wake rule that a sharer would take over."""
    rule, traits = process.ledger.recorded_wake, process.traits
    entry = replace(process.ledger, wake=rule and replace(rule, owner=_SHARER))
    obstacle = process.helper.guard_obstacle or (traits.helper_obstacle if traits else None)
    helper = replace(process.helper, guarded=not obstacle, guard_obstacle=obstacle)
    return replace(process, helper=helper, ledger=entry)


def _idleness(process: Process) -> str:
    if not (idle := process.activity.gpu_idle_seconds):
        is_busy = idle == 0 and not process.activity.idle_is_lower_bound
        return "at work" if is_busy else "not known to be idle"
    return f"idle for {'at least ' if process.activity.idle_is_lower_bound else ''}{age(idle)}"
