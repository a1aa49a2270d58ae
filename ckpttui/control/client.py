"""Starts a worker for a request, and hands its events on."""

import gc
import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from ckpttui.events import Event, Finished, Outcome, Request
from ckpttui.spawn import python_module

_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


class Transition:
    def __init__(self, request: Request, fork: bool = False) -> None:
        """`fork` saves an interpreter's start. It suits a caller with no threads and no NVML."""
        (worker_requests, requests), (events, worker_events) = os.pipe(), os.pipe()
        self._requests, self._events = os.fdopen(requests, "wb"), os.fdopen(events, "rb")
        start = _fork_worker if fork and threading.active_count() == 1 else _spawn_worker
        try:
            self._await_exit = start(worker_requests, worker_events)
        finally:
            os.close(worker_requests)
            os.close(worker_events)
        self._over = False
        with suppress(BrokenPipeError):
            self._requests.write(msgspec.json.encode(request) + b"\n")
            self._requests.flush()

    def stop_waiting(self) -> None:
        """Give up a wait for room. A transition that has begun goes on."""
        with suppress(BrokenPipeError):
            self._requests.close()

    def events(self) -> Iterator[Event]:
        """Always ends with `Finished`. After an interruption it can be called again."""
        while not self._over:
            line = self._events.readline()
            if line.endswith(b"\n"):
                event = _decoder.decode(line)
            else:
                died = "The process running the transition died. See `ckpttui list` for the states"
                event = Finished(Outcome.FAILED, error=died)
            if isinstance(event, Finished):
                self._over = True
                self.stop_waiting()
                self._events.close()
                # Its exit takes a while, as it unloads NVML, and nothing depends on it.
                threading.Thread(target=self._await_exit, daemon=True).start()
            yield event


def _spawn_worker(requests: int, events: int) -> Callable[[], object]:
    command = python_module("ckpttui.control.worker")
    return subprocess.Popen(
        command, stdin=requests, stdout=events, stderr=subprocess.DEVNULL, start_new_session=True
    ).wait


def _fork_worker(requests: int, events: int) -> Callable[[], object]:
    if pid := os.fork():
        return lambda: os.waitpid(pid, 0)
    try:
        os.setsid()
        gc.freeze()  # or the client's file objects would close fds that are ours by then
        for fd, number in ((requests, 0), (events, 1), (os.open(os.devnull, os.O_WRONLY), 2)):
            os.dup2(fd, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        from ckpttui.control.worker import serve

        serve()
    finally:
        os._exit(0)
