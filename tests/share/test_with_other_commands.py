"""A sharer beside the other commands that freeze and thaw, on a simulated GPU of 64 MiB."""

import os
import re
import signal

import pytest
from helpers import by_another_tool, cli, eventually, listed, side_by_side, start_cli, state
from sharers import asleep, claimed, sharing, two_that_do_not_fit

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.fixture
def rig(make_rig):
    return make_rig(mib=64)


@pytest.mark.parametrize("option", [("--wake",), ("--for", "3s")])
def test_it_makes_room_when_anothers_wake_rule_is_due(rig, option):
    other, job = two_that_do_not_fit(rig)
    with sharing("--all") as sharer:
        eventually(lambda: rig.seen(job).helper.guarded and sharer.of(job.pid))
        cli("freeze", job.pid, *option)
        assert other.order("verify")
        if option == ("--wake",):
            assert re.search(rf"{job.pid}  \S+ +asleep", cli("list").stdout)
            job.order("time events")
        eventually(lambda: job.order("report")["state"] == "running")
        assert job.order("verify") and state(other.pid) == "checkpointed"


def test_it_makes_room_for_a_queued_thaw_of_one_that_was_frozen_by_hand(rig):
    job = rig.start(36)
    cli("freeze", job.pid)
    other = rig.start(36)
    other.order("work", percent=50)
    with sharing("--all", "--turn", "1h"):
        cli("thaw", job.pid, "--wait")
        assert (state(job.pid), state(other.pid)) == ("running", "checkpointed")


def test_a_loan_keeps_sleepers_out_and_the_lent_one_gets_its_room_back(rig):
    other, job = two_that_do_not_fit(rig)
    with sharing("--all", "--turn", "0.5s") as sharer:
        eventually(lambda: rig.seen(job).helper.guarded and sharer.of(job.pid))
        lender = start_cli("lend", job.pid, "--", "sh", "-c", "echo $$; exec sleep 60")
        borrower = int(lender.stdout.readline())
        other.order("work", percent=50)
        eventually(lambda: f"waits. The GPU is lent until {borrower} ends" in sharer.said())
        assert "is lent" in listed(other.pid)["waiting_for"] and state(other.pid) == "checkpointed"
        os.kill(borrower, signal.SIGKILL)
        assert f"{job.pid} running" in lender.communicate()[1]
        assert other.order("verify")


def test_a_plain_freeze_keeps_a_sleeper_frozen(rig):
    job, witness = asleep(rig.start()), asleep(rig.start())
    with sharing("--all") as sharer:
        sharer.await_status("asleep", job.pid)
        cli("freeze", job.pid)
        job.order("time events")
        sharer.await_status("left alone", job.pid)
        assert witness.order("verify") and sharer.stop() == 0
    assert state(job.pid) == "checkpointed"


def test_a_note_does_not_make_a_sleeper(rig):
    job = rig.start()
    cli("freeze", job.pid, "--note", "share: idle")
    with sharing("--all") as sharer:
        sharer.await_status("left alone", job.pid)


def test_it_tells_who_is_in_the_way(rig):
    job, hog = asleep(rig.start(36, "server")), rig.start(36, "hog")
    with sharing("--match", "server") as sharer:
        job.order("time events")
        eventually(lambda: f"held by {hog.pid} (hog)" in sharer.said())
        assert f"{job.pid} waits. There is no room on GPU 0, which is held by" in cli("list").stderr
        hog.close()
        assert job.order("verify")


@pytest.mark.parametrize("way", ["another tool", "thaw --force", "swap --wait"])
def test_it_makes_room_for_a_thaw_whoever_began_it(make_rig, way):
    rig = make_rig(mib=128)
    job, small = rig.start(70), rig.start(4)
    cli("freeze", job.pid)
    other = rig.start(70)
    with sharing("--all") as sharer:
        claimed(rig, other, small)
        if way == "another tool":
            by_another_tool(job.pid, "restore", "unlock")
        else:
            cli(*way.split(), *[small.pid] * (way == "swap --wait"), job.pid)
        assert job.order("verify")
        # The room is free a moment before the freeze has ended and is logged.
        eventually(lambda: f"Froze {other.pid}" in sharer.said(), timeout=10)


def test_several_queued_thaws_at_once_all_take_their_room(make_rig):
    rig = make_rig(paced=True, mib=512)
    jobs = [rig.start(60) for _ in range(3)]
    cli("freeze", *(job.pid for job in jobs))
    with sharing("--all") as sharer:
        sharer.await_status("left alone", *(job.pid for job in jobs))
        side_by_side(lambda job: cli("thaw", "--wait", job.pid), jobs)
        assert "did not take the room" not in sharer.said()
