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
import own_processes
import psutil

from campaign.fault_injection import FaultInjector
from campaign.orders import Order
from campaign.safeguards import take_out
from ckpttui.worker import process as worker
from ckpttui.worker.client import WorkerClient

_PR_SET_CHILD_SUBREAPER = 36
_HUNG_AFTER = 60
_write = os.write  # the real one, even after a fault injector has wrapped it


def _reporter(fd, cycle):
    return lambda what, detail=None: _write(fd, msgspec.json.encode([cycle, what, detail]) + b"\n")


def _run_client(order):
    serve, output, client = worker.serve, f"/proc/{os.getppid()}/fd/1", os.getpid()

    def serve_with_fault():
        report = _reporter(os.open(output, os.O_WRONLY), order.cycle)
        report("worker", os.getpid())
        FaultInjector(order.fault, report, client).install()
        serve()

    worker.serve = serve_with_fault
    try:
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup would have it ignored
        *_, finished = WorkerClient(order.request, fork=True).events()
        _reporter(1, order.cycle)("answered", finished)
    except Exception:
        _reporter(1, order.cycle)("crashed", traceback.format_exc(limit=-3))
    finally:
        os._exit(0)


def _kill_hung_processes(*_):
    _reporter(1, None)("hung")
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def main():
    own_processes.check_all_signals()
    if safeguard := msgspec.json.decode(sys.stdin.readline())["without"]:
        take_out(safeguard)
    importlib.import_module("logging.handlers")  # or each worker that logs would import it
    # A worker whose client has gone becomes our child, so that we can wait for it.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGALRM, _kill_hung_processes)
    gc.freeze()
    _write(1, msgspec.json.encode({"pid": os.getpid()}) + b"\n")
    for line in sys.stdin:
        for order in msgspec.json.decode(line, type=list[Order]):
            if not os.fork():
                _run_client(order)
        signal.alarm(_HUNG_AFTER)
        with suppress(ChildProcessError):
            while True:
                os.wait()
        signal.alarm(0)
        _reporter(1, None)("over")


if __name__ == "__main__":
    main()
