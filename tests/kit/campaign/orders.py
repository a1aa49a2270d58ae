"""Draws one cycle: a request, and the fault that it meets."""

import signal

from msgspec import Struct

from ckpttui.model import Goal, State, Step
from ckpttui.model.events import Request

NO_FAULT, KILLED_CLIENT, KILLED_WORKER = "none", "killed client", "killed worker"
FAILING_CALLS, FAILING_STEP, ROOM_TAKEN = "failing system calls", "failing step", "room taken"
FOR_GOOD = 10**9
# Most calls read /proc, so these would seldom be hit unless they were aimed at.
_RARE_CALLS = ("write", "rename", "flock", "mmap", "pwrite", "start", "listdir")
_GOALS = {
    Goal.FREEZE: 8,
    Goal.THAW: 9,
    Goal.SWAP: 6,
    **dict.fromkeys((Goal.LOCK, Goal.CHECKPOINT, Goal.RESTORE, Goal.UNLOCK), 1),
    **dict.fromkeys((Goal.PREPARE, Goal.RELEASE), 0.5),
}


class Fault(Struct, frozen=True, omit_defaults=True):
    """It strikes once the worker has reported so many events, and then made so many calls."""

    kind: str = NO_FAULT
    events: int = 0
    calls: int = 0
    only: str | None = None  # count just the calls of this name
    failures: int = 1  # how many calls of the same name fail in a row
    signal: int = signal.SIGKILL.value
    step: Step | None = None
    pid: int | None = None  # whose step fails


class Order(Struct, frozen=True):
    cycle: int
    request: Request
    fault: Fault = Fault()
    cancel: bool = False  # if it has to wait for room: cancel it, rather than empty the GPU


def destinations(request):
    """The state that each pid is in once the request is done. Staging changes none."""
    if request.goal is Goal.SWAP:
        return dict(zip(request.pids, (State.CHECKPOINTED, State.RUNNING), strict=True))
    if step := request.goal.step:
        return dict.fromkeys(request.pids, step.after)
    state = {Goal.FREEZE: State.CHECKPOINTED, Goal.THAW: State.RUNNING}.get(request.goal)
    return dict.fromkeys(request.pids, state) if state else {}


def suits(goal, state):
    if goal.step:
        return state is goal.step.before
    return goal is not Goal.PREPARE or state is not State.CHECKPOINTED


def draw(chance, cycle, jobs, fault_kinds):
    for job in jobs:
        if job.busy and not job.guarded:
            # A freeze whose helper cannot attach goes on with a warning, and would kill this one.
            return Order(cycle, Request(Goal.FREEZE, (job.pid,)))
    goal, members = _draw_members(chance, jobs)
    pids = tuple(job.pid for job in members)
    fault = _draw_fault(chance, chance.choice(fault_kinds), pids)
    request = Request(
        goal,
        pids,
        guard=any(job.busy for job in members) or chance.random() < 0.6,
        boost=chance.random() < 0.6,
        keep_image=chance.random() < 0.1,
        wait=goal in (Goal.THAW, Goal.SWAP) and chance.random() < 0.4,
        wait_timeout=1.0 if fault.failures == FOR_GOOD else None,
    )
    return Order(cycle, request, fault, cancel=chance.random() < 0.3)


def _draw_members(chance, jobs):
    """Mostly those that the goal would move, and now and then any."""
    while True:
        (goal,) = chance.choices(list(_GOALS), list(_GOALS.values()))
        members = chance.sample(jobs, 2 if goal is Goal.SWAP else chance.choice((1, 1, 2)))
        wanted = destinations(Request(goal, tuple(job.pid for job in members)))
        moving = [job.state is not wanted.get(job.pid) for job in members]
        useful = all(moving) if goal is Goal.SWAP else any(moving)
        if (useful and all(suits(goal, job.state) for job in members)) or chance.random() < 0.05:
            return goal, members


def _draw_fault(chance, kind, pids):
    if kind == NO_FAULT:
        return Fault()
    if kind == FAILING_STEP:
        return Fault(kind, step=chance.choice(list(Step)), pid=chance.choice(pids))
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
