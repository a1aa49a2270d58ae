"""The parts of /proc that psutil lacks, or reads at too high a cost.

Importing psutil takes 14 ms, so nothing on the path of a freeze or a thaw uses it.

Readers raise one of `GONE` when the process has gone, and `PermissionError` when it is not ours to
read. Any other `OSError`, such as a lack of fds, says nothing about the process.
"""

import os
import re
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpttui.model import ProcessId, ServiceThread, Work

ROOT = "/proc"
SERVICE_THREAD_NAME = re.compile(r"cuda[0-9a-f]{11}")
EVENT_THREAD_NAME = "cuda-EvtHandlr"
MAX_COMMAND_BYTES = 4096
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
GONE = (FileNotFoundError, ProcessLookupError)
_PF_EXITING, _PF_FORKNOEXEC, _PF_SIGNALED = 0x4, 0x40, 0x400
_KILL_BIT = 1 << (signal.SIGKILL - 1)


def read(pid: int, name: str, limit: int = 1 << 16) -> str:
    """Reads a small file with one system call."""
    fd = os.open(f"{ROOT}/{pid}/{name}", os.O_RDONLY)
    try:
        return os.read(fd, limit).decode(errors="replace")
    finally:
        os.close(fd)


class Stat(NamedTuple):
    name: str
    state: str
    parent: int
    work: Work
    threads: int
    started: int
    virtual_bytes: int
    exiting: bool  # this one thread has ended, is ending, or has been told to
    only_forked: bool = False  # it has not called exec since

    @property
    def dead(self) -> bool:
        # A main thread that called pthread_exit shows as a zombie while the others live on.
        return self.state in "ZX" and self.threads <= 1


def stat(pid: int, tid: int | None = None) -> Stat:
    # The name may hold ") ", so the last one ends it.
    head, _, tail = read(pid, f"task/{tid}/stat" if tid else "stat").rpartition(") ")
    fields = tail.split()
    if len(fields) < 29:
        raise ProcessLookupError(pid)
    flags, pending_signals = int(fields[6]), int(fields[28])
    return Stat(
        name=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        work=Work(cpu_ticks=int(fields[11]) + int(fields[12]), page_faults=int(fields[7])),
        threads=int(fields[17]),
        started=int(fields[19]),
        virtual_bytes=int(fields[20]),
        exiting=bool(flags & (_PF_EXITING | _PF_SIGNALED) or pending_signals & _KILL_BIT),
        only_forked=bool(flags & _PF_FORKNOEXEC),
    )


def pids() -> list[int]:
    return sorted(int(name) for name in os.listdir(ROOT) if name.isdecimal())


def identify(pid: int) -> ProcessId:
    return ProcessId(pid, stat(pid).started)


def is_alive(process: ProcessId) -> bool:
    """Raises `OSError` if it cannot tell."""
    try:
        now = stat(process.pid)
    except GONE:
        return False
    return now.started == process.started and not now.dead


def may_be_alive(process: ProcessId) -> bool:
    try:
        return is_alive(process)
    except PermissionError:  # hidepid shows that the pid exists, and nothing more
        return True


def has_exited(process: ProcessId) -> bool:
    """Whether it has gone or is going. Raises `OSError` if it cannot tell.

    A large process stays alive for seconds after its exit, while the kernel frees its memory.
    """
    try:
        now = stat(process.pid)
        return now.started != process.started or (now.exiting and _all_threads_exit(process.pid))
    except GONE:
        return True


def _all_threads_exit(pid: int) -> bool:
    """The main thread alone also ends in pthread_exit, and when another thread calls exec."""
    for tid in os.listdir(f"{ROOT}/{pid}/task"):
        with suppress(*GONE):
            if not stat(pid, int(tid)).exiting:
                return False
    return True


def is_known_to_have_exited(process: ProcessId) -> bool:
    try:
        return has_exited(process)
    except OSError:
        return False


def is_process(pid: int) -> bool:
    """Whether the pid is a live process, and not just a thread. Raises `OSError`."""
    try:
        return status(pid).number("Tgid") == pid and not has_exited(identify(pid))
    except GONE:
        return False


class Status:
    """/proc/PID/status or /proc/meminfo, parsed only as far as it is asked."""

    def __init__(self, text: str) -> None:
        self._text = f"\n{text}"

    def words(self, key: str) -> list[str]:
        return self._text.partition(f"\n{key}:")[2].partition("\n")[0].split()

    def number(self, key: str) -> int | None:
        words = self.words(key)
        if not words:
            return None
        return int(words[0]) * (1024 if words[-1] == "kB" else 1)

    @property
    def uid(self) -> int:
        """The real uid, which names the process's owner."""
        return int(self.words("Uid")[0])


def status(pid: int, tid: int | None = None) -> Status:
    return Status(read(pid, f"task/{tid}/status" if tid else "status"))


def soft_limit(pid: int, name: str) -> int | None:
    """A resource limit, by its name in /proc/PID/limits. `None` if it is unlimited."""
    found = re.search(rf"^Max {name} +([0-9]+) ", read(pid, "limits"), re.MULTILINE)
    return int(found[1]) if found else None


def command(pid: int) -> str:
    words = read(pid, "cmdline", MAX_COMMAND_BYTES).rstrip("\0").replace("\0", " ")
    return words or f"[{stat(pid).name}]"


def environment(pid: int) -> dict[str, str] | None:
    """Returns the variables that it started with. Of two entries with one name, the first counts.

    `None` if the process has overwritten it, as setproctitle does to make room for a title, or if
    its main thread has ended.
    """
    try:
        text = read(pid, "environ", 1 << 20)
    except ProcessLookupError:
        return None
    if "\0\0" in text:  # setproctitle stops at the first variable that the process has changed
        return None
    entries = text.split("\0")
    return {name: value for name, _, value in (each.partition("=") for each in entries[::-1])}


def cpu_nanoseconds(pid: int, without_tids: Iterable[int]) -> int | None:
    """The CPU time of a process, less that of some threads. The ticks in `stat` are too coarse."""
    try:
        others = sum(int(read(pid, f"task/{tid}/schedstat").split()[0]) for tid in without_tids)
        return time.clock_gettime_ns(~pid << 3 | 2) - others  # as clock_getcpuclockid(3) numbers it
    except (OSError, IndexError):
        return None


def run_counters(pid: int, tid: int) -> str | None:
    """Returns counters that change whenever the thread runs, or `None` if the kernel has none.

    Unlike most of /proc, this file takes no lock of the process, so the read cannot hang.
    """
    try:
        counters = read(pid, f"task/{tid}/schedstat", 64)
    except OSError:
        return None
    return None if counters.endswith(" 0\n") else counters


def thread_names(pid: int) -> dict[int, str]:
    """Returns the names by tid, oldest thread first."""
    names = {}
    for tid in os.listdir(f"{ROOT}/{pid}/task"):
        with suppress(*GONE):
            names[int(tid)] = read(pid, f"task/{tid}/comm").removesuffix("\n")
    return names


def wait_channel(pid: int, tid: int) -> str | None:
    """Returns where the thread sleeps, or `None` if it runs or the kernel hides that."""
    try:
        channel = read(pid, f"task/{tid}/wchan")
    except (FileNotFoundError, PermissionError):
        return None
    return None if channel in ("", "0") else channel


def service_thread(pid: int, tid: int) -> ServiceThread:
    thread = stat(pid, tid)
    channel = wait_channel(pid, tid)
    stopped = thread.state in "Tt"
    polling = channel is None or "poll" in channel or "select" in channel
    frozen = channel is not None and ("freezer" in channel or "refrigerator" in channel)
    # Slurm stops a job before it applies cgroup v1's freezer, which then changes only the state.
    frozen |= thread.state == "D" and channel == "do_signal_stop"
    idle = stopped or frozen or (thread.state == "S" and polling)
    return ServiceThread(tid, thread.name, not idle, stopped or frozen, channel)


def open_files(pid: int) -> dict[int, str]:
    directory = os.open(f"{ROOT}/{pid}/fd", os.O_RDONLY | os.O_DIRECTORY)
    try:
        files = {}
        for fd in os.listdir(directory):
            with suppress(FileNotFoundError):
                files[int(fd)] = os.readlink(fd, dir_fd=directory)
        return files
    finally:
        os.close(directory)


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    file_id: str
    path: str

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_private_memory(self) -> bool:
        return not self.path and self.permissions == "rw-p"


def mappings(pid: int) -> list[Mapping]:
    found = []
    text = Path(f"{ROOT}/{pid}/maps").read_bytes().decode(errors="replace")
    # Not splitlines(): a path may hold a form feed or a Unicode line separator.
    for line in text.split("\n")[:-1]:
        span, permissions, offset, device, inode, *path = line.split(maxsplit=5)
        start, _, end = span.partition("-")
        found.append(
            Mapping(
                int(start, 16),
                int(end, 16),
                permissions,
                int(offset, 16),
                f"{device}:{inode}",
                "".join(path),
            )
        )
    return found


def own_pid(pid: int) -> int:
    """The pid by which the process knows itself, in its own pid namespace."""
    return int((status(pid).words("NSpid") or [str(pid)])[-1])


def ancestors(pid: int) -> tuple[int, ...]:
    """Lists the visible ancestors, parent first."""
    found: list[int] = []
    with suppress(*GONE, PermissionError):
        while (pid := stat(pid).parent) and pid not in found:
            found.append(pid)
    return tuple(found)
