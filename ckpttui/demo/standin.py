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

from ckpttui.demo.application import Application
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
        value = (int(struct.unpack_from("<I", context.memory, _COUNTER_OFFSET)[0]) + 1) % (1 << 32)
        struct.pack_into("<I", context.memory, _COUNTER_OFFSET, value)
        return value

    return lambda: context.on_gpu(increment)


def _carry_out(
    order: dict[str, Any], context: Context, service: Service, work: Work, application: Application
) -> object:
    match order:
        case {"do": "verify"}:
            return context.is_intact()
        case {"do": "report"}:
            report = {"state": context.state, "queries": service.queries, "steps": service.steps}
            return report | {"failing": context.module.failing}
        case {"do": "kernel", "seconds": seconds}:
            context.start_kernel(seconds)
        case {"do": "work", "percent": percent}:
            work.start(percent, order.get("bursts"))
        case {"do": "call", "name": name}:
            return context.libcuda.call(name)
        case {"do": "keep calling", "names": names, "interval": interval}:
            context.libcuda.keep_calling(names, interval)
        case {"do": "make context"}:
            return application.make_context()
        case {"do": "allocate", "mib": mib}:
            context.next_is_zeros = order.get("zeros", False)
            return application.allocate(mib << 20, order.get("way", "plain"))
        case {"do": "free"}:
            return application.free()
        case {"do": "change", "offset": offset, "hex": data}:
            context.change(offset, bytes.fromhex(data))
        case {"do": "export" | "map again" as way}:
            context.use_latest_block(way)
        case {"do": "fail", "call": name, "after": count}:
            context.module.failing[name] = count
        case {"do": "figures"}:
            return application.figures()
        case {"do": "total memory"}:
            return application.total_memory()
        case {"do": "pool figure"}:
            return application.pool_figure()
        case {"do": "keep polling", "interval": interval}:
            application.keep_polling(interval)
        case {"do": "polls"}:
            return application.polls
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
        case {"do": "pause restore"}:
            context.may_allocate.clear()
        case {"do": "continue restore"}:
            context.may_allocate.set()
        case {"do": "split image", "parts": parts}:
            context.image_parts = parts
        case {"do": "hang"}:
            service.answering.clear()
        case {"do": "resume"}:
            service.answering.set()
    return None


def main() -> None:
    name_this_thread(STAND_IN_THREAD_NAME)
    if not (first_line := sys.stdin.readline()):
        return  # whoever started it has been interrupted
    spec = json.loads(first_line)
    simulation = Simulation(Path(spec["directory"]))
    _retitle(spec["title"])
    progress = CudaUse(spec["progress"])
    filled = 0 if spec["counter"] else 1 - spec.get("zeros", 0)
    context = Context(simulation, spec["gpu"], spec["size"], filled, progress)
    work, application = Work(context), Application(context)
    branch = driver_branch(simulation.driver_version) or 0
    service = Service(context, DIALECTS.get(branch, Dialect.CHANNELS))
    context.libcuda.initialize()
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
            print(
                json.dumps(_carry_out(json.loads(line), context, service, work, application)),
                flush=True,
            )
    finally:
        if spec["tidy"]:
            simulation.remove()
        os._exit(0)


if __name__ == "__main__":
    main()
