"""The service thread's own protocol, as driver 580 speaks it. See docs/checkpointing.md."""

import fcntl
import os
import struct
import subprocess
import time
from contextlib import suppress

from ckpttui.driver import interface
from ckpttui.driver.interface import GpuPairs
from ckpttui.driver.peer import Peer, claim, reach, request_and_answer_fds
from ckpttui.errors import DriverError, NoAnswer
from ckpttui.model import Route, State, Step, Target
from ckpttui.spawn import python_module

MESSAGE_BYTES = 2064
GET_STATE, ACTION, OPEN_CHANNEL, HANDSHAKE = 1, 2, 5, 6
PAIR = struct.Struct("<II")
ACTION_HEADER = struct.Struct("<IIII")
_CONNECT_DEADLINE = 5.0


class PipeDriver:
    route = Route.PIPES

    def state(self, target: Target, deadline: float) -> State:
        until = time.monotonic() + deadline
        with reach(target) as peer:
            result, state = _connect(peer, target, until).ask(struct.pack("<I", GET_STATE), until)
        interface.check_result(result)
        return interface.decode_state(state)

    def perform(
        self, target: Target, step: Step, lock_timeout: float, gpu_pairs: GpuPairs = ()
    ) -> None:
        timeout = interface.timeout_milliseconds(lock_timeout) if step is Step.LOCK else 0
        message = ACTION_HEADER.pack(ACTION, list(Step).index(step), timeout, len(gpu_pairs))
        message += interface.pack_gpu_pairs(gpu_pairs)
        if len(message) > MESSAGE_BYTES:
            raise DriverError("the device map lists more GPUs than the driver takes")
        with reach(target) as peer:
            channel = _connect(peer, target, time.monotonic() + _CONNECT_DEADLINE)
            result, _ = channel.ask(message, until=None)
        interface.check_result(result, step)


class Channel:
    """A private pair of pipes. Closing them frees the four fds it costs the target."""

    def __init__(self, peer: Peer, offer: bytes, until: float | None) -> None:
        reply_fd, command_fd = PAIR.unpack(offer)
        self._peer = peer
        self._replies = peer.open_pipe(reply_fd, os.O_RDONLY)
        self._commands = peer.open_pipe(command_fd, os.O_WRONLY)
        result, _ = self.ask(struct.pack("<I", HANDSHAKE), until)
        interface.check_result(result)

    def ask(self, message: bytes, until: float | None) -> tuple[int, int]:
        os.write(self._commands, message.ljust(MESSAGE_BYTES, b"\0"))
        return PAIR.unpack(self._peer.read(self._replies, PAIR.size, until))


def _connect(peer: Peer, target: Target, until: float) -> Channel:
    request_fd, answer_fd = request_and_answer_fds(target.service.name)
    answers = peer.open_pipe(answer_fd, os.O_RDONLY)
    requests = peer.open_pipe(request_fd, os.O_WRONLY)
    claim(answers, until)
    os.write(requests, struct.pack("<I", OPEN_CHANNEL))
    try:
        offer = peer.read(answers, PAIR.size, until)
    except (NoAnswer, KeyboardInterrupt):
        _leave_to_finisher(target, answers)
        raise
    fcntl.flock(answers, fcntl.LOCK_UN)
    return Channel(peer, offer, until)


def _leave_to_finisher(target: Target, answers: int) -> None:
    """The channel we asked for will come, perhaps after we exit. Somebody must close it."""
    with suppress(OSError):
        # The claim goes along with the fd, and keeps further questions from queueing up.
        subprocess.run(
            python_module("ckpttui.driver.finisher", target.id.pid, target.id.started),
            stdin=answers,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            check=False,
        )
