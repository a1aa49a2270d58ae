"""Lets the sharer sleep until a frozen process has work, or a signal comes."""

import queue
import threading
from collections.abc import Iterable
from contextlib import suppress

from ckpttui.errors import HelperUnavailable
from ckpttui.helper.status import StatusPage
from ckpttui.model import ProcessId

_LISTEN_SECONDS = 10.0  # how long a thread outlasts the need for it


class Doorbell:
    def __init__(self) -> None:
        # Unlike an event, this queue may be used from a signal handler.
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wanted: frozenset[ProcessId] = frozenset()
        self._listeners: dict[ProcessId, threading.Thread] = {}

    def ring(self) -> None:
        self._rings.put(None)

    def wait(self, sleepers: Iterable[ProcessId], seconds: float) -> None:
        """Returns early once one of `sleepers` has a call held."""
        self._wanted = frozenset(sleepers)
        self._listeners = {key: x for key, x in self._listeners.items() if x.is_alive()}
        for process in self._wanted - self._listeners.keys():
            listener = threading.Thread(target=self._listen, args=(process,), daemon=True)
            self._listeners[process] = listener
            listener.start()
        with suppress(queue.Empty):
            self._rings.get(timeout=seconds)

    def _listen(self, process: ProcessId) -> None:
        with suppress(OSError, HelperUnavailable):  # then the regular looks find its work
            if page := StatusPage.find(process.pid):
                with page:
                    while process in self._wanted:
                        if page.await_work(_LISTEN_SECONDS):
                            return self.ring()
        return None
