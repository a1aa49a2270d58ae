"""The process that runs a request. It has its own session, so it outlives its client.

The request is the first line of standard input, and the events go to standard output. A `CANCEL`
line cancels a wait. The input's closing does not, since that is also how a lost terminal looks.

After a freeze that ends by itself, it stays on for the thaw. A lender gets that thaw's events as
a second series: it closes the input when the loan is over, or sends `DISMISS` to do without.
"""

import faulthandler
import os
import queue
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO

import msgspec

from ckpttui.control import descriptors
from ckpttui.control.client import DISMISS
from ckpttui.control.queueing import CANCEL_SIGNAL
from ckpttui.control.recorder import Recorder
from ckpttui.control.runner import run
from ckpttui.control.scheduled_thaw import Emit, ScheduledThaw
from ckpttui.errors import CkpttuiError
from ckpttui.host.broadcast import Broadcaster
from ckpttui.host.system import OWN_PROCESS_NAME, Host, name_this_thread
from ckpttui.model.events import Event, Finished, Notice, Outcome, Plan, Request
from ckpttui.monitor.wiring import open_host
from ckpttui.support import log

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


class _Outbox:
    """Sends events on a thread of its own: a client that does not read must not hold up a step."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._was_queued = False
        self.plan = Plan((), (), ())
        self.has_reader = True
        self._delivery = threading.Thread(target=self._deliver)
        self._delivery.start()

    def put(self, event: Event) -> None:
        if self.has_reader:
            self._events.put(event)
        if isinstance(event, Notice) and event.queued:
            self._was_queued = True
        elif isinstance(event, Plan):
            self.plan = event

    def finish(self, label: str, finished: Finished, always_log: bool = False) -> None:
        if always_log or self._was_queued or finished.outcome is Outcome.FAILED:
            # The client may be long gone, and then the log is the only place that says why.
            refusals = (check.text for check in self.plan.refusals)
            ending = f"The {label}: {finished.outcome}"
            log.write(". ".join(filter(None, (ending, *refusals, finished.error))))
        self.put(finished)

    def close(self) -> None:
        self._events.put(None)
        self._delivery.join()

    def _deliver(self) -> None:
        with suppress(OSError), open(1, "wb", closefd=False) as events:
            for event in iter(self._events.get, None):
                events.write(msgspec.json.encode(event) + b"\n")
                events.flush()


class _Worker:
    def __init__(self) -> None:
        self._client = os.getppid()
        self._cancelled = threading.Event()
        for number in (*_ENDING_SIGNALS, CANCEL_SIGNAL):
            signal.signal(number, lambda *_: self._cancelled.set())

    def serve(self, request: Request, orders: BinaryIO) -> None:
        outbox, label, sleeping = _Outbox(), request.label, False
        try:
            host = open_host()
            later = ScheduledThaw(request, host) if request.schedule else None
            threading.Thread(target=self._obey, args=(orders, later), daemon=True).start()
            recorded = partial(self._recorded, host, outbox)
            finished = recorded(request, lambda emit: run(request, host, emit, self._cancelled))
            if later and finished.outcome is Outcome.DONE and not request.dry_run:
                signal.signal(CANCEL_SIGNAL, lambda *_: later.cancel())
                for number in _ENDING_SIGNALS:
                    signal.signal(number, lambda *_: later.hurry())
                later.begin(outbox.plan.members, outbox.put)
                outbox.finish(label, finished)
                label, sleeping = f"thaw after the {label}", True
                outbox.has_reader = request.borrower is not None
                self._client = os.getpid()  # so that a screen which asked for it shows it too
                finished = later.run(recorded)
        except Exception as error:
            finished = _failure(error)
        outbox.finish(label, finished, always_log=sleeping and not request.borrower)
        outbox.close()

    def _obey(self, orders: BinaryIO, later: ScheduledThaw | None) -> None:
        for line in orders:
            if later and line == DISMISS:
                later.cancel()
            else:
                self._cancelled.set()
        if later:
            later.lender_left()

    def _recorded(
        self, host: Host, outbox: _Outbox, request: Request, steps: Callable[[Emit], Finished]
    ) -> Finished:
        broadcaster = Broadcaster(host.ledger, self._client)

        def announce(event: Event) -> None:
            outbox.put(event)
            broadcaster.send(event)

        try:
            recorder = Recorder(request, host, announce)
            finished = recorder.finish(steps(recorder.emit))
        except Exception as error:
            finished = _failure(error)
        broadcaster.send(finished)
        return finished


def _failure(error: Exception) -> Finished:
    words = str(error) if isinstance(error, CkpttuiError) else log.unexpected(error)
    return Finished(Outcome.FAILED, error=words)


def serve() -> None:
    worker = _Worker()
    signal.signal(signal.SIGHUP, lambda *_: None)
    faulthandler.enable(2)
    descriptors.raise_limit()
    name_this_thread(OWN_PROCESS_NAME)
    orders = open(0, "rb", closefd=False)  # noqa: SIM115
    if (line := orders.readline()).endswith(b"\n"):  # or the client died before it had asked
        worker.serve(msgspec.json.decode(line, type=Request), orders)


if __name__ == "__main__":
    serve()
    os._exit(0)
