"""Servers of a real engine take turns. A filler leaves them as much of the card as an H100 has."""

import os
import re
import statistics
import time
from contextlib import ExitStack
from urllib.request import urlopen

import psutil
import pytest
from helpers import cli, side_by_side
from many_switches import statuses
from sharers import sharing

from ckpttui.bench.disk_speed import measure_disk
from ckpttui.room import budget
from ckpttui.settings.config import Config
from ckpttui.support.text import GIB, MIB, size

from .engines import PROMPTS, SELECTORS, model_for, report, serving, with_cache_of
from .programs import hog, with_free_ram, workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

QUIET = 0.3
H100, VLLMS_DEFAULT_SHARE = 81559 * MIB, 0.92
H100_RESERVE = 480 * MIB  # the driver's own


def first_token(server, prompt):
    began = time.monotonic()
    server.ask(prompt, tokens=1)
    return time.monotonic() - began


def take_turns(name, servers, alone, count, link, card):
    """The second server has the GPU at the start and at the end."""
    times, stays = [], []
    for turn in range(count):
        server, number = servers[turn % 2], turn // 2 % len(PROMPTS)
        time.sleep(QUIET)
        for found in (times, stays):
            found.append(first_token(server, PROMPTS[number]))
        assert server.ask(PROMPTS[number]) in alone[server][number]
    away, running = (each.worker() for each in servers)
    switch, moved = statistics.median(times[2:]), away["parked_bytes"]
    shortfall = moved + away["gpu_bytes"] + running["gpu_bytes"] - card
    report(
        f"{name}: switches of", *(f"{each:.2f}" for each in times[:12]), f"s, median {switch:.3f} s"
    )
    report(f"  to the first token; {statistics.median(stays):.3f} s with no switch")
    report(f"  servers of {size(running['gpu_bytes'])}, {size(moved)} parked")
    report(f"  {switch / (shortfall / link):.2f}x the link's time for {size(shortfall)} lacking")
    report(
        "  in RAM and on disk:",
        *(size(x[k]) for x in (away, running) for k in ("ram_bytes", "disk_bytes")),
    )
    assert away["parked"] and not running["parked"]


@pytest.mark.parametrize("engine", SELECTORS)
def test_two_servers_take_turns_by_parking(nvml, empty_card, engine):
    model, total = model_for(engine), nvml.gpus()[0].total_bytes
    with workload(1) as probe:
        link = probe.order("link")["pinned_in"]
    report(f"the pinned link moves {size(int(link))} a second")
    switches = int(os.environ.get("CKPTTUI_TEST_SWITCHES", 12))
    share = ["--gpu-memory-utilization", f"{VLLMS_DEFAULT_SHARE * min(1, H100 / total):.3f}"]
    flags = share if engine == "vllm" else []
    with sharing("--match", SELECTORS[engine], "--tree") as sharer, ExitStack() as cleanup:
        card = cleanup.enter_context(hog()).order("fill", leave=H100 - H100_RESERVE)
        first = cleanup.enter_context(serving(engine, model, flags=flags))
        alone = {first: first.answers()}
        assert len({min(each) for each in alone[first]}) > 1, "it has one answer to everything"
        # Each start tunes its own kernels, so each server is compared with itself before any move.
        servers = first, cleanup.enter_context(serving(engine, model, flags=flags))
        alone[servers[1]] = servers[1].answers()
        same = sum(bool(a & b) for a, b in zip(*alone.values(), strict=True))
        report(f"{same} of {len(PROMPTS)} answers are the same from both servers")
        take_turns("fresh", servers, alone, switches, link, card)
        for server in servers:
            server.use_cache(40)
        take_turns("with 20 GiB of cache used", servers, alone, 6, link, card)
        for server in servers:
            server.use_cache(80)
        take_turns("with full caches", servers, alone, 6, link, card)
        report(cli("list").stdout)
        said = sharer.said()

        for goal in ("park", "freeze", "thaw"):
            done = cli(goal, "--tree", servers[1].pid)
            report(done.stdout, done.stderr)
            assert "warning" not in done.stderr
        assert servers[1].ask(PROMPTS[0]) in alone[servers[1]][0]
        assert not re.search("warning|Froze|failed|cannot", said)


def test_four_vllm_servers_with_full_caches_and_half_of_their_data_on_disk(empty_card):
    """Give it a model of about 1B. The card holds one server, and the others' contexts."""
    model, flags = model_for("vllm"), with_cache_of("vllm", GIB)

    def timed_switch(server, pid):
        """Also returns the bytes read and written. The sharer may have frozen it to disk."""
        before, seconds = list(statuses(pids)), first_token(server, PROMPTS[0])
        pairs = list(zip(statuses(pids), before, strict=True))
        read = sum(new.copy.bytes_from_disk - old.copy.bytes_from_disk for new, old in pairs)
        written = sum(new.store.bytes_to_disk - old.store.bytes_to_disk for new, old in pairs)
        return seconds, read + before[pids.index(pid)].store.image_disk_bytes, written

    with sharing("--match", SELECTORS["vllm"], "--tree") as sharer, ExitStack() as cleanup:
        sharer.await_start()
        filler = cleanup.enter_context(hog())
        servers = side_by_side(
            lambda _: cleanup.enter_context(serving("vllm", model, flags=flags)), range(4)
        )
        side_by_side(lambda server: server.use_cache(8), servers)
        alone = {server: server.answers()[0] for server in servers}
        workers = side_by_side(lambda server: server.worker(), servers)
        pids, data = [x["pid"] for x in workers], workers[0]["gpu_bytes"] - GIB
        disk = measure_disk(str(Config.spill_directory), GIB)
        kept_free = budget.kept_free_of_copies(psutil.virtual_memory().total)
        cleanup.enter_context(with_free_ram(kept_free + 3 * data // 2))
        for pid in pids[:3]:
            cli("park", "--wake", pid)
        filler.order("fill", leave=3 * GIB // 2)  # with less, the sharer has to freeze some
        ratios = []
        for server, pid in [*zip(servers, pids, strict=True)] * 3:
            time.sleep(QUIET)
            seconds, read, written = timed_switch(server, pid)
            disk_seconds = read / disk["read"] + written / disk["write"]
            report(f"{seconds:.2f} s, with {size(read)} read and {size(written)} written", end="")
            report(f", for which the disk takes {disk_seconds:.2f} s")
            ratios += [seconds / disk_seconds] if disk_seconds else []
            assert server.ask(PROMPTS[0]) in alone[server]
        report(cli("list").stdout, *(f"{size(int(x))}/s to {way}" for way, x in disk.items()))
        report(f"{statistics.median(ratios[-8:]):.2f}x the disk's time for what it moved")
        assert len(ratios) >= 8 and not re.search("warning|failed|cannot", sharer.said())


def test_the_benchmark_of_vllms_own_sleep(empty_card, monkeypatch):
    """Its first sleep takes host memory, so only the later ones compare with a switch."""
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    flags = ["--enable-sleep-mode", *with_cache_of("vllm", 55 * GIB)]  # its default on an H100
    with serving("vllm", model_for("vllm"), flags=flags) as server:
        answers = server.answers()
        for _ in range(5):
            began = time.monotonic()
            for path in ("sleep?level=1", "wake_up"):
                urlopen(f"http://127.0.0.1:{server.port}/{path}", b"", timeout=120).close()
            server.ask(PROMPTS[0], tokens=1)
            report(f"its own sleep and wake, to the first token: {time.monotonic() - began:.3f} s")
        assert server.ask(PROMPTS[1]) in answers[1]
