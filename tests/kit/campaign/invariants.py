"""What must hold after every cycle."""

import time
from dataclasses import dataclass, field

from campaign import orders
from campaign.jobs import TIMEOUT, Loss, Violation
from ckpttui.model import Alarm, Goal, State
from ckpttui.model.events import Finished, Outcome


@dataclass
class Cycle:
    """An order, and what came of it."""

    order: orders.Order
    jobs: list  # its tree's, whether the request names them or not
    before: dict
    crowded: bool  # the card was full at some time
    parkable: set  # the pids that ran before it, and that a monitor showed as fit for a park
    worker: int | None = None
    injected: str | None = None
    queued: bool = False
    steps_before: int = 0  # how many the job whose step is to fail had taken
    ended: Finished | None = None  # as the worker saw it
    answered: Finished | None = None  # as the client did
    notices: list = field(default_factory=list)

    @property
    def fault(self):
        return self.order.fault.kind if self.injected else orders.NO_FAULT

    @property
    def outcome(self):
        return str(self.ended.outcome) if self.ended else "cut short"


def check_outcome(cycle):
    """What ckpttui said is true, and it did as much as the fault allowed."""
    request, members, before = cycle.order.request, cycle.order.members, cycle.before
    wanted = orders.destinations(request.goal, members, request.park)
    now = {job.pid: job.state for job in cycle.jobs}
    to_park = [pid for pid in wanted if wanted[pid] is State.PARKED]
    frozen_instead = [pid for pid in to_park if now[pid] is State.CHECKPOINTED]
    wanted |= dict.fromkeys(frozen_instead, State.CHECKPOINTED)
    require(all(now[pid] is before[pid] for pid in now.keys() - members), "a bystander moved")
    for said in filter(None, (cycle.ended, cycle.answered)):
        if said.outcome is Outcome.DONE:
            require(now == before | wanted, "done, but not at its goal")
            if any(before[pid] is not State.CHECKPOINTED for pid in frozen_instead):
                told = any("Freezing" in each for each in cycle.notices)
                require(told, "it froze instead of parking, and did not say why")
            if request.disk and cycle.fault == orders.NO_FAULT:
                frozen = (each for each in said.standings if each.state is State.CHECKPOINTED)
                require(all(each.image_disk_bytes for each in frozen), "an image is not on disk")
        if said.outcome is Outcome.REFUSED:
            require(now == before, "refused, but something moved")
        for standing in said.standings:
            # A launcher that could not be read is reported too, with no state.
            require(standing.state in (None, now.get(standing.pid)), "it reported a wrong state")
    require(cycle.answered or cycle.fault == orders.KILLED_CLIENT, "the client got no answer")

    if cycle.fault in (orders.NO_FAULT, orders.KILLED_CLIENT):
        possible = all(orders.suits(request.goal, before[pid]) for pid in members)
        # Only the helper can move an image to disk, and only one that it saw being made.
        possible &= not any("frozen without the helper" in each for each in cycle.notices)
        possible &= not request.copies_ahead or cycle.parkable.issuperset(members)
        waits = request.wait and not cycle.order.cancel and not request.wait_timeout
        # A swap does not wait for the little room that its checkpoint needs.
        patient = waits and not (cycle.crowded and request.goal is Goal.SWAP)
        hindered = cycle.crowded or (cycle.queued and request.wait_timeout)
        if possible and (patient or not hindered):
            require(cycle.outcome == Outcome.DONE, "nothing was in its way, but it was not done")
        if request.guard and not hindered and cycle.parkable.issuperset(to_park):
            require(not frozen_instead, "nothing was in the way of a park, but it froze")
    # A worker that is dead, or whose calls keep failing, cannot put anything back.
    if cycle.fault != orders.KILLED_WORKER and cycle.order.fault.failures == 1:
        if cycle.outcome != Outcome.DONE:
            locked = [pid for pid in now if now[pid] is State.LOCKED is not before[pid]]
            require(not locked, "it was not rolled back, and left a process locked")
            if cycle.fault == orders.FAILING_STEP and not cycle.crowded:
                require(now == before, "it was not rolled back")
        elif cycle.order.fault.step:  # only a failed park has something to fall back on
            require(cycle.fault == orders.NO_FAULT, "a step failed, but it said done")


def check_job(job):
    """The data of one that is not running is checked when it next runs."""
    if job.state is State.RUNNING:
        job.check_data()
        job.change_data()
        if job.guarded:
            earlier = job.work_done()
            await_no_complaint(
                lambda: job.work_done() == earlier and f"{job.pid} runs, but its work is held"
            )


def monitor_error(snapshot, job):
    """What a monitor has wrong about a job that no request is working on, if anything."""
    job.check_alive()
    if not (seen := snapshot.process(job.pid)):
        return f"the monitor does not show {job.pid}"
    if seen.alarm is Alarm.STRANDED:
        raise Loss(f"{job.pid} is stranded")
    expected = {
        "state": (seen.state, job.state),
        "alarm": (seen.alarm, Alarm.LEFT_LOCKED if job.state is State.LOCKED else None),
        "transition": (seen.ledger.in_transition, False),
        "queued request": (seen.ledger.pending, None),
    }
    if job.busy:
        expected["waiting"] = (bool(seen.waiting), job.state is not State.RUNNING)
    for name, (shown, true) in expected.items():
        if shown != true:
            return f"the monitor shows the {name} of {job.pid} as {shown}, not {true}"
    return None


def await_no_complaint(complaint):
    """Waits until there is nothing to complain of."""
    deadline, pause = time.monotonic() + TIMEOUT, 0.005
    while words := complaint():
        require(time.monotonic() < deadline, words)
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def require(condition, otherwise):
    if not condition:
        raise Violation(otherwise)
