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
from helpers import cli_json, eventually, side_by_side, state
from sharers import sharing

from ckpttui.model import State
from ckpttui.support.text import size

from .programs import MODEL_GIB, cache_flags, make_model, serving, stepping

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]

PROMPTS = [f"w{n} w{n + 1} w{n + 2}" for n in range(10, 80, 10)]
# Two requests in three go to another server than the one before.
SERVER_ORDER = list(islice(cycle([0, 1, 1, 2, 0, 0, 1, 2, 2]), 9))
PAUSE_BETWEEN_REQUESTS = 0.5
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


def timed_answer(ask, prompt, began=None):
    """The answer, and the seconds to its first token."""
    began, arrivals = began or time.monotonic(), []
    answer = ask(prompt, lambda: arrivals.append(time.monotonic()), tokens=8)
    assert answer, f"no answer to {prompt}"
    return answer, arrivals[0] - began


@pytest.mark.parametrize("eviction", ["--no-park", "--park"])
def test_three_servers_start_at_once_and_take_turns(
    pytorch, nvml, empty_card, tmp_path, monkeypatch, eviction
):
    monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")  # or a start would wait for the network
    model, card_bytes = tmp_path / "model", nvml.gpus()[0].total_bytes
    with ExitStack() as cleanup, ExitStack() as on_failure:
        cleanup.callback(shutil.rmtree, model, ignore_errors=True)
        make_model(model, MODEL_GIB)
        flags = cache_flags(model, card_bytes)

        # The weights are still in the page cache, so this is the quickest that a start can be.
        began = time.monotonic()
        with serving(model, *flags) as (_, ask):
            _, cold = timed_answer(ask, PROMPTS[0], began)
            alone = {prompt: timed_answer(ask, prompt)[0] for prompt in PROMPTS}
        report(f"\ncold start, to the first token: {cold:.2f} s")

        def start_and_ask(_):
            pid, ask = cleanup.enter_context(serving(model, *flags))
            answer, seconds = timed_answer(ask, PROMPTS[0], began)
            report(f"started with two others, to the first token: {seconds:.2f} s")
            assert answer == alone[PROMPTS[0]]
            return pid, ask

        selector = ("--match", re.escape(f"serve {model}"))
        sharer = cleanup.enter_context(sharing(*selector, "--turn", "5s", eviction))
        on_failure.callback(show_processes)
        began = time.monotonic()
        pids, asks = zip(*side_by_side(start_and_ask, range(3)), strict=True)

        timed_answer(asks[2], PROMPTS[0])
        holder, switches, stays = 2, [], []
        for server, prompt in zip(SERVER_ORDER, cycle(PROMPTS)):
            time.sleep(PAUSE_BETWEEN_REQUESTS)
            answer, seconds = timed_answer(asks[server], prompt)
            (stays if server == holder else switches).append(seconds)
            assert answer == alone[prompt]
            holder = server
        switch = statistics.median(switches)
        report("switches:", *(f"{each:.2f}" for each in switches), f"s, median {switch:.2f} s")
        report(f"with no switch: median {statistics.median(stays):.3f} s")
        report(f"a switch is {cold / switch:.1f}x better than a cold start")

        listing = [each for each in cli_json("list")["processes"] if each["pid"] in pids]
        footprints = [
            (x["gpu_bytes"] or x["frozen_bytes"]) + (x["parked_bytes"] or 0) for x in listing
        ]
        report("footprints:", *map(size, footprints), "of", size(card_bytes))
        assert len(set(alone.values())) > 1, "the model gives one answer to everything"
        assert len(footprints) == 3 and 2 * min(footprints) > card_bytes
        assert sum(sharer.of(pid).wakes for pid in pids) >= len(switches) - 1
        on_failure.pop_all()
