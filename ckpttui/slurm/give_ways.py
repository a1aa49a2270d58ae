"""Records which job gave way to which, and for how long, in the journal."""

import time
from collections.abc import Collection

from msgspec.structs import replace

from ckpttui.errors import BadFile
from ckpttui.journal import extracts
from ckpttui.journal.database import Locations
from ckpttui.journal.writer import Writer
from ckpttui.model import Snapshot
from ckpttui.model.usage import GiveWay
from ckpttui.slurm.jobs import Job, Queue
from ckpttui.slurm.node_state import LockedState
from ckpttui.support import log


def record_start(
    journal: Locations, state: LockedState, urgent: Job, queue: Queue, snapshot: Snapshot
) -> None:
    """For each job that has given way to `urgent`, which is about to start."""
    active = {each.id for each in queue.jobs if each.is_active}
    gpus = {gpu.uuid for gpu in snapshot.gpus if gpu.index in urgent.gpus_on(queue.node)}
    for job in (each for each in queue.beside(urgent) if each.tier < urgent.tier):
        # If one urgent job follows another at once, the time from here on is the later one's.
        record_end(journal, state, job.id, except_for=active)
        displaced = state.job(job.id)
        if urgent.id in displaced.give_ways:
            continue
        frozen = (each for each in snapshot.processes if each.id in displaced.processes)
        shares = (x for each in frozen for x in each.image.footprint if x.gpu_uuid in gpus)
        freed = sum(share.bytes or 0 for share in shares)
        event = GiveWay(time.time(), job.user, job.name, urgent.user, urgent.name, freed)
        state.update_job(job.id, give_ways=displaced.give_ways | {urgent.id: event})
        log.write(f"slurm: Job {job.name} gave way to job {urgent.name} on {queue.node}")
        _write(journal, event)


def record_end(
    journal: Locations, state: LockedState, job_id: str, except_for: Collection[str] = ()
) -> None:
    """The job no longer gives way, other than to the jobs whose ids are in `except_for`."""
    if not (displaced := state.now.displaced.get(job_id)):
        return
    remaining = {}
    for urgent_id, event in displaced.give_ways.items():
        if urgent_id in except_for:
            remaining[urgent_id] = event
        else:
            _write(journal, replace(event, seconds=max(time.time() - event.at, 0.0)))
    state.update_job(job_id, give_ways=remaining)


def _write(journal: Locations, event: GiveWay) -> None:
    try:
        Writer(journal).add_give_way(event)
        extracts.update(journal, (event.user, event.to_user), time.time())
    except BadFile as error:  # no job should be refused or kept waiting over a report
        log.write(f"slurm: `ckpttui usage` may lack job {event.job}. {error}")
