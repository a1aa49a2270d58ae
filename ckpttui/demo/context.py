"""A stand-in's CUDA context: its "GPU memory", and the four steps as the driver takes them."""

import ctypes
import mmap
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypeVar

from ckpttui.demo.gpu import Simulation, Slot
from ckpttui.demo.imitation import Libcuda, MemoryCall
from ckpttui.demo.memory import Block, KernelModule
from ckpttui.host import procfs
from ckpttui.host.system import name_this_thread
from ckpttui.model import State, Step
from ckpttui.model.gpu import CHECKPOINT_ROOM, ComputeMode
from ckpttui.support.py310 import StrEnum
from ckpttui.support.text import MIB

T = TypeVar("T")

SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, OPERATING_SYSTEM = 0, 1, 2, 304
ILLEGAL_STATE, NOT_FOUND, NOT_READY, UNKNOWN_ERROR = 401, 500, 600, 999

_PIECE = 2 * MIB
_IMAGE_HEADER = 9 * MIB  # the real image is this much larger than the footprint
_WIRE_OVERHEAD = 1.085
_LINK_SHARE = 0.8
_FDS_WHEN_STRANDED = 5
_CONTEXT_BYTES = 10 * MIB  # of a context that is made after the start
_MAP_FAILED = ctypes.c_void_p(-1).value


class CudaUse(StrEnum):
    """How far the program got with CUDA."""

    NVML_ONLY = "nvml only"  # as a monitor that polls the GPU
    INIT_FAILED = "init failed"
    INIT_ONLY = "init only"
    CONTEXT = "context"


_FDS_AND_VMAS = {
    CudaUse.NVML_ONLY: (8, 1),
    CudaUse.INIT_FAILED: (0, 0),
    CudaUse.INIT_ONLY: (7, 3),
    CudaUse.CONTEXT: (23, 31),
}


class _Image(NamedTuple):
    address: int
    pieces: list[tuple[int, int]]  # the address and size of each stretch of GPU memory in it

    @property
    def size(self) -> int:
        return _IMAGE_HEADER + sum(size for _, size in self.pieces)

    def places(self) -> Iterator[tuple[int, int, int]]:
        """Each piece's address in the image, its address on the GPU, and its size."""
        at = self.address + _IMAGE_HEADER
        for address, size in self.pieces:
            yield at, address, size
            at += size


class Context:
    def __init__(
        self, simulation: Simulation, gpu_index: int, size: int, filled: float, progress: CudaUse
    ) -> None:
        """`filled` is the share of its memory that holds data. The rest is zeros."""
        self.libcuda = Libcuda(simulation)
        self.libcuda.send_memory_calls_to(self._manage, simulation.gpus[gpu_index].uuid)
        self.module = KernelModule(simulation, self.libcuda, self._publish)
        self.state = State.RUNNING
        self.image_parts = 1  # a process on several GPUs may map an image for each
        self.next_is_zeros = False  # whatever share of its other memory holds data
        self.may_allocate = threading.Event()  # cleared, a restore stops before it allocates
        self.may_allocate.set()
        self.pid = int(os.readlink("/proc/self"))  # as the host knows it, even in a PID namespace
        self._simulation = simulation
        self._progress = progress
        self._filled = filled
        first = Block(size, filled)
        first.drivers_bytes = min(size, _PIECE + size % _PIECE) if size >= _CONTEXT_BYTES else size
        self.memory = first.memory
        self._blocks = [first] if progress is CudaUse.CONTEXT else []
        self._changing_blocks = threading.Lock()
        self._kernel_ends_at = 0.0
        self._slot = simulation.new_slot(self.pid, gpu_index)
        self._publishing = threading.Lock()
        self._images: list[_Image] = []
        self._stranded = False
        self._fds: list[int] = []
        self._vmas: list[int] = []
        self._unlocked = threading.Event()
        self._wake_events = os.eventfd(0)
        self._unlocked.set()
        if self._blocks:
            threading.Thread(target=self._handle_events, daemon=True).start()
        self._open_devices()

    @property
    def _size(self) -> int:
        return sum(block.size for block in self._blocks)

    def appear(self) -> None:
        for block in self._blocks:
            self.module.allocate(self._fds[0], block)
        # A test may start more than the GPU has room for.
        self._publish(held_bytes=self._size, listed=bool(self._size))
        # As in cuInit, the control device is opened once the service thread is there.
        os.close(os.open(f"{self._simulation.device_prefix}ctl", os.O_RDONLY))

    def is_intact(self) -> bool:
        return self.on_gpu(lambda: all(block.is_intact() for block in self._blocks))

    def on_gpu(self, kernel: Callable[[], T]) -> T:
        """Runs it as the GPU's work, which alone may touch the GPU's memory."""
        results = []

        def run() -> None:
            with self._while_unlocked():
                results.append(kernel())

        self.launch()
        self.libcuda.run_inside_a_call(run)
        return results[0]

    @property
    def _latest_block(self) -> Block:
        return [each for each in self._blocks if each.is_checked][-1]

    def change(self, offset: int, data: bytes) -> None:
        self.on_gpu(lambda: self._latest_block.change(offset, data))

    def use_latest_block(self, way: str) -> None:
        """In a way that a park must notice."""
        block = self._latest_block
        if way == "export" and self.libcuda.call(
            "cuIpcGetMemHandle", None, ctypes.c_uint64(block.address)
        ):
            return
        {"export": self.module.export, "map again": self.module.map_again}[way](self._fds[0], block)

    def launch(self, percent: int = 1) -> None:
        """Work that NVML shows as this utilisation. It waits while the process is locked."""
        self.libcuda.call("cuLaunchKernel")
        self._unlocked.wait()  # a stand-in with no compiled library has only this to wait on
        self._publish(percent=percent, worked_at=time.time_ns() // 1000)

    def start_kernel(self, seconds: float) -> None:
        self._kernel_ends_at = time.monotonic() + seconds
        self.libcuda.set_variable("kernel_ends_at", int(self._kernel_ends_at * 1e9))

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
            self.libcuda.set_variable("state", list(State).index(self.state))
        return result

    @contextmanager
    def _while_unlocked(self) -> Iterator[None]:
        """A lock waits for the end of this, as it does for a kernel."""
        while self._unlocked.wait():
            with self._changing_blocks:
                if self._unlocked.is_set():
                    yield
                    return

    def _manage(self, call: MemoryCall, argument: int) -> tuple[int, int]:
        index = self._slot.gpu_index
        if call is MemoryCall.FREE_BYTES:
            return SUCCESS, max(0, self._simulation.free_bytes(index))
        if call is MemoryCall.TOTAL_BYTES:
            return SUCCESS, self._simulation.gpus[index].total_bytes or 0
        if call is MemoryCall.HAS_CONTEXT or (call is MemoryCall.MAKE_CONTEXT and self._blocks):
            return SUCCESS, bool(self._blocks)
        if call is MemoryCall.PACE_COPY:
            link = self._simulation.gpus[index].link_bytes_per_second
            _stay_busy(argument / (link * _LINK_SHARE) if link else 0)
            return SUCCESS, 0
        if call in (MemoryCall.FIND_RANGE, MemoryCall.CHECK_COPY):
            return self._look_up(call, argument), 0
        with self._while_unlocked():
            if call is MemoryCall.FREE:
                (block,) = (each for each in self._blocks if each.address == argument)
                return self._free_blocks([block])
            if call is MemoryCall.TRIM_POOL:
                return self._free_blocks([each for each in self._blocks if each.is_spare])
            result, address = self._add_block(call, argument)
            if result and call is MemoryCall.ALLOCATE_IN_POOL:
                self._keep_the_rest_in_pool(argument)
            return result, address

    def _keep_the_rest_in_pool(self, wanted: int) -> None:
        """A pool takes pieces until the card is full, and keeps them when it fails."""
        rest = self._simulation.free_bytes(self._slot.gpu_index) // (2 * MIB) * 2 * MIB
        if 0 < rest < wanted and self._add_block(MemoryCall.ALLOCATE_IN_POOL, rest)[0] == SUCCESS:
            self._blocks[-1].is_spare = True

    def _free_blocks(self, blocks: list[Block]) -> tuple[int, int]:
        for block in blocks:
            self._blocks.remove(block)
            self.module.free(self._fds[0], block)
        return SUCCESS, 0

    def _look_up(self, call: MemoryCall, address: int) -> int:
        found = [x for x in self._blocks if 0 <= address - x.address < x.size - x.drivers_bytes]
        if call is MemoryCall.FIND_RANGE:
            return SUCCESS if found else NOT_FOUND
        if found and found[0].is_checked and self.module.fails("copy"):
            return UNKNOWN_ERROR
        return INVALID_VALUE if found and found[0].is_in_pool else SUCCESS

    def _add_block(self, call: MemoryCall, size: int) -> tuple[int, int]:
        size = _CONTEXT_BYTES if call is MemoryCall.MAKE_CONTEXT else -(-size // MIB) * MIB
        if size > (self._simulation.gpus[self._slot.gpu_index].total_bytes or 0):
            return OUT_OF_MEMORY, 0
        is_ours = self.libcuda.is_applications_call  # and not the helper's
        block = Block(size, self._filled if is_ours and not self.next_is_zeros else 0)
        block.is_checked, block.is_in_pool = is_ours, call is MemoryCall.ALLOCATE_IN_POOL
        block.drivers_bytes = size if call is MemoryCall.MAKE_CONTEXT else 0
        if not self.module.allocate(self._fds[0], block):
            return OUT_OF_MEMORY, 0
        self._blocks.append(block)
        if call is MemoryCall.ALLOCATE:
            self.module.offer_to_other_devices(self._fds[0], block)
        if call is MemoryCall.MAKE_CONTEXT:
            self._start_context()
        return SUCCESS, block.address

    def _start_context(self) -> None:
        self._progress = CudaUse.CONTEXT
        self._publish(listed=1)
        earlier_fds, earlier_vmas, self._vmas = self._fds, self._vmas, []
        self._open_devices()
        for fd in earlier_fds:
            os.close(fd)
        for address in earlier_vmas:
            self.libcuda.munmap(address, mmap.PAGESIZE)
        threading.Thread(target=self._handle_events, daemon=True).start()

    def _lock(self, timeout: float) -> int:
        if self._progress in (CudaUse.NVML_ONLY, CudaUse.INIT_FAILED):
            signal.raise_signal(signal.SIGSEGV)
        remaining = max(0.0, self._kernel_ends_at - time.monotonic())
        _stay_busy(min(remaining, timeout or remaining))
        if timeout and remaining > timeout:
            return NOT_READY
        with self._changing_blocks:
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
        if self._simulation.free_bytes(self._slot.gpu_index) < CHECKPOINT_ROOM:
            return OUT_OF_MEMORY
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        for image in self._planned_images():
            address = self.libcuda.mmap(None, image.size, protection, flags, -1, 0)
            if address == _MAP_FAILED:
                self._unmap_images()
                return OUT_OF_MEMORY
            self._images.append(image._replace(address=address))
        # From here on, a query kills the process.
        self.libcuda.set_variable("state", list(State).index(State.CHECKPOINTED))
        for image in self._images:
            for in_image, on_gpu, size in image.places():
                self._copy(in_image, on_gpu, size, "sent_bytes")
        for block in self._blocks:
            block.erase()
            self.module.free(self._fds[0], block)
        self._close_devices(keep=0)
        self._publish(held_bytes=0, listed=0)
        return SUCCESS

    def _planned_images(self) -> list[_Image]:
        first, *later = self._blocks
        part = -(-first.size // self.image_parts)
        starts = range(0, first.size, part)
        images = [_Image(0, [(first.address + at, min(part, first.size - at))]) for at in starts]
        images[-1].pieces.extend((block.address, block.size) for block in later)
        return images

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
        if self._gpu_is_taken() or not self._allocate():
            self._stranded = True
            self._close_devices(keep=_FDS_WHEN_STRANDED)
            return OUT_OF_MEMORY
        for image in self._images:
            for in_image, on_gpu, size in image.places():
                self._copy(on_gpu, in_image, size, "received_bytes")
        self._unmap_images()
        self._publish(listed=1)
        return SUCCESS

    def _gpu_is_taken(self) -> bool:
        index = self._slot.gpu_index
        exclusive = self._simulation.gpus[index].compute_mode is ComputeMode.EXCLUSIVE
        return exclusive and bool(self._simulation.holders(index))

    def _unmap_images(self) -> None:
        while self._images:
            image = self._images.pop(0)
            self.libcuda.munmap(image.address, image.size)

    def _allocate(self) -> bool:
        self.may_allocate.wait()
        if all(self.module.allocate(self._fds[0], block) for block in self._blocks):
            return True
        for block in self._blocks:
            self.module.free(self._fds[0], block)
        return False

    def _copy(self, to: int, source: int, size: int, counter: str) -> None:
        """Real bytes, at the pace of the simulated link."""
        link = self._simulation.gpus[self._slot.gpu_index].link_bytes_per_second
        due = time.monotonic()
        for offset in range(0, size, _PIECE):
            count = min(_PIECE, size - offset)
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
        # The first is the page of the GPU's figures, which can only be read.
        for number, fd in enumerate((self._fds[:2] + self._fds[:1] * vmas)[:vmas]):
            access = mmap.PROT_READ | (mmap.PROT_WRITE if number else 0)
            address = self.libcuda.mmap(None, mmap.PAGESIZE, access, mmap.MAP_PRIVATE, fd, 0)
            self._vmas.append(address)

    def _close_devices(self, keep: int) -> None:
        while self._vmas:
            self.libcuda.munmap(self._vmas.pop(), mmap.PAGESIZE)
        while len(self._fds) > keep:
            os.close(self._fds.pop())

    def _publish(self, **changes: int) -> Slot:
        with self._publishing, suppress(FileNotFoundError):  # the demo may just have ended
            self._slot = self._slot._replace(**changes)
            self._simulation.write(self._slot)
        return self._slot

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
