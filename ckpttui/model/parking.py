"""What the helper says about parking its process."""

from msgspec import Struct


class Parking(Struct, frozen=True):
    parked_bytes: int = 0  # GPU memory that it has given back, and needs again to run
    parkable_bytes: int = 0  # the most that it could give back beyond that
    copy_bytes: int = 0  # pinned host memory, which it may also keep while it runs
    is_proven: bool = False  # a scratch allocation has made the round trip
    is_pending: bool = False  # a park has been asked for, and begins at the next unlock
    obstacle: str | None = None  # why no park can succeed
    disk_bytes: int = 0  # what the host copy's file holds
    zero_bytes: int = 0  # of what is parkable, when it was last digested
    spare_bytes: int = 0  # of the copy, what could be given back with no write
    unwritten_bytes: int = 0  # and what would first have to go to its file
    has_slices: bool = False  # its helper knows slices and a file, and can be frozen while parked
    has_seen_every_export: bool = False  # it has not been restored, so nothing came before that
    has_shared: bool = False  # it has handed GPU memory to another process or device
