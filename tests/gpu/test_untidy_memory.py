"""Parks amid random allocations, with every allocator. CKPTTUI_TEST_PARKS sets how often."""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack, closing

import pytest
from helpers import cli, command, eventually, listed, side_by_side
from sharers import sharing

from ckpttui.helper.status import StatusPage
from ckpttui.model import Goal, State
from ckpttui.model.events import Notice, Outcome, Request
from ckpttui.monitor.wiring import open_host
from ckpttui.settings.config import Config
from ckpttui.support.text import GIB, MIB
from ckpttui.worker.pool import WorkerPool

from .programs import ALLOCATORS, untidy, with_free_ram

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

WITH_HELPER = command("run", "--")


def page_of(job):
    with StatusPage.find(job.pid) as page:
        return page.read()


@pytest.fixture
def sharer():
    """It has their allocations made as slices, and moves nobody."""
    with sharing("--match", r"untidy\.py") as running:
        running.await_start()
        yield running


def park_often(allocator, count, job):
    with closing(WorkerPool(open_host(), lambda: None)) as workers:
        return park_with(workers, allocator, count, job)


def park_with(workers, allocator, count, job):
    chance, seen, began = random.Random(allocator), Counter(), time.monotonic()

    def perform(goal, **options):
        for _ in range(50):  # the sharer may be making a copy ahead
            asked_at = time.monotonic()
            events = workers.run(Request(goal, (job.pid,), spill=Config.spill_directory, **options))
            if (finished := events[-1]).outcome is not Outcome.REFUSED:
                break
            time.sleep(0.1)
        notices = [each.text for each in events if isinstance(each, Notice)]
        seen.update(x.partition("failed: ")[2] for x in notices if "failed: " in x)
        if (seconds := time.monotonic() - asked_at) > 4:
            print(f"{allocator}: a {goal} took {seconds:.1f} s", notices[:3], flush=True)
        assert finished.outcome is Outcome.DONE, (allocator, goal, finished)
        return finished.standings[0].state

    job.order("start")
    while seen["parks"] < count:
        time.sleep(chance.uniform(0, 0.1))
        if not page_of(job).park.parkable_bytes:
            job.order("report")
            continue
        if perform(Goal.PARK, park_bytes=chance.choice([None, 1, 200 * MIB])) is State.PARKED:
            status = page_of(job)
            seen.update(
                parks=1, sliced=bool(status.copy.sliced_bytes), on_disk=bool(status.copy.disk_bytes)
            )
            if chance.random() < 0.06:
                seen["frozen while parked"] += perform(Goal.FREEZE) is State.CHECKPOINTED
        else:
            seen["frozen instead"] += 1  # it had nothing large, or was between two contexts
            assert not listed(job.pid)["parked"] and not page_of(job).park_obstacle, (
                allocator,
                seen,
            )
            assert seen["frozen instead"] < 5 + count, (allocator, seen)
        perform(Goal.THAW, keep_copy=chance.random() < 0.7)
    finished = job.order("finish")
    print(allocator, f"{time.monotonic() - began:.0f} s", dict(seen), finished["done"], flush=True)
    return seen, finished


@pytest.mark.parametrize("ram", ["ample", "short"])
def test_parks_amid_random_allocations_change_nothing(pytorch, empty_card, sharer, ram):
    count = -(-int(os.environ.get("CKPTTUI_TEST_PARKS", 280)) // len(ALLOCATORS))
    with ExitStack() as cleanup:

        def start(allocator):
            return cleanup.enter_context(untidy(allocator, seed=ram, wrapper=WITH_HELPER))

        jobs = dict(zip(ALLOCATORS, side_by_side(start, ALLOCATORS), strict=True))
        with ExitStack() as shortage:
            if ram == "short":  # copies leave a 32nd of the host free, and a running one 1 GiB more
                total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
                shortage.enter_context(with_free_ram(total // 32 + 3 * GIB))
            results = side_by_side(lambda x: park_often(x, count, jobs[x]), ALLOCATORS)

        def rerun(pair):
            allocator, (_, finished) = pair
            if steps := finished["done"].get("steps"):
                with untidy(allocator, seed=ram) as untouched:
                    assert untouched.order("finish", steps=steps) == finished

        side_by_side(rerun, zip(ALLOCATORS, results, strict=True))
    seen = sum((each for each, _ in results), Counter())
    assert seen["sliced"] and seen["frozen while parked"]
    assert bool(seen["on_disk"]) == (ram == "short")


def test_an_exported_allocation_is_made_whole_and_only_it_is_left_alone(sharer):
    with untidy("plain", 1, WITH_HELPER) as owner, untidy("plain", 2, WITH_HELPER) as importer:
        eventually(lambda: owner.order("finish", steps=5) and page_of(owner).copy.sliced_bytes)
        before = page_of(owner)
        block = owner.order("export")
        after = page_of(owner)
        assert after.copy.sliced_bytes == before.copy.sliced_bytes
        assert after.bytes_to_gpu - before.bytes_to_gpu == block["size"]
        assert not cli("park", owner.pid).stderr and listed(owner.pid)["parked"]
        importer.order("import", block=block)
        cli("thaw", owner.pid)
        owner.order("finish")
