"""Processes that hold an earlier helper, or a libcuda whose messages the guard does not know."""

import os
import subprocess

import pytest
from helpers import ROOT, boosted, by_another_tool, cli, command, customised, listed

pytestmark = pytest.mark.usefixtures("helper_built")

LONGER_MESSAGES = customised("from ckpttui.demo import service; service.MESSAGE_BYTES = 2072")


def preloading(directory, commit, folder):
    """The environment in which a stand-in starts with the helper of that commit."""
    archive = subprocess.run(["git", "archive", commit, folder], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    library, sources = directory / "libckpttui-old.so", (directory / folder).glob("*.c")
    flags = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden"]
    subprocess.run(["cc", *flags, "-o", library, *sources], check=True)
    return {"LD_PRELOAD": str(library)}


@pytest.fixture(scope="module")
def previous_helper(tmp_path_factory):
    return preloading(tmp_path_factory.mktemp("helper"), "c6d3d31", "ckpttui/helper/native")


@pytest.fixture
def future_rig(make_rig, compile_c, monkeypatch):
    """Its libcuda sends messages of 2,072 bytes."""
    flags = ["-shared", "-fPIC", "-DMESSAGE_WORDS=518"]
    library = compile_c("libcuda_api.c", "libcuda.so.710.1", *flags)
    library.with_name("libcuda.so.1").symlink_to(library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    return make_rig(mib=64, driver="710.1")


def test_a_process_with_the_first_helper_is_thawed_by_the_stock_path(rig, tmp_path):
    job = rig.start(
        environment=os.environ | preloading(tmp_path, "8cc7011", "ckpttui/boost/native")
    )
    by_another_tool(job.pid, "lock", "checkpoint")
    assert listed(job.pid)["guarded"] is False
    assert "another version of the helper" in cli("doctor", job.pid).stdout
    assert not boosted("thaw", job.pid) and job.order("verify")


def test_the_previous_helper_still_guards_boosts_and_wakes(rig, previous_helper, disk):
    job = rig.start(32, environment=os.environ | previous_helper)
    assert boosted("freeze", job.pid, "--disk", disk, "--wake")
    seen = listed(job.pid)
    assert seen["guarded"] and seen["image_disk_bytes"] >= 32 << 20
    assert job.order("call", name="cuStreamQuery") == 0
    assert job.order("verify")  # it has no bell, so a regular poll finds that it has work


def test_a_guard_that_understands_no_message_is_not_shown_as_one(future_rig):
    job = future_rig.start(wrapper=[*command("run", "--"), *LONGER_MESSAGES])
    assert listed(job.pid)["guarded"] is False
    assert "does not understand" in future_rig.seen(job).helper.guard_obstacle
    assert "does not understand" in cli("freeze", job.pid, code=3).stderr
    assert job.order("report")["steps"] == []


def test_no_checkpoint_is_sent_unless_the_gate_was_seen_to_close(future_rig, previous_helper):
    """That helper claims to guard from the start."""
    job = future_rig.start(wrapper=LONGER_MESSAGES, environment=os.environ | previous_helper)
    assert "did not close" in cli("freeze", job.pid, code=1).stderr
    assert job.order("report")["steps"] == ["lock", "unlock"] and job.order("verify")


@pytest.mark.parametrize("flags", [[], ["--no-boost"]])
def test_on_an_unknown_libcuda_a_forced_restore_without_room_is_not_risked(future_rig, flags):
    job = future_rig.start(32, wrapper=LONGER_MESSAGES)
    cli("freeze", job.pid, "--force")
    future_rig.start(40, wrapper=LONGER_MESSAGES)
    assert "cannot make it wait" in cli("thaw", job.pid, "--force", *flags, code=3).stderr
    assert "restore" not in job.order("report")["steps"]
