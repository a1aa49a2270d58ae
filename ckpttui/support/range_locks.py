"""Locks that belong to an open file, which the helper can ask about without taking them."""

import fcntl
import struct

_F_OFD_SETLK = 37  # conda's Python leaves it out of `fcntl`
_FLOCK = struct.Struct("hhqqi4x")


def lock_range(fd: int, kind: int, offset: int) -> None:
    """Locks one byte. Raises `BlockingIOError` if somebody is in the way."""
    fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(kind, 0, offset, 1, 0))
