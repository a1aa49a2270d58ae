"""What must hold after every cycle."""

import time
from dataclasses import dataclass, field

from campaign import orders
from campaign.jobs import PATIENCE, Loss, Violation
from ckpttui.model import Alarm, State
from ckpttui.model.events import Finished, Outcome


@dataclass
class Cycle:
    """An order, and what came of it."""

    order: orders.Order
    jobs: list  # its lane's, whether the request names them or not
    before: dict
    crowded: bool  # the card was full at some time
    worker: int | None = None
    struck: str | None = None
    queued: bool = False
    steps_before: int = 0  # how many the job whose step is to fail had taken
    ended: Finished | None = None  # as the worker saw it
    answered: Finished | None = None  # as the client did
    notices: list = field(default_factory=list)

    @property
    def fault(self):
        return self.order.fault.kind if self.struck else orders.NO_FAULT

    @property
    def outcome(self):
        return str(self.ended.outcome) if self.ended else "cut short"


def check_outcome(cycle):
    """What ckpttui said is true, and it did as much as the fault allowed."""
    request, before = cycle.order.request, cycle.before
    now = {job.pid: job.state for job in cycle.jobs}
    _require(all(now[pid] is before[pid] for pid in now.keys() - request.pids), "a bystander moved")
    for said in filter(None, (cycle.ended, cycle.answered)):
        if said.outcome is Outcome.DONE:
            _require(now == before | orders.destinations(request), "done, but not at its goal")
        if said.outcome is Outcome.REFUSED:
            _require(now == before, "refused, but something moved")
        for standing in said.standings:
            _require(standing.state in (None, now[standing.pid]), "it reported a wrong state")
    _require(cycle.answered or cycle.fault == orders.KILLED_CLIENT, "the client got no answer")

    if cycle.fault in (orders.NO_FAULT, orders.KILLED_CLIENT):
        possible = all(orders.suits(request.goal, before[pid]) for pid in request.pids)
        patient = request.wait and not cycle.order.cancel and not request.wait_timeout
        hindered = cycle.crowded or (cycle.queued and request.wait_timeout)
        if possible and (patient or not hindered):
            _require(cycle.outcome == Outcome.DONE, "nothing was in its way, but it was not done")
    # A worker that is dead, or whose calls keep failing, cannot put anything back.
    if cycle.fault != orders.KILLED_WORKER and cycle.order.fault.failures == 1:
        if cycle.outcome != Outcome.DONE:
            locked = [pid for pid in now if now[pid] is State.LOCKED is not before[pid]]
            _require(not locked, "it was not rolled back, and left a process locked")
        if cycle.fault == orders.FAILING_STEP and not cycle.crowded:
            _require(now == before, "it was not rolled back")


def check_job(job):
    """The data of one that is not running is checked when it next runs."""
    if job.state is State.RUNNING:
        job.check_data()
        if job.guarded:
            earlier = job.work_done()
            insist(lambda: job.work_done() == earlier and f"{job.pid} runs, but its work is held")


def untruth(snapshot, job):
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


def insist(complaint):
    """Waits until there is nothing to complain of."""
    deadline, pause = time.monotonic() + PATIENCE, 0.005
    while words := complaint():
        _require(time.monotonic() < deadline, words)
        time.sleep(pause)
        pause = min(2 * pause, 0.5)


def _require(condition, otherwise):
    if not condition:
        raise Violation(otherwise)
