import pytest
from helpers import cli, listed
from sharers import parkable

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.mark.parametrize("flags", [[], ["--wake"]])
def test_release_keeps_the_only_copy_of_a_parked_process_and_says_so(rig, flags):
    job = parkable(rig.start(42))
    cli("park", job.pid, *flags)
    before = listed(job.pid)
    assert before["parked"] and before["host_copy_bytes"]
    assert "the only copy of its memory, and stays" in cli("release", job.pid, "--dry-run").stdout
    assert "the only copy of its memory, and stays" in cli("release", job.pid).stderr
    assert listed(job.pid)["host_copy_bytes"] == before["host_copy_bytes"]
    cli("thaw", job.pid)
    assert job.order("verify")
