"""A warm process that forks a client for each order, since an interpreter is slow to start.

It never loads NVML and has no threads, so its clients fork their workers as a command does.
It reads a list of orders a line. Clients and workers write `[cycle, what, detail]` lines to its
output, and it adds one of its own once they have all exited.
"""

import ctypes
import gc
import importlib
import os
import signal
import sys
import traceback
from contextlib import suppress

import msgspec
import psutil

from campaign.orders import Order
from campaign.sabotage import Saboteur, take_out
from ckpttui.control import worker
from ckpttui.control.client import WorkerClient

_PR_SET_CHILD_SUBREAPER = 36
_HUNG_AFTER = 60
_write = os.write  # the real one, whatever a saboteur does later


def _teller(fd, cycle):
    return lambda what, detail=None: _write(fd, msgspec.json.encode([cycle, what, detail]) + b"\n")


def _be_client(order):
    serve, output = worker.serve, f"/proc/{os.getppid()}/fd/1"

    def sabotaged_serve():
        tell = _teller(os.open(output, os.O_WRONLY), order.cycle)
        tell("worker", os.getpid())
        Saboteur(order.fault, tell).install()
        serve()

    worker.serve = sabotaged_serve
    try:
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would have it ignored
        *_, finished = WorkerClient(order.request, fork=True).events()
        _teller(1, order.cycle)("answered", finished)
    except Exception:
        _teller(1, order.cycle)("crashed", traceback.format_exc(limit=-3))
    finally:
        os._exit(0)


def _end_the_hung(*_):
    _teller(1, None)("hung")
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main():
    if safeguard := msgspec.json.decode(sys.stdin.readline())["without"]:
        take_out(safeguard)
    importlib.import_module("logging.handlers")  # or each worker that logs would import it
    # A worker whose client has gone becomes our child, so that we can wait for it.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGALRM, _end_the_hung)
    gc.freeze()
    _write(1, msgspec.json.encode({"pid": os.getpid()}) + b"\n")
    for line in sys.stdin:
        for order in msgspec.json.decode(line, type=list[Order]):
            if not os.fork():
                _be_client(order)
        signal.alarm(_HUNG_AFTER)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        signal.alarm(0)
        _teller(1, None)("over")


if __name__ == "__main__":
    main()
