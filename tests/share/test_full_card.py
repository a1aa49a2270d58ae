"""An unshared program fills the card, and nothing can be parked. Each process's reserve is left."""

import pytest
from campaign.simulated import fill
from helpers import cli, eventually, listed
from sharers import asleep, sharing, write_config

from ckpttui.model.gpu import LEAST_FREE
from ckpttui.support.text import GIB, MIB

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.fixture
def rig(make_rig):
    return make_rig(mib=1024)


def await_reserves(rig, *jobs):
    eventually(lambda: all(rig.seen(job).helper.reserves for job in jobs))


@pytest.mark.parametrize("leave_mib", [0, 14])
def test_two_go_on_taking_turns(rig, leave_mib):
    sleeper, holder = asleep(rig.start(60, zeros=0.9)), rig.start(60, zeros=0.9)
    with sharing("--all"):
        await_reserves(rig, holder)
        assert not rig.seen(holder).helper.parking.parkable_bytes
        fill(rig.simulation, leave_mib * MIB)
        assert sleeper.order("verify")
        assert listed(holder.pid)["frozen_bytes"] == 60 * MIB
        await_reserves(rig, sleeper)
        fill(rig.simulation, leave_mib * MIB)
        assert holder.order("verify") and sleeper.order("verify")


def test_a_freeze_by_hand_has_the_reserve_too(rig):
    job = rig.start()
    with sharing("--all"):
        await_reserves(rig, job)
        fill(rig.simulation, 0)
        cli("freeze", job.pid)
        cli("thaw", job.pid)
        assert job.order("verify")


def test_a_program_that_needs_the_memory_gets_its_reserve(rig):
    """Without room on demand, the call goes straight to the driver, as a launch does."""
    write_config("[share]\nroom_on_demand = false")
    job = rig.start()
    with sharing("--all", "--no-park"):
        await_reserves(rig, job)
        fill(rig.simulation, 2 * MIB)
        assert job.order("allocate", mib=30) == 0 and job.order("verify")


def test_a_reserve_takes_nothing_from_what_a_process_is_granted(rig):
    job = rig.start()
    with sharing("--all", "--no-park"):
        await_reserves(rig, job)
        fill(rig.simulation, 40 * MIB)
        assert job.order("allocate", mib=40) == 0


def test_a_sharer_that_stops_leaves_no_reserve_behind(rig):
    job = rig.start(8)
    with sharing("--all") as sharer:
        await_reserves(rig, job)
        eventually(lambda: rig.simulation.free_bytes(0) == GIB - 8 * MIB - LEAST_FREE)
        assert sharer.stop() == 0
    eventually(lambda: rig.simulation.free_bytes(0) == GIB - 8 * MIB)
