"""Planning and checks, which are pure functions of a snapshot."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from plans import moves, plan
from samples import changed, gpu, process, snapshot

from ckpttui.control.checks.device_map import complete_map
from ckpttui.model import (
    Chip,
    Limit,
    ProcessId,
    ReadFailure,
    ServiceThread,
    Share,
    State,
    Traits,
)
from ckpttui.model.events import Verdict
from ckpttui.model.gpu import ComputeMode
from ckpttui.model.parking import Parking
from ckpttui.support.text import GIB, MIB

RUNNING, LOCKED, FROZEN = State.RUNNING, State.LOCKED, State.CHECKPOINTED


@pytest.mark.parametrize(
    ("goal", "state", "expected"),
    [
        ("freeze", RUNNING, "lock1 checkpoint1"),
        ("freeze", LOCKED, "checkpoint1"),
        ("freeze", FROZEN, ""),
        ("thaw", FROZEN, "restore1 unlock1"),
        ("thaw", LOCKED, "unlock1"),
        ("thaw", RUNNING, ""),
    ],
)
def test_freeze_and_thaw_work_from_any_state(goal, state, expected):
    assert moves(goal, snapshot(process(1, state))) == expected


def test_a_group_locks_all_before_it_checkpoints_any_and_skips_bystanders():
    host = snapshot(
        process(2, ancestors=(1,)),
        process(3, ancestors=(9, 1)),
        process(4),
        bystanders=frozenset({1}),
    )
    assert moves("freeze", host, 1, tree=True) == "lock2 lock3 checkpoint2 checkpoint3"
    assert moves("freeze", host, 1, 4) == "lock4 checkpoint4"
    assert "--tree" in plan("freeze", replace(host, bystanders={9}), 9).refusals[0].text
    assert plan("freeze", host, 1).refusals[0].remedy == "Name the ones that you mean: 2, 3"
    assert "no process 77" in plan("freeze", host, 4, 77).refusals[0].text


def test_a_swap_counts_on_the_room_that_it_makes():
    host = snapshot(process(1, gib=45), process(2, FROZEN, gib=45))
    assert plan("thaw", host, 2).refusals
    assert moves("swap", host, 1, 2) == "lock1 checkpoint1 restore2 unlock2"
    assert (
        plan("swap", replace(host, memory_available_bytes=44 * GIB), 1, 2).refusals[0].name
        == "host-room"
    )
    assert plan("swap", host, 1, 1).refusals


def stopped():
    return process(1, service=ServiceThread(9, "cuda00001400006", stopped=True))


def sharing(pid):
    return process(pid, ipc_files=frozenset({"00:19:7"}))


def nccl(pid, index=0, **traits):
    return process(pid, index=index, uses_nccl=True, ancestors=(50,), traits=Traits(**traits))


def unguardable(**traits):
    return process(1, traits=Traits(helper_obstacle="ptrace is denied. Run with sudo", **traits))


def limited(pid, gib):
    return process(
        pid, gib=8, traits=Traits(limits=(Limit("/sys/fs/cgroup/job/memory.max", gib * GIB),))
    )


REFUSALS = {
    "stopped": ("stopped", False, snapshot(stopped())),
    "traced": ("traced", False, snapshot(process(1, traits=Traits(tracer_pid=5)))),
    "paused container": ("stopped", False, snapshot(process(1, traits=Traits(cgroup_frozen=True)))),
    "failed": ("state", False, snapshot(process(1, State.FAILED))),
    "mig": ("mig", False, snapshot(process(1), gpus=(gpu(mig=True),))),
    "mps": ("mps", False, snapshot(process(1), gpus=(gpu(mps_pids=(1,)),))),
    "old driver": ("driver", False, snapshot(process(1), driver_version="535.104")),
    "arm on 580": ("driver", False, snapshot(process(1), machine="aarch64")),
    "power": ("driver", False, snapshot(process(1), machine="ppc64le")),
    "shared tensor": ("ipc", True, snapshot(sharing(1), sharing(2))),
    "nccl by world size": ("nccl", True, snapshot(nccl(1, world_size=8))),
    "nccl by sibling": ("nccl", True, snapshot(nccl(1), nccl(2, index=1), gpus=(gpu(0), gpu(1)))),
    "nccl on two gpus": (
        "nccl",
        True,
        snapshot(replace(nccl(1), shares=(Share(1, gpu(0).uuid, GIB), Share(1, gpu(1).uuid, GIB)))),
    ),
    "nccl that has exported memory": (
        "nccl",
        True,
        snapshot(changed(nccl(1), parking=Parking(has_shared=True))),
    ),
    "no room for the driver": ("checkpoint-room", True, snapshot(process(1, gib=80 - 25 / 1024))),
    "cannot be guarded": ("guard", True, snapshot(unguardable())),
    "host memory": ("host-room", True, snapshot(process(1, gib=8), memory_available_bytes=8 * GIB)),
    "cgroup": ("host-room", True, snapshot(limited(1, 8))),
    "host memory unknown": ("host-room", True, snapshot(process(1), memory_available_bytes=None)),
    "no nvml": ("way-back", True, snapshot(process(1), gpus=())),
    "free memory unknown": ("way-back", True, replace(snapshot(process(1)), gpus=(gpu(),))),
    "unread peer": (
        "unreadable",
        True,
        snapshot(sharing(1), read_failures=(ReadFailure(2, "EIO", "Retry"),)),
    ),
}


@pytest.mark.parametrize(("name", "forceable", "host"), REFUSALS.values(), ids=REFUSALS)
def test_refusals_and_what_force_does_to_them(name, forceable, host):
    assert [check.name for check in plan("freeze", host).refusals] == [name]
    assert bool(plan("freeze", host, force=True).refusals) != forceable


@pytest.mark.parametrize(
    ("name", "host"),
    [
        ("tree", snapshot(process(1), process(2, ancestors=(1,)))),
        ("persistence", snapshot(process(1), gpus=(gpu(persistent=False),))),
        ("ipc", snapshot(sharing(1))),
        ("cgroup", snapshot(process(1, traits=Traits(limits_hidden=True)))),
        ("host-room", snapshot(process(1, traits=Traits(limits=(Limit("high", 0, soft=True),))))),
        ("ledger", snapshot(process(1), ledger_problem="Could not read it")),
    ],
)
def test_warnings_do_not_refuse(name, host):
    checks = plan("freeze", host).checks
    assert [(each.name, each.verdict) for each in checks if each.verdict != "pass"] == [
        (name, Verdict.WARN)
    ]


def test_what_came_back_right_is_not_refused():
    assert moves("freeze", snapshot(nccl(1, world_size=1), nccl(2)))
    assert moves("freeze", snapshot(process(1), machine="aarch64", driver_version="595.1"))


def test_a_checkpoint_needs_a_little_room_on_the_gpu():
    (refusal,) = plan("freeze", snapshot(process(1, gib=80 - 25 / 1024))).refusals
    assert "GPU 0 has 25 MiB free" in refusal.message and "host" not in refusal.text
    assert moves("freeze", snapshot(process(1, gib=80 - 27 / 1024)))


def test_one_that_cannot_be_guarded_is_frozen_only_by_choice_or_under_criu():
    (refusal,) = plan("freeze", snapshot(unguardable())).refusals
    assert "Run with sudo" in refusal.remedy and "--no-guard" in refusal.remedy
    assert moves("freeze", snapshot(unguardable()), guard=False)
    assert moves("lock", snapshot(unguardable()))
    under_criu = snapshot(replace(unguardable(tracer_pid=5), state=LOCKED))
    assert moves("checkpoint", under_criu, allow_traced=True)


def test_an_exclusive_gpu_takes_one_context_however_much_memory_is_free():
    def host(*processes):
        return snapshot(*processes, gpus=(gpu(compute_mode=ComputeMode.EXCLUSIVE),))

    taken = host(process(1), process(2, FROZEN))
    (refusal,) = plan("thaw", taken, 2, force=True).refusals
    assert refusal.name == "gpu-room" and "compute mode, and 1 has it" in refusal.message
    assert moves("swap", taken, 1, 2)
    empty = host(process(1, FROZEN), process(2, FROZEN))
    assert moves("thaw", empty, 2) and plan("thaw", empty, 1, 2).refusals


def test_members_of_one_cgroup_share_its_room():
    host = snapshot(limited(1, 12), limited(2, 12))
    assert moves("freeze", host, 1)
    assert "memory.max" in plan("freeze", host, 1, 2).refusals[0].message


def test_a_prepared_image_counts_as_room():
    host = snapshot(changed(limited(1, 1), spare_bytes=8 * GIB))
    assert moves("freeze", host)


@pytest.mark.parametrize(("spare_mib", "fits"), [(-2, False), (5, False), (8, True)])
def test_a_restore_needs_a_little_more_than_its_footprint(spare_mib, fits):
    holder = replace(
        process(2), shares=(Share(2, gpu().uuid, 72 * GIB - spare_mib * MIB),), command="hog"
    )
    refusals = plan("thaw", snapshot(process(1, FROZEN, gib=8), holder)).refusals
    assert not refusals if fits else "2 (hog) holds 72.0 GiB" in refusals[0].message


def test_of_another_tools_freeze_the_size_is_an_estimate_and_every_gpu_must_have_room():
    foreign = changed(process(1, FROZEN), footprint=(), bound_bytes=20 * GIB)
    host = snapshot(foreign, process(2, gib=70, index=1), gpus=(gpu(0), gpu(1)))
    (refusal,) = plan("thaw", host).refusals
    assert "GPU 1" in refusal.message and "estimate" in refusal.message


def test_with_a_driver_but_no_nvml_a_thaw_is_not_risked():
    assert plan("thaw", snapshot(process(1, FROZEN), gpus=())).refusals[0].forceable


def test_a_pid_that_changed_hands_is_refused():
    assert (
        "another process"
        in plan("freeze", snapshot(process(1)), seen=(ProcessId(1, 5),)).refusals[0].text
    )


def test_room_is_checked_where_the_map_leads():
    host = snapshot(process(1, FROZEN, gib=20), process(2, gib=70), gpus=(gpu(0), gpu(1)))
    assert plan("thaw", host).refusals
    assert moves("thaw", host, device_map=(("0", gpu(1).uuid.upper()[:12]),))


@pytest.mark.parametrize(
    "asked",
    [
        [("0", "7")],
        [("0", "2")],
        [("0", "1"), ("0", "0")],
        [("0", "1"), ("1", "1")],
        [("GPU-", "1")],
    ],
)
def test_bad_device_maps(asked):
    pairs, check = complete_map(asked, snapshot(gpus=(gpu(0), gpu(1), gpu(2, name="A100"))))
    assert not pairs and check.verdict is Verdict.REFUSE


@given(st.permutations(range(6)), st.sets(st.integers(0, 5), min_size=1))
def test_a_completed_map_names_every_gpu_once_on_each_side(order, named):
    gpus = tuple(gpu(index) for index in range(6))
    pairs, _ = complete_map([(str(old), str(order[old])) for old in named], snapshot(gpus=gpus))
    assert sorted(pairs) == sorted(pairs.values()) == sorted(each.uuid for each in gpus)
    assert all(pairs[gpus[old].uuid] == gpus[order[old]].uuid for old in named)


@pytest.mark.parametrize(
    ("ancestors", "tree", "refused"),
    [(None, True, True), ((1,), True, True), ((9,), True, False), (None, False, False)],
)
def test_an_unread_process_stops_only_a_tree_that_it_may_be_in(ancestors, tree, refused):
    host = snapshot(
        process(1), read_failures=(ReadFailure(2, "EIO", "Retry", ancestors=ancestors),)
    )
    assert bool(plan("freeze", host, tree=tree, force=True).refusals) == refused


def in_container(*host_side_gib, listed=True):
    """Process 1 runs and 2 is frozen. NVML knows the GPU's users by the host's pids."""
    host = snapshot(process(1, shares=None), process(2, FROZEN, gib=45))
    shares = tuple(Share(900 + n, gpu().uuid, gib * GIB) for n, gib in enumerate(host_side_gib))
    used = sum(host_side_gib) * GIB
    card = gpu(shares=shares * listed, used_bytes=used, free_bytes=80 * GIB - used)
    return replace(host, gpus=(card,))


@pytest.mark.parametrize("listed", [True, False])
def test_a_swap_in_a_container_goes_ahead_if_the_freeze_can_make_the_room(listed):
    assert moves("swap", in_container(45, listed=listed), 1, 2)
    assert plan("thaw", in_container(45, listed=listed), 2).refusals


def test_a_swap_in_a_container_is_refused_if_no_one_holder_is_large_enough():
    (refusal,) = plan("swap", in_container(25, 25, 25), 1, 2).refusals
    assert "at most 30.0 GiB" in refusal.message


@pytest.mark.parametrize("available_mib", range(8400, 8600, 8))
def test_on_unified_memory_whatever_may_freeze_may_thaw(available_mib):
    def host(state, mib):
        found = snapshot(process(1, state, gib=8), memory_available_bytes=mib * MIB)
        return replace(found, gpus=(gpu(unified=True, total_bytes=None, shares=()),))

    frozen = not plan("freeze", host(RUNNING, available_mib)).refusals
    assert frozen == (available_mib > 8480)
    # The image is 9 MiB larger than the memory that the freeze gives back.
    assert not (frozen and plan("thaw", host(FROZEN, available_mib - 9)).refusals)
    assert plan("thaw", host(FROZEN, 8000)).refusals


def test_a_map_from_another_host_needs_room_only_where_it_leads():
    old = "GPU-0badcafe-0000-4000-8000-000000000001"
    restored = changed(process(1, FROZEN), footprint=(), bound_bytes=20 * GIB)
    host = snapshot(restored, process(2, gib=70), gpus=(gpu(0), gpu(1)))
    found = plan("thaw", host, device_map=((old.upper(), "1"),))
    assert not found.refusals and found.gpu_pairs == ((old, gpu(1).uuid),)
    assert "GPU 0" in plan("thaw", host, device_map=((old, "0"),)).refusals[0].message
    assert plan("thaw", host, device_map=(("0", old),)).refusals[0].name == "device-map"


@pytest.mark.parametrize(
    ("name", "chip", "verdict"),
    [
        ("renamed", Chip(0x2330, 9, (9, 0)), "pass"),
        ("another board", Chip(0x2335, 9, (9, 0)), "warn"),
        ("H100", Chip(0x2684, 9, (9, 0)), "refuse"),
        ("H100", Chip(None, 8, (8, 9)), "refuse"),
    ],
)
def test_a_map_goes_by_the_chip_and_not_the_name(name, chip, verdict):
    gpus = (gpu(0, name="H100", chip=Chip(0x2330, 9, (9, 0))), gpu(1, name=name, chip=chip))
    assert complete_map((("0", "1"),), snapshot(gpus=gpus))[1].verdict == verdict
