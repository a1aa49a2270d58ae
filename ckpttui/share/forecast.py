"""What `share --dry-run` says. Pure."""

from collections.abc import Iterator

from msgspec.structs import replace

from ckpttui.model import Process, Selection, Sharing, Snapshot, State
from ckpttui.settings.config import ShareConfig
from ckpttui.share.policy import decide
from ckpttui.share.seats import Seat, free_room, tenants_of
from ckpttui.support.text import GIB, age, size


def forecast(
    selected: tuple[Process, ...], selection: Selection, snapshot: Snapshot, rules: ShareConfig
) -> Iterator[str]:
    """`selected` have their traits, which tell whether the helper could be loaded."""
    now, seats = snapshot.uptime or 0.0, []
    for process in selected:
        obstacle = process.helper.guard_obstacle or (
            process.traits.helper_obstacle if process.traits else None
        )
        process = replace(process, helper=replace(process.helper, guarded=not obstacle))
        seat = Seat(process, Sharing(process.id), now, unguardable=obstacle)
        seat.observe(process, now)
        seats.append(seat)
        if seat.obstacle:
            yield f"Would leave {process.label} alone: {seat.obstacle}"
        elif process.state is State.RUNNING:
            idle = process.activity.gpu_idle_seconds
            at_least = "at least " * process.activity.idle_is_lower_bound
            rest = "not known to be idle" if not idle else f"idle for {at_least}{age(idle)}"
            yield f"Would share {process.label}: {size(process.gpu_bytes)}, {rest}"
    tenants, free = tenants_of(seats, selection, snapshot, now), dict(free_room(snapshot))
    freed, byte_seconds = 0, 0.0
    while decision := decide(tenants, free, rules):
        for tenant in decision.leaving:
            held = sum(tenant.memory.values())
            yield f"Would freeze {tenant.name}, freeing {size(held)}: {decision.reason}"
            free |= {gpu: free.get(gpu, 0) + count for gpu, count in tenant.memory.items()}
            if not decision.returning:
                freed += held
                byte_seconds += held * (tenant.idle - rules.idle)
        if back := decision.returning:
            yield f"Would thaw {back.name}: {decision.reason}"
            free |= {gpu: free.get(gpu, 0) - count for gpu, count in back.memory.items()}
        tenants = [each for each in tenants if each not in (*decision.leaving, back)]
    yield (
        f"That frees {freed / GIB:.2f} GiB-hours for each hour that they stay idle. "
        f"Sharing would have freed {byte_seconds / GIB / 3600:.2f} GiB-hours of theirs so far."
    )
