"""A stand-in's libcuda: the compiled imitation where there is one, else plain libc."""

import ctypes
import mmap
import os
import threading
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path
from typing import Any

from ckpttui.demo.gpu import Simulation

STAND_IN_LIBCUDA = Path(__file__).with_name("libcuda.so.standin")
# The imitation fails a call whose arguments do not arrive exactly like this.
_ARGUMENTS: dict[str, list[object]] = {
    "cuLaunchKernel": [ctypes.c_uint64(number) for number in range(1, 12)],
    "cuParamSetf": [ctypes.c_uint64(1), ctypes.c_float(0.5)],
    "cuCtxGetCurrent": [(ctypes.c_uint64 * 1)()],
    "cuMemGetInfo_v2": [(ctypes.c_uint64 * 1)(), (ctypes.c_uint64 * 1)()],
}
_MEMORY_MANAGER = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_int, ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64)
)
_FUNCTION = ctypes.CFUNCTYPE(None)
_IOCTL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)


class MemoryCall(IntEnum):
    ALLOCATE = 0
    FREE = 1
    MAKE_CONTEXT = 2
    FREE_BYTES = 3
    TOTAL_BYTES = 4
    HAS_CONTEXT = 5
    ALLOCATE_IN_POOL = 6
    FIND_RANGE = 7
    CHECK_COPY = 8
    PACE_COPY = 9
    TRIM_POOL = 10


class Libcuda:
    def __init__(self, simulation: Simulation) -> None:
        self.results: dict[str, Counter[int]] = defaultdict(Counter)
        self._calling = threading.local()
        self._compiled = STAND_IN_LIBCUDA.exists()
        self._library = ctypes.CDLL(str(STAND_IN_LIBCUDA) if self._compiled else None)
        self._version = _map_named_file(
            simulation.directory / "slots" / f"libcuda.so.{simulation.driver_version}"
        )
        pointer, word, int32 = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        self.poll = self._libc("poll", int32, pointer, word, int32)
        self.read = self._libc("read", ctypes.c_ssize_t, int32, pointer, word)
        self.write = self._libc("write", ctypes.c_ssize_t, int32, pointer, word)
        self.mmap = self._libc("mmap", pointer, pointer, word, int32, int32, int32, word)
        self.munmap = self._libc("munmap", int32, pointer, word)
        self.memcpy = self._libc("memcpy", pointer, pointer, pointer, word)
        self.ioctl = self._libc("ioctl", int32, int32, word, pointer)

    def initialize(self) -> None:
        """Does the part of cuInit that follows the start of the service thread."""
        if self._compiled:
            self._library.standin_init()

    def send_ioctls_to(self, kernel_module: Callable[[int, int, int], int]) -> None:
        """`kernel_module` gets the fd, the request and the argument's address."""
        if self._compiled:
            self._kernel_module = _IOCTL(kernel_module)  # libcuda's pointer does not keep it alive
            self._library.standin_set_kernel_module(self._kernel_module)

    def send_memory_calls_to(
        self, manager: Callable[[MemoryCall, int], tuple[int, int]], gpu_uuid: str
    ) -> None:
        """`manager` gets the call and its argument, and returns the CUresult and a value."""

        def answer(call: int, argument: int, value: Any) -> int:
            result, value[0] = manager(MemoryCall(call), argument)
            return result

        if self._compiled:
            self._memory_manager = _MEMORY_MANAGER(answer)
            identity = uuid.UUID(gpu_uuid.removeprefix("GPU-")).bytes
            self._library.standin_set_memory_manager(self._memory_manager, identity)

    def set_variable(self, what: str, value: int) -> None:
        """Keeps the imitation's entry points up to date with the driver's state."""
        if self._compiled:
            getattr(self._library, f"standin_set_{what}")(ctypes.c_uint64(value))

    def call(self, name: str, *arguments: object) -> int:
        """Call an entry point as the application would, and return its CUresult."""
        if not self._compiled:
            return 0
        self._calling.is_application = True
        return int(getattr(self._library, name)(*(arguments or _ARGUMENTS.get(name, ()))))

    @property
    def is_applications_call(self) -> bool:
        return hasattr(self._calling, "is_application")

    def run_inside_a_call(self, function: Callable[[], None]) -> None:
        """The guard holds it, and waits for it, as it does any work."""
        self.call("cuLaunchHostFunc", _FUNCTION(function)) if self._compiled else function()

    def start_call(self, name: str) -> None:
        """On a new thread. It is in `results` once it has returned."""

        def once() -> None:
            result = self.call(name)
            self.results[name][result] += 1

        threading.Thread(target=once, daemon=True).start()

    def keep_calling(self, names: list[str], interval: float) -> None:
        """On a new thread, counting the results."""

        def loop() -> None:
            while True:
                for name in names:
                    result = self.call(name)
                    self.results[name][result] += 1
                time.sleep(interval)

        threading.Thread(target=loop, daemon=True).start()

    def _libc(self, name: str, result: Any, *arguments: Any) -> Callable[..., int]:
        """libc's function, reached the way that the real libcuda reaches it."""
        found = getattr(self._library, f"standin_{name}" if self._compiled else name)
        found.restype, found.argtypes = result, arguments
        return found  # type: ignore[no-any-return]


def _map_named_file(path: Path) -> mmap.mmap:
    """The real library's file name shows its version in /proc/PID/maps, so map such a name."""
    path = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    with path.open("w+b") as file:
        path.unlink()
        file.truncate(mmap.PAGESIZE)
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
