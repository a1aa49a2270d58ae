"""The process that runs a transition. It has its own session, so it outlives its client.

The request is the first line of standard input, and the events go to standard output. When the
input closes, a wait for room is given up; a transition is not.
"""

import os
import queue
import signal
import threading
from contextlib import suppress

import msgspec

from ckpttui.control.runner import run
from ckpttui.errors import CkpttuiError
from ckpttui.events import Event, Finished, Outcome, Request
from ckpttui.host.system import OWN_PROCESS_NAME, name_this_thread
from ckpttui.measure.history import Recorder
from ckpttui.monitor import Monitor
from ckpttui.wiring import open_host


def serve() -> None:
    cancelled = threading.Event()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        signal.signal(number, lambda *_: cancelled.set())
    name_this_thread(OWN_PROCESS_NAME)
    requests = open(0, "rb", closefd=False)  # noqa: SIM115
    request = msgspec.json.decode(requests.readline(), type=Request)
    outbox: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def notice_departure() -> None:
        requests.read()
        cancelled.set()

    def deliver() -> None:
        """On a thread of its own: a client that does not read must not hold up a step."""
        with suppress(OSError), open(1, "wb", closefd=False) as events:
            while True:
                event = outbox.get()
                events.write(msgspec.json.encode(event) + b"\n")
                events.flush()
                if isinstance(event, Finished):
                    return

    threading.Thread(target=notice_departure, daemon=True).start()
    delivery = threading.Thread(target=deliver)
    delivery.start()
    try:
        monitor = Monitor(open_host(), request.route)
        recorder = Recorder(request, monitor, outbox.put)
        outbox.put(recorder.finish(run(request, monitor, recorder.emit, cancelled)))
    except CkpttuiError as error:
        outbox.put(Finished(Outcome.FAILED, error=str(error)))
    except Exception as error:
        outbox.put(Finished(Outcome.FAILED, error=f"ckpttui failed: {error!r}. Please report it"))
    delivery.join()


if __name__ == "__main__":
    serve()
    os._exit(0)
