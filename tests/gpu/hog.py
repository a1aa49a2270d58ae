"""Fills and empties the card on `Child`'s orders, without the cost of a new process each time."""

import json
import os
import sys
from ctypes import byref, c_size_t, c_uint64

from ckpttui.errors import CkpttuiError
from ckpttui.support.text import MIB
from ckpttui.workloads.cuda import Cuda

PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry nothing()
{
    ret;
}
"""
PAGE = 2 * MIB


def free_bytes():
    free, total = c_size_t(), c_size_t()
    cuda.call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


def fill(leave):
    """The free memory may not be had in one piece, so this goes on with smaller ones."""
    most = free_bytes()
    while (size := min(most, free_bytes() - leave) // PAGE * PAGE) > 0:
        try:
            held.append(cuda.allocate(size))
        except CkpttuiError:
            most = size // 2


sys.stdin.readline()
cuda, held = Cuda(PTX), []
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    while held:
        cuda.call("cuMemFree_v2", c_uint64(held.pop()))
    if (leave := json.loads(line)["leave"]) is not None:
        fill(leave)
    print(json.dumps(free_bytes()), flush=True)
os._exit(0)
