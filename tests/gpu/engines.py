"""Starts vLLM and SGLang, and asks them for completions.

CKPTTUI_TEST_MODEL names the folder of a Llama model. CKPTTUI_TEST_ENGINE_FLAGS adds flags.
"""

import importlib.util
import json
import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from urllib.request import Request, urlopen

import psutil
import pytest
from helpers import cli_json, eventually

SELECTORS = {"vllm": "vllm serve", "sglang": r"sglang\.launch_server"}
PROMPTS = [[300 + 7 * n, 4000 + n, 555, 9000 - n] for n in range(4)]
LONG_PROMPT = 4000
_MOST_BYTES_A_TOKEN = 128 << 10  # of cache, in a Llama of up to 8B
report = partial(print, flush=True)


class Server:
    def __init__(self, process, port):
        self.process, self.pid, self.port = process, process.pid, port

    def ask(self, prompt, tokens=8):
        body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        url, headers = (
            f"http://127.0.0.1:{self.port}/v1/completions",
            {"content-type": "application/json"},
        )
        with urlopen(Request(url, json.dumps(body).encode(), headers), timeout=120) as reply:
            return json.load(reply)["choices"][0]["text"]

    def answers(self):
        """Two for each prompt, since a hit in the prefix cache can change the arithmetic."""
        return [{self.ask(each), self.ask(each)} for each in PROMPTS]

    def is_ready(self):
        assert self.process.poll() is None, "the server has exited"
        with suppress(OSError):
            return self.ask([1, 2, 3]) is not None
        time.sleep(0.3)
        return False

    def worker(self):
        family = {self.pid, *(each.pid for each in psutil.Process(self.pid).children(True))}
        found = (each for each in cli_json("list")["processes"] if each["pid"] in family)
        return max(found, key=lambda each: each["gpu_bytes"] or 0)

    def use_cache(self, prompts):
        chance = random.Random(prompts)
        long = [[chance.randrange(300, 9000) for _ in range(LONG_PROMPT)] for _ in range(prompts)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(self.ask, tokens=1), long))


@contextmanager
def serving(engine, model, launcher=(), flags=(), **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = [shutil.which("vllm"), "serve", model]
    if engine == "sglang":
        line = [sys.executable, "-m", "sglang.launch_server", "--model-path", model]
    line += ["--served-model-name", "m", "--host", "127.0.0.1", "--port", str(port), *flags]
    line += shlex.split(os.environ.get("CKPTTUI_TEST_ENGINE_FLAGS", ""))
    began = time.monotonic()
    with subprocess.Popen([*launcher, *line], stdin=subprocess.DEVNULL, **options) as process:
        try:
            eventually((server := Server(process, port)).is_ready, timeout=300)
            report(f"{engine} started in {time.monotonic() - began:.0f} s")
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(True):
                    child.kill()
            process.kill()


def with_cache_of(engine, count):
    """The flags for a cache of up to that many bytes, however much of the card is free."""
    if engine == "vllm":
        return "--kv-cache-memory-bytes", str(count), "--gpu-memory-utilization", "0.02"
    return "--max-total-tokens", str(count // _MOST_BYTES_A_TOKEN)


def usable_engines():
    """Those that are installed, if there is a model for them."""
    has_model = "CKPTTUI_TEST_MODEL" in os.environ
    return [each for each in SELECTORS if has_model and importlib.util.find_spec(each)]


def model_for(engine):
    if not importlib.util.find_spec(engine):
        pytest.skip(f"needs {engine}")
    if not (model := os.environ.get("CKPTTUI_TEST_MODEL")):
        pytest.skip("needs CKPTTUI_TEST_MODEL, the folder of a model")
    return model
