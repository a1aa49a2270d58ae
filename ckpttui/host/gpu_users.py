"""Tells what else may use a process's GPU memory, without a CUDA call that the guard could hold."""

import re
from collections.abc import Collection
from pathlib import Path

_MODULES = Path("/sys/module")
# With one of these, a device takes GPU pages from the kernel, and libcuda is not asked.
_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem", "efa_nv_peermem", "gdrdrv", "nvidia_fs")
_RDMA_DEVICES = ("infiniband/uverbs",)
# These drivers take GPU pages by themselves.
_DIRECT_DEVICES = ("gdrdrv", "nvidia-fs", "cxi", "hfi1_")
_LIBRARIES = {
    "a video codec": re.compile(r"/lib(nvcuvid|nvidia-(encode|opticalflow|fbc))\.so"),
    "OptiX": re.compile(r"/lib(nvoptix|nvidia-rtcore)\.so"),
    "a graphics API": re.compile(r"/lib(nvidia-e?glcore|vdpau_nvidia)\.so"),
}


def has_peer_memory() -> bool:
    return any((_MODULES / name).exists() for name in _PEER_MEMORY_MODULES)


def unguarded_user(files: Collection[str], mapped: Collection[str], devices: str) -> str | None:
    """`devices` is the folder of the device files.

    Without peer memory, a NIC needs a handle from libcuda, and the helper sees that call. Where the
    driver's own module cannot be seen, neither could that one.
    """
    if _has_open(files, devices, _DIRECT_DEVICES) or (
        _has_open(files, devices, _RDMA_DEVICES)
        and (has_peer_memory() or not (_MODULES / "nvidia").exists())
    ):
        return "a NIC or another device"
    return next((name for name, x in _LIBRARIES.items() if any(map(x.search, mapped))), None)


def _has_open(files: Collection[str], devices: str, names: tuple[str, ...]) -> bool:
    prefixes = tuple(f"{devices}/{name}" for name in names)
    return any(path.startswith(prefixes) for path in files)
