"""An unshared program leaves the card with no room for a checkpoint, and nothing can be parked."""

import pytest
from helpers import eventually, in_background
from sharers import asleep, sharing

from ckpttui.monitor.snapshots import Monitor
from ckpttui.monitor.wiring import open_host
from ckpttui.support.text import MIB, size

from .programs import hog, workload

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]


def test_each_reserve_lets_its_process_be_frozen(nvml, empty_card):
    monitor = Monitor(open_host())

    def seen(job):
        return monitor.snapshot().process(job.pid)

    with workload(1) as sleeper, workload(1) as holder, hog() as outsider:
        asleep(sleeper)
        before = seen(holder).gpu_bytes
        with sharing(sleeper.pid, holder.pid, "--no-park") as sharer:
            for leaving, returning in ((holder, sleeper), (sleeper, holder)):
                eventually(lambda x=leaving: seen(x).helper.reserves, timeout=10)
                free = outsider.order("fill", leave=4 * MIB)
                more = (seen(leaving).gpu_bytes - before) / MIB
                print(f"\n{size(free)} are free, and NVML counts {more} MiB for the reserve")
                assert free < 14 * MIB and 24 <= more <= 36
                assert in_background(returning.order, "verify").result(20)
            outsider.order("fill", leave=None)
            assert sharer.stop() == 0
        for job in (sleeper, holder):
            assert job.order("verify") and seen(job).helper.reserves == ()
