"""Finds the forked children that keep a dead CUDA process's GPU memory.

A child that was forked without an exec, such as a DataLoader worker, inherits its parent's NVIDIA
files. The driver frees the parent's memory only when the last of them is closed, and until then
NVML lists it under the dead parent's pid.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from ckpttui.host import procfs
from ckpttui.host.holdings import read_holdings
from ckpttui.model import ProcessId


class Orphan(NamedTuple):
    id: ProcessId
    command: str


def find(device_prefix: str, cuda_pids: Collection[int]) -> tuple[Orphan, ...]:
    """`cuda_pids` have a service thread. A fork of one of those keeps nothing while that lives."""
    found = []
    for pid in procfs.pids():
        with suppress(PermissionError, *procfs.GONE):
            stat = procfs.stat(pid)
            if not stat.only_forked or stat.exiting or pid in cuda_pids:
                continue
            if not read_holdings(pid, device_prefix).cuda_is_initialised:
                continue
            if not any(each in cuda_pids for each in procfs.ancestors(pid)):
                found.append(Orphan(ProcessId(pid, stat.started), procfs.command(pid)))
    return tuple(found)


def holder_name(orphans: tuple[Orphan, ...]) -> str:
    """For a pid that NVML lists and /proc lacks. Nothing shows which child was whose."""
    others = f" +{len(orphans) - 1}" if orphans[1:] else ""
    return f"probably kept by {orphans[0].id.pid}{others}"
