"""Makes io_uring unavailable to this process and all that it starts, since CRIU cannot save a ring.

Libraries then fall back to epoll, as they do under Docker's default seccomp profile.
"""

import ctypes
import errno
import os
import resource
import shutil
import struct
import subprocess
from contextlib import suppress

from ckpttui.helper.seccomp import OWN_FILTER_MARK

_IO_URING_SETUP = 425  # on every architecture
_SYS_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_FILTER, _PR_SET_NO_NEW_PRIVS, _RLIMIT_LOCKS = 1, 38, 10
# Without this flag, kernels before 5.16 slow a filtered process down to hinder speculation.
_ALLOW_SPECULATION = 4
_LOAD_NUMBER, _IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_FILTER = (
    (_LOAD_NUMBER, 0, 0, 0),
    (_IF_EQUAL, 0, 1, _IO_URING_SETUP),
    (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS),
    (_RETURN, 0, 0, _ALLOW),
)
_DEVICE_MAKERS = (("nvidia-smi", "-L"), ("nvidia-modprobe", "-u", "-c", "0"))

_libc = ctypes.CDLL(None, use_errno=True)


def make_unavailable() -> None:
    """Raises `OSError`."""
    try:
        _install_filter()
    except PermissionError:  # The kernel allows others than root a filter only with this flag.
        _create_nvidia_devices()
        _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        _install_filter()
    with suppress(ValueError):  # the hard limit is lower, and only root can then attach
        resource.setrlimit(_RLIMIT_LOCKS, (OWN_FILTER_MARK, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def _install_filter() -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _FILTER))
    program = struct.pack("HP", len(_FILTER), ctypes.addressof(code))
    numbers = (_SYS_SECCOMP.get(os.uname().machine, -1), _SET_FILTER, _ALLOW_SPECULATION)
    if _libc.syscall(*map(ctypes.c_long, numbers), program):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _create_nvidia_devices() -> None:
    """The first CUDA process after a boot has a setuid program do this, which it soon could not."""
    for command in () if os.path.exists("/dev/nvidia-uvm") else _DEVICE_MAKERS:
        if shutil.which(command[0]):
            subprocess.call(command, stdout=subprocess.DEVNULL)
