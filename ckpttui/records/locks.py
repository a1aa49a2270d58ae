"""Every lock that ckpttui processes take. The kernel drops each one when its holder dies.

A process's locks are on directories in /proc that only its owner and root can open.
"""

import errno
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckpttui.host import procfs
from ckpttui.model import ProcessId
from ckpttui.support.py310 import Self

_BRIEF_WAIT = 0.04
_READABLE_BY_ALL = 0o444
_FLOCK_LINE = re.compile(r"^\d+: FLOCK +\w+ +\w+ +(\d+) (\w+):(\w+):(\d+) ", re.MULTILINE)


class LockHeld(Exception):
    """`holder` is a pid, or None where the kernel does not show it to us."""

    def __init__(self, path: Path, holder: int | None) -> None:
        super().__init__(f"{path} is locked")
        self.path, self.holder = path, holder


class Locks:
    """The locks that a transition holds: on its processes, and on the GPUs that it fills."""

    def __init__(self, shared_directory: Path, held: "Locks | None" = None) -> None:
        """A part of a longer transition passes that one's locks as `held`."""
        self._directory, self._held = shared_directory, held
        self._processes: dict[int, int | None] = {}
        self._gpu_files: dict[Path, int] = {}
        self._gpus: dict[str, str | None] = {}  # each with the warning about its lock, if any

    def __contains__(self, pid: int) -> bool:
        return pid in self._processes or (self._held is not None and pid in self._held)

    def take_process(self, pid: int) -> bool:
        """Returns False if somebody else holds the lock. Raises `OSError`."""
        if pid in self:
            return True
        try:
            fd = os.open(f"/proc/{pid}/fd", os.O_RDONLY)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            self._processes[pid] = None  # no step can reach it either, and the plan says why
            return True
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(fd)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self._processes[pid] = fd
        return True

    def take_gpus(self, uuids: Iterable[str]) -> list[str]:
        """Locks the GPUs, so that two restores cannot count on the same room. Returns warnings.

        Raises `LockHeld` or `OSError`, and then holds no GPU at all: two runners that each kept
        one while they waited for the other's would wait for ever.
        """
        wanted = sorted(uuids)
        try:
            for uuid in wanted:
                if uuid not in self._gpus:
                    self._gpus[uuid] = self._take_gpu(uuid)
        except (LockHeld, OSError):
            self._release_gpus()
            raise
        return [warning for uuid in wanted if (warning := self._gpus[uuid])]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release_gpus()
        for fd in self._processes.values():
            if fd is not None:
                os.close(fd)

    def _take_gpu(self, uuid: str) -> str | None:
        path = self._directory / f"ckpttui-{re.sub(r'[^A-Za-z0-9-]', '', uuid)}.lock"
        warning = None
        try:
            fd = _open_lock_file(path)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise  # Only this process lacks resources, so the others still lock the file.
            # Whoever else meets this obstacle falls back on the same directory.
            directory = next(each for each in path.absolute().parents if os.path.isdir(each))
            reason = "It is a symlink" if error.errno == errno.ELOOP else error.strerror
            warning = f"The GPU's lock {path} is unusable: {reason}. Locking {directory} instead"
            path, fd = directory, os.open(directory, os.O_RDONLY)
        if path in self._gpu_files:
            os.close(fd)
        else:
            self._gpu_files[path] = fd
            if not try_lock(fd):
                raise LockHeld(path, next(iter(_holders_of(os.fstat(fd))), None))
        return warning

    def _release_gpus(self) -> None:
        self._gpus.clear()
        while self._gpu_files:
            os.close(self._gpu_files.popitem()[1])


def join_queue(pid: int) -> int:
    """Shows that a request is queued for the process, until the returned fd is closed."""
    fd = os.open(f"/proc/{pid}/ns", os.O_RDONLY)
    try_lock(fd, fcntl.LOCK_SH)
    return fd


def queued_for(pid: int) -> set[ProcessId]:
    """The workers that have joined the process's queue."""
    runners = set()
    with suppress(*procfs.GONE):
        for holder in _holders_of(os.stat(f"/proc/{pid}/ns")):
            with suppress(*procfs.GONE):
                runners.add(procfs.identify(holder))
    return runners


def try_lock(fd: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(fd: int) -> bool:
    return not try_lock(fd, fcntl.LOCK_SH)


def lock_briefly(fd: int) -> None:
    """Waits briefly for the lock and then goes on without it, since any user could hold it."""
    until = time.monotonic() + _BRIEF_WAIT
    while not try_lock(fd) and time.monotonic() < until:
        time.sleep(_BRIEF_WAIT / 20)


def _holders_of(file: os.stat_result) -> list[int]:
    """The pids that hold a `flock` on the file, as far as /proc/locks shows them."""
    try:
        lines = _FLOCK_LINE.findall(Path("/proc/locks").read_text())
    except (FileNotFoundError, PermissionError):
        return []
    return [
        int(pid)
        for pid, major, minor, inode in lines
        if (os.makedev(int(major, 16), int(minor, 16)), int(inode)) == (file.st_dev, file.st_ino)
        if int(pid)  # 0 stands for a process in another PID namespace
    ]


def _open_lock_file(path: Path) -> int:
    if not os.path.lexists(path):
        _create_for_all(path)
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    mode = os.fstat(fd).st_mode
    # Root could open any file, but must end up with the same lock as everybody else.
    if not stat.S_ISREG(mode) or mode & _READABLE_BY_ALL != _READABLE_BY_ALL:
        os.close(fd)
        raise OSError(errno.EINVAL, "It is not a file that every user can read")
    return fd


def _create_for_all(path: Path) -> None:
    """The name appears only once the file has its mode, whatever the umask."""
    draft = path.with_name(f"ckpttui-{os.urandom(8).hex()}.draft")
    with draft.open("x") as file:
        try:
            os.fchmod(file.fileno(), _READABLE_BY_ALL)
            with suppress(FileExistsError):
                os.link(draft, path)
        finally:
            draft.unlink()
