"""What a host looks like at one moment."""

from msgspec import Struct

from ckpttui.model.gpu import Gpu
from ckpttui.model.identity import ProcessId
from ckpttui.model.process import Process
from ckpttui.model.records import Death
from ckpttui.model.sharers import SharerInfo
from ckpttui.model.states import State
from ckpttui.model.usage import UserUsage
from ckpttui.model.wake import Reservation


class ReadFailure(Struct, frozen=True):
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
    device_prefix: str = "/dev/nvidia"  # how the paths of the GPUs' devices begin
    cannot_save: str | None = None  # why this host can neither save nor load a process
    memory_total_bytes: int | None = None
    memory_available_bytes: int | None = None
    # Only a sharer reads these two: how much may spill to disk, and where an image would.
    disk_room_bytes: int | None = None
    image_directory: str | None = None
    cpu_percent: float | None = None  # of all cores; only a screen measures it
    thp: str | None = None
    gpus: tuple[Gpu, ...] = ()
    processes: tuple[Process, ...] = ()
    # Pids that a request names and that exist, but do not use CUDA.
    bystanders: frozenset[int] = frozenset()
    # Pids that a request names and that are threads, each with its process.
    thread_owners: dict[int, int] = {}
    deaths: tuple[Death, ...] = ()  # among the pids that a request names
    warnings: tuple[str, ...] = ()
    read_failures: tuple[ReadFailure, ...] = ()
    ledger_problem: str | None = None
    nvml_failed: bool = False  # it did not start, for another reason than that there is no driver
    # The names of the programs in the GPUs' `other_shares`, by pid.
    holder_names: dict[int, str] = {}
    # Who those programs are. Only a screen reads them.
    other_processes: tuple[Process, ...] = ()
    sharers: tuple[SharerInfo, ...] = ()  # root's first, and then the oldest
    reservations: tuple[Reservation, ...] = ()
    usage: tuple[UserUsage, ...] = ()  # what a running sharer has counted in the last seven days
    starting: tuple[int, ...] = ()  # pids with a service thread, whose cuInit has not succeeded
    uptime: float | None = None  # unlike `taken_at`, it never steps

    def process(self, pid: int) -> Process | None:
        return next((process for process in self.processes if process.pid == pid), None)

    def sharer(self, identity: ProcessId) -> SharerInfo | None:
        return next((each for each in self.sharers if each.id == identity), None)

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
