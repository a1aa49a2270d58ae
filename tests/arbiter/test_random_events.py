"""A model of a GPU, its processes and its workers, which an arbiter runs through random events."""

import random
from dataclasses import dataclass

import pytest
import samples
from arbiters import Stepper, asking, frozen, running, stopped
from msgspec.structs import replace

from ckpttui.arbiter.events import Answer, Done, Evict, Failure, Order, Thaw
from ckpttui.model import Share
from ckpttui.model.gpu import CHECKPOINT_ROOM
from ckpttui.support.text import GIB

CARD, CONTEXT, TICK, TURN, MOVE_SECONDS = 80, 0.5, 0.25, 4, 0.5
RULE = frozen(0).ledger.wake


@dataclass(eq=False)
class Job:
    """Sizes are in GiB."""

    pid: int
    size: float
    can_park: bool
    held: float = 0
    is_away: bool = True
    is_stopped: bool = False
    work: float = 0  # the seconds of it that are left
    worked_at: float = 0
    waits_since: float | None = None
    request: float = 0
    serial: int = 0
    granted: bool | None = None
    is_cancelled: bool = False  # the thread that made the request
    order: Order | None = None
    came_early: bool = False  # then the last of its room may still be coming


class Model:
    def __init__(self, jobs, chance=None, **config):
        self.jobs, self.now, self.events, self.switches = jobs, 0.0, 0, 0
        self.arbiter, self.chance = Stepper(**{"turn": TURN, "idle": 20} | config), chance
        self.orders = []

    @property
    def free(self):
        return CARD - sum(job.held for job in self.jobs)

    def tick(self):
        self.now += TICK
        for order in [x for x in self.orders if self.now >= x.at + MOVE_SECONDS]:
            self.finish(order)
        for job in (each for each in self.jobs if not each.is_stopped):
            self.run(job)
        for _ in range(2):
            self.observe()
            if self.arbiter.state.next_step_at > self.now:
                break

    def run(self, job):
        if job.granted and job.came_early and not job.is_away and job.request > self.free:
            job.granted, job.serial = None, job.serial + 1
        if job.granted is False or (job.granted and not (job.is_away or job.is_cancelled)):
            self.take(job, job.request * job.granted)
            job.size, job.request, job.granted = job.held if job.granted else job.size, 0, None
        is_held = (job.work and job.is_away) or (job.request and not job.is_cancelled)
        job.came_early &= bool(job.request)
        job.waits_since = (job.waits_since or self.now) if is_held else None
        if job.work and not is_held:
            job.work, job.worked_at = max(0, job.work - TICK), self.now

    def take(self, job, gib):
        assert gib <= self.free, f"the room of {job.pid} was promised twice"
        job.held += gib

    def finish(self, order):
        jobs = [job for job in self.jobs if job.order is order]
        others = [x for x in self.orders if isinstance(x, Evict)]
        if any(job.is_stopped for job in jobs):
            return
        failure = None
        if isinstance(order, Thaw) and order.overlaps and jobs[0].size - jobs[0].held > self.free:
            if others and self.now < order.at + 2:
                return
            failure = Failure("it stays parked", took_steps=True)
        elif self.chance and self.chance.random() < 0.03:
            failure = Failure("it was refused")
        self.orders.remove(order)
        for job in jobs:
            job.order = None
            if isinstance(order, Thaw) and not failure:
                self.take(job, job.size - job.held)
                job.is_away, job.came_early = False, order.overlaps
                self.switches += 1
            elif isinstance(order, Evict) and not failure:
                assert order.park_bytes or self.free * GIB >= CHECKPOINT_ROOM
                job.held = job.held - order.park_bytes / GIB if order.park_bytes else 0
                assert not order.park_bytes or job.held >= CONTEXT - 1e-6
                job.is_away = True
        self.arbiter.tell(Done(order, self.now, failure))
        self.events += 1

    def observe(self):
        self.events += 1
        by_pid = {job.pid: job for job in self.jobs}
        for effect in self.arbiter.observe(*map(self.process_of, self.jobs), at=self.now):
            if isinstance(effect, Answer):
                by_pid[effect.process.pid].granted = effect.granted
            elif isinstance(effect, Order):
                self.orders.append(effect)
                for job in (by_pid[each.pid] for each in effect.processes):
                    assert not job.order, f"{job.pid} has two orders"
                    job.order = effect

    def process_of(self, job):
        rest = self.now - job.worked_at
        facts = {"seconds_since_work": rest, "gpu_idle_seconds": rest}
        if job.waits_since:
            facts |= {"waiting": True, "waiting_seconds": self.now - job.waits_since}
        if not job.held:
            found = frozen(job.pid, job.size, **facts)
        elif job.can_park:
            whole = (Share(job.pid, samples.gpu().uuid, int(job.size * GIB)),)
            facts |= {"wake": RULE, "footprint": whole} if job.is_away else {}
            found = samples.parkable(job.pid, job.size, job.size - job.held, CONTEXT, **facts)
        else:
            found = running(job.pid, job.size, **facts)
        if job.request:
            found = asking(found, job.request, job.waits_since or self.now, job.granted)
            demand = found.helper.demand
            demand = replace(demand, request=replace(demand.request, serial=job.serial))
            found = samples.changed(found, demand=demand)
        return stopped(found) if job.is_stopped else found


def disturb(job, chance):
    match chance.choices(["work", "grow", "shrink", "stop", "cancel"], [10, 3, 3, 0.3, 1])[0]:
        case "work":
            job.work = chance.choice([0.25, 1, 30])
        case "grow" if not (job.request or job.is_away or job.order):
            job.request, job.serial = chance.choice([1, 8, 30]), job.serial + 1
        case "shrink" if not (job.request or job.is_away or job.order):
            job.size = job.held = max(2, job.size // 2)
        case "stop":
            job.is_stopped = True
        case "cancel" if job.granted:
            job.is_cancelled = True


@pytest.mark.parametrize("seed", range(6))
def test_room_is_never_promised_twice_and_whatever_can_fit_runs_in_time(seed):
    chance = random.Random(seed)
    sizes = chance.choices([2, 10, 25, 45, 70], k=chance.randint(2, 6))
    jobs = [Job(pid, size, chance.random() < 0.6) for pid, size in enumerate(sizes, start=1)]
    model, troubled_at = Model(jobs, chance), 0
    # Each may have a turn, and three moves, before a waiter. A grant that is never taken and
    # the orders that are refused add to that once.
    limit = len(jobs) * (TURN + 3 * (MOVE_SECONDS + TICK)) + 15
    while model.events < 2000:
        for job in jobs:
            if job.is_stopped:
                job.is_stopped, troubled_at = chance.random() < 0.95, model.now
            elif chance.random() < 0.04:
                disturb(job, chance)
            waited = model.now - max(job.waits_since or model.now, troubled_at)
            assert waited <= limit, model.arbiter[job.pid].sharing.waits_for
        model.tick()
        members = model.arbiter.state.members.values()
        if any("cannot make enough" in (each.sharing.waits_for or "") for each in members):
            assert any(each.sharing.left_alone for each in members), model.jobs
    assert model.switches


def test_one_that_loads_with_pauses_lends_its_turn_and_gets_it_back():
    loader, busy = Job(1, 50, True, work=0.25), Job(2, 50, True)
    model = Model([loader, busy], turn=30)
    for _ in range(4):
        loader.work = 0.25
        while loader.work:
            model.tick()
        busy.work = 1000
        for _ in range(int(3 / TICK)):
            model.tick()
    assert model.now < 20 and busy.work < 1000


def test_one_client_of_two_servers_does_not_wait_for_either_to_be_quiet():
    servers = [Job(1, 50, True), Job(2, 50, True)]
    model, times = Model(servers, quiet=2), []
    for server in servers * 5:
        server.work, began = TICK, model.now
        while server.work:
            model.tick()
        times.append(model.now - began)
    assert times[1] > 2 and max(times[-4:]) <= MOVE_SECONDS + 2 * TICK


def test_short_pauses_do_not_starve_a_busy_neighbour():
    chatty, busy = Job(1, 50, True, work=0.25), Job(2, 50, True, work=1000)
    model = Model([chatty, busy], turn=30)
    while model.now < 300:
        chatty.work = chatty.work or 0.25 * (model.now - chatty.worked_at > 1)
        model.tick()
    assert 1000 - busy.work > 150
