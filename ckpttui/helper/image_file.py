"""Makes the file that an image goes to, and hands it to the helper.

The file has no name, so nobody can delete or open it by one, and it goes with its last fd.
"""

import ctypes
import errno
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from ckpttui.host import procfs

_SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 434, 438
_TMPFS, _RAMFS = 0x01021994, 0x858458F6

_libc = ctypes.CDLL(None, use_errno=True)


def is_in_memory(directory: str) -> bool:
    """Whether the directory's files are kept in RAM."""
    statfs = (ctypes.c_long * 32)()  # its first word is the file system's type
    return _libc.statfs(os.fsencode(directory), statfs) == 0 and statfs[0] in (_TMPFS, _RAMFS)


@contextmanager
def new_file(directory: str, pid: int, start: int, end: int) -> Iterator[IO[bytes]]:
    """The process's own, with room set aside between these offsets. Raises `OSError`."""
    with tempfile.TemporaryFile(dir=directory, prefix="ckpttui-image-") as file:
        if os.geteuid() == 0:
            status = procfs.status(pid)
            os.fchown(file.fileno(), status.uid, int(status.words("Gid")[0]))
        os.posix_fallocate(file.fileno(), start, end - start)
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            raise OSError(errno.EINVAL, "its file system has no direct I/O") from None
        yield file


def send(file: IO[bytes], pid: int, socket_fd: int) -> bool:
    """Through a socket that the process holds. False without the right to borrow that."""
    with ExitStack() as cleanup:
        if (process := _libc.syscall(_SYS_PIDFD_OPEN, pid, 0)) < 0:
            return False
        cleanup.callback(os.close, process)
        if (borrowed := _libc.syscall(_SYS_PIDFD_GETFD, process, socket_fd, 0)) < 0:
            return False
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM, fileno=borrowed) as channel:
            socket.send_fds(channel, [b"\0"], [file.fileno()], socket.MSG_DONTWAIT)
    return True


def describe(error: int) -> str:
    if error == errno.EBADMSG:
        return "its bytes are not those that were written"
    return os.strerror(error) if error < 1 << 12 else f"error {error}"
