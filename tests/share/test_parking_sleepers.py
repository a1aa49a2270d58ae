"""A sharer makes room by parking. The simulated GPU has 256 MiB."""

import sys

import pytest
from helpers import cli, cli_json, eventually, listed, listed_at_rest, side_by_side, state
from sharers import asleep, claimed, parkable, sharing

from ckpttui.model import State
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")


def checkpoints(job):
    return job.order("report")["steps"].count("checkpoint")


def model(rig, title):
    """50 MiB of weights, and a cache of 80 MiB that holds zeros."""
    job = parkable(rig.start(52, title))
    job.order("allocate", mib=80, zeros=True)
    return job


def test_a_switch_parks_only_the_zeros_and_copies_both_ways_at_once(rig):
    first = model(rig, "first")
    cli("park", first.pid, "--wake")
    second = model(rig, "second")
    with sharing("--all") as sharer:
        for job, other in [(first, second), (second, first)] * 2:
            assert job.order("verify")
            eventually(lambda x=other: listed(x.pid)["parked"])
        # Only the first park of each moves a whole allocation, which then comes back as slices.
        eventually(lambda: not listed(second.pid)["parked"])
        assert 40 * MIB < listed(first.pid)["parked_bytes"] <= 56 * MIB
        assert listed_at_rest(first.pid)["ram_bytes"] == 0
        assert [checkpoints(first), checkpoints(second)] == [1, 1]
        eventually(lambda: f" MiB of {first.pid}" in sharer.said())
        assert sharer.stop() == 0
    assert listed(second.pid)["host_copy_bytes"] == 0


def test_a_parked_one_gives_more_back_when_more_is_needed(rig):
    idle, growing = model(rig, "idle"), rig.start(10)
    with sharing("--all"):
        claimed(rig, idle, growing)
        assert growing.order("allocate", mib=120, zeros=True) == 0
        assert listed(idle.pid)["parked_bytes"] == 80 * MIB
        assert growing.order("allocate", mib=60, zeros=True) == 0
        assert listed(idle.pid)["parked_bytes"] == 130 * MIB
        assert idle.order("verify") and checkpoints(idle) == 1


def test_a_parked_one_is_frozen_when_its_context_is_in_the_way(rig):
    idle, growing = model(rig, "idle"), rig.start(10)
    with sharing("--all") as sharer:
        claimed(rig, idle, growing)
        assert growing.order("allocate", mib=180, zeros=True) == 0 and listed(idle.pid)["parked"]
        assert growing.order("allocate", mib=growing.order("figures")["free"] // MIB - 4) == 0
        assert state(idle.pid) is State.CHECKPOINTED
        eventually(lambda: f"Froze {idle.pid}" in sharer.said())
        assert idle.order("verify") and growing.order("verify")


def test_what_stays_idle_for_long_is_frozen(rig):
    job = model(rig, "idle")
    cli("park", job.pid, "--wake")
    with sharing("--all", "--idle", "1s") as sharer:
        eventually(lambda: listed(job.pid)["state"] == "checkpointed")
        sharer.await_status("asleep", job.pid)
        assert sharer.of(job.pid).wakes == 0 and job.order("verify")


def test_an_idle_one_is_copied_ahead_once(rig):
    job = parkable(rig.start(142))
    with sharing("--all"):
        eventually(lambda: listed(job.pid)["host_copy_bytes"] >= 50 * MIB)
        eventually(lambda: (listed(job.pid)["idle_seconds"] or 0) > 6)
        goals = [each["goal"] for each in cli_json("history")["transitions"]]
        assert goals.count("prepare") == 1 and not listed(job.pid)["parked"]


def test_a_host_copy_is_given_back_when_host_memory_is_short(rig, tmp_path):
    def set_available(kib):
        (tmp_path / "next").write_text(f"MemTotal: {64 << 20} kB\nMemAvailable: {kib} kB\n")
        (tmp_path / "next").rename(tmp_path / "meminfo")

    code = f"""
import pathlib, ckpttui.cli, ckpttui.host.system
ckpttui.host.system._MEMINFO = pathlib.Path("{tmp_path}/meminfo")
ckpttui.cli.main()
"""
    job = parkable(rig.start(142))
    set_available(32 << 20)
    with sharing("--all", program=[sys.executable, "-c", code]) as sharer:
        eventually(lambda: listed(job.pid)["host_copy_bytes"] >= 50 * MIB)
        set_available(1 << 20)
        eventually(lambda: not listed(job.pid)["host_copy_bytes"])
        eventually(lambda: "Host memory is short" in sharer.said())
        assert job.order("verify")


def test_one_whose_nvml_call_a_freeze_has_blocked_is_parked_from_then_on(rig):
    def polls():
        return job.order("results")["nvmlDeviceGetMemoryInfo"]["0"]

    job = parkable(rig.start(22))
    job.order("keep calling", names=["nvmlDeviceGetMemoryInfo"], interval=0.01)
    with sharing("--all", "--idle", "1s"):
        eventually(lambda: listed(job.pid)["parked"])
        enough = polls() + 300  # they take longer than it may be idle
        eventually(lambda: polls() > enough)
        assert listed(job.pid)["parked"] and checkpoints(job) == 2


def test_with_no_park_it_freezes(rig):
    idle, growing = model(rig, "idle"), rig.start(10)
    with sharing("--all", "--no-park"):
        claimed(rig, idle, growing)
        assert growing.order("allocate", mib=120, zeros=True) == 0
        assert state(idle.pid) is State.CHECKPOINTED


def test_three_that_work_at_once_all_get_their_turns(rig):
    jobs = []
    for number in range(3):
        jobs.append(model(rig, f"model {number}"))
        cli("park", jobs[-1].pid, "--wake")
    with sharing("--all", "--turn", "0.5s") as sharer:
        assert all(side_by_side(lambda job: all(job.order("verify") for _ in range(6)), jobs))
        assert "Leaving" not in sharer.said()


def test_a_card_that_an_outsider_leaves_no_room_on_is_not_wedged(rig):
    """Only the smallest can be parked, and that makes the room for a checkpoint of another."""
    sleeper, small = asleep(rig.start(80, "shared", zeros=1)), parkable(rig.start(32, "shared"))
    idle = rig.start(100, "shared", zeros=1)
    with sharing("--match", "shared"):
        eventually(lambda: rig.seen(small).helper.parking.is_proven)
        eventually(lambda: not rig.seen(small).ledger.in_transition)
        rig.start(rig.simulation.free_bytes(0) // MIB - 14, "outsider", zeros=1)
        assert sleeper.order("verify") and idle.order("verify") and small.order("verify")
