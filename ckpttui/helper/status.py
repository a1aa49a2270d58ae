"""Reads and writes the page that the helper shares with ckpttui."""

import ctypes
import fcntl
import functools
import os
import stat
import threading
from contextlib import suppress

from ckpttui.errors import HelperHindered, HelperUnavailable
from ckpttui.helper.futex import Mapping, SharedWord
from ckpttui.helper.layout import (
    ABI,
    Command,
    CopyStatus,
    GuardState,
    GuardStatus,
    InterruptStatus,
    Option,
    ParkStatus,
    RoomStatus,
    SaveStatus,
    Status,
    StoreStatus,
)
from ckpttui.host import holdings, procfs
from ckpttui.support.py310 import Self
from ckpttui.support.range_locks import lock_range

__all__ = ["Command", "GuardState", "Option", "StatusPage"]

_SMALLEST_PAGE = Status.all_images_bytes.offset  # fields from here on read as 0 if they are missing
_WRITABLE = (
    (0, Status),
    (Status.store.offset, StoreStatus),
    (Status.room.offset, RoomStatus),
    (Status.park.offset, ParkStatus),
    (Status.interrupt.offset, InterruptStatus),
    (Status.copy.offset, CopyStatus),
    (Status.save.offset, SaveStatus),
)


@functools.lru_cache(maxsize=4096)
def _last_found(pid: int) -> list[int]:
    """The caller keeps the page's fd in this list."""
    return []


class StatusPage:
    """It uses system calls, because a mapping would fault if the page's owner shrank the file."""

    def __init__(self, pid: int, fd: int) -> None:
        self._path = f"/proc/{pid}/fd/{fd}"
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._inode: int | None = None
        self._bell: SharedWord | None = None
        self._cancelled = False
        try:
            abi = self.read().abi
            if not abi:
                raise HelperHindered("its helper is still starting. Try again")
            if abi != ABI or os.fstat(self._file()).st_size < _SMALLEST_PAGE:
                raise HelperUnavailable(
                    "it holds another version of the helper. Restart it to get this one"
                )
        except BaseException:
            self.close()
            raise

    @classmethod
    def find(cls, pid: int) -> Self | None:
        """It looks first where it found the page last, since a server may hold many fds."""
        last, fd = _last_found(pid), None
        with suppress(*procfs.GONE):
            files = {x: os.readlink(f"{procfs.ROOT}/{pid}/fd/{x}") for x in last}
            fd = holdings.helper_status_fd(pid, files)
        if fd is None and (fd := holdings.helper_status_fd(pid, procfs.open_files(pid))) is None:
            return None
        last[:] = [fd]
        return cls(pid, fd)

    def read(self) -> Status:
        size = ctypes.sizeof(Status)
        with self._lock:
            return Status.from_buffer_copy(os.pread(self._file(), size, 0).ljust(size, b"\0"))

    def read_guard(self) -> GuardStatus:
        guard: GuardStatus = self.read().guard
        return guard

    def read_store(self) -> StoreStatus:
        store: StoreStatus = self.read().store
        return store

    def write(self, **words: int) -> None:
        """Writes fields of `Status`, or of one of its parts, in the order given."""
        for name, value in words.items():
            start, field = next((at, vars(x)[name]) for at, x in _WRITABLE if name in vars(x))
            data = (value % (1 << 8 * field.size)).to_bytes(field.size, "little")
            self.write_bytes(start + field.offset, data)

    def write_bytes(self, offset: int, data: bytes) -> None:
        """An earlier helper's page lacks the later fields, and its size must go on saying so."""
        with self._lock:
            if offset < os.fstat(self._file()).st_size:
                os.pwrite(self._file(), data, offset)

    def hold_lock(self) -> Mapping:
        """Tells the helper that a sharer lives, until the result is closed or this process ends."""
        with self._lock:
            lock_range(self._file(), fcntl.F_RDLCK, 0)
            return Mapping(self._file(), 1)

    def await_work(self, seconds: float, bell: int = 0) -> bool:
        """Sleeps until a call begins to wait. False if the time ran out, or after `cancel_wait`.

        `bell` is the page's as last read. It uses no CPU and holds no file descriptor meanwhile.
        """
        with self._lock:
            if self._cancelled:
                return False
            word = self._bell = self._bell or SharedWord(self._file(), Status.bell.offset)
            self._close_file()
        return word.await_change(bell, seconds)

    def cancel_wait(self) -> None:
        """Ends `await_work` on any thread, now and in every later call."""
        with self._lock:
            self._cancelled = True
            word, self._bell = self._bell, None
        if word:
            word.close()

    def close(self) -> None:
        self.cancel_wait()
        with self._lock:
            self._close_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _file(self) -> int:
        """Opens the page if it is not open, and makes sure that it is still the same one."""
        if self._fd is not None:
            return self._fd
        handle = os.open(self._path, os.O_PATH)
        try:
            path, found = f"/proc/self/fd/{handle}", os.fstat(handle)
            if not (
                stat.S_ISREG(found.st_mode)
                and found.st_nlink == 0
                and self._inode in (None, found.st_ino)
                and os.readlink(path).startswith(holdings.HELPER_STATUS_FILE)
            ):
                raise HelperUnavailable("its status page is not the helper's")
            self._fd, self._inode = os.open(path, os.O_RDWR), found.st_ino
            return self._fd
        finally:
            os.close(handle)

    def _close_file(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
