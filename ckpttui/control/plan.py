"""Turns a request and a snapshot into moves and checks. Pure."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ckpttui.control import park_first, staging
from ckpttui.control.checks import (
    guarding,
    hazards,
    parking,
    placement,
    refuse,
    room,
    unreadable,
    wake_rules,
    warn,
)
from ckpttui.control.checks.device_map import complete_map, is_from_another_host
from ckpttui.control.checks.names import check_names
from ckpttui.model import LADDER, Process, Snapshot, State, Step
from ckpttui.model.events import Check, Move, Plan, Request, Verdict

_ORDER = (Step.LOCK, Step.CHECKPOINT, Step.PARK, Step.UNPARK, Step.RESTORE, Step.UNLOCK)
_DiskCheck = Callable[[Request, Plan, Snapshot], Iterable[Check]]


def route(changes: dict[int, tuple[State, State]]) -> tuple[Move, ...]:
    """The moves that take each pid from one state to the other.

    All members take one step before any takes the next, because the members of a group may wait for
    each other, and because a swap must empty the GPU before it fills it.
    """
    paths = {pid: _path(source, goal) for pid, (source, goal) in changes.items()}
    return tuple(Move(pid, step) for step in _ORDER for pid, path in paths.items() if step in path)


def _path(source: State, goal: State) -> list[Step]:
    if source is State.PARKED:
        if goal is State.RUNNING:
            return [Step.UNPARK]
        return [] if goal is State.PARKED else _path(State.RUNNING, goal)
    if goal is State.PARKED:
        return [] if source is State.CHECKPOINTED else [*_path(source, State.LOCKED), Step.PARK]
    start, end = LADDER.index(source), LADDER.index(goal)
    return [Step.LOCK, Step.CHECKPOINT][start:end] + [Step.UNLOCK, Step.RESTORE][end:start][::-1]


def make_plan(request: Request, snapshot: Snapshot, check_disk: _DiskCheck | None = None) -> Plan:
    """`check_disk` is for the checks that read the file system. Their verdicts are final."""
    members = tuple(filter(request.selection.covers, snapshot.processes))
    if unseen := tuple(unreadable.hiding_members(request, snapshot)):
        return Plan(members, (), unseen, (), snapshot.simulated)
    found = list(check_names(request, snapshot, members))
    if snapshot.ledger_problem:
        found.append(warn("ledger", snapshot.ledger_problem, "Sizes will be estimates"))
    members = tuple(member for member in members if member.service or len(members) == 1)
    members = tuple(member for member in members if not member.has_no_gpu)
    members = tuple(x for x in members if not parking.has_nothing_to_park(request, x)) or members
    reachable = []
    for member in members:
        obstacles = list(hazards.reachable(member, request))
        found += obstacles
        if not any(each.verdict is Verdict.REFUSE for each in obstacles):
            reachable.append(member)
    if request.goal.is_staging and not request.copies_ahead:
        plan = Plan(members, (), tuple(staging.check(request, reachable, snapshot)))
    else:
        plan = _plan_steps(request, snapshot, members, reachable)
    found += plan.checks
    found += wake_rules.for_freeze(request, members, snapshot)
    if request.force:
        found = [override(check) for check in found]
    found.sort(key=lambda check: -list(Verdict).index(check.verdict))
    plan = replace(plan, checks=tuple(found), simulated=snapshot.simulated)
    if check_disk:
        plan = replace(plan, checks=(*check_disk(request, plan, snapshot), *plan.checks))
    return park_first.if_refused(request, plan, snapshot)


def _plan_steps(
    request: Request, snapshot: Snapshot, members: tuple[Process, ...], reachable: list[Process]
) -> Plan:
    moves, found = _choose_moves(request, reachable, snapshot)

    def taking(*steps: Step) -> list[Process]:
        pids = {move.pid for move in moves if move.step in steps}
        return [member for member in members if member.pid in pids]

    leaving, returning = taking(Step.CHECKPOINT), taking(Step.RESTORE, Step.UNPARK)
    returning = [each for each in returning if each.state is not State.LOCKED]
    pairs: dict[str, str] = {}
    if request.device_map and (parked := [each for each in returning if each.parked]):
        kept = f"{parked[0].pid} is parked, so its context cannot move to another GPU"
        found.append(refuse(parking.PARK, kept, "Freeze it first", parked[0].pid))
    elif request.device_map and returning:
        pairs, verdict = complete_map(request.device_map, snapshot)
        found.append(verdict)
        if is_from_another_host(pairs, snapshot):
            # The GPUs that its environment names are those of the old host.
            members = tuple(replace(member, visible_gpus=()) for member in members)
    if moves:
        found += hazards.supported(snapshot, taking(Step.LOCK, Step.CHECKPOINT))
    for member in leaving:
        found += hazards.restorable(member, snapshot)
    found += unreadable.hiding_peers(leaving, snapshot)
    found += room.for_checkpoint(leaving, snapshot)
    found += room.for_return(leaving, snapshot)
    found += hazards.whole_tree(taking(Step.LOCK, Step.CHECKPOINT), members, snapshot)
    found += placement.check(request, members, moves, snapshot)
    if not request.room_is_coming:
        afterwards = parking.once_parked(request, taking(Step.PARK), snapshot)
        found += room.on_gpus(returning, leaving, afterwards, pairs)
    filled = room.gpus_filled_by(returning, snapshot, pairs)
    found += wake_rules.for_thaw(request, returning, filled, snapshot)
    for member in reachable:
        found += guarding.check_helper(member, request, moves)
    return Plan(members, moves, tuple(found), tuple(pairs.items()))


def _choose_moves(
    request: Request, members: list[Process], snapshot: Snapshot
) -> tuple[tuple[Move, ...], list[Check]]:
    if request.copies_ahead:
        ahead = (Move(each.pid, step) for each in members for step in (Step.LOCK, Step.PARK))
        return tuple(ahead), list(parking.check_copy_ahead(request, members, snapshot))
    changes, further = {}, []
    found: list[Check] = []
    for member in (each for each in members if each.state):
        goal, check = parking.destination(request, member, snapshot)
        changes[member.pid] = member.state or goal, goal
        found += filter(None, [check])
        if member.parked and goal is State.PARKED and not parking.obstacle(member, snapshot):
            further.append(Move(member.pid, Step.PARK))
    moves = route(changes)
    # One that was locked or frozen while it was parked gets its data back after the unlock.
    unlocked = (x for x in members if Move(x.pid, Step.UNLOCK) in moves and x.bytes_in_host_copy)
    return (*further, *moves, *(Move(each.pid, Step.UNPARK) for each in unlocked)), found


def override(check: Check) -> Check:
    if check.verdict is not Verdict.REFUSE or not check.forceable:
        return check
    return replace(check, verdict=Verdict.WARN, remedy="Overridden by --force")
