"""A stand-in's service thread: the server side of the driver's pipe protocol."""

import ctypes
import os
import select
import struct
import threading
import uuid

from ckpttui.demo.context import INVALID_VALUE, SUCCESS, Context
from ckpttui.driver.dialects import Dialect
from ckpttui.driver.pipes import (
    ACTION,
    GET_STATE,
    HANDSHAKE,
    MESSAGE_BYTES,
    OPEN_CHANNEL,
    PAIR,
    SHARED_PIPE_OPCODES,
)
from ckpttui.host.system import name_this_thread
from ckpttui.model import State, Step

TOGGLE = 3
_TOGGLE_STEPS = {
    State.RUNNING: (Step.LOCK, Step.CHECKPOINT),
    State.CHECKPOINTED: (Step.RESTORE, Step.UNLOCK),
}
_HEADER = struct.Struct("<IIII")
_POLLFD = struct.Struct("=ihh")


class Service:
    def __init__(self, context: Context, dialect: Dialect) -> None:
        self.queries = 0
        self.steps: list[Step] = []
        self.failures: dict[Step, int] = {}  # the next such step answers with this code
        self.answering = threading.Event()
        self.answering.set()
        self._context, self._dialect = context, dialect
        self._requests, request_fd = os.pipe()
        answer_fd, self._answers = os.pipe()
        self._replies: dict[int, int] = {}  # by each channel's command pipe
        self._offered: dict[int, tuple[int, int]] = {}  # the client's ends, until it shakes hands
        named = threading.Event()
        name = f"cuda{request_fd << 22 | answer_fd:011x}"
        threading.Thread(target=self._serve, args=(name, named), daemon=True).start()
        named.wait()

    def _serve(self, name: str, named: threading.Event) -> None:
        name_this_thread(name)
        named.set()
        while True:
            for fd in self._poll([self._requests, *self._replies]):
                if fd != self._requests:
                    self._answer(fd)
                elif self._dialect is Dialect.CHANNELS:
                    self._open_channel()
                else:
                    self._answer_on_shared_pipe()

    def _poll(self, fds: list[int]) -> list[int]:
        entries = b"".join(_POLLFD.pack(fd, select.POLLIN, 0) for fd in fds)
        buffer = ctypes.create_string_buffer(entries, len(entries))
        self._context.libcuda.poll(buffer, len(fds), -1)
        return [fd for fd, _, happened in _POLLFD.iter_unpack(buffer) if happened]

    def _open_channel(self) -> None:
        if os.read(self._requests, 4) != struct.pack("<I", OPEN_CHANNEL):
            return
        self.answering.wait()
        commands, command_fd = os.pipe()
        reply_fd, self._replies[commands] = os.pipe()
        self._offered[commands] = (reply_fd, command_fd)
        os.write(self._answers, PAIR.pack(reply_fd, command_fd))

    def _answer(self, commands: int) -> None:
        message = self._read(commands)
        if not message:
            os.close(self._replies.pop(commands))
            os.close(commands)
            return
        opcode = _HEADER.unpack_from(message)[0]
        if opcode == HANDSHAKE:
            for fd in self._offered.pop(commands, ()):
                os.close(fd)
        result = SUCCESS if opcode == HANDSHAKE else self._handle(opcode, message)
        self._reply(self._replies[commands], result)

    def _answer_on_shared_pipe(self) -> None:
        message = self._read(self._requests)
        self.answering.wait()
        opcodes = {code: opcode for opcode, code in SHARED_PIPE_OPCODES.items()}
        opcode = opcodes.get(_HEADER.unpack_from(message)[0], 0)
        self._reply(self._answers, self._handle(opcode, message))

    def _read(self, fd: int) -> bytes:
        buffer = ctypes.create_string_buffer(MESSAGE_BYTES)
        return buffer.raw if self._context.libcuda.read(fd, buffer, MESSAGE_BYTES) > 0 else b""

    def _reply(self, fd: int, result: int) -> None:
        reply = PAIR.pack(result, list(State).index(self._context.state))
        self._context.libcuda.write(fd, reply, len(reply))

    def _handle(self, opcode: int, message: bytes) -> int:
        _, action, timeout_ms, pair_count = _HEADER.unpack_from(message)
        if opcode == GET_STATE:
            self.queries += 1
            return SUCCESS
        if opcode == TOGGLE:
            results = (self._take(step, 0, {}) for step in _TOGGLE_STEPS[self._context.state])
            return next(filter(None, results), SUCCESS)
        if opcode != ACTION or action >= len(Step) or pair_count > 64:
            return INVALID_VALUE
        starts = range(_HEADER.size, _HEADER.size + 32 * pair_count, 16)
        uuids = [f"GPU-{uuid.UUID(bytes=message[at : at + 16])}" for at in starts]
        pairs = dict(zip(uuids[::2], uuids[1::2], strict=True))
        return self._take(list(Step)[action], timeout_ms / 1000, pairs)

    def _take(self, step: Step, lock_timeout: float, pairs: dict[str, str]) -> int:
        self.steps.append(step)
        return self.failures.pop(step, SUCCESS) or self._context.take(step, lock_timeout, pairs)
