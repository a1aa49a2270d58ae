"""Runs the campaign in rounds. In each, several lanes of jobs get one request each, all at once.

The card is filled only between rounds, when no restore is under way, and emptied at any time.
"""

import math
import os
import random
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from helpers import ROOT

from campaign import orders, promises
from campaign.jobs import Loss, Violation
from campaign.promises import Cycle
from ckpttui.errors import CkpttuiError
from ckpttui.model import Goal, State
from ckpttui.model.events import Finished, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.workloads.child import Child

CYCLES_VARIABLE, SEED_VARIABLE = "CKPTTUI_CAMPAIGN_CYCLES", "CKPTTUI_CAMPAIGN_SEED"
_BUSY_IN_A_LANE = (True, False)
_FAULTS = (orders.NO_FAULT, orders.KILLED_CLIENT, *[orders.KILLED_WORKER, orders.FAILING_CALLS] * 2)
_FULL_SHARE = 0.25
# A new job has no helper yet, so that faults also strike while it is being attached.
_ROUNDS_PER_NEW_JOB = 25
_PROGRESS_INTERVAL = 30
_UNKNOWN_ERROR = 999


def cycles_wanted(default):
    return int(os.environ.get(CYCLES_VARIABLE, default))


class Campaign:
    def __init__(self, card, without=None):
        """`without` names a safeguard to take out of the workers."""
        self.seed = int(os.environ.get(SEED_VARIABLE, 1))
        self.cycles, self.failures, self.losses = 0, [], 0
        self._card, self._monitor = card, Monitor(card.host)
        self._counts = {name: Counter() for name in ("request", "fault", "outcome", "also")}
        self._lanes = [[] for _ in range(card.lanes)]
        self._began = time.monotonic()
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        path = os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "kit", *filter(None, inherited))))
        self._nursery = Child(
            [sys.executable, "-m", "campaign.nursery"],
            {"without": without},
            os.environ | {"PYTHONPATH": path},
        )

    def run(self, cycles, most_failures=math.inf, seconds=math.inf):
        """After a failure it goes on with new jobs. Prints each failure, progress and a summary."""
        try:
            self._in_each(self._lanes, self._populate)
            rounds, reported_at = 0, self._began
            while self.cycles < cycles and time.monotonic() < self._began + seconds:
                rounds += 1
                chance = random.Random(f"{self.seed}/{rounds}")
                self._random_round(chance, cycles - self.cycles)
                if len(self.failures) >= most_failures:
                    return
                if rounds % _ROUNDS_PER_NEW_JOB == 0:
                    self._renew(chance.choice(self._lanes), chance.randrange(len(_BUSY_IN_A_LANE)))
                if time.monotonic() > reported_at + _PROGRESS_INTERVAL:
                    reported_at = time.monotonic()
                    print(self._progress(), flush=True)
            self._thaw_and_check([(lane, lane[:]) for lane in self._lanes])
        finally:
            self._nursery.close()
            for job in (job for lane in self._lanes for job in lane):
                job.close()
            print(f"Summary of seed {self.seed} on a {self._card.label}: {self._progress()}")
            for name, counts in self._counts.items():
                figures = ", ".join(f"{key} {count}" for key, count in counts.most_common())
                print(f"  {name}: {figures}", flush=True)

    def _progress(self):
        seconds = time.monotonic() - self._began
        failures = f"{len(self.failures)} failures, of which {self.losses} lost a process"
        return f"{self.cycles} cycles in {seconds:.0f} s, {failures}"

    def _populate(self, lane):
        while lane:
            lane.pop().close()
        for busy in _BUSY_IN_A_LANE:
            lane.append(self._card.start(busy))

    def _renew(self, lane, place):
        old = lane[place]
        self._thaw_and_check([(lane, [old])])
        if old in lane:
            old.close()
            lane[place] = self._card.start(old.busy)

    def _thaw_and_check(self, leavers):
        """No job leaves the campaign with its data unchecked. These thaws count as no cycle."""
        cycles = []
        for number, (lane, jobs) in enumerate(leavers):
            thaw = Request(Goal.THAW, tuple(job.pid for job in jobs))
            cycles.append(_cycle(orders.Order(-1 - number, thaw), lane, crowded=False))
        self._play(cycles, leaving=[job for _, jobs in leavers for job in jobs])

    def _random_round(self, chance, most):
        card, full = self._card, chance.random() < _FULL_SHARE
        lanes = chance.sample(self._lanes, min(most, card.lanes_when_full if full else card.lanes))
        drawn = [
            (orders.draw(chance, self.cycles + 1 + n, lane, _FAULTS + card.extra_faults), lane)
            for n, lane in enumerate(lanes)
        ]
        # Room that one lane's fault took could be what another's restore has just counted on.
        alone = [each for each in drawn if each[0].fault.kind == orders.ROOM_TAKEN][:1]
        if alone:
            drawn = [(msgspec.structs.replace(alone[0][0], cycle=self.cycles + 1), alone[0][1])]
        cycles = [_cycle(order, lane, crowded=full or bool(alone)) for order, lane in drawn]
        if full:
            card.fill(chance.choice(card.leftovers))
        self._play(cycles)
        self.cycles += len(cycles)
        for cycle in cycles:
            self._count(cycle)

    def _count(self, cycle):
        request, counts = cycle.order.request, self._counts
        group = len(request.pids) > 1 and request.goal is not Goal.SWAP
        counts["request"]["group " * group + request.goal] += 1
        counts["fault"][cycle.fault] += 1
        counts["outcome"][cycle.outcome] += 1
        counts["also"].update({"on a full card": int(cycle.crowded), "queued": int(cycle.queued)})

    def _play(self, cycles, leaving=()):
        problems = {}
        for cycle in cycles:
            _set_step_failure(cycle, _UNKNOWN_ERROR)
        self._follow({cycle.order.cycle: cycle for cycle in cycles}, problems)
        if any(cycle.crowded for cycle in cycles):
            # A restore that a killed worker left behind has to meet the card as it was.
            for job in (job for cycle in cycles for job in cycle.jobs):
                with suppress(CkpttuiError, OSError):  # the check below says what is wrong
                    job.ask_driver()
            self._card.fill(None)
        failed = []
        for cycle in cycles:
            try:
                self._check(cycle, leaving)
                if problem := problems.get(cycle.order.cycle) or problems.get(None):
                    raise Violation(problem)
            except (Violation, CkpttuiError, OSError) as error:
                self._report(cycle, error)
                failed.append(cycle.jobs)
        self._in_each(failed, self._populate)

    def _follow(self, cycles, problems):
        """Starts the requests, and returns once every client and worker has exited."""
        nursery = self._nursery.process
        line = msgspec.json.encode([cycle.order for cycle in cycles.values()]).decode()
        print(line, file=nursery.stdin, flush=True)
        while True:
            number, what, detail = msgspec.json.decode(nursery.stdout.readline())
            cycle = cycles.get(number)
            if what == "over":
                return
            if what in ("hung", "crashed"):
                problems[number] = f"a client or worker {what}. {detail or ''}"
            elif what in ("worker", "struck"):
                setattr(cycle, what, detail)
            elif what in ("ended", "answered"):
                setattr(cycle, what, msgspec.convert(detail, Finished))
            else:
                cycle.notices.append(detail)
                cycle.queued |= what == "queued"
                if what == "queued" and cycle.crowded:
                    self._end_the_wait(cycle)

    def _end_the_wait(self, cycle):
        if cycle.order.cancel:
            with suppress(ProcessLookupError):
                os.kill(cycle.worker, signal.SIGTERM)
        else:
            self._card.fill(None)

    def _check(self, cycle, leaving):
        for job in cycle.jobs:
            job.check_alive()
            job.ask_driver()
        _set_step_failure(cycle, 0)

        def untruth():
            snapshot = self._monitor.snapshot()
            return next(filter(None, (promises.untruth(snapshot, job) for job in cycle.jobs)), None)

        promises.insist(untruth)
        promises.check_outcome(cycle)
        for job in cycle.jobs:
            job.guarded |= job.busy and job.state is State.CHECKPOINTED
            promises.check_job(job)
            if job in leaving:
                job.check_at_the_end()

    def _report(self, cycle, error):
        for job in cycle.jobs:  # a death explains whatever else went wrong
            try:
                job.check_alive()
            except Loss as loss:
                error = loss
        self.losses += isinstance(error, Loss)
        number = cycle.order.cycle if cycle.order.cycle > 0 else self.cycles
        replay = f"{SEED_VARIABLE}={self.seed} {CYCLES_VARIABLE}={number + self._card.lanes}"
        states = (
            f"{x.pid}{' (busy)' * x.busy} {cycle.before[x.pid]} > {x.state}" for x in cycle.jobs
        )
        self.failures.append(
            f"Seed {self.seed}, cycle {number}: {error}\n  replay: {replay}\n"
            f"  order: {msgspec.json.encode(cycle.order).decode()}\n"
            f"  struck: {cycle.struck}; full card: {cycle.crowded}; {', '.join(states)}\n"
            f"  said: {cycle.notices} {cycle.ended or cycle.answered}"
        )
        print(self.failures[-1], flush=True)

    @staticmethod
    def _in_each(lanes, work):
        with ThreadPoolExecutor() as pool:
            list(pool.map(work, lanes))


def _cycle(order, lane, crowded):
    return Cycle(order, lane, {job.pid: job.state for job in lane}, crowded)


def _set_step_failure(cycle, code):
    """Has a stand-in's driver answer a step with this code. 0 takes that back."""
    fault = cycle.order.fault
    for job in cycle.jobs:
        if job.pid == fault.pid:
            job.ask("fail", step=fault.step, code=code)
            steps = job.ask("report")["steps"]
            if code:
                cycle.steps_before = len(steps)
            elif fault.step in steps[cycle.steps_before :]:
                cycle.struck = fault.step
