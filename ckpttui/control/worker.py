"""The process that runs a request. It has its own session, so it outlives its client.

The request is the first line of standard input, and the events go to standard output. A second
line cancels a wait. The input's closing does not, since that is also how a lost terminal looks.
"""

import faulthandler
import os
import queue
import signal
import threading
from contextlib import suppress

import msgspec

from ckpttui.control import descriptors
from ckpttui.control.queueing import CANCEL_SIGNAL
from ckpttui.control.recorder import Recorder
from ckpttui.control.runner import run
from ckpttui.errors import CkpttuiError
from ckpttui.host.broadcast import Broadcaster
from ckpttui.host.system import OWN_PROCESS_NAME, name_this_thread
from ckpttui.model.events import Event, Finished, Notice, Outcome, Plan, Request
from ckpttui.monitor.wiring import open_host
from ckpttui.support import log


class _Outbox:
    """Sends events on a thread of its own: a client that does not read must not hold up a step."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._was_queued = False
        self._refusals: list[str] = []
        self._delivery = threading.Thread(target=self._deliver)
        self._delivery.start()

    def put(self, event: Event) -> None:
        self._events.put(event)
        if isinstance(event, Notice) and event.queued:
            self._was_queued = True
        elif isinstance(event, Plan):
            self._refusals = [check.text for check in event.refusals]

    def close(self, request: Request, finished: Finished) -> None:
        if self._was_queued or finished.outcome is Outcome.FAILED:
            # The client may be long gone, and then the log is the only place that says why.
            ending = f"The {request.label}: {finished.outcome}"
            log.write(". ".join(filter(None, (ending, *self._refusals, finished.error))))
        self._events.put(finished)
        self._delivery.join()

    def _deliver(self) -> None:
        with suppress(OSError), open(1, "wb", closefd=False) as events:
            while True:
                event = self._events.get()
                events.write(msgspec.json.encode(event) + b"\n")
                events.flush()
                if isinstance(event, Finished):
                    return


def serve() -> None:
    client, cancelled = os.getppid(), threading.Event()
    signal.signal(signal.SIGHUP, lambda *_: None)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, CANCEL_SIGNAL):
        signal.signal(number, lambda *_: cancelled.set())
    faulthandler.enable(2)
    descriptors.raise_limit()
    name_this_thread(OWN_PROCESS_NAME)
    requests = open(0, "rb", closefd=False)  # noqa: SIM115
    if not (line := requests.readline()).endswith(b"\n"):
        return  # the client died before it had asked for anything
    request = msgspec.json.decode(line, type=Request)

    def await_cancellation() -> None:
        if requests.readline():
            cancelled.set()

    threading.Thread(target=await_cancellation, daemon=True).start()
    outbox = _Outbox()
    broadcaster: Broadcaster | None = None

    def announce(event: Event) -> None:
        outbox.put(event)
        if broadcaster:
            broadcaster.send(event)

    try:
        host = open_host()
        broadcaster = Broadcaster(host.ledger, client)
        recorder = Recorder(request, host, announce)
        finished = recorder.finish(run(request, host, recorder.emit, cancelled))
    except Exception as error:
        words = str(error) if isinstance(error, CkpttuiError) else log.unexpected(error)
        finished = Finished(Outcome.FAILED, error=words)
    if broadcaster:
        broadcaster.send(finished)
    outbox.close(request, finished)


if __name__ == "__main__":
    serve()
    os._exit(0)
