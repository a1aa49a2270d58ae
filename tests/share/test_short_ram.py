"""Switches on a host whose RAM cannot hold both sides. The simulated GPU has 256 MiB."""

import os
import threading
from contextlib import ExitStack, contextmanager

import pytest
from daemon_namespaces import child_cgroup
from helpers import cli, cli_json, eventually, listed, listed_at_rest, side_by_side
from sharers import claimed, parkable, sharing, write_config
from short_hosts import shorten

from ckpttui.control.checks import directory
from ckpttui.helper import image_file
from ckpttui.helper.status import StatusPage
from ckpttui.host import procfs
from ckpttui.model import State
from ckpttui.room import spill
from ckpttui.settings.config import Config
from ckpttui.support.text import MIB

pytestmark = pytest.mark.usefixtures("helper_built")


def anonymous_mib(jobs):
    return sum(procfs.status(job.pid).number("RssAnon") for job in jobs) / MIB


@contextmanager
def within(mib, jobs):
    """Fails if their memory grows by more than that at any moment. Buffers come on top."""
    before, peak, done = anonymous_mib(jobs), [0], threading.Event()

    def watch():
        while not done.wait(0.002):
            peak[0] = max(peak[0], anonymous_mib(jobs) - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    assert peak[0] <= mib + 48


def written_mib(job):
    with StatusPage.find(job.pid) as page:
        return page.read().store.bytes_to_disk // MIB


def in_ram(job):
    return listed_at_rest(job.pid)["ram_bytes"] // MIB


@pytest.fixture
def spilling(disk):
    write_config(f'spill_directory = "{disk}"')
    return disk


@pytest.fixture
def short(monkeypatch, tmp_path):
    return lambda jobs, *room: shorten(monkeypatch, tmp_path, [x.pid for x in jobs], *room)


def test_two_parks_at_once_do_not_count_on_the_same_memory(rig, spilling, short):
    jobs = [parkable(rig.start(102)) for _ in range(2)]
    short(jobs, 120)
    with within(120, jobs):
        side_by_side(lambda job: cli("park", job.pid), jobs)
    seen = [listed(job.pid) for job in jobs]
    assert all(each["parked"] for each in seen)
    assert 80 * MIB <= sum(each["disk_bytes"] for each in seen) <= 140 * MIB
    assert not os.listdir(spilling) and " on disk" in cli("list").stdout
    assert f'ckpttui_process_disk_bytes{{pid="{jobs[0].pid}"' in cli("metrics", "--once").stdout
    for job in jobs:
        cli("thaw", job.pid)
        assert job.order("verify") and listed(job.pid)["disk_bytes"] == 0


def test_two_idle_ones_in_a_cgroup_survive_a_third_that_wants_their_room(make_rig, spilling, root):
    rig = make_rig(mib=512)
    jobs = [parkable(rig.start(202, f"server {number}")) for number in range(2)]
    with child_cgroup("memory") as group, ExitStack() as cleanup:
        (group / "memory.limit_in_bytes").write_text(str(350 * MIB))
        for job in jobs:  # what it has already, its "GPU memory" too, stays charged to our own
            (group / "cgroup.procs").write_text(str(job.pid))
            cleanup.callback(job.close)
        third = rig.start(4, "third")
        with sharing("--all"):
            claimed(rig, *jobs, third)
            assert third.order("allocate", mib=440, zeros=True) == 0
            # The room may be there a moment before the second park has ended.
            eventually(lambda: all(listed(job.pid)["parked"] for job in jobs))
            assert all(job.order("report")["steps"].count("checkpoint") == 1 for job in jobs)
            assert sum(listed_at_rest(job.pid)["disk_bytes"] for job in jobs) >= 50 * MIB
        assert int((group / "memory.max_usage_in_bytes").read_text()) < 340 * MIB


def test_one_with_pages_on_disk_is_frozen_and_thawed(rig, spilling, short):
    job = parkable(rig.start(102))
    short([job], 50)
    cli("park", job.pid)
    assert cli_json("freeze", job.pid)["processes"][0]["image_disk_bytes"] >= 50 * MIB
    cli("thaw", job.pid)
    assert job.order("verify")


@pytest.mark.parametrize("disk_mib", [0, 20])
def test_a_park_that_fits_nowhere_is_undone(rig, spilling, short, disk_mib):
    job = parkable(rig.start(102))
    short([job], 40, disk_mib)
    failed = cli("park", job.pid, "--no-boost", code=3)
    assert "room for" in failed.stderr
    seen = listed(job.pid)
    assert (seen["parked"], seen["ram_bytes"], seen["disk_bytes"]) == (False, 0, 0)
    assert job.order("verify")


@pytest.fixture
def mostly_zeros(rig, short):
    """RAM has room for its data and not for its zeros, and nothing may go to disk."""
    write_config("spill_directory = false")
    job = parkable(rig.start(202, zeros=0.85))
    short([job], 80)
    return job


def test_a_freeze_with_no_room_for_its_zeros_leaves_them_out(mostly_zeros):
    job = mostly_zeros
    with within(80, [job]):
        assert "parked first" in cli("freeze", job.pid).stderr
    seen = listed(job.pid)
    assert (seen["state"], seen["frozen_bytes"] // MIB) == ("checkpointed", 205)
    assert 30 * MIB <= seen["ram_bytes"] <= 50 * MIB
    assert "200 MiB of it was parked" in cli("image", "map", job.pid).stderr
    cli("thaw", job.pid)
    assert job.order("verify") and listed(job.pid)["ram_bytes"] == 0


def test_data_between_parked_allocations_takes_only_the_memory_counted_for_it(make_rig, short):
    """The small allocations cannot be parked, and the copy stages ahead from each of them."""
    write_config("spill_directory = false")
    job = parkable(make_rig(mib=1024).start(4))
    for _ in range(25):
        assert job.order("allocate", mib=3) == job.order("allocate", mib=16, zeros=True) == 0
    short([job], 110)
    with within(90, [job]):
        assert "parked first" in cli("freeze", job.pid).stderr
    cli("thaw", job.pid)
    assert job.order("verify")


def test_a_freeze_with_no_room_for_its_data_is_refused_before_any_is_copied(rig, short):
    write_config("spill_directory = false")
    job = parkable(rig.start(202, zeros=0.4))
    short([job], 80)
    with within(0, [job]):
        said = cli("freeze", job.pid, code=3).stderr
    assert "122 MiB of it is not zeros" in said and "Host memory has room for" in said
    assert not listed(job.pid)["parked"] and job.order("verify")


def test_a_freeze_that_fails_after_its_park_leaves_the_process_running(mostly_zeros):
    job = mostly_zeros
    job.order("fail", step="checkpoint", code=999)
    cli("freeze", job.pid, code=1)
    seen = listed(job.pid)
    assert (seen["state"], seen["parked"], seen["ram_bytes"]) == ("running", False, 0)
    assert job.order("verify")


@pytest.fixture
def swappable(rig, short):
    """One that is mostly zeros, and one that needs its room. RAM has none for the zeros."""
    write_config("spill_directory = false")
    coming = rig.start(150, zeros=0.9)
    cli("freeze", coming.pid)
    leaving = parkable(rig.start(202, zeros=0.85))
    return leaving, coming, short([leaving], 80)


def test_a_swap_with_no_room_for_the_zeros_leaves_them_out(swappable):
    leaving, coming, _ = swappable
    with within(80, [leaving]):
        assert "parked first" in cli("swap", leaving.pid, coming.pid).stderr
    assert listed(leaving.pid)["state"] == "checkpointed" and coming.order("verify")
    cli("freeze", coming.pid, "--force")
    cli("thaw", leaving.pid)
    assert leaving.order("verify")


@pytest.mark.parametrize("trouble", ["no room for the data", "the restore fails"])
def test_a_swap_that_parks_first_and_cannot_go_on_leaves_both_as_they_were(swappable, trouble):
    leaving, coming, change = swappable
    if trouble == "the restore fails":
        coming.order("fail", step="restore", code=1)
    else:
        change(35)
    failed = cli("swap", leaving.pid, coming.pid, code=1 if trouble == "the restore fails" else 3)
    assert "parked first" in failed.stderr and "Freezing instead" not in failed.stderr
    seen = listed(leaving.pid)
    assert (seen["state"], seen["parked"], seen["ram_bytes"]) == ("running", False, 0)
    assert leaving.order("verify") and listed(coming.pid)["state"] == "checkpointed"


def test_an_idle_one_that_is_mostly_zeros_is_frozen_by_a_sharer(rig, mostly_zeros):
    job = mostly_zeros
    with sharing("--all", "--idle", "6s"), within(80, [job]):
        eventually(lambda: rig.seen(job).state is State.CHECKPOINTED)
        assert job.order("verify")


def take_turns(rig, short, count, mib, ram_mib):
    jobs = [rig.start(4, f"server {number}") for number in range(count)]
    short(jobs, ram_mib)
    with sharing("--all"), within(ram_mib, jobs):
        claimed(rig, *jobs)
        assert [job.order("allocate", mib=mib) for job in jobs] == [0] * count
        assert all(job.order("verify") for job in jobs * 2)
    return jobs


@pytest.mark.parametrize("may_spill", [False, True])
def test_the_side_that_comes_in_hands_its_pages_to_the_other(rig, disk, short, may_spill):
    """Each needs 170 MiB of the other's room, and RAM has room for 220."""
    write_config(f'spill_directory = "{disk if may_spill else "off"}"')
    jobs = take_turns(rig, short, 2, 192, 220)
    assert all("checkpoint" not in job.order("report")["steps"] for job in jobs)


def test_three_take_turns_with_half_of_their_data_on_disk(rig, spilling, short):
    assert sum(map(written_mib, take_turns(rig, short, 3, 160, 140))) >= 100


def test_one_may_grow_in_steps_as_far_as_at_once(rig, short):
    """Its first step fills host memory with the other's pages, which that one will hand back."""
    write_config("spill_directory = false")
    first, second = jobs = [rig.start(4, f"server {number}") for number in range(2)]
    short(jobs, 220)
    with sharing("--all"), within(220, jobs):
        claimed(rig, *jobs)
        assert first.order("allocate", mib=192) == 0
        assert [second.order("allocate", mib=mib) for mib in (120, 64)] == [0, 0]
        assert all(job.order("verify") for job in jobs * 2)


def test_a_running_ones_copy_does_not_keep_another_from_being_parked(make_rig, short):
    """The park needs about 170 MiB, and RAM has 145 beside the bystander's copy."""
    write_config("spill_directory = false\n[[share.rules]]\nmatch = 'bystander'\nexempt = true")
    rig = make_rig(mib=512)
    jobs = [parkable(rig.start(102, "bystander")), rig.start(4, "leaver"), rig.start(4, "third")]
    bystander, leaver, third = jobs
    change = short(jobs, 1000)
    cli("prepare", "--park", bystander.pid)
    with sharing("--all"):
        claimed(rig, *jobs)
        assert leaver.order("allocate", mib=300) == 0
        change(255)
        assert third.order("allocate", mib=230, zeros=True) == 0
        assert listed_at_rest(leaver.pid)["parked"]
        assert listed_at_rest(bystander.pid)["ram_bytes"] < 90 * MIB
        assert bystander.order("verify")


def test_the_longest_idle_one_goes_to_disk_and_is_written_ahead_of_the_switch(rig, spilling, short):
    """The GPU holds one and a quarter of the four, and RAM not quite two."""
    oldest, older, newer, newest = jobs = [rig.start(4, f"server {number}") for number in range(4)]
    short(jobs, 300)
    with sharing("--all"):
        claimed(rig, *jobs)
        assert [job.order("allocate", mib=160) for job in jobs] == [0] * 4
        assert in_ram(oldest) <= 60 and in_ram(newer) >= 90
        eventually(lambda: rig.seen(older).helper.parking.spare_bytes >= 80 * MIB)
        assert in_ram(older) >= 100
        assert oldest.order("verify")
        assert in_ram(older) <= 60 and in_ram(newest) >= 120
        assert all(job.order("verify") for job in jobs)


def test_a_sleepers_pages_go_to_disk_when_ram_is_needed(rig, spilling, short):
    job = parkable(rig.start(102))
    change = short([job], 200)
    cli("park", job.pid, "--wake")
    with sharing("--all") as sharer:
        change(40)
        eventually(lambda: listed_at_rest(job.pid)["ram_bytes"] <= 40 * MIB)
        assert "moves to disk" in sharer.said()
        assert listed_at_rest(job.pid)["disk_bytes"] >= 60 * MIB
        assert job.order("verify")


def test_the_default_directory_is_not_used_if_it_is_on_the_network(disk, monkeypatch):
    monkeypatch.setattr(Config, "spill_directory", str(disk))
    assert spill.disk_room(str(disk)) and not directory.refusal(str(disk))
    monkeypatch.setattr(image_file, "_file_system_type", lambda _: 0x6969)  # NFS
    assert not spill.disk_room(str(disk))
    assert "network file system" in directory.refusal(str(disk)).message
    assert spill.disk_room(str(disk.parent)) and not directory.refusal(str(disk.parent))
