"""Two servers of a real engine take turns, at their default memory settings.

CKPTTUI_TEST_MODEL names the folder of a Llama model. CKPTTUI_TEST_ENGINE_FLAGS adds flags.
"""

import importlib.util
import json
import os
import random
import re
import shlex
import shutil
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from urllib.request import Request, urlopen

import psutil
import pytest
from helpers import cli, cli_json, eventually
from sharers import sharing

from ckpttui.support.text import size

from .programs import workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

SELECTORS = {"vllm": "vllm serve", "sglang": r"sglang\.launch_server"}
PROMPTS = [[300 + 7 * n, 4000 + n, 555, 9000 - n] for n in range(4)]
LONG_PROMPT = 4000
QUIET = 0.3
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
def serving(engine, model, launcher=(), **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    line = [shutil.which("vllm"), "serve", model]
    if engine == "sglang":
        line = [sys.executable, "-m", "sglang.launch_server", "--model-path", model]
    line += ["--served-model-name", "m", "--host", "127.0.0.1", "--port", str(port)]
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


def take_turns(name, servers, alone, count, link):
    """The second server has the GPU at the start and at the end."""
    times, stays = [], []
    for turn in range(count):
        server, number = servers[turn % 2], turn // 2 % len(PROMPTS)
        prompt = PROMPTS[number]
        time.sleep(QUIET)
        for found in (times, stays):
            began = time.monotonic()
            server.ask(prompt, tokens=1)
            found.append(time.monotonic() - began)
        assert server.ask(prompt) in alone[server][number]
    away, running = (each.worker() for each in servers)
    switch, moved = statistics.median(times[2:]), away["parked_bytes"]
    report(
        f"{name}: switches of", *(f"{each:.2f}" for each in times[:12]), f"s, median {switch:.3f} s"
    )
    report(f"  to the first token; {statistics.median(stays):.3f} s with no switch")
    report(f"  {size(moved)} parked, for which the link takes {moved / link:.3f} s")
    report(
        "  in RAM and on disk:",
        *(size(x[k]) for x in (away, running) for k in ("ram_bytes", "disk_bytes")),
    )
    assert away["parked"] and not running["parked"]


def model_for(engine):
    if not importlib.util.find_spec(engine):
        pytest.skip(f"needs {engine}")
    if not (model := os.environ.get("CKPTTUI_TEST_MODEL")):
        pytest.skip("needs CKPTTUI_TEST_MODEL, the folder of a model")
    return model


@pytest.mark.parametrize("engine", SELECTORS)
def test_two_servers_take_turns_by_parking(empty_card, engine):
    model = model_for(engine)
    with workload(1) as probe:
        link = probe.order("link")["pinned_in"]
    switches = int(os.environ.get("CKPTTUI_TEST_SWITCHES", 12))
    with sharing("--match", SELECTORS[engine], "--tree") as sharer, ExitStack() as cleanup:
        first = cleanup.enter_context(serving(engine, model))
        alone = {first: first.answers()}
        assert len({min(each) for each in alone[first]}) > 1, "it has one answer to everything"
        # Each start tunes its own kernels, so each server is compared with itself before any move.
        servers = first, cleanup.enter_context(serving(engine, model))
        alone[servers[1]] = servers[1].answers()
        same = sum(bool(a & b) for a, b in zip(*alone.values(), strict=True))
        report(f"{same} of {len(PROMPTS)} answers are the same from both servers")
        take_turns("fresh", servers, alone, switches, link)
        for server in servers:
            server.use_cache(40)
        take_turns("after 40 long prompts", servers, alone, 6, link)
        for server in servers:
            server.use_cache(75)
        take_turns("after 115 long prompts", servers, alone, 8, link)
        report(cli("list").stdout)
        said = sharer.said()

        for goal in ("park", "freeze", "thaw"):
            done = cli(goal, "--tree", servers[1].pid)
            report(done.stdout, done.stderr)
            assert "warning" not in done.stderr
        assert servers[1].ask(PROMPTS[0]) in alone[servers[1]][0]
        assert not re.search("warning|Froze|failed|cannot", said)


def time_own_sleep(server):
    answers = server.answers()
    for _ in range(4):
        began = time.monotonic()
        for path in ("sleep?level=1", "wake_up"):
            urlopen(f"http://127.0.0.1:{server.port}/{path}", b"", timeout=120).close()
        server.ask(PROMPTS[0], tokens=1)
        report(f"its own sleep and wake, to the first token: {time.monotonic() - began:.2f} s")
    assert server.ask(PROMPTS[1]) in answers[1]


def test_the_benchmark_of_vllms_own_sleep(empty_card, monkeypatch):
    """Its first sleep takes host memory, so only the later ones compare with a switch."""
    model, flags = model_for("vllm"), os.environ.get("CKPTTUI_TEST_ENGINE_FLAGS", "")
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("CKPTTUI_TEST_ENGINE_FLAGS", f"{flags} --enable-sleep-mode")
    with serving("vllm", model) as server:
        time_own_sleep(server)
