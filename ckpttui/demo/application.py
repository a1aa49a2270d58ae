"""The CUDA calls with which a stand-in's program starts, grows and asks about its GPU."""

import ctypes
import struct
import threading
import time
from typing import Any

from ckpttui.demo.context import Context
from ckpttui.demo.imitation import Libcuda

_ALLOCATORS = {"plain": "cuMemAlloc_v2", "mapped": "cuMemCreate", "pool": "cuMemAllocAsync"}
_LOCATION_DEVICE = _BYTE_FORMAT = 1
_POOL_USED_NOW = 7


class Application:
    def __init__(self, context: Context) -> None:
        self._libcuda: Libcuda = context.libcuda
        self._addresses: list[int] = []
        self.polls: list[Any] = []

    def make_context(self) -> int:
        return self._libcuda.call("cuDevicePrimaryCtxRetain", _output(), 0)

    def allocate(self, size: int, way: str) -> int:
        address, properties = _output(), (ctypes.c_int * 8)(1, 0, _LOCATION_DEVICE, 0)
        if way == "array":
            rows = struct.pack("<QQII", 1 << 20, size >> 20, _BYTE_FORMAT, 1)
            return self._libcuda.call("cuArrayCreate_v2", address, rows)
        third = properties if way == "mapped" else None
        result = self._libcuda.call(_ALLOCATORS[way], address, ctypes.c_uint64(size), third, None)
        if not result:
            self._addresses.append(address[0])
        return result

    def free(self) -> int:
        """Frees its latest allocation."""
        return self._libcuda.call("cuMemFree_v2", ctypes.c_uint64(self._addresses.pop()))

    def figures(self) -> dict[str, int]:
        free, total = _output(), _output()
        result = self._libcuda.call("cuMemGetInfo_v2", free, total)
        return {"result": result, "free": free[0], "total": total[0]}

    def total_memory(self) -> int:
        self._libcuda.call("cuDeviceTotalMem_v2", total := _output(), 0)
        return int(total[0])

    def pool_figure(self) -> int:
        self._libcuda.call("cuDeviceGetDefaultMemPool", pool := _output(), 0)
        handle = ctypes.c_uint64(pool[0])
        self._libcuda.call("cuMemPoolGetAttribute", handle, _POOL_USED_NOW, value := _output())
        return int(value[0])

    def device(self) -> list[object]:
        value, name = _output(), ctypes.create_string_buffer(64)
        results = (
            self._libcuda.call("cuDeviceGetAttribute", value, 16, 0),
            self._libcuda.call("cuDeviceGetName", name, len(name), 0),
        )
        return [*results, value[0], name.value.decode()]

    def keep_polling(self, interval: float) -> None:
        def loop() -> None:
            while True:
                self.polls.append([self.figures(), self.device()])
                time.sleep(interval)

        threading.Thread(target=loop, daemon=True).start()


def _output() -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * 1)()
