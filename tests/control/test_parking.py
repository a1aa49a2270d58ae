"""`ckpttui park` on stand-ins. Touching its parked memory kills one, as a GPU fault would."""

import errno
import os
import resource
import signal
from contextlib import closing

import psutil
import pytest
from helpers import (
    by_another_tool,
    cli,
    cli_json,
    command,
    eventually,
    in_background,
    listed,
    state,
    toggle,
)
from sharers import newcomer, parkable

import ckpttui
from ckpttui.control import helper_session
from ckpttui.control.helper_session import HelperSession
from ckpttui.control.runner import run
from ckpttui.driver import Driver
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.host.discovery import target_of
from ckpttui.model import Goal, Route, State
from ckpttui.model.events import Notice, Outcome, Plan, Request, StepStarted
from ckpttui.records.locks import Locks
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")

KEPT = 2 + 3  # the stand-in's context, and the helper's own workspace


def status(job):
    with StatusPage.find(job.pid) as page:
        return page.read()


def copied_by(job, *arguments):
    """The MiB that a command copies out and in."""
    before = status(job)
    cli(*arguments, job.pid)
    after = status(job)
    return [
        (getattr(after, x) - getattr(before, x)) // MIB for x in ("bytes_to_host", "bytes_to_gpu")
    ]


def test_a_park_frees_the_memory_holds_the_work_and_a_thaw_ends_it(rig):
    job = parkable(rig.start(66, zeros=0.5))
    done = cli_json("park", job.pid, "--note", "lunch")
    (after,), step = done["processes"], done["steps"][-1]
    assert sum(step["phases"].values()) == pytest.approx(step["seconds"])
    assert status(job).bytes_to_host == (66 + 34) * MIB  # the freeze, and the park's data
    assert (after["state"], after["parked"]) == ("running", True)
    seen = listed(job.pid)
    assert (seen["state"], seen["parked"], seen["note"]) == ("running", True, "lunch")
    assert (seen["parked_bytes"], seen["gpu_bytes"]) == (64 * MIB, KEPT * MIB)
    assert seen["host_copy_bytes"] == 34 * MIB and "parked" in cli("list").stdout
    assert job.order("figures")["free"] == (256 - KEPT) * MIB
    assert job.order("call", name="cuCtxSynchronize") == 0 and not listed(job.pid)["waiting"]
    work = in_background(job.order, "verify")
    eventually(lambda: listed(job.pid)["waiting"])
    cli("thaw", job.pid)
    assert work.result() and listed(job.pid)["host_copy_bytes"] == 0


def test_only_pages_with_data_that_has_changed_are_copied(rig):
    job = parkable(rig.start(42, zeros=0.78))
    assert "copied ahead" in cli("prepare", "--park", job.pid).stdout
    assert copied_by(job, "park") == [0, 0]
    assert copied_by(job, "thaw", "--keep-image") == [0, 10]
    job.order("change", offset=3 * MIB + 5, hex="01")
    job.order("change", offset=31 * MIB, hex="80")
    job.order("change", offset=4 * MIB, hex="00" * 2 * MIB)
    assert copied_by(job, "park") == [4, 0]
    assert copied_by(job, "thaw", "--keep-image") == [0, 10] and job.order("verify")
    cli("release", job.pid)
    assert listed(job.pid)["host_copy_bytes"] == 0


@pytest.mark.parametrize("way", ["plain", "mapped", "pool"])
def test_what_it_allocates_and_frees_under_the_helper_is_followed(rig, way):
    job = rig.start(4, wrapper=command("run", "--"))
    for mib in (20, 40):
        job.order("allocate", mib=mib, way=way)
    for parked in (60, 20):
        assert ckpttui.park(job.pid).parked == (job.pid,)
        assert listed(job.pid)["parked_bytes"] == parked * MIB
        cli("thaw", job.pid, "--keep-image")
        assert job.order("verify") and job.order("free") == 0


def test_its_size_is_what_was_given_back_without_the_drivers_own_allocations(rig):
    for way in ("text", "json"):
        job = newcomer(rig, wrapper=command("run", "--"))
        assert job.order("make context") == 0 and job.order("allocate", mib=20) == 0
        assert status(job).park.parkable_bytes == 30 * MIB
        if way == "text":
            assert f"{job.pid} parked: 20 MiB in" in cli("park", job.pid).stdout
        else:
            assert cli_json("park", job.pid)["steps"][-1]["bytes"] == 20 * MIB
    assert cli("history").stdout.count("20 MiB") == 2


@pytest.mark.parametrize("use", ["export", "map again"])
def test_an_allocation_that_is_used_in_another_way_is_left_alone(rig, use):
    job = parkable(rig.start(22))
    job.order("allocate", mib=40)
    job.order(use)
    cli("park", job.pid)
    assert listed(job.pid)["parked_bytes"] == 20 * MIB


def test_one_whose_allocations_were_not_seen_is_frozen_once(rig):
    job = rig.start(22)
    assert "has not seen its allocations" in cli("park", job.pid).stderr
    assert state(job.pid) is State.CHECKPOINTED
    cli("thaw", job.pid)
    assert "can give back up to 20 MiB" in cli("doctor", job.pid).stdout
    assert cli_json("park", job.pid)["processes"][0]["parked"]


@pytest.mark.parametrize(
    ("order", "why", "lasting"),
    [
        ({"do": "call", "name": "cuCtxEnablePeerAccess"}, "shares GPU memory", True),
        ({"do": "call", "name": "cuStreamBeginCapture_v2"}, "capturing a graph", False),
        ({"do": "fail", "call": "unmap", "after": 0}, "did not unmap", True),
        ({"do": "fail", "call": "map", "after": 2}, "did not allocate again", False),
        ({"do": "fail", "call": "unmap", "after": 3}, "did not unmap", True),
        ({"do": "fail", "call": "free", "after": 4}, "did not free", True),
        ({"do": "fail", "call": "copy", "after": 1}, "a copy failed", True),
    ],
)
def test_on_any_doubt_it_is_frozen_and_told_why(rig, order, why, lasting):
    """The first two unmaps and three frees are the trial's, so the later ones fail half-way."""
    job = parkable(rig.start(22))
    job.order("allocate", mib=20)
    job.order(**order)
    assert why in cli("park", job.pid).stderr and state(job.pid) is State.CHECKPOINTED
    cli("thaw", job.pid)
    assert job.order("verify") and (why in cli("doctor", job.pid).stdout) == lasting


def test_a_host_copy_never_outgrows_what_it_is_granted(rig):
    job = parkable(rig.start(100))
    by_another_tool(job.pid, "lock")
    with StatusPage.find(job.pid) as page:
        page.write(host_limit=50 * MIB, keep_bytes=1 << 40, command_bytes=1, command=8)
        by_another_tool(job.pid, "unlock")
        eventually(lambda: not page.read().command)
        assert b"there is room for 50 MiB" in page.read().park_problem
        assert page.read().park.copy_bytes == 50 * MIB and job.order("verify")


def test_data_that_comes_back_wrong_is_never_run_on(rig):
    job = parkable(rig.start(66))
    cli("park", job.pid)
    chunks = (x for x in procfs.mappings(job.pid) if x.is_private_memory and x.size == 8 * MIB)
    copy = next(each for each in chunks if is_not_inherited(job.pid, each))
    with open(f"/proc/{job.pid}/mem", "r+b", buffering=0) as memory:
        at = copy.start + 3 * MIB
        byte = os.pread(memory.fileno(), 1, at)
        os.pwrite(memory.fileno(), bytes([byte[0] ^ 1]), at)
        assert "another digest" in cli("thaw", job.pid, code=1).stderr
        assert listed(job.pid)["parked"]
        os.pwrite(memory.fileno(), byte, at)
    cli("thaw", job.pid)
    assert job.order("verify")


def is_not_inherited(pid, mapping):
    with open(f"/proc/{pid}/smaps") as file:
        entry = file.read().partition(f"{mapping.start:x}-")[2]
    return " dc " in entry.partition("VmFlags:")[2].splitlines()[0]


def test_any_tool_can_freeze_and_thaw_it_while_it_is_parked(rig):
    job = parkable(rig.start(22))
    cli("park", job.pid)
    by_another_tool(job.pid, "lock", "unlock")
    assert listed(job.pid)["parked"]
    assert cli("--get-state", "--pid", job.pid).stdout == "running\n"
    by_another_tool(job.pid, "lock", "checkpoint", "restore", "unlock")
    assert job.order("verify")
    cli("park", job.pid)
    assert [toggle(job.pid), toggle(job.pid)] == [State.CHECKPOINTED, State.RUNNING]
    assert job.order("verify") and not listed(job.pid)["host_copy_bytes"]


def test_the_host_copy_goes_before_any_tools_checkpoint(rig):
    job = parkable(rig.start(22))
    cli("prepare", "--park", job.pid)
    assert status(job).park.copy_bytes
    by_another_tool(job.pid, "lock")
    assert not status(job).park.copy_bytes


def test_coming_back_to_a_full_card_waits(rig):
    job = parkable(rig.start(100, zeros=0.9))
    cli("park", job.pid)
    hog = rig.start(200, "hog", zeros=1)
    assert "hog" in cli("thaw", job.pid, code=3).stderr
    forced = in_background(cli, "thaw", job.pid, "--force")
    eventually(lambda: listed(job.pid)["step"] == "unpark")
    hog.close()
    assert forced.result() and job.order("verify")


def test_a_thaw_whose_room_goes_after_its_plan_ends_with_the_process_parked(rig):
    job, hog = parkable(rig.start(100, zeros=0.9)), rig.start(2, "hog")
    cli("park", job.pid)

    def take_the_room(event):
        if isinstance(event, Plan):
            assert hog.order("allocate", mib=200, zeros=True) == 0

    finished = run(Request(Goal.THAW, (job.pid,)), rig.host, take_the_room)
    assert "stays parked" in finished.error and listed(job.pid)["parked"]
    hog.close()
    cli("thaw", job.pid)
    assert job.order("verify")


def test_a_park_that_is_undone_waits_for_its_turn_on_the_gpu(rig):
    """A restore that holds the GPU's lock may be counting on the room that the park has made."""
    first, second = parkable(rig.start(22)), parkable(rig.start(22))
    second.order("fail", call="copy", after=0)
    events = []
    with Locks(rig.host.ledger.directory) as locks:
        locks.take_gpus([rig.simulation.gpus[0].uuid])
        finished = run(Request(Goal.PARK, (first.pid, second.pid)), rig.host, events.append)
    assert finished.outcome is Outcome.DONE
    unpark = next(x for x in events if isinstance(x, StepStarted) and x.step == "unpark")
    notices = (x.text for x in events[: events.index(unpark)] if isinstance(x, Notice))
    assert any(each.startswith("Waiting") for each in notices)


def test_under_a_limit_of_its_own_it_keeps_only_half_of_the_room(rig):
    job = parkable(rig.start(130))
    cli("park", job.pid)
    used, reserve = procfs.stat(job.pid).virtual_bytes, 64 * MIB
    limit = max((used * 20 + 18) // 19, used + reserve) + 32 * MIB
    psutil.Process(job.pid).rlimit(resource.RLIMIT_AS, (limit, limit))
    cli("thaw", job.pid, "--keep-image")
    assert 64 * MIB < listed(job.pid)["host_copy_bytes"] <= 84 * MIB and job.order("verify")


def test_a_park_that_fails_leaves_no_copy_even_if_no_freeze_follows(rig):
    job = parkable(rig.start(22))
    job.order("fail", call="copy", after=0)
    cli("prepare", "--park", job.pid, code=1)
    assert listed(job.pid)["host_copy_bytes"] == 0 and job.order("verify")


def test_a_first_copy_ahead_on_a_full_card_is_refused(rig):
    job = parkable(rig.start(52))
    with rig.start(rig.host.nvml.gpus()[0].free_bytes // MIB - 30, zeros=1):
        assert "needs 36 MiB free" in cli("prepare", "--park", job.pid, code=3).stderr
    assert "copied ahead" in cli("prepare", "--park", job.pid).stdout


def test_what_it_allocated_with_the_guard_off_is_not_parked(rig):
    """With the guard off, the helper sees the allocation's ioctls but not the export."""
    job = parkable(rig.start(22))
    with closing(HelperSession(target_of(job.pid), Driver(Route.PIPES))) as helper:
        helper.switch_guard(on=False)
        state(job.pid)
        job.order("allocate", mib=20)
        job.order("export")
        helper.switch_guard(on=True)
    assert "has not seen its allocations" in cli("park", job.pid).stderr


def test_it_is_frozen_without_coming_back_to_a_full_card(rig):
    job = parkable(rig.start(100, zeros=0.9))
    cli("park", job.pid)
    hog = rig.start(220, "hog", zeros=1)
    assert [each["step"] for each in cli_json("freeze", job.pid)["steps"]] == ["lock", "checkpoint"]
    seen = listed(job.pid)
    assert (seen["frozen_bytes"], seen["parked_bytes"]) == (103 * MIB, 0)
    assert 10 * MIB < seen["ram_bytes"] < 30 * MIB and rig.simulation.free_bytes(0) == 36 * MIB
    assert "hog" in cli("thaw", job.pid, code=3).stderr
    hog.close()
    steps = [each["step"] for each in cli_json("thaw", job.pid)["steps"]]
    assert steps == ["restore", "unlock", "unpark"] and job.order("verify")
    assert listed(job.pid)["ram_bytes"] == 0


def test_a_freeze_that_fails_leaves_it_parked_and_gives_the_placeholder_back(rig):
    job = parkable(rig.start(66))
    cli("park", job.pid, "--wake")
    before = rig.simulation.free_bytes(0)
    job.order("fail", step="checkpoint", code=2)
    cli("freeze", job.pid, "--wake", code=1)
    assert listed(job.pid)["parked"] and rig.simulation.free_bytes(0) == before
    assert job.order("verify")


def test_a_freeze_that_gets_no_placeholder_says_so(rig):
    job = parkable(rig.start(66))
    cli("park", job.pid, "--wake")
    job.order("fail", call="allocate", after=0)
    assert "could not map memory at the parked" in cli("freeze", job.pid, "--wake", code=1).stderr
    assert listed(job.pid)["parked"] and job.order("verify")


@pytest.mark.parametrize("rule", [["--wake"], ["--for", "0.2s"]])
def test_every_wake_rule_ends_it(rig, rule):
    job = parkable(rig.start(22))
    cli("park", job.pid, *rule)
    assert job.order("verify")


def test_lend_and_swap_take_park(rig):
    first = parkable(rig.start(150, zeros=0.9))
    shown = cli("lend", "--park", first.pid, "--", *command("list")).stdout
    assert "parked" in shown and not listed(first.pid)["parked"]
    cli("park", first.pid)
    second = parkable(rig.start(150, zeros=0.9))
    steps = cli_json("swap", "--park", second.pid, first.pid)["steps"]
    assert {each["step"] for each in steps} == {"lock", "park", "unpark"} and first.order("verify")
    cli("swap", first.pid, second.pid)
    assert second.order("verify") and state(first.pid) is State.CHECKPOINTED


def test_a_worker_that_dies_after_the_lock_leaves_no_park_behind(rig):
    job = parkable(rig.start(22))
    with StatusPage.find(job.pid) as page:
        by_another_tool(job.pid, "lock")
        page.write(host_limit=1 << 30, command_bytes=1, command=8)
    cli("thaw", job.pid)
    assert job.order("verify") and not listed(job.pid)["parked"]


def test_a_thaw_that_cannot_call_that_park_off_does_not_unlock(rig, monkeypatch):
    def out_of_descriptors(_):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    job = parkable(rig.start(22))
    with StatusPage.find(job.pid) as page:
        by_another_tool(job.pid, "lock")
        page.write(host_limit=1 << 30, command_bytes=1, command=8)
    monkeypatch.setattr(helper_session, "attach", out_of_descriptors)
    finished = run(Request(Goal.THAW, (job.pid,)), rig.host, lambda _: None)
    assert finished.outcome is Outcome.REFUSED and state(job.pid) is State.LOCKED


def test_a_stopped_one_still_shows_as_parked_and_a_death_is_reported(rig):
    job = parkable(rig.start(22))
    cli("park", job.pid)
    os.kill(job.pid, signal.SIGSTOP)
    assert listed(job.pid)["parked"]
    job.close()
    assert f"{job.pid} has ended while parked" in cli("list").stderr


def test_history_and_metrics_know_a_park(rig, tmp_path):
    job = parkable(rig.start(22))
    identity = cli_json("park", job.pid)["history_id"]
    assert "park" in cli("history").stdout and "park" in cli("history", identity).stdout
    assert f'ckpttui_process_parked{{pid="{job.pid}"' in cli("metrics", "--once").stdout
