"""The fault campaign on a real card. CKPTTUI_CAMPAIGN_CYCLES sets its length."""

import sys

import pytest
from campaign import CYCLES_PER_SHARING_ROUND, cycles_wanted
from campaign.jobs import Job, Loss
from campaign.rounds import Campaign
from campaign.sharing import SharingCampaign

from ckpttui.helper.status import StatusPage
from ckpttui.monitor.wiring import open_host
from ckpttui.support.text import MIB
from ckpttui.workloads.child import Child

from .programs import HERE, workload

# The campaign stops by itself when its time is up, and prints what it has.
pytestmark = [pytest.mark.gpu, pytest.mark.timeout(0)]
SECONDS_TO_START, SECONDS_PER_CYCLE, SECONDS_PER_SHARING_ROUND = 20, 0.5, 6
LOOPS = [
    ["cuLaunchKernel", "cuStreamSynchronize"],
    ["cuStreamQuery", "cuEventQuery"],
    ["cuCtxSynchronize"],
]


class Caller(Job):
    """Its data is a counter on the GPU, to which each of its kernels adds one."""

    def __init__(self, tree):
        # Short kernels, so that the trees leave each other time on the GPU.
        command = [*tree.wrapper, sys.executable, HERE / "calls.py"]
        super().__init__(Child(command, {"loops": LOOPS, "ticks": 1000}), busy=True)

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
    trees = 4
    # A killed worker's restore goes on without the GPU's lock. On a full card, another pair's
    # could then count on the same room.
    trees_when_full = 1
    extra_faults = ()
    # A context takes over 500 MiB: room for no restore, and room for one.
    leftovers = (300 * MIB, 900 * MIB)
    leftover_when_shared = 300 * MIB

    def __init__(self, hog):
        self._hog = hog
        self.host = open_host()

    def start(self, tree, busy):
        return Caller(tree) if busy else self.start_shared(tree)

    def start_shared(self, tree):
        return Job(workload(0.0625, tree.wrapper), busy=False)

    def fill(self, leave):
        self._hog.order("fill", leave=leave)


@pytest.fixture
def card(empty_card, helper_built):
    with Child([sys.executable, HERE / "hog.py"], None) as hog:
        yield RealCard(hog)


@pytest.mark.parametrize("eviction", ["--no-park", "--park"])
def test_shared_work_runs_in_time_under_random_disturbances(card, disk, eviction):
    rounds = max(1, cycles_wanted(300) // CYCLES_PER_SHARING_ROUND)
    campaign = SharingCampaign(card, disk, eviction)
    campaign.run(rounds, seconds=SECONDS_TO_START + SECONDS_PER_SHARING_ROUND * rounds)
    assert not campaign.failure
    assert campaign.rounds == rounds, "nothing failed, but the time ran out"


def test_nothing_is_lost_or_hidden_under_random_faults(card, disk):
    cycles = cycles_wanted(300)
    campaign = Campaign(card, disk)
    campaign.run(cycles, most_failures=5, seconds=SECONDS_TO_START + SECONDS_PER_CYCLE * cycles)
    assert not campaign.failures
    assert campaign.cycles == cycles, "nothing failed, but the time ran out"
