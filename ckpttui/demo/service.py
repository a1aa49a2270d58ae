"""A stand-in's service thread: the server side of the driver's pipe protocol."""

import ctypes
import os
import select
import struct
import threading
import uuid
from contextlib import suppress

from ckpttui.demo.context import INVALID_VALUE, SUCCESS, Context
from ckpttui.driver.pipes import (
    ACTION,
    ACTION_HEADER,
    GET_STATE,
    HANDSHAKE,
    MESSAGE_BYTES,
    OPEN_CHANNEL,
    PAIR,
)
from ckpttui.host.system import name_this_thread
from ckpttui.model import State, Step

_POLLFD = struct.Struct("=ihh")


class Service:
    def __init__(self, context: Context) -> None:
        self.queries = 0
        self.steps: list[Step] = []
        self.failures: dict[Step, int] = {}  # the next such step answers with this code
        self.answering = threading.Event()
        self.answering.set()
        self._context = context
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
                if fd == self._requests:
                    self._open_channel()
                else:
                    self._answer(fd)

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
        message = os.read(commands, MESSAGE_BYTES)
        if not message:
            os.close(self._replies.pop(commands))
            os.close(commands)
            return
        result = self._handle(commands, message.ljust(MESSAGE_BYTES, b"\0"))
        with suppress(BrokenPipeError):
            state = list(State).index(self._context.state)
            os.write(self._replies[commands], PAIR.pack(result, state))

    def _handle(self, commands: int, message: bytes) -> int:
        opcode, action, timeout_ms, pair_count = ACTION_HEADER.unpack_from(message)
        if opcode == HANDSHAKE:
            for fd in self._offered.pop(commands, ()):
                os.close(fd)
            return SUCCESS
        if opcode == GET_STATE:
            self.queries += 1
            return SUCCESS
        if opcode != ACTION or action >= len(Step) or pair_count > 64:
            return INVALID_VALUE
        step = list(Step)[action]
        self.steps.append(step)
        starts = range(ACTION_HEADER.size, ACTION_HEADER.size + 32 * pair_count, 16)
        uuids = [f"GPU-{uuid.UUID(bytes=message[at : at + 16])}" for at in starts]
        pairs = dict(zip(uuids[::2], uuids[1::2], strict=True))
        return self.failures.pop(step, SUCCESS) or self._context.take(
            step, timeout_ms / 1000, pairs
        )
