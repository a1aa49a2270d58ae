"""A stopped process cannot be asked for its state."""

import os
import signal

import pytest
from helpers import by_another_tool, cli, eventually, listed

from ckpttui.errors import DriverError


def stop(rig, job):
    rig.cleanup.callback(os.kill, job.pid, signal.SIGCONT)
    os.kill(job.pid, signal.SIGSTOP)
    eventually(lambda: rig.seen(job).service.stopped)


def test_one_that_was_frozen_first_is_still_shown_as_frozen_and_is_not_thawed(rig):
    job = rig.start()
    cli("freeze", job.pid, "--note", "for a demo")
    stop(rig, job)
    seen = listed(job.pid)
    assert (seen["state"], seen["note"]) == ("checkpointed", "for a demo")
    assert f"{job.pid} is stopped" in cli("thaw", job.pid, code=3).stderr


@pytest.mark.parametrize("steps", [("restore",), ("restore", "unlock")])
def test_one_that_another_tool_has_restored_is_not_taken_for_frozen(rig, steps):
    job = rig.start()
    cli("freeze", job.pid, "--no-guard", "--no-boost")
    by_another_tool(job.pid, *steps)
    stop(rig, job)
    seen = listed(job.pid)
    assert seen["state"] is None and "stopped" in seen["problem"]


def test_one_whose_restore_by_another_tool_failed_is_not_taken_for_safely_frozen(rig):
    job = rig.start(64, zeros=1)
    cli("freeze", job.pid, "--no-guard", "--no-boost")
    rig.start(224, zeros=1)
    with pytest.raises(DriverError):
        by_another_tool(job.pid, "restore")
    stop(rig, job)
    assert listed(job.pid)["state"] is None
