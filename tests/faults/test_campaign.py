"""The fault campaigns on stand-ins. For long ones:

CKPTTUI_CAMPAIGN_CYCLES=5000 scripts/test -s tests/faults -k under_random
"""

from functools import partial

import pytest
from campaign import CYCLES_PER_SHARING_ROUND, cycles_wanted
from campaign.rounds import Campaign
from campaign.sharing import SharingCampaign
from campaign.simulated import SimulatedCard
from sharers import write_config
from short_hosts import shorten

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.fixture
def card(make_rig):
    return SimulatedCard(make_rig(mib=1024).simulation)  # on a smaller one, nobody has a reserve


@pytest.mark.timeout(0)  # its length is the caller's choice, and each of its waits has a deadline
def test_nothing_is_lost_or_hidden_under_random_faults(card, disk):
    campaign = Campaign(card, disk)
    campaign.run(cycles_wanted(60))
    assert not campaign.failures
    assert campaign.counts["moved"]["running > parked"]


@pytest.mark.timeout(0)
@pytest.mark.parametrize("eviction", ["--no-park", "--park"])
def test_shared_work_runs_in_time_under_random_disturbances(
    card, disk, eviction, monkeypatch, tmp_path
):
    write_config(f'spill_directory = "{disk}"')
    campaign = SharingCampaign(
        card, disk, eviction, shorten=partial(shorten, monkeypatch, tmp_path)
    )
    # By default each kind of disturbance comes once.
    campaign.run(max(1, cycles_wanted(220) // CYCLES_PER_SHARING_ROUND))
    assert not campaign.failure
    assert campaign.counts["the sharer"]["Parked" if eviction == "--park" else "Froze"]


@pytest.mark.parametrize(
    ("safeguard", "complaint"),
    [("room check", "stranded"), ("rollback", "not rolled back"), ("guard", "died")],
)
def test_the_campaign_notices_a_missing_safeguard(card, disk, safeguard, complaint):
    campaign = Campaign(card, disk, without=safeguard)
    campaign.run(500, most_failures=1)
    assert complaint in campaign.failures[0].splitlines()[0]


def test_the_campaign_notices_a_sharer_that_makes_no_room(card, disk):
    campaign = SharingCampaign(card, disk, "--park", without="eviction", served_within=2)
    campaign.run(rounds=0)  # at the end every job gets work
    assert "has work and can fit, but did not run in time" in campaign.failure
