"""What a sharer counts on of host memory and disk, from made-up snapshots."""

import pytest
from arbiters import SHARER, Stepper, asking, only, running
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from samples import changed, parkable, snapshot

from ckpttui.arbiter import storage
from ckpttui.arbiter.events import Answer, Evict
from ckpttui.control.checks import placement
from ckpttui.control.plan import make_plan
from ckpttui.model import Goal, Limit, Record, Sharing, State, Traits, WakeRule
from ckpttui.model.events import Request
from ckpttui.room import budget
from ckpttui.support.text import GIB, MIB


def host(room_gib, disk_gib=0):
    available = budget.kept_free_of_copies(512 * GIB) + int(room_gib * GIB)
    return {"memory_available_bytes": available, "disk_room_bytes": int(disk_gib * GIB)}


def sleeper(pid, gib, copy_gib):
    return parkable(pid, gib + 0.5, gib, copy_gib=copy_gib, wake=WakeRule(on_work=True))


def test_a_request_is_not_refused_because_its_own_park_has_filled_host_memory():
    arbiter, job = Stepper(), asking(running(2, 1), 70, at=40)
    arbiter.observe(parkable(1, 70), running(2, 1), **host(75))
    assert only(Evict, arbiter.observe(parkable(1, 70), job, at=40, **host(75)))
    # NVML's list is read after its totals, so the two disagree during a park.
    seen = snapshot(half_way := parkable(1, 40, copy_gib=30), job, uptime=41, **host(14))
    (gpu,) = seen.gpus
    earlier = replace(gpu, used_bytes=gpu.used_bytes + GIB, free_bytes=gpu.free_bytes - GIB)
    for _ in range(2):
        assert not only(Answer, arbiter.show(replace(seen, gpus=(earlier,)), (half_way, job)))


def test_one_may_grow_for_as_long_as_every_sleeper_could_come_back():
    def most_gib(*sleepers):
        job = parkable(1, 5)
        return storage.most_movable_bytes(job, snapshot(job, *sleepers, **host(10))) / GIB

    assert most_gib() == 10
    assert most_gib(sleeper(2, 30, 30)) == 40
    assert most_gib(sleeper(2, 30, 30), sleeper(3, 5, 5)) == 40
    assert most_gib(sleeper(2, 30, 30), sleeper(3, 30, 5)) == 15
    leaver = parkable(2, 30, copy_gib=3)
    record = Record(
        leaver.id, 0, "ml", Goal.PARK, destination=State.PARKED, host_claim_bytes=9 * GIB
    )
    assert most_gib(changed(leaver, record=record, in_transition=True)) == 13


def test_only_a_shared_processs_copy_counts_as_room():
    job, other = parkable(1, 30), parkable(2, 30, copy_gib=8)
    for each, gib in ((other, 10), (changed(other, sharing=Sharing(SHARER)), 18)):
        assert storage.storable_bytes(job, snapshot(job, each, **host(10))) == gib * GIB


def under(limit, room_gib):
    return Traits(limits=(Limit(limit, room_gib * GIB),), libcuda_branch=580)


@pytest.mark.parametrize(("others_limit", "gib"), [("pod", 2 + 8), ("another pod", 2)])
def test_what_another_gives_back_counts_only_under_its_own_limits(others_limit, gib):
    job, traits = parkable(1, 30, traits=under("pod", 2)), under(others_limit, 2)
    spare = parkable(2, 30, copy_gib=8, sharing=Sharing(SHARER), traits=traits)
    waiter = changed(sleeper(2, 30, 8), waiting=True, traits=traits)
    for other in (spare, waiter):
        seen = snapshot(job, other, **host(100))
        assert storage.storable_bytes(job, seen) == gib * GIB
        assert storage.most_movable_bytes(job, seen) == gib * GIB


@pytest.mark.parametrize(("branch", "fits"), [(580, True), (999, False)])
def test_an_image_counts_on_the_disk_only_with_a_libcuda_that_is_known(branch, fits):
    job = running(1, 30, traits=Traits(libcuda_branch=branch))
    seen = snapshot(job, image_directory="/spill", **host(1, disk_gib=100))
    assert storage.is_storable(job, seen) == fits


@given(st.integers(0, 3000), st.integers(0, 5000), st.sampled_from([0, 1]), st.integers(0, 4))
def test_a_sharer_foresees_the_checks_of_a_freeze(ram_mib, disk_mib, parked_gib, copy_quarters):
    job = parkable(1, 2, parked_gib, copy_gib=copy_quarters / 4)
    seen = snapshot(job, memory_available_bytes=ram_mib * MIB, disk_room_bytes=disk_mib * MIB)
    seen = replace(seen, image_directory="/spill")
    request = Request(Goal.FREEZE, (1,), spill="/spill", never_parks=True)
    plan = make_plan(request, seen)
    files = placement.place(request, plan.members, plan.moves, seen).values()
    passes = not plan.refusals and sum(x.file_bytes for x in files) <= disk_mib * MIB
    assert storage.has_room_for_image(job, seen) == passes
