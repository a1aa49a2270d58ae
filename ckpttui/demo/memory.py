"""A stand-in's "GPU memory", and the kernel module that hands it out."""

import ctypes
import itertools
import mmap
import os
import struct
import uuid
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ckpttui.demo.gpu import Simulation, Slot
from ckpttui.demo.imitation import Libcuda
from ckpttui.support.text import MIB

_RM_CONTROL, _REGISTER_MEMORY = 0xC020462A, 0x503C0104
_RM_ALLOC, _RM_FREE, _RM_DUPLICATE = 0xC030462B, 0xC0104629, 0xC01C4634
_UVM_MAP, _UVM_FREE_RANGE, _UVM_UNMAP = 33, 34, 66
_VIDEO_MEMORY, _NO_MEMORY, _INVALID_ARGUMENT = 0x40, 0x51, 0x1F
_ROOT, _DEVICE, _FIRST_HANDLE = 0xC1D00001, 0x5C000002, 0x5C000100
_Parameters, _SIZE_WORD = ctypes.c_uint64 * 16, 8
_ALLOCATION = struct.Struct("=IIIIQ16xI4x")  # root, parent, handle, class, parameters, status
_FREE = struct.Struct("=IIII")  # root, parent, handle, status
_MAP = struct.Struct("=QQQ16s9200xQ4xIII")  # base, length, offset, GPU, GPUs, root, handle, status
_UNMAP = struct.Struct("=QQ16xI4x")  # base, length, status
_PAGE = 2 * MIB
_protect = ctypes.CDLL(None).mprotect


class Allocation(NamedTuple):
    handle: int
    address: int
    size: int


class Block:
    """One allocation. It is shared memory, which like GPU memory does not count as RssAnon."""

    def __init__(self, size: int, filled: float) -> None:
        """`filled` is the share that holds data. The zeros are left untouched, and take no RAM."""
        self.drivers_bytes = 0  # this much at its end is the driver's own, and no application's
        self.is_checked, self.is_in_pool = True, False
        self.is_spare = False  # a pool holds it, and the application does not use it
        self.allocations: list[Allocation] = []
        self.handles: dict[int, int] = {}  # by address. A restore uses the same ones again
        self.size, self.memory = size, mmap.mmap(-1, size)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        noise, zeros, self._checksum = os.urandom(MIB), bytes(MIB), 0
        for offset in range(0, size, MIB):
            piece = zeros[: size - offset]
            if offset < int(size * filled):
                piece = (offset.to_bytes(8, "big") + noise[8:])[: len(piece)]
                self.memory[offset : offset + MIB] = piece
            self._checksum = zlib.crc32(piece, self._checksum)

    def is_intact(self) -> bool:
        return not self.is_checked or zlib.crc32(self.memory) == self._checksum

    def change(self, offset: int, data: bytes) -> None:
        self.memory[offset : offset + len(data)] = data
        self._checksum = zlib.crc32(self.memory)

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The address and size of each allocation that it needs."""
        own = self.size - self.drivers_bytes
        parts = (self.address, own), (self.address + own, self.drivers_bytes)
        return [each for each in parts if each[1]]

    def erase(self) -> None:
        self.memory.madvise(mmap.MADV_REMOVE)


class KernelModule:
    """Memory is taken and freed with the driver's own ioctls, so that the helper sees them."""

    def __init__(
        self, simulation: Simulation, libcuda: Libcuda, update_slot: Callable[..., Slot]
    ) -> None:
        """`update_slot` applies its keywords to the stand-in's slot, and returns the slot."""
        self._simulation, self._libcuda, self._update_slot = simulation, libcuda, update_slot
        self._handles = itertools.count(_FIRST_HANDLE)
        self._sizes: dict[int, int] = {}
        self._unmapped: set[int] = set()  # the addresses of pages
        self.failing: dict[str, int] = {}  # a call's name, and how many succeed before one fails
        libcuda.send_ioctls_to(self._answer)

    def allocate(self, fd: int, block: Block) -> bool:
        """After a failure, the block has the allocations that did succeed."""
        gpu = self._simulation.gpus[self._update_slot().gpu_index]
        identity = uuid.UUID(gpu.uuid.removeprefix("GPU-")).bytes
        for address, size in block.parts:
            handle = block.handles.setdefault(address, next(self._handles))
            parameters = _Parameters(*[0] * _SIZE_WORD, size)
            call = (_ROOT, _DEVICE, handle, _VIDEO_MEMORY, ctypes.addressof(parameters), 0)
            if self._send(fd, _RM_ALLOC, _ALLOCATION, *call):
                return False
            self._send(fd, _UVM_MAP, _MAP, address, size, 0, identity, 1, _ROOT, handle, 0)
            block.allocations.append(Allocation(handle, address, size))
        return True

    def free(self, fd: int, block: Block) -> None:
        while block.allocations:
            handle, address, size = block.allocations.pop()
            self._send(fd, _UVM_FREE_RANGE, _UNMAP, address, size, 0)
            self._send(fd, _RM_FREE, _FREE, _ROOT, _DEVICE, handle, 0)

    def offer_to_other_devices(self, fd: int, block: Block) -> None:
        """The real libcuda sends this control, which names the allocation, in every cuMemAlloc."""
        for handle, _, _ in block.allocations:
            named = ctypes.c_uint32(handle)
            call = (_ROOT, _DEVICE, _REGISTER_MEMORY, 0, ctypes.addressof(named), 4, 0)
            self._send(fd, _RM_CONTROL, struct.Struct("=4IQ2I"), *call)

    def export(self, fd: int, block: Block) -> None:
        """The real module would hand over an object that is too small, without a word."""
        handle, _, size = block.allocations[0]
        assert self._sizes[handle] == size, "an allocation was exported as slices"
        self._send(fd, _RM_DUPLICATE, struct.Struct("=7I"), 1, 2, 3, _ROOT, handle, 0, 0)

    def map_again(self, fd: int, block: Block) -> None:
        handle, address, size = block.allocations[0]
        self._send(fd, _UVM_MAP, _MAP, address + (1 << 50), size, 0, bytes(16), 1, _ROOT, handle, 0)

    def _send(self, fd: int, request: int, layout: struct.Struct, *fields: object) -> int:
        """Returns the call's status, which is its last field."""
        argument = ctypes.create_string_buffer(layout.pack(*fields), layout.size)
        if self._libcuda.ioctl(fd, request, argument) != 0:
            # The call went to the real kernel, as it does without the compiled library.
            self._answer(fd, request, ctypes.addressof(argument))
        return int(layout.unpack(argument)[-1])

    def _answer(self, fd: int, request: int, argument: int) -> int:
        answers: dict[int, tuple[str, struct.Struct, Callable[..., int]]] = {
            _RM_ALLOC: ("allocate", _ALLOCATION, self._take),
            _RM_FREE: ("free", _FREE, self._give_back),
            _UVM_MAP: ("map", _MAP, self._map),
            _UVM_UNMAP: ("unmap", _UNMAP, self._unmap),
        }
        if request in answers:
            name, layout, answer = answers[request]
            call = (ctypes.c_char * layout.size).from_address(argument)
            *fields, status = layout.unpack(call)
            status = _INVALID_ARGUMENT if status or self.fails(name) else answer(*fields)
            layout.pack_into(call, 0, *fields, status)
        return 0

    def fails(self, name: str) -> bool:
        if name in self.failing:
            self.failing[name] -= 1
        return self.failing.get(name) == -1

    def _take(self, _root: int, _parent: int, handle: int, _kind: int, address: int) -> int:
        """Like the real module, this overwrites the parameters."""
        parameters = _Parameters.from_address(address)
        size, is_valid = parameters[_SIZE_WORD], not parameters[0] and handle not in self._sizes
        ctypes.memset(parameters, 0xEE, ctypes.sizeof(parameters))
        if not (is_valid and self._change(size)):
            return _NO_MEMORY if is_valid else _INVALID_ARGUMENT
        self._sizes[handle] = size
        return 0

    def _give_back(self, _root: int, _parent: int, handle: int) -> int:
        if handle not in self._sizes:
            return _INVALID_ARGUMENT
        self._change(-self._sizes.pop(handle))
        return 0

    def _map(
        self, base: int, length: int, offset: int, _gpu: bytes, _count: int, _root: int, handle: int
    ) -> int:
        """New memory is zeros, since the real driver clears what is freed."""
        if self._sizes.get(handle, 0) < offset + length:
            return _INVALID_ARGUMENT
        for page in self._unmapped.intersection(range(base, base + length, _PAGE)):
            self._unmapped.remove(page)
            span = ctypes.c_void_p(page), ctypes.c_size_t(_PAGE)
            _protect(*span, mmap.PROT_READ | mmap.PROT_WRITE)
        return 0

    def _unmap(self, base: int, length: int) -> int:
        """The bytes are gone, and touching them kills the process."""
        span = ctypes.c_void_p(base), ctypes.c_size_t(length)
        ctypes.CDLL(None).madvise(*span, mmap.MADV_REMOVE)
        _protect(*span, 0)
        self._unmapped.update(range(base, base + length, _PAGE))
        return 0

    def _change(self, count: int) -> bool:
        with self._simulation.exclusively():
            slot = self._update_slot()
            if count > max(0, self._simulation.free_bytes(slot.gpu_index)):
                return False
            self._update_slot(held_bytes=slot.held_bytes + count)
            return True
