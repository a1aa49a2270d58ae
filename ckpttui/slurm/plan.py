"""What a hook does next, given Slurm's queue, the node's state and a snapshot. Pure.

A hook takes one step and then reads all three again. So it can take over from one that was killed,
and it notices a job that ends meanwhile.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ckpttui.model import Gpu, Process, ProcessId, Snapshot, State
from ckpttui.room.account import Account, needed
from ckpttui.room.obstacles import no_room
from ckpttui.slurm.jobs import Job, JobState, Queue
from ckpttui.slurm.node_state import Displaced, NodeState
from ckpttui.support.text import size

# A display or a monitoring agent may hold this much of a GPU that still counts as empty.
_SHARE_OF_AN_EMPTY_GPU = 0.1


@dataclass(frozen=True)
class Start:
    """The job may start."""


@dataclass(frozen=True)
class Refuse:
    reason: str


@dataclass(frozen=True)
class Wait:
    reason: str


@dataclass(frozen=True)
class Freeze:
    job: Job
    processes: tuple[ProcessId, ...]


@dataclass(frozen=True)
class Suspend:
    job: Job


@dataclass(frozen=True)
class Resume:
    job: Job


@dataclass(frozen=True)
class Thaw:
    processes: tuple[ProcessId, ...]


@dataclass(frozen=True)
class Keep:
    """It stays away until a later epilog on this node."""


@dataclass(frozen=True)
class Forget:
    """Nothing is left to undo."""


def outranked(job: Job, queue: Queue) -> Refuse | None:
    for other in (each for each in queue.beside(job) if each.tier > job.tier):
        return Refuse(f"Job {other.name}, from a higher partition, has its GPU on {queue.node}")
    return None


def before_start(
    job: Job,
    queue: Queue,
    state: NodeState,
    snapshot: Snapshot,
    failures: Mapping[str, str],
    suspended: Collection[str],
) -> Start | Refuse | Wait | Freeze | Suspend:
    """For a job above the lowest tier, which gets its GPUs to itself.

    `failures` says by id why a job cannot give way. `suspended` has the ids of those that this
    hook has suspended. If one of them runs again, another node is freezing it and will suspend it.
    """
    if refusal := outranked(job, queue):
        return refusal
    for other in (x for x in queue.beside(job) if x.tier == job.tier and x.id in state.started):
        return Refuse(f"Job {other.name}, of the same tier, has its GPU on {queue.node}")
    lower = [each for each in queue.beside(job) if each.tier < job.tier]
    gpus = [gpu for gpu in snapshot.gpus if gpu.index in job.gpus_on(queue.node)]
    for other in lower:
        if other.id in failures:
            return Refuse(f"Job {other.name} cannot give way on {queue.node}: {failures[other.id]}")
        if other.in_prolog:  # a suspend would miss the processes that it has yet to start
            return Wait(f"Job {other.name} is still starting on {queue.node}")
        if not gpus or any(gpu.shares is None or gpu.used_bytes is None for gpu in gpus):
            return Wait(f"NVML does not say what job {other.name} holds on {queue.node}")
    # Every freeze comes first, so that a refusal finds no job suspended in vain.
    for other in lower:
        ours = (each for each in snapshot.processes if each.job == other.id)
        if holding := tuple(each.id for each in ours if _may_hold(each, gpus, snapshot)):
            return Freeze(other, holding)
    for other in (x for x in lower if x.state is JobState.RUNNING and x.id not in suspended):
        return Suspend(other)
    return next(filter(None, (_if_not_empty(gpu, queue, snapshot) for gpu in gpus)), Start())


def _may_hold(process: Process, gpus: list[Gpu], snapshot: Snapshot) -> bool:
    if process.ledger.in_transition:  # NVML leaves a process out while it is being restored
        return any(gpu in gpus for gpu in snapshot.gpus_of(process))
    return any(share.gpu_uuid == gpu.uuid for share in process.shares or () for gpu in gpus)


def _if_not_empty(gpu: Gpu, queue: Queue, snapshot: Snapshot) -> Refuse | Wait | None:
    if (gpu.used_bytes or 0) <= (gpu.total_bytes or 0) * _SHARE_OF_AN_EMPTY_GPU:
        return None
    pids = [share.pid for share in (*(gpu.shares or ()), *gpu.other_shares)]
    # Other users can read the reason, so it quotes no command line.
    held = f"{size(gpu.used_bytes)} of GPU {gpu.index} on {queue.node} is in use"
    held += f", by pid {', '.join(map(str, pids))}" if pids else ""
    jobs = (queue.job(x.job) for pid in pids if (x := snapshot.process(pid)) and x.job)
    passing = not pids or any(job and not job.is_active for job in jobs)
    return Wait(held) if passing else Refuse(held)


def for_return(
    displaced: Displaced, queue: Queue, snapshot: Snapshot
) -> Keep | Wait | Suspend | Resume | Thaw | Forget:
    job = queue.job(displaced.job)
    members = [each for each in snapshot.processes if each.id in displaced.processes]
    pids = {None, *(each.pid for each in displaced.processes)}
    for failure in (each for each in snapshot.read_failures if each.pid in pids):
        return Wait(failure.message)
    if job is None:
        # Slurm has lost track of any process that outlives its job, and that one is thawed too.
        others = (queue.job(each) for each in displaced.give_ways)
        if members and any(other and other.is_active for other in others):
            return Keep()
    elif not job.is_active:
        return Wait("It is ending")
    elif step := _for_suspension(job, displaced, members, queue, snapshot):
        return step
    away = [each for each in members if each.state not in (State.RUNNING, State.FAILED)]
    if ready := tuple(each.id for each in away if _can_take_a_step(each)):
        return Thaw(ready)
    if unsettled := away or [each for each in members if each.ledger.in_transition]:
        return Wait(f"{unsettled[0].pid} is stopped or busy")
    if members and (snapshot.uptime or 0) < displaced.freeze_may_begin_until:
        return Wait("A hook was killed, and its freeze may still begin")
    return Forget()


def _can_take_a_step(process: Process) -> bool:
    return process.is_at_rest and not process.is_stopped


def _for_suspension(
    job: Job, displaced: Displaced, members: list[Process], queue: Queue, snapshot: Snapshot
) -> Keep | Wait | Suspend | Resume | None:
    """`None` if the job runs, and is meant to."""
    nodes = queue.outranked_on(job)
    moving = any(each.ledger.in_transition for each in members)
    if job.state is JobState.RUNNING and (
        displaced.owes_suspend or (nodes and displaced.owes_resume)
    ):
        return Wait("It is being frozen") if moving else Suspend(job)
    if queue.node in nodes:
        return Keep()
    if nodes:
        return Wait(f"It has also given way on {', '.join(sorted(nodes))}")
    if job.state is JobState.RUNNING:
        return None
    if not displaced.owes_resume:
        return Wait(f"This node did not suspend it. To go on, run: scontrol resume {job.name}")
    # Its clock should stand still for as long as it cannot be thawed. A suspended process cannot
    # be asked for its state, so this goes by the ledger.
    frozen = [
        replace(each, state=State.CHECKPOINTED)
        for each in members
        if not (each.shares or each.ledger.in_transition) and each.image.footprint
    ]
    if gpu := Account(snapshot).short_gpu(need := needed(frozen, snapshot)):
        return Wait(no_room(gpu, need[gpu.uuid], snapshot).text)
    return Resume(job)
