"""Uses NVIDIA's supported route: `cuCheckpointProcess*` in libcuda, from driver 570."""

import ctypes
import functools
import os
import queue
import select
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec

from ckpttui.driver import dialects, interface
from ckpttui.driver.interface import GpuPairs, Watch
from ckpttui.driver.peer import (
    LIVENESS_INTERVAL,
    Peer,
    claim,
    clear_shared_pipe,
    reach,
    request_and_answer_fds,
)
from ckpttui.errors import DriverError, NoAnswer, ProcessGone
from ckpttui.model import State, Step, Target
from ckpttui.support.spawn import python_module

_ARGUMENT_BYTES = 64  # each CUcheckpoint*Args, reserved fields included
_MAX_ANSWER_BYTES = 4096
_START_ALLOWANCE = 2.0
_QUERY_TIMEOUT, _STEP_TIMEOUT = 0.2, 5.0  # for an earlier client to finish


class Answer(msgspec.Struct):
    state: State | None
    error: str = ""
    error_kind: str = ""


@functools.cache
def load_libcuda() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DriverError(
            "libcuda.so.1 is missing. Install the NVIDIA driver, or try --driver pipes"
        ) from None
    if not hasattr(library, "cuCheckpointProcessGetState"):
        raise DriverError("this driver has no checkpoint API. Upgrade it to 570 or later")
    return library


class ApiDriver:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asker: subprocess.Popen[bytes] | None = None

    def state(self, target: Target, deadline: float) -> State:
        """A child process makes the call, since a call into libcuda cannot be interrupted."""
        with self._lock:
            if self._asker is None:
                deadline += _START_ALLOWANCE
            asker = self._asker = self._asker or _start_asker()
            assert asker.stdin and asker.stdout
            line = b""
            with suppress(BrokenPipeError):
                asker.stdin.write(msgspec.json.encode(target) + b"\n")
                if select.select([asker.stdout], [], [], deadline)[0]:
                    line = asker.stdout.read(_MAX_ANSWER_BYTES)
            if not line:
                asker.stdin.close()
                asker.stdout.close()
                self._asker = None
                raise NoAnswer("its service thread does not answer. Try again when it is idle")
        answer = msgspec.json.decode(line, type=Answer)
        if answer.state is None:
            kinds = {kind.__name__: kind for kind in (NoAnswer, ProcessGone)}
            raise kinds.get(answer.error_kind, DriverError)(answer.error)
        return answer.state

    def perform(
        self,
        target: Target,
        step: Step,
        lock_timeout: float,
        gpu_pairs: GpuPairs = (),
        watch: Watch = None,
    ) -> None:
        pairs = ctypes.create_string_buffer(interface.pack_gpu_pairs(gpu_pairs))
        arguments = ctypes.create_string_buffer(_ARGUMENT_BYTES)
        if step is Step.LOCK:
            struct.pack_into("I", arguments, 0, interface.timeout_milliseconds(lock_timeout))
        elif gpu_pairs:
            struct.pack_into("PI", arguments, 0, ctypes.addressof(pairs), len(gpu_pairs))
        with _verified_peer(target, _STEP_TIMEOUT, watch) as peer:
            function = getattr(load_libcuda(), f"cuCheckpointProcess{step.capitalize()}")
            code = _while_target_lives(peer, lambda: function(target.id.pid, arguments))
            interface.check_result(code, step)


def ask_libcuda(target: Target) -> Answer:
    state = ctypes.c_int(-1)
    try:
        with _verified_peer(target, _QUERY_TIMEOUT) as peer:
            function = load_libcuda().cuCheckpointProcessGetState
            code = _while_target_lives(peer, lambda: function(target.id.pid, ctypes.byref(state)))
            interface.check_result(code)
        return Answer(interface.decode_state(state.value))
    except DriverError as error:
        return Answer(None, str(error), type(error).__name__)


def _start_asker() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        python_module("ckpttui.driver.asker"),
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _while_target_lives(peer: Peer, call: Callable[[], int]) -> int:
    """Makes the call, but stops waiting for it if the target dies.

    If a child of the dead target keeps the pipe open, libcuda itself waits for ever.
    """
    results: queue.SimpleQueue[int] = queue.SimpleQueue()
    threading.Thread(target=lambda: results.put(call()), daemon=True).start()
    while True:
        with suppress(queue.Empty):
            return results.get(timeout=LIVENESS_INTERVAL)
        peer.check_still_there()
        peer.watch()


@functools.cache
def _own_branch() -> int:
    load_libcuda()
    return dialects.mapped_branch(os.getpid())


@contextmanager
def _verified_peer(target: Target, timeout_seconds: float, watch: Watch = None) -> Iterator[Peer]:
    """libcuda trusts the thread's name and assumes its own dialect, so both are checked here."""
    with reach(target, watch) as peer:
        request_fd, answer_fd = request_and_answer_fds(target.service.name)
        requests = peer.open_pipe(request_fd, os.O_WRONLY)
        answers = peer.open_pipe(answer_fd, os.O_RDONLY)
        theirs, ours = dialects.branch_of(target), _own_branch()
        if not dialects.understand_each_other(theirs, ours):
            remedy = "Leave out --driver"
            if theirs not in dialects.DIALECTS:
                remedy = "Run ckpttui with that libcuda on LD_LIBRARY_PATH, or in its container"
            raise DriverError(
                f"its libcuda {theirs} is not known to understand this host's {ours}. {remedy}"
            )
        # The pipe stays locked throughout the call, so that no other ckpttui reads its answer.
        until = time.monotonic() + timeout_seconds
        claim(answers, until)
        if dialects.DIALECTS.get(theirs) is not dialects.Dialect.CHANNELS:
            clear_shared_pipe(target, requests, answers, until)
        yield peer
