"""A stand-in's libcuda: the compiled imitation where there is one, else plain libc."""

import ctypes
import mmap
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckpttui.demo.gpu import Simulation

STAND_IN_LIBCUDA = Path(__file__).with_name("libcuda.so.standin")
# The imitation fails a call whose arguments do not arrive exactly like this.
_ARGUMENTS: dict[str, list[object]] = {
    "cuLaunchKernel": [ctypes.c_uint64(number) for number in range(1, 12)],
    "cuParamSetf": [ctypes.c_uint64(1), ctypes.c_float(0.5)],
}


class Libcuda:
    def __init__(self, simulation: Simulation) -> None:
        self.results: dict[str, Counter[int]] = defaultdict(Counter)
        self._compiled = STAND_IN_LIBCUDA.exists()
        self._library = ctypes.CDLL(str(STAND_IN_LIBCUDA) if self._compiled else None)
        if self._compiled:
            self._library.standin_init()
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

    def tell(self, what: str, value: int) -> None:
        """Keeps the imitation's entry points up to date with the driver's state."""
        if self._compiled:
            getattr(self._library, f"standin_set_{what}")(ctypes.c_uint64(value))

    def call(self, name: str) -> int:
        """Call an entry point as the application would, and return its CUresult."""
        if not self._compiled:
            return 0
        return int(getattr(self._library, name)(*_ARGUMENTS.get(name, ())))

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
