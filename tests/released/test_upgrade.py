"""Processes that commit c6d3d31 left frozen, with its own code, helper and files."""

import os
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, cli, eventually, listed, state
from sharers import sharing

from ckpttui.host import procfs

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.fixture(scope="module")
def earlier_tree(tmp_path_factory):
    paths = ("ckpttui", "themes", "scripts/build_native.py")
    archive = subprocess.run(["git", "archive", "c6d3d31", *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    tree = tmp_path_factory.mktemp("earlier")
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    subprocess.run([sys.executable, tree / paths[-1]], check=True)
    return tree


@pytest.fixture
def earlier(earlier_tree):
    """Starts a command of that release."""

    def start(*arguments):
        line = [sys.executable, "-m", "ckpttui", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(earlier_tree)}
        return subprocess.Popen(line, cwd=earlier_tree, env=environment)

    return start


def test_its_sleeper_wakes_and_keeps_its_counts(rig, earlier):
    job = rig.start(title="server")
    with earlier("share", "--match", "server", "--idle", "0.5s") as sharer:
        for wakes in range(2):
            eventually(lambda: (x := rig.seen(job).sharing) and x.asleep and x.wakes == wakes)  # noqa: B023
            assert wakes or job.order("verify")
        sharer.kill()
    with sharing("--match", "server") as sharer:
        sharer.await_status("asleep", job.pid)
        assert listed(job.pid)["guarded"] and job.order("verify")
        eventually(lambda: sharer.of(job.pid).wakes == 2)


def test_its_scheduled_thaw_is_shown_and_can_be_cancelled(rig, earlier):
    job = rig.start()
    assert earlier("freeze", job.pid, "--wake", "--for", "1h").wait() == 0
    worker = rig.seen(job).ledger.wake.owner
    assert listed(job.pid)["thaws_on_work"] and "thaws ≤59m" in cli("list").stdout
    cli("thaw", "--cancel", job.pid)
    eventually(lambda: not procfs.is_alive(worker))
    assert state(job.pid) == "checkpointed"


def test_a_sharer_takes_over_the_rule_of_its_killed_worker(rig, earlier):
    job = rig.start()
    assert earlier("freeze", job.pid, "--wake").wait() == 0
    os.kill(rig.seen(job).ledger.wake.owner.pid, signal.SIGKILL)
    with sharing("--all"):
        assert job.order("verify")
