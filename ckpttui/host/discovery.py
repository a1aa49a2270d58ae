"""Finds the processes with a service thread, without reading every thread's name each time."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ckpttui.host import procfs
from ckpttui.model import Target

# A thread can be replaced, or renamed, with no change in the count. Each process is therefore read
# again once in this many scans.
_SCANS_PER_REREAD = 16


class Threads(NamedTuple):
    service_tid: int | None
    event_tid: int | None
    names: frozenset[str]

    @property
    def use_nccl(self) -> bool:
        """Every PyTorch process maps libnccl; only one that uses it has these threads."""
        return any(name.startswith(("pt_nccl_", "NCCL ")) for name in self.names)


class _Seen(NamedTuple):
    fingerprint: tuple[int, int]
    threads: Threads


def read_threads(pid: int) -> Threads:
    names = procfs.thread_names(pid)
    # A thread inherits its creator's name, so the oldest with the name is the real one.
    service = (tid for tid, name in names.items() if procfs.SERVICE_THREAD_NAME.fullmatch(name))
    event = (tid for tid, name in names.items() if name == procfs.EVENT_THREAD_NAME)
    return Threads(next(service, None), next(event, None), frozenset(names.values()))


class Found(NamedTuple):
    threads: dict[int, Threads]
    unreadable: dict[int, OSError]


def target_of(pid: int) -> Target:
    return Target(
        procfs.identify(pid), procfs.service_thread(pid, read_threads(pid).service_tid or 0)
    )


class Discovery:
    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self._scans = 0

    def scan(self, pids: Iterable[int], always: set[int]) -> Found:
        """Finds the pids that have a service thread. Those in `always` are included anyway."""
        self._scans += 1
        seen = {}
        unreadable = {}
        for pid in pids:
            try:
                tasks = os.stat(f"{procfs.ROOT}/{pid}/task")
                # The directory has two links, and one more for each thread.
                if tasks.st_nlink == 3 and pid not in always:
                    continue
                fingerprint = (tasks.st_ino, tasks.st_nlink)
                known = self._seen.get(pid)
                if (
                    known is None
                    or known.fingerprint != fingerprint
                    or (pid + self._scans) % _SCANS_PER_REREAD == 0
                    or (pid in always and known.threads.service_tid is None)
                ):
                    known = _Seen(fingerprint, read_threads(pid))
                seen[pid] = known
            except (*procfs.GONE, PermissionError):  # hidepid hides other users' processes
                continue
            except OSError as error:
                unreadable[pid] = error
                if pid in self._seen:
                    seen[pid] = self._seen[pid]
        self._seen = seen
        threads = {
            pid: known.threads
            for pid, known in seen.items()
            if known.threads.service_tid or pid in always
        }
        return Found(threads, unreadable)

    def scan_only(self, pids: Iterable[int], always: set[int]) -> Found:
        """Like `scan`, for some of the host's pids. What is known of the others is kept."""
        earlier = self._seen
        found = self.scan({*pids, *always}, always)
        self._seen = earlier | self._seen
        return found
