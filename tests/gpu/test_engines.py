"""Two servers of a real engine take turns, at their default memory settings."""

import os
import re
import statistics
import time
from contextlib import ExitStack
from urllib.request import urlopen

import pytest
from helpers import cli
from sharers import sharing

from ckpttui.support.text import size

from .engines import PROMPTS, SELECTORS, model_for, report, serving
from .programs import workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

QUIET = 0.3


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
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    with serving("vllm", model_for("vllm"), flags=["--enable-sleep-mode"]) as server:
        time_own_sleep(server)
