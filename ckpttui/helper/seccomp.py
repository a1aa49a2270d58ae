"""Decides whether a seccomp filter lets the helper's system calls through, by running it here."""

import operator
import struct
from collections.abc import Callable

from ckpttui.host import procfs

# `ckpttui run` installs a filter that allows every call of the helper's. Only root can read a
# filter, so it also sets the limit on file locks to this. Linux ignores that limit, and every
# descendant inherits it, whatever its environment.
OWN_FILTER_MARK = 0x636B7074

_ALLOW, _LOG, _ERRNO = 0x7FFF0000, 0x7FFC0000, 0x00050000
_ACTION_MASK = 0xFFFF0000
_ENOSYS = 38
_AUDIT_ARCH_X86_64 = 0xC000003E
_THREAD_FLAGS = 0x3D0F00  # glibc's for pthread_create

# What the helper, dlopen and pthread_create call on x86-64. A pointer or a size is `None`.
_Call = tuple[int | None, ...]
_CALLS: dict[str, list[_Call]] = {
    "read": [(0,)],
    "write": [(1,)],
    "close": [(3,)],
    "fstat": [(5,), (262,)],
    "mmap": [
        (9, None, None, protection, flags)
        for protection, flags in (
            *((3, 0x1), (3, 0x22), (3, 0x32), (3, 0x4022), (0, 0x20022)),
            *((1, 0x802), (1, 0x812), (3, 0x812), (5, 0x812)),
        )
    ],
    "mprotect": [(10, None, None, protection) for protection in (0, 1, 3)],
    "munmap": [(11,)],
    "brk": [(12,)],
    "rt_sigaction": [(13, 33)],
    "rt_sigprocmask": [(14, how) for how in (0, 1, 2)],
    "rt_sigreturn": [(15,)],
    "pread64": [(17,)],
    "pwrite64": [(18,)],
    "mincore": [(27,)],
    "recvmsg": [(47,)],
    "socketpair": [(53, 1)],
    "fdatasync": [(75,)],
    "sched_setaffinity": [(203, 0)],
    "fallocate": [(285,)],
    "madvise": [(28, None, None, advice) for advice in (4, 10, 14, 15, 20)],
    "getpid": [(39,)],
    "clone": [(56, _THREAD_FLAGS)],
    "exit": [(60, 0)],
    "ftruncate": [(77,)],
    "prctl": [(157, 15), (157, 16)],
    "gettid": [(186,)],
    "futex": [(202, None, operation) for operation in (1, 128, 129, 265, 393)],
    "sched_getaffinity": [(204, 0)],
    "getdents64": [(217,)],
    "clock_gettime": [(228, None)],
    "nanosleep": [(35,), (230, 0, 0)],
    "openat": [(257, None, None, flags) for flags in (0x80000, 0x84002)],
    "set_robust_list": [(273,)],
    "prlimit64": [(302, 0, limit, 0) for limit in (0, 1)],
    "memfd_create": [(319, None, 1)],
    "rseq": [(334,)],
    "clone3": [(435,)],
}
_MAY_BE_MISSING = {"clone3", "rseq"}  # glibc does without them
_TESTS: dict[int, Callable[[int, int], object]] = {
    0x15: operator.eq,
    0x25: operator.gt,
    0x35: operator.ge,
    0x45: operator.and_,
}
_LOAD, _AND, _JUMP, _RETURN = 0x20, 0x54, 0x05, 0x06


def may_be_hindered(pid: int, tid: int) -> bool:
    """Whether the thread is under any filter but that of `ckpttui run`."""
    status = procfs.status(pid, tid)
    return bool(status.number("Seccomp")) and not (
        status.number("Seccomp_filters") == 1
        and procfs.soft_limit(pid, "file locks") == OWN_FILTER_MARK
    )


def first_obstacle(programs: list[bytes]) -> str | None:
    """The name of a system call that is not known to pass, if there is one."""
    for name, calls in _CALLS.items():
        for result in (_run(program, call) for program in programs for call in calls):
            allowed = result is not None and result & _ACTION_MASK in (_ALLOW, _LOG)
            if not allowed and not (name in _MAY_BE_MISSING and result == _ERRNO | _ENOSYS):
                return name
    return None


def _run(program: bytes, call: _Call) -> int | None:
    """The filter's verdict; `None` if it turns on something that we cannot know."""
    number, *arguments = call
    data = {0: number, 4: _AUDIT_ARCH_X86_64}
    for index, argument in enumerate(arguments):
        if argument is not None:
            data[16 + 8 * index], data[20 + 8 * index] = argument, 0
    value: int | None = 0
    at = 0
    while at * 8 < len(program) and value is not None:
        code, if_true, if_false, constant = struct.unpack_from("<HBBI", program, at * 8)
        at += 1
        if code == _RETURN:
            return int(constant)
        if code == _LOAD:
            value = data.get(constant)
        elif code == _AND:
            value &= constant
        elif code == _JUMP:
            at += constant
        elif code in _TESTS:
            at += if_true if _TESTS[code](value, constant) else if_false
        else:
            break
    return None
