"""Who leaves the GPU next, and who comes back. Pure."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from ckpttui.model import ProcessId
from ckpttui.settings.config import ShareConfig
from ckpttui.support.text import duration

Room = Mapping[str, int]  # bytes, by GPU


class Tenant(Struct, frozen=True):
    """Processes that move as one. Times are seconds up to now."""

    members: tuple[ProcessId, ...]
    memory: Room  # what it holds or, asleep, what it needs to come back
    asleep: bool = False
    # While it is asleep.
    waited: float | None = None
    asked_for: bool = False  # by an operator, who waits for nobody's turn
    # While it is awake.
    turn: float = 0.0
    quiet: float = 0.0  # since it last submitted work, some of which may still be running
    idle: float = 0.0  # with none submitted and none running
    patience: float = 0.0  # it is known to pause for this long in the middle of its work

    @property
    def name(self) -> str:
        return ", ".join(str(member.pid) for member in self.members)


class Decision(Struct, frozen=True):
    leaving: tuple[Tenant, ...]
    returning: Tenant | None
    reason: str


def decide(tenants: Sequence[Tenant], free: Room, rules: ShareConfig) -> Decision | None:
    """The next thing to do. Waiters are served first, the one that has waited longest first."""
    awake = [each for each in tenants if not each.asleep]
    waiters = [each for each in tenants if each.asleep and each.waited is not None]
    waiters.sort(key=lambda each: (not each.asked_for, -(each.waited or 0)))
    # For each GPU that an earlier waiter is due to get: how much others may take meanwhile.
    spare: dict[str, int] = {}
    for waiter in waiters:
        if _short_of(waiter, free, awake):
            continue  # processes that are not ours to move are in its way
        contested = spare.keys() & waiter.memory.keys()
        if all(waiter.memory[gpu] <= spare[gpu] for gpu in contested):
            movable = [x for x in awake if waiter.asked_for or not seconds_safe(x, rules)]
            leaving = _least_recently_used(waiter, free, movable)
            if leaving is not None:
                return Decision(leaving, waiter, _why(waiter, leaving))
        # Those who came after it do not count, or a stream of them could keep it out for ever.
        earlier = [each for each in awake if each.turn >= (waiter.waited or 0)]
        for gpu, need in waiter.memory.items():
            spare[gpu] = min(spare.get(gpu, 1 << 62), _room_on(gpu, free, earlier) - need)
    idlest = max(awake, key=lambda each: each.idle, default=None)
    if idlest and idlest.idle >= rules.idle:
        return Decision((idlest,), None, f"idle for {duration(idlest.idle)}")
    return None


def seconds_safe(tenant: Tenant, rules: ShareConfig) -> float:
    """The soonest that it can be made to leave: when its turn is over, or it has gone quiet."""
    to_quiet = max(rules.quiet, tenant.patience) - tenant.quiet
    return max(0.0, min(rules.turn - tenant.turn, to_quiet))


def seconds_to_next(tenants: Sequence[Tenant], rules: ShareConfig) -> float:
    """The soonest that time alone can change what `decide` says."""
    awake = [each for each in tenants if not each.asleep]
    times = [rules.idle - each.idle for each in awake]
    if any(each.waited is not None for each in tenants):
        times += filter(None, (seconds_safe(each, rules) for each in awake))
    return min(times, default=float("inf"))


def _room_on(gpu: str, free: Room, leaving: Iterable[Tenant]) -> int:
    return free.get(gpu, 0) + sum(each.memory.get(gpu, 0) for each in leaving)


def _short_of(waiter: Tenant, free: Room, leaving: Sequence[Tenant]) -> bool:
    return any(_room_on(gpu, free, leaving) < need for gpu, need in waiter.memory.items())


def _least_recently_used(
    waiter: Tenant, free: Room, movable: list[Tenant]
) -> tuple[Tenant, ...] | None:
    """Starts with all of them, and lets each stay that can, the most recently used first."""
    if _short_of(waiter, free, movable):
        return None
    leaving = movable
    for tenant in sorted(movable, key=lambda each: (each.quiet, each.turn)):
        others = [each for each in leaving if each is not tenant]
        if not _short_of(waiter, free, others):
            leaving = others
    return tuple(leaving)


def _why(waiter: Tenant, leaving: tuple[Tenant, ...]) -> str:
    wish = f"{waiter.name} {'was asked for' if waiter.asked_for else 'has work'}"
    return wish + ", and needs the room" * bool(leaving)
