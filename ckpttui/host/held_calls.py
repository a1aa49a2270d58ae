"""Tells from /proc whether the driver itself is holding one of a frozen process's calls."""

import os
import re
import struct
from bisect import bisect
from collections.abc import Sequence

from ckpttui.host import procfs

_FUTEX = {"x86_64": "202", "aarch64": "98"}
_STACK = struct.Struct("=64Q")  # enough to reach past libc's frames to whoever called it
_LIBC = re.compile(r"/lib(c|pthread)[.-][^/]*$")
_DRIVER = re.compile(r"/lib(cuda|nvidia-ml)\.so[^/]*$")


def driver_holds_a_call(pid: int, code: Sequence[procfs.Mapping]) -> bool | None:
    """`code` is its executable mappings, in order. Without the rights to ptrace it, `None`."""
    try:
        with open(f"{procfs.ROOT}/{pid}/mem", "rb", buffering=0) as memory:
            return any(
                _sleeps_in_driver(pid, tid, memory.fileno(), code)
                for tid, name in procfs.thread_names(pid).items()
                if name != procfs.EVENT_THREAD_NAME
                and not procfs.SERVICE_THREAD_NAME.fullmatch(name)
            )
    except (OSError, struct.error):
        return None


def _sleeps_in_driver(pid: int, tid: int, memory: int, code: Sequence[procfs.Mapping]) -> bool:
    try:
        call = procfs.read(pid, f"task/{tid}/syscall").split()
    except procfs.GONE:
        return False
    if len(call) != 9 or call[0] != _FUTEX.get(os.uname().machine):
        return False
    for word in _STACK.unpack(os.pread(memory, _STACK.size, int(call[7], 16))):
        if not (at := bisect(code, word, key=lambda each: each.start)):
            continue
        caller = code[at - 1]
        if word < caller.end and not _LIBC.search(caller.path):
            return bool(_DRIVER.search(caller.path))
    return False
