"""Runs the campaign in rounds. In each, several trees of jobs get one request each, all at once.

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

from campaign import (
    CYCLES_VARIABLE,
    SEED_VARIABLE,
    environment_with_kit,
    invariants,
    orders,
    print_counts,
    seed_wanted,
)
from campaign.invariants import Cycle
from campaign.jobs import Loss, Tree, Violation
from ckpttui.control.checks import parking
from ckpttui.errors import CkpttuiError
from ckpttui.model import AWAY, Goal, State
from ckpttui.model.events import Finished, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.workloads.child import Child

_BUSY_IN_A_TREE = (True, False)
_FAULTS = (orders.NO_FAULT, orders.KILLED_CLIENT, *[orders.KILLED_WORKER, orders.FAILING_CALLS] * 2)
_FULL_SHARE = 0.25
# A new job has no helper yet, so that faults also strike while it is being attached.
_ROUNDS_PER_NEW_JOB = 25
_PROGRESS_INTERVAL = 30
_UNKNOWN_ERROR = 999


class Campaign:
    def __init__(self, card, disk, without=None):
        """`disk` is a directory for images. `without` names a safeguard of the workers'."""
        self.seed, self._disk = seed_wanted(), str(disk)
        self.cycles, self.failures, self.losses = 0, [], 0
        self._card, self._monitor = card, Monitor(card.host)
        self.counts = {x: Counter() for x in ("request", "fault", "outcome", "moved", "also")}
        self._trees = [Tree() for _ in range(card.trees)]
        self._began = time.monotonic()
        self._forker = Child(
            [sys.executable, "-m", "campaign.client_forker"],
            {"without": without},
            environment_with_kit(),
        )

    def run(self, cycles, most_failures=math.inf, seconds=math.inf):
        """After a failure it goes on with new jobs. Prints each failure, progress and a summary."""
        try:
            self._in_parallel(self._trees, self._populate)
            rounds, reported_at = 0, self._began
            while self.cycles < cycles and time.monotonic() < self._began + seconds:
                rounds += 1
                chance = random.Random(f"{self.seed}/{rounds}")
                self._random_round(chance, cycles - self.cycles)
                if len(self.failures) >= most_failures:
                    return
                if rounds % _ROUNDS_PER_NEW_JOB == 0:
                    self._renew(chance.choice(self._trees), chance.randrange(len(_BUSY_IN_A_TREE)))
                if time.monotonic() > reported_at + _PROGRESS_INTERVAL:
                    reported_at = time.monotonic()
                    print(self._progress(), flush=True)
            self._thaw_and_check([(tree, tree[:]) for tree in self._trees])
        finally:
            self._forker.close()
            for tree in self._trees:
                tree.close()
            print(f"Summary of seed {self.seed} on a {self._card.label}: {self._progress()}")
            print_counts(self.counts)

    def _progress(self):
        seconds = time.monotonic() - self._began
        failures = f"{len(self.failures)} failures, of which {self.losses} lost a process"
        return f"{self.cycles} cycles in {seconds:.0f} s, {failures}"

    def _populate(self, tree):
        tree.end_jobs()
        for busy in _BUSY_IN_A_TREE:
            tree.append(self._card.start(tree, busy))

    def _renew(self, tree, place):
        old = tree[place]
        self._thaw_and_check([(tree, [old])])
        if old in tree:
            old.close()
            tree[place] = self._card.start(tree, old.busy)

    def _thaw_and_check(self, leavers):
        """No job leaves the campaign with its data unchecked. These thaws count as no cycle."""
        cycles = []
        for number, (tree, jobs) in enumerate(leavers):
            thaw = Request(Goal.THAW, tuple(job.pid for job in jobs))
            cycles.append(_cycle(orders.Order(-1 - number, thaw, thaw.pids), tree, crowded=False))
        self._run_cycles(cycles, leaving=[job for _, jobs in leavers for job in jobs])

    def _random_round(self, chance, most):
        card, full = self._card, chance.random() < _FULL_SHARE
        trees = chance.sample(self._trees, min(most, card.trees_when_full if full else card.trees))
        faults = _FAULTS + card.extra_faults
        drawn = [
            (orders.draw(chance, self.cycles + 1 + n, tree, faults, self._disk), tree)
            for n, tree in enumerate(trees)
        ]
        # Room that one tree's fault took could be what another's restore has just counted on.
        alone = [each for each in drawn if each[0].fault.kind == orders.ROOM_TAKEN][:1]
        if alone:
            drawn = [(msgspec.structs.replace(alone[0][0], cycle=self.cycles + 1), alone[0][1])]
        cycles = [_cycle(order, tree, crowded=full or bool(alone)) for order, tree in drawn]
        if full:
            card.fill(chance.choice(card.leftovers))
        self._run_cycles(cycles)
        self.cycles += len(cycles)
        for cycle in cycles:
            self._count(cycle)

    def _count(self, cycle):
        request, counts = cycle.order.request, self.counts
        group = len(cycle.order.members) > 1 and request.goal is not Goal.SWAP
        counts["request"]["group " * group + request.goal + " --park" * request.park] += 1
        counts["fault"][cycle.fault] += 1
        counts["outcome"][cycle.outcome] += 1
        changes = ((cycle.before.get(job.pid), job.state) for job in cycle.jobs)
        counts["moved"].update(f"{old} > {new}" for old, new in changes if old and old is not new)
        also = {
            "on a full card": cycle.crowded,
            "queued": cycle.queued,
            "with --tree": request.tree,
            "with --disk": request.disk,
        }
        counts["also"].update(name for name, holds in also.items() if holds)

    def _run_cycles(self, cycles, leaving=()):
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
        self._in_parallel(failed, self._populate)

    def _follow(self, cycles, problems):
        """Starts the requests, and returns once every client and worker has exited."""
        forker = self._forker.process
        line = msgspec.json.encode([cycle.order for cycle in cycles.values()]).decode()
        print(line, file=forker.stdin, flush=True)
        while True:
            number, what, detail = msgspec.json.decode(forker.stdout.readline())
            cycle = cycles.get(number)
            if what == "over":
                return
            if what in ("hung", "crashed"):
                problems[number] = f"a client or worker {what}. {detail or ''}"
            elif what in ("worker", "injected"):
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

        def monitor_error():
            snapshot = self._monitor.snapshot()
            for job in cycle.jobs:
                seen = job.has_large_allocation and snapshot.process(job.pid)
                job.can_be_parked = bool(seen) and not parking.obstacle(seen, snapshot)
            return next(
                filter(None, (invariants.monitor_error(snapshot, job) for job in cycle.jobs)), None
            )

        invariants.await_no_complaint(monitor_error)
        invariants.check_outcome(cycle)
        for job in cycle.jobs:
            job.guarded |= job.busy and job.state in AWAY
            invariants.check_job(job)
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
        replay = f"{SEED_VARIABLE}={self.seed} {CYCLES_VARIABLE}={number + self._card.trees}"
        states = (
            f"{x.pid}{' (busy)' if x.busy else ''} {cycle.before[x.pid]} > {x.state}"
            for x in cycle.jobs
        )
        self.failures.append(
            f"Seed {self.seed}, cycle {number}: {error}\n  replay: {replay}\n"
            f"  order: {msgspec.json.encode(cycle.order).decode()}\n"
            f"  injected: {cycle.injected}; full card: {cycle.crowded}; {', '.join(states)}\n"
            f"  said: {cycle.notices} {cycle.ended or cycle.answered}"
        )
        print(self.failures[-1], flush=True)

    @staticmethod
    def _in_parallel(trees, work):
        with ThreadPoolExecutor() as pool:
            list(pool.map(work, trees))


def _cycle(order, tree, crowded):
    parkable = {job.pid for job in tree if job.can_be_parked and job.state is State.RUNNING}
    return Cycle(order, tree, {job.pid: job.state for job in tree}, crowded, parkable)


def _set_step_failure(cycle, code):
    """Has a stand-in's driver answer a step with this code, or fail a call. 0 takes that back."""
    fault = cycle.order.fault
    for job in cycle.jobs:
        if job.pid == fault.pid and fault.call:
            if not code and job.ask("report")["failing"][fault.call] < 0:
                cycle.injected = fault.call
            job.ask("fail", call=fault.call, after=fault.calls if code else -1)
        elif job.pid == fault.pid:
            job.ask("fail", step=fault.step, code=code)
            steps = job.ask("report")["steps"]
            if code:
                cycle.steps_before = len(steps)
            elif fault.step in steps[cycle.steps_before :]:
                cycle.injected = fault.step
