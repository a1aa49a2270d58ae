"""Matches NVML's pids with the processes in /proc. The two need not share a PID namespace."""

import os

from msgspec.structs import replace

from ckpttui.host.orphans import Orphan
from ckpttui.model import Gpu, Process, Share, State, total_bytes
from ckpttui.support.command_line import shorten
from ckpttui.support.text import size

# A process that has only called cuInit maps this much of a GPU. One with a context maps about 30.
_VMAS_WITHOUT_CONTEXT = 3


def attribute(
    processes: list[Process], gpus: tuple[Gpu, ...]
) -> tuple[list[Process], tuple[Share, ...]]:
    """Returns the CUDA processes with their GPU memory, and the shares that match no process."""
    by_pid: dict[int, tuple[Share, ...]] = {}
    for share in (share for gpu in gpus for share in gpu.shares or ()):
        by_pid[share.pid] = (*by_pid.get(share.pid, ()), share)

    # A process with no NVIDIA fd is not the one that NVML means: that one has the same pid in
    # another namespace.
    owners = {each.pid for each in processes if each.pid in by_pid and each.usage.nvidia_fds != 0}
    unmatched = tuple(share for pid in by_pid.keys() - owners for share in by_pid[pid])
    complete = bool(gpus) and all(gpu.shares is not None for gpu in gpus)

    def shares_of(process: Process) -> tuple[Share, ...] | None:
        if process.pid in owners:
            return by_pid[process.pid]
        # NVML omits a process during its whole restore.
        if not complete or (process.service and process.service.busy):
            return None
        holds_nothing = process.state is State.CHECKPOINTED or process.usage.nvidia_fds == 0
        # Inside a container, some drivers list no pid at all.
        has_context = (process.usage.nvidia_vmas or 0) > _VMAS_WITHOUT_CONTEXT * len(gpus)
        unlisted = has_context and any(gpu.unlisted_bytes for gpu in gpus)
        return None if (unmatched or unlisted) and not holds_nothing else ()

    cuda = [each for each in processes if each.service or each.pid in owners]
    return [replace(each, shares=shares_of(each)) for each in cuda], unmatched


def describe_unmatched(unmatched: tuple[Share, ...], orphans: tuple[Orphan, ...]) -> str:
    pids = sorted({share.pid for share in unmatched})
    some = ", ".join(map(str, pids[:4])) + (", …" if len(pids) > 4 else "")
    held = f"{some}: {size(total_bytes(unmatched))}"
    listed = f"NVML lists pids that have ended or cannot be seen from here ({held})"
    if not orphans:
        return f"{listed}. {how_to_see_every_pid()}."
    first, others = orphans[0], f" and {len(orphans) - 1} more" if orphans[1:] else ""
    return (
        f"{listed}. A CUDA process has ended, and its GPU memory is kept by what it forked: "
        f"{first.id.pid} ({shorten(first.command, 40)}){others}. "
        f"To free it, run: kill {' '.join(str(each.id.pid) for each in orphans)}"
    )


def how_to_see_every_pid() -> str:
    advice = "In a container, use --pid=host"
    if os.geteuid():
        return f"{advice}; under hidepid, or to find another user's forked child, use sudo"
    return advice
