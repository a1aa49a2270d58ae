"""Times CUDA calls and a launch-bound PyTorch loop, for the guard's benchmark.

It takes orders as `child.Child` gives them, and answers each with nanoseconds.
"""

import ctypes
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import repeat

from ckpttui.errors import CkpttuiError
from ckpttui.workloads.cuda import Cuda

_EMPTY_PTX = ".version 6.0\n.target sm_50\n.address_size 64\n"
_BATCHES, _CALLS_A_BATCH = 10, 1000


def _nanoseconds_each(call: Callable[[], object]) -> float:
    """Returns the time of one call in the fastest batch, which was the least disturbed."""
    times = []
    for _ in range(_BATCHES):
        began = time.perf_counter_ns()
        for _ in repeat(None, _CALLS_A_BATCH):
            call()
        times.append(time.perf_counter_ns() - began)
    return min(times) / _CALLS_A_BATCH


def _loops() -> dict[str, Callable[[], object]]:
    Cuda(_EMPTY_PTX)
    # This call costs the driver almost nothing and takes the guard's full path, so it shows the
    # guard's own cost.
    loops: dict[str, Callable[[], object]] = {
        "call": partial(ctypes.PyDLL("libcuda.so.1").cuCtxGetFlags, ctypes.byref(ctypes.c_uint()))
    }
    with suppress(ImportError):
        torch = importlib.import_module("torch")
        if torch.cuda.is_available():
            loops["pytorch"] = torch.zeros(1, device="cuda").neg_
    return loops


def main() -> None:
    sys.stdin.readline()
    try:
        loops = _loops()
        print(json.dumps({"pid": os.getpid(), "loops": list(loops)}), flush=True)
        for line in sys.stdin:
            print(json.dumps(_nanoseconds_each(loops[json.loads(line)["do"]])), flush=True)
    except CkpttuiError as error:
        print(json.dumps({"error": str(error)}), flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
