"""Allocates, frees, trims, remaps and resets at random, and keeps checking every byte that it has.

It takes `Child`'s orders. The driver's allocators are used directly, and PyTorch's through a
training loop, whose result depends only on the number of steps.
"""

import hashlib
import json
import os
import random
import sys
import threading
import time
from collections import Counter
from ctypes import Structure, byref, c_int, c_size_t, c_ubyte, c_uint64, create_string_buffer

from refusals import repeater

from ckpttui.support.text import MIB
from ckpttui.workloads import pattern
from ckpttui.workloads.cuda import Cuda

MOST_BLOCKS = 7
ON_DEVICE, READ_WRITE = (1, 0), 3
POOL_RELEASE_THRESHOLD = 4


class PatientCuda(Cuda):
    def call(self, name, *arguments):
        patiently(super().call, name, *arguments)


class Driver:
    def __init__(self, allocator):
        self.allocator, self.blocks = allocator, []
        self.start()

    def start(self):
        self.cuda, self.pool = PatientCuda(pattern.PTX), c_uint64()
        self.kernel, self.differs = self.cuda.kernel("pattern", 1 << 18), self.cuda.allocate(4)
        self.cuda.call("cuDeviceGetDefaultMemPool", byref(self.pool), 0)
        self.zeros = []
        for _ in range(4 * ZEROS_GIB):
            address = self.cuda.allocate(256 * MIB)
            self.zeros.append({"address": address, "size": 256 * MIB, "pattern": (0, 1 << 18, 0)})
            self.run(self.zeros[-1], errors=0)

    def step(self):
        self.cuda.make_current()
        actions = [self.allocate, self.free, self.write, self.check, self.rearrange, self.reset]
        (action,) = chance.choices(actions, [25, 20, 20, 25, 10, 0.2])
        action = action if self.blocks else self.allocate
        done[action.__name__] += 1
        action()

    def allocate(self):
        if len(self.blocks) == MOST_BLOCKS:
            return
        way = (
            chance.choice(["plain", "mapped", "pool"])
            if self.allocator == "mixed"
            else self.allocator
        )
        size = chance.choice([1, 9, 20, 33, 70, 300, 450]) * MIB + 8 * chance.randrange(1 << 17)
        block, result = {"way": way, "size": size}, c_uint64()
        if way == "mapped":
            block["size"] = size = -(-size // (2 * MIB)) * 2 * MIB
            properties = (c_int * 8)(1, chance.randrange(2), *ON_DEVICE)
            self.cuda.call("cuMemCreate", byref(result), c_size_t(size), properties, c_uint64(0))
            block["handle"] = result
            self.map(block)
        else:
            name = "cuMemAlloc_v2" if way == "plain" else "cuMemAllocAsync"
            self.cuda.call(name, byref(result), c_size_t(size), None)
            block["address"] = result.value
        self.blocks.append(block)
        self.write(block)

    def map(self, block):
        address, size, zero = c_uint64(), c_size_t(block["size"]), c_uint64(0)
        self.cuda.call("cuMemAddressReserve", byref(address), size, zero, zero, zero)
        self.cuda.call("cuMemMap", address, size, zero, block["handle"], zero)
        access = (c_int * 3)(*ON_DEVICE, READ_WRITE)
        self.cuda.call("cuMemSetAccess", address, size, access, c_size_t(1))
        block["address"] = address.value

    def unmap(self, block):
        for name in ("cuMemUnmap", "cuMemAddressFree"):
            self.cuda.call(name, c_uint64(block["address"]), c_size_t(block["size"]))

    def free(self):
        block = self.blocks.pop(chance.randrange(len(self.blocks)))
        self.check(block)
        if block["way"] == "mapped":
            self.unmap(block)
            self.cuda.call("cuMemRelease", block["handle"])
        else:
            name = "cuMemFree_v2" if block["way"] == "plain" else "cuMemFreeAsync"
            self.cuda.call(name, c_uint64(block["address"]), None)

    def write(self, block=None):
        block = block or chance.choice(self.blocks)
        period = 1 << chance.randrange(18, 26)
        block["pattern"] = chance.getrandbits(64), period, period * chance.choice([0, 1, 4, 4]) // 4
        self.run(block, errors=0)

    def check(self, block=None):
        self.cuda.write_u32(self.differs, 0)
        self.run(block or chance.choice(self.blocks), self.differs)
        assert self.cuda.read_u32(self.differs) == 0, "its data has changed"

    def run(self, block, errors):
        seed, *layout = block["pattern"]
        self.kernel(block["address"], block["size"] // 8, seed, errors, *layout)

    def rearrange(self):
        block = chance.choice(self.blocks)
        if block["way"] == "mapped":
            self.unmap(block)
            self.map(block)
        elif block["way"] == "pool" and chance.random() < 0.5:
            self.cuda.call("cuMemPoolTrimTo", self.pool, c_size_t(0))
        elif block["way"] == "pool":
            kept = c_uint64(chance.choice([0, 64 * MIB, 1 << 40]))
            self.cuda.call("cuMemPoolSetAttribute", self.pool, POOL_RELEASE_THRESHOLD, byref(kept))

    def reset(self):
        """A reset frees the plain allocations, and not the others."""
        self.blocks = [each for each in self.blocks if each["way"] != "plain"]
        while self.blocks:
            self.free()
        self.cuda.call("cuCtxSynchronize")
        self.cuda.call("cuDevicePrimaryCtxReset_v2", 0)
        self.start()

    def export(self):
        """Returns a CUDA IPC handle of a new large block, with what another process should see."""
        block = {"way": "plain", "size": 600 * MIB, "address": self.cuda.allocate(600 * MIB)}
        block["pattern"], handle = (5, 1, 1), create_string_buffer(64)
        self.run(block, errors=0)
        self.cuda.call("cuIpcGetMemHandle", handle, c_uint64(block["address"]))
        self.check(block)
        return {"handle": handle.raw.hex(), "size": block["size"], "pattern": block["pattern"]}

    def check_imported(self, block):
        class Handle(Structure):
            _fields_ = (("bytes", c_ubyte * 64),)

        address, handle = c_uint64(), Handle.from_buffer_copy(bytes.fromhex(block["handle"]))
        self.cuda.call("cuIpcOpenMemHandle_v2", byref(address), handle, 1)
        self.check(block | {"address": address.value})
        self.cuda.call("cuIpcCloseMemHandle", address)

    def result(self):
        for block in (*self.blocks, *self.zeros):
            self.check(block)


class Training:
    """Six layers with Adam, which is fused, so that its step allocates nothing."""

    def __init__(self, allocator):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        import torch

        torch.use_deterministic_algorithms(True)
        torch.manual_seed(0)
        self.torch, self.kept = torch, []
        self.model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6))).cuda()
        self.optimiser = torch.optim.Adam(self.model.parameters(), lr=1e-5, fused=True)
        self.zeros = [torch.zeros(1 << 28, device="cuda") for _ in range(ZEROS_GIB)]

    def find_gradients(self, batch):
        self.optimiser.zero_grad()
        (self.model(batch) - batch).square().mean().backward()

    def step(self):
        batch = patiently(lambda: self.torch.randn(512, 2048, device="cuda"))
        patiently(self.find_gradients, batch)
        self.optimiser.step()
        if chance.random() < 0.1:
            words = chance.choice([1, 5, 30, 90]) << 20
            self.kept = [
                *chance.sample(self.kept, min(2, len(self.kept))),
                patiently(batch.new_empty, words).normal_(),
            ]
        if chance.random() < 0.05:
            self.torch.cuda.empty_cache()
        done["steps"] += 1

    def result(self):
        assert not any(each.any() for each in self.zeros), "its zeros have changed"
        digest = hashlib.sha256()
        for tensor in (*self.model.parameters(), *self.kept):
            digest.update(tensor.detach().cpu().numpy().tobytes())
        return digest.hexdigest()


def keep_stepping():
    try:
        while not stop.wait(spec.get("pause", 0.01)):
            program.step()
    except BaseException as error:
        failures.append(repr(error))


spec = json.loads(sys.stdin.readline())
chance, done, stop, failures = random.Random(spec["seed"]), Counter(), threading.Event(), []
ZEROS_GIB, patiently = spec.get("zeros_gib", 0), repeater(spec.get("patient"))
program = (Driver if spec["allocator"].isalpha() else Training)(spec["allocator"])
stepper = threading.Thread(target=keep_stepping, daemon=True)
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    order, answer = json.loads(line), {}
    if order["do"] == "start":
        stop.clear()
        stepper.start()
        time.sleep(0.3)
    elif order["do"] == "export":
        answer = program.export()
    elif order["do"] == "import":
        program.check_imported(order["block"])
    elif order["do"] == "finish":
        stop.set()
        if stepper.ident:
            stepper.join()
        for _ in range(order.get("steps", 0)):
            program.step()
        answer = {"done": done, "result": None if failures else program.result()}
    print(json.dumps({"error": failures[0]} if failures else answer), flush=True)
os._exit(0)
