"""Other users, containers and cgroups. These need root to set up."""

import ctypes
import os
import subprocess
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import pytest
from confinement import OWNER, STRANGER, as_user, start_as_owner
from helpers import ROOT, boosted, cli, eventually, listed
from sharers import parkable, sharing

from ckpttui.control.runner import run
from ckpttui.errors import Refused
from ckpttui.helper.status import StatusPage
from ckpttui.host import cgroups, clock
from ckpttui.model import Goal, Override, Selection
from ckpttui.model.events import Request
from ckpttui.monitor.snapshots import Monitor
from ckpttui.records import overrides
from ckpttui.records.locks import Locks
from ckpttui.records.rosters import Roster
from ckpttui.records.store import new_name
from ckpttui.share.overriding import set_terms
from ckpttui.support.text import GIB, MIB

pytestmark = pytest.mark.usefixtures("root")


def look(rig):
    return Monitor(rig.simulation.host()).snapshot()


def act(rig, goal, job, **options):
    return run(Request(goal, (job.pid,), **options), rig.simulation.host(), lambda _: None).outcome


def test_root_and_the_owner_see_each_others_records_and_a_strangers_is_ignored(rig):
    job = start_as_owner(rig)
    assert listed(job.pid)["user"] == str(OWNER)
    cli("freeze", job.pid, "--note", "by root")
    assert as_user(OWNER, lambda: look(rig).process(job.pid).freezer.note) == "by root"
    assert (
        as_user(OWNER, lambda: [act(rig, Goal.THAW, job), act(rig, Goal.FREEZE, job, note="mine")])
        == ["done"] * 2
    )
    assert (listed(job.pid)["frozen_by"], listed(job.pid)["note"]) == (str(OWNER), "mine")

    record = rig.seen(job).ledger.record
    forged = msgspec.structs.replace(
        record, written_at=2e9, freezer=msgspec.structs.replace(record.freezer, note="forged")
    )
    as_user(STRANGER, lambda: rig.simulation.host().ledger.write(forged))
    assert any(b"forged" in path.read_bytes() for path in rig.host.ledger.directory.iterdir())
    assert listed(job.pid)["note"] == "mine"


def test_operators_exclude_each_other_across_accounts_but_strangers_cannot(rig):
    job = start_as_owner(rig)
    with Locks(rig.host.ledger.directory) as locks:
        assert locks.take_process(job.pid)
        assert as_user(OWNER, lambda: act(rig, Goal.FREEZE, job)) == "refused"
    assert as_user(STRANGER, lambda: os.access(f"/proc/{job.pid}/fd", os.R_OK)) is False


def test_another_users_process_is_listed_with_what_is_unknown_left_null(rig):
    job = rig.start()
    snapshot = as_user(STRANGER, lambda: look(rig))
    (found,) = snapshot["processes"]
    assert (found["state"], found["usage"]["nvidia_fds"], found["shares"][0]["bytes"]) == (
        None,
        None,
        8 * MIB,
    )
    assert "sudo" in found["problem"] and "sudo" in snapshot["warnings"][0]
    assert as_user(STRANGER, lambda: act(rig, Goal.FREEZE, job, force=True)) == "refused"


@pytest.mark.parametrize("level", [1, 2])
def test_under_hidepid_the_hidden_memory_is_accounted_for(rig, namespaces, level):
    hidden, own = rig.start(), start_as_owner(rig)
    slots = rig.simulation.live_slots()

    def hide():
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(
            ["mount", "-t", "proc", "-o", f"hidepid={level}", "proc", "/proc"], check=True
        )
        rig.simulation.live_slots = lambda: slots  # NVML sees through hidepid
        rig.simulation.holders = lambda _: slots

    snapshot = as_user(OWNER, lambda: look(rig), before=hide)
    assert [(each["id"]["pid"], each["state"]) for each in snapshot["processes"]] == [
        (own.pid, "running")
    ]
    assert (
        f"({hidden.pid}: 8 MiB)" in snapshot["warnings"][0] and "hidepid" in snapshot["warnings"][0]
    )


def test_boost_reaches_another_users_process(rig, helper_built):
    job = start_as_owner(rig)
    assert boosted("freeze", job.pid, "--boost")
    cli("thaw", job.pid)
    assert job.order("verify")


def test_a_container_that_cannot_see_ckpttui_is_frozen_with_boost(rig, namespaces, helper_built):
    job = rig.start(wrapper=["unshare", "--mount", "--pid", "--fork", "--kill-child"])
    inside = ["nsenter", "-t", str(job.pid), "-m", "-p"]
    subprocess.run([*inside, "mount", "-t", "proc", "proc", "/proc"], check=True)
    subprocess.run([*inside, "mount", "-t", "tmpfs", "none", ROOT / "ckpttui/helper"], check=True)
    assert boosted("freeze", job.pid, "--boost")
    assert listed(job.pid)["boosted"]
    cli("thaw", job.pid)
    assert job.order("verify")


@pytest.fixture
def cgroup(rig):
    """Puts a stand-in two levels down in new cgroups below ours, named as Docker names them."""
    made = []

    def enter(job, controller, v2_file):
        for name in (controller, ""):
            for own in [*map(Path, cgroups._directories_upwards(os.getpid(), name))][:1]:
                outer = own / f"ckpttui-test-{uuid.uuid4().hex[:8]}"
                inner = outer / f"docker-{'ab12' * 16}.scope"
                with suppress(OSError):
                    for directory in (outer, inner):
                        directory.mkdir()
                        made.append((job, directory))
                    if name or (outer / v2_file).exists():
                        (inner / "cgroup.procs").write_text(str(job.pid))
                        return outer, bool(name)
        pytest.skip(f"cannot make a {controller} cgroup here")

    yield enter
    for job, directory in reversed(made):
        job.close()
        directory.rmdir()


def test_a_limit_above_the_target_is_seen_and_so_is_its_container(rig, cgroup):
    job = rig.start(64)
    outer, v1 = cgroup(job, "memory", "memory.max")
    (outer / ("memory.limit_in_bytes" if v1 else "memory.max")).write_text(str(48 * MIB))
    assert str(outer) in cli("freeze", job.pid, code=3).stderr
    assert listed(job.pid)["container"] == "ab12ab12ab12"


def test_a_host_copy_takes_at_most_half_of_the_room_under_a_limit(rig, cgroup, helper_built):
    job = parkable(rig.start(140))
    outer, v1 = cgroup(job, "memory", "memory.max")
    limit = outer / ("memory.limit_in_bytes" if v1 else "memory.max")
    limit.write_text(str(4 * GIB))
    cli("prepare", "--park", job.pid)
    assert listed(job.pid)["host_copy_bytes"] > 128 * MIB
    with sharing("--all") as sharer:
        sharer.await_status("awake", job.pid)
        limit.write_text(str(200 * MIB))
        eventually(lambda: listed(job.pid)["host_copy_bytes"] <= 100 * MIB)
        assert listed(job.pid)["host_copy_bytes"] >= 32 * MIB
    assert job.order("verify")


@pytest.mark.parametrize("controller", ["freezer", "unified"])
def test_a_paused_container_is_refused(rig, cgroup, controller):
    job = rig.start()
    outer, v1 = cgroup(job, controller, "cgroup.freeze")
    switch, on, off = ("freezer.state", "FROZEN", "THAWED") if v1 else ("cgroup.freeze", "1", "0")
    (outer / switch).write_text(on)
    try:
        assert "frozen cgroup" in cli("freeze", job.pid, "--force", code=3).stderr
    finally:
        (outer / switch).write_text(off)
    eventually(lambda: listed(job.pid)["state"] == "running")


def test_boost_is_told_the_cpu_quota(rig, cgroup, helper_built):
    job = rig.start()
    outer, v1 = cgroup(job, "cpu", "cpu.max")
    (outer / ("cpu.cfs_quota_us" if v1 else "cpu.max")).write_text("150000")
    cli("freeze", job.pid, "--boost")
    with StatusPage.find(job.pid) as page:
        assert page.read().cpu_limit == 1


def test_under_roots_sharer_an_owner_only_gives_way_and_a_stranger_does_nothing(rig, helper_built):
    job, store = start_as_owner(rig), rig.host.ledger.store

    def attempt(**values):
        snapshot = look(rig)
        try:
            wanted = Override("", **values)
            return set_terms([snapshot.process(job.pid)], wanted, None, False, snapshot, store)[0]
        except Refused as refusal:
            return str(refusal)

    def write_anyway():
        forged = Override("set by root", exempt=True, priority=9, at=clock.uptime())
        overrides.add(store, identity, forged)

    with sharing("--all") as sharer:
        identity = eventually(lambda: sharer.of(job.pid) and rig.seen(job).id)
        assert "Only root may" in as_user(OWNER, lambda: attempt(exempt=True))
        assert "Run with sudo" in as_user(STRANGER, lambda: attempt(priority=-1))
        for user in (OWNER, STRANGER):
            as_user(user, write_anyway)
        assert [each.author for each in rig.seen(job).overrides] == [OWNER]
        cli("set", job.pid, "--idle", "3h")
        assert f"idle time 2h (set by {OWNER})" in as_user(OWNER, lambda: attempt(idle=7200))
        assert (listed(job.pid)["exempt"], listed(job.pid)["priority"]) == (False, 0)
        cli("set", job.pid, "--reset")
        assert rig.seen(job).overrides == ()


def test_a_roster_that_names_another_users_process_as_its_sharer_is_not_listed(rig):
    """The screen would send that process a signal to stop it."""

    def publish(sharer):
        roster = Roster(sharer=sharer, selection=Selection(all=True), members=[])
        rig.host.ledger.store.write(new_name(Roster), roster)

    theirs, roots = (rig.seen(each).id for each in (start_as_owner(rig), rig.start()))
    for sharer in (theirs, roots):
        as_user(OWNER, partial(publish, sharer))
    assert [each.id for each in look(rig).sharers] == [theirs]
