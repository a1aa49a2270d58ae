"""Tells from /proc whether the driver itself is holding one of a frozen process's calls."""

import os
import re
from bisect import bisect
from collections.abc import Iterator, Sequence

from ckpttui.host import procfs

_FUTEX = {"x86_64": "202", "aarch64": "98"}
_STACK_BYTES = 16 << 10  # enough to reach past libc's frames and the driver's
_LIBC = re.compile(r"/lib(c|pthread)[.-][^/]*$")
_DRIVER = re.compile(r"/lib(cuda|nvidia-ml)\.so[^/]*$")


def driver_holds_a_call(pid: int, code: Sequence[procfs.Mapping]) -> bool | None:
    """`code` is its executable mappings, in order. Returns `None` if we may not ptrace it."""
    try:
        with open(f"{procfs.ROOT}/{pid}/mem", "rb", buffering=0) as memory:
            return any(
                _sleeps_in_driver(pid, tid, memory.fileno(), code)
                for tid, name in procfs.thread_names(pid).items()
                if name != procfs.EVENT_THREAD_NAME
                and not procfs.SERVICE_THREAD_NAME.fullmatch(name)
            )
    except OSError:
        return None


def _sleeps_in_driver(pid: int, tid: int, memory: int, code: Sequence[procfs.Mapping]) -> bool:
    try:
        call = procfs.read(pid, f"task/{tid}/syscall").split()
    except procfs.GONE:
        return False
    if len(call) != 9 or call[0] != _FUTEX.get(os.uname().machine):
        return False
    stack = os.pread(memory, _STACK_BYTES, int(call[7], 16))
    callers = (path for path in _return_addresses(stack, code) if not _LIBC.search(path))
    # The driver's own threads also sleep there, but their stacks hold none of the program's code.
    return bool(_DRIVER.search(next(callers, ""))) and not all(map(_DRIVER.search, callers))


def _return_addresses(stack: bytes, code: Sequence[procfs.Mapping]) -> Iterator[str]:
    """Yields the mapped file of each stack word that points into code, innermost first."""
    for word in memoryview(stack)[: len(stack) // 8 * 8].cast("Q"):
        at = bisect(code, word, key=lambda each: each.start)
        if at and word < code[at - 1].end:
            yield code[at - 1].path
