"""Loads the helper into a process that is already running.

The library travels as a memfd made by the target, so the target need not see our files.
"""

import ctypes
import errno
import os
import struct
import time
from contextlib import ExitStack
from pathlib import Path

from ckpttui.errors import HelperHindered, HelperUnavailable, how_to_get_permission
from ckpttui.helper import library, seccomp
from ckpttui.helper.layout import Status
from ckpttui.helper.ptrace import SIGRETURN_STUB, IdleThread
from ckpttui.helper.status import StatusPage
from ckpttui.helper.symbols import find_library
from ckpttui.host import procfs
from ckpttui.model import Target

_SYS_MEMFD_CREATE, _SYS_CLOSE = 319, 3
_CALL_DEADLINE = 5.0
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EINTR)
_LOADER_TIMEOUT = 3.0
_MUTEX, _RECURSIVE = struct.Struct("=5I"), 1  # the start of a pthread_mutex_t, and its kind
_SECCOMP_FILTER_MODE = 2
_WITHOUT_PTRACE = "Start the program with `ckpttui run` instead"
_UNREADABLE_FILTER = (
    "it has a seccomp filter, which only root on the host can read. Run ckpttui there. "
    f"Or: {_WITHOUT_PTRACE.lower()}"
)
_CAP_SYS_ADMIN = 1 << 21


def obstacle(target: Target) -> str | None:
    """Returns why the helper cannot attach, if that shows without touching the process."""
    try:
        _check(target)
        os.close(os.open(f"/proc/{target.id.pid}/mem", os.O_RDWR))
        if seccomp.may_be_hindered(target.id.pid, target.service.tid):
            _require_right_to_read_filters()
    except (HelperUnavailable, OSError) as error:
        # When ckpttui itself is short of something, the attach may still succeed later.
        return None if getattr(error, "errno", None) in _SHORTAGES else _explain(error)
    return None


def attach(target: Target) -> StatusPage:
    """Loads the helper if the process lacks it, and returns its status page."""
    pid = target.id.pid
    try:
        if page := StatusPage.find(pid):
            return page
        _check(target)
        _load(target)
        if page := StatusPage.find(pid):
            return page
    except (OSError, OverflowError, LookupError, struct.error) as error:
        temporary = isinstance(error, OSError) and error.errno in _SHORTAGES
        raise (HelperHindered if temporary else HelperUnavailable)(_explain(error)) from None
    raise HelperUnavailable("its libcuda lacks the relocation entries that the helper rewrites")


def _explain(error: Exception) -> str:
    if isinstance(error, HelperUnavailable):
        return str(error)
    if isinstance(error, PermissionError):
        return f"ptrace is denied. {how_to_get_permission()}. Or: {_WITHOUT_PTRACE.lower()}"
    if isinstance(error, FileNotFoundError | ProcessLookupError):
        return "the process has exited"
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return f"ckpttui ran short ({error.strerror}). Try again"
    return f"its memory is not laid out as expected ({error})"


def _check(target: Target) -> None:
    library.require()
    if os.uname().machine != "x86_64":
        raise HelperUnavailable(f"attaching works on x86-64 only. {_WITHOUT_PTRACE}")
    status = procfs.status(target.id.pid, target.service.tid)
    if status.number("TracerPid"):
        raise HelperUnavailable("another process is tracing it")
    file_size_limit = procfs.soft_limit(target.id.pid, "file size")
    if file_size_limit is not None and file_size_limit < ctypes.sizeof(Status):
        raise HelperUnavailable("its file size limit leaves no room for the helper's status page")
    if "shstk" in status.words("x86_Thread_features"):
        raise HelperUnavailable(f"it runs with a shadow stack. {_WITHOUT_PTRACE}")


def _load(target: Target) -> None:
    pid, tid = target.id.pid, target.service.tid
    with ExitStack() as cleanup:
        memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        cleanup.callback(os.close, memory)
        if not procfs.is_alive(target.id):
            raise ProcessLookupError(pid)
        mappings = procfs.mappings(pid)
        if not any("/libcuda.so" in each.path for each in mappings):
            raise HelperUnavailable("it has not loaded libcuda")
        syscall, dlopen, sigreturn = _find_functions(memory, mappings)
        thread = IdleThread(pid, tid, memory)
        _check_seccomp(target, thread)

        def call(function: int, *arguments: int | bytes) -> None:
            thread.call(function, sigreturn, *arguments, deadline=_CALL_DEADLINE)

        name = f"ckpttui-boost-{os.urandom(4).hex()}"
        call(syscall, _SYS_MEMFD_CREATE, name.encode(), library.MFD_CLOEXEC)
        fd = _fill_memfd(pid, name)
        cleanup.callback(call, syscall, _SYS_CLOSE, fd)
        _await_free_loader(memory, mappings)
        # The loader knows libraries by name. Spelt plainly, this one could be taken for
        # another that the application loads through the same fd number.
        call(dlopen, f"/proc/self/fd/../fd/./{fd}".encode(), os.RTLD_NOW)
        if not any(name in each.path for each in procfs.mappings(pid)):
            raise HelperUnavailable("the process could not load the library. Is its /proc mounted?")


def _await_free_loader(memory: int, mappings: list[procfs.Mapping]) -> None:
    """Our `dlopen` has to wait for any other, and that one may be waiting for a thaw.

    A library that calls CUDA as it loads into a frozen process is held there with the loader's
    lock. The service thread would then wait for that lock, and could never thaw the process.
    """
    if not (loader := find_library("ld(-linux-x86-64)?", memory, mappings)):
        return
    until = time.monotonic() + _LOADER_TIMEOUT
    while _holds_a_lock(loader.variable("_rtld_global") or b""):
        if time.monotonic() > until:
            raise HelperHindered("it is in the middle of loading a library. Try again later")
        time.sleep(0.001)


def _holds_a_lock(variables: bytes) -> bool:
    """Where the loader's locks lie differs by glibc version, so look for one by its shape."""
    for at in range(0, len(variables) - _MUTEX.size, 8):
        locked, depth, owner, users, kind = _MUTEX.unpack_from(variables, at)
        if locked in (1, 2) and 0 < depth < 100 and owner and users == 1 and kind == _RECURSIVE:
            return True
    return False


def _find_functions(memory: int, mappings: list[procfs.Mapping]) -> tuple[int, int, int]:
    if libc := find_library("libc", memory, mappings):
        syscall, sigreturn = libc.function("syscall"), libc.code(SIGRETURN_STUB)
        dlopen = libc.function("dlopen")
        if not dlopen and (libdl := find_library("libdl", memory, mappings)):  # before glibc 2.34
            dlopen = libdl.function("dlopen")
        if syscall and dlopen and sigreturn:
            return syscall, dlopen, sigreturn
    raise HelperUnavailable(
        f"its C library is not a glibc that the helper knows. {_WITHOUT_PTRACE}"
    )


def _require_right_to_read_filters() -> None:
    """The kernel shows a filter only to a process with CAP_SYS_ADMIN and no filter of its own."""
    own = procfs.status(os.getpid())
    if own.number("Seccomp") or not int(own.words("CapEff")[0], 16) & _CAP_SYS_ADMIN:
        raise HelperUnavailable(_UNREADABLE_FILTER)


def _check_seccomp(target: Target, thread: IdleThread) -> None:
    if not seccomp.may_be_hindered(target.id.pid, target.service.tid):
        return
    mode = procfs.status(target.id.pid, target.service.tid).number("Seccomp")
    try:
        programs = thread.seccomp_filters(_CALL_DEADLINE) if mode == _SECCOMP_FILTER_MODE else []
    except OSError:
        programs = []
    if not programs:
        raise HelperUnavailable(_UNREADABLE_FILTER)
    if blocked := seccomp.first_obstacle(programs):
        raise HelperUnavailable(f"its seccomp filter may not allow {blocked}")


def _fill_memfd(pid: int, name: str) -> int:
    link = f"/memfd:{name} (deleted)"
    for fd in (fd for fd, path in procfs.open_files(pid).items() if path == link):
        handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)
        try:
            # Check again through our own handle, which the process cannot swap for another file.
            pinned = Path(f"/proc/self/fd/{handle}")
            if os.readlink(pinned) == link and os.fstat(handle).st_nlink == 0:
                pinned.write_bytes(library.require().read_bytes())
                return fd
        finally:
            os.close(handle)
    raise HelperUnavailable("the process could not open one more file")
