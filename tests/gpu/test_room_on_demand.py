"""Real programs that start and grow on a shared card, with no wrapper."""

import os
import random
import re
import time
from contextlib import ExitStack

import pytest
from helpers import cli, cli_json, eventually, listed, side_by_side
from sharers import sharing, write_config

from ckpttui.support.text import GIB

from .programs import OURS, growing

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]

ALLOCATORS = [
    ("torch", {}),
    ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    ("jax", {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}),
    ("jax", {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.47"}),
]


@pytest.mark.timeout(560)
@pytest.mark.parametrize("eviction", ["--no-park", "--park"])
def test_five_that_grow_free_and_work_at_random_never_run_out(pytorch, empty_card, eviction):
    pytest.importorskip("jax")
    seconds = float(os.environ.get("CKPTTUI_TEST_SECONDS", 300))

    def live(number):
        time.sleep(random.Random(number).uniform(0, seconds / 15))
        with growing(*ALLOCATORS[number]) as job:
            return job.order("live", seed=number, gib=30, seconds=seconds)

    with sharing(*OURS, "--idle", "5s", "--turn", "5s", eviction) as sharer:
        sharer.await_start()
        results = side_by_side(live, range(5))
        print(*results, cli("usage").stdout, sep="\n")
        assert "cannot have" not in sharer.said()
    jobs = side_by_side(lambda each: growing(*each), ALLOCATORS)
    for number, (job, result) in enumerate(zip(jobs, results, strict=True)):
        with job:
            alone = job.order("live", seed=number, gib=30, steps=result["steps"])
        assert result["steps"] and alone["digest"] == result["digest"]


def test_one_that_polls_sleeps_as_much_as_one_that_does_not(pytorch, nvml):
    with sharing(*OURS, "--idle", "2s") as sharer, ExitStack() as cleanup:
        polling, quiet = map(cleanup.enter_context, side_by_side(growing, ["torch"] * 2))
        assert polling.order("first block")
        # A new thread's first call may count as work, so it must come before the process sleeps.
        polling.order("keep polling")
        assert quiet.order("first block")
        sharer.await_status("asleep", polling.pid, quiet.pid, timeout=20)
        before = len(polling.order("polls"))
        time.sleep(8)
        polls = polling.order("polls")[before:]
        print(polls, listed(polling.pid)["last_work_call"])
        assert [sharer.of(each.pid).wakes for each in (polling, quiet)] == [0, 0]
        assert len(polls) >= 6 and all(0 < free < total for free, total in polls)


def test_more_than_the_card_has_fails_and_freezes_nobody(pytorch, nvml):
    total = nvml.gpus()[0].total_bytes

    def report(label, job, **order):
        seconds = [job.order("seconds to fail", **order) for _ in range(5)]
        print(f"{label} fails in", *(f"{each * 1000:.1f} ms" for each in seconds))

    with growing() as alone:
        assert alone.order("first block")
        report("with no sharer, PyTorch", alone, size=total + GIB)
    with sharing(*OURS) as sharer, ExitStack() as cleanup:
        idle, greedy = map(cleanup.enter_context, side_by_side(growing, ["torch"] * 2))
        assert idle.order("first block") and greedy.order("first block")
        eventually(lambda: listed(greedy.pid)["guarded"] and sharer.of(idle.pid))
        # The second would fit an empty card, but not beside what the process itself holds.
        for size in (total + GIB, total - 2 * GIB):
            report(f"{size / GIB:.1f} GiB by cuMemAlloc", greedy, size=size, directly=True)
            report(f"{size / GIB:.1f} GiB by PyTorch", greedy, size=size)
        assert not re.search("Froze|Parked", sharer.said())


@pytest.mark.parametrize("way", ["plainly", "env"])
def test_a_newcomer_is_shared_before_it_allocates(pytorch, way):
    """Its limit is below its first allocation, so the allocation fails if the sharer was first."""
    pytest.importorskip("jax")
    write_config('[[share.rules]]\nmatch = "growing"\nmax_memory = "900MiB"')
    variables = cli_json("env") if way == "env" else {}
    variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    # One that starts plainly races with the sharer, which is said to win it nearly always.
    trials, least = (10, 8) if way == "plainly" else (2, 2)
    frameworks = ("driver", "torch", "jax")
    for job in side_by_side(lambda x: growing(x, variables), frameworks):
        with job:
            assert job.order("first block"), "with no sharer, the allocation must succeed"
    with sharing(*OURS) as sharer:
        sharer.await_start()
        for framework in frameworks:
            before_allocation = 0
            for job in side_by_side(lambda x: growing(x, variables), [framework] * trials):
                with job:
                    before_allocation += not job.order("first block")
            print(f"{framework}, {way}: {before_allocation} of {trials} before the allocation")
            assert before_allocation >= least
