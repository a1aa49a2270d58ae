"""A stand-in's CUDA context: its "GPU memory", and the four steps as the driver takes them."""

import ctypes
import mmap
import os
import select
import signal
import struct
import threading
import time
import zlib
from contextlib import suppress

from ckpttui.demo.gpu import Simulation, Slot
from ckpttui.demo.imitation import Libcuda
from ckpttui.host import procfs
from ckpttui.host.system import name_this_thread
from ckpttui.model import State, Step
from ckpttui.support.py310 import StrEnum
from ckpttui.support.text import MIB

SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, OPERATING_SYSTEM = 0, 1, 2, 304
ILLEGAL_STATE, NOT_READY = 401, 600

_PIECE = 2 * MIB
_IMAGE_HEADER = 9 * MIB  # the real image is this much larger than the footprint
_WIRE_OVERHEAD = 1.085
_LINK_SHARE = 0.8
_FDS_WHEN_STRANDED = 5
_RM_ALLOC, _VIDEO_MEMORY, _NO_MEMORY = 0xC030462B, 0x40, 0x51
_ALLOCATION = struct.Struct("=12xIQ16xI4x")
_MAP_FAILED = ctypes.c_void_p(-1).value


class CudaUse(StrEnum):
    """How far the program got with CUDA."""

    INIT_FAILED = "init failed"
    INIT_ONLY = "init only"
    CONTEXT = "context"


_FDS_AND_VMAS = {
    CudaUse.INIT_FAILED: (0, 0),
    CudaUse.INIT_ONLY: (7, 3),
    CudaUse.CONTEXT: (23, 31),
}


class Context:
    def __init__(
        self, simulation: Simulation, gpu_index: int, size: int, filled: float, progress: CudaUse
    ) -> None:
        """`filled` is the share of its memory that holds data. The rest is zeros."""
        self.libcuda = Libcuda(simulation)
        self.state = State.RUNNING
        self.pid = int(os.readlink("/proc/self"))  # as the host knows it, even in a PID namespace
        self._simulation = simulation
        self._progress = progress
        self._size = size if progress is CudaUse.CONTEXT else 0
        self._kernel_ends_at = 0.0
        self._slot = Slot(self.pid, procfs.identify(self.pid).started, gpu_index)
        self._publishing = threading.Lock()
        # Shared, so that it does not count as RssAnon, as GPU memory does not.
        self.memory = mmap.mmap(-1, size)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._image = 0
        self._stranded = False
        self._fds: list[int] = []
        self._vmas: list[int] = []
        self._unlocked = threading.Event()
        self._wake_events = os.eventfd(0)
        self._unlocked.set()
        if self._size:
            threading.Thread(target=self._handle_events, daemon=True).start()
        self._open_devices()
        self._checksum = self._fill(int(self._size * filled))

    def appear(self) -> None:
        self._publish(held_bytes=self._size, listed=bool(self._size))

    def is_intact(self) -> bool:
        self.launch()
        return zlib.crc32(self.memory) == self._checksum

    def launch(self, percent: int = 1) -> None:
        """Work that NVML shows as this utilisation. It waits while the process is locked."""
        self.libcuda.call("cuLaunchKernel")
        self._unlocked.wait()  # a stand-in with no compiled library has only this to wait on
        self._publish(percent=percent, worked_at=time.time_ns() // 1000)

    def start_kernel(self, seconds: float) -> None:
        self._kernel_ends_at = time.monotonic() + seconds
        self.libcuda.tell("kernel_ends_at", int(self._kernel_ends_at * 1e9))

    def take(self, step: Step, lock_timeout: float, gpu_pairs: dict[str, str]) -> int:
        if self.state is not step.before:
            return ILLEGAL_STATE
        result = {
            Step.LOCK: lambda: self._lock(lock_timeout),
            Step.CHECKPOINT: self._checkpoint,
            Step.RESTORE: lambda: self._restore(gpu_pairs),
            Step.UNLOCK: self._unlock,
        }[step]()
        if result == SUCCESS:
            self.state = step.after
            self.libcuda.tell("state", list(State).index(self.state))
        return result

    def _fill(self, count: int) -> int:
        """Returns the checksum. The zeros are left untouched, so that they take no RAM."""
        noise, zeros, checksum = os.urandom(MIB), bytes(MIB), 0
        for offset in range(0, len(self.memory), MIB):
            piece = zeros[: len(self.memory) - offset]
            if offset < count:
                piece = offset.to_bytes(8, "big") + noise[8 : len(piece)]
                self.memory[offset : offset + MIB] = piece
            checksum = zlib.crc32(piece, checksum)
        return checksum

    def _lock(self, timeout: float) -> int:
        if self._progress is CudaUse.INIT_FAILED:
            signal.raise_signal(signal.SIGSEGV)
        remaining = max(0.0, self._kernel_ends_at - time.monotonic())
        _stay_busy(min(remaining, timeout or remaining))
        if timeout and remaining > timeout:
            return NOT_READY
        self._unlocked.clear()
        os.eventfd_write(self._wake_events, 1)
        return SUCCESS

    def _unlock(self) -> int:
        self._unlocked.set()
        return SUCCESS

    def _checkpoint(self) -> int:
        if not self._size:
            self._close_devices(keep=0)
            return SUCCESS
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        image = self.libcuda.mmap(None, self._size + _IMAGE_HEADER, protection, flags, -1, 0)
        if image == _MAP_FAILED:
            return OUT_OF_MEMORY
        self._image = image
        self.libcuda.tell("state", list(State).index(State.CHECKPOINTED))  # calls kill from here on
        self._copy(image + _IMAGE_HEADER, self._address, "sent_bytes")
        self.memory.madvise(mmap.MADV_REMOVE)
        self._close_devices(keep=0)
        self._publish(held_bytes=0, listed=0)
        return SUCCESS

    def _restore(self, gpu_pairs: dict[str, str]) -> int:
        if self._stranded:
            return OPERATING_SYSTEM
        uuids = [gpu.uuid for gpu in self._simulation.gpus]
        if gpu_pairs:
            # The old GPUs may be another host's, but the new ones must be this one's, each once.
            old = uuids[self._slot.gpu_index]
            if old not in gpu_pairs or sorted(gpu_pairs.values()) != sorted(uuids):
                return INVALID_VALUE
            self._publish(gpu_index=uuids.index(gpu_pairs[old]))
        self._open_devices()
        if not self._size:
            return SUCCESS
        if not self._allocate():
            self._stranded = True
            self._close_devices(keep=_FDS_WHEN_STRANDED)
            return OUT_OF_MEMORY
        self._publish(held_bytes=self._size)
        self._copy(self._address, self._image + _IMAGE_HEADER, "received_bytes")
        self.libcuda.munmap(self._image, self._size + _IMAGE_HEADER)
        self._publish(listed=1)
        return SUCCESS

    def _allocate(self) -> bool:
        """Makes the real call, which a test's stand-in for the kernel module may answer."""
        parameters = (ctypes.c_uint64 * 16)(*[0] * 8, self._size)
        call = _ALLOCATION.pack(_VIDEO_MEMORY, ctypes.addressof(parameters), 0)
        argument = ctypes.create_string_buffer(call, _ALLOCATION.size)
        answered = self.libcuda.ioctl(self._fds[0], _RM_ALLOC, argument) == 0
        if answered and _ALLOCATION.unpack(argument)[2] == _NO_MEMORY:
            return False
        return self._simulation.free_bytes(self._slot.gpu_index) >= self._size

    def _copy(self, to: int, source: int, counter: str) -> None:
        """Real bytes, at the pace of the simulated link."""
        link = self._simulation.gpus[self._slot.gpu_index].link_bytes_per_second
        due = time.monotonic()
        for offset in range(0, self._size, _PIECE):
            count = min(_PIECE, self._size - offset)
            self.libcuda.memcpy(to + offset, source + offset, count)
            self._publish(**{counter: getattr(self._slot, counter) + int(count * _WIRE_OVERHEAD)})
            if link:
                due = max(due + count / (link * _LINK_SHARE), time.monotonic())
                _stay_busy(due - time.monotonic())

    def _open_devices(self) -> None:
        prefix = self._simulation.device_prefix
        fds, vmas = _FDS_AND_VMAS[self._progress]
        names = ["ctl", "-uvm"] + [str(self._slot.gpu_index)] * fds
        self._fds = [os.open(prefix + name, os.O_RDONLY) for name in names[:fds]]
        for fd in self._fds[1:2] + self._fds[:1] * (vmas - 1):
            address = self.libcuda.mmap(None, mmap.PAGESIZE, mmap.PROT_READ, mmap.MAP_SHARED, fd, 0)
            self._vmas.append(address)

    def _close_devices(self, keep: int) -> None:
        while self._vmas:
            self.libcuda.munmap(self._vmas.pop(), mmap.PAGESIZE)
        while len(self._fds) > keep:
            os.close(self._fds.pop())

    def _publish(self, **changes: int) -> None:
        with self._publishing, suppress(FileNotFoundError):  # the demo may just have ended
            self._slot = self._slot._replace(**changes)
            self._simulation.write(self._slot)

    def _handle_events(self) -> None:
        """Like the driver's, it waits in poll while running, and on a futex otherwise."""
        name_this_thread(procfs.EVENT_THREAD_NAME)
        poller = select.poll()
        poller.register(self._wake_events, select.POLLIN)
        while self._unlocked.wait():
            poller.poll()
            os.eventfd_read(self._wake_events)


def _stay_busy(seconds: float) -> None:
    """On Python 3.10 `time.sleep` waits in select, which is how a resting service thread looks."""
    threading.Event().wait(seconds)
