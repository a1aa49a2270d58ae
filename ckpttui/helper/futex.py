"""Waits for a word in a shared file to change, without keeping the file open."""

import ctypes
import errno
import mmap
import os
import struct
import threading
import time

_SYS_FUTEX = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE, _EVERY_WAITER = 0, 1, 0x7FFFFFFF
_LONGEST_SLEEP = 86400.0
_WAKE_INTERVAL = 0.001

# Python's own mmap would keep a duplicate of the file descriptor.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = _libc.syscall.restype = ctypes.c_long
_libc.mmap.argtypes, _libc.munmap.argtypes = [ctypes.c_long] * 6, [ctypes.c_long] * 2


class Mapping:
    """It keeps a file open, with any lock on it, and holds no file descriptor.

    Only the kernel ever touches the memory, so a file that shrinks is no crash.
    """

    def __init__(self, fd: int, size: int) -> None:
        self._size = size
        self.start: int = _libc.mmap(0, size, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
        if self.start == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def close(self) -> None:
        _libc.munmap(self.start, self._size)


class SharedWord:
    """32 bits of a file."""

    def __init__(self, fd: int, offset: int) -> None:
        self._mapping = Mapping(fd, offset + 4)
        self._address = ctypes.c_void_p(self._mapping.start + offset)
        self._changed = threading.Condition()
        self._waiters = 0
        self._closed = False

    def await_change(self, seen: int, seconds: float) -> bool:
        """Returns False if the time runs out or the word is closed first."""
        until = time.monotonic() + seconds
        with self._changed:
            self._waiters += 1
        try:
            while not self._closed:
                left = min(max(0.0, until - time.monotonic()), _LONGEST_SLEEP)
                timeout = struct.pack("=qq", int(left), int(left % 1 * 1e9))
                error = self._futex(_FUTEX_WAIT, seen & 0xFFFFFFFF, timeout)
                if error == errno.EAGAIN:  # the word has another value
                    return True
                if error not in (0, errno.EINTR, errno.ETIMEDOUT):
                    raise OSError(error, os.strerror(error))
                if not left:
                    break
            return False
        finally:
            with self._changed:
                self._waiters -= 1
                self._changed.notify()

    def close(self) -> None:
        """Ends every wait, and gives the mapping back."""
        with self._changed:
            self._closed = True
            # A waiter that was about to sleep misses one wake, so this repeats until all are gone.
            while self._waiters and not self._futex(_FUTEX_WAKE, _EVERY_WAITER, None):
                self._changed.wait(_WAKE_INTERVAL)
        self._mapping.close()

    def _futex(self, operation: int, value: int, timeout: bytes | None) -> int:
        """Returns 0, or an errno."""
        number = ctypes.c_long(_SYS_FUTEX[os.uname().machine])
        failed = _libc.syscall(number, self._address, operation, value, timeout) < 0
        return ctypes.get_errno() if failed else 0
