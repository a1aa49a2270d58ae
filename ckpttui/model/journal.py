"""What the journal holds. Times are seconds since the epoch."""

from enum import IntEnum

from msgspec import Struct

from ckpttui.support.py310 import StrEnum


class Kind(StrEnum):
    """The values are stored, and `log --json` shows them."""

    SHARED = "shared"
    SLEEP = "sleep"
    WAIT = "wait"  # a wait begins, or goes on for another reason
    WAKE = "wake"
    ROOM = "room"  # a running process gets the memory that it waited for
    REFUSAL = "refusal"
    GAVE_UP = "gave_up"  # a wait ends with nothing to show for it
    FREEZE = "freeze"  # by somebody else, or of a process that was parked already
    THAW = "thaw"  # of a process that was not asleep
    LEFT_ALONE = "left_alone"
    UNSHARED = "unshared"
    GAVE_WAY = "gave_way"  # of a Slurm job, so it has no process


class Place(IntEnum):
    """What a process does between two events. The values are stored."""

    UNWATCHED = 0
    AWAKE = 1
    WAITING = 2
    AWAY = 3  # frozen or parked


class Subject(Struct, frozen=True):
    """A process. To a reader who may not know them, it has neither a title nor a command."""

    key: int  # unlike a pid, it is never used again
    pid: int | None
    user: str
    uid: int | None = None
    title: str | None = None
    command: str | None = None
    gpus: tuple[int, ...] = ()


class Event(Struct, frozen=True):
    at: float
    kind: Kind
    subject: Subject
    place: Place  # from now on
    reason: str  # it names other processes by their pids alone
    others: tuple[Subject, ...] = ()  # those in its way or, for a sleep, the one it made way for
    # Of the whole wait that this event ends. For `WAIT`, of the part that had this reason.
    wait_seconds: float | None = None
    gpu_bytes: int | None = None  # what it gave back, waited for or was refused
    parked: bool = False


class Life(Struct, frozen=True):
    """The time for which a process is known to have been shared."""

    subject: Subject
    first_at: float
    last_at: float


class Spent(Struct, frozen=True):
    """Seconds in each place."""

    awake: float = 0.0
    waiting: float = 0.0
    away: float = 0.0
