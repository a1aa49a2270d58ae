"""Has a process close NVML for the time of a save, and open it again.

A launcher that has only counted the GPUs holds NVIDIA's devices through NVML. It has no service
thread, so no freeze takes them away, and CRIU cannot save them.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ckpttui.errors import HelperUnavailable, StepFailed
from ckpttui.helper.ptrace import SIGRETURN_STUB, IdleThread
from ckpttui.helper.symbols import find_library
from ckpttui.host import procfs
from ckpttui.model.events import Emit, Notice
from ckpttui.saved import tree

_MOST_OPENINGS = 64
_CALL_DEADLINE = 30.0


def close(pid: int, device_prefix: str, count_one: Callable[[], None]) -> None:
    """NVML counts how often it was opened, and lets go of the devices at the last close."""
    with _calling(pid, "nvmlShutdown") as call:
        for _ in range(_MOST_OPENINGS):
            if not tree.read_process(pid).devices(device_prefix):
                return
            call()
            count_one()


def open_again(counts: Mapping[int, int], emit: Emit) -> None:
    """`counts` says how often each pid has closed it. A failure leaves the process running."""
    for pid, count in counts.items():
        try:
            with _calling(pid, "nvmlInit_v2") as call:
                for _ in range(count):
                    call()
        except StepFailed as error:
            emit(Notice(f"warning: {error}. Its NVML calls fail until it opens NVML itself"))


@contextmanager
def _calling(pid: int, name: str) -> Iterator[Callable[[], None]]:
    """The main thread makes each call while it waits for events, when it holds no lock."""
    try:
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            mappings = procfs.mappings(pid)
            nvml = find_library("libnvidia-ml", memory.fileno(), mappings)
            libc = find_library("libc", memory.fileno(), mappings)
            function, sigreturn = nvml and nvml.function(name), libc and libc.code(SIGRETURN_STUB)
            has_shadow_stack = "shstk" in procfs.status(pid).words("x86_Thread_features")
            if not (function and sigreturn) or has_shadow_stack or os.uname().machine != "x86_64":
                raise HelperUnavailable("that needs x86-64 and glibc, without a shadow stack")
            thread = IdleThread(pid, pid, memory.fileno())
            yield lambda: thread.call(function, sigreturn, deadline=_CALL_DEADLINE)
    except (HelperUnavailable, OSError, LookupError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StepFailed(f"{pid} could not be made to call {name}: {cause}") from None
