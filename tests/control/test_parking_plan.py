"""Plans with parks and parked members, from made-up snapshots of a GPU of 80 GiB."""

import pytest
from msgspec.structs import replace
from plans import moves, plan
from samples import changed, gpu, parkable, process, snapshot

from ckpttui.model import Limit, Share, State, Traits
from ckpttui.model.gpu import ComputeMode
from ckpttui.support.text import GIB, MIB

JOB = parkable(1, 40.5)
PARKED = parkable(1, 40.5, parked_gib=40, copy_gib=40)


def refusals(*arguments, **options):
    return [check.name for check in plan(*arguments, **options).refusals]


def with_free(parked, mib):
    return snapshot(parked, process(2, gib=79.5 - mib / 1024))


OBSTACLES = {
    "share GPU memory": snapshot(changed(JOB, ipc_files=1)),
    "OptiX may use": snapshot(changed(JOB, unguarded_user="OptiX")),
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


def test_neither_nccls_threads_nor_the_version_rule_a_park_out():
    later = changed(JOB, uses_nccl=True, traits=Traits(libcuda_branch=620))
    assert moves("park", snapshot(later)) == "lock1 park1"


def test_a_handle_that_the_helper_saw_exported_rules_out_only_its_allocation():
    parking = replace(JOB.helper.parking, has_seen_every_export=True)
    assert moves("park", snapshot(changed(JOB, ipc_files=1, parking=parking))) == "lock1 park1"


def test_members_with_no_gpu_memory_are_left_running():
    front = process(2, shares=())
    found = plan("park", snapshot(changed(JOB, ancestors=(2,)), front), 2, tree=True)
    assert [(x.pid, x.step) for x in found.moves] == [(1, "lock"), (1, "park")]
    assert {check.verdict for check in found.checks} == {"pass"}


def test_the_freeze_of_a_parked_process_needs_only_the_room_of_a_checkpoint_and_a_placeholder():
    assert moves("freeze", with_free(PARKED, 28)) == "lock1 checkpoint1"
    assert refusals("freeze", with_free(PARKED, 27)) == ["checkpoint-room"]
    assert moves("freeze", snapshot(PARKED, memory_available_bytes=GIB)) == "lock1 checkpoint1"


def test_a_helper_from_before_slices_is_thawed_before_a_freeze():
    older = changed(PARKED, parking=replace(PARKED.helper.parking, has_slices=False))
    assert refusals("freeze", snapshot(older)) == ["park"]
    assert moves("thaw", snapshot(older)) == "unpark1"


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


@pytest.mark.parametrize("traits", [{"limits": (Limit("memory.max", 0),)}, {"limits_hidden": True}])
def test_no_copy_is_made_ahead_without_room_that_can_be_seen(traits):
    assert moves("prepare", snapshot(JOB), park=True) == "lock1 park1"
    limited = changed(JOB, traits=replace(JOB.traits, **traits))
    assert refusals("prepare", snapshot(limited), park=True) == ["park"]
