"""Turns a request and a snapshot into moves and checks. Pure."""

from collections.abc import Iterator

from msgspec.structs import replace

from ckpttui.control import checks, gaps, guarding, room
from ckpttui.control.checks import refuse, warn
from ckpttui.control.device_map import complete_map, is_from_another_host
from ckpttui.events import Check, Move, Plan, Request, Verdict
from ckpttui.model import LADDER, Goal, Process, Snapshot, State, Step
from ckpttui.monitor import Focus


def focus_of(request: Request) -> Focus:
    return Focus(request.pids, request.tree)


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
    members = tuple(filter(focus_of(request).covers, snapshot.processes))
    if unseen := tuple(gaps.hiding_members(request, snapshot)):
        return Plan(members, (), unseen, (), snapshot.simulated)
    found = list(_check_names(request, snapshot, members))
    if snapshot.ledger_problem:
        found.append(warn("ledger", snapshot.ledger_problem, "Sizes will be estimates"))
    members = tuple(member for member in members if member.service or len(members) == 1)
    members = tuple(member for member in members if not member.has_no_gpu)
    journeys = {}
    for member in members:
        obstacles = list(checks.reachable(member, request))
        found += obstacles
        if member.state and not any(each.verdict is Verdict.REFUSE for each in obstacles):
            journeys[member.pid] = (member.state, _destination(member, request))
    moves = route(journeys)

    def taking(*steps: Step) -> list[Process]:
        pids = {move.pid for move in moves if move.step in steps}
        return [member for member in members if member.pid in pids]

    leaving, returning = taking(Step.CHECKPOINT), taking(Step.RESTORE)
    preparing = [each for each in members if request.goal is Goal.PREPARE and each.pid in journeys]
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
    found += room.in_host_memory(leaving + preparing, snapshot)
    found += room.on_gpus(returning, leaving, snapshot, pairs)
    for member in (each for each in members if each.pid in journeys):
        found += guarding.check_helper(member, request, moves)
    if request.force:
        found = [override(check) for check in found]
    found.sort(key=lambda check: -list(Verdict).index(check.verdict))
    return Plan(members, moves, tuple(found), tuple(pairs.items()), snapshot.simulated)


def override(check: Check) -> Check:
    if check.verdict is not Verdict.REFUSE or not check.forceable:
        return check
    return replace(check, verdict=Verdict.WARN, remedy="Overridden by --force")


def _destination(member: Process, request: Request) -> State:
    if request.goal in (Goal.PREPARE, Goal.RELEASE):
        assert member.state
        return member.state
    if step := request.goal.step:
        return step.after
    leaves = request.goal is Goal.FREEZE or (
        request.goal is Goal.SWAP and Focus(request.pids[:1], request.tree).covers(member)
    )
    return State.CHECKPOINTED if leaves else State.RUNNING


def no_gpu(pid: int) -> str:
    return f"{pid} has no GPU: it has not initialised CUDA, or failed to, and a lock could kill it"


def _no_such_process(pid: int, snapshot: Snapshot) -> Check:
    if owner := snapshot.thread_owners.get(pid):
        return refuse("target", f"{pid} is a thread of {owner}", "Name the process", pid)
    deaths = (death.message for death in snapshot.deaths if death.pid == pid)
    return refuse("target", f"There is no process {pid}", next(deaths, "See `ckpttui list`"), pid)


def _look_below(pid: int, snapshot: Snapshot) -> str:
    below = [str(each.pid) for each in snapshot.processes if pid in each.ancestors]
    if not below:
        return "See `ckpttui list`"
    # Init and its like are above processes that have nothing to do with each other.
    users = {each.user for each in snapshot.processes if pid in each.ancestors}
    if pid == 1 or len(users) > 1:
        return f"Name the ones that you mean: {', '.join(below)}"
    return "Its descendants do: add --tree"


def _check_names(
    request: Request, snapshot: Snapshot, members: tuple[Process, ...]
) -> Iterator[Check]:
    """Does each pid stand for what the operator meant?"""
    usable = [member for member in members if member.service and not member.has_no_gpu]
    for member in members:
        if usable and member.has_no_gpu:
            yield Check("target", Verdict.PASS, f"{member.pid} has no GPU: skipped", pid=member.pid)
        if usable and not member.service and member.pid not in request.pids:
            left_out = f"{member.pid} holds GPU memory but has no service thread"
            yield warn("target", left_out, "It is left as it is", member.pid)
    for pid in dict.fromkeys(request.pids):
        process = snapshot.process(pid)
        if process is None and pid not in snapshot.bystanders:
            yield _no_such_process(pid, snapshot)
        elif process and any(each.pid == pid and each != process.id for each in request.seen):
            yield refuse("target", f"Pid {pid} now belongs to another process", "Look again", pid)
        elif any(map(Focus((pid,), request.tree).covers, usable)):
            continue
        elif usable and request.goal is not Goal.SWAP:
            if not (process and process.has_no_gpu):
                skipped = f"{pid} has no service thread: skipped"
                yield Check("target", Verdict.PASS, skipped, pid=pid)
        elif process and process.has_no_gpu:
            yield refuse("target", no_gpu(pid), "There is nothing to freeze", pid)
        elif process is None or len(members) > 1:
            yield refuse("target", f"{pid} does not use CUDA", _look_below(pid, snapshot), pid)
    if request.goal is Goal.SWAP:
        halves = [Focus((pid,), request.tree) for pid in request.pids]
        if any(all(half.covers(member) for half in halves) for member in members):
            yield refuse("target", "Both sides of the swap hold the same process", "Name two")
