"""A request, and the events that tell of it. Times are seconds on `time.monotonic`."""

from collections.abc import Callable, Iterable

from msgspec import Struct
from msgspec.structs import replace

from ckpttui.model import Goal, Process, ProcessId, Route, Selection, State, Step
from ckpttui.model.messages import PipeMessage
from ckpttui.model.wake import WakeRule
from ckpttui.support.py310 import StrEnum

DEFAULT_LOCK_TIMEOUT = 10.0
MAX_NOTE_LENGTH = 200
LONGEST_SECONDS = 365 * 86400  # of any duration that a user gives


class Request(Struct, frozen=True):
    goal: Goal
    pids: tuple[int, ...]  # for a swap: the one to freeze, then the one to thaw
    # The processes that the operator was looking at, so that a reused pid is refused.
    seen: tuple[ProcessId, ...] = ()
    tree: bool = False
    guard: bool = True
    boost: bool = True
    keep_image: bool = False
    trace: bool = False
    lock_timeout: float = DEFAULT_LOCK_TIMEOUT
    wait: bool = False
    force: bool = False
    dry_run: bool = False
    note: str | None = None
    device_map: tuple[tuple[str, str], ...] = ()
    route: Route = Route.AUTO
    allow_traced: bool = False  # CRIU traces the target, and wakes only its service thread
    wait_timeout: float | None = None  # how long it may stay queued
    disk: str | None = None  # the directory that the images go to
    spill: str | None = None  # the directory for what does not fit in host memory
    saved_in: str | None = None  # the directory of a save or a load
    stop: bool = False  # after a save, the processes end instead of running on
    # The occasions of a freeze's wake rule. Its worker stays on to see to that.
    wake: bool = False  # when a member has work
    thaw_after: float | None = None  # this many seconds after the freeze
    borrower: ProcessId | None = None  # when this process ends
    # The sharer that asks. It owns the wake rule of a freeze. A thaw that waits is its hand-over:
    # the worker thaws each process on its own, as soon as that one fits.
    sharer: ProcessId | None = None
    automatic: bool = False  # no person asked for it just now
    park: bool = False  # a swap parks instead of freezing, and a prepare makes the host copy
    park_bytes: int | None = None  # park, or copy ahead, just enough to give this much back
    keep_copy: bool = False  # after an unpark, for the next park
    room_is_coming: bool = False  # an unpark begins while another request parks to make its room
    never_parks: bool = False  # not even to leave the zeros out of a freeze that has no room

    @property
    def selection(self) -> Selection:
        return Selection(self.pids, self.tree)

    @property
    def copies_ahead(self) -> bool:
        return self.goal is Goal.PREPARE and self.park

    @property
    def sets_wake_rule(self) -> bool:
        """Its own rule replaces any earlier one, also if it has none."""
        if self.saved_in:  # the freeze within a save leaves a sleeper asleep
            return self.goal is Goal.LOAD and self.wake
        return self.goal in (Goal.FREEZE, Goal.PARK)

    @property
    def wake_rule(self) -> WakeRule | None:
        """The rule that this freeze asks for, as yet with no time and, if unshared, no owner."""
        if not self.sets_wake_rule or not (self.wake or self.thaw_after or self.borrower):
            return None
        shared = self.sharer is not None
        return WakeRule(self.wake, self.thaw_after, self.borrower, self.sharer, shared=shared)

    @property
    def respects_reservations(self) -> bool:
        return self.wait or self.automatic

    def destination(self, member: Process) -> State:
        """The state that this request takes the member to."""
        if step := self.goal.step:
            return step.after
        leaves = self.goal in (Goal.FREEZE, Goal.PARK, Goal.SAVE) or (
            self.goal is Goal.SWAP and Selection(self.pids[:1], self.tree).covers(member)
        )
        if leaves and (self.park or self.goal is Goal.PARK):
            return State.PARKED
        return State.CHECKPOINTED if leaves else State.RUNNING

    def as_freeze(self) -> "Request":
        goal = Goal.FREEZE if self.goal is Goal.PARK else self.goal
        return replace(self, goal=goal, park=False, never_parks=True)

    @property
    def cause(self) -> str | None:
        """Of a freeze or a thaw that no person asked for just now."""
        if self.saved_in and self.goal in (Goal.FREEZE, Goal.SAVE):
            return "it was frozen for a save"
        is_automatic = self.automatic and self.goal is Goal.THAW
        return self.note[:MAX_NOTE_LENGTH] if is_automatic and self.note else None

    def thaw_of(self, members: Iterable[ProcessId], reason: str | None) -> "Request":
        """The thaw that ends this freeze. It waits for room, and never forces."""
        thaw = Request(
            Goal.THAW,
            (),
            guard=self.guard,
            boost=self.boost,
            keep_image=self.keep_image,
            trace=self.trace,
            lock_timeout=self.lock_timeout,
            route=self.route,
            wait=True,
            automatic=True,
            note=reason,
        )
        return thaw.for_exactly(members)

    def for_exactly(self, processes: Iterable[ProcessId]) -> "Request":
        """For these, and neither their descendants nor later owners of their pids."""
        seen = tuple(processes)
        return replace(self, pids=tuple(each.pid for each in seen), seen=seen, tree=False)

    @property
    def label(self) -> str:
        return f"{self.goal} of {' '.join(map(str, self.pids)) or self.saved_in}"

    @property
    def cancel_command(self) -> str:
        tree = ["--tree"] if self.tree else []
        return " ".join(["ckpttui thaw --cancel", *tree, *map(str, self.pids)])


class Verdict(StrEnum):
    PASS = "pass"
    WARN = "warn"
    REFUSE = "refuse"


class Check(Struct, frozen=True):
    name: str
    verdict: Verdict
    message: str
    remedy: str | None = None
    pid: int | None = None
    forceable: bool = False  # a matter of risk, not something that cannot work

    @property
    def text(self) -> str:
        return f"{self.message}. {self.remedy}" if self.remedy else self.message


class Move(Struct, frozen=True):
    pid: int
    step: Step


class Plan(Struct, frozen=True, tag=True):
    members: tuple[Process, ...]
    moves: tuple[Move, ...]
    checks: tuple[Check, ...]
    gpu_pairs: tuple[tuple[str, str], ...] = ()
    simulated: bool = False

    @property
    def refusals(self) -> tuple[Check, ...]:
        return tuple(check for check in self.checks if check.verdict is Verdict.REFUSE)


class Notice(Struct, frozen=True, tag=True, omit_defaults=True):
    text: str
    queued: bool = False  # the request waits from now until the next plan
    check: Check | None = None  # a warning that the plan could not foresee
    message: PipeMessage | None = None  # what `text` tells of, in a traced transition


class Task(StrEnum):
    """A driver step, or other work that a transition reports like one."""

    PREPARE = "prepare"  # boost stages the image before the lock
    LOCK = "lock"
    CHECKPOINT = "checkpoint"
    RESTORE = "restore"
    UNLOCK = "unlock"
    PARK = "park"
    UNPARK = "unpark"
    SPILL = "spill"  # a frozen process's image moves from host memory to a file
    DUMP = "dump"  # CRIU writes the whole process to files
    LOAD = "load"  # CRIU makes the process from them again

    @property
    def copies_out(self) -> bool:
        return self in (Task.CHECKPOINT, Task.PARK)

    @property
    def copies_in(self) -> bool:
        return self in (Task.RESTORE, Task.UNPARK)

    @property
    def is_parking(self) -> bool:
        """Such a step copies only a part of the bytes that it frees or fills."""
        return self in (Task.PARK, Task.UNPARK)


class StepStarted(Struct, frozen=True, tag=True):
    pid: int
    step: Task
    at: float
    image_bytes: int | None = None
    link_bytes_per_second: float | None = None
    boosted: bool = False
    # Noticed rather than started here, so it began a little before `at`.
    observed: bool = False
    estimated: bool = False  # `image_bytes` is, after another tool's freeze


class Phase(StrEnum):
    STAGE = "stage"  # the image is mapped and zeroed
    REBUILD = "rebuild"  # the context is made again
    WAIT = "wait"  # a boosted restore waits for room on the GPU
    COPY = "copy"
    RELEASE = "release"  # GPU memory, or the image, is given back
    DISK = "disk"  # an image's file, or CRIU's files, are written or read
    CRIU = "criu"  # CRIU makes the processes again


class Source(StrEnum):
    """Where a sample's byte counts come from."""

    COUNTERS = "PCIe counters"
    THROUGHPUT = "PCIe throughput"
    BOOST = "exact, from boost"
    NONE = "no PCIe figures"


class Sample(Struct, frozen=True, tag=True):
    """The bytes of the `seconds` that end at `at`. `None` is a gap, never a zero."""

    pid: int
    at: float
    seconds: float
    to_host: int | None
    to_gpu: int | None
    staged: int | None  # growth of RssAnon, or of CRIU's files, which is not transfer
    phase: Phase
    source: Source = Source.COUNTERS
    lacking_bytes: int | None = None  # while it waits: the GPU memory still to come free


class Ioctl(Struct, frozen=True):
    kind: str  # RM_CONTROL, RM_ALLOC, another NV_ESC, or UVM
    detail: str  # the class or number, where the kind has several
    calls: int
    seconds: float


class Inside(Struct, frozen=True):
    """What boost saw of one step from inside the process. Times are durations."""

    mmap_seconds: float
    copy_seconds: float  # from the first piece to the last
    memcpy_seconds: float  # the part of that spent copying, not waiting for the link
    munmap_seconds: float
    copied_bytes: int
    ioctls: tuple[Ioctl, ...] = ()
    parked_bytes: int = 0  # the GPU memory that the step gave back
    read_bytes: int = 0  # from the files of its image and its host copy
    read_wait_seconds: float = 0  # how long a restore waited for them; 0 if that is unknown


class Figures(Struct, frozen=True):
    """What /proc shows of a process between two steps."""

    nvidia_fds: int | None
    nvidia_vmas: int | None
    rss_anon_bytes: int | None


class StepFinished(Struct, frozen=True, tag=True):
    pid: int
    step: Task
    at: float
    error: str | None = None
    inside: Inside | None = None
    before: Figures | None = None
    after: Figures | None = None
    lacked_memory: bool = False  # that is what the error is about


class Outcome(StrEnum):
    DONE = "done"
    FAILED = "failed"
    REFUSED = "refused"


class Standing(Struct, frozen=True):
    """Where one member was and where it is, by the driver's and the helper's own answers."""

    pid: int
    before: State | None
    state: State | None
    problem: str | None = None
    # What its image takes up, if it is frozen and the helper says.
    image_ram_bytes: int | None = None
    image_disk_bytes: int | None = None


class Finished(Struct, frozen=True, tag=True):
    outcome: Outcome
    standings: tuple[Standing, ...] = ()
    error: str | None = None
    history_id: str | None = None


Event = Plan | Notice | StepStarted | Sample | StepFinished | Finished
Emit = Callable[[Event], None]
