"""The tour's program: a counter that lives only on the GPU, and answers on loopback UDP.

It also takes orders as `child.Child` gives them.
"""

import ctypes
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable

from ckpttui.errors import CkpttuiError
from ckpttui.workloads.cuda import Cuda

START = 100
FATAL_CALL = "cuEventElapsedTime"  # It kills a frozen process that has no guard.
_PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry increment(.param .u64 counter)
{
    .reg .u64 %counter;
    ld.param.u64 %counter, [counter];
    red.global.add.u32 [%counter], 1;
    ret;
}
"""


def listen() -> socket.socket:
    listener = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    listener.bind(("127.0.0.1", 0))
    return listener


def serve(listener: socket.socket, increment: Callable[[], int]) -> None:
    while True:
        _, sender = listener.recvfrom(64)
        listener.sendto(str(increment()).encode(), sender)


def ping(port: int, timeout: float = 5.0) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.settimeout(timeout)
        client.connect(("127.0.0.1", port))
        client.send(b"ping")
        return int(client.recv(64))


class _Counter:
    def __init__(self) -> None:
        self.cuda = Cuda(_PTX)
        self._address = self.cuda.allocate(4)
        self.cuda.write_u32(self._address, START)
        self._launch = self.cuda.kernel("increment", threads=1)
        self._events = (ctypes.c_void_p(), ctypes.c_void_p())
        self._results: dict[str, dict[int, int]] = {}  # in the same form as a stand-in's

    def increment(self) -> int:
        self._launch(self._address)
        return self.cuda.read_u32(self._address)

    def obey(self, order: dict[str, object]) -> object:
        match order:
            case {"do": "read"}:
                return self.cuda.read_u32(self._address)
            case {"do": "record events"}:
                for event in self._events:
                    self.cuda.call("cuEventCreate", ctypes.byref(event), 0)
                    self.cuda.call("cuEventRecord", event, None)
                self.cuda.call("cuCtxSynchronize")
            case {"do": "time events"}:
                threading.Thread(target=self._time_events, daemon=True).start()
            case {"do": "results"}:
                return dict(self._results)
        return None

    def _time_events(self) -> None:
        self.cuda.make_current()
        elapsed = ctypes.c_float()
        result = self.cuda.result_of(FATAL_CALL, ctypes.byref(elapsed), *self._events)
        self._results[FATAL_CALL] = {result: 1}


def main() -> None:
    try:
        spec = json.loads(sys.stdin.readline() or "null") or {}
        counter, listener = _Counter(), listen()

        def answer_pings() -> None:
            counter.cuda.make_current()
            serve(listener, counter.increment)

        threading.Thread(target=answer_pings, daemon=True).start()
        print(json.dumps({"pid": os.getpid(), "port": listener.getsockname()[1]}), flush=True)
        for line in sys.stdin:
            print(json.dumps(counter.obey(json.loads(line))), flush=True)
        time.sleep(
            spec.get("linger_seconds", 0)
        )  # A load closes its input, and it must outlive that.
    except CkpttuiError as error:
        print(json.dumps({"error": str(error)}), flush=True)
    finally:
        os._exit(0)  # a frozen process would wait for ever in libcuda's exit handler


if __name__ == "__main__":
    main()
