"""What Slurm says of the jobs that have shards of a GPU."""

from enum import Enum, auto

from msgspec import Struct

# Stands for the GPUs of a job where Slurm's description of them cannot be read.
ANY_GPU = frozenset(range(256))


class JobState(Enum):
    RUNNING = auto()
    SUSPENDED = auto()
    ENDING = auto()


class Job(Struct, frozen=True):
    id: str  # as in SLURM_JOB_ID
    name: str  # for Slurm's commands, to which one task's id may mean its whole array
    user: str
    tier: int  # its partition's PriorityTier
    state: JobState
    node_list: str  # such as n[1-4]
    gpus: dict[str, frozenset[int]] = {}  # their indexes, by node
    in_prolog: bool = False
    batch: bool = True
    may_requeue: bool = True
    has_comment: bool = False
    changed_at: int | None = None  # its last suspend or resume, in seconds since the epoch

    @property
    def is_active(self) -> bool:
        return self.state is not JobState.ENDING

    @property
    def spans_nodes(self) -> bool:
        return len(self.gpus) > 1

    def gpus_on(self, node: str) -> frozenset[int]:
        return self.gpus.get(node, frozenset())

    def shares_a_gpu(self, other: "Job", node: str) -> bool:
        both_active = self.is_active and other.is_active and self.id != other.id
        return both_active and not self.gpus_on(node).isdisjoint(other.gpus_on(node))


class Queue(Struct, frozen=True):
    """The jobs that concern one node."""

    node: str
    lowest_tier: int  # among the node's partitions
    jobs: tuple[Job, ...]

    def job(self, job_id: str) -> Job | None:
        return next((job for job in self.jobs if job.id == job_id), None)

    def beside(self, job: Job) -> list[Job]:
        """The other jobs on its GPUs of this node."""
        return [other for other in self.jobs if job.shares_a_gpu(other, self.node)]

    def outranked_on(self, job: Job) -> set[str]:
        """The nodes on which a job from a higher partition has one of its GPUs."""
        higher = [other for other in self.jobs if other.tier > job.tier]
        return {node for node in job.gpus for other in higher if job.shares_a_gpu(other, node)}
