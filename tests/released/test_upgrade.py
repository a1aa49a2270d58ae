"""Processes that earlier releases left frozen or parked, with their own code, helper and files."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from functools import cache

import pytest
from helpers import ROOT, cli, cli_json, eventually, listed, state
from real_criu import Loadable, end
from sharers import parkable, sharing

from ckpttui.host import procfs

pytestmark = pytest.mark.usefixtures("helper_built")


@pytest.fixture(scope="module")
def tree_of(tmp_path_factory):
    @cache
    def built(commit):
        paths = ("ckpttui", "themes", "scripts/build_native.py")
        archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("needs the repository's history")
        tree = tmp_path_factory.mktemp("earlier")
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        subprocess.run([sys.executable, tree / paths[-1]], check=True)
        return tree

    return built


@pytest.fixture
def earlier(tree_of):
    """Starts a command of that release."""

    def start(*arguments, commit="c6d3d31"):
        line = [sys.executable, "-m", "ckpttui", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(tree_of(commit))}
        return subprocess.Popen(line, cwd=tree_of(commit), env=environment)

    return start


def test_a_process_that_its_helper_parked_comes_back_and_takes_turns(rig, earlier):
    job = rig.start(150, "server")
    for arguments in (["freeze"], ["thaw"], ["park", "--wake"]):
        assert earlier(*arguments, job.pid, commit="710c9f0").wait() == 0
    os.kill(rig.seen(job).ledger.wake.owner.pid, signal.SIGKILL)
    assert listed(job.pid)["parked"] and not rig.seen(job).helper.parking.has_slices
    assert "Thaw it first" in cli("freeze", job.pid, code=3).stderr
    other = parkable(rig.start(150, "server"))
    with sharing("--match", "server"):
        assert job.order("verify") and other.order("verify")
        eventually(lambda: listed(job.pid)["parked"])
        assert job.order("verify")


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


def test_its_account_is_read_while_it_runs_and_becomes_the_journal(rig, journal, earlier):
    def version():
        with closing(sqlite3.connect(journal.path)) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]

    job = rig.start(title="server")
    with earlier("share", "--match", "server", "--idle", "0.5s", commit="710c9f0") as sharer:
        eventually(lambda: (sharing := rig.seen(job).sharing) and sharing.asleep)
        assert job.order("verify")
        eventually(lambda: any(each["wakes"] for each in cli_json("usage")["users"]))
        assert cli_json("log")["events"] == [] and version() == 1
        sharer.kill()
    (before,) = cli_json("usage")["users"]
    with sharing("--match", "server", "--idle", "0.5s") as sharer:
        sharer.await_status("asleep", job.pid)
        assert job.order("verify") and sharer.stop() == 0
    (after,), kinds = cli_json("usage")["users"], [x["kind"] for x in cli_json("log")["events"]]
    assert after["wakes"] == before["wakes"] + kinds.count("wake") > before["wakes"]
    assert after["freed_gib_hours"] > before["freed_gib_hours"] > 0
    assert version() == 2 and journal.path.stat().st_mode & 0o777 == 0o600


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


@pytest.mark.parametrize("commit", ["c6d3d31", "710c9f0"])
def test_its_save_loads_and_can_be_saved_again(rig, earlier, place, monkeypatch, commit):
    monkeypatch.setenv("CKPTTUI_SIMULATION_FOLLOWS_LOADS", "1")
    job = Loadable(rig, mib=48)
    (slot,) = rig.simulation.slots()
    # That release's simulated GPU knows a stand-in by its pid and its start.
    rig.simulation.write(slot._replace(started=procfs.stat(job.pid).started))
    (rig.simulation.directory / "slots" / f"{job.pid}.lock").touch()
    assert earlier("save", job.pid, place, "--stop", commit=commit).wait() == 0
    (rig.simulation.directory / "slots" / str(job.pid)).unlink()
    end(job.pid)
    assert json.loads((place / "manifest.json").read_text())["version"] == 1
    cli("load", place, "--wake")
    assert state(job.pid) == "checkpointed" and job.order("verify")
    cli("save", job.pid, place.with_name("again"), "--stop")
    end(job.pid)
    cli("load", place.with_name("again"))
    assert job.order("verify")
