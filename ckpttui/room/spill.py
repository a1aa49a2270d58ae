"""Tells how much of a disk may take what does not fit in host memory. It does I/O."""

import os
from functools import cache

from msgspec.structs import replace

from ckpttui.helper import image_file
from ckpttui.model import Snapshot
from ckpttui.settings.config import Config
from ckpttui.support.text import GIB

_LEAST_RESERVE, _MOST_RESERVE, _RESERVED_SHARE = GIB // 4, 8 * GIB, 1 / 20


def reserve(total_bytes: int) -> int:
    """What spilling leaves free on a disk of that size, for everything else that writes there."""
    return min(max(_LEAST_RESERVE, int(total_bytes * _RESERVED_SHARE)), _MOST_RESERVE)


def is_default_on_network(directory: str) -> bool:
    """GPU data goes over the network only to a directory that somebody chose."""
    return directory == Config.spill_directory and image_file.is_on_network(directory)


def disk_room(directory: str | None) -> int:
    """0 if spilling is off, or the directory cannot be used."""
    if not directory or not os.access(directory, os.W_OK | os.X_OK):
        return 0
    try:
        found = os.statvfs(directory)
        if _is_in_memory(directory, found.f_fsid) or is_default_on_network(directory):
            return 0
    except OSError:
        return 0
    return max(0, found.f_bavail * found.f_frsize - reserve(found.f_blocks * found.f_frsize))


def with_disk(snapshot: Snapshot, config: Config) -> Snapshot:
    """Without boost, only a host copy can go to disk."""
    directory = config.spill_directory
    for_images = directory if config.boost else None
    return replace(snapshot, disk_room_bytes=disk_room(directory), image_directory=for_images)


@cache
def _is_in_memory(directory: str, _file_system: int) -> bool:
    return image_file.is_in_memory(directory)
