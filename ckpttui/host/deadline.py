"""Deadlines for calls that cannot be interrupted, such as a /proc read or an NVML call."""

import errno
import os
import queue
import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")
# A command takes only one snapshot, so its deadlines are this many times those of the screen.
ONE_SNAPSHOT_FACTOR = 10


class Overdue(TimeoutError):
    """The call is still running; its result will be dropped."""

    def __init__(self, waited: bool = True) -> None:
        super().__init__()
        self.waited = waited  # if not, an earlier call had hung and this one was not made


class Deadlines:
    """Runs calls on daemon threads. `concurrent.futures` would join a hung one at exit."""

    def __init__(self) -> None:
        self._overdue: dict[Hashable, threading.Event] = {}

    def call(self, key: Hashable, seconds: float, function: Callable[[], T]) -> T:
        """Raises `Overdue` at once if a call with this key still hangs, so no threads pile up."""
        earlier = self._overdue.get(key)
        if earlier and not earlier.is_set():
            raise Overdue(waited=False)
        self._overdue.pop(key, None)
        values: list[T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                values.append(function())
            except Exception as error:
                errors.append(error)

        done = _submit(run)
        if not done.wait(seconds):
            self._overdue[key] = done
            raise Overdue
        if errors:
            raise errors.pop()
        return values[0]


_Inbox = queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]
_idle: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle.clear)


def _submit(job: Callable[[], None]) -> threading.Event:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = _Inbox()
        try:
            threading.Thread(target=_serve, args=(inbox,), daemon=True).start()
        except RuntimeError:
            raise OSError(errno.EAGAIN, "No thread can be started") from None
    done = threading.Event()
    inbox.put((job, done))
    return done


def _serve(inbox: _Inbox) -> None:
    while True:
        job, done = inbox.get()
        job()
        _idle.append(inbox)
        done.set()
