"""Empties a job's GPUs before it starts, or else takes the job off the node.

Slurm drains a node whose prolog fails. So this fails only if Slurm's own commands do, which leaves
no other way to hold the job back.
"""

import time
from contextlib import suppress

from msgspec.structs import replace

from ckpttui.host import clock
from ckpttui.journal.database import Locations
from ckpttui.model import Snapshot
from ckpttui.model.events import Outcome, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records.host import Host
from ckpttui.slurm import commands, epilog, give_ways, node_state, plan, site, transitions
from ckpttui.slurm.commands import CommandFailed
from ckpttui.slurm.jobs import Job, JobState, Queue
from ckpttui.slurm.node_state import LockedState
from ckpttui.support import log

_PAUSE, _PAUSE_AFTER_FAILED_COMMAND = 0.3, 2.0
_LONGEST_WAIT = 60.0  # for an obstacle that should pass, such as a job that is ending
_LONGEST_WAIT_FOR_SLURM = 300.0
_LONGEST_WAIT_TO_FREEZE = 20.0  # for a process that is stopped or busy
_WORKER_START = 20.0
_MOST_TRIES = 8  # freezes and failed suspends of one job


class Prolog:
    def __init__(self, job_id: str, node: str, host: Host, freeze: Request) -> None:
        """`freeze` has the options of every transition, and names no process."""
        self._job_id, self._node, self._freeze_options = job_id, node, freeze
        self._store, self._monitor = host.ledger.store, Monitor(host, freeze.route)
        self._journal = Locations.on(host)
        self._failures: dict[str, str] = {}
        self._suspended: set[str] = set()
        self._tries: dict[str, int] = {}
        self._waiting_since: float | None = None
        self._refusal: str | None = None

    def run(self) -> None:
        failing_since = None
        while True:
            try:
                if self._take_step():
                    return
                failing_since = None
            except CommandFailed as error:
                failing_since = failing_since or time.monotonic()
                if time.monotonic() > failing_since + _LONGEST_WAIT_FOR_SLURM:
                    raise
                log.write(f"slurm: The prolog of job {self._job_id} will try again: {error}")
                time.sleep(_PAUSE_AFTER_FAILED_COMMAND)
            except Exception as error:
                if self._refusal:
                    raise
                self._refusal = log.explain(error)

    def _take_step(self) -> bool:
        """Returns whether the prolog is over."""
        queue = commands.read_queue(self._node)
        job = queue.job(self._job_id)
        if not (job and job.is_active):  # it asked for no shards, or was cancelled
            epilog.start_returner(self._store, self._freeze_options)
            return True
        if self._refusal:
            how = commands.take_off_node(job, self._refusal)
            log.write(f"slurm: Job {job.name} was {how}. {self._refusal}")
            return True  # Slurm now runs the epilog, which gives back whatever was taken
        if job.tier > queue.lowest_tier:
            with node_state.locked(self._store, self._node) as state:
                step = self._make_room(state)
        else:
            step = plan.outranked(job, queue) or plan.Start()
        if isinstance(step, plan.Wait):
            self._wait(step.reason)
        elif isinstance(step, plan.Refuse):
            self._refusal = step.reason
        return isinstance(step, plan.Start)

    def _wait(self, reason: str) -> None:
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() > self._waiting_since + _LONGEST_WAIT:
            self._refusal = reason
        time.sleep(_PAUSE)

    def _make_room(self, state: LockedState) -> plan.Start | plan.Refuse | plan.Wait | None:
        """Freezes and suspends for as long as the plan says so. `None` if the job has ended."""
        while True:
            queue = commands.read_queue(self._node)
            if not ((job := queue.job(self._job_id)) and job.is_active):
                return None
            snapshot = self._monitor.snapshot()
            step = plan.before_start(
                job, queue, state.now, snapshot, self._failures, self._suspended
            )
            if isinstance(step, plan.Freeze):
                self._freeze(step, job, state)
            elif isinstance(step, plan.Suspend):
                self._suspend(step.job, state)
            else:
                if isinstance(step, plan.Start):
                    self._record_start(job, queue, snapshot, state)
                return step

    def _freeze(self, step: plan.Freeze, urgent: Job, state: LockedState) -> None:
        job = step.job
        if site.kills_by_polled_memory(commands.read_settings()):
            self._failures[job.id] = "Slurm's OverMemoryKill could kill it for its image"
            return
        earlier = state.job(job.id)
        state.update_job(
            job.id,
            processes=tuple(dict.fromkeys((*earlier.processes, *step.processes))),
            freeze_may_begin_until=clock.uptime() + _WORKER_START + _LONGEST_WAIT_TO_FREEZE,
        )
        self._suspended.discard(job.id)
        request = replace(
            self._freeze_options.for_exactly(step.processes),
            note=f"job {job.name} gave way to job {urgent.name}",
            wait=True,
            wait_timeout=_LONGEST_WAIT_TO_FREEZE,
        )
        finished = transitions.perform(request, lambda: self._keep_running(job.id, state))
        state.update_job(job.id, freeze_may_begin_until=earlier.freeze_may_begin_until)
        assert finished
        self._waiting_since = None
        if finished.outcome is Outcome.DONE:
            self._count_try(job, "it keeps taking GPU memory", final=False)
        else:
            now = commands.read_queue(self._node).job(job.id)
            # A suspend by another node can make a freeze fail that would succeed otherwise.
            interrupted = now is not None and now.changed_at != job.changed_at
            self._count_try(job, finished.error or "its freeze failed", not interrupted)

    def _keep_running(self, job_id: str, state: LockedState) -> bool:
        """A suspended process cannot be frozen, so its job runs for as long as the freeze takes."""
        with suppress(CommandFailed):  # this is called again while the process is stopped
            job = commands.read_queue(self._node).job(job_id)
            if job and job.state is JobState.SUSPENDED:
                # No node can tell who suspended a job that spans nodes. It must not be left so.
                ours = job.spans_nodes or state.now.displaced[job_id].owes_resume
                state.update_job(job_id, owes_resume=ours, owes_suspend=not ours)
                commands.resume(job)
        return True

    def _suspend(self, job: Job, state: LockedState) -> None:
        earlier = state.job(job.id)
        state.update_job(job.id, owes_resume=not earlier.owes_suspend)
        try:
            commands.suspend(job)
        except CommandFailed as error:  # it may have ended, or another node may have been quicker
            self._count_try(job, str(error), final=False)
        else:
            state.update_job(job.id, owes_suspend=False)
            self._suspended.add(job.id)

    def _count_try(self, job: Job, reason: str, final: bool) -> None:
        self._tries[job.id] = self._tries.get(job.id, 0) + 1
        if final or self._tries[job.id] >= _MOST_TRIES:
            self._failures[job.id] = reason

    def _record_start(self, job: Job, queue: Queue, snapshot: Snapshot, state: LockedState) -> None:
        active = (each.id for each in queue.jobs if each.is_active and each.id in state.now.started)
        state.update(started=tuple(dict.fromkeys((*active, job.id))))
        give_ways.record_start(self._journal, state, job, queue, snapshot)
