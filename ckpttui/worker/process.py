"""The worker process reads one request, runs it, and stays on if there is a wake rule."""

import faulthandler
import os
import queue
import signal
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO

import msgspec
from msgspec.structs import replace

from ckpttui.control import descriptors
from ckpttui.control.bookkeeping import rule_of
from ckpttui.control.checks.wake_rules import to_thaw_later
from ckpttui.control.queueing import CANCEL_SIGNAL
from ckpttui.control.recorder import Recorder
from ckpttui.control.runner import run
from ckpttui.errors import CkpttuiError
from ckpttui.host import clock
from ckpttui.host.nvml import warm_up
from ckpttui.host.system import OWN_PROCESS_NAME, name_this_thread, operator_name
from ckpttui.model import Goal, LedgerEntry, Process, WakeRule
from ckpttui.model.events import Emit, Event, Finished, Notice, Outcome, Plan, Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import open_host
from ckpttui.records.broadcast import Broadcaster
from ckpttui.records.host import Host
from ckpttui.support import log, text
from ckpttui.worker import DISMISS

if TYPE_CHECKING:
    from ckpttui.wake.waker import Waker

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


class Outbox:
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
        self._waker: Waker | None = None
        for number in (*_ENDING_SIGNALS, CANCEL_SIGNAL):
            signal.signal(number, lambda *_: self._cancelled.set())

    def serve(self, request: Request, orders: BinaryIO) -> None:
        outbox, label = Outbox(), request.label
        try:
            host = open_host()
            threading.Thread(target=self._read_orders, args=(orders,), daemon=True).start()
            if request.goal is Goal.THAW and request.sharer and request.wait:
                finished = self._take_over(request, host, outbox)
            else:
                finished = self._run_recorded(host, outbox, request)
                if finished.outcome is Outcome.DONE and not (request.dry_run or request.sharer):
                    self._take_on_rule(request, host, outbox)
            if self._waker:
                outbox.finish(label, finished)
                label = f"thaw after the {label}" if request.wake_rule else label
                outbox.has_reader = request.borrower is not None
                self._client = os.getpid()  # so that a screen which asked for it shows it too
                self._cancelled = threading.Event()
                finished = self._waker.run()
        except Exception as error:
            finished = _failure(error)
        outbox.finish(label, finished, always_log=bool(self._waker) and not request.borrower)
        outbox.close()

    def _take_on_rule(self, freeze: Request, host: Host, outbox: Outbox) -> None:
        if rule := rule_of(freeze):
            members = outbox.plan.members
            waker = self._start_waker(freeze, host, outbox)
            waker.begin(members, rule, to_thaw_later(freeze, members))

    def _take_over(self, request: Request, host: Host, outbox: Outbox) -> Finished:
        """A sharer that stops hands over the sleepers that do not fit. Each is due at once."""
        records = host.ledger.records_of(request.pids)
        members = [
            Process(each, text.UNKNOWN, text.UNKNOWN, ledger=LedgerEntry(records.get(each.pid)))
            for each in request.seen
        ]
        rule = WakeRule(True, 0, None, None, operator_name(), clock.uptime(), shared=True)
        waker = self._start_waker(request, host, outbox)
        waker.begin(members, rule, members)
        waker.record()
        return Finished(Outcome.DONE)

    def _start_waker(self, request: Request, host: Host, outbox: Outbox) -> "Waker":
        from ckpttui.wake.waker import Waker

        def thaw(request: Request) -> Finished:
            finished = self._run_recorded(host, outbox, request)
            refusals = ". ".join(check.text for check in outbox.plan.refusals)
            return replace(finished, error=finished.error or refusals or None)

        waker = self._waker = Waker(request, host, thaw, outbox.put)
        signal.signal(CANCEL_SIGNAL, lambda *_: waker.notify())
        for number in _ENDING_SIGNALS:
            signal.signal(number, lambda *_: waker.hurry())
        return waker

    def _read_orders(self, orders: BinaryIO) -> None:
        for line in orders:
            if self._waker and line == DISMISS:
                self._waker.dismiss()
            elif not self._waker:
                self._cancelled.set()
        if self._waker:  # a lender closes the input when its command has ended
            self._waker.notify()

    def _run_recorded(self, host: Host, outbox: Outbox, request: Request) -> Finished:
        return run_recorded(request, host, outbox.put, self._client, self._cancelled)


def run_recorded(
    request: Request,
    host: Host,
    emit: Emit,
    client: int,
    cancelled: threading.Event | None = None,
    monitor: Monitor | None = None,
) -> Finished:
    """Runs a request as a transition in the history, which every screen but `client`'s follows."""
    broadcaster = Broadcaster(host.ledger.store, client)

    def announce(event: Event) -> None:
        emit(event)
        broadcaster.send(event)

    try:
        recorder = Recorder(request, host, announce)
        finished = recorder.finish(run(request, host, recorder.emit, cancelled, monitor))
    except Exception as error:
        finished = _failure(error)
    broadcaster.send(finished)
    return finished


def _failure(error: Exception) -> Finished:
    words = str(error) if isinstance(error, CkpttuiError) else log.unexpected(error)
    return Finished(Outcome.FAILED, error=words)


def become_worker() -> None:
    """From here on, no signal but SIGKILL cuts a transition short."""
    for number in (*_ENDING_SIGNALS, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    faulthandler.enable(2)
    descriptors.raise_limit()
    name_this_thread(OWN_PROCESS_NAME)


def serve() -> None:
    become_worker()
    worker = _Worker()
    orders = open(0, "rb", closefd=False)  # noqa: SIM115
    if (line := orders.readline()).endswith(b"\n"):  # or the client died before it had asked
        worker.serve(msgspec.json.decode(line, type=Request), orders)


if __name__ == "__main__":
    warm_up(open_gpus=True)
    serve()
    os._exit(0)
