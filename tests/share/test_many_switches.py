"""The GPU test of the same name, on stand-ins. CKPTTUI_TEST_SWITCHES sets how many."""

import os
import random
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
from helpers import side_by_side
from many_switches import TERMS, ManySwitches, filled, small_file_system
from sharers import claimed, sharing, write_config
from short_hosts import shorten

from ckpttui.room import spill
from ckpttui.support.text import MIB

RAM_MIB, SQUEEZED_MIB, DISK_MIB = 250, 30, 200


@pytest.mark.timeout(1000)
def test_switches_amid_shortages_and_kills_change_no_data(
    root, helper_built, rig, monkeypatch, tmp_path
):
    """Five of 74 MiB take turns on a GPU of 256."""
    switches, chance = int(os.environ.get("CKPTTUI_TEST_SWITCHES", 10)), random.Random(0)
    jobs = [rig.start(4, f"server {number}") for number in range(5)]
    set_ram = shorten(monkeypatch, tmp_path, [job.pid for job in jobs], RAM_MIB)

    @contextmanager
    def ram_squeezed():
        set_ram(SQUEEZED_MIB)
        yield
        set_ram(RAM_MIB)

    def work(job):
        assert job.order("verify") is True
        job.order("change", offset=chance.randrange(70 * MIB), hex=chance.randbytes(8).hex())
        time.sleep(0.2)

    with ExitStack() as cleanup:
        disk = cleanup.enter_context(small_file_system(spill.reserve(0) + DISK_MIB * MIB))
        write_config(f'spill_directory = "{disk}"')
        sharer = cleanup.enter_context(sharing("--all", *TERMS))
        claimed(rig, *jobs)
        assert [job.order("allocate", mib=70) for job in jobs] == [0] * len(jobs)
        work_of = {job.pid: partial(work, job) for job in jobs}
        run = ManySwitches(sharer, work_of, ram_squeezed, partial(filled, disk))
        run.run(switches, seconds=240 + switches, seconds_of_calm=3)
        run.await_answers()
        side_by_side(work, jobs)
    run.assert_enough()
