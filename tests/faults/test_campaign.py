"""The fault campaign on stand-ins. For a long one:

CKPTTUI_CAMPAIGN_CYCLES=10000 scripts/test -s tests/faults -k nothing_is_lost
"""

import pytest
from campaign.conductor import Campaign, cycles_wanted
from campaign.simulated import SimulatedCard

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.mark.timeout(0)  # its length is the caller's choice, and each of its waits has a deadline
def test_nothing_is_lost_or_hidden_under_random_faults(rig):
    campaign = Campaign(SimulatedCard(rig.simulation))
    campaign.run(cycles_wanted(60))
    assert not campaign.failures


@pytest.mark.parametrize(
    ("safeguard", "complaint"),
    [("room check", "stranded"), ("rollback", "not rolled back"), ("guard", "died")],
)
def test_the_campaign_notices_a_missing_safeguard(rig, safeguard, complaint):
    campaign = Campaign(SimulatedCard(rig.simulation), without=safeguard)
    campaign.run(500, most_failures=1)
    assert complaint in campaign.failures[0].splitlines()[0]
