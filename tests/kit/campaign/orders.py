"""Draws one cycle: a request, and the fault that it meets."""

import signal

from msgspec import Struct

from ckpttui.model import AWAY, DRIVER_STEPS, Goal, State, Step
from ckpttui.model.events import Request

NO_FAULT, KILLED_CLIENT, KILLED_WORKER = "none", "killed client", "killed worker"
FAILING_CALLS, FAILING_STEP, ROOM_TAKEN = "failing system calls", "failing step", "room taken"
FOR_GOOD = 10**9
# Most calls read /proc, so these would seldom be hit unless they were aimed at.
_RARE_CALLS = ("write", "rename", "flock", "mmap", "pwrite", "start", "listdir")
_GOALS = {
    Goal.FREEZE: 6,
    Goal.PARK: 7,
    Goal.THAW: 12,
    Goal.SWAP: 6,
    **dict.fromkeys((Goal.LOCK, Goal.CHECKPOINT, Goal.RESTORE, Goal.UNLOCK), 1),
    Goal.PREPARE: 2,
    Goal.RELEASE: 0.5,
}
# The calls of the helper's own that a stand-in can fail, beside the driver's steps.
_PARKING_CALLS = ("unmap", "map", "copy")


class Fault(Struct, frozen=True, omit_defaults=True):
    """It strikes once the worker has reported so many events, and then made so many calls."""

    kind: str = NO_FAULT
    events: int = 0
    calls: int = 0
    only: str | None = None  # count just the calls of this name
    failures: int = 1  # how many calls of the same name fail in a row
    signal: int = signal.SIGKILL.value
    step: Step | None = None
    call: str | None = None  # this call of a park or an unpark fails, after `calls` good ones
    pid: int | None = None  # whose step or call fails


class Order(Struct, frozen=True):
    cycle: int
    request: Request
    members: tuple[int, ...]  # the jobs that it covers, since it may name their launcher instead
    fault: Fault = Fault()
    cancel: bool = False  # if it has to wait for room: cancel it, rather than empty the GPU


def destinations(goal, pids, park):
    """The state that the request asks for each pid. Staging changes none."""
    away = State.PARKED if park or goal is Goal.PARK else State.CHECKPOINTED
    if goal is Goal.SWAP:
        return dict(zip(pids, (away, State.RUNNING), strict=True))
    if step := goal.step:
        return dict.fromkeys(pids, step.after)
    state = {Goal.FREEZE: away, Goal.PARK: away, Goal.THAW: State.RUNNING}.get(goal)
    return dict.fromkeys(pids, state) if state else {}


def suits(goal, state):
    if goal.step:
        return state.of_driver is goal.step.before
    return goal is not Goal.PREPARE or state not in AWAY


def draw(chance, cycle, tree, fault_kinds, disk):
    goal, park, members = _draw_members(chance, tree)
    pids = tuple(job.pid for job in members)
    parks = park or goal is Goal.PARK or any(job.state is State.PARKED for job in members)
    fault = _draw_fault(chance, chance.choice(fault_kinds), pids, parks)
    by_launcher = len(members) == len(tree) and goal is not Goal.SWAP and chance.random() < 0.5
    to_disk = goal in (Goal.FREEZE, Goal.SWAP, Goal.CHECKPOINT) and chance.random() < 0.25
    request = Request(
        goal,
        (tree.pid,) if by_launcher else pids,
        tree=by_launcher,
        park=park,
        disk=disk if to_disk and not park else None,
        guard=any(job.busy for job in members) or chance.random() < 0.85,
        boost=chance.random() < 0.6,
        keep_image=chance.random() < (0.5 if goal is Goal.THAW else 0.1),
        wait=goal in (Goal.THAW, Goal.SWAP) and chance.random() < 0.4,
        wait_timeout=1.0 if fault.failures == FOR_GOOD else None,
    )
    return Order(cycle, request, pids, fault, cancel=chance.random() < 0.3)


def _draw_members(chance, jobs):
    """Mostly those that the goal would move, and now and then any."""
    while True:
        (goal,) = chance.choices(list(_GOALS), list(_GOALS.values()))
        members = chance.sample(jobs, 2 if goal is Goal.SWAP else chance.choice((1, 1, 2)))
        park = goal in (Goal.SWAP, Goal.PREPARE) and chance.random() < 0.6
        wanted = destinations(goal, [job.pid for job in members], park)
        moving = [_would_move(job.state, wanted.get(job.pid)) for job in members]
        useful = all(moving) if goal is Goal.SWAP else any(moving)
        if (useful and all(suits(goal, job.state) for job in members)) or chance.random() < 0.05:
            return goal, park, members


def _would_move(state, wanted):
    return state not in AWAY if wanted is State.PARKED else state is not wanted


def _draw_fault(chance, kind, pids, parks):
    if kind == NO_FAULT:
        return Fault()
    if kind == FAILING_STEP and parks and chance.random() < 0.7:
        call, calls = chance.choice(_PARKING_CALLS), chance.choice((0, 0, 0, 0, 1, 2))
        return Fault(kind, calls=calls, call=call, pid=chance.choice(pids))
    if kind == FAILING_STEP:
        return Fault(kind, step=chance.choice(DRIVER_STEPS), pid=chance.choice(pids))
    # The plan is one event, and each of a member's two steps is two more.
    events = chance.randrange(2 + 4 * len(pids))
    if kind == ROOM_TAKEN:
        return Fault(kind, max(1, events // 2))
    calls = int(chance.expovariate(1 / (40 if events > 1 else 150)))
    if kind == KILLED_WORKER:
        return Fault(kind, events, calls)
    if kind == KILLED_CLIENT:
        return Fault(kind, events, calls, signal=chance.choice((signal.SIGKILL, signal.SIGHUP)))
    only = chance.choice(_RARE_CALLS) if chance.random() < 0.3 else None
    failures = chance.choice((1, 1, 1, 1, 2, 5, FOR_GOOD))
    return Fault(kind, events, calls % 3 if only else calls, only, failures)
