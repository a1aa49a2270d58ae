"""Keeps operators out of each other's way. The kernel drops these locks when their holder dies."""

import errno
import fcntl
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ckpttui.support.py310 import Self

_READABLE_BY_ALL = 0o444
_FLOCK_LINE = re.compile(r"^\d+: FLOCK +\w+ +\w+ +(\d+) (\w+):(\w+):(\d+) ", re.MULTILINE)


class LockHeld(Exception):
    """`holder` is a pid, or None where the kernel does not show it to us."""

    def __init__(self, path: Path, holder: int | None) -> None:
        super().__init__(f"{path} is locked")
        self.path, self.holder = path, holder


class Locks:
    def __init__(self, shared_directory: Path) -> None:
        self._directory = shared_directory
        self._processes: dict[int, int | None] = {}
        self._gpu_files: dict[Path, int] = {}
        self._gpus: dict[str, str | None] = {}  # each with the warning about its lock, if any

    def __contains__(self, pid: int) -> bool:
        return pid in self._processes

    def take_process(self, pid: int) -> bool:
        """False if somebody holds it. Raises `OSError` if that cannot be told."""
        if pid in self._processes:
            return True
        try:
            # The lock is on /proc/PID/fd, which only the process's owner and root can open.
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
        """For a restore, since two of them could each find room for one. Returns any warnings.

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
                raise  # only we are short, so others would go on using the file
            # Whoever else meets this obstacle falls back on the same directory.
            directory = next(each for each in path.absolute().parents if os.path.isdir(each))
            reason = "It is a symlink" if error.errno == errno.ELOOP else error.strerror
            warning = f"The GPU's lock {path} is unusable: {reason}. Locking {directory} instead"
            path, fd = directory, os.open(directory, os.O_RDONLY)
        if path in self._gpu_files:
            os.close(fd)
        else:
            self._gpu_files[path] = fd
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LockHeld(path, next(iter(holders_of(os.fstat(fd))), None)) from None
        return warning

    def _release_gpus(self) -> None:
        self._gpus.clear()
        while self._gpu_files:
            os.close(self._gpu_files.popitem()[1])


class FurtherLocks(Locks):
    """For a part of a longer transition, which holds the locks of some processes throughout."""

    def __init__(self, shared_directory: Path, held: Locks | None) -> None:
        super().__init__(shared_directory)
        self._held = held

    def _holds(self, pid: int) -> bool:
        return self._held is not None and pid in self._held

    def __contains__(self, pid: int) -> bool:
        return self._holds(pid) or super().__contains__(pid)

    def take_process(self, pid: int) -> bool:
        return self._holds(pid) or super().take_process(pid)


def holders_of(file: os.stat_result) -> list[int]:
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
