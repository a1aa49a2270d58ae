"""Makes any of libcuda's calls on request, or on threads in tight loops. Takes `Child`'s orders."""

import ctypes
import json
import os
import sys
import threading
from collections import Counter
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p

from ckpttui.workloads.cuda import Cuda

PTX = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry count(.param .u64 counter, .param .u64 ticks)
{
    .reg .pred %p;
    .reg .u64 %counter, %end, %now;
    ld.param.u64 %counter, [counter];
    ld.param.u64 %end, [ticks];
    mov.u64 %now, %clock64;
    add.u64 %end, %end, %now;
SPIN:
    mov.u64 %now, %clock64;
    setp.lt.u64 %p, %now, %end;
    @%p bra SPIN;
    red.global.add.u32 [%counter], 1;
    ret;
}
"""
NOT_READY, BLOCKING_SYNC, MEMORY_TYPE, CLOCK_RATE = 600, 1, 2, 13

spec = json.loads(sys.stdin.readline()) or {}
cuda, library = Cuda(PTX), ctypes.CDLL("libcuda.so.1")
counter, scratch = cuda.allocate(4), cuda.allocate(4096)
cuda.write_u32(counter, 0)


def handle(name, *arguments):
    made = c_void_p()
    cuda.call(name, byref(made), *arguments)
    return made


def out(kind=c_uint64):
    return byref(kind())


context, stream = handle("cuCtxGetCurrent"), handle("cuStreamCreate", 0)
module = handle("cuModuleLoadData", PTX.encode())
kernel = handle("cuModuleGetFunction", module, b"count")
first, second, doomed_event = (handle("cuEventCreate", BLOCKING_SYNC) for _ in range(3))
doomed_stream, doomed_memory = handle("cuStreamCreate", 0), cuda.allocate(4096)
for event in (first, second):
    cuda.call("cuEventRecord", event, stream)
cuda.call("cuCtxSynchronize")
values = [c_uint64(counter), c_uint64(spec.get("ticks", 200_000))]
parameters = (c_void_p * 2)(*map(ctypes.addressof, values))
buffer = ctypes.create_string_buffer(256)

ARGUMENTS = {
    "cuCtxSynchronize": (),
    "cuStreamSynchronize": (stream,),
    "cuStreamQuery": (stream,),
    "cuEventQuery": (first,),
    "cuEventSynchronize": (first,),
    "cuEventElapsedTime": (out(c_float), first, second),
    "cuMemGetInfo_v2": (out(), out()),
    "cuDeviceGetAttribute": (out(c_int), CLOCK_RATE, 0),
    "cuDeviceGetName": (buffer, 256, 0),
    "cuLaunchKernel": (kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None),
    "cuMemcpyDtoH_v2": (buffer, c_uint64(scratch), c_size_t(256)),
    "cuMemAlloc_v2": (out(), c_size_t(4096)),
    "cuMemFree_v2": (c_uint64(doomed_memory),),
    "cuStreamCreate": (out(), 0),
    "cuStreamDestroy_v2": (doomed_stream,),
    "cuEventCreate": (out(), 0),
    "cuEventDestroy_v2": (doomed_event,),
    "cuEventRecord": (first, stream),
    "cuCtxSetCurrent": (context,),
    "cuCtxGetCurrent": (out(),),
    "cuCtxPushCurrent_v2": (context,),
    "cuCtxPopCurrent_v2": (out(),),
    "cuCtxGetDevice": (out(c_int),),
    "cuCtxGetDevice_v2": (out(c_int), context),
    "cuDeviceGetCount": (out(c_int),),
    "cuDevicePrimaryCtxGetState": (0, out(c_int), out(c_int)),
    "cuPointerGetAttribute": (out(c_int), MEMORY_TYPE, c_uint64(scratch)),
    "cuStreamIsCapturing": (stream, out(c_int)),
    "cuStreamGetCaptureInfo_v2": (stream, out(c_int), out(), None, None, None),
    "cuStreamWaitEvent": (stream, first, 0),
    "cuThreadExchangeStreamCaptureMode": (out(c_int),),
    "cuDriverGetVersion": (out(c_int),),
    "cuGetErrorName": (1, out()),
    "cuGetErrorString": (1, out()),
    "cuGetProcAddress_v2": (b"cuInit", out(), 12000, c_uint64(0), None),
}
returned, threads, stop = {}, [], threading.Event()
tallies = []


def call(name):
    return getattr(library, name)(*ARGUMENTS[name])


def once(name):
    call("cuCtxSetCurrent")
    returned[name] = call(name)


def loop(names):
    call("cuCtxSetCurrent")
    tallies.append(tally := Counter())
    while not stop.is_set():
        for name in names:
            result = call(name)
            tally[name if result in (0, NOT_READY) else f"{name} gave {result}"] += 1


def start(work, argument):
    threads.append(threading.Thread(target=work, args=(argument,), daemon=True))
    threads[-1].start()


for names in spec.get("loops", ()):
    start(loop, names)
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    order, answer = json.loads(line), returned
    if order["do"] == "call":
        start(once, order["name"])
    elif order["do"] == "finish":
        stop.set()
        for thread in threads:
            thread.join()
        cuda.call("cuCtxSynchronize")
        answer = {"calls": sum(tallies, Counter()), "kernels run": cuda.read_u32(counter)}
    print(json.dumps(dict(answer)), flush=True)
os._exit(0)
