"""What the arbiter is told, and the effects that it asks for. Times are seconds since boot."""

from collections.abc import Mapping

from msgspec import Struct

from ckpttui.model import Process, ProcessId, Sharing, Snapshot, Terms
from ckpttui.settings.config import ShareConfig

# Orders take a while. Each is answered by a `Done`.


class Order(Struct, frozen=True):
    processes: tuple[Process, ...]
    at: float


class Guard(Order, frozen=True):
    pass


class CheckThaw(Order, frozen=True):
    """Finds out whether anything but room stands in the way, before anybody is evicted."""


class Evict(Order, frozen=True):
    reason: str
    park_bytes: int | None  # `None` for a freeze
    probing: bool = False  # it ends a turn early, and must give up if a kernel is still running
    waiters: tuple[int, ...] = ()  # the pids that it makes room for


class Thaw(Order, frozen=True):
    reason: str
    overlaps: bool = False  # it runs beside the parks that make its room
    keep_copy: bool = True


# The other effects are over at once.


class Answer(Struct, frozen=True):
    """To the process's request for room."""

    process: Process
    granted: bool
    allowance: int | None = None  # what it may take under its `max_memory` before it asks again
    notice: str | None = None
    reason: str = ""  # for a refusal


class FailHeldCalls(Struct, frozen=True):
    """It has been told to end, or interrupted, and no room can be made for it."""

    process: Process


class SetReserve(Struct, frozen=True):
    """It takes a reserve on that GPU. With none named, it gives up those that it has."""

    process: Process
    gpu_uuid: str | None


class Resumed(Struct, frozen=True):
    """It runs again, after a freeze or after one that was called off."""

    process: Process
    was_asleep: bool


class LongWait(Struct, frozen=True):
    process: Process
    seconds: float
    reason: str
    for_owner: str  # the same, without the names of other users' processes


class Log(Struct, frozen=True):
    line: str


Effect = Order | Answer | FailHeldCalls | SetReserve | Resumed | LongWait | Log


class Observed(Struct, frozen=True):
    """A snapshot that was begun after every `Done` so far. Held work and exits show in it."""

    snapshot: Snapshot
    members: Mapping[ProcessId, tuple[Process, Terms]]
    config: ShareConfig
    began_at: float  # on the requests' clock. A later request is newer than the figures
    inherited: Mapping[ProcessId, Sharing] = {}  # from an earlier sharer's roster
    copying: frozenset[ProcessId] = frozenset()  # their host copies are being made or dropped
    unrecordable: str | None = None  # why a freeze could not be taken up after a kill
    freezes_idle: bool = True
    is_stopping: bool = False  # then nothing is ordered

    @property
    def now(self) -> float:
        return self.snapshot.uptime or 0.0


class Failure(Struct, frozen=True):
    words: str
    pids: frozenset[int] = frozenset()  # those that it is known to be about
    took_steps: bool = False
    at_lock: bool = False
    permanent: bool = False
    lacks_room: bool = False  # nothing else was in its way


class Done(Struct, frozen=True):
    order: Order
    at: float
    failure: Failure | None = None


class Stopping(Struct, frozen=True):
    """The sharer thaws the sleepers that fit, before it ends."""

    snapshot: Snapshot
    sleepers: tuple[Process, ...]


Event = Observed | Done | Stopping
