"""Plans with parks and parked members, from made-up snapshots of a GPU of 80 GiB."""

import pytest
from msgspec.structs import replace
from plans import moves, plan
from samples import changed, gpu, parkable, process, snapshot

from ckpttui.model import Limit, Share, State, Traits, WakeRule
from ckpttui.model.gpu import ComputeMode
from ckpttui.support.text import GIB, MIB

JOB = parkable(1, 40.5)
PARKED = parkable(1, 40.5, parked_gib=40, copy_gib=40)


def refusals(*arguments, **options):
    return [check.name for check in plan(*arguments, **options).refusals]


def with_spare(parked, mib):
    """So much is free once the parked memory is back."""
    return snapshot(parked, process(2, gib=39.5 - mib / 1024))


OBSTACLES = {
    "share GPU memory": snapshot(changed(JOB, ipc_files=1)),
    "may share GPU memory": snapshot(changed(JOB, uses_nccl=True)),
    "ioctls are known": snapshot(changed(JOB, traits=Traits(libcuda_branch=999))),
    "no room on GPU 0": snapshot(JOB, gpus=[gpu(compute_mode=ComputeMode.EXCLUSIVE)]),
    "exactly one GPU": snapshot(
        changed(JOB, shares=(*JOB.shares, Share(1, gpu(1).uuid, GIB))), gpus=[gpu(), gpu(1)]
    ),
    "a trial failed": snapshot(
        changed(JOB, parking=replace(JOB.helper.parking, obstacle="a trial failed"))
    ),
}


@pytest.mark.parametrize("why", OBSTACLES)
def test_what_rules_a_park_out_makes_it_a_freeze(why):
    assert moves("park", snapshot(JOB)) == "lock1 park1"
    found = plan("park", OBSTACLES[why])
    assert [move.step for move in found.moves] == ["lock", "checkpoint"]
    assert any(why in check.message for check in found.checks if check.name == "park")


def test_without_the_guard_it_is_frozen():
    assert moves("park", snapshot(JOB), guard=False) == "lock1 checkpoint1"


def test_a_freeze_needs_room_for_the_checkpoint_after_the_parked_memory_is_back():
    assert moves("freeze", with_spare(PARKED, 26)) == "unpark1 lock1 checkpoint1"
    assert refusals("freeze", with_spare(PARKED, 25)) == ["checkpoint-room"]
    assert set(refusals("freeze", with_spare(PARKED, -1))) == {"gpu-room"}
    asleep = changed(PARKED, wake=WakeRule(on_work=True))
    assert moves("freeze", with_spare(asleep, 25)) == ""
    assert refusals("freeze", with_spare(asleep, 25), saved_in="/saved") == ["checkpoint-room"]


def test_a_parked_member_cannot_count_on_the_room_of_those_frozen_with_it():
    assert set(refusals("freeze", with_spare(PARKED, -1024), 1, 2)) == {"gpu-room"}


def test_a_parked_context_cannot_move_to_another_gpu():
    host, pairs = snapshot(PARKED, gpus=[gpu(), gpu(1)]), (("0", "1"), ("1", "0"))
    assert refusals("thaw", host, device_map=pairs) == ["park"]


def test_parked_members_that_could_never_wake_together_get_no_common_rule():
    host = snapshot(PARKED, parkable(2, 40.5, parked_gib=40))
    assert refusals("park", host, 1, 2, wake=True) == ["schedule"]
    assert not refusals("park", host, 1, wake=True)


def test_a_host_copy_makes_room_for_the_image_only_if_a_lock_is_still_to_come():
    running = parkable(1, 40.5, copy_gib=40)
    for state, expected in ((State.RUNNING, []), (State.LOCKED, ["host-room"])):
        host = snapshot(changed(running, state=state), memory_available_bytes=GIB + 512 * MIB)
        assert refusals("freeze", host) == expected


@pytest.mark.parametrize(
    "traits", [{"limits": (Limit("memory.max", 100 * GIB),)}, {"limits_hidden": True}]
)
def test_no_copy_is_made_ahead_under_a_memory_limit(traits):
    assert moves("prepare", snapshot(JOB), park=True) == "lock1 park1"
    limited = changed(JOB, traits=replace(JOB.traits, **traits))
    assert refusals("prepare", snapshot(limited), park=True) == ["park"]
