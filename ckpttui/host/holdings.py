"""What a process holds of the GPU and of the host, from its costlier /proc files."""

import resource
from contextlib import suppress
from typing import NamedTuple

import psutil

from ckpttui.host import cgroups, procfs
from ckpttui.host.discovery import Threads
from ckpttui.model import Limit, Span, Traits

BOOST_STATUS_FILE = "/memfd:ckpttui-boost-status"


class Holdings(NamedTuple):
    nvidia_fds: int | None = None
    nvidia_vmas: int | None = None
    uvm_mappings: int = 0
    private_memory: tuple[Span, ...] | None = None
    ipc_files: frozenset[str] = frozenset()
    boost_fd: int | None = None


def read_holdings(pid: int, device_prefix: str) -> Holdings:
    try:
        files = procfs.open_files(pid)
        mappings = procfs.mappings(pid)
    except PermissionError:
        return Holdings()
    nvidia = [each.path for each in mappings if each.path.startswith(device_prefix)]
    return Holdings(
        nvidia_fds=sum(path.startswith(device_prefix) for path in files.values()),
        nvidia_vmas=len(nvidia),
        uvm_mappings=nvidia.count(f"{device_prefix}-uvm"),
        private_memory=tuple(Span(x.start, x.size) for x in mappings if x.is_private_memory),
        ipc_files=frozenset(each.file_id for each in mappings if "/cuda.shm." in each.path),
        boost_fd=boost_status_fd(pid, files),
    )


def largest_addition(before: tuple[Span, ...], after: tuple[Span, ...]) -> Span | None:
    """The longest run of new addresses, even if the kernel merged it with an older mapping."""
    additions = []
    for span in set(after) - set(before):
        start = span.start
        for old in (old for old in before if old.start < span.end and span.start < old.end):
            additions.append(Span(start, old.start - start))
            start = old.end
        additions.append(Span(start, span.end - start))
    return max((each for each in additions if each.size > 0), key=lambda x: x.size, default=None)


def boost_status_fd(pid: int, files: dict[int, str]) -> int | None:
    """A forked child inherits the fd, so the name carries its owner's pid."""
    found = {path: fd for fd, path in files.items() if path.startswith(BOOST_STATUS_FILE)}
    if not found:
        return None
    own_pid = (procfs.status(pid).words("NSpid") or [str(pid)])[-1]
    return found.get(f"{BOOST_STATUS_FILE}-{own_pid} (deleted)")


def read_traits(pid: int, threads: Threads, holdings: Holdings) -> Traits:
    limits = list(cgroups.memory_limits(pid))
    with suppress(psutil.Error):
        address_space = psutil.Process(pid).rlimit(resource.RLIMIT_AS)[0]
        if address_space != resource.RLIM_INFINITY:
            room = max(0, address_space - procfs.stat(pid).virtual_bytes)
            limits.append(Limit(f"RLIMIT_AS of {pid}", room))
    world_size = ""
    with suppress(PermissionError):
        world_size = procfs.environment_variable(pid, "WORLD_SIZE") or ""
    status = procfs.status(pid)
    return Traits(
        thp_disabled=status.number("THP_enabled") == 0,
        tracer_pid=status.number("TracerPid")
        or procfs.status(pid, threads.service_tid).number("TracerPid")
        or 0,
        cgroup_frozen=cgroups.is_frozen(pid),
        limits=tuple(limits),
        world_size=int(world_size) if world_size.isdecimal() and len(world_size) < 9 else None,
        uvm_mappings=holdings.uvm_mappings,
    )
