"""One CUDA process, with its facts grouped by where they come from."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from ckpttui.model.demand import Demand, RoomRequest
from ckpttui.model.gpu import LEAST_FREE, Share, total_bytes
from ckpttui.model.identity import ProcessId, ServiceThread, Target
from ckpttui.model.parking import Parking
from ckpttui.model.records import Freezer, Pending, Record, Span
from ckpttui.model.sharing import Sharing
from ckpttui.model.states import AWAY, Alarm, Goal, State, Step
from ckpttui.model.terms import Override
from ckpttui.model.wake import WakeRule
from ckpttui.support.command_line import shorten
from ckpttui.support.text import clip


class Limit(Struct, frozen=True):
    """One bound on host memory. Processes under the same bound share its name."""

    name: str
    room_bytes: int
    soft: bool = False  # beyond it a process is slowed down, not killed
    covers_ckpttui: bool = False  # we are under it too, so to us it is the host's size
    on_addresses: bool = False  # it counts what is mapped, wherever the bytes are


class Traits(Struct, frozen=True):
    """Costlier facts, read for the processes that a request names, and by a sharer."""

    tracer_pid: int = 0
    cgroup_frozen: bool = False
    thp_disabled: bool = False
    limits: tuple[Limit, ...] = ()
    limits_hidden: bool = False  # some of its cgroups cannot be seen from here
    world_size: int | None = None
    helper_obstacle: str | None = None
    libcuda_branch: int | None = None  # 580 for the libcuda 580.178.04 that it has mapped
    file_size_limit: int | None = None  # its RLIMIT_FSIZE, if it has one


class Usage(Struct, frozen=True):
    """From /proc."""

    nvidia_fds: int | None = None
    nvidia_vmas: int | None = None
    rss_anon_bytes: int | None = None
    cpu_ticks: int = 0
    own_cpu_nanoseconds: int | None = None  # without the driver's threads, which never quite rest
    ipc_files: frozenset[str] = frozenset()
    uses_nccl: bool = False
    # What else may use its GPU memory, with no call that the guard could hold.
    unguarded_user: str | None = None
    dies_unguarded: bool = False  # it is known to query the GPU even while idle

    @property
    def may_have_peers(self) -> bool:
        return bool(self.ipc_files or self.uses_nccl)


class HelperState(Struct, frozen=True):
    """From the helper's status page."""

    guarded: bool | None = None
    guard_obstacle: str | None = None  # why the helper that it holds cannot guard it
    boosted: bool = False
    spare_bytes: int = 0  # host memory that boost holds for its next freeze
    waiting_bytes: int = 0  # the GPU allocation that its boosted restore waits to make
    seconds_since_work: float | None = None  # since the guard last saw a call that gives work
    last_work_call: str | None = None  # the name of that call, or of one that is held
    bell: int = 0  # it changes when a call begins to wait
    demand: Demand | None = None  # `None` unless its helper can ask a sharer for room
    parking: Parking | None = None  # `None` unless its helper can park
    # The GPUs on which it holds the room for its own checkpoint. `None` unless its helper can.
    reserves: tuple[str, ...] | None = None


class LedgerEntry(Struct, frozen=True):
    """From the ledger, as far as its record still holds."""

    record: Record | None = None
    frozen_at: float | None = None  # the record's time, corrected if the clock was set since
    in_transition: bool = False
    pending: Pending | None = None
    wake: WakeRule | None = None  # only while its owner lives
    loans: tuple[ProcessId, ...] = ()  # only the borrowers that are still alive
    outdated: bool = False  # there was a record, but another tool has made a transfer since

    @property
    def recorded_wake(self) -> WakeRule | None:
        """The rule in the record, whether or not its owner lives."""
        return self.record.wake if self.record else None


class ImagePlace(Struct, frozen=True):
    """Where the GPU state is while the process is frozen, and where it goes back to."""

    footprint: tuple[Share, ...] = ()  # what it held on each GPU, if that is known
    bound_bytes: int | None = None  # the most that the image can be; 0 if there is none
    span: Span | None = None  # its addresses in the process, where the helper has seen them
    # What it really takes up, which is less than its size where it holds zeros.
    ram_bytes: int | None = None
    disk_bytes: int | None = None
    directory: str | None = None  # of its file, if it is on disk


class Activity(Struct, frozen=True):
    """From comparing looks. A snapshot of a selection has none of it."""

    cpu_percent: float | None = None  # only a screen measures it
    gpu_percent: int | None = None
    gpu_idle_seconds: float | None = None  # only time that some source vouches for
    idle_is_lower_bound: bool = False  # its last work was not seen, and may be much longer ago


class Launcher(Struct, frozen=True):
    """An ancestor of a CUDA process."""

    pid: int
    command: str


class Process(Struct, frozen=True):
    id: ProcessId
    user: str
    command: str
    uid: int | None = None
    gids: frozenset[int] = frozenset()  # its own group and its supplementary ones
    ancestors: tuple[int, ...] = ()
    launchers: tuple[Launcher, ...] = ()  # the ancestors whose command lines may describe it
    retitled: bool = False  # it has overwritten its command line and environment in /proc
    container: str | None = None  # the start of its id
    container_name: str | None = None  # under Kubernetes, the pod's
    pod: str | None = None  # NAMESPACE/NAME
    annotations: tuple[tuple[str, str], ...] | None = None  # its pod's, under ckpttui.io
    job: str | None = None  # Slurm's id
    title: str | None = None  # what its owner calls it, such as "job 8812" or "notebook a.ipynb"
    started_at: float | None = None  # since the epoch
    # From the driver, and what follows from its answer.
    service: ServiceThread | None = None
    state: State | None = None
    problem: str | None = None  # why the state is unknown
    is_ending: bool = False  # it has begun to exit
    is_forbidden: bool = False  # we have no permission to ask it
    alarm: Alarm | None = None
    has_no_gpu: bool = False  # its cuInit failed or never came, and a lock would kill it
    waiting: bool | None = None  # a call of its own is held, until a thaw or until there is room
    waiting_seconds: float | None = None
    held_by_driver: bool = False  # that call is one that the guard does not see, such as NVML's
    # From NVML or, where that does not say, from its environment.
    shares: tuple[Share, ...] | None = None
    visible_gpus: tuple[str, ...] = ()  # set where only these can be the ones that it uses
    usage: Usage = Usage()
    helper: HelperState = HelperState()
    ledger: LedgerEntry = LedgerEntry()
    image: ImagePlace = ImagePlace()
    activity: Activity = Activity()
    traits: Traits | None = None
    sharing: Sharing | None = None
    overrides: tuple[Override, ...] = ()  # from `ckpttui set`, the oldest first

    @property
    def pid(self) -> int:
        return self.id.pid

    @property
    def name(self) -> str:
        """Its command. One that it has overwritten says little, so its title then comes first."""
        return f"{self.title}, {self.command}" if self.retitled and self.title else self.command

    @property
    def label(self) -> str:
        title = f"{clip(self.title, 50)}, " if self.retitled and self.title else ""
        return f"{self.pid} ({title}{shorten(self.command, 30)})"

    @property
    def labels(self) -> tuple[str, ...]:
        """Every way in which a message may name it. The last is the one that its owner knows."""
        return (self.label, f"{self.pid} ({clip(self.title, 40)})") if self.title else (self.label,)

    @property
    def target(self) -> Target | None:
        return Target(self.id, self.service) if self.service else None

    @property
    def gpu_bytes(self) -> int | None:
        return total_bytes(self.shares)

    @property
    def gpu_uuids(self) -> tuple[str, ...]:
        """The GPUs that it uses or, when frozen, used."""
        return tuple(share.gpu_uuid for share in self.shares or self.image.footprint)

    def reserve_bytes(self, gpu_uuid: str) -> int:
        """NVML counts its reserve as its own, but a freeze moves none of it."""
        return LEAST_FREE if gpu_uuid in (self.helper.reserves or ()) else 0

    @property
    def whole_shares(self) -> tuple[Share, ...]:
        """What its program has on each GPU, parked or not. A parked process is on one GPU."""
        parked = self.parked_bytes
        return tuple(
            replace(x, bytes=x.bytes and max(0, x.bytes + parked - self.reserve_bytes(x.gpu_uuid)))
            for x in self.shares or ()
        )

    @property
    def freeze_cause(self) -> str | None:
        """Why it is frozen, if that is only a part of what a person asked for."""
        record = self.ledger.record
        return record.cause if record and record.goal is not Goal.THAW else None

    @property
    def tracer_pid(self) -> int:
        """It is 0 if nothing traces it, and also if its traits were not read."""
        return self.traits.tracer_pid if self.traits else 0

    @property
    def own_limits(self) -> tuple[Limit, ...]:
        """Those that its traits show. The host's own memory is not among them."""
        return self.traits.limits if self.traits else ()

    @property
    def is_stopped(self) -> bool:
        """Its service thread is stopped, so it takes no step or command."""
        return bool(self.service and self.service.stopped)

    @property
    def parked(self) -> bool:
        return self.state is State.PARKED

    @property
    def parked_bytes(self) -> int:
        """A frozen process has none, since its whole footprint is away."""
        is_frozen = self.state is State.CHECKPOINTED or self.image.span
        return 0 if is_frozen else self.bytes_in_host_copy

    @property
    def bytes_in_host_copy(self) -> int:
        """The GPU memory whose data is only in its host copy, also if it has been frozen since."""
        return self.helper.parking.parked_bytes if self.helper.parking else 0

    @property
    def host_copy_disk_bytes(self) -> int:
        return self.helper.parking.disk_bytes if self.helper.parking else 0

    @property
    def zero_bytes(self) -> int:
        return self.helper.parking.zero_bytes if self.helper.parking else 0

    @property
    def ram_bytes(self) -> int | None:
        """The host memory that its GPU state takes, as an image and as a host copy."""
        image = self.image_ram_bytes
        return None if image is None else image + self.host_copy_bytes

    @property
    def disk_bytes(self) -> int | None:
        image = self.image_disk_bytes
        return None if image is None else image + self.host_copy_disk_bytes

    @property
    def host_copy_bytes(self) -> int:
        return self.helper.parking.copy_bytes if self.helper.parking else 0

    @property
    def footprint_bytes(self) -> int | None:
        """What it holds on its GPUs when it runs."""
        if self.parked:
            return total_bytes(self.whole_shares) or self.parked_bytes
        return self.image_bytes

    @property
    def image_bytes(self) -> int | None:
        """What a transfer would move."""
        if self.parked:
            return self.parked_bytes
        if self.state is not State.CHECKPOINTED:  # a checkpoint copies what is parked too, as zeros
            return self.gpu_bytes and total_bytes(self.whole_shares)
        return total_bytes(self.image.footprint or None) or self.image.bound_bytes

    @property
    def image_ram_bytes(self) -> int | None:
        """The host memory that its image takes. Without the helper, that is all of its size."""
        if self.state is not State.CHECKPOINTED:
            return 0 if self.state else None
        return self.image_bytes if self.image.ram_bytes is None else self.image.ram_bytes

    @property
    def image_disk_bytes(self) -> int | None:
        return self.image.disk_bytes or 0 if self.state else None

    @property
    def image_is_estimate(self) -> bool:
        recorded = total_bytes(self.image.footprint)
        return self.state is State.CHECKPOINTED and not recorded and self.image.bound_bytes != 0

    @property
    def step(self) -> Step | None:
        """The step that some ckpttui is running on it now."""
        return self.ledger.record.step if self.ledger.record and self.ledger.in_transition else None

    @property
    def is_at_rest(self) -> bool:
        """Its state is known, and no ckpttui is changing it."""
        return self.state is not None and not self.ledger.in_transition

    def record_of_change(self, earlier: Process) -> Record | None:
        """The record of the ckpttui that changed its state, unless another tool did.

        `earlier` must be at rest, since a transition's last record can show before its last state.
        """
        before, now = earlier.ledger.record, self.ledger.record
        if now is None or now == before:
            return None
        if self.parked or (earlier.parked and not now.freezer):
            return now  # the helper takes these steps, so the service thread's `work` tells nothing
        if earlier.freezer and now.goal is Goal.THAW and not now.freezer:
            return now
        # A queued request or a new wake rule rewrites the record too, but `work` stays.
        is_queued = earlier.ledger.pending or earlier.ledger.wake
        return None if is_queued and now.work == (before.work if before else None) else now

    @property
    def room_request(self) -> RoomRequest | None:
        return self.helper.demand.request if self.helper.demand else None

    @property
    def is_asleep(self) -> bool:
        """It is frozen or parked, and wakes when it has work."""
        rule = self.ledger.wake
        return self.state in AWAY and bool(rule and rule.on_work)

    @property
    def freezer(self) -> Freezer | None:
        """Who froze it, unless that was another tool."""
        freezer = self.ledger.record.freezer if self.ledger.record and self.state in AWAY else None
        return (
            replace(freezer, at=self.ledger.frozen_at)
            if freezer and self.ledger.frozen_at
            else freezer
        )
