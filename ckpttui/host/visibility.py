"""Finds the GPUs that a process can use, for when neither NVML nor the ledger names its GPU."""

import os
from collections.abc import Callable

from ckpttui.host import procfs
from ckpttui.model import Gpu

# These schedulers hide GPUs with a cgroup, and number the rest from 0 inside the job.
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


def visible_gpus(pid: int, gpus: tuple[Gpu, ...], device_prefix: str) -> tuple[str, ...]:
    """Returns their UUIDs, or nothing if no GPU can be ruled out."""
    try:
        variable = (procfs.environment(pid) or {}).get
        reachable = [gpu for gpu in gpus if _has_device_file(pid, gpu, device_prefix)]
        numbered = len(reachable) == len(gpus) and _numbers_gpus_as_we_do(pid, gpus, variable)
        chosen = _chosen(variable("CUDA_VISIBLE_DEVICES") or "", gpus, numbered)
    except OSError:
        return ()
    found = chosen or reachable
    return tuple(gpu.uuid for gpu in found) if len(found) < len(gpus) else ()


def _has_device_file(pid: int, gpu: Gpu, device_prefix: str) -> bool:
    """A container gets only the files of its own GPUs."""
    if gpu.minor is None:
        return True
    try:
        os.lstat(f"{procfs.ROOT}/{pid}/root{device_prefix}{gpu.minor}")
    except FileNotFoundError:
        return False
    return True


def _numbers_gpus_as_we_do(
    pid: int, gpus: tuple[Gpu, ...], variable: Callable[[str], str | None]
) -> bool:
    # NVML counts by bus id. CUDA puts the fastest first, which gives the same order if all are
    # alike.
    alike = len({(gpu.name, gpu.chip) for gpu in gpus}) == 1
    by_bus = alike or variable("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not by_bus or any(gpu.problem or gpu.mig for gpu in gpus):
        return False
    if procfs.read(pid, "cgroup") == procfs.read(os.getpid(), "cgroup"):
        return True
    mounts = {os.readlink(f"{procfs.ROOT}/{each}/ns/mnt") for each in (pid, os.getpid())}
    return len(mounts) == 1 and not any(map(variable, _JOB_VARIABLES))


def _chosen(setting: str, gpus: tuple[Gpu, ...], numbered: bool) -> list[Gpu]:
    """Parses CUDA_VISIBLE_DEVICES. Returns nothing unless each entry names exactly one GPU."""
    chosen = {}
    for entry in (entry.strip().lower() for entry in setting.split(",")):
        if entry.startswith("gpu-"):
            matches = [gpu for gpu in gpus if gpu.uuid.lower().startswith(entry)]
        else:
            matches = [gpu for gpu in gpus if numbered and str(gpu.index) == entry]
        if len(matches) != 1:
            return []
        chosen[matches[0].uuid] = matches[0]
    return list(chosen.values())
