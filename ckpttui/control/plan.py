"""Turns a request and a snapshot into moves and checks. Pure."""

from msgspec.structs import replace

from ckpttui.control import checks, gaps, guarding, placement, room, staging
from ckpttui.control.checks import warn
from ckpttui.control.device_map import complete_map, is_from_another_host
from ckpttui.control.names import check_names
from ckpttui.model import LADDER, Goal, Process, Selection, Snapshot, State, Step
from ckpttui.model.events import Check, Move, Plan, Request, Verdict


def route(journeys: dict[int, tuple[State, State]]) -> tuple[Move, ...]:
    """The moves that take each pid from one state to the other.

    Everybody locks before anybody checkpoints, and so on: members of a group wait for each
    other, and a GPU is emptied before it is filled.
    """
    moves = []
    for step in Step:
        for pid, (source, goal) in journeys.items():
            start, end, low, high = map(LADDER.index, (source, goal, step.before, step.after))
            if start <= low < high <= end or start >= low > high >= end:
                moves.append(Move(pid, step))
    return tuple(moves)


def make_plan(request: Request, snapshot: Snapshot) -> Plan:
    members = tuple(filter(request.selection.covers, snapshot.processes))
    if unseen := tuple(gaps.hiding_members(request, snapshot)):
        return Plan(members, (), unseen, (), snapshot.simulated)
    found = list(check_names(request, snapshot, members))
    if snapshot.ledger_problem:
        found.append(warn("ledger", snapshot.ledger_problem, "Sizes will be estimates"))
    members = tuple(member for member in members if member.service or len(members) == 1)
    members = tuple(member for member in members if not member.has_no_gpu)
    reachable = []
    for member in members:
        obstacles = list(checks.reachable(member, request))
        found += obstacles
        if not any(each.verdict is Verdict.REFUSE for each in obstacles):
            reachable.append(member)
    if request.goal.is_staging:
        plan = Plan(members, (), tuple(staging.check(request, reachable, snapshot)))
    else:
        plan = _plan_steps(request, snapshot, members, reachable)
    found += plan.checks
    if request.force:
        found = [override(check) for check in found]
    found.sort(key=lambda check: -list(Verdict).index(check.verdict))
    return replace(plan, checks=tuple(found), simulated=snapshot.simulated)


def _plan_steps(
    request: Request, snapshot: Snapshot, members: tuple[Process, ...], reachable: list[Process]
) -> Plan:
    moves = route({x.pid: (x.state, _destination(x, request)) for x in reachable if x.state})
    found = []

    def taking(*steps: Step) -> list[Process]:
        pids = {move.pid for move in moves if move.step in steps}
        return [member for member in members if member.pid in pids]

    leaving, returning = taking(Step.CHECKPOINT), taking(Step.RESTORE)
    pairs: dict[str, str] = {}
    if request.device_map and returning:
        pairs, verdict = complete_map(request.device_map, snapshot)
        found.append(verdict)
        if is_from_another_host(pairs, snapshot):
            # Its environment speaks of the old host's GPUs.
            members = tuple(replace(member, visible_gpus=()) for member in members)
    if moves:
        found += checks.supported(snapshot, taking(Step.LOCK, Step.CHECKPOINT))
    for member in leaving:
        found += checks.restorable(member, snapshot)
    found += gaps.hiding_peers(leaving, snapshot)
    found += room.for_return(leaving, snapshot)
    found += checks.whole_tree(taking(Step.LOCK, Step.CHECKPOINT), members, snapshot)
    found += placement.check(request, members, moves, snapshot)
    found += room.on_gpus(returning, leaving, snapshot, pairs)
    for member in reachable:
        found += guarding.check_helper(member, request, moves)
    return Plan(members, moves, tuple(found), tuple(pairs.items()))


def override(check: Check) -> Check:
    if check.verdict is not Verdict.REFUSE or not check.forceable:
        return check
    return replace(check, verdict=Verdict.WARN, remedy="Overridden by --force")


def _destination(member: Process, request: Request) -> State:
    if step := request.goal.step:
        return step.after
    leaves = request.goal is Goal.FREEZE or (
        request.goal is Goal.SWAP and Selection(request.pids[:1], request.tree).covers(member)
    )
    return State.CHECKPOINTED if leaves else State.RUNNING
