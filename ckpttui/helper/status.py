"""Our end of the page that the helper shares. It mirrors `struct status` in native/helper.h."""

import ctypes
import mmap
import os
import stat
import struct
from enum import IntEnum, IntFlag
from typing import NamedTuple

from ckpttui.errors import HelperUnavailable
from ckpttui.host import holdings, procfs
from ckpttui.support.py310 import Self

ABI = 1
_TRACE_SLOTS = 128
_WORD = struct.Struct("=Q")
_TRACE_SLOT = struct.Struct("=QQQ")


class Option(IntFlag):
    NONE = 0
    HUGE_PAGES = 1 << 0
    PARALLEL_STAGING = 1 << 1
    PARALLEL_COPY = 1 << 2
    LATE_RELEASE = 1 << 3
    KEEP_IMAGE = 1 << 4
    WAIT_FOR_ROOM = 1 << 5
    TRACE = 1 << 6
    PREPARE = 1 << 7  # read by ckpttui alone: stage the image before the lock
    GUARD = 1 << 8
    SPARSE = 1 << 9
    HUGE_ZERO_PAGE = 1 << 10  # reading an untouched huge page takes no memory on this host
    ALL_SPEEDUPS = HUGE_PAGES | PARALLEL_STAGING | PARALLEL_COPY | LATE_RELEASE | PREPARE | SPARSE


class Command(IntEnum):
    NONE = 0
    PREPARE = 1
    RELEASE = 2
    OFFER_SOCKET = 3
    TAKE_FILE = 4
    DROP_FILE = 5
    SPILL = 6
    VERIFY = 7


class GuardState(IntEnum):
    ABSENT = 0  # the helper of release 0.1.0
    UNSUPPORTED = 1  # this libcuda has another shape
    OFF = 2
    ON = 3


class GuardStatus(NamedTuple):
    """Times are nanoseconds on the process's own monotonic clock."""

    state: int
    gate: int  # 0 while it is open
    waiting_since: int
    last_work_at: int


class StoreStatus(NamedTuple):
    ram_budget: int
    ram_limit: int
    image_ram_bytes: int
    image_disk_bytes: int
    bytes_to_disk: int
    file_fd: int
    socket_fd: int
    disk_error: int
    stalled_threads: int


class Status(NamedTuple):
    abi: int
    options: int
    cpu_limit: int
    restoring: int
    command_bytes: int
    command: int
    busy_threads: int
    spare_bytes: int
    staged_bytes: int
    image_address: int
    image_bytes: int
    waiting_bytes: int
    copy_began_at: int
    copy_ended_at: int
    bytes_to_host: int
    bytes_to_gpu: int
    copying_time: int
    mapping_time: int
    unmapping_time: int

    @property
    def speeds_up(self) -> bool:
        return bool(self.options & Option.ALL_SPEEDUPS)


_STATUS = struct.Struct(f"={len(Status._fields)}Q")
_GUARD_STATUS = struct.Struct(f"={len(GuardStatus._fields)}Q")
_GUARD_OFFSET = _STATUS.size + _TRACE_SLOT.size * _TRACE_SLOTS
_WAITING_OFFSET = _GUARD_OFFSET + GuardStatus._fields.index("waiting_since") * _WORD.size
_SYS_FUTEX, _FUTEX_WAIT = {"x86_64": 202, "aarch64": 98}, 0
_STORE_STATUS = struct.Struct(f"={len(StoreStatus._fields)}Q")
_STORE_OFFSET = _GUARD_OFFSET + _GUARD_STATUS.size
_NEAR_CPUS_OFFSET, _MOST_CPUS = _STORE_OFFSET + _STORE_STATUS.size, 1024
_OFFSETS = {
    name: start + index * _WORD.size
    for start, names in ((0, Status._fields), (_STORE_OFFSET, StoreStatus._fields))
    for index, name in enumerate(names)
}


class StatusPage:
    """Read and written with system calls: a mapping would fault if its owner shrank the file."""

    def __init__(self, pid: int, fd: int) -> None:
        handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)
        try:
            path = f"/proc/self/fd/{handle}"
            found = os.fstat(handle)
            if not (
                stat.S_ISREG(found.st_mode)
                and found.st_nlink == 0
                and os.readlink(path).startswith(holdings.HELPER_STATUS_FILE)
            ):
                raise HelperUnavailable("its status page is not the helper's")
            self._fd = os.open(path, os.O_RDWR)
        finally:
            os.close(handle)
        if self.read().abi != ABI:
            self.close()
            raise HelperUnavailable(
                "it holds another version of the helper, which is left as it is"
            )

    @classmethod
    def find(cls, pid: int) -> Self | None:
        fd = holdings.helper_status_fd(pid, procfs.open_files(pid))
        return None if fd is None else cls(pid, fd)

    def read(self) -> Status:
        return Status(*_STATUS.unpack(self._read(_STATUS.size, 0)))

    def read_guard(self) -> GuardStatus:
        return GuardStatus(*_GUARD_STATUS.unpack(self._read(_GUARD_STATUS.size, _GUARD_OFFSET)))

    def await_work(self, seconds: float) -> bool:
        """Sleeps, using no CPU, until the guard holds a call. False if the time ran out first."""
        if not self.read_guard().waiting_since:
            # Only the kernel touches the mapping, so a file that shrank cannot crash us.
            with mmap.mmap(self._fd, _STORE_OFFSET) as page:
                word = ctypes.c_uint32.from_buffer(page, _WAITING_OFFSET)
                timeout = struct.pack("=qq", int(seconds), int(seconds % 1 * 1e9))
                call = _SYS_FUTEX[os.uname().machine]
                ctypes.CDLL(None).syscall(call, ctypes.byref(word), _FUTEX_WAIT, 0, timeout)
                del word  # or the mapping could not be closed
        return bool(self.read_guard().waiting_since)

    def read_store(self) -> StoreStatus:
        return StoreStatus(*_STORE_STATUS.unpack(self._read(_STORE_STATUS.size, _STORE_OFFSET)))

    def read_trace(self) -> dict[int, tuple[int, int]]:
        """Calls and nanoseconds so far, by key."""
        slots = _TRACE_SLOT.iter_unpack(self._read(_TRACE_SLOT.size * _TRACE_SLOTS, _STATUS.size))
        return {key: (calls, time) for key, calls, time in slots if key}

    def write(self, **words: int) -> None:
        """In the order given."""
        for name, value in words.items():
            os.pwrite(self._fd, _WORD.pack(value), _OFFSETS[name])

    def write_near_cpus(self, mask: int) -> None:
        bits = (mask % (1 << _MOST_CPUS)).to_bytes(_MOST_CPUS // 8, "little")
        os.pwrite(self._fd, bits, _NEAR_CPUS_OFFSET)

    def close(self) -> None:
        os.close(self._fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, count: int, offset: int) -> bytes:
        return os.pread(self._fd, count, offset).ljust(count, b"\0")
