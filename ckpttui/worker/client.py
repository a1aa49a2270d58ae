"""Starts a worker for a request, and hands its events on."""

import fcntl
import gc
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, NamedTuple

import msgspec

from ckpttui.errors import Refused
from ckpttui.model.events import Event, Finished, Outcome, Request
from ckpttui.support import log
from ckpttui.support.spawn import python_module
from ckpttui.worker import CANCEL, DISMISS

_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


class _Started(NamedTuple):
    requests: BinaryIO
    events: BinaryIO
    await_exit: Callable[[], object]


_started_early: list[_Started] = []


def start_worker_early() -> None:
    """Starts a worker now, so that it loads while the command parses its arguments."""
    with suppress(OSError):  # the command will try again, and say what is wrong
        _started_early.append(_start(_fork_worker))


def decode_event(line: bytes) -> Event:
    """A line that is cut short means that the worker has died."""
    if line.endswith(b"\n"):
        return _decoder.decode(line)
    died = (
        "The process running the transition died. See `ckpttui list` for the states, "
        f"and {log.path()} for anything that it said"
    )
    return Finished(Outcome.FAILED, error=died)


class WorkerClient:
    def __init__(self, request: Request, fork: bool = False) -> None:
        """`fork` saves an interpreter's start. It suits a caller with no threads and no NVML."""
        line = msgspec.json.encode(request) + b"\n"
        how = _fork_worker if fork and threading.active_count() == 1 else _spawn_worker
        try:
            started = _take_started() or _start(how)
        except OSError as error:
            raise Refused(
                f"The process that runs the {request.goal} cannot be started: {error.strerror}. "
                "Nothing was touched. Check the limits in `ulimit -a`"
            ) from None
        self._requests, self._events, self._await_exit = started
        self._over = self.cancelled = self.died = False
        self._lending = request.borrower is not None and not request.dry_run
        with suppress(BrokenPipeError):
            while line:
                line = line[self._requests.write(line) :]

    def stop_waiting(self) -> None:
        """Cancel the request if it is queued. A transition that has begun goes on."""
        if not self.cancelled:
            self.cancelled = True
            self._order(CANCEL)

    def end_loan(self, thaw: bool = True) -> None:
        """Ends the loan that a freeze with a `borrower` began. `events` then yields the thaw's."""
        if not self._events.closed:
            if not thaw:
                self._order(DISMISS)
            self._requests.close()
            self._over = self._lending = False

    def _order(self, line: bytes) -> None:
        with suppress(BrokenPipeError, ValueError):  # it is over already
            self._requests.write(line)

    @contextmanager
    def cancelled_by_sigterm(self) -> Iterator[None]:
        """Within the block, SIGTERM cancels the wait before it ends this process."""

        def terminate(*_: object) -> None:
            self.stop_waiting()
            signal.signal(signal.SIGTERM, earlier)
            signal.raise_signal(signal.SIGTERM)

        earlier = signal.signal(signal.SIGTERM, terminate)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier)

    def events(self) -> Iterator[Event]:
        """Always ends with `Finished`. Ctrl-C cancels a wait; afterwards it can be called again."""
        while not self._over:
            try:
                line = self._events.readline()
            except KeyboardInterrupt:
                self.stop_waiting()
                raise
            event, self.died = decode_event(line), not line.endswith(b"\n")
            self._over = isinstance(event, Finished)
            if isinstance(event, Finished) and not (
                self._lending and event.outcome is Outcome.DONE
            ):
                self._requests.close()
                self._events.close()
                # Its exit takes a while, as it unloads NVML, and nothing depends on it.
                threading.Thread(target=self._await_exit, daemon=True).start()
            yield event


def _take_started() -> _Started | None:
    with suppress(IndexError):
        return _started_early.pop(0)
    return None


def _start(how: Callable[[int, int, int], Callable[[], object]]) -> _Started:
    with ExitStack() as theirs, ExitStack() as ours:
        worker_requests, our_end = os.pipe()
        theirs.callback(os.close, worker_requests)
        requests = ours.enter_context(os.fdopen(our_end, "wb", buffering=0))
        our_end, worker_events = os.pipe()
        theirs.callback(os.close, worker_events)
        events = ours.enter_context(os.fdopen(our_end, "rb"))
        worker_errors = log.open_for_output()
        theirs.callback(os.close, worker_errors)
        await_exit = how(worker_requests, worker_events, worker_errors)
        ours.pop_all()
    return _Started(requests, events, await_exit)


def _spawn_worker(requests: int, events: int, errors: int) -> Callable[[], object]:
    command = python_module("ckpttui.worker.process")
    worker = subprocess.Popen(
        command, stdin=requests, stdout=events, stderr=errors, start_new_session=True
    )
    return worker.wait


def _fork_worker(*streams: int) -> Callable[[], object]:
    if pid := os.fork():
        return lambda: os.waitpid(pid, 0)
    try:
        os.setsid()
        # Otherwise collecting the client's file objects would close fds that we have reused.
        gc.freeze()
        # If the client's own streams were closed, these may have the numbers 0 to 2 in any order.
        movable = [fd if fd > 2 else fcntl.fcntl(fd, fcntl.F_DUPFD, 3) for fd in streams]
        for number, fd in enumerate(movable):
            os.dup2(fd, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        gc.disable()  # importing makes many objects and no garbage
        from ckpttui.host.nvml import warm_up

        warm_up(open_gpus=True)
        from ckpttui.worker.process import serve

        gc.freeze()
        gc.enable()
        serve()
    except Exception as error:
        log.write("The worker failed", error)
    finally:
        os._exit(0)
