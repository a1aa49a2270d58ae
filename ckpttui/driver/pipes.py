"""Speaks the service thread's protocol, in each known dialect. See docs/checkpointing.md."""

import fcntl
import os
import struct
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple

import msgspec

from ckpttui.driver import interface
from ckpttui.driver.dialects import DIALECTS, Dialect, branch_of
from ckpttui.driver.interface import GpuPairs, Tap, Watch
from ckpttui.driver.peer import Peer, claim, clear_shared_pipe, reach, request_and_answer_fds
from ckpttui.errors import DriverError, NoAnswer
from ckpttui.model import DRIVER_STATES, State, Step, Target
from ckpttui.model.messages import PipeMessage
from ckpttui.support.spawn import python_module

MESSAGE_BYTES = 2064
GET_STATE, ACTION, OPEN_CHANNEL, HANDSHAKE = 1, 2, 5, 6
SHARED_PIPE_OPCODES = {GET_STATE: 0, ACTION: 1}
PAIR = struct.Struct("<II")
_ACTION_HEADER = struct.Struct("<III")
_CONNECT_DEADLINE = 5.0
_REQUESTS = {GET_STATE: "get the state", OPEN_CHANNEL: "open a channel", HANDSHAKE: "handshake"}


class PipeDriver:
    def __init__(self, tap: Tap = None) -> None:
        self._tap = tap

    def state(self, target: Target, deadline: float) -> State:
        until = time.monotonic() + deadline
        result, state = _exchange(target, GET_STATE, b"", until, until, tap=self._tap)
        interface.check_result(result)
        return interface.decode_state(state)

    def perform(
        self,
        target: Target,
        step: Step,
        lock_timeout: float,
        gpu_pairs: GpuPairs = (),
        watch: Watch = None,
    ) -> None:
        timeout = interface.timeout_milliseconds(lock_timeout) if step is Step.LOCK else 0
        arguments = _ACTION_HEADER.pack(list(Step).index(step), timeout, len(gpu_pairs))
        arguments += interface.pack_gpu_pairs(gpu_pairs)
        if 4 + len(arguments) > MESSAGE_BYTES:
            raise DriverError("the device map lists more GPUs than the driver takes")
        until = time.monotonic() + _CONNECT_DEADLINE
        result, _ = _exchange(target, ACTION, arguments, until, None, watch, self._tap)
        interface.check_result(result, step)


def dialect_of(target: Target) -> Dialect:
    if (branch := branch_of(target)) not in DIALECTS:
        raise DriverError(f"the pipes of its libcuda {branch} are not known. Leave out --driver")
    return DIALECTS[branch]


class Channel:
    """A private pair of pipes. Closing them frees the four fds it costs the target."""

    def __init__(self, peer: Peer, offer: bytes, until: float | None, tap: Tap = None) -> None:
        reply_fd, command_fd = PAIR.unpack(offer)
        self._peer, self._teller = peer, _Teller(tap, peer.process.pid, command_fd, reply_fd)
        self._replies = peer.open_pipe(reply_fd, os.O_RDONLY)
        self._commands = peer.open_pipe(command_fd, os.O_WRONLY)
        result, _ = self.ask(HANDSHAKE, b"", until)
        interface.check_result(result)

    def ask(self, opcode: int, arguments: bytes, until: float | None) -> tuple[int, int]:
        os.write(self._commands, message := _message(opcode, arguments))
        self._teller.sent(opcode, message, arguments)
        answer = self._peer.read(self._replies, PAIR.size, until)
        self._teller.answered(opcode, answer)
        return PAIR.unpack(answer)


class _Teller(NamedTuple):
    """Decodes what passes through one pair of pipes, for the tap.

    An opcode is that of the channels' dialect, whatever number stands for it in the message.
    """

    tap: Tap
    pid: int
    request_fd: int
    answer_fd: int

    def sent(self, opcode: int, message: bytes, arguments: bytes) -> None:
        if self.tap:
            start, meaning = message[: 4 + len(arguments)], _REQUESTS.get(opcode)
            meaning = meaning or _action_words(*_ACTION_HEADER.unpack_from(arguments))
            self.tap(PipeMessage(self.pid, False, self.request_fd, len(message), start, meaning))

    def answered(self, opcode: int, answer: bytes) -> None:
        if self.tap:
            meaning = _answer_words(opcode, *PAIR.unpack(answer))
            self.tap(PipeMessage(self.pid, True, self.answer_fd, len(answer), answer, meaning))


def _action_words(action: int, timeout: int, pair_count: int) -> str:
    step = list(Step)[action]
    if step is Step.LOCK:
        return f"lock, within {timeout} ms"
    return f"{step}, with {pair_count} pairs of GPUs" if pair_count else str(step)


def _answer_words(opcode: int, first: int, second: int) -> str:
    if opcode == OPEN_CHANNEL:
        return f"read fd {first}, and write to fd {second}"
    if first:
        return f"CUresult {first}" + (", not ready" if first == interface.NOT_READY else "")
    state = DRIVER_STATES[second] if second < len(DRIVER_STATES) else f"state {second}"
    return "success" if opcode == HANDSHAKE else f"success, {state}"


def _message(opcode: int, arguments: bytes = b"") -> bytes:
    return (struct.pack("<I", opcode) + arguments).ljust(MESSAGE_BYTES, b"\0")


def _exchange(
    target: Target,
    opcode: int,
    arguments: bytes,
    until: float,
    answer_until: float | None,
    watch: Watch = None,
    tap: Tap = None,
) -> tuple[int, int]:
    """Sends one message, if the pipe is free by `until`. Returns the CUresult and the state."""
    with reach(target, watch) as peer:
        request_fd, answer_fd = request_and_answer_fds(target.service.name)
        answers = peer.open_pipe(answer_fd, os.O_RDONLY)
        requests = peer.open_pipe(request_fd, os.O_WRONLY)
        dialect = dialect_of(target)
        claim(answers, until)

        teller = _Teller(tap, target.id.pid, request_fd, answer_fd)

        def ask(opcode: int, message: bytes, until: float | None) -> bytes:
            os.write(requests, message)
            try:
                teller.sent(opcode, message, arguments)
                answer = peer.read(answers, PAIR.size, until)
            except (NoAnswer, KeyboardInterrupt):
                _leave_to_finisher(target, answers)
                raise
            teller.answered(opcode, answer)
            return answer

        if dialect is Dialect.SHARED_PIPE:
            # The pipe stays locked until the answer has come, or another client could read it.
            clear_shared_pipe(target, requests, answers, until)
            message = _message(SHARED_PIPE_OPCODES[opcode], arguments)
            return PAIR.unpack(ask(opcode, message, answer_until))
        offer = ask(OPEN_CHANNEL, struct.pack("<I", OPEN_CHANNEL), until)
        fcntl.flock(answers, fcntl.LOCK_UN)
        return Channel(peer, offer, until, tap).ask(opcode, arguments, answer_until)


def _leave_to_finisher(target: Target, answers: int) -> None:
    """Starts a process that reads the late answer, which may come after we have exited."""
    with suppress(OSError):
        # That process inherits the lock with the fd, which keeps further questions from queueing
        # up.
        subprocess.run(
            python_module("ckpttui.driver.finisher", msgspec.json.encode(target).decode()),
            stdin=answers,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=False,
        )
