"""What `ckpttui usage` reports. The field names are its JSON keys."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from ckpttui.model.process import Process


class UserUsage(Struct, frozen=True):
    user: str
    freed_gib_hours: float = 0.0  # GPU memory that their sleeping processes left to others
    sleeps: int = 0
    wakes: int = 0
    wait_seconds_median: float | None = None  # for a wake or for room; `None` with no waits
    wait_seconds_max: float | None = None
    waits: int = 0


def with_waits_under_way(
    usage: Iterable[UserUsage], processes: Iterable[Process]
) -> list[UserUsage]:
    """A wait is recorded only when it ends, but the longest may be one that has not."""
    found = {each.user: each for each in usage}
    for process in processes:
        is_sharers = process.sharing and (process.sharing.asleep or process.room_request)
        if is_sharers and process.waiting_seconds:
            own = found.get(process.user, UserUsage(process.user))
            longest = max(own.wait_seconds_max or 0, process.waiting_seconds)
            found[process.user] = replace(own, wait_seconds_max=longest, waits=own.waits + 1)
    return list(found.values())


class GiveWay(Struct, frozen=True):
    """One Slurm job was frozen so that another could have its GPU."""

    at: float  # when it was frozen, in seconds since the epoch
    user: str
    job: str
    to_user: str
    to_job: str
    gpu_bytes: int
    seconds: float | None = None  # for how long; `None` until it runs again
