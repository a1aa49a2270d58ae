"""Just enough of CUDA's driver API for the benchmark and the tour. No toolkit is needed."""

import ctypes
from collections.abc import Callable

from ckpttui.errors import CkpttuiError

Pointer = ctypes.c_uint64
_THREADS_PER_BLOCK = 256
_WAIT_PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry wait(.param .u64 nanoseconds)
{
    .reg .pred %early;
    .reg .u64 %end, %now;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra AGAIN;
    ret;
}
"""


class Cuda:
    """A context on the first visible GPU, current on the calling thread."""

    def __init__(self, ptx: str) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise CkpttuiError("libcuda.so.1 is missing. Install the NVIDIA driver") from None
        self._context, self._module = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)
        self.make_current()
        self.call("cuModuleLoadData", ctypes.byref(self._module), ptx.encode())

    def make_current(self) -> None:
        """Every other thread must call this before its first CUDA call."""
        self.call("cuCtxSetCurrent", self._context)

    def result_of(self, name: str, *arguments: object) -> int:
        return int(getattr(self._library, name)(*arguments))

    def call(self, name: str, *arguments: object) -> None:
        if code := self.result_of(name, *arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(code, ctypes.byref(text))
            raise CkpttuiError(f"{name} failed: {(text.value or b'unknown error').decode()}")

    def allocate(self, size: int) -> int:
        address = Pointer()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address.value

    def allocate_pinned(self, size: int) -> int:
        address = Pointer()
        self.call("cuMemAllocHost_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address.value

    def copy(self, to: int, source: int, size: int, to_gpu: bool) -> None:
        name = "cuMemcpyHtoD_v2" if to_gpu else "cuMemcpyDtoH_v2"
        self.call(name, Pointer(to), Pointer(source), ctypes.c_size_t(size))
        self.call("cuCtxSynchronize")

    def read_u32(self, address: int) -> int:
        value = ctypes.c_uint32()
        self.copy(ctypes.addressof(value), address, 4, to_gpu=False)
        return value.value

    def write_u32(self, address: int, number: int) -> None:
        value = ctypes.c_uint32(number)
        self.copy(address, ctypes.addressof(value), 4, to_gpu=True)

    def start_long_kernel(self, seconds: float) -> None:
        """Returns at once, while one thread of the GPU watches the clock for that long."""
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        self.call("cuModuleLoadData", ctypes.byref(module), _WAIT_PTX.encode())
        self.call("cuModuleGetFunction", ctypes.byref(function), module, b"wait")
        nanoseconds = Pointer(round(seconds * 1e9))
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds))
        self.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)

    def kernel(self, name: str, threads: int) -> Callable[..., None]:
        """A function that launches the kernel with 64-bit arguments and waits for it."""
        function = ctypes.c_void_p()
        self.call("cuModuleGetFunction", ctypes.byref(function), self._module, name.encode())
        block = min(threads, _THREADS_PER_BLOCK)

        def launch(*arguments: int) -> None:
            values = [Pointer(each) for each in arguments]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            shape = (threads // block, 1, 1, block, 1, 1)
            self.call("cuLaunchKernel", function, *shape, 0, None, pointers, None)
            self.call("cuCtxSynchronize")

        return launch
