"""A real process that looks and answers like a CUDA process, on a simulated GPU.

It takes one JSON order a line on standard input, answers each with a line, and exits when its
input closes: however its parent ends, it is not left behind.
"""

import json
import os
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckpttui.demo.context import Context, CudaUse
from ckpttui.demo.gpu import Simulation
from ckpttui.demo.service import Service
from ckpttui.demo.work import Work
from ckpttui.driver.dialects import DIALECTS, Dialect
from ckpttui.host.system import STAND_IN_THREAD_NAME, name_this_thread
from ckpttui.model import Step, driver_branch

_COUNTER_OFFSET = 6 << 20


def _retitle(title: str) -> None:
    """Overwrite the command line that /proc shows."""
    fields = Path("/proc/self/stat").read_text().rpartition(") ")[2].split()
    start, end = int(fields[45]), int(fields[46])
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(os.fsencode(title)[: end - start - 1].ljust(end - start, b"\0"))


def _counter(context: Context, start: int) -> Callable[[], int]:
    struct.pack_into("<I", context.memory, _COUNTER_OFFSET, start)

    def increment() -> int:
        context.launch()
        value = (int(struct.unpack_from("<I", context.memory, _COUNTER_OFFSET)[0]) + 1) % (1 << 32)
        struct.pack_into("<I", context.memory, _COUNTER_OFFSET, value)
        return value

    return increment


def _obey(order: dict[str, Any], context: Context, service: Service, work: Work) -> object:
    match order:
        case {"do": "verify"}:
            return context.is_intact()
        case {"do": "report"}:
            return {"state": context.state, "queries": service.queries, "steps": service.steps}
        case {"do": "kernel", "seconds": seconds}:
            context.start_kernel(seconds)
        case {"do": "work", "percent": percent}:
            work.start(percent, order.get("bursts"))
        case {"do": "call", "name": name}:
            return context.libcuda.call(name)
        case {"do": "keep calling", "names": names, "interval": interval}:
            context.libcuda.keep_calling(names, interval)
        case {"do": "read"}:
            return struct.unpack_from("<I", context.memory, _COUNTER_OFFSET)[0]
        case {"do": "record events"}:
            context.launch()
        case {"do": "time events"}:
            context.libcuda.start_call("cuEventElapsedTime")
        case {"do": "results"}:
            return context.libcuda.results
        case {"do": "fail", "step": step, "code": code}:
            service.failures[Step(step)] = code
        case {"do": "hang"}:
            service.answering.clear()
        case {"do": "resume"}:
            service.answering.set()
    return None


def main() -> None:
    name_this_thread(STAND_IN_THREAD_NAME)
    spec = json.loads(sys.stdin.readline())
    simulation = Simulation(Path(spec["directory"]))
    _retitle(spec["title"])
    progress = CudaUse(spec["progress"])
    filled = 0 if spec["counter"] else 1 - spec.get("zeros", 0)
    context = Context(simulation, spec["gpu"], spec["size"], filled, progress)
    work = Work(context)
    branch = driver_branch(simulation.driver_version) or 0
    service = Service(context, DIALECTS.get(branch, Dialect.CHANNELS))
    greeting: dict[str, int] = {"pid": context.pid}
    if spec["counter"]:
        from ckpttui.workloads import counter

        listener = counter.listen()
        greeting["port"] = listener.getsockname()[1]
        arguments = (listener, _counter(context, counter.START))
        threading.Thread(target=counter.serve, args=arguments, daemon=True).start()
    context.appear()
    try:
        print(json.dumps(greeting), flush=True)
        for line in sys.stdin:
            print(json.dumps(_obey(json.loads(line), context, service, work)), flush=True)
    finally:
        if spec["tidy"]:
            simulation.remove()
        os._exit(0)


if __name__ == "__main__":
    main()
