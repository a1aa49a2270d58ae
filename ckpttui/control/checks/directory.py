"""Whether a directory can take images. Unlike the other checks, this reads the file system."""

import os

from ckpttui.control.checks import refuse
from ckpttui.helper import image_file
from ckpttui.model.events import Check
from ckpttui.room import spill
from ckpttui.support.text import size

DISK = "disk"


def refusal(directory: str, need: int = 0, leaves_reserve: bool = False) -> Check | None:
    """`need` is how many bytes have to be free in it."""
    try:
        found = os.statvfs(os.path.join(directory, "."))
    except OSError as error:
        return refuse(DISK, f"Cannot use {directory}: {error.strerror}", "Name another directory")
    free = found.f_bavail * found.f_frsize
    if image_file.is_in_memory(directory):
        in_ram = f"{directory} is on tmpfs or a RAM disk, which is host memory"
        return refuse(DISK, in_ram, "Name a directory on a disk")
    if spill.is_default_on_network(directory):
        remote = f"{directory} is on a network file system"
        return refuse(DISK, remote, "Name a directory on a local disk")
    if not os.access(directory, os.W_OK | os.X_OK):
        return refuse(DISK, f"You cannot write to {directory}", "Name another directory")
    reserve = spill.reserve(found.f_blocks * found.f_frsize) if leaves_reserve else 0
    if free - reserve < need:
        kept = f", of which {size(reserve)} stay free" if reserve else ""
        full = f"{directory} has {size(free)} free{kept}; the image may need {size(need)}"
        return refuse(DISK, full, "Free some space, or name another directory")
    return None
