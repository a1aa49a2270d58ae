"""The fault campaign on a real card. CKPTTUI_CAMPAIGN_CYCLES sets its length."""

import sys

import pytest
from campaign.conductor import Campaign, cycles_wanted
from campaign.jobs import Job, Loss

from ckpttui.helper.status import StatusPage
from ckpttui.monitor.wiring import open_host
from ckpttui.support.text import MIB
from ckpttui.workloads.child import Child

from .programs import HERE, calling, workload

# The campaign stops by itself when its time is up, and prints what it has.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(0)]
SECONDS_TO_START, SECONDS_PER_CYCLE = 20, 0.5
LOOPS = [
    ["cuLaunchKernel", "cuStreamSynchronize"],
    ["cuStreamQuery", "cuEventQuery"],
    ["cuCtxSynchronize"],
]


class Caller(Job):
    """Its data is a counter on the GPU, to which each of its kernels adds one."""

    def __init__(self):
        # Short kernels, so that the lanes leave each other time on the GPU.
        super().__init__(calling(loops=LOOPS, ticks=1000), busy=True)

    def work_done(self):
        with StatusPage.find(self.pid) as page:
            return page.read_guard().last_work_at

    def check_data(self):
        """The counter can be compared only once the loops have stopped."""

    def check_at_the_end(self):
        result = self.ask("finish")
        failed = any(" gave " in name for name in result["calls"])
        if failed or result["kernels run"] != result["calls"].get("cuLaunchKernel", 0):
            raise Loss(f"{self.pid} lost work: {result}")


class RealCard:
    label = "real GPU"
    lanes = 4
    # A killed worker's restore goes on without the GPU's lock. On a full card, another lane's
    # could then count on the same room.
    lanes_when_full = 1
    extra_faults = ()
    # A context takes over 500 MiB: room for no restore, and room for one.
    leftovers = (300 * MIB, 900 * MIB)

    def __init__(self, hog):
        self._hog = hog
        self.host = open_host()

    def start(self, busy):
        return Caller() if busy else Job(workload(0.0625), busy=False)

    def fill(self, leave):
        self._hog.order("fill", leave=leave)


def test_nothing_is_lost_or_hidden_under_random_faults(empty_card, helper_built):
    cycles = cycles_wanted(300)
    with Child([sys.executable, HERE / "hog.py"], None) as hog:
        campaign = Campaign(RealCard(hog))
        campaign.run(cycles, most_failures=5, seconds=SECONDS_TO_START + SECONDS_PER_CYCLE * cycles)
    assert not campaign.failures
    assert campaign.cycles == cycles, "nothing failed, but the time ran out"
