"""Programs that grow, free and work at random. Takes `Child`'s orders.

One imports its framework and greets, and first uses CUDA when it gets an order. What it computes
depends only on its seed and its number of steps, so it can be compared with a run on its own.
"""

import ctypes
import hashlib
import json
import os
import random
import signal
import sys
import threading
import time

GIB = 1 << 30
WORDS = GIB // 4
MOST_EXTRA_BLOCKS = 5


class Torch:
    def __init__(self):
        import torch

        self.torch, self.release = torch, torch.cuda.empty_cache

    def block(self, seed):
        if not seed:
            return self.torch.zeros(WORDS, dtype=self.torch.int32, device="cuda")
        return self.torch.arange(seed, seed + WORDS, dtype=self.torch.int32, device="cuda")

    def advance(self, block):
        return block.mul_(1664525).add_(1013904223)

    def total(self, block):
        return int(block.sum(dtype=self.torch.int32))


class Jax:
    def __init__(self):
        import jax

        self.numpy, self.release = jax.numpy, lambda: None
        self.advance = jax.jit(lambda x: x * 1664525 + 1013904223, donate_argnums=0)
        self.count_from = jax.jit(lambda seed: jax.lax.iota("int32", WORDS) + seed)

    def block(self, seed):
        """JAX tells of a failed allocation only when the result is waited for."""
        block = self.count_from(seed) if seed else self.numpy.zeros(WORDS, "int32")
        return block.block_until_ready()

    def total(self, block):
        return int(block.sum())


class Driver:
    """It makes its context straight after cuInit, which leaves a sharer the least time."""

    def __init__(self):
        self.cuda = ctypes.CDLL("libcuda.so.1")

    def block(self, _):
        context, pointer = ctypes.c_void_p(), ctypes.c_uint64()
        if result := (
            self.cuda.cuInit(0)
            or self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
            or self.cuda.cuCtxSetCurrent(context)
            or self.cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(GIB))
        ):
            raise RuntimeError("out of memory" if result == 2 else f"error {result}")


def live(seed, gib, seconds=0, steps=0):
    """For `seconds` with pauses, or for `steps` without. A slow start still takes one step."""
    chance, digest, end = random.Random(seed), hashlib.sha256(), time.monotonic() + seconds
    data = [framework.block(chance.randrange(1, 1 << 20)) for _ in range(gib // 2)]
    zeros = [framework.block(0) for _ in range(gib // 2)]
    taken, longest = 0, 0.0
    while taken < max(1, steps) or time.monotonic() < end:
        action, began = chance.choice(["grow", "free", "work", "work"]), time.monotonic()
        extra, count = len(data) - gib // 2, chance.randint(1, 3)
        if action == "grow":
            count = min(count, MOST_EXTRA_BLOCKS - extra)
            data += [framework.block(chance.randrange(1, 1 << 20)) for _ in range(count)]
        elif action == "free":
            del data[len(data) - min(count, extra) :]
            framework.release()
        else:
            data = [framework.advance(each) for each in data]
        digest.update(json.dumps([framework.total(each) for each in data + zeros]).encode())
        taken, longest = taken + 1, max(longest, time.monotonic() - began)
        pause = chance.choice([0, 0, 0.2, 2, 8])
        time.sleep(pause if seconds else 0)
    return {"digest": digest.hexdigest(), "steps": taken, "longest step": longest}


def first_block():
    """Returns whether the process got it."""
    try:
        kept.append(framework.block(1))
    except RuntimeError as error:
        if "out of memory" not in str(error).lower().replace("_", " "):
            raise
    return bool(kept)


def keep_polling(nvml=False):
    def poll():
        cuda = framework.torch.cuda
        while True:
            polls.append(cuda.device_memory_used() if nvml else cuda.mem_get_info())
            time.sleep(1)

    threading.Thread(target=poll, daemon=True).start()


def seconds_to_fail(size, directly=False):
    """`directly` leaves out the time that PyTorch takes to word its error."""
    began = time.monotonic()
    if directly:
        pointer = ctypes.byref(ctypes.c_uint64())
        result = Driver().cuda.cuMemAlloc_v2(pointer, ctypes.c_size_t(size))
        return time.monotonic() - began if result == 2 else None
    try:
        framework.torch.empty(size, dtype=framework.torch.uint8, device="cuda")
    except framework.torch.OutOfMemoryError:
        return time.monotonic() - began
    return None


def cell(seconds):
    """Like a notebook's, it keeps the GPU busy and can be interrupted. Returns its data's sum."""
    try:
        end = time.monotonic() + seconds
        while (total := framework.total(kept[0])) and time.monotonic() < end:
            continue
    except (KeyboardInterrupt, RuntimeError):
        try:
            time.sleep(0.01)  # an interrupt that is still pending comes now
        finally:
            return "interrupted"  # noqa: B012
    return total


def free_and_exit(*_):
    kept.clear()
    framework.release()
    sys.exit(40)


ORDERS = {
    "cell": cell,
    "keep": lambda gib: kept.extend(framework.block(0) for _ in range(gib)),
    "live": live,
    "first block": first_block,
    "keep polling": keep_polling,
    "polls": lambda: list(polls),
    "seconds to fail": seconds_to_fail,
}
kept, polls = [], []
signal.signal(signal.SIGTERM, free_and_exit)
framework = {"torch": Torch, "jax": Jax, "driver": Driver}[json.loads(sys.stdin.readline())]()
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    order = json.loads(line)
    print(json.dumps(ORDERS[order.pop("do")](**order)), flush=True)
os._exit(0)
