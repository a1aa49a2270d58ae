"""Reads the files, devices and sockets of a process tree that matter to CRIU."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from ckpttui.host import procfs
from ckpttui.model import ProcessId
from ckpttui.saved import namespaces
from ckpttui.saved.criu import SHARED_MEMORY, name_of
from ckpttui.saved.manifest import Stream, Surroundings
from ckpttui.saved.namespaces import Namespace

_TERMINAL = re.compile(r"/dev/(pts/\d+|ptmx|tty\w*|console)")
_EPOLL = "anon_inode:[eventpoll]"


class TreeProcess(NamedTuple):
    id: ProcessId
    paths: frozenset[str]  # These are the files that it has open or mapped.
    shared_names: frozenset[str]  # These are the files in /dev/shm that it maps for writing.
    streams: frozenset[str]  # These are its standard streams.
    watched: frozenset[str]  # These are the files that it waits for with epoll.
    in_container: bool
    forked_from: int | None  # This is its parent, unless it has executed another program since.

    def terminal_in_use(self, root: "TreeProcess") -> str | None:
        """A terminal that no plain file could replace, as one can the root's standard streams."""
        used = (self.paths - root.streams) | self.watched
        return next(filter(_TERMINAL.fullmatch, used), None)

    @property
    def has_nvml(self) -> bool:
        return any("/libnvidia-ml.so" in path for path in self.paths)

    @property
    def uses_io_uring(self) -> bool:
        return "anon_inode:[io_uring]" in self.paths

    def devices(self, prefix: str) -> list[str]:
        return sorted(path for path in self.paths if path.startswith(prefix))


def read(root: int) -> list[TreeProcess]:
    """Lists the tree, root first. Raises `OSError` if the root has gone or one is unreadable."""
    processes = [read_process(root)]
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(root).children(recursive=True):
            with suppress(*procfs.GONE):
                processes.append(read_process(child.pid))
    return processes


def resident_bytes(pids: tuple[int, ...], inside: Namespace = namespaces.OURS) -> int:
    """Adds up the memory that no file on disk backs, which is what CRIU saves."""
    total = 0
    for pid in pids:
        with suppress(*procfs.GONE):
            status = inside.status(pid)
            total += (status.number("RssAnon") or 0) + (status.number("RssShmem") or 0)
    return total


def surroundings(processes: list[TreeProcess]) -> Surroundings:
    root, ends = processes[0].id.pid, set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            connections = psutil.Process(process.id.pid).net_connections("tcp")
            ends |= {
                (_endpoint(each.laddr), _endpoint(each.raddr)) for each in connections if each.raddr
            }
    return Surroundings(
        leads_session=os.getsid(root) == root,
        has_internal_tcp=any((remote, local) in ends for local, remote in ends),
        streams=tuple(filter(None, (_stream(root, fd) for fd in range(3)))),
        has_terminal=any(map(_TERMINAL.fullmatch, processes[0].streams)),
    )


def _endpoint(address: tuple[str, int] | tuple[()]) -> tuple[str, int] | None:
    # A listener for both protocols sees an IPv4 address in IPv6's form.
    return (address[0].removeprefix("::ffff:"), address[1]) if address else None


def _stream(pid: int, fd: int) -> Stream | None:
    link = f"{procfs.ROOT}/{pid}/fd/{fd}"
    try:
        target, found = os.readlink(os.fsencode(link)), os.stat(link)
    except FileNotFoundError:
        return None
    if target.startswith((b"pipe:", b"socket:")):
        return Stream(fd, target)
    if _TERMINAL.fullmatch(os.fsdecode(target)):
        return Stream(fd, name_of(target))
    # CRIU refuses a file that has grown since the save, unless it is open only to append.
    flags = int(procfs.Status(procfs.read(pid, f"fdinfo/{fd}")).words("flags")[0], 8)
    appends = flags & (os.O_APPEND | os.O_ACCMODE) == os.O_APPEND | os.O_WRONLY
    if fd and stat.S_ISREG(found.st_mode) and found.st_nlink and not appends:
        return Stream(fd, name_of(target))
    return None


def read_process(pid: int) -> TreeProcess:
    mappings, files, found = procfs.mappings(pid), procfs.open_files(pid), procfs.stat(pid)
    shared = {each.path for each in mappings if each.permissions == "rw-s"}
    return TreeProcess(
        procfs.identify(pid),
        frozenset([*files.values(), *(each.path for each in mappings)]),
        frozenset(
            os.path.relpath(path, SHARED_MEMORY)
            for path in shared
            if path.startswith(f"{SHARED_MEMORY}/") and not path.endswith(" (deleted)")
        ),
        frozenset(files[fd] for fd in range(3) if fd in files),
        frozenset(files[fd] for fd in _watched_fds(pid, files) if fd in files),
        not namespaces.of(pid).holds(pid),
        found.parent if found.only_forked else None,
    )


def _watched_fds(pid: int, files: dict[int, str]) -> Iterator[int]:
    for fd in (fd for fd, path in files.items() if path == _EPOLL):
        with suppress(FileNotFoundError):
            yield from map(int, re.findall(r"tfd:\s*(\d+)", procfs.read(pid, f"fdinfo/{fd}")))
