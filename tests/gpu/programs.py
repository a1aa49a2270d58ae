"""Starts the real CUDA programs that the GPU tests, and the screenshots, act on."""

import ctypes
import json
import mmap
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import psutil
from helpers import cli_json, eventually, listed

from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

HERE = Path(__file__).parent
OURS = ("--match", r"growing\.py")  # the selector for what `growing` starts
MODEL_GIB, BLOCK_TOKENS = 4, 256
_TORCH_ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"
# For `stepping`: the program, whether it is busy, and its environment.
STEPPERS = {
    "graphs": ("graph", True, {}),
    "idle graphs": ("graph", False, {}),
    "expandable segments": ("torch", True, {_TORCH_ALLOCATOR: "expandable_segments:True"}),
    "cudaMallocAsync": ("torch", True, {_TORCH_ALLOCATOR: "backend:cudaMallocAsync"}),
    "JAX": ("jax", True, {}),
    "idle JAX": ("jax", False, {}),
    "CuPy": ("cupy", True, {}),
}
# For `untidy`.
ALLOCATORS = (
    *("plain", "mapped", "pool", "mixed"),
    *("backend:native", "expandable_segments:True", "backend:cudaMallocAsync"),
)


def workload(gib, wrapper=()):
    size = int(gib * GIB) // MIB * MIB
    return start_cuda_workload(size, wrapper=wrapper)


def training(wrapper=(), **spec):
    # By bare names, which is how a screenshot should show it.
    directory = os.path.dirname(sys.executable)
    command = ["env", "-C", HERE, f"PATH={directory}", os.path.basename(sys.executable), "train.py"]
    return Child([*wrapper, *command], spec)


def assert_same_as_untouched(trainer, **spec):
    result = trainer.order("finish")
    with training(**spec, steps=result["steps"]) as untouched:
        assert untouched.order("finish") == result


def hog():
    return Child([sys.executable, HERE / "hog.py"], None)


def untidy(allocator, seed, wrapper=(), **spec):
    spec = {"allocator": allocator, "seed": seed, **spec}
    return Child([*wrapper, sys.executable, HERE / "untidy.py"], spec)


@contextmanager
def with_free_ram(count):
    """Takes host memory until about that much is available."""
    taken = mmap.mmap(-1, max(MIB, psutil.virtual_memory().available - count), mmap.MAP_PRIVATE)
    taken.madvise(mmap.MADV_HUGEPAGE)
    taken.madvise(mmap.MADV_DONTFORK)
    start = ctypes.addressof(ctypes.c_char.from_buffer(taken))
    with taken, ThreadPoolExecutor() as pool:
        parts = range(0, len(taken), GIB)
        list(pool.map(lambda at: ctypes.memset(start + at, 1, min(GIB, len(taken) - at)), parts))
        yield


def calling(**spec):
    return Child([sys.executable, HERE / "calls.py"], spec)


def stepping(program, wrapper=(), **spec):
    return Child([*wrapper, sys.executable, HERE / "stepping.py"], {"program": program, **spec})


def growing(framework="torch", variables=()):
    return Child([sys.executable, HERE / "growing.py"], framework, os.environ | dict(variables))


def assert_same_steps_as_untouched(job, program, **spec):
    result = job.order("finish")
    with stepping(program, steps=result["steps"], **spec) as untouched:
        assert untouched.order("finish") == result


def assert_holds_little_more_than_its_data(pid, name):
    """The kernel's count of the frozen process's image, against a scan of its pages."""
    scan, shown = cli_json("image", "map", pid), listed(pid)["image_ram_bytes"]
    data = scan["image_bytes"] - scan["pages"]["zero"] * scan["page_bytes"]
    mappings = Path(f"/proc/{pid}/smaps").read_text()
    held = sum(
        int(kib) * 1024
        for start, kib in re.findall(r"(?ms)^([0-9a-f]+)-.*?^Anonymous: +(\d+)", mappings)
        if 0 <= int(start, 16) - scan["address"] < scan["image_bytes"]
    )
    print(f"{name}: image {scan['image_bytes'] // MIB}, data {data // MIB}, held {held // MIB} MiB")
    assert data <= held <= data * 1.05 + 64 * MIB
    assert abs(shown - held) < 16 * MIB


def make_model(directory, gib=0):
    subprocess.run([sys.executable, HERE / "tiny_model.py", directory, str(gib)], check=True)


def cache_flags(model, card_bytes):
    """A KV cache that brings a server, with its weights and context, to just over half the card."""
    config = json.loads((model / "config.json").read_text())
    block_bytes = BLOCK_TOKENS * config["num_hidden_layers"] * config["hidden_size"] * 2 * 2
    blocks = (card_bytes // 2 - MODEL_GIB * GIB + GIB // 2) // block_bytes
    flags = f"--cb-block-size {BLOCK_TOKENS} --cb-num-blocks {blocks} --cb-max-batch-tokens 256"
    return ["--continuous-batching", *flags.split()]


def _streamed(reply, on_token):
    for line in reply:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            assert "error" not in event, event
            for choice in event["choices"]:
                if text := choice["delta"].get("content"):
                    on_token()
                    yield text


@contextmanager
def serving(directory, *flags, launcher=(), **popen_options):
    """Yields the pid of `transformers serve`, and a function that asks it something.

    A directory that holds no model yet gets a tiny one. With `on_token`, the answer is streamed.
    """
    if not (directory / "config.json").exists():
        make_model(directory)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    program = Path(sys.executable).with_name("transformers")
    place = ["--host", "127.0.0.1", "--port", str(port), "--device", "cuda:0"]

    def ask(words, on_token=None, tokens=20):
        body = {"model": str(directory), "max_tokens": tokens, "temperature": 0}
        body["stream"] = on_token is not None
        body["messages"] = [{"role": "user", "content": words}]
        url, headers = (
            f"http://127.0.0.1:{port}/v1/chat/completions",
            {"content-type": "application/json"},
        )
        with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=120) as reply:
            if on_token:
                return "".join(_streamed(reply, on_token))
            return json.load(reply)["choices"][0]["message"]["content"]

    def listening():
        assert server.poll() is None, "the server has exited"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    line = [*launcher, program, "serve", directory, *place, *flags]
    with subprocess.Popen(line, **popen_options) as server:
        try:
            eventually(listening, timeout=120)
            yield server.pid, ask
        finally:
            server.kill()
