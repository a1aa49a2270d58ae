"""Gives GPUs back to the jobs that gave way, in a process that outlives the hook.

That process, the returner, exits once every job is back or waits for a later epilog on this node.
It stays for as long as a job waits for anything else: for room, for Slurm, or for another node.
"""

import os
import subprocess
import sys
import time
from collections import Counter

import msgspec
from msgspec.structs import replace

from ckpttui.errors import CkpttuiError
from ckpttui.host import procfs
from ckpttui.host.system import OWN_PROCESS_NAME, name_this_thread
from ckpttui.journal.database import Locations
from ckpttui.model import ProcessId
from ckpttui.model.events import Outcome, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import open_host
from ckpttui.records.host import Host
from ckpttui.records.store import Store
from ckpttui.slurm import commands, give_ways, node_state, plan, transitions
from ckpttui.slurm.node_state import Displaced, LockedState
from ckpttui.support import log
from ckpttui.support.spawn import python_module

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 15.0
_MOST_FAILED_THAWS = 3


def start_returner(store: Store, freeze: Request) -> list[str]:
    """Returns the ids of the jobs that are away. With none, it starts nothing."""
    away: list[str] = []
    for state in (each.content for each in node_state.read_all(store) if each.content.displaced):
        away += state.displaced
        # Slurm waits for a hook's output to close, and then kills its process group.
        with open(log.open_for_output(), "wb") as errors:
            subprocess.Popen(
                python_module(__name__, state.node, msgspec.json.encode(freeze).decode()),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
    return away


class Returner:
    def __init__(self, node: str, host: Host, freeze: Request) -> None:
        self._node, self._freeze_options = node, freeze
        self._store, self._monitor = host.ledger.store, Monitor(host, freeze.route)
        self._journal = Locations.on(host)
        self._own_id = procfs.identify(os.getpid())
        self._has_begun = False
        self._pause = _SHORTEST_PAUSE
        self._processes: list[ProcessId] = []
        self._failed_thaws: Counter[ProcessId] = Counter()
        self._logged: dict[str, str] = {}

    def run(self) -> None:
        while True:
            try:
                with node_state.locked(self._store, self._node) as state:
                    if not self._has_begun:
                        state.update(returner=self._own_id)
                        self._has_begun = True
                    if state.now.returner != self._own_id or self._take_steps(state):
                        return
            except (CkpttuiError, OSError) as error:  # the jobs depend on our going on
                self._log_once("", f"Giving GPUs back will be tried again: {error}")
            self._sleep()

    def _take_steps(self, state: LockedState) -> bool:
        """One for each job. Returns whether nothing is left for this process to do."""
        over = True
        self._processes = [x for each in state.now.displaced.values() for x in each.processes]
        for displaced in state.now.displaced.values():
            queue = commands.read_queue(self._node, other_nodes=True)
            step = plan.for_return(displaced, queue, self._monitor.snapshot())
            over &= isinstance(step, plan.Keep | plan.Forget)
            if isinstance(step, plan.Wait):
                self._log_once(displaced.job, f"Job {displaced.job} waits. {step.reason}")
            elif isinstance(step, plan.Suspend):
                commands.suspend(step.job)
                state.update_job(displaced.job, owes_suspend=False)
            elif isinstance(step, plan.Resume):
                commands.resume(step.job)
                self._pause = _SHORTEST_PAUSE
            elif isinstance(step, plan.Thaw):
                self._thaw(displaced, step.processes, state)
            elif isinstance(step, plan.Forget):
                give_ways.record_end(self._journal, state, displaced.job)
                state.forget_job(displaced.job)
        return over

    def _thaw(self, displaced: Displaced, ids: tuple[ProcessId, ...], state: LockedState) -> None:
        job = displaced.job
        state.update_job(job, owes_resume=False)
        # A queued thaw could take the GPU from under the next urgent job, so this one never waits.
        request = replace(self._freeze_options.thaw_of(ids, f"job {job} goes on"), wait=False)
        # If another node suspends the job meanwhile, this node's lock must not stay held.
        finished = transitions.perform(request, keep_waiting=lambda: False)
        if finished is None:
            return
        if finished.outcome is Outcome.DONE:
            self._pause = _SHORTEST_PAUSE
            give_ways.record_end(self._journal, state, job)
            log.write(f"slurm: Job {job} has its GPU back on {self._node}")
            return
        self._log_once(job, f"Job {job} is not thawed yet. {finished.error}")
        if finished.outcome is Outcome.FAILED:
            self._failed_thaws.update(ids)
            if hopeless := [x for x in ids if self._failed_thaws[x] >= _MOST_FAILED_THAWS]:
                left = tuple(each for each in displaced.processes if each not in hopeless)
                state.update_job(job, processes=left)
                pids = " ".join(str(each.pid) for each in hopeless)
                log.write(f"slurm: Gave up on thawing job {job}. Run: ckpttui thaw {pids}")

    def _sleep(self) -> None:
        """Each sleep is longer than the last, to spare Slurm. A suspend or a resume ends it."""
        until = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        before = list(map(transitions.is_stopped, self._processes))
        while time.monotonic() < until:
            time.sleep(_SHORTEST_PAUSE)
            if list(map(transitions.is_stopped, self._processes)) != before:
                self._pause = _SHORTEST_PAUSE
                return

    def _log_once(self, topic: str, line: str) -> None:
        if self._logged.get(topic) != line:
            self._logged[topic] = line
            log.write(f"slurm: {line}")


if __name__ == "__main__":
    name_this_thread(OWN_PROCESS_NAME)
    Returner(sys.argv[1], open_host(), msgspec.json.decode(sys.argv[2], type=Request)).run()
    os._exit(0)
