"""Four jobs in two trees share a card with room for two, through the real commands.

In each round some jobs get work, and one disturbance happens. Work is a check of the job's data.
"""

import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
from helpers import command
from sharers import asleep

from campaign import SEED_VARIABLE, environment_with_kit, print_counts, seed_wanted
from campaign.invariants import await_no_complaint, require
from campaign.jobs import TIMEOUT, Loss, Tree, Violation
from ckpttui.errors import CkpttuiError
from ckpttui.host import procfs
from ckpttui.model import AWAY, Alarm, State
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records import rosters
from ckpttui.room.obstacles import why_waiting

# Work that can fit runs within this many seconds of its arrival, or of the disturbance's end.
SERVED_WITHIN = 15
_AMPLE_MIB = 1 << 20
_DONE, _REFUSED = 0, 3
_PARK_SHARE = 0.5  # of the commands that can either freeze or park


class SharingCampaign:
    def __init__(
        self, card, disk, eviction, without=None, served_within=SERVED_WITHIN, shorten=None
    ):
        """`disk` is a directory for images, and `eviction` is --park or --no-park.

        `without` names a safeguard of the sharer's. `shorten` takes the jobs' pids and the RAM
        that they may have, as `short_hosts.shorten` does.
        """
        self._terms = ("--turn", "0.3s", "--quiet", "0.1s", eviction)
        self.seed, self.rounds, self.failure = seed_wanted(), 0, None
        self._card, self._disk, self._served_within = card, disk, served_within
        self._program = (
            [sys.executable, "-m", "campaign.safeguards", without] if without else command()
        )
        self._monitor = Monitor(card.host)
        self._trees, self._jobs, self._sharer = [], [], None
        self._work = {}  # for each job that has some: when it came, and when it was done
        self._waits = []
        self.counts = {"disturbance": Counter(), "the sharer": Counter(), "also": Counter()}
        signals = [self._jobs_signalled, self._frozen_job_ended, self._sleeper_ended]
        self._disturbances = [
            self._sharer_killed,
            self._loan,
            self._tree_put_to_sleep,
            self._sharers_workers_killed,
            self._image_sent_to_disk,
            self._job_stopped,
            self._sharer_stopped,
            self._loan_with_a_kill,
            self._frozen_for_a_time,
            self._frozen_and_thawed_by_hand,
            self._ledger_files_removed,
            self._constant_work,
            self._parked_and_then_frozen,
            self._copied_ahead,
            self._sharer_suspended,
            self._swapped_with_a_wait,
            *([self._card_filled_by_an_outsider] if hasattr(card, "outsider") else []),
            *(signals if hasattr(card, "start_small") else []),
            *([self._ram_short, self._ram_short_and_disk_full] if shorten else []),
        ]
        self._shorten, self._set_room = shorten, None

    def run(self, rounds, seconds=math.inf):
        """Stops at the first failure, and prints it with the commands' output."""
        began, disturb = time.monotonic(), self._set_up
        with ExitStack() as self._cleanup:
            self._output = self._cleanup.enter_context(tempfile.NamedTemporaryFile("ab"))
            self._pool = self._cleanup.enter_context(ThreadPoolExecutor(8))
            try:
                self._set_up()
                while self.rounds < rounds and time.monotonic() < began + seconds:
                    disturb = self._next_disturbance()
                    self._round(disturb, random.Random(f"{self.seed}/{self.rounds}"))
                    self.rounds += 1
                disturb = self._check_all_data
                self._check_all_data()
            except (Violation, CkpttuiError, OSError, subprocess.TimeoutExpired) as error:
                self._report(_name_of(disturb), error)
            said = Path(self._output.name).read_text()
            for verb in ("Parked", "Froze", "Thawed"):
                self.counts["the sharer"][verb] = said.count(f" {verb} ")
        waits = sorted(self._waits) or [0]
        print(
            f"Summary of seed {self.seed}, sharing a {self._card.label}: {self.rounds} rounds in "
            f"{time.monotonic() - began:.0f} s, {len(self._waits)} pieces of work, median wait "
            f"{waits[len(waits) // 2]:.1f} s, longest {waits[-1]:.1f} s"
        )
        print_counts(self.counts)

    def _set_up(self):
        for _ in range(2):
            self._trees.append(tree := Tree())
            self._cleanup.callback(tree.close)
            tree.extend(self._pool.map(self._card.start_shared, [tree, tree]))
            self._jobs += tree
            asleep(tree[0])
        self._card.fill(self._card.leftover_when_shared)
        if self._shorten:
            self._set_room = self._shorten([job.pid for job in self._jobs], _AMPLE_MIB)
        self._start_sharer()
        self._await_rest()

    def _check_all_data(self):
        self._give_work(self._jobs)
        self._await_work()

    def _next_disturbance(self):
        """Each comes once in a shuffled list of them all, so that a short run has many kinds."""
        number, place = divmod(self.rounds, len(self._disturbances))
        chance = random.Random(f"{self.seed}/list {number}")
        return chance.sample(self._disturbances, len(self._disturbances))[place]

    def _round(self, disturb, chance):
        self.counts["disturbance"][_name_of(disturb)] += 1
        disturb(chance)
        self._await_work()
        self._await_rest()

    # The disturbances.

    def _sharer_killed(self, chance):
        self._give_work_and_pause(chance)
        self._sharer.kill()
        self._sharer.wait()
        self._start_sharer()

    def _sharer_stopped(self, chance):
        self._give_work_and_pause(chance)
        self._sharer.terminate()
        require(self._sharer.wait(TIMEOUT) == _DONE, "the sharer left a sleeper with no thaw")
        self._start_sharer()

    def _sharers_workers_killed(self, chance):
        self._give_work(self._jobs)
        until = time.monotonic() + 1
        while time.monotonic() < until and not self._is_anybody_moving():
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.1))
        _kill(psutil.Process(self._sharer.pid).children())

    def _ledger_files_removed(self, chance):
        for paths in self._card.host.ledger.index(job.pid for job in self._jobs).values():
            for path in paths:
                Path(path).unlink(missing_ok=True)
        self._give_work_and_pause(chance)

    def _job_stopped(self, chance):
        """The others have room for one at least, so they must be served meanwhile."""
        stopped, *others = chance.sample(self._jobs, len(self._jobs))
        self._give_work(others)
        stopped.signal(signal.SIGSTOP)
        self._await_work()
        self._give_work([stopped])
        stopped.signal(signal.SIGCONT)

    def _sharer_suspended(self, chance):
        self._give_work_and_pause(chance)
        self._sharer.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._sharer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        snapshot = self._monitor.snapshot()
        said = (why_waiting(x, snapshot) or "" for x in snapshot.processes if x.waiting)
        self._sharer.send_signal(signal.SIGCONT)
        require(not any("being made" in x for x in said), "a stopped sharer is said to make room")

    def _swapped_with_a_wait(self, chance):
        """The sharer may take the room that the swap makes, and then has to make more."""
        away = sorted(self._frozen_jobs(), key=self._jobs.index)
        leaving, returning = chance.choice(self._running_jobs()), chance.choice(away or self._jobs)
        swapped = self._run("swap", "--wait", leaving.pid, returning.pid)
        self._give_work({leaving, *self._some_jobs(chance)})
        if swapped:
            require(self._run("thaw", "--wait", leaving.pid), "a thaw that waits was refused")

    def _card_filled_by_an_outsider(self, chance):
        """One job is on the card, and only its reserve leaves room for a checkpoint."""
        self._freeze_all()
        self._give_work([holder := chance.choice(self._jobs)])
        self._await_work()
        await_no_complaint(lambda: not self._seen(holder).helper.reserves and "it has no reserve")
        with self._card.outsider(leave=chance.choice([0, 14 << 20])):
            self._give_work(self._jobs)
            self._await_work()

    def _jobs_signalled(self, chance):
        """Room can be made for each, so no signal may fail a call, whenever it comes."""
        self._give_work(self._jobs)
        for _ in range(12):
            chance.choice(self._jobs).signal(chance.choice([signal.SIGINT, signal.SIGUSR1]))
            time.sleep(chance.uniform(0, 0.05))

    def _frozen_job_ended(self, chance):
        """Nothing wakes one that was frozen by hand, so it has to end without the GPU."""
        with self._small_job_ended(chance):
            self._give_work_and_pause(chance)

    def _sleeper_ended(self, chance):
        """With a call held, it may be in line, in its thaw or just back when the signal comes."""
        with self._small_job_ended(chance, "--wake") as job:
            self._give_work_and_pause(chance)
            if chance.random() < 0.7:
                self._pool.submit(job.child.order, "call", name="cuLaunchKernel")
                time.sleep(chance.uniform(0, 0.1))

    @contextmanager
    def _small_job_ended(self, chance, *how):
        """It is frozen before the block, and gets SIGTERM after it."""
        self._freeze_all()
        with closing(self._card.start_small(chance.choice(self._trees))) as job:
            await_no_complaint(lambda: not self._run("freeze", job.pid, *how) and "it is refused")
            yield job
            job.signal(signal.SIGTERM)
            await_no_complaint(lambda: procfs.is_alive(job.id) and f"{job.pid} does not end")

    def _ram_short(self, chance, disk_mib=None):
        """Even a freeze to disk needs some RAM, so work may have to wait. Nothing may be lost."""
        self._set_room(chance.choice([0, 20, 70]), disk_mib)
        self._give_work(self._jobs)
        time.sleep(chance.uniform(1, 2))
        self._set_room(_AMPLE_MIB)

    def _ram_short_and_disk_full(self, chance):
        self._ram_short(chance, disk_mib=chance.choice([0, 10]))

    def _constant_work(self, chance):
        """Two jobs never pause, and the other two must get a turn all the same."""
        *others, first, second = chance.sample(self._jobs, len(self._jobs))
        self._give_work([first, second])
        self._await_work()
        self._give_work(others)
        waiting = [done for _, done in self._work.values()]

        def keep_working(job):
            while not all(done.done() for done in waiting):
                _work(job)
            return time.monotonic()

        for job in (first, second):
            self._work[job] = None, self._pool.submit(keep_working, job)

    def _tree_put_to_sleep(self, chance):
        """Work for one member brings both back."""
        tree = chance.choice(self._trees)
        self._run(*self._freeze_or_park(chance), "--wake", "--tree", tree.pid)
        self._give_work({chance.choice(tree), *self._some_jobs(chance)})

    def _image_sent_to_disk(self, chance):
        job = chance.choice(self._jobs)
        if self._run("freeze", "--wake", "--disk", self._disk, job.pid):
            require(self._seen(job).image_disk_bytes, f"the image of {job.pid} is not on disk")
        self._give_work_and_pause(chance)

    def _frozen_for_a_time(self, chance):
        job = chance.choice(self._jobs)
        self._run(*self._freeze_or_park(chance), "--for", "0.5s", job.pid)
        self._give_work({job, *self._some_jobs(chance)})

    def _parked_and_then_frozen(self, chance):
        job = chance.choice(self._running_jobs())
        self._run("park", "--wake", job.pid)
        self._run("freeze", "--wake", job.pid, *self._maybe_disk(chance))
        self._give_work({job, *self._some_jobs(chance)})

    def _copied_ahead(self, chance):
        """Its work makes the copy out of date, and the others then need its room."""
        job = chance.choice(self._running_jobs())
        self._run("prepare", "--park", job.pid)
        self._give_work([job])
        self._await_work()
        self._give_work(set(self._jobs) - {job})

    def _frozen_and_thawed_by_hand(self, chance):
        job = chance.choice(self._jobs)
        frozen = self._run(*self._freeze_or_park(chance), job.pid)
        self._give_work({job, *self._some_jobs(chance)})
        time.sleep(0.5)
        if frozen:
            require(job in self._frozen_jobs(), f"{job.pid} was frozen by hand, and has woken")
            require(self._run("thaw", "--wait", job.pid), "a thaw that waits was refused")

    def _loan_with_a_kill(self, chance):
        self._loan(chance, kill=chance.choice(("lend", "worker")))

    def _loan(self, chance, kill=None):
        """The borrower says its pid, and runs until its input closes."""
        tree, borrower = chance.choice(self._trees), ("sh", "-c", "echo $$; exec cat")
        how = ["--park"] if chance.random() < _PARK_SHARE else self._maybe_disk(chance)
        line = command("lend", "--tree", tree.pid, *how, "--", *borrower)
        lend = self._start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with lend.stdin, lend.stdout:
            if not (borrower_pid := lend.stdout.readline()):
                self._check_exit(lend)
                return
            frozen = self._frozen_jobs()
            require(frozen >= set(tree), "the borrower runs, but not every lent job is frozen")
            self._give_work({chance.choice(tree), *self._some_jobs(chance)})
            if kill == "lend":
                lend.kill()
            elif kill:
                children = psutil.Process(lend.pid).children()
                _kill(child for child in children if child.pid != int(borrower_pid))
            time.sleep(chance.uniform(0.5, 1))
            require(self._frozen_jobs() >= frozen, "a job was thawed into a loan")
        code = lend.wait(self._served_within)
        require(kill == "lend" or code == _DONE, f"lend exited with {code}")

    # Work, and the checks.

    def _freeze_all(self):
        """One at a time, since there may be room for a checkpoint only in another's reserve."""

        def complaint():
            present = [job.pid for job in self._jobs if self._seen(job).shares]
            refused = [pid for pid in present if not self._run("freeze", "--wake", pid)]
            return refused and f"{refused} cannot be frozen"

        await_no_complaint(complaint)

    def _seen(self, job):
        return self._monitor.snapshot().process(job.pid)

    def _some_jobs(self, chance):
        return chance.sample(self._jobs, chance.randint(2, len(self._jobs)))

    def _running_jobs(self):
        """All of them, if none runs."""
        frozen = self._frozen_jobs()
        return [job for job in self._jobs if job not in frozen] or self._jobs

    def _freeze_or_park(self, chance):
        return ["park"] if chance.random() < _PARK_SHARE else ["freeze", *self._maybe_disk(chance)]

    def _maybe_disk(self, chance):
        if chance.random() < 0.7:
            return ()
        self.counts["also"]["with --disk"] += 1
        return "--disk", self._disk

    def _give_work(self, jobs):
        for job in sorted(jobs, key=self._jobs.index):
            self._work[job] = time.monotonic(), self._pool.submit(_work, job)

    def _give_work_and_pause(self, chance):
        self._give_work(self._some_jobs(chance))
        time.sleep(chance.uniform(0, 0.5))

    def _await_work(self):
        """Call it once nothing but the other jobs stands in the way of the work."""
        since = time.monotonic()
        while self._work:
            job, (came, done) = next(iter(self._work.items()))
            while not done.done():
                late = time.monotonic() > since + self._served_within
                require(not late, f"{job.pid} has work and can fit, but did not run in time")
                time.sleep(0.01)
            ended = done.result()
            if came:
                self._waits.append(max(0, ended - since))
            del self._work[job]

    def _await_rest(self):
        """Until each job runs, or would wake if it had work."""

        def complaint():
            require(self._sharer.poll() is None, "the sharer has exited")
            snapshot = self._monitor.snapshot()
            return next(filter(None, (self._unrest(job, snapshot) for job in self._jobs)), None)

        await_no_complaint(complaint)

    def _unrest(self, job, snapshot):
        job.check_alive()
        if not (seen := snapshot.process(job.pid)):
            return f"the monitor does not show {job.pid}"
        if seen.alarm is Alarm.STRANDED:
            raise Loss(f"{job.pid} is stranded")
        if not seen.sharing or seen.sharing.sharer.pid != self._sharer.pid:
            return f"the sharer does not have {job.pid}"
        if seen.ledger.in_transition or seen.ledger.pending or seen.ledger.loans or seen.alarm:
            return f"{job.pid} never came to rest: {seen.alarm or seen.ledger}"
        if seen.state is State.RUNNING:
            return None if seen.helper.guarded else f"{job.pid} is shared, but not guarded"
        rule = seen.ledger.wake
        if not (seen.is_asleep and rule.seconds is None):
            return f"{job.pid} is {seen.state}, and its wake rule is {rule}"
        return None

    def _frozen_jobs(self):
        """Parked ones count too."""
        for job in self._jobs:
            job.ask_driver()
        return {job for job in self._jobs if job.state in AWAY}

    def _is_anybody_moving(self):
        records = self._card.host.ledger.records_of(job.pid for job in self._jobs)
        return any(record.runner for record in records.values())

    # The commands.

    def _start(self, line, **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._output} | streams
        process = subprocess.Popen(
            line, stderr=self._output, env=environment_with_kit(), start_new_session=True, **streams
        )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def _start_sharer(self):
        launchers = (str(tree.pid) for tree in self._trees)
        self._sharer = self._start([*self._program, "share", "--tree", *launchers, *self._terms])

        def complaint():
            live = rosters.live(self._card.host.ledger.store)
            started = any(each.content.sharer.pid == self._sharer.pid for each in live)
            return not started and "the sharer did not start"

        await_no_complaint(complaint)

    def _run(self, *arguments):
        """Returns whether it was done. It may be refused, as when the sharer is moving the job."""
        return self._check_exit(self._start(command(*arguments)))

    def _check_exit(self, process):
        code = process.wait(TIMEOUT)
        require(code in (_DONE, _REFUSED), f"a command exited with {code}")
        self.counts["also"]["refused commands"] += code == _REFUSED
        return code == _DONE

    def _report(self, disturbance, error):
        dead = [job.pid for job in self._jobs if not procfs.is_alive(job.id)]
        self.failure = f"{dead} died" if dead else str(error)
        print(f"Round {self.rounds + 1} ({disturbance}): {self.failure}")
        print(f"  replay: {SEED_VARIABLE}={self.seed}")
        for seen in self._monitor.snapshot().processes:
            print(f"  {seen.pid} {seen.state}, waiting: {seen.waiting}, holds {seen.gpu_bytes}")
            print(f"    {seen.helper.parking}\n    {seen.ledger}")
        print(*Path(self._output.name).read_text().splitlines()[-40:], sep="\n", flush=True)


def _work(job):
    """Returns when it was done. It blocks for as long as the job is frozen."""
    if job.child.order("verify") is not True:
        raise Loss(f"{job.pid} has wrong data")
    job.change_data()
    return time.monotonic()


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _name_of(disturbance):
    return disturbance.__name__.strip("_").replace("_", " ")
