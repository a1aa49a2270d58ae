"""Makes a thread that waits for events call one function, so that it recovers without the tracer.

The call returns into libc's `rt_sigreturn` stub with a signal frame on top of the stack. The
kernel then puts every register back, and the thread repeats its `poll`. We detach before the
call begins, so our death at any moment leaves the thread untouched or able to finish alone.
x86-64 only.
"""

import ctypes
import errno
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpttui.errors import HelperHindered, HelperUnavailable
from ckpttui.host import procfs

SIGRETURN_STUB = bytes.fromhex("48c7c00f0000000f05")  # mov $15, %rax; syscall
_SYSCALL_INSTRUCTION = b"\x0f\x05"
_POLL, _SELECT, _RESTART_SYSCALL, _PSELECT, _PPOLL = 7, 23, 219, 270, 271
# A main thread may wait in these too. A stop ends the first three with EINTR.
_EPOLL_WAITS, _ACCEPTS, _WAITS_FOR_A_CHILD = (232, 281, 441), (43, 288), (61, 247)
_GETREGS, _SETREGS, _GETFPREGS, _DETACH, _GETREGSET = 12, 13, 14, 17, 0x4204
_SEIZE, _INTERRUPT, _GETSIGMASK, _SECCOMP_GET_FILTER = 0x4206, 0x4207, 0x420A, 0x420C
_EVENT_STOP = 128
_WAIT_FOR_THREADS = 0x40000000  # __WALL
_RED_ZONE = 128
_FXSAVE_BYTES, _FXSAVE_USED_BYTES = 512, 464
_NT_X86_XSTATE, _MAX_XSAVE_BYTES = 0x202, 64 << 10
_XSTATE_MAGIC, _XSTATE_END_MAGIC = 0x46505853, 0x46505845
_AMX_TILES, _AMX_TILE_BYTES = 1 << 18, 8192
_UC_STRICT_SS = 0x2 | 0x4
_LEAVE_ALTSTACK = 3  # not a valid ss_flags, so the kernel keeps the thread's alternate stack
_STOP_DEADLINE = 2.0

_REGISTER_NAMES = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)
_SIGCONTEXT_NAMES = "r8 r9 r10 r11 r12 r13 r14 r15 rdi rsi rbp rbx rdx rax rcx rsp rip eflags"
_REGISTERS = struct.Struct(f"<{len(_REGISTER_NAMES.split())}Q")
# Return address; ucontext: flags, link, stack, sigcontext (cs, ss, fpstate), mask; siginfo.
_SIGNAL_FRAME = struct.Struct("<Q QQ QI4xQ 18Q H4xH 32x Q 64x Q 128x")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]
_libc.ptrace.restype = ctypes.c_long


class IdleThread:
    def __init__(self, pid: int, tid: int, memory_fd: int) -> None:
        self._pid, self._tid, self._memory = pid, tid, memory_fd
        self._name = "main thread" if tid == pid else "service thread"
        self._stack_pointer: int | None = None

    def call(self, function: int, sigreturn: int, *arguments: int | bytes, deadline: float) -> None:
        """Return once the thread is back at its `poll`. The function's result is lost."""
        with self._stopped(deadline) as registers:
            self._divert(registers, function, sigreturn, arguments)
        self._await_poll(deadline)

    def seccomp_filters(self, deadline: float) -> list[bytes]:
        """Raises `PermissionError` without CAP_SYS_ADMIN."""
        programs: list[bytes] = []
        with self._stopped(deadline), suppress(FileNotFoundError):
            while True:
                length = self._ptrace(_SECCOMP_GET_FILTER, len(programs))
                program = ctypes.create_string_buffer(length * 8)
                self._ptrace(_SECCOMP_GET_FILTER, len(programs), program)
                programs.append(program.raw)
        return programs

    @contextmanager
    def _stopped(self, deadline: float) -> Iterator[dict[str, int]]:
        """Yield the registers with which the thread would repeat its system call."""
        until = time.monotonic() + deadline
        while True:
            expected = self._await_poll(until - time.monotonic())
            self._ptrace(_SEIZE)
            pending_signal = 0
            try:
                self._ptrace(_INTERRUPT)
                pending_signal = self._await_stop()
                registers = self._registers()
                if not pending_signal and self._rewind(registers, expected):
                    yield registers
                    return
            finally:
                with suppress(ProcessLookupError):
                    self._ptrace(_DETACH, 0, pending_signal)

    def _await_poll(self, deadline: float) -> list[int]:
        """The system call's number, six arguments, stack pointer and program counter."""
        until = time.monotonic() + deadline
        while time.monotonic() < until:
            words = procfs.read(self._pid, f"task/{self._tid}/syscall").split()
            thread = procfs.service_thread(self._pid, self._tid)
            is_main = self._tid == self._pid
            if len(words) == 9 and (is_main or not thread.busy) and not thread.stopped:
                call = [int(word, 0) for word in words]
                # A poll that a stop interrupted goes on under another number.
                if call[0] == _RESTART_SYSCALL and thread.wait_channel and not thread.busy:
                    call[0] = _POLL
                polling = call[0] in (_POLL, _PPOLL, _SELECT, _PSELECT)
                polling |= is_main and call[0] in (*_EPOLL_WAITS, *_ACCEPTS, *_WAITS_FOR_A_CHILD)
                if polling and self._stack_pointer in (None, call[7]):
                    self._stack_pointer = call[7]
                    return call
            time.sleep(0.0003)
        raise HelperHindered(f"its {self._name} did not come to rest")

    def _await_stop(self) -> int:
        """The signal that the thread was about to take, if that is why it stopped."""
        until = time.monotonic() + _STOP_DEADLINE
        while time.monotonic() < until:
            tid, status = os.waitpid(self._tid, _WAIT_FOR_THREADS | os.WNOHANG)
            if tid and not os.WIFSTOPPED(status):
                raise ProcessLookupError(self._pid)
            if tid:
                return 0 if status >> 16 == _EVENT_STOP else os.WSTOPSIG(status)
            time.sleep(0.0001)
        raise HelperHindered(f"its {self._name} did not stop for ptrace")

    def _rewind(self, registers: dict[str, int], expected: list[int]) -> bool:
        names = ("rdi", "rsi", "rdx", "r10", "r8", "r9", "rsp", "rip")
        same_call = [registers[name] for name in names] == expected[1:]
        error = (1 << 64) - registers["rax"]
        interrupted = 512 <= error <= 516  # the ERESTART* codes
        interrupted |= error == errno.EINTR and expected[0] in _EPOLL_WAITS
        instruction = registers["rip"] - len(_SYSCALL_INSTRUCTION)
        if not (same_call and interrupted):
            return False
        registers.update(rax=expected[0], rip=instruction)
        return os.pread(self._memory, 2, instruction) == _SYSCALL_INSTRUCTION

    def _divert(
        self,
        registers: dict[str, int],
        function: int,
        sigreturn: int,
        arguments: tuple[int | bytes, ...],
    ) -> None:
        top = registers["rsp"] - _RED_ZONE

        def push(data: bytes, alignment: int, offset: int = 0) -> int:
            nonlocal top
            top = (top - len(data)) // alignment * alignment - offset
            if os.pwrite(self._memory, data, top) != len(data):
                raise HelperUnavailable(f"its {self._name}'s stack has no room")
            return top

        values = [push(each + b"\0", 8) if isinstance(each, bytes) else each for each in arguments]
        mask = ctypes.c_uint64()
        self._ptrace(_GETSIGMASK, ctypes.sizeof(mask), ctypes.byref(mask))
        floats_at = push(self._extended_registers(), 64)
        frame = _SIGNAL_FRAME.pack(
            *(sigreturn, _UC_STRICT_SS, 0, 0, _LEAVE_ALTSTACK, 0),
            *(registers[name] for name in _SIGCONTEXT_NAMES.split()),
            *(registers["cs"], registers["ss"], floats_at, mask.value),
        )
        # A function starts with its return address just below a multiple of 16.
        diverted = registers | {"rsp": push(frame, 16, offset=8), "rip": function, "rax": 0}
        diverted["orig_rax"] = (1 << 64) - 1  # so the kernel restarts no system call
        diverted.update(zip(("rdi", "rsi", "rdx"), values, strict=False))
        self._ptrace(_SETREGS, 0, _REGISTERS.pack(*diverted.values()))

    def _extended_registers(self) -> bytes:
        """The vector registers, PKRU and the rest, as `rt_sigreturn` expects to find them."""
        raw = ctypes.create_string_buffer(_MAX_XSAVE_BYTES)
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(raw), len(raw))
        try:
            self._ptrace(_GETREGSET, _NT_X86_XSTATE, vector)
        except OSError as error:
            if error.errno not in (errno.ENODEV, errno.EINVAL):
                raise
            self._ptrace(_GETFPREGS, 0, raw)  # a processor without XSAVE has only these
            return raw.raw[:_FXSAVE_USED_BYTES].ljust(_FXSAVE_BYTES, b"\0")
        size = vector[1]
        features, in_use = struct.unpack_from("<Q40xQ", raw, _FXSAVE_USED_BYTES)
        # ptrace always includes AMX's tiles, but a thread that never used them must not get any.
        if features & _AMX_TILES and not in_use & _AMX_TILES:
            features, size = features & ~_AMX_TILES, size - _AMX_TILE_BYTES
        label = (_XSTATE_MAGIC, size + 4, features, size)
        struct.pack_into("<IIQI28x", raw, _FXSAVE_USED_BYTES, *label)
        return raw.raw[:size] + struct.pack("<I", _XSTATE_END_MAGIC)

    def _registers(self) -> dict[str, int]:
        raw = ctypes.create_string_buffer(_REGISTERS.size)
        self._ptrace(_GETREGS, 0, raw)
        return dict(zip(_REGISTER_NAMES.split(), _REGISTERS.unpack(raw), strict=True))

    def _ptrace(self, request: int, address: int = 0, data: object = 0) -> int:
        result: int = _libc.ptrace(request, self._tid, address, data)
        if result < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return result
