"""Real programs are parked again and again. CKPTTUI_TEST_PARKS sets how often, in all."""

import json
import os
import random
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from helpers import (
    by_another_tool,
    cli,
    cli_json,
    command,
    eventually,
    in_background,
    listed,
    side_by_side,
)
from many_switches import kill_part_way
from sharers import sharing, write_config

from ckpttui.bench.switches import Case, measure_switches
from ckpttui.helper.status import StatusPage
from ckpttui.room import budget
from ckpttui.support.text import GIB, MIB
from ckpttui.workloads.child import Child
from ckpttui.workloads.pattern import start_cuda_workload

from .programs import (
    HERE,
    OURS,
    STEPPERS,
    assert_same_as_untouched,
    assert_same_steps_as_untouched,
    growing,
    hog,
    serving,
    stepping,
    training,
    with_free_ram,
    workload,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(500)]

PARKS_BETWEEN_FULL_CARDS = 12


@contextmanager
def running(name, directory):
    """Yields its pid and a function that gives it work. At the end, its results are checked."""
    if name == "training":
        with training(ballast_gib=1) as trainer:
            yield trainer.pid, lambda: None
            assert_same_as_untouched(trainer, ballast_gib=1)
    elif name == "transformers serve":
        with serving(directory / "model") as (pid, ask):
            untouched = ask("w5 w6 w7", tokens=4)

            def ask_again():
                assert ask("w5 w6 w7", tokens=4) == untouched

            yield pid, ask_again
    else:
        program, busy, variables = STEPPERS[name]
        spec = {"words": 1 << 24, "variables": variables}
        with stepping(program, busy=busy, **spec) as job:
            yield job.pid, (lambda: None) if busy else (lambda: job.order("step"))
            assert_same_steps_as_untouched(job, program, **spec)


def parked_bytes(pid):
    with StatusPage.find(pid) as page:
        return page.read().park.parked_bytes


def test_parks_change_no_result(pytorch, empty_card, tmp_path):
    pytest.importorskip("jax"), pytest.importorskip("cupy"), pytest.importorskip("uvicorn")
    names = [*STEPPERS, "training", "transformers serve"]
    each = -(-int(os.environ.get("CKPTTUI_TEST_PARKS", 1000)) // len(names))
    filler = hog()

    def fill_for_a_moment():
        filler.order("fill", leave=8 * MIB)
        threading.Timer(0.8, filler.order, ["fill"], {"leave": None}).start()

    all_parked = threading.Barrier(len(names), fill_for_a_moment, timeout=120)

    def park_often(name):
        chance, counts = random.Random(name), Counter()
        with running(name, tmp_path) as (pid, work), ExitStack() as on_failure:
            on_failure.callback(all_parked.abort)
            cli("freeze", pid)
            cli("thaw", pid)
            while counts["parks"] < each:
                if chance.random() < 0.08:
                    counts["kills"] += 1
                    kill_part_way(chance, "park", pid)
                    eventually(lambda: listed(pid)["step"] is None and listed(pid)["state"])
                    cli("thaw", pid, "--wait")
                done = cli("park", pid)
                assert parked_bytes(pid), f"{name}: {done.stderr}"
                counts["parks"] += 1
                held = in_background(work)
                if counts["parks"] % PARKS_BETWEEN_FULL_CARDS == 0:
                    all_parked.wait()
                    counts["full cards"] += 1
                elif chance.random() < 0.08:
                    counts["kills"] += 1
                    kill_part_way(chance, "thaw", pid)
                cli("thaw", pid, "--wait", *chance.choice([[], ["--keep-image"], ["--keep-image"]]))
                held.result(60)
            on_failure.pop_all()
        print(name, dict(counts), flush=True)

    with filler:
        side_by_side(park_often, names)


def test_captures_are_not_spoilt(pytorch):
    spec = {"words": 1 << 24}
    with stepping("capturing", wrapper=command("run", "--"), busy=True, **spec) as job:
        outcomes = Counter()
        for _ in range(8):
            outcomes[cli_json("park", job.pid)["processes"][0]["parked"]] += 1
            cli("thaw", job.pid)
        print("parked:", outcomes)
        assert_same_steps_as_untouched(job, "capturing", **spec)


@pytest.mark.parametrize("tool", ["ckpttui", "another"])
def test_it_is_frozen_while_parked_with_no_room_to_come_back(empty_card, tool):
    with workload(8, wrapper=command("run", "--")) as job, hog() as filler:
        cli("park", job.pid)
        assert listed(job.pid)["parked"] and listed(job.pid)["gpu_bytes"] < GIB
        filler.order("fill", leave=(200 if tool == "ckpttui" else 30) * MIB)
        if tool == "ckpttui":
            print(cli("freeze", job.pid).stdout)
            assert (
                listed(job.pid)["frozen_bytes"] > 8 * GIB > 8 * listed(job.pid)["image_ram_bytes"]
            )
        else:
            by_another_tool(job.pid, "lock", "checkpoint")
        filler.order("fill", leave=None)
        if tool == "ckpttui":
            print(cli("thaw", job.pid).stdout)
        else:
            by_another_tool(job.pid, "restore", "unlock")
        assert job.order("verify")
        eventually(lambda: listed(job.pid)["host_copy_bytes"] == 0, timeout=5)


def test_a_freeze_with_no_room_for_its_zeros_parks_first(empty_card):
    write_config("spill_directory = false")
    job = start_cuda_workload(32 * GIB, zeros=7 / 8, wrapper=command("run", "--"))
    with job, with_free_ram(16 * GIB):
        assert "parked first" in cli("freeze", job.pid).stderr
        seen = listed(job.pid)
        assert seen["state"] == "checkpointed" and 4 * GIB <= seen["ram_bytes"] < 6 * GIB
        cli("thaw", job.pid)
        assert job.order("verify")


def test_one_that_polls_nvml_is_parked_once_a_freeze_has_blocked_it(pytorch):
    with sharing(*OURS, "--idle", "1s") as sharer, growing() as job:
        assert job.order("first block")
        job.order("keep polling", nvml=True)
        eventually(lambda: listed(job.pid)["parked"], timeout=30)
        before, wakes = len(job.order("polls")), sharer.of(job.pid).wakes
        time.sleep(4)
        assert len(job.order("polls")) >= before + 3 and sharer.of(job.pid).wakes == wakes


def test_the_benchmark_of_switches(empty_card):
    report = cli_json("bench", "--variants", "switch")
    print(*map(json.dumps, report["switches"]), sep="\n")
    for switch in report["switches"][:3]:
        assert 1 <= switch["copied_in_bytes"] / switch["shortfall_bytes"] < 1.2
        assert switch["host_copy_bytes"] < 1.2 * switch["shortfall_bytes"]


def test_switches_on_a_card_of_8_gib_and_with_half_of_the_data_on_disk(nvml, empty_card):
    def measure(case):
        (found,) = measure_switches(nvml.gpus()[0], [case], print)
        print(found, flush=True)
        return found

    with hog() as filler:
        filler.order("fill", leave=8 * GIB)
        small = measure(Case("models on a small card", 0.7, rounds=2, warm_up_rounds=1))
        print(f"{small.seconds / small.shortfall_link_seconds:.2f}x the link's time", flush=True)
        # The card holds one server of 2.5 GiB beside the four contexts and the sharer's margin.
        # Of the 7 GiB that are then away, RAM holds half. The processes themselves take the rest.
        filler.order("fill", leave=25 * GIB // 4)
        kept_free = budget.kept_free_of_copies(psutil.virtual_memory().total)
        with with_free_ram(kept_free + 19 * GIB // 4):
            case = Case("four servers", 0.42, GIB // 2, processes=4, rounds=1, warm_up_rounds=1)
            four = measure(case)
    assert four.disk_seconds, "a switch moved nothing to or from the disk"
    print(f"{four.seconds / four.disk_seconds:.2f}x the disk's time for what it moved", flush=True)
    assert small.copied_in_bytes < small.size and not small.disk_bytes
    assert four.disk_bytes > four.size


def test_the_benchmark_of_a_sliced_programs_own_speed(pytorch, empty_card):
    program = [sys.executable, HERE / "timed_steps.py"]
    with Child(program, None) as whole, sharing("--match", "timed_steps.py shared") as sharer:
        sharer.await_start()
        with Child([*command("run", "--"), *program, "shared"], None) as sliced:
            with StatusPage.find(sliced.pid) as page:
                assert page.read().copy.sliced_bytes >= 4 * GIB
            for step in ("train", "decode"):
                speeds = [whole.order(step) / sliced.order(step) for _ in range(3)]
                print(f"{step}, against whole allocations:", *(f"{x:.1%}" for x in speeds))
