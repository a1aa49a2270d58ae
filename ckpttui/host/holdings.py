"""Reads a process's fds, mappings and limits, which are the costly parts of /proc."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ckpttui.host import cgroups, gpu_users, procfs
from ckpttui.host.discovery import Threads
from ckpttui.model import Goal, Limit, Record, Span, Traits

HELPER_STATUS_FILE = "/memfd:ckpttui-boost-status"
_FDS_WHEN_STRANDED = 5
# NVML, OpenGL, EGL, Vulkan and the video codecs open NVIDIA's devices too, and a freeze leaves
# their fds open.
_OTHER_NVIDIA_LIBRARY = re.compile(
    r"/lib(nvidia-(ml|e?glcore|glsi|encode|fbc|opencl)|(EGL|GLX|vdpau)_nvidia|nvcuvid)\.so"
)
_VIDEO_CODEC = re.compile(r"/lib(nvidia-encode|nvcuvid)\.so")
_XLA = re.compile(r"/(jaxlib/|jax_plugins/|libjax|xla_(cuda|extension)|(lib)?pjrt_|_XLAC)")


class Holdings(NamedTuple):
    nvidia_fds: int | None = None
    nvidia_vmas: int | None = None
    private_memory: tuple[Span, ...] | None = None
    ipc_files: frozenset[str] = frozenset()
    helper_fd: int | None = None
    holds_uvm: bool = False
    maps_to_write: bool = False  # one of NVIDIA's devices
    has_other_nvidia_library: bool = False
    has_xla: bool = False
    has_video_codec: bool = False
    unguarded_user: str | None = None
    code: tuple[procfs.Mapping, ...] = ()

    @property
    def cuda_is_initialised(self) -> bool | None:
        """NVML opens the UVM device too, but maps only to read. OpenGL leaves UVM closed."""
        return None if self.nvidia_vmas is None else self.maps_to_write and self.holds_uvm


def read_holdings(pid: int, device_prefix: str) -> Holdings:
    try:
        files = procfs.open_files(pid)
        mappings = procfs.mappings(pid)
    except PermissionError:
        return Holdings()
    if not mappings:  # its main thread has ended, and /proc shows both only through that one
        return Holdings()
    nvidia = [each for each in mappings if each.path.startswith(device_prefix)]
    paths, devices = {each.path for each in mappings}, os.path.dirname(device_prefix)
    return Holdings(
        nvidia_fds=sum(path.startswith(device_prefix) for path in files.values()),
        nvidia_vmas=len(nvidia),
        private_memory=tuple(Span(x.start, x.size) for x in mappings if x.is_private_memory),
        ipc_files=frozenset(each.file_id for each in mappings if "/cuda.shm." in each.path),
        helper_fd=helper_status_fd(pid, files),
        holds_uvm=f"{device_prefix}-uvm" in files.values(),
        maps_to_write=any("w" in each.permissions for each in nvidia),
        has_other_nvidia_library=any(map(_OTHER_NVIDIA_LIBRARY.search, paths)),
        has_xla=any(map(_XLA.search, paths)),
        has_video_codec=any(map(_VIDEO_CODEC.search, paths)),
        unguarded_user=gpu_users.unguarded_user(files.values(), paths, devices),
        code=tuple(each for each in mappings if "x" in each.permissions),
    )


def shows_failed_restore(holdings: Holdings, record: Record | None) -> bool:
    """Whether the NVIDIA fds of a checkpointed process are what a failed restore left behind.

    Other libraries open the same devices, so at least two of three signs must point to a restore.
    """
    restoring = (Goal.THAW, Goal.RESTORE, Goal.SWAP)
    tried = record is not None and record.goal in restoring
    signs = (tried, holdings.holds_uvm, not holdings.has_other_nvidia_library)
    return (holdings.nvidia_fds or 0) >= _FDS_WHEN_STRANDED and sum(signs) >= 2


def holder_name(pid: int, device_prefix: str) -> str | None:
    """Returns the command of a pid that NVML lists, or `None` if it is another process here."""
    with suppress(PermissionError):  # a display server is usually root's
        if not any(path.startswith(device_prefix) for path in procfs.open_files(pid).values()):
            return None
    return procfs.command(pid)


def largest_addition(before: tuple[Span, ...], after: tuple[Span, ...]) -> Span | None:
    """Finds the longest new address range, even if the kernel merged it with an older mapping."""
    additions = []
    for span in set(after) - set(before):
        start = span.start
        for old in (old for old in before if old.start < span.end and span.start < old.end):
            additions.append(Span(start, old.start - start))
            start = old.end
        additions.append(Span(start, span.end - start))
    return max((each for each in additions if each.size > 0), key=lambda x: x.size, default=None)


def helper_status_fd(pid: int, files: dict[int, str]) -> int | None:
    """A forked child inherits the fd, so the name carries its owner's pid."""
    found = {path: fd for fd, path in files.items() if path.startswith(HELPER_STATUS_FILE)}
    if not found:
        return None
    return found.get(f"{HELPER_STATUS_FILE}-{procfs.own_pid(pid)} (deleted)")


class LimitReader:
    """For one moment: processes that are in the same cgroups get the same figures."""

    def __init__(self) -> None:
        self._by_cgroups: dict[str, list[Limit]] = {}

    def read(self, pid: int) -> tuple[Limit, ...]:
        limits = []
        if theirs := self._of_cgroups(pid):
            ours = {each.name for each in self._of_cgroups(os.getpid())}
            limits = [replace(x, covers_ckpttui=x.name in ours) for x in theirs]
        if (address_space := procfs.soft_limit(pid, "address space")) is not None:
            used = procfs.stat(pid).virtual_bytes + cgroups.reserve_under(address_space)
            room = max(0, address_space - used)
            limits.append(Limit(f"RLIMIT_AS of {pid}", room, on_addresses=True))
        return tuple(limits)

    def _of_cgroups(self, pid: int) -> list[Limit]:
        if (groups := procfs.read(pid, "cgroup")) not in self._by_cgroups:
            self._by_cgroups[groups] = list(cgroups.memory_limits(pid))
        return self._by_cgroups[groups]


def read_traits(pid: int, threads: Threads, limits: LimitReader) -> Traits:
    environment = None
    with suppress(PermissionError):
        environment = procfs.environment(pid)
    world_size = (environment or {}).get("WORLD_SIZE", "")
    status = procfs.status(pid)
    return Traits(
        thp_disabled=status.number("THP_enabled") == 0,
        tracer_pid=status.number("TracerPid")
        or procfs.status(pid, threads.service_tid).number("TracerPid")
        or 0,
        cgroup_frozen=cgroups.is_frozen(pid),
        limits=limits.read(pid),
        limits_hidden=cgroups.hides_limits(pid),
        world_size=int(world_size) if world_size.isdecimal() and len(world_size) < 9 else None,
        file_size_limit=procfs.soft_limit(pid, "file size"),
    )
