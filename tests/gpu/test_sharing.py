"""`ckpttui share` with real programs, which know nothing of it."""

import hashlib
import json
import re
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice

import pytest
from helpers import cli_json, eventually, state
from sharers import sharing

from ckpttui.model import State
from ckpttui.support.text import GIB, size

from .programs import in_parallel, make_model, serving, stepping

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]

MODEL_GIB, BLOCK_TOKENS = 4, 256
PROMPTS = [f"w{n} w{n + 1} w{n + 2}" for n in range(10, 80, 10)]
# Two requests in three go to another server than the one before.
SERVER_ORDER = list(islice(cycle([0, 1, 1, 2, 0, 0, 1, 2, 2]), 30))
JAX_HEARTBEAT = 5
report = partial(print, flush=True)


def show_processes():
    report(json.dumps(cli_json("list")))


def jax_digest(steps):
    """What `stepping("jax")` must hold, worked out on the CPU."""
    import numpy

    x = numpy.arange(1 << 20, dtype="uint32")
    for _ in range(steps):
        x = x * numpy.uint32(1664525) + numpy.roll(x, 1) + numpy.uint32(1)
    return hashlib.sha256(x.tobytes()).hexdigest()


def test_a_notebook_and_jax_lose_the_gpu_and_run_their_next_cell(pytorch, nvml):
    pytest.importorskip("jax")
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()

    def run_cell(code):
        reply = client.execute(code, reply=True, timeout=60)["content"]
        assert reply["status"] == "ok", reply

    with ExitStack() as cleanup, ThreadPoolExecutor() as pool, ExitStack() as on_failure:
        cleanup.callback(manager.shutdown_kernel, now=True)
        cleanup.callback(client.stop_channels)
        starting = pool.submit(stepping, "jax")
        run_cell("import torch; x = torch.arange(1000, device='cuda'); x.sum().item()")
        jax = cleanup.enter_context(starting.result())
        pids = (manager.provisioner.pid, jax.pid)
        sharer = cleanup.enter_context(sharing(*pids, "--idle", "2s"))
        on_failure.callback(show_processes)

        sharer.await_status("asleep", *pids, timeout=20)
        assert not {share.pid for share in nvml.gpus()[0].shares} & set(pids)
        run_cell("y = 1")
        time.sleep(JAX_HEARTBEAT + 0.5)
        assert [sharer.of(pid).wakes for pid in pids] == [0, 0]

        began = time.monotonic()
        run_cell("assert (x * 2).sum().item() == 999000")
        report(f"\nthe notebook's next cell: {time.monotonic() - began:.2f} s")
        began = time.monotonic()
        jax.order("step")
        report(f"JAX's next step: {time.monotonic() - began:.2f} s")
        assert jax.order("finish") == {"digest": jax_digest(2), "steps": 2}
        eventually(lambda: [sharer.of(pid).wakes for pid in pids] == [1, 1], timeout=5)
        assert sharer.stop() == 0
        assert [state(pid) for pid in pids] == [State.RUNNING] * 2
        on_failure.pop_all()


def cache_flags(model, card_bytes):
    """A KV cache that brings a server, with its weights and context, to just over half the card."""
    config = json.loads((model / "config.json").read_text())
    block_bytes = BLOCK_TOKENS * config["num_hidden_layers"] * config["hidden_size"] * 2 * 2
    blocks = (card_bytes // 2 - MODEL_GIB * GIB + GIB // 2) // block_bytes
    flags = f"--cb-block-size {BLOCK_TOKENS} --cb-num-blocks {blocks} --cb-max-batch-tokens 256"
    return ["--continuous-batching", *flags.split()]


def timed_answer(ask, prompt, began=None):
    """The answer, and the seconds to its first token."""
    began, arrivals = began or time.monotonic(), []
    answer = ask(prompt, lambda: arrivals.append(time.monotonic()), tokens=8)
    assert answer, f"no answer to {prompt}"
    return answer, arrivals[0] - began


def test_three_servers_take_turns_on_one_card(pytorch, nvml, empty_card, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")  # or a start would wait for the network
    model, card_bytes = tmp_path / "model", nvml.gpus()[0].total_bytes
    with ThreadPoolExecutor() as pool, ExitStack() as cleanup, ExitStack() as on_failure:
        cleanup.callback(shutil.rmtree, model, ignore_errors=True)
        make_model(model, MODEL_GIB)

        def start(_=None):
            return cleanup.enter_context(serving(model, *cache_flags(model, card_bytes)))

        # The weights are still in the page cache, so this is the quickest that a start can be.
        began = time.monotonic()
        servers = [start()]
        _, cold = timed_answer(servers[0][1], PROMPTS[0], began)
        report(f"\ncold start, to the first token: {cold:.2f} s")
        others = pool.submit(in_parallel, start, range(2))
        alone = {prompt: timed_answer(servers[0][1], prompt)[0] for prompt in PROMPTS}
        servers += others.result()
        pids, asks = zip(*servers, strict=True)

        selector = ("--match", re.escape(f"serve {model}"))
        sharer = cleanup.enter_context(sharing(*selector, "--idle", "2s", "--turn", "5s"))
        on_failure.callback(show_processes)
        # A server makes its cache at its first request, and needs the card to itself for that.
        for newcomer in (1, 2):
            sharer.await_status("asleep", *pids, timeout=25)
            timed_answer(asks[newcomer], PROMPTS[0])
            eventually(lambda pid=pids[newcomer]: sharer.of(pid).wakes, timeout=5)

        holder, switches, stays, wrong = 2, [], [], []
        for server, prompt in zip(SERVER_ORDER, cycle(PROMPTS)):
            answer, seconds = timed_answer(asks[server], prompt)
            (stays if server == holder else switches).append(seconds)
            report(f"server {server}{', a switch' * (server != holder)}: {seconds:.2f} s")
            wrong += [(server, prompt, answer, alone[prompt])] * (answer != alone[prompt])
            holder = server
        wakes = sum(sharer.of(pid).wakes for pid in pids)
        sharer.kill()  # a stop would queue thaws, which would race with the stock swap
        switch = statistics.median(switches)
        report(f"{len(switches)} switches: median {switch:.2f} s, worst {max(switches):.2f} s")
        report(f"with no switch: median {statistics.median(stays):.3f} s; wrong answers: {wrong}")
        report(f"a switch is {cold / switch:.1f}x better than a cold start")

        listing = [each for each in cli_json("list")["processes"] if each["pid"] in pids]
        footprints = [each["gpu_bytes"] or each["frozen_bytes"] for each in listing]
        report("footprints:", *map(size, footprints), "of", size(card_bytes))
        report("images in RAM:", *(size(each["image_ram_bytes"]) for each in listing))

        incoming = (holder + 1) % len(pids)
        asked = pool.submit(timed_answer, asks[incoming], PROMPTS[0])
        swap = cli_json("swap", pids[holder], pids[incoming], "--no-boost")
        answer, stock = asked.result()
        report("stock steps:", *(f"{x['step']} {x['seconds']:.2f} s" for x in swap["steps"]))
        report(f"the stock path: {stock:.2f} s; a switch is {stock / switch:.1f}x better")

        assert not wrong and answer == alone[PROMPTS[0]]
        assert len(set(alone.values())) > 1, "the model gives one answer to everything"
        assert len(footprints) == 3 and 2 * min(footprints) > card_bytes
        assert wakes >= len(switches)
        assert cold / switch >= 3 and stock / switch >= 8
        on_failure.pop_all()
