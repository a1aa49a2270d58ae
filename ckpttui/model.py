"""What a host looks like at one moment. No I/O. `None` always means unknown."""

from __future__ import annotations

from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from ckpttui.text import clip, figure


class State(StrEnum):
    """The driver's states, in the order of their codes."""

    RUNNING = "running"
    LOCKED = "locked"
    CHECKPOINTED = "checkpointed"
    FAILED = "failed"
    # Newer drivers stop in these while another program copies the process's memory itself.
    CHECKPOINTING = "checkpointing"
    RESTORING = "restoring"


LADDER = (State.RUNNING, State.LOCKED, State.CHECKPOINTED)


class Step(StrEnum):
    """The driver's steps, in the order of their codes, which is also the order a group takes."""

    LOCK = "lock"
    CHECKPOINT = "checkpoint"
    RESTORE = "restore"
    UNLOCK = "unlock"

    @property
    def before(self) -> State:
        return _EDGES[self][0]

    @property
    def after(self) -> State:
        return _EDGES[self][1]

    @property
    def moves_bytes(self) -> bool:
        return self in (Step.CHECKPOINT, Step.RESTORE)

    @property
    def pauses(self) -> bool:
        return self in (Step.LOCK, Step.CHECKPOINT)


_EDGES = {
    Step.LOCK: (State.RUNNING, State.LOCKED),
    Step.CHECKPOINT: (State.LOCKED, State.CHECKPOINTED),
    Step.RESTORE: (State.CHECKPOINTED, State.LOCKED),
    Step.UNLOCK: (State.LOCKED, State.RUNNING),
}


class Goal(StrEnum):
    """What an operator can ask for."""

    FREEZE = "freeze"
    THAW = "thaw"
    SWAP = "swap"
    LOCK = "lock"
    CHECKPOINT = "checkpoint"
    RESTORE = "restore"
    UNLOCK = "unlock"
    PREPARE = "prepare"
    RELEASE = "release"

    @property
    def step(self) -> Step | None:
        return Step.__members__.get(self.name)


class Route(StrEnum):
    """The way to the driver."""

    AUTO = "auto"
    PIPES = "pipes"
    API = "api"


class Alarm(StrEnum):
    LEFT_LOCKED = "left locked"
    STRANDED = "stranded"


class ProcessId(Struct, frozen=True):
    """A pid is reused; a pid with its start time, in clock ticks since boot, is not."""

    pid: int
    started: int


class ServiceThread(Struct, frozen=True):
    tid: int
    name: str
    busy: bool = False
    stopped: bool = False
    wait_channel: str | None = None


class Target(Struct, frozen=True):
    """All that it takes to talk to one process."""

    id: ProcessId
    service: ServiceThread


class Share(Struct, frozen=True):
    """The memory that one process holds on one GPU."""

    pid: int
    gpu_uuid: str
    bytes: int | None


class Chip(Struct, frozen=True):
    """What NVML tells of a GPU's silicon."""

    pci_device_id: int | None = None
    architecture: int | None = None
    compute_capability: tuple[int, int] | None = None


class Gpu(Struct, frozen=True):
    index: int
    uuid: str
    name: str
    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    utilization: int | None = None
    link_generation: int | None = None
    link_width: int | None = None
    best_link: tuple[int, int] | None = None  # the card's own generation and width
    bus_id: str | None = None
    persistent: bool | None = None
    mig: bool | None = None
    shares: tuple[Share, ...] | None = None
    mps_pids: tuple[int, ...] = ()
    problem: str | None = None
    other_shares: tuple[Share, ...] = ()  # of graphics programs and MPS clients
    unified: bool = False  # it has no memory of its own, and uses the host's
    chip: Chip = Chip()
    minor: int | None = None  # the N of /dev/nvidiaN
    # Only for the screen.
    celsius: int | None = None
    watts: float | None = None
    to_host_rate: float | None = None
    to_gpu_rate: float | None = None

    @property
    def identified(self) -> bool:
        """Whether `uuid` is its own, and not a placeholder for one that NVML did not give."""
        return self.uuid.startswith("GPU-")

    @property
    def unlisted_bytes(self) -> int:
        """Memory in use for which NVML names no process."""
        listed = sum(share.bytes or 0 for share in (*(self.shares or ()), *self.other_shares))
        return max(0, (self.used_bytes or 0) - listed)

    @property
    def link(self) -> str:
        return f"PCIe {figure(self.link_generation)} x{figure(self.link_width)}"

    @property
    def link_bytes_per_second(self) -> float | None:
        """The link's signalling rate in one direction, before packet overhead."""
        if not self.link_generation or not self.link_width:
            return None
        if self.link_generation < 3:
            return 250e6 * self.link_generation * self.link_width
        return 1e9 * 128 / 130 * (1 << (self.link_generation - 3)) * self.link_width


class Work(Struct, frozen=True):
    """What a service thread has done so far. Queries barely move it; a transfer does."""

    cpu_ticks: int
    page_faults: int

    def transferred_since(self, earlier: Work) -> bool:
        # Hours of polling add up to some CPU time too, but touch no new memory. The
        # smallest real cycle, boosted with a kept image, made 33 faults.
        worked = self.cpu_ticks - earlier.cpu_ticks > 10
        return self.page_faults - earlier.page_faults > (8 if worked else 256)


class Span(Struct, frozen=True):
    """A range of a process's addresses."""

    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


class Freezer(Struct, frozen=True):
    """Who froze a process, when and why."""

    operator: str
    at: float
    note: str | None = None


class Pending(Struct, frozen=True):
    """A request that has not begun, because it waits for room or for its turn."""

    runner: ProcessId  # the process that waits, and will run it
    operator: str
    goal: Goal
    since: float
    reason: str


class Record(Struct, frozen=True):
    """What ckpttui last did to a process, kept where every operator sees it."""

    process: ProcessId
    written_at: float
    operator: str
    goal: Goal
    freezer: Freezer | None = None
    footprint: tuple[Share, ...] = ()
    image: Span | None = None
    # While a transition runs: the process that runs it, and its current step.
    runner: ProcessId | None = None
    step: Step | None = None
    # While no step runs: by this a later transfer, made by another tool, can be told.
    work: Work | None = None
    pending: Pending | None = None
    guarded: bool | None = None  # at the freeze
    # The ledger adds these as it writes, so that setting the clock changes no order and no age.
    uptime: float | None = None
    booted_at: float | None = None


class Limit(Struct, frozen=True):
    """One bound on host memory. Processes under the same bound share its name."""

    name: str
    room_bytes: int
    soft: bool = False  # beyond it a process is slowed down, not killed


class Traits(Struct, frozen=True):
    """Costlier facts, read only for the processes that a request names."""

    tracer_pid: int = 0
    cgroup_frozen: bool = False
    thp_disabled: bool = False
    limits: tuple[Limit, ...] = ()
    limits_hidden: bool = False  # some of its cgroups cannot be seen from here
    world_size: int | None = None
    uvm_mappings: int = 0
    boost_obstacle: str | None = None


class Process(Struct, frozen=True):
    id: ProcessId
    user: str
    command: str
    ancestors: tuple[int, ...] = ()
    container: str | None = None
    state: State | None = None
    problem: str | None = None  # why the state is unknown
    service: ServiceThread | None = None
    nvidia_fds: int | None = None
    nvidia_vmas: int | None = None
    rss_anon_bytes: int | None = None
    shares: tuple[Share, ...] | None = None
    # Where its memory goes back to at a thaw, and the most that its image can be.
    footprint: tuple[Share, ...] = ()
    image_bound_bytes: int | None = None
    visible_gpus: tuple[str, ...] = ()  # set where only these can be the ones that it uses
    ipc_files: frozenset[str] = frozenset()
    uses_nccl: bool = False
    dies_unguarded: bool = False  # it is known to query the GPU even while idle
    has_no_gpu: bool = False  # its cuInit failed or never came, and a lock would kill it
    guarded: bool | None = None
    guard_obstacle: str | None = None  # why the helper that it holds cannot guard it
    waiting: bool | None = None  # it is not running, and a call of its own is held
    waiting_seconds: float | None = None
    boosted: bool = False
    spare_bytes: int = 0  # host memory that boost holds for its next freeze
    waiting_bytes: int = 0  # the GPU allocation that its boosted restore waits to make
    record: Record | None = None
    frozen_at: float | None = None  # the record's time, corrected if the clock was set since
    in_transition: bool = False
    pending: Pending | None = None
    alarm: Alarm | None = None
    traits: Traits | None = None
    cpu_ticks: int = 0
    # Only for the screen.
    cpu_percent: float | None = None
    gpu_percent: int | None = None
    gpu_idle_seconds: float | None = None  # at least: it counts from when watching began

    @property
    def pid(self) -> int:
        return self.id.pid

    @property
    def label(self) -> str:
        return f"{self.pid} ({clip(self.command, 30)})"

    @property
    def target(self) -> Target | None:
        return Target(self.id, self.service) if self.service else None

    @property
    def gpu_bytes(self) -> int | None:
        return total_bytes(self.shares)

    @property
    def gpu_uuids(self) -> tuple[str, ...]:
        """The GPUs that it uses or, when frozen, used."""
        return tuple(share.gpu_uuid for share in self.shares or self.footprint)

    @property
    def image_bytes(self) -> int | None:
        """What a transfer would move."""
        if self.state is not State.CHECKPOINTED:
            return self.gpu_bytes
        return total_bytes(self.footprint or None) or self.image_bound_bytes

    @property
    def image_is_estimate(self) -> bool:
        recorded = total_bytes(self.footprint)
        return self.state is State.CHECKPOINTED and not recorded and self.image_bound_bytes != 0

    @property
    def step(self) -> Step | None:
        """The step that some ckpttui is running on it now."""
        return self.record.step if self.record and self.in_transition else None

    @property
    def freezer(self) -> Freezer | None:
        """Who froze it, unless that was another tool."""
        freezer = self.record.freezer if self.record and self.state is State.CHECKPOINTED else None
        return replace(freezer, at=self.frozen_at) if freezer and self.frozen_at else freezer


class Death(Struct, frozen=True):
    """A process that has gone, and was frozen when last heard of."""

    pid: int
    guarded: bool | None

    @property
    def likely_cause(self) -> str:
        killed = "it ended by itself, or was killed, by someone or for lack of memory (see `dmesg`)"
        if self.guarded:
            return f"It was guarded, so most likely {killed}"
        crashed = "a CUDA query or synchronisation, which crashes a frozen process"
        if self.guarded is None:
            return f"The likely cause is {crashed}, or {killed}"
        return f"It was frozen without the guard, so the likely cause is {crashed}"

    @property
    def message(self) -> str:
        """The ledger cannot know of another tool's thaw after the process has gone."""
        return f"{self.pid} died while frozen, unless another tool thawed it. {self.likely_cause}"


class Gap(Struct, frozen=True):
    """A process that could not be read or, with no pid, the list of processes itself."""

    pid: int | None
    cause: str
    remedy: str
    slow: bool = False
    ancestors: tuple[int, ...] | None = None

    @property
    def message(self) -> str:
        what = f"process {self.pid}" if self.pid else "the list of processes"
        return f"Could not read {what}: {self.cause}"


class Snapshot(Struct, frozen=True):
    taken_at: float
    hostname: str
    machine: str = "x86_64"
    driver_version: str | None = None
    simulated: bool = False
    memory_total_bytes: int | None = None
    memory_available_bytes: int | None = None
    thp: str | None = None
    gpus: tuple[Gpu, ...] = ()
    processes: tuple[Process, ...] = ()
    # Pids that a request names and that exist, but do not use CUDA.
    bystanders: frozenset[int] = frozenset()
    # Pids that a request names and that are threads, each with its process.
    thread_owners: dict[int, int] = {}
    deaths: tuple[Death, ...] = ()  # among the pids that a request names
    warnings: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()
    ledger_problem: str | None = None
    nvml_failed: bool = False  # it did not start, for another reason than that there is no driver
    # The names of the programs in the GPUs' `other_shares`, by pid.
    holder_names: dict[int, str] = {}
    uptime: float | None = None  # unlike `taken_at`, it never steps

    def process(self, pid: int) -> Process | None:
        return next((process for process in self.processes if process.pid == pid), None)

    def gpu(self, uuid: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.uuid == uuid), None)

    def gpus_of(self, process: Process) -> tuple[Gpu, ...]:
        """The GPUs that a process is on; where nobody knows, all that it may be on."""
        uuids = process.gpu_uuids or process.visible_gpus
        return tuple(gpu for gpu in self.gpus if gpu.uuid in uuids) or self.gpus

    def gpu_indexes(self, process: Process) -> tuple[int, ...] | None:
        if process.gpu_uuids or (len(self.gpus) == 1 and process.state is State.CHECKPOINTED):
            return tuple(gpu.index for gpu in self.gpus_of(process))
        return None if process.shares is None or process.state is State.CHECKPOINTED else ()

    def link_of(self, process: Process) -> float | None:
        rates = (gpu.link_bytes_per_second for gpu in self.gpus_of(process))
        return max(filter(None, rates), default=None)


def total_bytes(shares: tuple[Share, ...] | None) -> int | None:
    if shares is None or any(share.bytes is None for share in shares):
        return None
    return sum(share.bytes or 0 for share in shares)


def driver_branch(version: str | None) -> int | None:
    """580 for `580.178.04`."""
    branch = (version or "").partition(".")[0]
    return int(branch) if branch.isdecimal() else None
