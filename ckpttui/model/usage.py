"""What `ckpttui usage` reports. The field names are its JSON keys."""

from msgspec import Struct


class UserUsage(Struct, frozen=True):
    user: str
    freed_gib_hours: float = 0.0  # GPU memory that their sleeping processes left to others
    sleeps: int = 0
    wakes: int = 0
    wait_seconds_median: float | None = None  # for a wake or for room; `None` with no waits
    wait_seconds_max: float | None = None
    waits: int = 0


class GiveWay(Struct, frozen=True):
    """One Slurm job was frozen so that another could have its GPU."""

    at: float  # when it was frozen, in seconds since the epoch
    user: str
    job: str
    to_user: str
    to_job: str
    gpu_bytes: int
    seconds: float | None = None  # for how long; `None` until it runs again
