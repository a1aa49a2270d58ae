"""Finds out which messages a process's service thread understands.

That depends on the libcuda that the process has mapped. In a container with a compatibility
package, this is not the host driver's. A message in the wrong dialect hangs the thread for good.
"""

import functools
import os
import re
import stat
from enum import Enum, auto

from ckpttui.errors import DriverError
from ckpttui.host import procfs
from ckpttui.model import ProcessId, Target

_VERSION_IN_NAME = re.compile(r"/libcuda\.so\.(\d{3})\b[^/]*$")
_VERSION_IN_FILE = re.compile(rb"Version (\d{3})\.[\d.]+ Copyright \(C\) \d+ NVIDIA")
_SEARCHED_BYTES = 32 << 20  # the notice lies about 20 MiB into the file


class Dialect(Enum):
    SHARED_PIPE = auto()  # every client's messages and answers go through one pair of pipes
    CHANNELS = auto()  # each client asks for a private pair


DIALECTS = {
    575: Dialect.SHARED_PIPE,
    580: Dialect.CHANNELS,
    590: Dialect.CHANNELS,
    595: Dialect.CHANNELS,
}


def branch_of(target: Target) -> int:
    """Returns 580 for libcuda 580.178.04. Raises `OSError`, or `DriverError` if it is unknown."""
    return _remembered_branch(target.id, target.service.tid)


def understand_each_other(branch: int, other: int) -> bool:
    return branch == other or (branch in DIALECTS and DIALECTS[branch] is DIALECTS.get(other))


@functools.lru_cache(maxsize=4096)
def _remembered_branch(process: ProcessId, service_tid: int) -> int:
    """`service_tid` is part of the cache's key, since an exec changes it but keeps the pid."""
    return mapped_branch(process.pid)


def mapped_branch(pid: int) -> int:
    paths = {each.path for each in procfs.mappings(pid) if "/libcuda.so" in each.path}
    named = {int(found[1]) for found in map(_VERSION_IN_NAME.search, paths) if found}
    branches = named or {_branch_in_file(f"{procfs.ROOT}/{pid}/root{path}") for path in paths}
    if len(branches) != 1 or not (branch := branches.pop()):
        raise DriverError(
            "the version of its libcuda cannot be told, so no message is known to be safe. "
            "Use the cuda-checkpoint that came with that library"
        )
    return branch


def _branch_in_file(path: str) -> int:
    """Reads the version from a libcuda whose file name lacks it. Returns 0 if there is none."""
    try:
        handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except FileNotFoundError:
        return 0
    try:
        # The process chose the path, and opening a device or a FIFO could have effects.
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            return 0
        with open(f"/proc/self/fd/{handle}", "rb") as file:
            found = _VERSION_IN_FILE.search(file.read(_SEARCHED_BYTES))
    finally:
        os.close(handle)
    return int(found[1]) if found else 0
