"""Makes the file that an image goes to, and hands it to the helper.

The file has no name, so nobody can delete or open it by one, and it goes with its last fd.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from ckpttui.host import procfs

_SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = 434, 438
_TMPFS, _RAMFS, _OVERLAY = 0x01021994, 0x858458F6, 0x794C7630
# NFS, CIFS, SMB2, Ceph, Lustre, GPFS and BeeGFS.
_ON_NETWORK = (0x6969, 0xFF534D42, 0xFE534D42, 0x00C36400, 0x0BD00BD0, 0x47504653, 0x19830326)

_libc = ctypes.CDLL(None, use_errno=True)


def _file_system_type(directory: str) -> int | None:
    statfs = (ctypes.c_long * 32)()  # its first word is the type
    return int(statfs[0]) if _libc.statfs(os.fsencode(directory), statfs) == 0 else None


def is_on_network(directory: str) -> bool:
    return _file_system_type(directory) in _ON_NETWORK


def is_in_memory(directory: str) -> bool:
    """Whether the directory's files are kept in RAM."""
    kind = _file_system_type(directory)
    try:
        if kind == _OVERLAY:
            return _keeps_synced_pages(directory)
        return kind in (_TMPFS, _RAMFS) or _is_ram_device(os.stat(directory).st_dev)
    except OSError:  # then no image can be written there either, and that is reported
        return False


def _keeps_synced_pages(directory: str) -> bool:
    """An overlay does not say what is under it, but only a disk lets the kernel drop a page."""
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.write(b"x" * mmap.PAGESIZE)
        os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with mmap.mmap(file.fileno(), mmap.PAGESIZE) as page:
            resident = ctypes.c_ubyte()
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
            _libc.mincore(address, ctypes.c_size_t(mmap.PAGESIZE), ctypes.byref(resident))
        return bool(resident.value & 1)


def _is_ram_device(device: int) -> bool:
    """Whether it is a RAM disk, or a loop device whose file is in RAM."""
    entry = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    if (backing_file := entry / "loop/backing_file").exists():
        return is_in_memory(os.path.dirname(backing_file.read_text()))
    return entry.name.startswith(("ram", "zram"))


@contextmanager
def new_file(directory: str, pid: int, start: int, end: int) -> Iterator[IO[bytes]]:
    """Yields a file of the process's owner, with room between these offsets. Raises `OSError`."""
    with tempfile.TemporaryFile(dir=directory, prefix="ckpttui-image-") as file:
        if os.geteuid() == 0:
            status = procfs.status(pid)
            os.fchown(file.fileno(), status.uid, int(status.words("Gid")[0]))
        if end > start:
            os.posix_fallocate(file.fileno(), start, end - start)
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        except OSError:
            raise OSError(errno.EINVAL, "its file system has no direct I/O") from None
        yield file


def send(file: IO[bytes], pid: int, socket_fd: int) -> bool:
    """Sends the file through a socket of the process. False without the right to borrow that."""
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
