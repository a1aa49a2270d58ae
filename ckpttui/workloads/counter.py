"""The tour's program: a counter that lives only on the GPU, and answers on loopback UDP."""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable

from ckpttui.errors import CkpttuiError
from ckpttui.workloads.cuda import Cuda

START = 100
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


def on_gpu() -> Callable[[], int]:
    cuda = Cuda(_PTX)
    address = cuda.allocate(4)
    cuda.write_u32(address, START)
    launch = cuda.kernel("increment", threads=1)

    def increment() -> int:
        launch(address)
        return cuda.read_u32(address)

    return increment


def _exit_with_parent() -> None:
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        step, server = on_gpu(), listen()
        print(json.dumps({"pid": os.getpid(), "port": server.getsockname()[1]}), flush=True)
        serve(server, step)
    except CkpttuiError as error:
        print(json.dumps({"error": str(error)}), flush=True)
        os._exit(1)
