"""Speaks the service thread's protocol, in each known dialect. See docs/checkpointing.md."""

import fcntl
import os
import struct
import subprocess
import time
from contextlib import suppress

import msgspec

from ckpttui.driver import interface
from ckpttui.driver.dialects import DIALECTS, Dialect, branch_of
from ckpttui.driver.interface import GpuPairs, Watch
from ckpttui.driver.peer import Peer, claim, clear_shared_pipe, reach, request_and_answer_fds
from ckpttui.errors import DriverError, NoAnswer
from ckpttui.model import State, Step, Target
from ckpttui.support.spawn import python_module

MESSAGE_BYTES = 2064
GET_STATE, ACTION, OPEN_CHANNEL, HANDSHAKE = 1, 2, 5, 6
SHARED_PIPE_OPCODES = {GET_STATE: 0, ACTION: 1}
PAIR = struct.Struct("<II")
_CONNECT_DEADLINE = 5.0


class PipeDriver:
    def state(self, target: Target, deadline: float) -> State:
        until = time.monotonic() + deadline
        result, state = _exchange(target, GET_STATE, b"", until, answer_until=until)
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
        arguments = struct.pack("<III", list(Step).index(step), timeout, len(gpu_pairs))
        arguments += interface.pack_gpu_pairs(gpu_pairs)
        if 4 + len(arguments) > MESSAGE_BYTES:
            raise DriverError("the device map lists more GPUs than the driver takes")
        until = time.monotonic() + _CONNECT_DEADLINE
        result, _ = _exchange(target, ACTION, arguments, until, answer_until=None, watch=watch)
        interface.check_result(result, step)


def dialect_of(target: Target) -> Dialect:
    if (branch := branch_of(target)) not in DIALECTS:
        raise DriverError(f"the pipes of its libcuda {branch} are not known. Leave out --driver")
    return DIALECTS[branch]


class Channel:
    """A private pair of pipes. Closing them frees the four fds it costs the target."""

    def __init__(self, peer: Peer, offer: bytes, until: float | None) -> None:
        reply_fd, command_fd = PAIR.unpack(offer)
        self._peer = peer
        self._replies = peer.open_pipe(reply_fd, os.O_RDONLY)
        self._commands = peer.open_pipe(command_fd, os.O_WRONLY)
        result, _ = self.ask(_message(HANDSHAKE), until)
        interface.check_result(result)

    def ask(self, message: bytes, until: float | None) -> tuple[int, int]:
        os.write(self._commands, message)
        return PAIR.unpack(self._peer.read(self._replies, PAIR.size, until))


def _message(opcode: int, arguments: bytes = b"") -> bytes:
    return (struct.pack("<I", opcode) + arguments).ljust(MESSAGE_BYTES, b"\0")


def _exchange(
    target: Target,
    opcode: int,
    arguments: bytes,
    until: float,
    answer_until: float | None,
    watch: Watch = None,
) -> tuple[int, int]:
    """Sends one message, if the pipe is free by `until`. Returns the CUresult and the state."""
    with reach(target, watch) as peer:
        request_fd, answer_fd = request_and_answer_fds(target.service.name)
        answers = peer.open_pipe(answer_fd, os.O_RDONLY)
        requests = peer.open_pipe(request_fd, os.O_WRONLY)
        dialect = dialect_of(target)
        claim(answers, until)

        def ask(message: bytes, until: float | None) -> bytes:
            os.write(requests, message)
            try:
                return peer.read(answers, PAIR.size, until)
            except (NoAnswer, KeyboardInterrupt):
                _leave_to_finisher(target, answers)
                raise

        if dialect is Dialect.SHARED_PIPE:
            # The pipe stays locked until the answer has come, or another client could read it.
            clear_shared_pipe(target, requests, answers, until)
            return PAIR.unpack(ask(_message(SHARED_PIPE_OPCODES[opcode], arguments), answer_until))
        offer = ask(struct.pack("<I", OPEN_CHANNEL), until)
        fcntl.flock(answers, fcntl.LOCK_UN)
        return Channel(peer, offer, until).ask(_message(opcode, arguments), answer_until)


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
